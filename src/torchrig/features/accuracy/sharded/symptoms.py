"""Recognises common sharding mistakes, such as a missing all-reduce, from the error they leave."""

import torch
from torch import Tensor

from torchrig.features.accuracy.peers import PeerRanks
from torchrig.models.tensor_values import side_by_side

SUM_MISSING = "a sum over ranks is missing"
DISAGREE = "replicas disagree"
_LEFT_OVER = 0.05  # a mistake matches if undoing it leaves less than this share of the error


def symptom(peers: PeerRanks, actual: Tensor | None, truth: Tensor | None) -> str:
    """Describe the error as a known mistake, or return "". All ranks must call this together.

    A rank's replicas are the ranks whose expected result equals its own.
    """
    if actual is None or truth is None or actual.shape != truth.shape:
        peers.gather(None)  # the other ranks wait for this one
        return ""

    actual, truth = (tensor.double() for tensor in side_by_side(actual.cpu(), truth))
    by_rank = [pair for pair in peers.gather((actual, truth)) if pair]
    replicas = [result for result, its_truth in by_rank if _is_near(its_truth, truth, 1e-9)]
    return name_replica_mistake(actual, replicas, truth, len(by_rank))


def name_replica_mistake(actual: Tensor, replicas: list[Tensor], truth: Tensor, ranks: int) -> str:
    """Name the mistake that turns `truth` into `actual`, or return "".

    `replicas` are the results of all ranks that should have got `truth`, this one included.
    """
    distinct: list[Tensor] = []
    for replica in replicas:
        if not any(_is_near(replica, other, 1e-6) for other in distinct):
            distinct.append(replica)
    replicas_disagree = len(distinct) > 1
    total = torch.stack(distinct).sum(0)

    for view in (torch.clone, _without_bias):  # a bias is added after the sum, and so only once
        result = view(actual)
        expected = view(truth)
        allowed = _LEFT_OVER * (result - expected).norm()
        if replicas_disagree and (view(total) - expected).norm() < allowed:
            return SUM_MISSING
        for factor in range(2, ranks + 1):
            if (result - factor * expected).norm() < allowed:
                return f"the result is {factor} times too large"
            if (factor * result - expected).norm() < allowed:
                return f"the result is {factor} times too small"

    if replicas_disagree:
        return DISAGREE
    error = actual - truth
    if truth.ndim > 1 and _without_bias(error).norm() < _LEFT_OVER * error.norm():
        return "every row is off by the same amount, as when each rank adds the bias before the sum"
    return ""


def _without_bias(tensor: Tensor) -> Tensor:
    """Subtract the mean row, which removes anything that was added to every row."""
    if tensor.ndim < 2:
        return tensor
    return tensor - tensor.mean(tuple(range(tensor.ndim - 1)))


def _is_near(one: Tensor, other: Tensor, tolerance: float) -> bool:
    return one.shape == other.shape and bool((one - other).norm() <= tolerance * other.norm())
