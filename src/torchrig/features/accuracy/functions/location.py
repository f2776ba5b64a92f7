"""Says where in a tensor its wrong elements lie."""

import torch
from torch import Tensor

from torchrig.core.errors import counted, listed


def where_wrong(actual: Tensor, truth: Tensor, explained: float) -> str:
    """`explained` is the L2 norm of the error that rounding explains in the whole tensor."""
    error = (actual.cpu().double() - truth.double()).abs().nan_to_num(torch.inf)
    if error.numel() < 2:
        return ""
    usual = 10 * explained / error.numel() ** 0.5
    wrong = error > min(usual, float(error.max()) / 2)
    if error.isinf().any():
        wrong = error.isinf()
    places = [_along(wrong, dim) for dim in range(wrong.ndim)]
    if found := [place for place in places if place]:
        return f"in {' and '.join(found)}"
    count = int(wrong.sum())
    if 10 * count < wrong.numel():
        first = wrong.nonzero()[0].tolist()
        return f"in {count:,} of {counted(wrong.numel(), 'element')}, the first at {first}"
    return "everywhere"


def _along(wrong: Tensor, dim: int) -> str:
    size = wrong.shape[dim]
    hit = wrong.movedim(dim, 0).reshape(size, -1).any(1).nonzero().flatten().tolist()
    if not hit or len(hit) == size:
        return ""
    noun = {1: "column", 2: "row"}.get(wrong.ndim - dim, "slice") if wrong.ndim > 1 else "element"
    of_dim = f" of dimension {dim}" if noun == "slice" else ""
    if hit == [*range(size - len(hit), size)]:
        last = noun if len(hit) == 1 else counted(len(hit), noun)
        return f"the last {last}{of_dim}"
    if len(hit) == 1:
        return f"one {noun}{of_dim} ({noun} {hit[0]})"
    if hit == [*range(hit[0], hit[-1] + 1)]:
        return f"{noun}s {hit[0]} to {hit[-1]}{of_dim}"
    if 4 * len(hit) <= size and wrong.sum() >= len(hit) * wrong.numel() / size / 2:
        return f"{noun}s {listed([*map(str, hit)])}{of_dim}"
    return ""
