"""Divides a sequence of segments into pipeline stages of about equal cost."""

from collections.abc import Sequence

import numpy as np

# Costs within this fraction of each other are equal. Each stage's cost also weighs this much less
# than that of the stage before it, so that a tie gives the later stage more.
_TIE_BREAK = 1e-6


def balanced_starts(
    costs: Sequence[float] | np.ndarray, has_weights: Sequence[bool] | np.ndarray, count: int
) -> list[int] | None:
    """Return the first segment of each stage but the first, or None if no split is possible.

    The slowest of the `count` stages is as fast as it can be, and each stage has some weights. Of
    the splits that achieve this, the most even one is taken. Of those, later stages get the
    left-over segments, since they hold the fewest micro-batches.
    """
    # `stage_costs[start, end]` is the cost of a stage with the segments from start to end - 1.
    stage_costs = _sum_between(costs)
    stage_costs[_sum_between(has_weights) <= 0] = np.inf

    # First find the least cost of the slowest stage, adding one stage at a time. `slowest[end]` is
    # that cost for the segments before `end`.
    slowest = stage_costs[0]
    for _ in range(count - 1):
        slowest = np.maximum(slowest[:, None], stage_costs).min(axis=0)
    if np.isinf(slowest[-1]):
        return None

    # Then find the most even split with no slower stage: it has the least sum of squared costs.
    is_fast_enough = stage_costs <= slowest[-1] * (1 + _TIE_BREAK)
    squares = np.where(is_fast_enough, stage_costs**2, np.inf)
    least_sum = squares[0]
    start_by_end = []  # for each stage after the first, its best start for each end
    for stage in range(1, count):
        sums = least_sum[:, None] + squares * (1 - _TIE_BREAK * stage)
        start_by_end.append(sums.argmin(axis=0))
        least_sum = sums.min(axis=0)

    # Read the split off backwards, since each stage's start is the end of the stage before it.
    starts: list[int] = []
    end = len(costs)
    for best_starts in reversed(start_by_end):
        end = int(best_starts[end])
        starts.insert(0, end)
    return starts


def _sum_between(values: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return a table in which [start, end] is the sum of `values[start:end]`, if start <= end."""
    totals = np.append(0.0, np.cumsum(values))
    return totals[None, :] - totals[:, None]
