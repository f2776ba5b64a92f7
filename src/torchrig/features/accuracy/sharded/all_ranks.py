"""Runs the compare on every rank at once, for a sharded or replicated candidate.

A DDP or FSDP2 wrapper is taken off, and the model inside is judged call by call: in lockstep if
its ranks depend on each other, and otherwise on each rank alone. One real step with the wrapper
then checks how the gradients are averaged.

*In lockstep* means that all ranks replay the same call at the same time, so that its collectives
meet. A *joined* batch is all ranks' inputs, concatenated. A *reduction* says how the wrapper
averages one parameter's gradient, and `stated` is the argument `shards` of `compare`.
"""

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
    judge_candidate,
    merge_passes,
)
from torchrig.features.accuracy.judge.passes import PrecisionPass
from torchrig.features.accuracy.judge.reference import (
    RecordedReference,
    device_of,
    reference_setup,
)
from torchrig.features.accuracy.judge.zero_weights import WeightCopy
from torchrig.features.accuracy.peers import PeerRanks
from torchrig.features.accuracy.record.run import ModelRun, TensorSnapshots
from torchrig.features.accuracy.record.store import Store
from torchrig.features.accuracy.replay.case import ROOT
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
    """Whether the candidate needs other ranks. A process group alone does not make it so."""
    if wrappers.is_wrapped(candidate):
        return True
    setup = settings.setup(recorded, FunctionalModule(candidate))
    return outputs.exchanges_tensors(recorded, setup)


def record_on_joined_batch(
    reference: FunctionalModule,
    inputs: tuple[Any, Any],
    loss: Callable[[Any], Tensor],
    store: Store,
    *,
    candidate: nn.Module,
    settings: CandidateSettings,
    peers: PeerRanks,
    joining: str,
) -> JoinedReference:
    """Record the reference on all ranks' inputs. The candidate's shapes show each rank's share.

    `joining` is the argument `batch` of `compare`.
    """
    _refuse_to_move_or_cast(candidate, settings)
    setup = reference_setup(reference)
    # `settings.setup` needs a reference, and none can be recorded until the batch is joined.
    empty_run = ModelRun(setup, inputs, store)
    unrecorded = RecordedReference(empty_run, TensorSnapshots(store), store, inputs, loss)
    reductions = wrappers.gradient_reductions(candidate)

    with wrappers.unwrapped(candidate) as module:
        model = FunctionalModule(module)
        replica = _replica_index(reference, model, reductions, peers)
        batch = join_inputs(inputs, peers, replica, joining)
        shapes = shapes_of_calls(ModelRun(settings.setup(unrecorded, model), inputs, store))

    _require_one_process_reference(ModelRun(setup, batch.inputs, store), joining)
    return record_joined(reference, inputs, loss, store, batch, shapes)


def _replica_index(
    reference: FunctionalModule,
    model: FunctionalModule,
    reductions: dict[str, GradientReduction],
    peers: PeerRanks,
) -> int:
    """The index of this rank's batch among the batches that are joined.

    Each rank has its own batch, unless the weights are split. Then the ranks that together hold one
    copy of the model share a batch, and the ranks that average their gradients each have another.
    """
    is_split = holds_a_slice(reference, model) or any(map(is_sharded, model.state.values()))
    if not any(peers.gather(is_split)):
        return peers.rank
    averaging_groups = [reduction.ranks for reduction in reductions.values()]
    if not averaging_groups:
        return 0
    return max(averaging_groups, key=len).index(dist.get_rank())


def _require_one_process_reference(joined_run: ModelRun, joining: str) -> None:
    try:
        has_collectives = outputs.calls_collectives(joined_run)
    except (RuntimeError, ValueError, IndexError) as error:
        dimension = "first" if joining == "joined" else "second"
        raise RigError(
            f'With batch="{joining}" the inputs are concatenated along their {dimension} dimension,'
            f" and on those the reference raises {type(error).__name__}: {error!s:.200}"
        ) from error
    if has_collectives:
        raise RigError(
            f'batch="{joining}" needs a one-process reference, and this one calls collectives. Pass'
            " the model as it runs in one process, or leave out `batch`."
        )


