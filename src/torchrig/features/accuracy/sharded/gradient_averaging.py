"""Checks, in one real step, that DDP or FSDP2 averages each gradient over the ranks.

Modules are replayed without their wrappers, so a replay cannot show a missing all-reduce. Here the
wrapped model runs one step, and hooks keep each rank's gradients from before their reduction. What
the wrapper leaves in `.grad` must be the mean of those.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from torchrig.features.accuracy.judge.calibration import Gap, measure_gap, unit_roundoff
from torchrig.features.accuracy.judge.reference import RecordedReference
from torchrig.features.accuracy.peers import PeerRanks
from torchrig.features.accuracy.record.rng import same_randomness
from torchrig.features.accuracy.record.run import ModelSetup, autocast_as, cpu_copies, run_eagerly
from torchrig.features.accuracy.replay.case import GRADIENT
from torchrig.features.accuracy.sharded.symptoms import DISAGREE, SUM_MISSING, name_replica_mistake
from torchrig.features.accuracy.sharded.wrappers import GradientReduction, parameter_names
from torchrig.models.tensor_values import whole
from torchrig.torch_internals.modules import registry


@dataclass
class RealStep:
    """The wrapped model's output in one step, and the gradients that it averaged wrongly."""

    output: dict[str, Tensor]
    checked: list[str] = field(default_factory=list)  # the names of the parameters
    faults: dict[str, tuple[Gap, str]] = field(default_factory=dict)  # each with its symptom


def real_step(
    root: nn.Module,
    side: ModelSetup,
    recorded: RecordedReference,
    reductions: dict[str, GradientReduction],
    peers: PeerRanks,
) -> RealStep:
    """Run the wrapped module itself. Each gradient must be the mean of the ranks' own."""
    names = parameter_names(root)
    parameters = {
        names[id(parameter)]: parameter
        for parameter in root.parameters()
        if names[id(parameter)] in reductions
    }

    with _restoring_state(root), _keeping_local_gradients(root, reductions) as local_gradients:
        with same_randomness(side.random), run_eagerly(side.model):
            args, kwargs = side.inputs(recorded.inputs, want_gradients=False)
            with autocast_as(side.device, side.autocast):
                output = root(*args, **kwargs)
            step = RealStep(cpu_copies(output), checked=list(parameters))
            if parameters:
                (recorded.loss(output) * side.loss_scale).backward()

        for name, parameter in parameters.items():
            fault = _check_mean(name, parameter, local_gradients.get(name), reductions[name], peers)
            if fault:
                step.faults[name] = fault
    return step


@contextmanager
def _keeping_local_gradients(
    root: nn.Module, reductions: dict[str, GradientReduction]
) -> Iterator[dict[str, Tensor]]:
    """Yield a dict that backward fills with this rank's gradients, before they are reduced."""
    names = parameter_names(root)
    holders: dict[str, tuple[nn.Module, str]] = {}  # each parameter's module and attribute
    for module in root.modules():
        for attribute, parameter in registry(module, "parameters").items():
            if parameter is not None and names[id(parameter)] in reductions:
                holders[names[id(parameter)]] = module, attribute

    gradients: dict[str, Tensor] = {}
    hooked: dict[int, Tensor] = {}  # it holds the tensors, so that their ids are not reused

    def keep(name: str, gradient: Tensor) -> Tensor:
        # Make the ranks' gradients differ. Equal ones would look averaged even if they were not.
        factor = 1 + _sum_of_ranks(reductions[name].groups) % 2  # 1 and 2 on neighbouring ranks
        gradient = gradient * factor
        wide = torch.promote_types(gradient.dtype, torch.float32)
        gradients[name] = whole(gradient.detach()).to_dense().to(wide) + gradients.get(name, 0)
        return gradient

    def hook_parameters(*_: Any) -> None:
        """Hook the tensors now in use. FSDP2 swaps in other parameters for each forward."""
        for name, (holder, attribute) in holders.items():
            in_use: Any = registry(holder, "parameters")[attribute]
            if id(in_use) not in hooked:
                hooked[id(in_use)] = in_use
                hooks.enter_context(in_use.register_hook(partial(keep, name)))

    with ExitStack() as hooks:
        hook_parameters()
        for module in root.modules():
            if isinstance(module, FSDPModule):
                hooks.enter_context(module.register_forward_pre_hook(hook_parameters))
        yield gradients


def _check_mean(
    name: str,
    parameter: Tensor,
    local: Tensor | None,
    reduction: GradientReduction,
    peers: PeerRanks,
) -> tuple[Gap, str] | None:
    """Return the gap and its symptom, if `.grad` is not the mean of the ranks' `local` gradients.

    All ranks must call this together.
    """
    zeros = torch.zeros(parameter.shape, device=parameter.device)
    if local is None:
        local = zeros
    is_missing = parameter.grad is None
    if isinstance(parameter, DTensor):  # gathering its gradient needs every rank to have a shard
        is_missing = any(peers.gather(is_missing))
    actual = zeros if is_missing else whole(parameter.grad).to_dense()  # type: ignore[arg-type]

    mean = _reduce(local, reduction)
    gap = measure_gap(("backward", GRADIENT + name), actual, mean.cpu(), reduction.dtype)
    # The terms may cancel, so the sum's rounding follows their size and not the mean's.
    size_of_terms = float(_reduce(local.abs(), reduction).norm())
    gap.explained += unit_roundoff(reduction.dtype) * size_of_terms
    if not any(peers.gather(gap.is_fault)):
        return None

    result = actual.cpu().double()
    truth = mean.cpu().double()
    by_rank = peers.gather((result, truth))  # a rank with no fault must take part too
    if not gap.is_fault:
        return None
    if torch.allclose(actual.to(local.dtype), local):  # this rank's gradient was never reduced
        return gap, f"{SUM_MISSING}, and {DISAGREE}"
    replicas = [its_result for its_result, its_truth in by_rank if torch.equal(its_truth, truth)]
    return gap, name_replica_mistake(result, replicas, truth, len(by_rank))


def _reduce(tensor: Tensor, reduction: GradientReduction) -> Tensor:
    """Return the mean over the ranks, scaled as the wrapper should scale it."""
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    for group in reduction.groups:
        dist.all_reduce(tensor, group=group)
        tensor /= dist.get_world_size(group)
    return tensor * reduction.scale


def _sum_of_ranks(groups: list[Any]) -> int:
    return sum(dist.get_rank(group) for group in groups)


@contextmanager
def _restoring_state(root: nn.Module) -> Iterator[None]:
    """Clear the model's gradients, and afterwards put back its gradients and buffers."""
    gradients = [(parameter, parameter.grad) for parameter in root.parameters()]
    buffers = [(buffer, buffer.clone()) for buffer in root.buffers()]
    root.zero_grad()
    try:
        yield
    finally:
        for module in root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # or it might keep gathered weights that the compare has perturbed
        for parameter, gradient in gradients:
            parameter.grad = gradient
        with torch.no_grad():
            for buffer, values in buffers:
                buffer.copy_(values)
