"""Classifies the events of an Ascend trace, which have no category, by their processes' names."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from torchrig.features.profiler.traces.event_model import Spans, Trace, Track

HARDWARE, SUMMARY = "Ascend Hardware", "Overlap Analysis"
_COMMUNICATION = ("Communication", "HCCL")
_WAITING = re.compile("WAIT|RECORD|RESET|^PROFILING|PLACE_?HOLDER", re.IGNORECASE)
_COPYING = re.compile("MEMCPY|MEMSET|DMA", re.IGNORECASE)
_COLLECTIVE = re.compile("^hc(om|cl)", re.IGNORECASE)
Lanes = dict[str, Track]


def classify_events(trace: Trace) -> None:
    """Moves an Ascend's tasks into the trace's streams.

    Each device's summary track says when it computed, and that takes priority over a task's type.
    """
    summaries = [_lanes_of(_take(trace, process)) for process in _processes(trace, SUMMARY)]
    networks = _processes(trace, *_COMMUNICATION)
    for device in _processes(trace, HARDWARE):
        trace.device_names[device] = "Ascend NPU"
        streams = _take(trace, device)
        if summaries:
            summaries.remove(summary := max(summaries, key=partial(_tasks_within, streams)))
            if summary["compute"]:
                trace.stated[device] = summary
        has_network = bool(networks) and _add_collectives(trace, device, networks.pop(0))
        for thread, tasks in streams.items():
            _add_tasks(trace, device, thread, tasks, has_network=has_network)
        if device in trace.stated and not any(own == device for own, _ in trace.streams):
            for start, length in trace.stated[device]["compute"]:
                trace.streams[device, SUMMARY].add(start, length, "Computing", -1)
    for runtime in _processes(trace, "CANN"):  # its launches are in the flows too
        _take(trace, runtime)


def rank_of(path: Path) -> int | None:
    """Reads the rank from the name of a file that torch_npu writes one folder above the trace."""
    ranks = [
        file.stem.rpartition("_")[2] for file in path.parent.parent.glob("profiler_info_*.json")
    ]
    return int(ranks[0]) if len(ranks) == 1 and ranks[0].isdecimal() else None


def _lanes_of(tracks: dict[object, Spans]) -> Lanes:
    return {
        "compute": _named(tracks.values(), "Computing"),
        "communication": _named(tracks.values(), "Communication"),
    }


def _tasks_within(streams: dict[object, Spans], summary: Lanes) -> int:
    return sum(
        _is_within(summary["compute"], start + length / 2)
        for tasks in streams.values()
        for start, length in zip(tasks.start, tasks.length, strict=True)
    )


def _add_collectives(trace: Trace, device: object, network: object) -> bool:
    """Adds the collectives and returns whether there are any. Their subtasks are dropped."""
    has_any = False
    for thread, calls in _take(trace, network).items():
        for start, length, name in zip(calls.start, calls.length, calls.name, strict=True):
            if _COLLECTIVE.match(name):
                trace.streams[device, (network, thread)].add(start, length, name, -1)
                has_any = True
    return has_any


def _add_tasks(
    trace: Trace, device: object, thread: object, tasks: Spans, *, has_network: bool
) -> None:
    computing = trace.stated.get(device, {}).get("compute")
    for place, name in enumerate(tasks.name):
        start, length = tasks.start[place], tasks.length[place]
        kind = tasks.task_types.get(place, "")
        if _WAITING.search(kind or name):
            continue
        if _COLLECTIVE.match(name):
            if has_network:  # which has it already
                continue
        elif _COPYING.search(kind):
            trace.copies.add(name)
        elif computing and _is_within(computing, start + length / 2):
            trace.computes.add(name)
        elif computing:
            trace.leave_out(f"{kind or 'a task'}, outside the Computing track", length)
            continue
        tag = trace.flow_ends.get((thread, start), -1)
        trace.streams[device, thread].add(start, length, name, tag)


def _processes(trace: Trace, *names: str) -> list[object]:
    return sorted((pid for pid, name in trace.processes.items() if name in names), key=str)


def _take(trace: Trace, process: object) -> dict[object, Spans]:
    own = [key for key in trace.uncategorised if key[0] == process]
    return {key[1]: trace.uncategorised.pop(key) for key in own}


def _named(tracks: Iterable[Spans], wanted: str) -> Track:
    return sorted(
        (start, length)
        for spans in tracks
        for start, length, name in zip(spans.start, spans.length, spans.name, strict=True)
        if name == wanted
    )


def _is_within(track: Track, moment: float) -> bool:
    before = bisect_right(track, moment, key=lambda span: span[0])
    return before > 0 and moment <= sum(track[before - 1])
