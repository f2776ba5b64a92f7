"""Finds the logs in a folder, and reads each with the reader for its format."""

import csv
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path

from torchrig.core import event_records
from torchrig.core.errors import RigError
from torchrig.core.garbage_collector import paused_collector
from torchrig.features.convergence.curves import metric_names
from torchrig.features.convergence.curves.readers import mlflow_store, run_names
from torchrig.features.convergence.curves.readers.csv_files import read_csv
from torchrig.features.convergence.curves.readers.event_files import read_events
from torchrig.features.convergence.curves.readers.json_files import read_json
from torchrig.features.convergence.curves.readers.series import NotALog, Series
from torchrig.features.convergence.curves.readers.text_logs import read_text


class Format(IntEnum):
    """If a run is logged in several formats, the first is preferred."""

    TRAINER_STATE = 0
    EVENTS = 1
    MLFLOW = 2
    CSV = 3
    JSON = 4
    TEXT = 5
    UNSUPPORTED = 6


_TRAINER_STATE_FILE = "trainer_state.json"
_FORMAT_BY_SUFFIX = {
    **dict.fromkeys([".csv", ".tsv"], Format.CSV),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], Format.JSON),
    **dict.fromkeys([".log", ".txt", ".out", ".err", ".stdout", ".stderr"], Format.TEXT),
    **dict.fromkeys([".gz", ".zip", ".xlsx", ".parquet", ".wandb"], Format.UNSUPPORTED),
}
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
# Matched at the start of a file's name, so its `\.` stands for hidden files.
_NEVER_A_LOG = re.compile(r"\.|(tokenizer|vocab|merges|requirements)\b|.*config\.json$")
_TENSORBOARD_DOWNLOAD = re.compile(r"run[-_](?P<run>.*)-tag-(?P<tag>.+)")


@dataclass
class Log:
    """One file of metrics, or one run's folder in MLflow, with its series or with its error."""

    file: Path
    format: Format
    place: Path  # what its run is named after: the file without its suffix, or a folder
    series: list[Series] = field(default_factory=list)
    error: RigError | None = None
    group: str | None = None  # if the command line names one


def read_logs(path: Path) -> list[Log]:
    """Read a file, or all logs in a folder. Only a log in a folder may have an `error`."""
    if not path.exists():
        raise RigError(f"{path} is no file and no folder.")
    with paused_collector():
        logs = [_read_log(file) for file in (_find_logs(path) if path.is_dir() else [path])]
    if not logs:
        raise RigError(f"{path} has no CSV, JSON, event or log files.")
    if path.is_file() and logs[0].error:
        raise logs[0].error
    return logs


def _format_of(file: Path) -> Format | None:
    if file.is_dir():
        return Format.MLFLOW
    if file.name == _TRAINER_STATE_FILE:
        return Format.TRAINER_STATE
    if event_records.is_event_file(file.name):
        return Format.EVENTS
    return _FORMAT_BY_SUFFIX.get(file.suffix.lower())


def _find_logs(root: Path) -> list[Path]:
    """Return the logs in the order of their names. A folder with several links is read once."""
    files = []
    seen_folders = set()
    for folder_name, subfolders, names in os.walk(root, followlinks=True):
        folder = Path(folder_name)
        subfolders[:] = sorted(
            (name for name in subfolders if not name.startswith((".", "__"))),
            key=lambda name: (folder / name).is_symlink(),
        )
        if folder.resolve() in seen_folders:
            subfolders.clear()
        elif mlflow_store.is_run_folder(folder):
            subfolders.clear()
            files.append(folder)
        else:
            if _CHECKPOINT.fullmatch(folder.name):
                names = [name for name in names if name == _TRAINER_STATE_FILE]
            candidates = [folder / name for name in names if not _NEVER_A_LOG.match(name)]
            files += [
                file for file in candidates if file.is_file() and _format_of(file) is not None
            ]
        seen_folders.add(folder.resolve())
    return sorted(_without_old_checkpoints(files), key=_natural_order)


def _natural_order(file: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(file))]


