"""Traces a stack of experts as one expert that gets every token.

The router's choices then do not matter, and a layout says how many experts share those tokens.
"""

from typing import Any

import torch
from torch import Tensor, nn

from torchrig.features.parallel.expert import layers
from torchrig.features.parallel.expert.dispatch import RunExperts
from torchrig.features.parallel.graph import CannotSplit
from torchrig.models.workload import Workload

ALL_TO_ALL = "alias_copy"  # the operator that stands for one in a trace


def stacked_experts(work: Workload) -> dict[str, int]:
    """The number of experts in each stack that is called with a router's choices."""
    try:
        found = layers.find_experts(work, None, 1)
    except CannotSplit:
        return {}
    modules = {name: work.module.get_submodule(name) for name in found}
    return {n: layers.count_of(m) for n, m in modules.items() if not isinstance(m, nn.ModuleList)}


def keep_one_expert(root: nn.Module, counts: dict[str, int]) -> None:
    for name, count in counts.items():
        layers.keep_own_experts(root, [name], _ToOneExpert(count))


class _ToOneExpert:
    """Allocates what a real dispatch does: a sorted copy, and what arrives."""

    def __init__(self, experts: int) -> None:
        self.rank, self.ranks = 0, experts

    def __call__(self, _: str, rows: Tensor, __: Tensor, ___: Tensor, run: RunExperts) -> Tensor:
        choices = torch.zeros(1, dtype=torch.int64).expand(len(rows))
        return _AllToAll.apply(run(_AllToAll.apply(rows.clone()), choices, [0])).clone()


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        return torch.alias_copy(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.alias_copy(gradient)
