"""The changes to an example that tend to break kernels."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from torchrig.features.accuracy.functions import inputs
from torchrig.features.accuracy.functions.inputs import Axis, Case, is_mask, resized, size_of

SIZES, LAYOUTS, VALUES, MASKS, REPEATS = "sizes", "layouts", "values", "masks", "repeats"
KINDS = (REPEATS, SIZES, LAYOUTS, VALUES, MASKS)
_ODD_SIZES, _WIDE = (1, 3, 17, 33, 129), 1025  # one more than the usual blocks
_MOST_ELEMENTS = 2**18
_MOST_TENSORS = 5
_OFFSET = 1000.0


@dataclass(frozen=True)
class Trial:
    """`case` is resized in the search for the smallest that fails, and then given to `change`."""

    text: str  # completes "It fails with ..."
    case: Case
    change: Callable[[Case], Case] = lambda case: case
    is_extreme: bool = False


def of_sizes(base: Case, axes: list[Axis]) -> Iterator[Trial]:
    for axis in axes:
        (path, dim), old = axis[0], size_of(base, axis)
        is_last = any(d == base.tensors[p].ndim - 1 for p, d in axis)
        sizes = {*_ODD_SIZES, old - 1, old + 1, old + 2, *[_WIDE] * is_last} - {0, old}
        for size in sorted(sizes):
            growth = (size / old) ** max([p for p, _ in axis].count(p) for p, _ in axis)
            is_small = growth * base.elements <= max(_MOST_ELEMENTS, 2 * base.elements)
            if is_small and (case := resized(base, axis, size)):
                yield Trial(f"size {size} in dimension {dim} of {path}", case)


def of_layouts(base: Case, has_backward: bool) -> Iterator[Trial]:
    def laid_out(path: str, layout: str, case: Case) -> Case:
        return replace(case, layouts={**case.layouts, path: layout})

    layouts = (inputs.TRANSPOSED, inputs.SLICED, inputs.STRIDED, inputs.EXPANDED)
    for path, tensor in list(base.tensors.items())[:_MOST_TENSORS]:
        for layout in layouts[tensor.ndim < 2 :] if tensor.ndim else ():
            yield Trial(f"{path} {layout}", base, partial(laid_out, path, layout))
    for layout in (*layouts, inputs.BROADCAST) if has_backward else ():
        text = f"{inputs.GRADIENTS} {'as ' * (layout == inputs.BROADCAST)}{layout}"
        yield Trial(text, base, partial(laid_out, inputs.GRADIENTS, layout))


def of_values(base: Case, dtype: torch.dtype) -> Iterator[Trial]:
    """The squares of the large values still fit float32, which is what kernels accumulate in."""
    large, tiny = (300.0, 1e-3) if dtype == torch.float16 else (1e4, 1e-6)
    for index, path in enumerate(_data_in(base)):
        changes: dict[str, Callable[[Tensor], Tensor]] = {
            f"large values in {path} (times {large:,.0f})": lambda t: t * large,
            f"tiny values in {path} (times {tiny:g})": lambda t: t * tiny,
        }
        if index == 0:
            changes[f"a large mean in {path} (plus {_OFFSET:,.0f})"] = lambda t: t + _OFFSET
            changes[f"a large negative mean in {path}"] = lambda t: t - _OFFSET
        for text, change in changes.items():
            yield Trial(text, base, partial(Case.changed, path=path, change=change), True)
    for path in _data_in(base)[:1]:
        zeroed = partial(_with_first_row, path, 0)
        yield Trial(f"a row of zeros in {path}", replace(base, is_exact=False), zeroed, True)


def of_masks(base: Case, is_softmax: Callable[[str], bool]) -> Iterator[Trial]:
    """`is_softmax` says whether the reference ignores a shift of an input, as of logits."""
    for path, tensor in base.tensors.items():
        fills: list[float] = []
        if tensor.dtype == torch.bool:
            fills = [False, True]  # either may mean masked
        elif is_mask(tensor):
            fills = [float(tensor.min())]
        elif path in _data_in(base)[:1] and is_softmax(path):
            fills = [-math.inf]
        for fill in fills:
            text = f"a fully masked row in {path} (all {fill})"
            yield Trial(text, base, partial(_with_first_row, path, fill), True)


def of_repeats(base: Case) -> Iterator[Trial]:
    def after_another_call(path: str, case: Case) -> Case:
        other = case.changed(path, lambda t: 0.75 * (t.roll(1, 0) if t.ndim else t))
        return replace(other, before=case)

    for path in _data_in(base):
        yield Trial(
            f"new values in {path} in a second call", base, partial(after_another_call, path)
        )


def _data_in(case: Case) -> list[str]:
    tensors = case.tensors.items()
    return [p for p, t in tensors if t.is_floating_point() and not is_mask(t)][:_MOST_TENSORS]


def _with_first_row(path: str, fill: float, case: Case) -> Case:
    def filled(tensor: Tensor) -> Tensor:
        tensor = tensor.clone()
        tensor[(0,) * (tensor.ndim - 1)] = fill
        return tensor

    return case.changed(path, filled)
