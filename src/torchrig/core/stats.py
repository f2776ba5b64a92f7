"""Medians with 95% intervals, and verdicts on ratios.

Every interval in a record is `estimate(samples, runs)`, so anyone can recompute it. `torchrig
verify` does that for old archives, so the results must stay the same to the last bit.

Within one process, the interval is the sign test's: it runs between two of the sorted samples, and
assumes no distribution. It is widened where consecutive samples are correlated. Across several
processes, it is Student's interval for the mean of their medians. docs/timing.md gives the reasons
for each rule.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise

SAME_WITHIN = 0.01  # two times that differ by less than this share count as the same
ENOUGH_SAMPLES = 6  # the fewest whose range holds the median with 95% confidence
_BATCHES = 8  # a long run is cut into this many, to see how strongly its samples are correlated
# The 97.5% quantiles of Student's t, for 1 to 10 degrees of freedom.
_T_975 = (12.7062, 4.3027, 3.1824, 2.7764, 2.5706, 2.4469, 2.3646, 2.3060, 2.2622, 2.2281)


@dataclass(frozen=True)
class Estimate:
    """A median and its 95% interval. One sample gives no interval."""

    value: float
    low: float | None
    high: float | None

    @property
    def half_width(self) -> float:
        """The interval's longer arm, as a share of the value."""
        if self.low is None or self.high is None or self.value == 0:
            return math.inf
        return max(self.high - self.value, self.value - self.low) / abs(self.value)


@dataclass(frozen=True)
class Ratio(Estimate):
    """One variant's time over another's."""

    @property
    def verdict(self) -> str:
        return verdict(self.value, self.low, self.high)


def verdict(value: float, low: float | None, high: float | None) -> str:
    """One of faster, slower, same and inconclusive, for a ratio of times."""
    if low is None or high is None:
        return "inconclusive"
    if low >= 1 - SAME_WITHIN and high <= 1 + SAME_WITHIN:
        return "same"
    if low > 1 and value >= 1 + SAME_WITHIN:
        return "slower"
    if high < 1 and value <= 1 - SAME_WITHIN:
        return "faster"
    return "inconclusive"


def estimate(samples: Sequence[float], runs: Sequence[int] | None = None) -> Estimate:
    """The median of `samples`, which are in time order, with its interval.

    `runs` counts the samples from each process, where there were several. Positive data is
    handled in logarithms, so that a rate's interval is exactly the inverse of its time's.
    """
    if not samples:
        raise ValueError("an estimate needs at least one sample")
    if len(samples) == 1:
        return Estimate(samples[0], None, None)

    in_logarithms = min(samples) > 0
    values = [math.log(sample) for sample in samples] if in_logarithms else list(samples)
    if runs and len(runs) > 1:
        middle, low, high = _across_runs(values, runs)
    else:
        middle, low, high = _within_run(values)

    if in_logarithms:
        return Estimate(_exp(middle), _exp(low), _exp(high))
    return Estimate(middle, low, high)


def paired_ratio(times: Sequence[float], baseline: Sequence[float]) -> Ratio:
    """The median ratio of two variants' times, each pair of which comes from one round."""
    pairs = zip(times, baseline, strict=True)
    median = estimate([time / baseline_time for time, baseline_time in pairs])
    return Ratio(median.value, median.low, median.high)


def unpaired_ratio(top: Estimate, bottom: Estimate, factor: float = 1.0) -> Estimate:
    """`factor` times the ratio of two positive estimates whose errors are independent."""
    value = factor * top.value / bottom.value
    if not (top.low and top.high and bottom.low and bottom.high):
        return Estimate(value, None, None)
    # In logarithms, independent errors add in quadrature. A high `bottom` makes the ratio low.
    below = math.hypot(math.log(top.value / top.low), math.log(bottom.high / bottom.value))
    above = math.hypot(math.log(top.high / top.value), math.log(bottom.value / bottom.low))
    return Estimate(value, value * _exp(-below), value * _exp(above))


def drift(samples: Sequence[float]) -> float | None:
    """The last third's median over the first's, if they differ clearly and by over 5%."""
    third = len(samples) // 3
    if third < ENOUGH_SAMPLES:
        return None
    early = samples[:third]
    late = samples[-third:]

    early_low, early_high = _sign_test_interval(early)
    late_low, late_high = _sign_test_interval(late)
    are_intervals_apart = late_low > early_high or late_high < early_low
    change = statistics.median(late) / statistics.median(early)
    return change if are_intervals_apart and abs(change - 1) > 0.05 else None


