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
    models = parallel.models_by_size(part)
    for model in models:
        for overhead in part.rows("overhead", model=model):
            subject = f"With no pipelining, {parallel.strategy_phrase(overhead['labels'])}"
            yield ranking.change(subject, f"the step time of {model}", overhead)
        gains = part.select("gain_from_pipelining", model=model)
        if not gains.empty:
            yield _describe_gain(model, frames.largest(gains))
        yield from _note_different_cuts(part, model)

    for model in models:
        bubbles = part.select("bubble", model=model)
        if bubbles.empty:
            continue
        yield _plot_bubbles(part, frames.rows_of(bubbles))
        last_of_each_schedule = bubbles.drop_duplicates("strategy", keep="last")
        for bubble in frames.rows_of(last_of_each_schedule):
            yield _plot_timeline(part, bubble)

    yield from _prediction_table(part)


def _prediction_table(part: RecordPart) -> Iterator[Item]:
    rows = []
    for bubble in part.rows("bubble"):
        for metric in _COMPARED_METRICS:
            rows += [row.copy() for row in part.rows(metric, **bubble["labels"])]
    for row in rows:
        row.pop("resources", None)
    if rows:
        yield row_tables.pivot("Measured and predicted time and bubble", rows, shown=True)


def _describe_gain(model: str, best: Row) -> str:
    speed = f"{quantity(best)} the speed ({parallel.strategy_phrase(best['labels'])})"
    if ranking.differs_from(best, 1):
        effect = f"gives {model} at most {speed}"
    else:
        effect = f"gives {model} {speed}, which is inconclusive"
    return f"Against one device with the same micro-batches, pipelining alone {effect}."


def _note_different_cuts(part: RecordPart, model: str) -> Iterator[str]:
    def list_cuts(strategy: str) -> str:
        stages = part.table("Placement", model=model, strategy=strategy)
        return ", ".join(stage["ends with"] for stage in stages[:-1])  # the last ends at no cut

    interleaved_cuts = list_cuts("interleaved")
    if interleaved_cuts:
        yield (
            f"Interleaved cuts {model} after {interleaved_cuts}, balanced from layer times. The"
            f" others cut it after {list_cuts('split')}, so they may differ in balance as well as"
            " in schedule."
        )


def _plot_bubbles(part: RecordPart, bubbles: list[Row]) -> Plot:
    """Plot the measured bubbles as bars, with marks for the formula and for the prediction."""

    def values_of(metric: str) -> list[float | None]:
        rows = [part.one(metric, **bubble["labels"]) for bubble in bubbles]
        return [row["value"] if row else None for row in rows]

    least = min(bubbles, key=lambda row: row["value"])
    model = least["labels"]["model"]
    name = parallel.strategy_phrase(least["labels"])
    tied = ranking.ties(least, bubbles)
    if tied:
        others = ranking.not_apart_from([parallel.strategy_phrase(row["labels"]) for row in tied])
        finding = f"It is {quantity(least)} for {name}. {others}"
    else:
        finding = f"It is least for {name}: {quantity(least)}."

    plot = plots.bars(
        parallel.plot_name(part, "bubble", model),
        f"The idle share of the ranks for {model}. {finding}"
        " p ranks, m micro-batches, v stages on a rank.",
        bubbles,
        label=parallel.strategy_name,
        axis="Bubble",
        colour=lambda labels: labels["strategy"],
        marks=("(p-1)/(vm+p-1)", values_of("ideal_bubble")),
        title="Pipeline bubble",
    )

    def draw(axes: Any) -> None:
        predicted = values_of("predicted_bubble")
        axes.plot(predicted, range(len(bubbles)), "kx", label="from stage times")
        plot.draw(axes)

    return replace(plot, draw=draw)


def _plot_timeline(part: RecordPart, bubble: Row) -> Plot:
    """Plot a row for each rank, with a bar for each task of the median step."""
    labels = bubble["labels"]
    ranks = labels["ranks"]
    tasks = part.table("Timeline", **labels)
    step_s = max(task["end_s"] for task in tasks)
    divisor, unit = formatting.scale("s", [step_s])

    def draw(axes: Any) -> None:
        palette = plots.colours(task["kind"] for task in tasks)
        bar_by_kind = {}  # for the legend
        for task in tasks:
            kind = task["kind"]
            start = task["start_s"] / divisor
            length = (task["end_s"] - task["start_s"]) / divisor
            style = {"color": palette[kind], "edgecolor": "white", "linewidth": 0.3}
            bar_by_kind[kind] = axes.barh(task["rank"], length, height=0.75, left=start, **style)

            has_room_for_text = length > 0.02 * step_s / divisor
            has_micro_batch = task["micro_batch"] >= 0  # the optimizer's task has -1
            if has_micro_batch and has_room_for_text:
                axes.text(
                    start + length / 2,
                    task["rank"],
                    task["micro_batch"] + 1,
                    ha="center",
                    va="center",
                    fontsize=5.5,
                    color="white" if kind == "forward" else "black",
                )

        axes.set_yticks(range(ranks), [f"rank {rank}" for rank in range(ranks)])
        axes.set(xlabel=f"Time ({unit})", xlim=(0, step_s / divisor), ylim=(ranks - 0.5, -0.5))
        plots.legend(axes, list(bar_by_kind.values()), list(bar_by_kind))

    return Plot(
        parallel.plot_name(part, f"timeline-{labels['strategy']}", labels["model"]),
        f"The bubble is {quantity(bubble)}. This is the median step, numbered by micro-batch.",
        draw,
        height_in=0.7 + 0.25 * ranks,
        title=f"Timeline of {parallel.strategy_name(labels)}: {labels['model']}",
    )
