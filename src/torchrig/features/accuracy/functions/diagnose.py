"""Tries a candidate function on the example and on its variations, and names the smallest fault.

A kernel has no modules to blame, so the search is over its inputs instead: odd sizes, other
layouts, extreme values, masks and a second call (see trials.py). A case that fails is shrunk, so
that the user gets the smallest input that shows the fault.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torchrig.core.errors import RigError, counted, listed, nearest
from torchrig.features.accuracy.diagnosis import NOT_CHECKED, SOUND, Diagnosis, Difference, Verdict
from torchrig.features.accuracy.functions import trials
from torchrig.features.accuracy.functions.calls import CallSetup
from torchrig.features.accuracy.functions.check import DeviceLost, Invalid, KernelCheck, Unsupported
from torchrig.features.accuracy.functions.inputs import (
    Axis,
    Case,
    filled_if_empty,
    find_axes,
    is_doubled,
    is_mask,
    resized,
    size_of,
)
from torchrig.features.accuracy.functions.trials import Trial
from torchrig.features.accuracy.judge.calibration import MISSING, is_half
from torchrig.features.accuracy.judge.precision_ladder import (
    Precision,
    climb_ladder,
    own_precision,
)
from torchrig.features.accuracy.judge.reference import at_least_float32
from torchrig.features.accuracy.record.end_to_end import sizes_of_difference
from torchrig.features.accuracy.record.run import map_inputs, named_inputs
from torchrig.features.accuracy.record.store import TensorLayout
from torchrig.features.accuracy.replay.case import GRADIENT, Results, gradient_key
from torchrig.hardware import devices
from torchrig.models.tensor_values import is_strided
from torchrig.models.workload import split_inputs

_SMALL = 2**14  # elements, down to which the example is halved before it is varied
_SHRUNK_SIZES = (1, 2, 3, 5, 9, 17, 33, 65, 129)
_MOST_SHOWN = 5
# An error with these words means that the candidate lacks a backward. Any other means a broken one.
_NO_BACKWARD = ("NotImplemented", "autograd formula", "requires grad", "not implemented")
_HOW_TO_EXEMPT = (
    "if an input needs no gradient, as rotary angles do not, set requires_grad on exactly those"
    " that need one"
)


@dataclass(frozen=True)
class KernelDiagnosis(Diagnosis):
    """The diagnosis of a function. `calls` has a verdict for each case tried, the example first."""

    unsupported: list[str] = field(default_factory=list)  # inputs that it refuses, with its error
    differentiated: list[str] = field(default_factory=list)  # inputs whose gradients were compared

    @property
    def faults(self) -> list[Verdict]:
        return [call for call in self.calls if call.is_culprit]

    @property
    def culprits(self) -> list[str]:
        return list(dict.fromkeys(fault.name for fault in self.faults))

    def __str__(self) -> str:
        lines = [f"Incomplete: {reason}" for reason in self.skipped]
        sound = sum(call.verdict == SOUND for call in self.calls)
        lines.append(f"{counted(len(self.calls), 'input')} in {self.precision}: {sound} sound.")
        lines += [str(fault) for fault in self.faults]
        lines += self.notes
        lines += [f"Unsupported: {text}." for text in self.unsupported[:_MOST_SHOWN]]
        not_shown = len(self.unsupported) - _MOST_SHOWN
        if not_shown > 0:
            lines.append(f"... and {not_shown} more that are unsupported.")
        return "\n".join(lines)


def compare_functions(
    reference: Any,
    candidate: Any,
    inputs: Any,
    device: torch.device | None,
    autocast: torch.dtype | None,
    dtype: torch.dtype | None,
    tries: Iterable[str] | None,
) -> KernelDiagnosis:
    """`torchrig.compare` for two functions, with its arguments."""
    kinds = _kinds_to_try(tries)
    args, kwargs = split_inputs(inputs)
    tensors = named_inputs(args, kwargs)
    if not tensors or not all(is_strided(t) and not t.is_complex() for t in tensors.values()):
        raise RigError("To compare functions, `inputs` must hold tensors that are dense and real.")
    device = device or next(iter(tensors.values())).device
    devices.refuse_if_lost(device)
    layouts = {path: TensorLayout.of(tensor) for path, tensor in tensors.items()}
    example = Case(*map_inputs(lambda _, tensor: _widen_on_cpu(tensor), args, kwargs), layouts)

    input_dtypes = {path: dtype or t.dtype for path, t in tensors.items() if t.is_floating_point()}
    own = own_precision(input_dtypes.values(), autocast)
    requiring_grad = [path for path, tensor in tensors.items() if tensor.requires_grad]
    setup = CallSetup(
        precision=own,
        input_dtypes=input_dtypes,
        device=device,
        trained=requiring_grad or _likely_trained(example),
    )
    functions = as_function(reference), as_function(candidate)
    blank = Verdict(_name(candidate), 0, f"against {_name(reference)}", NOT_CHECKED)
    diagnosis = KernelDiagnosis(calls=[], end_to_end=[], precision=own.name)

    def search(precision: Precision) -> None:
        trained = setup.trained if precision.is_own else list(diagnosis.differentiated)
        check = KernelCheck(
            *functions,
            setup=replace(setup, precision=precision, trained=trained),
            blank=replace(blank, precision=precision.name),
        )
        _Search(check, example, diagnosis).run(kinds, gradients_are_required=bool(requiring_grad))

    # Each turn of this loop runs `search` in one precision, which adds to `diagnosis`. Float32
    # follows half precision only if that has judged something and found no fault.
    for _ in climb_ladder(own, search, diagnosis.skipped):
        if not diagnosis.ok or not diagnosis.calls:
            break
    return diagnosis


def as_function(kernel: Any) -> Callable[..., Any]:
    """What to call for a user's kernel, which may be an autograd.Function."""
    if isinstance(kernel, type) and issubclass(kernel, torch.autograd.Function):
        return kernel.apply
    if type(kernel).__module__.startswith("triton."):
        raise RigError(f"{_name(kernel)} needs a grid. Pass the Python function that launches it.")
    return kernel


