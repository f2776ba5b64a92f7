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
    return float(sum([end - start for start, end in intervals]))


def shares(intervals: Sequence[Interval], start: float, end: float, bins: int) -> list[float]:
    """Returns the covered share of each of `bins` equal slices from `start` to `end`."""
    width, found = (end - start) / bins or 1.0, [0.0] * bins
    for a, b in intervals:
        a, b = max((a - start) / width, 0), min((b - start) / width, bins)
        for index in range(int(a), min(int(b) + 1, bins)):
            found[index] += max(0, min(b, index + 1) - max(a, index))
    return found


def split_overlaps(spans: Sequence[tuple[float, float, int]]) -> list[float]:
    """Returns the time of each (start, end, precedence), such that no moment is counted twice.

    Where spans overlap, those with the lowest precedence number share the time equally.
    """
    edges = [(start, 0, index) for index, (start, _, _) in enumerate(spans)]
    edges += [(max(start, end), 1, index) for index, (start, end, _) in enumerate(spans)]
    times, last = [0.0] * len(spans), 0.0
    running: set[int] = set()
    for moment, is_end, index in sorted(edges):
        if running and moment > last:
            first = min(spans[each][2] for each in running)
            sharing = [each for each in running if spans[each][2] == first]
            for each in sharing:
                times[each] += (moment - last) / len(sharing)
        last = moment
        if is_end:
            running.remove(index)
        else:
            running.add(index)
    return times
