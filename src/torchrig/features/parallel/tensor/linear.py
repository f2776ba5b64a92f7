"""Megatron's column- and row-parallel linear layers, and three ways to get them wrong.

A column layer gives each rank some of the output features. The row layer after it takes those as
its input features, so nothing is sent between the two, and the ranks' results are then summed.
"""

from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from torchrig.checks.tensor_error import relative_error


def _all_reduce_copy(tensor: Tensor) -> Tensor:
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
        return _all_reduce_copy(gradient)


class _SumOverRanks(torch.autograd.Function):
    """All ranks get the sum, so each already has the whole gradient of its own term."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _all_reduce_copy(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _local_shard(tensor: Tensor, dim: int) -> Tensor:
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()]


class ShardedLinear(nn.Module):
    """This rank's shard of a dense linear layer."""

    shard_dims: ClassVar[dict[str, int]]  # the dimension along which each sharded parameter is cut

    def __init__(self, dense: nn.Linear) -> None:
        super().__init__()
        self.weight: Tensor
        self.bias: Tensor | None
        for name in ("weight", "bias"):
            parameter = getattr(dense, name)
            if parameter is not None and name in self.shard_dims:
                shard = _local_shard(parameter.detach(), self.shard_dims[name])
                shard = shard.clone(memory_format=torch.contiguous_format)
                parameter = nn.Parameter(shard, parameter.requires_grad)
            self.register_parameter(name, parameter)

    def _add_bias(self, x: Tensor) -> Tensor:
        return x if self.bias is None else x + self.bias


class Column(ShardedLinear):
    """Each rank computes some of the output features."""

    shard_dims: ClassVar = {"weight": 0, "bias": 0}

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(_CopyToRanks.apply(x), self.weight, self.bias)


class Row(ShardedLinear):
    """Each rank holds some of the input features, and the partial results add up."""

    shard_dims: ClassVar = {"weight": 1}

    def forward(self, x: Tensor) -> Tensor:
        return self._add_bias(_SumOverRanks.apply(F.linear(x, self.weight)))


class _RowWithoutSum(Row):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class _RowWithBiasOnEveryRank(Row):
    def forward(self, x: Tensor) -> Tensor:
        return _SumOverRanks.apply(F.linear(x, self.weight, self.bias))


class _FirstOnWrongAxis(Row):
    """An MLP's first layer, split by row where it should be split by column.

    The activation then runs on partial sums, which is wrong unless the activation is linear.
    """

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(
            _local_shard(x, -1), self.weight, self.bias if dist.get_rank() == 0 else None
        )


class _SecondOnWrongAxis(Row):
    """The layer after `_FirstOnWrongAxis`. It keeps its whole weight, and sums over the ranks."""

    shard_dims: ClassVar = {}


Layers = dict[str, type[ShardedLinear]]  # the class for each style of a plan
RIGHT: Layers = {"column": Column, "row": Row}  # the correct layers, which each control breaks
CONTROLS: dict[str, Layers] = {
    "missing all-reduce": RIGHT | {"row": _RowWithoutSum},
    "bias added on every rank": RIGHT | {"row": _RowWithBiasOnEveryRank},
    "split on the wrong axis": {"column": _FirstOnWrongAxis, "row": _SecondOnWrongAxis},
}


def identity_errors(ways: int, seed: int) -> dict[str, float]:
    """Check in NumPy that X [A1 A2] = [X A1, X A2], and [X1 X2] [A1; A2] = X1 A1 + X2 A2."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(16, 8 * ways))
    a = rng.normal(size=(8 * ways, 4 * ways))

    by_column = np.hstack([x @ columns for columns in np.hsplit(a, ways)])
    row_pairs = zip(np.hsplit(x, ways), np.vsplit(a, ways), strict=True)
    by_row = sum(x_part @ rows for x_part, rows in row_pairs)

    expected = torch.as_tensor(x @ a)
    return {
        "column": relative_error(torch.as_tensor(by_column), expected),
        "row": relative_error(torch.as_tensor(by_row), expected),
    }


def gather_shards(module: nn.Module, name: str, shard: Tensor) -> Tensor:
    """Join the ranks' shards of the parameter `name`, or of its gradient, if our layers cut it."""
    layer_name, _, attribute = name.rpartition(".")
    layer = module.get_submodule(layer_name)
    if not isinstance(layer, ShardedLinear) or attribute not in layer.shard_dims:
        return shard
    shards = [torch.empty_like(shard) for _ in range(dist.get_world_size())]
    dist.all_gather(shards, shard.detach().contiguous())
    return torch.cat(shards, layer.shard_dims[attribute])
