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
    """Return the number of experts in each stack, by its name. Lists of experts are left out."""
    try:
        names = layers.find_experts(work, pattern=None, ranks=1)
    except CannotSplit:
        return {}
    counts = {}
    for name in names:
        experts = work.module.get_submodule(name)
        if not isinstance(experts, nn.ModuleList):
            counts[name] = layers.count_of(experts)
    return counts


def keep_one_expert(root: nn.Module, counts: dict[str, int]) -> None:
    for name, count in counts.items():
        layers.keep_own_experts(root, [name], _ToOneExpert(count))


class _ToOneExpert:
    """A dispatch for the first of as many ranks as there are experts, which keeps every row.

    It allocates what a real dispatch does: a sorted copy, and what arrives.
    """

    def __init__(self, experts: int) -> None:
        self.rank = 0
        self.ranks = experts

    def __call__(
        self, layer: str, rows: Tensor, choices: Tensor, called: Tensor, run: RunExperts
    ) -> Tensor:
        to_first_expert = torch.zeros(1, dtype=torch.int64).expand(len(rows))
        # One name serves for every step, so that each tensor is freed as soon as it has been used.
        rows = _AllToAll.apply(rows.clone())
        rows = run(rows, to_first_expert, [0])
        rows = _AllToAll.apply(rows)
        return rows.clone()


class _AllToAll(torch.autograd.Function):
    """Leaves the operator ALL_TO_ALL in the trace, in forward and in backward."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        return torch.alias_copy(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.alias_copy(gradient)
