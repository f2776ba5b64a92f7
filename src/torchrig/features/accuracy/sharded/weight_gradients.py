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
        """Work out over which ranks each side's gradients are averaged.

        `reductions` says how the candidate's wrappers reduce each weight. The reference's gradients
        are averaged only with `own_batches`, which means that each rank ran it on another batch.
        """
        replicas = _replicas(reference, peers) if own_batches else {}
        return GradientMeans(
            peers,
            reference={_gradient_key(name): ranks for name, ranks in replicas.items()},
            candidate={_gradient_key(name): reduction for name, reduction in reductions.items()},
        )

    def of_reference(self, results: Results) -> Results:
        """Return the reference's results, with each weight's gradient averaged over the batches."""
        if not self.reference:
            return results
        return results | mean_over_ranks(results, self.reference, self.peers, self.reference.get)

    def of_candidate(self, results: Results) -> Results:
        """Return the candidate's results, with each weight's gradient as its wrapper reduces it."""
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
    """Return the mean of each result in `keys` over the global ranks `ranks_of(key)`, or over all.

    A rank that lacks a result counts as zero, as when none of its tokens went to an expert.
    """
    local = {key: _widen(tensor) for key, tensor in results.items() if key in keys}
    by_rank = dict(peers.gather((dist.get_rank(), local)))

    means = {}
    for key in keys:
        wanted_ranks = ranks_of(key) or list(by_rank)
        ranks = [rank for rank in wanted_ranks if rank in by_rank]
        terms = [by_rank[rank][key] for rank in ranks if key in by_rank[rank]]
        if not terms or any(term.shape != terms[0].shape for term in terms):
            continue
        if not all(map(is_sparse, terms)):
            terms = [term.to_dense() for term in terms]
        means[key] = sum(terms[1:], start=terms[0]) / len(ranks)
    return means


def _gradient_key(weight_name: str) -> ResultKey:
    return "backward", GRADIENT + weight_name


def _widen(tensor: Tensor) -> Tensor:
    """Return a copy on the CPU, in a dtype in which the mean adds no rounding to speak of."""
    return tensor.cpu().float() if tensor.itemsize < 4 else tensor.to("cpu", copy=True)


def _replicas(reference: FunctionalModule, peers: PeerRanks) -> dict[str, list[int]]:
    """Return the ranks on which each weight has this rank's values.

    That need not be all ranks, since the reference may be split by hand.
    """
    checksums = {}
    for name, weight in reference.state.items():
        if weight.requires_grad:
            total = float(elements(weight.detach()).cpu().double().sum())
            checksums[name] = repr(total)  # as text, so that NaN equals NaN

    by_rank = peers.gather((dist.get_rank(), checksums))
    replicas = {}
    for name, checksum in checksums.items():
        replicas[name] = [rank for rank, theirs in by_rank if theirs.get(name) == checksum]
    return replicas
