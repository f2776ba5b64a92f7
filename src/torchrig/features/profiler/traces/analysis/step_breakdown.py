"""Breaks the time of one step down into operators, communication, copies and idle time.

The parts must add up to the step, so no moment may count twice. Each part's intervals get a
precedence, and a moment in which several overlap goes to the first: compute, then communication,
then copies. Whatever remains of the step is idle time.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from torchrig.core import flop_rules
from torchrig.features.profiler.traces.analysis import (
    cpu,
    gpu,
    intervals,
    kernels,
    locations,
    operator_time,
)
from torchrig.features.profiler.traces.analysis.intervals import Interval
from torchrig.features.profiler.traces.analysis.locations import Location
from torchrig.features.profiler.traces.analysis.operator_time import Owner
from torchrig.features.profiler.traces.event_model import RANGES, Trace, is_step

_LIBRARY = re.compile(r"(?<=^aten::)(cudnn|miopen|native)_(?=batch_norm)")


class StepComponent(NamedTuple):
    """One part of a step, under which time is listed."""

    kind: str  # "operator", "kernel", "communication", "memory" or "idle"
    name: str
    shapes: str = ""


ComponentTimes = dict[StepComponent, float]
_EXPOSED = StepComponent("communication", "communication that compute does not cover")
_COPIES = StepComponent("memory", "copies that no kernel covers")
_UNATTRIBUTED = StepComponent("operator", "compute with no task")  # only in an Ascend's summary
# The precedences. Time in which two overlap goes to the one that is listed first. _STATED_COMPUTE
# is what an Ascend's summary calls compute, and _ANNOTATED is an annotation's self time on a CPU.
_COMPUTE, _STATED_COMPUTE, _COMMUNICATION, _COPYING, _ANNOTATED = range(5)


class _TimedComponent(NamedTuple):
    """An interval that a part of the step claims. A list of these is a "timeline"."""

    start_us: float
    end_us: float
    precedence: int
    part: StepComponent
    kernel: str | None = None


@dataclass(frozen=True)
class StepBreakdown:
    """The mean step's microseconds, split in three ways, and the peak memory by location."""

    by_operator: ComponentTimes
    by_kernel: ComponentTimes  # empty on a CPU
    step_count: int
    step_times_us: list[float]  # empty with no ProfilerStep marks
    has_real_times: bool  # false for CUPTI's range profiler
    by_location: dict[Location | None, float]  # None has the idle time
    peak_device: str | None
    peak_bytes: dict[Location | None, float]  # None has what is older than the trace


def break_down(
    trace: Trace, activity: gpu.DeviceActivity, steps: list[dict[str, Any]]
) -> StepBreakdown:
    """Return the breakdown of the mean step. With several devices, it is their mean."""
    if activity.work:
        timelines = [_device_timeline(trace, device) for device in activity.devices.values()]
        work_span_us = activity.figures["span_us"]
        idle = StepComponent("idle", "idle")
    else:
        timelines = [_cpu_timeline(trace)]
        first_us = min((span.start_us for span in timelines[0]), default=0.0)
        work_span_us = max((span.end_us for span in timelines[0]), default=0.0) - first_us
        idle = StepComponent("idle", "outside any operator")

    step_count = _count_steps(trace, steps)
    by_operator: ComponentTimes = defaultdict(float)
    by_kernel: ComponentTimes = defaultdict(float)
    for timeline in timelines:
        claims = [(span.start_us, span.end_us, span.precedence) for span in timeline]
        for span, time_us in zip(timeline, intervals.split_overlaps(claims), strict=True):
            mean_us = time_us / step_count / len(timelines)
            kernel = StepComponent("kernel", span.kernel) if span.kernel else span.part
            by_operator[span.part] += mean_us
            by_kernel[kernel] += mean_us

    # A slow host leaves a device idle before its first work and after its last too.
    step_us = max(work_span_us, _steps_span_us(steps)) / step_count
    idle_us = max(0.0, step_us - sum(by_operator.values()))
    by_operator[idle] = idle_us
    by_kernel[idle] = idle_us

    located_us = time_by_location(trace, activity, steps)
    unlocated_us = sum(by_operator.values()) - sum(located_us.values())
    by_location: dict[Location | None, float] = dict(located_us.items())
    by_location[None] = unlocated_us

    peak_device, peak_bytes = locations.live_at_peak(trace)
    return StepBreakdown(
        by_operator=by_operator,
        by_kernel=by_kernel if activity.work else {},
        step_count=step_count,
        step_times_us=[step["time_us"] for step in steps],
        has_real_times=RANGES not in trace.categories,
        by_location=by_location,
        peak_device=peak_device,
        peak_bytes=peak_bytes,
    )


def time_by_location(
    trace: Trace, activity: gpu.DeviceActivity, steps: list[dict[str, Any]]
) -> dict[Location, float]:
    """Return the mean step's busy time, in microseconds, by where in the step it was spent.

    Every time of a phase or of a module comes from here. It is the time of the devices' work, or
    in a trace without any, that of the CPU threads. Work that overlaps shares its time.
    """
    if activity.work:
        timelines = [_locate_device_time(trace, device) for device in activity.devices.values()]
    else:
        timelines = [_locate_cpu_time(trace)]

    step_count = _count_steps(trace, steps)
    by_location: dict[Location, float] = defaultdict(float)
    for timeline in timelines:
        for location, time_us in timeline:
            by_location[location] += time_us / step_count / len(timelines)
    return by_location


