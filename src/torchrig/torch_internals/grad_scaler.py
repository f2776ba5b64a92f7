"""Recovers a script's loss as it was before a GradScaler scaled it."""

import functools
from typing import Any

import torch
from torch import Tensor


class UnscaledLosses:
    """Remembers what `GradScaler.scale` was last called on, until backward starts.

    A script with a GradScaler calls backward on its loss times the scale, which is 65,536 at first.
    """

    def __init__(self) -> None:
        self._losses: list[Tensor] = []

    def install(self) -> None:
        """Patch every GradScaler, for the rest of the process."""
        scale = torch.amp.GradScaler.scale

        @functools.wraps(scale)
        def remember_and_scale(scaler: Any, outputs: Any) -> Any:
            values = outputs if isinstance(outputs, list | tuple) else [outputs]
            self._losses = [value for value in values if isinstance(value, Tensor)]
            return scale(scaler, outputs)

        torch.amp.GradScaler.scale = remember_and_scale  # type: ignore[assignment, method-assign]

    def take(self, backward_roots: list[Any]) -> list[Any]:
        """Return the losses that were just scaled, or `backward_roots` if there are none.

        `backward_roots` are the tensors that backward is being called on.
        """
        losses = self._losses or backward_roots
        self._losses = []
        return losses
