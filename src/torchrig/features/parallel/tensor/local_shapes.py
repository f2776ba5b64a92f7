"""Makes a module's own code work on a shard: its head counts, its widths and its fused layers.

`view(..., self.heads, -1)` needs its count divided by the ranks, and `view(..., -1, self.width //
self.heads)` must not have that. The rows of a fused layer may be in the order of its heads, or all
queries and then all keys. The only way to know is to try, on the first rank's shard.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.checks.tensor_error import relative_error
from torchrig.features.parallel.graph import CannotSplit
from torchrig.features.parallel.tensor.plans import (
    Plan,
    features,
    head_counts,
    in_smaller,
    is_conv1d,
)
from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.models.workload import Workload, in_any_layer, train_without_dropout

_CLOSE = 1e-3  # a wrong number of heads is off by far more
Restore = dict[str, list[Callable[[Tensor], Tensor]]]  # by weight, back to the model's own layout
Parts = Callable[[int, int], list[int]]  # from a column's outputs and the row's inputs


def _one_part(outputs: int, _: int) -> list[int]:
    return [outputs]


def _equal_parts(outputs: int, inputs: int) -> list[int]:
    return [inputs] * (outputs // inputs) if outputs % inputs == 0 else [outputs]


def _grouped_heads(outputs: int, inputs: int) -> list[int]:
    return [inputs, *[(outputs - inputs) // 2] * 2] if outputs > inputs else [outputs]


@dataclass(frozen=True)
class _Fit:
    parts: Parts  # each of which is split on its own
    divided: tuple[str, ...]  # attributes of the module


def fit_to_shards(work: Workload, plan: Plan, ways: int, device: torch.device) -> Restore:
    """Change `work`, so that each planned layer is an nn.Linear whose equal chunks are shards."""
    restore = _to_linear(work.module, plan)
    tried, tried_plan = work, plan
    if work.smaller:
        tried, tried_plan = work.smaller.copy(device), in_smaller(work, plan)
        _to_linear(tried.module, tried_plan)
    fits = _find_fits(tried, tried_plan, ways)
    for name, module in work.module.named_modules():
        if fit := fits.get((in_any_layer(name), type(module))):
            for weight, order in _apply(fit, module, _below(name, plan), ways).items():
                undo = partial(_reordered, order.argsort())
                restore.setdefault(f"{name}.{weight}".lstrip("."), []).insert(0, undo)
    return restore


def restore_layout(restore: Restore, name: str, tensor: Tensor) -> Tensor:
    """A whole weight or gradient, as the unsplit model has it."""
    for undo in restore.get(name, ()):
        tensor = undo(tensor)
    return tensor


def _reordered(order: Tensor, tensor: Tensor) -> Tensor:
    return tensor[order.to(tensor.device)]


def _to_linear(root: nn.Module, plan: Plan) -> Restore:
    """transformers' Conv1D is a linear layer whose weight is transposed."""
    restore: Restore = {}
    for name in plan:
        layer: Any = root.get_submodule(name)
        if is_conv1d(layer):
            linear = nn.Linear(len(layer.weight), layer.nf, device="meta")
            linear.weight = _like(layer.weight, layer.weight.T.contiguous())
            linear.bias = layer.bias
            root.set_submodule(name, linear)
            restore[f"{name}.weight"] = [torch.t]
    return restore


def _find_fits(work: Workload, plan: Plan, ways: int) -> dict[tuple[str, type], _Fit]:
    """Try the first module of each kind that has heads or a fused layer."""
    owners: dict[tuple[str, type], tuple[str, nn.Module]] = {}
    for name, module in work.module.named_modules():
        layers = _below(name, plan)
        if _splits_a_child(layers) and (head_counts(module) or _fused(module, layers)):
            owners.setdefault((in_any_layer(name), type(module)), (name, module))
    if not owners:
        return {}
    given: dict[nn.Module, Any] = {}
    hooks = [
        module.register_forward_pre_hook(
            lambda m, *inputs: given.update({m: _copy(inputs)}), with_kwargs=True
        )
        for _, module in owners.values()
    ]
    with torch.no_grad():
        work.few_samples().forward()
        for hook in hooks:
            hook.remove()
        return {
            kind: _find_fit(name, module, _below(name, plan), ways, given[module])
            for kind, (name, module) in owners.items()
            if module in given
        }


