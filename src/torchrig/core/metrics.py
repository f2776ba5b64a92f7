"""What a record says about each of its metrics, and the metrics that experiments share."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from torchrig.core import stats
from torchrig.core.record import BUSY, IMPOSSIBLE, Record, Row, doubt

Direction = Literal["higher", "lower"]
# The values of a row's `interval`, where that is not the usual interval of a median.
RANGE = "range"  # the lowest and the highest sample
SEEDS = "seeds"  # the interval of a mean over seeds


@dataclass(frozen=True)
class Metric:
    """Declares a quantity that rows report: its name, its unit, and which way is better."""

    name: str
    unit: str = ""
    better: Direction | None = None
    discrete: bool = False  # a count or a choice: a value between two seen ones means nothing
    difference: bool = False  # one time minus another. It may be near 0, so no ratio is taken of it

    def __post_init__(self) -> None:
        if self.better not in ("higher", "lower", None):
            raise ValueError(f"better must be 'higher', 'lower' or None, not {self.better!r}")

    def stored(self) -> dict[str, Any]:
        """Return this metric's entry in a record's `metrics`. The unit stays with each row."""
        return {"better": self.better, "discrete": self.discrete, "difference": self.difference}


TIME = Metric("time", "s", "lower")
TIME_RATIO = Metric("time_ratio", "x", "lower")
THROUGHPUT = Metric("throughput", "samples/s", "higher")
SPEEDUP = Metric("speedup", "x", "higher")
SCALING_EFFICIENCY = Metric("scaling_efficiency", "%", "higher")
PEAK_MEMORY = Metric("peak_memory", "B", "lower", discrete=True)
GFLOPS = Metric("gflops", "GFLOP/s", "higher")
PEAK = Metric("peak", "GFLOP/s", "higher")
PERCENT_OF_PEAK = Metric("percent_of_peak", "%", "higher")
FLOPS_PER_STEP = Metric("flops_per_step", "FLOP", discrete=True)
EXECUTED_FLOPS_PER_STEP = Metric("executed_flops_per_step", "FLOP", discrete=True)
MFU = Metric("mfu", "%", "higher")
TOKENS_PER_S = Metric("tokens_per_s", "tokens/s", "higher")
RELATIVE_ERROR = Metric("relative_error", better="lower")
COMPILE_TIME = Metric("compile_time", "s", "lower")
RECOMPILATIONS = Metric("recompilations", "count", "lower", discrete=True)
LOSS = Metric("loss", better="lower")
FINAL_LOSS = Metric("final_loss", better="lower")

# Where a peak rate comes from.
DATASHEET = "datasheet"
STATED = "stated"
MEASURED = "measured"
STUDY = "measured once for the study"  # the `source` of a peak that the host shares among jobs

_NEVER_NEGATIVE = ("time", "fitted_latency", "bubble", "peak_memory", "predicted_peak_memory")

# Release 0.1.0 did not declare its metrics. For its records, and for copies of its experiments,
# these say which way a metric is better, and which metrics are differences.
_RELEASED_DIRECTIONS: dict[str, Direction] = {
    "speedup": "higher",
    "scaling_efficiency": "higher",
    "gain_from_pipelining": "higher",
    "peak_memory": "lower",
    "relative_error": "lower",
    "culprits": "lower",
}
_RELEASED_DIFFERENCES = ("overhead", "profiler_overhead", "communication_wait", "unexplained_time")


def recorded_metrics(record: Record) -> dict[str, Metric]:
    return describe(record["rows"], record.get("metrics", {}))


def describe(rows: Iterable[Row], stored: Mapping[str, Mapping[str, Any]]) -> dict[str, Metric]:
    """Return every metric of `rows`. One that `stored` lacks is judged by its unit and values."""
    rows_by_metric = defaultdict(list)
    for row in rows:
        rows_by_metric[row["metric"]].append(row)

    metrics = {}
    for name, metric_rows in rows_by_metric.items():
        entry = stored.get(name) or _infer_entry(name, metric_rows)
        metrics[name] = Metric(
            name,
            unit=metric_rows[0]["unit"],
            better=entry["better"],
            discrete=entry["discrete"],
            difference=entry["difference"],
        )
    return metrics


def summarize(samples: Sequence[float], runs: Sequence[int] | None, *, discrete: bool) -> Any:
    """Return the fields of a row that follow from its samples: the value and its bounds."""
    if discrete:
        median = statistics.median_low(samples)  # which is one of the samples
        return {"value": median, "low": min(samples), "high": max(samples), "interval": RANGE}
    estimate = asdict(stats.estimate(samples, runs))
    return {name: _snap_to_sample(value, samples) for name, value in estimate.items()}


def verdict(row: Mapping[str, Any]) -> str:
    """The verdict on a row that holds a ratio of times."""
    if doubt(row):
        return "inconclusive"
    return stats.verdict(row["value"], row["low"], row["high"])


def impossibility(row: Row) -> str | None:
    """A warning for a value that no machine can give."""
    if row["value"] is None:
        return None
    if row["metric"] in (PERCENT_OF_PEAK.name, MFU.name) and _is_over_its_ceiling(row):
        return f"{IMPOSSIBLE}: nothing runs faster than its peak, so one of the two is wrong"
    if row["metric"] in _NEVER_NEGATIVE and row["value"] < 0:
        return f"{IMPOSSIBLE}: it cannot be negative"
    return None


def cut_interval_at_zero(row: Row, metric: Metric) -> None:
    """End an interval at 0 if it reaches below, and its quantity cannot be negative.

    The interval is symmetric for a mean over seeds, and for samples that include a 0. The true
    value is never in the part that is cut off, so the interval holds it as often as before.
    """
    low = row.get("low")
    if low is None or low >= 0 or row["value"] is None:
        return
    if min(row.get("samples") or [row["value"]]) < 0:
        return  # a negative value was really seen
    is_amount = is_time_or_rate(row["unit"]) or row["unit"] == "B"
    if metric.name in _NEVER_NEGATIVE or (is_amount and not metric.difference):
        row["low"] = 0.0
        row["floor"] = 0.0


def is_time_or_rate(unit: str) -> bool:
    return _direction_of(unit) is not None


def _is_over_its_ceiling(share: Row) -> bool:
    """Whether a percentage of a peak is over half a point above what healthy work can show."""
    if "ceiling" not in share:
        return bool(share["value"] > 100.5)
    # A peak from a busy machine is too low by an unknown factor, and the row is marked for that.
    return not doubt(share, (BUSY,)) and bool(share["value"] > share["ceiling"] + 0.5)


def _snap_to_sample(value: float | None, samples: Sequence[float]) -> float | None:
    """Return the sample that `value` equals apart from rounding, or else `value` itself.

    An estimate passes through logarithms, which turn a sample of 10 into 10.000000000000002.
    """
    if value is None:
        return None
    nearest = min(samples, key=lambda sample: abs(sample - value))
    return nearest if math.isclose(nearest, value, rel_tol=1e-13) else value


def _infer_entry(name: str, rows: Sequence[Row]) -> dict[str, Any]:
    """Guess what `Metric.stored` would hold, for a metric that its record does not declare."""
    directions = {_direction_of(row["unit"]) for row in rows}
    by_unit = directions.pop() if len(directions) == 1 else None
    return {
        "better": _RELEASED_DIRECTIONS.get(name, by_unit),
        "discrete": all(isinstance(row["value"], int) for row in rows),
        "difference": name in _RELEASED_DIFFERENCES,
    }


def _direction_of(unit: str) -> Direction | None:
    if unit in ("s", "ms", "us", "µs", "ns"):
        return "lower"
    if unit.endswith("/s"):
        return "higher"
    return None
