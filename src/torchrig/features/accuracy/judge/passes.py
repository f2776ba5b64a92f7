"""One pass over the candidate, in one precision: run it whole, then judge each call alone.

A call's *key* is its module's name and the number of the call. A *replay* runs one call alone, on
the tensors that the reference recorded, and a *case* describes a replay. A *stub* is a child that
the replay replaces by its recorded outputs, and the children that do run are *live*. A *culprit* is
a call whose own code is at fault.
"""

import math
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchrig.features.accuracy.diagnosis import FAULTY, NOT_CHECKED, WITHIN, Verdict
from torchrig.features.accuracy.judge import reproducer
from torchrig.features.accuracy.judge.calibration import (
    ONE_PROCESS,
    Distances,
    coarsest,
    is_half,
    measure_gap,
)
from torchrig.features.accuracy.judge.call_verdict import (
    ExpectedResults,
    Judgement,
    ReplayedResults,
    judge_results,
)
from torchrig.features.accuracy.judge.optimizer_step import MakeOptimizer, OptimizerStepCheck
from torchrig.features.accuracy.judge.precision_ladder import Precision
from torchrig.features.accuracy.judge.reference import RecordedReference
from torchrig.features.accuracy.peers import CannotCheck
from torchrig.features.accuracy.record.end_to_end import EndToEndComparer
from torchrig.features.accuracy.record.run import Key, ModelRun, ModelSetup, RecordedCall
from torchrig.features.accuracy.record.store import StoredTensor
from torchrig.features.accuracy.replay.case import GRADIENT, ROOT, CallPair, ReplayCase, Results
from torchrig.features.accuracy.replay.pairing import Pairing, descendants
from torchrig.features.accuracy.replay.real_run import RealResults, RealRun
from torchrig.features.accuracy.replay.runner import replay_on_candidate
from torchrig.models.tensor_values import is_strided
from torchrig.torch_internals import dynamo


@dataclass(frozen=True)
class JudgedCase:
    """A replay, with the verdict that it led to."""

    verdict: Verdict
    case: ReplayCase
    cast_error: float = 0.0  # how far the rounding of its weights and inputs moves its outputs


