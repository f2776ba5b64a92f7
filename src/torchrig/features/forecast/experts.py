"""Traces a stack of experts as one expert that gets every token.

A stack is a module that holds the weights of all of a layer's experts in stacked tensors. With one
expert, the router's choices do not matter. A layout later says how many experts share the tokens.
"""

from typing import Any

import torch
from torch import Tensor, nn

from torchrig.features.parallel.expert import layers
from torchrig.features.parallel.expert.dispatch import RunExperts
from torchrig.features.parallel.graph import CannotSplit
from torchrig.models.workload import Workload

ALL_TO_ALL = "alias_copy"  # the operator that stands for an all-to-all in a trace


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
    """Cut each stack in `counts` down to its first expert, and send every token to that expert."""
    for name, count in counts.items():
        layers.keep_own_experts(root, [name], _ToOneExpert(count))


class _ToOneExpert:
    """Stands in for expert parallelism's dispatch, which sends each token's row to its expert.

    It poses as rank 0 of as many ranks as there are experts, so that it owns one expert, and it
    gives that expert every row. It allocates what a real dispatch does: a sorted copy of the rows,
    and the rows that arrive.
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
        rows = run(rows, to_first_expert, [0])  # the list has the experts that are called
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
