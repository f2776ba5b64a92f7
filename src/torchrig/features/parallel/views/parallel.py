"""What the views of the parallel experiments share."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from torchrig.core.formatting import quantity
from torchrig.core.record import OUTCOMES, Row
from torchrig.report import ranking
from torchrig.report.document import Item
from torchrig.report.figures import plots
from torchrig.report.results import frames
from torchrig.report.results.parts import RecordPart
from torchrig.report.tables import row_tables, strategies

# The speed-up of these strategies is not against the plain step on one device, but against a step
# with the same autocast or accumulation.
_OWN_BASELINE = ("ddp_autocast", "ddp_accumulate")


def view(part: RecordPart) -> Iterator[Item]:
    """The view of an experiment that runs a user's own parallel strategies."""
    yield from speeds(part)


def strategy_name(labels: dict[str, Any]) -> str:
    """Name a strategy in a figure."""
    name = strategies.name_of(labels)
    if labels["ranks"] > 2 and not labels.get("mesh"):
        name += f", {labels['ranks']} ranks"
    return name


def strategy_phrase(labels: dict[str, Any]) -> str:
    """Name a strategy in a sentence. The quotes set off names such as `split` and `own`."""
    name = str(labels["strategy"]).replace(", micro-batched", "")
    phrase = f"the “{name}” strategy"
    if labels.get("micro_batches", 1) > 1:
        phrase += f" with {labels['micro_batches']} micro-batches"
    if labels.get("mesh"):
        phrase += f" on {labels['mesh']}"
    elif labels["ranks"] > 2:
        phrase += f" on {labels['ranks']} ranks"
    if labels.get("sequence_length"):
        phrase += f" at {labels['sequence_length']:,} tokens"
    return phrase


def models_by_size(part: RecordPart) -> list[str]:
    """Return the models' names, the largest first."""
    largest_first = sorted(part.table("Models"), key=lambda line: -line["parameters"])
    return [line["model"] for line in largest_first]


def plot_name(part: RecordPart, name: str, model: str) -> str:
    """Return a figure's name, which ends with the model's name unless that model is the largest.

    Papers cite a figure by its name, so the main figure's name does not depend on the model.
    """
    return name if model == models_by_size(part)[0] else f"{name}-{model}"


def speed_metric(part: RecordPart, model: str) -> str:
    """Return "throughput", or "time" for a model whose number of samples is unknown."""
    return "throughput" if part.rows("throughput", model=model) else "time"


def collectives_table(part: RecordPart) -> Iterator[Item]:
    lines = part.table("Collectives in one step, on rank 0")
    if lines:
        yield row_tables.tabulate_facts("Collectives in one step, beside theory", lines, shown=True)


def speeds(part: RecordPart) -> Iterator[Item]:
    """Yield what every parallel view shows: each model's best split, its speeds, and the checks."""
    findings = {model: describe_best_split(part, model) for model in models_by_size(part)}
    if findings:
        yield " ".join(findings.values())
    for model, finding in findings.items():
        metric = speed_metric(part, model)
        timings = _without_weak_scaling(part.select(metric, model=model))
        if timings.empty:
            continue
        yield _plot_speeds(part, model, metric, timings, finding)
        if not _is_large(part, model):
            yield from _plot_speedup_by_ranks(part, model, finding)
    if part.checks:
        yield f"Checks against one device and against theory: {row_tables.tally(part.checks)}."


def describe_best_split(part: RecordPart, model: str) -> str:
    """Say which strategy trains a model fastest, and whether that is clear."""
    if _is_large(part, model):
        return _describe_large_model(part, model)
    speedups = _speedups_of_splits(part, model)
    if speedups.empty:
        return _describe_unsplit(part, model)

    # A strategy with a baseline of its own is ranked only if there is no other strategy.
    rows = frames.rows_of(speedups[~speedups["strategy"].isin(_OWN_BASELINE)])
    baseline = "one device"
    if not rows:
        rows = frames.rows_of(speedups)
        baseline = "its own step on one rank"

    clear_gains = [row for row in rows if row["value"] > 1 and ranking.differs_from(row, 1)]
    best = max(clear_gains or rows, key=lambda row: row["value"])
    name = strategy_phrase(best["labels"])
    speed = f"{quantity(best)} the speed of {baseline} ({best['resources']})"
    if not clear_gains:
        return f"No strategy clearly speeds up {model}; {name} runs at {speed}."

    tied = ranking.ties(best, rows)
    if tied:
        others = ranking.not_apart_from([strategy_phrase(row["labels"]) for row in tied])
        return f"With {name}, {model} trains at {speed}. {others}"
    return f"{model} trains fastest with {name}, at {speed}."


