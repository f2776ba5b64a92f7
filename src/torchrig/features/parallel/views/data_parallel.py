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
    for model in parallel.models_by_size(part):
        yield from _plot_scaling(part, model, "strong", batch="fixed global batch")
        yield from _plot_scaling(part, model, "weak", batch="fixed batch per rank")
        yield from _plot_state(part, model)
    yield from _plot_loss_curves(part)
    yield from _efficiency_table(part)


def _efficiency_table(part: RecordPart) -> Iterator[Item]:
    """Strong and weak scaling become two metrics, so that each has a column of its own."""
    rows = []
    for scaling in ("strong", "weak"):
        for efficiency in part.rows("scaling_efficiency", scaling=scaling):
            row = row_tables.without_label(efficiency, "scaling")
            row["metric"] = f"{scaling} scaling"
            rows.append(row)
    if rows:
        title = "Scaling efficiency, and time waiting on communication"
        yield row_tables.pivot(title, rows + part.rows("communication_wait"), shown=True)


def _plot_scaling(part: RecordPart, model: str, scaling: str, batch: str) -> Iterator[Item]:
    """Plot each strategy's efficiency: as lines over the ranks, or as bars for one rank count."""
    efficiency = part.select("scaling_efficiency", model=model, scaling=scaling)
    if efficiency.empty:
        return
    rows = frames.rows_of(efficiency)
    name = parallel.plot_name(part, f"{scaling}-scaling", model)
    title = f"{scaling.capitalize()} scaling ({batch})"
    at_largest_rank_count = frames.where(efficiency, ranks=efficiency["ranks"].max())
    caption = _describe_fastest(part, frames.rows_of(at_largest_rank_count))
    caption += " Each strategy's efficiency is against its own step on one rank."

    if efficiency["ranks"].nunique() > 1:
        yield plots.lines(
            name,
            caption,
            rows,
            x="ranks",
            series=lambda labels: labels["strategy"],
            axis="Efficiency",
            baseline=100,
            title=title,
        )
    else:
        yield plots.bars(
            name,
            caption,
            rows,
            label=parallel.strategy_name,
            axis="Efficiency",
            colour=lambda labels: labels["strategy"],
            baseline=100,
            title=title,
        )


def _describe_fastest(part: RecordPart, efficiencies: list[Row]) -> str:
    """Name the fastest strategy. It need not be the most efficient, as a slow step scales well."""
    labels = efficiencies[0]["labels"]
    metric = parallel.speed_metric(part, labels["model"])
    speeds_and_efficiencies = []
    for efficiency in efficiencies:
        speed = part.one(metric, **efficiency["labels"])
        if speed:
            speeds_and_efficiencies.append((speed, efficiency))
    speeds = [speed for speed, _ in speeds_and_efficiencies]
    choose_best = min if metric == "time" else max
    fastest, efficiency = choose_best(speeds_and_efficiencies, key=lambda pair: pair[0]["value"])

    opening = f"At {labels['ranks']} ranks"
    name = efficiency["labels"]["strategy"]
    speed_text = f"steps of {quantity(fastest)}" if metric == "time" else quantity(fastest)
    figures = f"{speed_text} at an efficiency of {quantity(efficiency)}"
    if len(speeds) == 1:
        return f"{opening} {name} reaches {figures}."
    if ranking.ties(fastest, speeds):
        return f"{opening} it is not clear which strategy is the fastest. {name} reaches {figures}."
    return f"{opening} {name} is the fastest, with {figures}."


def _plot_state(part: RecordPart, model: str) -> Iterator[Item]:
    """Plot the bytes of training state that a rank holds, beside ZeRO's formula."""
    measured = _total_state(part, "state_per_rank", model)
    if measured.empty:
        return
    by_formula = _total_state(part, "state_by_formula", model)
    rows: list[Any] = [
        {"value": total["value"], "unit": "B", "better": "lower", "labels": total}
        for total in measured.reset_index().to_dict("records")
    ]

    least = rows[int(measured.argmin())]
    caption = f"{_name_with_ranks(least)} holds {quantity(least)}."
    tied = ranking.ties(least, rows)
    if tied:
        caption += " " + ranking.not_apart_from([_name_with_ranks(row) for row in tied])
    elif len(rows) > 1:
        caption = f"{_name_with_ranks(least)} holds the least, {quantity(least)}."

    yield plots.bars(
        parallel.plot_name(part, "state", model),
        caption,
        rows,
        label=parallel.strategy_name,
        axis="State per rank",
        colour=lambda labels: labels["strategy"],
        marks=("ZeRO formula", by_formula.reindex(measured.index).tolist()),
        title=f"Parameters, gradients and optimizer state: {model}",
    )


def _name_with_ranks(row: Row) -> str:
    return f"{row['labels']['strategy']} on {counted(row['labels']['ranks'], 'rank')}"


def _total_state(part: RecordPart, metric: str, model: str) -> pd.Series:
    """Sum the weights, gradients and optimizer state, by stage of ZeRO and number of ranks."""
    states = part.select(metric, model=model)
    if states.empty:
        return states["value"]
    zero_stages = states[states["strategy"].isin(["ddp", "zero1", "fsdp2"])]
    return zero_stages.groupby(["strategy", "ranks"], sort=False)["value"].sum()


def _plot_loss_curves(part: RecordPart) -> Iterator[Item]:
    steps = part.facts("Loss curve")
    if steps.empty:
        return
    steps["loss"] = steps["loss"].astype(float)  # NaN stays, and breaks its curve
    curves = steps.groupby(["precision", "ranks"], sort=False)

    def draw(axes: Any) -> None:
        # A colour goes with the dtype, which is the first word of "bfloat16 autocast".
        palette = plots.colours(precision.split()[0] for precision in steps["precision"])
        for index, (_, curve) in enumerate(curves):
            precision, ranks = curve.iloc[0][["precision", "ranks"]]
            name = f"{precision}, {counted(ranks, 'rank')}"
            colour = palette[precision.split()[0]]
            style = _curve_style(precision, ranks, points=len(curve))
            axes.plot(curve["step"], curve["loss"], color=colour, label=name, **style)

            nan_steps = curve["step"][curve["loss"].isna()]
            if not nan_steps.empty:
                plots.mark_gap(axes, nan_steps.iloc[0], "NaN", colour, index)
        plots.log_axis(axes.yaxis)
        axes.set(xlabel="Step", ylabel="Cross-entropy loss")
        axes.grid()
        plots.legend(axes)

    diverged = sum(curve["loss"].hasnans for _, curve in curves)
    if diverged:
        finding = f"The loss is NaN or infinite in {diverged} of {len(curves)} runs, as marked."
    else:
        first = steps["loss"].iloc[0]
        last = curves["loss"].last()
        finding = (
            f"The loss goes from {first:.3g} to between {last.min():.3g} and {last.max():.3g}."
        )
    yield Plot(
        "loss",
        f"{finding} This is a built-in MLP on synthetic data, whichever models were timed.",
        draw,
        title="Loss curve: a built-in MLP trained from a DataLoader",
        names_subject=True,
    )


def _curve_style(precision: str, ranks: int, points: int) -> dict[str, Any]:
    """The curves should coincide, so float32 is drawn wider, and several ranks as dots alone."""
    style: dict[str, Any] = {"linewidth": 0.8, "markersize": 2}
    if precision == "float32":
        style = {"linewidth": 2.4, "markersize": 4.5}
    if ranks > 1:
        style |= {"linestyle": "none", "marker": "o", "markevery": max(1, points // 24)}
    return style
