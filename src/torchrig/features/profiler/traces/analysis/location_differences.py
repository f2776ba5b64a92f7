"""The difference between two runs in time and in peak memory, by phase and by module."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torchrig.core.formatting import amount, signed_bytes, signed_duration
from torchrig.features.profiler.traces.analysis.findings import Analysis
from torchrig.features.profiler.traces.analysis.locations import NO_MODULE, NO_PHASE

_IDLE, _OLDER = "(idle)", "(allocated before the trace)"
_KEYS = ("old_us", "new_us", "old_bytes", "new_bytes")


def compare(new: Sequence[Analysis], old: Sequence[Analysis]) -> dict[str, Any]:
    """Each side is the mean of its ranks. A list is empty unless both sides have such marks."""
    devices = [each["step_breakdown"].peak_device for each in (*new, *old)]
    device = devices[0] if all(devices) else None
    return {
        "phases": _lines(new, old, "phase", has_memory=bool(device)),
        "modules": _lines(new, old, "module", has_memory=bool(device)),
        "peak_device": device,
    }


def _lines(
    new: Sequence[Analysis], old: Sequence[Analysis], by: str, *, has_memory: bool
) -> list[dict[str, Any]]:
    sums: dict[str, Counter[str]] = defaultdict(Counter)
    for side, job in (("new", new), ("old", old)):
        steps = [each["step_breakdown"] for each in job]
        names = {getattr(at, by) for step in steps for at in step.by_location if at}
        if not names - {NO_PHASE, NO_MODULE}:
            return []
        for step in steps:
            for at, time_us in step.by_location.items():
                sums[getattr(at, by) if at else _IDLE][f"{side}_us"] += time_us / len(job)
            for at, size in step.peak_bytes.items() if has_memory else ():
                sums[getattr(at, by) if at else _OLDER][f"{side}_bytes"] += size / len(job)
    lines: list[dict[str, Any]] = [
        {
            "name": name,
            **{key: own[key] for key in _KEYS},
            "difference_us": own["new_us"] - own["old_us"],
            "difference_bytes": own["new_bytes"] - own["old_bytes"],
        }
        for name, own in sums.items()
        if any(round(value, 3) for value in own.values())
    ]
    return sorted(lines, key=lambda line: -abs(line["difference_us"]))


def findings(pair: dict[str, Any]) -> Iterator[str]:
    for by in ("phase", "module"):
        if changed := _largest(pair[f"{by}s"], "difference_us"):
            parts = (f"{x['name']} {signed_duration(x['difference_us'])}" for x in changed)
            yield f"By {by}, time differs most in {', '.join(parts)}."
    lines = pair["modules"] or pair["phases"]
    if changed := _largest(lines, "difference_bytes"):
        new, old = (amount(sum(x[key] for x in lines), "B") for key in ("new_bytes", "old_bytes"))
        parts = (f"{x['name']} {signed_bytes(x['difference_bytes'])}" for x in changed)
        without = ", without the weights and optimizer state" * (pair["peak_device"] == "cpu")
        yield (
            f"Memory on {pair['peak_device']} peaks at {new}, against {old}{without}. It differs"
            f" most in {', '.join(parts)}."
        )


def _largest(lines: list[dict[str, Any]], key: str) -> list[dict[str, Any]]:
    ranked = sorted(lines, key=lambda line: -abs(line[key]))[:3]
    return [line for line in ranked if round(abs(line[key]), 3) > abs(ranked[0][key]) / 20]
