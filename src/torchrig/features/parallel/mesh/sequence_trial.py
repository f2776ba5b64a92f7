"""Finds by trial how much of a model can work on split tokens.

The first trial keeps the tokens split all the way through the loss. Each time that a trial step
differs from the unsplit model's, the plan is narrowed, until only attention is split.
"""

import torch

from torchrig.checks.step import StepReference
from torchrig.features.parallel.context import sequence
from torchrig.features.parallel.context.sequence import SequencePlan
from torchrig.features.parallel.graph import CannotSplit
from torchrig.features.parallel.mesh.groups import Groups
from torchrig.features.parallel.mesh.strategy import MeshPlan, MeshSplit, MeshStep
from torchrig.models.workload import Workload
from torchrig.models.zero_weights import zeros_perturbed
from torchrig.worker.context import Context

_SCOPE_NOTES = {
    sequence.BLOCKS: "its loss is no plain cross-entropy of each token's logits, so its tokens are "
    "gathered after its last block, and every rank runs the rest on all of them",
    sequence.ATTENTION_ALONE: "its blocks give wrong results on a part of the sequence, so only "
    "attention is split, and every rank runs the rest on all the tokens",
}
_GATHERED_KEYS = (
    "the ring takes no mask and only some kernels, so its keys and values are all-gathered"
)


def plan_sequence(ctx: Context, work: Workload, groups: Groups, method: str) -> SequencePlan:
    """Return the plan that splits the most of the model, and still matches the unsplit model.

    If a part of the model has to work on all the tokens, the record gets a finding that says so.
    """
    is_half = work.dtype.itemsize <= 2
    trial = work.copy(ctx.device, torch.float32 if is_half else None)
    context_groups = groups.context_alone()

    with zeros_perturbed(trial.module):
        plan = sequence.survey(trial.copy(), method)
        reference = StepReference(trial, ctx.device, steps=0)
        while plan.scope != sequence.ATTENTION_ALONE:
            if all(ctx.gather(_step_matches(reference, plan, context_groups))):
                break
            plan = sequence.narrower(plan)
        split = MeshSplit(trial, MeshPlan(sequence=plan), context_groups, ctx.device)
        split.backward()  # raises CannotSplit if not even attention can be split

    if plan.scope in _SCOPE_NOTES:
        ctx.finding(f"{work.name}: {_SCOPE_NOTES[plan.scope]}.")
    if split.sequence and split.sequence.attention.gathers_keys:
        ctx.finding(f"{work.name}: {_GATHERED_KEYS}.")
    return plan


def _step_matches(reference: StepReference, plan: SequencePlan, groups: Groups) -> bool:
    try:
        split = MeshSplit(reference.work, MeshPlan(sequence=plan), groups, reference.device)
        comparisons = reference.check(MeshStep(split))
    except (CannotSplit, RuntimeError, ValueError, TypeError, IndexError, AssertionError):
        # The ranks have equal shapes, so code that cannot take a part of the tokens raises on all.
        return False
    return all(comparison.error <= comparison.tolerance for comparison in comparisons)
