"""A snapshot's figures for each device, and their difference from an older snapshot's."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from torchrig.core.errors import RigError
from torchrig.core.garbage_collector import paused_collector
from torchrig.features.profiler.memory import findings, growth, reserve, snapshot_file
from torchrig.features.profiler.memory.findings import Device
from torchrig.features.profiler.memory.history import ALLOCATED, KINDS, History, of_devices
from torchrig.features.profiler.memory.snapshot_file import Snapshot
from torchrig.features.profiler.memory.stacks import StackReader

_MOST_EXPLAINED = 3  # the last out-of-memory events. A search for a batch size has many
_LARGEST_OVERHEAD = 20 * 2**20  # that a new segment adds to a request
_BINS, _MOST_DRAWN = 600, 7


def analyse(path: Path, *, against: Path | None = None, pictures: bool = False) -> dict[str, Any]:
    devices = _of_file(path, pictures)
    found = {"file": path.name, "devices": devices, "against": []}
    if against:
        old = _of_file(against, pictures=False)
        if len(old) == len(devices) == 1:
            pairs = [(devices[0], old[0])]
        else:
            pairs = [(a, b) for a in devices for b in old if a["device"] == b["device"]]
        if not pairs:
            raise RigError(f"{path} and {against} have no device in common.")
        found["against"] = [_difference(*pair) | {"file": against.name} for pair in pairs]
    return found


def _of_file(path: Path, pictures: bool) -> list[Device]:
    with paused_collector():  # reading makes many small objects and no cycles
        snapshot = snapshot_file.load(path)
        try:
            return [_device(snapshot, *each, pictures) for each in of_devices(snapshot)]
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            what = f"an entry has no {error}" if isinstance(error, KeyError) else error
            raise RigError(f"{path} is not laid out as a memory snapshot is: {what}.") from None


def _device(snapshot: Snapshot, device: int, history: History, pictures: bool) -> Device:
    peak = int(history.requested.argmax())
    annotations = [a for a in snapshot.get("external_annotations", []) if a["device"] == device]
    steps = growth.step_moments(history, annotations)
    failures = [at for at in history.others if history.events[at - 1]["action"] == "oom"]
    found: Device = {
        "device": device,
        "events": history.last,
        "requested_bytes": sum(
            b.requested for b in history.blocks.values() if b.state == ALLOCATED
        ),
        "reserved_bytes": int(history.reserved[-1]),
        "peak_requested_bytes": int(history.requested[peak]),
        "peak_reserved_bytes": int(history.reserved.max()),
        "peak_event": peak,
        "reserved_at_peak_bytes": int(history.reserved[peak]),
        "peak_by_source": _by_source(history, peak),
        "peak_by_kind": _by_kind(history, peak),
        "reserved_beyond_requested": reserve.explain(history, history.last).extra_bytes,
        "reserved_beyond_peak": reserve.explain(history, peak).extra_bytes,
        "expandable_segments": bool(
            snapshot.get("allocator_settings", {}).get("expandable_segments")
            or any(segment.get("is_expandable") for segment in history.segments)
        ),
        "out_of_memory_events": len(failures),
        "out_of_memory": [_failure(history, at) for at in failures[-_MOST_EXPLAINED:]],
        "steps": len(steps),
        "leaks": growth.leaks(history, steps),
        "warnings": list(findings.warnings(history)),
    }
    found["findings"] = list(findings.of_device(found))
    if pictures:
        found["pictures"] = _timeline(history, failures)
    return found


def _by_kind(history: History, moment: int) -> dict[str, int]:
    live = history.live(moment)
    sizes = {
        kind: int(history.size[live & (history.kind == at)].sum()) for at, kind in enumerate(KINDS)
    }
    return {kind: size for kind, size in sizes.items() if size}


def _by_source(history: History, moment: int) -> list[dict[str, Any]]:
    lines: dict[str, dict[str, Any]] = {}
    for at in np.flatnonzero(history.live(moment)):
        stack, size = history.stacks[history.stack[at]], int(history.size[at])
        if stack.source not in lines:
            frame = stack.frame._asdict() if stack.frame else {}
            lines[stack.source] = {"source": stack.source, **frame, "bytes": 0, "blocks": 0}
        line = lines[stack.source]
        line["bytes"] += size
        line["blocks"] += 1
        line.setdefault("kinds", Counter())[KINDS[history.kind[at]]] += size
    return sorted(lines.values(), key=lambda line: -line["bytes"])


def _failure(history: History, moment: int) -> dict[str, Any]:
    event, reader = history.events[moment - 1], StackReader()
    index = reader.index_of(event.get("frames") or [])
    free = reserve.explain(history, moment, event.get("stream", 0))
    unused = {
        k: v for k, v in free.extra_bytes.items() if k not in ("rounding", "awaiting_streams")
    }
    size, device_free = event["size"], event.get("device_free", 0)
    if device_free >= size + _LARGEST_OVERHEAD:
        cause = "limit"
    elif device_free + sum(unused.values()) < size or not any(unused.values()):
        cause = "demand"
    else:
        cause = "fragmentation"
    return {
        "event": moment,
        "source": [*reader.stacks][index].source,
        "asked_bytes": size,
        "device_free_bytes": device_free,
        "requested_bytes": int(history.requested[moment]),
        "reserved_bytes": int(history.reserved[moment]),
        "largest_free_block_bytes": free.largest_free_bytes,
        "largest_usable_block_bytes": free.largest_usable_bytes,
        "unused_bytes": unused,
        "by_kind": _by_kind(history, moment),
        "cause": cause,
    }


def _difference(new: Device, old: Device) -> dict[str, Any]:
    """An edit moves lines, so a function in which some appear and others vanish is one part."""
    now, then = ({line["source"]: line for line in own["peak_by_source"]} for own in (new, old))
    appeared, vanished = (
        {_function(own[source]) for source in own.keys() - other.keys()}
        for own, other in ((now, then), (then, now))
    )
    edited = appeared & vanished
    parts: dict[str, Counter[str]] = {}
    for key, lines in (("new_bytes", now), ("old_bytes", then)):
        for source, line in lines.items():
            name = _function(line) if _function(line) in edited else source
            parts.setdefault(name, Counter(new_bytes=0, old_bytes=0))[key] += line["bytes"]
    changes: list[dict[str, Any]] = [
        {"source": name, **sizes, "difference_bytes": sizes["new_bytes"] - sizes["old_bytes"]}
        for name, sizes in parts.items()
    ]
    found = {
        "device": new["device"],
        "new_bytes": new["peak_requested_bytes"],
        "old_bytes": old["peak_requested_bytes"],
        "difference_bytes": new["peak_requested_bytes"] - old["peak_requested_bytes"],
        "sources": sorted(changes, key=lambda line: -abs(line["difference_bytes"])),
    }
    warnings = [f"In the old snapshot: {text}" for text in old["warnings"]]
    return found | {"findings": [*findings.of_difference(found), *warnings]}


def _function(line: dict[str, Any]) -> str:
    if "file" not in line:
        return str(line["source"])
    return f"{line['source'].partition(':')[0]} ({line['function']})"


def _timeline(history: History, failures: list[int]) -> dict[str, Any]:
    """The largest sources' bytes at the highest and the lowest moment of each slice."""
    edges = np.unique(np.linspace(0, history.last + 1, _BINS + 1).astype(int))
    slices = zip(edges, np.split(history.requested, edges[1:-1]), strict=False)
    moments = np.unique([at + end for at, own in slices for end in (own.argmin(), own.argmax())])
    sizes = history.sums_at(moments, history.source, history.size, len(history.sources))
    drawn = [at for at in np.argsort(-sizes.max(axis=1))[:_MOST_DRAWN] if sizes[at].any()]
    drawn.sort(key=lambda at: -sizes[at].mean() / sizes[at].max())  # what stays is at the bottom
    return {
        "moments": moments.tolist(),
        "sources": {history.sources[at]: sizes[at].tolist() for at in drawn},
        "others": (sizes.sum(axis=0) - sizes[drawn].sum(axis=0)).tolist(),
        "reserved": history.reserved[moments].tolist(),
        "failures": failures[-_MOST_EXPLAINED:],
    }
