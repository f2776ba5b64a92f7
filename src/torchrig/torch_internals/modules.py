"""What nn.Module, and the wrappers that torch puts around one, keep in private attributes."""

from typing import Any, Literal

from torch import nn

from torchrig.torch_internals.lookup import private_attribute

Registry = Literal["parameters", "buffers", "modules", "forward_pre_hooks", "forward_hooks"]
# torch.compile and activation checkpointing put these into the names of what they wrap.
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
# The attributes in which torch tracks a module's state. The last two are those of an RNN.
BOOKKEEPING = frozenset(vars(nn.Module())) | {"_flat_weights", "_flat_weight_refs"}
_FSDP = "Comparing a model under FSDP2"


def registry(module: nn.Module, kind: Registry) -> dict[Any, Any]:
    """The dict in which a module holds its own parameters, buffers, children or hooks."""
    return private_attribute(module, f"_{kind}", f"Replacing a module's {kind}")


def set_registry(module: nn.Module, kind: Registry, entries: dict[Any, Any]) -> None:
    vars(module)[f"_{kind}"] = entries


def call_attribute(module: nn.Module) -> str:
    """The name of the attribute that `module(...)` calls, which runs its hooks and `forward`."""
    feature = "Intercepting a module's calls"
    if private_attribute(module, "_compiled_call_impl", feature):
        return "_compiled_call_impl"
    private_attribute(module, "_call_impl", feature)  # raises if it is missing
    return "_call_impl"


def uncompiled(module: nn.Module | None) -> nn.Module | None:
    """The module that `torch.compile` wrapped, or None if `module` is no such wrapper."""
    if not hasattr(module, "dynamo_ctx"):
        return None
    return private_attribute(module, "_orig_mod", "Comparing a compiled model")


def fsdp_precision_policy(module: nn.Module) -> Any:
    return private_attribute(_fsdp_state(module), "_mp_policy", _FSDP)


def fsdp_parameters(module: nn.Module) -> list[tuple[nn.Parameter, Any]]:
    """Each parameter that one FSDP2 module shards, with the FSDPParam that describes it."""
    pairs = []
    for group in _fsdp_parameter_groups(module):
        for fsdp_param in private_attribute(group, "fsdp_params", _FSDP):
            owner = private_attribute(fsdp_param, "_module_info", _FSDP)
            pairs.append((getattr(owner.module, owner.param_name), fsdp_param))
    return pairs


def fsdp_divide_factor(module: nn.Module) -> float | None:
    """What `set_gradient_divide_factor` has set for one FSDP2 module, if anything."""
    groups = _fsdp_parameter_groups(module)
    return private_attribute(groups[0], "gradient_divide_factor", _FSDP) if groups else None


def tensor_parallel_spec(fsdp_param: Any) -> Any:
    """The mesh and placements that a DTensor parameter had before FSDP2 sharded it further."""
    spec = getattr(fsdp_param, "_unsharded_dtensor_spec", None)
    return spec or private_attribute(fsdp_param, "_tp_spec", _FSDP)  # its name in older versions


def _fsdp_parameter_groups(module: nn.Module) -> list[Any]:
    state = _fsdp_state(module)
    groups = getattr(state, "_fsdp_param_groups", None)
    if groups is None:  # older versions of torch have at most one group
        groups = [private_attribute(state, "_fsdp_param_group", _FSDP)]
    return [group for group in groups if group]


def _fsdp_state(module: nn.Module) -> Any:
    return private_attribute(module, "_get_fsdp_state", _FSDP)()
