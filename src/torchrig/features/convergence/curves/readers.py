"""Reads loss curves: CSV files, transformers' trainer_state.json and TensorBoard's event files."""

import csv
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from torchrig.core.errors import RigError, listed, nearest

_STATE, _EVENTS = "trainer_state.json", "*tfevents*"
# Each column's usual names, in lower case and the most telling first.
_NAMES = {
    "step": ("step", "global_step", "train/global_step", "trainer/global_step", "_step", "steps"),
    "seconds": ("seconds", "_runtime", "relative time (process)", "elapsed"),
    "group": ("group", "arm", "variant"),
    "run": ("run", "run_id", "name"),
    "seed": ("seed",),
}
_NAMES["step"] += ("iteration", "iter")
_HELD_OUT = re.compile(r"(?<![a-z])(eval|val|valid|validation|test)(?![a-z])", re.IGNORECASE)
_SEED = re.compile(r"seed[-_= ]?(\d+)", re.IGNORECASE)
_RUN_NUMBER = re.compile(r"[-_ ./]+((seed|run|s)[-_= ]?)?\d+$|(seed|run)[-_= ]?\d+$", re.IGNORECASE)


def read_curves(sources: Sequence[str], metric: str | None) -> tuple[pd.DataFrame, str]:
    """Return the frame for `compare_curves`, and the name of the metric that is its loss.

    A source is a file or a folder, or GROUP=PATH.
    """
    logs = []
    for source in sources:
        group, path = None, Path(source)
        if "=" in source and not path.exists():
            group, _, rest = source.partition("=")
            path = Path(rest)
        if not (files := _files_in(path)):
            raise RigError(f"{path} is no file, and no folder with CSV, {_STATE} or event files.")
        logs += [(group, file, _read(file)) for file in files]
    metric = _chosen(metric, [(file, set(lines["metric"])) for _, file, lines in logs])
    for index, (group, file, lines) in enumerate(logs):
        if len(logs) > 1 and not group and "run" in lines and "group" not in lines:
            logs[index] = file.stem, file, lines  # one of several files, with runs of its own
    root = Path(os.path.commonpath([_run_path(file).parent for _, file, _ in logs]))
    named = [_named(lines[lines["metric"] == metric], g, file, root) for g, file, lines in logs]
    return pd.concat(named, ignore_index=True), metric


