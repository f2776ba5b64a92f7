"""`torchrig.compare_curves`: whether each group of runs learns as well as the baseline's.

The verdict comes from the 95% interval of the difference of the mean final losses. It is
`equivalent` if the interval lies within the margin, `better` or `worse` if it excludes zero, and
otherwise `undecided`. docs/convergence.md gives the reasons for each rule.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from torchrig.core import stats
from torchrig.core.errors import RigError, counted, listed, nearest
from torchrig.core.formatting import amount, plain
from torchrig.core.metrics import Direction
from torchrig.features.convergence.curves.intervals import MeanEstimate, Values, estimate_difference
from torchrig.features.convergence.curves.runs import (
    Run,
    group_runs,
    losses_at,
    pair_by_seed,
    shared_steps,
    step_label,
)

BETTER = "better"
WORSE = "worse"
EQUIVALENT = "equivalent"
UNDECIDED = "undecided"
_RELATIONS = {
    BETTER: "better than",
    WORSE: "worse than",
    EQUIVALENT: "equivalent to",
    UNDECIDED: "undecided against",
}
_LARGEST_LOG = 700  # whose exponential is still a float
_ROUNDING = 1e-6  # of a float32 loss. A steady difference below this share of it is no evidence
# A run has ended early below this share of the steps of the longest in its group. Between groups
# there is more room, since a recipe is often tuned by cutting a few steps.
_WHOLE_RUN = 0.99
_WHOLE_GROUP = 0.95


@dataclass(frozen=True)
class Question:
    """What is asked of each group, and the words for the answer."""

    baseline: Any
    margin: float | None = None
    target: float | None = None
    unequal_lengths: bool = False  # whether runs are meant to end at different steps
    metric: str = "loss"
    unit: str = "step"  # what a run's steps count
    # What to do about runs that end at different steps.
    remedy: str = (
        "If that is intended, pass --unequal-lengths, or `unequal_lengths=True` in Python."
    )


@dataclass(frozen=True)
class Target:
    """How a group reaches the target loss. A run that never does counts as infinitely late."""

    runs: int
    reached: int
    steps: float  # the median over all runs
    seconds: float | None


@dataclass(frozen=True)
class Verdict:
    """How one group of runs compares with the baseline's. Its `str` says so in sentences."""

    group: Any
    baseline: Any
    verdict: str
    difference: float  # of the mean final losses. More than 0 is worse, unless higher is better
    low: float  # NaN without an interval
    high: float
    paired: bool
    margin: float | None
    reason: str = ""  # what a reader must know besides the interval
    seeds_needed: int | None = None  # to decide an undecided verdict, with those already run
    parts_at: float | None = None  # the first step at which the curves differ
    time: stats.Ratio | None = None  # of the whole runs
    time_at_equal_loss: stats.Ratio | None = None  # to the worst final loss of any run
    target: Target | None = None
    baseline_target: Target | None = None
    metric: str = "loss"

    @property
    def time_ratio(self) -> float | None:
        return self.time.value if self.time else None

    @property
    def speedup_survives(self) -> bool | None:
        """Whether it is still faster at equal loss. None if its runs are not faster at all."""
        if not _is_below_one(self.time):
            return None
        return self.verdict != WORSE and _is_below_one(self.time_at_equal_loss)

    def __str__(self) -> str:
        text = f"{self.group} is {_RELATIONS[self.verdict]} {self.baseline}"
        if math.isfinite(self.difference):
            ends = (self.low, self.high) if math.isfinite(self.low) else (None, None)
            text += f": its final {self.metric} differs by {amount(self.difference, '', *ends)}"
            if self.margin:
                text += f", with a margin of {plain(self.margin)}"
        text += "."

        if self.reason:
            text += f" {self.reason}"
        if self.seeds_needed:
            text += f" About {self.seeds_needed:,} seeds in all would decide it."
        return text


def compare_curves(
    frame: pd.DataFrame,
    baseline: Any,
    margin: float | None = None,
    target: float | None = None,
    *,
    better: Direction = "lower",
    unequal_lengths: bool = False,
) -> dict[Any, Verdict]:
    """Judge each other group's final loss against that of the group `baseline`.

    `frame` has the columns group, run, step and loss, and optionally seconds and seed. Runs are
    paired by their seeds. `margin` is a difference that does not matter, and `target` a loss.
    With `better="higher"`, the column loss is a score. Runs that end at different steps get a
    verdict only with `unequal_lengths`.
    """
    groups = group_runs(frame, better)
    require_baseline(groups, baseline)
    return judge_groups(groups, Question(baseline, margin, target, unequal_lengths))


def require_baseline(groups: dict[Any, list[Run]], baseline: Any) -> None:
    if baseline not in groups:
        hint = nearest(baseline, map(str, groups))
        raise RigError(f"No group is called {baseline!r}, so it cannot be the baseline. {hint}")
    if len(groups) == 1:
        raise RigError(f"There is no group but {baseline!r} to compare with it.")


