"""A command's time over the baseline's, for equal work.

A step with half the batch is shorter without being faster. So where two commands' steps differ in
their tokens or samples, the ratio is of the time for each token or sample.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from torchrig.core.record import PARTIAL
from torchrig.features.script.rounds import MeasuredCommand, time_ratios
from torchrig.features.script.script_run import ScriptRun
from torchrig.features.script.step_work import StepWork

_SAME_WITHIN = 0.01  # amounts of work that differ by less than this share are equal


@dataclass(frozen=True)
class TimeRatio:
    """A command's time over the baseline's, in each round in which both ran once."""

    by_round: list[float]
    per: str | None = None  # "token" or "sample", or None if the steps do equal work
    explanation: str | None = None
    doubt: str | None = None  # a warning that withholds the verdict


def compare(
    measured: MeasuredCommand,
    work: StepWork,
    baseline: MeasuredCommand,
    baseline_work: StepWork,
) -> TimeRatio:
    """Return the ratio of the steps' times, corrected for any difference in their work."""
    step_ratios = time_ratios(measured, baseline)
    name = baseline.command.name
    unit = _unit_of_work(measured, work, baseline, baseline_work)
    if unit is None:
        if _are_equal(_input_sizes(measured), _input_sizes(baseline)):
            return TimeRatio(step_ratios)
        text = (
            f"its inputs differ in size from those of {name}, and their samples were not counted,"
            " so the ratio is for steps of unequal work. State `samples` to settle it"
        )
        return TimeRatio(step_ratios, explanation=text, doubt=f"{PARTIAL}: {text}")

    amounts = _amounts(measured, work, unit)
    baseline_amounts = _amounts(baseline, baseline_work, unit)
    if _are_equal(amounts, baseline_amounts):
        return TimeRatio(step_ratios)

    rounds = zip(step_ratios, amounts, baseline_amounts, strict=True)
    by_round = [ratio * baseline_amount / amount for ratio, amount, baseline_amount in rounds]
    text = (
        f"its step has {fmean(amounts):,.0f} {unit}s, and that of {name} has"
        f" {fmean(baseline_amounts):,.0f}, so the ratio is of the time for each {unit}"
    )
    return TimeRatio(by_round, per=unit, explanation=text)


def _unit_of_work(
    measured: MeasuredCommand,
    work: StepWork,
    baseline: MeasuredCommand,
    baseline_work: StepWork,
) -> str | None:
    """Return "token" or "sample", or None if neither was counted for both commands."""
    if not (work.is_counted and baseline_work.is_counted):
        return None
    have_samples = work.has_samples and baseline_work.has_samples
    if not (work.has_tokens and baseline_work.has_tokens):
        return "sample" if have_samples else None

    # The same samples with less padding are the same work, done in fewer tokens.
    if have_samples and (_is_padded(measured, work) or _is_padded(baseline, baseline_work)):
        samples = _amounts(measured, work, "sample")
        if _are_equal(samples, _amounts(baseline, baseline_work, "sample")):
            return "sample"
    return "token"


def _is_padded(measured: MeasuredCommand, work: StepWork) -> bool:
    return work.padding_share > 0 or work.shapes_vary(measured.runs[0])


def _amounts(measured: MeasuredCommand, work: StepWork, unit: str) -> list[float]:
    """Return each run's samples in a step, or its tokens without their padding."""
    if unit == "sample":
        return _mean_by_run(measured, work.samples)
    return [tokens * (1 - work.padding_share) for tokens in _mean_by_run(measured, work.tokens)]


def _input_sizes(measured: MeasuredCommand) -> list[float]:
    """Return each run's number of input elements in a step, over all ranks."""

    def size(run: ScriptRun, index: int) -> float:
        shapes = []
        for report, first_report in zip(run.reports, measured.first_outcome.reports, strict=True):
            # A step with an evaluation shows no shapes, so those of a counted step stand in.
            shapes += report["steps"][index]["shapes"] or first_report["work"][0]["shapes"]
        return sum(map(math.prod, shapes))

    return _mean_by_run(measured, size)


def _mean_by_run(
    measured: MeasuredCommand, amount: Callable[[ScriptRun, int], float]
) -> list[float]:
    return [fmean(amount(run, index) for index in run.sampled_steps) for run in measured.runs]


def _are_equal(amounts: list[float], baseline_amounts: list[float]) -> bool:
    return math.isclose(fmean(amounts), fmean(baseline_amounts), rel_tol=_SAME_WITHIN)
