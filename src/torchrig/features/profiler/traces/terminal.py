"""Formats a trace analysis for the terminal. The report reuses its tables."""

import statistics
from collections.abc import Iterator
from typing import Any

from torchrig.core.formatting import (
    amount,
    duration,
    plain,
    signed_bytes,
    signed_duration,
    text_table,
)
from torchrig.features.profiler.traces.analysis import differences, shapes
from torchrig.features.profiler.traces.analysis.findings import (
    Analysis,
    file_name,
    launchers,
    working_steps,
)

MOST_LINES = 10
_KINDS = ("compute", "communication", "memory", "idle")
Grid = tuple[list[str], list[list[str]]]  # headings and lines


def heading(found: Analysis) -> str:
    about = [None if found["rank"] is None else f"rank {found['rank']}", found["device"]]
    return file_name(found) + (f" ({', '.join(filter(None, about))})" if any(about) else "")


def facts(found: Analysis) -> dict[str, str]:
    shown = {}
    if span := found["span_us"]:
        called = found["device_kind"]
        shown[f"{called} span"] = duration(span)
        if len(found["devices"]) == 1:  # several have a table of their own
            for kind in _KINDS:
                time_us = found[f"{kind}_us"]
                shown[f"{called} {kind}"] = f"{duration(time_us)} ({time_us / span:.1%})"
    if found["overlap_pct"] is not None and len(found["devices"]) == 1:
        shown["Communication under compute"] = f"{found['overlap_pct']:.1f}%"
    if delay := found["launch_delay_us"]:
        shown["Launch delay"] = (
            f"median {duration(delay['median'])}, 95th percentile {duration(delay['p95'])}"
        )
    if steps := working_steps(found):
        median_us = statistics.median(step["time_us"] for step in steps)
        shown["Time per step"] = f"{duration(median_us)} (median of {len(steps)})"
    for device, size in found["peak_memory_bytes"].items():
        shown[f"Peak allocation on {device}"] = amount(size, "B")
    return shown


def top(found: Analysis) -> list[tuple[str, str, str, str]]:
    """Returns the time, calls, name and launchers of the top kernels, or else top operators."""
    return [
        (duration(k["total_us"]), f"{k['count']:,}", k["short_name"], launchers(k))
        for k in found["top_kernels"]
    ] or [
        (duration(o["self_us"]), f"{o['count']:,}", o["name"], "") for o in found["operators"][:10]
    ]


def of_devices(found: Analysis) -> Grid:
    body = [
        [
            f"{each['device']} ({each['name']})" if each["name"] else str(each["device"]),
            *(duration(each[f"{k}_us"]) for k in ("span", *_KINDS)),
        ]
        for each in found["devices"]
    ]
    return ["Device", "Span", *map(str.capitalize, _KINDS)], body


def of_shapes(found: Analysis, most: int = MOST_LINES) -> Grid:
    has_several_models = len({line["gpu"] for line in shapes.every_line(found)}) > 1
    body = [
        [
            shapes.title(line) + (f" on {line['gpu']}" if has_several_models else ""),
            line["dtype"] or "",
            f"{line['calls']:,}",
            duration(line["kernel_us"]),
            _rate(line["tflops"]),
            _rate(line["gb_per_s"]),
            f"{line['roof_us'] / line['kernel_us']:.0%}" if line["roof_us"] else "",
        ]
        for line in shapes.every_line(found)[:most]
    ]
    headings = ["Shape", "Dtype", "Calls", "Time", "TFLOP/s", "GB/s", "Share of roofline"]
    if not any(line[-1] for line in body):
        return headings[:-1], [line[:-1] for line in body]
    return headings, body


def of_collectives(job: dict[str, Any]) -> Grid:
    body = [
        [
            line["collective"] + _group(line, job),
            "" if line["bytes"] is None else amount(line["bytes"], "B"),
            f"{line['calls']:,}",
            duration(line["waiting_us"]),
            duration(line["transfer_us"]),
            _rate(line["bus_gb_per_s"]),
            "" if line["late_rank"] is None else f"rank {line['late_rank']}",
        ]
        for line in job["kinds"][:MOST_LINES]
    ]
    headings = ["Collective", "Size", "Calls", "Waiting", "Transfer", "Bus GB/s", "Most often late"]
    return headings, body


