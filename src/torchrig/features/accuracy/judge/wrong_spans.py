"""Finds a span of adjacent elements that are far off, as when a kernel gets too few blocks.

In half precision, the norm of a large result hides such a span, and so does its worst element if
the span's values are small. So the result is cut into short spans, and each is judged alone.

A span may be as far off as rounding can move it. To measure that, the reference is run again with
jitter, which is noise of the size of a rounding. A span's spread is how far one such trial moves
it. Sizes, errors and spreads are those of a span's fourth largest element, so that a few ReLUs that
rounding has flipped neither condemn nor excuse it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torchrig.features.accuracy.judge.calibration import (
    ALARM,
    Gap,
    is_half,
    underflow,
    unit_roundoff,
)
from torchrig.features.accuracy.record.end_to_end import without_masks
from torchrig.features.accuracy.replay.case import ResultKey, Results
from torchrig.models.tensor_values import is_sharded, is_strided

_LENGTH = 16  # of a span
_FEWEST_WRONG = 4  # so many of a span's elements must be wrong
_FAR = 0.25  # above this relative error an element is far off. The norm judges smaller errors
_MARGIN = 2  # the worst of many spans varies more between two algorithms than the norm does
_SAMPLE = 1024  # about so many elements give a result's typical size


def find_wrong_span(
    actual: Results,
    truth: Results,
    dtype: torch.dtype,
    jittered_results: Iterator[Results],
) -> Gap | None:
    """The gap of the first span that rounding to `dtype` cannot explain, if any.

    `jittered_results` yields the reference's results in each trial of jitter. It is read only if
    some span is far off, and a healthy result rarely has one.
    """
    if not is_half(dtype):
        return None
    suspects = []
    for key, expected in truth.items():
        if _can_be_cut(actual.get(key), expected):
            suspect = _Spans.if_any_is_far_off(key, actual[key], expected, dtype)
            if suspect:
                suspects.append(suspect)
    if not suspects:
        return None

    for moved in jittered_results:
        for spans in suspects:
            spans.add_trial(moved.get(spans.key))
        suspects = [spans for spans in suspects if spans.is_unexplained().any()]
        if not suspects:
            return None
    for spans in suspects:
        has_trials = bool(spans.spreads)  # without any, nothing shows what rounding explains
        if has_trials and not spans.rounding_flips_spans():
            return spans.first_gap()
    return None


@dataclass
class _Spans:
    """One result's spans. `sizes`, `errors` and each trial's spread hold a number for each span."""

    key: ResultKey
    truth: Tensor
    sizes: Tensor
    errors: Tensor
    negligible: float  # an error this small does not count, whatever the span's size
    spreads: list[Tensor]

    @staticmethod
    def if_any_is_far_off(
        key: ResultKey, actual: Tensor, truth: Tensor, dtype: torch.dtype
    ) -> "_Spans | None":
        """Cut a result into spans, or return None if no span has enough elements far off."""
        truth = truth.double()
        errors = _errors(actual, truth)
        sizes = truth.abs()
        negligible = unit_roundoff(dtype) * _median_of_nonzero(sizes) + ALARM * underflow(dtype)

        is_far = errors > sizes * _FAR + negligible
        if not is_far.any() or _cut(is_far).sum(1).max() < _FEWEST_WRONG:
            return None
        return _Spans(
            key,
            truth,
            _fourth_largest_per_span(sizes),
            _fourth_largest_per_span(errors),
            negligible,
            spreads=[],
        )

    def add_trial(self, moved: Tensor | None) -> None:
        if moved is not None and moved.shape == self.truth.shape:
            self.spreads.append(_fourth_largest_per_span(_errors(moved, self.truth)))

    def is_unexplained(self) -> Tensor:
        """For each span, whether it is far off even beyond what the trials so far explain."""
        return self._is_far(self.errors, self._largest_spread())

    def rounding_flips_spans(self) -> bool:
        """Whether jitter spoils a span in a few trials only, as when a token changes its expert.

        The candidate's rounding may then do the same to any other span.
        """
        usual_spread = torch.stack(self.spreads).median(0).values
        return bool(self._is_far(self._largest_spread(), usual_spread).any())

    def first_gap(self) -> Gap:
        span = int(self.is_unexplained().nonzero()[0])
        padding = -self.truth.numel() % _LENGTH
        start = torch.tensor(max(0, span * _LENGTH - padding))
        place = [int(index) for index in torch.unravel_index(start, self.truth.shape)]

        # A Gap allows ALARM times `explained`, and `negligible` must count only once.
        direction, name = self.key
        return Gap(
            direction,
            f"{name}, in the {_LENGTH} elements from {place},",
            size=float(self.sizes[span]),
            distance=float(self.errors[span]),
            explained=_MARGIN * float(self._largest_spread()[span]) + self.negligible / ALARM,
        )

    def _largest_spread(self) -> Tensor:
        return torch.stack([torch.zeros_like(self.sizes), *self.spreads]).amax(0)

    def _is_far(self, errors: Tensor, spread: Tensor) -> Tensor:
        return errors > _FAR * self.sizes + ALARM * _MARGIN * spread + self.negligible


def _can_be_cut(actual: Tensor | None, truth: Tensor) -> bool:
    if actual is None or not all(is_strided(t) and not is_sharded(t) for t in (actual, truth)):
        return False
    is_real = not (actual.is_complex() or truth.is_complex())
    return is_real and actual.shape == truth.shape and truth.numel() > _LENGTH**2


def _errors(actual: Tensor, truth: Tensor) -> Tensor:
    """Each element's absolute error. Two mask values count as equal."""
    actual, truth = without_masks(actual.cpu().to(truth.dtype), truth, actual.dtype)
    return (actual - truth).abs_().nan_to_num_(math.inf)


def _median_of_nonzero(sizes: Tensor) -> float:
    step = (sizes.numel() // _SAMPLE) | 1  # odd, so that it does not stay in one column
    sample = sizes.flatten()[::step]
    sample = sample[(sample > 0) & sample.isfinite()]
    return float(sample.median()) if len(sample) else 0.0


def _cut(tensor: Tensor) -> Tensor:
    """Make a row of each span. The padding goes in front, so that the last span is whole."""
    padding = tensor.new_zeros(-tensor.numel() % _LENGTH)
    return torch.cat([padding, tensor.flatten()]).view(-1, _LENGTH)


def _fourth_largest_per_span(magnitudes: Tensor) -> Tensor:
    return _cut(magnitudes).topk(_FEWEST_WRONG).values[:, -1]
