"""Pipelines against one device, their bubbles, and each rank's timeline."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torchrig.core import formatting
from torchrig.core.formatting import quantity
from torchrig.core.record import Row
from torchrig.features.parallel.views import parallel
from torchrig.report import ranking
from torchrig.report.document import Item, Plot
from torchrig.report.figures import plots
from torchrig.report.results import frames
from torchrig.report.results.parts import RecordPart
from torchrig.report.tables import row_tables

IDENTIFIED_BY = ("dropped micro-batch", "ideal_bubble")
HIDDEN_TABLES = ("Timeline",)
_COMPARED_METRICS = (
    "time",
    "predicted_time",
    "unexplained_time",
    "bubble",
    "predicted_bubble",
    "ideal_bubble",
)


def view(part: RecordPart) -> Iterator[Item]:
    yield from parallel.speeds(part)
    for model in parallel.models(part):
        for row in part.rows("overhead", model=model):
            split = f"With no pipelining, {parallel.strategy_phrase(row['labels'])}"
            yield ranking.change(split, f"the step time of {model}", row)
        if not (gains := part.select("gain_from_pipelining", model=model)).empty:
            yield _gain(model, frames.largest(gains))
        yield from _different_cuts(part, model)
    for model in parallel.models(part):
        if not (bubbles := part.select("bubble", model=model)).empty:
            yield _bubbles(part, frames.rows_of(bubbles))
            most_micro_batches = bubbles.drop_duplicates("strategy", keep="last")
            yield from (_timeline(part, row) for row in frames.rows_of(most_micro_batches))
    rows = [
        row.copy()
        for piped in part.rows("bubble")
        for metric in _COMPARED_METRICS
        for row in part.rows(metric, **piped["labels"])
    ]
    for row in rows:
        row.pop("resources", None)
    if rows:
        yield row_tables.pivot("Measured and predicted time and bubble", rows, shown=True)


def _gain(model: str, best: Row) -> str:
    speed = f"{quantity(best)} the speed ({parallel.strategy_phrase(best['labels'])})"
    effect = f"gives {model} at most {speed}"
    if not ranking.differs_from(best, 1):
        effect = f"gives {model} {speed}, which is inconclusive"
    return f"Against one device with the same micro-batches, pipelining alone {effect}."


def _different_cuts(part: RecordPart, model: str) -> Iterator[str]:
    plain, finer = (
        ", ".join(
            row["ends with"] for row in part.table("Placement", model=model, strategy=name)[:-1]
        )
        for name in ("split", "interleaved")
    )
    if finer:
        yield (
            f"Interleaved cuts {model} after {finer}, balanced from layer times. The others cut it"
            f" after {plain}, so they may differ in balance as well as in schedule."
        )


def _bubbles(part: RecordPart, rows: list[Row]) -> Plot:
    def beside(metric: str) -> list[float | None]:
        return [
            found["value"] if (found := part.one(metric, **r["labels"])) else None for r in rows
        ]

    least = min(rows, key=lambda row: row["value"])
    model, name = least["labels"]["model"], parallel.strategy_phrase(least["labels"])
    finding = f"It is least for {name}: {quantity(least)}."
    if tied := ranking.ties(least, rows):
        others = ranking.not_apart_from([parallel.strategy_phrase(row["labels"]) for row in tied])
        finding = f"It is {quantity(least)} for {name}. {others}"
    caption = f"The idle share of the ranks for {model}. {finding}"
    marks = ("(p-1)/(vm+p-1)", beside("ideal_bubble"))
    plot = plots.bars(
        parallel.plot_name(part, "bubble", model),
        caption + " p ranks, m micro-batches, v stages on a rank.",
        rows,
        parallel.strategy_name,
        "Bubble",
        colour=lambda r: r["strategy"],
        marks=marks,
        title="Pipeline bubble",
    )

    def draw(axes: Any) -> None:
        axes.plot(beside("predicted_bubble"), range(len(rows)), "kx", label="from stage times")
        plot.draw(axes)

    return replace(plot, draw=draw)


def _timeline(part: RecordPart, bubble: Row) -> Plot:
    labels = bubble["labels"]
    tasks = part.table("Timeline", **labels)
    end = max(task["end_s"] for task in tasks)
    divisor, unit = formatting.scale("s", [end])

    def draw(axes: Any) -> None:
        palette, handles = plots.colours(task["kind"] for task in tasks), {}
        for task in tasks:
            start, length = task["start_s"] / divisor, (task["end_s"] - task["start_s"]) / divisor
            style = {"color": palette[task["kind"]], "edgecolor": "white", "linewidth": 0.3}
            handles[task["kind"]] = axes.barh(task["rank"], length, 0.75, start, **style)
            if task["micro_batch"] >= 0 and length > 0.02 * end / divisor:
                shade = "white" if task["kind"] == "forward" else "black"
                axes.text(
                    start + length / 2,
                    task["rank"],
                    task["micro_batch"] + 1,
                    ha="center",
                    va="center",
                    fontsize=5.5,
                    color=shade,
                )
        axes.set_yticks(range(labels["ranks"]), [f"rank {rank}" for rank in range(labels["ranks"])])
        axes.set(
            xlabel=f"Time ({unit})", xlim=(0, end / divisor), ylim=(labels["ranks"] - 0.5, -0.5)
        )
        plots.legend(axes, list(handles.values()), list(handles))

    caption = f"The bubble is {quantity(bubble)}. This is the median step, numbered by micro-batch."
    title = f"Timeline of {parallel.strategy_name(labels)}: {labels['model']}"
    name = parallel.plot_name(part, f"timeline-{labels['strategy']}", labels["model"])
    return Plot(name, caption, draw, 0.7 + 0.25 * labels["ranks"], title)