def compare_on_all_ranks(
    recorded: RecordedReference,
    candidate: nn.Module,
    settings: CandidateSettings,
    stated: StatedShards,
    peers: PeerRanks,
) -> Diagnosis:
    """Judge the candidate on every rank, and return the same diagnosis on each."""
    if recorded.saved:
        raise RigError("A sharded candidate needs the reference itself, and not a saved one.")
    _refuse_to_move_or_cast(candidate, settings)
    settings = replace(settings, casts=wrappers.policy_dtypes(candidate))
    is_wrapped = wrappers.is_wrapped(candidate)
    share_one_batch = len(set(outputs.batch_checksums(recorded.inputs, peers))) == 1
    reductions = wrappers.gradient_reductions(candidate)

    with wrappers.unwrapped(candidate) as module:
        model = FunctionalModule(module)
        setup = settings.setup(recorded, model)
        # Ranks with different batches must average each gradient. Where no wrapper does that, the
        # user's own code has to, for example in a backward hook.
        wrapper_averages_all = _trained_names(model) <= reductions.keys()
        averages_by_hand = not share_one_batch and not wrapper_averages_all
        needs_peers = (
            isinstance(recorded, JoinedReference)
            or averages_by_hand
            or outputs.exchanges_tensors(recorded, setup)
        )

        if any(peers.gather(needs_peers)):
            shards = _find_shards(recorded.model, model, stated, peers)
            split_weights = _split_on_any_rank(model, shards, peers)
            reductions = _expected_reductions(reductions, split_weights)
            means = _gradient_means(recorded, reductions, peers, share_one_batch=share_one_batch)
            # Ranks that split one model must draw the same dropout masks. Replicas need not.
            is_one_model = bool(split_weights) and share_one_batch and not is_wrapped
            passes = _judge_in_lockstep(
                recorded, model, settings, Sharding(peers, shards, means), same_masks=is_one_model
            )
        else:
            reductions = _expected_reductions(reductions, split_weights=set())
            passes = judge_candidate(recorded, model, settings)
        diagnosis = merge_passes(passes)

    if averages_by_hand:
        diagnosis.notes.append(
            "The ranks were given different inputs, so each weight's gradient must be their mean."
        )
    if is_wrapped:
        with outputs.whole_outputs(candidate, recorded, peers):
            step = real_step(candidate, setup, recorded, reductions, peers)
        diagnosis = _add_real_step(diagnosis, passes[0], step)
    return outputs.joined(diagnosis, peers)


def weight_copies(
    recorded: RecordedReference, candidate: nn.Module, stated: StatedShards, peers: PeerRanks
) -> list[WeightCopy]:
    """Each of the candidate's parameters, with the part of the reference's weight that it holds."""
    with wrappers.unwrapped(candidate) as module:
        shards = _find_shards(recorded.model, FunctionalModule(module), stated, peers)

    names = wrappers.parameter_names(candidate)
    copies = []
    for parameter in candidate.parameters():
        name = names[id(parameter)]
        shard = shards.get(name)
        if shard:
            copies.append(WeightCopy(parameter, shard.source, shard.cut))
        elif name in shards:  # it is a shard, but of which part is not known
            copies.append(WeightCopy(parameter, name, cut=None))
        else:
            copies.append(WeightCopy(parameter, name))
    return copies


def _refuse_to_move_or_cast(candidate: nn.Module, settings: CandidateSettings) -> None:
    if not wrappers.is_wrapped(candidate):
        return
    if settings.dtype or settings.device.type != device_of(FunctionalModule(candidate)).type:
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


def _trained_names(model: FunctionalModule) -> set[str]:
    return {name for name, tensor in model.state.items() if tensor.requires_grad}


