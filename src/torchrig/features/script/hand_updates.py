"""Runs inside the script: notices the updates of a loop that has no torch.optim.Optimizer.

No hook sees a line such as `weight.data -= lr * weight.grad`. So the weights' values are read after
each backward pass, and a change shows that an update has been made since the pass before. Reading
them costs time and waits for an accelerator. It therefore stops as soon as a few steps have had the
same number of backward passes, and from then on the passes are only counted.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.torch_internals import autograd

_ALIKE_STEPS = 3  # reading stops after this many alike steps, which must fit within the warm-up


class HandUpdates:
    """Call `precedes` after every backward pass, to learn where the steps begin."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")  # of the weights
        self._parameters: list[Tensor] = []
        self._shapes: list[torch.Size] | None = None  # of the first backward pass's weights
        self._norms: list[float] = []
        self._passes = 0  # since the last update
        self._passes_by_step: list[int] = []

    def precedes(self, backward_roots: Sequence[Any]) -> bool:
        """Count the backward pass that has just ended, and say whether an update preceded it.

        That is an update since the previous pass. `backward_roots` are what backward was called on.
        """
        recent = self._passes_by_step[-_ALIKE_STEPS:]
        are_steps_alike = len(recent) == _ALIKE_STEPS and len(set(recent)) == 1
        if are_steps_alike:
            was_updated = self._passes == recent[0]
        else:
            was_updated = self._have_weights_changed(backward_roots)

        if was_updated:
            self._passes_by_step.append(self._passes)
            self._passes = 0
        self._passes += 1
        return was_updated

    def _have_weights_changed(self, backward_roots: Sequence[Any]) -> bool:
        weights = self._find_weights(backward_roots)
        shapes = [weight.shape for weight in weights]
        is_first_pass = self._shapes is None
        has_other_weights = not is_first_pass and shapes != self._shapes  # as a GAN's second pass
        if not weights or has_other_weights:
            return False

        # The norms are compared as text, in which a NaN equals itself.
        earlier_norms = repr(self._norms)
        self._norms = [_norm(weight) for weight in weights]
        self._shapes = shapes
        self.device = weights[0].device
        return not is_first_pass and repr(self._norms) != earlier_norms

    def _find_weights(self, backward_roots: Sequence[Any]) -> list[Tensor]:
        """Return the nn.Parameters of the first pass that had any, or else this pass's leaves.

        Leaves that are plain tensors are not remembered, as a loop may make new ones in each step.
        """
        if self._parameters:
            return self._parameters
        leaves = autograd.leaves_of(backward_roots)
        self._parameters = [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]
        return self._parameters or leaves


def _norm(weight: Tensor) -> float:
    """Return the squared norm, which serves only to show that the weight has changed."""
    if weight.untyped_storage().nbytes() == 0:  # FSDP has freed it, or the weight is a subclass
        return 0.0
    return float(weight.detach().cpu().abs().double().square().sum())
