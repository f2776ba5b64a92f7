"""Measures how far rounding can move a result, by computing it again with rounding-size noise.

Each trial runs the reference in float64 with jitter: noise whose relative size is one rounding to
the candidate's dtype. A result's distance from its value without jitter is its spread in that
trial. A well-conditioned result spreads by about one rounding, and one that comes from a
cancellation, or from a ReLU that is about to flip, spreads by far more.
"""

from collections.abc import Callable, Iterator

import torch

from torchrig.features.accuracy.judge.calibration import (
    Distances,
    measure_gap,
    underflow,
    unit_roundoff,
)
from torchrig.features.accuracy.peers import CannotCheck
from torchrig.features.accuracy.replay.case import Results
from torchrig.features.accuracy.replay.rounding import Jitter

TRIALS = 4
# Rounding can move a ReLU's input across zero, or a token to another expert. That is rare, and
# moves a result far, so jitter needs more trials to do the same. Callers stop when one does.
TRIALS_FOR_FLIPS = 12
_FAILURES = (RuntimeError, IndexError, CannotCheck)


def run_trials(
    rerun: Callable[[Jitter], Results],
    dtype: torch.dtype,
    trials: int,
    failures: tuple[type[Exception], ...] = _FAILURES,
) -> Iterator[Results]:
    """Yield what `rerun` gives in each trial, with jitter the size of a rounding to `dtype`.

    A trial runs only when its results are asked for. Jitter can push a computed index out of range
    or change a branch, so a trial that raises one of `failures` is passed over.
    """
    for trial in range(trials):
        try:
            moved = rerun(Jitter(unit_roundoff(dtype), underflow(dtype), trial))
        except failures:
            continue
        yield moved


def measure_spreads(
    rerun: Callable[[Jitter], Results],
    truth: Results,
    dtype: torch.dtype,
    *,
    trials: int = TRIALS,
    failures: tuple[type[Exception], ...] = _FAILURES,
) -> Iterator[Distances]:
    """Yield, for each of `run_trials`, how far jitter moves each result in `truth`."""
    for moved in run_trials(rerun, dtype, trials, failures):
        yield measure_distances(moved, truth)


def measure_distances(results: Results, truth: Results) -> Distances:
    """The distance of each result from its truth, where both are finite and have one shape."""
    distances = {}
    for key, expected in truth.items():
        gap = measure_gap(key, results.get(key), expected, torch.float64)
        if gap.is_finite and not gap.trouble:
            distances[key] = gap.distance
    return distances
