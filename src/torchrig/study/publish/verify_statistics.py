"""Checks that each interval, verdict and check in the records follows from the raw numbers."""

import math
from collections.abc import Iterator
from typing import Any

from torchrig.core import formatting, metrics
from torchrig.core.record import FORECAST, Row
from torchrig.report.results.records import Results


def disagreements(results: Results) -> Iterator[str]:
    """Yield a line for each row, check or status that does not follow from its raw numbers."""
    for key, record in results.records.items():
        for row in record["rows"]:
            if not _follows_from_samples(row):
                yield (
                    f"Does not follow from its samples: {key}: {row['metric']}"
                    f" ({formatting.label_text(row['labels'])})"
                )
        for check in record["checks"]:
            within = check["error"] is not None and check["error"] <= check["tolerance"]
            should_pass = within != check["control"]  # a control passes if it is caught
            if check["passed"] != should_pass:
                yield f"Does not follow from its error: {key}: check {check['name']!r}"
        if record["status"] == "ok" and not all(check["passed"] for check in record["checks"]):
            yield f"{key} is marked ok, with a check that did not pass."


def _follows_from_samples(row: Row) -> bool:
    """Say whether the row's value, interval and verdict are those that its samples give.

    A forecast has an interval and no samples. Any other row without samples has no interval.
    """
    if row.get("interval") == FORECAST:
        return not row.get("samples") and row["low"] <= row["value"] <= row["high"]
    if not row.get("samples"):
        return row.get("low") is None and row.get("high") is None

    discrete = row.get("interval") == metrics.RANGE
    recomputed = metrics.summarize(row["samples"], row.get("runs"), discrete=discrete)
    # `floor` marks an interval that was cut off at 0, since its quantity cannot be negative.
    if row.get("floor") == 0 and min(row["samples"]) >= 0:
        recomputed["low"] = max(recomputed["low"], 0.0)
    tolerance = 1e-12 * max(map(abs, row["samples"]))

    def is_same(a: Any, b: Any) -> bool:
        if a is None or b is None:
            return a is b
        return math.isclose(a, b, abs_tol=tolerance)

    same_numbers = all(is_same(recomputed[key], row.get(key)) for key in ("value", "low", "high"))
    verdict = metrics.verdict({**row, **recomputed})
    return same_numbers and row.get("verdict", verdict) == verdict
