"""A kernel's inputs: their values, the sizes that can change, and their layouts in memory.

A *path* names a tensor among a call's arguments, as in `input[0]`. An *axis* is a size that several
dimensions share and that must change in all of them together, such as the sequence length of q, k
and v. A *variation* is a case that was made from the user's example.
"""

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
from torchrig.features.accuracy.replay.rounding import named_noise, noise
from torchrig.models.pytree import map_tensors
from torchrig.models.tensor_values import holds_integers

# The layouts that are tried, in the words of a verdict.
TRANSPOSED = "transposed"
SLICED = "sliced"
STRIDED = "sliced with a step"
EXPANDED = "expanded"
BROADCAST = "one number, as after a sum"
GRADIENTS = "the output gradient"  # in `Case.layouts`, the key for all output gradients
_MARGIN = 4096  # elements behind each tensor, so that a read past its end finds NaN
_MASKED = -1e4  # an additive mask holds this or less
_FILLED_SIZE = 8  # the size that an empty dimension gets
_MOST_TO_SEPARATE = 6  # more dimensions of one size have too many subsets to try


@dataclass(frozen=True)
class Case:
    """One call. Its tensors are on the CPU, and are not yet rounded to half precision."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    layouts: Mapping[str, str | TensorLayout] = field(default_factory=dict)  # by path
    before: "Case | None" = None  # a case that is called first, on the same input memory
    is_exact: bool = True  # False where ties make gradients arbitrary, so that only NaN counts
    is_varied: bool = False  # it is not the user's own, and may be more than the reference can take
    slack: float = 0.0  # a relative error that is allowed beyond what jitter explains

    @property
    def tensors(self) -> dict[str, Tensor]:
        return named_inputs(self.args, self.kwargs)

    @property
    def elements(self) -> int:
        """The number of elements in the largest input."""
        return max((tensor.numel() for tensor in self.tensors.values()), default=0)

    @property
    def shapes(self) -> str:
        return ", ".join(str(list(tensor.shape)) for tensor in self.tensors.values())

    def changed(self, path: str, change: Callable[[Tensor], Tensor]) -> "Case":
        """The same case, with `change` applied to the input at `path`."""

        def change_if_at_path(other_path: str, tensor: Tensor) -> Tensor:
            return change(tensor) if other_path == path else tensor

        args, kwargs = map_inputs(change_if_at_path, self.args, self.kwargs)
        return replace(self, args=args, kwargs=kwargs)


def is_mask(tensor: Tensor) -> bool:
    """Whether the tensor is boolean, or an additive mask of zeros and large negative numbers."""
    if tensor.dtype == torch.bool:
        return True
    return tensor.is_floating_point() and bool((tensor <= _MASKED).any() & (tensor == 0).any())


def is_integer_mask(tensor: Tensor) -> bool:
    """Whether the tensor holds rows of zeros and ones, as a tokenizer's `attention_mask` does."""
    if not holds_integers(tensor) or tensor.ndim < 2 or not tensor.numel():
        return False
    return bool(tensor.min() >= 0 and tensor.max() == 1)


def offset_totals(case: Case) -> dict[str, int]:
    """Map each input that divides a dimension into segments to that dimension's size.

    Such an input, like `cu_seqlens`, holds the segments' ends or their lengths. It is called
    *offsets* here, and no variation may change its values.
    """
    shapes = [t.squeeze().shape for t in case.tensors.values() if t.is_floating_point()]
    all_sizes = {size for shape in shapes for size in shape}
    leading_sizes = {shape[0] for shape in shapes if shape}
    totals = {}
    for path, tensor in case.tensors.items():
        if not holds_integers(tensor) or tensor.ndim != 1 or not tensor.numel() or tensor.min() < 0:
            continue
        # Each sample's own length, in a padded batch, must not pass for offsets. So only values
        # that start at 0 may divide a dimension other than the first.
        sizes = all_sizes if tensor[0] == 0 else leading_sizes
        holds_ends = (tensor.diff() >= 0).all() and int(tensor[-1]) in sizes
        if holds_ends:
            totals[path] = int(tensor[-1])
        elif int(tensor.sum()) in leading_sizes:  # it holds the segments' lengths
            totals[path] = int(tensor.sum())
    return totals


