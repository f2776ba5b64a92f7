"""Finds where in a step something happened: within which ranges, phase and module.

A range is an annotation of the user's, such as `record_function("forward")`. A module is marked by
an annotation `module::NAME` around its forward pass, and the innermost mark counts. The backward
pass has no such marks, but each of autograd's nodes has the sequence number of the forward operator
that made it. So a node belongs to the module in which that operator ran.

Ranges, modules' annotations and autograd's nodes are together called "marks".
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

from torchrig.core.record import BACKWARD_NODE, MODULE
from torchrig.features.profiler.traces.analysis import cpu, gpu
from torchrig.features.profiler.traces.event_model import (
    Allocation,
    Spans,
    Trace,
    device_name,
    is_step,
)

NO_PHASE = "(in no phase)"
NO_MODULE = "(in no module)"
_MOST_PHASES = 100
_CPU = 0  # as a trace numbers the types of device
_USUAL_PHASE = re.compile("forward|backward|optimiz|fwd|bwd|loss|data|eval", re.IGNORECASE)
Moment = tuple[Any, float]  # a thread as (process id, thread id), and a time on it


class Location(NamedTuple):
    ranges: tuple[str, ...] = ()  # the annotations around it, the outermost first
    module: str = NO_MODULE
    is_backward: bool = False

    @property
    def phase(self) -> str:
        """The outermost range with the name of a usual phase, or else the outermost of all."""
        for name in self.ranges:
            if _USUAL_PHASE.search(name):
                return _mask_indices(name)
        if self.ranges:
            return _mask_indices(self.ranges[0])
        if self.is_backward:
            return "backward"
        return NO_PHASE if self.module == NO_MODULE else "forward"


def locate(trace: Trace, moments: Sequence[Moment]) -> list[Location]:
    """Return the location of each moment.

    Autograd runs a backward pass on a thread of its own, while the range around that pass is open
    on the calling thread. So a moment with no range, or with a backward node outermost, also takes
    the ranges that are open on another thread of its process.
    """
    marks_by_thread = {
        cpu.thread_name(thread): _select_marks(trace, spans)
        for thread, spans in trace.threads.items()
    }
    marks_by_process = _group_by_process(trace, marks_by_thread)
    modules_by_process = _modules_by_sequence(trace, marks_by_thread)

    indices_by_thread = defaultdict(list)
    times = [time_us for _, time_us in moments]
    for index in sorted(range(len(moments)), key=times.__getitem__):
        thread, _ = moments[index]
        indices_by_thread[thread].append(index)
    indices_by_thread.pop(None, None)  # work whose launch is not in the trace

    locations = [Location()] * len(moments)
    for thread, indices in indices_by_thread.items():
        process = str(thread[0])
        marks = marks_by_thread.get(cpu.thread_name(thread), Spans())

        need_ranges = []  # the indices of the moments that take another thread's ranges
        stacks = cpu.enclosing_spans(marks, [times[index] for index in indices])
        for index, stack in zip(indices, stacks, strict=True):
            locations[index] = _read_stack(marks, stack, modules_by_process[process])
            if not locations[index].ranges or marks.name[stack[0]].startswith(BACKWARD_NODE):
                need_ranges.append(index)

        for other_marks in marks_by_process[process]:
            if other_marks is not marks and other_marks.name:
                need_ranges = _add_outer_ranges(locations, need_ranges, times, other_marks)
    return locations


def _group_by_process(trace: Trace, marks_by_thread: dict[str, Spans]) -> dict[str, list[Spans]]:
    """Return the marks of each process's threads, the thread with the most marks first."""
    by_process = defaultdict(list)
    for thread in trace.threads:
        by_process[str(thread[0])].append(marks_by_thread[cpu.thread_name(thread)])
    for all_marks in by_process.values():
        all_marks.sort(key=lambda marks: -len(marks.name))
    return by_process


def _add_outer_ranges(
    locations: list[Location], indices: list[int], times: list[float], marks: Spans
) -> list[int]:
    """Add the open ranges of another thread's `marks` to the locations at `indices`, in place.

    Return the indices at whose times that thread had no open range.
    """
    remaining = []
    stacks = cpu.enclosing_spans(marks, [times[index] for index in indices])
    for index, stack in zip(indices, stacks, strict=True):
        outer_ranges = _read_stack(marks, stack, {}).ranges
        if outer_ranges:
            location = locations[index]
            locations[index] = location._replace(ranges=outer_ranges + location.ranges)
        else:
            remaining.append(index)
    return remaining


def locate_launches(trace: Trace, device: gpu.DeviceActivity) -> list[Location]:
    """Return where each of the device's kernels and copies was launched."""
    moments = []
    for _, _, _, correlation in device.work:
        thread, launch_start, _ = device.launches.get(correlation, gpu.NO_LAUNCH)
        moments.append((thread, launch_start))
    return locate(trace, moments)


