"""The rule that every check of the compare applies: is an error more than rounding explains?

A result's error is its L2 distance from the same result in float64. At first, rounding explains one
rounding of the result itself (`measure_gap`), and most results are within that. For the others,
`calibrate` adds how far the float64 result moves when it is computed again with noise the size of
a rounding (see jitter.py). So the tolerance follows the conditioning of this code on these inputs,
and nobody has to choose it. An error above ALARM times what rounding explains is a fault.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchrig.features.accuracy.diagnosis import FAULTY, OVERFLOW, Verdict
from torchrig.features.accuracy.peers import PeerRanks
from torchrig.features.accuracy.record.end_to_end import without_masks
from torchrig.features.accuracy.replay.case import ResultKey
from torchrig.models.tensor_values import shape_of, side_by_side

Distances = dict[ResultKey, float]  # an L2 distance for each result

ALARM = 3.0  # an error is a fault above this multiple of what rounding explains
MISSING = "is missing"  # the `trouble` of a result that the candidate does not give
ONE_PROCESS = PeerRanks()
# An operator in float32 or float64 is allowed this many roundings, since it rounds at every step of
# a sum. One in half precision rounds only once.
_WIDE_ROUNDINGS = 16
_HOLDS_MASKS = 1e30  # a norm this large comes from mask values, such as the dtype's minimum


def is_half(dtype: torch.dtype) -> bool:
    """Whether a floating dtype has 16 bits or fewer."""
    return dtype.itemsize <= 2


def unit_roundoff(dtype: torch.dtype) -> float:
    """The relative error that one operator in `dtype` is allowed."""
    return torch.finfo(dtype).eps / 2 * (1 if is_half(dtype) else _WIDE_ROUNDINGS)


def underflow(dtype: torch.dtype) -> float:
    """The absolute error that a value near zero is allowed.

    That is half the spacing of the subnormals in float16, and the smallest normal number otherwise.
    """
    limits = torch.finfo(dtype)
    return limits.tiny * limits.eps / 2 if dtype == torch.float16 else limits.tiny


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


@dataclass
class Gap:
    """One tensor's distance from its float64 value, and how much of that rounding explains.

    `size`, `distance` and `explained` are L2 norms. `trouble` says why the tensors could not be
    compared, if they could not.
    """

    direction: str  # forward, backward, buffer or optimizer
    tensor: str  # its name, as a verdict prints it
    size: float
    distance: float
    explained: float
    trouble: str = ""

    @staticmethod
    def incomparable(key: ResultKey, trouble: str) -> "Gap":
        """A fault with no distance to measure. It counts as an error of 100%."""
        return Gap(*key, size=1.0, distance=1.0, explained=0.0, trouble=trouble)

    @property
    def key(self) -> ResultKey:
        return self.direction, self.tensor

    @property
    def is_fault(self) -> bool:
        return not self.distance <= ALARM * self.explained  # NaN is a fault too

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.distance)

    @property
    def relative_error(self) -> float:
        return self.distance / (self.size or self.distance or 1.0)

    @property
    def score(self) -> float:
        """The distance as a multiple of what rounding explains."""
        if self.explained and not math.isnan(self.distance):
            return self.distance / self.explained
        return math.inf if self.distance else 0.0

    @property
    def severity(self) -> tuple[bool, float]:
        """A sort key in which a wrong output is worst, since it spoils the gradients too."""
        return self.direction == "forward", self.score

    def as_verdict(self, blank: Verdict, verdict: str) -> Verdict:
        """Fill in `blank`, which names a call, with `verdict` and this gap's relative sizes."""
        return replace(
            blank,
            verdict=verdict,
            direction=self.direction,
            tensor=self.tensor,
            error=self.relative_error,
            explained=self.explained / (self.size or self.distance or 1.0),
            reason=self.trouble,
        )

    def as_fault(self, blank: Verdict) -> Verdict:
        return self.as_verdict(blank, FAULTY if self.is_finite else OVERFLOW)


def measure_gap(key: ResultKey, actual: Tensor | None, truth: Tensor, dtype: torch.dtype) -> Gap:
    """Measure how far `actual` is from `truth`, and allow it one rounding to `dtype`."""
    if actual is None:
        return Gap.incomparable(key, MISSING)
    if shape_of(actual) != shape_of(truth):
        trouble = f"has the shape {list(shape_of(actual))}, not {list(shape_of(truth))}"
        return Gap.incomparable(key, trouble)

    actual, truth = side_by_side(actual.cpu(), truth)
    actual_dtype = actual.dtype
    is_rounded = truth.is_floating_point()  # integers and booleans must be exact
    actual = actual.to(torch.float64, copy=True)
    truth = truth.double()

    size = float(truth.norm())
    if not size < _HOLDS_MASKS:  # also true for NaN
        actual, truth = without_masks(actual, truth, actual_dtype)
        size = float(truth.norm())
    distance = float(actual.sub_(truth).norm()) if math.isfinite(size) else math.nan

    explained = 0.0
    if is_rounded:
        explained = unit_roundoff(dtype) * size + underflow(dtype) * math.sqrt(truth.numel())
    return Gap(*key, size=size, distance=distance, explained=explained)


def has_fault(gaps: Iterable[Gap]) -> bool:
    return any(gap.is_fault for gap in gaps)


def worst_gap(gaps: Iterable[Gap]) -> Gap:
    return max(gaps, key=lambda gap: gap.severity)


def calibrate(
    gaps: list[Gap],
    spreads: Iterable[Distances],
    *,
    truth_rounds_too: bool = False,
    peers: PeerRanks = ONE_PROCESS,
) -> int:
    """Raise each gap's `explained` by the largest spread of its result, until no gap is a fault.

    `spreads` yields, for each trial, how far jitter moved each result. A trial costs a run of the
    reference, so no more are taken than are needed. Returns the number that were taken.

    `truth_rounds_too` says that the truth was computed in the candidate's own dtype, for want of
    float64. Both sides then have a rounding error, so twice as much is explained.

    A trial may call collectives, so every rank of `peers` takes it while any rank has a fault.
    """
    floors = [gap.explained for gap in gaps]
    rounding_sides = 2 if truth_rounds_too else 1
    remaining_spreads = iter(spreads)
    trials = 0

    while any(peers.gather(has_fault(gaps))):
        spread = next(remaining_spreads, None)
        if spread is None:
            break
        trials += 1
        if not has_fault(gaps):
            continue  # this rank took the trial only for the sake of another
        for gap, floor in zip(gaps, floors, strict=True):
            explained = rounding_sides * (floor + spread.get(gap.key, 0.0))
            gap.explained = max(gap.explained, explained)
    return trials
