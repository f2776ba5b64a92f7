"""Decides a job's status when some of its models could not be measured."""

from collections.abc import Mapping

from torchrig.params import BUILTIN_MODELS
from torchrig.worker.context import Context


def skip_unless_measured(ctx: Context, reasons: Mapping[str, str | None]) -> None:
    """Skip the job unless a model that it is about was measured. Raise an alarm for any other.

    A job is about the user's own models, or about the built-in ones if it has no others. `reasons`
    gives each model's name None if it was measured, or else words such as "cannot be split".
    """
    own_models = [name for name in reasons if name not in BUILTIN_MODELS]
    refusals = [f"{name} {reason}" for name, reason in reasons.items() if reason]
    if refusals and all(reasons[name] for name in own_models or reasons):
        ctx.skip("; ".join(refusals) + ".")
    for refusal in refusals:
        ctx.finding(f"{refusal}.", alarm=True)
