"""Reads what DDP and FSDP2 do to a candidate, and removes them while its modules are replayed.

A unit is a module that FSDP2's `fully_shard` was called on, and its policy is its
`MixedPrecisionPolicy`.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from torchrig.core.errors import RigError
from torchrig.features.accuracy.judge.calibration import coarsest
from torchrig.models.functional_module import plain_name
from torchrig.models.tensor_values import whole
from torchrig.models.workload import move
from torchrig.torch_internals import modules

# A unit holds the dtypes of its policy as empty tensors in these attributes. A run casts them with
# the weights, so in the float32 pass the unit casts to float32.
_INPUT_DTYPE, _OUTPUT_DTYPE = "torchrig_input_dtype", "torchrig_output_dtype"


def is_wrapped(root: nn.Module) -> bool:
    """Whether DDP or FSDP2 wraps any part of the model. The older FSDP is refused."""
    if any(isinstance(module, FullyShardedDataParallel) for module in root.modules()):
        raise RigError("The compare takes FSDP2's fully_shard, and not FullyShardedDataParallel.")
    return any(isinstance(part, DistributedDataParallel | FSDPModule) for part in root.modules())


@contextmanager
def unwrapped(root: nn.Module) -> Iterator[nn.Module]:
    """Yield the module as it computes on this rank: its weights gathered, and cast as FSDP2 would.

    The module is changed in place, and every change is undone afterwards.
    """
    units = _fsdp_units(root)
    for unit in units:
        unit.reshard()
    gathered = {}  # by the id of the sharded parameter
    for unit in units:
        for parameter, fsdp_parameter in modules.fsdp_parameters(unit):
            gathered[id(parameter)] = _gather_parameter(parameter, fsdp_parameter)

    with ExitStack() as undo:
        for module in list(root.modules()):
            weights = modules.registry(module, "parameters")
            weights = {name: gathered.get(id(weight), weight) for name, weight in weights.items()}
            _swap_registry(module, "parameters", weights, undo)
            children = modules.registry(module, "modules")
            children = {name: _without_ddp(child) for name, child in children.items()}
            _swap_registry(module, "modules", children, undo)
        for unit in units:
            _replace_fsdp_hooks(unit, undo)
        yield _without_ddp(root)


def _swap_registry(
    module: nn.Module, kind: modules.Registry, entries: dict[Any, Any], undo: ExitStack
) -> None:
    """Replace a module's dictionary of parameters, children or hooks, until `undo` closes."""
    undo.callback(modules.set_registry, module, kind, modules.registry(module, kind))
    modules.set_registry(module, kind, entries)


def _replace_fsdp_hooks(unit: nn.Module, undo: ExitStack) -> None:
    """Take FSDP2's hooks off a unit, and add hooks that only cast as its policy says."""

    def hold_dtype(attribute: str, dtype: torch.dtype) -> None:
        vars(unit)[attribute] = torch.empty(0, dtype=dtype)
        undo.callback(delattr, unit, attribute)

    policy = modules.fsdp_precision_policy(unit)
    for kind in ("forward_pre_hooks", "forward_hooks"):
        _swap_registry(unit, kind, OrderedDict(_users_hooks(modules.registry(unit, kind))), undo)
    if policy.param_dtype and policy.cast_forward_inputs:
        hold_dtype(_INPUT_DTYPE, policy.param_dtype)
        undo.enter_context(
            unit.register_forward_pre_hook(_cast_inputs, prepend=True, with_kwargs=True)
        )
    if policy.output_dtype:
        hold_dtype(_OUTPUT_DTYPE, policy.output_dtype)
        undo.enter_context(unit.register_forward_hook(_cast_output))


def _without_ddp(module: Any) -> Any:
    """Return the module inside DDP, or else `module`. A compiled DDP gives a compiled module."""
    if isinstance(module, DistributedDataParallel):
        return module.module
    uncompiled = modules.uncompiled(module)
    if isinstance(uncompiled, DistributedDataParallel):
        return module.dynamo_ctx(uncompiled.module)
    return module


def policy_dtypes(root: nn.Module) -> tuple[torch.dtype, ...]:
    """Return the dtypes that FSDP2's mixed-precision policies cast weights or activations to."""
    dtypes = []
    for unit in _fsdp_units(root):
        policy = modules.fsdp_precision_policy(unit)
        dtypes += [dtype for dtype in (policy.param_dtype, policy.output_dtype) if dtype]
    return tuple(dtypes)


