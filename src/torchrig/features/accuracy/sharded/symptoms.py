"""Recognises common sharding mistakes, such as a missing all-reduce, from the error they leave."""

import torch
from torch import Tensor

from torchrig.features.accuracy.peers import PeerRanks
from torchrig.models.tensor_values import side_by_side

SUM_MISSING = "a sum over ranks is missing"
DISAGREE = "replicas disagree"
_LEFT_OVER = 0.05  # a mistake matches if it leaves less than this share of the error


def symptom(peers: PeerRanks, actual: Tensor | None, truth: Tensor | None) -> str:
    """Describe the error as a known mistake, or return "". All ranks must call this together.

    A rank's replicas are the ranks whose expected result equals its own.
    """
    own = None
    if actual is not None and truth is not None and actual.shape == truth.shape:
        own = [tensor.double() for tensor in side_by_side(actual.cpu(), truth)]
    everyone = [each for each in peers.gather(own) if each]
    if not own:
        return ""
    replicas = [found for found, wanted in everyone if _is_near(wanted, own[1], 1e-9)]
    return of_replicas(own[0], replicas, own[1], len(everyone))


def of_replicas(actual: Tensor, replicas: list[Tensor], truth: Tensor, ranks: int) -> str:
    distinct: list[Tensor] = []
    for replica in replicas:
        if not any(_is_near(replica, other, 1e-6) for other in distinct):
            distinct.append(replica)
    total = torch.stack(distinct).sum(0)
    for view in (torch.clone, _without_bias):  # a bias is added after the sum, and so only once
        found, wanted = view(actual), view(truth)
        allowed = _LEFT_OVER * (found - wanted).norm()
        if len(distinct) > 1 and (view(total) - wanted).norm() < allowed:
            return SUM_MISSING
        for count in range(2, ranks + 1):
            if (found - count * wanted).norm() < allowed:
                return f"the result is {count} times too large"
            if (count * found - wanted).norm() < allowed:
                return f"the result is {count} times too small"
    if len(distinct) > 1:
        return DISAGREE
    if (
        truth.ndim > 1
        and _without_bias(actual - truth).norm() < _LEFT_OVER * (actual - truth).norm()
    ):
        return "every row is off by the same amount, as when each rank adds the bias before the sum"
    return ""


def _without_bias(tensor: Tensor) -> Tensor:
    if tensor.ndim < 2:
        return tensor
    return tensor - tensor.mean(tuple(range(tensor.ndim - 1)))


def _is_near(one: Tensor, other: Tensor, share: float) -> bool:
    return one.shape == other.shape and bool((one - other).norm() <= share * other.norm())
