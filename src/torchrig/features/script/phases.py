"""Runs inside the script: follows which phase its loop is in, with a few calls in each step.

Forward runs from the first call of a module with weights until backward, so it includes the loss.
The hook that sees that call removes itself, so the modules below it run, and compile, as usual.

A step is logged as "stretches", each of which is a time spent in one phase. REST is the phase of
all that is in no other. A `ForwardPass` is a pass with no backward to follow, such as a validation.
"""

import functools
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.data import DataLoader

from torchrig.features.script.passes import ForwardPass, RecentPasses
from torchrig.features.script.step_log import StepLog, Stretch
from torchrig.features.script.steps import BACKWARD, DATA, FORWARD, NEW_EPOCH, OPTIMIZER, REST
from torchrig.hardware import devices
from torchrig.torch_internals import autograd, data_loader, dynamo


class _Forward(NamedTuple):
    """How the latest forward phase began."""

    module_id: int
    has_gradients: bool
    is_in_eval_mode: bool


class PhaseTracker:
    """Keeps a stack of phases, and logs each change of its top in `step`.

    Phases nest, as when an optimizer's closure runs forward and backward. Forward has no end of
    its own, so it replaces REST on the stack until the next phase is entered.
    """

    def __init__(self) -> None:
        self.step = StepLog()
        self.thread: int | None = threading.get_ident()  # other threads' calls are ignored
        self.is_paused = False  # so that every thread's calls are ignored
        # Callbacks, which get what backward is called on. The third is called instead of the other
        # two while the tracker is paused, as it is during the capture of a CUDA graph.
        self.on_backward: Callable[[list[Tensor]], None] = lambda _: None
        self.after_backward: Callable[[list[Tensor]], None] = lambda _: None
        self.on_paused_backward: Callable[[list[Tensor]], None] = lambda _: None
        self.updates = 0  # of any optimizer, so far
        self._stack = [REST]
        self._now: Callable[[], Any] = time.perf_counter
        self._forward_hook: Any = None
        self._forward = _Forward(module_id=0, has_gradients=True, is_in_eval_mode=False)
        # The script's latest call of train() or eval(), on any module. A backward resets it.
        self._mode = "train"
        self._recent_passes = RecentPasses()
        self._passes_in_step: dict[Any, ForwardPass] = {}  # by (module's id, is in eval mode)
        self._input_shape: tuple[int, ...] | None = None  # of the forward pass that is running
        self._trained_shape: tuple[int, ...] | None = None  # of the latest micro-batch
        self._patches = ExitStack()

    @property
    def phase(self) -> str:
        return self._stack[-1]

    @property
    def is_training_thread(self) -> bool:
        return threading.get_ident() == self.thread and not self.is_paused

    def install(self) -> None:
        warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
        iterator = data_loader.iterator_class()
        iterator.__next__ = self._wrap_fetch(iterator.__next__)
        DataLoader.__iter__ = self._wrap_epoch_start(DataLoader.__iter__)  # type: ignore[method-assign]
        self._patches.enter_context(
            autograd.around_each_backward(self._around_backward, uncompiled=True)
        )
        nn.Module.train = self._wrap_mode_switch(nn.Module.train)  # type: ignore[method-assign]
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

    def wait_at_each_change(self, wait_for_device: Callable[[], object]) -> None:
        """From now on, let the device finish each phase before the host begins the next."""

        def time_after_waiting() -> float:
            wait_for_device()
            return time.perf_counter()

        self._now = time_after_waiting

    def end_step(self) -> StepLog:
        self._log_change()
        return self.step

    def start_step(self) -> None:
        self.step = StepLog()
        self._passes_in_step = {}
        self._log_change()

    def note_save(self) -> None:
        """Mark the running stretch as a checkpoint, unless the file is a loader's or a layer's."""
        if self.is_training_thread:
            self._end_forward_pass()
            if self.phase == REST:
                self.step.stretches[-1].has_save = True

    def note_replayed_passes(self, count: int) -> None:
        """Log a CUDA graph's micro-batches, with the shape of the last one that ran eagerly."""
        self.step.backward_passes += count
        if self._trained_shape is not None:
            self.step.shapes += count * [self._trained_shape]

    def enter(self, phase: str) -> None:
        """Push `phase`. This ends a running forward phase, and settles what that one was."""
        self._stop_awaiting_forward()
        if self.phase == FORWARD:
            self._stack[-1] = REST
            forward = self.step.stretches[-1]
            if phase == OPTIMIZER:  # no backward followed, so it was not the training's forward
                forward.phase = REST
            if phase == BACKWARD and self._forward.has_gradients:  # it trains, even in eval mode
                forward.forward_pass = None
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
        """Begin a new stretch in the current phase, which ends the one before."""
        self.step.stretches.append(Stretch(self._now(), self.phase))

    def _await_forward(self) -> None:
        """Hook every module's call, to see the next forward pass begin."""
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
        self._forward_starts(args, module)
        # Without a shape, the module's inputs are keywords, and a child's call will show them.
        if self._input_shape is not None:
            self._stop_awaiting_forward()

    def _compiled_code_starts(self, inputs: tuple[Any, ...]) -> None:
        if self._forward_hook is not None and self.is_training_thread:
            self._stop_awaiting_forward()  # or dynamo would trace it
            self._forward_starts(inputs)

    def _forward_starts(self, inputs: tuple[Any, ...], module: nn.Module | None = None) -> None:
        """Begin the forward phase, unless one is running. `module` is None for compiled code."""
        first_input = _first_tensor(inputs)
        if self.phase == REST:
            self._stack[-1] = FORWARD
            self._log_change()
            is_in_eval_mode = self._mode == "eval" if module is None else not module.training
            self._forward = _Forward(id(module), torch.is_grad_enabled(), is_in_eval_mode)
        if first_input is not None:
            self._note_first_input(first_input)
        self._input_shape = None if first_input is None else tuple(first_input.shape)

    def _note_first_input(self, first_input: Tensor) -> None:
        """Log a forward pass that is not meant for a backward, or else note what is trained on."""
        follows_eval_call = self._mode == "eval"
        is_in_eval_mode = self._forward.is_in_eval_mode
        asked_for_eval = is_in_eval_mode and follows_eval_call
        if self._forward.has_gradients and not asked_for_eval:
            self._recent_passes.note_training_inputs(first_input)
            return

        source = (self._forward.module_id, is_in_eval_mode)
        if source not in self._passes_in_step:
            self._passes_in_step[source] = self._recent_passes.add(
                source,
                first_input,
                is_in_eval_mode=is_in_eval_mode,
                follows_eval_call=follows_eval_call,
            )
        self.step.stretches[-1].forward_pass = self._passes_in_step[source]

    def _end_forward_pass(self) -> None:
        """End a pass that has no backward to end it, so that the next one is seen."""
        if self.phase == FORWARD and self.step.stretches[-1].forward_pass:
            self._stop_awaiting_forward()
            self._stack[-1] = REST
            self._log_change()
            self._await_forward()

    def _wrap_mode_switch(self, train: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(train)
        def note_and_switch(module: nn.Module, mode: bool = True) -> Any:
            new_mode = "train" if mode else "eval"
            is_traced = torch.compiler.is_compiling()
            if not is_traced and new_mode != self._mode and self.is_training_thread:
                self._mode = new_mode
                self._end_forward_pass()
                if self.phase == REST:
                    self._log_change()
                    self.step.stretches[-1].new_mode = new_mode
            return train(module, mode)

        return note_and_switch

    @contextmanager
    def _around_backward(self, outputs: list[Any], _create_graph: bool) -> Iterator[None]:
        """Log a backward pass as a phase, and as the end of one micro-batch."""
        if self.is_paused and threading.get_ident() == self.thread:
            self.on_paused_backward(outputs)
        # Checkpointing nests backward passes, and a compiler traces some on fake tensors.
        if self.phase == BACKWARD or not self.is_training_thread or torch.compiler.is_compiling():
            yield
            return
        if self._input_shape is not None:
            self.step.shapes.append(self._input_shape)
            self._trained_shape = self._input_shape
            self._input_shape = None
        self.step.backward_passes += 1
        self._mode = "train"  # Lightning restores the mode without calling train()
        self.on_backward(outputs)
        with self.in_phase(BACKWARD):
            yield
        self.after_backward(outputs)

    def _wrap_fetch(self, fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @torch.compiler.disable
        @functools.wraps(fetch)
        def timed(iterator: Any) -> Any:
            if not self.is_training_thread or self.phase == DATA:
                return fetch(iterator)
            with self.in_phase(DATA):
                try:
                    batch = fetch(iterator)
                except StopIteration:
                    # As REST, the end of an evaluation's loader counts as part of the evaluation.
                    self.step.stretches[-1].phase = REST
                    raise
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


def _first_tensor(value: Any) -> Tensor | None:
    """Return the first tensor in `value`, skipping scalars within containers."""
    if isinstance(value, Tensor):
        return None if value.is_nested else value
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, tuple | list):
        for item in value:
            tensor = _first_tensor(item)
            if tensor is not None and tensor.dim() > 0:
                return tensor
    return None
