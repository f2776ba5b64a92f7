"""Tables of any experiment's rows, checks and recorded tables, and their CSV files.

A row is one number in a record, so what runs across a table is called a line here.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from torchrig.core import formatting
from torchrig.core.record import DOUBTS, FORECAST, Check, Row, number
from torchrig.report import headers
from torchrig.report.document import Table
from torchrig.report.headers import Headers, words
from torchrig.report.results import frames
from torchrig.report.results.records import (
    Results,
    device_label,
    distinct,
    is_forecast,
    with_distinct_labels,
)

METRICS_PER_TABLE = 3  # with intervals, more would not fit a page
_FIELDS = ("value", "low", "high")
# Fields that say how a row was measured, with their headers. Each gets a column if any row has it.
_CONDITIONS = {
    "resources": "resources",
    "tf32": "TF32",
    "peak": "which peak",
    "subject": "subject",
    "per": "ratio for each",
}
_SUMMARY_COLUMNS = (
    *("experiment", "status", "device", "metric", "labels"),
    *("value", "low", "high", "unit", "samples", "warnings"),
)
# A printed number, with its interval and marks. It may start with a sign, and is no formula.
_NUMBER = re.compile(
    r"[-+]?[\d,]*\.?\d+(e[-+]?\d+)?( \[[-\d.,e ]+\])?"
    rf"( \(({'|'.join(DOUBTS)}|, )+\))?|-inf"
)


def without_label(row: Row, name: str) -> Row:
    """Returns a copy of the row without the label, to share a line with rows that never had it."""
    row = row.copy()
    row["labels"] = {label: value for label, value in row["labels"].items() if label != name}
    return row


def pivot(
    title: str, rows: Sequence[Row], *, shown: bool = False, spelling: Headers = headers.CURRENT
) -> Table:
    """Builds a table with a line for each set of labels, and a column for each metric."""
    frame = frames.rows_frame(rows)
    labels = frames.label_texts(rows)
    metric_frames = [group for _, group in frame.groupby(["metric", "unit"], sort=False)]

    # At first each row has a line to itself, which is empty in the other metrics' columns.
    header_texts = _headers(list(labels.columns), metric_frames, spelling)
    columns = [_metric_column(metric_frame) for metric_frame in metric_frames]
    for field, header in _CONDITIONS.items():
        if any(field in row for row in rows):
            columns.append(pd.Series([row.get(field, "") for row in rows]))
            header_texts.append(spelling.label(header))
    cells = pd.concat(columns, axis=1).reindex(frame.index).fillna("")

    # Then the rows that share a line are merged, and each column keeps the cell that is filled.
    line_numbers = _line_numbers(frame, labels)
    label_cells = labels.groupby(line_numbers).first()
    value_cells = cells.groupby(line_numbers).agg(_longest)
    body = pd.concat([label_cells, value_cells], axis=1).to_numpy().tolist()

    # The CSV file also gets each metric's unrounded numbers, by column and then by line.
    label_count = len(labels.columns)
    numbers = {}
    for column, metric_frame in enumerate(metric_frames, start=label_count):
        metric_rows = frames.rows_of(metric_frame)
        divisor, _ = formatting.scale_of(metric_rows)
        row_by_line = dict(zip(line_numbers[metric_frame.index], metric_rows, strict=True))
        numbers[column] = [in_unit(row_by_line.get(line), divisor) for line in range(len(body))]
    return Table(title, header_texts, body, labels=label_count, shown=shown, numbers=numbers)


def _line_numbers(frame: pd.DataFrame, labels: pd.DataFrame) -> pd.Series:
    """Returns the table's line for each row. Rows with the same labels share a line.

    Two rows that also have the same metric get a line each, so that neither is lost.
    """
    keys = [labels[name] for name in labels]
    repeat = frame.groupby([*keys, frame["metric"], frame["unit"]], sort=False).cumcount()
    return frame.groupby([*keys, repeat], sort=False).ngroup()


def in_unit(row: formatting.Measurement | None, divisor: float) -> Any:
    """Returns a row's value and bounds in its column's unit, unrounded, or None for no row."""
    if row is None:
        return None
    value = number(row)
    numbers: dict[str, Any] = {"value": value if divisor == 1 else value / divisor}
    for end in ("low", "high"):
        numbers[end] = None if row.get(end) is None else row[end] / divisor
    return numbers


def _headers(labels: list[str], metric_frames: list[pd.DataFrame], spelling: Headers) -> list[str]:
    """Returns the headers of the labels' columns and then of the metrics'.

    Columns whose headers would be equal, such as `step` and `step_s`, keep their literal names.
    """

    def spell(speller: Headers) -> list[str]:
        texts = [speller.label(name) for name in labels]
        for rows in map(frames.rows_of, metric_frames):
            _, unit = formatting.scale_of(rows)
            texts.append(speller.with_unit(speller.metric(rows[0]["metric"]), unit))
        return texts

    texts = spell(spelling)
    pairs = zip(texts, spell(headers.OLD), strict=True)
    return [text if texts.count(text) == 1 else literal for text, literal in pairs]


def _metric_column(metric_frame: pd.DataFrame) -> pd.Series:
    rows = frames.rows_of(metric_frame)
    divisor, _ = formatting.scale_of(rows)
    cells = [f"{formatting.cell(row, divisor)} {row.get('verdict', '')}".rstrip() for row in rows]
    return pd.Series(cells, index=metric_frame.index)


def _longest(texts: pd.Series) -> str:
    return str(max(texts, key=len))


def tabulate_rows(
    rows: Sequence[Row], *, shown: bool = False, spelling: Headers = headers.CURRENT
) -> list[Table]:
    """Puts all rows into tables. Metrics share a table only if they have the same labels."""
    frame = frames.rows_frame(with_distinct_labels(rows))
    label_sets = pd.Series([frozenset(row["labels"]) for row in rows], dtype=object)

    tables = []
    for _, group in frame.groupby(label_sets, sort=False):
        all_metrics = list(group["metric"].unique())
        labels = list(frames.rows_of(group)[0]["labels"])
        for start in range(0, len(all_metrics), METRICS_PER_TABLE):
            metrics = all_metrics[start : start + METRICS_PER_TABLE]
            title = headers.capitalized(_subject(metrics, labels, headers.phrase))
            table_rows = frames.rows_of(group[group["metric"].isin(metrics)])
            table = pivot(title, table_rows, shown=shown, spelling=spelling)
            # Papers cite a table by its file's name, so that does not follow the title's spelling.
            tables.append(replace(table, name=_subject(metrics, labels, words)))
    return tables


def _subject(metrics: list[str], labels: list[str], spell: Callable[[str], str]) -> str:
    """Says what a table shows, as in `time, throughput, by model, batch`."""
    subject = ", ".join(map(spell, metrics))
    if labels:
        subject += f", by {', '.join(map(spell, labels))}"
    return subject


def tabulate_checks(checks: Sequence[Check]) -> Table:
    """Builds the table of checks. Those that failed come first, and unfold the table."""
    body = [
        [
            check["name"],
            formatting.label_text(check["labels"]),
            _outcome(check),
            _worst_place(check),
            "NaN" if check["error"] is None else formatting.plain(check["error"], 2),
            formatting.plain(check.get("tolerance"), 2),
        ]
        for check in sorted(checks, key=lambda check: check["passed"])
    ]
    columns = ["Check", "Labels", "Outcome", "Worst", "Error", "Tolerance"]
    any_failed = not all(check["passed"] for check in checks)
    return Table(f"Checks: {tally(checks)}", columns, body, labels=4, shown=any_failed)


def _outcome(check: Check) -> str:
    if check.get("control"):
        return "control caught" if check["passed"] else "CONTROL MISSED"
    return "passed" if check["passed"] else "FAILED"


def _worst_place(check: Check) -> str:
    if check["error"] == 0:
        return ""
    rank = f"on rank {check['rank']}" if "rank" in check else ""
    return f"{check.get('tensor', '')} {rank}".strip()


def tally(checks: Sequence[Check]) -> str:
    """Counts the outcomes, as in `5 of 6 passed, 2 of 2 controls caught`."""
    passed = [check["passed"] for check in checks if not check.get("control")]
    caught = [check["passed"] for check in checks if check.get("control")]
    counts = []
    if passed:
        counts.append(f"{sum(passed)} of {len(passed)} passed")
    if caught:
        counts.append(f"{sum(caught)} of {len(caught)} controls caught")
    return ", ".join(counts) or "none"


def tabulate_facts(title: str, rows: Sequence[Mapping[str, Any]], *, shown: bool = False) -> Table:
    """Lays out a recorded table. A column whose name ends in _s or _bytes gets a suitable unit."""
    header_texts = []
    columns = []
    label_count = 0  # the columns up to the last one with text name a line
    for name in distinct(name for row in rows for name in row):
        cells = [row.get(name, "") for row in rows]
        header = headers.title(name)
        base_unit = _unit_in_name(name)
        if base_unit and all(isinstance(cell, int | float) for cell in cells):
            divisor, unit = formatting.scale(base_unit, cells)
            cells = [cell / divisor for cell in cells]
            header = headers.with_unit(header, unit)

        header_texts.append(header)
        columns.append([formatting.plain(cell) for cell in cells])
        if any(isinstance(row.get(name), str) for row in rows):
            label_count = len(columns)

    body = [list(line) for line in zip(*columns, strict=True)]
    return Table(title, header_texts, body, labels=label_count, shown=shown)


def _unit_in_name(name: str) -> str | None:
    if name.endswith("_s") and not name.endswith("_per_s"):
        return "s"
    return "B" if name.endswith("_bytes") else None


def as_csv(lines: Iterable[Sequence[Any]]) -> str:
    """Writes CSV. Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def safe(cell: Any) -> Any:
        risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return "'" + cell if risky and not _NUMBER.fullmatch(cell) else cell

    text = io.StringIO()
    writer = csv.writer(text)
    for line in lines:
        writer.writerow([safe(cell) for cell in line])
    return text.getvalue()


