"""Arithmetic on time intervals, held as sorted lists of (start, end) that do not overlap."""

from collections.abc import Iterable, Sequence

Interval = tuple[float, float]


def union(intervals: Iterable[Interval]) -> list[Interval]:
    merged: list[Interval] = []
    for start, end in sorted(intervals):
        if not merged or start > merged[-1][1]:
            merged.append((start, end))
        elif end > merged[-1][1]:
            merged[-1] = (merged[-1][0], end)
    return merged


def covered(intervals: Iterable[Interval]) -> float:
    """Return the intervals' total length."""
    return float(sum([end - start for start, end in intervals]))


def covered_shares(intervals: Sequence[Interval], end: float, bins: int) -> list[float]:
    """Return the covered share of each of `bins` equal slices of the time from 0 to `end`."""
    bin_width = end / bins or 1.0
    shares = [0.0] * bins
    for interval_start, interval_end in intervals:
        left = max(interval_start / bin_width, 0)  # in bins
        right = min(interval_end / bin_width, bins)
        for index in range(int(left), min(int(right) + 1, bins)):
            shares[index] += max(0, min(right, index + 1) - max(left, index))
    return shares


def split_overlaps(spans: Sequence[tuple[float, float, int]]) -> list[float]:
    """Return the time of each (start, end, precedence), such that no moment is counted twice.

    Where spans overlap, those with the lowest precedence number share the time equally.
    """
    precedences = [precedence for _, _, precedence in spans]
    # Each edge is (moment, is_end, index of its span), so at one moment the starts sort first.
    edges = [(start, False, index) for index, (start, _, _) in enumerate(spans)]
    edges += [(max(start, end), True, index) for index, (start, end, _) in enumerate(spans)]

    times = [0.0] * len(spans)
    running: set[int] = set()
    previous_moment = 0.0
    for moment, is_end, index in sorted(edges):
        if running and moment > previous_moment:
            lowest = min(precedences[span] for span in running)
            winners = [span for span in running if precedences[span] == lowest]
            for span in winners:
                times[span] += (moment - previous_moment) / len(winners)
        previous_moment = moment
        if is_end:
            running.remove(index)
        else:
            running.add(index)
    return times