def _locate_device_time(
    trace: Trace, device: gpu.DeviceActivity
) -> Iterator[tuple[Location, float]]:
    claims = []
    for start, length, name, _ in device.work:
        start -= device.origin_us
        precedence = _COMPUTE if device.lane_by_name[name] == "compute" else _COMMUNICATION
        claims.append((start, start + length, precedence))
    times_us = intervals.split_overlaps(claims)
    return zip(locations.locate_launches(trace, device), times_us, strict=True)


def _locate_cpu_time(trace: Trace) -> Iterator[tuple[Location, float]]:
    origin_us = cpu.start_us(trace)
    claims = []
    midpoints = []
    for thread, spans in trace.threads.items():
        for start, end, stack in cpu.self_intervals(spans, origin_us):
            if end > start and not is_step(spans.name[stack[-1]]):
                claims.append((start, end, _COMPUTE))
                midpoints.append((thread, origin_us + (start + end) / 2))
    return zip(locations.locate(trace, midpoints), intervals.split_overlaps(claims), strict=True)


def _count_steps(trace: Trace, steps: list[dict[str, Any]]) -> int:
    """Count the marked steps, or else those of the rarest optimizer. With neither, there is one."""
    if steps:
        return len({step["name"] for step in steps})
    names = {name for name in trace.names if name.startswith("Optimizer.step#")}
    if not names:
        return 1
    updates = Counter(
        (thread, name)
        for thread, spans in trace.threads.items()
        for name in spans.name
        if name in names
    )
    return min(updates.values(), default=1)


def _steps_span_us(steps: list[dict[str, Any]]) -> float:
    ends = (step["start_us"] - steps[0]["start_us"] + step["time_us"] for step in steps)
    return float(max(ends, default=0.0))


def _device_timeline(trace: Trace, device: gpu.DeviceActivity) -> list[_TimedComponent]:
    component = cache(partial(_component, trace, annotation_kind="operator"))
    readable = cache(kernels.readable)
    timeline = [
        _TimedComponent(start, start + length, _COMPUTE, component(owner), readable(kernel))
        for start, length, owner, _, kernel in operator_time.device_slices(trace, device)
    ]
    if trace.stated_lanes:
        timeline += _lane_components(device.lanes["compute"], _STATED_COMPUTE, _UNATTRIBUTED)
    timeline += _lane_components(device.lanes["communication"], _COMMUNICATION, _EXPOSED)
    timeline += _lane_components(device.lanes["memory"], _COPYING, _COPIES)
    return timeline


def _cpu_timeline(trace: Trace) -> list[_TimedComponent]:
    origin_us = cpu.start_us(trace)
    component = cache(partial(_component, trace, annotation_kind="idle"))
    in_collectives = cpu.busy_intervals(trace, origin_us, cpu.is_collective)
    timeline = _lane_components(in_collectives, _COMMUNICATION, _EXPOSED)
    for start, length, owner, _, _ in operator_time.cpu_slices(trace, origin_us):
        precedence = _ANNOTATED if owner.name in trace.annotations else _COMPUTE
        timeline.append(_TimedComponent(start, start + length, precedence, component(owner)))
    return timeline


def _lane_components(
    lane: list[Interval], precedence: int, part: StepComponent
) -> list[_TimedComponent]:
    return [_TimedComponent(start, end, precedence, part) for start, end in lane]


def _component(trace: Trace, owner: Owner, *, annotation_kind: str) -> StepComponent:
    """Return the part of the step under which an owner's time is listed.

    Time that an annotation owns is of `annotation_kind`. On a device that time is still a kernel's,
    while on a CPU no operator runs in it.
    """
    if owner.name in trace.annotations:
        return StepComponent(annotation_kind, f"outside any operator, in {owner.name}")

    all_shapes = owner.inputs.shapes() if owner.inputs else []
    # Only the first three tensors, since the rest differ between one library and the next.
    shapes = [shape for shape in all_shapes if shape][:3]
    if flop_rules.kind_of(owner.name) and owner.name.endswith("backward"):
        shapes = shapes[1:]  # the first is the gradient's, which follows from the others

    kind = "communication" if owner.name.startswith("c10d::") else "operator"
    shapes_text = ", ".join(map(_shape_text, shapes))
    return StepComponent(kind, _library_neutral_name(owner.name), shapes_text)


def _shape_text(shape: object) -> str:
    if not isinstance(shape, list):
        return str(shape)
    if all(isinstance(size, int) for size in shape):
        return "x".join(map(str, shape))
    return _shape_text(shape[0]) if len(shape) == 1 else f"{len(shape)} tensors"


def _library_neutral_name(operator: str) -> str:
    """Removes the library from an operator's name, so that traces from different GPUs compare."""
    if flop_rules.kind_of(operator) != "attention":
        return _LIBRARY.sub("", operator)
    return "attention backward" if operator.endswith("backward") else "attention"
