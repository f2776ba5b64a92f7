"""Finds the steps in a history.

An allocation that recurs is no evidence of a step, since it also recurs in a loop within one
forward pass, whose memory rightly grows. A step shows as an optimizer's update, as a backward pass
after a forward pass, or in inference as a call of a model that has finished.

A "moment" is a position in the allocator's events, and an allocation's "start" is its moment.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from torchrig.features.profiler.memory.history import History
from torchrig.features.profiler.memory.stacks import BACKWARD, FORWARD, OPTIMIZER, UNKNOWN, Stack

FEWEST_STEPS = 3  # fewer steps cannot show a trend
_LEAST_RELEASED = 0.9  # of the bytes that a call allocated, for it to count as finished
_NO_MOMENTS = np.array([], int)


def step_moments(history: History, annotations: list[dict[str, Any]]) -> np.ndarray:
    """Return one moment of each step, at the same place in every step."""
    marked_updates = _ends_of_optimizer_steps(history, annotations)
    if len(marked_updates):
        return marked_updates

    # An optimizer that works in place allocates only in its first step.
    updates = _ends_of_phase(history, OPTIMIZER)
    if len(updates) >= FEWEST_STEPS:
        return updates
    backward_passes = _ends_of_phase(history, BACKWARD)
    if len(backward_passes):
        return backward_passes
    return updates if len(updates) else _starts_of_model_calls(history)


def _ends_of_optimizer_steps(history: History, annotations: list[dict[str, Any]]) -> np.ndarray:
    """Return the moments at which the first optimizer's steps end, if the snapshot marks them."""
    ends = [
        mark
        for mark in annotations
        if mark["stage"] == "END" and mark["name"].startswith("Optimizer.step")
    ]
    if not ends or not history.events or "time_us" not in history.events[0]:
        return _NO_MOMENTS

    event_times = np.array([event["time_us"] for event in history.events])
    end_times = [mark["time_us"] for mark in ends if mark["name"] == ends[0]["name"]]
    within_history = [time_us for time_us in end_times if time_us >= event_times[0]]
    return np.unique(np.searchsorted(event_times, within_history, "right"))


def _ends_of_phase(history: History, phase: str) -> np.ndarray:
    """Return a moment near the end of each run of a phase. A forward pass separates two runs.

    Each stack of the phase offers its last allocation in every run. The stack that is in the most
    runs wins, and in a tie the one that allocates last.
    """
    forward = _allocation_moments(history, FORWARD)
    if not len(forward):  # the model is made of plain functions
        forward = _allocation_moments(history, UNKNOWN)

    candidates = [
        starts[_is_last_before(starts, forward)]
        for stack, starts in _starts_by_stack(history)
        if stack.phase == phase
    ]
    return max(candidates, key=lambda ends: (len(ends), ends[-1]), default=_NO_MOMENTS)


def _starts_of_model_calls(history: History) -> np.ndarray:
    """Return the moments before an allocation that the script makes once for each call of a model.

    A loop that generates tokens is one call, in which the cache of keys and values has to grow.
    """
    forward = _allocation_moments(history, FORWARD)
    candidates = []
    for stack, starts in _starts_by_stack(history):
        is_generating = any("generate" in call.function for call in stack.calls)
        if stack.phase != UNKNOWN or not stack.calls or is_generating:
            continue
        # The roll moves each mark from the last allocation before a call to the first after it.
        follows_a_call = np.roll(_is_last_before(starts, forward), 1)
        moments = starts[follows_a_call] - 1
        if len(moments) >= FEWEST_STEPS and _are_whole_calls(history, moments):
            candidates.append(moments)
    return max(candidates, key=len, default=_NO_MOMENTS)


def _are_whole_calls(history: History, moments: np.ndarray) -> bool:
    """Whether whole models run between the moments, and not the layers of one forward pass.

    A call that has finished releases its activations. If it cannot, since its output is kept with
    its graph, it still shows that it is a whole model by looping over its own layers.
    """
    in_forward = history.is_in_phase(FORWARD)
    # Only the first call is examined. It has until the end of the second to release its memory.
    start, end, next_end = moments[:FEWEST_STEPS]
    in_call = in_forward & (history.start > start) & (history.start <= end)
    released = in_call & (history.end <= next_end)
    if history.size[released].sum() >= _LEAST_RELEASED * history.size[in_call].sum():
        return True

    # The call loops if most of its visits are to stacks that it visits repeatedly. Allocations in a
    # row from one stack are one visit, since one line may allocate several times without a loop.
    stacks = history.stack[in_call]
    visited_stacks = stacks[np.diff(stacks, prepend=-1) != 0]
    visits = np.bincount(visited_stacks)
    repeated_visits = visits[visits >= FEWEST_STEPS].sum()
    return bool(repeated_visits > len(visited_stacks) / 2)


def _is_last_before(moments: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Mark each of the sorted `moments` after which one of `others` comes before the next moment.

    The final moment is always marked.
    """
    others_before = np.searchsorted(others, moments)
    return np.append(np.diff(others_before) > 0, True)


def _allocation_moments(history: History, phase: str) -> np.ndarray:
    """Return the moments of a phase's recorded allocations that have Python frames."""
    has_calls = np.array([bool(stack.calls) for stack in history.stacks])[history.stack]
    return history.start[history.is_in_phase(phase) & has_calls & (history.start > 0)]


def _starts_by_stack(history: History) -> Iterator[tuple[Stack, np.ndarray]]:
    """Yield each stack that has recorded allocations, with their moments."""
    order = np.argsort(history.stack, kind="stable")
    group_starts = np.searchsorted(history.stack[order], range(1, len(history.stacks)))
    groups = np.split(history.start[order], group_starts)
    for stack, starts in zip(history.stacks, groups, strict=True):
        if starts.any():
            yield stack, starts[starts > 0]
