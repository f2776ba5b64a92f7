"""Recovers a script's loss as it was before a GradScaler, or DeepSpeed, scaled it."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

# The class that scales a loss in each of DeepSpeed's modules, and the methods that are given the
# loss. Which of those exist depends on DeepSpeed's version.
DEEPSPEED_SCALERS = {
    "deepspeed.runtime.fp16.loss_scaler": "LossScalerBase",
    "deepspeed.runtime.fp16.fused_optimizer": "FP16_Optimizer",
    "deepspeed.runtime.fp16.unfused_optimizer": "FP16_UnfusedOptimizer",
}
_DEEPSPEED_METHODS = ("scale_loss", "backward")


class UnscaledLosses:
    """Remembers what a scaler was last called on, until backward starts.

    A script with a scaler calls backward on its loss times the scale, which is 65,536 at first.
    """

    def __init__(self) -> None:
        self._losses: list[Tensor] = []

    def install(self) -> None:
        """Patch every GradScaler, for the rest of the process."""
        self._watch(torch.amp.GradScaler, "scale", argument="outputs")

    def install_in_deepspeed(self, module: ModuleType) -> None:
        """Patch the scaler in one of the modules of DEEPSPEED_SCALERS."""
        scaler_class = getattr(module, DEEPSPEED_SCALERS[module.__name__], None)
        for method in _DEEPSPEED_METHODS:
            if hasattr(scaler_class, method):
                self._watch(scaler_class, method, argument="loss")

    def _watch(self, scaler_class: Any, method: str, argument: str) -> None:
        """Patch `method` to remember the loss: its first argument, or the keyword `argument`."""
        scale = getattr(scaler_class, method)

        @functools.wraps(scale)
        def remember_and_scale(scaler: Any, *args: Any, **kwargs: Any) -> Any:
            loss = args[0] if args else kwargs[argument]
            values = loss if isinstance(loss, list | tuple) else [loss]
            self._losses = [value for value in values if isinstance(value, Tensor)]
            return scale(scaler, *args, **kwargs)

        setattr(scaler_class, method, remember_and_scale)

    def take(self, backward_roots: list[Any]) -> list[Any]:
        """Return the losses that were just scaled, or `backward_roots` if there are none.

        `backward_roots` are the tensors that backward is being called on.
        """
        losses = self._losses or backward_roots
        self._losses = []
        return losses
