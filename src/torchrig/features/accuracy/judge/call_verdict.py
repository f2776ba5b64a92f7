"""Gives one call its verdict, from the candidate's results and the results that are expected.

A call is faulty if rounding cannot explain an error, by the rule in calibration.py. It is
ill-conditioned if an error is large although rounding explains it, and otherwise it is sound.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import torch

from torchrig.features.accuracy.diagnosis import ILL_CONDITIONED, SOUND, Verdict
from torchrig.features.accuracy.judge.calibration import (
    ONE_PROCESS,
    Distances,
    Gap,
    calibrate,
    coarsest,
    is_half,
    measure_gap,
)
from torchrig.features.accuracy.judge.jitter import (
    TRIALS,
    TRIALS_FOR_FLIPS,
    measure_spreads,
    run_trials,
)
from torchrig.features.accuracy.judge.wrong_spans import find_wrong_span
from torchrig.features.accuracy.peers import CannotCheck, PeerRanks
from torchrig.features.accuracy.replay.case import GRADIENT, ReplayCase, ResultKey, Results
from torchrig.features.accuracy.replay.runner import replay_in_float64, replay_on_reference
from torchrig.torch_internals.lookup import MissingInTorch

# A relative error above these is reported even if rounding explains it.
_LARGE_IN_FLOAT32 = {"forward": 1e-3, "backward": 0.05}
_LARGE_IN_HALF = {"forward": 0.05, "backward": 0.25}
_BETTER_BY = 10  # the candidate is at fault if the reference's code is this much more accurate


class ExpectedResults(Protocol):
    """What a call should give, and how far rounding can move that."""

    results: Results
    widest: torch.dtype  # the dtype of `results`: float64, unless the code cannot run in it

    def spreads(self, dtype: torch.dtype, keys: Collection[ResultKey]) -> Iterator[Distances]:
        """Yield, for each trial, how far jitter the size of a rounding moves these results."""

    def jittered_results(self, dtype: torch.dtype) -> Iterator[Results]:
        """Yield each trial's results themselves, or nothing if this process cannot make them."""

    def run_in_candidates_precision(self) -> Results | None:
        """What the reference's code gives in the candidate's precision, if it can be run."""


class ReplayedResults:
    """ExpectedResults that come from replaying the reference's code in float64."""

    def __init__(self, case: ReplayCase) -> None:
        try:
            results = replay_in_float64(case)
        except (CannotCheck, MissingInTorch):
            raise
        except Exception:  # an operator has no float64 kernel, or the module refuses the dtype
            case = replace(case, widest=torch.float32)
            results = replay_in_float64(case)
        self.case = case
        self.widest = case.widest
        self.results = results

    def spreads(self, dtype: torch.dtype, keys: Collection[ResultKey]) -> Iterator[Distances]:
        return measure_spreads(
            lambda jitter: replay_in_float64(self.case, jitter),
            {key: self.results[key] for key in keys},
            dtype,
            trials=TRIALS_FOR_FLIPS if self.case.may_flip else TRIALS,
        )

    def jittered_results(self, dtype: torch.dtype) -> Iterator[Results]:
        return run_trials(partial(replay_in_float64, self.case), dtype, TRIALS_FOR_FLIPS)

    def run_in_candidates_precision(self) -> Results | None:
        try:
            return replay_on_reference(self.case)
        except (RuntimeError, CannotCheck):
            return None


@dataclass(frozen=True)
class Judgement:
    """A call's verdict, with the measurements that later checks need."""

    verdict: Verdict
    faults: list[Gap]  # every tensor at fault, the one that the verdict names first
    # The error that rounding explains in each tensor. It is empty if there is a fault.
    explained: Distances = field(default_factory=dict)


def judge_results(
    actual: Results,
    expected: ExpectedResults,
    dtype: torch.dtype,
    blank: Verdict,
    weights: Collection[str],
    peers: PeerRanks = ONE_PROCESS,
) -> Judgement:
    """Give the candidate's results their verdict. `dtype` is the coarsest that it may round to.

    `blank` is a verdict that names the call and holds nothing else yet. `weights` names the results
    that are weights. Each rank of `peers` gets its own verdict, but all of them run the reference
    equally often, since it may call collectives.
    """
    dtype = coarsest(dtype, expected.widest)
    gaps = peers.attempt(lambda: _measure_gaps(actual, expected.results, dtype))
    output_errors = [gap.relative_error for gap in gaps if gap.direction == "forward" and gap.size]
    blank = replace(blank, local_error=max(output_errors, default=0.0))

    # Most calls are within one rounding of their result, and need no calibration.
    overflows = [gap for gap in gaps if not gap.is_finite]
    doubtful = [] if overflows else [gap for gap in gaps if gap.is_fault and not gap.trouble]
    spreads = expected.spreads(dtype, [gap.key for gap in doubtful])
    truth_rounds_too = expected.widest == dtype == torch.float32
    calibrate(doubtful, spreads, truth_rounds_too=truth_rounds_too, peers=peers)

    faults = [gap for gap in gaps if gap.is_fault]
    faults = overflows or sorted(faults, key=lambda gap: gap.severity, reverse=True)
    if not faults:
        jittered_results = expected.jittered_results(dtype)
        wrong_span = find_wrong_span(actual, expected.results, dtype, jittered_results)
        faults = [wrong_span] if wrong_span else []
    large = None if faults else _first_large_error(doubtful, dtype, weights)

    # Calibration assumes that every step is rounded, but code can take more care than that. So a
    # large error in an output is a fault if the reference's code avoids it in the same precision.
    has_large_output = large is not None and large.direction == "forward"
    reference_results = None
    if any(peers.gather(has_large_output)):
        reference_results = expected.run_in_candidates_precision()
    if large and has_large_output and reference_results is not None:
        reference_gap = measure_gap(
            large.key, reference_results.get(large.key), expected.results[large.key], dtype
        )
        achievable = max(reference_gap.distance, reference_gap.explained)
        if reference_gap.is_finite and achievable and large.distance > _BETTER_BY * achievable:
            large.explained = achievable
            faults = [large]

    if faults:
        return Judgement(faults[0].as_fault(blank), faults)
    explained = {gap.key: gap.explained for gap in gaps}
    if large:
        return Judgement(large.as_verdict(blank, ILL_CONDITIONED), [], explained)
    closest_to_alarm = max(gaps, key=lambda gap: gap.score)
    return Judgement(closest_to_alarm.as_verdict(blank, SOUND), [], explained)


def _measure_gaps(actual: Results, expected: Results, dtype: torch.dtype) -> list[Gap]:
    """Measure every output, and each gradient and buffer that the candidate has too."""
    gaps = []
    for key, truth in expected.items():
        direction, _ = key
        if key in actual or direction == "forward":
            gaps.append(measure_gap(key, actual.get(key), truth, dtype))
    if not gaps:
        raise CannotCheck("it returns no tensor")
    return gaps


def _first_large_error(gaps: list[Gap], dtype: torch.dtype, weights: Collection[str]) -> Gap | None:
    """The first error that is large enough to make the call ill-conditioned, if any."""
    limits = _LARGE_IN_HALF if is_half(dtype) else _LARGE_IN_FLOAT32
    for gap in gaps:
        # Weights are exempt. A weight's gradient can be truly zero, as that of a bias before a norm
        # is, and any error is then large beside it.
        _, _, name = gap.tensor.rpartition(GRADIENT)
        is_weight = name in weights
        if gap.distance > limits.get(gap.direction, math.inf) * gap.size and not is_weight:
            return gap
    return None
