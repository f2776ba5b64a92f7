"""Judges a candidate function on one case, against its reference in float64.

A *case* is one set of arguments, and a *variation* is a case that was made from the user's example.
The reference's results are the *truth*, and a *gap* is one result's distance from the truth. A gap
is a fault unless rounding explains it, which is measured by running the reference again with
*jitter*: noise of the size of a rounding (see judge/calibration.py).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchrig.core.errors import RigError, describe_error
from torchrig.features.accuracy.diagnosis import FAULTY, SOUND, Verdict
from torchrig.features.accuracy.functions import worst_element
from torchrig.features.accuracy.functions.calls import (
    BackwardFails,
    CallSetup,
    Outcome,
    call_candidate,
    call_reference,
)
from torchrig.features.accuracy.functions.inputs import Case
from torchrig.features.accuracy.functions.location import where_wrong
from torchrig.features.accuracy.functions.output_dtypes import WrongDtype, find_wrong_dtype
from torchrig.features.accuracy.judge.calibration import (
    Distances,
    Gap,
    calibrate,
    coarsest,
    measure_gap,
    unit_roundoff,
    worst_gap,
)
from torchrig.features.accuracy.judge.jitter import (
    TRIALS,
    TRIALS_FOR_FLIPS,
    measure_distances,
    run_trials,
)
from torchrig.features.accuracy.judge.wrong_spans import find_wrong_span
from torchrig.features.accuracy.replay.case import GRADIENT, ResultKey, Results
from torchrig.features.accuracy.replay.rounding import Jitter
from torchrig.hardware import devices

_NOISE = 100  # a result that jitter moves by this multiple of its own size has no meaning
# Above so many elements, the trials for rare flips would only add to the cost of a gross error.
_LARGE_CASE = 2**20


class Invalid(Exception):
    """The reference does not take this case, so it is no input of the function."""


class Unsupported(Exception):
    """The candidate refuses this case with an error, which the message gives."""


class DeviceLost(Exception):
    """The candidate has ended the device's context, so nothing can run there any more."""

    def __init__(self, case: Case, error: BaseException | None, *, in_backward: bool) -> None:
        super().__init__(describe_error(error))
        self.case = case
        self.in_backward = in_backward


class _Truth:
    """The float64 results, with zeros where they have no value that `dtype` could hold.

    The candidate cannot be right there, as in a softmax of a fully masked row, so anything goes.
    A NaN in an output spoils its whole row, since a router puts it at whichever experts it picks.
    If a variation gives a NaN output or an infinite loss, its gradients are left out altogether.
    """

    def __init__(self, results: Results, dtype: torch.dtype, *, is_varied: bool) -> None:
        outputs = {
            (direction, name): tensor
            for (direction, name), tensor in results.items()
            if direction == "forward"
        }
        if is_varied and any(map(_is_undefined, outputs.values())):
            results = outputs
        self.results = dict(results)
        self._is_defined: dict[ResultKey, Tensor] = {}  # a mask for each result that got zeros
        # A value within a few roundings of the dtype's largest counts as too large for it.
        limit = torch.finfo(dtype).max * (1 - 8 * unit_roundoff(dtype))
        for key, tensor in results.items():
            if not tensor.is_floating_point():
                continue
            is_defined = tensor.abs() < limit
            if key in outputs and tensor.ndim > 1:
                is_defined &= ~tensor.isnan().any(-1, keepdim=True)
            if not is_defined.all():
                self._is_defined[key] = is_defined
                self.results[key] = tensor.where(is_defined, 0)

    def comparable(self, results: Results) -> Results:
        """Put zeros into `results` wherever the truth got them.

        A gradient that `results` lacks is filled in if the true gradient is zero.
        """
        comparable = {}
        for key, truth in self.results.items():
            tensor = results.get(key)
            if tensor is None:
                direction, _ = key
                if direction == "backward" and not truth.any():
                    comparable[key] = torch.zeros_like(truth)
            elif key in self._is_defined and tensor.shape == truth.shape:
                comparable[key] = tensor.cpu().where(self._is_defined[key], 0)
            else:
                comparable[key] = tensor
        return comparable

    def mended(self, jittered: Results) -> Results:
        """Comparable results of a trial, with the truth wherever jitter made them not finite.

        One such element would otherwise hide how far the trial has moved all the others.
        """
        mended = self.comparable(jittered)
        for key, truth in self.results.items():
            if key in mended and mended[key].shape == truth.shape:
                mended[key] = mended[key].where(mended[key].isfinite(), truth)
        return mended