def table_csv(table: Table) -> str:
    """Writes a table's printed cells, followed by the unrounded values and bounds."""
    header = list(table.columns)
    lines: list[list[Any]] = [list(line) for line in table.rows]
    for column, measurements in table.numbers.items():
        header += [f"{table.columns[column]} {field}" for field in _FIELDS]
        for line, measurement in zip(lines, measurements, strict=True):
            line += [measurement[field] if measurement else None for field in _FIELDS]
    return as_csv([header, *lines])


def summary_csv(results: Results) -> str:
    """Writes every number, unrounded.

    Archives are verified against this, and those of early releases have no column of warnings.
    """
    lines: list[Sequence[Any]] = [_SUMMARY_COLUMNS]
    for entry, record, row in results.rows():
        label = device_label(record)
        device = row["labels"][label] if label else record["environment"].get("device")
        if is_forecast(record):
            device = FORECAST
        labels = json.dumps(row["labels"], ensure_ascii=False)
        subject = [entry, record["status"], device, row["metric"], labels]
        numbers = [row.get("non_finite", row["value"]), row.get("low"), row.get("high")]
        sample_count = len(row.get("samples", []))
        lines.append([*subject, *numbers, row["unit"], sample_count, frames.warnings_text(row)])
    if results.by_early_rules:
        lines = [line[:-1] for line in lines]  # without the warnings
    return as_csv(lines)
