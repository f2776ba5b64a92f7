"""Tables of any experiment's rows, checks and recorded tables, and their CSV files."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from torchrig.core import formatting
from torchrig.core.record import FORECAST, Check, Row, number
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
# A row's fields that get a column.
_CONDITIONS = {"resources": "resources", "tf32": "TF32", "peak": "which peak", "subject": "subject"}
_UNITS = {"_s": "s", "_bytes": "B"}
_NUMBER = re.compile(
    r"[-+]?[\d,]*\.?\d+(e[-+]?\d+)?( \[[-\d.,e ]+\])?"
    r"( \((busy|impossible|undercounted|, )+\))?|-inf"
)


def without_label(row: Row, name: str) -> Row:
    """Returns a copy without the label, which then shares a table's line with rows that lack it."""
    row = row.copy()
    row["labels"] = {label: value for label, value in row["labels"].items() if label != name}
    return row


def pivot(
    title: str, rows: Sequence[Row], *, shown: bool = False, spelling: Headers = headers.CURRENT
) -> Table:
    """Builds a table with a line for each set of labels, and a column for each metric."""
    frame, labels = frames.of_rows(rows), frames.label_texts(rows)
    by_metric = [own for _, own in frame.groupby(["metric", "unit"], sort=False)]
    heads = _headers(list(labels.columns), by_metric, spelling)
    columns = [_metric_column(own) for own in by_metric]
    for key, head in _CONDITIONS.items():
        if any(key in row for row in rows):
            columns.append(pd.Series([row.get(key, "") for row in rows]))
            heads.append(spelling.label(head))
    # Two rows with the same metric and labels get a line each, so that neither is lost.
    keys = [labels[name] for name in labels]
    repeat = frame.groupby([*keys, frame["metric"], frame["unit"]], sort=False).cumcount()
    line = frame.groupby([*keys, repeat], sort=False).ngroup()
    cells = pd.concat(columns, axis=1).reindex(frame.index).fillna("")
    body = [labels.groupby(line).first(), cells.groupby(line).agg(_longest)]
    plain = {}
    for column, own in enumerate(by_metric, len(keys)):
        divisor = formatting.scale_of(frames.rows_of(own))[0]
        by_line = dict(zip(line[own.index], frames.rows_of(own), strict=True))
        plain[column] = [
            by_line.get(at) and in_unit(by_line[at], divisor) for at in range(line.max() + 1)
        ]
    return Table(title, heads, pd.concat(body, axis=1).to_numpy().tolist(), len(keys), shown, plain)


def in_unit(row: formatting.Measurement, divisor: float) -> Any:
    """Returns a row's value and bounds in its column's unit, unrounded."""
    ends = {end: None if row.get(end) is None else row[end] / divisor for end in ("low", "high")}
    value = number(row)
    return {"value": value if divisor == 1 else value / divisor, **ends}


def _headers(labels: list[str], by_metric: list[pd.DataFrame], spelling: Headers) -> list[str]:
    """Columns whose headers would be equal, such as `step` and `step_s`, keep their own names."""

    def spelled(how: Headers) -> list[str]:
        heads = [how.label(name) for name in labels]
        for rows in map(frames.rows_of, by_metric):
            heads.append(how.with_unit(how.metric(rows[0]["metric"]), formatting.scale_of(rows)[1]))
        return heads

    heads = spelled(spelling)
    pairs = zip(heads, spelled(headers.OLD), strict=True)
    return [head if heads.count(head) == 1 else literal for head, literal in pairs]


def _metric_column(own: pd.DataFrame) -> pd.Series:
    rows = frames.rows_of(own)
    divisor = formatting.scale_of(rows)[0]
    cells = [f"{formatting.cell(row, divisor)} {row.get('verdict', '')}".rstrip() for row in rows]
    return pd.Series(cells, index=own.index)


def _longest(texts: pd.Series) -> str:
    return str(max(texts, key=len))


