"""Checks, in one real step, that DDP or FSDP2 averages each gradient over the ranks."""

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
from torchrig.features.accuracy.sharded.symptoms import of_replicas
from torchrig.features.accuracy.sharded.wrappers import GradientReduction, parameter_names
from torchrig.models.tensor_values import whole
from torchrig.torch_internals.modules import registry


@dataclass
class RealStep:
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
    parameters = {names[id(p)]: p for p in root.parameters() if names[id(p)] in reductions}
    local: dict[str, Tensor] = {}
    watched: dict[int, Tensor] = {}

    def keep(name: str, gradient: Tensor) -> Tensor:
        # Make the ranks' gradients differ. Equal ones would look averaged even if they were not.
        gradient = gradient * (1 + _replica_index(reductions[name].groups) % 2)
        wide = torch.promote_types(gradient.dtype, torch.float32)
        local[name] = whole(gradient.detach()).to_dense().to(wide) + local.get(name, 0)
        return gradient

    def watch(*_: Any) -> None:
        """Hook the tensors now in use. FSDP2 swaps in other parameters for each forward."""
        for name, (holder, attribute) in holders.items():
            now: Any = registry(holder, "parameters")[attribute]
            if id(now) not in watched:
                watched[id(now)] = now
                stack.enter_context(now.register_hook(partial(keep, name)))

    holders = {
        names[id(p)]: (module, attribute)
        for module in root.modules()
        for attribute, p in registry(module, "parameters").items()
        if p is not None and names[id(p)] in parameters
    }
    with ExitStack() as stack:
        stack.enter_context(_left_as_it_was(root))
        watch()
        for module in root.modules():
            if isinstance(module, FSDPModule):
                stack.enter_context(module.register_forward_pre_hook(watch))
        with same_randomness(side.random), run_eagerly(side.model):
            args, kwargs = side.inputs(recorded.inputs, False)
            with autocast_as(side.device, side.autocast):
                output = root(*args, **kwargs)
            step = RealStep(cpu_copies(output), list(parameters))
            if parameters:
                (recorded.loss(output) * side.loss_scale).backward()
        for name, parameter in parameters.items():
            if fault := _check_mean(name, parameter, local.get(name), reductions[name], peers):
                step.faults[name] = fault
    return step


def _check_mean(
    name: str,
    parameter: Tensor,
    local: Tensor | None,
    reduction: GradientReduction,
    peers: PeerRanks,
) -> tuple[Gap, str] | None:
    zeros = torch.zeros(parameter.shape, device=parameter.device)
    local = zeros if local is None else local
    missing = parameter.grad is None
    is_missing = any(peers.gather(missing)) if isinstance(parameter, DTensor) else missing
    actual = zeros if is_missing else whole(parameter.grad).to_dense()  # type: ignore[arg-type]
    mean, size = _reduced(local, reduction), float(_reduced(local.abs(), reduction).norm())
    dtype = reduction.dtype
    gap = measure_gap(("backward", GRADIENT + name), actual, mean.cpu(), dtype)
    gap.explained += unit_roundoff(dtype) * size
    if not any(peers.gather(gap.is_fault)):
        return None
    everyone = peers.gather((actual.cpu().double(), mean.cpu().double()))
    if not gap.is_fault:
        return None
    truth = mean.cpu().double()
    replicas = [found for found, wanted in everyone if torch.equal(wanted, truth)]
    if torch.allclose(actual.to(local.dtype), local):
        return gap, "a sum over ranks is missing, and replicas disagree"
    return gap, of_replicas(actual.cpu().double(), replicas, truth, len(everyone))


def _reduced(tensor: Tensor, reduction: GradientReduction) -> Tensor:
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    for group in reduction.groups:
        dist.all_reduce(tensor, group=group)
        tensor /= dist.get_world_size(group)
    return tensor * reduction.scale


def _replica_index(groups: list[Any]) -> int:
    return sum(dist.get_rank(group) for group in groups)


@contextmanager
def _left_as_it_was(root: nn.Module) -> Iterator[None]:
    gradients = [(p, p.grad) for p in root.parameters()]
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
