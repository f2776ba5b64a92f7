"""Judges a paper's claims from their rows' intervals."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchrig.core import formatting
from torchrig.core.errors import nearest
from torchrig.core.metrics import RANGE, SEEDS
from torchrig.core.record import FORECAST, Row, doubt, number
from torchrig.report.document import Table
from torchrig.report.results.records import Results, distinct, is_exactly, is_typed_as

HOLDS, FAILS, INCONCLUSIVE, ERROR = "holds", "fails", "inconclusive", "error"


@dataclass(frozen=True)
class Judgement:
    claim: Mapping[str, Any]
    verdict: str
    row: Row | None = None
    reason: str = ""
    divisor: float = 1.0  # from the row's own unit, in which the claim is stated, to `unit`
    unit: str = ""  # that of the row's column in the experiment's table

    @property
    def test(self) -> str:
        claim = self.claim
        if claim.get("verdict"):
            return " or ".join(claim["verdict"])
        if claim.get("value") is not None:
            return f"within {100 * claim['tolerance']:g}% of {self._bound(claim['value'])}"
        ends = {"at least": claim.get("min"), "at most": claim.get("max")}
        given = [f"{word} {self._bound(end)}" for word, end in ends.items() if end is not None]
        return " and ".join(given)

    def _bound(self, value: float) -> str:
        value /= self.divisor
        digits = formatting.plain(value) if 1e5 <= abs(value) < math.inf else f"{value:,.6g}"
        return f"{digits} {self.unit}".strip()

    @property
    def warning(self) -> str:
        """A warning of a tolerance that was probably meant as a percentage."""
        if (tolerance := self.claim.get("tolerance") or 0) < 1:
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
            measured += formatting.of_peak(self.row)
            if self.claim.get("verdict") and "verdict" in self.row:
                measured += f", which is {self.row['verdict']}"
        return "; ".join(filter(None, [measured, self.reason]))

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


def judge(claim: Mapping[str, Any], results: Results) -> Judgement:
    jobs = results.entries().get(claim["experiment"], {}).values()
    own = [(found, row) for _, found, row in results.rows(claim["experiment"])]
    named = [(found, row) for found, row in own if row["metric"] == claim["metric"]]
    wanted = claim.get("labels", {})
    picked = [
        (f, r)
        for f, r in named
        if all(is_typed_as(r["labels"].get(k), v) for k, v in wanted.items())
    ]
    if len(picked) > 1:  # `layer: 1` and `layer: "1"` may both be there
        exact = [pair for pair in picked if is_exactly(pair[1]["labels"], wanted)]
        picked = exact or picked
    if not picked and (absent := [job for job in jobs if job["status"] != "ok"]):
        return Judgement(
            claim, INCONCLUSIVE, reason=f"no row, as the experiment {_status_text(absent[0])}"
        )
    if len(picked) != 1:
        reason = _why_not_one(
            claim, [r for _, r in own], [r for _, r in named], [r for _, r in picked]
        )
        return Judgement(claim, ERROR, reason=reason)
    found, row = picked[0]
    column = [
        other
        for _, other in named
        if other["unit"] == row["unit"] and other["labels"].keys() == row["labels"].keys()
    ]
    divisor, unit = formatting.scale_of(column)
    return replace(_judge_row(claim, found, row), divisor=divisor, unit=unit)


def _judge_row(claim: Mapping[str, Any], found: Mapping[str, Any], row: Row) -> Judgement:
    if found["status"] != "ok":
        return Judgement(claim, INCONCLUSIVE, row, f"the experiment {_status_text(found)}")
    if warning := doubt(row):
        return Judgement(claim, INCONCLUSIVE, row, warning)
    if claim.get("verdict"):
        return _judge_verdict(claim, row)
    if math.isnan(value := number(row)):
        return Judgement(claim, FAILS, row)
    if (row.get("samples") or row.get("interval") == SEEDS) and row["low"] is None:
        reason = "one sample gives no interval"
        if row.get("interval") == RANGE:
            reason = row["warnings"][0]
        return Judgement(claim, INCONCLUSIVE, row, reason)
    low, high = (value if end is None else end for end in (row.get("low"), row.get("high")))
    least, most = _bounds(claim)
    basis = "this is a forecast, not a measurement" if row.get("interval") == FORECAST else ""
    if least <= low and high <= most:
        return Judgement(claim, HOLDS, row, basis)
    return Judgement(claim, FAILS if high < least or low > most else INCONCLUSIVE, row, basis)


def _judge_verdict(claim: Mapping[str, Any], row: Row) -> Judgement:
    if "verdict" not in row:
        return Judgement(claim, ERROR, row, "that row has no verdict, so give `min` or `max`")
    if row["verdict"] in claim["verdict"]:
        return Judgement(claim, HOLDS, row)
    is_open = row["verdict"] in ("undecided", INCONCLUSIVE)
    return Judgement(claim, INCONCLUSIVE if is_open else FAILS, row)


def table(judgements: Sequence[Judgement]) -> Table:
    body = [[j.claim["name"], j.outcome, j.subject, j.test, j.found] for j in judgements]
    return Table("Claims", ["Claim", "Verdict", "Row", "Wanted", "Found"], body, 5, shown=True)


def _bounds(claim: Mapping[str, Any]) -> tuple[float, float]:
    if (value := claim.get("value")) is not None:
        return value - abs(value) * claim["tolerance"], value + abs(value) * claim["tolerance"]
    least, most = claim.get("min"), claim.get("max")
    return -math.inf if least is None else least, math.inf if most is None else most


def _status_text(found: Mapping[str, Any]) -> str:
    return {"failed": "failed a check", "skipped": "was skipped"}.get(found["status"], "crashed")


def _why_not_one(
    claim: Mapping[str, Any], own: list[Row], named: list[Row], picked: list[Row]
) -> str:
    if not named:
        hint = nearest(claim["metric"], {row["metric"] for row in own})
        return f"no row with that metric. {hint}".rstrip(". ")
    if not picked:
        examples = "; ".join(formatting.label_text(row["labels"]) or "none" for row in named[:4])
        return f"no row with those labels. Rows have labels such as {examples}"
    names = distinct(name for row in picked for name in row["labels"])
    varied = [name for name in names if len({row["labels"].get(name) for row in picked}) > 1]
    return (
        f"{len(picked)} rows, where a claim needs one. Add labels: they differ in"
        f" {', '.join(varied)}"
    )
