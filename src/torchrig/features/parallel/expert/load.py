"""The rows that say how evenly a router loads the experts and the ranks."""

import statistics
from typing import Any

import numpy as np

from torchrig.core.metrics import Metric
from torchrig.worker.context import Context

EXPERT_LOAD = Metric("expert_load", "tokens", discrete=True)
RANK_LOAD = Metric("rank_load", "tokens", discrete=True)
IMBALANCE = Metric("load_imbalance", "x", "lower")
IMBALANCE_WAIT = Metric("imbalance_wait", "s", "lower", difference=True)


def record_loads(
    ctx: Context, by_rank: list[dict[str, list[int]]], ep: int, tp: int, labels: dict[str, Any]
) -> None:
    """`by_rank` has, for each layer, the tokens that reached each of a rank's own experts."""
    of_ranks, of_experts, ratios = np.zeros(len(by_rank), int), dict[int, int](), []
    for layer in by_rank[0]:
        loads = np.array([own[layer] for own in by_rank])
        # Tensor-parallel ranks repeat each other's tokens, and other replicas have their own.
        experts = loads.reshape(-1, ep, tp, loads.shape[1])[:, :, 0].sum(0).flatten()
        for expert, load in enumerate(experts):
            of_experts[expert] = of_experts.get(expert, 0) + int(load)
        of_ranks += loads.sum(1)
        ratios.append(float(loads.sum(1).max() / loads.sum(1).mean()))
        line: dict[str, Any] = {"layer": layer, "by expert": " ".join(map(str, experts))}
        line |= {"by rank": " ".join(map(str, loads.sum(1))), "fullest rank / mean": ratios[-1]}
        ctx.table("Tokens in each layer", [labels | line])
    for expert, load in of_experts.items():
        ctx.record(EXPERT_LOAD, load, **labels, expert=expert)
    for rank, load in enumerate(of_ranks):
        ctx.record(RANK_LOAD, load, **labels, rank=rank)
    ctx.record(IMBALANCE, statistics.mean(ratios), **labels)
