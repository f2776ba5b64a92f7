"""Plots for any experiment or sweep, chosen from its rows' labels."""

from collections.abc import Iterator, Sequence
from functools import partial

import pandas as pd

from torchrig.core import formatting
from torchrig.core.record import Labels, Row
from torchrig.report import headers
from torchrig.report.document import Item, Plot
from torchrig.report.figures import plots
from torchrig.report.results import frames
from torchrig.report.results.records import distinct, with_distinct_labels
from torchrig.report.style import series_name

MOST_PLOTS, MOST_SERIES, MOST_BARS = 16, 8, 24


def view(rows: Sequence[Row], swept: Sequence[str], lost: Sequence[Labels] = ()) -> Iterator[Item]:
    frame = frames.of_rows(with_distinct_labels(rows))
    label_sets = frame[frames.ROW].map(lambda row: tuple(sorted(row["labels"])))
    grouped = frame.groupby([frame["metric"], frame["unit"], label_sets], sort=False)
    groups = [frames.rows_of(group) for _, group in grouped]
    groups.sort(key=_plot_order)
    yield from distinct(_sentence(own) for own in groups[:6])
    yield from (_plot(own, swept, lost) for own in groups[:MOST_PLOTS])
    if len(groups) > MOST_PLOTS:
        yield (
            f"The first {MOST_PLOTS} of {len(groups)} metrics are plotted. The tables hold them"
            " all."
        )


def _plot_order(rows: Sequence[Row]) -> tuple[bool, bool]:
    """Sorts comparisons with a baseline first, and metrics that never vary last."""
    is_constant = len(rows) > 1 and len({row["value"] for row in rows}) == 1
    return "verdict" not in rows[0], is_constant


def _sentence(rows: Sequence[Row]) -> str:
    metric = headers.phrase(rows[0]["metric"])
    known = [row for row in rows if row["value"] is not None]
    if len(rows) == 1:
        return f"{metric} is {_with_labels(rows[0])}."
    if not known:
        return f"{metric} is NaN or infinite in all {len(rows)} rows."
    least, most = (pick(known, key=lambda row: row["value"]) for pick in (min, max))
    if len(known) < len(rows):
        lost = next(row for row in rows if row["value"] is None)
        metric = f"{metric} is {_with_labels(lost)}. Where it is finite, it"
    if least["value"] == most["value"]:
        return f"{metric} is {formatting.quantity(least)} in all {len(known)} rows."
    return f"{metric} runs from {_with_labels(least)} to {_with_labels(most)}."


def _with_labels(row: Row) -> str:
    text = formatting.quantity(row)
    if "verdict" in row:
        text += f", {row['verdict']}"
    if row["labels"]:
        text += f" ({formatting.label_text(row['labels'])})"
    return text


def _plot(rows: Sequence[Row], swept: Sequence[str], lost: Sequence[Labels]) -> Plot:
    labels = frames.label_texts(rows)
    counts = labels.nunique()
    varied = _without_redundant(labels, [name for name in labels.columns if counts[name] > 1])
    axes = [
        name for name in varied if _is_quantity(name, rows) and (name in swept or counts[name] > 2)
    ]
    if not axes:
        return _bars(rows, varied or list(labels.columns))
    x = max(axes, key=lambda name: (name in swept, counts[name]))
    series = [name for name in varied if name != x and not _follows(labels, name, x, rows)]
    if series and len(labels.drop_duplicates(series)) == len(rows):  # no line would have two points
        return _bars(rows, varied)
    return _lines(rows, x, series, lost)


def _without_redundant(labels: pd.DataFrame, names: list[str]) -> list[str]:
    """Drops a label such as `sweep_model` if it only repeats `model`."""
    kept: list[str] = []
    for name in sorted(names, key=lambda name: name.startswith("sweep_")):
        repeats = name.startswith("sweep_") and name.removeprefix("sweep_") in kept
        if not (repeats and _determines(labels, name.removeprefix("sweep_"), name)):
            kept.append(name)
    return [name for name in names if name in kept]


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
    ours = "process_rank" if "process_rank" in rows[0]["labels"] else "rank"
    values = [row["labels"][name] for row in rows]
    if not all(type(value) in (int, float) for value in values):
        return False
    return name != ours or set(values) != set(range(len(set(values))))


def _bars(rows: Sequence[Row], names: list[str]) -> Plot:
    metric, caption = rows[0]["metric"], _sentence(rows)
    texts = [name for name in names if isinstance(rows[0]["labels"][name], str)]
    coloured = next((name for name in ("model", "variant", "dtype", *texts) if name in texts), None)
    if len(rows) > MOST_BARS:
        caption += f" The first {MOST_BARS} of {len(rows)} rows are shown."
    return plots.bars(
        metric,
        caption,
        rows[:MOST_BARS],
        lambda labels: series_name(names, labels) or headers.title(metric),
        headers.title(metric),
        colour=lambda labels: labels[coloured] if coloured else "",
        baseline=_baseline(rows),
    )


def _lines(rows: Sequence[Row], x: str, names: list[str], lost: Sequence[Labels]) -> Plot:
    metric, caption, name_of = rows[0]["metric"], _sentence(rows), partial(series_name, names)
    series = distinct(name_of(row["labels"]) for row in rows)
    if len(series) > MOST_SERIES:
        caption += f" The first {MOST_SERIES} of {len(series)} series are shown."
    shown = [row for row in rows if name_of(row["labels"]) in series[:MOST_SERIES]]
    return plots.lines(
        metric,
        caption,
        shown,
        x,
        name_of,
        headers.title(metric),
        baseline=_baseline(rows),
        title=f"{headers.title(metric)} by {x}",
        lost=lost,
    )


def _baseline(rows: Sequence[Row]) -> float | None:
    return 1.0 if rows[0]["unit"] == "x" else None
