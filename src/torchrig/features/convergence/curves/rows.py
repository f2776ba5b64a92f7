"""Groups of runs and their verdicts, as the rows, tables and findings of a record."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from torchrig.core import metrics
from torchrig.core.errors import listed
from torchrig.core.files import plain
from torchrig.core.metrics import FINAL_LOSS, LOSS, RANGE, SEEDS, TIME, TIME_RATIO, Metric
from torchrig.core.record import NOT_IN_TURNS, Record, Row, blank, warn
from torchrig.features.convergence.curves.intervals import mean_of
from torchrig.features.convergence.curves.runs import Run, losses_at, shared_steps
from torchrig.features.convergence.curves.verdict import (
    WORSE,
    Verdict,
    gap,
    judge_groups,
    to_target,
)

LOSS_DIFFERENCE = Metric("loss_difference", better="lower", difference=True)
STEPS_TO_TARGET = Metric("steps_to_target", "count", "lower", discrete=True)
TIME_TO_TARGET = Metric("time_to_target", "s", "lower")
EQUAL_LOSS_RATIO = Metric("time_ratio_at_equal_loss", "x", "lower")
_MOST_POINTS = 200  # of a curve's rows


def record_of(
    groups: dict[Any, list[Run]],
    label: str,
    baseline: Any,
    margin: float | None,
    target: float | None,
) -> tuple[Record, dict[Any, Verdict]]:
    verdicts = judge_groups(groups, baseline, margin, target) if baseline in groups else {}
    writer = _Writer(label)
    for name in sorted(groups, key=lambda name: name != baseline):
        writer.add_group(name, groups[name], target)
        if name in verdicts:
            writer.add_verdict(verdicts[name], groups[name], groups[baseline])
    writer.found["tables"]["Goals"] = [{"label": label, "margin": margin, "target": target}]
    return writer.found, verdicts


class _Writer:
    def __init__(self, label: str) -> None:
        self.label, self.found = label, blank("")

    def add_group(self, name: Any, runs: list[Run], target: float | None) -> None:
        sound = [run for run in runs if run.diverged_at is None] or runs
        steps = _thinned(shared_steps(sound))
        with np.errstate(invalid="ignore"):  # a diverged run has NaN from there on
            for step, losses in zip(steps, losses_at(runs, steps).T, strict=True):
                self._mean(LOSS, name, losses, step=_number(step))
            finals = [math.nan if r.diverged_at is not None else r.losses[-1] for r in runs]
            self._mean(FINAL_LOSS, name, finals)
        times = [(run.steps, run.seconds) for run in sound if run.seconds is not None]
        if len(times) == len(sound):
            if sound[0].diverged_at is None:  # a run that diverges is stopped early
                warn(self._mean(TIME, name, [seconds[-1] for _, seconds in times]), NOT_IN_TURNS)
            at_steps = np.mean([np.interp(steps, *each) for each in times], axis=0)
            self._table("Mean times", name, step=steps, seconds=at_steps)
        if target is not None:
            to_steps, to_seconds = to_target(runs, target)
            self._median(STEPS_TO_TARGET, name, to_steps)
            if to_seconds:
                warn(self._median(TIME_TO_TARGET, name, to_seconds), NOT_IN_TURNS)
            reached = sum(map(math.isfinite, to_steps))
            self._table("Runs at the target", name, reached=[reached], runs=[len(runs)])
        for text in _uneven_ends(name, sound):
            self.found["findings"].append({"text": text, "alarm": True})

    def add_verdict(self, found: Verdict, runs: list[Run], baseline: list[Run]) -> None:
        name, against = found.group, {"baseline": str(found.baseline)}
        row = self._row(LOSS_DIFFERENCE, name, found.difference, found.low, found.high, **against)
        row["verdict"] = found.verdict
        for metric, ratio in (
            (TIME_RATIO, found.time),
            (EQUAL_LOSS_RATIO, found.time_at_equal_loss),
        ):
            if ratio:
                row = self._row(metric, name, *asdict(ratio).values(), **against)
                row["verdict"] = metrics.verdict(row)
                warn(row, NOT_IN_TURNS)
        steps, estimate = gap(runs, baseline)
        kept = np.isin(steps, _thinned(steps))
        low, high = (end[kept] for end in estimate.ends())
        self._table(
            "Differences", name, step=steps[kept], mean=estimate.mean[kept], low=low, high=high
        )
        line: dict[str, Any] = {self.label: str(name), "verdict": found.verdict, "text": str(found)}
        line |= {"paired": found.paired, "runs": len(runs), "parts_at": found.parts_at}
        line |= {"seeds_needed": found.seeds_needed, "speedup_survives": found.speedup_survives}
        self.found["tables"].setdefault("Verdicts", []).append(line)
        if found.verdict == WORSE:
            self.found["findings"].append({"text": str(found), "alarm": True})

    def _mean(self, metric: Metric, name: Any, values: Any, **labels: Any) -> Row:
        estimate = mean_of(np.asarray(values, dtype=float))
        row = self._row(metric, name, estimate.mean, *estimate.ends(), **labels)
        row["samples"] = [] if row["value"] is None else plain(values)
        return row

    def _median(self, metric: Metric, name: Any, values: list[float]) -> Row:
        """Without all runs there, the range has no upper end, and so the row has no interval."""
        reached = [value for value in values if math.isfinite(value)]
        ends = (min(values), max(values)) if reached == values else (None, None)
        row = self._row(metric, name, np.median(values), *ends)
        row["interval"], row["samples"] = RANGE, [] if row["value"] is None else reached
        if reached != values:
            warn(row, f"only {len(reached)} of {len(values)} runs reached the target")
        return row

    def _row(
        self, metric: Metric, name: Any, value: Any, low: Any, high: Any, **labels: Any
    ) -> Row:
        self.found["metrics"][metric.name] = metric.stored()
        row: Row = {
            "metric": metric.name,
            "labels": {self.label: str(name), **labels},
            "unit": metric.unit,
            "value": plain(value),
            "low": plain(low),
            "high": plain(high),
            "samples": [],
            "interval": SEEDS,
        }
        if math.isinf(value):
            row["non_finite"] = str(float(value))
        self.found["rows"].append(row)
        return row

    def _table(self, title: str, name: Any, **columns: Any) -> None:
        lines = [
            dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)
        ]
        own = [{self.label: str(name)} | line for line in plain(lines)]
        self.found["tables"].setdefault(title, []).extend(own)


def _thinned(steps: Any) -> Any:
    return steps[::-1][:: max(1, math.ceil(len(steps) / _MOST_POINTS))][::-1]


def _number(step: float) -> float:
    return int(step) if step == int(step) else float(step)


def _uneven_ends(name: Any, runs: Sequence[Run]) -> Iterator[str]:
    usual = max(Counter(run.steps[-1] for run in runs).most_common(), key=lambda pair: pair[::-1])[
        0
    ]
    if short := [str(run.name) for run in runs if run.steps[-1] < 0.95 * usual]:
        yield (
            f"Some runs of {name} end well before step {usual:,.0f}, and their last loss is taken "
            f"for their final one: {listed(short)}."
        )
