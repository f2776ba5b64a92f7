"""Time and activation memory against sequence length, and the collectives beside their formula."""

from collections.abc import Iterator

from torchrig.core.formatting import quantity
from torchrig.features.parallel.views import parallel
from torchrig.report.document import Item
from torchrig.report.figures import plots
from torchrig.report.results import frames
from torchrig.report.results.parts import RecordPart
from torchrig.report.tables import strategies

IDENTIFIED_BY = ("activation_memory",)


def view(part: RecordPart) -> Iterator[Item]:
    yield from parallel.speeds(parallel.at_longest(part))
    for model in parallel.models(part):
        memory = _memory(part, model)
        if memory:
            yield memory
        speed = parallel.best_split(parallel.at_longest(part), model)
        for metric, name, axis, caption in (
            ("time", "time", "Time of a step", speed),
            ("activation_memory", "activations", "Activations on a rank", memory),
        ):
            if len(part.values("sequence_length", metric, model=model)) > 1:
                yield plots.lines(
                    parallel.plot_name(part, name, model),
                    caption,
                    part.rows(metric, model=model),
                    "sequence_length",
                    lambda labels: parallel.strategy_name(labels | {"sequence_length": None}),
                    axis,
                    x_axis="Sequence length (tokens)",
                    scales=("log", "log"),
                )
    yield from parallel.collectives(part)


def _memory(part: RecordPart, model: str) -> str:
    rows = parallel.at_longest(part).select("activation_memory", model=model)
    if rows.empty:
        return ""
    least = min(frames.rows_of(rows), key=lambda row: row["value"])
    labels = least["labels"]
    name = strategies.name_of(labels | {"sequence_length": None})
    said = (
        f"At {labels['sequence_length']:,} tokens, {model} saves {quantity(least)} for backward on"
        f" a rank under “{name}”"
    )
    whole = frames.rows_of(rows[rows["ranks"] == 1])
    if whole and labels["ranks"] > 1:
        return f"{said}, against {quantity(whole[0])} on one device."
    return f"{said}."
