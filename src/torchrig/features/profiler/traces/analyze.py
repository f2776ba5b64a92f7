"""Reads profiler traces and analyses each one, and all of them together. See docs/traces.md."""

import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchrig.core.errors import compile_pattern
from torchrig.core.formatting import duration
from torchrig.core.garbage_collector import paused_collector
from torchrig.features.profiler.traces.analysis import (
    collectives,
    cpu,
    differences,
    findings,
    gpu,
    locations,
    plot_data,
    ranks,
    shapes,
    sides,
    step_breakdown,
)
from torchrig.features.profiler.traces.analysis.findings import Analysis
from torchrig.features.profiler.traces.event_model import RANGES, Trace
from torchrig.features.profiler.traces.readers import ascend, nsight
from torchrig.features.profiler.traces.readers.chrome_json import Stream
from torchrig.features.profiler.traces.readers.trace_files import (
    NotATraceError,
    TraceError,
    files_in,
)
from torchrig.hardware import datasheets

_INTERNAL_KEYS = ("collective_calls", "step_breakdown")
_RANGES_NOTE = (
    "These kernels are CUPTI ranges. The profiler shares its session out among them, so their"
    " names and order are real, and their times are not."
)


@dataclass(frozen=True)
class AnalysisOptions:
    pictures: bool = False
    step_breakdown: bool = False
    communication: Sequence[re.Pattern[str]] = ()


def analyse_all(
    paths: Iterable[Path],
    *,
    pictures: bool = False,
    communication: Sequence[str] = (),
    against: Sequence[Path] = (),
) -> dict[str, list[Any]]:
    """Analyses the traces one file at a time, so that memory does not grow with their number.

    `communication` has extra patterns for the names of communication kernels. `against` has older
    traces to compare with.
    """
    options = AnalysisOptions(
        pictures, bool(against), [compile_pattern(text) for text in communication]
    )
    paths = list(paths)
    found, old = _of_paths(paths, options), _of_paths(against, replace(options, pictures=False))
    found["warnings"] = []
    if against:
        found["warnings"] = [*sides.misplaced(paths, against), *sides.incomplete(found, old)]
    found["errors"] += old["errors"]
    found["skipped"] += old["skipped"]
    found["slowest_ranks"] = ranks.slowest_ranks(found["traces"])
    found["collectives"] = collectives.of_jobs(found["traces"])
    found["notes"] = ranks.not_grouped(found["traces"])
    found["against"] = []
    if against and not found["errors"]:
        try:
            found["against"] = differences.compare(found["traces"], old["traces"])
        except TraceError as error:
            found["errors"].append(str(error))
    found["traces"] = [_public(each) for each in found["traces"]]
    return found


def analyse(path: Path, *, pictures: bool = False) -> Analysis:
    return _public(_of_file(path, AnalysisOptions(pictures)))


def _public(found: Analysis) -> Analysis:
    return {key: value for key, value in found.items() if key not in _INTERNAL_KEYS}


def _of_paths(paths: Iterable[Path], options: AnalysisOptions) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {"traces": [], "skipped": [], "errors": []}
    for path in paths:
        before = len(found["traces"]) + len(found["errors"])
        files = files_in(path)
        names = Counter(file.name for file in files)
        for file in files:
            try:
                found["traces"].append(own := _of_file(file, options))
                if names[file.name] > 1:
                    own["folder"] = file.parent.relative_to(path).as_posix()
            except TraceError as error:
                is_other_file = isinstance(error, NotATraceError) and file != path
                found["skipped" if is_other_file else "errors"].append(f"{file.name} {error}")
        if len(found["traces"]) + len(found["errors"]) == before:
            found["errors"].append(
                f"{path.name or path} holds no trace (*.json, *.json.gz or, from"
                " `nsys export --type sqlite`, *.sqlite)."
            )
    return found


def _of_file(path: Path, options: AnalysisOptions) -> Analysis:
    with paused_collector():  # reading makes many small objects and no cycles
        return _analyse_trace(read(path, allocations=options.step_breakdown), path, options)


def read(path: Path, *, allocations: bool = False) -> Trace:
    if nsight.is_export(path):
        trace = nsight.read(path)
    else:
        stream = Stream(path)
        trace = Trace(stream.header, stream.faults, allocations={} if allocations else None)
        for batch in stream.batches():
            trace.add(batch)
        ascend.classify_events(trace)
        trace.settle_uncategorised()
    if not (trace.streams or trace.threads or trace.launches or trace.memory):
        raise NotATraceError(
            f"is not a PyTorch trace: none of its {trace.events} events is an operator or a kernel."
            + "".join(f" {text}" for text in _left_out_warnings(trace))
        )
    return trace


