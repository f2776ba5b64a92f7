"""Breaks the time of one step down into operators, communication, copies and idle time."""

import re
from collections import defaultdict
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
    kind: str
    name: str
    shapes: str = ""


ComponentTimes = dict[StepComponent, float]
_EXPOSED = StepComponent("communication", "communication that compute does not cover")
_COPIES = StepComponent("memory", "copies that no kernel covers")
_UNATTRIBUTED = StepComponent(
    "operator", "compute with no task"
)  # which only an Ascend's summary shows
# Time in which two of these overlap is attributed to the one that is listed first.
_COMPUTE, _STATED_COMPUTE, _COMMUNICATION, _COPYING, _ANNOTATED = range(5)


class _TimedComponent(NamedTuple):
    start_us: float
    end_us: float
    precedence: int
    part: StepComponent
    kernel: str | None = None


@dataclass(frozen=True)
class StepBreakdown:
    by_operator: ComponentTimes
    by_kernel: ComponentTimes  # empty on a CPU
    step_times_us: list[float]
    has_real_times: bool
    by_location: dict[Location | None, float]  # None has the idle time
    peak_device: str | None
    peak_bytes: dict[Location | None, float]  # None has what is older than the trace


def of_a_step(
    trace: Trace, on_device: gpu.DeviceActivity, steps: list[dict[str, Any]]
) -> StepBreakdown:
    """Returns the breakdown of the mean step. With several devices, it is their mean."""
    if on_device.work:
        timelines = [_on_device(trace, device) for device in on_device.devices.values()]
        span_us, idle = on_device.figures["span_us"], StepComponent("idle", "idle")
    else:
        timelines, idle = [_on_cpu(trace)], StepComponent("idle", "outside any operator")
        first_us = min((span.start_us for span in timelines[0]), default=0.0)
        span_us = max((span.end_us for span in timelines[0]), default=0.0) - first_us
    count = len({step["name"] for step in steps}) or 1
    by_operator: ComponentTimes = defaultdict(float)
    by_kernel: ComponentTimes = defaultdict(float)
    for spans in timelines:
        times = intervals.split_overlaps([span[:3] for span in spans])
        for span, time_us in zip(spans, times, strict=True):
            by_operator[span.part] += time_us / count / len(timelines)
            kernel = StepComponent("kernel", span.kernel) if span.kernel else span.part
            by_kernel[kernel] += time_us / count / len(timelines)
    # A slow host leaves a device idle before its first work and after its last too.
    step_us = max(span_us, _span_us(steps)) / count
    by_operator[idle] = by_kernel[idle] = max(0.0, step_us - sum(by_operator.values()))
    by_location: dict[Location | None, float] = defaultdict(float)
    for location, time_us in _located_times(trace, on_device):
        by_location[location] += time_us / count / len(timelines)
    by_location[None] = sum(by_operator.values()) - sum(by_location.values())
    return StepBreakdown(
        by_operator,
        by_kernel if on_device.work else {},
        [step["time_us"] for step in steps],
        RANGES not in trace.categories,
        by_location,
        *locations.live_at_peak(trace),
    )


def _located_times(trace: Trace, on_device: gpu.DeviceActivity) -> Iterator[tuple[Location, float]]:
    """Each device's work, or else the threads' own time. What overlaps shares that time."""
    for device in on_device.devices.values():
        spans = [
            (
                start - device.origin_us,
                start - device.origin_us + length,
                device.kinds[name] != "compute",
            )
            for start, length, name, _ in device.work
        ]
        yield from zip(
            locations.of_work(trace, device), intervals.split_overlaps(spans), strict=True
        )
    if not on_device.work:
        origin_us = cpu.start_us(trace)
        own = [
            (thread, start, end)
            for thread, events in trace.threads.items()
            for start, end, stack in cpu.self_intervals(events, origin_us)
            if end > start and not is_step(events.name[stack[-1]])
        ]
        found = locations.locate(trace, [(at, origin_us + (a + b) / 2) for at, a, b in own])
        yield from zip(found, intervals.split_overlaps([(a, b, 0) for _, a, b in own]), strict=True)


def _span_us(steps: list[dict[str, Any]]) -> float:
    ends = (step["start_us"] - steps[0]["start_us"] + step["time_us"] for step in steps)
    return float(max(ends, default=0.0))


def _on_device(trace: Trace, device: gpu.DeviceActivity) -> list[_TimedComponent]:
    part_of, readable = cache(partial(_part_of, trace, "operator")), cache(kernels.readable)
    spans = [
        _TimedComponent(start, start + length, _COMPUTE, part_of(owner), readable(kernel))
        for start, length, owner, _, kernel in operator_time.of_device(trace, device)
    ]
    lanes = device.lanes or {}
    if trace.stated:
        spans += _of_lane(lanes["compute"], _STATED_COMPUTE, _UNATTRIBUTED)
    spans += _of_lane(lanes["communication"], _COMMUNICATION, _EXPOSED)
    return spans + _of_lane(lanes["memory"], _COPYING, _COPIES)


def _on_cpu(trace: Trace) -> list[_TimedComponent]:
    origin_us, part_of = cpu.start_us(trace), cache(partial(_part_of, trace, "idle"))
    spans = _of_lane(cpu.lane(trace, origin_us, cpu.is_collective), _COMMUNICATION, _EXPOSED)
    for start, length, owner, _, _ in operator_time.of_threads(trace, origin_us):
        precedence = _ANNOTATED if owner.name in trace.annotations else _COMPUTE
        spans.append(_TimedComponent(start, start + length, precedence, part_of(owner)))
    return spans


def _of_lane(lane: list[Interval], precedence: int, part: StepComponent) -> list[_TimedComponent]:
    return [_TimedComponent(start, end, precedence, part) for start, end in lane]


def _part_of(trace: Trace, kind_outside_operators: str, owner: Owner) -> StepComponent:
    if owner.name in trace.annotations:
        return StepComponent(kind_outside_operators, f"outside any operator, in {owner.name}")
    # Only the first three tensors, since the rest differ between one library and the next.
    tensors = [shape for shape in owner.inputs.shapes() if shape] if owner.inputs else []
    tensors = tensors[:3]
    if flop_rules.kind_of(owner.name) and owner.name.endswith("backward"):
        tensors = tensors[1:]  # the gradient's shape follows from the others
    kind = "communication" if owner.name.startswith("c10d::") else "operator"
    return StepComponent(
        kind, _library_neutral_name(owner.name), ", ".join(map(_shape_text, tensors))
    )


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