def _without_old_checkpoints(files: list[Path]) -> list[Path]:
    """Keep at most the last checkpoint of each run of transformers' Trainer.

    Each checkpoint repeats the whole history. Even the last is dropped if the state in the run's
    own folder goes as far.
    """
    kept = []
    checkpoints_by_run: dict[Path, dict[int, Path]] = defaultdict(dict)
    for file in files:
        match = _CHECKPOINT.fullmatch(file.parent.name)
        if match:
            checkpoints_by_run[file.parent.parent][int(match[1])] = file
        else:
            kept.append(file)

    for folder, checkpoints in checkpoints_by_run.items():
        last_step = max(checkpoints)
        if _saved_step(folder / _TRAINER_STATE_FILE) < last_step:
            kept.append(checkpoints[last_step])
    return kept


def _saved_step(state: Path) -> int:
    """Return the step at which Trainer saved its state, or -1 if that is not known.

    Only the file's start is read. Trainer sorts its keys, so `global_step` stands before the long
    history.
    """
    if not state.is_file():
        return -1
    with state.open("rb") as stream:
        match = re.search(rb'"global_step": *(\d+)', stream.read(4096))
    return int(match[1]) if match else -1


def _read_log(file: Path) -> Log:
    file_format = _format_of(file)
    # Links are not resolved, since a link's own name names its run.
    place = Path(os.path.abspath(file))  # noqa: PTH100
    if file_format in (Format.TRAINER_STATE, Format.EVENTS, Format.MLFLOW):
        place = place.parent
    elif file_format is not None:
        place = place.with_suffix("")

    log = Log(file, Format.TEXT if file_format is None else file_format, place)
    try:
        log.series = _read_series(file, log.format)
        if not log.series:
            raise NotALog("It has no logged numbers.")
    except RigError as error:
        log.error = type(error)(f"{file} cannot be read as curves. {error}")
    except (OSError, ValueError, csv.Error) as error:
        log.error = RigError(f"{file} cannot be read as curves: {error!s:.200}.")
    _take_metric_from_place(log)
    return log


def _read_series(file: Path, file_format: Format) -> list[Series]:
    if file_format == Format.UNSUPPORTED:
        raise NotALog("Unpack it, or export it as CSV.")
    if file_format == Format.EVENTS:
        return read_events(file)
    if file_format == Format.MLFLOW:
        return mlflow_store.read_run_folder(file)

    text = file.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text[:100]:
        raise NotALog("It is not UTF-8 text. Save it as UTF-8.")
    if file_format == Format.CSV:
        return read_csv(text)
    return read_text(text) if file_format == Format.TEXT else read_json(text)


def _take_metric_from_place(log: Log) -> None:
    """Move a metric or a split that the log's place names into the names of its series.

    The last name in a path may say what was logged, as `seed1_val_loss` and `seed1/validation` do.
    Those words are then no part of the run's name. This changes `log` in place.
    """
    name = log.place.name
    metrics = {series.metric for series in log.series}
    download = _TENSORBOARD_DOWNLOAD.fullmatch(name)

    if metrics == {metric_names.UNNAMED}:
        run, metric = download.groups() if download else run_names.separate_metric(name)
        new_names = {metric_names.UNNAMED: metric}
    elif log.format == Format.EVENTS and _is_folder_of_add_scalars(name, metrics):
        run = ""
        new_names = dict.fromkeys(metrics, name)
    else:
        run, split = run_names.separate_split(name)
        if not split or (log.format == Format.TRAINER_STATE and not run):
            return
        is_held_out = split != metric_names.TRAINING
        metrics_name_a_split = any(map(metric_names.split_of, metrics))
        new_names = {}
        if is_held_out and not metrics_name_a_split:
            new_names = {metric: f"{split}/{metric}" for metric in metrics}

    log.place = log.place.parent / run
    log.series = [
        replace(series, metric=new_names.get(series.metric, series.metric)) for series in log.series
    ]


def _is_folder_of_add_scalars(folder_name: str, tags: set[str]) -> bool:
    """`add_scalars("loss", {"val": ...})` writes the tag `loss` into the folder `loss_val`."""
    return len(tags) == 1 and folder_name.startswith(min(tags).replace("/", "_") + "_")
