"""Tells whether two commands start from the same loss, as two versions of one training do."""

import math
from collections.abc import Sequence
from statistics import fmean

from torchrig.features.script.advice import Advice
from torchrig.features.script.rounds import MeasuredCommand
from torchrig.features.script.script_run import ScriptRun

# The relative difference that rounding explains, by the dtype of the matmuls.
_ROUNDING = {"tf32": 2e-3, "float16": 2e-3, "bfloat16": 1e-2, "float8": 5e-2}
_FLOAT32_ROUNDING = 1e-5


def first_loss(run: ScriptRun) -> float | None:
    """Return what backward was called on in the first step, as the mean over the ranks.

    A rank's loss is the sum over its micro-batches.
    """
    losses = [report["first_loss"] for report in run.reports if report["first_loss"] is not None]
    return fmean(losses) if losses else None


def loss_rounding(dtypes: Sequence[str]) -> float:
    """Return the relative difference of two losses that matmuls in these dtypes explain."""
    roundings = [_ROUNDING.get(dtype, _FLOAT32_ROUNDING) for dtype in dtypes]
    return max(roundings, default=_FLOAT32_ROUNDING)


def compare_first_losses(
    measured: MeasuredCommand, baseline: MeasuredCommand, dtypes: Sequence[str]
) -> Advice | None:
    """Return a caveat for the ratio of two commands' times, unless their first losses agree."""
    name = baseline.command.name
    losses = _first_losses(measured)
    baseline_losses = _first_losses(baseline)
    if not losses or not baseline_losses:
        text = f"its first loss was not compared with that of {name}, since one was not seen"
        return Advice(text, is_alarm=False)

    tolerance = loss_rounding(dtypes) * max(map(abs, losses + baseline_losses))
    # The spread is how much one command's first loss changes between its own runs.
    spread = max(max(losses) - min(losses), max(baseline_losses) - min(baseline_losses))
    difference = abs(fmean(losses) - fmean(baseline_losses))

    if not math.isfinite(difference) or difference > tolerance + 2 * spread:
        text = (
            f"its first loss ({fmean(losses):.6g}) and that of {name}"
            f" ({fmean(baseline_losses):.6g}) differ by more than rounding, so the two may not"
            " train the same thing"
        )
        return Advice(text, is_alarm=True)
    if spread > tolerance:
        text = (
            f"its first loss cannot be compared with that of {name}, since it changes from run "
            "to run for want of a seed"
        )
        return Advice(text, is_alarm=False)
    return None


def _first_losses(measured: MeasuredCommand) -> list[float]:
    losses = [first_loss(run) for run in measured.runs]
    return [loss for loss in losses if loss is not None]
