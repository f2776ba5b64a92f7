"""Faults to plant in one module of a candidate. All but the first eight imitate bug reports."""

import copy
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.subjects import SUBJECTS, Rotary
from torchrig.checks.tensor_error import worst_error
from torchrig.features.accuracy.judge.optimizer_step import default_optimizer
from torchrig.models.workload import default_loss, split_inputs

_WEIGHTED = (nn.Linear, nn.Conv2d)
_NORMS = (nn.BatchNorm2d, nn.LayerNorm, nn.InstanceNorm2d)
_LAYERS = (*_WEIGHTED, *_NORMS, nn.GELU, nn.ReLU, nn.SiLU, nn.Hardswish, nn.Tanh)


class Backward(torch.autograd.Function):
    """The identity, with `change` applied to its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.change(gradient), None


class _BiasSummedInBfloat16(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        return x + bias.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, sum(gradient.flatten(0, -2).bfloat16())  # type: ignore[return-value]


def _changing_output(change: Callable[[Tensor], Tensor]) -> Callable[[Any], object]:
    """A fault that applies `change` to a module's output."""
    return lambda module: module.register_forward_hook(lambda _, __, output: change(output))


def _fill_largest_channel(value: float) -> Callable[[Tensor], Tensor]:
    def fill(x: Tensor) -> Tensor:
        channel_sizes = x.abs().movedim(1, 0).flatten(1).sum(1)
        return x.index_fill(1, channel_sizes.argmax()[None], value)

    return fill


def _as_if_contiguous(gradient: Tensor) -> Tensor:
    return gradient.permute(0, 2, 3, 1).reshape(gradient.shape)


def _tf32(module: Any) -> None:
    def rounded(x: Tensor) -> Tensor:
        """Keep 11 bits of each value, as TF32 does, and pass the gradient straight through."""
        mantissa, exponent = torch.frexp(x.detach())
        return x + (torch.ldexp((mantissa * 2048).round() / 2048, exponent) - x.detach())

    apply = F.linear if isinstance(module, nn.Linear) else module._conv_forward
    module.forward = lambda x: apply(rounded(x), rounded(module.weight), module.bias)


def _bias_in_bfloat16(module: Any) -> None:
    module.forward = lambda x: _BiasSummedInBfloat16.apply(F.linear(x, module.weight), module.bias)


def _angles_in_bfloat16(module: Any) -> None:
    module.angles = lambda tokens: (
        torch.arange(tokens).bfloat16()[:, None] * module.rates.bfloat16()
    ).float()


def _transposed_storage(module: Any) -> None:
    module.weight.data = module.weight.data.t().contiguous().t()


def _overwrites_its_input(module: Any) -> None:
    def take(_: Any, args: tuple[Tensor]) -> Tensor:
        original = args[0].clone()
        args[0].data.neg_()  # as through a raw pointer, autograd does not see this
        return original

    module.register_forward_pre_hook(take)


def _overwriting(gradient: Tensor) -> Tensor:
    original = gradient.clone()
    if 0 not in gradient.stride():
        gradient.data.neg_()
    return original


def _stores_its_gradient(module: Any) -> None:
    def forward(x: Tensor) -> Tensor:
        parameter = module.weight

        def overwrite_grad(gradient: Tensor) -> None:
            parameter.grad = gradient.clone()  # where autograd would have added to it

        weight = Backward.apply(parameter, overwrite_grad)
        return F.linear(x, weight) if isinstance(module, nn.Linear) else F.embedding(x, weight)

    module.forward = forward


def _untied(module: Any) -> None:
    module.weight = nn.Parameter(module.weight.detach().clone())


def _caches_its_weight(module: Any) -> None:
    def forward(x: Tensor) -> Tensor:
        now = module.weight.detach()
        cached = vars(module).setdefault("cached", now.clone())
        return F.linear(x, module.weight + (cached - now), module.bias)

    module.forward = forward


def _wrong_without_input_gradient(module: Any) -> None:
    module.register_forward_hook(lambda _, a, y: y if a[0].requires_grad else 1.02 * y)


def _wrong_input_gradient(module: Any) -> None:
    module.register_forward_pre_hook(lambda _, a: Backward.apply(a[0], lambda g: 1.05 * g))


def _rates_in_bfloat16(module: Any) -> None:
    module.bfloat16()
    module.angles = lambda tokens: torch.arange(tokens)[:, None] * module.rates.float()


