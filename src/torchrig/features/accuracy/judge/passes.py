"""One pass over the candidate, in one precision: run it whole, then judge each call alone."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchrig.features.accuracy.diagnosis import FAULTY, NOT_CHECKED, OVERFLOW, WITHIN, Verdict
from torchrig.features.accuracy.judge import reproducer
from torchrig.features.accuracy.judge.calibration import (
    ComputedResults,
    Distances,
    ExpectedResults,
    VerdictWithFaults,
    coarsest,
    judge_results,
    measure_gap,
)
from torchrig.features.accuracy.judge.optimizer_step import MakeOptimizer, OptimizerStepCheck
from torchrig.features.accuracy.judge.reference import RecordedReference
from torchrig.features.accuracy.peers import CannotCheck, PeerRanks
from torchrig.features.accuracy.record.end_to_end import EndToEndComparer
from torchrig.features.accuracy.record.run import Key, ModelRun, ModelSetup, RecordedCall
from torchrig.features.accuracy.record.store import StoredTensor
from torchrig.features.accuracy.replay.case import GRADIENT, CallPair, ReplayCase, Results
from torchrig.features.accuracy.replay.pairing import Pairing, descendants
from torchrig.features.accuracy.replay.real_run import RealResults, RealRun
from torchrig.models.tensor_values import is_strided
from torchrig.torch_internals import dynamo


@dataclass(frozen=True)
class JudgedCase:
    verdict: Verdict
    case: ReplayCase
    cast_error: float = 0.0  # how far the rounding of its weights and inputs moves its outputs


class PrecisionPass:
    """Runs the whole candidate once in one precision, and then collects each call's verdict."""

    peers = PeerRanks()

    def __init__(
        self, reference: RecordedReference, side: ModelSetup, dtype: torch.dtype, precision: str
    ) -> None:
        self.reference, self.side, self.dtype, self.precision = reference, side, dtype, precision
        self.calls = reference.run.calls
        self.run = ModelRun(side, reference.inputs, reference.store)
        self.plain_output = self.run.unrecorded()
        self.comparer = EndToEndComparer(self.calls, reference.keeper, side.loss_scale)
        self.run.record(reference.loss, self.comparer)
        self.pairing = Pairing(self.calls, self.run.calls, self.peers)
        self.verdicts: dict[Key, Verdict] = {}
        self.evidence: dict[
            Key, ReplayCase | OptimizerStepCheck
        ] = {}  # what to rerun to show each culprit's fault
        self.replays: dict[Key, JudgedCase] = {}  # each call's eager replay
        self.notes: list[str] = []  # the diagnosis drops repeats
        self.skipped: list[str] = []  # as in Diagnosis, which these make incomplete
        self.explained: Distances = {}  # rounding's part in a weight's gradient, in all calls
        self.compilation: dynamo.Compilation | None = None  # how the whole model runs, if compiled

    def judge_calls(self) -> None:
        for key in self.calls:  # in the order in which they end, so children come first
            try:
                if key[0] in self.pairing.unmatched:
                    raise CannotCheck(self.pairing.unmatched[key[0]])
                self.accept(self.judge_call(key))
            except CannotCheck as reason:
                self.verdicts[key] = replace(self.blank(key), reason=str(reason))

    def judge_call(self, key: Key) -> JudgedCase:
        """Judge one call, with as many of its children as possible replaced by recorded outputs.

        Children that could not be checked alone are left in, so that they are judged with it.
        """
        judged = self.first_that_runs(
            key,
            [
                self.pairing.stubs(key, lambda child: self.verdicts[child].verdict == NOT_CHECKED),
                self.pairing.stubs(key),
                [],
            ],
        )
        verdict = judged.verdict
        if judged.case.stubs and verdict.verdict == FAULTY and verdict.direction == "forward":
            # A second implementation may divide the work among its children in another way.
            try:
                if not (whole := self.judge_case(self.case(key, []))).verdict.is_culprit:
                    return whole
            except CannotCheck:
                pass
        return judged

    def first_that_runs(
        self, key: Key, choices: list[list[CallPair]], compilation: dynamo.Compilation | None = None
    ) -> JudgedCase:
        """Judge the call with the first choice of replaced children that can be replayed."""
        distinct = {tuple(stub.reference.key for stub in stubs): stubs for stubs in choices}
        reasons = []
        for stubs in distinct.values():
            try:
                return self.judge_case(self.case(key, stubs, compilation))
            except CannotCheck as reason:
                reasons.append(str(reason))
        raise CannotCheck(reasons[-1])

    def case(
        self, key: Key, stubs: list[CallPair], compilation: dynamo.Compilation | None = None
    ) -> ReplayCase:
        """Set up a replay. The reference's code runs in place of known culprits within the call.

        Compiled code is the exception, and runs unchanged.
        """
        live = list(self.pairing.live(key, stubs))
        culprits = [] if compilation else self.culprits(live)
        if culprits and self.reference.saved:
            raise CannotCheck(f"it cannot be run apart from {culprits[0][0]}, which is at fault")
        return ReplayCase(
            self.pairing.pair(key),
            stubs,
            self.reference.run.side.model,
            self.side,
            [self.pairing.pair(culprit) for culprit in culprits],
            compilation,
            usual_gradient=self.reference.usual_gradient,
            may_flip=any(name in self.pairing.unmatched for name, _ in live),
        )

    def judge_case(self, case: ReplayCase) -> JudgedCase:
        truth = self.peers.attempt(lambda: self.truth(case))
        actual = self.peers.attempt(case.on_candidate)
        if truth.widest != torch.float64:
            module = self.blank(case.pair.reference.key).module
            self.notes.append(f"{module} does not run in float64, and was judged against float32.")
        case, cast_error = replace(case, widest=truth.widest), self._cast_error(case, truth)
        return JudgedCase(self.verdict(case, actual, truth), case, cast_error)

    def _cast_error(self, case: ReplayCase, truth: ExpectedResults) -> float:
        if not self._is_cast:
            return 0.0
        errors = [0.0]
        for path, kept in case.recorded_outputs().items():
            if (key := ("forward", path)) in truth.results and kept.layout.dtype.is_floating_point:
                gap = measure_gap(key, truth.results[key], kept.values(), self.dtype)
                errors.append(gap.distance / (gap.size or math.inf))
        return max(errors)

    @cached_property
    def _is_cast(self) -> bool:
        """Whether any of the candidate's weights, buffers or inputs is in half precision."""
        side = self.side
        dtypes = [side.cast(t.dtype) for t in side.model.state.values() if t.is_floating_point()]
        dtypes += [layout.dtype for layout in self.run.calls["", 0].inputs.values()]
        is_half = any(dtype.is_floating_point and dtype.itemsize <= 2 for dtype in dtypes)
        return is_half and not self.reference.saved  # whose results are the uncast model's

    def truth(self, case: ReplayCase) -> ExpectedResults:
        return self.reference.saved(case) if self.reference.saved else ComputedResults(case)

    def verdict(self, case: ReplayCase, actual: Results, truth: ExpectedResults) -> Verdict:
        blank, dtype = self.blank(case.pair.reference.key), self.allowed_dtype(case)
        weights = case.reference.state
        judged = self.peers.attempt(lambda: judge_results(actual, truth, dtype, blank, weights))
        self.add_explained(judged, weights)
        return judged.verdict

    def add_explained(self, judged: VerdictWithFaults, weights: Collection[str]) -> None:
        for key, explained in judged.explained.items():
            if key[0] == "backward" and key[1].removeprefix(GRADIENT) in weights:
                self.explained[key] = self.explained.get(key, 0.0) + explained

    def accept(self, judged: JudgedCase) -> None:
        """Keep a call's verdict. Unchecked children that ran in its replay count as judged too."""
        key = judged.case.pair.reference.key
        self.verdicts[key] = judged.verdict
        if not judged.case.compilation:
            self.replays[key] = judged
        if judged.verdict.is_culprit:
            self.evidence[key] = judged.case
        left_out = set()
        for culprit in judged.case.culprits:
            left_out |= set(descendants(self.calls, culprit.reference.key))
        for child in self.pairing.live(key, judged.case.stubs):
            if self.verdicts[child].verdict == NOT_CHECKED and child not in left_out:
                self.verdicts[child] = replace(self.verdicts[child], verdict=WITHIN)

    def mark_faulty(self, key: Key, **fields: Any) -> None:
        """Give a call a fault that no replay shows, unless it is a culprit already."""
        if not self.verdicts[key].is_culprit:
            faulty = replace(self.verdicts[key], verdict=FAULTY, explained=0, reason="")
            self.verdicts[key] = replace(faulty, **fields)

    def judge_optimizer(self, reference: MakeOptimizer, candidate: MakeOptimizer) -> None:
        for name, gradient in self.gradients().items():
            own = self.side.model.state.get(name)
            if own is None or own.shape != gradient.layout.shape or not is_strided(own):
                continue
            step, gap = OptimizerStepCheck(name, gradient, self.side, reference, candidate).judged()
            key = self.owner(name)
            if gap.is_fault and not self.verdicts[key].is_culprit:
                kind = FAULTY if math.isfinite(gap.distance) else OVERFLOW
                self.verdicts[key] = gap.as_verdict(self.verdicts[key], kind)
                self.evidence[key] = step

    def gradients(self) -> dict[str, StoredTensor]:
        """The reference's parameter gradients, by the names of the candidate's parameters."""
        return self.reference.gradients()

    def own_share(self, results: Results) -> Results:
        """What the candidate should give on this rank, from the reference's results."""
        return results

    def own_part(self, direction: str, call: Key, path: str, values: Tensor) -> Tensor | None:
        """This rank's part of a call's tensor in the reference's whole run, if it has one."""
        return values

    def run_whole(self, run: RealRun, *args: Any) -> RealResults:
        """Make a real run of either model, and return its results as they are to be compared."""
        return run(*args)

    def source_of(self, name: str) -> str:
        """The name of the reference's tensor that the candidate's tensor `name` stands for."""
        return name

    def write_reproducer(self, verdict: Verdict, folder: Path) -> Path | None:
        """Return the new script's path, or None if no single eager replay shows the fault."""
        evidence = self.evidence.get((verdict.name, verdict.call))
        key = (verdict.direction, verdict.tensor)
        if isinstance(evidence, OptimizerStepCheck):
            run, expected = evidence.on_candidate, evidence.in_float64()
        elif evidence and not evidence.compilation and key in evidence.on_candidate():
            run, expected = lambda: evidence.on_candidate()[key], self.truth(evidence).results[key]
        else:
            return None
        return reproducer.write(folder, verdict, self.side.device, run, expected)

    def blank(self, key: Key) -> Verdict:
        """A verdict that names the call, and says that it is not checked yet."""
        module = self.side.model.classes.get(key[0])
        module = module or self.reference.run.side.model.classes.get(key[0], "absent")
        return Verdict(*key, module, NOT_CHECKED, precision=self.precision)

    def allowed_dtype(self, case: ReplayCase) -> torch.dtype:
        """The coarsest dtype that the call may round to, which includes any the reference uses."""
        return self.coarsest_dtype([each.reference for each in (case.pair, *case.stubs)])

    def coarsest_dtype(self, calls: Collection[RecordedCall]) -> torch.dtype:
        tensors = [
            kept for call in calls for kept in (*call.inputs.values(), *call.outputs.values())
        ]
        dtypes = [kept.layout.dtype for kept in tensors if kept.layout.dtype.is_floating_point]
        return coarsest(self.dtype, *dtypes, *(call.autocast for call in calls if call.autocast))

    def culprits(self, keys: Iterable[Key]) -> list[Key]:
        return [key for key in keys if self.verdicts[key].is_culprit]

    def owner(self, tensor: str) -> Key:
        """The first call of the innermost module that holds this parameter and was called."""
        name = tensor.rpartition(".")[0]
        return (name, 0) if (name, 0) in self.calls else self.owner(name)
