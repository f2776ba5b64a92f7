"""Judges a paper's claims from their rows' intervals.

A claim selects exactly one row. The claim holds if the row's whole interval lies within the claimed
bounds, fails if the whole interval lies outside them, and is otherwise inconclusive. A claim that
selects no row, or several, is an error in the config.

"Verdict" has two senses here. A Judgement's verdict is one of the four constants below. A row may
have a verdict of its own, such as `faster`, which a claim can ask for in place of bounds.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchrig.core import formatting
from torchrig.core.errors import nearest
from torchrig.core.metrics import RANGE, SEEDS
from torchrig.core.record import FORECAST, UNDERCOUNTED, Record, Row, doubt, number
from torchrig.report.document import Table
from torchrig.report.results.records import Results, is_exactly, is_typed_as, label_names

HOLDS = "holds"
FAILS = "fails"
INCONCLUSIVE = "inconclusive"
ERROR = "error"
_UNCHECKED = ("unchecked_calls", "skipped_checks")  # the metrics that count what a compare left out


@dataclass(frozen=True)
class Judgement:
    """The verdict on one claim, with the texts that the report prints for it."""

    claim: Mapping[str, Any]
    verdict: str  # HOLDS, FAILS, INCONCLUSIVE or ERROR
    row: Row | None = None
    reason: str = ""
    divisor: float = 1.0  # from the row's own unit, in which the claim is stated, to `unit`
    unit: str = ""  # that of the row's column in the experiment's table

    @property
    def test(self) -> str:
        """What the claim asks of its row, as in `at least 1.5 x`."""
        claim = self.claim
        if claim.get("verdict"):
            return " or ".join(claim["verdict"])
        if claim.get("value") is not None:
            return f"within {100 * claim['tolerance']:g}% of {self._bound(claim['value'])}"
        ends = {"at least": claim.get("min"), "at most": claim.get("max")}
        bounds = [f"{word} {self._bound(end)}" for word, end in ends.items() if end is not None]
        return " and ".join(bounds)

    def _bound(self, value: float) -> str:
        value /= self.divisor
        digits = formatting.plain(value) if 1e5 <= abs(value) < math.inf else f"{value:,.6g}"
        return f"{digits} {self.unit}".strip()

    @property
    def warning(self) -> str:
        """A warning if the tolerance is 100% or more, which only stored results can have.

        A new run refuses such a tolerance.
        """
        tolerance = self.claim.get("tolerance") or 0
        if tolerance < 1:
            return ""
        return (
            f"Claim {self.claim['name']!r} has `tolerance: {tolerance:g}`, which allows"
            f" {100 * tolerance:g}% either way. For {tolerance:g}%, write {tolerance / 100:g}."
        )

    @property
    def subject(self) -> str:
        labels = formatting.label_text(self.claim.get("labels", {}))
        subject = f"{self.claim['experiment']}: {self.claim['metric']}"
        return f"{subject} ({labels})" if labels else subject

    @property
    def found(self) -> str:
        """The measured value as text, in the unit of its table."""
        measured = ""
        if self.row:
            measured = f"{formatting.cell(self.row, self.divisor)} {self.unit}".strip()
            measured += formatting.peak_phrase(self.row)
            if self.claim.get("verdict") and "verdict" in self.row:
                measured += f", which is {self.row['verdict']}"
        return "; ".join(text for text in (measured, self.reason) if text)

    @property
    def outcome(self) -> str:
        """The verdict, as it is printed."""
        is_forecast = self.row is not None and self.row.get("interval") == FORECAST
        return f"{self.verdict} by forecast" if is_forecast else self.verdict

    def __str__(self) -> str:
        name = self.claim["name"]
        text = f"Claim {name!r}: {self.outcome}. Wanted {self.test}; found {self.found}."
        return f"{text} Warning: {self.warning}" if self.warning else text


def judge_all(results: Results) -> list[Judgement]:
    return [judge(claim, results) for claim in results.claims]


def errors(judgements: Sequence[Judgement]) -> list[str]:
    """Describes the claims that are mistakes in the config."""
    return [str(judgement) for judgement in judgements if judgement.verdict == ERROR]


def judge(claim: Mapping[str, Any], results: Results) -> Judgement:
    """Finds the claim's one row in the results, and judges the claim by it."""
    entry_rows = [(record, row) for _, record, row in results.rows(claim["experiment"])]
    selected = _select(claim, entry_rows)
    if not selected:
        for record in results.entries().get(claim["experiment"], {}).values():
            if record["status"] != "ok":
                reason = f"no row, as the experiment {_status_text(record)}"
                return Judgement(claim, INCONCLUSIVE, reason=reason)

    rows = [row for _, row in entry_rows]
    if len(selected) != 1:
        reason = _why_not_one(claim, rows, selected=[row for _, row in selected])
        return Judgement(claim, ERROR, reason=reason)

    record, row = selected[0]
    divisor, unit = formatting.scale_of([other for other in rows if _share_column(row, other)])
    judgement = _judge_row(claim, record, row)
    if judgement.verdict == HOLDS and _is_from_incomplete_diagnosis(record, row):
        judgement = Judgement(claim, INCONCLUSIVE, row, "the diagnosis is incomplete")
    return replace(judgement, divisor=divisor, unit=unit)


