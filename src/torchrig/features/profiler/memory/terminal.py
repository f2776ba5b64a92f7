"""Formats a snapshot's analysis for the terminal. The report reuses its tables."""

from collections.abc import Iterator
from typing import Any

from torchrig.core.errors import counted
from torchrig.core.formatting import signed_bytes, text_table
from torchrig.features.profiler.memory.findings import Device, format_bytes
from torchrig.features.profiler.memory.reserve import REASONS

MOST_LINES = 10
Grid = tuple[list[str], list[list[str]]]  # headings and lines


def sources_grid(device: Device) -> Grid:
    """Lay out the largest sources, and the sum of the rest.

    A source that is no line of code, such as "(no frames)", is shown however small it is.
    """
    sources = device["peak_by_source"]
    smaller = sources[MOST_LINES:]
    shown = sources[:MOST_LINES] + [line for line in smaller if "file" not in line]
    rest = [line for line in smaller if "file" in line]
    if rest:
        shown.append(_sum_lines(rest, "other line", ("bytes", "blocks")) | {"kinds": {}})

    body = [
        [
            line["source"],
            ", ".join(sorted(line["kinds"], key=line["kinds"].get, reverse=True)),
            f"{line['blocks']:,}",
            format_bytes(line["bytes"]),
            f"{line['bytes'] / (device['peak_requested_bytes'] or 1):.1%}",
        ]
        for line in shown
    ]
    return ["Live at the peak", "Kind", "Blocks", "Size", "Share"], body


def reserve_grid(device: Device) -> Grid:
    rows = [("requested", device["peak_requested_bytes"], device["requested_bytes"])]
    for reason, words in REASONS.items():
        at_peak = device["reserved_beyond_peak"][reason]
        at_snapshot = device["reserved_beyond_requested"][reason]
        if at_peak or at_snapshot:
            rows.append((words, at_peak, at_snapshot))
    rows.append(("in all", device["reserved_at_peak_bytes"], device["reserved_bytes"]))

    body = [[label, *map(format_bytes, sizes)] for label, *sizes in rows]
    return ["Reserved", "At the peak", "At the snapshot"], body


def difference_grid(comparison: dict[str, Any]) -> Grid:
    sources = comparison["sources"]
    shown = [line for line in sources if line["difference_bytes"]][:MOST_LINES]
    rest = [line for line in sources if line not in shown]
    if rest:
        columns = ("old_bytes", "new_bytes", "difference_bytes")
        shown.append(_sum_lines(rest, "other source", columns))

    body = [
        [
            line["source"],
            format_bytes(line["old_bytes"]),
            format_bytes(line["new_bytes"]),
            signed_bytes(line["difference_bytes"]),
        ]
        for line in shown
    ]
    return ["Live at the peak", "Old", "New", "Difference"], body


def _sum_lines(sources: list[dict[str, Any]], noun: str, keys: tuple[str, ...]) -> dict[str, Any]:
    total: dict[str, Any] = {"source": counted(len(sources), noun)}
    for key in keys:
        total[key] = sum(line[key] for line in sources)
    return total


def lines(analysis: dict[str, Any]) -> Iterator[str]:
    """Yield what `torchrig memory` prints."""
    if not analysis["devices"]:
        yield f"{analysis['file']} has no memory on any device."

    for device in analysis["devices"]:
        yield f"{analysis['file']}, device {device['device']}"
        yield from (f"  * {text}" for text in device["findings"])
        yield from (f"  ! {text}" for text in device["warnings"])
        yield ""
        yield from text_table(*sources_grid(device), labels=2)
        yield ""
        yield from text_table(*reserve_grid(device))
        yield ""

    for comparison in analysis["against"]:
        yield f"{analysis['file']} against {comparison['file']}, device {comparison['device']}"
        yield from (f"  * {text}" for text in comparison["findings"])
        yield from text_table(*difference_grid(comparison))
