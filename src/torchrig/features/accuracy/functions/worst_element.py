"""Judges a result by its worst element, since the norm of a large tensor hides a few wrong ones.

An element's error is taken relative to its own size plus that of a typical element. The largest
such error is compared with the largest that jitter, which is noise of the size of a rounding,
causes anywhere in the reference's tensor (see judge/calibration.py). So if rounding can flip a ReLU
or a token's route to an expert, a flip in the candidate is excused.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from torchrig.features.accuracy.judge.calibration import Distances, Gap, underflow, unit_roundoff
from torchrig.features.accuracy.record.end_to_end import without_masks
from torchrig.features.accuracy.replay.case import ResultKey, Results

_PREFIX = "the worst element of "
_FEWEST_ELEMENTS = 256  # the norm of a smaller tensor shows one wrong element well enough
_MARGIN = 2  # the largest of many errors varies more between two algorithms than their norm does


def measure_gaps(results: Results, truth: Results, dtype: torch.dtype) -> dict[ResultKey, Gap]:
    """The worst element's gap for each large result, under the key of the whole result."""
    gaps = {}
    for key, expected in truth.items():
        actual = results.get(key)
        is_large = expected.numel() >= _FEWEST_ELEMENTS
        if is_large and actual is not None and actual.shape == expected.shape:
            gaps[key] = _measure_gap(key, actual, expected, dtype)
    return gaps


def measure_distances(
    moved: Results, truth: Results, keys: Iterable[ResultKey], dtype: torch.dtype
) -> Distances:
    """What one trial of jitter explains in the worst element of each result in `keys`."""
    gaps = measure_gaps(moved, {key: truth[key] for key in keys}, dtype).values()
    return {gap.key: _MARGIN * gap.distance for gap in gaps if gap.is_finite}


def _measure_gap(key: ResultKey, actual: Tensor, truth: Tensor, dtype: torch.dtype) -> Gap:
    is_rounded = truth.is_floating_point()  # integers and booleans must be exact
    actual, truth = without_masks(actual.cpu().double(), truth.double(), actual.dtype)
    # The typical size is the RMS of the elements that are not zero.
    typical = float(truth.norm()) / max(1, int(truth.count_nonzero())) ** 0.5
    # Below this size, underflow causes a larger error than rounding does.
    smallest_rounded = underflow(dtype) / unit_roundoff(dtype)
    errors = (actual - truth).abs_().div_(truth.abs().add_(typical + smallest_rounded))

    direction, name = key
    return Gap(
        direction,
        _PREFIX + name,
        size=1.0,  # the errors are relative already
        distance=float(errors.max()),
        explained=_MARGIN * unit_roundoff(dtype) if is_rounded else 0.0,
    )