def _name(function: Any) -> str:
    """The name to print. `MyFunction.apply` is named by its class, a partial by its function."""
    owner = getattr(function, "__self__", None)
    named = owner if isinstance(owner, type) else getattr(function, "func", function)
    return str(getattr(named, "__name__", type(named).__name__))


def _kinds_to_try(tries: Iterable[str] | None) -> list[str]:
    if tries is None:
        return list(trials.KINDS)
    wanted = [tries] if isinstance(tries, str) else list(tries)
    for kind in wanted:
        if kind not in trials.KINDS:
            raise RigError(f"`tries` has no kind {kind!r}. {nearest(kind, trials.KINDS)}")
    return [kind for kind in trials.KINDS if kind in wanted]


def _widen_on_cpu(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    return tensor.to(at_least_float32(tensor.dtype)) if tensor.is_floating_point() else tensor


def _likely_trained(example: Case) -> list[str]:
    """The floating inputs, apart from masks and rotary tables."""
    return [
        path
        for path, tensor in example.tensors.items()
        if tensor.is_floating_point() and not is_mask(tensor) and not is_doubled(tensor)
    ]


@dataclass
class _Search:
    """Tries the example and its variations in one precision, and adds them to `diagnosis`.

    The `_settle` methods find out how the two functions can be called, and replace `check` with one
    that calls them so.
    """

    check: KernelCheck
    example: Case
    diagnosis: KernelDiagnosis
    axes: list[Axis] = field(default_factory=list)  # the sizes that can be varied
    without_gradient: list[str] = field(default_factory=list)  # inputs whose gradient is missing
    running: str = "the example"  # the text of the trial that is being tried

    def run(self, kinds: Sequence[str], *, gradients_are_required: bool) -> None:
        """Try the example and the `kinds` of variation. Ending the device's context is a fault."""
        try:
            self._try_all(kinds, gradients_are_required=gradients_are_required)
        except DeviceLost as lost:
            fault = self.check.fault("the call", f"ends the device's context ({lost})")
            symptom = (
                f"It does so with {self.running}, on inputs of {lost.case.shapes}. Nothing was"
                " tried after that, and this process can no longer use the device"
            )
            direction = "backward" if lost.in_backward else "forward"
            self.diagnosis.calls.append(replace(fault, direction=direction, symptom=symptom))

    def _try_all(self, kinds: Sequence[str], *, gradients_are_required: bool) -> None:
        """Judge the example, and go on to its variations only if it shows no fault."""
        precision = self.check.setup.precision
        try:
            self._settle_reference()
            if precision.is_own:
                self._settle_gradients(are_required=gradients_are_required)
            interface_fault = self._interface_fault(gradients_are_required=gradients_are_required)
            verdict = self.check.judge(self.example)
        except Invalid as error:
            raise RigError(f"The reference does not run on the inputs: {error}.") from error
        except Unsupported as error:
            self.diagnosis.unsupported.append(f"the example in {precision.name} ({error})")
            if precision.is_own:
                self.diagnosis.skipped.append(f"The candidate refuses the example itself: {error}.")
            return

        if interface_fault and not verdict.is_culprit:
            self.diagnosis.calls.append(interface_fault)
            return
        first_trial = Trial("the example", self.example)
        if not verdict.is_culprit and self._has_empty_batch():
            self._report(first_trial, verdict)
            self._judge_filled_example(kinds)
            return

        if trials.SIZES in kinds:
            self.axes = find_axes(self.example, self._is_valid)
        self._report(first_trial, verdict)
        if not verdict.is_culprit:
            self._vary_example(kinds)

    def _has_empty_batch(self) -> bool:
        """Whether the example has an empty input, and gives no output but zeros and NaN."""
        if all(tensor.numel() for tensor in self.example.tensors.values()):
            return False
        outputs = self.check.run_reference(self.example).outputs.values()
        return not any(output.nan_to_num().any() for output in outputs)

    def _judge_filled_example(self, kinds: Sequence[str]) -> None:
        """Empty inputs show only shapes, so the search goes on with values in them."""
        self.example = filled_if_empty(self.example)
        if trials.SIZES in kinds:
            self.axes = find_axes(self.example, self._is_valid)
        calls_before = len(self.diagnosis.calls)
        if self._run_trial(Trial("values in place of the empty inputs", self.example)):
            return
        was_judged = len(self.diagnosis.calls) > calls_before  # neither function refused it
        if was_judged:
            self._vary_example(kinds)
        elif self.check.setup.precision.is_own:
            self.diagnosis.skipped.append("The example is empty. Give one that holds values.")

    def _vary_example(self, kinds: Sequence[str]) -> None:
        self.running = "a smaller example"
        base = self._halve_example()
        for kind in kinds:
            # `any` stops at the first fault, since one of each kind is enough.
            has_fault = any(self._run_trial(trial) for trial in self._trials(kind, base))
            if has_fault and kind == trials.REPEATS:
                return  # a stale result would spoil every later trial

    def _settle_reference(self) -> None:
        """Find out whether the reference runs in float64, and with which inputs' gradients."""
        if not self._settle_widest_dtype():
            self._drop_refused_gradients()
        outcome = self.check.run_reference(self.example)
        if outcome.is_random:
            raise RigError(
                "The reference draws random numbers, which a kernel cannot be expected to repeat."
                " Turn dropout off, or pass the noise to both functions as an input."
            )
        self.check = self.check.but(outputs=list(outcome.outputs))
        if self.check.setup.widest != torch.float64 and self.check.setup.precision.is_own:
            note = "The reference does not run in float64, so float32 was the truth."
            self.diagnosis.notes.append(note)

    def _settle_widest_dtype(self) -> bool:
        """Choose the widest dtype in which the reference runs. Return whether there is one."""
        for widest in (torch.float64, torch.float32):
            self.check = self.check.but(widest=widest)
            if self._is_valid(self.example):
                return True
        return False

    def _drop_refused_gradients(self) -> None:
        """Keep in `trained` only the inputs that the reference can differentiate.

        Some operators refuse an argument that needs a gradient, such as a loss's weights.
        """
        accepted: list[str] = []
        for path in self.check.setup.trained:
            self.check = self.check.but(trained=[*accepted, path])
            if self._settle_widest_dtype():
                accepted.append(path)
        self.check = self.check.but(trained=accepted)
        self._settle_widest_dtype()

    def _settle_gradients(self, *, are_required: bool) -> None:
        """Find out which gradients the candidate gives, and which it should give as well.

        The user requires gradients by setting requires_grad on the inputs. Otherwise the candidate
        may have no backward at all. If it has one, that must give every input's gradient.
        """
        diagnosis = self.diagnosis
        truth = self.check.run_reference(self.example).results
        actual, backward_error = self._candidates_results()

        expected = [path for path in self.check.setup.trained if gradient_key(path) in truth]
        provided = [path for path in expected if gradient_key(path) in actual]
        self.check = self.check.but(trained=provided)
        diagnosis.differentiated.extend(provided)
        diagnosis.end_to_end.extend(_differences(actual, truth))

        if backward_error:
            diagnosis.skipped.append(f"Gradients were not compared: {backward_error}.")
        elif provided or are_required:
            missing = [path for path in expected if path not in provided]
            self.without_gradient = [path for path in missing if truth[gradient_key(path)].any()]
        elif expected:
            diagnosis.notes.append(
                "The candidate has no backward, so only its outputs were checked."
            )

    def _candidates_results(self) -> tuple[Results, Unsupported | None]:
        """Return the candidate's results on the example, and the error of a broken backward.

        The results hold the outputs, and whichever gradients the candidate can give.
        """
        try:
            return self.check.run_candidate(self.example).results, None
        except Unsupported as error:
            results = self.check.but(trained=[]).run_candidate(self.example).results
            if not any(words in str(error) for words in _NO_BACKWARD):
                return results, error
        for path in self.check.setup.trained:  # it may refuse only some of the gradients
            with suppress(Unsupported):
                results |= self.check.but(trained=[path]).run_candidate(self.example).results
        return results, None

    def _interface_fault(self, *, gradients_are_required: bool) -> Verdict | None:
        """A fault that does not depend on the values: another dtype, or a missing gradient."""
        wrong = self.check.wrong_dtype(self.example)
        if wrong and self.check.setup.precision.is_own:
            return self.check.fault(wrong.output, wrong.reason)
        if wrong and wrong.actual.is_floating_point and is_half(wrong.actual):
            # The candidate answers float32 inputs in half precision, so it has no float32 form.
            raise Unsupported(f"its {wrong.output} {wrong.reason}")
        if not self.without_gradient:
            return None
        fault = self.check.fault(GRADIENT + listed(self.without_gradient), MISSING)
        return fault if gradients_are_required else replace(fault, symptom=_HOW_TO_EXEMPT)

    def _trials(self, kind: str, base: Case) -> Iterator[Trial]:
        setup = self.check.setup
        if kind == trials.SIZES:
            return trials.vary_sizes(base, self.axes)
        if kind == trials.LAYOUTS:
            return trials.vary_layouts(base, has_backward=bool(setup.trained))
        if kind == trials.VALUES:
            return trials.vary_values(base, setup.precision.dtype)
        if kind == trials.MASKS:
            return trials.mask_rows(base, self.axes, lambda path: self._ignores_shift(base, path))
        return trials.repeat_call(base)

    def _run_trial(self, trial: Trial) -> bool:
        """Judge a trial, add the outcome to the diagnosis, and return whether it is a fault."""
        self.running = trial.text
        try:
            verdict = self.check.judge(trial.change(trial.case))
        except Invalid:
            return False
        except Unsupported as error:
            text = f"{trial.text} ({error})"
            if text not in self.diagnosis.unsupported:
                self.diagnosis.unsupported.append(text)
            return False
        self._report(trial, verdict)
        return verdict.is_culprit

    def _report(self, trial: Trial, verdict: Verdict) -> None:
        """Add a trial's verdict to the diagnosis. A fault also says which inputs show it."""
        if verdict.is_culprit:
            sentences = [verdict.symptom] if verdict.symptom else []
            sentences.append(f"It fails with {trial.text}, on inputs of {trial.case.shapes}")
            if self.axes:
                smallest = self._shrink(trial)
                sentences.append(f"The smallest that was found to fail is {smallest.shapes}")
            verdict = replace(verdict, symptom=". ".join(sentences))
        self.diagnosis.calls.append(verdict)

    def _shrink(self, trial: Trial) -> Case:
        """Give each axis in turn, the longest first, the smallest size that still fails."""
        case = trial.case
        for axis in sorted(self.axes, key=lambda axis: -size_of(trial.case, axis)):
            smaller_sizes = [size for size in _SHRUNK_SIZES if size < size_of(case, axis)]
            for size in smaller_sizes:
                with suppress(Invalid, Unsupported):
                    smaller = resized(case, axis, size)
                    if smaller and self.check.judge(trial.change(smaller)).is_culprit:
                        case = smaller
                        break
        return case

    def _halve_example(self) -> Case:
        """Make the example cheap to vary. Halving keeps a power of two, which many kernels need."""
        case = replace(self.example, layouts={}, is_varied=True)
        axes = list(self.axes)
        while axes and case.elements > _SMALL:
            longest = max(axes, key=lambda axis: size_of(case, axis))
            size = size_of(case, longest)
            smaller = resized(case, longest, size // 2) if size > 3 else None
            if smaller and self._is_valid(smaller) and self._is_supported(smaller):
                case = smaller
            else:
                axes.remove(longest)
        return case

    def _is_valid(self, case: Case) -> bool:
        """Whether the reference takes this case."""
        try:
            self.check.run_reference(case)
        except Invalid:
            return False
        return True

    def _is_supported(self, case: Case) -> bool:
        """Whether the candidate takes this case."""
        try:
            self.check.run_candidate(case)
        except Unsupported:
            return False
        return True

    def _ignores_shift(self, case: Case, path: str) -> bool:
        """Whether adding 1 to this input leaves the reference's output nearly as it is."""
        shifted_case = case.changed(path, lambda tensor: tensor + 1)
        try:
            output = self.check.run_reference(case).results["forward", "output"]
            shifted = self.check.run_reference(shifted_case).results["forward", "output"]
        except Invalid:
            return False
        return bool((output - shifted).double().norm() <= 0.05 * output.double().norm())


def _differences(actual: Results, truth: Results) -> Iterator[Difference]:
    """The rows of the end-to-end table."""
    for (direction, name), expected in truth.items():
        tensor = actual.get((direction, name))
        if tensor is not None and tensor.shape == expected.shape and tensor.numel():
            kind = "output" if direction == "forward" else "input gradient"
            sizes = sizes_of_difference(tensor.cpu(), expected, scale=1.0)
            yield Difference("", 0, kind, name, *sizes)
