"""Turns a frame of logged losses into groups of runs."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from torchrig.core.errors import RigError
from torchrig.features.convergence.curves.intervals import Values

COLUMNS = ("group", "run", "step", "loss")


@dataclass(frozen=True)
class Run:
    name: Hashable
    seed: Hashable | None
    steps: Values  # rising
    losses: Values
    seconds: Values | None

    @property
    def diverged_at(self) -> float | None:
        """The first step whose loss is NaN or infinite."""
        return next(iter(self.steps[~np.isfinite(self.losses)]), None)

    def first_reaching(self, loss: float) -> int | None:
        """The index of the first logged loss that is at most `loss`. A diverged run has none."""
        reached = np.flatnonzero(self.losses <= loss)
        return int(reached[0]) if len(reached) and self.diverged_at is None else None

    def seconds_to(self, loss: float) -> float:
        """The time at which the line through its points first falls to `loss`."""
        if (index := self.first_reaching(loss)) is None or self.seconds is None:
            return math.inf
        around = [index, max(0, index - 1)]
        return float(np.interp(loss, self.losses[around], self.seconds[around]))


def groups_of(frame: pd.DataFrame) -> dict[Any, list[Run]]:
    """Runs by group. Of a step that a resumed run has logged twice, the later line counts."""
    if missing := [name for name in COLUMNS if name not in frame]:
        has = ", ".join(map(str, frame.columns))
        raise RigError(f"The curves have no column {missing[0]!r}. They have: {has}.")
    frame = frame.copy()
    for name in frame.columns.intersection(["step", "loss", "seconds"]):
        try:
            frame[name] = pd.to_numeric(frame[name]).astype(float)
        except (TypeError, ValueError) as error:
            raise RigError(f"The column {name!r} must hold numbers: {error}.") from None
    for name in ("group", "run", "step"):
        if frame[name].isna().any():
            raise RigError(f"The column {name!r} is empty in {frame[name].isna().sum()} lines.")
    groups: dict[Any, list[Run]] = {}
    keys = ["group", "run", *frame.columns.intersection(["seed"])]
    for key, lines in frame.groupby(keys, sort=False, dropna=False, observed=True):
        lines = lines.drop_duplicates("step", keep="last").sort_values("step")
        seed = None if len(key) < 3 or pd.isna(key[2]) else key[2]
        steps, losses = lines["step"].to_numpy(), lines["loss"].to_numpy()
        groups.setdefault(key[0], []).append(Run(key[1], seed, steps, losses, _seconds(lines)))
    return groups


def _seconds(lines: pd.DataFrame) -> Values | None:
    """A clock that starts again, as a resumed run's does, is continued at the run's usual pace."""
    if "seconds" not in lines or lines["seconds"].isna().any():
        return None
    seconds, steps = lines["seconds"].to_numpy(), np.diff(lines["step"].to_numpy())
    gaps = np.diff(seconds)
    if (gaps < 0).any() and (gaps > 0).any():
        gaps = np.where(gaps < 0, steps * np.median((gaps / steps)[gaps > 0]), gaps)
        return np.cumsum([seconds[0], *gaps])
    return seconds


def paired(runs: Sequence[Run], baseline: Sequence[Run]) -> list[Run] | None:
    """`runs` in the baseline's order, if both have the same seeds, each once."""
    by_seed, seeds = {run.seed: run for run in runs}, [run.seed for run in baseline]
    if (
        None in by_seed
        or by_seed.keys() != set(seeds)
        or not len(runs) == len(by_seed) == len(seeds)
    ):
        return None
    return [by_seed[seed] for seed in seeds]


def shared_steps(runs: Sequence[Run]) -> Values:
    """The steps that all runs have logged, or else the sparsest run's, as far as all runs go."""
    start, end = max(run.steps[0] for run in runs), min(run.steps[-1] for run in runs)
    sparsest = min((run.steps[(start <= run.steps) & (run.steps <= end)] for run in runs), key=len)
    logged = sparsest[np.all([np.isin(sparsest, run.steps) for run in runs], axis=0)]
    return logged if 3 * len(logged) >= len(sparsest) and len(logged) > 2 else sparsest


def losses_at(runs: Sequence[Run], steps: Values) -> Values:
    return np.array([np.interp(steps, run.steps, run.losses) for run in runs])
