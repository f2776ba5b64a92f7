"""Judges one call by comparing its error against float64 with what rounding explains."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from torchrig.features.accuracy.diagnosis import FAULTY, ILL_CONDITIONED, OVERFLOW, SOUND, Verdict
from torchrig.features.accuracy.peers import CannotCheck
from torchrig.features.accuracy.record.end_to_end import without_masks
from torchrig.features.accuracy.replay import rounding
from torchrig.features.accuracy.replay.case import GRADIENT, ReplayCase, Results
from torchrig.models.tensor_values import shape_of, side_by_side
from torchrig.torch_internals.lookup import MissingInTorch

Distances = dict[tuple[str, str], float]

ALARM = 3.0  # an error is a fault above this multiple of what rounding explains
WIDE_UNITS = 16  # float32 and float64 kernels round at every step of a sum; half kernels once
TRIALS = 4
# A flipped ReLU or route is a rare event that moves a result far. Jitter must be given the chances
# to flip the same one. The trials stop as soon as the error is explained.
TRIALS_FOR_FLIPS = 12
# A relative error above these is reported even if rounding explains it: (float32, half precision).
_ILL_CONDITIONED = {"forward": (1e-3, 0.05), "backward": (0.05, 0.25)}
_BETTER_BY = 10  # the candidate is at fault if the reference's code is this much more accurate


def unit_roundoff(dtype: torch.dtype) -> float:
    """The relative error that one operator in `dtype` is allowed."""
    return torch.finfo(dtype).eps / 2 * (WIDE_UNITS if dtype.itemsize > 2 else 1)


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


@dataclass
class Gap:
    """One tensor's distance from its float64 value, and how much of that rounding explains.

    `size`, `distance` and `explained` are L2 norms. `trouble` says why the tensors could not be
    compared, if they could not.
    """

    direction: str
    tensor: str
    size: float
    distance: float
    explained: float
    trouble: str = ""

    @property
    def key(self) -> tuple[str, str]:
        return self.direction, self.tensor

    @property
    def is_fault(self) -> bool:
        return not self.distance <= ALARM * self.explained

    @property
    def score(self) -> float:
        """The distance as a multiple of what rounding explains."""
        if self.explained and not math.isnan(self.distance):
            return self.distance / self.explained
        return math.inf if self.distance else 0.0

    def as_verdict(self, blank: Verdict, verdict: str) -> Verdict:
        size = self.size or self.distance or 1.0
        return replace(
            blank,
            verdict=verdict,
            direction=self.direction,
            tensor=self.tensor,
            error=self.distance / size,
            explained=self.explained / size,
            reason=self.trouble,
        )


def measure_gap(
    key: tuple[str, str], actual: Tensor | None, truth: Tensor, dtype: torch.dtype
) -> Gap:
    if actual is None:
        return Gap(*key, 1.0, 1.0, 0.0, "is missing")
    if shape_of(actual) != shape_of(truth):
        trouble = f"has the shape {list(shape_of(actual))}, not {list(shape_of(truth))}"
        return Gap(*key, 1.0, 1.0, 0.0, trouble)
    actual, truth = side_by_side(actual.cpu(), truth)
    own, exact = actual.dtype, not truth.is_floating_point()
    actual, truth = actual.to(torch.float64, copy=True), truth.double()
    if not (size := float(truth.norm())) < 1e30:
        actual, truth = without_masks(actual, truth, own)
        size = float(truth.norm())
    distance = float(actual.sub_(truth).norm())
    floor = (
        0 if exact else unit_roundoff(dtype) * size + underflow(dtype) * math.sqrt(truth.numel())
    )
    return Gap(*key, size, distance if math.isfinite(size) else math.nan, floor)


class ExpectedResults(Protocol):
    """What a call should give, and how far rounding can move that."""

    results: Results
    widest: torch.dtype

    def responses(
        self, dtype: torch.dtype, keys: Collection[tuple[str, str]]
    ) -> Iterator[Distances]:
        """Yield, for each trial, how far jitter the size of a rounding moves these results."""

    def reference_gap(self, key: tuple[str, str], dtype: torch.dtype) -> float | None:
        """The error of the reference's own code in `dtype`, or None if it cannot be run."""


class ComputedResults:
    """ExpectedResults that come from running the reference's code in float64."""

    def __init__(self, case: ReplayCase) -> None:
        try:
            results = case.in_float64()
        except (CannotCheck, MissingInTorch):
            raise
        except Exception:  # an operator has no float64 kernel, or the module refuses the dtype
            case = replace(case, widest=torch.float32)
            results = case.in_float64()
        self.case, self.widest, self.results = case, case.widest, results

    def responses(
        self, dtype: torch.dtype, keys: Collection[tuple[str, str]]
    ) -> Iterator[Distances]:
        for moved in jittered(self.case, dtype):
            yield distances(moved, {key: self.results[key] for key in keys})

    def reference_gap(self, key: tuple[str, str], dtype: torch.dtype) -> float | None:
        try:
            return error_of_reference(key, self.case.on_reference(), self.results, dtype)
        except (RuntimeError, CannotCheck):
            return None


