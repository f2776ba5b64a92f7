"""One device's allocations with their lifetimes, from its segments and its events."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from torchrig.features.profiler.memory.snapshot_file import Snapshot
from torchrig.features.profiler.memory.stacks import BACKWARD, OPTIMIZER, Stack, StackReader

ALLOCATED, INACTIVE = "active_allocated", "inactive"
RESERVES = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
KINDS = ("weights", "gradients", "optimizer", "activations", "temporaries", "unknown")
Event = dict[str, Any]


class Block(NamedTuple):
    address: int
    size: int
    requested: int
    state: str
    frames: list[dict[str, Any]]


@dataclass
class History:
    """Moment `n` is after `n` events. An allocation is live from its `start` to before its `end`.

    Memory is free once its `free_completed` event has come, which is after other streams' use.
    """

    segments: list[dict[str, Any]]  # at the snapshot
    blocks: dict[int, Block]  # likewise, those in use, by address
    events: list[Event]
    others: list[int]  # the moments of the events that are not about one allocation
    start: np.ndarray  # 0 if it is from before the first event
    end: np.ndarray
    size: np.ndarray  # as requested
    address: np.ndarray
    stack: np.ndarray  # an index into `stacks`
    stacks: list[Stack]
    unmatched: int  # allocations that have no free event, and that the snapshot does not have

    @property
    def last(self) -> int:
        return len(self.events)

    def live(self, moment: int) -> np.ndarray:
        return (self.start <= moment) & (moment < self.end)

    @cached_property
    def requested(self) -> np.ndarray:
        """The live bytes at each moment."""
        changes = np.zeros(self.last + 2, np.int64)
        np.add.at(changes, self.start, self.size)
        np.subtract.at(changes, self.end, self.size)
        return changes.cumsum()[:-1]

    @cached_property
    def reserved(self) -> np.ndarray:
        changes = np.zeros(self.last + 1, np.int64)
        for moment in self.others:
            event = self.events[moment - 1]
            changes[moment] = RESERVES.get(event["action"], 0) * event.get("size", 0)
        at_the_end = sum(segment["total_size"] for segment in self.segments)
        return changes.cumsum() - changes.sum() + at_the_end

    def sums_at(
        self, moments: np.ndarray, groups: np.ndarray, values: np.ndarray, count: int
    ) -> np.ndarray:
        """The sum of the live allocations' `values`, for each group and each sorted moment."""
        changes = np.zeros((count, len(moments) + 1), np.int64)
        np.add.at(changes, (groups, np.searchsorted(moments, self.start)), values)
        np.subtract.at(changes, (groups, np.searchsorted(moments, self.end)), values)
        return changes.cumsum(axis=1)[:, :-1]

    @cached_property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(stack.source for stack in self.stacks))

    @cached_property
    def source(self) -> np.ndarray:
        """Each allocation's index into `sources`."""
        index = {source: at for at, source in enumerate(self.sources)}
        return np.array([index[stack.source] for stack in self.stacks])[self.stack]

    @cached_property
    def kind(self) -> np.ndarray:
        """Each allocation's index into KINDS, from its stack and from how long it lives.

        What backward or the optimizer frees again by itself is temporary. What backward frees of
        another phase's was saved for it.
        """
        stated = np.array([KINDS.index(s.kind) if s.kind else -1 for s in self.stacks])[self.stack]
        phases = np.array([(s.phase == BACKWARD) + 2 * (s.phase == OPTIMIZER) for s in self.stacks])
        phase, count = phases[self.stack], len(self.stack)
        in_backward, in_optimizer = phase == 1, phase == 2
        # Allocations are in the order of their starts, so a phase is a run of them.
        next_phase_starts = np.append(np.flatnonzero(np.diff(phase)) + 1, count)
        following = next_phase_starts[np.searchsorted(next_phase_starts, range(count), "right")]
        next_phase_at = np.append(self.start, self.last + 1)[following]
        after_free = np.searchsorted(self.start, self.end)
        freed_in_backward = in_backward[after_free - 1] & np.append(in_backward, False)[after_free]
        rules = [
            (in_backward & (self.end > self.start[following - 1]), "gradients"),
            (in_optimizer & (self.end >= next_phase_at), "optimizer"),
            (in_backward | in_optimizer, "temporaries"),
            (freed_in_backward & (self.start > 0), "activations"),
        ]
        conditions, kinds = zip(*((holds, KINDS.index(kind)) for holds, kind in rules), strict=True)
        return np.where(stated >= 0, stated, np.select(conditions, kinds, KINDS.index("unknown")))


def of_devices(snapshot: Snapshot) -> Iterator[tuple[int, History]]:
    traces = dict(enumerate(snapshot.get("device_traces") or []))
    devices = {segment.get("device", 0) for segment in snapshot["segments"]}
    for device in sorted(devices | {device for device, events in traces.items() if events}):
        segments = [own for own in snapshot["segments"] if own.get("device", 0) == device]
        yield device, _replay(segments, traces.get(device, []))


def _blocks_in_use(segment: dict[str, Any]) -> Iterator[Block]:
    """Before torch 2.1 a block had no address, and its frames and request were in `history`."""
    address = segment["address"]
    for block in segment["blocks"]:
        if block["state"] != INACTIVE:
            old = (block.get("history") or [{}])[0]
            requested = block.get("requested_size", old.get("real_size", block["size"]))
            frames = block.get("frames") or old.get("frames") or []
            yield Block(
                block.get("address", address), block["size"], requested, block["state"], frames
            )
        address += block["size"]


def _free_action(events: list[Event], blocks: dict[int, Block]) -> str:
    """`skip_actions` may have left `free_completed` out."""
    is_waiting = any(block.state != ALLOCATED for block in blocks.values())
    if is_waiting or any(event["action"] == "free_completed" for event in events):
        return "free_completed"
    return "free_requested"


def _replay(segments: list[dict[str, Any]], events: list[Event]) -> History:
    blocks = {block.address: block for own in segments for block in _blocks_in_use(own)}
    reader, free, never = StackReader(), _free_action(events, blocks), len(events) + 1
    index_of = reader.index_of
    recorded: list[int] = []  # start, end, size, address and stack, for each allocation
    earlier: list[int] = []
    live: dict[int, int] = {}  # an address to the place of its end in `recorded`
    others = []
    for moment, event in enumerate(events, 1):
        action = event["action"]
        if action == "alloc":
            address = event["addr"]
            live[address] = len(recorded) + 1
            recorded += moment, never, event["size"], address, index_of(event.get("frames") or [])
        elif action == free:
            if place := live.pop(event["addr"], 0):
                recorded[place] = moment
            else:
                earlier += 0, moment, event["size"], event["addr"], 0
        elif action not in ("free_requested", "free_completed"):
            others.append(moment)
    for address, block in blocks.items():
        if address not in live:
            stack = index_of(block.frames) if block.frames else 0
            earlier += 0, never, block.requested, address, stack
    columns = np.array(earlier + recorded, np.int64).reshape(-1, 5).T
    start, end, size, addresses, stacks = columns
    unmatched = int(((start > 0) & (end == never)).sum()) - len(live.keys() & blocks.keys())
    lifetimes = start, end, size, addresses, stacks
    return History(segments, blocks, events, others, *lifetimes, [*reader.stacks], unmatched)
