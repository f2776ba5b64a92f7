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
from torchrig.core.errors import counted
from torchrig.core.record import Record, Row, doubt, number, row_key
from torchrig.report import headers
from torchrig.report.document import Document, Table
from torchrig.report.results.records import Results, labelled
from torchrig.report.tables import setup

SPREAD = 0.4  # the share by which two runs of the same work may differ by chance
REPEATED_SPREAD = 0.1  # where both intervals already include the spread between processes
# A larger difference in a noisy metric is never called the same. If it is inconclusive and points
# the worse way, it becomes an open question.
NOTABLE = 0.1
_EXACT_SPREAD = 0.01  # for counts and bytes, which allocators and buckets move a little

WORSE = "regression"
BETTER = "improvement"
CHANGED = "changed"
INCONCLUSIVE = "inconclusive"
SAME = "same"
UNJUDGED = "not judged"


@dataclass(frozen=True)
class Change:
    """The verdict on a row that both sides have."""

    job: str
    a: Row
    b: Row
    ratio: float | None  # B / A, where that means something
    verdict: str


@dataclass(frozen=True)
class Diff:
    """How the results B differ from the results A. The lists of text are the lines of tables."""

    changes: list[Change]
    outcomes: list[list[str]]  # checks and statuses that changed: job, what, A, B, verdict
    alone: list[list[str]]  # rows on one side only: side, job, metric, labels, value
    environment: list[list[str]]  # facts that differ: fact, A, B
    open_questions: list[str]  # sentences on why B may be worse, although no row shows that

    @property
    def regressions(self) -> int:
        verdicts = [change.verdict for change in self.changes]
        verdicts += [verdict for *_, verdict in self.outcomes]
        return verdicts.count(WORSE)


def compare(a: Results, b: Results, spread: float | None = None) -> Diff:
    """Compares B with A. `spread` replaces the allowance for run-to-run variation."""
    rows_a = _by_job_and_key(a, "rows")
    rows_b = _by_job_and_key(b, "rows")
    changes = []
    for (job, key), row_a in rows_a.items():
        if (job, key) in rows_b:
            changes.append(_judge(job, row_a, rows_b[job, key], spread))

    return Diff(
        changes=changes,
        outcomes=_changed_outcomes(a, b),
        alone=_unmatched_lines("A", rows_a, rows_b) + _unmatched_lines("B", rows_b, rows_a),
        environment=environments(a, b),
        open_questions=_open_questions(a, b, changes, spread),
    )


def _open_questions(
    a: Results, b: Results, changes: list[Change], spread: float | None
) -> list[str]:
    """Returns a sentence for each reason why B may be worse, although no row shows that."""
    questions = []
    if not changes:
        questions.append("No row is on both sides, so there is nothing to judge.")
    for job, record in b.records.items():
        was_ok = a.records.get(job, {}).get("status") == "ok"
        if record["status"] == "crashed" or (record["status"] == "skipped" and was_ok):
            questions.append(f"In B, {job} gave no result to judge: {record['reason']}")
        elif was_ok and not _have_same_sizes(a.records[job], record):
            questions.append(f"{job} ran with another preset or other inputs in A than in B.")

    suspects = [change for change in changes if _may_be_worse(change, spread)]
    if suspects:
        worst = max(suspects, key=_distance)
        labels = formatting.label_text(worst.a["labels"]) or "no labels"
        excess = math.expm1(_distance(worst))
        remedy = "Running both sides with `repeats: 5` would decide"
        if doubt(worst.a) or doubt(worst.b):
            remedy = f"It is marked {doubt(worst.a) or doubt(worst.b)}. Measure it again"
        elif _are_repeated(worst.a, worst.b):
            remedy = "More `repeats` on both sides would decide"
        questions.append(
            f"{counted(len(suspects), 'row')} may be over {NOTABLE:.0%} worse. The furthest is"
            f" {worst.a['metric']} ({labels}) in {worst.job}, by {excess:.0%}. {remedy}."
        )
    return questions


def _have_same_sizes(a: Record, b: Record) -> bool:
    """Whether two jobs had one preset, and gave each of their models inputs of one shape."""
    if a["environment"].get("preset") != b["environment"].get("preset"):
        return False
    inputs_in_a = {line.get("model"): line.get("inputs") for line in a["tables"].get("Models", [])}
    shared = [line for line in b["tables"].get("Models", []) if line.get("model") in inputs_in_a]
    return all(line.get("inputs") == inputs_in_a[line.get("model")] for line in shared)


def _may_be_worse(change: Change, spread: float | None) -> bool:
    """Whether a row is inconclusive, and worse by more than both NOTABLE and any given `spread`."""
    if change.verdict != INCONCLUSIVE or _direction(change.a, change.b) != WORSE:
        return False
    return _distance(change) > math.log1p(max(NOTABLE, spread or 0))


def _distance(change: Change) -> float:
    """Returns how far B is from A on a log scale, in either direction."""
    assert change.ratio is not None
    return abs(math.log(change.ratio))


