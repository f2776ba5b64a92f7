"""Compares two sets of results, row by row.

An interval covers only the noise within one run, and separate runs differ by more than that. So a
row counts as changed only if the difference exceeds both intervals plus an allowance for run-to-run
variation.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchrig.core import formatting, stats
from torchrig.core.record import Record, Row, doubt, row_key
from torchrig.report import headers
from torchrig.report.document import Document, Table
from torchrig.report.results.records import Results, distinct, labelled
from torchrig.report.tables import setup

SPREAD = 0.4
REPEATED_SPREAD = 0.1  # where both intervals already include the spread between processes
_EXACT_SPREAD = 0.01  # for counts and bytes, which allocators and buckets move a little
INCONCLUSIVE = "inconclusive"
WORSE, BETTER, CHANGED, SAME, UNJUDGED = (
    "regression",
    "improvement",
    "changed",
    "same",
    "not judged",
)


@dataclass(frozen=True)
class Change:
    job: str
    a: Row
    b: Row
    ratio: float | None
    verdict: str


@dataclass(frozen=True)
class Diff:
    changes: list[Change]
    outcomes: list[list[str]]  # job, what, A, B, verdict
    alone: list[list[str]]  # side, job, metric, labels, value
    environment: list[list[str]]  # fact, A, B

    @property
    def regressions(self) -> int:
        return [*(c.verdict for c in self.changes), *(line[-1] for line in self.outcomes)].count(
            WORSE
        )


def compare(a: Results, b: Results, spread: float | None = None) -> Diff:
    rows = [_keyed(side, "rows") for side in (a, b)]
    changes = [
        _judge(key[0], row, rows[1][key], spread) for key, row in rows[0].items() if key in rows[1]
    ]
    alone = [
        [side, job, row["metric"], formatting.label_text(row["labels"]), formatting.quantity(row)]
        for side, own, other in zip("AB", rows, rows[::-1], strict=True)
        for (job, key), row in own.items()
        if (job, key) not in other
    ]
    return Diff(changes, _outcomes(a, b), alone, environments(a, b))


def environments(a: Results, b: Results) -> list[list[str]]:
    """Lists how hardware, software and parameters differ, for the jobs that both sides ran."""
    found = []
    for key in (key for key in a.records if key in b.records):
        ours, theirs = (_facts(key, side.records[key]) for side in (a, b))
        if ours and theirs:
            found += [
                (f, ours.get(f, "none"), theirs.get(f, "none"))
                for f in ours | theirs
                if ours.get(f) != theirs.get(f)
            ]
    return [*map(list, distinct(found))]


def document(found: Diff, a: str, b: str, stale: Sequence[str] = ()) -> Document:
    """`stale` has a warning for each result that its study would now measure again."""
    counts = Counter(change.verdict for change in found.changes)
    tally = ", ".join(
        f"{counts[v]} {v}"
        for v in (WORSE, BETTER, CHANGED, INCONCLUSIVE, SAME, UNJUDGED)
        if counts[v]
    )
    lead = [
        f"A is {a}, and B is {b}.",
        f"{len(found.changes)} rows match: {tally}." if tally else "0 rows match.",
    ]
    lead.append(
        f"{len(found.alone)} are on one side only, and {len(found.outcomes)} checks or statuses"
        " changed."
    )
    if counts[INCONCLUSIVE]:
        lead.append(
            "An inconclusive row differs by more than its intervals, but no more than two runs can "
            "by chance, or was measured on a busy machine. To settle it, run both sides with "
            "`repeats: 5` when it is quiet, or give --spread if you know how far your runs differ."
        )
    if any("parameter" in fact or fact == "preset" for fact, _, _ in found.environment):
        lead.append(
            "The parameters differ, so rows with the same labels may not measure the same work."
        )

    def lines(verdicts: tuple[str, ...]) -> list[list[str]]:
        return [
            [
                c.job,
                headers.words(c.a["metric"]),
                formatting.label_text(c.a["labels"]),
                c.verdict,
            ]
            + [
                formatting.quantity(c.a),
                formatting.quantity(c.b),
                "" if c.ratio is None else formatting.plain(c.ratio),
            ]
            for verdict in verdicts
            for c in found.changes
            if c.verdict == verdict
        ]

    columns = ["Job", "Metric", "Labels", "Verdict", "A", "B", "B / A"]
    shown = [
        Table("Environment", ["Property", "A", "B"], found.environment, 3, True),
        Table(
            "Checks and statuses that changed",
            ["Job", "What", "A", "B", "Verdict"],
            found.outcomes,
            5,
            True,
        ),
        Table("Rows that changed", columns, lines((WORSE, BETTER, CHANGED)), 4, True),
        Table("Rows that may have changed", columns, lines((INCONCLUSIVE,)), 4, True),
        Table(
            "Rows on one side only",
            ["Side", "Job", "Metric", "Labels", "Value"],
            found.alone,
            4,
            True,
        ),
        Table("Rows that did not change, or were not judged", columns, lines((SAME, UNJUDGED)), 4),
    ]
    warnings = list(stale)
    if stale:
        warnings.append("The verdicts are about the stored results. Run the study to renew them.")
    tables = [table for table in shown if table.rows]
    return Document("torchrig diff", lead, [], tables, warnings=warnings)


def _keyed(results: Results, kind: str) -> dict[tuple[str, str], Any]:
    return {
        (job, row_key(item)): item
        for job, found in results.reported.items()
        for item in labelled(found, kind)
    }


def _judge(job: str, a: Row, b: Row, spread: float | None) -> Change:
    x, y = a["value"], b["value"]
    if a["unit"] != b["unit"] or None in (x, y):
        return Change(job, a, b, None, SAME if _stated(a) == _stated(b) else CHANGED)
    if formatting.of_peak(a) and formatting.of_peak(b) and a["peak"] != b["peak"]:
        return Change(job, a, b, None, UNJUDGED)  # shares of different peaks
    discrete = a["discrete"] and b["discrete"]
    if a["difference"] or b["difference"]:  # the two times are judged themselves
        return Change(job, a, b, None, UNJUDGED)
    if x * y <= 0 and a.get("samples") and not discrete:
        return Change(job, a, b, None, UNJUDGED)
    if x * y <= 0:
        return Change(job, a, b, None, SAME if x == y else _direction(a, b))
    arms = (_arm(a, up=y / x > 1), _arm(b, up=y / x < 1))
    if discrete:
        allowed = math.log1p(_EXACT_SPREAD) + sum(arms)
    else:
        usual = REPEATED_SPREAD if "runs" in a and "runs" in b else SPREAD
        allowed = math.hypot(math.log1p(usual if spread is None else spread), *arms)
    distance, too_small = abs(math.log(y / x)), math.log1p(stats.SAME_WITHIN)
    if distance > too_small and (doubt(a) or doubt(b)):
        return Change(job, a, b, y / x, INCONCLUSIVE)
    if distance > max(allowed, too_small):
        return Change(job, a, b, y / x, _direction(a, b))
    intervals_apart = not discrete and distance > max(sum(arms), too_small)
    return Change(job, a, b, y / x, INCONCLUSIVE if intervals_apart else SAME)


def _stated(row: Row) -> tuple[Any, ...]:
    return row["value"], row.get("non_finite"), row["unit"]


def _arm(row: Row, *, up: bool) -> float:
    """Returns the log-scale distance from the value to the bound that faces the other value."""
    end = row.get("high") if up == (row["value"] > 0) else row.get("low")
    if end is None:
        return 0.0
    return abs(math.log(end / row["value"])) if end * row["value"] > 0 else math.inf


def _direction(a: Row, b: Row) -> str:
    better = b["better"] or a["better"]
    if better is None:
        return CHANGED
    went = "higher" if b["value"] > a["value"] else "lower"
    return BETTER if went == better else WORSE


def _outcomes(a: Results, b: Results) -> list[list[str]]:
    lines = []
    for job in a.records | b.records:
        was, now = (side.records.get(job, {}).get("status", "absent") for side in (a, b))
        if was != now:
            lines.append([job, "status", was, now, _status_change(was, now)])
    before, after = _keyed(a, "checks"), _keyed(b, "checks")
    for key, check in after.items():
        if key in before and before[key]["passed"] != check["passed"]:
            what = f"{check['name']} ({formatting.label_text(check['labels'])})"
            sides = ["failed", "passed", BETTER] if check["passed"] else ["passed", "failed", WORSE]
            lines.append([key[0], what, *sides])
    return lines


def _status_change(was: str, now: str) -> str:
    if now in ("failed", "crashed"):
        return WORSE
    if was in ("failed", "crashed") and now == "ok":
        return BETTER
    return CHANGED


def _facts(key: str, found: Record) -> dict[str, str]:
    if not (facts := setup.facts(found)):
        return {}
    packages = found["environment"].get("packages", {})
    facts |= {f"package {name}": version for name, version in packages.items() if name != "torch"}
    for name, model in found.get("models", {}).items():
        facts[f"{key}: parameters of {name}"] = formatting.label_text(
            {"uses": model["uses"]} | model["args"]
        )
    return facts | {
        f"{key}: parameter {name}": str(value) for name, value in found["params"].items()
    }
