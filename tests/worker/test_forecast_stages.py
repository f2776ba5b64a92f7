"""A pipeline's stages, against every possible split and against formulas."""

import itertools
import random
from functools import cache

import numpy as np
import pytest
import torch

from torchrig.features.forecast import api, machines
from torchrig.features.forecast.forecaster import Forecaster
from torchrig.features.forecast.layouts import ParallelLayout
from torchrig.features.forecast.traced_model import TracedModel
from torchrig.features.parallel.pipeline.balance import balanced_starts

LAYERS, WIDTH, FFN, TOKENS = 16, 4096, 8192, 512
BLOCK_WEIGHTS = 4 * WIDTH**2 + 3 * WIDTH * FFN


@cache
def llama(head_in_blocks):
    """Return the forecaster of a Llama whose head has the weights of that many blocks."""
    vocab = round(head_in_blocks * BLOCK_WEIGHTS / WIDTH)
    shape = {"layers": LAYERS, "width": WIDTH, "heads": 32, "kv_heads": 32, "ffn": FFN}
    work = api.load_model("llama", shape | {"tokens": TOKENS, "vocab": vocab})
    machine = machines.built_in("a100-80gb", None, None)
    return Forecaster(TracedModel(work, torch.bfloat16), machine, "mixed", batch=2048)


@pytest.mark.parametrize("seed", range(20))
def test_no_split_has_a_faster_slowest_stage(seed):
    rng = random.Random(seed)
    costs = [rng.choice([0, 1, 1, 1, 5 * rng.random()]) for _ in range(8)]
    has_weights = [rng.random() < 0.7 for _ in costs]
    count = rng.randint(1, 6)

    def slowest(starts):
        stages = list(itertools.pairwise([0, *starts, len(costs)]))
        if not all(any(has_weights[start:end]) for start, end in stages):
            return np.inf
        return max(sum(costs[start:end]) for start, end in stages)

    best = min(map(slowest, itertools.combinations(range(1, len(costs)), count - 1)))
    starts = balanced_starts(costs, has_weights, count)
    assert (np.inf if starts is None else slowest(starts)) == pytest.approx(best)


@pytest.mark.parametrize(
    ("head_in_blocks", "pp", "stage_blocks"),
    [
        (0.05, 4, (4, 4, 4, 4)),
        (4, 2, (10, 6)),
        (4, 4, (5, 5, 5, 1)),
        (4, 5, (4, 4, 4, 4, 0)),
    ],
)
def test_the_head_counts_as_many_blocks_as_it_costs(head_in_blocks, pp, stage_blocks):
    forecast = llama(head_in_blocks).forecast_layout(ParallelLayout(1, pp=pp, micro_batch=16))
    assert forecast.stage_blocks == stage_blocks


def test_time_and_memory_follow_the_stages():
    layouts = [{"pp": 4, "micro_batch": 16, "balance": balance} for balance in ("cost", "blocks")]
    balanced, equal = llama(4).answer(4, layouts)
    assert equal.stage_blocks == (4, 4, 4, 4)
    # By their matmuls alone the gain is 8 over 5, but a block has other work too.
    assert 7 / 5 < equal.step_s / balanced.step_s < 8 / 5
    # The first rank has the embedding, which is as large as the head.
    assert balanced.memory.weights == pytest.approx(2 * (4 + 5) * BLOCK_WEIGHTS, rel=0.001)


def test_interleaved_stages_are_balanced_too():
    layouts = [
        {"pp": 2, "stages_per_rank": 2, "micro_batch": 16, "balance": balance}
        for balance in ("cost", "blocks")
    ]
    balanced, equal = llama(4).answer(2, layouts)
    assert balanced.stage_blocks == (5, 5, 5, 1)
    assert balanced.step_s < 0.9 * equal.step_s