def _unmatched_lines(
    side: str, rows: dict[tuple[str, str], Row], other_rows: dict[tuple[str, str], Row]
) -> list[list[str]]:
    return [
        [side, job, row["metric"], formatting.label_text(row["labels"]), formatting.quantity(row)]
        for (job, key), row in rows.items()
        if (job, key) not in other_rows
    ]


def environments(a: Results, b: Results) -> list[list[str]]:
    """Lists how hardware, software and parameters differ, for the jobs that both sides ran."""
    lines = []
    for key in a.records:
        if key not in b.records:
            continue
        facts_a = _facts(key, a.records[key])
        facts_b = _facts(key, b.records[key])
        if not (facts_a and facts_b):  # a job that never started
            continue
        for fact in facts_a | facts_b:
            line = [fact, facts_a.get(fact, "none"), facts_b.get(fact, "none")]
            if facts_a.get(fact) != facts_b.get(fact) and line not in lines:
                lines.append(line)
    return lines


def document(diff: Diff, a: str, b: str, stale: Sequence[str] = ()) -> Document:
    """Lays out a comparison. `a` and `b` name its sides.

    `stale` has a warning for each result that its study would measure again.
    """

    def text_table(title: str, columns: list[str], lines: list[list[str]]) -> Table:
        return Table(title, columns, lines, labels=len(columns), shown=True)

    outcome_columns = ["Job", "What", "A", "B", "Verdict"]
    alone_columns = ["Side", "Job", "Metric", "Labels", "Value"]
    tables = [
        text_table("Environment", ["Property", "A", "B"], diff.environment),
        text_table("Checks and statuses that changed", outcome_columns, diff.outcomes),
        _change_table(diff, "Rows that changed", [WORSE, BETTER, CHANGED]),
        _change_table(diff, "Rows that may have changed", [INCONCLUSIVE]),
        Table("Rows on one side only", alone_columns, diff.alone, labels=4, shown=True),
        _change_table(
            diff, "Rows that did not change, or were not judged", [SAME, UNJUDGED], shown=False
        ),
    ]

    warnings = list(stale)
    if stale:
        warnings.append("The verdicts are about the stored results. Run the study to renew them.")
    return Document(
        title="torchrig diff",
        lead=[f"A is {a}, and B is {b}.", *_summarize(diff)],
        sections=[],
        tables=[table for table in tables if table.rows],
        warnings=warnings,
    )


def _summarize(diff: Diff) -> list[str]:
    counts = Counter(change.verdict for change in diff.changes)
    verdicts = (WORSE, BETTER, CHANGED, INCONCLUSIVE, SAME, UNJUDGED)
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in verdicts if counts[verdict])
    sentences = [
        f"{len(diff.changes)} rows match: {tally}." if tally else "0 rows match.",
        f"{len(diff.alone)} are on one side only, and {len(diff.outcomes)} checks or statuses"
        " changed.",
    ]
    if counts[INCONCLUSIVE]:
        sentences.append(
            "An inconclusive row differs, but by no more than two runs can "
            "by chance, or was measured on a busy machine. To settle it, run both sides with "
            "`repeats: 5` when it is quiet, or give --spread if you know how far your runs differ."
        )
    if any("parameter" in fact or fact == "preset" for fact, _, _ in diff.environment):
        sentences.append(
            "The parameters differ, so rows with the same labels may not measure the same work."
        )
    return sentences


def _change_table(diff: Diff, title: str, verdicts: list[str], *, shown: bool = True) -> Table:
    """Builds a table of the changes that have one of `verdicts`, in that order."""
    lines = []
    for verdict in verdicts:
        lines += [_change_line(change) for change in diff.changes if change.verdict == verdict]
    columns = ["Job", "Metric", "Labels", "Verdict", "A", "B", "B / A"]
    return Table(title, columns, lines, labels=4, shown=shown)


def _change_line(change: Change) -> list[str]:
    return [
        change.job,
        headers.words(change.a["metric"]),
        formatting.label_text(change.a["labels"]),
        change.verdict,
        formatting.quantity(change.a),
        formatting.quantity(change.b),
        "" if change.ratio is None else formatting.plain(change.ratio),
    ]


def _by_job_and_key(results: Results, kind: str) -> dict[tuple[str, str], Any]:
    """Returns the "rows" or the "checks", under keys by which the two sides can be matched."""
    items = {}
    for job, record in results.reported.items():
        for item in labelled(record, kind):
            items[job, row_key(item)] = item
    return items


def _judge(job: str, a: Row, b: Row, spread: float | None) -> Change:
    verdict = _verdict_without_ratio(a, b)
    if verdict:
        return Change(job, a, b, ratio=None, verdict=verdict)
    ratio = b["value"] / a["value"]
    return Change(job, a, b, ratio=ratio, verdict=_verdict_on_ratio(a, b, ratio, spread))


