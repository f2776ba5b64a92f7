"""Sums a job's time and peak memory by phase and by module, and compares two jobs by those.

Here a "job" is the analyses of one run's traces, one for each rank, and its figure is their mean.
`locations.py` says what belongs to a phase or a module.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torchrig.core.formatting import amount, signed_bytes, signed_duration
from torchrig.features.profiler.traces.analysis.findings import Analysis
from torchrig.features.profiler.traces.analysis.locations import NO_MODULE, NO_PHASE

Line = dict[str, Any]
_IDLE = "(idle)"
_OLDER = "(allocated before the trace)"


def time_by_module(job: Sequence[Analysis]) -> list[Line]:
    """Return each module's seconds in a step, without its children, the longest first."""
    seconds: dict[str, dict[str, float]] = defaultdict(
        lambda: {"forward_s": 0.0, "backward_s": 0.0}
    )
    for trace in job:
        for location, time_us in trace["time_by_location"].items():
            if location.module != NO_MODULE:
                column = "backward_s" if location.is_backward else "forward_s"
                seconds[location.module][column] += time_us / 1e6 / len(job)

    longest_first = sorted(seconds, key=lambda module: -sum(seconds[module].values()))
    return [{"module": module, **seconds[module]} for module in longest_first]


def compare(new: Sequence[Analysis], old: Sequence[Analysis]) -> dict[str, Any]:
    """Compare two jobs. The list of phases or modules is empty unless both sides mark those."""
    devices = [trace["step_breakdown"].peak_device for trace in (*new, *old)]
    has_memory = all(devices)
    return {
        "phases": _compare_by("phase", new, old, has_memory=has_memory),
        "modules": _compare_by("module", new, old, has_memory=has_memory),
        "peak_device": devices[0] if has_memory else None,
    }


def _compare_by(
    attribute: str, new: Sequence[Analysis], old: Sequence[Analysis], *, has_memory: bool
) -> list[Line]:
    """Return a line for each `phase` or each `module`, the largest difference in time first."""
    if not _has_marks(new, attribute) or not _has_marks(old, attribute):
        return []

    columns = ("old_us", "new_us", "old_bytes", "new_bytes")
    sums: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys(columns, 0))
    for side, job in (("new", new), ("old", old)):
        for trace in job:
            step = trace["step_breakdown"]
            for location, time_us in step.by_location.items():
                name = getattr(location, attribute) if location else _IDLE
                sums[name][f"{side}_us"] += time_us / len(job)
            if has_memory:
                for location, size in step.peak_bytes.items():
                    name = getattr(location, attribute) if location else _OLDER
                    sums[name][f"{side}_bytes"] += size / len(job)

    lines: list[Line] = []
    for name, figures in sums.items():
        if any(round(value, 3) for value in figures.values()):
            differences = {
                "difference_us": figures["new_us"] - figures["old_us"],
                "difference_bytes": figures["new_bytes"] - figures["old_bytes"],
            }
            lines.append({"name": name, **figures, **differences})
    return sorted(lines, key=lambda line: -abs(line["difference_us"]))


def _has_marks(job: Sequence[Analysis], attribute: str) -> bool:
    """Whether any of the job's time lies in a named `phase` or `module`, as `attribute` selects."""
    for trace in job:
        for location in trace["step_breakdown"].by_location:
            if location and getattr(location, attribute) not in (NO_PHASE, NO_MODULE):
                return True
    return False


def findings(comparison: dict[str, Any]) -> Iterator[str]:
    for attribute in ("phase", "module"):
        largest = _largest_changes(comparison[f"{attribute}s"], "difference_us")
        if largest:
            parts = [f"{line['name']} {signed_duration(line['difference_us'])}" for line in largest]
            yield f"By {attribute}, time differs most in {', '.join(parts)}."

    lines = comparison["modules"] or comparison["phases"]
    largest = _largest_changes(lines, "difference_bytes")
    if largest:
        device = comparison["peak_device"]
        new_peak = amount(sum(line["new_bytes"] for line in lines), "B")
        old_peak = amount(sum(line["old_bytes"] for line in lines), "B")
        caveat = ", without the weights and optimizer state" if device == "cpu" else ""
        parts = [f"{line['name']} {signed_bytes(line['difference_bytes'])}" for line in largest]
        yield (
            f"Memory on {device} peaks at {new_peak}, against {old_peak}{caveat}. It differs"
            f" most in {', '.join(parts)}."
        )


def _largest_changes(lines: list[Line], column: str) -> list[Line]:
    """Return the three lines that change most in `column`, but none under 1/20 of the largest."""
    ranked = sorted(lines, key=lambda line: -abs(line[column]))[:3]
    return [line for line in ranked if round(abs(line[column]), 3) > abs(ranked[0][column]) / 20]
