"""Collectives whose right results are known, sized and rated as nccl-tests does."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Collective:
    """One collective that is ready to run. After one `call`, `result` should equal `expected`."""

    call: Callable[[], object]
    result: Tensor
    expected: Tensor

    def error(self) -> float:
        """Small whole numbers add up exactly, so any error is a fault."""
        return float((self.result - self.expected).abs().max())


def elements(size_bytes: int, ranks: int) -> int:
    """The elements of the whole float32 buffer, rounded up so that the ranks get equal shares."""
    return math.ceil(size_bytes / (4 * ranks)) * ranks


def make(operation: str, size_bytes: int, group: Any, device: torch.device) -> Collective:
    """Set up one collective on buffers whose values tell the ranks and the positions apart."""
    ranks = group.size()
    rank = group.rank()
    count = elements(size_bytes, ranks)

    def values_of(sender: int, length: int = count) -> Tensor:
        return (torch.arange(length, device=device) % 97 + 1 + 100 * sender).float()

    local = values_of(rank)
    total = ranks * values_of(0) + 100 * sum(range(ranks))  # the sum of all the ranks' values
    if operation == "all_reduce":
        return Collective(partial(dist.all_reduce, local, group=group), local, total)
    if operation == "broadcast":
        return Collective(partial(dist.broadcast, local, 0, group=group), local, values_of(0))
    if operation == "reduce_scatter":
        result = local.new_zeros(count // ranks)
        call = partial(dist.reduce_scatter_tensor, result, local, group=group)
        return Collective(call, result, total.chunk(ranks)[rank])

    result = torch.zeros_like(local)
    if operation == "all_gather":
        parts = [values_of(sender, count // ranks) for sender in range(ranks)]
        call = partial(dist.all_gather_into_tensor, result, parts[rank], group=group)
        return Collective(call, result, torch.cat(parts))
    if operation == "all_to_all":
        parts = [values_of(sender).chunk(ranks)[rank] for sender in range(ranks)]
        call = partial(dist.all_to_all_single, result, local, group=group)
        return Collective(call, result, torch.cat(parts))

    # The only other operation is a send and a receive around a ring.
    previous_rank = (rank - 1) % ranks
    return Collective(partial(_pass_on, local, result, group), result, values_of(previous_rank))


def _pass_on(sent: Tensor, received: Tensor, group: Any) -> None:
    """Send to the next rank of a ring while receiving from the one before."""
    ranks = group.size()
    rank = group.rank()
    both = [
        dist.P2POp(dist.isend, sent, (rank + 1) % ranks, group),
        dist.P2POp(dist.irecv, received, (rank - 1) % ranks, group),
    ]
    for work in dist.batch_isend_irecv(both):
        work.wait()


def fit(sizes: Sequence[int], seconds: Sequence[float]) -> tuple[float, float]:
    """Fit a straight line by relative error. Returns its latency and its seconds per byte.

    If the best line has a negative latency, the best line through the origin is taken instead.
    """
    slope, latency = np.polyfit(sizes, seconds, 1, w=1 / np.array(seconds))
    if latency < 0:
        rates = np.array(sizes) / np.array(seconds)
        return 0.0, float(rates.sum() / (rates**2).sum())
    return float(latency), float(slope)
