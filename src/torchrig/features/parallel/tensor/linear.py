"""Megatron's column- and row-parallel linear layers, and three ways to get them wrong."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from torchrig.checks.tensor_error import relative_error


def _summed(tensor: Tensor) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


class _CopyToRanks(torch.autograd.Function):
    """All ranks use the same input, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _summed(gradient)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _summed(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _share(tensor: Tensor, dim: int) -> Tensor:
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()]


class ShardedLinear(nn.Module):
    cut_along: dict[str, int]  # for each parameter that is sharded

    def __init__(self, dense: nn.Linear) -> None:
        super().__init__()
        self.weight: Tensor
        self.bias: Tensor | None
        for name in ("weight", "bias"):
            own = whole = getattr(dense, name)
            if whole is not None and name in self.cut_along:
                own = _share(whole.detach(), self.cut_along[name])
                own = nn.Parameter(
                    own.clone(memory_format=torch.contiguous_format), whole.requires_grad
                )
            self.register_parameter(name, own)

    def _plus_bias(self, x: Tensor) -> Tensor:
        return x if self.bias is None else x + self.bias


class Column(ShardedLinear):
    """Each rank computes some of the output features."""

    cut_along = {"weight": 0, "bias": 0}  # noqa: RUF012

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(_CopyToRanks.apply(x), self.weight, self.bias)


class Row(ShardedLinear):
    """Each rank holds some of the input features, and the partial results add up."""

    cut_along = {"weight": 1}  # noqa: RUF012

    def forward(self, x: Tensor) -> Tensor:
        return self._plus_bias(_SumOverRanks.apply(F.linear(x, self.weight)))


class _RowWithoutSum(Row):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class _RowWithBiasOnEveryRank(Row):
    def forward(self, x: Tensor) -> Tensor:
        return _SumOverRanks.apply(F.linear(x, self.weight, self.bias))


class _FirstOnWrongAxis(Row):
    """Leaves partial sums for the activation. Only a nonlinear one shows the mistake."""

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(_share(x, -1), self.weight, self.bias if dist.get_rank() == 0 else None)


class _SecondOnWrongAxis(Row):
    cut_along = {}  # noqa: RUF012


Layers = dict[str, type[ShardedLinear]]
RIGHT: Layers = {"column": Column, "row": Row}
CONTROLS: dict[str, Layers] = {
    "missing all-reduce": RIGHT | {"row": _RowWithoutSum},
    "bias added on every rank": RIGHT | {"row": _RowWithBiasOnEveryRank},
    "split on the wrong axis": {"column": _FirstOnWrongAxis, "row": _SecondOnWrongAxis},
}


def identity_errors(ways: int, seed: int) -> dict[str, float]:
    """In NumPy: X [A1 A2] = [X A1, X A2], and [X1 X2] [A1; A2] = X1 A1 + X2 A2."""
    rng = np.random.default_rng(seed)
    x, a = rng.normal(size=(16, 8 * ways)), rng.normal(size=(8 * ways, 4 * ways))
    results = {
        "column": np.hstack([x @ part for part in np.hsplit(a, ways)]),
        "row": sum(xi @ ai for xi, ai in zip(np.hsplit(x, ways), np.vsplit(a, ways), strict=True)),
    }
    expected = torch.as_tensor(x @ a)
    return {split: relative_error(torch.as_tensor(y), expected) for split, y in results.items()}


def gather_shards(module: nn.Module, name: str, local: Tensor) -> Tensor:
    """Parameter `name`'s shard, or its gradient's, joined with those of the other ranks."""
    owner, _, leaf = name.rpartition(".")
    dim = getattr(module.get_submodule(owner), "cut_along", {}).get(leaf)
    if dim is None:
        return local
    parts = [torch.empty_like(local) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, local.detach().contiguous())
    return torch.cat(parts, dim)
