"""What the views of the parallel experiments share."""

from collections.abc import Iterator
from dataclasses import replace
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

# These change the single-device step too, so their speed-ups have another baseline.
_OWN_BASELINE = ("ddp_autocast", "ddp_accumulate")
_TIMED_SEPARATELY = (
    "Each strategy's timing is interleaved with its own baseline's, and not with the others'."
)


def view(part: RecordPart) -> Iterator[Item]:
    """The view of an experiment that runs a user's own parallel strategies."""
    yield from speeds(part)


def strategy_name(labels: dict[str, Any]) -> str:
    name = strategies.name_of(labels)
    if labels["ranks"] > 2 and not labels.get("mesh"):
        name += f", {labels['ranks']} ranks"
    return name


def strategy_phrase(labels: dict[str, Any]) -> str:
    """Names a strategy in a sentence. The quotes set off names such as `split` and `own`."""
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


def models(part: RecordPart) -> list[str]:
    """Returns the models, the largest first."""
    return [
        row["model"] for row in sorted(part.table("Models"), key=lambda row: -row["parameters"])
    ]


def plot_name(part: RecordPart, name: str, model: str) -> str:
    """Papers cite a figure by its name, so the first model's figure does not get a suffix."""
    return name if model == models(part)[0] else f"{name}-{model}"


def speed_metric(part: RecordPart, model: str) -> str:
    """A model whose samples are unknown has times, and no throughput."""
    return "throughput" if part.rows("throughput", model=model) else "time"


def at_longest(part: RecordPart) -> RecordPart:
    """A copy with each model's rows at its longest sequence alone."""
    longest: dict[str, int] = {}
    for labels in (row["labels"] for row in part.all_rows):
        length = labels.get("sequence_length", 0)
        longest[labels["model"]] = max(length, longest.get(labels["model"], 0))
    rows = [
        row
        for row in part.all_rows
        if row["labels"].get("sequence_length", 0) == longest[row["labels"]["model"]]
    ]
    return replace(part, all_rows=rows)


def collectives(part: RecordPart) -> Iterator[Item]:
    if sent := part.table("Collectives in one step, on rank 0"):
        yield row_tables.of_facts("Collectives in one step, beside theory", sent, shown=True)


def _checked_with(part: RecordPart, model: str) -> str | None:
    """The arguments of the smaller model that was checked, if this one is built only in shards."""
    return part.table("Models", model=model)[0].get("checked with")


def _large_model(part: RecordPart, model: str) -> str:
    if not (times := part.rows("time", model=model)):
        return f"No split of {model} was timed."
    best = min(times, key=lambda row: row["value"])
    said = f"With {strategy_phrase(best['labels'])}, a step of {model} takes {quantity(best)}"
    said += f" ({best['resources']})"
    if speedup := part.one("speedup", **best["labels"]):
        said += f", at {quantity(speedup)} the speed of “{speedup['labels']['baseline']}”"
    return f"{said}. Its weights are random, and it was checked with {_checked_with(part, model)}."


def best_split(part: RecordPart, model: str) -> str:
    if _checked_with(part, model):
        return _large_model(part, model)
    splits = _strong_scaling(part.select("speedup", model=model))
    if splits.empty or (splits := splits[splits["ranks"] > 1]).empty:
        speed = ""
        if alone := part.one(speed_metric(part, model), model=model, strategy="single device"):
            verb = "trains" if alone["metric"] == "throughput" else "takes"
            speed = f"; one device {verb} {quantity(alone)}"
        return f"No split of {model} was timed{speed}."
    rows, baseline = frames.rows_of(splits[~splits["strategy"].isin(_OWN_BASELINE)]), "one device"
    if not rows:
        rows, baseline = frames.rows_of(splits), "its own step on one rank"
    gains = [row for row in rows if row["value"] > 1 and ranking.differs_from(row, 1)]
    best = max(gains or rows, key=lambda row: row["value"])
    name = strategy_phrase(best["labels"])
    gain = f"{quantity(best)} the speed of {baseline} ({best['resources']})"
    if not gains:
        return f"No strategy clearly speeds up {model}; {name} runs at {gain}."
    if tied := ranking.ties(best, rows):
        others = ranking.not_apart_from([strategy_phrase(row["labels"]) for row in tied])
        return f"With {name}, {model} trains at {gain}. {others}"
    return f"{model} trains fastest with {name}, at {gain}."


def speeds(part: RecordPart) -> Iterator[Item]:
    findings = {model: best_split(part, model) for model in models(part)}
    if findings:
        yield " ".join(findings.values())
    for model, finding in findings.items():
        metric = speed_metric(part, model)
        timed = _strong_scaling(part.select(metric, model=model))
        if timed.empty:
            continue
        is_baseline = timed["strategy"].str.startswith("single device")
        rows = frames.rows_of(timed[is_baseline | (timed["ranks"] > 1)])
        beside = [_own_baseline(part, row) for row in rows]
        if _checked_with(part, model):
            method, line, marks = "The strategies were timed one after another.", None, None
        elif _timed_together(part, model, has_own_baselines=any(beside)):
            method = "All timings were interleaved. The dashed line is the single device."
            line, marks = rows[0]["value"], None
        else:
            method, line = _TIMED_SEPARATELY, None
            marks = ("its baseline on one rank", beside) if any(beside) else None
        yield plots.bars(
            f"{metric}-{model}",
            f"{finding} {method}",
            rows,
            strategy_name,
            "Throughput" if metric == "throughput" else "Time of a step",
            colour=lambda labels: labels["strategy"],
            baseline=line,
            marks=marks,
        )
        if not _checked_with(part, model):
            yield from _curve(part, model)
    if part.checks:
        yield f"Checks against one device and against theory: {row_tables.tally(part.checks)}."


def _curve(part: RecordPart, model: str) -> Iterator[Item]:
    """Plots speed-up against ranks, using each strategy's best number of micro-batches."""
    gains = _strong_scaling(part.select("speedup", model=model))
    if gains.empty or (gains := gains[gains["ranks"] > 1])["ranks"].nunique() < 2:
        return
    best = gains.loc[gains.groupby(["strategy", "ranks"], sort=False)["value"].idxmax()]
    yield plots.lines(
        f"speedup-{model}",
        f"{best_split(part, model)} Each speed-up is against the same step on one rank.",
        frames.rows_of(best),
        "ranks",
        lambda labels: labels["strategy"],
        "Speed-up",
        baseline=1,
        title="Speed-up by ranks",
    )


def _strong_scaling(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["scaling"] != "weak"] if "scaling" in rows else rows


def _timed_together(part: RecordPart, model: str, *, has_own_baselines: bool) -> bool:
    outcomes = part.facts(OUTCOMES, model=model)
    if outcomes.empty:  # release 0.1.0 timed each data-parallel strategy apart
        return not has_own_baselines
    return outcomes["group"].nunique() <= 1


def _own_baseline(part: RecordPart, row: Row) -> float | None:
    """Returns a strategy's value on one rank, if it was timed against its own baseline."""
    labels = row["labels"]
    own = part.one(row["metric"], model=labels["model"], strategy=labels["strategy"], ranks=1)
    return own["value"] if own and labels["ranks"] > 1 else None
