"""Writes groups of runs and their verdicts as the rows, tables and findings of a record."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from torchrig.core import metrics
from torchrig.core.files import plain
from torchrig.core.metrics import FINAL_LOSS, LOSS, RANGE, SEEDS, TIME, TIME_RATIO, Metric
from torchrig.core.record import NOT_IN_TURNS, Record, Row, blank, warn
from torchrig.features.convergence.curves.intervals import Values, estimate_mean
from torchrig.features.convergence.curves.runs import Run, losses_at, shared_steps, step_label
from torchrig.features.convergence.curves.verdict import (
    WORSE,
    Question,
    Verdict,
    difference_by_step,
    judge_groups,
    steps_and_seconds_to,
)

LOSS_DIFFERENCE = Metric("loss_difference", better="lower", difference=True)
STEPS_TO_TARGET = Metric("steps_to_target", "count", "lower", discrete=True)
TIME_TO_TARGET = Metric("time_to_target", "s", "lower")
EQUAL_LOSS_RATIO = Metric("time_ratio_at_equal_loss", "x", "lower")
_MOST_POINTS = 200  # of a curve's rows


def make_record(
    groups: dict[Any, list[Run]], question: Question, *, label: str
) -> tuple[Record, dict[Any, Verdict]]:
    """Return the record and the verdicts. `label` names a row's group, as `variant` does."""
    baseline = question.baseline
    verdicts = judge_groups(groups, question) if baseline in groups else {}
    record = blank("")
    baseline_first = sorted(groups, key=lambda name: name != baseline)
    for name in baseline_first:
        writer = _GroupWriter(record, label, name, groups[name])
        writer.add_curve()
        if question.target is not None:
            writer.add_target(question.target)
        if name in verdicts:
            writer.add_verdict(verdicts[name], groups[baseline])
    goals = {
        "label": label,
        "margin": question.margin,
        "target": question.target,
        "metric": question.metric,
        "better": next((runs[0].better for runs in groups.values()), "lower"),
        "unit": question.unit,
    }
    record["tables"]["Goals"] = [goals]
    return record, verdicts


