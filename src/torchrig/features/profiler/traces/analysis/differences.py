"""Splits the difference between two runs' step times into parts that add up to it.

Each side is a job, which is one trace or the traces of several ranks. A side's step is the mean of
its ranks' breakdowns (see `step_breakdown.py`), and the two steps are subtracted part by part.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torchrig.core.errors import counted
from torchrig.core.formatting import duration, signed_duration
from torchrig.features.profiler.traces.analysis import by_location, ranks
from torchrig.features.profiler.traces.analysis.findings import Analysis
from torchrig.features.profiler.traces.analysis.step_breakdown import ComponentTimes, StepComponent
from torchrig.features.profiler.traces.readers.trace_files import TraceError

Line = dict[str, Any]
_WORDS_FOR_KINDS = {
    "operator": "operators",
    "communication": "communication",
    "memory": "copies",
    "idle": "idle time",
}


def compare(new: Sequence[Analysis], old: Sequence[Analysis]) -> list[dict[str, Any]]:
    """Compare the new jobs with the old ones. Several jobs on a side are paired by file name."""
    new_jobs, old_jobs = _jobs_by_name(new), _jobs_by_name(old)
    if len(new_jobs) == len(old_jobs) == 1:
        return [_compare_jobs(new, old)]
    if new_jobs.keys() != old_jobs.keys():
        raise TraceError(
            f"Cannot pair {_list_jobs(new_jobs)} with {_list_jobs(old_jobs)}."
            " Name one trace or job on each side."
        )
    return [_compare_jobs(new_jobs[name], old_jobs[name]) for name in new_jobs]


def _list_jobs(jobs: dict[str, Sequence[Analysis]]) -> str:
    return "; ".join(map(ranks.label, jobs.values()))


def _jobs_by_name(traces: Sequence[Analysis]) -> dict[str, Sequence[Analysis]]:
    if ranks.are_one_job(traces):
        return {traces[0]["file"]: traces}
    jobs = defaultdict(list)
    for trace in traces:
        jobs[ranks.name_without_rank(trace)].append(trace)
    for name, job in jobs.items():
        if len(job) > 1 and not ranks.are_one_job(job):
            raise TraceError(f"One side has {name} from several runs. Name the folder of one.")
    return dict(jobs)


def _compare_jobs(new: Sequence[Analysis], old: Sequence[Analysis]) -> dict[str, Any]:
    _require_comparable([*new, *old])
    new_parts = _mean([trace["step_breakdown"].by_operator for trace in new])
    old_parts = _mean([trace["step_breakdown"].by_operator for trace in old])
    new_kernels = _mean([trace["step_breakdown"].by_kernel for trace in new])
    old_kernels = _mean([trace["step_breakdown"].by_kernel for trace in old])

    notes = list(_notes(new, old))
    new_has_shapes = any(part.shapes for part in new_parts)
    old_has_shapes = any(part.shapes for part in old_parts)
    if new_has_shapes != old_has_shapes:
        new_parts = _without_shapes(new_parts)
        old_parts = _without_shapes(old_parts)
        notes.append("Only one side recorded shapes, so operators are compared without them.")

    new_us = sum(new_parts.values())
    old_us = sum(old_parts.values())
    comparison = {
        "title": f"{ranks.label(new)} against {ranks.label(old)}",
        "new": [trace["file"] for trace in new],
        "old": [trace["file"] for trace in old],
        "new_us": new_us,
        "old_us": old_us,
        "difference_us": new_us - old_us,
        "parts": _subtract(new_parts, old_parts),
        "operators": _subtract(_without_shapes(new_parts), _without_shapes(old_parts)),
        "kernels": _subtract(new_kernels, old_kernels),
        **by_location.compare(new, old),
    }

    findings = [*_findings(comparison), *by_location.findings(comparison)]
    for side, job in (("new", new), ("old", old)):
        if not _step_times_us(job):
            steps = counted(job[0]["step_breakdown"].step_count, "step")
            findings[0] += f" With no ProfilerStep marks, the {side} run counts as {steps}."
    return comparison | {"findings": findings + notes}


def _require_comparable(traces: Sequence[Analysis]) -> None:
    is_cpu_only = [trace["span_us"] is None for trace in traces]
    if any(is_cpu_only) and not all(is_cpu_only):
        raise TraceError("Only one side has work on a device, so their times are not comparable.")
    if not all(trace["step_breakdown"].has_real_times for trace in traces):
        raise TraceError("A trace of CUPTI ranges has no real times to compare.")


def _mean(breakdowns: list[ComponentTimes]) -> ComponentTimes:
    mean: ComponentTimes = defaultdict(float)
    for parts in breakdowns:
        for part, time_us in parts.items():
            mean[part] += time_us / len(breakdowns)
    return mean


def _without_shapes(parts: ComponentTimes) -> ComponentTimes:
    merged: ComponentTimes = defaultdict(float)
    for part, time_us in parts.items():
        merged[StepComponent(part.kind, part.name)] += time_us
    return merged


def _subtract(new: ComponentTimes, old: ComponentTimes) -> list[Line]:
    """Return a line for each part of either side, the largest difference first."""
    lines = []
    for part in new | old:
        new_us = new.get(part, 0.0)
        old_us = old.get(part, 0.0)
        if round(new_us, 6) == 0 and round(old_us, 6) == 0:
            continue

        change = None
        if part not in old:
            change = "appeared"
        elif part not in new:
            change = "vanished"
        times = {"new_us": new_us, "old_us": old_us, "difference_us": new_us - old_us}
        lines.append(part._asdict() | times | {"change": change})
    return sorted(lines, key=lambda line: -abs(line["difference_us"]))


def title(line: Line) -> str:
    name = str(line["name"]).removeprefix("aten::")
    return f"{name} ({line['shapes']})" if line["shapes"] else name


def _findings(comparison: dict[str, Any]) -> Iterator[str]:
    old_us = comparison["old_us"]
    difference_us = comparison["difference_us"]
    share = f", {difference_us / old_us:+.1%}" if old_us else ""
    yield (
        f"A step takes {duration(comparison['new_us'])}, against {duration(old_us)}:"
        f" {signed_duration(difference_us)}{share}."
    )

    parts = comparison["parts"]
    if not any(part["difference_us"] for part in parts):
        return
    largest = parts[0]
    change = f", which {largest['change']}" if largest["change"] else ""
    difference = signed_duration(largest["difference_us"])
    yield f"The largest part is {title(largest)}{change}: {difference}."
    if largest["shapes"]:
        operator = comparison["operators"][0]
        difference = signed_duration(operator["difference_us"])
        yield f"By operator alone, the largest is {title(operator)}: {difference}."

    totals = []
    for kind, words in _WORDS_FOR_KINDS.items():
        total_us = sum(part["difference_us"] for part in parts if part["kind"] == kind)
        if round(total_us, 3):
            totals.append(f"{words} {signed_duration(total_us)}")
    if totals:
        yield f"In all: {', '.join(totals)}."

    for change in ("appeared", "vanished"):
        changes_us = [part["difference_us"] for part in parts if part["change"] == change]
        if changes_us:
            yield f"{len(changes_us)} of the parts {change}: {signed_duration(sum(changes_us))}."


def _step_times_us(job: Sequence[Analysis]) -> list[float]:
    times_us = []
    for trace in job:
        times_us += trace["step_breakdown"].step_times_us
    return times_us


def _notes(new: Sequence[Analysis], old: Sequence[Analysis]) -> Iterator[str]:
    """Yield the reasons to doubt the comparison."""
    new_us = _step_times_us(new)
    old_us = _step_times_us(old)
    steps_overlap = new_us and old_us and min(new_us) < max(old_us) and min(old_us) < max(new_us)
    if steps_overlap:
        yield (
            f"The difference may be chance: single steps take {duration(min(new_us))} to"
            f" {duration(max(new_us))}, against {duration(min(old_us))} to {duration(max(old_us))}."
        )
    if new[0]["device"] != old[0]["device"]:
        yield (
            f"It ran on {new[0]['device'] or 'an unnamed device'}, against"
            f" {old[0]['device'] or 'an unnamed one'}. Kernels may have other names there."
        )
    for trace in old:
        for warning in trace["warnings"]:
            yield f"In the old {trace['file']}: {warning}"
