"""Runs every check on a candidate, in each precision, and merges the verdicts into a diagnosis.

A *pass* holds the candidate's run and verdicts in one precision (see passes.py). The first pass is
in the candidate's *own* precision, which is the one that the user asked for. If that is half
precision, a pass in float32 follows.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from torchrig.features.accuracy.diagnosis import Diagnosis, Verdict
from torchrig.features.accuracy.judge import between_modules, faulty_operator
from torchrig.features.accuracy.judge.calibration import ONE_PROCESS, coarsest
from torchrig.features.accuracy.judge.casts import judge_casts
from torchrig.features.accuracy.judge.compiled import judge_regions
from torchrig.features.accuracy.judge.optimizer_step import MakeOptimizer
from torchrig.features.accuracy.judge.passes import PrecisionPass
from torchrig.features.accuracy.judge.precision_ladder import (
    Precision,
    climb_ladder,
    merge_verdicts,
    own_precision,
)
from torchrig.features.accuracy.judge.reference import RecordedReference
from torchrig.features.accuracy.judge.weight_sets import compare_weight_sets
from torchrig.features.accuracy.judge.whole_run import judge_whole_run
from torchrig.features.accuracy.peers import CannotCheck
from torchrig.features.accuracy.record.rng import RandomState
from torchrig.features.accuracy.record.run import ModelSetup
from torchrig.features.accuracy.replay.case import ReplayCase
from torchrig.models.functional_module import FunctionalModule
from torchrig.models.pytree import named_tensors
from torchrig.models.tensor_values import floating_dtypes

MOST_LOCATED = 20  # so many culprits are searched for their first wrong operator
MakePass = Callable[[RecordedReference, ModelSetup, Precision], PrecisionPass]


@dataclass(frozen=True)
class CandidateSettings:
    """The arguments of `compare` that say how the candidate runs."""

    device: torch.device
    autocast: torch.dtype | None
    dtype: torch.dtype | None
    loss_scale: float | None
    reference_optimizer: MakeOptimizer
    candidate_optimizer: MakeOptimizer
    random_state: RandomState  # the user's generators, as they were when the compare began
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)  # the user's own grad mode
    casts: tuple[torch.dtype, ...] = ()  # the dtypes that a wrapper such as FSDP2 casts to

    def setup(self, recorded: RecordedReference, model: FunctionalModule) -> ModelSetup:
        """How the candidate `model` runs in its own precision."""
        input_dtype = self._input_dtype(model)
        precision = self.precision(recorded, model)
        return replace(
            recorded.run.side,
            model=model,
            device=self.device,
            cast=lambda stored: self.dtype or stored,
            cast_input=lambda stored: input_dtype or stored,
            autocast=self.autocast,
            loss_scale=self.loss_scale or recorded.loss_scale(precision.dtype),
        )

    def precision(self, recorded: RecordedReference, model: FunctionalModule) -> Precision:
        """The candidate's own precision: the coarsest of its weights, inputs and casts."""
        dtypes = [self.dtype] if self.dtype else _weight_dtypes(model)
        if not self._input_dtype(model):
            inputs = named_tensors(recorded.inputs).values()
            dtypes += [tensor.dtype for tensor in inputs if tensor.is_floating_point()]
        return own_precision(dtypes, self.autocast, self.casts)

    def _input_dtype(self, model: FunctionalModule) -> torch.dtype | None:
        """The dtype that floating inputs are cast to, or None if they keep their own.

        That is `dtype` if it is given, and else the weights' dtype unless that is float32.
        """
        if self.dtype:
            return self.dtype
        dtypes = _weight_dtypes(model)
        return dtypes[0] if dtypes and dtypes[0] != torch.float32 else None


def _weight_dtypes(model: FunctionalModule) -> list[torch.dtype]:
    """The floating dtypes of the parameters or, if there are none, of the buffers."""
    return floating_dtypes(model.modules[""].parameters()) or floating_dtypes(model.state.values())


