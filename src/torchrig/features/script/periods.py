"""Finds the period of a script's step times, and cuts them into samples of whole periods.

Shampoo, lazy regularisers and rollouts make every Nth step slow. The median step hides that work,
and the mean of an arbitrary number of steps holds too much or too little of it.
"""

from collections.abc import Sequence
from statistics import fmean, median

_CLEAR_PATTERN = 0.5  # a period leaves at most this share of the steps' spread unexplained
_NEARLY_BEST = 1.5  # multiples of the true period fit as well as it does, apart from noise
_LARGEST_BIAS = 0.02  # of the samples' median, from the mean step

_SLOW_FACTOR = 2.0  # a slow step takes this many times the median
_LEAST_EXCESS_S = 0.02  # and this much longer, which is more than a scheduler's delay
_NOTABLE_EXCESS = 0.05  # of all steps' time, that slow steps must add to matter
_ENOUGH_SLOW_STEPS = 6  # for their mean share to stand, although they have no period


def find_period(times: Sequence[float | None]) -> int:
    """Return the number of steps after which the times repeat, or 1 if they show no pattern.

    The period must fit into `times` twice. A time of None is unknown.
    """
    known = [time for time in times if time is not None]
    mismatches = {}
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
    if spread < _LARGEST_BIAS * typical or best > _CLEAR_PATTERN * spread:
        return 1
    allowed = min(_NEARLY_BEST * best + 1e-3 * spread, _CLEAR_PATTERN * spread)
    return min(period for period, mismatch in mismatches.items() if mismatch <= allowed)


def cut_into_samples(times: Sequence[float], period: int, fewest_steps: int) -> list[range]:
    """Cut the steps' indices into ranges of whole periods, each of which gives one sample.

    A row's value is the median of its samples, and it must equal the mean step. So the ranges are
    the shortest for which that holds. They are long if slow steps come at irregular times.
    """
    whole_periods = len(times) - len(times) % period
    mean_s = fmean(times[:whole_periods])
    for size in range(period, whole_periods // 2 + 1, period):
        if size < fewest_steps:
            continue
        starts = range(0, whole_periods - size + 1, size)
        median_s = median(fmean(times[start : start + size]) for start in starts)
        if abs(median_s / mean_s - 1) <= _LARGEST_BIAS:
            return [range(start, start + size) for start in starts]
    return [range(whole_periods)]


def has_rare_slow_steps(times: Sequence[float]) -> bool:
    """Whether a few slow steps weigh so much that it matters how often they come."""
    typical = median(times)
    threshold = max(_SLOW_FACTOR * typical, typical + _LEAST_EXCESS_S)
    excesses = [time - typical for time in times if time > threshold]
    return len(excesses) < _ENOUGH_SLOW_STEPS and sum(excesses) > _NOTABLE_EXCESS * sum(times)