def _group(line: dict[str, Any], job: dict[str, Any]) -> str:
    if len(line["ranks"]) == len(job["files"]):
        return ""
    more = ", …" if len(line["ranks"]) > 4 else ""
    return f" (ranks {', '.join(map(str, line['ranks'][:4]))}{more})"


def of_differences(parts: list[dict[str, Any]], heading: str) -> Grid:
    """Builds a table of the largest differences.

    The rest are summed in one line, so it still adds up.
    """
    shown: list[dict[str, Any]] = [
        part | {"title": differences.title(part)} for part in parts[:MOST_LINES]
    ]
    if rest := parts[MOST_LINES:]:
        times = ("old_us", "new_us", "difference_us")
        sums: dict[str, Any] = {key: sum(part[key] for part in rest) for key in times}
        shown.append(sums | {"title": f"{len(rest)} others", "change": None})
    body = [
        [
            part["title"] + (f" ({part['change']})" if part["change"] else ""),
            *(duration(part[key]) for key in ("old_us", "new_us")),
            signed_duration(part["difference_us"]),
        ]
        for part in shown
    ]
    return [f"One step, {heading}", "Old", "New", "Difference"], body


def of_phases(found: Analysis) -> Grid:
    body = [
        [x["name"], f"{x['kernel_count']:,}", duration(x["kernel_us"]), duration(x["memory_us"])]
        for x in found["phases"][:MOST_LINES]
    ]
    return ["Launched within", "Kernels", "Their time", "Copies"], body


def of_locations(pair: dict[str, Any], by: str, old: str = "Old", new: str = "New") -> Grid:
    """The largest differences by `phase` or by `module`, and the sum of the rest."""
    every, has_memory = pair[f"{by}s"], pair["peak_device"] is not None
    by_memory = sorted(every, key=lambda line: -abs(line["difference_bytes"]))[: 3 * has_memory]
    shown = [line for at, line in enumerate(every) if at < MOST_LINES or line in by_memory]
    if rest := [line for line in every if line not in shown]:
        sums = {key: sum(line[key] for line in rest) for key in rest[0] if key != "name"}
        shown.append(sums | {"name": f"{len(rest)} others"})
    body = [
        [
            line["name"],
            *(duration(line[key]) for key in ("old_us", "new_us")),
            signed_duration(line["difference_us"]),
            *(amount(line[key], "B") for key in ("old_bytes", "new_bytes")),
            signed_bytes(line["difference_bytes"]),
        ][: 7 if has_memory else 4]
        for line in shown
    ]
    memory = [f"{old} at its peak", f"{new} at its peak", "Change in memory"] if has_memory else []
    return [f"One step, by {by}", old, new, "Difference", *memory], body


def _rate(value: float | None) -> str:
    return "" if value is None else plain(value)


def lines(everything: dict[str, list[Any]]) -> Iterator[str]:
    for found in everything["traces"]:
        yield heading(found)
        yield from (f"  * {text}" for text in found["findings"])
        yield from (f"  ! {text}" for text in found["warnings"])
        yield from (f"  {name:<28} {value}" for name, value in facts(found).items())
        for time, calls, name, origin in top(found)[:5]:
            yield f"  {time:>10} {calls:>7} x  {name}" + (f"  [{origin}]" if origin else "")
        if len(found["devices"]) > 1:
            yield from text_table(*of_devices(found))
        if found["phases"]:
            yield from text_table(*of_phases(found))
        if shapes.every_line(found):
            yield from text_table(*of_shapes(found, 5))
        yield ""
    yield from (f"{each['job']}: {each['text']}" for each in everything["slowest_ranks"])
    for job in everything["collectives"]:
        yield f"{job['job']}: {job['text']}"
        yield from text_table(*of_collectives(job))
    for pair in everything["against"]:
        yield pair["title"]
        yield from (f"  * {text}" for text in pair["findings"])
        for by in ("phase", "module"):
            if pair[f"{by}s"]:
                yield from text_table(*of_locations(pair, by))
        yield from text_table(*of_differences(pair["parts"], "by operator and shape"))
        yield from text_table(*of_differences(pair["kernels"], "by kernel"))
    yield from everything["notes"]
    yield from (f"Skipped: {text}" for text in everything["skipped"])
    yield from (f"Warning: {text}" for text in everything["warnings"])
