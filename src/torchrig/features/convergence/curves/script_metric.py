"""Chooses the metric by which commands are judged, and says when it cannot give a verdict.

That is the config's `metric`, or else the scripts' only validation loss, or else the training loss.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from torchrig.core.errors import RigError
from torchrig.core.metrics import Direction
from torchrig.features.convergence.curves import metric_names
from torchrig.features.convergence.curves.readers.series import STEP
from torchrig.features.convergence.curves.runs import Run
from torchrig.features.convergence.curves.script_logs import ScriptLogs, describe_metrics

TRAINING_LOSS = "training loss"
_DEFAULT_ROUNDING = 2**-8  # that of bfloat16, for an older record that does not state its own


class CommandRun(NamedTuple):
    arm: str
    training: Run  # the loss that the script called backward on
    facts: dict[str, Any]  # its record's table Run
    logs: ScriptLogs | None

    def __str__(self) -> str:
        return f"{self.arm} with seed {self.training.seed}"


@dataclass(frozen=True)
class ChosenMetric:
    name: str
    runs: list[Run]  # in the order of the command runs
    unit: str = STEP
    note: str | None = None  # where it came from, if it is not the training loss
    doubts: dict[str, str] = field(default_factory=dict)  # by arm, why it can give no verdict
    is_missing: bool = False  # the config's metric was not found, and `runs` only stand in for it


def choose(runs: list[CommandRun], arm: dict[str, Any]) -> ChosenMetric:
    """Return the metric that the runs are judged by, with each run's curve of it.

    `arm` is the field of that name in any run's record. It has the config's `metric` and `better`.
    """
    metric = arm.get("metric")
    if metric:
        try:
            return _read_metric(runs, metric, arm["better"])
        except RigError as error:
            doubts = dict.fromkeys((run.arm for run in runs), str(error))
            return replace(_training_loss(runs, doubts), is_missing=True)

    advice = "Name a validation metric with `metric`."
    validation_loss = _only_validation_loss(runs)
    if validation_loss:
        try:
            return _read_metric(runs, validation_loss, "lower")
        except RigError as error:
            advice = str(error)
    else:
        advice += f" {describe_metrics([run.logs for run in runs if run.logs])}"
    differences = _find_unlike_starts(runs, arm["baseline"])
    return _training_loss(runs, {name: f"{text} {advice}" for name, text in differences.items()})


def _training_loss(runs: list[CommandRun], doubts: dict[str, str]) -> ChosenMetric:
    # Records of early releases have no logs. They keep the name `loss`, since their report must
    # stay as it was for their archive to verify.
    name = TRAINING_LOSS if any(run.logs for run in runs) else "loss"
    return ChosenMetric(name, [run.training for run in runs], doubts=doubts)


def _only_validation_loss(runs: list[CommandRun]) -> str | None:
    """Return the one held-out loss that the runs report, in whatever spelling."""
    names = {name for run in runs if run.logs for name in run.logs.metrics()}
    falling = [name for name in names if metric_names.direction(name) == "lower"]
    for split in (metric_names.VALIDATION, metric_names.TEST):
        losses = [name for name in falling if metric_names.is_loss_of(name, split)]
        if losses:
            is_only_one = len(set(map(metric_names.meaning, losses))) == 1
            return metric_names.choose_metric(losses) if is_only_one else None
    return None


def _read_metric(runs: list[CommandRun], metric: str, better: Direction) -> ChosenMetric:
    """Read `metric` from every run's logs. A RigError says why the runs cannot be judged by it."""
    metric_runs = []
    units = set()
    spellings = {}
    for run in runs:
        if run.logs is None:
            raise RigError(f"The logs of {run} are gone, so run the entry again with --force.")
        spelling = run.logs.find(metric)
        if not spelling:
            raise RigError(_describe_absence(run, run.logs, metric))
        try:
            curve = run.logs.curve(spelling, has_ended=run.facts["has_ended"])
        except RigError as error:
            raise RigError(f"The `{metric}` of {run} is unclear: {error}") from None
        if curve.seconds is not None and curve.seconds[-1] == 0:
            raise RigError(f"{run} logged `{metric}` only before it trained. Raise `steps`.")

        values = curve.values.copy()
        if run.facts["has_diverged"]:  # an accuracy stays finite, and the last one may be too early
            values[-1] = np.nan
        metric_runs.append(
            replace(
                run.training, steps=curve.steps, losses=values, seconds=curve.seconds, better=better
            )
        )
        units.add(curve.unit)
        spellings[metric_names.meaning(spelling)] = spelling

    if len(spellings) > 1:
        names = " and ".join(f"`{name}`" for name in spellings.values())
        raise RigError(f"The runs report {names}, which may not be the same metric.")
    if len(units) > 1:
        raise RigError(f"The runs log `{metric}` by {' and by '.join(sorted(units))}.")
    (spelling,) = spellings.values()
    note = f"The metric is the scripts' own `{spelling}`, and {better} is better."
    return ChosenMetric(metric, metric_runs, units.pop(), note)


def _describe_absence(run: CommandRun, logs: ScriptLogs, metric: str) -> str:
    text = f"{run} logged no `{metric}`. {describe_metrics([logs])}"
    if run.facts["logs_too_large"]:
        text += f" These logs were too large to keep: {run.facts['logs_too_large']}."
    if not run.facts["has_ended"]:
        text += f" It was stopped after {run.training.steps[-1]:,.0f} steps (`steps`)."
    return text


def _find_unlike_starts(runs: list[CommandRun], baseline: str) -> dict[str, str]:
    """Say, for each arm whose training starts unlike the baseline's, what the difference is.

    A script that scales or defines its loss differently would otherwise seem to learn better.
    """
    baseline_facts = {run.training.seed: run.facts for run in runs if run.arm == baseline}
    differences = {}
    for run in runs:
        if run.training.seed in baseline_facts:
            difference = _describe_difference(run.facts, baseline_facts[run.training.seed])
            if difference:
                differences[run.arm] = (
                    f"With seed {run.training.seed}, {difference}, so the two training losses may"
                    " not measure the same thing."
                )
    return differences


def _describe_difference(facts: dict[str, Any], baseline: dict[str, Any]) -> str | None:
    """Describe how a run's first loss or its dropout differs from the baseline's, if it does."""
    # A command stores its first loss where a model stores the checksum of its first weights.
    loss = facts.get("weights")
    baseline_loss = baseline.get("weights")
    if loss is None or baseline_loss is None:  # a NaN, which has a verdict of its own
        return None
    rounding = max(side.get("rounding", _DEFAULT_ROUNDING) for side in (facts, baseline))
    if not math.isclose(loss, baseline_loss, rel_tol=rounding):
        return f"its first loss is {loss:.6g}, and the baseline's is {baseline_loss:.6g}"
    if facts.get("dropout") != baseline.get("dropout"):
        return f"its dropout is {facts['dropout']}, and the baseline's is {baseline['dropout']}"
    return None
