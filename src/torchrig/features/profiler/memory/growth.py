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
    """One moment of each step, at the same place in it."""
    ends = [
        each
        for each in annotations
        if each["stage"] == "END" and each["name"].startswith("Optimizer.step")
    ]
    if ends and history.events and "time_us" in history.events[0]:
        times = np.array([event["time_us"] for event in history.events])
        own = [each["time_us"] for each in ends if each["name"] == ends[0]["name"]]
        moments = np.unique(np.searchsorted(times, [t for t in own if t >= times[0]], "right"))
        if len(moments) >= FEWEST_STEPS:
            return moments
    return _recurring_allocation(history)


def _recurring_allocation(history: History) -> np.ndarray:
    """The moments before the rarest allocation that recurs through most of the history.

    Those inside a model's layers do not count, since they recur within one forward pass.
    """
    best = np.array([], int)
    order = np.argsort(history.stack, kind="stable")
    edges = np.searchsorted(history.stack[order], range(1, len(history.stacks)))
    for stack, own in zip(history.stacks, np.split(history.start[order], edges), strict=True):
        if not stack.calls or stack.forwards > 1 or stack.phase in (BACKWARD, OPTIMIZER, SET_UP):
            continue
        if len(starts := own[own > 0]) >= FEWEST_STEPS and np.ptp(starts) >= history.last / 2:
            gaps = np.diff(starts)
            firsts = starts[np.append(True, gaps > gaps.max() / 10)]  # of each burst
            if len(firsts) >= FEWEST_STEPS and not 0 < len(best) <= len(firsts):
                best = firsts - 1
    return best


def leaks(history: History, moments: np.ndarray) -> list[dict[str, Any]]:
    """The sources that never shrink between steps, and that still grow in the last third."""
    if len(moments) < FEWEST_STEPS:
        return []
    stride = math.ceil(len(moments) / _MOST_COMPARED)
    moments = moments[::stride]
    sizes, counts = (
        history.sums_at(moments, history.source, values, len(history.sources))
        for values in (history.size, np.ones_like(history.size))
    )
    changes, intervals = np.diff(sizes), len(moments) - 1
    in_number = ((np.diff(counts) > 0) & (changes > 0)).sum(axis=1) >= min(3, intervals)
    is_leak = in_number | ((changes > 0).sum(axis=1) >= _FEWEST_BY_SIZE)
    is_leak &= (changes >= 0).all(axis=1) & changes[:, 2 * intervals // 3 :].any(axis=1)
    found: list[dict[str, Any]] = [
        {
            "source": history.sources[at],
            "bytes_per_step": round(changes[at].mean() / stride),
            "bytes": int(sizes[at, -1]),
        }
        for at in np.flatnonzero(is_leak)
    ]
    return sorted(found, key=lambda leak: -leak["bytes_per_step"])
