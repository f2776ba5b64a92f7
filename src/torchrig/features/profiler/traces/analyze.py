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
    by_location,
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
from torchrig.features.profiler.traces.readers.chrome_json import EventStream
from torchrig.features.profiler.traces.readers.trace_files import (
    NotATraceError,
    OtherJsonError,
    TraceError,
    files_in,
)
from torchrig.hardware import datasheets

# These keys of an analysis only feed the results over several traces, and are not returned.
_INTERNAL_KEYS = ("collective_calls", "step_breakdown", "time_by_location")
_RANGES_NOTE = (
    "These kernels are CUPTI ranges. The profiler shares its session out among them, so their"
    " names and order are real, and their times are not."
)


@dataclass(frozen=True)
class AnalysisOptions:
    """Each flag adds the key of the same name to a trace's analysis."""

    pictures: bool = False
    step_breakdown: bool = False
    time_by_location: bool = False
    communication: Sequence[re.Pattern[str]] = ()


def analyse_all(
    paths: Iterable[Path],
    *,
    pictures: bool = False,
    modules: bool = False,
    communication: Sequence[str] = (),
    against: Sequence[Path] = (),
) -> dict[str, list[Any]]:
    """Analyse the traces one file at a time, so that memory does not grow with their number.

    `pictures` adds the data for plots to each trace. `modules` adds each module's time in a step,
    for traces that are the ranks of one job. `communication` has extra patterns for the names of
    communication kernels. `against` has older traces to compare with.
    """
    paths = list(paths)
    options = AnalysisOptions(
        pictures=pictures,
        step_breakdown=bool(against),
        time_by_location=modules,
        communication=[compile_pattern(text) for text in communication],
    )
    results = _analyse_paths(paths, options)
    old_results = _analyse_paths(against, replace(options, pictures=False))
    traces = results["traces"]

    results["warnings"] = []
    if against:
        results["warnings"] += sides.warn_of_misplaced_files(paths, against)
        results["warnings"] += sides.warn_of_different_sides(results, old_results)
    results["errors"] += old_results["errors"]
    results["skipped"] += old_results["skipped"]

    results["slowest_ranks"] = ranks.slowest_ranks(traces)
    results["collectives"] = collectives.analyse_jobs(traces)
    results["notes"] = ranks.notes_on_ungrouped(traces)
    if modules:
        results["modules"] = by_location.time_by_module(traces)

    results["against"] = []
    if against and not results["errors"]:
        results["errors"] += sides.find_incomplete_sides(traces, old_results["traces"])
    if against and not results["errors"]:  # the check above may have added some
        try:
            results["against"] = differences.compare(traces, old_results["traces"])
        except TraceError as error:
            results["errors"].append(str(error))

    results["traces"] = [_drop_internal_keys(trace) for trace in traces]
    return results


def analyse(path: Path, *, pictures: bool = False) -> Analysis:
    return _drop_internal_keys(_analyse_file(path, AnalysisOptions(pictures=pictures)))


def _drop_internal_keys(analysis: Analysis) -> Analysis:
    return {key: value for key, value in analysis.items() if key not in _INTERNAL_KEYS}


def _analyse_paths(paths: Iterable[Path], options: AnalysisOptions) -> dict[str, list[Any]]:
    """Analyse files and folders. A folder may hold files that are no traces, which are skipped.

    But an empty or foreign file with the name of a rank's trace is an error, since the job's
    figures would silently lack that rank.
    """
    traces: list[Analysis] = []
    skipped: list[str] = []
    errors: list[str] = []
    for path in paths:
        count_before = len(traces) + len(errors)
        files = files_in(path)
        name_counts = Counter(file.name for file in files)
        unread: dict[Path, NotATraceError] = {}
        for file in files:
            try:
                analysis = _analyse_file(file, options)
            except TraceError as error:
                is_from_folder = file != path
                if isinstance(error, NotATraceError) and is_from_folder:
                    unread[file] = error
                else:
                    errors.append(f"{file.name} {error}")
                continue
            if name_counts[file.name] > 1:
                analysis["folder"] = file.parent.relative_to(path).as_posix()
            traces.append(analysis)

        trace_names = [trace["file"] for trace in traces]
        for file, reason in unread.items():
            is_rank = ranks.is_named_like_a_rank(file.name, trace_names)
            if is_rank and not isinstance(reason, OtherJsonError):
                errors.append(
                    f"{file.name} in {file.parent.name or file.parent} {reason} Record that rank"
                    " again, or name the other ranks' files."
                )
            else:
                skipped.append(f"{file.name} {reason}")

        path_gave_nothing = len(traces) + len(errors) == count_before
        if path_gave_nothing:
            errors.append(
                f"{path.name or path} holds no trace (*.json, *.json.gz or, from"
                " `nsys export --type sqlite`, *.sqlite)."
            )
    return {"traces": traces, "skipped": skipped, "errors": errors}


