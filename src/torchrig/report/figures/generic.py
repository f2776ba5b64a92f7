"""Plots for any experiment or sweep, chosen from its rows' labels.

Rows with the same metric, unit and label names share a plot. If a numeric label varies among them,
it becomes the x axis of a line plot, and the other labels that vary name the lines. Otherwise each
row gets a bar.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import pandas as pd

from torchrig.core import formatting
from torchrig.core.record import Labels, Row
from torchrig.report import headers, relative
from torchrig.report.document import Item, Plot
from torchrig.report.figures import plots
from torchrig.report.pairs import Pairs
from torchrig.report.results import frames
from torchrig.report.results.records import distinct, with_distinct_labels
from torchrig.report.style import series_name

MOST_SENTENCES = 6
MOST_PLOTS = 16
MOST_SERIES = 8
MOST_BARS = 24


def view(rows: Sequence[Row], swept: Sequence[str], lost: Sequence[Labels] = ()) -> Iterator[Item]:
    """Yields sentences and plots about the rows.

    `swept` names the labels of a sweep, and `lost` are the sweep's points that gave no result.
    """
    frame = frames.rows_frame(with_distinct_labels(rows))
    label_sets = frame[frames.ROW].map(lambda row: tuple(sorted(row["labels"])))
    grouped = frame.groupby([frame["metric"], frame["unit"], label_sets], sort=False)
    groups = [frames.rows_of(group) for _, group in grouped]
    groups.sort(key=_plot_order)
    baselines = relative.baselines_in(rows)
    pairs = Pairs(rows)
    findings = []
    for group in groups[:MOST_PLOTS]:
        subject = headers.phrase(group[0]["metric"])
        comparison = relative.finding(group, subject, baselines, pairs, names={})
        findings.append(comparison or _sentence(group))

    yield from distinct(findings[:MOST_SENTENCES])
    for group, finding in zip(groups, findings, strict=False):
        yield _plot(group, finding, swept, lost)
    if len(groups) > MOST_PLOTS:
        yield (
            f"The first {MOST_PLOTS} of {len(groups)} metrics are plotted. The tables hold them"
            " all."
        )


def _plot_order(rows: Sequence[Row]) -> tuple[bool, bool]:
    """Sorts comparisons with a baseline first, and metrics that never vary last."""
    is_constant = len(rows) > 1 and len({row["value"] for row in rows}) == 1
    is_comparison = "verdict" in rows[0]
    return not is_comparison, is_constant


def _sentence(rows: Sequence[Row]) -> str:
    """States the value, or the range of values, of rows that share a metric."""
    subject = headers.phrase(rows[0]["metric"])
    if len(rows) == 1:
        return f"{subject} is {_describe_row(rows[0])}."

    finite = [row for row in rows if row["value"] is not None]
    not_finite = [row for row in rows if row["value"] is None]
    if not finite:
        return f"{subject} is NaN or infinite in all {len(rows)} rows."
    if not_finite:
        subject = f"{subject} is {_describe_row(not_finite[0])}. Where it is finite, it"

    least = min(finite, key=lambda row: row["value"])
    most = max(finite, key=lambda row: row["value"])
    if least["value"] == most["value"]:
        return f"{subject} is {formatting.quantity(least)} in all {len(finite)} rows."
    return f"{subject} runs from {_describe_row(least)} to {_describe_row(most)}."


def _describe_row(row: Row) -> str:
    text = formatting.quantity(row)
    if "verdict" in row:
        text += f", {row['verdict']}"
    if row["labels"]:
        text += f" ({formatting.label_text(row['labels'])})"
    return text


def _plot(rows: Sequence[Row], caption: str, swept: Sequence[str], lost: Sequence[Labels]) -> Plot:
    """Chooses between lines and bars for rows that share a metric."""
    labels = frames.label_texts(rows)
    value_counts = labels.nunique()
    varied = _drop_redundant(labels, [name for name in labels.columns if value_counts[name] > 1])

    numeric = [name for name in varied if _is_quantity(name, rows)]
    x_candidates = [name for name in numeric if name in swept or value_counts[name] > 2]
    if not x_candidates:
        return _bars(rows, caption, varied or list(labels.columns))

    # A swept label makes the best x axis, and after that the label with the most values.
    x = max(x_candidates, key=lambda name: (name in swept, value_counts[name]))
    series_labels = [name for name in varied if name != x and not _follows(labels, name, x, rows)]
    if series_labels and len(labels.drop_duplicates(series_labels)) == len(rows):
        return _bars(rows, caption, varied)  # no line would have two points
    return _lines(rows, caption, x, series_labels, lost)


def _drop_redundant(labels: pd.DataFrame, names: list[str]) -> list[str]:
    """Drops a label such as `sweep_model` from `names` if it only repeats `model`."""
    needed = [name for name in names if not name.startswith("sweep_")]
    for name in names:
        if name.startswith("sweep_"):
            original = name.removeprefix("sweep_")
            if not (original in needed and _determines(labels, original, name)):
                needed.append(name)
    return [name for name in names if name in needed]


def _determines(labels: pd.DataFrame, one: str, other: str) -> bool:
    """Whether each value of the label `one` occurs with a single value of `other`."""
    return bool(labels[other].groupby(labels[one]).nunique().max() == 1)


def _follows(labels: pd.DataFrame, name: str, x: str, rows: Sequence[Row]) -> bool:
    """Whether the numeric label `name` maps one-to-one to `x`, and so needs no series."""
    return (
        _is_quantity(name, rows) and _determines(labels, x, name) and _determines(labels, name, x)
    )


def _is_quantity(name: str, rows: Sequence[Row]) -> bool:
    """Whether a label can be an x axis: it must be numeric, and not the index of a rank."""
    values = [row["labels"][name] for row in rows]
    if not all(type(value) in (int, float) for value in values):
        return False
    # Where the user has a `rank` of their own, such as LoRA's, the process's is `process_rank`.
    rank_label = "process_rank" if "process_rank" in rows[0]["labels"] else "rank"
    counts_from_zero = set(values) == set(range(len(set(values))))
    return not (name == rank_label and counts_from_zero)


def _bars(rows: Sequence[Row], caption: str, names: list[str]) -> Plot:
    """Plots a bar for each row, named by the labels `names`."""
    metric = rows[0]["metric"]
    if len(rows) > MOST_BARS:
        caption += f" The first {MOST_BARS} of {len(rows)} rows are shown."

    text_labels = [name for name in names if isinstance(rows[0]["labels"][name], str)]
    preferred = [name for name in ("model", "variant", "dtype") if name in text_labels]
    colour_labels = preferred or text_labels
    return plots.bars(
        name=metric,
        caption=caption,
        rows=rows[:MOST_BARS],
        label=lambda labels: series_name(names, labels) or headers.title(metric),
        axis=headers.title(metric),
        colour=lambda labels: labels[colour_labels[0]] if colour_labels else "",
        baseline=_baseline(rows),
    )


def _lines(
    rows: Sequence[Row], caption: str, x: str, names: list[str], lost: Sequence[Labels]
) -> Plot:
    """Plots a line over the label `x` for each combination of the labels `names`."""
    metric = rows[0]["metric"]
    name_series = partial(series_name, names)
    series = distinct(name_series(row["labels"]) for row in rows)
    if len(series) > MOST_SERIES:
        caption += f" The first {MOST_SERIES} of {len(series)} series are shown."

    return plots.lines(
        name=metric,
        caption=caption,
        rows=[row for row in rows if name_series(row["labels"]) in series[:MOST_SERIES]],
        x=x,
        series=name_series,
        axis=headers.title(metric),
        baseline=_baseline(rows),
        title=f"{headers.title(metric)} by {x}",
        lost=lost,
    )


def _baseline(rows: Sequence[Row]) -> float | None:
    """Returns where to draw the baseline: at 1 for ratios, and nowhere for other rows."""
    return 1.0 if rows[0]["unit"] == "x" else None
