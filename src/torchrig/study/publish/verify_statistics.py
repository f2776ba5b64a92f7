"""Checks that each interval, verdict and check in the records follows from the raw numbers."""

import math
from collections.abc import Iterator
from typing import Any

from torchrig.core import formatting, metrics
from torchrig.core.record import FORECAST, Row
from torchrig.report.results.records import Results


def disagreements(found: Results) -> Iterator[str]:
    for key, each in found.records.items():
        for row in each["rows"]:
            if not _follows(row):
                yield (
                    f"Does not follow from its samples: {key}: {row['metric']}"
                    f" ({formatting.label_text(row['labels'])})"
                )
        for check in each["checks"]:
            within = check["error"] is not None and check["error"] <= check["tolerance"]
            if check["passed"] != (within != check["control"]):
                yield f"Does not follow from its error: {key}: check {check['name']!r}"
        if each["status"] == "ok" and not all(check["passed"] for check in each["checks"]):
            yield f"{key} is marked ok, with a check that did not pass."


def _follows(row: Row) -> bool:
    if row.get("interval") == FORECAST:
        return not row.get("samples") and row["low"] <= row["value"] <= row["high"]
    if not row.get("samples"):
        return row.get("low") is None and row.get("high") is None
    discrete = row.get("interval") == metrics.RANGE
    again = metrics.summarize(row["samples"], row.get("runs"), discrete=discrete)
    size = max(map(abs, row["samples"]))
    pairs: list[tuple[Any, Any]] = [
        (again[name], row.get(name)) for name in ("value", "low", "high")
    ]
    same = all(
        a is b if a is None or b is None else math.isclose(a, b, abs_tol=1e-12 * size)
        for a, b in pairs
    )
    verdict = metrics.verdict({**row, **again})
    return same and row.get("verdict", verdict) == verdict
