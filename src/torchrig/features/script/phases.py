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
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data import DataLoader

from torchrig.features.script.names import (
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

    changes: list[tuple[Any, str]] = field(default_factory=list)  # a time or an event, and a phase
    events: Counter[str] = field(default_factory=Counter)
    shapes: list[tuple[int, ...]] = field(default_factory=list)  # of each micro-batch's first input
    batches: list[int | None] = field(default_factory=list)  # the sizes of the loaders' batches
    workers: int = 0  # the most of any of those loaders
    losses: list[Tensor] = field(default_factory=list)  # what backward was called on

    def loss(self) -> float | None:
        """This waits for the device."""
        return sum(map(float, self.losses)) if self.losses else None

    def seconds(self) -> dict[str, float]:
        found = dict.fromkeys(PHASES, 0.0)
        for (start, phase), (end, _) in zip(self.changes, self.changes[1:], strict=False):
            is_time = isinstance(start, float)
            found[phase] += end - start if is_time else start.elapsed_time(end) / 1e3
        return found


class PhaseTracker:
    def __init__(self) -> None:
        self.step, self.thread = StepLog(), threading.get_ident()
        self.on_backward: Callable[[list[Tensor]], None] = lambda _: None
        self.updates = 0  # of any optimizer, so far
        self._stack = [REST]
        self._now: Callable[[], Any] = time.perf_counter
        self._hook: Any = None
        self._forward_change: int | None = None  # its index in the step's changes
        self._shape: tuple[int, ...] | None = None
        self._patches = ExitStack()

    @property
    def phase(self) -> str:
        return self._stack[-1]

    @property
    def is_own_thread(self) -> bool:
        return threading.get_ident() == self.thread

    def install(self) -> None:
        warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
        iterator = data_loader.iterator_class()
        iterator.__next__ = self._fetching(iterator.__next__)
        DataLoader.__iter__ = self._starting_epoch(DataLoader.__iter__)  # type: ignore[method-assign]
        self._patches.enter_context(autograd.around_each_backward(self._backward, uncompiled=True))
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
        self._change()
        return self.step

    def start_step(self) -> None:
        self.step, self._forward_change = StepLog(), None
        self._change()

    def enter(self, phase: str) -> None:
        self._stop_awaiting_forward()
        if self.phase == FORWARD:
            self._stack[-1] = REST
            if phase == OPTIMIZER and self._forward_change is not None:  # no backward followed it
                began, _ = self.step.changes[self._forward_change]
                self.step.changes[self._forward_change] = began, REST
        self._stack.append(phase)
        self._change()
        if phase == REST:
            self._await_forward()

    def leave(self) -> None:
        self._stop_awaiting_forward()
        self._stack.pop()
        self._change()
        if self.phase == REST:
            self._await_forward()

    @contextmanager
    def within(self, phase: str) -> Iterator[None]:
        self.enter(phase)
        try:
            yield
        finally:
            self.leave()

    def _change(self) -> None:
        self.step.changes.append((self._now(), self.phase))

    def _await_forward(self) -> None:
        self._hook = register_module_forward_pre_hook(self._module_starts)

    def _stop_awaiting_forward(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def _module_starts(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not self.is_own_thread:
            return
        if self.phase == REST and next(module.parameters(), None) is None:
            return  # a metric or a transform
        self._forward_starts(args)
        if self._shape is not None:  # else its inputs are keywords, and a child will show them
            self._stop_awaiting_forward()

    def _compiled_code_starts(self, inputs: tuple[Any, ...]) -> None:
        if self._hook is not None and self.is_own_thread:
            self._stop_awaiting_forward()  # or dynamo would trace it
            self._forward_starts(inputs)

    def _forward_starts(self, inputs: tuple[Any, ...]) -> None:
        if self.phase == REST:
            self._stack[-1], self._forward_change = FORWARD, len(self.step.changes)
            self._change()
            if not torch.is_grad_enabled():
                self.step.events[EVALUATION] += 1
        self._shape = _first_shape(inputs)

    @contextmanager
    def _backward(self, outputs: list[Any], _: bool) -> Iterator[None]:
        # Checkpointing nests backward passes, and a compiler traces some on fake tensors.
        if self.phase == BACKWARD or not self.is_own_thread or torch.compiler.is_compiling():
            yield
            return
        if self._shape is not None:
            self.step.shapes.append(self._shape)
            self._shape = None
        self.on_backward(outputs)
        with self.within(BACKWARD):
            yield

    def _fetching(self, fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @torch.compiler.disable
        @functools.wraps(fetch)
        def timed(iterator: Any) -> Any:
            if not self.is_own_thread or self.phase == DATA:
                return fetch(iterator)
            with self.within(DATA):
                batch = fetch(iterator)
            self.step.batches.append(data_loader.batch_size_of(iterator))
            self.step.workers = max(self.step.workers, data_loader.workers_of(iterator))
            return batch

        return timed

    def _starting_epoch(self, start: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @torch.compiler.disable
        @functools.wraps(start)
        def timed(loader: Any) -> Any:
            if not self.is_own_thread:
                return start(loader)
            self.step.events[NEW_EPOCH] += 1
            with self.within(DATA):
                return start(loader)

        return timed


def _first_shape(value: Any) -> tuple[int, ...] | None:
    if isinstance(value, Tensor):
        return None if value.is_nested else tuple(value.shape)
    if isinstance(value, dict):
        value = tuple(value.values())
    if not isinstance(value, tuple | list):
        return None
    return next(filter(None, map(_first_shape, value)), None)
