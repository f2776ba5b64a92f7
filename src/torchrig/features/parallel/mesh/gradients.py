"""Averages the gradients of weights that FSDP2 does not hold."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn

from torchrig.features.parallel.traffic import Traffic
from torchrig.models.workload import local_part

_SMALL_BYTES = 2**18  # smaller gradients travel together, and larger ones need no second copy


@torch.no_grad()
def reduce_gradients(
    weights: Sequence[nn.Parameter], group: dist.ProcessGroup | None, divisor: int
) -> None:
    """Sum over `group`, and divide. A weight that no rank used keeps None."""
    if group is not None and weights:
        is_used = [weight.grad is not None for weight in weights]
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
        parts = list(map(local_part, gradients))
        small = [part for part in parts if part.nbytes < _SMALL_BYTES]
        flat = torch.cat([*(part.flatten() for part in small), parts[0].new_tensor(is_used)])
        sent = [flat, *(part for part in parts if part.nbytes >= _SMALL_BYTES)]
        for work in [dist.all_reduce(each, group=group, async_op=True) for each in sent]:
            work.wait()
        *sums, users = flat.split([*(part.numel() for part in small), len(weights)])
        for part, total in zip(small, sums, strict=True):
            part.copy_(total.view_as(part))
        for weight, gradient, count in zip(weights, gradients, users.tolist(), strict=True):
            weight.grad = gradient if count else None
    for weight in weights:
        if weight.grad is not None:
            local_part(weight.grad).div_(divisor)


def reduction_traffic(weights: Sequence[nn.Parameter], group: dist.ProcessGroup | None) -> Traffic:
    """The gradients, and a number for each that says whether this rank used it."""
    if group is None or not weights:
        return {}
    parts = list(map(local_part, weights))
    large = [part.nbytes for part in parts if part.nbytes >= _SMALL_BYTES]
    small = [part for part in parts if part.nbytes < _SMALL_BYTES]
    itemsize = max(part.itemsize for part in (parts[0], *small))
    flat = itemsize * (len(parts) + sum(part.numel() for part in small))
    return {"all_reduce": (1 + len(large), flat + sum(large))}
