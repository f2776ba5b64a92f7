"""A model of one's own, with dict inputs and a dict output."""

from typing import Any

import torch
from layers import Block
from torch import Tensor, nn


class Ranker(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.items = nn.Embedding(1000, width)
        self.features = nn.Linear(16, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(4)))
        self.head = nn.Linear(width, 1)

    def forward(self, items: Tensor, features: Tensor) -> dict[str, Tensor]:
        hidden = self.items(items) + self.features(features)
        return {"score": self.head(self.blocks(hidden))}


def build() -> tuple[nn.Module, dict[str, Tensor], Any]:
    inputs = {"items": torch.randint(1000, (32,)), "features": torch.randn(32, 16)}
    return Ranker(), inputs, lambda output: (output["score"] - 1).square().mean()