def _is_undefined(output: Tensor) -> bool:
    """Whether an output holds NaN or plus infinity.

    Minus infinity does not count, since that is the log-probability of a masked class.
    """
    return not (output.double() < torch.inf).all()


@dataclass(frozen=True)
class KernelCheck:
    """Runs a reference and a candidate function on any case, and judges the candidate."""

    reference: Callable[..., Any]
    candidate: Callable[..., Any]
    setup: CallSetup
    blank: Verdict  # it names the two functions, and each verdict is a filled-in copy of it

    def but(self, **changes: Any) -> "KernelCheck":
        """The same check with some fields of its setup changed."""
        return replace(self, setup=replace(self.setup, **changes))

    def run_reference(self, case: Case, jitter: Jitter | None = None) -> Outcome:
        try:
            return call_reference(self.reference, case, self.setup, jitter)
        except RigError:
            raise
        except Exception as error:
            raise Invalid(describe_error(error)) from error

    def run_candidate(self, case: Case, *, poison: bool = True) -> Outcome:
        try:
            return call_candidate(self.candidate, case, self.setup, poison=poison)
        except Exception as error:
            in_backward = isinstance(error, BackwardFails)
            cause = error.__cause__ if in_backward else error
            if devices.is_lost(self.setup.device):
                raise DeviceLost(case, cause, in_backward=in_backward) from error
            where = "in backward, " if in_backward else ""
            raise Unsupported(where + describe_error(cause)) from error

    @property
    def _dtype(self) -> torch.dtype:
        return coarsest(self.setup.precision.dtype, self.setup.widest)

    def judge(self, case: Case) -> Verdict:
        """Return the candidate's verdict on one case.

        The first of these checks to find a fault decides: each result's norm, each result's worst
        element, spans of adjacent elements, and tensors that the candidate overwrites.

        Raises Invalid if the reference refuses the case, and Unsupported if the candidate does.
        """
        expected = self.run_reference(case)
        actual = self.run_candidate(case)
        truth = _Truth(expected.results, self._dtype, is_varied=case.is_varied)
        results = truth.comparable(actual.results)
        gaps = [measure_gap(k, results.get(k), t, self._dtype) for k, t in truth.results.items()]
        if not gaps:
            raise Invalid("it returns no tensor")

        faults = [gap for gap in gaps if not gap.is_finite]
        element_gaps = {}
        if not faults:
            if case.is_exact:
                element_gaps = worst_element.measure_gaps(results, truth.results, self._dtype)
            for gap in (*gaps, *element_gaps.values()):
                if gap.explained:  # integers must be exact
                    gap.explained += case.slack * gap.size
            # In a case that is not exact, a finite error does not count. A result that is missing
            # or has the wrong shape, which is a gap's `trouble`, still does.
            doubtful = [gap for gap in gaps if gap.is_fault and (case.is_exact or gap.trouble)]
            self._allow_for_rounding(doubtful, element_gaps, case, truth)
            faults = [gap for gap in doubtful if gap.is_fault]
        if faults:
            worst = worst_gap(faults)
            symptom = "" if worst.trouble else self._symptom(worst, case, actual, truth)
            return replace(worst.as_fault(self.blank), symptom=symptom)
        for gap in gaps:
            if gap.key in element_gaps and element_gaps[gap.key].is_fault:
                # With an infinite allowance, the symptom locates only the largest errors.
                largest_errors = replace(gap, explained=torch.inf)
                symptom = self._symptom(largest_errors, case, actual, truth)
                return replace(element_gaps[gap.key].as_fault(self.blank), symptom=symptom)
        if not case.is_varied:  # a variation is small, and its norm shows a wrong span
            jittered = self._jittered_results(case, truth, TRIALS_FOR_FLIPS)
            wrong_span = find_wrong_span(results, truth.results, self._dtype, jittered)
            if wrong_span:
                return wrong_span.as_fault(self.blank)

        for name in actual.overwritten:
            if name not in expected.overwritten:
                return self.fault(name, "is overwritten, which the reference does not do")
        return max(gaps, key=lambda gap: gap.score).as_verdict(self.blank, SOUND)

    def fault(self, tensor: str, reason: str) -> Verdict:
        """A fault that has no error to measure. `reason` follows the tensor's name."""
        direction = "backward" if tensor.startswith(GRADIENT) else "forward"
        return replace(
            self.blank,
            verdict=FAULTY,
            direction=direction,
            tensor=tensor,
            reason=reason,
            explained=0,
        )

    def wrong_dtype(self, case: Case) -> WrongDtype | None:
        """Call both functions as the candidate is called, and compare their outputs' dtypes."""
        forward_only = self.but(trained=[])
        reference_as_candidate = replace(forward_only, candidate=self.reference)
        try:
            expected = reference_as_candidate.run_candidate(case).outputs
        except Unsupported:  # the reference does not run in this precision, or on this device
            return None
        actual = forward_only.run_candidate(case).outputs
        return find_wrong_dtype(actual, expected, case, self.setup)

    def _allow_for_rounding(
        self, gaps: list[Gap], element_gaps: dict[ResultKey, Gap], case: Case, truth: _Truth
    ) -> None:
        """Raise each gap's `explained`, in place, by how far jitter moves its result.

        `gaps` measure whole results, and `element_gaps` measure their worst elements.
        """
        gaps = [gap for gap in gaps if not gap.trouble]
        element_gaps = {key: gap for key, gap in element_gaps.items() if gap.is_fault}
        all_gaps = [*gaps, *element_gaps.values()]

        def measure(moved: Results) -> Distances:
            spread = measure_distances(moved, {gap.key: truth.results[gap.key] for gap in gaps})
            spread |= worst_element.measure_distances(
                moved, truth.results, element_gaps, self._dtype
            )
            for gap in all_gaps:
                # A variation can leave a result that is mere noise, as a saturated softmax's
                # gradient is. One rounding then makes it any size at all.
                if case.is_varied and gap.size and spread.get(gap.key, 0.0) > _NOISE * gap.size:
                    spread[gap.key] = torch.inf
            return spread

        trials = TRIALS if case.elements > _LARGE_CASE else TRIALS_FOR_FLIPS
        spreads = map(measure, self._jittered_results(case, truth, trials))
        truth_rounds_too = self.setup.widest == self._dtype == torch.float32
        calibrate(all_gaps, spreads, truth_rounds_too=truth_rounds_too)

    def _jittered_results(self, case: Case, truth: _Truth, trials: int) -> Iterator[Results]:
        return run_trials(
            lambda jitter: truth.mended(self.run_reference(case, jitter).results),
            self.setup.precision.dtype,
            trials,
            failures=(Invalid,),
        )

    def _symptom(self, fault: Gap, case: Case, actual: Outcome, truth: _Truth) -> str:
        """Say where in the tensor the fault lies, and what its cause looks like."""
        wrong = actual.results[fault.key].cpu()
        earlier = actual.earlier.get(fault.key)
        if earlier is not None and torch.equal(wrong, earlier.cpu()):
            return "it is cached from the earlier call"

        symptoms = []
        comparable = truth.comparable(actual.results)[fault.key]
        where = where_wrong(comparable, truth.results[fault.key], fault.explained)
        if where:
            symptoms.append(f"it is {'wrong' if fault.is_finite else 'not finite'} {where}")
        if not fault.is_finite:
            without_poison = self.run_candidate(case, poison=False).results[fault.key].cpu()
            if not torch.equal(wrong.isnan(), without_poison.isnan()):
                symptoms.append("it comes from memory that is left uninitialised")
        return ", and ".join(symptoms)
