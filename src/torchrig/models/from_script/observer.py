"""Runs inside the script: follows it until every trained weight has had its turn, and stops it.

A weight has had its turn once the script is about to update it from a loss that uses it. So most
scripts are stopped before their first update. A GAN's step goes on until its second optimizer is
about to update. An update that only repeats an earlier one, as a critic's does, adds nothing.
"""

import atexit
import functools
import os
import random
import traceback
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from torchrig.models.from_script.first_step import FirstStep, Loss, weights_of
from torchrig.models.from_script.hand_over import hand_over
from torchrig.models.from_script.names import names_in_script
from torchrig.models.from_script.recorder import Recorder
from torchrig.sandbox import inside
from torchrig.torch_internals.grad_scaler import UnscaledLosses

# After this many updates that add nothing, the weights that have not had their turn are left out.
_MOST_REPEATS = 16


class _Observer:
    """Hooks the script's backward passes and optimizer steps, and collects its first step."""

    def __init__(self) -> None:
        self._recorder = Recorder(self._backward_starts)
        self._step = FirstStep(first_calls=self._recorder.first_calls)
        self._optimizers: WeakSet[Optimizer] = WeakSet()  # all that the script has built
        self._unscaled_losses = UnscaledLosses()
        self._losses: list[Loss] = []  # whose gradients the next update uses
        self._has_updated = False  # since the last backward
        self._repeats = 0
        self._first_weights: dict[Tensor, Tensor] = {}  # copies, from before any update
        # Copies from the last backward, for a script that has no optimizer and updates by hand.
        self._watched_weights: dict[Tensor, Tensor] = {}
        self._step_counter = inside.step_counter()  # a file, by whose size progress is watched

    def install(self) -> None:
        self._watch_new_optimizers()
        register_optimizer_step_pre_hook(self._optimizer_steps)
        self._unscaled_losses.install()
        self._recorder.install()
        atexit.register(self._script_ends)

    def _watch_new_optimizers(self) -> None:
        initialize = Optimizer.__init__

        @functools.wraps(initialize)
        def initialize_and_note(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            initialize(optimizer, *args, **kwargs)
            self._optimizers.add(optimizer)

        Optimizer.__init__ = initialize_and_note  # type: ignore[method-assign,assignment]

    def _backward_starts(self, roots: list[Tensor], gradients: list[Tensor | None]) -> None:
        """Keep each tensor that backward is called on as a loss for the next update."""
        if not self._optimizers:
            self._look_for_update_by_hand()
        if self._has_updated:
            self._losses = []
            self._has_updated = False

        call_stack = tuple((frame.f_code, line) for frame, line in traceback.walk_stack(None))
        for root, gradient in zip(self._unscaled_losses.take(roots), gradients, strict=False):
            if gradient is not None:  # `root.backward(gradient)` differentiates their product
                with torch.enable_grad():
                    root = self._recorder.call(torch.mul, (root, gradient), {})
            self._add_loss(Loss(self._recorder.value_of(root), root.detach().clone(), call_stack))
        self._step.names = names_in_script() | self._step.names

        if not self._optimizers:
            for weight in {weight for loss in self._losses for weight in loss.weights}:
                if weight.requires_grad:
                    self._watched_weights[weight] = weight.detach().clone()
                    self._first_weights.setdefault(weight, self._watched_weights[weight])

    def _add_loss(self, loss: Loss) -> None:
        """Keep the loss. If it is an earlier loss on another micro-batch, only count it."""
        for earlier in self._losses:
            # The same computation from the same line is another micro-batch. From another line:
            # - With one optimizer or none it still is. A DDP script often has one call of backward
            #   under `no_sync`, and another outside it.
            # - With several it is a separate loss, like a discriminator's on real and fake images.
            may_be_micro_batch = earlier.call_stack == loss.call_stack or len(self._optimizers) < 2
            if may_be_micro_batch and earlier.ingredients == loss.ingredients:
                earlier.micro_batches += 1
                return
        self._losses.append(loss)

    def _look_for_update_by_hand(self) -> None:
        """Count an update if a watched weight has changed. Without an optimizer, no hook tells."""
        changed = set()
        for weight, earlier in self._watched_weights.items():
            if not torch.equal(weight.detach(), earlier):
                changed.add(weight)
        self._watched_weights.clear()
        if changed:
            self._count_update(changed)
        if self._repeats >= _MOST_REPEATS:
            self._finish()

    def _optimizer_steps(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        """Note an update that is about to be made. Return the arguments to make it with."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")  # args[0] is the optimizer
        if callable(closure):  # Lightning runs forward and backward there
            with torch.enable_grad():
                args = (optimizer, _returning(closure()))
            kwargs = {key: value for key, value in kwargs.items() if key != "closure"}

        with self._recorder.paused():
            self._optimizers.add(optimizer)
            weights = weights_of(optimizer)
            self._count_update({weight for weight in weights if weight.requires_grad}, optimizer)

            if self._step.is_whole(self._optimizers) or self._repeats >= _MOST_REPEATS:
                self._finish()

            # The script goes on, so keep the weights' values for `_finish` to restore.
            waiting = self._step.waiting_weights(self._optimizers)
            for weight in (weights | waiting) - self._first_weights.keys():
                self._first_weights[weight] = weight.detach().to("cpu", copy=True)
        return args, kwargs

    def _count_update(self, weights: set[Tensor], optimizer: Optimizer | None = None) -> None:
        os.write(self._step_counter, b".")
        self._has_updated = True
        if not self._step.add_update(weights, self._losses, optimizer):
            self._repeats += 1

    def _script_ends(self) -> None:
        """Hand over what there is, if the script ends while a weight still waits for its turn."""
        with self._recorder.paused():
            if not self._optimizers:
                self._look_for_update_by_hand()
            if self._step.losses:
                self._finish()

    def _finish(self) -> None:
        """Restore the weights' first values, and hand the step over. This never returns."""
        for weight, first in self._first_weights.items():
            # A weight that changed without being trained follows others, as a target network does.
            # It is not waiting for its turn, even if an unused optimizer holds it.
            has_changed = not torch.equal(weight.detach().to(first.device), first)
            if has_changed and weight not in self._step.trained:
                self._step.followers.add(weight)
            weight.data.copy_(first)
        inside.finish({"problem": hand_over(self._step, list(self._optimizers))})


def _returning(loss: Any) -> Callable[[], Any]:
    """Return a closure for an optimizer, in place of one that has already run."""
    return lambda: loss


def install(seed: int) -> None:
    """The sandbox's entry point. A script that sets its own seeds overrides `seed`."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    _Observer().install()
