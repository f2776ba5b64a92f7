"""Draws speed and memory against a swept key, with a line for each command.

A point is one combination of the swept keys' values, and has one record.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchrig.core.formatting import label_text, quantity
from torchrig.core.record import OUT_OF_MEMORY_TABLE, Labels, Record, Row
from torchrig.report import headers, relative
from torchrig.report.document import Item, Plot
from torchrig.report.figures import plots
from torchrig.report.pairs import Pairs
from torchrig.report.results.records import distinct, labelled, lost_points, matches, point_labels
from torchrig.report.style import series_name
from torchrig.report.tables import row_tables

_SPEEDS = ("tokens_per_s", "throughput")  # the first that was measured is drawn
_TABULATED = ("time", *_SPEEDS, "peak_memory", "scaling_efficiency")


@dataclass(frozen=True)
class _Sweep:
    x: str  # the label on the x axis
    series_labels: list[str]  # `command`, and the other swept keys
    rows: list[Row]
    out_of_memory: list[Labels]  # the commands that did not fit, each with its point
    lost: list[Labels]  # the points that gave no result for another reason

    def rows_of(self, metric: str, **labels: object) -> list[Row]:
        rows = [row for row in self.rows if row["metric"] == metric]
        rows = [row for row in rows if matches(row["labels"], labels)]
        return sorted(rows, key=lambda row: row["labels"][self.x])

    def series(self, labels: Labels) -> str:
        return series_name(self.series_labels, labels)


def draw(records: Sequence[Record]) -> Iterator[Item]:
    """Yield the sweep's plots and tables.

    If no swept key is numeric, yield nothing. The report then draws its generic plots.
    """
    sweep = _read_sweep(records)
    if sweep is None or not sweep.rows:
        return

    speed = next((metric for metric in _SPEEDS if sweep.rows_of(metric)), None)
    comparison = " ".join([*_ratio_sentences(sweep), *_out_of_memory_sentences(sweep)])
    for metric in (speed, "time"):
        if metric:
            yield _plot(sweep, metric, comparison or _range_sentences(sweep, metric))
    if sweep.rows_of("peak_memory"):
        caption = " ".join([_memory_sentences(sweep), *_out_of_memory_sentences(sweep)])
        yield _plot(sweep, "peak_memory", caption)
    if sweep.rows_of("time_ratio"):
        yield _ratio_plot(sweep, comparison)
    if sweep.rows_of("scaling_efficiency"):
        caption = _range_sentences(sweep, "scaling_efficiency")
        yield _plot(sweep, "scaling_efficiency", caption, baseline=100)

    tabulated = [row for metric in _TABULATED for row in sweep.rows_of(metric)]
    yield row_tables.pivot(f"One step by {sweep.x}", tabulated, shown=True)
    if sweep.rows_of("time_ratio"):
        yield row_tables.pivot(f"Time ratio by {sweep.x}", sweep.rows_of("time_ratio"), shown=True)


def _read_sweep(records: Sequence[Record]) -> _Sweep | None:
    """Join the records' rows, and put the numeric key with the most values on the x axis."""
    points = [point_labels(record) for record in records]
    values = {name: distinct(point.get(name) for point in points) for name in points[0]}
    varied = [name for name in values if len(values[name]) > 1]
    numeric = [
        name for name in varied if all(type(value) in (int, float) for value in values[name])
    ]
    if not numeric:
        return None
    x = max(numeric, key=lambda name: len(values[name]))

    out_of_memory = []
    other_records = []
    for record, point in zip(records, points, strict=True):
        lines = record["tables"].get(OUT_OF_MEMORY_TABLE, [])
        out_of_memory += [point | {"command": line["command"]} for line in lines]
        was_skipped_for_memory = bool(lines) and record["status"] == "skipped"
        if not was_skipped_for_memory:
            other_records.append(record)

    return _Sweep(
        x=x,
        series_labels=["command", *(name for name in varied if name != x)],
        rows=[row for record in records for row in labelled(record, "rows")],
        out_of_memory=out_of_memory,
        lost=lost_points(other_records),
    )


def _plot(sweep: _Sweep, metric: str, caption: str, baseline: float | None = None) -> Plot:
    return plots.lines(
        name=metric,
        caption=caption,
        rows=sweep.rows_of(metric),
        x=sweep.x,
        series=sweep.series,
        axis=_axis_title(metric),
        baseline=baseline,
        lost=sweep.lost,
        out_of_memory=sweep.out_of_memory,
    )


def _axis_title(metric: str) -> str:
    return "Step time" if metric == "time" else headers.title(metric)


def _ratio_plot(sweep: _Sweep, caption: str) -> Plot:
    ratios = sweep.rows_of("time_ratio")
    return plots.lines(
        name="time_ratio",
        caption=caption,
        rows=ratios,
        x=sweep.x,
        series=sweep.series,
        axis=f"Time ratio{per_phrase(ratios)}",
        baseline=1,
        title=f"Time ratio by {sweep.x}",
        lost=sweep.lost,
        out_of_memory=sweep.out_of_memory,
    )


def per_phrase(ratios: Sequence[Row]) -> str:
    """Return ` for each token` or the like, if any of the ratios is not of whole steps."""
    return next((f" for each {ratio['per']}" for ratio in ratios if "per" in ratio), "")


def _by_series(sweep: _Sweep, metric: str) -> dict[str, list[Row]]:
    by_series: dict[str, list[Row]] = {}
    for row in sweep.rows_of(metric):
        by_series.setdefault(sweep.series(row["labels"]), []).append(row)
    return by_series


def _at_both_ends(sweep: _Sweep, rows: list[Row]) -> str:
    """State the first and the last of a series' rows, each with its place on the x axis."""
    ends = [rows[0], rows[-1]] if len(rows) > 1 else rows
    texts = []
    for row in ends:
        verdict = f" ({row['verdict']})" if "verdict" in row else ""
        texts.append(f"{quantity(row)}{verdict} at {label_text({sweep.x: row['labels'][sweep.x]})}")
    return ", and ".join(texts)


def _ratio_sentences(sweep: _Sweep) -> Iterator[str]:
    for name, ratios in _by_series(sweep, "time_ratio").items():
        subject = f"The time of {name}{per_phrase(ratios)}"
        baseline = ratios[0]["labels"]["baseline"]
        ends = _at_both_ends(sweep, ratios)
        yield f"{subject} over that of {baseline} is {ends}{relative.caveats(ratios, names={})}."


def _range_sentences(sweep: _Sweep, metric: str) -> str:
    sentences = [
        f"{_axis_title(metric)} of {name} is {_at_both_ends(sweep, rows)}."
        for name, rows in _by_series(sweep, metric).items()
    ]
    return " ".join(sentences)


def _memory_sentences(sweep: _Sweep) -> str:
    baselines = relative.baselines_in(sweep.rows)
    rows = sweep.rows_of("peak_memory")
    comparison = relative.finding(rows, "peak memory", baselines, Pairs(sweep.rows), names={})
    return comparison or _range_sentences(sweep, "peak_memory")


def _out_of_memory_sentences(sweep: _Sweep) -> Iterator[str]:
    for name in distinct(map(sweep.series, sweep.out_of_memory)):
        xs = sorted(
            labels[sweep.x] for labels in sweep.out_of_memory if sweep.series(labels) == name
        )
        yield f"{name} runs out of memory (OOM) at {sweep.x}={' and '.join(map(str, xs))}."
