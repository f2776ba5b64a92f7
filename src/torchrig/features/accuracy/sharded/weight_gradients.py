"""Averages weights' gradients over ranks: the reference's, and the candidate's as DDP would.

A rank's own gradient of a weight need not equal the reference's on that rank's batch. An expert
sees the tokens of every rank, for example. Only the gradient that the optimizer gets must be right,
and that is the reference's mean over all batches.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from torchrig.features.accuracy.peers import PeerRanks
from torchrig.features.accuracy.replay.case import GRADIENT, Results
from torchrig.features.accuracy.sharded.wrappers import GradientReduction
from torchrig.models.functional_module import FunctionalModule
from torchrig.models.tensor_values import elements, is_sparse

ResultKey = tuple[str, str]


@dataclass(frozen=True)
class GradientMeans:
    """For each gradient, the global ranks that it is averaged over on each side."""

    peers: PeerRanks
    reference: dict[ResultKey, list[int]]
    candidate: dict[ResultKey, GradientReduction]

    @staticmethod
    def of(
        reference: FunctionalModule,
        reductions: Mapping[str, GradientReduction],
        peers: PeerRanks,
        own_batches: bool,
    ) -> "GradientMeans":
        """With `own_batches`, the reference ran on another batch on each rank."""
        replicas = _replicas(reference, peers) if own_batches else {}
        return GradientMeans(
            peers,
            {("backward", GRADIENT + name): ranks for name, ranks in replicas.items()},
            {("backward", GRADIENT + name): each for name, each in reductions.items()},
        )

    def of_reference(self, results: Results) -> Results:
        if not self.reference:
            return results
        return results | mean_over_ranks(results, self.reference, self.peers, self.reference.get)

    def of_candidate(self, results: Results) -> Results:
        if not self.candidate:
            return results
        reductions = self.candidate
        means = mean_over_ranks(results, reductions, self.peers, lambda key: reductions[key].ranks)
        return results | {key: mean * reductions[key].scale for key, mean in means.items()}


def mean_over_ranks(
    results: Results,
    keys: Collection[ResultKey],
    peers: PeerRanks,
    ranks_of: Callable[[ResultKey], list[int] | None] = lambda _: None,
) -> Results:
    """The mean of these results over the given global ranks, by default all.

    A rank that lacks a result counts as zero, as when none of its tokens went to an expert.
    """
    own = {key: _widened(tensor) for key, tensor in results.items() if key in keys}
    everyone = dict(peers.gather((dist.get_rank(), own)))
    means = {}
    for key in keys:
        ranks = [rank for rank in ranks_of(key) or everyone if rank in everyone]
        terms = [everyone[rank][key] for rank in ranks if key in everyone[rank]]
        if terms and all(term.shape == terms[0].shape for term in terms):
            if not all(map(is_sparse, terms)):
                terms = [term.to_dense() for term in terms]
            means[key] = sum(terms[1:], terms[0]) / len(ranks)
    return means


def _widened(tensor: Tensor) -> Tensor:
    """A copy on the CPU, in a dtype in which the mean adds no rounding to speak of."""
    return tensor.cpu().float() if tensor.itemsize < 4 else tensor.to("cpu", copy=True)


def _replicas(reference: FunctionalModule, peers: PeerRanks) -> dict[str, list[int]]:
    """The ranks on which each weight has this rank's values. The reference may be split by hand."""
    own = {
        name: repr(float(elements(tensor.detach()).cpu().double().sum()))
        for name, tensor in reference.state.items()
        if tensor.requires_grad
    }
    everyone = peers.gather((dist.get_rank(), own))
    return {
        name: [rank for rank, sums in everyone if sums.get(name) == total]
        for name, total in own.items()
    }
