"""Collectives whose right results are known, sized and rated as nccl-tests does."""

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
    call: Callable[[], object]
    result: Tensor
    expected: Tensor

    def error(self) -> float:
        """Small whole numbers add up exactly, so any error is a fault."""
        return float((self.result - self.expected).abs().max())


def elements(size_bytes: int, ranks: int) -> int:
    """Of the whole float32 buffer, rounded up so that the ranks get equal shares."""
    return -(-size_bytes // (4 * ranks)) * ranks


def make(operation: str, size_bytes: int, group: Any, device: torch.device) -> Collective:
    ranks, rank = group.size(), group.rank()
    count = elements(size_bytes, ranks)

    def pattern(of_rank: int, length: int = count) -> Tensor:
        return (torch.arange(length, device=device) % 97 + 1 + 100 * of_rank).float()

    mine, total = pattern(rank), ranks * pattern(0) + 100 * sum(range(ranks))
    if operation == "all_reduce":
        return Collective(partial(dist.all_reduce, mine, group=group), mine, total)
    if operation == "broadcast":
        return Collective(partial(dist.broadcast, mine, 0, group=group), mine, pattern(0))
    if operation == "all_gather":
        parts, out = [pattern(r, count // ranks) for r in range(ranks)], torch.zeros_like(mine)
        call = partial(dist.all_gather_into_tensor, out, parts[rank], group=group)
        return Collective(call, out, torch.cat(parts))
    if operation == "reduce_scatter":
        out = mine.new_zeros(count // ranks)
        call = partial(dist.reduce_scatter_tensor, out, mine, group=group)
        return Collective(call, out, total.chunk(ranks)[rank])
    out = torch.zeros_like(mine)
    if operation == "all_to_all":
        expected = torch.cat([pattern(r).chunk(ranks)[rank] for r in range(ranks)])
        return Collective(partial(dist.all_to_all_single, out, mine, group=group), out, expected)
    return Collective(partial(_pass_on, mine, out, group), out, pattern((rank - 1) % ranks))


def _pass_on(mine: Tensor, out: Tensor, group: Any) -> None:
    """Send to the next rank of a ring while receiving from the one before."""
    ranks, rank = group.size(), group.rank()
    both = [
        dist.P2POp(dist.isend, mine, (rank + 1) % ranks, group),
        dist.P2POp(dist.irecv, out, (rank - 1) % ranks, group),
    ]
    for work in dist.batch_isend_irecv(both):
        work.wait()


def fit(sizes: Sequence[int], seconds: Sequence[float]) -> tuple[float, float]:
    """(latency, seconds per byte) of a straight line, with each size's relative error alike."""
    slope, latency = np.polyfit(sizes, seconds, 1, w=1 / np.array(seconds))
    return float(latency), float(slope)
