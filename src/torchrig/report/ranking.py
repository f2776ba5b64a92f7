"""The one rule for whether the measurements set a best row apart from the others."""

from collections.abc import Callable, Iterable, Sequence

from torchrig.core import stats
from torchrig.core.formatting import quantity
from torchrig.core.record import Row, doubt_kinds

MOST_NAMED = 3


def are_apart(a: Row, b: Row) -> bool:
    """Whether two values differ by 1% or more, with intervals that do not overlap.

    This is False if either row carries a doubt, such as a busy machine, or has a single sample.
    """
    if not (_is_trusted(a) and _is_trusted(b)):
        return False
    lower, higher = sorted((a, b), key=lambda row: row["value"])
    difference = higher["value"] - lower["value"]
    if difference <= stats.SAME_WITHIN * min(abs(a["value"]), abs(b["value"])):
        return False
    return interval_ends(lower)[1] < interval_ends(higher)[0]


def interval_ends(row: Row) -> list[float]:
    """Returns a row's low and high bound. The value stands in for a bound that is missing."""
    return [row["value"] if end is None else end for end in (row.get("low"), row.get("high"))]


def differs_from(row: Row, value: float) -> bool:
    """Whether a row's interval excludes `value`, such as a speed-up of 1."""
    low, high = interval_ends(row)
    return _is_trusted(row) and not low <= value <= high


def ties(
    best: Row, rows: Iterable[Row], apart: Callable[[Row, Row], bool] = are_apart
) -> list[Row]:
    """Returns the other rows that tie with `best`. If there are none, `best` is clearly ahead."""
    return [row for row in rows if row is not best and not apart(best, row)]


def not_apart_from(names: Sequence[str]) -> str:
    """Returns the sentence that follows a row's value, given the names of the rows that tie."""
    listed = list(names[:MOST_NAMED])
    if len(names) > MOST_NAMED:
        listed.append(f"{len(names) - MOST_NAMED} more")
    return f"The measurements do not set it apart from {' or '.join(listed)}."


def change(subject: str, what: str, row: Row) -> str:
    """Words a difference of two times, which is inconclusive unless its interval excludes 0."""
    if differs_from(row, 0):
        return f"{subject} changes {what} by {quantity(row)}."
    return f"{subject} has an inconclusive effect on {what}: {quantity(row)}."


def _is_trusted(row: Row) -> bool:
    lacks_interval = bool(row.get("samples")) and row.get("low") is None
    return not (doubt_kinds([row]) or lacks_interval)
