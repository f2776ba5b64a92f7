"""Finds the first operator at fault within a culprit, and the user's line that calls it.

The culprit is replayed on the candidate and in float64, and the result of every operator is kept.
The two lists are then compared in order, by the same rule as a module's results.
"""

import inspect
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from torchrig.core.locations import PACKAGE
from torchrig.features.accuracy.diagnosis import Verdict
from torchrig.features.accuracy.judge.calibration import Gap, calibrate, measure_gap
from torchrig.features.accuracy.judge.jitter import measure_spreads
from torchrig.features.accuracy.replay.case import ReplayCase, Results
from torchrig.features.accuracy.replay.rounding import Jitter
from torchrig.features.accuracy.replay.runner import replay_in_float64, replay_on_candidate
from torchrig.models.operator_recorder import OperatorCall, OperatorRecorder
from torchrig.torch_internals.dispatch import without_modes

# These operators change no value, and which of them run depends on dtypes and strides.
_SKIPPED = ("alias", "clone", "copy", "detach", "lift_fresh", "local_scalar_dense", "to_copy")
_LIBRARY_FOLDERS = (f"{Path(torch.__file__).parent}/", f"{PACKAGE}/")
_REPLAY_FILE = inspect.getfile(replay_on_candidate)
# If more operators than this differ, the candidate is another implementation, and none is named.
_LONGEST_EDIT = 3


@dataclass(frozen=True)
class _Operation:
    name: str
    source: str
    results: list[Tensor]


class _OperatorLog:
    """Keeps the results of the operators of one direction, forward or backward."""

    def __init__(self, direction: str) -> None:
        self.operations: list[_Operation] = []
        self._is_backward = direction == "backward"
        self._sources: dict[int | None, str] = {}  # the user's line that made each autograd node

    def recorder(self) -> OperatorRecorder:
        return OperatorRecorder(self._add)

    def results(self) -> Results:
        """Each result, keyed by the operator's place in the log and by the result's own place."""
        results = {}
        for index, operation in enumerate(self.operations):
            for position, tensor in enumerate(operation.results):
                results[str(index), str(position)] = tensor
        return results

    def _add(self, call: OperatorCall) -> None:
        # An operator that backward runs with no line of the user's gets that of its forward call.
        source = _users_line()
        if not call.in_backward:
            self._sources.setdefault(call.forward_node, source)
        elif not source:
            source = self._sources.get(call.backward_node, "")

        is_skipped = call.name in _SKIPPED or "empty" in call.name or not call.outputs
        if is_skipped or call.in_backward != self._is_backward:
            return
        # A backward operator gives several gradients, such as those of input, weight and bias.
        # What a forward operator returns after its output is only meant for its backward.
        most_kept = 3 if self._is_backward else 1
        outputs = call.outputs[:most_kept]
        with without_modes():
            copies = [tensor.detach().to("cpu", copy=True) for tensor in outputs]
        self.operations.append(_Operation(call.name.removeprefix("unsafe_"), source, copies))


def locate(verdict: Verdict, case: ReplayCase, dtype: torch.dtype) -> Verdict:
    """Add the first wrong operator to `verdict`, if both sides run nearly the same operators."""
    candidate = _OperatorLog(verdict.direction)
    replay_on_candidate(case, watcher=candidate.recorder())

    def log_reference(jitter: Jitter | None = None) -> _OperatorLog:
        log = _OperatorLog(verdict.direction)
        replay_in_float64(case, jitter, watcher=log.recorder())
        return log

    reference = log_reference()
    truth = reference.results()
    gaps = [
        measure_gap(key, actual, truth[key], dtype)
        for key, actual in candidate.results().items()
        if key in truth
    ]
    doubtful = [gap for gap in gaps if gap.is_fault and not gap.trouble]
    doubtful_truth = {gap.key: truth[gap.key] for gap in doubtful}
    spreads = measure_spreads(lambda jitter: log_reference(jitter).results(), doubtful_truth, dtype)
    calibrate(doubtful, spreads)
    return _name_operator(verdict, gaps, candidate.operations, reference.operations)


def _name_operator(
    verdict: Verdict, gaps: list[Gap], candidate: list[_Operation], reference: list[_Operation]
) -> Verdict:
    """Add to `verdict` the candidate's first operator whose result is wrong.

    If no result is wrong, that is the first operator beyond the end of the reference's list. The
    verdict is unchanged if there is none, or if the two lists are too different.
    """
    wrong_keys = [gap.key for gap in gaps if gap.is_fault]  # as in `_OperatorLog.results`
    wrong_indices = [int(place_in_log) for place_in_log, _ in wrong_keys]
    index = min(wrong_indices, default=len(reference))
    if index >= len(candidate):
        return verdict

    culprit = candidate[index]
    same_operators_so_far = _names(candidate[: index + 1]) == _names(reference[: index + 1])
    if same_operators_so_far:
        return replace(verdict, operator=f"aten.{culprit.name}", source=culprit.source)
    if _is_small_edit(_names(candidate[index:]), _names(reference[index:])):
        place = f", at {culprit.source}" if culprit.source else ""
        symptom = f"its operators first depart from the reference's with aten.{culprit.name}{place}"
        return replace(verdict, symptom=symptom, source=culprit.source)
    return verdict


def _names(operations: list[_Operation]) -> list[str]:
    return [operation.name for operation in operations]


def _is_small_edit(one: list[str], other: list[str]) -> bool:
    """Whether only a few names are left of both lists, once their common ending is removed."""
    while one and other and one[-1] == other[-1]:
        one = one[:-1]
        other = other[:-1]
    return max(len(one), len(other)) <= _LONGEST_EDIT


def _users_line() -> str:
    """FILE:LINE of the innermost frame of the replay that is neither torch's nor torchrig's."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename != _REPLAY_FILE:
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARY_FOLDERS):
            path = Path(file)
            if path.is_relative_to(Path.cwd()):
                path = path.relative_to(Path.cwd())
            return f"{path}:{frame.f_lineno}"
        frame = frame.f_back
    return ""
