"""Divides rows by their baseline's, and words the ratios for captions and the comparison."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torchrig.core import formatting
from torchrig.core.errors import counted
from torchrig.core.record import Labels, Row
from torchrig.report import style
from torchrig.report.pairs import Pairs
from torchrig.report.ranking import interval_ends
from torchrig.report.results.records import distinct

BASELINE = "baseline"  # the label by which a ratio or a difference names what it is against
_MOST_SERIES = 6  # with more, a sentence for each would be too long for a caption
Names = Mapping[str, str]  # the config's `names`: what to print for a label, a value or a metric


def divide(row: Row, baseline: Row, paired: Row | None = None) -> Row:
    """Divides a row by its baseline, or takes their `paired` ratio if that was measured.

    Without a paired ratio, the interval spans the ratios of all bounds, so it is conservative.
    """
    ratio: Any = {"unit": "x", "value": None, "low": None, "high": None, "discrete": False}
    ratio["warnings"] = [*row.get("warnings", []), *baseline.get("warnings", [])]
    if paired:
        ratio |= {"value": paired["value"], "low": paired["low"], "high": paired["high"]}
        ratio["is_paired"] = True
    elif row["labels"] == baseline["labels"] and row["value"]:
        ratio["value"] = 1.0
    elif row["value"] is not None and baseline["value"]:
        ratio["value"] = row["value"] / baseline["value"]
        low, high = interval_ends(row)
        baseline_low, baseline_high = interval_ends(baseline)
        has_interval = low != high or baseline_low != baseline_high
        baseline_excludes_zero = baseline_low * baseline_high > 0
        if has_interval and baseline_excludes_zero:
            bounds = [low / baseline_low, low / baseline_high]
            bounds += [high / baseline_low, high / baseline_high]
            ratio |= {"low": min(bounds), "high": max(bounds)}
    return row | ratio


def span(rows: Sequence[Row], names: Names) -> str:
    """Words one row's value, or the least and the greatest of several, each with its point."""
    finite = [row for row in rows if row["value"] is not None]
    if not finite:
        return formatting.quantity(rows[0])
    varied = [name for name in rows[0]["labels"] if _varies(name, rows)]
    units_differ = len({row.get("per") for row in rows}) > 1

    def describe(row: Row) -> str:
        details = [point_text({name: row["labels"].get(name) for name in varied}, names)]
        if units_differ:
            details.append(f"for each {row.get('per', 'step')}")
        text = formatting.quantity(row)
        return f"{text} ({', '.join(details)})" if varied else text

    least = min(finite, key=lambda row: row["value"])
    most = max(finite, key=lambda row: row["value"])
    if len(finite) == 1:
        return describe(least)
    if len({formatting.quantity(row) for row in finite}) == 1 and not units_differ:
        return formatting.quantity(least)
    return f"from {describe(least)} to {describe(most)}"


def point_text(point: Labels, names: Names) -> str:
    """Names a point by its labels, with the author's names: `sequence length=512`."""
    return ", ".join(style.printed_label(name, value, names) for name, value in point.items())


def verdicts(rows: Sequence[Row]) -> str:
    """Words the rows' verdicts: `faster`, or `faster at 2 points, inconclusive at 1 point`."""
    counts = Counter(row["verdict"] for row in rows)
    if len(counts) == 1:
        return rows[0]["verdict"] + (f" at all {len(rows)} points" if len(rows) > 1 else "")
    return ", ".join(f"{word} at {counted(count, 'point')}" for word, count in counts.items())


def time_clause(ratios: Sequence[Row], names: Names) -> str:
    """Words one subject's ratios of times: `takes ... the time of A for each token (faster)`."""
    baseline = style.printed(ratios[0]["labels"][BASELINE], names)
    text = f"takes {span(ratios, names)} the time of {baseline}"
    units = distinct(ratio.get("per") for ratio in ratios)
    if len(units) == 1 and units[0]:
        text += f" for each {units[0]}"
    return f"{text} ({verdicts(ratios)})"