def _find_fit(name: str, module: nn.Module, layers: Plan, ways: int, inputs: Any) -> _Fit:
    """With no fit and no fused layer, the plan itself may be wrong, which the check will show."""
    for fit in _candidates(module, layers):
        if _first_shard_matches(module, layers, ways, fit, inputs):
            return fit
    if fused := _fused(module, layers):
        raise CannotSplit(
            f"{name}.{fused[0]} is a fused layer, and {name} gives a wrong result on a shard of "
            "it. Let its forward take its sizes from that layer's output or from its own "
            "attributes, and not from its input".lstrip(".")
        )
    return _Fit(_one_part, tuple(head_counts(module)))


def _candidates(module: nn.Module, layers: Plan) -> Iterator[_Fit]:
    heads = tuple(head_counts(module))
    sizes = {features(module.get_submodule(name), style) for name, style in layers.items()}
    widths = [name for name, value in vars(module).items() if type(value) is int and value in sizes]
    choices = [(), heads]
    for count in range(1, min(len(widths), 3) + 1):
        for some in itertools.combinations(widths, count):
            choices += [some, heads + some]
    config: Any = getattr(module, "config", None)
    if hasattr(config, "__dict__"):
        choices.append(heads + tuple(f"config.{name}" for name in head_counts(config)))
    orders = [_one_part, _equal_parts, _grouped_heads] if _fused(module, layers) else [_one_part]
    for divided, parts in itertools.product(dict.fromkeys(choices), orders):
        yield _Fit(parts, divided)


def _row_inputs(module: nn.Module, layers: Plan) -> int | None:
    rows = [module.get_submodule(name) for name, style in layers.items() if style == "row"]
    return max((features(row, "row") for row in rows), default=None)


def _fused(module: nn.Module, layers: Plan) -> list[str]:
    """The column layers that have more outputs than the row layer has inputs."""
    inputs = _row_inputs(module, layers)
    columns = [name for name, style in layers.items() if style == "column"]
    return [n for n in columns if inputs and features(module.get_submodule(n), "column") > inputs]


def _apply(fit: _Fit, module: nn.Module, layers: Plan, ways: int) -> dict[str, Tensor]:
    """Divide its attributes and sort its fused rows by rank. Gives each weight's new order."""
    if any(name.startswith("config.") for name in fit.divided):
        module.config = copy.copy(module.config)  # all the layers share it
    for name in fit.divided:
        owner = module.config if name.startswith("config.") else module
        setattr(owner, name.removeprefix("config."), attrgetter(name)(module) // ways)
    orders = {}
    for name in _fused(module, layers) if fit.parts is not _one_part else ():
        layer, inputs = module.get_submodule(name), _row_inputs(module, layers) or 1
        outputs = features(layer, "column")
        parts = torch.arange(outputs).split(fit.parts(outputs, inputs))
        order = torch.cat([part.view(ways, -1) for part in parts], 1).flatten()
        for leaf, weight in list(layer.named_parameters(recurse=False)):
            setattr(layer, leaf, _like(weight, _reordered(order, weight)))
            orders[f"{name}.{leaf}"] = order
    return orders


def _like(weight: Tensor, values: Tensor) -> nn.Parameter:
    return nn.Parameter(values.detach(), weight.requires_grad)


def _below(prefix: str, plan: Plan) -> Plan:
    start = f"{prefix}." if prefix else ""
    return {name.removeprefix(start): plan[name] for name in plan if name.startswith(start)}


def _splits_a_child(layers: Plan) -> bool:
    return any("." not in name.removesuffix(".base_layer") for name in layers)


def _first_shard_matches(
    module: nn.Module, layers: Plan, ways: int, fit: _Fit, inputs: Any
) -> bool:
    """Whether rank 0's shard matches the whole module, with other ranks' features zeroed."""
    whole, shard = (train_without_dropout(copy.deepcopy(module)) for _ in range(2))
    try:
        _apply(fit, shard, layers, ways)
        for name, style in layers.items():
            dense: Any = whole.get_submodule(name)
            cut: Any = shard.get_submodule(name)
            share = features(dense, style) // ways
            if style == "row":
                dense.weight[:, share:] = 0
                cut.weight = nn.Parameter(cut.weight[:, :share])
            else:
                cut.weight = nn.Parameter(cut.weight[:share])
                cut.bias = None if cut.bias is None else nn.Parameter(cut.bias[:share])
        actual = _first_output(shard, inputs)
    except (RuntimeError, ValueError, AssertionError, ZeroDivisionError):
        return False
    return relative_error(actual, _first_output(whole, inputs)) < _CLOSE


def _first_output(module: nn.Module, inputs: Any) -> Tensor:
    args, kwargs = _copy(inputs)
    return next(iter(named_tensors(module(*args, **kwargs)).values()))


def _copy(inputs: Any) -> Any:
    """A call adds to any key-value cache that it is given."""
    return map_tensors(lambda _, tensor: tensor, inputs)