def judge_groups(groups: dict[Any, list[Run]], question: Question) -> dict[Any, Verdict]:
    """Return the verdict on each group but the baseline, by the group's name."""
    baseline = question.baseline
    margin = question.margin
    target = question.target
    if margin is not None and not 0 <= margin < math.inf:
        raise RigError(f"The margin must be a difference of the loss, 0 or more, not {margin}.")
    if target is not None and not math.isfinite(target):
        raise RigError(f"The target must be a loss, not {target}.")

    baseline_runs = groups[baseline]
    verdicts = {}
    for name, runs in groups.items():
        if name == baseline:
            continue
        paired_runs = pair_by_seed(runs, baseline_runs)
        runs = paired_runs or runs

        result = Verdict(
            group=name,
            baseline=baseline,
            verdict=UNDECIDED,
            difference=math.nan,
            low=math.nan,
            high=math.nan,
            paired=paired_runs is not None,
            margin=margin,
            target=_summarize_target(runs, target),
            baseline_target=_summarize_target(baseline_runs, target),
            metric=question.metric,
        )
        early_end = _describe_early_end(name, runs, baseline_runs, question)
        if early_end:
            result = replace(result, reason=early_end)
        else:
            result = _judge_final_losses(result, runs, baseline_runs)
            result = _add_time_ratios(result, runs, baseline_runs)
            lengths = _describe_lengths(runs, baseline_runs, question.unit)
            if lengths and math.isfinite(result.difference):
                result = replace(result, reason=f"{lengths} {result.reason}".strip())
        verdicts[name] = replace(result, parts_at=_find_parting_step(result, runs, baseline_runs))
    return verdicts


def _describe_early_end(
    group: Any, runs: list[Run], baseline: list[Run], question: Question
) -> str | None:
    """Return a reason to stay undecided if some runs end early, or else None.

    The last loss of a run that died is no final loss, and logs seldom say whether a run died.
    """
    if question.unequal_lengths or any(run.diverged_at is not None for run in runs + baseline):
        return None
    remedy = question.remedy

    ends = {}
    for name, members in ((group, runs), (question.baseline, baseline)):
        ends[name] = max(run.steps[-1] for run in members)
        short = [str(run.name) for run in members if run.steps[-1] < _WHOLE_RUN * ends[name]]
        if short:
            end = f"{question.unit} {ends[name]:,.10g}"
            return f"Some runs of {name} end before {end}: {listed(short)}. {remedy}"

    if min(ends.values()) < _WHOLE_GROUP * max(ends.values()):
        return f"{_describe_lengths(runs, baseline, question.unit)} {remedy}"
    return None


def _describe_lengths(runs: list[Run], baseline: list[Run], unit: str) -> str | None:
    end = max(run.steps[-1] for run in runs)
    baseline_end = max(run.steps[-1] for run in baseline)
    if end == baseline_end:
        return None
    return f"Its runs end at {unit} {end:,.10g}, and the baseline's at {baseline_end:,.10g}."


def _summarize_target(runs: Sequence[Run], target: float | None) -> Target | None:
    if target is None:
        return None
    steps, seconds = steps_and_seconds_to(runs, target)
    return Target(
        runs=len(runs),
        reached=sum(map(math.isfinite, steps)),
        steps=float(np.median(steps)),
        seconds=float(np.median(seconds)) if seconds else None,
    )


def steps_and_seconds_to(runs: Sequence[Run], target: float) -> tuple[list[float], list[float]]:
    """Return each run's first logged step at the target, and its time if all runs have times.

    Both are infinite for a run that never gets there.
    """
    steps = []
    seconds = []
    for run in runs:
        index = run.first_reaching(target)
        steps.append(math.inf if index is None else float(run.steps[index]))
        if run.seconds is not None:
            seconds.append(math.inf if index is None else float(run.seconds[index]))
    return steps, seconds if len(seconds) == len(runs) else []


def difference_by_step(runs: Sequence[Run], baseline: Sequence[Run]) -> tuple[Values, MeanEstimate]:
    """Return the steps that both groups have, and the difference of their losses at those."""
    steps = shared_steps([*runs, *baseline])
    paired_runs = pair_by_seed(runs, baseline)
    losses = losses_at(paired_runs or runs, steps)
    baseline_losses = losses_at(baseline, steps)
    with np.errstate(invalid="ignore"):  # a loss may be infinite
        return steps, estimate_difference(losses, baseline_losses, paired=paired_runs is not None)


