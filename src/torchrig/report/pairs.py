"""Finds the paired ratio of two rows, which overrules what their own intervals suggest.

Variants are timed in turns, so a drift in the machine's speed widens both of their intervals, and
cancels in their ratio. Two times can overlap although one was slower in every round.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torchrig.core import stats
from torchrig.core.metrics import SPEEDUP, THROUGHPUT, TIME, TIME_RATIO, TOKENS_PER_S, verdict
from torchrig.core.record import Labels, Row, doubt_kinds
from torchrig.report import ranking

# A time ratio with the field `per` is for each token or sample, and so compares that rate alone.
RATE_PER = {"token": TOKENS_PER_S.name, "sample": THROUGHPUT.name}
_OPPOSITE_VERDICTS = {"faster": "slower", "slower": "faster"}


class Pairs:
    """The paired ratios among some rows. Rows of several jobs must have the field `job`."""

    def __init__(self, rows: Iterable[Row]) -> None:
        # A subject is what a row is about: its job and its labels.
        self._rows: dict[Any, Row] = {}  # by metric and subject
        # By subject, each of its time ratios, with the name of that ratio's baseline.
        self._time_ratios: dict[Any, list[tuple[Any, Row]]] = defaultdict(list)
        for row in rows:
            if row["value"] is None:
                continue
            self._rows[row["metric"], _subject(row)] = row
            if row["metric"] == TIME_RATIO.name and "verdict" in row:
                # Our label gives way to a user's `baseline`, and is then `timed_baseline`.
                labels = dict(row["labels"])
                name = "timed_baseline" if "timed_baseline" in labels else "baseline"
                baseline = labels.pop(name, None)
                self._time_ratios[_subject(row, labels)].append((baseline, row))

    def are_apart(self, best: Row, other: Row) -> bool:
        """Whether `best` is clearly ahead, by the paired ratio or else by the intervals."""
        ratio = self.ratio(best, other)
        if ratio is None:
            return ranking.are_apart(best, other)
        return ratio["verdict"] == "faster" and not doubt_kinds([best, other, ratio])

    def ratio(self, row: Row, other: Row) -> Row | None:
        """Returns `row` over `other` as it was measured round by round, or None if it was not.

        Its verdict says whether `row` is the faster, also where the two rows are rates.
        """
        ratio = self.time_ratio(row, other) or self._ratio_from_speedup(row, other)
        if ratio is None:
            reverse = self.time_ratio(other, row) or self._ratio_from_speedup(other, row)
            if reverse is None:
                return None
            ratio = _inverse(reverse)
            ratio["verdict"] = _OPPOSITE_VERDICTS.get(reverse["verdict"], reverse["verdict"])

        # So far this is a ratio of times. The ratio of two rates is its inverse.
        if "per" in ratio:
            return _inverse(ratio) if row["metric"] == RATE_PER[ratio["per"]] else None
        if row["metric"] == TIME.name:
            return ratio
        return _inverse(ratio) if self._are_rates_of_equal_work(row, other) else None

    def time_ratio(self, row: Row, baseline: Row) -> Row | None:
        """Returns the recorded ratio of the time of `row` to that of `baseline`."""
        labels = row["labels"]
        if row.get("job") != baseline.get("job") or labels.keys() != baseline["labels"].keys():
            return None
        # The rows must differ in exactly one label, whose value is then the baseline's name.
        differing_values = [
            value for name, value in baseline["labels"].items() if labels[name] != value
        ]
        if len(differing_values) != 1:
            return None
        baseline_name = differing_values[0]

        for named_baseline, ratio in self._time_ratios.get(_subject(row), []):
            # A ratio that names no baseline is over the one variant that has no ratio itself.
            is_unnamed = named_baseline is None and _subject(baseline) not in self._time_ratios
            if is_unnamed or named_baseline == baseline_name:
                return ratio
        return None

    def _ratio_from_speedup(self, row: Row, baseline: Row) -> Row | None:
        """Returns the ratio of the time of `row` to that of `baseline`, from a recorded speed-up.

        The speed-up is over `baseline` if, in every round, it is the quotient of the two times.
        """
        speedup = self._rows.get((SPEEDUP.name, _subject(row)))
        time = self._rows.get((TIME.name, _subject(row)))
        baseline_time = self._rows.get((TIME.name, _subject(baseline)))
        if not (speedup and time and baseline_time and speedup["samples"]):
            return None
        if not len(speedup["samples"]) == len(time["samples"]) == len(baseline_time["samples"]):
            return None

        rounds = zip(speedup["samples"], time["samples"], baseline_time["samples"], strict=True)
        for gain, seconds, baseline_seconds in rounds:
            if not math.isclose(gain * seconds, baseline_seconds, rel_tol=1e-5):
                return None
        ratio = _inverse(speedup)
        ratio["verdict"] = verdict(ratio)
        return ratio

    def _are_rates_of_equal_work(self, row: Row, other: Row) -> bool:
        """Whether both rows are rates, and one call does the same work in both."""
        amounts = []
        for subject in (_subject(row), _subject(other)):
            rate = self._rows.get((row["metric"], subject))
            time = self._rows.get((TIME.name, subject))
            if not rate or not time or not (rate["unit"] == "%" or rate["unit"].endswith("/s")):
                return False
            amounts.append(rate["value"] * time["value"])
        return math.isclose(*amounts, rel_tol=stats.SAME_WITHIN)


def _subject(row: Row, labels: Labels | None = None) -> Any:
    """Returns a key for what a row is about, which its other metrics share."""
    return row.get("job"), frozenset((row["labels"] if labels is None else labels).items())


def _inverse(ratio: Row) -> Row:
    """Returns a copy with the reciprocal value and bounds. Its verdict stays as it is."""
    inverse = ratio.copy()
    inverse["value"] = 1 / ratio["value"]
    if ratio["low"] and ratio["high"]:
        inverse["low"] = 1 / ratio["high"]
        inverse["high"] = 1 / ratio["low"]
    return inverse
