"""Runs inside the script: cuts its training into steps, through torch's own hooks.

An update is one call of an optimizer's `step()`. A training step ends with an update of the main
optimizer, which at first is the one that updated first. In a loop that updates its weights by hand,
a step ends with the first backward pass after an update. Every rank counts the same steps, so the
ranks need not communicate.
"""

import functools
import os
import re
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

from torchrig.features.script import training_start
from torchrig.features.script.cuda_graphs import Captured, CudaGraphs
from torchrig.features.script.hand_updates import HandUpdates
from torchrig.features.script.phases import PhaseTracker
from torchrig.features.script.step_log import StepLog
from torchrig.features.script.steps import (
    COMPILATION,
    OPTIMIZER,
    OTHER_OPTIMIZER,
    REST,
    SKIPPED,
)
from torchrig.sandbox import inside, saves
from torchrig.sandbox.import_hooks import after_import
from torchrig.torch_internals import autograd, dynamo
from torchrig.torch_internals.grad_scaler import DEEPSPEED_SCALERS, UnscaledLosses

# Another optimizer becomes the main one once it has made more updates than this in one step.
_MOST_OTHER_UPDATES = 16
# An optimizer's option that says how often it does heavy work, such as Shampoo's
# `precondition_frequency` and GaLore's `update_proj_gap`.
_PERIOD_OPTION = re.compile(r"_(freq|frequency|gap|interval|every|period|compute_steps)$")
_LONGEST_PERIOD = 10_000  # a larger value stands for "never"