@dataclass(frozen=True)
class GradientReduction:
    """How a wrapper averages one parameter's gradient over ranks."""

    groups: list[Any]  # one for each dimension of its mesh
    ranks: list[int]  # the global ranks in that mesh
    dtype: torch.dtype
    scale: float = 1.0  # the result over the mean, if the user has set FSDP2's divide factor


def gradient_reductions(root: nn.Module) -> dict[str, GradientReduction]:
    """Return how each trained parameter is reduced by DDP or FSDP2, by its plain name."""
    names = parameter_names(root)
    reductions = {}
    for module in root.modules():
        if isinstance(module, DistributedDataParallel):
            for parameter, reduction in _ddp_reductions(module):
                reductions[names[id(parameter)]] = reduction
    for unit in _fsdp_units(root):
        for parameter, reduction in _fsdp_reductions(unit):
            reductions[names[id(parameter)]] = reduction
    return reductions


def _ddp_reductions(ddp: Any) -> Iterator[tuple[Tensor, GradientReduction]]:
    ranks = dist.get_process_group_ranks(ddp.process_group)
    for name, parameter in ddp.module.named_parameters():
        if parameter.requires_grad and name not in ddp.parameters_to_ignore:
            yield parameter, GradientReduction([ddp.process_group], ranks, parameter.dtype)


def _fsdp_reductions(unit: Any) -> Iterator[tuple[Tensor, GradientReduction]]:
    divide_factor = modules.fsdp_divide_factor(unit)
    for parameter, fsdp_parameter in modules.fsdp_parameters(unit):
        if not parameter.requires_grad:
            continue
        policy = fsdp_parameter.mp_policy
        mesh = fsdp_parameter.mesh_info.mesh
        reduced_in = policy.reduce_dtype or policy.param_dtype or parameter.dtype
        reduction = GradientReduction(
            groups=mesh.get_all_groups(),
            ranks=mesh.mesh.flatten().tolist(),
            dtype=coarsest(parameter.dtype, reduced_in),
            scale=mesh.size() / divide_factor if divide_factor else 1.0,
        )
        yield parameter, reduction


def parameter_names(root: nn.Module) -> dict[int, str]:
    """Return each parameter's name by its id, without the `module.` that DDP adds."""
    names: dict[int, str] = {}

    def visit(module: Any, prefix: str) -> None:
        for name, parameter in modules.registry(module, "parameters").items():
            names.setdefault(id(parameter), plain_name(prefix + name))
        for name, child in module.named_children():
            is_ddp = isinstance(module, DistributedDataParallel)
            visit(child, prefix if is_ddp else f"{prefix}{name}.")

    visit(root, "")
    return names


def _fsdp_units(root: nn.Module) -> list[Any]:
    return [module for module in root.modules() if isinstance(module, FSDPModule)]


def _gather_parameter(parameter: Tensor, fsdp_parameter: Any) -> nn.Parameter:
    """Return a sharded parameter as FSDP2 hands it to the forward pass."""
    dtype = fsdp_parameter.mp_policy.param_dtype or parameter.dtype
    values = whole(parameter.detach()).to(dtype)
    if fsdp_parameter.is_dtensor:  # it was tensor-parallel before FSDP2 sharded it, and stays so
        spec = modules.tensor_parallel_spec(fsdp_parameter)
        values = distribute_tensor(values, spec.mesh, spec.placements, src_data_rank=None)
    return nn.Parameter(values, parameter.requires_grad)


def _users_hooks(hooks: dict[int, Any]) -> Iterator[tuple[int, Any]]:
    """Yield the id and the function of each hook that is not FSDP2's."""
    for number, hook in hooks.items():
        if not getattr(hook, "__module__", "").startswith("torch.distributed.fsdp"):
            yield number, hook


def _cast_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return move((args, kwargs), dtype=getattr(module, _INPUT_DTYPE).dtype)


def _cast_output(module: nn.Module, _: Any, output: Any) -> Any:
    return move(output, dtype=getattr(module, _OUTPUT_DTYPE).dtype)
