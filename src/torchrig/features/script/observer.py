"""The sandbox's entry point for a command that is timed.

Every Python process of the command imports this module, so it must stay light. Only a process that
trains imports the watcher.
"""

from torchrig.core.record import OUT_OF_MEMORY
from torchrig.features.profiler import snapshots
from torchrig.features.script.training_start import before_training
from torchrig.sandbox import inside
from torchrig.torch_internals import cuda


def install(steps: int, counts_work: bool) -> None:
    """Arrange to time `steps` steps, once this process begins to train.

    With `counts_work`, further steps are traced and their FLOPs counted, and the memory history of
    the first steps is recorded.
    """

    def watch_steps() -> None:
        from torchrig.features.script.watcher import Watcher

        Watcher(steps, counts_work).install()

    def watch_memory() -> None:
        snapshots.save_when_out_of_memory(lambda: inside.snapshot(OUT_OF_MEMORY))
        if counts_work:
            snapshots.start_history()

    cuda.once_started(watch_memory)
    before_training(watch_steps)