def _split_on_any_rank(
    model: FunctionalModule, shards: dict[str, Shard | None], peers: PeerRanks
) -> set[str]:
    """The names of the weights that are split, whether by hand or as DTensors."""
    dtensors = {name for name, tensor in model.state.items() if is_sharded(tensor)}
    return set().union(*peers.gather(shards.keys() | dtensors))


def _gradient_means(
    recorded: RecordedReference,
    reductions: dict[str, GradientReduction],
    peers: PeerRanks,
    *,
    share_one_batch: bool,
) -> GradientMeans:
    """Which gradients to average over ranks before they are compared.

    The references' gradients differ between ranks if each reference ran on its rank's own batch.
    """
    references_differ = not share_one_batch and not isinstance(recorded, JoinedReference)
    return GradientMeans.of(recorded.model, reductions, peers, references_differ)


def _expected_reductions(
    reductions: dict[str, GradientReduction], split_weights: set[str]
) -> dict[str, GradientReduction]:
    """Return the reductions to check against: a plain mean, unless the weight is split.

    FSDP2's divide factor scales a gradient. For a whole weight, that scale is a fault. But an
    expert's gradient is a sum over several ranks' batches already, and the factor is the usual
    place to make up for that. So a split weight keeps the user's factor, and the result is judged.
    """
    return {
        name: reduction if name in split_weights else replace(reduction, scale=1.0)
        for name, reduction in reductions.items()
    }


def _judge_in_lockstep(
    recorded: RecordedReference,
    model: FunctionalModule,
    settings: CandidateSettings,
    sharding: Sharding,
    *,
    same_masks: bool,
) -> list[PrecisionPass]:
    """Judge the candidate. With `same_masks`, its ranks must draw the same dropout masks."""
    is_joined = isinstance(recorded, JoinedReference)
    make_pass = partial(JoinedPass if is_joined else LockstepPass, sharding)
    with outputs.whole_outputs(model.modules[""], recorded, sharding.peers):
        passes = judge_candidate(recorded, model, settings, make_pass)
        own_pass = passes[0]
        assert isinstance(own_pass, LockstepPass)
        if is_joined or sharding.means.reference or sharding.means.candidate:
            own_pass.average_end_to_end()
        if same_masks:
            own_pass.find_differing_masks(settings.random_state)
    return passes


def _add_real_step(diagnosis: Diagnosis, pass_: PrecisionPass, step: RealStep) -> Diagnosis:
    """Add what a step under the DDP or FSDP2 wrapper shows to the unwrapped model's diagnosis."""
    calls = {(call.name, call.call): call for call in diagnosis.calls}
    if between_modules.output_differs(pass_, step.output) and not calls[ROOT].is_culprit:
        reason = "under its DDP or FSDP2 wrapper it gives another output than the one judged"
        calls[ROOT] = replace(pass_.blank_verdict(ROOT), reason=reason)
    for name, (gap, symptom) in step.faults.items():
        key = pass_.first_call_of(_module_to_blame(name, step))
        if not calls[key].is_culprit:
            calls[key] = replace(gap.as_verdict(calls[key], FAULTY), symptom=symptom)
    return replace(diagnosis, calls=list(calls.values()))


def _module_to_blame(parameter: str, step: RealStep) -> str:
    """The module to blame for a parameter's wrongly averaged gradient.

    That is the parameter's own module, or the largest one around it whose gradients are all wrong.
    So a faulty block is named once, and not each of its layers.
    """
    blamed = parameter.rpartition(".")[0]
    enclosing = blamed
    while enclosing:
        enclosing = enclosing.rpartition(".")[0]
        parameters = _parameters_within(enclosing, step.checked)
        if not parameters <= step.faults.keys():
            break
        explains_more = len(parameters) > len(_parameters_within(blamed, step.faults))
        if explains_more:  # false for a module that only wraps the blamed one
            blamed = enclosing
    return blamed


def _parameters_within(module: str, parameters: Iterable[str]) -> set[str]:
    return {name for name in parameters if not module or name.startswith(f"{module}.")}
