"""Plots for any experiment or sweep, chosen from its rows' labels."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd

from torchrig.record import Row
from torchrig.report import numbers, plots
from torchrig.report.document import Item, Plot
from torchrig.report.tables import words
from torchrig.results import frames
from torchrig.results.records import distinct, told_apart

MOST_PLOTS, MOST_SERIES, MOST_BARS = 16, 8, 24


def view(rows: Sequence[Row], swept: Sequence[str]) -> Iterator[Item]:
    frame = frames.finite(frames.of_rows(told_apart(rows)))
    label_sets = frame[frames.ROW].map(lambda row: tuple(sorted(row["labels"])))
    grouped = frame.groupby([frame["metric"], frame["unit"], label_sets], sort=False)
    groups = [frames.rows_of(group) for _, group in grouped]
    comparisons_first = sorted(groups, key=lambda own: "verdict" not in own[0])
    yield from distinct(_sentence(own) for own in comparisons_first[:6])
    yield from (_plot(own, swept) for own in groups[:MOST_PLOTS])
    if len(groups) > MOST_PLOTS:
        yield (
            f"The first {MOST_PLOTS} of {len(groups)} metrics are plotted. The tables hold them"
            " all."
        )


def _sentence(rows: Sequence[Row]) -> str:
    metric = words(rows[0]["metric"])
    least, most = (pick(rows, key=lambda row: row["value"]) for pick in (min, max))
    if len(rows) == 1:
        return f"{metric} is {_with_labels(least)}."
    if least["value"] == most["value"]:
        return f"{metric} is {numbers.quantity(least)} in all {len(rows)} rows."
    return f"{metric} runs from {_with_labels(least)} to {_with_labels(most)}."


def _with_labels(row: Row) -> str:
    text = numbers.quantity(row)
    if "verdict" in row:
        text += f", {row['verdict']}"
    if row["labels"]:
        text += f" ({numbers.label_text(row['labels'])})"
    return text


def _plot(rows: Sequence[Row], swept: Sequence[str]) -> Plot:
    labels = frames.label_texts(rows)
    counts = labels.nunique()
    varied = [name for name in labels.columns if counts[name] > 1]
    axes = [
        name for name in varied if _is_quantity(name, rows) and (name in swept or counts[name] > 2)
    ]
    if not axes:
        return _bars(rows, varied or list(labels.columns))
    x = max(axes, key=lambda name: (name in swept, counts[name]))
    return _lines(rows, x, _series_labels(labels, x, varied))


def _is_quantity(name: str, rows: Sequence[Row]) -> bool:
    """Our label for a process is a number, but no place on an axis."""
    ours = "process_rank" if "process_rank" in rows[0]["labels"] else "rank"
    values = [row["labels"][name] for row in rows]
    if not all(type(value) in (int, float) for value in values):
        return False
    return name != ours or set(values) != set(range(len(set(values))))


def _series_labels(labels: pd.DataFrame, x: str, varied: list[str]) -> list[str]:
    """A label that x alone decides would cut every line into single points."""
    return [name for name in varied if labels[name].groupby(labels[x]).nunique().max() > 1]


def _bars(rows: Sequence[Row], names: list[str]) -> Plot:
    metric, caption = rows[0]["metric"], _sentence(rows)
    if len(rows) > MOST_BARS:
        caption += f" The first {MOST_BARS} of {len(rows)} rows are shown."
    return plots.bars(
        metric,
        caption,
        rows[:MOST_BARS],
        lambda labels: _name(names, labels) or words(metric),
        words(metric),
        colour=lambda labels: labels.get("variant", labels.get("dtype", "")),
        baseline=_baseline(rows),
    )


def _lines(rows: Sequence[Row], x: str, names: list[str]) -> Plot:
    metric, caption, name_of = rows[0]["metric"], _sentence(rows), partial(_name, names)
    series = distinct(name_of(row["labels"]) for row in rows)
    if len(series) > MOST_SERIES:
        caption += f" The first {MOST_SERIES} of {len(series)} series are shown."
    shown = [row for row in rows if name_of(row["labels"]) in series[:MOST_SERIES]]
    return plots.lines(metric, caption, shown, x, name_of, words(metric), baseline=_baseline(rows))


def _name(names: Sequence[str], labels: dict[str, Any]) -> str:
    if len(names) == 1 and isinstance(labels[names[0]], str):
        return str(labels[names[0]])
    return numbers.label_text({name: labels[name] for name in names})


def _baseline(rows: Sequence[Row]) -> float | None:
    return 1.0 if rows[0]["unit"] == "x" else None
