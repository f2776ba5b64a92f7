"""Reads one run of a command: the metrics that it printed or wrote, and when it logged them."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchrig.core.errors import RigError, listed
from torchrig.core.record import CLOCK_FILE, LOGS_FOLDER, Record
from torchrig.features.convergence.curves import metric_names
from torchrig.features.convergence.curves.intervals import Values
from torchrig.features.convergence.curves.readers.files import read_logs
from torchrig.features.convergence.curves.readers.logged_run import LoggedCurve, LoggedRun
from torchrig.features.convergence.curves.readers.series import EPOCH, STEP, NotALog


class MetricCurve(NamedTuple):
    steps: Values
    values: Values
    seconds: Values | None  # of training, if the values could be placed among the optimizer's steps
    unit: str  # what `steps` counts


@dataclass(frozen=True)
class ScriptLogs:
    """What one run of a script logged itself, and what torchrig saw of its steps meanwhile."""

    sources: list[LoggedRun]  # what the script wrote to files, and then what it printed
    unreadable: list[str]  # the names of damaged files
    seconds: Values  # of training before the first optimizer step, and after each
    evaluations: Values  # the number of optimizer steps before each evaluation that was seen

    def metrics(self) -> set[str]:
        return {name for source in self.sources for name in source.metrics()}

    def find(self, metric: str) -> str | None:
        """Return the script's own name for a metric, or None.

        A name without a split, such as `accuracy`, also finds `val accuracy` or `test accuracy`, if
        the script has only one of the two.
        """
        spelling = metric_names.find_spelling(metric, self.metrics())
        if spelling or metric_names.split_of(metric):
            return spelling
        held_out = [metric_names.VALIDATION, metric_names.TEST]
        names = [self.find(f"{split} {metric}") for split in held_out]
        names = [name for name in names if name]
        return names[0] if len(names) == 1 else None

    def curve(self, metric: str, *, has_ended: bool) -> MetricCurve:
        """Read a metric from the source that has the most of it. A file may lag behind."""
        curves = []
        errors = []
        for source in self.sources:
            try:
                curves += [source.curve(metric)] if source.has(metric) else []
            except RigError as error:
                errors.append(error)
        if not curves:
            raise errors[0]
        logged = max(curves, key=lambda curve: len(curve.points))

        values = logged.points["loss"].to_numpy()
        steps = self._optimizer_steps(logged, has_ended)
        if steps is None:
            return MetricCurve(logged.points["step"].to_numpy(), values, None, logged.unit)
        seconds = np.interp(steps, np.arange(len(self.seconds)), self.seconds)

        own_steps = logged.points["step"].to_numpy()
        if logged.unit == STEP and np.abs(own_steps - steps).max() <= 1:  # it may count from 0
            steps = own_steps
        return MetricCurve(steps, values, seconds, STEP)

    def _optimizer_steps(self, logged: LoggedCurve, has_ended: bool) -> Values | None:
        """Return the number of optimizer steps before each value, if that can be told.

        A script may count epochs, micro-batches or samples, and call any of them a step.
        """
        counts = logged.points["step"].to_numpy()
        step_count = len(self.seconds) - 1

        # The script may have logged one value for each evaluation that was seen. An evaluation
        # before training is often a check, whose result is not logged, so try without it too.
        for evaluations in (self.evaluations, self.evaluations[self.evaluations > 0]):
            if len(evaluations) == len(counts) and _are_in_proportion(counts, evaluations):
                return evaluations

        # Its steps may be optimizer steps, if the last is within one logging interval of the end.
        intervals = np.diff(counts, prepend=0)
        reaches_the_end = step_count - intervals.max() - 1 <= counts[-1] <= step_count + 1
        if logged.unit == STEP and reaches_the_end:
            return counts

        # It may have logged after every epoch, with the same number of steps in each.
        is_every_epoch = logged.unit == EPOCH and counts[0] <= 1 and (intervals[1:] == 1).all()
        if is_every_epoch and has_ended and step_count % len(counts) == 0:
            return np.linspace(0, step_count, len(counts) + 1)[1:]
        return None


def _are_in_proportion(counts: Values, steps: Values) -> bool:
    """Whether two counters grow together, but for their last stretch, which may be cut short."""
    rates = (np.diff(steps) / np.diff(counts))[:-1]
    return not len(rates) or bool(rates.max() <= 2 * rates.min())


def read_script_logs(record: Record, job_folder: Path) -> ScriptLogs | None:
    """Read a run's logs. A record from an early release, or one without its files, has none."""
    for name in record["artifacts"]:
        clock = job_folder / name
        if clock.match(f"command-*/{CLOCK_FILE}") and clock.is_file():
            return _read_command_folder(clock.parent.absolute())
    return None


# A report joins its runs many times, and the folder of a finished job's attempt never changes.
@functools.lru_cache(maxsize=256)
def _read_command_folder(folder: Path) -> ScriptLogs:
    sources = []
    unreadable = []
    for name, pattern in (("its files", f"{LOGS_FOLDER}*"), ("its output", "output*.txt")):
        source = LoggedRun(name)
        for path in sorted(folder.glob(pattern)):
            try:
                logs = read_logs(path)
            except RigError:  # it printed no numbers
                continue
            for log in logs:
                if log.error and not isinstance(log.error, NotALog):
                    unreadable.append(log.file.name)
                # The file's name may reach the report, which must not depend on where it is drawn.
                log.file = log.file.relative_to(folder)
                source.pieces += [(log, series) for series in log.series]
        sources.append(source)

    clock = json.loads((folder / CLOCK_FILE).read_bytes())
    return ScriptLogs(
        sources,
        unreadable,
        seconds=np.array(clock["seconds"], dtype=float),
        evaluations=np.array(clock["evaluations"], dtype=float),
    )


def describe_metrics(all_logs: list[ScriptLogs]) -> str:
    """Name the metrics that were seen, with the well-known ones first."""
    names = {name for logs in all_logs for name in logs.metrics()}
    ordered = sorted(names, key=lambda name: (not metric_names.direction(name), name))
    text = "No metric was seen in the output or in a log file."
    if names:
        text = f"The metrics that were seen are {listed([f'`{name}`' for name in ordered], 12)}."
    unreadable = sorted({name for logs in all_logs for name in logs.unreadable})
    return f"{text} These could not be read: {listed(unreadable)}." if unreadable else text
