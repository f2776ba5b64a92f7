"""Finds the first operator at fault within a culprit, and the user's line that calls it."""

import inspect
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from torchrig.core.locations import PACKAGE
from torchrig.features.accuracy.diagnosis import Verdict
from torchrig.features.accuracy.judge.calibration import TRIALS, jitter, measure_gap
from torchrig.features.accuracy.replay.case import ReplayCase
from torchrig.models.operator_recorder import OperatorCall, OperatorRecorder
from torchrig.torch_internals.dispatch import without_modes

# These change no value, and which of them run depends on dtypes and strides.
_SKIPPED = ("alias", "clone", "copy", "detach", "lift_fresh", "local_scalar_dense", "to_copy")
_LIBRARY_FOLDERS = (str(Path(torch.__file__).parent), str(PACKAGE))
_REPLAY_FILE = inspect.getfile(ReplayCase)
# If more operators than this differ, the candidate is another implementation, and none is named.
_LONGEST_EDIT = 3


@dataclass(frozen=True)
class _Operation:
    name: str
    source: str
    results: list[Tensor]


class _OperatorResults:
    """Keeps the results of the operators of one direction, forward or backward."""

    def __init__(self, backward: bool) -> None:
        self.operations: list[_Operation] = []
        self._backward = backward
        self._sources: dict[int | None, str] = {}  # the user's line that made each autograd node

    def recording(self) -> OperatorRecorder:
        return OperatorRecorder(self._add)

    def _add(self, call: OperatorCall) -> None:
        source, name, tensors = _users_line(), call.name, call.outputs
        if not call.in_backward:
            self._sources.setdefault(call.forward_node, source)
        elif not source:
            source = self._sources.get(call.backward_node, "")
        is_skipped = name in _SKIPPED or "empty" in name or not tensors
        if call.in_backward == self._backward and not is_skipped:
            # What a forward operator returns after its output is only meant for its backward.
            results = tensors[: 3 if self._backward else 1]
            with without_modes():
                kept = [tensor.detach().to("cpu", copy=True) for tensor in results]
            self.operations.append(_Operation(name.removeprefix("unsafe_"), source, kept))


def locate(verdict: Verdict, case: ReplayCase, dtype: torch.dtype) -> Verdict:
    """Add the first wrong operator to `verdict`, if both sides run nearly the same operators."""
    backward = verdict.direction == "backward"
    candidate, reference = _OperatorResults(backward), _OperatorResults(backward)
    case.on_candidate(candidate.recording())
    case.in_float64(watcher=reference.recording())
    theirs, ours = candidate.operations, reference.operations
    responses = _responses(case, dtype, ours, backward)
    index = 0
    while index < min(len(theirs), len(ours)):
        if not _agree(theirs[index], ours[index], responses[index], dtype):
            break
        index += 1
    if index == len(theirs):
        return verdict
    culprit = theirs[index]
    if _names(theirs[: index + 1]) == _names(ours[: index + 1]):
        return replace(verdict, operator=f"aten.{culprit.name}", source=culprit.source)
    if _is_small_edit(_names(theirs[index:]), _names(ours[index:])):
        place = f", at {culprit.source}" if culprit.source else ""
        symptom = f"its operators first depart from the reference's with aten.{culprit.name}{place}"
        return replace(verdict, symptom=symptom, source=culprit.source)
    return verdict


def _responses(
    case: ReplayCase, dtype: torch.dtype, truth: list[_Operation], backward: bool
) -> list[list[float]]:
    """How far rounding-size jitter moves each result of each operator."""
    responses = [[0.0] * len(operation.results) for operation in truth]
    for trial in range(TRIALS):
        moved = _OperatorResults(backward)
        try:
            case.in_float64(jitter(case, dtype, trial), moved.recording())
        except (RuntimeError, IndexError):
            continue
        for one, other, largest in zip(moved.operations, truth, responses, strict=False):
            for at, pair in enumerate(zip(one.results, other.results, strict=False)):
                largest[at] = max(largest[at], measure_gap(("", ""), *pair, dtype).distance)
    return responses


def _agree(
    actual: _Operation, truth: _Operation, responses: list[float], dtype: torch.dtype
) -> bool:
    for one, other, response in zip(actual.results, truth.results, responses, strict=False):
        gap = measure_gap(("", ""), one, other, dtype)
        gap.explained += 0 if gap.trouble else response
        if gap.is_fault:
            return False
    return True


def _names(operations: list[_Operation]) -> list[str]:
    return [operation.name for operation in operations]


def _is_small_edit(one: list[str], other: list[str]) -> bool:
    while one and other and one[-1] == other[-1]:
        one, other = one[:-1], other[:-1]
    return max(len(one), len(other)) <= _LONGEST_EDIT


def _users_line() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename != _REPLAY_FILE:
        file = frame.f_code.co_filename
        if not file.startswith(tuple(f"{folder}/" for folder in _LIBRARY_FOLDERS)):
            path = Path(file)
            if path.is_relative_to(Path.cwd()):
                path = path.relative_to(Path.cwd())
            return f"{path}:{frame.f_lineno}"
        frame = frame.f_back
    return ""
