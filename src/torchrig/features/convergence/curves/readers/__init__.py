"""Reads the metrics that training runs logged, in the formats in which people keep them.

`files` finds the logs, and a reader for each format turns them into `Series`. `grouping` sorts
those into runs and groups, and `logged_run` joins one run's series into a curve. Whatever is
unclear is refused, and whatever is left out gets a note.

A place is the path that a run is named after, such as `fp8/seed1` for both `fp8/seed1.csv` and
`fp8/seed1/metrics.csv`. `places` maps each log's own place to that of its run.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from torchrig.core.errors import RigError, listed, nearest
from torchrig.core.metrics import Direction
from torchrig.features.convergence.curves import metric_names
from torchrig.features.convergence.curves.intervals import Values
from torchrig.features.convergence.curves.readers import grouping, run_names
from torchrig.features.convergence.curves.readers.files import Log, read_logs
from torchrig.features.convergence.curves.readers.grouping import PlacedRun
from torchrig.features.convergence.curves.readers.logged_run import LoggedCurve, LoggedRun
from torchrig.features.convergence.curves.readers.series import NotALog


class Curves(NamedTuple):
    frame: pd.DataFrame  # for `compare_curves`
    metric: str
    better: Direction
    unit: str  # what the column `step` counts
    notes: list[str]


def read_run(path: Path) -> LoggedRun:
    """Read all that one run logged in a file or a folder.

    The result's `metrics()` names every metric that was seen, and `curve(metric)` gives one of
    them. Files that hold no curves are passed over.
    """
    run = LoggedRun(path.name)
    for log in read_logs(path):
        if log.error and not isinstance(log.error, NotALog):
            raise log.error
        run.pieces += [(log, series) for series in log.series]
    return run


def read_curves(
    sources: Sequence[str], metric: str | None = None, better: Direction | None = None
) -> Curves:
    """Read one metric of many runs. A source is a file or a folder, or GROUP=PATH."""
    logs = [log for source in sources for log in _read_source(source)]
    places = run_names.run_places({log.place for log in logs})
    all_runs = grouping.collect_runs(logs, places)
    if not all_runs:
        raise next(log.error for log in logs if log.error)

    metric = metric or metric_names.choose_metric(
        {name for run in all_runs for name in run.logged.main_metrics()}
    )
    runs = [run for run in all_runs if run.logged.has(metric)]
    if not runs:
        seen = {name for run in all_runs for name in run.logged.metrics()}
        raise RigError(f"No file has the metric {metric!r}. {nearest(metric, seen)}")
    _require_metric_in_every_run(all_runs, runs, metric)
    notes = _account_for_other_files(logs, places, runs, metric)

    grouping.name_and_group(runs)
    curves = [run.logged.curve(metric) for run in runs]
    _require_one_unit(runs, curves)
    _require_no_copies(runs, curves)
    frames = []
    for run, curve in zip(runs, curves, strict=True):
        frames.append(curve.points.assign(group=run.group, run=run.logged.name, seed=run.seed))
        notes += curve.notes

    better = better or metric_names.direction(metric)
    if not better and metric == metric_names.UNNAMED and all(map(_falls, curves)):
        better = "lower"
        notes.append("The values have no name. They fall in every run, and are taken for a loss.")
    if not better:
        raise RigError(
            f"The name {metric!r} does not say what is better. Add --better lower or higher."
        )
    return Curves(pd.concat(frames, ignore_index=True), metric, better, curves[0].unit, notes)


def _read_source(source: str) -> list[Log]:
    if "=" not in source or Path(source).exists():
        return read_logs(Path(source))
    group, _, path = source.partition("=")
    logs = read_logs(Path(path))
    for log in logs:
        log.group = group
    return logs


def _require_metric_in_every_run(
    all_runs: list[PlacedRun], runs: list[PlacedRun], metric: str
) -> None:
    """Refuse a run that lacks the metric. `runs` are those of `all_runs` that have it.

    A run that died before its first evaluation must not vanish from its group. But some of
    `all_runs` are only further logs of a run that has the metric, and those are let through.
    """

    def identity(run: PlacedRun) -> tuple[object, ...]:
        return run.place, run.labels.group, run.labels.run, run.labels.run_id, run.labels.seed

    complete = set(map(identity, runs))
    places = {run.place for run in runs}
    for run in all_runs:
        label = run.labels.run or run.labels.seed
        is_unlabelled_log_of_a_run = run.place in places and not label
        if identity(run) in complete or is_unlabelled_log_of_a_run:
            continue
        has_known_metric = any(map(metric_names.direction, run.logged.metrics()))
        if has_known_metric and not _is_in_folder_of_one_run(run.place, runs):
            name = f"{run.logged.name} ({label})" if label else run.logged.name
            raise RigError(
                f"{name} has no {metric!r}, which other runs have. Leave it out, or name a --metric"
                f" that all runs have. It has {listed(sorted(run.logged.metrics()), 12)}."
            )


def _is_in_folder_of_one_run(place: Path, runs: list[PlacedRun]) -> bool:
    """Whether a file lies in a folder that belongs to a single run."""
    for folder in place.parents:
        runs_inside = [run for run in runs if run.place.is_relative_to(folder)]
        if runs_inside:
            is_run_folder = runs_inside[0].place == folder or run_names.is_name_of_run(folder.name)
            return len(runs_inside) == 1 and is_run_folder
    return False


def _account_for_other_files(
    logs: list[Log], places: dict[Path, Path], runs: list[PlacedRun], metric: str
) -> list[str]:
    """Refuse a file without the metric that may be a run, and return a note on the others."""
    used_files = {log.file for run in runs for log, _ in run.logged.pieces}
    used_formats = {(run.place, log.format) for run in runs for log, _ in run.logged.pieces}
    run_places = {run.place for run in runs}
    root = Path(os.path.commonpath([place.parent for place in run_places]))

    skipped = []
    for log in logs:
        if log.file in used_files:
            continue
        place = places[log.place]
        is_damaged = log.error and not isinstance(log.error, NotALog)
        if place in run_places or _is_in_folder_of_one_run(place, runs):
            # The file belongs to a run that was read, but may hold a lost part of its curve.
            may_be_run = bool(is_damaged) and (place, log.format) in used_formats
        else:
            parts = place.relative_to(root).parts if place.is_relative_to(root) else [place.name]
            is_numbered = any(map(run_names.is_name_of_run, parts))
            has_namesake = any(file.name == log.file.name for file in used_files)
            may_be_run = bool(is_damaged) or is_numbered or has_namesake
        if may_be_run:
            raise log.error or RigError(f"{log.file} has no {metric!r}, which other runs have.")
        skipped.append(str(log.file))
    return [f"No {metric} was read from {listed(skipped, 6)}."] if skipped else []


def _require_one_unit(runs: list[PlacedRun], curves: list[LoggedCurve]) -> None:
    for run, curve in zip(runs, curves, strict=True):
        if curve.unit != curves[0].unit:
            raise RigError(
                f"{runs[0].logged.name} is logged by {curves[0].unit}, and {run.logged.name} by"
                f" {curve.unit}. Export all runs in the same way."
            )


def _require_no_copies(runs: list[PlacedRun], curves: list[LoggedCurve]) -> None:
    """A run that counts twice would make its group's interval too narrow."""
    earlier_by_group: dict[str, list[tuple[str, Values]]] = defaultdict(list)
    for run, curve in zip(runs, curves, strict=True):
        losses = curve.points["loss"].to_numpy()
        for name, earlier in earlier_by_group[run.group]:
            if _is_copy(losses, earlier) or _is_copy(earlier, losses):
                raise RigError(
                    f"{name} and {run.logged.name} have the same values throughout, so they count"
                    " as one run. Leave a copy out, or check that the seed is used."
                )
        earlier_by_group[run.group].append((run.logged.name, losses))


def _is_copy(copy: Values, original: Values) -> bool:
    """Whether `copy` is `original`, perhaps as float32 or printed with fewer decimals."""
    if len(copy) != len(original):
        return False
    ends_alike = abs(copy[-1] - original[-1]) < 0.01  # which is false if either ends in NaN
    if not ends_alike:
        return False
    versions = (original.round(decimals) for decimals in (2, 3, 4, 5, 6, 20))
    is_same = any(np.allclose(copy, version, rtol=2e-7, atol=0) for version in versions)
    return is_same and len(np.unique(copy)) > 2


def _falls(curve: LoggedCurve) -> bool:
    losses = curve.points["loss"].dropna()
    return len(losses) > 1 and losses.iloc[-1] < losses.iloc[0]
