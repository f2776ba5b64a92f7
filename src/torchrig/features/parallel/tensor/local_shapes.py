"""Makes a module's own code work on a shard: its head counts, its widths and its fused layers.

What must change depends on that code. For `view(..., self.heads, -1)`, `heads` must be divided by
the number of ranks, which is called `ways` here. For `view(..., -1, self.width // self.heads)` it
must not be. The width may also come from the input (input_width.py).

A fused layer is one linear layer that computes several parts, such as queries, keys and values. Its
rows may be ordered by head, or hold all the queries and then all the keys.

One set of such changes is a fit. The only way to find the right fit is to try each in turn, on the
first rank's shard.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.checks.tensor_error import relative_error
from torchrig.features.parallel.graph import CannotSplit
from torchrig.features.parallel.tensor.input_width import report_shard_width, see_true_width
from torchrig.features.parallel.tensor.plans import (
    Plan,
    features,
    head_counts,
    is_conv1d,
    shrink_plan,
)
from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.models.workload import Workload, train_without_dropout, wildcard_indices

_CLOSE = 1e-3  # a wrong number of heads is off by far more
# For each weight, the steps that turn it back into the layout that the model gave it.
UndoSteps = dict[str, list[Callable[[Tensor], Tensor]]]
# Gives the sizes of a fused layer's parts, from its outputs and the inputs of the row layer.
PartSizes = Callable[[int, int], list[int]]
_ModuleKind = tuple[str, type]  # a module's name without its indices, and its class


def _one_part(outputs: int, _: int) -> list[int]:
    """A layer whose rows need no sorting: it is not fused, or its rows are ordered by head."""
    return [outputs]


def _equal_parts(outputs: int, inputs: int) -> list[int]:
    """Queries, keys and values of one size, or the gate and the up projection of an MLP."""
    return [inputs] * (outputs // inputs) if outputs % inputs == 0 else [outputs]


def _grouped_heads(outputs: int, inputs: int) -> list[int]:
    """Queries, and then keys and values that have fewer heads."""
    if outputs <= inputs:
        return [outputs]
    key_features = (outputs - inputs) // 2
    return [inputs, key_features, key_features]


@dataclass(frozen=True)
class _Fit:
    """One way to make a module work on a shard."""

    part_sizes: PartSizes  # each part of a fused layer is split on its own
    divided: tuple[str, ...]  # the module's attributes that are divided by the ranks
    reads_input_width: bool = False  # as in `B, T, C = x.size()`, so `C` must be divided too


def fit_to_shards(work: Workload, plan: Plan, ways: int, device: torch.device) -> UndoSteps:
    """Change `work` in place, so that each planned layer is an nn.Linear that can be cut equally.

    Returns the steps with which `restore_layout` undoes the changes to each weight.
    """
    undo_steps = _convert_to_linear(work.module, plan)
    if work.smaller:  # a large model has no weights to try with
        smaller = work.smaller.copy(device)
        smaller_plan = shrink_plan(work, plan)
        _convert_to_linear(smaller.module, smaller_plan)
        fits = _find_fits(smaller, smaller_plan, ways)
    else:
        fits = _find_fits(work, plan, ways)

    for name, module in work.module.named_modules():
        fit = fits.get((wildcard_indices(name), type(module)))
        if fit is None:
            continue
        for weight_name, order in _apply_fit(fit, module, _plan_below(name, plan), ways).items():
            full_name = f"{name}.{weight_name}".lstrip(".")
            restore_order = partial(_reorder_rows, order.argsort())
            undo_steps.setdefault(full_name, []).insert(0, restore_order)  # last done, first undone
    return undo_steps


def restore_layout(undo_steps: UndoSteps, name: str, tensor: Tensor) -> Tensor:
    """Turn a gathered weight or gradient back into the layout of the unsplit model."""
    for undo in undo_steps.get(name, ()):
        tensor = undo(tensor)
    return tensor


def _convert_to_linear(root: nn.Module, plan: Plan) -> UndoSteps:
    """Replace each planned Conv1D of transformers by an nn.Linear with the transposed weight."""
    undo_steps: UndoSteps = {}
    for name in plan:
        layer: Any = root.get_submodule(name)
        if is_conv1d(layer):
            linear = nn.Linear(len(layer.weight), layer.nf, device="meta")
            linear.weight = _parameter_like(layer.weight, layer.weight.T.contiguous())
            linear.bias = layer.bias
            root.set_submodule(name, linear)
            undo_steps[f"{name}.weight"] = [torch.t]
    return undo_steps


def _find_fits(work: Workload, plan: Plan, ways: int) -> dict[_ModuleKind, _Fit]:
    """Find a fit for each kind of module that has heads or a fused layer.

    Only the first module of each kind is tried, and its fit serves the others.
    """
    first_names: dict[_ModuleKind, str] = {}
    for name, module in work.module.named_modules():
        layers = _plan_below(name, plan)
        if _splits_a_child(layers) and (head_counts(module) or _fused_layers(module, layers)):
            first_names.setdefault((wildcard_indices(name), type(module)), name)
    if not first_names:
        return {}

    fits = {}
    with torch.no_grad():
        inputs = _capture_inputs(work, first_names.values())
        for kind, name in first_names.items():
            if name in inputs:
                module = work.module.get_submodule(name)
                fits[kind] = _find_fit(name, module, _plan_below(name, plan), ways, inputs[name])
    return fits


def _capture_inputs(work: Workload, names: Iterable[str]) -> dict[str, Any]:
    """Run the model on a few samples, and return the args and kwargs of each named module."""
    inputs = {}

    def keep(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        inputs[name] = _copy_containers((args, kwargs))

    with ExitStack() as hooks:
        for name in names:
            module = work.module.get_submodule(name)
            hook = module.register_forward_pre_hook(partial(keep, name), with_kwargs=True)
            hooks.enter_context(hook)
        work.few_samples().forward()
    return inputs


def _find_fit(name: str, module: nn.Module, layers: Plan, ways: int, inputs: Any) -> _Fit:
    """Return the first fit with which the module computes the right result on a shard."""
    for fit in _candidate_fits(module, layers):
        if _first_shard_matches(module, layers, ways, fit, inputs):
            return fit

    fused = _fused_layers(module, layers)
    if fused:
        raise CannotSplit(
            f"{name}.{fused[0]} is a fused layer, and {name} gives a wrong result on a shard of "
            "it. Let its forward take its sizes from a tensor's shape or from its own "
            "attributes".lstrip(".")
        )
    # No fit works, so the plan itself may be wrong. Divide the heads, and let the step check tell.
    return _Fit(_one_part, tuple(head_counts(module)))


def _candidate_fits(module: nn.Module, layers: Plan) -> Iterator[_Fit]:
    """The fits to try, with the fewest changes first."""
    head_names = tuple(head_counts(module))
    split_sizes = {features(module.get_submodule(name), style) for name, style in layers.items()}
    width_names = [
        name for name, value in vars(module).items() if type(value) is int and value in split_sizes
    ]

    # The attributes to divide: none, the head counts, up to three widths with and without the head
    # counts, and at last the head counts in `module.config` too.
    attribute_sets = [(), head_names]
    for count in range(1, min(len(width_names), 3) + 1):
        for widths in itertools.combinations(width_names, count):
            attribute_sets += [widths, head_names + widths]
    config: Any = getattr(module, "config", None)
    if hasattr(config, "__dict__"):
        attribute_sets.append(head_names + tuple(f"config.{name}" for name in head_counts(config)))

    fused_orders: list[PartSizes] = [_one_part]
    if _fused_layers(module, layers):
        fused_orders += [_equal_parts, _grouped_heads]
    for reads_input_width in (False, True):
        for divided in dict.fromkeys(attribute_sets):
            for part_sizes in fused_orders:
                yield _Fit(part_sizes, divided, reads_input_width)


def _apply_fit(fit: _Fit, module: nn.Module, layers: Plan, ways: int) -> dict[str, Tensor]:
    """Divide the module's attributes, and sort the rows of its fused layers by rank.

    Returns the new order of the rows of each weight that it has sorted.
    """
    if any(name.startswith("config.") for name in fit.divided):
        module.config = copy.copy(module.config)  # all the layers share it
    for name in fit.divided:
        owner = module.config if name.startswith("config.") else module
        setattr(owner, name.removeprefix("config."), attrgetter(name)(module) // ways)
    if fit.reads_input_width:
        report_shard_width(module, ways)
        for name in layers:
            see_true_width(module.get_submodule(name))
    if fit.part_sizes is _one_part:
        return {}

    orders = {}
    for name in _fused_layers(module, layers):
        layer = module.get_submodule(name)
        outputs = features(layer, "column")
        parts = torch.arange(outputs).split(fit.part_sizes(outputs, _row_inputs(module, layers)))
        # On two ranks, the rows [q0 q1 k0 k1 v0 v1] become [q0 k0 v0 q1 k1 v1].
        order = torch.cat([part.view(ways, -1) for part in parts], dim=1).flatten()
        for attribute, weight in list(layer.named_parameters(recurse=False)):
            setattr(layer, attribute, _parameter_like(weight, _reorder_rows(order, weight)))
            orders[f"{name}.{attribute}"] = order
    return orders


def _first_shard_matches(
    module: nn.Module, layers: Plan, ways: int, fit: _Fit, inputs: Any
) -> bool:
    """Whether rank 0's shard matches the whole module, with other ranks' features zeroed."""
    whole = train_without_dropout(copy.deepcopy(module))
    shard = train_without_dropout(copy.deepcopy(module))
    try:
        _apply_fit(fit, shard, layers, ways)
        for name, style in layers.items():
            whole_layer: Any = whole.get_submodule(name)
            shard_layer: Any = shard.get_submodule(name)
            share = features(whole_layer, style) // ways
            if style == "row":
                whole_layer.weight[:, share:] = 0
                shard_layer.weight = nn.Parameter(shard_layer.weight[:, :share])
            else:
                shard_layer.weight = nn.Parameter(shard_layer.weight[:share])
                if shard_layer.bias is not None:
                    shard_layer.bias = nn.Parameter(shard_layer.bias[:share])
        actual = _first_output(shard, inputs)
    except (RuntimeError, ValueError, AssertionError, ZeroDivisionError, IndexError):
        return False
    return relative_error(actual, _first_output(whole, inputs)) < _CLOSE


def _row_inputs(module: nn.Module, layers: Plan) -> int:
    """The input features of the module's widest row layer, or 0 if it has none."""
    rows = [module.get_submodule(name) for name, style in layers.items() if style == "row"]
    return max((features(row, "row") for row in rows), default=0)


