"""Rebuilds the lifetime of every allocation on a device, from a snapshot.

A snapshot has the allocator's segments as they were at its end, and the events that led there.
Time is counted in events: moment `n` is the state after `n` of them. An allocation's "source" is
the line of code that made it, which `stacks.py` picks from its stack.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from torchrig.features.profiler.memory.snapshot_file import Snapshot
from torchrig.features.profiler.memory.stacks import BACKWARD, OPTIMIZER, Stack, StackReader

ALLOCATED = "active_allocated"
INACTIVE = "inactive"
# Whether an event's action adds its size to the reserved memory, or takes it away.
RESERVE_SIGNS = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
KINDS = ("weights", "gradients", "optimizer", "activations", "temporaries", "unknown")
Event = dict[str, Any]


class Block(NamedTuple):
    """A part of a segment that is in use at the snapshot. Its `size` is at least `requested`."""

    address: int
    size: int
    requested: int
    state: str
    frames: list[dict[str, Any]]


@dataclass
class History:
    """One device's allocations. Each array has an entry for each, in the order of their starts.

    An allocation is live from the moment `start` to before the moment `end`. Memory is free once
    its `free_completed` event has come, which is after other streams have used it.
    """

    segments: list[dict[str, Any]]  # at the snapshot
    blocks: dict[int, Block]  # the blocks in use at the snapshot, by address
    events: list[Event]
    other_moments: list[int]  # of events that are no allocation or free, such as `segment_alloc`
    start: np.ndarray  # 0 if it is from before the first event
    end: np.ndarray  # event_count + 1 if it is never freed
    size: np.ndarray  # as requested
    address: np.ndarray
    stack: np.ndarray  # an index into `stacks`
    stacks: list[Stack]
    unmatched: int  # allocations that have no free event, and that the snapshot does not have

    @property
    def event_count(self) -> int:
        return len(self.events)

    def event_at(self, moment: int) -> Event:
        """Return the event that has just happened at `moment`."""
        return self.events[moment - 1]

    def is_live(self, moment: int) -> np.ndarray:
        """Return a mask over the allocations."""
        return (self.start <= moment) & (moment < self.end)

    def is_in_phase(self, phase: str) -> np.ndarray:
        """Return a mask of the allocations that were made in `phase`."""
        return self._for_allocations([stack.phase == phase for stack in self.stacks])

    @cached_property
    def requested(self) -> np.ndarray:
        """The live bytes at each moment."""
        changes = np.zeros(self.event_count + 2, np.int64)
        np.add.at(changes, self.start, self.size)
        np.subtract.at(changes, self.end, self.size)
        return changes.cumsum()[:-1]

    @cached_property
    def reserved(self) -> np.ndarray:
        """The reserved bytes at each moment, counted back from those at the snapshot."""
        changes = np.zeros(self.event_count + 1, np.int64)
        for moment in self.other_moments:
            event = self.event_at(moment)
            changes[moment] = RESERVE_SIGNS.get(event["action"], 0) * event.get("size", 0)
        at_the_end = sum(segment["total_size"] for segment in self.segments)
        return changes.cumsum() - changes.sum() + at_the_end

    def sum_by_source(self, values: np.ndarray, moments: np.ndarray) -> np.ndarray:
        """Sum the live allocations' `values` at each of the sorted `moments`.

        `values` has one entry for each allocation. The result has the shape (sources, moments).
        """
        changes = np.zeros((len(self.sources), len(moments) + 1), np.int64)
        np.add.at(changes, (self.source, np.searchsorted(moments, self.start)), values)
        np.subtract.at(changes, (self.source, np.searchsorted(moments, self.end)), values)
        return changes.cumsum(axis=1)[:, :-1]

    @cached_property
    def sources(self) -> list[str]:
        """The distinct source lines."""
        return list(dict.fromkeys(stack.source for stack in self.stacks))

    @cached_property
    def source(self) -> np.ndarray:
        """Each allocation's index into `sources`."""
        indices = {source: index for index, source in enumerate(self.sources)}
        return self._for_allocations([indices[stack.source] for stack in self.stacks])

    @cached_property
    def kind(self) -> np.ndarray:
        """Each allocation's index into KINDS, from its stack or else from how long it lives."""
        stated = self._for_allocations(
            [KINDS.index(stack.kind) if stack.kind else -1 for stack in self.stacks]
        )
        return np.where(stated >= 0, stated, self._kind_by_lifetime())

    def _kind_by_lifetime(self) -> np.ndarray:
        """Infer each allocation's kind from the phase that made it, and from when it was freed.

        What backward or the optimizer frees again by itself is temporary, and what outlives those
        phases is a gradient or optimizer state. What backward frees of another phase's
        allocations was saved for it, and so is an activation.
        """
        in_backward = self.is_in_phase(BACKWARD)
        in_optimizer = self.is_in_phase(OPTIMIZER)

        # Allocations are in the order of their starts, so a phase is a run of them. For each
        # allocation, find the moments of its run's last allocation and of the next run's first.
        count = len(self.stack)
        is_last_of_phase = np.diff(in_backward) | np.diff(in_optimizer)
        phase_boundaries = np.append(np.flatnonzero(is_last_of_phase) + 1, count)
        first_of_next_phase = phase_boundaries[
            np.searchsorted(phase_boundaries, range(count), "right")
        ]
        phase_ends_at = self.start[first_of_next_phase - 1]
        next_phase_starts_at = np.append(self.start, self.event_count + 1)[first_of_next_phase]

        # A free has no phase. It is in backward if the allocations on both sides of it are.
        first_after_free = np.searchsorted(self.start, self.end)
        backward_before_free = in_backward[first_after_free - 1]
        backward_after_free = np.append(in_backward, False)[first_after_free]

        conditions = {  # the first that holds decides
            "gradients": in_backward & (self.end > phase_ends_at),
            "optimizer": in_optimizer & (self.end >= next_phase_starts_at),
            "temporaries": in_backward | in_optimizer,
            "activations": backward_before_free & backward_after_free & (self.start > 0),
        }
        kinds = [KINDS.index(kind) for kind in conditions]
        return np.select(list(conditions.values()), kinds, default=KINDS.index("unknown"))

    def _for_allocations(self, by_stack: list[Any]) -> np.ndarray:
        """Turn a value for each stack into a value for each allocation."""
        return np.array(by_stack)[self.stack]


