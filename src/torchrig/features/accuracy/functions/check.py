"""Judges a candidate function on one case, against its reference in float64."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torchrig.core.errors import RigError
from torchrig.features.accuracy.diagnosis import FAULTY, OVERFLOW, SOUND, Verdict
from torchrig.features.accuracy.functions.calls import (
    BackwardFails,
    Outcome,
    Precision,
    call_candidate,
    call_reference,
)
from torchrig.features.accuracy.functions.inputs import Case
from torchrig.features.accuracy.functions.location import where_wrong
from torchrig.features.accuracy.judge.calibration import (
    TRIALS_FOR_FLIPS,
    Gap,
    coarsest,
    measure_gap,
    unit_roundoff,
)
from torchrig.features.accuracy.replay.case import GRADIENT, Results
from torchrig.hardware import devices


class Invalid(Exception):
    """The reference does not take this case, so it is no input of the function."""


class Unsupported(Exception):
    """The candidate refuses this case with an error, which the message gives."""


@dataclass
class KernelCheck:
    reference: Callable[..., Any]
    candidate: Callable[..., Any]
    precision: Precision
    device: torch.device
    blank: Verdict
    trained: list[str]  # the inputs whose gradients are compared
    widest: torch.dtype = torch.float64
    errors: dict[tuple[str, str], float] = field(default_factory=dict)  # of the latest case

    def truth(self, case: Case, jitter: int | None = None) -> Outcome:
        try:
            return call_reference(
                self.reference, case, self.precision, self.trained, self.widest, jitter
            )
        except RigError:
            raise
        except Exception as error:
            raise Invalid(said(error)) from error

    def run(self, case: Case, *, poison: bool = True) -> Outcome:
        try:
            found = call_candidate(
                self.candidate, case, self.precision, self.device, self.trained, poison=poison
            )
            devices.synchronize(self.device)
        except BackwardFails as error:
            raise Unsupported(f"in backward, {said(error.__cause__)}") from error
        except Exception as error:
            raise Unsupported(said(error)) from error
        return found

    def judge(self, case: Case) -> Verdict:
        truth, actual = self.truth(case), self.run(case)
        dtype = coarsest(self.precision.coarsest, self.widest)
        expected = {key: _Expected.of(t, dtype) for key, t in truth.results.items()}
        gaps = [each.gap(key, actual.results.get(key), dtype) for key, each in expected.items()]
        self.errors = {gap.key: gap.distance / (gap.size or 1) for gap in gaps}
        if not gaps:
            raise Invalid("it returns no tensor")
        lost = [gap for gap in gaps if not math.isfinite(gap.distance)]
        doubtful = [
            g for g in gaps if g.is_fault and (case.is_exact or g.trouble) and g not in lost
        ]
        if not lost:
            self._calibrate(case, expected, [gap for gap in doubtful if not gap.trouble], dtype)
        if faults := lost or [gap for gap in doubtful if gap.is_fault]:
            worst = max(faults, key=lambda gap: (gap.direction == "forward", gap.score))
            return self._fault(case, worst, actual, expected[worst.key])
        for name in (name for name in actual.overwritten if name not in truth.overwritten):
            reason = "is overwritten, which the reference does not do"
            found = replace(self.blank, verdict=FAULTY, tensor=name, reason=reason, explained=0)
            return replace(found, direction="backward" if name.startswith(GRADIENT) else "forward")
        return max(gaps, key=lambda gap: gap.score).as_verdict(self.blank, SOUND)

    def _calibrate(
        self, case: Case, expected: dict[Any, "_Expected"], gaps: list[Gap], dtype: torch.dtype
    ) -> None:
        floors = {gap.key: gap.explained for gap in gaps}
        sides = 2 if self.widest == dtype == torch.float32 else 1  # then both sides round
        for trial in range(TRIALS_FOR_FLIPS):
            # Later trials are for rare flips, and would only add to the cost of a gross error.
            if not any(gap.is_fault for gap in gaps) or (trial == 4 and case.elements > 2**20):
                return
            try:
                moved = self.truth(case, trial).results
            except Invalid:
                continue  # jitter pushed a computed index out of range
            for gap in gaps:
                response = expected[gap.key].gap(gap.key, moved.get(gap.key), dtype)
                if math.isfinite(response.distance) and not response.trouble:
                    explained = sides * (floors[gap.key] + response.distance)
                    gap.explained = max(gap.explained, explained)

    def _fault(self, case: Case, gap: Gap, actual: Outcome, expected: "_Expected") -> Verdict:
        is_finite = math.isfinite(gap.distance)
        verdict = gap.as_verdict(self.blank, FAULTY if is_finite else OVERFLOW)
        if gap.trouble:
            return verdict
        own = actual.results[gap.key].cpu()
        where = where_wrong(expected.masked(own), expected.values, gap.explained)
        symptoms = [f"it is {'wrong' if is_finite else 'not finite'} {where}" if where else ""]
        if gap.key in actual.earlier and torch.equal(own, actual.earlier[gap.key].cpu()):
            symptoms = ["it is cached from the earlier call"]
        elif not is_finite and not _is_equally_nan(own, self.run(case, poison=False).results, gap):
            symptoms.append("it comes from memory that is left uninitialised")
        return replace(verdict, symptom=", and ".join(filter(None, symptoms)))


@dataclass(frozen=True)
class _Expected:
    """A float64 result, with zeros where it has no value that the candidate's dtype could hold."""

    values: Tensor
    is_defined: Tensor | None

    @staticmethod
    def of(truth: Tensor, dtype: torch.dtype) -> "_Expected":
        if not truth.is_floating_point():
            return _Expected(truth, None)
        is_defined = truth.abs() < torch.finfo(dtype).max * (1 - 8 * unit_roundoff(dtype))
        if is_defined.all():
            return _Expected(truth, None)
        return _Expected(truth.where(is_defined, 0), is_defined)

    def masked(self, actual: Tensor) -> Tensor:
        if self.is_defined is None or actual.shape != self.values.shape:
            return actual
        return actual.cpu().where(self.is_defined, 0)

    def gap(self, key: tuple[str, str], actual: Tensor | None, dtype: torch.dtype) -> Gap:
        if actual is None and key[0] == "backward" and not self.values.any():
            actual = torch.zeros_like(self.values)
        return measure_gap(key, None if actual is None else self.masked(actual), self.values, dtype)


def _is_equally_nan(poisoned: Tensor, results: Results, gap: Gap) -> bool:
    return torch.equal(poisoned.isnan(), results[gap.key].cpu().isnan())


def said(error: BaseException | None) -> str:
    first_line = (str(error).strip().splitlines() or [""])[0]
    return f"{type(error).__name__}: {first_line:.200}".rstrip(":. ")
