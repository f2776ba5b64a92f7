"""Calibrates a call's tolerance with all ranks taking the same path.

The reference may have collectives of its own, and its weights' gradients are averaged over ranks.
So if one rank needs a trial with jitter, every rank must run it.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from torchrig.features.accuracy.diagnosis import ILL_CONDITIONED
from torchrig.features.accuracy.judge.calibration import (
    TRIALS,
    ComputedResults,
    Distances,
    ExpectedResults,
    VerdictWithFaults,
    coarsest,
    distances,
    error_of_reference,
    jitter,
)
from torchrig.features.accuracy.peers import CannotCheck, PeerRanks
from torchrig.features.accuracy.replay.case import Results

Select = Callable[[Results], Results]  # from the reference's results to those that a rank expects


@dataclass
class _KnownResults:
    """ExpectedResults that run nothing, and answer from the trials that have been run so far."""

    results: Results
    widest: torch.dtype
    trials: list[Distances] = field(default_factory=list)
    on_reference: Results | None = None  # from the reference's code in the candidate's precision

    def responses(
        self, dtype: torch.dtype, keys: Collection[tuple[str, str]]
    ) -> Iterator[Distances]:
        yield from self.trials

    def reference_gap(self, key: tuple[str, str], dtype: torch.dtype) -> float | None:
        if self.on_reference is None:
            return None
        return error_of_reference(key, self.on_reference, self.results, dtype)


def judge_on_all_ranks(
    judge: Callable[[ExpectedResults], VerdictWithFaults],
    truth: ComputedResults,
    select: Select,
    dtype: torch.dtype,
    peers: PeerRanks,
) -> tuple[list[VerdictWithFaults], Results]:
    """Return each rank's verdict, and the results that this rank expects.

    A further trial is run for as long as any rank sees a fault.
    """
    case = truth.case
    known = _KnownResults(select(truth.results), truth.widest)

    def verdicts() -> list[VerdictWithFaults]:
        return peers.gather(peers.attempt(lambda: judge(known)))

    def response(trial: int) -> Distances:
        mode = jitter(case, coarsest(dtype, truth.widest), trial)
        return distances(select(peers.attempt(lambda: case.in_float64(mode))), known.results)

    everyone = verdicts()
    for trial in range(TRIALS):
        if not any(each.faults for each in everyone):
            break
        with suppress(CannotCheck):  # jitter pushed an index out of range, or changed a branch
            known.trials.append(response(trial))
        everyone = verdicts()
    if any(each.verdict.verdict == ILL_CONDITIONED for each in everyone):
        with suppress(CannotCheck):
            known.on_reference = select(peers.attempt(case.on_reference))
        everyone = verdicts()
    return everyone, known.results
