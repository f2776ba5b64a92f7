"""Throughput, scaling, memory beside the ZeRO formula, and the loss curve."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from torchrig.core.errors import counted
from torchrig.core.formatting import quantity
from torchrig.core.record import Row
from torchrig.features.parallel.views import parallel
from torchrig.report import ranking
from torchrig.report.document import Item, Plot
from torchrig.report.figures import plots
from torchrig.report.results import frames
from torchrig.report.results.parts import RecordPart
from torchrig.report.tables import row_tables

IDENTIFIED_BY = ("Ranks in the training run", "loader_throughput")
HIDDEN_TABLES = ("Loss curve",)


def view(part: RecordPart) -> Iterator[Item]:
    yield from parallel.speeds(part)
    for model in parallel.models(part):
        yield from _scaling(part, model)
        yield from _state(part, model)
    yield from _loss_curve(part)
    efficiencies = [
        _as_own_metric(row)
        for scaling in ("strong", "weak")
        for row in part.rows("scaling_efficiency", scaling=scaling)
    ]
    if efficiencies:
        title = "Scaling efficiency, and time waiting on communication"
        yield row_tables.pivot(title, efficiencies + part.rows("communication_wait"), shown=True)


def _as_own_metric(efficiency: Row) -> Row:
    row = row_tables.without_label(efficiency, "scaling")
    row["metric"] = f"{efficiency['labels']['scaling']} scaling"
    return row


def _scaling(part: RecordPart, model: str) -> Iterator[Item]:
    for scaling, batch in (
        ("strong", "fixed global batch"),
        ("weak", "fixed batch per rank"),
    ):
        efficiency = part.select("scaling_efficiency", model=model, scaling=scaling)
        if efficiency.empty:
            continue
        rows, most = frames.rows_of(efficiency), efficiency["ranks"].max()
        name = parallel.plot_name(part, f"{scaling}-scaling", model)
        title = f"{scaling.capitalize()} scaling ({batch})"
        caption = _fastest(part, frames.rows_of(frames.where(efficiency, ranks=most)))
        caption += " Each strategy's efficiency is against its own step on one rank."
        if efficiency["ranks"].nunique() > 1:
            yield plots.lines(
                name,
                caption,
                rows,
                "ranks",
                lambda r: r["strategy"],
                "Efficiency",
                baseline=100,
                title=title,
            )
        else:
            yield plots.bars(
                name,
                caption,
                rows,
                parallel.strategy_name,
                "Efficiency",
                colour=lambda r: r["strategy"],
                baseline=100,
                title=title,
            )


def _fastest(part: RecordPart, efficiencies: list[Row]) -> str:
    """Names the fastest strategy.

    The most efficient one may not be, since a slow step scales well.
    """
    labels = efficiencies[0]["labels"]
    metric = parallel.speed_metric(part, labels["model"])
    timed = [(speed, row) for row in efficiencies if (speed := part.one(metric, **row["labels"]))]
    best, row = (min if metric == "time" else max)(timed, key=lambda pair: pair[0]["value"])
    at, name = f"At {labels['ranks']} ranks", row["labels"]["strategy"]
    speed_text = f"steps of {quantity(best)}" if metric == "time" else quantity(best)
    figures = f"{speed_text} at an efficiency of {quantity(row)}"
    if len(timed) == 1:
        return f"{at} {name} reaches {figures}."
    if ranking.ties(best, [speed for speed, _ in timed]):
        return f"{at} it is not clear which strategy is the fastest. {name} reaches {figures}."
    return f"{at} {name} is the fastest, with {figures}."


def _state(part: RecordPart, model: str) -> Iterator[Item]:
    held, formula = (_total_state(part, m, model) for m in ("state_per_rank", "state_by_formula"))
    if held.empty:
        return
    totals = held.reset_index().to_dict("records")
    rows: list[Any] = [
        {"value": t["value"], "unit": "B", "better": "lower", "labels": t} for t in totals
    ]
    least = rows[int(held.argmin())]
    caption = f"{_on_ranks(least)} holds {quantity(least)}."
    if tied := ranking.ties(least, rows):
        caption += " " + ranking.not_apart_from([_on_ranks(row) for row in tied])
    elif len(rows) > 1:
        caption = f"{_on_ranks(least)} holds the least, {quantity(least)}."
    yield plots.bars(
        parallel.plot_name(part, "state", model),
        caption,
        rows,
        parallel.strategy_name,
        "State per rank",
        colour=lambda r: r["strategy"],
        marks=("ZeRO formula", formula.reindex(held.index).tolist()),
        title=f"Parameters, gradients and optimizer state: {model}",
    )


def _on_ranks(row: Row) -> str:
    return f"{row['labels']['strategy']} on {counted(row['labels']['ranks'], 'rank')}"


def _total_state(part: RecordPart, metric: str, model: str) -> pd.Series:
    states = part.select(metric, model=model)
    if states.empty:
        return states["value"]
    sharding = states[states["strategy"].isin(["ddp", "zero1", "fsdp2"])]
    return sharding.groupby(["strategy", "ranks"], sort=False)["value"].sum()


def _loss_curve(part: RecordPart) -> Iterator[Item]:
    steps = part.facts("Loss curve")
    if steps.empty:
        return
    steps["loss"] = steps["loss"].astype(float)  # NaN stays, and breaks its curve
    curves = steps.groupby(["precision", "ranks"], sort=False)

    def draw(axes: Any) -> None:
        palette = plots.colours(precision.split()[0] for precision in steps["precision"])
        for index, (_, curve) in enumerate(curves):
            precision, ranks = curve.iloc[0][["precision", "ranks"]]
            style: dict[str, Any] = {"linewidth": 0.8, "markersize": 2}
            if precision == "float32":  # the curves should coincide, so the first is drawn wider
                style = {"linewidth": 2.4, "markersize": 4.5}
            if ranks > 1:
                style |= {"linestyle": "none", "marker": "o", "markevery": max(1, len(curve) // 24)}
            name, colour = f"{precision}, {counted(ranks, 'rank')}", palette[precision.split()[0]]
            axes.plot(curve["step"], curve["loss"], color=colour, label=name, **style)
            if (lost := curve["step"][curve["loss"].isna()]).size:
                plots.mark_gap(axes, lost.iloc[0], "NaN", colour, index)
        plots.log_axis(axes.yaxis)
        axes.set(xlabel="Step", ylabel="Cross-entropy loss")
        axes.grid()
        plots.legend(axes)

    first, ends = steps["loss"].iloc[0], curves["loss"].last()
    caption = f"The loss goes from {first:.3g} to between {ends.min():.3g} and {ends.max():.3g}."
    if diverged := sum(curve["loss"].hasnans for _, curve in curves):
        caption = f"The loss is NaN or infinite in {diverged} of {len(curves)} runs, as marked."
    yield Plot(
        "loss",
        f"{caption} This is a built-in MLP on synthetic data, whichever models were timed.",
        draw,
        title="Loss curve: a built-in MLP trained from a DataLoader",
        names_subject=True,
    )
