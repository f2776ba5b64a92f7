"""Formats a snapshot's analysis for the terminal. The report reuses its tables."""

from collections.abc import Iterator
from typing import Any

from torchrig.core.errors import counted
from torchrig.core.formatting import signed_bytes, text_table
from torchrig.features.profiler.memory.findings import Device, size
from torchrig.features.profiler.memory.reserve import REASONS

MOST_LINES = 10
Grid = tuple[list[str], list[list[str]]]  # headings and lines


def of_sources(found: Device) -> Grid:
    """The largest sources, then those that have no line, and the sum of the rest."""
    every = found["peak_by_source"]
    shown = every[:MOST_LINES] + [line for line in every[MOST_LINES:] if "file" not in line]
    if rest := [line for line in every[MOST_LINES:] if "file" in line]:
        sums = {key: sum(line[key] for line in rest) for key in ("bytes", "blocks")}
        shown.append({"source": counted(len(rest), "other line"), "kinds": {}, **sums})
    body = [
        [
            line["source"],
            ", ".join(sorted(line["kinds"], key=line["kinds"].get, reverse=True)),
            f"{line['blocks']:,}",
            size(line["bytes"]),
            f"{line['bytes'] / (found['peak_requested_bytes'] or 1):.1%}",
        ]
        for line in shown
    ]
    return ["Live at the peak", "Kind", "Blocks", "Size", "Share"], body


def of_reserve(found: Device) -> Grid:
    columns = found["reserved_beyond_peak"], found["reserved_beyond_requested"]
    body = [["requested", size(found["peak_requested_bytes"]), size(found["requested_bytes"])]]
    for reason, words in REASONS.items():
        if any(column[reason] for column in columns):
            body.append([words, *(size(column[reason]) for column in columns)])
    body.append(["in all", size(found["reserved_at_peak_bytes"]), size(found["reserved_bytes"])])
    return ["Reserved", "At the peak", "At the snapshot"], body


def of_difference(pair: dict[str, Any]) -> Grid:
    changed = [line for line in pair["sources"] if line["difference_bytes"]][:MOST_LINES]
    if rest := [line for line in pair["sources"] if line not in changed]:
        keys = ("old_bytes", "new_bytes", "difference_bytes")
        sums = {key: sum(line[key] for line in rest) for key in keys}
        changed.append({"source": counted(len(rest), "other source"), **sums})
    body = [
        [
            x["source"],
            size(x["old_bytes"]),
            size(x["new_bytes"]),
            signed_bytes(x["difference_bytes"]),
        ]
        for x in changed
    ]
    return ["Live at the peak", "Old", "New", "Difference"], body


def lines(analysed: dict[str, Any]) -> Iterator[str]:
    if not analysed["devices"]:
        yield f"{analysed['file']} has no memory on any device."
    for found in analysed["devices"]:
        yield f"{analysed['file']}, device {found['device']}"
        yield from (f"  * {text}" for text in found["findings"])
        yield from (f"  ! {text}" for text in found["warnings"])
        yield from ("", *text_table(*of_sources(found), 2), "", *text_table(*of_reserve(found)), "")
    for pair in analysed["against"]:
        yield f"{analysed['file']} against {pair['file']}, device {pair['device']}"
        yield from (f"  * {text}" for text in pair["findings"])
        yield from text_table(*of_difference(pair))
