"""Reduces a trace to the data of its plots, which is small enough to keep for many files."""

import math
from collections.abc import Sequence
from typing import Any

from torchrig.features.profiler.traces.analysis import cpu, gpu, intervals
from torchrig.features.profiler.traces.analysis.intervals import Interval
from torchrig.features.profiler.traces.event_model import Trace

BINS = 600
MOST_OPERATORS = 4


def reduce_trace(
    trace: Trace, activity: gpu.DeviceActivity, top_operators: list[str], memory: cpu.Memory
) -> dict[str, Any]:
    """Return each lane's busy share in equal time slices, and a downsampled memory curve.

    A lane is one row of the timeline: all CPU operators, one of the `top_operators`, or a device's
    compute, communication or copies.
    """
    origin_us = activity.origin_us or cpu.start_us(trace)
    cpu_lanes = {"CPU operators": cpu.busy_intervals(trace, origin_us, trace.is_operator)}
    device_lanes = _device_lanes(activity, trace.device_kind, origin_us)
    # The picture ends with the devices' work, if there is any.
    ends_us = [lane[-1][1] for lane in (device_lanes or cpu_lanes).values() if lane]
    span_us = max(ends_us, default=0.0)

    lanes = cpu_lanes | device_lanes
    for operator in top_operators[:MOST_OPERATORS]:
        lanes[operator] = cpu.busy_intervals(trace, origin_us, operator.__eq__)
    return {
        "origin_us": origin_us,
        "span_us": span_us,
        "lanes": {
            name: intervals.covered_shares(lane, span_us, BINS)
            for name, lane in lanes.items()
            if lane
        },
        "memory": {name: _downsample(origin_us, *series) for name, series in memory.items()},
    }


def _device_lanes(
    activity: gpu.DeviceActivity, device_kind: str, origin_us: float
) -> dict[str, list[Interval]]:
    lanes = {}
    for device_id, device in activity.devices.items():
        title = f"{device_kind} {device_id}" if len(activity.devices) > 1 else device_kind
        shift = device.origin_us - origin_us
        for name, lane in device.lanes.items():
            lanes[f"{title} {name}"] = [(start + shift, end + shift) for start, end in lane]
    return lanes


def _downsample(
    origin_us: float, moments: Sequence[float], sizes: Sequence[float]
) -> list[tuple[float, float]]:
    """Keep the lowest and the highest point of each bin, so that no peak is lost."""
    points = sorted(zip((moment - origin_us for moment in moments), sizes, strict=True))
    points_per_bin = math.ceil(len(points) / BINS)
    extremes = []
    for start in range(0, len(points), points_per_bin):
        in_bin = points[start : start + points_per_bin]
        lowest = min(in_bin, key=lambda point: point[1])
        highest = max(in_bin, key=lambda point: point[1])
        extremes += sorted({lowest, highest})
    return extremes
