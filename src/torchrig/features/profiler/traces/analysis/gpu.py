"""Finds where a trace's GPU time goes.

A device's work is its kernels and copies. Each piece of work belongs to one of three lanes:
compute, communication or memory. A lane is the union of its work's intervals, so work that runs on
two streams at once counts once. The device is idle whenever all lanes are empty. A correlation id
links each piece of work to its launch on a CPU thread, and so to the operator that launched it.
"""

import re
import statistics
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import Any

from torchrig.features.profiler.traces.analysis import cpu, kernels
from torchrig.features.profiler.traces.analysis.intervals import Interval, covered, union
from torchrig.features.profiler.traces.event_model import Spans, Trace, is_step

TOP_KERNELS = 10
# Timestamps past this count from the epoch. In such a trace, a timestamp of 0 is a missing one.
EPOCH_US = 1e9
# Kernels of one stream can overlap by microseconds (dependent launch), but not by this much.
IMPOSSIBLE_OVERLAP_US = 10_000
_FIGURES = (
    "span_us",
    "idle_us",
    "compute_us",
    "communication_us",
    "memory_us",
    "overlap_pct",
    "kernel_count",
    "kernel_us",
    "launch_delay_us",
    "host_wait_us",
)

# These are plain tuples, since a trace can have millions of them.
Work = tuple[float, float, str, float]  # start, length, name, correlation id
Launch = tuple[Hashable, float, float]  # thread, start, length
NO_LAUNCH: Launch = (None, 0.0, 0.0)


@dataclass(frozen=True)
class DeviceActivity:
    """The kernels, copies and summary numbers of one device, or of all the devices in a trace."""

    figures: dict[str, Any]  # the keys in _FIGURES, and `top_kernels`
    origin_us: float = 0.0  # the lanes' times count from here
    lanes: dict[str, list[Interval]] = field(default_factory=dict)
    work: list[Work] = field(default_factory=list)  # by start time
    lane_by_name: dict[str, str] = field(default_factory=dict)
    launches: dict[float, Launch] = field(default_factory=dict)  # by correlation id
    devices: dict[Any, "DeviceActivity"] = field(default_factory=dict)

    def work_in_lane(self, lane: str) -> list[Work]:
        names = {name for name in self.lane_by_name if self.lane_by_name[name] == lane}
        return _select_by_name(self.work, names)


def _select_by_name(all_work: list[Work], names: Container[str]) -> list[Work]:
    return [work for work in all_work if work[2] in names]  # work[2] is its name


def analyse(trace: Trace, communication: Sequence[re.Pattern[str]] = ()) -> DeviceActivity:
    """Return the activity of all devices together. Its `devices` have that of each alone.

    `communication` has the user's patterns for further kernels that communicate.
    """
    work_by_device = _valid_work(trace)
    if not work_by_device:
        return DeviceActivity(dict.fromkeys(_FIGURES) | {"top_kernels": []})

    names = {name for _, _, name, _ in chain(*work_by_device.values())}
    lane_by_name = {name: _choose_lane(trace, name, communication) for name in names}
    launches = _index_launches(trace)

    devices = {}
    # Sorting by length first puts device 2 before device 10, whether ids are numbers or text.
    for device in sorted(work_by_device, key=lambda device: (len(str(device)), str(device))):
        work = work_by_device[device]
        devices[device] = _analyse_work(trace, work, [device], lane_by_name, launches)

    if len(devices) == 1:
        (whole,) = devices.values()
    else:
        all_work = sorted(chain(*work_by_device.values()))
        whole = _analyse_work(trace, all_work, list(devices), lane_by_name, launches)
    return replace(whole, devices=devices)


