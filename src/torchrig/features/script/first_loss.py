"""Tells whether two commands start from the same loss, as two versions of one training do."""

import math
from collections.abc import Sequence
from statistics import fmean

from torchrig.features.script.steps import ScriptRun
from torchrig.features.script.turns import Measured

# The relative difference that rounding explains, by the dtype of the matmuls.
_ROUNDING = {"tf32": 2e-3, "float16": 2e-3, "bfloat16": 1e-2, "float8": 5e-2}
_FLOAT32_ROUNDING = 1e-5


def of_run(run: ScriptRun) -> float | None:
    """What backward was called on in the first step, summed within a rank and averaged over all."""
    losses = [report["first_loss"] for report in run.reports if report["first_loss"] is not None]
    return fmean(losses) if losses else None


def caveat(
    measured: Measured, baseline: Measured, dtypes: Sequence[str]
) -> tuple[str, bool] | None:
    """A sentence for their ratio, and whether it is an alarm."""
    name = baseline.command.name
    own, theirs = (
        [loss for run in each.runs if (loss := of_run(run)) is not None]
        for each in (measured, baseline)
    )
    if not (own and theirs):
        return f"its first loss was not compared with that of {name}, since one was not seen", False
    rounding = max((_ROUNDING.get(dtype, 0) for dtype in dtypes), default=0) or _FLOAT32_ROUNDING
    allowed = rounding * max(map(abs, own + theirs))
    spread = max(max(losses) - min(losses) for losses in (own, theirs))
    difference = abs(fmean(own) - fmean(theirs))
    if not math.isfinite(difference) or difference > allowed + 2 * spread:
        return (
            f"its first loss ({fmean(own):.6g}) and that of {name} ({fmean(theirs):.6g}) differ by "
            "more than rounding, so the two may not train the same thing"
        ), True
    if spread > allowed:
        return (
            f"its first loss cannot be compared with that of {name}, since it changes from run "
            "to run for want of a seed"
        ), False
    return None
