"""Where a trace's GPU time goes."""

import re
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from typing import Any

from torchrig.features.profiler.traces.analysis import cpu, kernels
from torchrig.features.profiler.traces.analysis.intervals import Interval, covered, union
from torchrig.features.profiler.traces.event_model import Spans, Trace, is_step

TOP = 10
EPOCH_US = 1e9  # if timestamps are past this, one of 0 was not really recorded
# Kernels of one stream can overlap by microseconds (dependent launch), but not by this much.
IMPOSSIBLE_OVERLAP_US = 10_000
FIGURES = ("span_us", "idle_us", "compute_us", "communication_us", "memory_us", "overlap_pct")

Work = tuple[float, float, str, float]  # start, length, name, correlation
Launch = tuple[Hashable, float, float]  # thread, start, length


@dataclass(frozen=True)
class DeviceActivity:
    """The kernels, copies and summary numbers of one device, or of all the devices in a trace."""

    figures: dict[str, Any]
    origin_us: float = 0.0  # the lanes' times count from here
    lanes: dict[str, list[Interval]] | None = None
    work: list[Work] = field(default_factory=list)
    kinds: dict[str, str] = field(default_factory=dict)  # each name's lane
    launches: dict[float, Launch] = field(default_factory=dict)
    devices: dict[Any, "DeviceActivity"] = field(default_factory=dict)


def analyse(trace: Trace, communication: Sequence[re.Pattern[str]] = ()) -> DeviceActivity:
    """Returns the activity of all devices together. Its `devices` have that of each alone."""
    if not (by_device := _valid_work(trace)):
        return DeviceActivity(
            dict.fromkeys(
                (*FIGURES, "kernel_count", "kernel_us", "launch_delay_us", "host_wait_us")
            )
            | {"top_kernels": []}
        )
    names = {name for work in by_device.values() for _, _, name, _ in work}
    kinds, launches = {name: _kind(trace, name, communication) for name in names}, _launches(trace)
    devices = {
        device: _of_work(trace, by_device[device], [device], kinds, launches)
        for device in sorted(by_device, key=lambda device: (len(str(device)), str(device)))
    }
    whole, *others = devices.values()
    if others:
        whole = _of_work(trace, sorted(chain(*by_device.values())), [*devices], kinds, launches)
    return replace(whole, devices=devices)


def _of_work(
    trace: Trace,
    work: list[Work],
    devices: list[Any],
    kinds: dict[str, str],
    launches: dict[float, Launch],
) -> DeviceActivity:
    stated = [trace.stated[device] for device in devices if device in trace.stated]
    # Times since the epoch have no digits left for a fraction of a microsecond.
    origin = min([work[0][0], *(lane[0][0] for own in stated for lane in own.values() if lane)])
    lanes: dict[str, list[Interval]] = {"compute": [], "communication": [], "memory": []}
    lengths = defaultdict(list)
    for start, length, name, _ in work:
        lanes[kinds[name]].append((start - origin, start - origin + length))
        lengths[name].append(length)
    if len(stated) == len(devices):
        lanes["compute"] = []
    for kind, lane in chain(*(own.items() for own in stated)):
        lanes[kind] += [(start - origin, start - origin + length) for start, length in lane]
    lanes = {kind: union(spans) for kind, spans in lanes.items()}
    compute, communication, memory = map(covered, lanes.values())
    either = union(lanes["compute"] + lanes["communication"])
    busy = union(either + lanes["memory"])
    both = max(0.0, compute + communication - covered(either))
    totals = {name: sum(each) for name, each in lengths.items() if name not in trace.copies}
    top = sorted(totals, key=lambda name: -totals[name])[:TOP]
    operators = _operators(trace, [each for each in work if each[2] in top], launches)
    figures = {
        "span_us": busy[-1][1],
        "idle_us": max(0.0, busy[-1][1] - covered(busy)),
        "compute_us": compute,
        "communication_us": communication,
        "memory_us": memory,
        "overlap_pct": 100 * round(both, 6) / communication if communication else None,
        "kernel_count": sum(len(lengths[name]) for name in totals),
        "kernel_us": sum(totals.values()),
        **_launch_figures(work, launches),
        "top_kernels": [
            {
                "name": name,
                "total_us": totals[name],
                "count": len(lengths[name]),
                "short_name": kernels.readable(name),
                "kind": kinds[name],
                "operators": list(operators[name])[:3],
                "operator_us": operators[name],
            }
            for name in top
        ],
    }
    return DeviceActivity(figures, origin, lanes, work, kinds, launches)


