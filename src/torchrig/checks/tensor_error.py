"""How far two sets of tensors differ, and how far rounding allows them to."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

Tensors = Mapping[str, Tensor]


def tolerance(dtype: torch.dtype) -> float:
    """The relative error allowed between two orders of the same sums.

    Kernels accumulate half types in float32, so those round a few times per layer. Wider types
    round at every addition, and a reduction has thousands.
    """
    return torch.finfo(dtype).eps * (8 if dtype.itemsize <= 2 else 512)


def exact(tensor: Tensor) -> Tensor:
    """A float64 copy on the CPU."""
    return tensor.detach().cpu().to(torch.float64, copy=True)


class TensorError(float):
    """An error that knows which tensor it is of, so that a failed check can name it."""

    tensor: str

    def __new__(cls, error: float, tensor: str = "") -> "TensorError":
        self = super().__new__(cls, error)
        self.tensor = tensor
        return self


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return worst_error({"": actual}, {"": expected})


class Distance(NamedTuple):
    """One tensor's L2 distance from the expected one. NaN or a wrong shape gives infinity."""

    distance: float
    norm: float  # of the expected tensor
    # What the distance is divided by to get a relative error. It is the norm, with a floor: some
    # gradients are truly zero, such as that of a bias before a norm, and hold only noise. So no
    # tensor counts as smaller than a tenth of its whole set's root mean square.
    scale: float


_INFINITELY_FAR = Distance(distance=math.inf, norm=1.0, scale=1.0)


def distances(actual: Tensors, expected: Tensors) -> dict[str, Distance]:
    """Each tensor's distance from the expected one, or only the first that is infinitely far off.

    A tensor that only one side has is infinitely far off, and so is an empty set.
    """
    if actual.keys() != expected.keys() or not expected:
        unpaired = min(actual.keys() ^ expected.keys(), default="")
        return {unpaired: _INFINITELY_FAR}

    norms = {}
    gaps = {}
    for name in expected:
        truth = exact(expected[name])
        candidate = exact(actual[name])
        if candidate.shape != truth.shape:
            return {name: _INFINITELY_FAR}
        norms[name] = float(truth.norm())
        gaps[name] = float(candidate.sub_(truth).norm())
        if not math.isfinite(norms[name] + gaps[name]):
            return {name: _INFINITELY_FAR}

    elements = sum(tensor.numel() for tensor in expected.values())
    overall_rms = math.hypot(*norms.values()) / math.sqrt(elements or 1)
    by_name = {}
    for name, tensor in expected.items():
        floor = max(0.1 * overall_rms * math.sqrt(tensor.numel()), 1e-300)
        by_name[name] = Distance(gaps[name], norms[name], scale=max(norms[name], floor))
    return by_name


def worst_error(actual: Tensors, expected: Tensors) -> TensorError:
    """The largest relative L2 error of any tensor, with that tensor's name."""
    gaps = distances(actual, expected)
    return max(TensorError(gap.distance / gap.scale, name) for name, gap in gaps.items())


def rms(tensors: Iterable[Tensor]) -> float:
    """The root mean square of all their elements, or 1e-8 if that is zero or not finite."""
    norms = []
    elements = 0
    for tensor in tensors:
        norms.append(float(tensor.double().norm()))
        elements += tensor.numel()
    overall = math.hypot(*norms) / math.sqrt(elements or 1)
    return overall if 0 < overall < math.inf else 1e-8
