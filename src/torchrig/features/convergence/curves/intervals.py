"""t intervals for means over runs: paired, or by Welch's method."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

Values = NDArray[np.float64]  # runs, or runs by steps
_MOST_SEEDS = 10_000


@dataclass(frozen=True)
class MeanEstimate:
    """Each field is one number, or one for each step. One run gives a NaN for the error."""

    mean: Values
    error: Values  # the standard error
    freedom: Values

    def arm(self, confidence: float = 0.95) -> Values:
        return self.error * stdtrit(self.freedom, (1 + confidence) / 2)

    def ends(self, confidence: float = 0.95) -> tuple[Values, Values]:
        return self.mean - self.arm(confidence), self.mean + self.arm(confidence)

    def runs_for(self, arm: float, runs: int) -> int | None:
        """The runs in each group, more than `runs`, that would narrow the interval to `arm`."""
        counts = np.arange(runs + 1, _MOST_SEEDS)
        freedom = self.freedom * (counts - 1) / (runs - 1)
        arms = self.error * np.sqrt(runs / counts) * stdtrit(freedom, 0.975)
        return next(map(int, counts[arms < arm]), None)


def mean_of(values: Values) -> MeanEstimate:
    count, mean = len(values), values.mean(axis=0)
    error = values.std(axis=0, ddof=1) / math.sqrt(count) if count > 1 else mean * math.nan
    return MeanEstimate(mean, error, np.full_like(mean, max(1, count - 1)))


def difference_of(values: Values, baseline: Values, *, paired: bool) -> MeanEstimate:
    if paired:
        return mean_of(values - baseline)
    ours, theirs = mean_of(values), mean_of(baseline)
    variance = ours.error**2 + theirs.error**2
    parts = ours.error**4 / ours.freedom + theirs.error**4 / theirs.freedom
    freedom = np.divide(variance**2, parts, out=np.ones_like(parts), where=parts > 0)
    return MeanEstimate(ours.mean - theirs.mean, np.sqrt(variance), freedom)