def _files_in(path: Path) -> list[Path]:
    """A run's checkpoints each repeat its history, and the last of them has all of it."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    for pattern in (_STATE, _EVENTS, "*.csv"):
        if files := [file for file in path.rglob(pattern) if file.is_file()]:
            return sorted(
                files, key=lambda f: (f.parent.name[:11] != "checkpoint-", len(str(f)), f)
            )
    return []


def _run_path(file: Path) -> Path:
    """What a run is named after: its file, or the folder of a file that always has one name."""
    file = file.absolute()
    if file.name not in (_STATE, "metrics.csv") and not file.match(_EVENTS):
        return file.with_suffix("")
    return file.parent.parent if file.parent.name.startswith("checkpoint-") else file.parent


def _named(lines: pd.DataFrame, group: str | None, file: Path, root: Path) -> pd.DataFrame:
    """A run that has no group is in that of its name without a number, as in `fp8/seed3`."""
    lines, own = lines.drop(columns="metric"), _run_path(file).relative_to(root).as_posix()
    has_runs = "run" in lines
    names = lines["run"].astype(str) if has_runs else pd.Series(own, index=lines.index)
    if group or "group" not in lines:
        by_name = {name: _group_of(name, own, has_runs) for name in names.unique()}
        lines["group"] = group or names.map(by_name)
    if "seed" not in lines:
        lines["seed"] = names.str.extract(_SEED, expand=False)
    lines["seed"] = lines["seed"].astype("string").str.replace(r"^0+(?=\d)", "", regex=True)
    lines["run"] = f"{own}: " + names if has_runs else names
    return lines


def _group_of(run: str, file: str, is_in_file: bool) -> str:
    if is_in_file:
        return file if run.isdigit() else _RUN_NUMBER.sub("", run) or file
    return str(Path(run).parent) if "/" in run else _RUN_NUMBER.sub("", run) or run


def _chosen(wanted: str | None, by_file: list[tuple[Path, set[str]]]) -> str:
    """By default, the loss that all files have, and a held-out one before a training loss."""
    if wanted:
        for file, names in by_file:
            if wanted not in names:
                raise RigError(f"{file} has no metric {wanted!r}. {nearest(wanted, names)}")
        return wanted
    shared = set.intersection(*(names for _, names in by_file))
    losses = [name for name in shared if "loss" in name.lower()] or [*shared & {"Value"}]
    best = [name for name in losses if _HELD_OUT.search(name)] or losses
    best = [name for name in best if name in ("loss", "train/loss")] or best
    if len(best) != 1:
        has = listed(sorted(best or shared), 12) or "no metric in common"
        raise RigError(f"Name the loss with --metric. The files have {has}.")
    return best[0]


def _read(file: Path) -> pd.DataFrame:
    """A line for each logged number, with its `metric`, `step` and value as `loss`."""
    try:
        if file.match(_EVENTS):
            lines = pd.DataFrame(_of_events(file))
        elif file.suffix == ".json":
            lines = pd.DataFrame(_of_trainer_state(json.loads(file.read_bytes())["log_history"]))
        else:
            lines = _of_csv(file)
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise RigError(f"{file} cannot be read as loss curves: {error!r:.200}") from None
    if lines.empty:
        raise RigError(f"{file} has no logged numbers.")
    return lines


def _of_trainer_state(history: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for entry in history:
        for name, value in entry.items():
            if isinstance(value, int | float):
                yield {"metric": name, "step": entry["step"], "loss": value}


def _of_events(file: Path) -> Iterator[dict[str, Any]]:
    try:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ModuleNotFoundError:
        raise RigError(f"To read {file.name}, run `pip install tensorboard`.") from None
    start = None
    for event in EventFileLoader(str(file)).Load():  # which gives every scalar as a tensor
        start = start or event.wall_time
        for value in event.summary.value:
            if value.tensor.dtype and (array := make_ndarray(value.tensor)).dtype.kind == "f":
                point = {"step": event.step, "seconds": event.wall_time - start}
                yield from [{"metric": value.tag, "loss": array.item()} | point] * (array.size == 1)


def _of_csv(file: Path) -> pd.DataFrame:
    """An empty cell was not logged. One that says NaN was."""
    text = {"dtype": str, "keep_default_na": False, "encoding": "utf-8-sig"}
    table = pd.read_csv(file, sep=None, engine="python", **text)  # type: ignore[call-overload]
    table = table.rename(columns=str.strip).map(str.strip, na_action="ignore").fillna("")
    headers = {name.lower(): name for name in table.columns}
    own = {key: [headers[n] for n in names if n in headers][:1] for key, names in _NAMES.items()}
    if not own["step"]:
        raise RigError(f"{file} has no column of steps. It has {listed([*table.columns], 12)}.")
    keys = {names[0]: key for key, names in own.items() if names}
    metrics = [name for name in table if name not in keys and not name.endswith(("__MIN", "__MAX"))]
    lines = table.melt([*keys], metrics, "torchrig metric", "torchrig value")
    lines.columns = [*keys.values(), "metric", "loss"]
    if all(" - " in name for name in metrics):  # wandb's charts have a column `RUN - METRIC`
        lines[["run", "metric"]] = lines["metric"].str.rsplit(" - ", n=1, expand=True)
        lines = lines.drop(columns="seconds", errors="ignore")
    lines = lines[(lines["loss"] != "") & (lines["step"] != "")].copy()
    for step in lines["step"][lines["step"].str.contains(r"\d[., ]\d{3}(?!\d)")][:1]:
        raise RigError(f"{file} has the step {step!r}. Write steps with no thousands separator.")
    for name in lines.columns.intersection(["loss", "seconds"]):  # spreadsheets' decimal commas
        lines[name] = lines[name].str.replace(r"^(-?\d+),(\d+)", r"\1.\2", regex=True)
    lines["loss"] = lines["loss"].str.replace(r"(?i)^nan$", "", regex=True)  # as to_numeric has it
    return lines.replace({name: {"": None} for name in ("seconds", "seed", "group")})
