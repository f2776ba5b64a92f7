"""Finds the steps in a history, and the source lines whose memory grows from step to step."""

import math
from typing import Any

import numpy as np

from torchrig.features.profiler.memory.history import History
from torchrig.features.profiler.memory.stacks import BACKWARD, OPTIMIZER, SET_UP

FEWEST_STEPS = 3
_MOST_COMPARED = 1000  # steps, evenly spaced
_FEWEST_BY_SIZE = 5  # increases, for tensors that grow in size but not in number, as batches may


def step_moments(history: History, annotations: list[dict[str, Any]]) -> np.ndarray:
    """Return one moment of each step, at the same place in every step."""
    moments = _ends_of_optimizer_steps(history, annotations)
    if len(moments) >= FEWEST_STEPS:
        return moments
    return _before_recurring_allocation(history)


def _ends_of_optimizer_steps(history: History, annotations: list[dict[str, Any]]) -> np.ndarray:
    """Return the moments at which the first optimizer's steps end, if the snapshot marks them."""
    ends = [
        mark
        for mark in annotations
        if mark["stage"] == "END" and mark["name"].startswith("Optimizer.step")
    ]
    if not ends or not history.events or "time_us" not in history.events[0]:
        return np.array([], int)

    event_times = np.array([event["time_us"] for event in history.events])
    end_times = [mark["time_us"] for mark in ends if mark["name"] == ends[0]["name"]]
    within_history = [time_us for time_us in end_times if time_us >= event_times[0]]
    return np.unique(np.searchsorted(event_times, within_history, "right"))


def _before_recurring_allocation(history: History) -> np.ndarray:
    """Return the moments before the rarest allocation that recurs through most of the history.

    Allocations inside a model's layers do not count, since they recur within one forward pass.
    """
    order = np.argsort(history.stack, kind="stable")
    group_starts = np.searchsorted(history.stack[order], range(1, len(history.stacks)))
    starts_by_stack = np.split(history.start[order], group_starts)

    candidates = []
    for stack, starts in zip(history.stacks, starts_by_stack, strict=True):
        is_in_layer = stack.module_depth > 1
        if not stack.calls or is_in_layer or stack.phase in (BACKWARD, OPTIMIZER, SET_UP):
            continue
        starts = starts[starts > 0]
        if len(starts) < FEWEST_STEPS or np.ptp(starts) < history.event_count / 2:
            continue

        # One line may allocate several times in a step, so take only the first of each burst.
        gaps = np.diff(starts)
        burst_starts = starts[np.append(True, gaps > gaps.max() / 10)]
        if len(burst_starts) >= FEWEST_STEPS:
            candidates.append(burst_starts - 1)
    return min(candidates, key=len, default=np.array([], int))


def find_leaks(history: History, moments: np.ndarray) -> list[dict[str, Any]]:
    """Return the sources that never shrink between steps, and still grow in the last third."""
    if len(moments) < FEWEST_STEPS:
        return []
    stride = math.ceil(len(moments) / _MOST_COMPARED)
    moments = moments[::stride]
    interval_count = len(moments) - 1

    sizes = history.sum_by_source(history.size, moments)  # (sources, moments)
    counts = history.sum_by_source(np.ones_like(history.size), moments)
    changes = np.diff(sizes)  # (sources, intervals)

    gains_tensors = (np.diff(counts) > 0) & (changes > 0)
    grows_in_number = gains_tensors.sum(axis=1) >= min(3, interval_count)
    grows_in_size = (changes > 0).sum(axis=1) >= _FEWEST_BY_SIZE
    never_shrinks = (changes >= 0).all(axis=1)
    still_grows = changes[:, 2 * interval_count // 3 :].any(axis=1)
    is_leak = (grows_in_number | grows_in_size) & never_shrinks & still_grows

    leaks: list[dict[str, Any]] = [
        {
            "source": history.sources[source],
            "bytes_per_step": round(changes[source].mean() / stride),
            "bytes": int(sizes[source, -1]),
        }
        for source in np.flatnonzero(is_leak)
    ]
    return sorted(leaks, key=lambda leak: -leak["bytes_per_step"])
