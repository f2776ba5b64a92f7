"""Decides a job's status when some of its models could not be measured."""

from collections.abc import Mapping

from torchrig.params import BUILTIN_MODELS
from torchrig.worker.context import Context


def skip_unless_measured(ctx: Context, reasons: Mapping[str, str | None]) -> None:
    """Skip the job if none of its subjects was measured, or else flag each unmeasured model.

    The subjects are the user's own models, or the built-in ones if the job has no others. `reasons`
    maps each model's name to None if it was measured, or else to words such as "cannot be split".
    """
    own_models = [name for name in reasons if name not in BUILTIN_MODELS]
    subjects = own_models or list(reasons)
    has_measured_a_subject = any(not reasons[name] for name in subjects)
    refusals = [f"{name} {reason}" for name, reason in reasons.items() if reason]
    if refusals and not has_measured_a_subject:
        ctx.skip("; ".join(refusals) + ".")
    for refusal in refusals:
        ctx.finding(f"{refusal}.", alarm=True)
