"""What a forward pass saves for backward."""

import torch
from torch import nn

from torchrig.features.parallel.context.activations import saved_bytes


def test_the_weights_of_a_child_that_is_never_called_are_no_activations():
    width = 512
    attention = nn.MultiheadAttention(width, 1)
    token = torch.randn(1, width, requires_grad=True)
    saved = saved_bytes(attention, lambda: attention(token, token, token))
    assert 4 * width <= saved < 16 * 4 * width  # a few vectors, where `out_proj` is a matrix
