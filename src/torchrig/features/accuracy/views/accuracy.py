"""Local and inherited error along the model's depth."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from torchrig.core.errors import counted, listed
from torchrig.core.formatting import plain
from torchrig.report import style
from torchrig.report.document import Item, Plot, of_model
from torchrig.report.figures import plots
from torchrig.report.figures.figure_labels import short
from torchrig.report.results.parts import RecordPart
from torchrig.report.results.records import distinct
from torchrig.report.tables import row_tables

_FAULTY = ("faulty", "overflow or NaN")
_CLEARED = ("sound", "judged within its parent")

IDENTIFIED_BY = ("planted fault",)


def view(part: RecordPart) -> Iterator[Item]:
    models = part.values("model", "culprits")
    for model in models:
        items = _of_model(part.of_model(model))
        yield from items if len(models) == 1 else of_model(model, items)


def _of_model(part: RecordPart) -> Iterator[Item]:
    if not (count := part.one("culprits")):
        return
    calls, labels = part.table("Verdicts"), count["labels"]
    culprits = distinct(
        call["name"] or "the model itself" for call in calls if call["verdict"] in _FAULTY
    )
    tally = ", ".join(
        f"{row['value']:,.0f} {row['labels']['verdict']}" for row in part.rows("calls")
    )
    named = f"At fault: {listed(culprits, 5)}" if culprits else "No layer is at fault"
    gaps = []
    if (missed := part.one("unchecked_calls")) and missed["value"]:
        gaps.append(f"{counted(int(missed['value']), 'call')} could not be checked")
    if (skipped := part.one("skipped_checks")) and skipped["value"]:
        gaps.append(f"{counted(int(skipped['value']), 'check')} could not be made")
    if gaps:
        named = f"Incomplete: {' and '.join(gaps)}. {named if culprits else 'No fault was found'}"
    judged = next((row["candidate"] for row in part.table("Candidates")), labels["model"])
    if judged != labels["model"]:
        judged += f", against {labels['model']},"
    headline = f"{named} in {judged} in {labels['precision']} (calls: {tally})."
    yield headline
    if medians := part.rows("median_relative_error"):
        sizes = ", ".join(
            f"{plain(row['value'], 2)} for {row['labels']['tensors']}s" for row in medians
        )
        yield (
            "End to end, where each layer inherits the errors before it, the median relative error"
            f" is {sizes}."
        )
    yield _along_depth(part, calls, headline)
    if doubtful := [call for call in calls if call["verdict"] not in _CLEARED]:
        kept = ["name", "module", "verdict", "direction", "tensor", "reason", "error", "explained"]
        kept += [key for key in ("operator", "source") if any(call.get(key) for call in doubtful)]
        yield row_tables.of_facts(
            "Calls that are faulty or could not be cleared",
            [{k: c[k] for k in kept} for c in doubtful],
            shown=True,
        )


def _inherited(part: RecordPart) -> dict[str, pd.Series]:
    """Returns each call's worst end-to-end error by its position, for forward and for backward."""
    errors, calls = part.facts("End to end"), part.facts("Verdicts")
    if errors.empty:
        return {}
    errors["relative"] = errors["relative"].astype(float)  # NaN stays, and breaks the line
    depths = calls[["name", "call"]].assign(depth=calls.index + 1)
    errors = errors[errors["relative"] != 0].merge(depths, on=["name", "call"])
    directions = errors["kind"].map({"output": "forward", "output gradient": "backward"})
    return {
        f"inherited, {direction}": own.groupby("depth")["relative"].max()
        for direction, own in errors.groupby(directions, sort=False)
    }


def _along_depth(part: RecordPart, calls: list[dict[str, Any]], headline: str) -> Plot:
    series = _inherited(part)
    local = {
        index + 1: call["local_error"] for index, call in enumerate(calls) if call["local_error"]
    }
    faults = [(index + 1, call) for index, call in enumerate(calls) if call["verdict"] in _FAULTY]

    def draw(axes: Any) -> None:
        for (name, points), colour in zip(series.items(), (style.BLUE, style.ORANGE), strict=False):
            axes.plot(points.index, points, color=colour, linewidth=0.9, label=name)
        axes.plot(
            list(local),
            list(local.values()),
            "o",
            color=style.GREEN,
            markersize=1.8,
            label="local, forward",
        )
        for index, (at, call) in enumerate(faults):
            axes.axvline(
                at,
                color=style.RED,
                linewidth=0.7,
                linestyle="--",
                label=None if index else "culprit",
            )
            if call["error"]:
                axes.plot(at, call["error"], "X", color=style.RED, markersize=5)
            if len(faults) <= 6:
                text_style = {
                    "rotation": 90,
                    "ha": "right",
                    "va": "bottom",
                    "color": style.RED,
                    "fontsize": 6,
                }
                axes.text(
                    at,
                    0.03,
                    short(call["name"], 30),
                    transform=axes.get_xaxis_transform(),
                    **text_style,
                )
        if series or local:
            plots.log_axis(axes.yaxis)
        axes.set(
            xlabel="Module call, in order of completion",
            ylabel="Relative error",
            xlim=(0, len(calls) + 1),
        )
        axes.grid()
        plots.legend(axes)

    caption = (
        f"{headline} A call's local error is against float64. Exact results are not drawn, and a"
        " line breaks at NaN."
    )
    return Plot("depth", caption, draw, 2.5, "Error along the model's depth")
