"""Reads what DDP and FSDP2 do to a candidate, and removes them while its modules are replayed."""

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
    if any(isinstance(module, FullyShardedDataParallel) for module in root.modules()):
        raise RigError("The compare takes FSDP2's fully_shard, and not FullyShardedDataParallel.")
    return any(isinstance(part, DistributedDataParallel | FSDPModule) for part in root.modules())


@contextmanager
def unwrapped(root: nn.Module) -> Iterator[nn.Module]:
    """The module as it computes on this rank: its weights gathered, and cast as FSDP2 would."""
    units = _fsdp_units(root)
    with ExitStack() as stack:

        def swap(module: nn.Module, kind: modules.Registry, entries: dict[Any, Any]) -> None:
            stack.callback(modules.set_registry, module, kind, modules.registry(module, kind))
            modules.set_registry(module, kind, entries)

        def hold_dtype(module: nn.Module, attribute: str, dtype: torch.dtype) -> None:
            vars(module)[attribute] = torch.empty(0, dtype=dtype)
            stack.callback(delattr, module, attribute)

        for module in units:
            module.reshard()
        sharded = [pair for unit in units for pair in modules.fsdp_parameters(unit)]
        gathered = {id(p): _gathered(p, part) for p, part in sharded}
        for module in list(root.modules()):
            weights = modules.registry(module, "parameters")
            swap(module, "parameters", {n: gathered.get(id(p), p) for n, p in weights.items()})
            children = modules.registry(module, "modules")
            swap(module, "modules", {name: _inner(child) for name, child in children.items()})
        for module in units:
            policy = modules.fsdp_precision_policy(module)
            for kind in ("forward_pre_hooks", "forward_hooks"):
                swap(module, kind, OrderedDict(_users_hooks(modules.registry(module, kind))))
            if policy.param_dtype and policy.cast_forward_inputs:
                hold_dtype(module, _INPUT_DTYPE, policy.param_dtype)
                stack.enter_context(
                    module.register_forward_pre_hook(_cast_inputs, prepend=True, with_kwargs=True)
                )
            if policy.output_dtype:
                hold_dtype(module, _OUTPUT_DTYPE, policy.output_dtype)
                stack.enter_context(module.register_forward_hook(_cast_output))
        yield _inner(root)


def _inner(module: Any) -> Any:
    """The module inside DDP, or else `module` itself. A compiled DDP gives a compiled module."""
    if isinstance(module, DistributedDataParallel):
        return module.module
    if isinstance(wrapped := modules.uncompiled(module), DistributedDataParallel):
        return module.dynamo_ctx(wrapped.module)
    return module


def policy_dtypes(root: nn.Module) -> tuple[torch.dtype, ...]:
    """The dtypes that FSDP2's mixed-precision policies cast weights, inputs or outputs to."""
    policies = [modules.fsdp_precision_policy(unit) for unit in _fsdp_units(root)]
    return tuple(
        dtype for each in policies for dtype in (each.param_dtype, each.output_dtype) if dtype
    )


@dataclass(frozen=True)
class GradientReduction:
    """How a wrapper averages one parameter's gradient over ranks."""

    groups: list[Any]  # one for each dimension of its mesh
    ranks: list[int]  # the global ranks in that mesh
    dtype: torch.dtype
    scale: float = 1.0  # the result over the mean, if the user has set FSDP2's divide factor


def gradient_reductions(root: nn.Module) -> dict[str, GradientReduction]:
    """The reduction of each trained parameter that DDP or FSDP2 reduces, by its plain name."""
    names, found = parameter_names(root), {}
    for module in root.modules():
        if isinstance(module, DistributedDataParallel):
            group: Any = module.process_group
            ranks = dist.get_process_group_ranks(group)
            for name, parameter in module.module.named_parameters():
                if parameter.requires_grad and name not in module.parameters_to_ignore:
                    found[names[id(parameter)]] = GradientReduction([group], ranks, parameter.dtype)
    for unit in _fsdp_units(root):
        factor = modules.fsdp_divide_factor(unit)
        for held, part in modules.fsdp_parameters(unit):
            if held.requires_grad:
                policy, mesh = part.mp_policy, part.mesh_info.mesh
                found[names[id(held)]] = GradientReduction(
                    mesh.get_all_groups(),
                    mesh.mesh.flatten().tolist(),
                    coarsest(held.dtype, policy.reduce_dtype or policy.param_dtype or held.dtype),
                    mesh.size() / factor if factor else 1.0,
                )
    return found


def parameter_names(root: nn.Module) -> dict[int, str]:
    """Each parameter's name by its id, without the `module.` that DDP adds."""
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


def _gathered(parameter: Tensor, part: Any) -> nn.Parameter:
    values = whole(parameter.detach()).to(part.mp_policy.param_dtype or parameter.dtype)
    if part.is_dtensor:  # it was tensor-parallel before FSDP2 sharded it, and stays so
        spec = modules.tensor_parallel_spec(part)
        values = distribute_tensor(values, spec.mesh, spec.placements, src_data_rank=None)
    return nn.Parameter(values, parameter.requires_grad)


def _users_hooks(hooks: dict[int, Any]) -> Iterator[tuple[int, Any]]:
    for number, hook in hooks.items():
        if not getattr(hook, "__module__", "").startswith("torch.distributed.fsdp"):
            yield number, hook


def _cast_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return move((args, kwargs), dtype=getattr(module, _INPUT_DTYPE).dtype)


def _cast_output(module: nn.Module, _: Any, output: Any) -> Any:
    return move(output, dtype=getattr(module, _OUTPUT_DTYPE).dtype)
