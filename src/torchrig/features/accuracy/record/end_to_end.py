"""Compares two whole runs tensor by tensor, so that each tensor includes the errors before it."""

import math

import torch
from torch import Tensor

from torchrig.features.accuracy.diagnosis import Difference
from torchrig.features.accuracy.record.run import Key, RecordedCall, TensorSnapshots
from torchrig.features.accuracy.record.store import TensorLayout
from torchrig.hardware import devices
from torchrig.models.tensor_values import shape_of, side_by_side, whole

MASK = 1e30  # a larger magnitude is a mask that means infinity, whose value depends on the dtype


def without_masks(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Zero the elements where both sides hold a mask value, such as their dtype's minimum.

    `dtype` is the one that `actual` was computed in.
    """
    limit = min(MASK, torch.finfo(dtype).max / 4) if dtype.is_floating_point else MASK
    both = (expected.abs() > MASK) & (actual.abs() > limit) & (actual.sign() == expected.sign())
    return actual.masked_fill(both, 0), expected.masked_fill(both, 0)


class EndToEndComparer:
    """The candidate's `note` callback: it compares each tensor, and keeps only its layout."""

    def __init__(
        self, calls: dict[Key, RecordedCall], keeper: TensorSnapshots, loss_scale: float
    ) -> None:
        self._calls, self._state, self._loss_scale = calls, keeper.state, loss_scale
        self.rows: list[Difference] = []  # in the order of execution
        self.with_gradient: list[str] = []  # the names of the parameters that got one

    def __call__(self, kind: str, key: Key, path: str, tensor: Tensor) -> TensorLayout:
        if kind == "parameter gradient":
            self.with_gradient.append(path)
        if kind in ("parameter gradient", "buffer"):
            kept, key = self._state.get((kind, path)), (path.rpartition(".")[0], 0)
        elif kind != "input" and (call := self._calls.get(key)):
            kept = (call.outputs if kind == "output" else call.gradients).get(path)
        else:
            kept = None
        if kept and kept.layout.shape == shape_of(tensor):
            scale = self._loss_scale if "gradient" in kind else 1.0
            devices.end_graph(tensor.device)
            actual, expected = side_by_side(whole(tensor.detach()).cpu(), kept.values())
            if actual.numel():
                self.rows.append(
                    Difference(*key, kind, path, *sizes_of_difference(actual, expected, scale))
                )
        return TensorLayout.of(tensor)


def sizes_of_difference(
    actual: Tensor, expected: Tensor, scale: float
) -> tuple[float, float, float, float]:
    """L1 (the mean absolute error), relative L2 error, largest error, and cosine."""
    if scale == 1 and actual.dtype == expected.dtype and torch.equal(actual, expected):
        return 0.0, 0.0, 0.0, 1.0
    dtype, wide = actual.dtype, torch.promote_types(expected.dtype, torch.float32)
    a, e = actual.to(wide), expected.to(wide)
    a = a / scale if scale != 1 else a
    if not 1e-15 < (size := float(e.norm())) < 1e15:  # float32 cannot hold the squares
        a, e = without_masks(a.double(), e.double(), dtype)
        size = float(e.norm())
    gap = (a - e).abs_()
    largest, distance = float(gap.max()), float(gap.norm())
    if not math.isfinite(largest):
        return math.nan, math.nan, math.nan, math.nan
    if distance == 0 or size == 0:
        return float(gap.mean()), math.inf if distance else 0.0, largest, float(distance == 0)
    own = float(a.norm())
    cosine = (own**2 + size**2 - distance**2) / (2 * own * size) if own else 0.0
    return float(gap.mean()), distance / size, largest, max(-1.0, min(1.0, cosine))
