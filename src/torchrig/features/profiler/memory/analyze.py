"""Computes a snapshot's figures for each device, and their difference from an older snapshot's.

A "moment" is a position in the allocator's events (see `history.py`). An allocation's "source" is
the line of code that made it, and its "kind" is weights, activations or the like. docs/memory.md
describes the keys of the result.
"""

from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from torchrig.core.errors import RigError
from torchrig.core.garbage_collector import paused_collector
from torchrig.features.profiler.memory import findings, growth, reserve, snapshot_file
from torchrig.features.profiler.memory.findings import Device
from torchrig.features.profiler.memory.history import ALLOCATED, KINDS, History, read_histories
from torchrig.features.profiler.memory.snapshot_file import Snapshot
from torchrig.features.profiler.memory.stacks import StackReader
from torchrig.features.profiler.memory.steps import step_moments

# Only the last few out-of-memory events are explained, since a search for a batch size has many.
_MOST_EXPLAINED = 3
_LARGEST_OVERHEAD = 20 * 2**20  # the most bytes by which a new segment exceeds the request
_TIMELINE_BINS = 600
_MOST_SOURCES_DRAWN = 7


def analyse(path: Path, *, against: Path | None = None, pictures: bool = False) -> dict[str, Any]:
    """Analyse a snapshot. `against` is an older one, and `pictures` adds the data for plots."""
    devices = _analyse_file(path, pictures=pictures)
    comparisons = []
    if against:
        pairs = _pair_devices(devices, _analyse_file(against, pictures=False))
        if not pairs:
            raise RigError(f"{path} and {against} have no device in common.")
        if any(bool(new["events"]) != bool(old["events"]) for new, old in pairs):
            raise RigError(
                f"Only one of {path} and {against} has a history, so the other has no peak to"
                " compare. Call torch.cuda.memory._record_memory_history() in both runs."
            )
        comparisons = [_compare(new, old) | {"file": against.name} for new, old in pairs]
    return {"file": path.name, "devices": devices, "against": comparisons}


def _pair_devices(new: list[Device], old: list[Device]) -> list[tuple[Device, Device]]:
    """Pair devices by their numbers. Two single devices are a pair whatever their numbers."""
    if len(new) == len(old) == 1:
        return [(new[0], old[0])]
    old_by_number = {device["device"]: device for device in old}
    shared = [device for device in new if device["device"] in old_by_number]
    return [(device, old_by_number[device["device"]]) for device in shared]


def _analyse_file(path: Path, *, pictures: bool) -> list[Device]:
    with paused_collector():  # reading makes many small objects and no cycles
        snapshot = snapshot_file.load(path)
        try:
            return [
                _analyse_device(snapshot, number, history, pictures=pictures)
                for number, history in read_histories(snapshot)
            ]
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            problem = f"an entry has no {error}" if isinstance(error, KeyError) else error
            raise RigError(f"{path} is not laid out as a memory snapshot is: {problem}.") from None


def _analyse_device(snapshot: Snapshot, number: int, history: History, *, pictures: bool) -> Device:
    peak_moment = int(history.requested.argmax())
    annotations = snapshot.get("external_annotations", [])
    steps = step_moments(history, [mark for mark in annotations if mark["device"] == number])
    failures = [
        moment for moment in history.other_moments if history.event_at(moment)["action"] == "oom"
    ]
    allocated_blocks = [block for block in history.blocks.values() if block.state == ALLOCATED]

    device: Device = {
        "device": number,
        "events": history.event_count,
        "requested_bytes": sum(block.requested for block in allocated_blocks),
        "reserved_bytes": int(history.reserved[-1]),
        "peak_requested_bytes": int(history.requested[peak_moment]),
        "peak_reserved_bytes": int(history.reserved.max()),
        "peak_event": peak_moment,
        "reserved_at_peak_bytes": int(history.reserved[peak_moment]),
        "peak_by_source": _live_by_source(history, peak_moment),
        "peak_by_kind": _live_by_kind(history, peak_moment),
        "reserved_beyond_requested": reserve.explain(history, history.event_count).extra_bytes,
        "reserved_beyond_peak": reserve.explain(history, peak_moment).extra_bytes,
        "expandable_segments": bool(
            snapshot.get("allocator_settings", {}).get("expandable_segments")
            or any(segment.get("is_expandable") for segment in history.segments)
        ),
        "out_of_memory_events": len(failures),
        "out_of_memory": [
            _explain_failure(history, moment) for moment in failures[-_MOST_EXPLAINED:]
        ],
        "steps": len(steps),
        "leaks": growth.find_leaks(history, steps),
        "warnings": list(findings.warnings(history)),
    }
    device["findings"] = list(findings.describe_device(device))
    if pictures:
        device["pictures"] = _timeline(history, failures)
    return device


def _live_by_kind(history: History, moment: int) -> dict[str, int]:
    is_live = history.is_live(moment)
    sizes = {}
    for index, kind in enumerate(KINDS):
        size = int(history.size[is_live & (history.kind == index)].sum())
        if size:
            sizes[kind] = size
    return sizes


