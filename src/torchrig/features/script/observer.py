"""The sandbox's entry point for a command that is timed.

Every Python process of the command imports this module, so it must stay light. Only a process that
makes an optimizer imports the watcher.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from torchrig.core.record import OUT_OF_MEMORY
from torchrig.features.profiler import snapshots
from torchrig.sandbox import inside
from torchrig.torch_internals import cuda_memory


def install(steps: int, counts_work: bool) -> None:
    def watch_steps() -> None:
        from torchrig.features.script.watcher import Watcher

        Watcher(steps, counts_work).install()

    def watch_memory() -> None:
        if snapshots.can_record():
            snapshots.save_when_out_of_memory(lambda: inside.snapshot(OUT_OF_MEMORY))
            if counts_work:
                snapshots.start_history()

    cuda_memory.once_cuda_starts(watch_memory)
    before_first_optimizer(watch_steps)


def before_first_optimizer(callback: Callable[[], None]) -> None:
    """Run `callback` once, just before this process makes its first optimizer."""
    initialize = Optimizer.__init__
    has_run = False

    @functools.wraps(initialize)
    def run_callback_and_initialize(*args: Any, **kwargs: Any) -> None:
        nonlocal has_run
        if not has_run:
            has_run = True
            callback()
        initialize(*args, **kwargs)

    Optimizer.__init__ = run_callback_and_initialize  # type: ignore[method-assign]
