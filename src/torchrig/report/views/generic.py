"""Plots for any experiment or sweep, chosen from its rows' labels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torchrig.record import Row
from torchrig.report import numbers, plots
from torchrig.report.document import Item, Plot
from torchrig.report.tables import words
from torchrig.results.records import distinct

MOST_PLOTS, MOST_SERIES, MOST_BARS = 16, 8, 24


def view(rows: Sequence[Row], swept: Sequence[str]) -> Iterator[Item]:
    groups = defaultdict(list)
    for row in rows:
        if row["value"] is not None:
            groups[row["metric"], row["unit"], frozenset(row["labels"])].append(row)
    ordered = sorted(groups.values(), key=lambda own: "verdict" not in own[0])  # comparisons first
    yield from distinct(_sentence(own) for own in ordered[:6])
    yield from (_plot(own, swept) for own in list(groups.values())[:MOST_PLOTS])
    if len(groups) > MOST_PLOTS:
        yield (
            f"The first {MOST_PLOTS} of {len(groups)} metrics are plotted. The tables hold them"
            " all."
        )


def _sentence(rows: Sequence[Row]) -> str:
    def at(row: Row) -> str:
        verdict = f", {row['verdict']}" if "verdict" in row else ""
        labels = f" ({numbers.label_text(row['labels'])})" if row["labels"] else ""
        return numbers.quantity(row) + verdict + labels

    least, most = (pick(rows, key=lambda row: row["value"]) for pick in (min, max))
    if len(rows) > 1 and least["value"] == most["value"]:
        return f"{words(least['metric'])} is {numbers.quantity(least)} in all {len(rows)} rows."
    told = f"is {at(least)}" if len(rows) == 1 else f"runs from {at(least)} to {at(most)}"
    return f"{words(least['metric'])} {told}."


def _plot(rows: Sequence[Row], swept: Sequence[str]) -> Plot:
    seen = {name: {row["labels"][name] for row in rows} for name in rows[0]["labels"]}
    varied = [name for name, values in seen.items() if len(values) > 1]
    numeric = [
        name
        for name in varied
        if all(type(value) in (int, float) for value in seen[name]) and name != "rank"
        if name in swept or len(seen[name]) > 2
    ]
    metric, caption = rows[0]["metric"], _sentence(rows)
    baseline = 1.0 if rows[0]["unit"] == "x" else None

    def named(labels: dict[str, Any], names: Sequence[str]) -> Any:
        if len(names) == 1 and isinstance(labels[names[0]], str):
            return labels[names[0]]
        return numbers.label_text({name: labels[name] for name in names})

    if not numeric:
        caption += f" The first {MOST_BARS} of {len(rows)} rows are shown." * (
            len(rows) > MOST_BARS
        )
        return plots.bars(
            metric,
            caption,
            rows[:MOST_BARS],
            lambda labels: named(labels, varied or list(seen)) or words(metric),
            words(metric),
            colour=lambda labels: labels.get("variant", labels.get("dtype", "")),
            baseline=baseline,
        )
    x = max(numeric, key=lambda name: (name in swept, len(seen[name])))
    # A label that x alone decides would cut every line into single points.
    free = [
        n for n in varied if len({(r["labels"][x], r["labels"][n]) for r in rows}) > len(seen[x])
    ]
    series = distinct(named(row["labels"], free) for row in rows)
    caption += f" The first {MOST_SERIES} of {len(series)} series are shown." * (
        len(series) > MOST_SERIES
    )
    kept = [row for row in rows if named(row["labels"], free) in series[:MOST_SERIES]]
    return plots.lines(
        metric,
        caption,
        kept,
        x,
        lambda labels: named(labels, free),
        words(metric),
        baseline=baseline,
    )
