"""Judges a candidate in each precision, and merges the verdicts into one diagnosis."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from torchrig.core.errors import RigError
from torchrig.features.accuracy.diagnosis import Diagnosis, Verdict
from torchrig.features.accuracy.judge import between_modules, faulty_operator
from torchrig.features.accuracy.judge.calibration import coarsest
from torchrig.features.accuracy.judge.casts import judge_casts
from torchrig.features.accuracy.judge.compiled import judge_regions
from torchrig.features.accuracy.judge.optimizer_step import MakeOptimizer
from torchrig.features.accuracy.judge.passes import PrecisionPass
from torchrig.features.accuracy.judge.reference import RecordedReference, at_least_float32
from torchrig.features.accuracy.judge.weight_sets import compare_weight_sets
from torchrig.features.accuracy.judge.whole_run import judge_whole_run
from torchrig.features.accuracy.peers import CannotCheck, PeerRanks
from torchrig.features.accuracy.record.rng import RandomState
from torchrig.features.accuracy.record.run import ModelSetup
from torchrig.features.accuracy.replay.case import ReplayCase
from torchrig.models.functional_module import FunctionalModule
from torchrig.models.pytree import named_tensors
from torchrig.models.tensor_values import dtype_name

MOST_LOCATED = 20
MakePass = Callable[[RecordedReference, ModelSetup, torch.dtype, str], PrecisionPass]


@dataclass(frozen=True)
class CandidateSettings:
    """The arguments of `compare` that say how the candidate runs."""

    device: torch.device
    autocast: torch.dtype | None
    dtype: torch.dtype | None
    loss_scale: float | None
    optimizers: tuple[MakeOptimizer, MakeOptimizer]  # the reference's and the candidate's
    random_state: RandomState  # the user's generators, as they were when the compare began
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)  # the user's own grad mode
    casts: tuple[torch.dtype, ...] = ()  # the dtypes that a wrapper such as FSDP2 casts to

    def side(
        self, recorded: RecordedReference, model: FunctionalModule
    ) -> tuple[ModelSetup, torch.dtype]:
        """Return the candidate's setup, and the coarsest dtype that it computes in."""
        weights = [self.dtype] if self.dtype else _weights_dtypes(model)
        given = [t.dtype for t in named_tensors(recorded.inputs).values() if t.is_floating_point()]
        # Inputs follow weights that were cast. With float32 weights they stay as they were given.
        follow = weights[0] if weights and (self.dtype or weights[0] != torch.float32) else None
        used = [*weights, *([] if follow else given), *([self.autocast] if self.autocast else [])]
        dtype = coarsest(*used or [torch.float32], *self.casts)
        side = replace(
            recorded.run.side,
            model=model,
            device=self.device,
            cast=lambda own: self.dtype or own,
            cast_input=lambda own: follow or own,
            autocast=self.autocast,
            loss_scale=self.loss_scale or recorded.loss_scale(dtype),
        )
        return side, dtype


def in_float32(side: ModelSetup) -> ModelSetup:
    return replace(
        side, cast=at_least_float32, cast_input=at_least_float32, autocast=None, loss_scale=1.0
    )


def _weights_dtypes(model: FunctionalModule) -> list[torch.dtype]:
    for tensors in (model.modules[""].parameters(), model.state.values()):
        if dtypes := [t.dtype.to_real() for t in tensors if t.dtype.to_real().is_floating_point]:
            return dtypes
    return []


def judge_candidate(
    recorded: RecordedReference,
    model: FunctionalModule,
    settings: CandidateSettings,
    make_pass: MakePass = PrecisionPass,
) -> list[PrecisionPass]:
    """Judge the candidate in its own precision. If that is half, judge it in float32 too."""
    side, dtype = settings.side(recorded, model)
    precision = dtype_name(dtype) + (" autocast" if dtype == settings.autocast else "")
    first = make_pass(recorded, side, dtype, precision)
    passes = [first]
    if between_modules.output_differs(first, first.plain_output):
        first.notes.append("The candidate's output differs between a recorded run and a plain one.")
    if dtype.itemsize <= 2:  # half precision hides errors under about 1.5%
        try:
            passes.append(make_pass(recorded, in_float32(side), torch.float32, "float32"))
        except RigError:
            raise
        except Exception as error:  # a kernel may refuse float32 with any kind of error
            first.skipped.append(
                f"There was no float32 pass, since the candidate raises: {error!s:.200}"
            )
    for each in passes:
        each.judge_calls()
        judge_regions(each)
        between_modules.find_harmful_overwrites(each)
        between_modules.find_lost_gradients(each)
        between_modules.find_unexplained_nan(each)
    judge_casts(first)
    compare_weight_sets(first)
    judge_whole_run(passes, settings.grad_enabled)
    first.judge_optimizer(*settings.optimizers)
    if not recorded.keeper.largest_gradient:
        first.notes.append(
            "No gradient flows, so the loss and the optimizer step were not checked."
        )
    culprits = [
        verdict for each in passes for verdict in each.verdicts.values() if verdict.is_culprit
    ]
    if side.device.type == "xla" and any(v.tensor.endswith("running_var") for v in culprits):
        first.notes.append(
            "torch-xla 2.9 is known to update running_var with the biased variance, where torch"
            " uses the unbiased one. That changes a later evaluation, and not the training step."
        )
    if side.loss_scale != 1:
        first.notes.append(f"The loss was scaled by {side.loss_scale:g}.")
    return passes


def diagnosis_of(passes: list[PrecisionPass]) -> Diagnosis:
    """Merge the passes: each call gets its worst verdict, and each fault its first operator."""
    first, calls = passes[0], []
    for key, own in first.verdicts.items():
        culprits = [each.verdicts[key] for each in passes if each.verdicts[key].is_culprit]
        worst = max(culprits, key=lambda verdict: verdict.severity, default=own)
        calls.append(replace(worst, local_error=own.local_error))
    notes = dict.fromkeys(note for each in passes for note in each.notes)
    skipped = dict.fromkeys(reason for each in passes for reason in each.skipped)
    diagnosis = Diagnosis(
        calls + _never_called(first),
        first.comparer.rows,
        first.precision,
        list(notes),
        skipped=list(skipped),
    )
    if not first.peers.group and not first.reference.saved:
        for fault in diagnosis.faults[:MOST_LOCATED]:
            diagnosis.calls[diagnosis.calls.index(fault)] = _located(fault, passes)
    return diagnosis


def _never_called(judged: PrecisionPass) -> list[Verdict]:
    reason = "it is never called; code that uses its weights directly is checked with them"
    found = []
    for name, module in judged.reference.run.side.model.modules.items():
        has_weights = bool(list(module.parameters(recurse=False)))
        does_work = has_weights or type(module).forward is not torch.nn.Module.forward
        if (name, 0) not in judged.verdicts and does_work and not any(module.children()):
            found.append(replace(judged.blank((name, 0)), reason=reason, ran=False))
    return found


def _located(fault: Verdict, passes: list[PrecisionPass]) -> Verdict:
    """Add the first operator at fault, from the finest precision that shows the fault."""
    for each in reversed(passes):
        case = each.evidence.get((fault.name, fault.call))
        if isinstance(case, ReplayCase) and not case.compilation:
            dtype = coarsest(each.allowed_dtype(case), case.widest)
            try:
                return PeerRanks().attempt(lambda: faulty_operator.locate(fault, case, dtype))  # noqa: B023
            except CannotCheck:
                break
    return fault
