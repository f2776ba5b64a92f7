"""Time and activation memory against sequence length, and the collectives beside their formula."""

from collections.abc import Iterator
from dataclasses import replace

from torchrig.core.formatting import quantity
from torchrig.core.record import Row
from torchrig.features.parallel.views import parallel
from torchrig.report.document import Item
from torchrig.report.figures import plots
from torchrig.report.results import frames
from torchrig.report.results.parts import RecordPart
from torchrig.report.tables import strategies

IDENTIFIED_BY = ("activation_memory",)


def view(part: RecordPart) -> Iterator[Item]:
    longest = _at_longest_sequence(part)
    yield from parallel.speeds(longest)
    for model in parallel.models_by_size(part):
        memory_finding = _describe_memory(longest, model)
        if memory_finding:
            yield memory_finding
        yield from _plot_against_length(
            part,
            model,
            metric="time",
            name="time",
            axis="Time of a step",
            caption=parallel.describe_best_split(longest, model),
        )
        yield from _plot_against_length(
            part,
            model,
            metric="activation_memory",
            name="activations",
            axis="Activations on a rank",
            caption=memory_finding,
        )
    yield from parallel.collectives_table(part)


def _at_longest_sequence(part: RecordPart) -> RecordPart:
    """Return a copy that has each model's rows at its longest sequence alone."""

    def length(row: Row) -> int:
        return row["labels"].get("sequence_length", 0)

    longest_by_model: dict[str, int] = {}
    for row in part.all_rows:
        model = row["labels"]["model"]
        longest_by_model[model] = max(length(row), longest_by_model.get(model, 0))
    rows = [row for row in part.all_rows if length(row) == longest_by_model[row["labels"]["model"]]]
    return replace(part, all_rows=rows)


def _plot_against_length(
    part: RecordPart, model: str, *, metric: str, name: str, axis: str, caption: str
) -> Iterator[Item]:
    if len(part.values("sequence_length", metric, model=model)) < 2:
        return
    yield plots.lines(
        parallel.plot_name(part, name, model),
        caption,
        part.rows(metric, model=model),
        x="sequence_length",
        series=lambda labels: parallel.strategy_name(labels | {"sequence_length": None}),
        axis=axis,
        x_axis="Sequence length (tokens)",
        scales=("log", "log"),
    )


def _describe_memory(part: RecordPart, model: str) -> str:
    """Name the strategy that keeps the fewest bytes for backward, or return "" if none is known."""
    rows = part.select("activation_memory", model=model)
    if rows.empty:
        return ""
    least = min(frames.rows_of(rows), key=lambda row: row["value"])
    labels = least["labels"]
    name = strategies.name_of(labels | {"sequence_length": None})
    sentence = (
        f"At {labels['sequence_length']:,} tokens, {model} saves {quantity(least)} for backward on"
        f" a rank under “{name}”"
    )

    unsplit = frames.rows_of(rows[rows["ranks"] == 1])
    if unsplit and labels["ranks"] > 1:
        sentence += f", against {quantity(unsplit[0])} on one device"
    return f"{sentence}."
