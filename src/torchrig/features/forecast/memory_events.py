"""Lists the allocations and frees of one micro-batch, in the order in which they happen.

The list holds for every layout, since it names storages and not their sizes.

Of a run of equal blocks, the trace has one representative and skips most of the others. The events
are first listed for the traced blocks, and then extended to the real model's blocks.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from torchrig.features.forecast import activation_checkpointing
from torchrig.features.forecast.activation_checkpointing import Lifetime
from torchrig.features.forecast.step import TracedStep

# The kinds of event. A gradient has both of the last two, and the layout says which one frees it.
ACTIVATION = 0  # an activation or a temporary comes or goes
GRADIENT = 1  # a weight's gradient comes
ACCUMULATED = 2  # the gradient has been added to those of the earlier micro-batches
SCATTERED = 3  # the gradient has been reduce-scattered, at the end of its block's backward


@dataclass(frozen=True)
class MemoryEvents:
    """A table of events, with one array for each column. Its blocks are the real model's."""

    storage: np.ndarray
    sign: np.ndarray  # 1 allocates, and -1 frees
    kind: np.ndarray
    owner_block: np.ndarray  # that made the storage
    running_block: np.ndarray  # whose operator runs when the event happens
    is_backward: np.ndarray

    def select(self, rows: np.ndarray) -> "MemoryEvents":
        return MemoryEvents(*(column[rows] for column in vars(self).values()))


class _Event(NamedTuple):
    time: float  # as in activation_checkpointing.py
    sign: int
    kind: int
    storage: int
    owner_block: int


def list_events(step: TracedStep, checkpointing: str) -> MemoryEvents:
    """List the events of every storage but the weights, under a kind of checkpointing."""
    trace = step.trace
    end = len(trace.operators)
    block_ends = {block: index for index, block in enumerate(step.operator_block)}
    segments = activation_checkpointing.segments(trace, checkpointing)

    events = []
    for lifetime in activation_checkpointing.lifetimes(trace, segments):
        if not step.is_weight[lifetime.storage]:
            events += _lifetime_events(step, lifetime, block_ends)
    events = [event for event in events if event.time <= end]  # some storages outlive the step
    events.sort(key=lambda event: (event.time, event.sign))  # at one time, frees come first

    times, *columns = np.array(events).T  # in the order of the fields of _Event
    sign, kind, storage, owner_block = np.array(columns, int)
    running_operator = np.clip(np.ceil(times), 0, end - 1).astype(int)
    traced_events = MemoryEvents(
        storage=storage,
        sign=sign,
        kind=kind,
        owner_block=owner_block,
        running_block=step.operator_block[running_operator],
        is_backward=step.is_backward[running_operator],
    )
    return _add_skipped_blocks(step, traced_events, times)


def _lifetime_events(
    step: TracedStep, lifetime: Lifetime, block_ends: dict[int, int]
) -> list[_Event]:
    """Return the events of one lifetime. `block_ends` has each block's last operator."""
    storage = lifetime.storage
    owner = step.operator_block[step.trace.storages[storage].born] if lifetime.born >= 0 else 0
    if not step.is_gradient[storage]:
        return [
            _Event(lifetime.born, 1, ACTIVATION, storage, owner),
            _Event(lifetime.freed, -1, ACTIVATION, storage, owner),
        ]

    # The gradients outside the repeated blocks are reduce-scattered at the end of the step.
    head_block = len(step.repeats) - 1  # and block 0 is the embedding
    is_in_a_block = 0 < owner < head_block
    scatter_time = block_ends[owner] + 0.5 if is_in_a_block else len(step.trace.operators)
    return [
        _Event(lifetime.born, 1, GRADIENT, storage, owner),
        _Event(lifetime.born + 0.5, -1, ACCUMULATED, storage, owner),
        _Event(scatter_time, -1, SCATTERED, storage, owner),
    ]


def _add_skipped_blocks(step: TracedStep, events: MemoryEvents, times: np.ndarray) -> MemoryEvents:
    """Repeat the events of the block that stands for several, at their places in the real step."""
    representative = int(step.repeats.argmax())
    skipped = int(step.repeats[representative]) - 1
    if not skipped:
        return events

    # Append the representative's events once for each skipped block, as copies 1, 2 and so on.
    repeated_rows = np.flatnonzero(events.owner_block == representative)
    rows = np.concatenate([np.arange(len(times)), np.tile(repeated_rows, skipped)])
    copy_numbers = np.repeat(np.arange(1, skipped + 1), len(repeated_rows))
    copy = np.concatenate([np.zeros(len(times), int), copy_numbers])  # 0 for a traced event
    events = events.select(rows)
    times = times[rows]
    owner = events.owner_block
    running = events.running_block

    # Find how many blocks further into the model each event happens than in the trace. What
    # follows the representative moves past all the skipped blocks, and a copy moves by its number.
    frees_a_later_storage = (running == representative) & (owner > representative)
    shift = skipped * ((running > representative) | frees_a_later_storage)
    moves_with_its_copy = (owner == representative) & (abs(running - representative) <= 1)
    shift = np.where(moves_with_its_copy, copy, shift)

    # Backward begins after all the skipped forwards, and meets the blocks in reverse order.
    in_representative = step.operator_block == representative
    forward_length = np.sum(in_representative & ~step.is_backward)
    backward_length = np.sum(in_representative & step.is_backward)
    forward_delay = shift * forward_length
    backward_delay = skipped * forward_length + (skipped - shift) * backward_length
    times = times + np.where(events.is_backward, backward_delay, forward_delay)

    real_owner = owner + copy + skipped * (owner > representative)
    real_events = replace(events, owner_block=real_owner, running_block=running + shift)
    return real_events.select(np.lexsort((events.sign, times)))  # by time, and then frees first
