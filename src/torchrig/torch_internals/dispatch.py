"""Dispatch modes, which see each operator below autograd and autocast."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchrig.torch_internals.lookup import private, private_attribute

_FEATURE = "Watching a model's operators"
_Mode = TypeVar("_Mode", bound="OperatorMode")


class OperatorMode:
    """A TorchDispatchMode: within `with`, each operator goes through `run`.

    By default compiled code stays compiled, and higher-order operators such as flex attention run
    unseen. An operator on DTensors is seen as the operators and collectives on its local shards.
    A subclass may change this with two attributes:

    - `eager` lets no operator go unseen. Compiled code runs eagerly, and torch refuses a
      higher-order operator unless `sees_all` is set too.
    - `sees_all` gives `run` the higher-order operators too. An operator on DTensors is then seen
      whole, and one on jagged tensors is seen as the operators on their values.
    """

    eager = False
    sees_all = False

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run the operator, and return its result."""
        raise NotImplementedError

    def reentered(self) -> AbstractContextManager[Any]:
        """A context for use in `run`, in which the operators that it calls come to `run` too."""
        return self._torch_mode

    def __enter__(self: _Mode) -> _Mode:
        self._torch_mode = _torch_mode_class(self.eager, self.sees_all)(self)
        self._entered = ExitStack()
        if self.eager and self.sees_all:
            # Under the mode alone, flex attention raises, like all code compiled with `fullgraph`.
            self._entered.enter_context(torch.compiler.set_stance("force_eager"))
        self._entered.enter_context(self._torch_mode)
        return self

    def __exit__(self, *error: Any) -> None:
        self._entered.__exit__(*error)
        del self._torch_mode  # it refers back to self, and that cycle would keep tensors alive


@cache
def _torch_mode_class(eager: bool, sees_all: bool) -> Any:
    """Define the subclass of TorchDispatchMode that passes each operator to an OperatorMode.

    Its base is private, so the class is defined on first use and not at import.
    """
    base = private("torch.utils._python_dispatch.TorchDispatchMode", _FEATURE)
    higher_order = private("torch._ops.HigherOrderOperator", _FEATURE)
    # One tensor subclass is seen only as the operators that it lowers a call to. It is known by an
    # attribute: jagged tensors have `offsets`, and DTensors have `full_tensor`.
    lowered_marker = "offsets" if sees_all else "full_tensor"

    class TorchMode(base):  # type: ignore[misc, valid-type]
        supports_higher_order_operators = sees_all or not eager

        def __init__(self, owner: OperatorMode) -> None:
            super().__init__()
            self.owner = owner

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return not eager

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if isinstance(func, higher_order) and not sees_all:
                return func(*args, **(kwargs or {}))
            if any(hasattr(tensor_type, lowered_marker) for tensor_type in types):
                return NotImplemented  # the subclass lowers the call, and the parts come back here
            return self.owner.run(func, args, kwargs or {})

    return TorchMode


def operator_name(func: Any) -> str:
    """The name with no namespace, overload or outer underscores: `add` for aten.add_.Tensor."""
    return getattr(func, "overloadpacket", func).__name__.strip("_")


def full_name(func: Any) -> str:
    """The name as the profiler gives it: `aten::add_` for aten.add_.Tensor."""
    return str(func.name()).partition(".")[0]


def is_higher_order(func: Any) -> bool:
    return isinstance(func, private("torch._ops.HigherOrderOperator", _FEATURE))


def triton_kernel(index: int) -> Any:
    """The Triton function that a higher-order operator launches, without its autotuner."""
    table = private("torch._higher_order_ops.triton_kernel_wrap.kernel_side_table", _FEATURE)
    kernel = table.get_kernel(index)
    # Each wrapper holds the next in `fn`. The last one with an `fn` holds the Python function.
    while hasattr(getattr(kernel, "fn", None), "fn"):
        kernel = kernel.fn
    return kernel


def decomposition(func: Any) -> Any:
    """torch's own function that computes a fused operator from simpler ones, or None."""
    return private("torch._decomp.decomposition_table", _FEATURE).get(func)


def is_collective(func: Any) -> bool:
    """Whether an operator is one of torch.distributed's, functional or not."""
    return "c10d" in func.namespace


def without_modes() -> AbstractContextManager[Any]:
    """A context in which no dispatch mode sees the operators."""
    return private("torch.utils._python_dispatch._disable_current_modes", _FEATURE)()


def named_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of one call of an operator, by their names in its schema."""
    names = (argument.name for argument in _schema_arguments(func))
    return dict(zip(names, args, strict=False)) | kwargs


@cache
def written_arguments(func: Any) -> tuple[str, ...]:
    """The names of the arguments that an operator changes in place, as its schema declares."""
    return tuple(
        argument.name
        for argument in _schema_arguments(func)
        if argument.alias_info and argument.alias_info.is_write
    )


def _schema_arguments(func: Any) -> list[Any]:
    if is_higher_order(func):
        return []
    return private_attribute(func, "_schema", _FEATURE).arguments


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in an operator's arguments or result."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    tensors = []
    if isinstance(value, tuple | list):
        for item in value:
            tensors += tensors_in(item)
    return tensors


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """An operator's arguments or result, with `function` applied to each value in them."""
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_leaves(function, item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return function(value)