class _GroupWriter:
    """Adds one group of runs to a record."""

    def __init__(self, record: Record, label: str, name: Any, runs: list[Run]) -> None:
        self.record = record
        self.name = name
        self.labels = {label: str(name)}
        self.runs = runs
        # A run that diverges is stopped early. Its steps and times count only if all runs diverge.
        self.full_runs = [run for run in runs if run.diverged_at is None] or runs

    def add_curve(self) -> None:
        """Add the mean loss at each step, the final loss, and the times if the runs have any."""
        steps = _thin_out(shared_steps(self.full_runs))
        finals = [run.losses[-1] if run.diverged_at is None else math.nan for run in self.runs]
        with np.errstate(invalid="ignore"):  # a diverged run has NaN from there on
            for step, losses in zip(steps, losses_at(self.runs, steps).T, strict=True):
                self._add_mean(LOSS, losses, step=step_label(step))
            self._add_mean(FINAL_LOSS, finals)

        clocks = [(run.steps, run.seconds) for run in self.full_runs if run.seconds is not None]
        if len(clocks) < len(self.full_runs):
            return
        have_all_diverged = self.full_runs[0].diverged_at is not None
        if not have_all_diverged:
            row = self._add_mean(TIME, [seconds[-1] for _, seconds in clocks])
            warn(row, NOT_IN_TURNS)
        seconds_by_run = [np.interp(steps, run_steps, seconds) for run_steps, seconds in clocks]
        self._add_columns("Mean times", step=steps, seconds=np.mean(seconds_by_run, axis=0))

    def add_target(self, target: float) -> None:
        steps, seconds = steps_and_seconds_to(self.runs, target)
        self._add_median(STEPS_TO_TARGET, steps)
        if seconds:
            warn(self._add_median(TIME_TO_TARGET, seconds), NOT_IN_TURNS)
        reached_count = sum(map(math.isfinite, steps))
        self._add_columns("Runs at the target", reached=[reached_count], runs=[len(self.runs)])

    def add_verdict(self, result: Verdict, baseline_runs: list[Run]) -> None:
        """Add the comparison with the baseline: of the final loss, of the times, and by step."""
        baseline = str(result.baseline)
        row = self._add_row(
            LOSS_DIFFERENCE, result.difference, result.low, result.high, baseline=baseline
        )
        row["verdict"] = result.verdict
        ratios = [(TIME_RATIO, result.time), (EQUAL_LOSS_RATIO, result.time_at_equal_loss)]
        for metric, ratio in ratios:
            if ratio:
                row = self._add_row(metric, ratio.value, ratio.low, ratio.high, baseline=baseline)
                row["verdict"] = metrics.verdict(row)
                warn(row, NOT_IN_TURNS)

        steps, gap = difference_by_step(self.runs, baseline_runs)
        low, high = gap.ends()
        self._add_columns(
            "Differences",
            step=_thin_out(steps),
            mean=_thin_out(gap.mean),
            low=_thin_out(low),
            high=_thin_out(high),
        )

        line = {
            **self.labels,
            "verdict": result.verdict,
            "text": str(result),
            "paired": result.paired,
            "runs": len(self.runs),
            "parts_at": result.parts_at,
            "seeds_needed": result.seeds_needed,
            "speedup_survives": result.speedup_survives,
        }
        self.record["tables"].setdefault("Verdicts", []).append(line)
        if result.verdict == WORSE:
            self._add_alarm(str(result))

    def _add_mean(self, metric: Metric, values: Any, **labels: Any) -> Row:
        estimate = estimate_mean(np.asarray(values, dtype=float))
        low, high = estimate.ends()
        if metric == TIME:  # with few runs, a t interval may reach below zero
            low = np.maximum(low, 0)
        row = self._add_row(metric, estimate.mean, low, high, **labels)
        if row["value"] is not None:
            row["samples"] = plain(values)
        return row

    def _add_median(self, metric: Metric, values: list[float]) -> Row:
        """Add the median of the runs' steps or times to the target, with their range.

        If a run never reaches the target, the range has no upper end, and the row no interval.
        """
        reached = [value for value in values if math.isfinite(value)]
        have_all_reached = len(reached) == len(values)
        ends = (min(values), max(values)) if have_all_reached else (None, None)
        row = self._add_row(metric, np.median(values), *ends)
        row["interval"] = RANGE
        if row["value"] is not None:
            row["samples"] = reached
        if not have_all_reached:
            warn(row, f"only {len(reached)} of {len(values)} runs reached the target")
        return row

    def _add_row(self, metric: Metric, value: Any, low: Any, high: Any, **labels: Any) -> Row:
        if metric in (LOSS, FINAL_LOSS, LOSS_DIFFERENCE):
            metric = replace(metric, better=self.runs[0].better)
        self.record["metrics"][metric.name] = metric.stored()
        row: Row = {
            "metric": metric.name,
            "labels": self.labels | labels,
            "unit": metric.unit,
            "value": plain(value),
            "low": plain(low),
            "high": plain(high),
            "samples": [],
            "interval": SEEDS,
        }
        if math.isinf(value):
            row["non_finite"] = str(float(value))
        self.record["rows"].append(row)
        return row

    def _add_columns(self, title: str, **columns: Any) -> None:
        """Add lines to a table, from columns of equal length."""
        table = self.record["tables"].setdefault(title, [])
        for cells in zip(*columns.values(), strict=True):
            line = dict(zip(columns, cells, strict=True))
            table.append(self.labels | plain(line))

    def _add_alarm(self, text: str) -> None:
        self.record["findings"].append({"text": text, "alarm": True})


def _thin_out(values: Values) -> Values:
    """Keep at most `_MOST_POINTS` evenly spaced values, the last among them."""
    stride = max(1, math.ceil(len(values) / _MOST_POINTS))
    return values[::-stride][::-1]
