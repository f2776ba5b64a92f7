"""Finds the period of a script's step times, and cuts them into samples of whole periods.

Shampoo, lazy regularisers and rollouts make every Nth step slow. The median step hides that work,
and the mean of an arbitrary number of steps holds too much or too little of it.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import fmean, median

_CLEAR_PATTERN = 0.5  # a period leaves at most this share of the steps' spread unexplained
_NEARLY_BEST = 1.5  # multiples of the true period fit as well as it does, apart from noise
_LARGEST_BIAS = 0.02  # the share by which the samples' median may differ from the mean step

_SLOW_FACTOR = 2.0  # a slow step takes this many times the median
_LEAST_EXCESS_S = 0.02  # and this much longer, which is more than a scheduler's delay
_NOTABLE_EXCESS = 0.05  # slow steps matter if they add this share of all steps' time
_ENOUGH_SLOW_STEPS = 6  # this many show their share of the time, even without a period


def find_period(times: Sequence[float | None]) -> int:
    """Return the number of steps after which the times repeat, or 1 if they show no pattern.

    The period must fit into `times` twice. A time of None is unknown.
    """
    known = [time for time in times if time is not None]
    mismatches = {}  # for each period, the mean difference between steps that are a period apart
    for period in range(2, len(times) // 2 + 1):
        pairs = zip(times, times[period:], strict=False)
        gaps = [abs(later - earlier) for earlier, later in pairs if earlier and later]
        if gaps:
            mismatches[period] = fmean(gaps)
    if not mismatches:
        return 1

    typical = median(known)
    spread = fmean(abs(time - typical) for time in known)
    best = min(mismatches.values())
    are_steps_even = spread < _LARGEST_BIAS * typical
    has_no_clear_pattern = best > _CLEAR_PATTERN * spread
    if are_steps_even or has_no_clear_pattern:
        return 1
    # Take the shortest period that fits nearly as well as the best.
    allowed = min(_NEARLY_BEST * best + 1e-3 * spread, _CLEAR_PATTERN * spread)
    return min(period for period, mismatch in mismatches.items() if mismatch <= allowed)


def cut_into_samples(times: Sequence[float], period: int, fewest_steps: int) -> list[range]:
    """Cut the steps' indices into ranges of whole periods, each of which gives one sample.

    A row's value is the median of its samples, and it must equal the mean step. So there are as
    many ranges as allow that, of nearly equal lengths. They are few if slow steps come irregularly.
    A range has at least `fewest_steps` steps, if there are that many.
    """
    period_count = len(times) // period
    totals = [0.0, *accumulate(times)]
    mean_s = totals[period_count * period] / (period_count * period)
    most_samples = period_count // max(1, math.ceil(fewest_steps / period))
    for count in range(most_samples, 1, -1):
        cuts = [period * (period_count * index // count) for index in range(count + 1)]
        means = [(totals[end] - totals[start]) / (end - start) for start, end in pairwise(cuts)]
        # Two samples always pass: they are about halves, and the median of two is their mean.
        if count == 2 or abs(median(means) / mean_s - 1) <= _LARGEST_BIAS:
            return [range(start, end) for start, end in pairwise(cuts)]
    return [range(period_count * period)]


def has_rare_slow_steps(times: Sequence[float]) -> bool:
    """Whether a few slow steps weigh so much that it matters how often they come."""
    typical = median(times)
    threshold = max(_SLOW_FACTOR * typical, typical + _LEAST_EXCESS_S)
    excesses = [time - typical for time in times if time > threshold]
    return len(excesses) < _ENOUGH_SLOW_STEPS and sum(excesses) > _NOTABLE_EXCESS * sum(times)
