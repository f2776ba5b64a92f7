"""Finds the faults that lie between module calls, which no replay of a single call shows."""

import math

from torch import Tensor

from torchrig.checks import tensor_error
from torchrig.features.accuracy.diagnosis import OVERFLOW
from torchrig.features.accuracy.judge.passes import PrecisionPass
from torchrig.features.accuracy.record.run import Key
from torchrig.features.accuracy.replay.case import GRADIENT
from torchrig.features.accuracy.replay.pairing import descendants
from torchrig.models.tensor_values import elements


def output_differs(judged: PrecisionPass, output: dict[str, Tensor]) -> bool:
    """Whether `output` differs from the output of the candidate's recorded run."""

    def finite(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {path: elements(t).double().nan_to_num(0, 0, 0) for path, t in tensors.items()}

    recorded = finite(judged.run.output)
    if not recorded:
        return False
    return tensor_error.worst_error(finite(output), recorded) > tensor_error.tolerance(judged.dtype)


def find_harmful_overwrites(judged: PrecisionPass) -> None:
    """Blame a module that overwrites its input in place, if the model reads that input again."""
    suspects: dict[str, tuple[Key, str]] = {}
    for key, call in judged.calls.items():
        theirs = judged.run.calls.get(key)
        extra = (
            [path for path in theirs.overwrites if path not in call.overwrites] if theirs else []
        )
        if extra and key[0] not in judged.pairing.unmatched:
            suspects.setdefault(key[0], (key, extra[0]))
    for name, (key, path) in judged.peers.union(suspects).items():
        if judged.culprits(descendants(judged.calls, key)):
            continue
        if any(judged.peers.gather(output_differs(judged, judged.run.unrecorded(shielded=name)))):
            reason = "is overwritten in place, and the model reads it again later"
            judged.mark_faulty(key, direction="forward", tensor=path, reason=reason)


def find_lost_gradients(judged: PrecisionPass) -> None:
    """Blame a module whose reentrant checkpoint leaves its weights without gradients.

    That happens when none of its inputs needs a gradient. In a recorded run all inputs do, so this
    takes another run.
    """
    calls = judged.run.calls
    untracked = [
        (key, child)
        for key, call in calls.items()
        for child in call.children
        if key in judged.calls and child in judged.calls
        if call.tracks_gradients and judged.calls[child].tracks_gradients
        if not calls[child].tracks_gradients
    ]
    if not any(judged.peers.gather(bool(untracked))):
        return
    lost = judged.gradients().keys() - judged.run.trained_parameters(judged.reference.loss)
    for parent, (child, _) in untracked:
        if names := sorted(lost & judged.side.model.state_within(child)):
            reason = f"is missing, since {child} runs with no autograd graph"
            judged.mark_faulty(
                parent, direction="backward", tensor=GRADIENT + names[0], reason=reason
            )


def find_unexplained_nan(judged: PrecisionPass) -> None:
    """Blame the call where overflow or NaN first appears, if no call has been blamed yet.

    Errors that are each small can add up to an overflow, and the loss scale can cause one.
    """
    row = next((row for row in judged.comparer.rows if math.isnan(row.maximum)), None)
    if row is None or judged.culprits(judged.verdicts):
        return
    key = (row.name, row.call) if "output" in row.kind else judged.owner(row.tensor)
    if any(elements(kept.values()).isnan().any() for kept in judged.calls[key].inputs.values()):
        return  # it was handed NaN, in the reference too
    if "gradient" in row.kind:
        judged.mark_faulty(
            key, verdict=OVERFLOW, direction="backward", tensor=GRADIENT + row.tensor
        )
    else:
        judged.mark_faulty(key, verdict=OVERFLOW, direction="forward", tensor=row.tensor)
