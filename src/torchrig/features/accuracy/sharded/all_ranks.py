"""Runs the compare on every rank at once, for a sharded or replicated candidate."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from torchrig.core.errors import RigError
from torchrig.features.accuracy.diagnosis import FAULTY, Diagnosis
from torchrig.features.accuracy.judge import between_modules
from torchrig.features.accuracy.judge.candidate import (
    CandidateSettings,
    diagnosis_of,
    judge_candidate,
)
from torchrig.features.accuracy.judge.passes import PrecisionPass
from torchrig.features.accuracy.judge.reference import (
    RecordedReference,
    at_least_float32,
    device_of,
)
from torchrig.features.accuracy.judge.zero_weights import WeightCopy
from torchrig.features.accuracy.peers import PeerRanks
from torchrig.features.accuracy.record.run import ModelRun, ModelSetup, TensorSnapshots
from torchrig.features.accuracy.record.store import Store
from torchrig.features.accuracy.sharded import outputs, wrappers
from torchrig.features.accuracy.sharded.gradient_averaging import RealStep, real_step
from torchrig.features.accuracy.sharded.joined_batch import (
    JoinedReference,
    join_inputs,
    record_joined,
    shapes_of_calls,
)
from torchrig.features.accuracy.sharded.joined_pass import JoinedPass
from torchrig.features.accuracy.sharded.lockstep import LockstepPass, Sharding
from torchrig.features.accuracy.sharded.shards import (
    Shard,
    StatedShards,
    find_shards,
    holds_a_slice,
)
from torchrig.features.accuracy.sharded.weight_gradients import GradientMeans
from torchrig.features.accuracy.sharded.wrappers import GradientReduction
from torchrig.models.functional_module import FunctionalModule
from torchrig.models.tensor_values import is_sharded


def is_distributed(
    recorded: RecordedReference, candidate: nn.Module, settings: CandidateSettings
) -> bool:
    if isinstance(recorded, JoinedReference) or wrappers.is_wrapped(candidate):
        return True
    return outputs.exchanges_tensors(
        recorded, settings.side(recorded, FunctionalModule(candidate))[0]
    )


def record_on_joined_batch(
    reference: FunctionalModule,
    inputs: tuple[Any, Any],
    loss: Callable[[Any], Tensor],
    store: Store,
    candidate: nn.Module,
    settings: CandidateSettings,
    peers: PeerRanks,
    how: str,
) -> JoinedReference:
    """Record the reference on all ranks' inputs. The candidate's shapes show each rank's share."""
    _refuse_to_move_or_cast(candidate, settings)
    setup = ModelSetup(reference, device_of(reference), at_least_float32, at_least_float32)
    run = ModelRun(setup, inputs, store)
    unrecorded = RecordedReference(run, TensorSnapshots(store), store, inputs, loss)
    meshes = [reduction.ranks for reduction in wrappers.gradient_reductions(candidate).values()]
    replicas = max(meshes, key=len, default=[dist.get_rank()])
    with wrappers.unwrapped(candidate) as module:
        model = FunctionalModule(module)
        is_split = holds_a_slice(reference, model) or any(map(is_sharded, model.state.values()))
        replica = replicas.index(dist.get_rank()) if any(peers.gather(is_split)) else peers.rank
        batch = join_inputs(inputs, peers, replica, how)
        shapes = shapes_of_calls(ModelRun(settings.side(unrecorded, model)[0], inputs, store))
    try:
        has_collectives = outputs.calls_collectives(ModelRun(setup, batch.inputs, store))
    except (RuntimeError, ValueError, IndexError) as error:
        dimension = "first" if how == "joined" else "second"
        raise RigError(
            f'With batch="{how}" the inputs are concatenated along their {dimension} dimension,'
            f" and on those the reference raises {type(error).__name__}: {error!s:.200}"
        ) from error
    if has_collectives:
        raise RigError(
            f'batch="{how}" needs a one-process reference, and this one calls collectives. Pass'
            " the model as it runs in one process, or leave out `batch`."
        )
    return record_joined(reference, inputs, loss, store, batch, shapes)


def compare_on_all_ranks(
    recorded: RecordedReference,
    candidate: nn.Module,
    settings: CandidateSettings,
    stated: StatedShards,
    peers: PeerRanks,
) -> Diagnosis:
    if recorded.saved:
        raise RigError("A sharded candidate needs the reference itself, and not a saved one.")
    _refuse_to_move_or_cast(candidate, settings)
    settings = replace(settings, casts=wrappers.policy_dtypes(candidate))
    is_wrapped = wrappers.is_wrapped(candidate)
    one_batch = len(set(outputs.batch_checksums(recorded.inputs, peers))) == 1
    reductions = wrappers.gradient_reductions(candidate)
    with wrappers.unwrapped(candidate) as module:
        model = FunctionalModule(module)
        side = settings.side(recorded, model)[0]
        trained = {name for name, tensor in model.state.items() if tensor.requires_grad}
        averages_by_hand = not one_batch and bool(trained - reductions.keys())
        is_joined = isinstance(recorded, JoinedReference)
        if any(
            peers.gather(is_joined or averages_by_hand or outputs.exchanges_tensors(recorded, side))
        ):
            reference = recorded.run.side.model
            shards = _find_shards(reference, model, stated, peers)
            split = {*shards, *(name for name, t in model.state.items() if is_sharded(t))}
            reductions = _as_expected(reductions, split, peers)
            means = GradientMeans.of(reference, reductions, peers, not one_batch and not is_joined)
            # Data-parallel replicas are meant to draw differently.
            same_masks = any(peers.gather(bool(split))) and one_batch and not is_wrapped
            sharding = Sharding(peers, shards, means)
            passes = _in_lockstep(recorded, model, settings, sharding, same_masks)
        else:
            reductions = _as_expected(reductions, set(), peers)
            passes = judge_candidate(recorded, model, settings)
        diagnosis = diagnosis_of(passes)
    if averages_by_hand:
        diagnosis.notes.append(
            "The ranks were given different inputs, so each weight's gradient must be their mean."
        )
    is_forward = any(fault.direction == "forward" for fault in diagnosis.faults)
    if is_forward and passes[0].peers.group and not one_batch and not is_joined:
        diagnosis.notes.append(
            "The reference ran on each rank's own batch. If the candidate mixes the ranks' batches"
            ' on purpose, and the reference is a one-process model, pass batch="joined". If each'
            ' rank has a part of every sequence, pass batch="sequence" or "zigzag".'
        )
    if is_wrapped:
        with outputs.whole_outputs(candidate, recorded, peers):
            step = real_step(candidate, side, recorded, reductions, peers)
        diagnosis = _with_real_step(diagnosis, passes[0], step)
    return outputs.joined(diagnosis, peers)


