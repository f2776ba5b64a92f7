"""Each kernel's time by size, its speed-up and memory, and its place on the roofline."""

from collections.abc import Iterator
from typing import Any

from torchrig.core import formatting
from torchrig.core.formatting import quantity
from torchrig.core.record import Row
from torchrig.report.document import Item
from torchrig.report.figures import plots
from torchrig.report.results import frames
from torchrig.report.results.parts import RecordPart
from torchrig.report.results.records import distinct
from torchrig.report.tables import row_tables

IDENTIFIED_BY = ("outputs doubled", "percent_of_roofline")
_OURS = ("kernel", "direction", "dtype", "device")
_CACHE = "Over 100% means that the data stayed in a cache."


def view(part: RecordPart) -> Iterator[Item]:
    checks = [check for check in part.checks if not check["control"]]
    for name in distinct(check["labels"]["kernel"] for check in checks):
        own = [check["passed"] for check in checks if check["labels"]["kernel"] == name]
        if not all(own):
            yield f"{name} is wrong in {own.count(False)} of {len(own)} cases, and not timed there."
        else:
            yield f"{name} matches the reference{_speedups(part, name)}."
    for dtype in part.values("dtype", "time"):
        for direction in part.values("direction", "time", dtype=dtype):
            yield from _figures(part, {"dtype": dtype, "direction": direction})
    for title, metrics in (
        ("Time, speed-up and memory", ("time", "speedup", "peak_memory")),
        ("Error against float64, and the roofline", ("relative_error", "percent_of_roofline")),
    ):
        if rows := [row for metric in metrics for row in part.rows(metric)]:
            yield row_tables.pivot(title, rows, shown=len(rows) <= 75)


def _speedups(part: RecordPart, name: str) -> str:
    said = []
    for direction in part.values("direction", "speedup", kernel=name):
        own = part.select("speedup", kernel=name, direction=direction)
        ends = distinct(quantity(pick(own)) for pick in (frames.smallest, frames.largest))
        said.append(f"{' to '.join(ends)} {direction}")
    return f", and runs at {' and '.join(said)} its speed" if said else ""


def _size(labels: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in labels.items() if name not in _OURS}


def _figures(part: RecordPart, case: dict[str, str]) -> Iterator[Item]:
    times = part.rows("time", **case)
    sizes = [_size(row["labels"]) for row in times]
    varied = [key for key in sizes[0] if len({size.get(key) for size in sizes}) > 1]
    where = f"{case['direction']} in {case['dtype']}"
    last = [row for row in times if _size(row["labels"]) == sizes[-1]]
    at = f"At {formatting.label_text(sizes[-1])}" if sizes[-1] else "Here"
    for metric, axis, note in (
        ("time", "Time", ""),
        ("percent_of_roofline", "Share of the roofline", f" {_CACHE}"),
        ("peak_memory", "Peak memory", ""),
    ):
        rows = part.rows(metric, **case)
        if not rows or (metric == "peak_memory" and case["direction"] != _last_direction(part)):
            continue
        final = [row for row in rows if row["labels"] in [each["labels"] for each in last]]
        values = ", ".join(f"{row['labels']['kernel']} {quantity(row)}" for row in final)
        caption = f"{at}: {values}.{note if any(row['value'] > 100 for row in rows) else ''}"
        yield _plot(f"{metric} {where}", caption, rows, varied, axis, f"{axis}, {where}")


def _last_direction(part: RecordPart) -> str:
    """The backward's peak includes the forward's."""
    return str(max(part.values("direction", "time"), key=lambda name: name == "backward"))


def _plot(
    name: str, caption: str, rows: list[Row], varied: list[str], axis: str, title: str
) -> Item:
    def kernel(labels: dict[str, Any]) -> str:
        return str(labels["kernel"])

    def with_size(labels: dict[str, Any]) -> str:
        return ", ".join([kernel(labels), *(f"{key}={labels.get(key)}" for key in varied)])

    if len(varied) == 1 and all(type(row["labels"].get(varied[0])) in (int, float) for row in rows):
        return plots.lines(name, caption, rows, varied[0], kernel, axis, title=title)
    return plots.bars(name, caption, rows, with_size, axis, colour=kernel, title=title)
