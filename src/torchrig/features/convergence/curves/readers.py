"""Reads loss curves: CSV files, transformers' trainer_state.json and TensorBoard's event files.

Each file is first read into one long table, with a line for each logged number. Then one metric is
chosen as the loss, and each line gets its run, group and seed, from columns or from the path.
"""

import csv
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from torchrig.core.errors import RigError, listed, nearest

_STATE = "trainer_state.json"
_EVENTS = "*tfevents*"
# Each column's usual names, in lower case and the most telling first.
_COLUMN_NAMES = {
    "step": (
        "step",
        "global_step",
        "train/global_step",
        "trainer/global_step",
        "_step",
        "steps",
        "iteration",
        "iter",
    ),
    "seconds": ("seconds", "_runtime", "relative time (process)", "elapsed"),
    "group": ("group", "arm", "variant"),
    "run": ("run", "run_id", "name"),
    "seed": ("seed",),
}
_HELD_OUT = re.compile(r"(?<![a-z])(eval|val|valid|validation|test)(?![a-z])", re.IGNORECASE)
_SEED = re.compile(r"seed[-_= ]?(\d+)", re.IGNORECASE)
_RUN_NUMBER = re.compile(r"[-_ ./]+((seed|run|s)[-_= ]?)?\d+$|(seed|run)[-_= ]?\d+$", re.IGNORECASE)


class _Log(NamedTuple):
    file: Path
    lines: pd.DataFrame
    group: str | None  # if the command line names one


def read_curves(sources: Sequence[str], metric: str | None) -> tuple[pd.DataFrame, str]:
    """Return the frame for `compare_curves`, and the name of the metric that is its loss.

    A source is a file or a folder, or GROUP=PATH.
    """
    logs = [log for source in sources for log in _read_source(source)]
    metric = _choose_metric(metric, logs)
    root = Path(os.path.commonpath([_run_path(log.file).parent for log in logs]))

    frames = []
    for file, lines, group in logs:
        if len(logs) > 1 and not group and "run" in lines and "group" not in lines:
            group = file.stem  # it is one of several files, and has runs of its own
        losses = lines[lines["metric"] == metric].drop(columns="metric")
        frames.append(_name_runs(losses, group, _run_path(file).relative_to(root).as_posix()))
    return pd.concat(frames, ignore_index=True), metric


def _read_source(source: str) -> list[_Log]:
    group = None
    path = Path(source)
    if "=" in source and not path.exists():
        group, _, path_text = source.partition("=")
        path = Path(path_text)

    files = _files_in(path)
    if not files:
        raise RigError(f"{path} is no file, and no folder with CSV, {_STATE} or event files.")
    return [_Log(file, _read(file), group) for file in files]


def _files_in(path: Path) -> list[Path]:
    """Return a folder's logs of one format, in the order in which they were written.

    A run's checkpoints each repeat its history, and a later file's lines replace an earlier one's.
    """
    if not path.is_dir():
        return [path] if path.is_file() else []

    def writing_order(file: Path) -> tuple[bool, int, Path]:
        is_final = not file.parent.name.startswith("checkpoint-")
        return is_final, len(str(file)), file  # by length, checkpoint-900 precedes checkpoint-1000

    for pattern in (_STATE, _EVENTS, "*.csv"):
        files = [file for file in path.rglob(pattern) if file.is_file()]
        if files:
            return sorted(files, key=writing_order)
    return []


def _run_path(file: Path) -> Path:
    """What a run is named after: its file, or the folder of a file that always has one name."""
    file = file.absolute()
    if file.name not in (_STATE, "metrics.csv") and not file.match(_EVENTS):
        return file.with_suffix("")
    return file.parent.parent if file.parent.name.startswith("checkpoint-") else file.parent


def _name_runs(lines: pd.DataFrame, group: str | None, file_name: str) -> pd.DataFrame:
    """Fill in the columns `group`, `seed` and `run` of one file's lines."""
    has_run_column = "run" in lines
    run_names = lines["run"].astype(str) if has_run_column else pd.Series(file_name, lines.index)

    if group:
        lines["group"] = group
    elif "group" not in lines and has_run_column:
        lines["group"] = run_names.map(lambda run: _group_from_run_name(run, file_name))
    elif "group" not in lines:
        lines["group"] = _group_from_file_name(file_name)

    if "seed" not in lines:
        lines["seed"] = run_names.str.extract(_SEED, expand=False)
    # Without leading zeros, seed 03 pairs with seed 3.
    lines["seed"] = lines["seed"].astype("string").str.replace(r"^0+(?=\d)", "", regex=True)
    lines["run"] = f"{file_name}: " + run_names if has_run_column else run_names
    return lines


def _group_from_run_name(run: str, file_name: str) -> str:
    """The group of `fp8-seed3` is `fp8`. A run that has only a number is in its file's group."""
    if run.isdigit():
        return file_name
    return _RUN_NUMBER.sub("", run) or file_name


def _group_from_file_name(file_name: str) -> str:
    """The group of `fp8/seed3` is its folder, and that of `fp8-3` its name without the number."""
    if "/" in file_name:
        return str(Path(file_name).parent)
    return _RUN_NUMBER.sub("", file_name) or file_name