def _is_from_incomplete_diagnosis(record: Record, row: Row) -> bool:
    """Whether `row` is a result of an accuracy compare that could not check all of its model."""
    if row["metric"] in _UNCHECKED:
        return False
    model = row["labels"].get("model")
    return any(
        other["metric"] in _UNCHECKED and other["value"] and other["labels"].get("model") == model
        for other in record["rows"]
    )


def _select(claim: Mapping[str, Any], rows: list[tuple[Record, Row]]) -> list[tuple[Record, Row]]:
    """Keeps the rows with the claim's metric and labels. Each is paired with its job's record."""
    wanted = claim.get("labels", {})

    def matches(row: Row) -> bool:
        return row["metric"] == claim["metric"] and all(
            is_typed_as(row["labels"].get(name), value) for name, value in wanted.items()
        )

    alike = [(record, row) for record, row in rows if matches(row)]
    # `layer: 1` and `layer: "1"` may both be there.
    exact = [(record, row) for record, row in alike if is_exactly(row["labels"], wanted)]
    return exact or alike


def _share_column(row: Row, other: Row) -> bool:
    """Whether the experiment's tables print two rows in one column, and so in one unit."""
    same_quantity = row["metric"] == other["metric"] and row["unit"] == other["unit"]
    return same_quantity and row["labels"].keys() == other["labels"].keys()


def _judge_row(claim: Mapping[str, Any], record: Record, row: Row) -> Judgement:
    if record["status"] != "ok":
        return Judgement(claim, INCONCLUSIVE, row, f"the experiment {_status_text(record)}")
    warning = doubt(row)
    if warning:
        return Judgement(claim, INCONCLUSIVE, row, warning)
    if claim.get("verdict"):
        return _judge_verdict(claim, row)

    value = number(row)
    if math.isnan(value):
        return Judgement(claim, FAILS, row)
    needs_interval = row.get("samples") or row.get("interval") == SEEDS
    if needs_interval and row["low"] is None:
        reason = "one sample gives no interval"
        if row.get("interval") == RANGE:  # the row's warning says why it has no range
            reason = row["warnings"][0]
        return Judgement(claim, INCONCLUSIVE, row, reason)

    low, high = (value if end is None else end for end in (row.get("low"), row.get("high")))
    if doubt(row, (UNDERCOUNTED,)):
        high = math.inf  # the true value is higher, by an unknown amount
    least, most = _claimed_bounds(claim)
    if least <= low and high <= most:
        verdict = HOLDS
    elif high < least or low > most:
        verdict = FAILS
    else:
        verdict = INCONCLUSIVE
    caveat = "this is a forecast, not a measurement" if row.get("interval") == FORECAST else ""
    return Judgement(claim, verdict, row, caveat)


def _judge_verdict(claim: Mapping[str, Any], row: Row) -> Judgement:
    """Judges a claim that lists the verdicts which its row may have."""
    if "verdict" not in row:
        return Judgement(claim, ERROR, row, "that row has no verdict, so give `min` or `max`")
    if row["verdict"] in claim["verdict"]:
        return Judgement(claim, HOLDS, row)
    is_open = row["verdict"] in ("undecided", INCONCLUSIVE)
    return Judgement(claim, INCONCLUSIVE if is_open else FAILS, row)


def table(judgements: Sequence[Judgement]) -> Table:
    body = []
    for judgement in judgements:
        name = judgement.claim["name"]
        body.append([name, judgement.outcome, judgement.subject, judgement.test, judgement.found])
    columns = ["Claim", "Verdict", "Row", "Wanted", "Found"]
    return Table("Claims", columns, body, labels=len(columns), shown=True)


def _claimed_bounds(claim: Mapping[str, Any]) -> tuple[float, float]:
    if claim.get("value") is not None:
        margin = abs(claim["value"]) * claim["tolerance"]
        return claim["value"] - margin, claim["value"] + margin
    least = -math.inf if claim.get("min") is None else claim["min"]
    most = math.inf if claim.get("max") is None else claim["max"]
    return least, most


def _status_text(record: Record) -> str:
    return {"failed": "failed a check", "skipped": "was skipped"}.get(record["status"], "crashed")


def _why_not_one(claim: Mapping[str, Any], rows: list[Row], selected: list[Row]) -> str:
    """Explains why a claim selected none of its experiment's `rows`, or several."""
    metric_rows = [row for row in rows if row["metric"] == claim["metric"]]
    if not metric_rows:
        hint = nearest(claim["metric"], {row["metric"] for row in rows})
        return f"no row with that metric. {hint}".rstrip(". ")
    if not selected:
        examples = [formatting.label_text(row["labels"]) or "none" for row in metric_rows[:4]]
        return f"no row with those labels. Rows have labels such as {'; '.join(examples)}"

    varied = []
    for name in label_names(selected):
        if len({row["labels"].get(name) for row in selected}) > 1:
            varied.append(name)
    return (
        f"{len(selected)} rows, where a claim needs one. Add labels: they differ in"
        f" {', '.join(varied)}"
    )