def of_rows(
    rows: Sequence[Row], *, shown: bool = False, spelling: Headers = headers.CURRENT
) -> list[Table]:
    """Puts all rows into tables. Metrics share a table only if they have the same labels."""
    frame, tables = frames.of_rows(with_distinct_labels(rows)), []
    label_sets = pd.Series([frozenset(row["labels"]) for row in rows], dtype=object)
    for _, group in frame.groupby(label_sets, sort=False):
        metrics, names = list(group["metric"].unique()), frames.rows_of(group)[0]["labels"]
        for start in range(0, len(metrics), METRICS_PER_TABLE):
            own = metrics[start : start + METRICS_PER_TABLE]
            title = headers.capitalized(_subject(own, names, headers.phrase))
            chosen = frames.rows_of(group[group["metric"].isin(own)])
            table = pivot(title, chosen, shown=shown, spelling=spelling)
            # Papers cite a table by its file's name, so that does not follow the title's spelling.
            tables.append(replace(table, name=_subject(own, names, words)))
    return tables


def _subject(metrics: list[str], labels: Iterable[str], spell: Callable[[str], str]) -> str:
    by = ", ".join(map(spell, labels))
    return ", ".join(map(spell, metrics)) + (f", by {by}" if labels else "")


def of_checks(checks: Sequence[Check]) -> Table:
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
    return Table(f"Checks: {tally(checks)}", columns, body, 4, not all(c["passed"] for c in checks))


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
    said = []
    for control, verb in ((False, "passed"), (True, "controls caught")):
        if own := [check["passed"] for check in checks if bool(check.get("control")) == control]:
            said.append(f"{sum(own)} of {len(own)} {verb}")
    return ", ".join(said) or "none"


def of_facts(title: str, rows: Sequence[Mapping[str, Any]], *, shown: bool = False) -> Table:
    """Lays out a recorded table. A column whose name ends in _s or _bytes gets a suitable unit."""
    names, heads, columns = distinct(name for row in rows for name in row), [], []
    for name in names:
        cells, head = [row.get(name, "") for row in rows], headers.title(name)
        suffix = next((suffix for suffix in _UNITS if name.endswith(suffix)), None)
        is_rate = name.endswith("_per_s")
        if suffix and not is_rate and all(isinstance(cell, int | float) for cell in cells):
            divisor, unit = formatting.scale(_UNITS[suffix], cells)
            cells, head = [cell / divisor for cell in cells], headers.with_unit(head, unit)
        heads.append(head)
        columns.append([formatting.plain(cell) for cell in cells])
    texts = [
        i + 1 for i, name in enumerate(names) if any(isinstance(r.get(name), str) for r in rows)
    ]
    return Table(
        title, heads, [*map(list, zip(*columns, strict=True))], max(texts, default=0), shown
    )


def as_csv(lines: Iterable[Sequence[Any]]) -> str:
    """Writes CSV. Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def safe(cell: Any) -> Any:
        risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return "'" + cell if risky and not _NUMBER.fullmatch(cell) else cell

    text = io.StringIO()
    csv.writer(text).writerows([safe(cell) for cell in line] for line in lines)
    return text.getvalue()


def table_csv(table: Table) -> str:
    """Writes a table's printed cells, followed by each measurement's value and bounds as plain
    numbers.
    """
    lines: list[list[Any]] = [list(line) for line in (table.columns, *table.rows)]
    for column, figures in table.numbers.items():
        lines[0] += [f"{table.columns[column]} {field}" for field in _FIELDS]
        for line, figure in zip(lines[1:], figures, strict=True):
            line += [figure and figure[field] for field in _FIELDS]
    return as_csv(lines)


def summary_csv(results: Results) -> str:
    """Writes every number, unrounded.

    Archives are verified against this, so its columns are fixed.
    """
    lines: list[list[Any]] = [
        [
            "experiment",
            "status",
            "device",
            "metric",
            "labels",
            "value",
            "low",
            "high",
            "unit",
            "samples",
        ]
    ]
    for name, found, row in results.rows():
        label = device_label(found)
        device = row["labels"][label] if label else found["environment"].get("device")
        if is_forecast(found):
            device = FORECAST
        labels = json.dumps(row["labels"], ensure_ascii=False)
        figures = [
            row.get("non_finite", row["value"]),
            row.get("low"),
            row.get("high"),
            row["unit"],
            len(row.get("samples", [])),
        ]
        lines.append([name, found["status"], device, row["metric"], labels, *figures])
    return as_csv(lines)