def _choose_metric(wanted: str | None, logs: list[_Log]) -> str:
    """By default, take the loss that all files have, and a held-out one before a training loss."""
    metrics_by_log = [set(log.lines["metric"]) for log in logs]
    if wanted:
        for log, names in zip(logs, metrics_by_log, strict=True):
            if wanted not in names:
                raise RigError(f"{log.file} has no metric {wanted!r}. {nearest(wanted, names)}")
        return wanted

    shared = set.intersection(*metrics_by_log)
    candidates = [name for name in shared if "loss" in name.lower()]
    if not candidates and "Value" in shared:  # the column of a CSV file from TensorBoard
        candidates = ["Value"]
    # Each preference narrows the candidates, unless none of them meets it.
    candidates = [name for name in candidates if _HELD_OUT.search(name)] or candidates
    candidates = [name for name in candidates if name in ("loss", "train/loss")] or candidates

    if len(candidates) != 1:
        choices = listed(sorted(candidates or shared), 12) or "no metric in common"
        raise RigError(f"Name the loss with --metric. The files have {choices}.")
    return candidates[0]


def _read(file: Path) -> pd.DataFrame:
    """Return a line for each logged number, with its `metric`, `step` and value as `loss`."""
    try:
        if file.match(_EVENTS):
            lines = pd.DataFrame(_read_events(file))
        elif file.suffix == ".json":
            lines = pd.DataFrame(_read_trainer_state(json.loads(file.read_bytes())["log_history"]))
        else:
            lines = _read_csv(file)
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise RigError(f"{file} cannot be read as loss curves: {error!r:.200}") from None
    if lines.empty:
        raise RigError(f"{file} has no logged numbers.")
    return lines


def _read_trainer_state(history: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for entry in history:
        for name, value in entry.items():
            if isinstance(value, int | float):
                yield {"metric": name, "step": entry["step"], "loss": value}


def _read_events(file: Path) -> Iterator[dict[str, Any]]:
    try:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ModuleNotFoundError:
        raise RigError(f"To read {file.name}, run `pip install tensorboard`.") from None

    start = None
    for event in EventFileLoader(str(file)).Load():  # which gives every scalar as a tensor
        start = start or event.wall_time
        for value in event.summary.value:
            if not value.tensor.dtype:
                continue
            array = make_ndarray(value.tensor)
            if array.dtype.kind == "f" and array.size == 1:
                yield {
                    "metric": value.tag,
                    "loss": array.item(),
                    "step": event.step,
                    "seconds": event.wall_time - start,
                }


def _read_csv(file: Path) -> pd.DataFrame:
    """Cells are read as text, since an empty cell was not logged, while one that says NaN was."""
    table = pd.read_csv(
        file, sep=None, engine="python", dtype=str, keep_default_na=False, encoding="utf-8-sig"
    )
    table = table.rename(columns=str.strip).map(str.strip, na_action="ignore").fillna("")
    key_columns = _find_key_columns(list(table.columns))
    if "step" not in key_columns.values():
        raise RigError(f"{file} has no column of steps. It has {listed([*table.columns], 12)}.")

    metrics = [
        name
        for name in table.columns
        if name not in key_columns and not name.endswith(("__MIN", "__MAX"))
    ]
    # The temporary names cannot clash with one of the file's columns.
    lines = table.melt(
        list(key_columns), metrics, var_name="torchrig metric", value_name="torchrig value"
    )
    lines.columns = [*key_columns.values(), "metric", "loss"]
    if all(" - " in name for name in metrics):  # wandb's charts have a column `RUN - METRIC`
        lines[["run", "metric"]] = lines["metric"].str.rsplit(" - ", n=1, expand=True)
        lines = lines.drop(columns="seconds", errors="ignore")

    is_logged = (lines["loss"] != "") & (lines["step"] != "")
    return _normalize_numbers(lines[is_logged].copy(), file)


def _find_key_columns(headers: list[str]) -> dict[str, str]:
    """Map the headers that are no metrics to their keys, as in {"global_step": "step"}."""
    by_lower_case = {header.lower(): header for header in headers}
    key_columns = {}
    for key, usual_names in _COLUMN_NAMES.items():
        for name in usual_names:
            if name in by_lower_case:
                key_columns[by_lower_case[name]] = key
                break
    return key_columns


def _normalize_numbers(lines: pd.DataFrame, file: Path) -> pd.DataFrame:
    """Rewrite a spreadsheet's numbers as text that `pd.to_numeric` reads rightly."""
    has_separator = lines["step"].str.contains(r"\d[., ]\d{3}(?!\d)")
    if has_separator.any():
        step = lines["step"][has_separator].iloc[0]
        raise RigError(f"{file} has the step {step!r}. Write steps with no thousands separator.")

    for name in lines.columns.intersection(["loss", "seconds"]):  # decimal commas
        lines[name] = lines[name].str.replace(r"^(-?\d+),(\d+)", r"\1.\2", regex=True)
    lines["loss"] = lines["loss"].str.replace(r"(?i)^nan$", "", regex=True)  # which becomes NaN
    for name in lines.columns.intersection(["seconds", "seed", "group"]):
        lines[name] = lines[name].mask(lines[name] == "")
    return lines