def caveats(ratios: Sequence[Row], names: Names) -> str:
    """Returns a clause such as ", but its first loss ...", to follow a command's ratios, or "".

    The clause quotes the warnings that the command may not train what the baseline trains. All such
    warnings start with "its". The first ratio that has any speaks for the others.
    """
    for ratio in ratios:
        texts = [warning for warning in ratio.get("warnings", []) if warning.startswith("its ")]
        if texts:
            baseline = str(ratio["labels"].get(BASELINE))
            return style.renamed(f", but {'; and '.join(texts)}", names, [baseline])
    return ""


def baselines_in(rows: Sequence[Row]) -> set[Any]:
    """Returns the values that the ratios and differences among `rows` name as their baseline."""
    return {row["labels"].get(BASELINE) for row in rows if "verdict" in row} - {None}


def finding(
    rows: Sequence[Row], subject: str, baselines: Collection[Any], pairs: Pairs, names: Names
) -> str | None:
    """Returns sentences that compare one metric's rows with the baseline's rows among them.

    The result is None if the rows have no baseline, or cannot be compared by a ratio.
    `subject` is the metric as a sentence spells it, and `baselines` is from `baselines_in`.
    """
    if all(row["unit"] == "x" and "verdict" in row and BASELINE in row["labels"] for row in rows):
        return _finding_from_time_ratios(rows, names)
    # A ratio of losses, or of values that can be negative, would mean nothing.
    if rows[0]["unit"] in ("", "x") or rows[0].get("difference"):
        return None
    # Find the label that tells the compared things apart: a few names, of which one is a baseline.
    for label in rows[0]["labels"]:
        values = distinct(row["labels"].get(label) for row in rows)
        baseline_values = [value for value in values if value in baselines]
        are_names = all(isinstance(value, str) for value in values)
        if are_names and len(baseline_values) == 1 and 1 < len(values) <= _MOST_SERIES:
            return _finding_from_values(rows, subject, label, baseline_values[0], pairs, names)
    return None


def _finding_from_time_ratios(ratios: Sequence[Row], names: Names) -> str | None:
    """Returns a sentence for each command and baseline, or None unless all rows are of commands."""
    if not all("command" in ratio["labels"] for ratio in ratios):
        return None
    by_subject = defaultdict(list)
    for ratio in ratios:
        by_subject[ratio["labels"]["command"], ratio["labels"][BASELINE]].append(ratio)
    sentences = []
    for (command, _), rows in by_subject.items():
        clause = time_clause(rows, names) + caveats(rows, names)
        sentences.append(f"{style.printed(command, names)} {clause}.")
    return " ".join(sentences)


def _finding_from_values(
    rows: Sequence[Row], subject: str, label: str, baseline: Any, pairs: Pairs, names: Names
) -> str | None:
    """Returns a sentence for each value of `label`, against the rows where it is `baseline`."""

    def point(row: Row) -> Any:
        """Returns a key that the row shares with the baseline's row that it is divided by."""
        return frozenset((row["labels"] | {label: baseline}).items())

    finite = [row for row in rows if row["value"] is not None]
    baseline_rows = {point(row): row for row in finite if row["labels"][label] == baseline}
    pairs_by_value = defaultdict(list)
    for row in finite:
        baseline_row = baseline_rows.get(point(row))
        if baseline_row and baseline_row is not row and baseline_row["value"] > 0:
            pairs_by_value[row["labels"][label]].append((row, baseline_row))

    sentences = []
    for value, row_pairs in pairs_by_value.items():
        ratios = [divide(*row_pair, pairs.ratio(*row_pair)) for row_pair in row_pairs]
        text = (
            f"{style.printed(value, names)} has {span(ratios, names)} the {subject} of"
            f" {style.printed(baseline, names)}"
        )
        time_ratios = [pairs.time_ratio(*row_pair) for row_pair in row_pairs]
        measured = [ratio for ratio in time_ratios if ratio]
        units = distinct(f"{ratio['per']}s" for ratio in measured if "per" in ratio)
        if units:
            text += f", with another number of {' or '.join(units)} in a step"
        sentences.append(f"{text}{caveats(measured, names)}.")
    return " ".join(sentences) or None


def _varies(label: str, rows: Sequence[Row]) -> bool:
    return len({row["labels"].get(label) for row in rows}) > 1
