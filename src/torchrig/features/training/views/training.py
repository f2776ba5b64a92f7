"""Speed, MFU and memory of each model and variant, and their paired ratios."""

from collections.abc import Iterator
from typing import Any

from torchrig.core.formatting import percent, quantity
from torchrig.core.record import UNDERCOUNTED, Row, doubt
from torchrig.report import ranking
from torchrig.report.document import Item
from torchrig.report.figures import plots
from torchrig.report.results import frames
from torchrig.report.results.parts import RecordPart
from torchrig.report.tables import row_tables

# report/views.py reads these names, and says what each means.
IDENTIFIED_BY = ("the loss is finite", "gradients as in the plain step")


def view(part: RecordPart) -> Iterator[Item]:
    if not part.rows("time"):
        return
    metric = _speed_metric(part)
    headline = _headline(part, metric)
    yield headline
    yield from _highest_mfu(part, metric)
    yield from _flop_sentences(part)
    for ratio in part.rows("time_ratio"):
        yield _ratio_sentence(part, ratio)
    for compiling in part.rows("compile_time"):
        error = part.one("relative_error", **compiling["labels"], tensors="gradients")
        effect = f", and changes the gradients by {quantity(error)}" if error else ""
        yield f"Compiling {_name(compiling['labels'])} took {quantity(compiling)}{effect}."
    for peak in part.rows("peak"):
        dtype = peak["labels"].get("dtype") or peak.get("peak_candidate")
        for_dtype = f" for {dtype}" if dtype else ""
        yield f"MFU is a share of {quantity(peak)}{for_dtype} ({peak['labels']['source']})."

    axis = "Time of a step" if metric == "time" else "Training throughput"
    yield _bars("speed", headline, part.rows(metric), axis)
    memory = part.rows("peak_memory")
    if memory:
        yield _bars("memory", _least_memory(memory), memory, "Peak memory of a step")
    yield from _tables(part, metric)


def _speed_metric(part: RecordPart) -> str:
    """Return the metric that steps are compared by: a rate that all of them have, or else time."""
    for metric in ("tokens_per_s", "throughput"):
        if len(part.rows(metric)) == len(part.rows("time")):
            return metric
    return "time"


def _tables(part: RecordPart, speed_metric: str) -> Iterator[Item]:
    rate_metrics = ["tokens_per_s", "throughput"] if speed_metric == "time" else [speed_metric]
    rows = []
    for metric in ("time", *rate_metrics, "mfu", "peak_memory"):
        rows += part.rows(metric)
    yield row_tables.pivot("One training step", rows, shown=True)

    executed = part.rows("executed_flops_per_step")
    if executed:
        title = "FLOPs of a step: the model's own, which MFU counts, and with recomputation"
        yield row_tables.pivot(title, part.rows("flops_per_step") + executed, shown=True)


def _fastest(part: RecordPart, metric: str) -> Row:
    speeds = part.select(metric)
    return frames.smallest(speeds) if metric == "time" else frames.largest(speeds)


def _headline(part: RecordPart, metric: str) -> str:
    """State the fastest step's speed. It is called the fastest only if no other ties with it."""
    rows = part.rows(metric)
    best = _fastest(part, metric)
    name = _name(best["labels"])
    speed = quantity(best)
    if metric == "time":
        speed = f"a step in {speed}"
    mfu = part.one("mfu", **best["labels"])
    if mfu:
        speed += f", at an MFU of {quantity(mfu)}"

    text = f"{name} trains {speed}."
    tied = ranking.ties(best, rows, part.pairs.are_apart)
    if tied:
        text += " " + ranking.not_apart_from([_name(row["labels"]) for row in tied])
    elif len(rows) > 1:
        lead = "has the shortest step" if metric == "time" else "trains fastest"
        text = f"{name} {lead}: {speed.removeprefix('a step in ')}."
    return text + _undercount_note(mfu)


def _undercount_note(mfu: Row | None) -> str:
    warning = doubt(mfu, (UNDERCOUNTED,)) if mfu else None
    return f" That MFU is {warning}." if warning else ""


def _highest_mfu(part: RecordPart, metric: str) -> Iterator[str]:
    """Name the step with the highest MFU, if that is clearly another one than the fastest."""
    rows = part.rows("mfu")
    if not rows or any(doubt(row, (UNDERCOUNTED,)) for row in rows):
        return
    best = frames.largest(part.select("mfu"))
    if best["labels"] == _fastest(part, metric)["labels"]:
        return
    if not ranking.ties(best, rows, part.pairs.are_apart):
        yield f"{_name(best['labels'])} has the highest MFU: {quantity(best)}."


def _flop_sentences(part: RecordPart) -> Iterator[str]:
    """Say where an MFU misses some FLOPs, exceeds 100%, or leaves out recomputation."""
    for mfu in part.rows("mfu", variant="plain"):
        warning = doubt(mfu, (UNDERCOUNTED,))
        if warning:
            value = quantity(mfu).removesuffix(f" ({UNDERCOUNTED})")
            yield f"The MFU of {_name(mfu['labels'])}, {value}, is {warning}."
    if any(mfu["value"] > 100 and not doubt(mfu) for mfu in part.rows("mfu")):
        yield (
            "An MFU can exceed 100%, since it counts FLOPs that kernels skip, such as the masked"
            " half of causal attention."
        )
    for executed in part.rows("executed_flops_per_step"):
        useful = part.one("flops_per_step", **executed["labels"])
        if useful and executed["value"] > useful["value"] > 0:
            more = percent(executed["value"] / useful["value"] - 1)
            name = _name(executed["labels"])
            yield f"Recomputation adds {more} to the FLOPs of {name}, which its MFU leaves out."


def _least_memory(rows: list[Row]) -> str:
    least = min(rows, key=lambda row: row["value"])
    name = _name(least["labels"])
    size = quantity(least)
    tied_names = [_name(row["labels"]) for row in ranking.ties(least, rows)]
    if tied_names:
        return f"{name} needs {size}. {ranking.not_apart_from(tied_names)}"
    return f"{name} needs the least, {size}." if len(rows) > 1 else f"{name} needs {size}."


def _name(labels: dict[str, Any]) -> str:
    if labels["variant"] == "plain":
        return str(labels["model"])
    return f"{labels['model']} with {labels['variant']}"


def _ratio_sentence(part: RecordPart, ratio: Row) -> str:
    """State a variant's time over its plain step's, or a plain step's over the first model's."""
    labels = ratio["labels"]
    compares_models = labels["variant"] == "plain"
    if "per" in ratio:  # the steps differ in size, so the ratio is for each token or sample
        baseline = f"{labels['baseline']} for each {ratio['per']}"
    elif compares_models:
        baseline = f"a step of {labels['baseline']}"
    else:
        baseline = "its plain step"
    text = f"{_name(labels)} takes {quantity(ratio)} the time of {baseline} ({ratio['verdict']})"
    inputs = {line["model"]: line["inputs"] for line in part.table("Models")}
    if compares_models and inputs[labels["model"]] != inputs[labels["baseline"]]:
        text += ", on inputs of other shapes"
    return text + "."


def _bars(name: str, caption: str, rows: list[Row], axis: str) -> Item:
    return plots.bars(name, caption, rows, _name, axis, colour=lambda labels: labels["model"])