def weight_copies(
    recorded: RecordedReference, candidate: nn.Module, stated: StatedShards, peers: PeerRanks
) -> list[WeightCopy]:
    """Each of the candidate's parameters, with the part of the reference's weight that it holds."""
    with wrappers.unwrapped(candidate) as module:
        shards = _find_shards(recorded.run.side.model, FunctionalModule(module), stated, peers)
    names, copies = wrappers.parameter_names(candidate), []
    for parameter in candidate.parameters():
        name = names[id(parameter)]
        if name not in shards:
            copies.append(WeightCopy(parameter, name))
        elif shard := shards[name]:
            copies.append(WeightCopy(parameter, shard.source, shard.cut))
        else:
            copies.append(WeightCopy(parameter, name, cut=None))
    return copies


def _refuse_to_move_or_cast(candidate: nn.Module, settings: CandidateSettings) -> None:
    if wrappers.is_wrapped(candidate) and (
        settings.dtype or settings.device.type != device_of(FunctionalModule(candidate)).type
    ):
        raise RigError(
            "Under DDP or FSDP2 the candidate runs as it is: leave out dtype and device."
        )


def _find_shards(
    reference: FunctionalModule, model: FunctionalModule, stated: StatedShards, peers: PeerRanks
) -> dict[str, Shard | None]:
    ranks = dist.get_world_size(peers.group)
    return peers.raising_everywhere(
        lambda: find_shards(reference, model, stated, peers.rank, ranks)
    )


def _as_expected(
    reductions: dict[str, GradientReduction], split: set[str], peers: PeerRanks
) -> dict[str, GradientReduction]:
    """Expect a plain mean of each gradient, unless its weight is split.

    An expert's gradient is a sum over several ranks' batches already, and FSDP2's divide factor is
    the usual place to make up for that. So there the factor is taken as set, and its result judged.
    """
    split = set().union(*peers.gather(split))
    return {
        name: reduction if name in split else replace(reduction, scale=1.0)
        for name, reduction in reductions.items()
    }


def _in_lockstep(
    recorded: RecordedReference,
    model: FunctionalModule,
    settings: CandidateSettings,
    sharding: Sharding,
    same_masks: bool,
) -> list[PrecisionPass]:
    """Judge the candidate. With `same_masks`, its ranks must draw the same dropout masks."""
    kind = JoinedPass if isinstance(recorded, JoinedReference) else LockstepPass
    with outputs.whole_outputs(model.modules[""], recorded, sharding.peers):
        passes = judge_candidate(recorded, model, settings, partial(kind, sharding))
        assert isinstance(passes[0], LockstepPass)
        if kind is JoinedPass or sharding.means.reference or sharding.means.candidate:
            passes[0].average_end_to_end()
        if same_masks:
            passes[0].find_differing_masks(settings.random_state)
    return passes


def _with_real_step(diagnosis: Diagnosis, judged: PrecisionPass, step: RealStep) -> Diagnosis:
    calls = {(call.name, call.call): call for call in diagnosis.calls}
    if between_modules.output_differs(judged, step.output) and not calls["", 0].is_culprit:
        reason = "under its DDP or FSDP2 wrapper it gives another output than the one judged"
        calls["", 0] = replace(judged.blank(("", 0)), reason=reason)
    for name, (gap, symptom) in step.faults.items():
        key = judged.owner(_name_to_blame(name, step))
        if not calls[key].is_culprit:
            calls[key] = replace(gap.as_verdict(calls[key], FAULTY), symptom=symptom)
    return replace(diagnosis, calls=list(calls.values()))


def _name_to_blame(parameter: str, step: RealStep) -> str:
    """A name whose parent is the module to blame for a wrongly averaged gradient.

    If every gradient in a block is wrong, the block is blamed, and not each of its layers.
    """
    module = parameter.rpartition(".")[0]
    answer, count = parameter, len(_within(module, step.faults))
    while module:
        parent = module.rpartition(".")[0]
        held = _within(parent, step.checked)
        if not held <= step.faults.keys():
            break
        if len(held) > count:
            answer, count = module, len(held)
        module = parent
    return answer


def _within(module: str, parameters: Iterable[str]) -> set[str]:
    return {name for name in parameters if not module or name.startswith(f"{module}.")}
