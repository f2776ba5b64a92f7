"""What the views of the three parallel experiments share."""

from collections.abc import Iterator
from typing import Any

from torchrig.report import plots, tables
from torchrig.report.document import Item
from torchrig.report.numbers import quantity
from torchrig.results.records import Part

# These change the single-device step too, so their speed-ups have another baseline.
_OWN_BASELINE = ("ddp_autocast", "ddp_accumulate")
_OWN_ROUNDS = "Each strategy is timed in turns with its own baseline, and apart from the others."


def strategy_name(labels: dict[str, Any]) -> str:
    name, chunks = labels["strategy"], labels.get("micro_batches", 1)
    spread = f", {labels['ranks']} ranks" if labels["ranks"] > 2 else ""
    return name.replace(", micro-batched", "") + f", {chunks} micro-batches" * (chunks > 1) + spread


def models(part: Part) -> list[str]:
    """The largest first, since its result is the headline."""
    return [
        row["model"] for row in sorted(part.table("Models"), key=lambda row: -row["parameters"])
    ]


def best_split(part: Part, model: str) -> str:
    split = [
        row
        for row in part.rows("speedup", model=model)
        if row["labels"]["ranks"] > 1 and row["labels"].get("scaling") != "weak"
    ]
    if not split:
        alone = part.one("throughput", model=model, strategy="single device")
        speed = f"; one device trains {quantity(alone)}" if alone else ""
        return f"No split of {model} was timed{speed}."
    plain = [row for row in split if row["labels"]["strategy"] not in _OWN_BASELINE]
    best = max(plain or split, key=lambda row: row["value"])
    gain = f"{quantity(best)} the speed of {'one device' if plain else 'its own step on one rank'}"
    name, sides = strategy_name(best["labels"]), best["resources"]
    if (best["low"] or 0) > 1:
        return f"The fastest split of {model} is {name}, at {gain} ({sides})."
    return f"No split of {model} clearly gains; {name} comes closest, at {gain} ({sides})."


def speeds(part: Part) -> Iterator[Item]:
    for model in models(part):
        yield (said := best_split(part, model))
        rows = [
            row
            for row in part.rows("throughput", model=model)
            if row["labels"].get("scaling") != "weak"
            if row["labels"]["ranks"] > 1 or row["labels"]["strategy"].startswith("single device")
        ]
        if not rows:
            continue
        beside = [_timed_beside(part, row["labels"]) for row in rows]
        paired = any(beside)
        yield plots.bars(
            f"throughput-{model}",
            f"{said} " + (_OWN_ROUNDS if paired else "The dashed line is the single device."),
            rows,
            strategy_name,
            "Throughput",
            colour=lambda labels: labels["strategy"],
            baseline=None if paired else rows[0]["value"],
            marks=("its baseline on one rank", beside) if paired else None,
        )
    if part.checks:
        yield f"Checks against one device and against theory: {tables.tally(part.checks)}."


def _timed_beside(part: Part, labels: dict[str, Any]) -> float | None:
    """The throughput that a strategy's speed-up is against, where it has a baseline of its own."""
    own = part.one("throughput", model=labels["model"], strategy=labels["strategy"], ranks=1)
    return own["value"] if own and labels["ranks"] > 1 else None
