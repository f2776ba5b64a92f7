"""Turns a frame of logged losses into groups of runs."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from torchrig.core.errors import RigError
from torchrig.core.metrics import Direction
from torchrig.features.convergence.curves.intervals import Values
from torchrig.features.convergence.curves.points import order_points

COLUMNS = ("group", "run", "step", "loss")


@dataclass(frozen=True)
class Run:
    name: Hashable
    seed: Hashable | None
    steps: Values  # rising
    losses: Values
    seconds: Values | None
    better: Direction = "lower"  # with `higher`, the losses are a score such as an accuracy

    @property
    def sign(self) -> int:
        """The factor that turns its values into ones of which less is better."""
        return 1 if self.better == "lower" else -1

    @property
    def diverged_at(self) -> float | None:
        """The first step whose loss is NaN or infinite."""
        diverged_steps = self.steps[~np.isfinite(self.losses)]
        return diverged_steps[0] if len(diverged_steps) else None

    def first_reaching(self, loss: float) -> int | None:
        """The index of the first logged loss that is as good as `loss`. A diverged run has none."""
        reached = np.flatnonzero(self.sign * self.losses <= self.sign * loss)
        return int(reached[0]) if len(reached) and self.diverged_at is None else None

    def seconds_to(self, loss: float) -> float:
        """The time at which the line through its points first reaches `loss`."""
        index = self.first_reaching(loss)
        if index is None or self.seconds is None:
            return math.inf
        # The point that reaches it and the one before, since np.interp needs rising losses.
        around = [index, max(0, index - 1)]
        losses = self.sign * self.losses[around]
        return float(np.interp(self.sign * loss, losses, self.seconds[around]))


def group_runs(frame: pd.DataFrame, better: Direction = "lower") -> dict[Any, list[Run]]:
    """Return each group's runs. If a resumed run has logged a step twice, the later line counts."""
    if better not in ("lower", "higher"):
        raise RigError(f"`better` must be 'lower' or 'higher', not {better!r}.")
    frame = _validate(frame)
    has_seeds = "seed" in frame
    keys = ["group", "run", "seed"] if has_seeds else ["group", "run"]

    groups: dict[Any, list[Run]] = {}
    for key, lines in frame.groupby(keys, sort=False, dropna=False, observed=True):
        group, name = key[:2]
        seed = key[2] if has_seeds else None
        lines, _ = order_points(lines, f"The run {name} of {group}")
        run = Run(
            name=name,
            seed=None if pd.isna(seed) else seed,
            steps=lines["step"].to_numpy(),
            losses=lines["loss"].to_numpy(),
            seconds=_continuous_seconds(lines),
            better=better,
        )
        groups.setdefault(group, []).append(run)
    return groups


def _validate(frame: pd.DataFrame) -> pd.DataFrame:
    """Return a copy whose numeric columns are floats, or say what is wrong with the frame."""
    for name in COLUMNS:
        if name not in frame:
            columns = ", ".join(map(str, frame.columns))
            raise RigError(f"The curves have no column {name!r}. They have: {columns}.")

    frame = frame.copy()
    for name in frame.columns.intersection(["step", "loss", "seconds"]):
        try:
            frame[name] = pd.to_numeric(frame[name]).astype(float)
        except (TypeError, ValueError) as error:
            raise RigError(f"The column {name!r} must hold numbers: {error}.") from None

    for name in ("group", "run", "step"):
        empty_count = frame[name].isna().sum()
        if empty_count:
            raise RigError(f"The column {name!r} is empty in {empty_count} lines.")
    return frame


def _continuous_seconds(lines: pd.DataFrame) -> Values | None:
    """Return the run's clock at each step, or None if it has no usable clock.

    A clock that starts again, as a resumed run's does, is continued at the run's usual pace. A
    column that often falls or stands still holds the times of single steps, and is no clock.
    """
    if "seconds" not in lines or lines["seconds"].isna().any():
        return None
    seconds = lines["seconds"].to_numpy()
    time_gaps = np.diff(seconds)
    if (time_gaps <= 0).sum() > max(1, len(time_gaps) / 4):
        return None
    starts_again = (time_gaps < 0).any()
    has_a_pace = (time_gaps > 0).any()
    if not (starts_again and has_a_pace):
        return seconds

    step_gaps = np.diff(lines["step"].to_numpy())
    seconds_per_step = np.median((time_gaps / step_gaps)[time_gaps > 0])
    time_gaps = np.where(time_gaps < 0, step_gaps * seconds_per_step, time_gaps)
    return np.cumsum([seconds[0], *time_gaps])


def pair_by_seed(runs: Sequence[Run], baseline: Sequence[Run]) -> list[Run] | None:
    """Return `runs` in the baseline's order, if both groups have the same seeds, each once."""
    by_seed = {run.seed: run for run in runs}
    baseline_seeds = [run.seed for run in baseline]
    has_same_seeds = None not in by_seed and by_seed.keys() == set(baseline_seeds)
    has_each_once = len(runs) == len(by_seed) == len(baseline_seeds)
    if has_same_seeds and has_each_once:
        return [by_seed[seed] for seed in baseline_seeds]
    return None


def shared_steps(runs: Sequence[Run]) -> Values:
    """Return the steps at which to compare the runs, within the range that all of them cover.

    Those are the steps that all runs have logged. If there are too few, they are the steps of the
    run that logs the least, and the other runs' losses must be interpolated.
    """
    start = max(run.steps[0] for run in runs)
    end = min(run.steps[-1] for run in runs)
    steps_by_run = [run.steps[(start <= run.steps) & (run.steps <= end)] for run in runs]
    sparsest = min(steps_by_run, key=len)

    is_in_all = np.all([np.isin(sparsest, run.steps) for run in runs], axis=0)
    common = sparsest[is_in_all]
    has_enough = len(common) > 2 and 3 * len(common) >= len(sparsest)
    return common if has_enough else sparsest


def losses_at(runs: Sequence[Run], steps: Values) -> Values:
    """Return the interpolated losses, with the shape (runs, steps)."""
    return np.array([np.interp(steps, run.steps, run.losses) for run in runs])


def step_label(step: float) -> float:
    """Return a whole step as an integer. An epoch may have a fraction."""
    return int(step) if step == int(step) else float(step)