def is_doubled(tensor: Tensor, dim: int = -1) -> bool:
    """Whether each value is there twice, in halves or in pairs, as in a rotary table.

    A kernel may read only one of the two, so a variation must keep them equal.
    """
    if (
        not tensor.ndim
        or not tensor.numel()
        or tensor.shape[dim] % 2
        or not tensor.is_floating_point()
    ):
        return False
    rows = tensor.movedim(dim, -1)
    repeats = torch.equal(*rows.chunk(2, -1)) or torch.equal(rows[..., ::2], rows[..., 1::2])
    return repeats and len(tensor.unique()) > 2  # a constant tensor or a mask does not count


# The dimensions that must change together, each as a tensor's path and a dimension of it.
Axis = tuple[tuple[str, int], ...]


def size_of(case: Case, axis: Axis) -> int:
    path, dim = axis[0]
    return case.tensors[path].shape[dim]


def is_innermost(case: Case, axis: Axis) -> bool:
    """Whether the axis is the last dimension of some input."""
    return any(dim == case.tensors[path].ndim - 1 for path, dim in axis)


def find_axes(case: Case, accepts: Callable[[Case], bool]) -> list[Axis]:
    """Return the axes along which the case can be resized.

    Dimensions of equal size make one axis, unless the reference `accepts` a case in which only some
    of them are resized. Tensors of one shape, such as q, k and v, always keep one shape. Offsets,
    and the dimension that they divide, are never resized.
    """
    # A group is the same dimension of all the tensors that have one shape.
    groups: dict[tuple[torch.Size, int], Axis] = {}
    for path, tensor in case.tensors.items():
        for dim, size in enumerate(tensor.shape):
            if size > 1:
                groups[tensor.shape, dim] = (*groups.get((tensor.shape, dim), ()), (path, dim))

    groups_by_size: dict[int, list[Axis]] = {}
    for group in groups.values():
        groups_by_size.setdefault(size_of(case, group), []).append(group)

    axes = []
    for size, same_sized in groups_by_size.items():
        other_size = 6 if size == 4 else 4  # small, and even as a rotary table needs
        axes += _separate_axes(case, same_sized, other_size, accepts)

    totals = offset_totals(case)
    return [
        axis
        for axis in axes
        if size_of(case, axis) not in totals.values()
        and not any(path in totals for path, _ in axis)
    ]


def _separate_axes(
    case: Case, groups: list[Axis], other_size: int, accepts: Callable[[Case], bool]
) -> list[Axis]:
    """Split off each subset of `groups` that can take `other_size` alone. The rest is one axis."""
    axes = []
    remaining = groups
    if len(groups) <= _MOST_TO_SEPARATE:
        for subset in _proper_subsets(groups):
            leaves_nothing = len(subset) >= len(remaining)
            is_partly_taken = any(group not in remaining for group in subset)
            if leaves_nothing or is_partly_taken:
                continue
            axis = tuple(itertools.chain(*subset))
            resized_case = resized(case, axis, other_size)
            if resized_case and accepts(resized_case):
                axes.append(axis)
                remaining = [group for group in remaining if group not in subset]
    return [*axes, tuple(itertools.chain(*remaining))]


def _proper_subsets(groups: list[Axis]) -> Iterator[tuple[Axis, ...]]:
    for count in range(1, len(groups)):
        yield from itertools.combinations(groups, count)


def resized(case: Case, axis: Axis, size: int) -> Case | None:
    """The case with another size along `axis`, or None if a rotary table cannot have that size.

    Indices that a smaller axis would put out of range wrap around. An integer argument that equals
    the old size of a last dimension is given the new size.
    """
    old_size = size_of(case, axis)
    offsets = offset_totals(case)
    for path, dim in axis:
        if is_doubled(case.tensors[path], dim) and size % 2:
            return None
        case = case.changed(path, partial(_resize_tensor, dim=dim, size=size))

    def follow_size(path: str, value: Any) -> Any:
        if not isinstance(value, Tensor):  # an integer argument
            return size if value == old_size and is_innermost(case, axis) else value
        if path in offsets or is_integer_mask(value):
            return value
        is_integer = value.dtype in (torch.int32, torch.int64)
        if not is_integer or size >= old_size:
            return value
        may_index_the_axis = value.numel() and value.max() <= old_size
        return value.where(value < size, value % size) if may_index_the_axis else value

    def is_integer_argument(_: str, value: Any) -> bool:
        return type(value) is int

    args = map_tensors(follow_size, case.args, "input", is_integer_argument)
    kwargs = map_tensors(follow_size, case.kwargs, "input", is_integer_argument)
    return replace(case, args=args, kwargs=kwargs)