def _verdict_without_ratio(a: Row, b: Row) -> str | None:
    """Judges two rows whose ratio would mean nothing. Returns None for any others.

    A row's value is None if it is NaN or infinite.
    """
    if a["unit"] != b["unit"] or a["value"] is None or b["value"] is None:
        is_same = all(a.get(key) == b.get(key) for key in ("value", "non_finite", "unit"))
        if is_same:
            return SAME
        has_broken_down = a["value"] is not None and b["value"] is None
        if has_broken_down and math.isnan(number(b)):
            return WORSE
        return _direction(a, b) if has_broken_down else CHANGED
    if a.get("per") != b.get("per"):
        return UNJUDGED  # one ratio is for each step, and the other for each token or sample
    if formatting.peak_phrase(a) and formatting.peak_phrase(b) and a["peak"] != b["peak"]:
        return UNJUDGED  # they are shares of different peaks
    if a["difference"] or b["difference"]:
        return UNJUDGED  # the row is one time minus another, and those two are judged themselves
    if a["value"] * b["value"] <= 0:  # one is 0, or their signs differ
        is_noisy = a.get("samples") and not (a["discrete"] and b["discrete"])
        if is_noisy:
            return UNJUDGED
        return SAME if a["value"] == b["value"] else _direction(a, b)
    return None


def _verdict_on_ratio(a: Row, b: Row, ratio: float, spread: float | None) -> str:
    """Judges B / A. All distances are on a log scale, so that halving and doubling count alike."""
    distance = abs(math.log(ratio))
    if distance <= math.log1p(stats.SAME_WITHIN):
        return SAME
    if doubt(a) or doubt(b):
        return INCONCLUSIVE

    # Each interval counts on the side that faces the other value.
    reach_a = _interval_reach(a, away_from_zero=ratio > 1)
    reach_b = _interval_reach(b, away_from_zero=ratio < 1)
    if a["discrete"] and b["discrete"]:
        allowed = math.log1p(_EXACT_SPREAD) + (reach_a + reach_b)
        return _direction(a, b) if distance > allowed else SAME

    if spread is None:
        spread = REPEATED_SPREAD if _are_repeated(a, b) else SPREAD
    # The allowance and the two intervals are added in quadrature.
    if distance > math.hypot(math.log1p(spread), reach_a, reach_b):
        return _direction(a, b)
    intervals_are_apart = distance > reach_a + reach_b
    return INCONCLUSIVE if intervals_are_apart or distance > math.log1p(NOTABLE) else SAME


def _are_repeated(a: Row, b: Row) -> bool:
    """Whether both rows were measured in several processes, as `repeats` asks for."""
    return "runs" in a and "runs" in b


def _interval_reach(row: Row, *, away_from_zero: bool) -> float:
    """Returns the log-scale distance from a row's value to one end of its interval."""
    is_positive = row["value"] > 0
    end = row.get("high") if away_from_zero == is_positive else row.get("low")
    if end is None:
        return 0.0
    return abs(math.log(end / row["value"])) if end * row["value"] > 0 else math.inf


def _direction(a: Row, b: Row) -> str:
    """Returns BETTER or WORSE for the move from A to B, or CHANGED if neither way is better."""
    better = b["better"] or a["better"]
    if better is None:
        return CHANGED
    went = "higher" if number(b) > number(a) else "lower"
    return BETTER if went == better else WORSE


def _changed_outcomes(a: Results, b: Results) -> list[list[str]]:
    """Returns a table's line for each job whose status changed, and for each such check."""
    lines = []
    for job in a.records | b.records:
        status_a = a.records.get(job, {}).get("status", "absent")
        status_b = b.records.get(job, {}).get("status", "absent")
        if status_a != status_b:
            lines.append([job, "status", status_a, status_b, _status_change(status_a, status_b)])

    checks_a = _by_job_and_key(a, "checks")
    for (job, key), check in _by_job_and_key(b, "checks").items():
        if (job, key) not in checks_a or checks_a[job, key]["passed"] == check["passed"]:
            continue
        what = f"{check['name']} ({formatting.label_text(check['labels'])})"
        if check["passed"]:
            lines.append([job, what, "failed", "passed", BETTER])
        else:
            lines.append([job, what, "passed", "failed", WORSE])
    return lines


def _status_change(before: str, after: str) -> str:
    if after in ("failed", "crashed"):
        return WORSE
    if before in ("failed", "crashed") and after == "ok":
        return BETTER
    return CHANGED


def _facts(key: str, record: Record) -> dict[str, str]:
    """Returns a job's set-up, packages and parameters by name, or nothing if it never started."""
    facts = setup.facts(record)
    if not facts:
        return {}
    for name, version in record["environment"].get("packages", {}).items():
        if name != "torch":  # the set-up has it
            facts[f"package {name}"] = version
    for name, model in record.get("models", {}).items():
        arguments = {"uses": model["uses"]} | model["args"]
        facts[f"{key}: parameters of {name}"] = formatting.label_text(arguments)
    for name, value in record["params"].items():
        facts[f"{key}: parameter {name}"] = str(value)
    return facts
