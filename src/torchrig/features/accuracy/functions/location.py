"""Says where in a tensor its wrong elements lie."""

import torch
from torch import Tensor

from torchrig.core.errors import counted, listed


def where_wrong(actual: Tensor, truth: Tensor, explained: float) -> str:
    """Return a phrase such as "in the last 3 columns", or "" for a single number.

    `explained` is the L2 norm of the error that rounding explains in the whole tensor.
    """
    error = (actual.cpu().double() - truth.double()).abs().nan_to_num(torch.inf)
    if error.numel() < 2:
        return ""
    if error.isinf().any():
        is_wrong = error.isinf()
    else:
        # An element is wrong at ten times its share of rounding, or at half the largest error.
        far_beyond_rounding = 10 * explained / error.numel() ** 0.5
        is_wrong = error > min(far_beyond_rounding, float(error.max()) / 2)

    descriptions = [_describe_slices(is_wrong, dim) for dim in range(is_wrong.ndim)]
    places = [place for place in descriptions if place]
    if places:
        return f"in {' and '.join(places)}"
    count = int(is_wrong.sum())
    if 10 * count < is_wrong.numel():
        first = is_wrong.nonzero()[0].tolist()
        return f"in {count:,} of {counted(is_wrong.numel(), 'element')}, the first at {first}"
    return "everywhere"


def _describe_slices(is_wrong: Tensor, dim: int) -> str:
    """Name the slices along `dim` that hold wrong elements, or return "" if they lack a pattern."""
    size = is_wrong.shape[dim]
    slice_is_wrong = is_wrong.movedim(dim, 0).reshape(size, -1).any(1)
    indices = slice_is_wrong.nonzero().flatten().tolist()
    if not indices or len(indices) == size:
        return ""

    noun = "element"
    if is_wrong.ndim > 1:
        dim_from_end = dim - is_wrong.ndim
        noun = {-1: "column", -2: "row"}.get(dim_from_end, "slice")
    of_dim = f" of dimension {dim}" if noun == "slice" else ""

    first = indices[0]
    last = indices[-1]
    are_adjacent = len(indices) == last - first + 1
    if are_adjacent and last == size - 1:
        return f"the last {noun if first == last else counted(len(indices), noun)}{of_dim}"
    if first == last:
        return f"one {noun}{of_dim} ({noun} {first})"
    if are_adjacent:
        return f"{noun}s {first} to {last}{of_dim}"

    are_few = 4 * len(indices) <= size
    elements_in_slices = len(indices) * is_wrong.numel() / size
    are_mostly_wrong = is_wrong.sum() >= elements_in_slices / 2
    if are_few and are_mostly_wrong:
        return f"{noun}s {listed([str(index) for index in indices])}{of_dim}"
    return ""