def _judge_final_losses(result: Verdict, runs: list[Run], baseline: list[Run]) -> Verdict:
    """Fill in the verdict and the difference of `result`, which comes in undecided."""
    baseline_divergence = _describe_divergence(result.baseline, baseline)
    if baseline_divergence:
        return replace(result, reason=baseline_divergence)
    divergence = _describe_divergence(result.group, runs)
    if divergence:
        return replace(result, verdict=WORSE, reason=divergence)

    finals = np.array([run.losses[-1] for run in runs])
    baseline_finals = np.array([run.losses[-1] for run in baseline])
    estimate = estimate_difference(finals, baseline_finals, paired=result.paired)
    difference = float(estimate.mean)
    low, high = map(float, estimate.ends())
    result = replace(result, difference=difference, low=low, high=high)

    margin = result.margin
    is_rounding = abs(difference) <= _ROUNDING * abs(baseline_finals.mean())
    if math.isnan(low):
        return replace(result, reason="A single run gives no interval, so add seeds.")
    if margin and -margin <= low and high <= margin:
        return replace(result, verdict=EQUIVALENT)
    excludes_zero = low > 0 or high < 0
    if excludes_zero and not is_rounding:
        return replace(result, verdict=WORSE if runs[0].sign * difference > 0 else BETTER)

    # More seeds decide it once the interval excludes zero, or fits within the margin.
    room_to_zero = 0 if is_rounding else abs(difference)
    room_to_margin = (margin or 0) - abs(difference)
    run_count = min(len(runs), len(baseline))
    seeds_needed = estimate.runs_needed(max(room_to_zero, room_to_margin), run_count)
    reason = ""
    if not margin:
        reason = "Without a margin, nothing is called equivalent."
    elif not seeds_needed:
        reason = "Not even 10,000 seeds would decide it, so choose a wider margin."
    return replace(result, seeds_needed=seeds_needed, reason=reason)


def _describe_divergence(group: Any, runs: list[Run]) -> str | None:
    names = [str(run.name) for run in runs if run.diverged_at is not None]
    if not names:
        return None
    return f"{len(names)} of {counted(len(runs), 'run')} of {group} gave NaN ({listed(names)})."


def _find_parting_step(result: Verdict, runs: list[Run], baseline: list[Run]) -> float | None:
    """Return the first step at which a run diverges, or at which one of two tests sees a gap.

    Both tests allow for looking at many steps, so each is wrong in at most 5% of equal pairs.
    """
    steps, gap = difference_by_step(runs, baseline)
    rounding = _ROUNDING * np.abs(losses_at(baseline, steps).mean(axis=0))
    parted_steps = [run.diverged_at for run in runs if run.diverged_at is not None]

    if len(steps):
        # Bonferroni's correction, for curves that part and may meet again.
        is_significant = np.abs(gap.mean) > gap.half_width(confidence=1 - 0.05 / len(steps))
        is_large = np.abs(gap.mean) > np.maximum(rounding, result.margin or 0)
        parted_steps += list(steps[is_significant & is_large])

    if result.verdict in (BETTER, WORSE) and math.isfinite(result.difference):
        # Test from the last step backwards, and stop at the first step at which the curves are not
        # apart. Tests in a fixed order that stop at their first failure need no correction.
        is_apart = gap.mean * np.sign(result.difference) > np.maximum(gap.half_width(), rounding)
        stays_apart = np.logical_and.accumulate(is_apart[::-1])[::-1]
        parted_steps += list(steps[stays_apart])
    return step_label(min(parted_steps)) if parted_steps else None


def _add_time_ratios(result: Verdict, runs: list[Run], baseline: list[Run]) -> Verdict:
    """Fill in the two ratios of times, if every run has a clock and none has diverged."""
    all_runs = runs + baseline
    if any(run.seconds is None or run.diverged_at is not None for run in all_runs):
        return result

    def time_ratio(seconds_of: Callable[[Any], float]) -> stats.Ratio | None:
        times = [seconds_of(run) for run in runs]
        baseline_times = [seconds_of(run) for run in baseline]
        return _geometric_ratio(times, baseline_times, paired=result.paired)

    # Every run reaches the worst final loss, so none is left out of the time to that loss.
    worst_run = max(all_runs, key=lambda run: run.sign * run.losses[-1])
    common_loss = worst_run.losses[-1]
    return replace(
        result,
        time=time_ratio(lambda run: float(run.seconds[-1])),
        time_at_equal_loss=time_ratio(lambda run: run.seconds_to(common_loss)),
    )


def _geometric_ratio(
    times: list[float], baseline: list[float], *, paired: bool
) -> stats.Ratio | None:
    """Return the ratio of the geometric means, with the interval of the logarithms' difference."""
    if min(times + baseline) <= 0:
        return None
    estimate = estimate_difference(np.log(times), np.log(baseline), paired=paired)
    low, high = (
        None if np.isnan(end) else math.exp(min(float(end), _LARGEST_LOG))
        for end in estimate.ends()
    )
    return stats.Ratio(math.exp(estimate.mean), low, high)


def _is_below_one(ratio: stats.Ratio | None) -> bool:
    return ratio is not None and ratio.high is not None and ratio.high < 1
