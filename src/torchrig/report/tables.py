"""Rows, checks and an experiment's own tables, laid out with no knowledge of the experiment."""

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torchrig.record import Row
from torchrig.report import numbers
from torchrig.report.document import Table
from torchrig.results.records import Results, distinct

METRICS_PER_TABLE = 3  # with intervals, more would not fit a page
_UNITS = {"_s": "s", "_bytes": "B"}
_NUMBER = re.compile(r"[-+]?[\d,]*\.?\d+(e[-+]?\d+)?( \[[-\d.,e ]+\])?")


def words(name: str) -> str:
    return name.replace("_", " ")


def pivot(title: str, rows: Sequence[Row], *, shown: bool = False) -> Table:
    """A line for each set of labels, and a column for each metric."""
    names = distinct(name for row in rows for name in row["labels"])
    metrics = distinct((row["metric"], row["unit"]) for row in rows)
    scales = {
        (metric, unit): numbers.scale(unit, (r["value"] for r in rows if r["metric"] == metric))
        for metric, unit in metrics
    }
    lines: dict[tuple[str, ...], dict[Any, str]] = defaultdict(dict)
    for row in rows:
        line = lines[tuple(str(row["labels"].get(name, "")) for name in names)]
        key = (row["metric"], row["unit"])
        line[key] = numbers.cell(row, scales[key][0]) + (
            f" {row['verdict']}" if "verdict" in row else ""
        )
        if "resources" in row:
            line["resources"] = max(line.get("resources", ""), row["resources"], key=len)
    extra = ["resources"] if any("resources" in line for line in lines.values()) else []
    heads = [words(m) + (f" ({unit})" if (unit := scales[m, u][1]) else "") for m, u in metrics]
    body = [
        [*labels, *(line.get(key, "") for key in [*metrics, *extra])]
        for labels, line in lines.items()
    ]
    return Table(title, [*map(words, names), *heads, *extra], body, len(names), shown)


def of_rows(rows: Sequence[Row], *, shown: bool = False) -> list[Table]:
    """Every row, in tables whose metrics have the same labels."""
    groups: dict[frozenset[str], list[Row]] = defaultdict(list)
    for row in rows:
        groups[frozenset(row["labels"])].append(row)
    tables = []
    for group in groups.values():
        metrics = distinct(row["metric"] for row in group)
        for start in range(0, len(metrics), METRICS_PER_TABLE):
            own = metrics[start : start + METRICS_PER_TABLE]
            by = f", by {', '.join(map(words, group[0]['labels']))}" if group[0]["labels"] else ""
            title = ", ".join(map(words, own)) + by
            tables.append(pivot(title, [r for r in group if r["metric"] in own], shown=shown))
    return tables


def of_checks(checks: Sequence[Row]) -> Table:
    def outcome(check: Row) -> str:
        if check.get("control"):
            return "control caught" if check["passed"] else "CONTROL MISSED"
        return "passed" if check["passed"] else "FAILED"

    body = [
        [c["name"], numbers.label_text(c["labels"]), outcome(c)]
        + [
            "NaN" if c["error"] is None else numbers.plain(c["error"], 2),
            numbers.plain(c.get("tolerance"), 2),
        ]
        for c in sorted(checks, key=lambda check: check["passed"])
    ]
    columns = ["check", "labels", "outcome", "error", "tolerance"]
    return Table(f"Checks: {tally(checks)}", columns, body, 3, not all(c["passed"] for c in checks))


def tally(checks: Sequence[Row]) -> str:
    said = []
    for control, verb in ((False, "passed"), (True, "controls caught")):
        if own := [check["passed"] for check in checks if bool(check.get("control")) == control]:
            said.append(f"{sum(own)} of {len(own)} {verb}")
    return ", ".join(said) or "none"


def of_facts(title: str, rows: Sequence[Mapping[str, Any]], *, shown: bool = False) -> Table:
    """A column that ends in _s or _bytes gets a unit that suits it."""
    names, heads, columns = distinct(name for row in rows for name in row), [], []
    for name in names:
        cells, head = [row.get(name, "") for row in rows], words(name)
        suffix = next((suffix for suffix in _UNITS if name.endswith(suffix)), None)
        if suffix and all(isinstance(cell, int | float) for cell in cells):
            divisor, unit = numbers.scale(_UNITS[suffix], cells)
            cells, head = (
                [c / divisor for c in cells],
                f"{words(name.removesuffix(suffix))} ({unit})",
            )
        heads.append(head)
        columns.append([numbers.plain(cell) for cell in cells])
    texts = [
        i + 1 for i, name in enumerate(names) if any(isinstance(r.get(name), str) for r in rows)
    ]
    return Table(
        title, heads, [*map(list, zip(*columns, strict=True))], max(texts, default=0), shown
    )


def as_csv(lines: Iterable[Sequence[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def safe(cell: Any) -> Any:
        risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return "'" + cell if risky and not _NUMBER.fullmatch(cell) else cell

    text = io.StringIO()
    csv.writer(text).writerows([safe(cell) for cell in line] for line in lines)
    return text.getvalue()


def summary_csv(results: Results) -> str:
    """Every number, unrounded. Archives are verified against this, so its columns are fixed."""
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
        environment = found["environment"]
        on_two = len(environment.get("parts", [])) > 1
        device = row["labels"]["device"] if on_two else environment.get("device")
        labels = json.dumps(row["labels"], ensure_ascii=False)
        figures = [
            row["value"],
            row.get("low"),
            row.get("high"),
            row["unit"],
            len(row.get("samples", [])),
        ]
        lines.append([name, found["status"], device, row["metric"], labels, *figures])
    return as_csv(lines)