def _analyse_work(
    trace: Trace,
    work: list[Work],
    devices: list[Any],
    lane_by_name: dict[str, str],
    launches: dict[float, Launch],
) -> DeviceActivity:
    origin_us, lanes = _build_lanes(trace, work, devices, lane_by_name)

    lengths = defaultdict(list)
    for _, length, name, _ in work:
        lengths[name].append(length)
    kernel_us = {name: sum(lengths[name]) for name in lengths if name not in trace.copies}
    top_names = sorted(kernel_us, key=lambda name: -kernel_us[name])[:TOP_KERNELS]
    operator_us = _time_by_operator(trace, _select_by_name(work, top_names), launches)

    figures = {
        **_lane_figures(lanes),
        "kernel_count": sum(len(lengths[name]) for name in kernel_us),
        "kernel_us": sum(kernel_us.values()),
        **_launch_figures(work, launches),
        "top_kernels": [
            {
                "name": name,
                "total_us": kernel_us[name],
                "count": len(lengths[name]),
                "short_name": kernels.readable(name),
                "kind": lane_by_name[name],
                "operators": list(operator_us[name])[:3],
                "operator_us": operator_us[name],
            }
            for name in top_names
        ],
    }
    return DeviceActivity(figures, origin_us, lanes, work, lane_by_name, launches)


def _build_lanes(
    trace: Trace, work: list[Work], devices: list[Any], lane_by_name: dict[str, str]
) -> tuple[float, dict[str, list[Interval]]]:
    """Return the time of the first work, and each lane's intervals counted from that time.

    Times since the epoch would have no digits left for a fraction of a microsecond.
    """
    # An Ascend NPU's trace has a summary that states when each device computed and communicated.
    # It has a track of (start, length) for each of those two lanes.
    summaries = [trace.stated_lanes[device] for device in devices if device in trace.stated_lanes]
    stated_tracks = [item for summary in summaries for item in summary.items()]
    first_starts = [track[0][0] for _, track in stated_tracks if track]
    first_work_start, _, _, _ = work[0]
    origin = min([first_work_start, *first_starts])

    lanes: dict[str, list[Interval]] = {"compute": [], "communication": [], "memory": []}
    for start, length, name, _ in work:
        lanes[lane_by_name[name]].append((start - origin, start - origin + length))
    if len(summaries) == len(devices):  # the summaries replace the compute that the work shows
        lanes["compute"] = []
    for lane, track in stated_tracks:
        lanes[lane] += [(start - origin, start - origin + length) for start, length in track]
    return origin, {lane: union(intervals) for lane, intervals in lanes.items()}


def _lane_figures(lanes: dict[str, list[Interval]]) -> dict[str, float | None]:
    compute_us = covered(lanes["compute"])
    communication_us = covered(lanes["communication"])
    kernel_intervals = union(lanes["compute"] + lanes["communication"])
    overlap_us = max(0.0, compute_us + communication_us - covered(kernel_intervals))

    busy_intervals = union(kernel_intervals + lanes["memory"])
    _, span_us = busy_intervals[-1]  # the last end, as times count from the first work
    return {
        "span_us": span_us,
        "idle_us": max(0.0, span_us - covered(busy_intervals)),
        "compute_us": compute_us,
        "communication_us": communication_us,
        "memory_us": covered(lanes["memory"]),
        "overlap_pct": 100 * round(overlap_us, 6) / communication_us if communication_us else None,
    }


def _choose_lane(trace: Trace, name: str, communication: Sequence[re.Pattern[str]]) -> str:
    if name in trace.copies:
        return "memory"
    if name in trace.computes:
        return "compute"
    return "communication" if kernels.is_collective(name, communication) else "compute"


