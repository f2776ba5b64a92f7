"""`torchrig.compare_curves`: whether each group of runs learns as well as the baseline's.

docs/convergence.md gives the reasons for each rule.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from torchrig.core import stats
from torchrig.core.errors import RigError, counted, listed, nearest
from torchrig.core.formatting import amount, plain
from torchrig.features.convergence.curves.intervals import MeanEstimate, difference_of
from torchrig.features.convergence.curves.runs import (
    Run,
    groups_of,
    losses_at,
    paired,
    shared_steps,
)

BETTER, WORSE, EQUIVALENT, UNDECIDED = "better", "worse", "equivalent", "undecided"
_ROUNDING = 1e-6  # of a float32 loss. A steady difference below this share of it is no evidence


@dataclass(frozen=True)
class Target:
    """How a group reaches the target loss. A run that never does counts as infinitely late."""

    runs: int
    reached: int
    steps: float  # the median over all runs
    seconds: float | None


@dataclass(frozen=True)
class Verdict:
    group: Any
    baseline: Any
    verdict: str
    difference: float  # of the mean final losses. More than 0 is worse
    low: float  # NaN without an interval
    high: float
    paired: bool
    margin: float | None
    reason: str = ""  # where the interval did not decide it
    seeds_needed: int | None = None  # in all, for an undecided one
    parts_at: int | None = None  # the first step at which the curves differ
    time: stats.Ratio | None = None  # of the whole runs
    time_at_equal_loss: stats.Ratio | None = None  # to the highest final loss of any run
    target: Target | None = None
    baseline_target: Target | None = None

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
        relation = {UNDECIDED: "undecided against", EQUIVALENT: "equivalent to"}
        text = (
            f"{self.group} is {relation.get(self.verdict, f'{self.verdict} than')} {self.baseline}"
        )
        if math.isfinite(self.difference):
            ends = (self.low, self.high) if math.isfinite(self.low) else (None, None)
            text += f": its final loss differs by {amount(self.difference, '', *ends)}"
            text += f", with a margin of {plain(self.margin)}" if self.margin else ""
        said = [f"{text}.", self.reason]
        if self.seeds_needed:
            said.append(f"About {self.seeds_needed:,} seeds in all would decide it.")
        return " ".join(filter(None, said))


def compare_curves(
    frame: pd.DataFrame, baseline: Any, margin: float | None = None, target: float | None = None
) -> dict[Any, Verdict]:
    """Judge each other group's final loss against that of the group `baseline`.

    `frame` has the columns group, run, step and loss, and optionally seconds and seed. Runs are
    paired by their seeds. `margin` is a difference that does not matter, and `target` a loss.
    """
    groups = groups_of(frame)
    require_baseline(groups, baseline)
    return judge_groups(groups, baseline, margin, target)


def require_baseline(groups: dict[Any, list[Run]], baseline: Any) -> None:
    if baseline not in groups:
        hint = nearest(baseline, map(str, groups))
        raise RigError(f"No group is called {baseline!r}, so it cannot be the baseline. {hint}")
    if len(groups) == 1:
        raise RigError(f"There is no group but {baseline!r} to compare with it.")


def judge_groups(
    groups: dict[Any, list[Run]], baseline: Any, margin: float | None, target: float | None
) -> dict[Any, Verdict]:
    if margin is not None and not 0 <= margin < math.inf:
        raise RigError(f"The margin must be a difference of the loss above 0, not {margin}.")
    if target is not None and not math.isfinite(target):
        raise RigError(f"The target must be a loss, not {target}.")
    verdicts, theirs = {}, groups[baseline]
    for name in (name for name in groups if name != baseline):
        in_pairs = paired(groups[name], theirs)
        runs, is_paired = in_pairs or groups[name], bool(in_pairs)
        found = Verdict(name, baseline, UNDECIDED, math.nan, math.nan, math.nan, is_paired, margin)
        found = _with_times(_of_final_losses(found, runs, theirs), runs, theirs)
        verdicts[name] = replace(
            found,
            parts_at=_parts_at(found, runs, theirs),
            target=reaching(runs, target),
            baseline_target=reaching(theirs, target),
        )
    return verdicts


def reaching(runs: Sequence[Run], target: float | None) -> Target | None:
    if target is None:
        return None
    steps, seconds = to_target(runs, target)
    middle = float(np.median(seconds)) if seconds else None
    return Target(len(runs), sum(map(math.isfinite, steps)), float(np.median(steps)), middle)


def to_target(runs: Sequence[Run], target: float) -> tuple[list[float], list[float]]:
    """Each run's first logged step at the target, and its time if all runs have times."""
    steps, seconds = [], []
    for run in runs:
        index = run.first_reaching(target)
        steps.append(math.inf if index is None else float(run.steps[index]))
        if run.seconds is not None:
            seconds.append(math.inf if index is None else float(run.seconds[index]))
    return steps, seconds if len(seconds) == len(runs) else []


