"""Lets a module that reads its width from its input work on a shard.

nanoGPT's attention starts with `B, T, C = x.size()`, and later calls `y.view(B, T, C)` on what is
now only a rank's heads. Its input must stay whole, so the input is made to report the shard's width
to Python, while every operator still sees all of it. Such a tensor is called marked, and `ways` is
the number of shards.
"""

from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.torch_internals import modules


class _ReportsShard(Tensor):
    """A tensor whose `shape` and `size()` give its last dimension divided by `ways`.

    An operator's result stays marked if it has the shape of a marked input, as the result of a norm
    inside the module does. Any other result is a plain tensor.
    """

    ways: ClassVar[int]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if not named_tensors(result):
            return result
        inputs = named_tensors((args, kwargs)).values()
        shapes = [tensor.shape for tensor in inputs if isinstance(tensor, cls)]

        def keep_mark_if_alike(path: str, tensor: Tensor) -> Tensor:
            is_alike = isinstance(tensor, cls) and tensor.ndim and tensor.shape in shapes
            return tensor if is_alike else _unmark(path, tensor)

        return map_tensors(keep_mark_if_alike, result)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        *leading, width = Tensor.size(self)
        return torch.Size([*leading, width // self.ways])

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]


def report_shard_width(module: nn.Module, ways: int) -> None:
    """Make the module's first input report a width that is divided by `ways`."""
    module.register_forward_pre_hook(partial(_mark_first_input, ways), with_kwargs=True)
    module.register_forward_hook(_unmark_output)


def see_true_width(layer: nn.Module) -> None:
    """Give a split layer a plain tensor, since its output really is a shard."""
    layer.register_forward_pre_hook(_unmark_inputs)


def sees_true_width(layer: nn.Module) -> bool:
    return _unmark_inputs in modules.registry(layer, "forward_pre_hooks").values()


@cache
def _class_for(ways: int) -> type[_ReportsShard]:
    """Return a subclass with this `ways`. An operator's result keeps a class, but no attribute."""
    return type(_ReportsShard.__name__, (_ReportsShard,), {"ways": ways})


def _mark_first_input(ways: int, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    first = next(iter(named_tensors((args, kwargs)).values()), None)

    def mark(_: str, tensor: Tensor) -> Tensor:
        if tensor is not first:
            return tensor
        # An earlier split layer's output may still be on its way, in a wrapper whose class cannot
        # be changed. A copy waits for the values, and is a plain tensor.
        is_plain = type(tensor) is Tensor or isinstance(tensor, _ReportsShard)
        return (tensor if is_plain else tensor.clone()).as_subclass(_class_for(ways))

    return _map_direct(mark, args), _map_direct(mark, kwargs)


def _unmark_inputs(_: nn.Module, args: Any) -> Any:
    return _map_direct(_unmark, args)


def _unmark_output(_: nn.Module, args: Any, output: Any) -> Any:
    return _map_direct(_unmark, output)


def _unmark(_: str, tensor: Tensor) -> Tensor:
    return tensor.as_subclass(Tensor) if isinstance(tensor, _ReportsShard) else tensor


def _map_direct(function: Any, value: Any) -> Any:
    """Apply `function` to the tensors directly in `value`, and to those in nested tuples.

    Any other nested container is not copied, since a key-value cache must stay the caller's own.
    """

    def is_leaf(_: str, item: Any) -> bool:
        return not isinstance(item, tuple) and item is not value

    def map_leaf(path: str, leaf: Any) -> Any:
        return function(path, leaf) if isinstance(leaf, Tensor) else leaf

    return map_tensors(map_leaf, value, is_leaf=is_leaf)