def filled_if_empty(case: Case) -> Case:
    """The case with a few elements in each dimension of size 0: noise, or zeros for indices."""

    def fill(path: str, tensor: Tensor) -> Tensor:
        if tensor.numel():
            return tensor
        shape = torch.Size(size or _FILLED_SIZE for size in tensor.shape)
        if tensor.is_floating_point():
            return named_noise(shape, path).to(tensor.dtype, copy=True)
        return tensor.new_zeros(shape)

    args, kwargs = map_inputs(fill, case.args, case.kwargs)
    return replace(case, args=args, kwargs=kwargs)


def _resize_tensor(tensor: Tensor, dim: int, size: int) -> Tensor:
    """Cut or extend `tensor` to `size` along `dim`. A rotary table stays doubled.

    Added elements repeat the first ones, changed a little so that they make no ties.
    """
    has_doubles = is_doubled(tensor, dim)
    if has_doubles and torch.equal(*tensor.chunk(2, dim)):
        half = _resize_tensor(tensor.chunk(2, dim)[0], dim, size // 2)
        return torch.cat([half, half], dim)

    old_size = tensor.shape[dim]
    result = tensor.index_select(dim, torch.arange(size) % old_size)
    added = size - old_size
    if added > 0 and tensor.is_floating_point() and len(tensor.unique()) > 2:
        factors = 1 + 0.2 * noise(torch.Size([added]), seed=size)
        if has_doubles:  # in pairs, so both of a pair get the same factor
            factors = factors[torch.arange(added) // 2 * 2]
        result.narrow(dim, old_size, added).movedim(dim, -1).mul_(factors)
    return result


def as_laid_out(values: Tensor, layout: str | TensorLayout | None) -> Tensor:
    """The values that a tensor in this layout holds. A stride of 0 makes some of them repeat."""
    if layout == EXPANDED and values.ndim:
        return values[:1].expand(values.shape)
    if layout == BROADCAST and values.numel():
        return values.flatten()[0].expand(values.shape)
    return values


def place(values: Tensor, layout: str | TensorLayout | None, device: torch.device) -> Tensor:
    """Make a tensor with these values in this layout, and NaN in all the memory around them."""
    strides = _strides(values.shape, layout)
    offset = 1 if layout == SLICED and values.ndim else 0
    reach = sum(size * stride for size, stride in zip(values.shape, strides, strict=True))
    length = offset + max(reach, values.numel()) + _MARGIN

    filler = math.nan if values.is_floating_point() else 0
    memory = torch.full((length,), filler, dtype=values.dtype, device=device)
    tensor = memory.as_strided(values.shape, strides, offset).detach()
    refill(tensor, values)
    return tensor


def _strides(shape: torch.Size, layout: str | TensorLayout | None) -> list[int]:
    contiguous = list(torch.empty(shape, device="meta").stride())
    if not shape:
        return contiguous
    if isinstance(layout, TensorLayout) and layout.shape == shape and layout.stride:
        return list(layout.stride)
    if layout == TRANSPOSED and len(shape) > 1:
        return [*contiguous[:-2], 1, shape[-2]]
    if layout == SLICED:  # from longer rows
        return list(torch.empty(*shape[:-1], shape[-1] + 3, device="meta").stride())
    if layout == STRIDED:
        return [2 * stride for stride in contiguous]
    if layout == EXPANDED:
        return [0, *contiguous[1:]]
    if layout == BROADCAST:
        return [0] * len(shape)
    return contiguous


def refill(tensor: Tensor, values: Tensor) -> None:
    """Write `values` into the tensor's memory, unseen by autograd.

    All elements along a dimension with a stride of 0 share memory, so only the first is written.
    """
    distinct = tuple(slice(1 if stride == 0 else None) for stride in tensor.stride())
    tensor.data[distinct] = values[distinct].to(tensor.device)
