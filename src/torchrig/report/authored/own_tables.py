"""Lays out a table from an author's specification."""

from typing import Any

from torchrig.core import formatting
from torchrig.core.record import Row, doubt
from torchrig.report.authored.selection import RowSelector
from torchrig.report.document import Table
from torchrig.report.headers import in_a_sentence
from torchrig.report.ranking import interval_ends
from torchrig.report.results.records import distinct
from torchrig.report.tables import row_tables

MISSING = "–"


def table(name: str, selector: RowSelector) -> Table:
    spec = selector.spec
    down, across = spec["rows"], spec["columns"]
    by_metric = {metric: selector.points(metric, [*down, *across]) for metric in spec["metrics"]}
    keys = [point for points in by_metric.values() for point in points]
    lines = selector.in_order((point[: len(down)] for point in keys), down)
    heads = [selector.label_name(label) for label in down]
    body = [[selector.printed(value) for value in line] for line in lines]
    plain, bold, groups = {}, set(), [""] * len(down)
    for metric, points in by_metric.items():
        rows = list(points.values())
        divisor, unit = formatting.scale_of(rows)
        title = selector.spelling.with_unit(selector.metric_name(metric), unit)
        if across:
            title += f" by {_listed(selector, across)}"
        for column in selector.in_order((point[len(down) :] for point in points), across):
            cells = [points.get(line + column) for line in lines]
            if spec["bold"]:
                for group in distinct(line[:-1] for line in lines):
                    compared = [
                        points.get(at + column) if at[:-1] == group else None for at in lines
                    ]
                    bold |= {(line, len(heads)) for line in _best(compared)}
            plain[len(heads)] = [cell and row_tables.in_unit(cell, divisor) for cell in cells]
            for line, cell in zip(body, cells, strict=True):
                line.append(_text(cell, divisor, spec["intervals"]))
            place = ", ".join(map(selector.printed, column))
            heads.append(f"{title}, {place}" if across else title)
            groups.append(title if across else "")
    rows = [row for points in by_metric.values() for row in points.values()]
    first, *others = map(selector.metric_name, spec["metrics"])
    what = ", ".join([first, *map(in_a_sentence, others)])
    if down or across:
        what += f" by {_listed(selector, [*down, *across])}"
    notes = []
    if spec["intervals"] and any(row.get("low") is not None for row in rows):
        notes.append("Brackets give 95% intervals, or the range of a count.")
    if bold:
        notes.append(
            f"Bold is the best {_listed(selector, down[-1:])}, and any whose interval overlaps it."
        )
    caption, on_page = selector.captions(what, rows, notes)
    return Table(
        caption,
        heads,
        body,
        len(down),
        shown=True,
        numbers=plain,
        bold=frozenset(bold),
        name=name,
        wide=spec["width"] == 2,
        groups=groups,
        page_title=on_page,
    )


def _listed(selector: RowSelector, labels: list[str]) -> str:
    return " and ".join(in_a_sentence(selector.label_name(label)) for label in labels)


def _text(cell: Row | None, divisor: float, with_interval: bool) -> str:
    if cell is None:
        return MISSING
    text = formatting.cell(cell, divisor)
    if with_interval or " [" not in text:
        return text
    return text[: text.index(" [")] + text[text.index("]") + 1 :]


def _best(cells: list[Row | None]) -> list[int]:
    """Returns the indices of the best cell and of those whose intervals overlap it.

    There are none if the metric has no better direction, or if a cell is busy or impossible.
    """
    known: dict[int, Any] = {at: c for at, c in enumerate(cells) if c and c["value"] is not None}
    if len(known) < 2 or any(doubt(cell) or not cell.get("better") for cell in known.values()):
        return []
    sign = 1 if next(iter(known.values()))["better"] == "higher" else -1

    def reach(cell: Any) -> list[float]:
        return sorted(sign * end for end in interval_ends(cell))

    best = max(known.values(), key=lambda cell: sign * cell["value"])
    return [at for at, cell in known.items() if reach(cell)[1] >= reach(best)[0]]