def error_of_reference(
    key: tuple[str, str], on_reference: Results, truth: Results, dtype: torch.dtype
) -> float | None:
    """The error of the reference's own code in `dtype`, which is at least one rounding."""
    gap = measure_gap(key, on_reference.get(key), truth[key], dtype)
    return max(gap.distance, gap.explained) if math.isfinite(gap.distance) else None


def jitter(case: ReplayCase, dtype: torch.dtype, trial: int) -> rounding.Float64Mode:
    return rounding.Float64Mode(unit_roundoff(dtype), underflow(dtype), trial, case.widest)


def jittered(case: ReplayCase, dtype: torch.dtype) -> Iterator[Results]:
    """Yield the call's float64 results under simulated rounding to `dtype`, once for each trial."""
    for trial in range(TRIALS_FOR_FLIPS if case.may_flip else TRIALS):
        try:
            yield case.in_float64(jitter(case, dtype, trial))
        except (RuntimeError, IndexError, CannotCheck):
            continue  # jitter pushed a computed index out of range, or changed a branch


def distances(moved: Results, truth: Results) -> Distances:
    gaps = [
        measure_gap(key, moved.get(key), tensor, torch.float64) for key, tensor in truth.items()
    ]
    return {
        gap.key: gap.distance for gap in gaps if math.isfinite(gap.distance) and not gap.trouble
    }


@dataclass(frozen=True)
class VerdictWithFaults:
    verdict: Verdict
    faults: list[Gap]  # every tensor at fault, the one that the verdict names first
    explained: Distances = field(default_factory=dict)  # for each tensor, if none is at fault


def judge_results(
    actual: Results,
    truth: ExpectedResults,
    dtype: torch.dtype,
    blank: Verdict,
    weights: Collection[str],
) -> VerdictWithFaults:
    """Give the candidate's results their verdict. `dtype` is the coarsest that it may round to.

    `blank` is a verdict that names the call and holds nothing else yet.
    """
    dtype = coarsest(dtype, truth.widest)
    gaps = [
        measure_gap(key, actual.get(key), tensor, dtype)
        for key, tensor in truth.results.items()
        if key in actual or key[0] == "forward"
    ]
    if not gaps:
        raise CannotCheck("it returns no tensor")
    outputs = [gap for gap in gaps if gap.direction == "forward" and gap.size]
    blank = replace(blank, local_error=max((g.distance / g.size for g in outputs), default=0.0))
    if lost := [gap for gap in gaps if not math.isfinite(gap.distance)]:
        return VerdictWithFaults(lost[0].as_verdict(blank, OVERFLOW), lost)
    # Most calls are within one rounding of their result, and need no calibration.
    doubtful = [gap for gap in gaps if gap.is_fault]
    _calibrate(truth, dtype, doubtful)
    if faults := [gap for gap in doubtful if gap.is_fault]:
        faults.sort(key=lambda gap: (gap.direction == "forward", gap.score), reverse=True)
        return VerdictWithFaults(faults[0].as_verdict(blank, FAULTY), faults)
    explained = {gap.key: gap.explained for gap in gaps}
    for gap in doubtful:
        limits = _ILL_CONDITIONED.get(gap.direction, (math.inf, math.inf))
        # A weight's gradient can be truly zero, as that of a bias before a norm is.
        is_weight = gap.tensor.rpartition(GRADIENT)[2] in weights
        if gap.distance > limits[dtype.itemsize <= 2] * gap.size and not is_weight:
            # Calibration assumes that every step is rounded. The reference may take more care.
            better = truth.reference_gap(gap.key, dtype) if gap.direction == "forward" else None
            if better and gap.distance > _BETTER_BY * better:
                gap.explained = better
                return VerdictWithFaults(gap.as_verdict(blank, FAULTY), [gap])
            return VerdictWithFaults(gap.as_verdict(blank, ILL_CONDITIONED), [], explained)
    worst = max(gaps, key=lambda gap: gap.score)
    return VerdictWithFaults(worst.as_verdict(blank, SOUND), [], explained)


def _calibrate(truth: ExpectedResults, dtype: torch.dtype, gaps: list[Gap]) -> None:
    """Raise each gap's `explained` by the effect of jitter, stopping once no gap is a fault."""
    gaps = [gap for gap in gaps if not gap.trouble]
    if not gaps:
        return
    floors = {gap.key: gap.explained for gap in gaps}
    sides = 2 if truth.widest == dtype == torch.float32 else 1  # then both sides round
    for response in truth.responses(dtype, floors):
        for gap in gaps:
            explained = sides * (floors[gap.key] + response.get(gap.key, 0.0))
            gap.explained = max(gap.explained, explained)
        if not any(gap.is_fault for gap in gaps):
            return


def underflow(dtype: torch.dtype) -> float:
    info = torch.finfo(dtype)
    return info.tiny * info.eps / 2 if dtype == torch.float16 else info.tiny
