"""Formats a trace analysis for the terminal. The report reuses its tables."""

import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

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
_MOST_IN_TERMINAL = 5  # top kernels, and shapes
_KINDS = ("compute", "communication", "memory", "idle")
Grid = tuple[list[str], list[list[str]]]  # headings and lines


class TopLine(NamedTuple):
    """One of the top kernels or operators, as text."""

    time: str
    calls: str
    name: str
    launched_by: str = ""


def heading(analysis: Analysis) -> str:
    details = []
    if analysis["rank"] is not None:
        details.append(f"rank {analysis['rank']}")
    if analysis["device"]:
        details.append(analysis["device"])
    name = file_name(analysis)
    return f"{name} ({', '.join(details)})" if details else name


def facts(analysis: Analysis) -> dict[str, str]:
    """Return the trace's main figures as text, by their labels."""
    texts = {}
    has_one_device = len(analysis["devices"]) == 1  # several have a table of their own
    span_us = analysis["span_us"]
    if span_us:
        device_kind = analysis["device_kind"]
        texts[f"{device_kind} span"] = duration(span_us)
        if has_one_device:
            for kind in _KINDS:
                time_us = analysis[f"{kind}_us"]
                texts[f"{device_kind} {kind}"] = f"{duration(time_us)} ({time_us / span_us:.1%})"
    if has_one_device and analysis["overlap_pct"] is not None:
        texts["Communication under compute"] = f"{analysis['overlap_pct']:.1f}%"

    delay = analysis["launch_delay_us"]
    if delay:
        texts["Launch delay"] = (
            f"median {duration(delay['median'])}, 95th percentile {duration(delay['p95'])}"
        )

    steps = working_steps(analysis)
    if steps:
        median_us = statistics.median(step["time_us"] for step in steps)
        texts["Time per step"] = f"{duration(median_us)} (median of {len(steps)})"

    for device, size in analysis["peak_memory_bytes"].items():
        texts[f"Peak allocation on {device}"] = amount(size, "B")
    return texts


def top_lines(analysis: Analysis) -> list[TopLine]:
    """Return the top kernels, or the top operators of a trace that has no kernels."""
    if analysis["top_kernels"]:
        return [
            TopLine(
                time=duration(kernel["total_us"]),
                calls=f"{kernel['count']:,}",
                name=kernel["short_name"],
                launched_by=launchers(kernel),
            )
            for kernel in analysis["top_kernels"]
        ]
    return [
        TopLine(duration(operator["self_us"]), f"{operator['count']:,}", operator["name"])
        for operator in analysis["operators"][:MOST_LINES]
    ]


def devices_grid(analysis: Analysis) -> Grid:
    body = []
    for device in analysis["devices"]:
        label = str(device["device"])
        if device["name"]:
            label += f" ({device['name']})"
        times = [duration(device[f"{kind}_us"]) for kind in ("span", *_KINDS)]
        body.append([label, *times])
    return ["Device", "Span", *map(str.capitalize, _KINDS)], body


def shapes_grid(analysis: Analysis, most: int = MOST_LINES) -> Grid:
    has_several_models = len({line["gpu"] for line in shapes.all_lines(analysis)}) > 1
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
        for line in shapes.all_lines(analysis)[:most]
    ]
    headings = ["Shape", "Dtype", "Calls", "Time", "TFLOP/s", "GB/s", "Share of roofline"]
    has_roofline = any(line[-1] for line in body)  # without one, the last column is dropped
    if not has_roofline:
        return headings[:-1], [line[:-1] for line in body]
    return headings, body