def _valid_work(trace: Trace) -> dict[Any, list[Work]]:
    """Return each device's work by start time.

    Work with an impossible time is dropped, and is counted in `trace.faults`.
    """
    all_spans = (*trace.streams.values(), *trace.threads.values())
    counts_from_epoch = any(max(spans.start[0], spans.start[-1]) > EPOCH_US for spans in all_spans)

    by_device: dict[Any, list[Work]] = defaultdict(list)
    for (device, stream), spans in trace.streams.items():
        valid = by_device[device]
        stream_work = sorted(zip(spans.start, spans.length, spans.name, spans.tag, strict=True))
        lost_count = sum(start <= 0 for start in spans.start) if counts_from_epoch else 0
        if lost_count:
            fault = "GPU event at time 0, far from all others, which was dropped"
            trace.faults[fault] += lost_count
            stream_work = stream_work[lost_count:]

        for work, (next_start, _, _, _) in pairwise(stream_work):
            start, length, name, _ = work
            overlap_us = start + length - next_start
            # Nsight's work has no stream, so it may overlap freely.
            if overlap_us <= IMPOSSIBLE_OVERLAP_US or stream is None:
                valid.append(work)
            else:
                fault = "that outlasts the start of the next on its stream, which was dropped"
                trace.faults[f"{kernels.readable(name)} {fault}"] += 1
        valid += stream_work[-1:]  # the last has no successor to overlap with
    return {device: sorted(valid) for device, valid in by_device.items() if valid}


def _index_launches(trace: Trace) -> dict[float, Launch]:
    """Return the launch of each piece of work, by correlation id."""
    correlations: set[float] = set()
    for spans in trace.streams.values():
        correlations.update(spans.tag)
    correlations.discard(-1)  # the tag of work with no correlation id

    launches: dict[float, Launch] = {}
    for thread, spans in trace.launches.items():
        for correlation, start, length in zip(spans.tag, spans.start, spans.length, strict=True):
            if correlation in correlations:
                launches[correlation] = (thread, start, length)
    return launches


def _launch_figures(work: list[Work], launches: dict[float, Launch]) -> dict[str, Any]:
    """Return the launch delay and the host wait.

    The delay runs from the end of a launch to the start of its kernel. Host wait is the time in
    which the device is idle because the next kernel has not been launched yet.
    """
    origin, _, _, _ = work[0]
    delays = []
    host_wait_us = 0.0
    busy_until = 0.0
    for start, length, _, correlation in work:
        start -= origin
        launch = launches.get(correlation)
        if launch:
            _, launch_start, launch_length = launch
            ready = min(launch_start - origin + launch_length, start)
            delays.append(start - ready)
            if ready > busy_until:
                host_wait_us += ready - busy_until
        if start + length > busy_until:
            busy_until = start + length

    if not delays:
        return {"launch_delay_us": None, "host_wait_us": None}
    delays.sort()
    delay_us = {
        "median": statistics.median(delays),
        "p95": delays[int(0.95 * len(delays))],
        "count": len(delays),
    }
    return {"launch_delay_us": delay_us, "host_wait_us": host_wait_us}


def launch_stacks(
    trace: Trace, all_work: list[Work], launches: dict[float, Launch]
) -> Iterator[tuple[Spans, list[int], Work]]:
    """Yield the launching thread's spans and its call stack, with each piece of work.

    The stack is looked up by the launch's time. `External id` would be quicker, but it has other
    meanings in old traces.
    """
    by_thread = defaultdict(list)
    for work in all_work:
        _, _, _, correlation = work
        thread, launch_start, _ = launches.get(correlation, NO_LAUNCH)
        by_thread[thread].append((launch_start, work))

    threads = {cpu.thread_name(thread): spans for thread, spans in trace.threads.items()}
    for thread, launched in by_thread.items():
        spans = threads.get(cpu.thread_name(thread), Spans())
        launched.sort()
        stacks = cpu.enclosing_spans(spans, [launch_start for launch_start, _ in launched])
        for (_, work), stack in zip(launched, stacks, strict=True):
            yield spans, stack, work


def _time_by_operator(
    trace: Trace, work: list[Work], launches: dict[float, Launch]
) -> dict[str, dict[str, float]]:
    """Return each kernel's time by the operator that launched it, the largest first."""
    by_kernel: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for spans, stack, (_, length, kernel, _) in launch_stacks(trace, work, launches):
        if stack:
            operator = spans.name[stack[-1]]
            if not is_step(operator):
                by_kernel[kernel][operator] += length

    for kernel, times in by_kernel.items():
        by_kernel[kernel] = dict(sorted(times.items(), key=lambda item: -item[1]))
    return by_kernel
