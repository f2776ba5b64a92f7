"""Says which kind of fault a wrong whole run looks like, given that every call is sound alone."""

import math

from torchrig.features.accuracy.judge.calibration import MISSING, Gap
from torchrig.features.accuracy.judge.passes import PrecisionPass
from torchrig.features.accuracy.replay.case import GRADIENT
from torchrig.features.accuracy.replay.real_run import RunMode

WHOLE_RUN = "the whole run"  # in place of a tensor's name, for a run that raises an error
_SOUND_ALONE = "every call is sound alone"


def describe_symptom(pass_: PrecisionPass, mode: RunMode, faults: list[Gap]) -> str:
    """Return a clause for the verdict, which guesses what caused the `faults` of a run."""
    if mode.second_call:
        return "the first call is right, so it leaves state that spoils the second"
    if not mode.grad_enabled:
        return "it is right with gradients enabled, so it takes another path under no_grad"
    if _is_right_when_recorded(pass_, faults):
        return (
            f"{_SOUND_ALONE}, and so is a run whose inputs need gradients, so it looks like a path"
            " that only the real run takes"
        )
    if all(gap.trouble == MISSING for gap in faults):
        return f"{_SOUND_ALONE}, but no gradient reaches the weight in the whole run"
    if all(_is_used_twice(pass_, gap.tensor.removeprefix(GRADIENT)) for gap in faults):
        return (
            f"{_SOUND_ALONE}, and the weight is tied or used twice, so it looks as if it keeps only"
            " one of its gradients"
        )
    return f"{_SOUND_ALONE}, so it looks like state or memory that one call leaves for another"


def _is_right_when_recorded(pass_: PrecisionPass, faults: list[Gap]) -> bool:
    """Whether each wrong result had less than a third of its error in the recorded run.

    Unlike the real run, the recorded run hooks every module, and its inputs need gradients.
    """
    recorded_errors = {
        row.tensor: row.relative
        for row in pass_.comparer.rows
        if row.kind in ("parameter gradient", "buffer") or (row.name, row.kind) == ("", "output")
    }
    for gap in faults:
        recorded_error = recorded_errors.get(gap.tensor.removeprefix(GRADIENT), math.inf)
        was_right = recorded_error * gap.size < gap.distance / 3
        if not was_right and gap.tensor != WHOLE_RUN:
            return False
    return True


def _is_used_twice(pass_: PrecisionPass, weight: str) -> bool:
    is_tied = len(pass_.side.model.aliases().get(weight, ())) > 1
    module, _, _ = weight.rpartition(".")
    has_second_call = (module, 1) in pass_.calls  # calls are numbered from 0
    return is_tied or has_second_call
