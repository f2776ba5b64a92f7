"""Adds scaling efficiency to the records of a sweep whose commands ran on more and more ranks.

The efficiency on N ranks is the throughput for each rank, over that on the fewest ranks. That holds
whether the batch grows with the ranks or is split among them. Each point is a job of its own, so
the rows are derived whenever results are read, and the stored records stay as they were measured.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from torchrig.core import stats
from torchrig.core.metrics import SCALING_EFFICIENCY, THROUGHPUT, TOKENS_PER_S
from torchrig.core.record import PARTIAL, Record, Row, doubt, warn
from torchrig.report.results.records import by_entry


@dataclass(frozen=True)
class _Point:
    """One command at one point of a sweep."""

    key: str  # of its job
    record: Record
    line: dict[str, Any]  # of the table of commands

    @property
    def ranks(self) -> int:
        return int(self.line["ranks"])

    def rate(self, metric: str) -> Row | None:
        labels = {"command": self.line["command"]}
        rows = [row for row in self.record["rows"] if row["metric"] == metric]
        return next((row for row in rows if row["labels"] == labels), None)


def with_scaling_efficiency(records: Mapping[str, Record]) -> dict[str, Record]:
    """Return the records, with copies in place of those that gain a row."""
    extended = dict(records)
    for jobs in by_entry(records).values():
        for curve in _scaling_curves(jobs):
            for point, row in _efficiencies(curve):
                record = extended[point.key]
                declared = {SCALING_EFFICIENCY.name: SCALING_EFFICIENCY.stored()}
                extended[point.key] = record | {
                    "rows": [*record["rows"], row],
                    "metrics": record["metrics"] | declared,
                }
    return extended


def _scaling_curves(jobs: Mapping[str, Record]) -> Iterator[list[_Point]]:
    """Yield each curve: one command's points that differ only in their number of ranks.

    The records do not say which swept key sets that number. So each key is tried in turn, and the
    first that gives any such curve is used.
    """
    points = []
    for key, record in jobs.items():
        if record["status"] == "ok" and record.get("sweep"):
            lines = record["tables"].get("Commands", [])
            points += [_Point(key, record, line) for line in lines if "ranks" in line]

    if not points:
        return

    for swept_key in points[0].record["sweep"]:
        curves = defaultdict(list)
        for point in points:
            sweep = point.record["sweep"]
            others = tuple(value for name, value in sweep.items() if name != swept_key)
            curves[point.line["command"], others].append(point)

        scaling = [curve for curve in curves.values() if _varies_ranks(curve)]
        if scaling:
            yield from scaling
            return


def _varies_ranks(curve: list[_Point]) -> bool:
    """Whether there are several points, and no two have the same number of ranks."""
    return len(curve) > 1 and len({point.ranks for point in curve}) == len(curve)


def _efficiencies(curve: list[_Point]) -> Iterator[tuple[_Point, Row]]:
    smallest = min(curve, key=lambda point: point.ranks)
    metric = TOKENS_PER_S.name if smallest.rate(TOKENS_PER_S.name) else THROUGHPUT.name
    smallest_rate = smallest.rate(metric)
    for point in curve:
        rate = point.rate(metric)
        if rate is None or smallest_rate is None:
            continue
        if point is smallest:
            efficiency = stats.Estimate(100.0, None, None)
        else:
            factor = 100 * smallest.ranks / point.ranks
            efficiency = stats.unpaired_ratio(_estimate(rate), _estimate(smallest_rate), factor)

        row: Row = {
            "metric": SCALING_EFFICIENCY.name,
            "labels": {"command": point.line["command"]},
            "unit": SCALING_EFFICIENCY.unit,
            "samples": [],
            **asdict(efficiency),  # type: ignore[typeddict-item]
        }
        for warning in (doubt(rate), doubt(smallest_rate), _shared_cores(point, smallest)):
            warn(row, warning)
        yield point, row


def _estimate(row: Row) -> stats.Estimate:
    return stats.Estimate(row["value"], row["low"], row["high"])


def _shared_cores(point: _Point, smallest: _Point) -> str | None:
    """Warn if each CPU rank had fewer cores at this point than at the smallest."""
    if point.record["environment"]["device"] != "cpu":
        return None
    if _cores_per_rank(point) >= _cores_per_rank(smallest):
        return None
    return f"{PARTIAL}: its CPU ranks share their cores, so more ranks are no more hardware"


def _cores_per_rank(point: _Point) -> float:
    environment = point.record["environment"]
    hosts = {rank["host"] for rank in environment["parts"][0]["ranks"]}
    return float(min(point.line["threads"], environment["threads"] * len(hosts) / point.ranks))
