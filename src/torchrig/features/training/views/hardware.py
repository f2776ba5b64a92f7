"""The recommended settings, the effect of aligned matmul sizes, and the best batch size."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torchrig.core import formatting
from torchrig.core.formatting import quantity
from torchrig.core.record import Row, doubt
from torchrig.report import headers, ranking
from torchrig.report.document import Code, Item, Table
from torchrig.report.figures import plots
from torchrig.report.results.parts import RecordPart

# report/views.py reads these names, and says what each means.
IDENTIFIED_BY = (
    "padded with ones",
    "Results against the defaults",
    "rate_over_aligned",
    "largest_batch",
)
HIDDEN_TABLES = ("Recommendation",)


def view(part: RecordPart) -> Iterator[Item]:
    yield from _tuning(part)
    for model in part.values("model", "largest_batch"):
        yield from _batch_sizes(part, model)
    yield from _alignment(part)
    yield _device_table(part)


def _tuning(part: RecordPart) -> Iterator[Item]:
    recommendations = part.table("Recommendation")
    advice = {line["model"]: _advice(part, line) for line in recommendations}
    if advice:
        yield " ".join(advice.values())

    for line in recommendations:
        model = line["model"]
        if line["paste"]:
            yield Code(f"Lines to paste for {model}", line["paste"])
        ratios = part.rows("time_ratio", model=model)
        if ratios:
            yield plots.bars(
                f"tuning-{model}",
                f"{advice[model]} The dashed line is the defaults' time.",
                ratios,
                _setting_name,
                "Time relative to the defaults",
                colour=lambda labels: labels["part"],
                title="Step time under each setting",
                baseline=1,
            )
    for compiling in part.rows("compile_time"):
        yield f"Compiling {compiling['labels']['model']} took {quantity(compiling)}."


def _device_table(part: RecordPart) -> Table:
    body = []
    for name, value in part.environment.get("hardware", {}).items():
        if name == "memory_bytes" and value:
            text = formatting.amount(value, "B")
        else:
            text = formatting.plain(value) or "none"
        body.append([headers.phrase(name).removesuffix(" bytes"), text])
    return Table("The device", ["Property", "Value"], body, labels=2, shown=True)


def _setting_name(labels: dict[str, Any]) -> str:
    name = str(labels["variant"])
    return f"{name} (again)" if labels["part"] == "confirmation" else name


def _advice(part: RecordPart, recommendation: dict[str, Any]) -> str:
    model = recommendation["model"]
    setting = recommendation["setting"]
    if recommendation.get("busy"):
        return f"For {model}, no setting is recommended, since the machine was busy."
    gain = part.one("time_ratio", model=model, part="confirmation", variant=setting)
    if gain:
        return f"For {model}, {setting} takes {quantity(gain)} the time."
    return f"For {model}, nothing clearly helps: keep the defaults."


def _batch_sizes(part: RecordPart, model: str) -> Iterator[Item]:
    largest = part.one("largest_batch", model=model)
    budget = part.one("memory_budget", model=model)
    assert largest and budget
    limit = "the largest" if largest["labels"]["limit"] == "memory" else "the search's limit"
    text = f"A batch of {largest['value']:,.0f} is {limit} for {model} within {quantity(budget)}"

    best = part.one("best_batch", model=model)
    if best and not doubt(best):
        rate = part.one("throughput", model=model, batch=best["value"])
        if rate:
            text += (
                f", and {best['value']:,.0f} is the smallest within 3% of the best throughput,"
                f" {quantity(rate)}"
            )
    text += "."
    yield text

    rates = part.rows("throughput", model=model)
    if rates:
        yield plots.lines(
            f"batch-{model}", text, rates, "batch", lambda _: "", "Throughput", x_axis="Batch size"
        )


def _worst_width(rates: list[Row]) -> str:
    """Return a sentence on the slowest unaligned width. Each rate is over the aligned one's."""

    def width(row: Row) -> str:
        return f"{row['labels']['width']} in {row['labels']['dtype']}"

    slower = [row for row in rates if row["value"] < 1 and ranking.differs_from(row, 1)]
    if not slower:
        return "No unaligned width is clearly slower than a multiple of 64."
    worst = min(slower, key=lambda row: row["value"])
    rate = f"{quantity(worst)} the rate of a multiple of 64"
    tied = ranking.ties(worst, rates)
    if tied:
        others = ranking.not_apart_from([width(row) for row in tied])
        return f"A width of {width(worst)} runs at {rate}. {others}"
    return f"The worst unaligned width is {width(worst)}, at {rate}."


def _width_name(labels: dict[str, Any]) -> str:
    """Label a bar, as in `float32, 496 (16n)` for a width that is a multiple of 16."""
    multiple = "odd" if labels["multiple_of"] == 1 else f"{labels['multiple_of']}n"
    return f"{labels['dtype']}, {labels['width']} ({multiple})"


def _alignment(part: RecordPart) -> Iterator[Item]:
    rates = part.rows("rate_over_aligned")
    if rates:
        headline = _worst_width(rates)
        yield headline
        plot = plots.bars(
            "alignment",
            headline,
            rates,
            _width_name,
            "Rate relative to aligned",
            colour=lambda labels: labels["dtype"],
            title="Matmul rate at unaligned widths",
            baseline=1,
        )
        yield replace(plot, names_subject=True)

    padded = part.one("time_ratio", part="padding")
    if padded:
        labels = padded["labels"]
        yield (
            f"An MLP with {labels['baseline']}, {labels['variant']}, keeps its outputs and takes"
            f" {quantity(padded)} the time ({padded['verdict']})."
        )
