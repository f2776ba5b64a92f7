"""Follows which phase a training loop is in, at the cost of a few calls in each step.

Forward runs from the first call of a module with weights until backward, so it includes the loss.
The hook that sees that call removes itself, so the modules below it run, and compile, as usual.
"""

import functools
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data import DataLoader

from torchrig.features.script.steps import (
    BACKWARD,
    DATA,
    EVALUATION,
    FORWARD,
    NEW_EPOCH,
    OPTIMIZER,
    PHASES,
    REST,
)
from torchrig.hardware import devices
from torchrig.torch_internals import autograd, data_loader, dynamo


@dataclass
class StepLog:
    """What happened in one step."""

    # When each phase began: as a time on a CPU, and as a device's event on an accelerator.
    changes: list[tuple[Any, str]] = field(default_factory=list)
    events: Counter[str] = field(default_factory=Counter)
    shapes: list[tuple[int, ...]] = field(default_factory=list)  # of each micro-batch's first input
    batch_sizes: list[int | None] = field(default_factory=list)  # as the loaders state them
    workers: int = 0  # the most of any of those loaders
    losses: list[Tensor] = field(default_factory=list)  # what backward was called on

    def loss(self) -> float | None:
        """Return the sum of the micro-batches' losses. This waits for the device."""
        return sum(map(float, self.losses)) if self.losses else None

    def seconds(self) -> dict[str, float]:
        """Return the time in each phase. A device's events must have happened by now."""
        by_phase = dict.fromkeys(PHASES, 0.0)
        for (start, phase), (end, _) in pairwise(self.changes):
            if isinstance(start, float):
                by_phase[phase] += end - start
            else:
                by_phase[phase] += start.elapsed_time(end) / 1e3
        return by_phase


class PhaseTracker:
    """Keeps a stack of phases, and logs each change of its top in `step`.

    Phases nest, as when an optimizer's closure runs forward and backward. Forward has no end of
    its own, so it replaces REST on the stack until the next phase is entered.
    """

    def __init__(self) -> None:
        self.step = StepLog()
        self.thread: int | None = threading.get_ident()  # other threads' calls are ignored
        self.on_backward: Callable[[list[Tensor]], None] = lambda _: None
        self.updates = 0  # of any optimizer, so far
        self._stack = [REST]
        self._now: Callable[[], Any] = time.perf_counter
        self._forward_hook: Any = None
        self._forward_change_index: int | None = None  # in `step.changes`
        self._input_shape: tuple[int, ...] | None = None  # of the forward pass that is running
        self._patches = ExitStack()

    @property
    def phase(self) -> str:
        return self._stack[-1]

    @property
    def is_training_thread(self) -> bool:
        return threading.get_ident() == self.thread

    def install(self) -> None:
        warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
        iterator = data_loader.iterator_class()
        iterator.__next__ = self._wrap_fetch(iterator.__next__)
        DataLoader.__iter__ = self._wrap_epoch_start(DataLoader.__iter__)  # type: ignore[method-assign]
        self._patches.enter_context(
            autograd.around_each_backward(self._around_backward, uncompiled=True)
        )
        dynamo.before_compiled_code(self._compiled_code_starts)
        self._await_forward()

    def use_device(self, device: torch.device) -> None:
        """An accelerator runs behind the host, so its own events tell when each phase ended."""
        if not devices.has_events(device):
            return

        def recorded_event() -> Any:
            event = devices.event(device)
            event.record(devices.module_of(device).current_stream(device))
            return event

        self._now = recorded_event

    def end_step(self) -> StepLog:
        self._log_change()
        return self.step

    def start_step(self) -> None:
        self.step = StepLog()
        self._forward_change_index = None
        self._log_change()

    def enter(self, phase: str) -> None:
        self._stop_awaiting_forward()
        if self.phase == FORWARD:
            self._stack[-1] = REST
            if phase == OPTIMIZER and self._forward_change_index is not None:
                # No backward followed that forward pass, so it was not training.
                began, _ = self.step.changes[self._forward_change_index]
                self.step.changes[self._forward_change_index] = began, REST
        self._stack.append(phase)
        self._log_change()
        if phase == REST:
            self._await_forward()

    def leave(self) -> None:
        self._stop_awaiting_forward()
        self._stack.pop()
        self._log_change()
        if self.phase == REST:
            self._await_forward()

    @contextmanager
    def in_phase(self, phase: str) -> Iterator[None]:
        self.enter(phase)
        try:
            yield
        finally:
            self.leave()

    def _log_change(self) -> None:
        self.step.changes.append((self._now(), self.phase))

    def _await_forward(self) -> None:
        self._forward_hook = register_module_forward_pre_hook(self._module_starts)

    def _stop_awaiting_forward(self) -> None:
        if self._forward_hook is not None:
            self._forward_hook.remove()
            self._forward_hook = None

    def _module_starts(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not self.is_training_thread:
            return
        if self.phase == REST and next(module.parameters(), None) is None:
            return  # a metric or a transform
        self._forward_starts(args)
        # Without a shape, the module's inputs are keywords, and a child's call will show them.
        if self._input_shape is not None:
            self._stop_awaiting_forward()

    def _compiled_code_starts(self, inputs: tuple[Any, ...]) -> None:
        if self._forward_hook is not None and self.is_training_thread:
            self._stop_awaiting_forward()  # or dynamo would trace it
            self._forward_starts(inputs)

    def _forward_starts(self, inputs: tuple[Any, ...]) -> None:
        if self.phase == REST:
            self._stack[-1] = FORWARD
            self._forward_change_index = len(self.step.changes)
            self._log_change()
            if not torch.is_grad_enabled():
                self.step.events[EVALUATION] += 1
        self._input_shape = _first_shape(inputs)

    @contextmanager
    def _around_backward(self, outputs: list[Any], _: bool) -> Iterator[None]:
        # Checkpointing nests backward passes, and a compiler traces some on fake tensors.
        if self.phase == BACKWARD or not self.is_training_thread or torch.compiler.is_compiling():
            yield
            return
        if self._input_shape is not None:
            self.step.shapes.append(self._input_shape)
            self._input_shape = None
        self.on_backward(outputs)
        with self.in_phase(BACKWARD):
            yield

    def _wrap_fetch(self, fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @torch.compiler.disable
        @functools.wraps(fetch)
        def timed(iterator: Any) -> Any:
            if not self.is_training_thread or self.phase == DATA:
                return fetch(iterator)
            with self.in_phase(DATA):
                batch = fetch(iterator)
            self.step.batch_sizes.append(data_loader.batch_size_of(iterator))
            self.step.workers = max(self.step.workers, data_loader.workers_of(iterator))
            return batch

        return timed

    def _wrap_epoch_start(self, start: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @torch.compiler.disable
        @functools.wraps(start)
        def timed(loader: Any) -> Any:
            if not self.is_training_thread:
                return start(loader)
            self.step.events[NEW_EPOCH] += 1
            with self.in_phase(DATA):
                return start(loader)

        return timed


def _first_shape(value: Any) -> tuple[int, ...] | None:
    """Return the shape of the first tensor in `value`, skipping scalars within containers."""
    if isinstance(value, Tensor):
        return None if value.is_nested else tuple(value.shape)
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, tuple | list):
        for item in value:
            shape = _first_shape(item)
            if shape:
                return shape
    return None
