"""The names of a script's phases and of its kinds of step."""

from typing import Any

# A run warms up, makes its timed steps, and then makes these further steps that are not timed.
WARM_UP_STEPS = 5
TRACED_STEPS = 2
COUNTED_STEPS = 2  # or more, until each recurring kind of step has been counted

# The phases of a step.
DATA = "data"
FORWARD = "forward"
BACKWARD = "backward"
OPTIMIZER = "optimizer"
REST = "rest"
GRAPH = "graph"  # the replay of a CUDA graph, whose parts cannot be told apart
PHASES = (DATA, FORWARD, BACKWARD, OPTIMIZER, GRAPH, REST)

# The events that may occur in a step. Those in SET_APART are not training, so their time is left
# out of the step's. A step with several events is named after the one that is first in EVENTS.
COMPILATION = "compilation"
EVALUATION = "evaluation"
CHECKPOINT = "checkpoint"
NO_GRADIENTS = "forward without gradients"  # for training, as in a rollout
SKIPPED = "skipped update"
OTHER_OPTIMIZER = "another optimizer"
NEW_EPOCH = "new epoch"
SET_APART = (COMPILATION, EVALUATION, CHECKPOINT)
EVENTS = (*SET_APART, NO_GRADIENTS, SKIPPED, OTHER_OPTIMIZER, NEW_EPOCH)

# The names of a step that has no event, and of one before the timed steps.
ORDINARY = "ordinary"
WARM_UP = "warm-up"

NOTABLE_SHARE = 0.1  # whatever takes this share of a step is worth fixing
Report = dict[str, Any]  # one rank's, as `watcher.py` writes it


def kind_of(step: dict[str, Any]) -> tuple[int, int, bool]:
    """Return what steps must have in common for the FLOPs of one to stand for the others'.

    That is the number of backward passes, the number of other optimizers' updates, and whether the
    model also ran without gradients.
    """
    events = step["events"]
    return step["backward_passes"], events.get(OTHER_OPTIMIZER, 0), NO_GRADIENTS in events
