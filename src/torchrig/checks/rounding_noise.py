"""Simulates a lower precision on a float32 step, to measure how far rounding moves each result."""

from typing import Any

import torch
from torch import Tensor, nn

from torchrig.core import flop_rules
from torchrig.models.pytree import map_tensors
from torchrig.models.tensor_values import is_strided
from torchrig.models.training import LOSS_SCALE
from torchrig.torch_internals.autograd import is_in_backward
from torchrig.torch_internals.dispatch import OperatorMode


@torch.no_grad()
def jitter_weights(module: nn.Module, dtype: torch.dtype, seed: int) -> None:
    """Move each weight by about one rounding, to get an independent sample of the error.

    That is 16 eps for float32, whose sums round at every addition, and eps / 2 for a half type.
    """
    size = torch.finfo(dtype).eps * (0.5 if dtype.itemsize <= 2 else 16)
    generator = torch.Generator().manual_seed(seed)
    for weight in module.parameters():
        if weight.is_floating_point():
            noise = torch.randn(weight.shape, generator=generator).to(weight.device)
            weight.mul_(1 + size * noise)


class HalfRounding(OperatorMode):
    """Rounds float32 tensors to a half type where autocast would, and keeps them float32.

    That is the operands and the output of each matmul, convolution and attention, and every
    gradient. No autocast or half kernel runs, so a fault in those cannot inflate the noise.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.name().partition(".")[0]
        is_in_place = name.endswith("_")
        if is_in_place or getattr(func, "is_view", False):
            return func(*args, **kwargs)  # the result must stay in its input's memory
        if is_in_backward():
            return self._round(func(*args, **kwargs), LOSS_SCALE)
        if not flop_rules.kind_of(name):  # it is no matmul, convolution or attention
            return func(*args, **kwargs)  # autocast leaves such an operator in float32

        result = func(*self._round(args), **kwargs)
        if isinstance(result, tuple):  # attention also gives statistics, which stay float32
            return self._round(result[0]), *result[1:]
        return self._round(result)

    def _round(self, value: Any, scale: float = 1.0) -> Any:
        """Round each float32 tensor in `value` to the half type, and convert it back.

        `scale` is the loss scale, which keeps small float16 gradients from underflowing.
        """

        def round_tensor(_: str, tensor: Tensor) -> Tensor:
            if tensor.dtype != torch.float32 or not is_strided(tensor):
                return tensor
            half = (tensor * scale).to(self.dtype).float() / scale
            half = half.where(half.isfinite(), tensor)  # an overflow is not rounding
            return torch.empty_like(tensor).copy_(half)  # with the strides of `tensor`

        return map_tensors(round_tensor, value)