def gap(runs: Sequence[Run], baseline: Sequence[Run]) -> tuple[Any, MeanEstimate]:
    """The steps that both groups have, and the difference of their losses at those."""
    steps, in_pairs = shared_steps([*runs, *baseline]), paired(runs, baseline)
    ours, theirs = losses_at(in_pairs or runs, steps), losses_at(baseline, steps)
    with np.errstate(invalid="ignore"):  # an infinite loss
        return steps, difference_of(ours, theirs, paired=bool(in_pairs))


def _of_final_losses(found: Verdict, runs: list[Run], baseline: list[Run]) -> Verdict:
    for group, name, verdict in ((baseline, found.baseline, UNDECIDED), (runs, found.group, WORSE)):
        if diverged := [str(run.name) for run in group if run.diverged_at is not None]:
            reason = f"{len(diverged)} of {counted(len(group), 'run')} of {name} gave NaN"
            return replace(found, verdict=verdict, reason=f"{reason} ({listed(diverged)}).")
    ours, theirs = (np.array([run.losses[-1] for run in group]) for group in (runs, baseline))
    estimate = difference_of(ours, theirs, paired=found.paired)
    mean, low, high = map(float, (estimate.mean, *estimate.ends()))
    found, margin = replace(found, difference=mean, low=low, high=high), found.margin
    if math.isnan(low):
        return replace(found, reason="A single run gives no interval, so add seeds.")
    if margin and -margin <= low and high <= margin:
        return replace(found, verdict=EQUIVALENT)
    is_rounding = abs(mean) <= _ROUNDING * abs(theirs.mean())
    if (low > 0 or high < 0) and not is_rounding:
        return replace(found, verdict=WORSE if mean > 0 else BETTER)
    room = max(0 if is_rounding else abs(mean), (margin or 0) - abs(mean))
    needed = estimate.runs_for(room, min(len(runs), len(baseline)))
    reason = "" if margin else "Without a margin, nothing is called equivalent."
    if margin and not needed:
        reason = "Not even 10,000 seeds would decide it, so choose a wider margin."
    return replace(found, seeds_needed=needed, reason=reason)


def _parts_at(found: Verdict, runs: list[Run], baseline: list[Run]) -> int | None:
    """Both tests allow for looking at many steps, so each is wrong in at most 5% of equal pairs."""
    steps, estimate = gap(runs, baseline)
    found_at = [run.diverged_at for run in runs if run.diverged_at is not None]
    rounding = _ROUNDING * np.abs(losses_at(baseline, steps).mean(axis=0))
    size = np.abs(estimate.mean)
    if len(steps):
        # Bonferroni's correction, for curves that part and may meet again.
        is_apart = size > estimate.arm(1 - 0.05 / len(steps))
        found_at += [*steps[is_apart & (size > np.maximum(rounding, found.margin or 0))][:1]]
    if found.verdict in (BETTER, WORSE) and math.isfinite(found.difference):
        # A fixed sequence of tests, from the last step back to the first that fails.
        is_apart = estimate.mean * np.sign(found.difference) > np.maximum(estimate.arm(), rounding)
        found_at += [*steps[np.logical_and.accumulate(is_apart[::-1])[::-1]][:1]]
    return int(min(found_at)) if found_at else None


def _with_times(found: Verdict, runs: list[Run], baseline: list[Run]) -> Verdict:
    every = [*runs, *baseline]
    if any(run.seconds is None or run.diverged_at is not None for run in every):
        return found
    whole = [float(run.seconds[-1]) for run in every]  # type: ignore[index]
    level = max(run.losses[-1] for run in every)  # which every run reaches, so none is left out
    at_level = [run.seconds_to(level) for run in every]
    ratios = [_ratio(t[: len(runs)], t[len(runs) :], found.paired) for t in (whole, at_level)]
    return replace(found, time=ratios[0], time_at_equal_loss=ratios[1])


def _ratio(times: list[float], baseline: list[float], is_paired: bool) -> stats.Ratio | None:
    if min(times + baseline) <= 0:
        return None
    estimate = difference_of(np.log(times), np.log(baseline), paired=is_paired)
    low, high = (
        None if np.isnan(end) else math.exp(min(float(end), 700)) for end in estimate.ends()
    )
    return stats.Ratio(math.exp(estimate.mean), low, high)


def _is_below_one(ratio: stats.Ratio | None) -> bool:
    return ratio is not None and ratio.high is not None and ratio.high < 1
