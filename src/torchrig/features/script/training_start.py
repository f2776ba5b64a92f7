"""Runs inside the script: notices that a process is about to train.

Every Python process of a command imports this module, so it must stay light. A launcher and a
loader's worker never train, and so never import the hooks.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from torchrig.torch_internals import autograd

_has_optimizer = False


def has_optimizer() -> bool:
    """Whether this process has made a torch.optim.Optimizer since `before_training` was called."""
    return _has_optimizer


def before_training(callback: Callable[[], None]) -> None:
    """Run `callback` once, just before this process's first optimizer or first backward pass."""
    has_run = False

    def run_once() -> None:
        nonlocal has_run
        if not has_run:
            has_run = True
            stop_awaiting_backward()
            callback()

    stop_awaiting_backward = autograd.before_next_backward(run_once)
    initialize = Optimizer.__init__

    @functools.wraps(initialize)
    def note_and_initialize(*args: Any, **kwargs: Any) -> None:
        global _has_optimizer
        _has_optimizer = True
        run_once()
        initialize(*args, **kwargs)

    Optimizer.__init__ = note_and_initialize  # type: ignore[method-assign]