def _fused_layers(module: nn.Module, layers: Plan) -> list[str]:
    """The column layers that have more outputs than the row layer has inputs."""
    row_inputs = _row_inputs(module, layers)
    if not row_inputs:
        return []
    columns = [name for name, style in layers.items() if style == "column"]
    return [name for name in columns if features(module.get_submodule(name), "column") > row_inputs]


def _plan_below(prefix: str, plan: Plan) -> Plan:
    """The plan's layers inside the module `prefix`, named from that module."""
    start = f"{prefix}." if prefix else ""
    return {name.removeprefix(start): plan[name] for name in plan if name.startswith(start)}


def _splits_a_child(layers: Plan) -> bool:
    """Whether a planned layer is a direct child of the module, or is the base of a LoRA child."""
    return any("." not in name.removesuffix(".base_layer") for name in layers)


def _reorder_rows(order: Tensor, tensor: Tensor) -> Tensor:
    return tensor[order.to(tensor.device)]


def _parameter_like(weight: Tensor, values: Tensor) -> nn.Parameter:
    return nn.Parameter(values.detach(), weight.requires_grad)


def _first_output(module: nn.Module, inputs: Any) -> Tensor:
    args, kwargs = _copy_containers(inputs)
    return next(iter(named_tensors(module(*args, **kwargs)).values()))


def _copy_containers(inputs: Any) -> Any:
    """Put the same tensors in new containers, since a call adds to any key-value cache it gets."""
    return map_tensors(lambda _, tensor: tensor, inputs)
