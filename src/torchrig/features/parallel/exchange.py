"""Collectives that autograd can differentiate."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

Rows = list[int] | None  # a count of rows for each rank. None means equal shares


def all_to_all(
    tensor: Tensor, group: ProcessGroup, sent: Rows = None, received: Rows = None
) -> Tensor:
    """Send each rank its rows of `tensor`, and return those that arrive, in the order of ranks.

    `sent` and `received` count the rows that go to each rank and that come from each. Backward
    sends the gradients the opposite way.
    """
    return _AllToAll.apply(tensor, group, sent, received)


def all_gather(tensor: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """All ranks' tensors, joined along `dim`. Backward sums the ranks' gradients."""
    return _AllGather.apply(tensor.movedim(dim, 0), group).movedim(0, dim)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, group: ProcessGroup, sent: Rows, received: Rows
    ) -> Tensor:
        ctx.backward_arguments = group, received, sent
        rows = sum(received) if received else len(tensor)
        result = tensor.new_empty(rows, *tensor.shape[1:])
        dist.all_to_all_single(result, tensor.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return all_to_all(gradient, *ctx.backward_arguments), None, None, None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        result = tensor.new_empty(group.size() * len(tensor), *tensor.shape[1:])
        dist.all_gather_into_tensor(result, tensor.contiguous(), group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        result = gradient.new_empty(len(gradient) // ctx.group.size(), *gradient.shape[1:])
        dist.reduce_scatter_tensor(result, gradient.contiguous(), group=ctx.group)
        return result, None
