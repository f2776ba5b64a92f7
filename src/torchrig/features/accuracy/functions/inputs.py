"""A kernel's inputs: their values, the sizes that can change, and their layouts in memory."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrig.features.accuracy.record.run import map_inputs, named_inputs
from torchrig.features.accuracy.record.store import TensorLayout
from torchrig.features.accuracy.replay.rounding import noise
from torchrig.models.pytree import map_tensors

TRANSPOSED, SLICED, STRIDED, EXPANDED = "transposed", "sliced", "sliced with a step", "expanded"
BROADCAST = "one number, as after a sum"
GRADIENTS = "the output gradient"  # in `Case.layouts`
_MARGIN = 4096  # elements behind each tensor, so that a read past its end finds NaN
_MASKED = -1e4  # an additive mask holds this or less
_MOST_SLOTS = 6


@dataclass(frozen=True)
class Case:
    """One call. Its tensors are on the CPU, and are not yet rounded to half precision."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    layouts: Mapping[str, str | TensorLayout] = field(default_factory=dict)  # by path
    before: "Case | None" = None  # is called first, in the same memory
    is_exact: bool = True  # False where ties make gradients arbitrary, so that only NaN counts

    @property
    def tensors(self) -> dict[str, Tensor]:
        return named_inputs(self.args, self.kwargs)

    @property
    def elements(self) -> int:
        return max((tensor.numel() for tensor in self.tensors.values()), default=0)

    @property
    def shapes(self) -> str:
        return ", ".join(str(list(tensor.shape)) for tensor in self.tensors.values())

    def changed(self, path: str, change: Callable[[Tensor], Tensor]) -> "Case":
        args, kwargs = map_inputs(
            lambda at, t: change(t) if at == path else t, self.args, self.kwargs
        )
        return replace(self, args=args, kwargs=kwargs)


def is_mask(tensor: Tensor) -> bool:
    if tensor.dtype == torch.bool:
        return True
    return tensor.is_floating_point() and bool((tensor <= _MASKED).any() & (tensor == 0).any())


def is_doubled(tensor: Tensor, dim: int = -1) -> bool:
    """A rotary table holds each value twice, in halves or in pairs, and a kernel may read one."""
    if not tensor.ndim or tensor.shape[dim] % 2 or not tensor.is_floating_point():
        return False
    own = tensor.movedim(dim, -1)
    repeats = torch.equal(*own.chunk(2, -1)) or torch.equal(own[..., ::2], own[..., 1::2])
    return repeats and len(tensor.unique()) > 2


# The dimensions that must change together, each as a tensor's path and a dimension of it.
Axis = tuple[tuple[str, int], ...]


def size_of(case: Case, axis: Axis) -> int:
    path, dim = axis[0]
    return case.tensors[path].shape[dim]


def axes_of(case: Case, accepts: Callable[[Case], bool]) -> list[Axis]:
    """Dimensions of equal size are one axis, unless the reference takes them apart.

    Tensors of one shape, such as q, k and v, always keep one shape.
    """
    slots: dict[int, dict[tuple[torch.Size, int], list[tuple[str, int]]]] = {}
    for path, tensor in case.tensors.items():
        for dim, size in enumerate(tensor.shape):
            if size > 1:
                slots.setdefault(size, {}).setdefault((tensor.shape, dim), []).append((path, dim))
    axes = []
    for size, by_shape in slots.items():
        left, trial = list(by_shape.values()), 6 if size == 4 else 4
        for part in _subsets(left) if len(left) <= _MOST_SLOTS else ():
            axis = tuple(itertools.chain(*part))
            is_free = all(slot in left for slot in part) and len(part) < len(left)
            if is_free and (other := resized(case, axis, trial)) and accepts(other):
                axes.append(axis)
                left = [slot for slot in left if slot not in part]
        axes.append(tuple(itertools.chain(*left)))
    return axes


def _subsets(items: list[Any]) -> Iterator[tuple[Any, ...]]:
    for count in range(1, len(items)):
        yield from itertools.combinations(items, count)


def resized(case: Case, axis: Axis, size: int) -> Case | None:
    """Indices into the axis, and integer arguments that give its size, follow it."""
    old = size_of(case, axis)
    for path, dim in axis:
        if is_doubled(case.tensors[path], dim) and size % 2:
            return None
        case = case.changed(path, partial(_with_size, dim=dim, size=size))

    def following(_: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            is_last = any(dim == case.tensors[path].ndim - 1 for path, dim in axis)
            return size if leaf == old and is_last else leaf
        is_index = leaf.dtype in (torch.int32, torch.int64) and leaf.numel() and leaf.max() <= old
        return leaf.where(leaf < size, leaf % size) if is_index and size < old else leaf

    args, kwargs = map_tensors(following, (case.args, case.kwargs), "", lambda _, v: type(v) is int)
    return replace(case, args=args, kwargs=kwargs)


def _with_size(tensor: Tensor, dim: int, size: int) -> Tensor:
    """Further elements repeat the first, changed a little so that they make no ties."""
    if is_doubled(tensor, dim) and torch.equal(*(halves := tensor.chunk(2, dim))):
        return torch.cat([_with_size(halves[0], dim, size // 2)] * 2, dim)
    old, places = tensor.shape[dim], torch.arange(size)
    found = tensor.index_select(dim, places % old)
    if size > old and tensor.is_floating_point() and len(tensor.unique()) > 2:
        added = found.narrow(dim, old, size - old).movedim(dim, -1)
        factors = 1 + 0.2 * noise(torch.Size([size - old]), size)
        added.mul_(
            factors[torch.arange(size - old) // 2 * 2] if is_doubled(tensor, dim) else factors
        )
    return found


def as_laid_out(values: Tensor, layout: str | TensorLayout | None) -> Tensor:
    """The values that a tensor in this layout holds."""
    if layout == EXPANDED and values.ndim:
        return values[:1].expand(values.shape)
    if layout == BROADCAST and values.numel():
        return values.flatten()[0].expand(values.shape)
    return values


def place(values: Tensor, layout: str | TensorLayout | None, device: torch.device) -> Tensor:
    """A tensor with these values in this layout, and NaN in all the memory around them."""
    shape, offset = values.shape, 0
    strides = list(torch.empty(shape, device="meta").stride())
    if isinstance(layout, TensorLayout) and layout.shape == shape and layout.stride:
        strides = list(layout.stride)
    elif layout == TRANSPOSED and values.ndim > 1:
        strides[-2:] = 1, shape[-2]
    elif layout == SLICED and values.ndim:
        wider = torch.empty(*shape[:-1], shape[-1] + 3, device="meta")
        strides, offset = list(wider.stride()), 1
    elif layout == STRIDED:
        strides = [2 * stride for stride in strides]
    elif layout in (EXPANDED, BROADCAST):
        strides = [0 if layout == BROADCAST or not dim else s for dim, s in enumerate(strides)]
    reach = sum(size * stride for size, stride in zip(shape, strides, strict=True))
    filler = math.nan if values.is_floating_point() else 0
    count = offset + max(reach, values.numel()) + _MARGIN
    memory = torch.full((count,), filler, dtype=values.dtype, device=device)
    tensor = memory.as_strided(shape, strides, offset).detach()
    refill(tensor, values)
    return tensor


def refill(tensor: Tensor, values: Tensor) -> None:
    once = tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())
    tensor.data[once] = values[once].to(tensor.device)
