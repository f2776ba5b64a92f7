"""Averages the gradients of weights that FSDP2 does not hold."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchrig.features.parallel.traffic import Traffic
from torchrig.models.workload import local_part

_SMALL_BYTES = 2**18  # smaller gradients travel together, and larger ones need no second copy


@torch.no_grad()
def reduce_gradients(
    weights: Sequence[nn.Parameter], group: dist.ProcessGroup | None, divisor: int
) -> None:
    """Sum each gradient over `group`, and divide it. A weight that no rank used keeps None."""
    if group is not None and weights:
        _sum_gradients(weights, group)
    for weight in weights:
        if weight.grad is not None:
            local_part(weight.grad).div_(divisor)


def reduction_traffic(weights: Sequence[nn.Parameter], group: dist.ProcessGroup | None) -> Traffic:
    """The collectives that `reduce_gradients` should issue."""
    if group is None or not weights:
        return {}
    shards = [local_part(weight) for weight in weights]
    small, large = _small_and_large(shards)

    # `_sum_gradients` joins the small gradients and a flag for each weight into one bucket. The
    # flags have the first shard's dtype, and the bucket has the widest dtype of its parts.
    itemsize = max(shard.itemsize for shard in (shards[0], *small))
    bucket_bytes = itemsize * (sum(shard.numel() for shard in small) + len(weights))
    large_bytes = sum(shard.nbytes for shard in large)
    return {"all_reduce": (1 + len(large), bucket_bytes + large_bytes)}


def _sum_gradients(weights: Sequence[nn.Parameter], group: dist.ProcessGroup) -> None:
    """All-reduce the large gradients in place, and the small ones in one bucket.

    A rank sends zeros for a weight that it did not use. The bucket ends with a flag for each
    weight, whose sum is the number of ranks that used it.
    """
    is_used = [weight.grad is not None for weight in weights]
    gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in weights]
    shards = [local_part(gradient) for gradient in gradients]
    small, large = _small_and_large(shards)
    flags = shards[0].new_tensor(is_used)
    bucket = torch.cat([shard.flatten() for shard in small] + [flags])

    requests = [dist.all_reduce(sent, group=group, async_op=True) for sent in (bucket, *large)]
    for request in requests:
        request.wait()

    *sums, user_counts = bucket.split([shard.numel() for shard in small] + [len(weights)])
    for shard, total in zip(small, sums, strict=True):
        shard.copy_(total.view_as(shard))
    for weight, gradient, users in zip(weights, gradients, user_counts.tolist(), strict=True):
        weight.grad = gradient if users else None


def _small_and_large(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    small = [tensor for tensor in tensors if tensor.nbytes < _SMALL_BYTES]
    large = [tensor for tensor in tensors if tensor.nbytes >= _SMALL_BYTES]
    return small, large
