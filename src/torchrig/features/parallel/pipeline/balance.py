"""Divides a sequence of segments into pipeline stages of about equal cost."""

from collections.abc import Sequence

import numpy as np

_TIE_BREAK = 1e-6  # by which a stage's cost weighs less than that of the stage before it


def balanced_starts(
    costs: Sequence[float] | np.ndarray, has_weights: Sequence[bool] | np.ndarray, count: int
) -> list[int] | None:
    """Return the first segment of each stage but the first, or None if no split is possible.

    The slowest of the `count` stages is as fast as it can be, and each stage has some weights. Of
    the splits that achieve this, the most even one is taken. Of those, later stages get the
    left-over segments, since they hold the fewest micro-batches.
    """
    # Both tables have a row for a stage's first segment, and a column for the one after its last.
    stage_costs = _sum_between(costs)
    stage_costs[_sum_between(has_weights) <= 0] = np.inf

    slowest = stage_costs[0]  # for each end, of the best split of the segments before it
    for _ in range(count - 1):
        slowest = np.maximum(slowest[:, None], stage_costs).min(axis=0)
    if np.isinf(slowest[-1]):
        return None

    is_fast_enough = stage_costs <= slowest[-1] * (1 + _TIE_BREAK)
    squares = np.where(is_fast_enough, stage_costs**2, np.inf)
    least_sum = squares[0]
    start_by_end = []
    for stage in range(1, count):
        sums = least_sum[:, None] + squares * (1 - _TIE_BREAK * stage)
        start_by_end.append(sums.argmin(axis=0))
        least_sum = sums.min(axis=0)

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
