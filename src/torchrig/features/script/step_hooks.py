"""Runs inside the script: cuts its training into steps, through torch's own hooks.

A step ends with a step of the first optimizer. Every rank counts the same steps, so the ranks need
not communicate.
"""

import functools
import os
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torchrig.features.script.names import (
    CHECKPOINT,
    COMPILATION,
    EVALUATION,
    OPTIMIZER,
    OTHER_OPTIMIZER,
    REST,
    SKIPPED,
)
from torchrig.features.script.phases import PhaseTracker, StepLog
from torchrig.sandbox import inside, saves
from torchrig.torch_internals import dynamo

_MOST_OTHER_STEPS = 16  # of another optimizer in a row; after that the first one is out of use


class StepHooks:
    def __init__(self) -> None:
        self.phases, self.device = PhaseTracker(), torch.device("cpu")
        self.logs: list[StepLog] = []
        self._first: Optimizer | None = None
        self._others: Counter[int] = Counter()
        self._unscaled_loss: Tensor | None = None
        self._depth, self._compiled = 0, dynamo.compiled_frames()
        self._counter = inside.step_counter()

    def step_ends(self) -> None:
        """Called between two steps, outside the time of both."""
        raise NotImplementedError

    def install(self) -> None:
        self.phases.install()
        self.phases.on_backward = self._keep_loss
        self.phases.start_step()
        register_optimizer_step_pre_hook(torch.compiler.disable(self._update_starts))
        register_optimizer_step_post_hook(torch.compiler.disable(self._update_ends))
        scaler: Any = torch.amp.GradScaler
        scaler.step, scaler.scale = self._noting_skips(scaler.step), self._unscaled(scaler.scale)
        torch.nn.Module.eval = self._noting_evaluation(torch.nn.Module.eval)  # type: ignore[method-assign]
        saves.on_save(lambda: self._note(CHECKPOINT))
        # A DataLoader's forked worker must not record events on its parent's GPU.
        os.register_at_fork(after_in_child=lambda: setattr(self.phases, "thread", None))

    def _note(self, event: str) -> None:
        if self.phases.is_own_thread:
            self.phases.step.events[event] += 1

    def _update_starts(self, _: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._first is None and self.phases.thread is not None:
            self.phases.thread = threading.get_ident()
        if not self.phases.is_own_thread:
            return None
        self._depth += 1
        if self._depth > 1:  # an optimizer that wraps another, or calls its base class
            return None
        self.phases.enter(OPTIMIZER)
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._outside_optimizer(kwargs["closure"])}
        if args[1:] and callable(args[1]):
            return (args[0], self._outside_optimizer(args[1]), *args[2:]), kwargs
        return None

    def _outside_optimizer(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Lightning and L-BFGS run forward and backward within the optimizer's step."""

        def call() -> Any:
            with self.phases.within(REST):
                return closure()

        return call

    def _update_ends(self, optimizer: Optimizer, *_: Any) -> None:
        if not self.phases.is_own_thread:
            return
        self._depth -= 1
        if self._depth == 0:
            self.phases.leave()
            self._updated(optimizer)

    def _noting_skips(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def noting(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            before = self.phases.updates
            result = step(scaler, optimizer, *args, **kwargs)
            if self.phases.updates == before and self.phases.is_own_thread:
                self._note(SKIPPED)
                self._updated(optimizer)
            return result

        return noting

    def _unscaled(self, scale: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(scale)
        def keeping(scaler: Any, outputs: Any) -> Any:
            if isinstance(outputs, Tensor):
                self._unscaled_loss = outputs.detach()
            return scale(scaler, outputs)

        return keeping

    def _noting_evaluation(self, switch: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(switch)
        def noting(module: torch.nn.Module) -> Any:
            if not torch.compiler.is_compiling():
                self._note(EVALUATION)
            return switch(module)

        return noting

    def _keep_loss(self, outputs: list[Any]) -> None:
        losses = outputs if self._unscaled_loss is None else [self._unscaled_loss]
        self._unscaled_loss = None
        # A copy, since CUDA graphs write each step's loss to the same memory.
        self.phases.step.losses += [
            loss.detach().clone()
            for loss in losses
            if isinstance(loss, Tensor) and loss.numel() == 1
        ]

    def _updated(self, optimizer: Optimizer) -> None:
        self.phases.updates += 1
        self._others[id(optimizer)] += 1
        if self._first is None or self._others[id(optimizer)] > _MOST_OTHER_STEPS:
            self._follow(optimizer)
        if optimizer is self._first:
            self._others.clear()
            self._close_step()
        else:
            self._note(OTHER_OPTIMIZER)

    def _follow(self, optimizer: Optimizer) -> None:
        self._first, self.logs = optimizer, []
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        self.device = next((weight.device for weight in weights), self.device)

    def _close_step(self) -> None:
        log = self.phases.end_step()
        os.write(self._counter, b".")
        compiled, self._compiled = self._compiled, dynamo.compiled_frames()
        log.events[COMPILATION] += self._compiled - compiled
        self.logs.append(log)
        self.step_ends()
        self.phases.start_step()