def _analyse_trace(trace: Trace, path: Path, options: AnalysisOptions) -> Analysis:
    """Analyses one trace. The result may have `_INTERNAL_KEYS`, which only comparisons need."""
    on_device, steps = gpu.analyse(trace, options.communication), cpu.steps(trace)
    working_steps, devices = cpu.with_work(trace, steps), _devices(trace, on_device)
    identity, memory = _identity(trace, path, devices), cpu.memory(trace)
    names = {device["device"]: device["name"] for device in devices}
    found: Analysis = {
        "file": path.name,
        "folder": "",
        **identity,
        "device_kind": trace.device_kind if on_device.work else None,
        "events": trace.events,
        **on_device.figures,
        "devices": devices,
        **shapes.by_shape(trace, on_device, names),
        "phases": locations.phases(trace, on_device),
        "steps": steps,
        "step_us": statistics.median(step["time_us"] for step in steps) if steps else None,
        "empty_steps": len(steps) - len(working_steps),
        "operators": [] if on_device.work else cpu.self_times(trace),
        "launches": _count_launches(trace),
        "peak_memory_bytes": {device: int(max(sizes)) for device, (_, sizes) in memory.items()},
        "left_out": [
            {"kind": kind, "count": count, "time_us": time_us}
            for kind, (count, time_us) in trace.left_out.items()
        ],
        "warnings": [f"{count:,} x {fault}." for fault, count in trace.faults.items()]
        + _left_out_warnings(trace),
    }
    found["findings"] = [*findings.of_trace(found), *shapes.findings(found)]
    if RANGES in trace.categories:
        found["findings"] = [_RANGES_NOTE]
    if identity["rank"] is not None:
        found["collective_calls"] = collectives.calls_of(trace, on_device, identity["world_size"])
    if options.step_breakdown:
        found["step_breakdown"] = step_breakdown.of_a_step(trace, on_device, working_steps)
    if options.pictures:
        operators = [operator["name"] for operator in found["operators"]]
        found["pictures"] = plot_data.of_trace(trace, on_device, operators, memory)
    return found


def _left_out_warnings(trace: Trace) -> list[str]:
    return [
        f"{count:,} x event of an unknown kind ({kind}), which was left out:"
        f" {duration(time_us)} in all."
        for kind, (count, time_us) in trace.left_out.items()
    ]


def _count_launches(trace: Trace) -> int:
    return sum("launch" in name.lower() for spans in trace.launches.values() for name in spans.name)


def _devices(trace: Trace, on_device: gpu.DeviceActivity) -> list[Analysis]:
    names = _gpu_names(trace)
    devices = []
    for device, own in on_device.devices.items():
        said = []
        if own.figures["span_us"] and RANGES not in trace.categories:
            said = list(
                findings.on_gpu(own.figures, on_device.figures["span_us"], trace.device_kind)
            )
        name = trace.device_names.get(device) or names.get(str(device))
        devices.append({"device": device, "name": name, **own.figures, "findings": said})
    return devices


def _gpu_names(trace: Trace) -> dict[str, str]:
    """Returns the name of every GPU of the machine, by its id."""
    listed = trace.header.get("deviceProperties")
    if not isinstance(listed, list):
        return {}
    return {
        str(entry.get("id", place)): datasheets.name_of(str(entry["name"]), entry.get("numSms"))
        for place, entry in enumerate(listed)
        if isinstance(entry, dict) and entry.get("name")
    }


def _identity(trace: Trace, path: Path, devices: list[Analysis]) -> dict[str, Any]:
    job = trace.header.get("distributedInfo")
    identity: dict[str, Any] = {}
    for key in ("rank", "world_size"):
        text = str(job.get(key)) if isinstance(job, dict) else ""
        identity[key] = int(text) if text.isdecimal() else None
    if trace.device_names and identity["rank"] is None:
        identity["rank"] = ascend.rank_of(path)
    names = {device["name"] for device in devices if device["name"]}
    if devices and not names:  # the events' device ids are not in the header's list
        names = set(_gpu_names(trace).values())
    return identity | {"device": ", ".join(sorted(names)) or None}