def _describe_unsplit(part: RecordPart, model: str) -> str:
    sentence = f"No split of {model} was timed"
    one_device = part.one(speed_metric(part, model), model=model, strategy="single device")
    if one_device:
        verb = "trains" if one_device["metric"] == "throughput" else "takes"
        sentence += f"; one device {verb} {quantity(one_device)}"
    return f"{sentence}."


def _describe_large_model(part: RecordPart, model: str) -> str:
    """A model that is built only in shards has no step on one device to compare with."""
    times = part.rows("time", model=model)
    if not times:
        return f"No split of {model} was timed."
    best = min(times, key=lambda row: row["value"])
    sentence = (
        f"With {strategy_phrase(best['labels'])}, a step of {model} takes {quantity(best)}"
        f" ({best['resources']})"
    )
    speedup = part.one("speedup", **best["labels"])
    if speedup:
        sentence += f", at {quantity(speedup)} the speed of “{speedup['labels']['baseline']}”"
    checked_with = _checked_with(part, model)
    return f"{sentence}. Its weights are random, and it was checked with {checked_with}."


def _plot_speeds(
    part: RecordPart, model: str, metric: str, timings: pd.DataFrame, finding: str
) -> Item:
    """Plot a bar for each strategy, and mark the baselines that it was interleaved with."""
    is_single_device = timings["strategy"].str.startswith("single device")
    rows = frames.rows_of(timings[is_single_device | (timings["ranks"] > 1)])
    own_baselines = [_own_baseline(part, row) for row in rows]

    baseline = None
    marks = None
    if _is_large(part, model):
        method = "The strategies were timed one after another."
    elif _were_timed_together(part, model, has_own_baselines=any(own_baselines)):
        method = "All timings were interleaved. The dashed line is the single device."
        baseline = rows[0]["value"]  # the plain single device is recorded first
    else:
        method = (
            "Each strategy's timing is interleaved with its own baseline's, and not with the"
            " others'."
        )
        if any(own_baselines):
            marks = ("its baseline on one rank", own_baselines)

    return plots.bars(
        f"{metric}-{model}",
        f"{finding} {method}",
        rows,
        label=strategy_name,
        axis="Throughput" if metric == "throughput" else "Time of a step",
        colour=lambda labels: labels["strategy"],
        baseline=baseline,
        marks=marks,
    )


def _plot_speedup_by_ranks(part: RecordPart, model: str, finding: str) -> Iterator[Item]:
    """Plot speed-up against ranks, using each strategy's best number of micro-batches."""
    speedups = _speedups_of_splits(part, model)
    if speedups.empty or speedups["ranks"].nunique() < 2:
        return
    best = speedups.loc[speedups.groupby(["strategy", "ranks"], sort=False)["value"].idxmax()]
    yield plots.lines(
        f"speedup-{model}",
        f"{finding} Each speed-up is against the same step on one rank.",
        frames.rows_of(best),
        x="ranks",
        series=lambda labels: labels["strategy"],
        axis="Speed-up",
        baseline=1,
        title="Speed-up by ranks",
    )


def _is_large(part: RecordPart, model: str) -> bool:
    """Whether the model is built only in shards, and so has no step on one device."""
    return bool(_checked_with(part, model))


def _checked_with(part: RecordPart, model: str) -> str | None:
    """The arguments of the smaller model that was checked, if this one is built only in shards."""
    return part.table("Models", model=model)[0].get("checked with")


def _speedups_of_splits(part: RecordPart, model: str) -> pd.DataFrame:
    speedups = _without_weak_scaling(part.select("speedup", model=model))
    return speedups if speedups.empty else speedups[speedups["ranks"] > 1]


def _without_weak_scaling(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["scaling"] != "weak"] if "scaling" in rows else rows


def _were_timed_together(part: RecordPart, model: str, *, has_own_baselines: bool) -> bool:
    outcomes = part.facts(OUTCOMES, model=model)
    if outcomes.empty:  # release 0.1.0 timed each data-parallel strategy apart
        return not has_own_baselines
    return outcomes["group"].nunique() <= 1


def _own_baseline(part: RecordPart, row: Row) -> float | None:
    """Return a strategy's value on one rank, if it was timed against its own baseline."""
    labels = row["labels"]
    baseline = part.one(row["metric"], model=labels["model"], strategy=labels["strategy"], ranks=1)
    return baseline["value"] if baseline and labels["ranks"] > 1 else None
