"""Tries a candidate function on the example and on its variations, and names the smallest fault."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from torchrig.core.errors import RigError, counted, listed, nearest
from torchrig.features.accuracy.diagnosis import NOT_CHECKED, SOUND, Diagnosis, Difference, Verdict
from torchrig.features.accuracy.functions import trials
from torchrig.features.accuracy.functions.calls import Precision
from torchrig.features.accuracy.functions.check import Invalid, KernelCheck, Unsupported
from torchrig.features.accuracy.functions.inputs import (
    Axis,
    Case,
    axes_of,
    is_doubled,
    is_mask,
    resized,
    size_of,
)
from torchrig.features.accuracy.functions.trials import Trial
from torchrig.features.accuracy.judge.calibration import coarsest
from torchrig.features.accuracy.judge.reference import at_least_float32
from torchrig.features.accuracy.record.end_to_end import sizes_of_difference
from torchrig.features.accuracy.record.run import map_inputs, named_inputs
from torchrig.features.accuracy.record.store import TensorLayout
from torchrig.features.accuracy.replay.case import GRADIENT
from torchrig.models.tensor_values import dtype_name, is_strided
from torchrig.models.workload import split_inputs

_SMALL = 2**14  # elements, down to which the example is halved before it is varied
_SHRUNK_SIZES = (1, 2, 3, 5, 9, 17, 33, 65, 129)
_MOST_SHOWN = 5


@dataclass(frozen=True)
class KernelDiagnosis(Diagnosis):
    """Its `calls` are the inputs that were tried, the example first."""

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
        tried, sound = len(self.calls), sum(call.verdict == SOUND for call in self.calls)
        lines.append(f"{counted(tried, 'input')} in {self.precision}: {sound} sound.")
        lines += [*map(str, self.faults), *self.notes]
        lines += [f"Unsupported: {text}." for text in self.unsupported[:_MOST_SHOWN]]
        if more := self.unsupported[_MOST_SHOWN:]:
            lines.append(f"... and {len(more)} more that are unsupported.")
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
    kinds = _kinds(tries)
    args, kwargs = split_inputs(inputs)
    given = named_inputs(args, kwargs)
    if not given or not all(is_strided(t) and not t.is_complex() for t in given.values()):
        raise RigError("To compare functions, `inputs` must hold tensors that are dense and real.")
    layouts = {path: TensorLayout.of(tensor) for path, tensor in given.items()}
    example = Case(*map_inputs(lambda _, t: _widened(t.detach().cpu()), args, kwargs), layouts)
    asked = [path for path, tensor in given.items() if tensor.requires_grad]
    floats = [p for p, t in example.tensors.items() if t.is_floating_point() and not is_mask(t)]
    floats = [path for path in floats if not is_doubled(example.tensors[path])]
    device = device or next(iter(given.values())).device
    names = [_name(each) for each in (candidate, reference)]
    functions = [as_function(each) for each in (reference, candidate)]
    passes = _precisions(given, dtype, autocast)
    found = KernelDiagnosis([], [], passes[0].name)
    for precision in passes:
        blank = Verdict(names[0], 0, f"against {names[1]}", NOT_CHECKED, precision=precision.name)
        trained = list(found.differentiated) if found.calls else asked or floats
        check = KernelCheck(functions[0], functions[1], precision, device, blank, trained)
        _Search(check, example, found, is_first=precision is passes[0]).run(kinds, bool(asked))
        if not (found.ok and found.calls):
            break
    return found


def as_function(given: Any) -> Callable[..., Any]:
    if isinstance(given, type) and issubclass(given, torch.autograd.Function):
        return given.apply
    if type(given).__module__.startswith("triton."):
        raise RigError(f"{_name(given)} needs a grid. Pass the Python function that launches it.")
    return given


def _name(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    named = owner if isinstance(owner, type) else getattr(function, "func", function)
    return str(getattr(named, "__name__", type(named).__name__))


def _kinds(tries: Iterable[str] | None) -> list[str]:
    wanted = trials.KINDS if tries is None else [tries] if isinstance(tries, str) else list(tries)
    for kind in set(wanted) - set(trials.KINDS):
        raise RigError(f"`tries` has no kind {kind!r}. {nearest(kind, trials.KINDS)}")
    return [kind for kind in trials.KINDS if kind in wanted]


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(at_least_float32(tensor.dtype)) if tensor.is_floating_point() else tensor


def _precisions(
    given: dict[str, torch.Tensor], dtype: torch.dtype | None, autocast: torch.dtype | None
) -> list[Precision]:
    """Half precision hides errors of about 1%, so float32 follows it."""
    own = {path: dtype or t.dtype for path, t in given.items() if t.is_floating_point()}
    least = coarsest(*own.values() or [torch.float32], *filter(None, [autocast]))
    name = dtype_name(least) + (" autocast" if least == autocast else "")
    first = Precision(own, least, name, autocast)
    single = Precision(dict.fromkeys(own, torch.float32), torch.float32, "float32")
    return [first, single] if least.itemsize <= 2 else [first]


@dataclass
class _Search:
    check: KernelCheck
    example: Case
    found: KernelDiagnosis
    is_first: bool  # the candidate's own precision

    def run(self, kinds: Sequence[str], are_gradients_asked: bool) -> None:
        try:
            if self.is_first:
                self._settle_gradients(are_gradients_asked)
            verdict = self.check.judge(self.example)
        except Invalid as error:
            raise RigError(f"The reference does not run on the inputs: {error}.") from error
        except Unsupported as error:
            self.found.unsupported.append(f"the example in {self.check.precision.name} ({error})")
            if self.is_first:
                self.found.skipped.append(f"The candidate refuses the example itself: {error}.")
            return
        self.axes = axes_of(self.example, self._is_valid) if trials.SIZES in kinds else []
        if not self._keep(Trial("the example", self.example), verdict):
            return
        base = self._halved()
        for kind in kinds:
            # One fault of each kind is enough. A stale result would spoil every later trial.
            if not all(map(self._try, self._trials(kind, base))) and kind == trials.REPEATS:
                return

    def _settle_gradients(self, are_asked: bool) -> None:
        """Find out which gradients the candidate gives, and whether the reference has float64."""
        check, example, notes = self.check, self.example, self.found.notes
        for check.widest, check.trained in self._ways_to_run_reference():
            with suppress(Invalid):
                check.truth(example)
                break
        if check.widest != torch.float64:
            notes.append("The reference does not run in float64, so float32 was the truth.")
        truth = check.truth(example).results
        expected = [path for path in check.trained if ("backward", GRADIENT + path) in truth]
        try:
            actual = check.run(example).results
        except Unsupported as error:
            check.trained = []
            actual = check.run(example).results
            if not any(words in str(error) for words in _NO_BACKWARD):
                self.found.skipped.append(f"Gradients were not compared: {error}.")
        given = [path for path in expected if ("backward", GRADIENT + path) in actual]
        check.trained = expected if are_asked and given else given
        self.found.differentiated.extend(check.trained)
        if expected and not given:
            notes.append("The candidate has no backward, so only its outputs were checked.")
        elif missing := [path for path in expected if path not in check.trained]:
            notes.append(
                f"The candidate gives no gradient for {listed(missing)}. If it should, set "
                "requires_grad on the inputs that need one."
            )
        for (direction, name), expected_values in truth.items():
            own = actual.get((direction, name))
            if own is not None and own.shape == expected_values.shape and own.numel():
                sizes = sizes_of_difference(own.cpu(), expected_values, 1.0)
                kind = "output" if direction == "forward" else "input gradient"
                self.found.end_to_end.append(Difference("", 0, kind, name, *sizes))

    def _ways_to_run_reference(self) -> list[tuple[torch.dtype, list[str]]]:
        """Some operators refuse an argument that needs a gradient, such as a loss's weights."""
        trained = self.check.trained
        choices = [trained[:count] for count in range(len(trained), -1, -1)]
        return [(widest, own) for own in choices for widest in (torch.float64, torch.float32)]

    def _trials(self, kind: str, base: Case) -> Iterator[Trial]:
        if kind == trials.SIZES:
            return trials.of_sizes(base, self.axes)
        if kind == trials.LAYOUTS:
            return trials.of_layouts(base, bool(self.check.trained))
        if kind == trials.VALUES:
            return trials.of_values(base, self.check.precision.coarsest)
        if kind == trials.MASKS:
            return trials.of_masks(base, lambda path: self._ignores_shift(base, path))
        return trials.of_repeats(base)

    def _try(self, trial: Trial) -> bool:
        try:
            return self._keep(trial, self.check.judge(trial.change(trial.case)))
        except Unsupported as error:
            if (text := f"{trial.text} ({error})") not in self.found.unsupported:
                self.found.unsupported.append(text)
        except Invalid:
            pass
        return True

    def _keep(self, trial: Trial, verdict: Verdict) -> bool:
        if verdict.is_culprit:
            smallest = self._smallest(trial)
            said = [
                verdict.symptom,
                f"It fails with {trial.text}, on inputs of {trial.case.shapes}",
            ]
            if self.axes:
                said.append(f"The smallest that was found to fail is {smallest.shapes}")
            verdict = replace(verdict, symptom=". ".join(filter(None, said)))
        self.found.calls.append(verdict)
        return not verdict.is_culprit

    def _smallest(self, trial: Trial) -> Case:
        case = trial.case
        for axis in sorted(self.axes, key=lambda axis: -size_of(trial.case, axis)):
            for size in (size for size in _SHRUNK_SIZES if size < size_of(case, axis)):
                with suppress(Invalid, Unsupported):
                    smaller = resized(case, axis, size)
                    if smaller and self.check.judge(trial.change(smaller)).is_culprit:
                        case = smaller
                        break
        return case

    def _halved(self) -> Case:
        """Halving keeps a power of two, which many kernels need."""
        case, axes = replace(self.example, layouts={}), list[Axis](self.axes)
        while axes and case.elements > _SMALL:
            axis = max(axes, key=lambda axis: size_of(case, axis))
            smaller = (
                resized(case, axis, size_of(case, axis) // 2) if size_of(case, axis) > 3 else None
            )
            if smaller and self._is_valid(smaller) and self._is_supported(smaller):
                case = smaller
            else:
                axes.remove(axis)
        return case

    def _is_valid(self, case: Case) -> bool:
        with suppress(Invalid):
            return bool(self.check.truth(case))
        return False

    def _is_supported(self, case: Case) -> bool:
        with suppress(Unsupported):
            return bool(self.check.run(case))
        return False

    def _ignores_shift(self, case: Case, path: str) -> bool:
        with suppress(Invalid):
            shifted = case.changed(path, lambda tensor: tensor + 1)
            one, other = (self.check.truth(c).results["forward", "output"] for c in (case, shifted))
            return bool((one - other).double().norm() <= 0.05 * one.double().norm())
        return False


_NO_BACKWARD = ("NotImplemented", "autograd formula", "requires grad", "not implemented")
