"""Widens an MLP's hidden layer to an aligned size, without changing its outputs."""

import torch
from torch import nn
from torch.nn import functional as F


@torch.no_grad()
def pad_hidden(first: nn.Linear, second: nn.Linear, multiple: int = 64) -> None:
    """Round the width between two linear layers up to `multiple`, in place.

    The new units reach the output through columns of zeros, so for any elementwise activation
    that is finite at 0 they add exactly 0. Where the activation is 0 at 0, as ReLU and GELU are,
    their gradients are 0 too, and they stay out of training. Make the optimizer afterwards.
    """
    if first.out_features != second.in_features:
        raise ValueError(f"{first} does not feed {second}")
    extra = -first.out_features % multiple
    first.weight = _padded(first.weight, (0, 0, 0, extra))  # new rows
    if first.bias is not None:
        first.bias = _padded(first.bias, (0, extra))
    second.weight = _padded(second.weight, (0, extra))  # new columns
    first.out_features += extra
    second.in_features = first.out_features


def _padded(weight: torch.Tensor, padding: tuple[int, ...]) -> nn.Parameter:
    return nn.Parameter(F.pad(weight, padding), weight.requires_grad)
