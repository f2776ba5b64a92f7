"""The functions that `kernels` measures when the config names none: RMSNorm, written two ways."""

import torch
from torch import Tensor


def reference(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


def built_in(x: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)


def inputs(rows: int = 256, width: int = 256) -> tuple[Tensor, Tensor]:
    return torch.randn(rows, width), torch.randn(width)
