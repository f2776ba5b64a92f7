"""A small Llama, with its usual MLP or with one that keeps fewer activations."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchrig.models.language import SwiGlu, llama


class LeanGate(torch.autograd.Function):
    """silu(gate) * up, which recomputes silu in backward instead of keeping it."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        sigmoid = gate.sigmoid()
        silu = gate * sigmoid
        return gradient * up * (sigmoid + silu * (1 - sigmoid)), gradient * silu


class LeanSwiGlu(SwiGlu):
    def forward(self, x: Tensor) -> Tensor:
        return self.down(LeanGate.apply(self.gate(x), self.up(x)))


def build(
    mlp: Literal["swiglu", "lean"] = "swiglu", width: int = 128, tokens: int = 32
) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    model = llama(layers=2, width=width, heads=4, kv_heads=2, ffn=4 * width, vocab=512)
    if mlp == "lean":
        for block in model.blocks:
            block.mlp = LeanSwiGlu(width, 4 * width)
    text = torch.randint(512, (8, tokens + 1))
    return model, (text[:, :-1], text[:, 1:])  # with labels, the model returns its loss
