"""Classifies the events of an Ascend trace, which have no category, by their processes' names.

An Ascend is Huawei's NPU. For each device the trace has three processes: one with its tasks, which
are its kernels and copies, one with its collectives (the "network"), and a summary that says when
the device computed and communicated.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from torchrig.features.profiler.traces.event_model import Spans, Trace, Track

HARDWARE = "Ascend Hardware"
SUMMARY = "Overlap Analysis"
_COMMUNICATION = ("Communication", "HCCL")
_WAITING = re.compile("WAIT|RECORD|RESET|^PROFILING|PLACE_?HOLDER", re.IGNORECASE)
_COPYING = re.compile("MEMCPY|MEMSET|DMA", re.IGNORECASE)
_COLLECTIVE = re.compile("^hc(om|cl)", re.IGNORECASE)
Lanes = dict[str, Track]


def classify_events(trace: Trace) -> None:
    """Move an Ascend's tasks into the trace's streams.

    Each device's summary track says when it computed, and that takes priority over a task's type.
    """
    summaries = [_read_summary(trace, process) for process in _processes(trace, SUMMARY)]
    networks = _processes(trace, *_COMMUNICATION)
    for device in _processes(trace, HARDWARE):
        trace.device_names[device] = "Ascend NPU"
        streams = _pop_threads(trace, device)

        if summaries:  # a summary does not name its device, so the best fit is taken
            summary = max(summaries, key=partial(_count_tasks_within, streams))
            summaries.remove(summary)
            if summary["compute"]:
                trace.stated_lanes[device] = summary

        has_network = False
        if networks:
            has_network = _add_collectives(trace, device, networks.pop(0))
        for thread, tasks in streams.items():
            _add_tasks(trace, device, thread, tasks, has_network=has_network)

        has_work = any(stream_device == device for stream_device, _ in trace.streams)
        if device in trace.stated_lanes and not has_work:  # the summary stands in for the tasks
            for start, length in trace.stated_lanes[device]["compute"]:
                trace.streams[device, SUMMARY].add(start, length, "Computing", -1)

    # CANN is the runtime. Its events are dropped, since the trace's flows have its launches too.
    for runtime in _processes(trace, "CANN"):
        _pop_threads(trace, runtime)


def rank_of(path: Path) -> int | None:
    """Reads the rank from the name of a file that torch_npu writes one folder above the trace."""
    ranks = [
        file.stem.rpartition("_")[2] for file in path.parent.parent.glob("profiler_info_*.json")
    ]
    return int(ranks[0]) if len(ranks) == 1 and ranks[0].isdecimal() else None


def _read_summary(trace: Trace, process: object) -> Lanes:
    threads = _pop_threads(trace, process).values()
    return {
        "compute": _track_named(threads, "Computing"),
        "communication": _track_named(threads, "Communication"),
    }


def _count_tasks_within(streams: dict[object, Spans], summary: Lanes) -> int:
    """Count the tasks whose midpoints lie in the summary's compute."""
    return sum(
        _is_within(summary["compute"], start + length / 2)
        for tasks in streams.values()
        for start, length in zip(tasks.start, tasks.length, strict=True)
    )


def _add_collectives(trace: Trace, device: object, network: object) -> bool:
    """Adds the collectives and returns whether there are any. Their subtasks are dropped."""
    has_any = False
    for thread, calls in _pop_threads(trace, network).items():
        for start, length, name in zip(calls.start, calls.length, calls.name, strict=True):
            if _COLLECTIVE.match(name):
                trace.streams[device, (network, thread)].add(start, length, name, -1)
                has_any = True
    return has_any


def _add_tasks(
    trace: Trace, device: object, thread: object, tasks: Spans, *, has_network: bool
) -> None:
    """Add one stream's tasks as work, without those that only wait.

    `has_network` says that the device's collectives have been added from its network already.
    """
    computing = trace.stated_lanes.get(device, {}).get("compute")
    for index, name in enumerate(tasks.name):
        start = tasks.start[index]
        length = tasks.length[index]
        task_type = tasks.task_types.get(index, "")
        if _WAITING.search(task_type or name):
            continue
        if _COLLECTIVE.match(name):
            if has_network:  # the network's process has this collective already
                continue
        elif _COPYING.search(task_type):
            trace.copies.add(name)
        elif computing and _is_within(computing, start + length / 2):
            trace.computes.add(name)
        elif computing:
            trace.leave_out(f"{task_type or 'a task'}, outside the Computing track", length)
            continue
        tag = trace.flow_ends.get((thread, start), -1)
        trace.streams[device, thread].add(start, length, name, tag)


def _processes(trace: Trace, *names: str) -> list[object]:
    return sorted((pid for pid, name in trace.processes.items() if name in names), key=str)


def _pop_threads(trace: Trace, process: object) -> dict[object, Spans]:
    """Remove a process's events from the uncategorised ones, and return them by thread."""
    threads = [thread for pid, thread in trace.uncategorised if pid == process]
    return {thread: trace.uncategorised.pop((process, thread)) for thread in threads}


def _track_named(tracks: Iterable[Spans], wanted: str) -> Track:
    return sorted(
        (start, length)
        for spans in tracks
        for start, length, name in zip(spans.start, spans.length, spans.name, strict=True)
        if name == wanted
    )


def _is_within(track: Track, moment: float) -> bool:
    started_count = bisect_right(track, moment, key=lambda span: span[0])
    if not started_count:
        return False
    start, length = track[started_count - 1]
    return moment <= start + length
