"""Finds the faults that lie between module calls, which no replay of a single call shows.

`pass_` holds the reference's and the candidate's recorded runs in one precision, and each call's
verdict (see passes.py). The `find_` functions change those verdicts.
"""

import math

from torch import Tensor

from torchrig.checks import tensor_error
from torchrig.features.accuracy.diagnosis import OVERFLOW
from torchrig.features.accuracy.judge.passes import PrecisionPass
from torchrig.features.accuracy.record.run import Key
from torchrig.features.accuracy.replay.case import GRADIENT
from torchrig.features.accuracy.replay.pairing import descendants
from torchrig.models.tensor_values import elements


def output_differs(pass_: PrecisionPass, output: dict[str, Tensor]) -> bool:
    """Whether `output` differs from the output of the candidate's recorded run."""
    if not pass_.run.output:
        return False
    error = tensor_error.worst_error(_finite_values(output), _finite_values(pass_.run.output))
    return error > tensor_error.tolerance(pass_.dtype)


def _finite_values(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {
        path: elements(tensor).double().nan_to_num(nan=0, posinf=0, neginf=0)
        for path, tensor in tensors.items()
    }


def find_harmful_overwrites(pass_: PrecisionPass) -> None:
    """Blame a module that overwrites its input in place, if the model reads that input again.

    The model reads it again if its output changes when the module is given a copy instead.
    """
    suspects: dict[str, tuple[Key, str]] = {}  # by module: its first such call, and the input
    for key, reference_call in pass_.calls.items():
        name, _ = key
        if key not in pass_.run.calls or name in pass_.pairing.unmatched:
            continue
        for path in pass_.run.calls[key].overwrites:
            if path not in reference_call.overwrites:
                suspects.setdefault(name, (key, path))

    for name, (key, path) in pass_.peers.union(suspects).items():
        if pass_.culprits(descendants(pass_.calls, key)):  # a module within it is blamed already
            continue
        output_with_copy = pass_.run.unrecorded(shielded=name)
        if pass_.on_any_rank(output_differs(pass_, output_with_copy)):
            reason = "is overwritten in place, and the model reads it again later"
            pass_.mark_faulty(key, direction="forward", tensor=path, reason=reason)


def find_lost_gradients(pass_: PrecisionPass) -> None:
    """Blame a module whose reentrant checkpoint leaves its weights without gradients.

    That happens when none of its inputs needs a gradient. In a recorded run all inputs do, so this
    takes another run.
    """
    untracked = _untracked_children(pass_)
    if not pass_.on_any_rank(bool(untracked)):
        return
    expected_gradients = pass_.gradients().keys()
    lost = expected_gradients - pass_.run.trained_parameters(pass_.reference.loss)
    for parent, child in untracked:
        lost_in_child = lost & pass_.side.model.state_within(child)
        if lost_in_child:
            pass_.mark_faulty(
                parent,
                direction="backward",
                tensor=GRADIENT + min(lost_in_child),
                reason=f"is missing, since {child} runs with no autograd graph",
            )


def _untracked_children(pass_: PrecisionPass) -> list[tuple[Key, str]]:
    """Each call that turns autograd off for a child only in the candidate, and the child's name."""
    reference_calls = pass_.calls
    candidate_calls = pass_.run.calls
    untracked = []
    for parent, call in candidate_calls.items():
        if parent not in reference_calls or not call.tracks_gradients:
            continue
        for child in call.children:
            should_track = child in reference_calls and reference_calls[child].tracks_gradients
            if should_track and not candidate_calls[child].tracks_gradients:
                child_name, _ = child
                untracked.append((parent, child_name))
    return untracked


def find_unexplained_nan(pass_: PrecisionPass) -> None:
    """Blame the call where overflow or NaN first appears, if no call has been blamed yet.

    Errors that are each small can add up to an overflow, and the loss scale can cause one.
    """
    # The rows of the end-to-end table are in the order of execution.
    row = next((row for row in pass_.comparer.rows if math.isnan(row.maximum)), None)
    if row is None or pass_.has_culprit:
        return
    key = (row.name, row.call) if "output" in row.kind else pass_.owner_of(row.tensor)
    inputs = pass_.calls[key].inputs.values()
    if any(elements(stored.values()).isnan().any() for stored in inputs):
        return  # it was handed NaN, in the reference too

    if "gradient" in row.kind:
        pass_.mark_faulty(key, verdict=OVERFLOW, direction="backward", tensor=GRADIENT + row.tensor)
    else:
        pass_.mark_faulty(key, verdict=OVERFLOW, direction="forward", tensor=row.tensor)