class PrecisionPass:
    """Runs the whole candidate once in one precision, and then collects each call's verdict.

    The other checks in this package read a pass and add to its `verdicts`. A sharded candidate uses
    a subclass (see sharded/lockstep.py).
    """

    peers = ONE_PROCESS

    def __init__(
        self, reference: RecordedReference, side: ModelSetup, precision: Precision
    ) -> None:
        self.reference = reference
        self.side = side  # the candidate's setup
        self.dtype = precision.dtype
        self.precision = precision.name
        self.calls = reference.run.calls  # the reference's; the candidate's are `run.calls`

        # The candidate runs twice: plainly, and then recorded, with each tensor compared with the
        # reference's as it passes. Those comparisons are the end-to-end errors.
        self.run = ModelRun(side, reference.inputs, reference.store)
        self.plain_output = self.run.unrecorded()
        self.comparer = EndToEndComparer(self.calls, reference.keeper, side.loss_scale)
        self.run.record(reference.loss, self.comparer)
        self.pairing = Pairing(self.calls, self.run.calls, self.peers)

        self.verdicts: dict[Key, Verdict] = {}
        self.evidence: dict[Key, ReplayCase | OptimizerStepCheck] = {}  # what shows each fault
        self.replays: dict[Key, JudgedCase] = {}  # each call's eager replay
        self.notes: list[str] = []  # the diagnosis drops repeats
        self.skipped: list[str] = []  # checks that did not run, so the diagnosis is incomplete
        # The error that rounding explains in each weight's gradient, summed over all calls.
        self.explained: Distances = {}
        self.compilation: dynamo.Compilation | None = None  # how the whole model runs, if compiled

    def judge_calls(self) -> None:
        for key in self.calls:  # in the order in which they end, so children come first
            name, _ = key
            try:
                if name in self.pairing.unmatched:
                    raise CannotCheck(self.pairing.unmatched[name])
                self.accept(self.judge_call(key))
            except CannotCheck as reason:
                self.verdicts[key] = replace(self.blank_verdict(key), reason=str(reason))

    def judge_call(self, key: Key) -> JudgedCase:
        """Judge one call, with as many of its children as possible replaced by recorded outputs.

        Children that could not be checked alone are left in, so that they are judged with it.
        """
        checked_children = self.pairing.stubs(
            key, must_run=lambda child: self.verdicts[child].verdict == NOT_CHECKED
        )
        judged = self.judge_first_that_runs(key, [checked_children, self.pairing.stubs(key), []])

        verdict = judged.verdict
        if judged.case.stubs and verdict.verdict == FAULTY and verdict.direction == "forward":
            # A second implementation may divide the work among its children in another way.
            with suppress(CannotCheck):
                with_children = self.judge_case(self.make_case(key, stubs=[]))
                if not with_children.verdict.is_culprit:
                    return with_children
        return judged

    def judge_first_that_runs(
        self,
        key: Key,
        choices_of_stubs: list[list[CallPair]],
        compilation: dynamo.Compilation | None = None,
    ) -> JudgedCase:
        """Judge the call with the first choice of replaced children that can be replayed."""
        distinct = {tuple(stub.key for stub in stubs): stubs for stubs in choices_of_stubs}
        last_reason = ""
        for stubs in distinct.values():
            try:
                return self.judge_case(self.make_case(key, stubs, compilation))
            except CannotCheck as reason:
                last_reason = str(reason)
        raise CannotCheck(last_reason)

    def make_case(
        self, key: Key, stubs: list[CallPair], compilation: dynamo.Compilation | None = None
    ) -> ReplayCase:
        """Set up a replay. The reference's code runs in place of known culprits within the call.

        Compiled code is the exception, and runs unchanged.
        """
        live_calls = list(self.pairing.live(key, stubs))
        culprits = [] if compilation else self.culprits(live_calls)
        if culprits and self.reference.saved:
            name, _ = culprits[0]
            raise CannotCheck(f"it cannot be run apart from {name}, which is at fault")
        return ReplayCase(
            pair=self.pairing.pair(key),
            stubs=stubs,
            reference=self.reference.model,
            side=self.side,
            culprits=[self.pairing.pair(culprit) for culprit in culprits],
            compilation=compilation,
            usual_gradient=self.reference.usual_gradient,
            may_flip=any(name in self.pairing.unmatched for name, _ in live_calls),
        )

    def judge_case(self, case: ReplayCase) -> JudgedCase:
        """Replay a call on both sides and judge it. Its verdict is not kept until `accept`."""
        expected = self.peers.attempt(partial(self.expected_results, case))
        actual = self.peers.attempt(partial(replay_on_candidate, case))
        if expected.widest != torch.float64:
            module = self.blank_verdict(case.pair.key).module
            self.notes.append(f"{module} does not run in float64, and was judged against float32.")

        cast_error = self._cast_error(case, expected)
        case = replace(case, widest=expected.widest)
        return JudgedCase(self.judge_replay(case, actual, expected), case, cast_error)

    def expected_results(self, case: ReplayCase) -> ExpectedResults:
        """What the call should give: looked up in a saved reference, or replayed in float64."""
        return self.reference.saved(case) if self.reference.saved else ReplayedResults(case)

    def judge_replay(self, case: ReplayCase, actual: Results, expected: ExpectedResults) -> Verdict:
        """Compare a replay's results with the expected ones, and return the call's verdict."""
        blank = self.blank_verdict(case.pair.key)
        dtype = self.allowed_dtype(case)
        weights = case.reference.state
        judgement = self.peers.attempt(
            lambda: judge_results(actual, expected, dtype, blank, weights)
        )
        self.add_explained(judgement, weights)
        return judgement.verdict

    def add_explained(self, judgement: Judgement, weights: Collection[str]) -> None:
        """Add up what rounding explains in each weight's gradient, for the whole run's check."""
        for key, explained in judgement.explained.items():
            direction, tensor = key
            if direction == "backward" and tensor.removeprefix(GRADIENT) in weights:
                self.explained[key] = self.explained.get(key, 0.0) + explained

    def _cast_error(self, case: ReplayCase, expected: ExpectedResults) -> float:
        """The largest relative change in the call's outputs from rounding what it starts with."""
        if not self._is_cast:
            return 0.0
        errors = [0.0]
        for path, uncast in case.recorded_outputs().items():
            key = ("forward", path)
            if key in expected.results and uncast.layout.dtype.is_floating_point:
                gap = measure_gap(key, expected.results[key], uncast.values(), self.dtype)
                errors.append(gap.distance / (gap.size or math.inf))
        return max(errors)

    @cached_property
    def _is_cast(self) -> bool:
        """Whether any of the candidate's weights, buffers or inputs is in half precision."""
        if self.reference.saved:  # its results are the uncast model's
            return False
        state = self.side.model.state.values()
        dtypes = [self.side.cast(tensor.dtype) for tensor in state if tensor.is_floating_point()]
        dtypes += [layout.dtype for layout in self.run.calls[ROOT].inputs.values()]
        return any(dtype.is_floating_point and is_half(dtype) for dtype in dtypes)

    def accept(self, judged: JudgedCase) -> None:
        """Keep a call's verdict. Unchecked children that ran in its replay count as judged too."""
        key = judged.case.pair.key
        self.verdicts[key] = judged.verdict
        if not judged.case.compilation:
            self.replays[key] = judged
        if judged.verdict.is_culprit:
            self.evidence[key] = judged.case

        # The reference's code ran in place of each culprit, so no call within one was judged here.
        ran_as_reference: set[Key] = set()
        for culprit in judged.case.culprits:
            ran_as_reference.update(descendants(self.calls, culprit.key))
        for child in self.pairing.live(key, judged.case.stubs):
            if self.verdicts[child].verdict == NOT_CHECKED and child not in ran_as_reference:
                self.verdicts[child] = replace(self.verdicts[child], verdict=WITHIN)

    def mark_faulty(self, key: Key, **fields: Any) -> None:
        """Give a call a fault that no replay shows, unless it is a culprit already."""
        if not self.verdicts[key].is_culprit:
            faulty = replace(self.verdicts[key], verdict=FAULTY, explained=0, reason="")
            self.verdicts[key] = replace(faulty, **fields)

    def judge_optimizer(self, reference: MakeOptimizer, candidate: MakeOptimizer) -> None:
        """Check the update of each weight, and blame a wrong one on the module that holds it."""
        for name, gradient in self.gradients().items():
            weight = self.side.model.state.get(name)
            if weight is None or weight.shape != gradient.layout.shape or not is_strided(weight):
                continue
            check, gap = OptimizerStepCheck(name, gradient, self.side, reference, candidate).judge()
            key = self.owner_of(name)
            if gap.is_fault and not self.verdicts[key].is_culprit:
                self.verdicts[key] = gap.as_fault(self.verdicts[key])
                self.evidence[key] = check

    # The next five methods are trivial in one process. A sharded candidate's pass overrides them.

    def gradients(self) -> dict[str, StoredTensor]:
        """The reference's parameter gradients, by the names of the candidate's parameters."""
        return self.reference.gradients()

    def own_share(self, results: Results) -> Results:
        """What the candidate should give on this rank, from the reference's results."""
        return results

    def own_part(self, direction: str, call: Key, path: str, values: Tensor) -> Tensor | None:
        """This rank's part of a call's tensor in the reference's whole run, if it has one."""
        return values

    def run_whole(self, run: RealRun, **options: Any) -> RealResults:
        """Make a real run of either model, and return its results as they are to be compared."""
        return run(**options)

    def source_of(self, name: str) -> str:
        """The name of the reference's tensor that the candidate's tensor `name` stands for."""
        return name

    def write_reproducer(self, verdict: Verdict, folder: Path) -> Path | None:
        """Return the new script's path, or None if no single eager replay shows the fault."""
        evidence = self.evidence.get((verdict.name, verdict.call))
        device = self.side.device
        if isinstance(evidence, OptimizerStepCheck):
            expected = evidence.in_float64()
            return reproducer.write(folder, verdict, device, evidence.on_candidate, expected)

        key = (verdict.direction, verdict.tensor)
        if not evidence or evidence.compilation or key not in replay_on_candidate(evidence):
            return None
        expected = self.expected_results(evidence).results[key]
        return reproducer.write(
            folder, verdict, device, lambda: replay_on_candidate(evidence)[key], expected
        )

    def blank_verdict(self, key: Key) -> Verdict:
        """A verdict that names the call, and says that it is not checked yet."""
        name, number = key
        module = self.side.model.classes.get(name)
        module = module or self.reference.model.classes.get(name, "absent")
        return Verdict(name, number, module, NOT_CHECKED, precision=self.precision)

    def allowed_dtype(self, case: ReplayCase) -> torch.dtype:
        """The coarsest dtype that the call may round to, which includes any the reference uses."""
        return self.coarsest_dtype([pair.reference for pair in (case.pair, *case.stubs)])

    def coarsest_dtype(self, calls: Iterable[RecordedCall]) -> torch.dtype:
        """The coarsest of this pass's dtype, and those of these calls of the reference."""
        dtypes = [self.dtype]
        for call in calls:
            for stored in (*call.inputs.values(), *call.outputs.values()):
                if stored.layout.dtype.is_floating_point:
                    dtypes.append(stored.layout.dtype)
            if call.autocast:
                dtypes.append(call.autocast)
        return coarsest(*dtypes)

    def culprits(self, keys: Iterable[Key]) -> list[Key]:
        return [key for key in keys if self.verdicts[key].is_culprit]

    @property
    def has_culprit(self) -> bool:
        return any(verdict.is_culprit for verdict in self.verdicts.values())

    def on_any_rank(self, condition: bool) -> bool:
        """Whether `condition` holds on any rank. All ranks must call this, and get one answer."""
        return any(self.peers.gather(condition))

    def owner_of(self, tensor: str) -> Key:
        """The first call of the innermost module that holds this parameter and was called."""
        return self.first_call_of(tensor.rpartition(".")[0])

    def first_call_of(self, module: str) -> Key:
        """The module's first call. For one that is never called, such as a list, its parent's."""
        while (module, 0) not in self.calls:
            module = module.rpartition(".")[0]
        return module, 0
