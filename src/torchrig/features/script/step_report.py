"""Runs inside the script: turns the logs of its steps into JSON data for the rank's report."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torchrig.features.script.passes import ForwardPass
from torchrig.features.script.step_log import StepLog
from torchrig.features.script.steps import CHECKPOINT, EVALUATION, NO_GRADIENTS


def describe_steps(logs: Sequence[StepLog]) -> list[dict[str, Any]]:
    """Describe each step. The device must have finished them."""
    evaluations = _find_evaluations(logs)
    # What a script writes in every step is a log of its training, and no checkpoint.
    saves_checkpoints = not all(log.checkpoint_stretches() for log in logs)

    steps = []
    for log in logs:
        evaluating = log.evaluation_stretches(evaluations)
        saving = log.checkpoint_stretches() if saves_checkpoints else set()
        events = log.events.copy()
        events[EVALUATION] = bool(evaluating)
        events[CHECKPOINT] = bool(saving)
        events[NO_GRADIENTS] = bool(log.forward_passes - evaluations)
        steps.append(
            {
                "seconds": log.seconds(),  # by phase
                "apart_s": log.seconds(evaluating | saving),  # the part that was not training
                "events": +events,  # the plus drops the counts of zero
                "backward_passes": log.backward_passes,
                # After an evaluation, the logged shapes may be those of its inputs.
                "shapes": [] if evaluating else log.shapes,
                "fetches": len(log.batch_sizes),
                "workers": log.workers,
            }
        )
    return steps


def _find_evaluations(logs: Sequence[StepLog]) -> set[ForwardPass]:
    """Return the forward passes that are evaluations, among all that had no backward.

    The others, such as rollouts, are training. A pass's `source` is its module and its mode.
    """
    steps_by_source: Counter[Any] = Counter()
    for log in logs:
        steps_by_source.update({forward_pass.source for forward_pass in log.forward_passes})

    evaluations = set()
    for log in logs:
        for forward_pass in log.forward_passes:
            # The first step may lack a pass that every later one has, such as one after the update.
            is_in_every_step = steps_by_source[forward_pass.source] >= len(logs) - 1
            if forward_pass.is_evaluation(is_in_every_step=is_in_every_step):
                evaluations.add(forward_pass)
    return evaluations
