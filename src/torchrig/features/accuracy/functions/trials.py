"""The changes to an example that tend to break kernels.

Each public function yields the trials of one kind, which it makes from the case `base`. A *path*
names a tensor among the case's arguments, as in `input[0]`.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from torchrig.features.accuracy.functions import inputs
from torchrig.features.accuracy.functions.inputs import (
    Axis,
    Case,
    is_innermost,
    is_integer_mask,
    is_mask,
    offset_totals,
    resized,
    size_of,
)
from torchrig.features.accuracy.judge.calibration import unit_roundoff
from torchrig.models.tensor_values import holds_integers

SIZES = "sizes"
LAYOUTS = "layouts"
VALUES = "values"
MASKS = "masks"
REPEATS = "repeats"
KINDS = (REPEATS, SIZES, LAYOUTS, VALUES, MASKS)  # in the order in which they are tried

_ODD_SIZES = (1, 3, 17, 33, 129)  # one more than the usual blocks
_WIDE_ROW = 1025  # for a last dimension, which a kernel often takes in one block
_MOST_ELEMENTS = 2**18  # a resized input may reach this, or twice the largest in `base`
_MOST_TENSORS = 5  # only so many inputs get other layouts or values
_LARGE_MEAN = 1000.0
_ALL_BUT_THE_LAST = "all but the last element"
# Each takes the columns' indices and their number, and says which of them are masked.
_MASKED_PARTS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "the second half": lambda columns, width: 2 * columns >= width,
    "the first half": lambda columns, width: columns < width // 2,
    "every other element": lambda columns, _: columns % 2 == 1,
    _ALL_BUT_THE_LAST: lambda columns, width: columns < width - 1,
}


@dataclass(frozen=True)
class Trial:
    """One variation to try, which is `change(case)`.

    The two are kept apart so that a trial that fails can be shrunk: `case` is made smaller, and
    `change` is applied to it again.
    """

    text: str  # completes "It fails with ..."
    case: Case
    change: Callable[[Case], Case] = lambda case: case


def vary_sizes(base: Case, axes: list[Axis]) -> Iterator[Trial]:
    """Resize each axis to odd sizes, and to sizes next to its own."""
    for axis in axes:
        old_size = size_of(base, axis)
        sizes = {*_ODD_SIZES, old_size - 1, old_size + 1, old_size + 2}
        if is_innermost(base, axis):
            sizes.add(_WIDE_ROW)

        path, dim = axis[0]
        for size in sorted(sizes - {0, old_size}):
            case = resized(base, axis, size) if _is_affordable(base, axis, size) else None
            if case:
                yield Trial(f"size {size} in dimension {dim} of {path}", case)


def _is_affordable(base: Case, axis: Axis, size: int) -> bool:
    # A tensor can have the axis twice, as an attention mask does, and grows with its square.
    power = max(Counter(path for path, _ in axis).values())
    elements = (size / size_of(base, axis)) ** power * base.elements
    return elements <= max(_MOST_ELEMENTS, 2 * base.elements)


def vary_layouts(base: Case, *, has_backward: bool) -> Iterator[Trial]:
    """Give each input in turn other strides, and then the output gradient."""

    def lay_out(path: str, layout: str, case: Case) -> Case:
        return replace(case, layouts={**case.layouts, path: layout})

    layouts = (inputs.TRANSPOSED, inputs.SLICED, inputs.STRIDED, inputs.EXPANDED)
    offsets = offset_totals(base)
    for path, tensor in list(base.tensors.items())[:_MOST_TENSORS]:
        for layout in layouts:
            if layout == inputs.EXPANDED and path in offsets:
                continue  # expanding repeats the first element, and offsets must keep their values
            least_dimensions = 2 if layout == inputs.TRANSPOSED else 1
            if tensor.ndim >= least_dimensions:
                yield Trial(f"{path} {layout}", base, partial(lay_out, path, layout))

    if has_backward:
        for layout in (*layouts, inputs.BROADCAST):
            words = f"as {layout}" if layout == inputs.BROADCAST else layout
            change = partial(lay_out, inputs.GRADIENTS, layout)
            yield Trial(f"{inputs.GRADIENTS} {words}", base, change)


def vary_values(base: Case, dtype: torch.dtype) -> Iterator[Trial]:
    """Make each input large and tiny in turn. The first also gets a large mean and a row of zeros.

    The squares of the large values still fit float32, which is what kernels accumulate in.
    """
    large = 300.0 if dtype == torch.float16 else 1e4
    tiny = 1e-3 if dtype == torch.float16 else 1e-6
    paths = _data_paths(base)
    # A backward that works from a saved log-sum-exp is off by one rounding of that large number.
    with_slack = replace(base, slack=large * unit_roundoff(torch.float32))
    for path in paths:
        enlarge = partial(Case.changed, path=path, change=lambda t: t * large)
        yield Trial(f"large values in {path} (times {large:,.0f})", with_slack, enlarge)

        changes: dict[str, Callable[[Tensor], Tensor]] = {
            f"tiny values in {path} (times {tiny:g})": lambda t: t * tiny,
        }
        if path == paths[0]:
            changes[f"a large mean in {path} (plus {_LARGE_MEAN:,.0f})"] = lambda t: t + _LARGE_MEAN
            changes[f"a large negative mean in {path}"] = lambda t: t - _LARGE_MEAN
        for text, change in changes.items():
            yield Trial(text, base, partial(Case.changed, path=path, change=change))

    if paths:
        zero_a_row = partial(_fill_first_row, paths[0], 0)
        yield Trial(f"a row of zeros in {paths[0]}", replace(base, is_exact=False), zero_a_row)


def mask_rows(base: Case, axes: list[Axis], is_softmax: Callable[[str], bool]) -> Iterator[Trial]:
    """Mask a whole row, and parts of every row, in each input that is a mask or holds logits.

    `is_softmax` says whether the reference ignores a constant that is added to the input at a path.
    Such an input is taken to hold logits.
    """
    first_data_path = next(iter(_data_paths(base)), None)
    for path, tensor in base.tensors.items():
        if not tensor.numel():
            continue
        fills: list[float] = []
        if tensor.dtype == torch.bool:
            fills = [False, True]  # either may mean masked
        elif is_integer_mask(tensor):
            fills = [0, 1]
        elif is_mask(tensor):
            fills = [float(tensor.min())]
        elif path == first_data_path and is_softmax(path):
            fills = [-math.inf]
        for fill in fills:
            text = f"a fully masked row in {path} (all {fill})"
            yield Trial(text, base, partial(_fill_first_row, path, fill))
            if tensor.ndim:
                yield from _mask_parts_of_rows(base, axes, path, fill)


def _mask_parts_of_rows(base: Case, axes: list[Axis], path: str, fill: float) -> Iterator[Trial]:
    def trial(part: str, case: Case) -> Trial:
        text = f"{part} of each row masked in {path} (with {fill})"
        return Trial(text, case, partial(_fill_part_of_rows, path, fill, _MASKED_PARTS[part]))

    for part in _MASKED_PARTS:
        yield trial(part, base)

    # An online softmax fails if its whole first block is masked, and that may be a wide one.
    last_dim = (path, base.tensors[path].ndim - 1)
    for axis in axes:
        if last_dim in axis:
            sizes = [size for size in (_WIDE_ROW, max(_ODD_SIZES)) if _can_grow(base, axis, size)]
            wide = resized(base, axis, sizes[0]) if sizes else None
            if wide:
                yield trial(_ALL_BUT_THE_LAST, wide)


def _can_grow(base: Case, axis: Axis, size: int) -> bool:
    return size > size_of(base, axis) and _is_affordable(base, axis, size)


def _fill_part_of_rows(
    path: str, fill: float, is_in_part: Callable[[Tensor, int], Tensor], case: Case
) -> Case:
    """Put `fill` into the columns of an input that `is_in_part` selects.

    A boolean or integer mask gets the opposite value in all other columns. If the input holds
    logits, the column of each row's label is not filled.
    """
    tensor = case.tensors[path]
    width = tensor.shape[-1]
    columns = torch.arange(width)
    is_filled = is_in_part(columns, width)
    if not tensor.is_floating_point():
        mask = torch.full_like(tensor, not fill).masked_fill(is_filled, fill)
        return case.changed(path, lambda _: mask)

    for labels in case.tensors.values():
        if holds_integers(labels) and labels.shape == tensor.shape[:-1]:
            is_filled = is_filled & (columns != labels[..., None])
    return case.changed(path, lambda t: t.masked_fill(is_filled, fill))


def repeat_call(base: Case) -> Iterator[Trial]:
    """Call twice, with other values in the same memory, which shows a stale cache."""

    def as_second_call(path: str, case: Case) -> Case:
        second = case.changed(path, lambda t: 0.75 * (t.roll(1, 0) if t.ndim else t))
        return replace(second, before=case)

    for path in _data_paths(base):
        yield Trial(f"new values in {path} in a second call", base, partial(as_second_call, path))


def _data_paths(case: Case) -> list[str]:
    """The first few floating inputs that are not masks."""
    floating = {path: t for path, t in case.tensors.items() if t.is_floating_point() and t.numel()}
    paths = [path for path, tensor in floating.items() if not is_mask(tensor)]
    return paths[:_MOST_TENSORS]


def _fill_first_row(path: str, fill: float, case: Case) -> Case:
    def filled(tensor: Tensor) -> Tensor:
        tensor = tensor.clone()
        first_row = (0,) * (tensor.ndim - 1)
        tensor[first_row] = fill
        return tensor

    return case.changed(path, filled)