def _exp(logarithm: float) -> float:
    return math.exp(min(logarithm, 700))  # two far-apart samples give a bound that would overflow


def _within_run(values: Sequence[float]) -> tuple[float, float, float]:
    """Return the median of one process's values, and the low and high end of its interval."""
    median = statistics.median(values)
    if len(values) < ENOUGH_SAMPLES:
        # The sign test has no interval for so few, so take Student's, widened to hold them all.
        mean = statistics.fmean(values)
        half_width = _student_half_width(values)
        return median, min(mean - half_width, *values), max(mean + half_width, *values)

    most_outside = None
    if len(values) >= 3 * _BATCHES:
        most_outside = _outside_if_correlated(values, median)
    low, high = _sign_test_interval(values, most_outside)
    return median, low, high


def _outside_if_correlated(values: Sequence[float], median: float) -> int:
    """Return how many values may lie beyond each end of the interval, given their correlation.

    Consecutive samples are correlated, so they count for less than one each. The values are cut
    into batches, and the scatter of each batch's share below the median shows how uncertain the
    median's rank is. Shares are bounded, so one batch that was preempted throughout cannot blow
    the interval up.
    """
    is_below = [(value < median) + (value == median) / 2 for value in values]  # a tie counts half
    edges = [len(values) * batch // _BATCHES for batch in range(_BATCHES + 1)]
    shares_below = [statistics.fmean(is_below[start:end]) for start, end in pairwise(edges)]
    lowest_quantile = 0.5 - _student_half_width(shares_below)
    return max(0, math.floor(len(values) * lowest_quantile - 0.5))


def _across_runs(values: Sequence[float], runs: Sequence[int]) -> tuple[float, float, float]:
    """Return the mean of the processes' medians, and the low and high end of its interval."""
    if sum(runs) != len(values) or min(runs) < 1:
        raise ValueError(f"runs of {list(runs)} do not add up to {len(values)} samples")
    edges = accumulate(runs, initial=0)
    values_by_run = [values[start:end] for start, end in pairwise(edges)]
    medians = [statistics.median(run_values) for run_values in values_by_run]

    # A few processes can agree by luck, so the noise inside them sets a floor.
    inner_half_widths = []
    for run_values in values_by_run:
        if len(run_values) > 1:
            _, low, high = _within_run(run_values)
            inner_half_widths.append((high - low) / 2)
    floor = math.hypot(*inner_half_widths) / len(runs)

    mean = statistics.fmean(medians)
    half_width = max(_student_half_width(medians), floor)
    return mean, mean - half_width, mean + half_width


def _sign_test_interval(
    values: Sequence[float], most_outside: int | None = None
) -> tuple[float, float]:
    """Return the sign test's interval for the median, which assumes no distribution.

    `most_outside` widens it, so that no more than that many values lie beyond each end.
    """
    outside = _outside(len(values))
    if most_outside is not None:
        outside = min(outside, most_outside)
    ordered = sorted(values)
    return ordered[outside], ordered[-1 - outside]


@cache
def _outside(n: int) -> int:
    """Return how many of n independent values lie beyond each end of the sign test's interval.

    That is the largest k for which P(Binomial(n, 1/2) <= k) is at most 2.5%.
    """
    # P(k) = n! / 2**n / (k! (n - k)!), in logarithms, which do not overflow.
    log_common_factor = math.lgamma(n + 1) - n * math.log(2)
    probability = 0.0
    for k in range(n):
        probability += math.exp(log_common_factor - math.lgamma(k + 1) - math.lgamma(n - k + 1))
        if probability > 0.025:
            return max(0, k - 1)
    return 0


def _student_half_width(values: Sequence[float]) -> float:
    """Half the width of the 95% interval of a mean."""
    degrees = len(values) - 1
    if degrees <= len(_T_975):
        t = _T_975[degrees - 1]
    else:  # the quantile's series in 1 / degrees
        t = 1.96 + 2.3723 / degrees + 2.8225 / degrees**2 + 2.56 / degrees**3
    return t * statistics.stdev(values) / math.sqrt(len(values))