class StepHooks:
    """Collects a log of each step in `logs`.

    `on_step_end` is called between two steps, outside the time of both.
    """

    def __init__(self, on_step_end: Callable[[], None]) -> None:
        self.phases = PhaseTracker()
        self.device = torch.device("cpu")  # the training device, known after the first step
        self.logs: list[StepLog] = []
        self._on_step_end = on_step_end
        self._main_optimizer: Optimizer | None = None  # the one whose updates end the steps
        self._updates_in_step: Counter[int] = Counter()  # by the optimizer's id
        self._update_depth = 0  # how many calls of an optimizer's step() are running
        # The parameter groups that the main optimizer has updated since the last backward pass.
        # Each is known by the id of its first parameter.
        self._updated_groups: set[int] = set()
        self._graphs = CudaGraphs(self.phases, self._graph_replayed)
        self._has_replayed_a_pass = False
        self._hand_updates = HandUpdates()
        self._latest_loss_count = 0  # how many losses the latest backward pass was called on
        self._unscaled_losses = UnscaledLosses()
        self._compiled_frames = dynamo.compiled_frames()
        # A file that grows by one byte in each step, so that the job can watch the progress.
        self._step_counter = inside.step_counter()

    def install(self) -> None:
        self.phases.install()
        self.phases.on_backward = self._backward_starts
        self.phases.after_backward = self._look_for_hand_update
        self.phases.on_paused_backward = self._captured_backward_starts
        self.phases.start_step()
        self._graphs.install()

        register_optimizer_step_pre_hook(torch.compiler.disable(self._update_starts))
        register_optimizer_step_post_hook(torch.compiler.disable(self._update_ends))
        self._unscaled_losses.install()
        for module_name in DEEPSPEED_SCALERS:
            after_import(module_name, self._unscaled_losses.install_in_deepspeed)
        self._watch_skipped_updates()
        saves.on_save(self.phases.note_save)
        # A DataLoader's forked worker must not record events on its parent's GPU.
        os.register_at_fork(after_in_child=lambda: setattr(self.phases, "thread", None))

    @property
    def updates_by_hand(self) -> bool:
        return self._main_optimizer is None

    def stated_period(self) -> int:
        """Return the steps between the optimizer's heavy updates, if its options state them."""
        periods = [1]
        for group in self._main_optimizer.param_groups if self._main_optimizer else ():
            for name, value in group.items():
                if _PERIOD_OPTION.search(name) and type(value) is int and value <= _LONGEST_PERIOD:
                    periods.append(value)
        return max(periods)

    def _note_event(self, event: str) -> None:
        if self.phases.is_training_thread:
            self.phases.step.events[event] += 1

    def _update_starts(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        """Enter the optimizer's phase. If the step has a closure, return its new arguments."""
        if self._graphs.capturing:
            self._graphs.capturing.optimizers.append(optimizer)
            return None
        is_forked_child = self.phases.thread is None
        if self._main_optimizer is None and not is_forked_child:
            self.phases.thread = threading.get_ident()  # the first thread to update is followed
        if not self.phases.is_training_thread:
            return None
        self._update_depth += 1
        if self._update_depth > 1:  # an optimizer that wraps another, or calls its base class
            return None

        self.phases.enter(OPTIMIZER)
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._wrap_closure(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):  # args[0] is the optimizer itself
            _, closure, *rest = args
            return (optimizer, self._wrap_closure(closure), *rest), kwargs
        return None

    def _wrap_closure(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Keep a closure out of the optimizer's phase.

        Lightning and L-BFGS run forward and backward in it, within the optimizer's step.
        """

        def call_outside_optimizer() -> Any:
            with self.phases.in_phase(REST):
                return closure()

        return call_outside_optimizer

    def _update_ends(self, optimizer: Optimizer, *_: Any) -> None:
        if not self.phases.is_training_thread:
            return
        self._update_depth -= 1
        if self._update_depth == 0:
            self.phases.leave()
            self._count_update(optimizer)

    def _watch_skipped_updates(self) -> None:
        """End a step also when a GradScaler skips the update, so that no optimizer hook runs."""
        scaler_step = torch.amp.GradScaler.step

        @functools.wraps(scaler_step)
        def step(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            updates_before = self.phases.updates
            result = scaler_step(scaler, optimizer, *args, **kwargs)
            if self.phases.updates == updates_before and self.phases.is_training_thread:
                self._note_event(SKIPPED)
                self._count_update(optimizer)
            return result

        torch.amp.GradScaler.step = step  # type: ignore[method-assign,assignment]

    def _backward_starts(self, backward_roots: list[Any]) -> None:
        self._note_losses(self._losses_among(backward_roots))

    def _captured_backward_starts(self, backward_roots: list[Any]) -> None:
        """Keep the loss tensors of a CUDA graph that is being captured. Its replays refill them."""
        if self._graphs.capturing:
            self._graphs.capturing.losses += self._losses_among(backward_roots)

    def _losses_among(self, backward_roots: list[Any]) -> list[Tensor]:
        roots = self._unscaled_losses.take(backward_roots)
        return [root.detach() for root in roots if isinstance(root, Tensor) and root.numel() == 1]

    def _note_losses(self, losses: list[Tensor]) -> None:
        """Add the losses of a new backward pass to the step's log."""
        self._updated_groups.clear()
        self._latest_loss_count = len(losses)
        for loss in losses:
            self._note_device(loss)
            # A copy, since CUDA graphs write each step's loss to the same memory.
            self.phases.step.losses.append(loss.clone())

    def _note_device(self, tensor: Tensor) -> None:
        """Take the tensor's device as the training device, unless an accelerator has been seen.

        An accelerator wins, since an offloaded optimizer keeps its weights on the CPU.
        """
        if self.device.type == "cpu":
            self.device = tensor.device

    def _graph_replayed(self, captured: Captured) -> None:
        """Log the backward passes and updates in a CUDA graph, since its replay runs no hook."""
        if captured.losses:
            self._forget_passes_before_first_replay()
            self._note_losses(captured.losses)
            self.phases.note_replayed_passes(len(captured.losses))
            self._look_for_hand_update([])
        for optimizer in dict.fromkeys(captured.optimizers):
            self._count_update(optimizer)

    def _forget_passes_before_first_replay(self) -> None:
        """A script makes a few eager passes to prepare for a capture. No update uses them."""
        if not self._has_replayed_a_pass:
            self._has_replayed_a_pass = True
            self.phases.step.losses = []
            self.phases.step.shapes = []

    def _look_for_hand_update(self, backward_roots: list[Any]) -> None:
        """In a loop with no optimizer, end the step if an update preceded this backward pass."""
        if training_start.has_optimizer() or autograd.is_in_func_transform():
            return
        was_updated = self._hand_updates.precedes(backward_roots)
        if not was_updated:
            return
        self.device = self._hand_updates.device
        self.phases.updates += 1
        # This backward pass came after the update, so its losses move to the next step's log.
        losses = self.phases.step.losses
        first_new = len(losses) - self._latest_loss_count
        self.phases.step.losses = losses[:first_new]
        self._close_step()  # `phases.step` is now the next step's log
        self.phases.step.losses = losses[first_new:]

    def _count_update(self, optimizer: Optimizer) -> None:
        """Count one update, and end the step if it is a new update of the main optimizer."""
        self.phases.updates += 1
        self._updates_in_step[id(optimizer)] += 1
        has_taken_over = self._updates_in_step[id(optimizer)] > _MOST_OTHER_UPDATES
        if self._main_optimizer is None or has_taken_over:
            self._make_main(optimizer)

        if optimizer is not self._main_optimizer:
            self._note_event(OTHER_OPTIMIZER)
            return
        self._updates_in_step.clear()
        continues_update = self._note_updated_groups(optimizer)
        if not continues_update:
            self._close_step()

    def _note_updated_groups(self, optimizer: Optimizer) -> bool:
        """Note the optimizer's parameter groups, and say whether this call continues an update.

        It does if it has updated other groups than the calls before it, with no backward pass in
        between. DeepSpeed's ZeRO calls step() once for each group, and hides the other groups.
        """
        groups = {id(group["params"][0]) for group in optimizer.param_groups if group["params"]}
        continues_update = bool(self._updated_groups) and self._updated_groups.isdisjoint(groups)
        self._updated_groups = self._updated_groups | groups if continues_update else groups
        return continues_update

    def _make_main(self, optimizer: Optimizer) -> None:
        """Make `optimizer` the main one, and count the steps from the start."""
        self._main_optimizer = optimizer
        self.logs = []
        for group in optimizer.param_groups:
            if group["params"]:
                self._note_device(group["params"][0])

    def _close_step(self) -> None:
        log = self.phases.end_step()
        os.write(self._step_counter, b".")
        compiled_frames = dynamo.compiled_frames()
        log.events[COMPILATION] += compiled_frames - self._compiled_frames
        self._compiled_frames = compiled_frames

        self.logs.append(log)
        self._on_step_end()
        self.phases.start_step()
