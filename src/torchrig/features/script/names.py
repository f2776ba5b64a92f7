"""The phases of a script's step, and the events that set a step apart from the ordinary ones."""

DATA, FORWARD, BACKWARD, OPTIMIZER, REST = "data", "forward", "backward", "optimizer", "rest"
PHASES = (DATA, FORWARD, BACKWARD, OPTIMIZER, REST)

COMPILATION, EVALUATION, CHECKPOINT = "compilation", "evaluation", "checkpoint"
SKIPPED, OTHER_OPTIMIZER, NEW_EPOCH = "skipped update", "another optimizer", "new epoch"
# A step that holds several is named after the first.
EVENTS = (COMPILATION, EVALUATION, CHECKPOINT, SKIPPED, OTHER_OPTIMIZER, NEW_EPOCH)
ORDINARY, WARM_UP = "ordinary", "warm-up"

WARM_UP_STEPS, TRACED_STEPS, COUNTED_STEPS = 5, 2, 2
