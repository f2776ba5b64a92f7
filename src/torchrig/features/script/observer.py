"""The sandbox's entry point. Only a process that makes an optimizer pays for the watcher."""

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from torchrig.core.record import OUT_OF_MEMORY
from torchrig.features.profiler import snapshots
from torchrig.sandbox import inside
from torchrig.torch_internals import cuda_memory


def install(steps: int, counts_work: bool) -> None:
    def start() -> None:
        from torchrig.features.script.watcher import Watcher

        Watcher(steps, counts_work).install()

    def watch_memory() -> None:
        if snapshots.are_possible():
            snapshots.save_when_out_of_memory(lambda: inside.snapshot(OUT_OF_MEMORY))
            if counts_work:
                snapshots.start_history()

    cuda_memory.once_cuda_starts(watch_memory)
    with_first_optimizer(start)


def with_first_optimizer(start: Callable[[], None]) -> None:
    initialize, waiting = Optimizer.__init__, [start]

    @functools.wraps(initialize)
    def watching(*args: Any, **kwargs: Any) -> None:
        if waiting:
            waiting.pop()()
        initialize(*args, **kwargs)

    Optimizer.__init__ = watching  # type: ignore[method-assign]
