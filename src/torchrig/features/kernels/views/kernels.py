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
_OUR_LABELS = ("kernel", "direction", "dtype", "device")  # any other label is part of a size
_AXES = {
    "time": "Time",
    "percent_of_roofline": "Share of the roofline",
    "peak_memory": "Peak memory",
}
_TABLES = {
    "Time, speed-up and memory": ("time", "speedup", "peak_memory"),
    "Error against float64, and the roofline": ("relative_error", "percent_of_roofline"),
}
_MOST_ROWS_SHOWN = 75


def view(part: RecordPart) -> Iterator[Item]:
    yield from _verdicts(part)
    for dtype in part.values("dtype", "time"):
        for direction in part.values("direction", "time", dtype=dtype):
            yield from _figures(part, dtype, direction)
    for title, metrics in _TABLES.items():
        rows = []
        for metric in metrics:
            rows += part.rows(metric)
        if rows:
            yield row_tables.pivot(title, rows, shown=len(rows) <= _MOST_ROWS_SHOWN)


def _verdicts(part: RecordPart) -> Iterator[str]:
    checks = [check for check in part.checks if not check["control"]]
    for name in distinct(check["labels"]["kernel"] for check in checks):
        passed = [check["passed"] for check in checks if check["labels"]["kernel"] == name]
        if all(passed):
            yield f"{name} matches the reference{_speedups(part, name)}."
        else:
            wrong = passed.count(False)
            yield f"{name} is wrong in {wrong} of {len(passed)} cases, and not timed there."


def _speedups(part: RecordPart, name: str) -> str:
    """Return a clause with the range of a kernel's speed-ups in each direction."""
    ranges = []
    for direction in part.values("direction", "speedup", kernel=name):
        speedups = part.select("speedup", kernel=name, direction=direction)
        ends = distinct([quantity(frames.smallest(speedups)), quantity(frames.largest(speedups))])
        ranges.append(f"{' to '.join(ends)} {direction}")
    return f", and runs at {' and '.join(ranges)} its speed" if ranges else ""


def _size(labels: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in labels.items() if name not in _OUR_LABELS}


def _figures(part: RecordPart, dtype: str, direction: str) -> Iterator[Item]:
    """Yield a plot of each metric over the sizes. Its caption gives the values at the last size."""
    times = part.rows("time", dtype=dtype, direction=direction)
    sizes = [_size(row["labels"]) for row in times]
    varied = [key for key in sizes[0] if len({size.get(key) for size in sizes}) > 1]
    last_size = sizes[-1]
    last_labels = [row["labels"] for row in times if _size(row["labels"]) == last_size]
    opening = f"At {formatting.label_text(last_size)}" if last_size else "Here"
    case = f"{direction} in {dtype}"

    for metric, axis in _AXES.items():
        rows = part.rows(metric, dtype=dtype, direction=direction)
        if not rows:
            continue
        if metric == "peak_memory" and direction != _direction_for_memory(part):
            continue
        at_last_size = [row for row in rows if row["labels"] in last_labels]
        values = ", ".join(f"{row['labels']['kernel']} {quantity(row)}" for row in at_last_size)
        caption = f"{opening}: {values}."
        if metric == "percent_of_roofline" and any(row["value"] > 100 for row in rows):
            caption += " Over 100% means that the data stayed in a cache."
        yield _plot(f"{metric} {case}", caption, rows, varied, axis, title=f"{axis}, {case}")


def _direction_for_memory(part: RecordPart) -> str:
    """Return the direction whose memory is drawn. The backward's peak includes the forward's."""
    return "backward" if "backward" in part.values("direction", "time") else "forward"


def _plot(
    name: str, caption: str, rows: list[Row], varied: list[str], axis: str, title: str
) -> Item:
    """Draw lines if the sizes vary in one number, and otherwise bars.

    `varied` names the labels in which the sizes differ.
    """

    def kernel(labels: dict[str, Any]) -> str:
        return str(labels["kernel"])

    def with_size(labels: dict[str, Any]) -> str:
        return ", ".join([kernel(labels), *(f"{key}={labels.get(key)}" for key in varied)])

    if len(varied) == 1 and all(type(row["labels"].get(varied[0])) in (int, float) for row in rows):
        return plots.lines(name, caption, rows, varied[0], kernel, axis, title=title)
    return plots.bars(name, caption, rows, with_size, axis, colour=kernel, title=title)
