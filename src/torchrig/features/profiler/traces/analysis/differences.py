"""Splits the difference between two runs' step times into parts that add up to it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torchrig.core.formatting import duration, signed_duration
from torchrig.features.profiler.traces.analysis import location_differences, ranks
from torchrig.features.profiler.traces.analysis.findings import Analysis
from torchrig.features.profiler.traces.analysis.step_breakdown import ComponentTimes, StepComponent
from torchrig.features.profiler.traces.readers.trace_files import TraceError

Line = dict[str, Any]
_KINDS = {
    "operator": "operators",
    "communication": "communication",
    "memory": "copies",
    "idle": "idle time",
}


def compare(new: Sequence[Analysis], old: Sequence[Analysis]) -> list[dict[str, Any]]:
    """Compares jobs, each as the mean of its ranks.

    Several jobs on a side are paired by file name.
    """
    new_jobs, old_jobs = _jobs_by_name(new), _jobs_by_name(old)
    if len(new_jobs) == len(old_jobs) == 1:
        return [_compare(new, old)]
    if new_jobs.keys() != old_jobs.keys():
        raise TraceError(
            f"Cannot pair {_listed(new_jobs)} with {_listed(old_jobs)}."
            " Name one trace or job on each side."
        )
    return [_compare(new_jobs[name], old_jobs[name]) for name in new_jobs]


def _listed(jobs: dict[str, Sequence[Analysis]]) -> str:
    return "; ".join(map(ranks.label, jobs.values()))


def _jobs_by_name(traces: Sequence[Analysis]) -> dict[str, Sequence[Analysis]]:
    if ranks.are_one_job(traces):
        return {traces[0]["file"]: traces}
    jobs = defaultdict(list)
    for each in traces:
        jobs[ranks.name_without_rank(each)].append(each)
    for name, job in jobs.items():
        if len(job) > 1 and not ranks.are_one_job(job):
            raise TraceError(f"One side has {name} from several runs. Name the folder of one.")
    return dict(jobs)


def _compare(new: Sequence[Analysis], old: Sequence[Analysis]) -> dict[str, Any]:
    if len({each["span_us"] is None for each in (*new, *old)}) > 1:
        raise TraceError("Only one side has work on a device, so their times are not comparable.")
    if not all(each["step_breakdown"].has_real_times for each in (*new, *old)):
        raise TraceError("A trace of CUPTI ranges has no real times to compare.")
    now, then = (
        _mean([each["step_breakdown"].by_operator for each in side]) for side in (new, old)
    )
    new_kernels, old_kernels = (
        _mean([each["step_breakdown"].by_kernel for each in side]) for side in (new, old)
    )
    notes = list(_notes(new, old))
    if any(part.shapes for part in now) != any(part.shapes for part in then):
        now, then = _without_shapes(now), _without_shapes(then)
        notes.append("Only one side recorded shapes, so operators are compared without them.")
    new_us, old_us = sum(now.values()), sum(then.values())
    found = {
        "title": f"{ranks.label(new)} against {ranks.label(old)}",
        "new": [each["file"] for each in new],
        "old": [each["file"] for each in old],
        "new_us": new_us,
        "old_us": old_us,
        "difference_us": new_us - old_us,
        "parts": _differences(now, then),
        "operators": _differences(_without_shapes(now), _without_shapes(then)),
        "kernels": _differences(new_kernels, old_kernels),
        **location_differences.compare(new, old),
    }
    findings = [*_findings(found), *location_differences.findings(found)]
    unmarked = [side for side, job in (("new", new), ("old", old)) if not _step_times_us(job)]
    if unmarked:
        findings[0] += (
            f" With no ProfilerStep marks, a whole run is a step ({', '.join(unmarked)})."
        )
    return found | {"findings": [*findings, *notes]}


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


def _differences(now: ComponentTimes, then: ComponentTimes) -> list[Line]:
    lines = []
    for part in now | then:
        new_us, old_us, change = now.get(part, 0.0), then.get(part, 0.0), None
        if part not in then:
            change = "appeared"
        elif part not in now:
            change = "vanished"
        if round(new_us, 6) or round(old_us, 6):
            times = {"new_us": new_us, "old_us": old_us, "difference_us": new_us - old_us}
            lines.append(part._asdict() | times | {"change": change})
    return sorted(lines, key=lambda line: -abs(line["difference_us"]))


def title(line: Line) -> str:
    name = str(line["name"]).removeprefix("aten::")
    return f"{name} ({line['shapes']})" if line["shapes"] else name


def _total_us(lines: list[Line], key: str, value: str) -> float:
    return float(sum(line["difference_us"] for line in lines if line[key] == value))


def _findings(found: dict[str, Any]) -> Iterator[str]:
    share = f", {found['difference_us'] / found['old_us']:+.1%}" if found["old_us"] else ""
    yield (
        f"A step takes {duration(found['new_us'])}, against {duration(found['old_us'])}:"
        f" {signed_duration(found['difference_us'])}{share}."
    )
    parts = found["parts"]
    if not any(part["difference_us"] for part in parts):
        return
    largest, operator = parts[0], found["operators"][0]
    change = f", which {largest['change']}" if largest["change"] else ""
    difference = signed_duration(largest["difference_us"])
    yield f"The largest part is {title(largest)}{change}: {difference}."
    if largest["shapes"]:
        difference = signed_duration(operator["difference_us"])
        yield f"By operator alone, the largest is {title(operator)}: {difference}."
    totals = {word: _total_us(parts, "kind", kind) for kind, word in _KINDS.items()}
    if changes := [f"{word} {signed_duration(us)}" for word, us in totals.items() if round(us, 3)]:
        yield f"In all: {', '.join(changes)}."
    for change in ("appeared", "vanished"):
        if count := sum(part["change"] == change for part in parts):
            difference = signed_duration(_total_us(parts, "change", change))
            yield f"{count} of the parts {change}: {difference}."


def _step_times_us(job: Sequence[Analysis]) -> list[float]:
    return [time_us for each in job for time_us in each["step_breakdown"].step_times_us]


def _notes(new: Sequence[Analysis], old: Sequence[Analysis]) -> Iterator[str]:
    now, then = _step_times_us(new), _step_times_us(old)
    if now and then and min(now) < max(then) and min(then) < max(now):
        yield (
            f"The difference may be chance: single steps take {duration(min(now))} to"
            f" {duration(max(now))}, against {duration(min(then))} to {duration(max(then))}."
        )
    if new[0]["device"] != old[0]["device"]:
        yield (
            f"It ran on {new[0]['device'] or 'an unnamed device'}, against"
            f" {old[0]['device'] or 'an unnamed one'}. Kernels may have other names there."
        )
    for each in old:
        yield from (f"In the old {each['file']}: {warning}" for warning in each["warnings"])
