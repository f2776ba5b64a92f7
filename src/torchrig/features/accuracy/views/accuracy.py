"""Shows an accuracy compare in the report: the layers at fault, and each call's error.

A call's depth is its place in the order in which calls end. Its local error is what it makes when
it runs alone, on the reference's inputs. Its inherited error is what it has in a run of the whole
model, which includes the errors of the calls before it.
"""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from torchrig.core.errors import counted, listed
from torchrig.core.formatting import plain
from torchrig.report import style
from torchrig.report.document import Item, Plot, label_with_model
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
        items = _model_items(part.of_model(model))
        yield from items if len(models) == 1 else label_with_model(model, items)


def _model_items(part: RecordPart) -> Iterator[Item]:
    culprit_count = part.one("culprits")
    if not culprit_count:
        return
    calls = part.table("Verdicts")
    headline = _headline(part, calls, culprit_count["labels"])
    yield headline

    medians = part.rows("median_relative_error")
    if medians:
        sizes = ", ".join(
            f"{plain(row['value'], 2)} for {row['labels']['tensors']}s" for row in medians
        )
        yield (
            "End to end, where each layer inherits the errors before it, the median relative error"
            f" is {sizes}."
        )
    yield _depth_plot(part, calls, headline)

    doubtful = [call for call in calls if call["verdict"] not in _CLEARED]
    if doubtful:
        yield _doubtful_calls_table(doubtful)


def _headline(part: RecordPart, calls: list[dict[str, Any]], labels: dict[str, Any]) -> str:
    """Say which layers are at fault, and before that whatever could not be checked."""
    culprits = distinct(
        call["name"] or "the model itself" for call in calls if call["verdict"] in _FAULTY
    )
    unchecked = _describe_unchecked(part)
    if culprits:
        outcome = f"At fault: {listed(culprits, 5)}"
    else:
        outcome = "No fault was found" if unchecked else "No layer is at fault"
    if unchecked:
        outcome = f"Incomplete: {' and '.join(unchecked)}. {outcome}"

    candidates = part.table("Candidates")
    subject = candidates[0]["candidate"] if candidates else labels["model"]
    if subject != labels["model"]:
        subject += f", against {labels['model']},"
    tally = ", ".join(
        f"{row['value']:,.0f} {row['labels']['verdict']}" for row in part.rows("calls")
    )
    return f"{outcome} in {subject} in {labels['precision']} (calls: {tally})."


def _describe_unchecked(part: RecordPart) -> list[str]:
    unchecked = []
    missed = part.one("unchecked_calls")
    if missed and missed["value"]:
        unchecked.append(f"{counted(int(missed['value']), 'call')} could not be checked")
    skipped = part.one("skipped_checks")
    if skipped and skipped["value"]:
        unchecked.append(f"{counted(int(skipped['value']), 'check')} could not be made")
    return unchecked


def _doubtful_calls_table(calls: list[dict[str, Any]]) -> Item:
    columns = ["name", "module", "verdict", "direction", "tensor", "reason", "error", "explained"]
    for optional in ("operator", "source"):
        if any(call.get(optional) for call in calls):
            columns.append(optional)
    lines = [{column: call[column] for column in columns} for call in calls]
    return row_tables.tabulate_facts(
        "Calls that are faulty or could not be cleared", lines, shown=True
    )


def _inherited_errors(part: RecordPart) -> dict[str, pd.Series]:
    """Return each call's worst end-to-end error by its position, for forward and for backward."""
    errors = part.facts("End to end")
    calls = part.facts("Verdicts")
    if errors.empty:
        return {}
    errors["relative"] = errors["relative"].astype(float)  # NaN stays, and breaks the line
    depths = calls[["name", "call"]].assign(depth=calls.index + 1)
    errors = errors[errors["relative"] != 0].merge(depths, on=["name", "call"])
    directions = errors["kind"].map({"output": "forward", "output gradient": "backward"})
    return {
        f"inherited, {direction}": group.groupby("depth")["relative"].max()
        for direction, group in errors.groupby(directions, sort=False)
    }


def _depth_plot(part: RecordPart, calls: list[dict[str, Any]], headline: str) -> Plot:
    inherited = _inherited_errors(part)
    by_depth = dict(enumerate(calls, start=1))
    local = {depth: call["local_error"] for depth, call in by_depth.items() if call["local_error"]}
    faults = {depth: call for depth, call in by_depth.items() if call["verdict"] in _FAULTY}

    def draw(axes: Any) -> None:
        colours = (style.BLUE, style.ORANGE)
        for (name, errors), colour in zip(inherited.items(), colours, strict=False):
            axes.plot(errors.index, errors, color=colour, linewidth=0.9, label=name)
        axes.plot(
            list(local),
            list(local.values()),
            "o",
            color=style.GREEN,
            markersize=1.8,
            label="local, forward",
        )
        _mark_faults(axes, faults)

        if inherited or local:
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


def _mark_faults(axes: Any, faults: dict[int, dict[str, Any]]) -> None:
    """Draw a line at the depth of each faulty call, with its name if there are only a few."""
    for index, (depth, call) in enumerate(faults.items()):
        legend_label = "culprit" if index == 0 else None
        axes.axvline(depth, color=style.RED, linewidth=0.7, linestyle="--", label=legend_label)
        if call["error"]:
            axes.plot(depth, call["error"], "X", color=style.RED, markersize=5)
        if len(faults) <= 6:
            axes.text(
                depth,
                0.03,
                short(call["name"], 30),
                transform=axes.get_xaxis_transform(),
                rotation=90,
                ha="right",
                va="bottom",
                color=style.RED,
                fontsize=6,
            )