def loses_strided_updates(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    """Steps a contiguous copy, which for a contiguous parameter is the parameter itself."""
    copies = [p if p.is_contiguous() else nn.Parameter(p.detach().contiguous()) for p in parameters]
    for contiguous, parameter in zip(copies, parameters, strict=True):
        contiguous.grad = parameter.grad
    return default_optimizer(copies)


@dataclass(frozen=True)
class Fault:
    sites: tuple[type, ...]  # the classes of the modules in which it can be planted
    plant: Callable[[Any], object]
    needs: str = ""  # a parameter that the site must have to itself
    prepare: Callable[[Any], object] = lambda _: None  # changes the site in both models
    is_tied: bool = False  # the site's weight must be tied
    in_all_holders: bool = False  # it is planted in every module that holds the site's weight
    may_be_harmless: bool = False  # so the site must be one where it changes a plain step


FAULTS = {
    "output 1% too large": Fault(_LAYERS, _changing_output(lambda x: 1.01 * x)),
    "output negated": Fault(_LAYERS, _changing_output(torch.neg)),
    "one channel zeroed": Fault(_LAYERS, _changing_output(_fill_largest_channel(0))),
    "NaN": Fault(_LAYERS, _changing_output(_fill_largest_channel(torch.nan))),
    "input gradient 5% too large": Fault(_LAYERS, _wrong_input_gradient),
    "weight gradient 5% too small": Fault(
        _WEIGHTED, lambda m: m.weight.register_hook(lambda g: 0.95 * g), "weight"
    ),
    "wrong epsilon": Fault(_NORMS, lambda m: setattr(m, "eps", 0.01)),
    "wrong momentum": Fault((nn.BatchNorm2d,), lambda m: setattr(m, "momentum", 0.2)),
    "channels_last gradient read as contiguous": Fault(
        (nn.BatchNorm2d,), _changing_output(lambda x: Backward.apply(x, _as_if_contiguous))
    ),
    "TF32 for float32": Fault(_WEIGHTED, _tf32),
    "rotary angles in bfloat16": Fault((Rotary,), _angles_in_bfloat16),
    "overflow in float16": Fault(
        _WEIGHTED, _changing_output(lambda x: ((x * 1e7).half() / 1e7).to(x.dtype))
    ),
    "bias gradient summed in bfloat16": Fault((nn.Linear,), _bias_in_bfloat16, "bias"),
    "update lost on a strided weight": Fault((nn.Linear,), _transposed_storage, "weight"),
    "shared input overwritten": Fault(_LAYERS, _overwrites_its_input, may_be_harmless=True),
    "shared gradient overwritten": Fault(
        _LAYERS, _changing_output(lambda x: Backward.apply(x, _overwriting)), may_be_harmless=True
    ),
    "tied weight keeps one gradient": Fault(
        (nn.Embedding,), _stores_its_gradient, is_tied=True, in_all_holders=True
    ),
    "tie lost": Fault((nn.Linear,), _untied, is_tied=True),
    "weight not trained": Fault(_WEIGHTED, lambda m: m.weight.requires_grad_(False), "weight"),
    "stale weight in the second call": Fault((nn.Linear,), _caches_its_weight, "weight"),
    "wrong if the input needs no gradient": Fault(
        _WEIGHTED, _wrong_without_input_gradient, may_be_harmless=True
    ),
    # Eight times the frequencies give the angles of 2,560 tokens.
    "rotary frequencies cast to bfloat16": Fault(
        (Rotary,), _rates_in_bfloat16, prepare=lambda m: m.rates.mul_(8)
    ),
    "input gradient wrong behind a zero weight": Fault(
        _WEIGHTED, _wrong_input_gradient, "weight", prepare=lambda m: nn.init.zeros_(m.weight)
    ),
}


@dataclass(frozen=True)
class Case:
    reference: nn.Module
    candidate: nn.Module
    inputs: Any
    site: str


def plant(subject: str, fault: str, seed: int) -> Case | None:
    """Plant a fault in a random module. Return None if the model has no suitable one."""
    torch.manual_seed(seed)
    reference, inputs = SUBJECTS[subject]()
    kind = FAULTS[fault]
    sites = _suitable_sites(reference, kind)
    chance = random.Random(f"{subject} {fault} {seed}")
    healthy = _plain_step(reference, inputs) if kind.may_be_harmless else {}
    while sites:
        site = chance.choice(sites)
        sites.remove(site)
        kind.prepare(reference.get_submodule(site))
        candidate = copy.deepcopy(reference)
        modules = [candidate.get_submodule(site)]
        if kind.in_all_holders:
            weight = modules[0].weight
            modules = [m for m in candidate.modules() if getattr(m, "weight", None) is weight]
        for module in modules:
            kind.plant(module)
        if not healthy or worst_error(_plain_step(candidate, inputs), healthy) > 1e-3:
            return Case(reference, candidate, inputs, site)
    return None


def _suitable_sites(model: nn.Module, fault: Fault) -> list[str]:
    holders = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    sites = []
    for name, module in model.named_modules():
        if type(module) not in fault.sites:
            continue
        if fault.needs and holders[id(getattr(module, fault.needs))] != 1:
            continue
        if fault.is_tied and holders[id(module.weight)] < 2:
            continue
        sites.append(name)
    return sites


def _plain_step(model: nn.Module, inputs: Any) -> dict[str, Tensor]:
    """The gradients of one step on a copy of the model."""
    model, (args, kwargs) = copy.deepcopy((model, split_inputs(inputs)))
    torch.manual_seed(0)
    default_loss(model(*args, **kwargs)).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