def judge_candidate(
    recorded: RecordedReference,
    model: FunctionalModule,
    settings: CandidateSettings,
    make_pass: MakePass = PrecisionPass,
) -> list[PrecisionPass]:
    """Return the finished pass in the candidate's own precision, and then any in float32."""
    setup = settings.setup(recorded, model)

    def start_pass(precision: Precision) -> PrecisionPass:
        return make_pass(recorded, precision.apply_to(setup), precision)

    skipped: list[str] = []
    passes = list(climb_ladder(settings.precision(recorded, model), start_pass, skipped))
    own_pass = passes[0]
    own_pass.skipped += skipped
    if between_modules.output_differs(own_pass, own_pass.plain_output):
        own_pass.notes.append(
            "The candidate's output differs between a recorded run and a plain one."
        )

    for pass_ in passes:
        pass_.judge_calls()
        judge_regions(pass_)
        between_modules.find_harmful_overwrites(pass_)
        between_modules.find_lost_gradients(pass_)
        between_modules.find_unexplained_nan(pass_)
    judge_casts(own_pass)
    compare_weight_sets(own_pass)
    judge_whole_run(passes, settings.grad_enabled)
    own_pass.judge_optimizer(settings.reference_optimizer, settings.candidate_optimizer)

    own_pass.notes += _closing_notes(passes)
    return passes


def _closing_notes(passes: list[PrecisionPass]) -> list[str]:
    own_pass = passes[0]
    notes = []
    if not own_pass.reference.keeper.largest_gradient:
        notes.append("No gradient flows, so the loss and the optimizer step were not checked.")
    if own_pass.side.device.type == "xla" and any(map(_blames_running_var, passes)):
        notes.append(
            "torch-xla 2.9 is known to update running_var with the biased variance, where torch"
            " uses the unbiased one. That changes a later evaluation, and not the training step."
        )
    if own_pass.side.loss_scale != 1:
        notes.append(f"The loss was scaled by {own_pass.side.loss_scale:g}.")
    return notes


def _blames_running_var(pass_: PrecisionPass) -> bool:
    verdicts = pass_.verdicts.values()
    return any(v.is_culprit and v.tensor.endswith("running_var") for v in verdicts)


def merge_passes(passes: list[PrecisionPass]) -> Diagnosis:
    """Give each call its worst verdict, and each fault its first wrong operator."""
    own_pass = passes[0]
    calls = []
    for key, verdict in own_pass.verdicts.items():
        calls.append(merge_verdicts(verdict, [pass_.verdicts[key] for pass_ in passes]))
    notes = []
    skipped = []
    for pass_ in passes:
        notes += pass_.notes
        skipped += pass_.skipped

    diagnosis = Diagnosis(
        calls=calls + _never_called(own_pass),
        end_to_end=own_pass.comparer.rows,
        precision=own_pass.precision,
        notes=list(dict.fromkeys(notes)),
        skipped=list(dict.fromkeys(skipped)),
    )
    can_locate_operators = not own_pass.peers.group and not own_pass.reference.saved
    if can_locate_operators:
        for fault in diagnosis.faults[:MOST_LOCATED]:
            diagnosis.calls[diagnosis.calls.index(fault)] = _locate_operator(fault, passes)
    return diagnosis


def _never_called(pass_: PrecisionPass) -> list[Verdict]:
    """A verdict for each leaf module that has weights or code, and that the model never calls."""
    reason = "it is never called; code that uses its weights directly is checked with them"
    verdicts = []
    for name, module in pass_.reference.model.modules.items():
        has_weights = bool(list(module.parameters(recurse=False)))
        does_work = has_weights or type(module).forward is not torch.nn.Module.forward
        first_call = (name, 0)
        if first_call not in pass_.verdicts and does_work and not any(module.children()):
            verdicts.append(replace(pass_.blank_verdict(first_call), reason=reason, ran=False))
    return verdicts


def _locate_operator(fault: Verdict, passes: list[PrecisionPass]) -> Verdict:
    """Add the first operator at fault, from the finest precision that shows the fault."""
    for pass_ in reversed(passes):
        case = pass_.evidence.get((fault.name, fault.call))
        if isinstance(case, ReplayCase) and not case.compilation:
            dtype = coarsest(pass_.allowed_dtype(case), case.widest)
            try:
                return ONE_PROCESS.attempt(partial(faulty_operator.locate, fault, case, dtype))
            except CannotCheck:
                break
    return fault