def work_by_range(trace: Trace, activity: gpu.DeviceActivity) -> list[dict[str, Any]]:
    """Sum the work that each range launched, including that of the ranges inside it."""
    if not activity.work or not any(map(_is_range, trace.annotations)):
        return []

    kernels_us: dict[str, list[float]] = {}
    copies_us: dict[str, list[float]] = defaultdict(list)
    launch_locations = locate_launches(trace, activity)
    for (_, length, work_name, _), location in zip(activity.work, launch_locations, strict=True):
        for name in dict.fromkeys(location.ranges):
            kernel_lengths = kernels_us.setdefault(name, [])
            if work_name in trace.copies:
                copies_us[name].append(length)
            else:
                kernel_lengths.append(length)

    lines: list[dict[str, Any]] = [
        {
            "name": name,
            "kernel_count": len(lengths),
            "kernel_us": sum(lengths),
            "memory_us": sum(copies_us[name]),
        }
        for name, lengths in kernels_us.items()
    ]
    return sorted(lines, key=lambda line: -line["kernel_us"])[:_MOST_PHASES]


def live_at_peak(trace: Trace) -> tuple[str | None, dict[Location | None, float]]:
    """Return the busiest device, and its bytes at the peak by where they were allocated.

    The key None has the bytes that were allocated before the trace began.
    """
    allocations = trace.allocations
    if not allocations:
        return None, {}
    # A device is (type, index). Any accelerator goes before the CPU, and then the most events win.
    device = max(allocations, key=lambda device: (device[0] != _CPU, len(allocations[device])))
    events = sorted(allocations[device], key=lambda event: event.time_us)

    totals = _totals_after(events, is_cpu=device[0] == _CPU)
    peak = max(totals)
    last_by_address = {event.address: event for event in events[: totals.index(peak) + 1]}
    live = [event for event in last_by_address.values() if event.change > 0]

    by_location: dict[Location | None, float] = defaultdict(float)
    locations = locate(trace, [(event.thread, event.time_us) for event in live])
    for event, location in zip(live, locations, strict=True):
        by_location[location] += event.change
    older_bytes = peak - sum(by_location.values())
    if older_bytes:
        by_location[None] = older_bytes
    return device_name(*device), by_location


def _totals_after(events: list[Allocation], *, is_cpu: bool) -> list[int]:
    """Return the allocated bytes after each event.

    A CPU's events state a total too, but that includes allocations that earlier profiles saw. So
    for a CPU, the total is summed from the changes.
    """
    size_by_address: dict[Hashable, int] = {}
    running_total = 0
    totals = []
    for event in events:
        running_total -= size_by_address.pop(event.address, 0)
        if event.change > 0:
            size_by_address[event.address] = event.change
            running_total += event.change
        totals.append(running_total if is_cpu or event.total is None else event.total)
    return totals


def _is_range(name: str) -> bool:
    """Whether an annotation is the user's own, and marks no step, module or collective."""
    return not (is_step(name) or name.startswith((MODULE, "gloo:", "nccl:")))


def _select_marks(trace: Trace, spans: Spans) -> Spans:
    """Keep only the ranges, the modules and autograd's nodes, which are few beside operators."""
    mark_names = set()
    for name in set(spans.name):
        is_range = name in trace.annotations and _is_range(name)
        if is_range or name.startswith((MODULE, BACKWARD_NODE)):
            mark_names.add(name)

    marks = Spans()
    for index, name in enumerate(spans.name):
        if name in mark_names:
            marks.add(spans.start[index], spans.length[index], name, spans.tag[index])
    return marks


def _modules_by_sequence(
    trace: Trace, marks_by_thread: dict[str, Spans]
) -> dict[str, dict[float, str]]:
    """For each process, map a sequence number to the module of the forward operator that has it.

    Several operators may have one number, and the last of them made the backward node.
    """
    by_process: dict[str, dict[float, str]] = defaultdict(dict)
    if not any(name.startswith(MODULE) for name in trace.annotations):
        return by_process

    for thread, spans in trace.threads.items():
        marks = marks_by_thread[cpu.thread_name(thread)]
        operators = zip(spans.start, spans.tag, strict=True)
        numbered = sorted((start, sequence) for start, sequence in operators if sequence >= 0)
        stacks = cpu.enclosing_spans(marks, [start for start, _ in numbered])
        for (_, sequence), stack in zip(numbered, stacks, strict=True):
            location = _read_stack(marks, stack, {})
            if not location.is_backward:
                by_process[str(thread[0])][sequence] = location.module
    return by_process


def _read_stack(marks: Spans, stack: list[int], module_by_sequence: dict[float, str]) -> Location:
    """Return the location that `stack` describes. It indexes `marks`, the outermost first."""
    ranges = []
    module = NO_MODULE
    is_backward = False
    for index in stack:
        name = marks.name[index]
        if name.startswith(BACKWARD_NODE):
            module = module_by_sequence.get(marks.tag[index], NO_MODULE)
            is_backward = True
        elif name.startswith(MODULE):
            module = _mask_indices(name.removeprefix(MODULE)) or "(top)"
        else:
            ranges.append(name)
    return Location(tuple(ranges), module, is_backward)


@cache
def _mask_indices(name: str) -> str:
    """Turn `blocks.3.mlp` into `blocks.*.mlp`, so that models of different depths compare."""
    return re.sub(r"(?<![^. #])\d+(?![^. )])", "*", name)
