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

IDENTIFIED_BY = (
    "padded with ones",
    "Results against the defaults",
    "rate_over_aligned",
    "largest_batch",
)
HIDDEN_TABLES = ("Recommendation",)


def view(part: RecordPart) -> Iterator[Item]:
    advice = {
        row["model"]: _advice(part, row["model"], row["setting"], busy=row.get("busy", False))
        for row in part.table("Recommendation")
    }
    if advice:
        yield " ".join(advice.values())
    for row in part.table("Recommendation"):
        if row["paste"]:
            yield Code(f"Lines to paste for {row['model']}", row["paste"])
        if ratios := part.rows("time_ratio", model=row["model"]):
            caption = f"{advice[row['model']]} The dashed line is the defaults' time."
            yield plots.bars(
                f"tuning-{row['model']}",
                caption,
                ratios,
                _setting_name,
                "Time relative to the defaults",
                colour=lambda r: r["part"],
                title="Step time under each setting",
                baseline=1,
            )
    for compiling in part.rows("compile_time"):
        yield f"Compiling {compiling['labels']['model']} took {quantity(compiling)}."
    yield from _batches(part)
    yield from _alignment(part)
    facts = part.environment.get("hardware", {}).items()
    body = [
        [
            headers.phrase(k).removesuffix(" bytes"),
            formatting.amount(v, "B")
            if k == "memory_bytes" and v
            else formatting.plain(v) or "none",
        ]
        for k, v in facts
    ]
    yield Table("The device", ["Property", "Value"], body, 2, shown=True)


def _setting_name(labels: dict[str, Any]) -> str:
    name = str(labels["variant"])
    return f"{name} (again)" if labels["part"] == "confirmation" else name


def _advice(part: RecordPart, model: str, setting: str, *, busy: bool) -> str:
    if busy:
        return f"For {model}, no setting is recommended, since the machine was busy."
    if gain := part.one("time_ratio", model=model, part="confirmation", variant=setting):
        return f"For {model}, {setting} takes {quantity(gain)} the time."
    return f"For {model}, nothing clearly helps: keep the defaults."


def _batches(part: RecordPart) -> Iterator[Item]:
    for model in part.values("model", "largest_batch"):
        largest, budget, best = (
            part.one(m, model=model) for m in ("largest_batch", "memory_budget", "best_batch")
        )
        assert largest and budget
        limit = "the search's limit" if largest["labels"]["limit"] == "max_batch" else "the largest"
        said = (
            f"A batch of {largest['value']:,.0f} is {limit} for {model} within {quantity(budget)}"
        )
        if (
            best
            and not doubt(best)
            and (rate := part.one("throughput", model=model, batch=best["value"]))
        ):
            said += (
                f", and {best['value']:,.0f} is the smallest within 3% of the best throughput,"
                f" {quantity(rate)}"
            )
        yield said + "."
        if rates := part.rows("throughput", model=model):
            yield plots.lines(
                f"batch-{model}",
                said + ".",
                rates,
                "batch",
                lambda _: "",
                "Throughput",
                x_axis="Batch size",
            )


def _worst_width(rates: list[Row]) -> str:
    def width(row: Row) -> str:
        return f"{row['labels']['width']} in {row['labels']['dtype']}"

    slower = [row for row in rates if row["value"] < 1 and ranking.differs_from(row, 1)]
    if not slower:
        return "No unaligned width is clearly slower than a multiple of 64."
    worst = min(slower, key=lambda row: row["value"])
    rate = f"{quantity(worst)} the rate of a multiple of 64"
    if tied := ranking.ties(worst, rates):
        others = ranking.not_apart_from([width(row) for row in tied])
        return f"A width of {width(worst)} runs at {rate}. {others}"
    return f"The worst unaligned width is {width(worst)}, at {rate}."


def _alignment(part: RecordPart) -> Iterator[Item]:
    if rates := part.rows("rate_over_aligned"):
        yield (said := _worst_width(rates))
        plot = plots.bars(
            "alignment",
            said,
            rates,
            lambda r: (
                f"{r['dtype']}, {r['width']}"
                f" ({'odd' if r['multiple_of'] == 1 else str(r['multiple_of']) + 'n'})"
            ),
            "Rate relative to aligned",
            colour=lambda r: r["dtype"],
            title="Matmul rate at unaligned widths",
            baseline=1,
        )
        yield replace(plot, names_subject=True)
    if padded := part.one("time_ratio", part="padding"):
        labels = padded["labels"]
        yield (
            f"An MLP with {labels['baseline']}, {labels['variant']}, keeps its outputs and takes"
            f" {quantity(padded)} the time ({padded['verdict']})."
        )
