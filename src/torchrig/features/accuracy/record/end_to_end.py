"""Compares two whole runs tensor by tensor, so that each tensor includes the errors before it."""

import math

import torch
from torch import Tensor

from torchrig.features.accuracy.diagnosis import Difference
from torchrig.features.accuracy.record.run import Key, RecordedCall, TensorSnapshots
from torchrig.features.accuracy.record.store import StoredTensor, TensorLayout
from torchrig.hardware import devices
from torchrig.models.tensor_values import side_by_side, whole

MASK = 1e30  # a larger magnitude is a mask that means infinity, whose value depends on the dtype
_STATE_KINDS = ("parameter gradient", "buffer")  # which belong to a module, and not to a call


def without_masks(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Zero the elements where both sides hold a mask value, such as their dtype's minimum.

    `dtype` is the one that `actual` was computed in.
    """
    limit = min(MASK, torch.finfo(dtype).max / 4) if dtype.is_floating_point else MASK
    is_mask = (expected.abs() > MASK) & (actual.abs() > limit) & (actual.sign() == expected.sign())
    return actual.masked_fill(is_mask, 0), expected.masked_fill(is_mask, 0)


class EndToEndComparer:
    """The `note` callback for the candidate's `ModelRun.record`, which sees each module's tensors.

    It compares each tensor with the reference's, and has the run keep only the tensor's layout.
    `calls` and `keeper` hold the reference's recorded tensors.
    """

    def __init__(
        self, calls: dict[Key, RecordedCall], keeper: TensorSnapshots, loss_scale: float
    ) -> None:
        self._reference_calls = calls
        self._reference_state = keeper.state
        self._loss_scale = loss_scale
        # With a gradient penalty, a tensor gets two gradients. As in the reference, the later one
        # replaces the earlier.
        self.rows_by_tensor: dict[tuple[Key, str, str], Difference] = {}
        self.with_gradient: list[str] = []  # the names of the parameters that got one

    @property
    def rows(self) -> list[Difference]:
        """The differences, in the order of execution."""
        return list(self.rows_by_tensor.values())

    def __call__(self, kind: str, key: Key, path: str, tensor: Tensor) -> TensorLayout:
        if kind == "parameter gradient":
            self.with_gradient.append(path)

        layout = TensorLayout.of(tensor)
        reference = self._reference_tensor(kind, key, path)
        # A layout's `kind` says whether its numbers are boolean, integer or inexact.
        has_like_numbers = reference and reference.layout.kind == layout.kind
        if reference and has_like_numbers and reference.layout.shape == layout.shape:
            if kind in _STATE_KINDS:
                key = (path.rpartition(".")[0], 0)  # the module that holds it
            scale = self._loss_scale if "gradient" in kind else 1.0
            devices.end_graph(tensor.device)
            actual, expected = side_by_side(whole(tensor.detach()).cpu(), reference.values())
            if actual.numel():
                sizes = sizes_of_difference(actual, expected, scale)
                self.rows_by_tensor[key, kind, path] = Difference(*key, kind, path, *sizes)
        return layout

    def _reference_tensor(self, kind: str, key: Key, path: str) -> StoredTensor | None:
        """Return the reference's tensor in the same place. Inputs are not compared."""
        if kind in _STATE_KINDS:
            return self._reference_state.get((kind, path))
        call = self._reference_calls.get(key)
        if call is None or kind == "input":
            return None
        tensors = call.outputs if kind == "output" else call.gradients
        return tensors.get(path)


def sizes_of_difference(
    actual: Tensor, expected: Tensor, scale: float
) -> tuple[float, float, float, float]:
    """Return the mean absolute error, the relative L2 error, the largest error, and the cosine.

    `actual` is first divided by `scale`, which is the loss scale if it is a gradient.
    """
    if scale == 1 and actual.dtype == expected.dtype and torch.equal(actual, expected):
        return 0.0, 0.0, 0.0, 1.0

    computed_in = actual.dtype
    wide = torch.promote_types(expected.dtype, torch.float32)
    actual = actual.to(wide)
    expected = expected.to(wide)
    if scale != 1:
        actual = actual / scale
    expected_norm = float(expected.norm())
    if not 1e-15 < expected_norm < 1e15:  # float32 cannot hold the squares
        actual, expected = without_masks(actual.double(), expected.double(), computed_in)
        expected_norm = float(expected.norm())

    errors = (actual - expected).abs_()
    largest = float(errors.max())
    if not math.isfinite(largest):
        return math.nan, math.nan, math.nan, math.nan
    mean = float(errors.mean())
    distance = float(errors.norm())
    if distance == 0:
        return mean, 0.0, largest, 1.0
    if expected_norm == 0:
        return mean, math.inf, largest, 0.0

    actual_norm = float(actual.norm())
    cosine = 0.0
    if actual_norm:  # by the law of cosines
        dot_product = (actual_norm**2 + expected_norm**2 - distance**2) / 2
        cosine = dot_product / (actual_norm * expected_norm)
    return mean, distance / expected_norm, largest, max(-1.0, min(1.0, cosine))