def _kind(trace: Trace, name: str, communication: Sequence[re.Pattern[str]]) -> str:
    if name in trace.copies:
        return "memory"
    if name in trace.computes:
        return "compute"
    return "communication" if kernels.is_collective(name, communication) else "compute"


def _valid_work(trace: Trace) -> dict[Any, list[Work]]:
    """Returns each device's kernels and copies by start time, without those whose times are
    impossible.
    """
    every = (*trace.streams.values(), *trace.threads.values())
    on_epoch = any(spans.start[-1] > EPOCH_US or spans.start[0] > EPOCH_US for spans in every)
    by_device: dict[Any, list[Work]] = defaultdict(list)
    for (device, stream), spans in trace.streams.items():
        found = by_device[device]
        work = sorted(zip(spans.start, spans.length, spans.name, spans.tag, strict=True))
        if on_epoch and (lost := sum(start <= 0 for start in spans.start)):
            trace.faults["GPU event at time 0, far from all others, which was dropped"] += lost
            work = work[lost:]
        for own, after in pairwise(work):
            if own[0] + own[1] - after[0] <= IMPOSSIBLE_OVERLAP_US or stream is None:
                found.append(own)
            else:
                what = (
                    f"{kernels.readable(own[2])} that outlasts the start of the next on its stream"
                )
                trace.faults[f"{what}, which was dropped"] += 1
        found += work[-1:]
    return {device: sorted(work) for device, work in by_device.items() if work}


def _launches(trace: Trace) -> dict[float, Launch]:
    wanted = {tag for spans in trace.streams.values() for tag in spans.tag} - {-1}
    return {
        tag: (thread, start, length)
        for thread, spans in trace.launches.items()
        for tag, start, length in zip(spans.tag, spans.start, spans.length, strict=True)
        if tag in wanted
    }


def _launch_figures(work: list[Work], launches: dict[float, Launch]) -> dict[str, Any]:
    """Returns the launch delay and the host wait.

    The delay runs from the end of a launch to the start of its kernel. Host wait is the time in
    which the device is idle because the next kernel has not been launched yet.
    """
    delays, waited, origin, busy_until = [], 0.0, work[0][0], 0.0
    for start, length, _, tag in work:
        start -= origin
        if launch := launches.get(tag):
            ready = min(launch[1] - origin + launch[2], start)
            delays.append(start - ready)
            if ready > busy_until:
                waited += ready - busy_until
        if start + length > busy_until:
            busy_until = start + length
    if not delays:
        return {"launch_delay_us": None, "host_wait_us": None}
    delays.sort()
    spread = {"median": statistics.median(delays), "p95": delays[int(0.95 * len(delays))]}
    return {"launch_delay_us": spread | {"count": len(delays)}, "host_wait_us": waited}


def launched_within(
    trace: Trace, work: list[Work], launches: dict[float, Launch]
) -> Iterator[tuple[Spans, list[int], Work]]:
    """Yields the launching thread, the call stack at the launch, and the kernel, for each of
    `work`.

    `External id` would be quicker, but it has other meanings in old traces.
    """
    moments = defaultdict(list)
    for each in work:
        thread, start, _ = launches.get(each[3], (None, 0.0, 0.0))
        moments[thread].append((start, each))
    threads = {cpu.thread_name(key): spans for key, spans in trace.threads.items()}
    for thread, launched in moments.items():
        spans = threads.get(cpu.thread_name(thread), Spans())
        launched.sort()
        stacks = cpu.enclosing_spans(spans, [moment for moment, _ in launched])
        for (_, each), stack in zip(launched, stacks, strict=True):
            yield spans, stack, each


def _operators(
    trace: Trace, work: list[Work], launches: dict[float, Launch]
) -> dict[str, dict[str, float]]:
    """Returns each kernel's time by the operator that launched it, the largest first."""
    found: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for spans, stack, (_, length, name, _) in launched_within(trace, work, launches):
        if stack and not is_step(operator := spans.name[stack[-1]]):
            found[name][operator] += length
    for name, times in found.items():
        found[name] = dict(sorted(times.items(), key=lambda pair: -pair[1]))
    return found
