"""Computes t intervals for means over runs: paired, or by Welch's method."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

Values = NDArray[np.float64]  # runs, or runs by steps
_MOST_SEEDS = 10_000


@dataclass(frozen=True)
class MeanEstimate:
    """A mean over runs, with what its t interval needs.

    Each field is one number, or one for each step. With a single run, `error` is NaN.
    """

    mean: Values
    error: Values  # the standard error
    degrees_of_freedom: Values

    def half_width(self, confidence: float = 0.95) -> Values:
        return self.error * stdtrit(self.degrees_of_freedom, (1 + confidence) / 2)

    def ends(self) -> tuple[Values, Values]:
        """Return the ends of the 95% interval."""
        return self.mean - self.half_width(), self.mean + self.half_width()

    def runs_needed(self, half_width: float, runs: int) -> int | None:
        """Return how many runs a group needs for an interval narrower than `half_width`.

        The estimate is from `runs` runs. The result is None if not even 10,000 would do.
        """
        counts = np.arange(runs + 1, _MOST_SEEDS)
        degrees_of_freedom = self.degrees_of_freedom * (counts - 1) / (runs - 1)
        half_widths = self.error * np.sqrt(runs / counts) * stdtrit(degrees_of_freedom, 0.975)
        enough = counts[half_widths < half_width]
        return int(enough[0]) if len(enough) else None


def estimate_mean(values: Values) -> MeanEstimate:
    count = len(values)
    mean = values.mean(axis=0)
    error = values.std(axis=0, ddof=1) / math.sqrt(count) if count > 1 else mean * math.nan
    return MeanEstimate(mean, error, np.full_like(mean, max(1, count - 1)))


def estimate_difference(values: Values, baseline: Values, *, paired: bool) -> MeanEstimate:
    if paired:
        return estimate_mean(values - baseline)

    first = estimate_mean(values)
    second = estimate_mean(baseline)
    variance = first.error**2 + second.error**2
    # The Welch-Satterthwaite equation. Runs without any spread get one degree of freedom.
    denominator = (
        first.error**4 / first.degrees_of_freedom + second.error**4 / second.degrees_of_freedom
    )
    degrees_of_freedom = np.divide(
        variance**2, denominator, out=np.ones_like(denominator), where=denominator > 0
    )
    return MeanEstimate(first.mean - second.mean, np.sqrt(variance), degrees_of_freedom)