def _analyse_file(path: Path, options: AnalysisOptions) -> Analysis:
    with paused_collector():  # reading makes many small objects and no cycles
        return _analyse_trace(read(path, allocations=options.step_breakdown), path, options)


def read(path: Path, *, allocations: bool = False) -> Trace:
    """Read a trace of any format. With `allocations`, each allocation's address is kept too."""
    if nsight.is_export(path):
        trace = nsight.read(path)
    else:
        stream = EventStream(path)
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
    """Analyse one trace. The result may have `_INTERNAL_KEYS`."""
    activity = gpu.analyse(trace, options.communication)
    steps = cpu.find_steps(trace)
    working_steps = cpu.drop_empty_steps(trace, steps)
    memory = cpu.memory_over_time(trace)
    devices = _describe_devices(trace, activity)
    gpu_models = {device["device"]: device["name"] for device in devices}
    faults = [f"{count:,} x {fault}." for fault, count in trace.faults.items()]

    analysis: Analysis = {
        "file": path.name,
        "folder": "",
        **_identify(trace, path, devices),
        "device_kind": trace.device_kind if activity.work else None,
        "events": trace.events,
        **activity.figures,
        "devices": devices,
        **shapes.by_shape(trace, activity, gpu_models),
        "phases": locations.work_by_range(trace, activity),
        "steps": steps,
        "step_us": statistics.median(step["time_us"] for step in steps) if steps else None,
        "empty_steps": len(steps) - len(working_steps),
        "operators": [] if activity.work else cpu.self_times(trace),
        "launches": _count_launches(trace),
        "peak_memory_bytes": {device: int(max(sizes)) for device, (_, sizes) in memory.items()},
        "left_out": [
            {"kind": kind, "count": count, "time_us": time_us}
            for kind, (count, time_us) in trace.left_out.items()
        ],
        "warnings": faults + _left_out_warnings(trace),
    }
    if RANGES in trace.categories:
        analysis["findings"] = [_RANGES_NOTE]
    else:
        analysis["findings"] = [*findings.describe_trace(analysis), *shapes.findings(analysis)]

    if analysis["rank"] is not None:
        world_size = analysis["world_size"]
        analysis["collective_calls"] = collectives.find_calls(trace, activity, world_size)
    if options.step_breakdown:
        analysis["step_breakdown"] = step_breakdown.break_down(trace, activity, working_steps)
    if options.time_by_location:
        times = step_breakdown.time_by_location(trace, activity, working_steps)
        analysis["time_by_location"] = times
    if options.pictures:
        operators = [operator["name"] for operator in analysis["operators"]]
        analysis["pictures"] = plot_data.reduce_trace(trace, activity, operators, memory)
    return analysis


def _left_out_warnings(trace: Trace) -> list[str]:
    return [
        f"{count:,} x event of an unknown kind ({kind}), which was left out:"
        f" {duration(time_us)} in all."
        for kind, (count, time_us) in trace.left_out.items()
    ]


def _count_launches(trace: Trace) -> int:
    return sum("launch" in name.lower() for spans in trace.launches.values() for name in spans.name)


def _describe_devices(trace: Trace, activity: gpu.DeviceActivity) -> list[Analysis]:
    gpu_models = _gpu_models(trace)
    file_span_us = activity.figures["span_us"]
    descriptions = []
    for device_id, device in activity.devices.items():
        sentences: list[str] = []
        if device.figures["span_us"] and RANGES not in trace.categories:
            sentences += findings.describe_device(device.figures, file_span_us, trace.device_kind)
        name = trace.device_names.get(device_id) or gpu_models.get(str(device_id))
        descriptions.append(
            {"device": device_id, "name": name, **device.figures, "findings": sentences}
        )
    return descriptions


def _gpu_models(trace: Trace) -> dict[str, str]:
    """Returns the name of every GPU of the machine, by its id."""
    properties = trace.header.get("deviceProperties")
    if not isinstance(properties, list):
        return {}
    return {
        str(entry.get("id", index)): datasheets.name_of(str(entry["name"]), entry.get("numSms"))
        for index, entry in enumerate(properties)
        if isinstance(entry, dict) and entry.get("name")
    }


def _identify(trace: Trace, path: Path, devices: list[Analysis]) -> dict[str, Any]:
    """Return the trace's `rank`, `world_size` and `device`, each None where it is not stated."""
    job = trace.header.get("distributedInfo")
    identity: dict[str, Any] = {}
    for key in ("rank", "world_size"):
        text = str(job.get(key)) if isinstance(job, dict) else ""
        identity[key] = int(text) if text.isdecimal() else None
    is_ascend = bool(trace.device_names)
    if is_ascend and identity["rank"] is None:
        identity["rank"] = ascend.rank_of(path)
    names = {device["name"] for device in devices if device["name"]}
    if devices and not names:  # the events' device ids are not in the header's list
        names = set(_gpu_models(trace).values())
    return identity | {"device": ", ".join(sorted(names)) or None}
