"""Judges a candidate in its own precision and, if that is half precision, again in float32.

Rounding to half precision explains errors of up to about 1.5%, so it hides a smaller fault, such as
a wrong epsilon. The same code in float32 shows that fault. The candidate's own precision is still
needed, since only that shows an overflow, or a sum that is accumulated in too few bits.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from torchrig.core.errors import RigError
from torchrig.features.accuracy.diagnosis import Verdict
from torchrig.features.accuracy.judge.calibration import coarsest, is_half
from torchrig.features.accuracy.judge.reference import at_least_float32
from torchrig.features.accuracy.record.run import ModelSetup
from torchrig.models.tensor_values import dtype_name

T = TypeVar("T")


@dataclass(frozen=True)
class Precision:
    """A precision in which the candidate is judged."""

    dtype: torch.dtype  # the coarsest that the candidate computes in
    autocast: torch.dtype | None = None
    is_own: bool = True  # the user asked for it. False for the extra run in float32

    @property
    def name(self) -> str:
        return dtype_name(self.dtype) + (" autocast" if self.dtype == self.autocast else "")

    def apply_to(self, own_setup: ModelSetup) -> ModelSetup:
        """The candidate's setup in this precision, given its setup in its own."""
        if self.is_own:
            return own_setup
        return replace(
            own_setup,
            cast=at_least_float32,
            cast_input=at_least_float32,
            autocast=None,
            loss_scale=1.0,
        )


def own_precision(
    dtypes: Iterable[torch.dtype], autocast: torch.dtype | None, casts: Iterable[torch.dtype] = ()
) -> Precision:
    """The precision of a candidate with tensors of `dtypes`, which a wrapper casts to `casts`."""
    used = list(dtypes)
    if autocast:
        used.append(autocast)
    return Precision(coarsest(*(used or [torch.float32]), *casts), autocast)


def climb_ladder(
    own: Precision,
    judge: Callable[[Precision], T],
    skipped: list[str],
    *,
    float32_first: bool = False,
) -> Iterator[T]:
    """Yield what `judge` returns for the candidate's own precision and, after half, for float32.

    `judge` is called only when its result is asked for, so a caller can stop early. If the
    candidate raises an error in the extra float32 run, a sentence that says so is added to
    `skipped`, which makes the diagnosis incomplete.
    """
    ladder = [own]
    if is_half(own.dtype):
        ladder.append(Precision(torch.float32, is_own=False))
    if float32_first:
        ladder.reverse()

    for precision in ladder:
        try:
            judgement = judge(precision)
        except Exception as error:  # a kernel may refuse float32 with any kind of error
            if precision.is_own or isinstance(error, RigError):
                raise
            skipped.append(f"There was no float32 pass, since the candidate raises: {error!s:.200}")
        else:
            yield judgement


def merge_verdicts(own: Verdict, in_each_precision: Iterable[Verdict]) -> Verdict:
    """One call's worst fault in any precision, or else its verdict in the candidate's own."""
    faults = [verdict for verdict in in_each_precision if verdict.is_culprit]
    worst = max(faults, key=lambda verdict: verdict.severity, default=own)
    return replace(worst, local_error=own.local_error)