def collectives_grid(job: dict[str, Any]) -> Grid:
    body = [
        [
            line["collective"] + _group_suffix(line, job),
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


def _group_suffix(line: dict[str, Any], job: dict[str, Any]) -> str:
    """Name a collective's ranks, unless they are all ranks of the job."""
    if len(line["ranks"]) == len(job["files"]):
        return ""
    more = ", …" if len(line["ranks"]) > 4 else ""
    return f" (ranks {', '.join(map(str, line['ranks'][:4]))}{more})"


def differences_grid(parts: list[dict[str, Any]], split_by: str) -> Grid:
    """Lay out the largest differences. The rest are summed in one line, so the table adds up."""
    body = []
    for part in parts[:MOST_LINES]:
        title = differences.title(part)
        if part["change"]:
            title += f" ({part['change']})"
        body.append([title, *_time_cells([part])])

    rest = parts[MOST_LINES:]
    if rest:
        body.append([f"{len(rest)} others", *_time_cells(rest)])
    return [f"One step, {split_by}", "Old", "New", "Difference"], body


def phases_grid(analysis: Analysis) -> Grid:
    body = [
        [
            phase["name"],
            f"{phase['kernel_count']:,}",
            duration(phase["kernel_us"]),
            duration(phase["memory_us"]),
        ]
        for phase in analysis["phases"][:MOST_LINES]
    ]
    return ["Launched within", "Kernels", "Their time", "Copies"], body


def locations_grid(
    comparison: dict[str, Any], attribute: str, old: str = "Old", new: str = "New"
) -> Grid:
    """Lay out the largest differences by `phase` or by `module`, and the sum of the rest.

    `old` and `new` are the names of the two sides.
    """
    all_lines = comparison[f"{attribute}s"]
    has_memory = comparison["peak_device"] is not None
    headings = [f"One step, by {attribute}", old, new, "Difference"]
    largest = all_lines[:MOST_LINES]
    if has_memory:
        headings += [f"{old} at its peak", f"{new} at its peak", "Change in memory"]
        largest += sorted(all_lines, key=lambda line: -abs(line["difference_bytes"]))[:3]

    groups = [(line["name"], [line]) for line in all_lines if line in largest]
    rest = [line for line in all_lines if line not in largest]
    if rest:
        groups.append((f"{len(rest)} others", rest))

    body = []
    for name, group in groups:
        cells = [name, *_time_cells(group)]
        if has_memory:
            cells += _memory_cells(group)
        body.append(cells)
    return headings, body


def _time_cells(parts: list[dict[str, Any]]) -> list[str]:
    return [
        duration(sum(part["old_us"] for part in parts)),
        duration(sum(part["new_us"] for part in parts)),
        signed_duration(sum(part["difference_us"] for part in parts)),
    ]


def _memory_cells(parts: list[dict[str, Any]]) -> list[str]:
    return [
        amount(sum(part["old_bytes"] for part in parts), "B"),
        amount(sum(part["new_bytes"] for part in parts), "B"),
        signed_bytes(sum(part["difference_bytes"] for part in parts)),
    ]


def _rate(value: float | None) -> str:
    return "" if value is None else plain(value)


def lines(results: dict[str, list[Any]]) -> Iterator[str]:
    """Yield what `torchrig trace` prints of the results of `analyse_all`."""
    for analysis in results["traces"]:
        yield from _trace_lines(analysis)
    for slowest in results["slowest_ranks"]:
        yield f"{slowest['job']}: {slowest['text']}"
    for job in results["collectives"]:
        yield f"{job['job']}: {job['text']}"
        yield from text_table(*collectives_grid(job))
    for comparison in results["against"]:
        yield from _comparison_lines(comparison)
    yield from results["notes"]
    yield from (f"Skipped: {text}" for text in results["skipped"])
    yield from (f"Warning: {text}" for text in results["warnings"])


def _trace_lines(analysis: Analysis) -> Iterator[str]:
    yield heading(analysis)
    yield from (f"  * {text}" for text in analysis["findings"])
    yield from (f"  ! {text}" for text in analysis["warnings"])
    yield from (f"  {label:<28} {value}" for label, value in facts(analysis).items())
    for line in top_lines(analysis)[:_MOST_IN_TERMINAL]:
        origin = f"  [{line.launched_by}]" if line.launched_by else ""
        yield f"  {line.time:>10} {line.calls:>7} x  {line.name}{origin}"

    if len(analysis["devices"]) > 1:
        yield from text_table(*devices_grid(analysis))
    if analysis["phases"]:
        yield from text_table(*phases_grid(analysis))
    if shapes.all_lines(analysis):
        yield from text_table(*shapes_grid(analysis, most=_MOST_IN_TERMINAL))
    yield ""


def _comparison_lines(comparison: dict[str, Any]) -> Iterator[str]:
    yield comparison["title"]
    yield from (f"  * {text}" for text in comparison["findings"])
    for attribute in ("phase", "module"):
        if comparison[f"{attribute}s"]:
            yield from text_table(*locations_grid(comparison, attribute))
    yield from text_table(*differences_grid(comparison["parts"], "by operator and shape"))
    yield from text_table(*differences_grid(comparison["kernels"], "by kernel"))
