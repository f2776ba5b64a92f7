"""Reduces a trace to the data of its plots, which is small enough to keep for many files."""

from collections.abc import Sequence
from typing import Any

from torchrig.features.profiler.traces.analysis import cpu, gpu, intervals
from torchrig.features.profiler.traces.analysis.intervals import Interval
from torchrig.features.profiler.traces.event_model import Trace

BINS = 600
MOST_OPERATORS = 4


def of_trace(
    trace: Trace, on_device: gpu.DeviceActivity, operators: list[str], memory: cpu.Memory
) -> dict[str, Any]:
    """Returns each lane's busy share in equal time slices, and a downsampled memory curve."""
    origin = on_device.origin_us or cpu.start_us(trace)
    lanes = {"CPU operators": cpu.lane(trace, origin, trace.is_operator)}
    device_lanes = _device_lanes(on_device, trace.device_kind, origin)
    end = max((lane[-1][1] for lane in (device_lanes or lanes).values() if lane), default=0.0)
    lanes |= device_lanes
    lanes |= {name: cpu.lane(trace, origin, name.__eq__) for name in operators[:MOST_OPERATORS]}
    return {
        "origin_us": origin,
        "span_us": end,
        "lanes": {
            name: intervals.shares(lane, 0, end, BINS) for name, lane in lanes.items() if lane
        },
        "memory": {name: _thinned(origin, *series) for name, series in memory.items()},
    }


def _device_lanes(
    on_device: gpu.DeviceActivity, called: str, origin: float
) -> dict[str, list[Interval]]:
    lanes = {}
    for device, own in on_device.devices.items():
        title = f"{called} {device}" if len(on_device.devices) > 1 else called
        shift = own.origin_us - origin
        for kind, lane in (own.lanes or {}).items():
            lanes[f"{title} {kind}"] = [(start + shift, end + shift) for start, end in lane]
    return lanes


def _thinned(origin: float, moments: Sequence[float], sizes: Sequence[float]) -> list[Any]:
    points = sorted(zip((moment - origin for moment in moments), sizes, strict=True))
    step = -(-len(points) // BINS)
    runs = (points[start : start + step] for start in range(0, len(points), step))
    return [
        point
        for run in runs
        for point in sorted({pick(run, key=lambda p: p[1]) for pick in (min, max)})
    ]
