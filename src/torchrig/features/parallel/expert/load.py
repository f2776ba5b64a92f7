"""Records how evenly a router spreads the tokens over the experts and over the ranks."""

import statistics
from collections import Counter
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
    """Record the tokens of each expert and each rank, summed over the layers, and the imbalance.

    `by_rank` has, for each rank and layer, the tokens that reached each of that rank's experts. The
    imbalance is the fullest rank's load over the mean load, averaged over the layers. `ep` and `tp`
    are the numbers of expert-parallel and tensor-parallel ranks.
    """
    expert_totals: Counter[int] = Counter()
    rank_totals = np.zeros(len(by_rank), int)
    imbalances = []
    for layer in by_rank[0]:
        loads = np.array([layers[layer] for layers in by_rank])  # (rank, local expert)
        rank_loads = loads.sum(axis=1)
        # Tensor-parallel ranks all have the same tokens, so only the first is counted. Replicas
        # have different tokens, so they are summed.
        on_mesh = loads.reshape(-1, ep, tp, loads.shape[1])  # (replica, ep, tp, local expert)
        expert_loads = on_mesh[:, :, 0].sum(axis=0).flatten()
        imbalance = float(rank_loads.max() / rank_loads.mean())

        for expert, load in enumerate(expert_loads):
            expert_totals[expert] += int(load)
        rank_totals += rank_loads
        imbalances.append(imbalance)
        line = {
            "layer": layer,
            "by expert": " ".join(map(str, expert_loads)),
            "by rank": " ".join(map(str, rank_loads)),
            "fullest rank / mean": imbalance,
        }
        ctx.table("Tokens in each layer", [labels | line])

    for expert, load in expert_totals.items():
        ctx.record(EXPERT_LOAD, load, **labels, expert=expert)
    for rank, load in enumerate(rank_totals):
        ctx.record(RANK_LOAD, load, **labels, rank=rank)
    ctx.record(IMBALANCE, statistics.mean(imbalances), **labels)
