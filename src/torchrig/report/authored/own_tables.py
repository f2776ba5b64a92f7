"""Lays out a table that the author specified under `tables`.

The table has a *line* for each combination of the labels that its specification lists as `rows`.
Each metric has a column for each combination of the labels in `columns`. In the code, a `Row` is
one measured number of a record, which fills one cell.
"""

from dataclasses import dataclass

from torchrig.core import formatting
from torchrig.core.record import Row, doubt
from torchrig.report.authored.selection import Point, RowSelector
from torchrig.report.document import Table
from torchrig.report.headers import in_a_sentence
from torchrig.report.pairs import Pairs
from torchrig.report.ranking import interval_ends
from torchrig.report.tables import row_tables

MISSING = "–"


@dataclass(frozen=True)
class _Column:
    """One column of numbers."""

    header: str
    group: str  # the upper header that it shares with its metric's other columns, if any
    cells: list[Row | None]  # one for each line
    divisor: float  # from the rows' unit to the one in the header


def table(name: str, selector: RowSelector) -> Table:
    """Builds the table that `selector.spec` describes."""
    spec = selector.spec
    line_labels = spec["rows"]
    axes = [*line_labels, *spec["columns"]]
    points_by_metric = {metric: selector.points(metric, axes) for metric in spec["metrics"]}

    # A point holds the values of the line's labels, and then those of the column's.
    lines: list[Point] = []
    rows: list[Row] = []
    for points in points_by_metric.values():
        lines += [point[: len(line_labels)] for point in points]
        rows += points.values()
    lines = selector.in_order(lines, line_labels)

    columns = []
    for metric, points in points_by_metric.items():
        columns += _metric_columns(selector, metric, points, lines)

    body = [list(map(selector.printed, line)) for line in lines]
    numbers = {}
    bold: set[tuple[int, int]] = set()
    for index, column in enumerate(columns, start=len(line_labels)):
        for texts, cell in zip(body, column.cells, strict=True):
            texts.append(_cell_text(cell, column.divisor, with_interval=spec["intervals"]))
        numbers[index] = [row_tables.in_unit(cell, column.divisor) for cell in column.cells]
        if spec["bold"]:
            bold |= {
                (line_index, index) for line_index in _bold_lines(column, lines, selector.pairs)
            }

    caption, page_caption = _captions(selector, rows, has_bold=bool(bold))
    return Table(
        title=caption,
        columns=[*map(selector.label_name, line_labels), *(column.header for column in columns)],
        rows=body,
        labels=len(line_labels),
        shown=True,
        numbers=numbers,
        bold=frozenset(bold),
        name=name,
        wide=spec["width"] == 2,
        groups=[""] * len(line_labels) + [column.group for column in columns],
        page_title=page_caption,
    )


def _metric_columns(
    selector: RowSelector, metric: str, points: dict[Point, Row], lines: list[Point]
) -> list[_Column]:
    """Returns the metric's columns: one for each combination of the `columns` labels, or one."""
    divisor, unit = formatting.scale_of(list(points.values()))
    title = selector.spelling.with_unit(selector.metric_name(metric), unit)
    column_labels = selector.spec["columns"]
    if not column_labels:
        cells = [points.get(line) for line in lines]
        return [_Column(header=title, group="", cells=cells, divisor=divisor)]

    group = f"{title} by {_join_labels(selector, column_labels)}"
    combinations = [point[-len(column_labels) :] for point in points]
    columns = []
    for values in selector.in_order(combinations, column_labels):
        header = ", ".join([group, *map(selector.printed, values)])
        cells = [points.get(line + values) for line in lines]
        columns.append(_Column(header=header, group=group, cells=cells, divisor=divisor))
    return columns


def _captions(selector: RowSelector, rows: list[Row], *, has_bold: bool) -> tuple[str, str]:
    """Returns the captions for the paper and for the page."""
    spec = selector.spec
    first_metric, *other_metrics = map(selector.metric_name, spec["metrics"])
    subject = ", ".join([first_metric, *map(in_a_sentence, other_metrics)])
    axes = [*spec["rows"], *spec["columns"]]
    if axes:
        subject += f" by {_join_labels(selector, axes)}"

    notes = []
    if spec["intervals"] and any(row.get("low") is not None for row in rows):
        notes.append("Brackets give 95% intervals, or the range of a count.")
    if has_bold:
        compared = _join_labels(selector, spec["rows"][-1:])  # lines compete on their last label
        notes.append(f"Bold is the best {compared}, and any that is not clearly behind it.")
    return selector.captions(subject, rows, notes)


def _join_labels(selector: RowSelector, labels: list[str]) -> str:
    return " and ".join(in_a_sentence(selector.label_name(label)) for label in labels)


def _cell_text(cell: Row | None, divisor: float, *, with_interval: bool) -> str:
    if cell is None:
        return MISSING
    text = formatting.cell(cell, divisor)
    if with_interval or " [" not in text:
        return text
    value = text[: text.index(" [")]
    marks = text[text.index("]") + 1 :]  # such as "(busy)"
    return value + marks


def _bold_lines(column: _Column, lines: list[Point], pairs: Pairs) -> list[int]:
    """Returns the indices of the lines whose cells are bold in this column.

    Lines compete with each other only if they differ in nothing but their last label.
    """
    competitors: dict[Point, dict[int, Row]] = {}
    for index, (line, cell) in enumerate(zip(lines, column.cells, strict=True)):
        if cell and cell["value"] is not None:
            competitors.setdefault(line[:-1], {})[index] = cell
    return [index for cells in competitors.values() for index in _best_cells(cells, pairs)]


def _best_cells(cells: dict[int, Row], pairs: Pairs) -> list[int]:
    """Returns the keys of the best cell and of those that are not clearly behind it.

    Two cells that have a paired ratio are judged by that, and any others by their intervals.
    No cell is best if it is alone, if the metric has no better direction, or if any cell has a
    warning that casts doubt on it, such as `busy`.
    """
    rows = list(cells.values())
    if len(rows) < 2 or any(doubt(row) or not row.get("better") for row in rows):
        return []
    sign = 1 if rows[0]["better"] == "higher" else -1

    def scores(row: Row) -> list[float]:
        """Returns the interval's ends, signed so that higher is better."""
        return [sign * end for end in interval_ends(row)]

    best = max(rows, key=lambda row: sign * row["value"])

    def is_behind(row: Row, rival: Row) -> bool:
        ratio = pairs.ratio(row, rival)
        if ratio:
            return ratio["verdict"] == "slower"
        return rival is best and max(scores(row)) < min(scores(best))

    return [key for key, row in cells.items() if not any(is_behind(row, rival) for rival in rows)]