def _live_by_source(history: History, moment: int) -> list[dict[str, Any]]:
    """Sum the allocations that are live at `moment` by their source line, the largest first."""
    lines: dict[str, dict[str, Any]] = {}
    for allocation in np.flatnonzero(history.is_live(moment)):
        stack = history.stacks[history.stack[allocation]]
        if stack.source not in lines:
            frame = stack.frame._asdict() if stack.frame else {}
            empty_sums = {"bytes": 0, "blocks": 0, "kinds": Counter()}
            lines[stack.source] = {"source": stack.source, **frame, **empty_sums}

        size = int(history.size[allocation])
        line = lines[stack.source]
        line["bytes"] += size
        line["blocks"] += 1
        line["kinds"][KINDS[history.kind[allocation]]] += size
    return sorted(lines.values(), key=lambda line: -line["bytes"])


def _explain_failure(history: History, moment: int) -> dict[str, Any]:
    """Describe an out-of-memory event, with its cause: a limit, true demand or fragmentation."""
    event = history.event_at(moment)
    asked_bytes = event["size"]
    device_free_bytes = event.get("device_free", 0)
    reserved = reserve.explain(history, moment, event.get("stream", 0))
    unused = {
        reason: size
        for reason, size in reserved.extra_bytes.items()
        if reason not in ("rounding", "awaiting_streams")  # those bytes lie in blocks in use
    }

    device_had_room = device_free_bytes >= asked_bytes + _LARGEST_OVERHEAD
    exceeds_all_free_memory = asked_bytes > device_free_bytes + sum(unused.values())
    has_unused_reserve = any(unused.values())
    if device_had_room:
        cause = "limit"
    elif exceeds_all_free_memory or not has_unused_reserve:
        cause = "demand"
    else:
        cause = "fragmentation"

    reader = StackReader()
    stack_index = reader.index_of(event.get("frames") or [])
    return {
        "event": moment,
        "source": list(reader.stacks)[stack_index].source,
        "asked_bytes": asked_bytes,
        "device_free_bytes": device_free_bytes,
        "requested_bytes": int(history.requested[moment]),
        "reserved_bytes": int(history.reserved[moment]),
        "largest_free_block_bytes": reserved.largest_free_bytes,
        "largest_usable_block_bytes": reserved.largest_usable_bytes,
        "unused_bytes": unused,
        "by_kind": _live_by_kind(history, moment),
        "cause": cause,
    }


def _compare(new: Device, old: Device) -> dict[str, Any]:
    """Split the difference of two peaks by source line.

    An edit changes line numbers. So if some lines of a function appear and others vanish, the
    function is taken to be edited, and is compared as a whole.
    """
    new_lines = {line["source"]: line for line in new["peak_by_source"]}
    old_lines = {line["source"]: line for line in old["peak_by_source"]}
    appeared_in = {_function_name(new_lines[source]) for source in new_lines.keys() - old_lines}
    vanished_from = {_function_name(old_lines[source]) for source in old_lines.keys() - new_lines}
    edited_functions = appeared_in & vanished_from

    parts: dict[str, dict[str, Any]] = {}
    for column, lines in (("new_bytes", new_lines), ("old_bytes", old_lines)):
        for source, line in lines.items():
            function = _function_name(line)
            name = function if function in edited_functions else source
            part = parts.setdefault(name, {"source": name, "new_bytes": 0, "old_bytes": 0})
            part[column] += line["bytes"]
    for part in parts.values():
        part["difference_bytes"] = part["new_bytes"] - part["old_bytes"]

    comparison = {
        "device": new["device"],
        "new_bytes": new["peak_requested_bytes"],
        "old_bytes": old["peak_requested_bytes"],
        "difference_bytes": new["peak_requested_bytes"] - old["peak_requested_bytes"],
        "sources": sorted(parts.values(), key=lambda part: -abs(part["difference_bytes"])),
    }
    warnings = [f"In the old snapshot: {text}" for text in old["warnings"]]
    return comparison | {"findings": [*findings.describe_difference(comparison), *warnings]}


def _function_name(line: dict[str, Any]) -> str:
    """Name a source by its file and function, without the line number."""
    if "file" not in line:
        return str(line["source"])
    return f"{line['source'].partition(':')[0]} ({line['function']})"


def _timeline(history: History, failures: list[int]) -> dict[str, Any]:
    """Return the largest sources' bytes at the lowest and the highest moment of each bin."""
    edges = np.unique(np.linspace(0, history.event_count + 1, _TIMELINE_BINS + 1).astype(int))
    extremes = []
    for start, end in pairwise(edges):
        requested = history.requested[start:end]
        extremes += [start + requested.argmin(), start + requested.argmax()]
    moments = np.unique(extremes)

    sizes = history.sum_by_source(history.size, moments)  # (sources, moments)
    largest = np.argsort(-sizes.max(axis=1))[:_MOST_SOURCES_DRAWN]
    drawn = [source for source in largest if sizes[source].any()]
    # The steadiest source comes first, so that it lies at the bottom of the plot.
    drawn.sort(key=lambda source: -sizes[source].mean() / sizes[source].max())
    return {
        "moments": moments.tolist(),
        "sources": {history.sources[source]: sizes[source].tolist() for source in drawn},
        "others": (sizes.sum(axis=0) - sizes[drawn].sum(axis=0)).tolist(),
        "reserved": history.reserved[moments].tolist(),
        "failures": failures[-_MOST_EXPLAINED:],
    }