def read_histories(snapshot: Snapshot) -> Iterator[tuple[int, History]]:
    """Yield the number and the history of each device that has segments or events."""
    events_by_device = dict(enumerate(snapshot.get("device_traces") or []))
    devices = {segment.get("device", 0) for segment in snapshot["segments"]}
    devices |= {device for device, events in events_by_device.items() if events}
    for device in sorted(devices):
        segments = [
            segment for segment in snapshot["segments"] if segment.get("device", 0) == device
        ]
        yield device, _replay(segments, events_by_device.get(device, []))


def _blocks_in_use(segment: dict[str, Any]) -> Iterator[Block]:
    address = segment["address"]
    for block in segment["blocks"]:
        if block["state"] != INACTIVE:
            # Before torch 2.1 a block had no address, and its frames and request were in `history`.
            legacy = (block.get("history") or [{}])[0]
            yield Block(
                address=block.get("address", address),
                size=block["size"],
                requested=block.get("requested_size", legacy.get("real_size", block["size"])),
                state=block["state"],
                frames=block.get("frames") or legacy.get("frames") or [],
            )
        address += block["size"]


def _free_action(events: list[Event], blocks: dict[int, Block]) -> str:
    """Return the action that ends an allocation.

    That is `free_completed`, if there is such an event or a block still waits for one. Otherwise
    the recording may have left those events out, as torch's option `skip_actions` can.
    """
    is_waiting = any(block.state != ALLOCATED for block in blocks.values())
    if is_waiting or any(event["action"] == "free_completed" for event in events):
        return "free_completed"
    return "free_requested"


def _replay(segments: list[dict[str, Any]], events: list[Event]) -> History:
    """Match each allocation with its free, and add the allocations from before the first event."""
    blocks: dict[int, Block] = {}
    for segment in segments:
        blocks |= {block.address: block for block in _blocks_in_use(segment)}
    free_action = _free_action(events, blocks)
    never = len(events) + 1  # the end of an allocation that is not freed
    reader = StackReader()
    index_of_stack = reader.index_of

    # For speed these are flat lists, with five numbers for each allocation: its start, end, size,
    # address and stack. Stack 0 stands for the time before the recording.
    recorded: list[int] = []  # the allocations that have an `alloc` event
    earlier: list[int] = []  # the allocations from before the first event
    end_slots: dict[int, int] = {}  # for each live address, the index of its end in `recorded`
    other_moments = []
    for moment, event in enumerate(events, 1):
        action = event["action"]
        if action == "alloc":
            address = event["addr"]
            end_slots[address] = len(recorded) + 1
            stack = index_of_stack(event.get("frames") or [])
            recorded += (moment, never, event["size"], address, stack)
        elif action == free_action:
            end_slot = end_slots.pop(event["addr"], None)
            if end_slot is None:
                earlier += (0, moment, event["size"], event["addr"], 0)
            else:
                recorded[end_slot] = moment
        elif action not in ("free_requested", "free_completed"):
            other_moments.append(moment)

    # A block of the snapshot that no event allocated has been live throughout.
    for address, block in blocks.items():
        if address not in end_slots:
            stack = index_of_stack(block.frames) if block.frames else 0
            earlier += (0, never, block.requested, address, stack)

    starts, ends, sizes, addresses, stacks = np.array(earlier + recorded, np.int64).reshape(-1, 5).T
    never_freed_count = int(((starts > 0) & (ends == never)).sum())
    return History(
        segments=segments,
        blocks=blocks,
        events=events,
        other_moments=other_moments,
        start=starts,
        end=ends,
        size=sizes,
        address=addresses,
        stack=stacks,
        stacks=reader.finish(),
        unmatched=never_freed_count - len(end_slots.keys() & blocks.keys()),
    )
