"""Where in a step something happened: within which ranges, in which phase, and in which module."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

from torchrig.core.record import BACKWARD_NODE, MODULE
from torchrig.features.profiler.traces.analysis import cpu, gpu
from torchrig.features.profiler.traces.event_model import Spans, Trace, device_name, is_step

NO_PHASE, NO_MODULE = "(in no phase)", "(in no module)"
_MOST_PHASES = 100
_CPU = 0  # as a trace numbers the types of device
_PHASE = re.compile("forward|backward|optimiz|fwd|bwd|loss|data|eval", re.IGNORECASE)
Moment = tuple[Any, float]  # a thread, and a time on it


class Location(NamedTuple):
    ranges: tuple[str, ...] = ()  # the annotations around it, the outermost first
    module: str = NO_MODULE
    is_backward: bool = False

    @property
    def phase(self) -> str:
        """The outermost range with the name of a usual phase, or else the outermost of all."""
        if named := [name for name in self.ranges if _PHASE.search(name)] or self.ranges:
            return _without_indices(named[0])
        if self.is_backward:
            return "backward"
        return NO_PHASE if self.module == NO_MODULE else "forward"


def locate(trace: Trace, moments: Sequence[Moment]) -> list[Location]:
    """Autograd's own thread runs a backward pass, while the range is open on the calling thread.

    So a thread with no ranges of its own takes those of its process.
    """
    threads = {
        cpu.thread_name(key): _enclosing(trace, spans) for key, spans in trace.threads.items()
    }
    marked = defaultdict(list)
    for key in sorted(trace.threads, key=lambda key: -len(threads[cpu.thread_name(key)].name)):
        marked[str(key[0])].append(threads[cpu.thread_name(key)])
    made_by = _modules_by_sequence(trace, threads)
    by_thread = defaultdict(list)
    for index in sorted(range(len(moments)), key=lambda index: moments[index][1]):
        by_thread[moments[index][0]].append(index)
    found = [Location()] * len(moments)
    for thread, indices in by_thread.items():
        if thread is None:
            continue
        process, own = str(thread[0]), threads.get(cpu.thread_name(thread), Spans())
        stacks = cpu.enclosing_spans(own, [moments[index][1] for index in indices])
        unmarked = []
        for index, stack in zip(indices, stacks, strict=True):
            found[index] = _location(own, stack, made_by[process])
            if not found[index].ranges or own.name[stack[0]].startswith(BACKWARD_NODE):
                unmarked.append(index)
        for other in (spans for spans in marked[process] if spans is not own and spans.name):
            stacks = cpu.enclosing_spans(other, [moments[index][1] for index in unmarked])
            outer = {
                i: _location(other, s, {}).ranges for i, s in zip(unmarked, stacks, strict=True)
            }
            for index, ranges in outer.items():
                found[index] = found[index]._replace(ranges=ranges + found[index].ranges)
            unmarked = [index for index in unmarked if not outer[index]]
    return found


def of_work(trace: Trace, device: gpu.DeviceActivity) -> list[Location]:
    """Where each kernel and copy was launched."""
    return locate(trace, [device.launches.get(work[3], (None, 0.0))[:2] for work in device.work])


def phases(trace: Trace, on_device: gpu.DeviceActivity) -> list[dict[str, Any]]:
    """The summed time of the work that each range launched, with that of the ranges inside it."""
    if not (on_device.work and any(map(_is_range, trace.annotations))):
        return []
    lengths = defaultdict(list)
    for work, location in zip(on_device.work, of_work(trace, on_device), strict=True):
        for name in dict.fromkeys(location.ranges):
            lengths[name, work[2] in trace.copies].append(work[1])
    found: list[dict[str, Any]] = [
        {
            "name": name,
            "kernel_count": len(lengths[name, False]),
            "kernel_us": sum(lengths[name, False]),
            "memory_us": sum(lengths[name, True]),
        }
        for name in dict.fromkeys(name for name, _ in lengths)
    ]
    return sorted(found, key=lambda phase: -phase["kernel_us"])[:_MOST_PHASES]


def live_at_peak(trace: Trace) -> tuple[str | None, dict[Location | None, float]]:
    """The busiest device, and its peak bytes by where they were allocated. None has older ones.

    A CPU's own total is not used, since it has what earlier profiles saw allocated.
    """
    if not (by_device := trace.allocations):
        return None, {}
    device = max(by_device, key=lambda each: (each[0] != _CPU, len(by_device[each])))
    events = sorted(by_device[device], key=lambda event: event.time_us)
    sizes: dict[Hashable, int] = {}
    running, totals = 0, []
    for event in events:
        running -= sizes.pop(event.address, 0)
        if event.change > 0:
            sizes[event.address] = event.change
            running += event.change
        totals.append(running if device[0] == _CPU or event.total is None else event.total)
    latest = {event.address: event for event in events[: totals.index(max(totals)) + 1]}
    live = [event for event in latest.values() if event.change > 0]
    found: dict[Location | None, float] = defaultdict(float)
    locations = locate(trace, [(event.thread, event.time_us) for event in live])
    for event, location in zip(live, locations, strict=True):
        found[location] += event.change
    if older := max(totals) - sum(found.values()):
        found[None] = older
    return device_name(*device), found


def _is_range(name: str) -> bool:
    return not (is_step(name) or name.startswith((MODULE, "gloo:", "nccl:")))


def _enclosing(trace: Trace, spans: Spans) -> Spans:
    """Only the annotations and autograd's nodes, which are few beside the operators."""
    wanted = {
        name
        for name in set(spans.name)
        if name.startswith((MODULE, BACKWARD_NODE))
        or (name in trace.annotations and _is_range(name))
    }
    kept = Spans()
    for span in zip(spans.start, spans.length, spans.name, spans.tag, strict=True):
        if span[2] in wanted:
            kept.add(*span)
    return kept


def _modules_by_sequence(trace: Trace, threads: dict[str, Spans]) -> dict[str, dict[float, str]]:
    """A backward node has the sequence number of the last forward operator that has that number."""
    found: dict[str, dict[float, str]] = defaultdict(dict)
    if not any(name.startswith(MODULE) for name in trace.annotations):
        return found
    for key, spans in trace.threads.items():
        own = threads[cpu.thread_name(key)]
        numbered = sorted(pair for pair in zip(spans.start, spans.tag, strict=True) if pair[1] >= 0)
        stacks = cpu.enclosing_spans(own, [start for start, _ in numbered])
        for (_, sequence), stack in zip(numbered, stacks, strict=True):
            if not (location := _location(own, stack, {})).is_backward:
                found[str(key[0])][sequence] = location.module
    return found


def _location(spans: Spans, stack: list[int], made_by: dict[float, str]) -> Location:
    ranges, module, is_backward = [], NO_MODULE, False
    for index in stack:
        name = spans.name[index]
        if name.startswith(BACKWARD_NODE):
            module, is_backward = made_by.get(spans.tag[index], NO_MODULE), True
        elif name.startswith(MODULE):
            module = _without_indices(name.removeprefix(MODULE)) or "(top)"
        else:
            ranges.append(name)
    return Location(tuple(ranges), module, is_backward)


@cache
def _without_indices(name: str) -> str:
    """Repeated blocks get one name, so that models of different depths compare."""
    return re.sub(r"(?<![^. #])\d+(?![^. )])", "*", name)
