"""The forecast, against formulas, and against real steps on the CPU."""

import math
from functools import cache

import pytest
import torch
from torch import nn

import torchrig
from torchrig.core.errors import RigError
from torchrig.features.forecast import api, machines
from torchrig.features.forecast.forecaster import Forecaster
from torchrig.features.forecast.layouts import ParallelLayout
from torchrig.features.forecast.memory import MemoryModel
from torchrig.features.forecast.precisions import PRECISIONS
from torchrig.features.forecast.sizing import StepSizer, TensorSizing
from torchrig.features.forecast.traced_model import TracedModel
from torchrig.hardware import devices
from torchrig.models import catalog
from torchrig.models.blocks import checkpoint_blocks
from torchrig.models.flop_counter import count, count_flops
from torchrig.models.training import Trainer

CPU = torch.device("cpu")
LAYERS, WIDTH, HEADS, VOCAB, TOKENS = 8, 4096, 32, 1024, 2048
ON_A100S = {"gpu": "a100-80gb", "gpus": 8, "batch": 64}


@cache
def gpt(attention="fused"):
    shape = {"layers": LAYERS, "width": WIDTH, "heads": HEADS, "vocab": VOCAB, "tokens": TOKENS}
    return TracedModel(api.load_model("gpt", shape | {"attention": attention}), torch.bfloat16)


def on(layout, batch=64, attention="fused", node_gbps=None, precision="mixed"):
    machine = machines.built_in("a100-80gb", 8, node_gbps)
    return Forecaster(gpt(attention), machine, precision, batch).forecast_layout(layout)


def test_no_weight_is_allocated_and_flops_follow_the_formula():
    assert all(p.is_meta for p in gpt().work.module.parameters())
    products = 12 * LAYERS * WIDTH**2 + VOCAB * WIDTH
    expected = 64 * TOKENS * (6 * products + 12 * LAYERS * WIDTH * TOKENS)
    found = on(ParallelLayout(2, 2, 2, 4, checkpointing="full"))
    assert found.mfu == pytest.approx(100 * expected / found.step_s / (8 * 312e12))
    assert found.tokens_per_s == pytest.approx(64 * TOKENS / found.step_s)


@pytest.mark.parametrize("checkpointing", ["none", "full"])
@pytest.mark.parametrize("name", ["gpt_small", "llama_small", "transformer_small", "resnet18"])
def test_the_peak_and_the_flops_are_those_of_a_real_step(name, checkpointing):
    work = catalog.load(name, catalog.Sizes(batch=6, pixels=256, tokens=192))
    step = TracedModel(work, torch.float32, on_gpu=False).step(6)
    assert step.flops(6) == pytest.approx(count_flops(lambda: work.loss(work.forward()).backward()))
    work.module.zero_grad()
    memory_model = MemoryModel(StepSizer(step), PRECISIONS["float32"], fused_optimizer=False)
    forecast = memory_model.peak(ParallelLayout(1, 1, 1, 6, checkpointing=checkpointing), 1).total
    if checkpointing == "full":
        checkpoint_blocks(work)
    with devices.switches(threads=1):
        real = Trainer([work], CPU).peak_bytes()
    workspace = 0.03 if work.convolves else 0  # oneDNN's own, which no trace shows
    assert (0.98 - workspace) * real < forecast < 1.02 * real


def test_recomputation_costs_what_torchs_own_does():
    work = catalog.load("llama_small")
    step = TracedModel(work, torch.float32, on_gpu=False).step(2)
    own = StepSizer(step).operator_work(TensorSizing(2))
    runs = step.run_counts("full").sum(axis=0)
    products = 2 * own.matmuls.prod(axis=1) @ runs[step.matmul_operators]
    attention = sum(o.attention_flops * n for o, n in zip(step.trace.operators, runs, strict=True))
    checkpoint_blocks(work)
    real = count(lambda: work.loss(work.forward()).backward()).executed
    assert products + attention * 2 / step.trace.batch == pytest.approx(real)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sharding", "bytes_each"),
    [("none", 16), ("zero1", 4 + 12 / 8), ("zero2", 2 + 14 / 8), ("fsdp", 16 / 8)],
)
def test_state_follows_zeros_formula(sharding, bytes_each):
    def build():
        blocks = [nn.Sequential(nn.Linear(4096, 4096)) for _ in range(400)]
        return nn.Sequential(*blocks), torch.randn(1, 4096)

    (found,) = torchrig.forecast(build, **ON_A100S, layouts=[{"sharding": sharding}])
    assert found.peak_bytes == pytest.approx(bytes_each * 400 * 4096**2, rel=0.02)


@pytest.mark.parametrize(
    ("tp", "by_tokens", "checkpointing", "per_element"),
    [
        # Korthikanti et al.'s table 2, without the dropout that our model lacks: no masks (2 and
        # 1), and no dropped-out copy of the scores (2).
        (1, False, "none", 32 + 2 * HEADS * TOKENS / WIDTH),
        (8, False, "none", 8 + (24 + 2 * HEADS * TOKENS / WIDTH) / 8),
        (8, True, "none", (32 + 2 * HEADS * TOKENS / WIDTH) / 8),
        (8, True, "attention", 32 / 8),
        (8, False, "full", 2),
    ],
)
def test_what_a_layer_keeps_follows_megatrons_formula(tp, by_tokens, checkpointing, per_element):
    """The first of two stages holds one more micro-batch of its layers when there are two."""
    layout = ParallelLayout(1, tp, 2, 16, "none", checkpointing, by_tokens)
    memory_model = MemoryModel(
        StepSizer(gpt("unfused").step(16)), PRECISIONS["mixed"], fused_optimizer=True
    )
    first = memory_model._distinct_ranks(2, (LAYERS // 2, LAYERS // 2), checkpointing)[0]
    one, two = (memory_model._rank_peak(layout, count, first) for count in (1, 2))
    extra = (two.activations - one.activations) / (16 * TOKENS * WIDTH)
    output = 2 / tp if by_tokens else 2
    assert extra == pytest.approx(LAYERS / 2 * per_element + output, rel=0.02)


def test_tensor_parallelism_sums_twice_a_layer_in_each_pass_and_splits_the_products():
    step = gpt().step(4)
    whole, split = (
        StepSizer(step).operator_work(TensorSizing(4)),
        StepSizer(step).operator_work(TensorSizing(4, 8)),
    )
    every = split.all_reduced_bytes.repeat(step.repeats[step.operator_block])
    sizes = every[every > 0]
    assert list(sizes) == [pytest.approx(2 * 4 * TOKENS * WIDTH)] * (4 * LAYERS + 2)
    assert split.matmuls.prod(axis=1) == pytest.approx(whole.matmuls.prod(axis=1) / 8)
    assert split.attention_flops == pytest.approx(whole.attention_flops / 8)


@pytest.mark.parametrize(("micro_batches", "stages"), [(4, 1), (16, 1), (8, 2)])
def test_the_bubble_is_that_of_equal_stages(micro_batches, stages):
    time = on(ParallelLayout(1, 1, 4, 2, stages_per_rank=stages), 2 * micro_batches).time
    assert time.bubble / time.total == pytest.approx(3 / (stages * micro_batches + 3), rel=0.06)


def test_gradients_cross_nodes_at_the_networks_rate():
    found = on(ParallelLayout(4, 8, 1, 1), batch=4, node_gbps=10)
    alone = on(ParallelLayout(1, 8, 1, 1), batch=1, node_gbps=10)
    gradient_bytes = 2 * gpt().work.describe()["parameters"]
    ring_s = 2 * 3 / 4 * gradient_bytes / (10e9 / 8)
    assert ring_s < found.step_s - alone.step_s < 1.3 * ring_s


def test_a_search_puts_first_the_fastest_that_surely_fits_and_given_layouts_keep_their_order():
    forecaster = Forecaster(gpt(), machines.built_in("a100-40gb", 8, None), "mixed", 64)
    found = forecaster.answer(8, None)
    verdicts = [each.fits for each in found]
    assert verdicts == sorted(verdicts, key=["yes", "tight", "no"].index) and len({*verdicts}) == 3
    assert found[0].step_s == min(each.step_s for each in found if each.fits == "yes")
    assert all(math.prod(e.layout[key] for key in ("dp", "tp", "pp")) == 8 for e in found)
    picked = [found[-1], found[0], found[7]]
    assert forecaster.answer(8, [each.layout for each in picked]) == picked
    assert str(found).startswith("A forecast, not a measurement")


def test_a_model_that_does_not_fit_is_told_what_would_make_it():
    shape = {"layers": 4, "width": 16384, "heads": 128, "tokens": 512}  # 13 billion weights
    found = torchrig.forecast("llama", shape, gpu="A100 40GB", gpus=4, batch=16)
    assert found[0].fits == "no" and "most of it for the optimizer" in found.advice
    assert "on 8 GPUs" in found.advice and "in bfloat16 throughout" in found.advice


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"gpu": "a100-81gb"}, "Did you mean 'a100-80gb'"),
        ({"gpus": 0}, "gpus must be a whole number"),
        ({"precision": "float32"}, "give `records`"),
        ({"gpus": 7, "batch": 5}, "No layout shares a batch of 5 out over 7"),
        ({"layouts": [{"dp": 4}]}, "dp x tp x pp is 4, and there are 8"),
        ({"layouts": [{"micro_batch": 3}]}, "does not divide by dp x micro_batch"),
        ({"layouts": [{"tp": 8}]}, "4 heads do not divide by 8"),
        ({"layouts": [{"pp": 4}]}, "4 stages need as many repeated blocks, and the model has 2"),
        ({"layouts": [{"shard": "fsdp"}]}, "Did you mean 'sharding'"),
        ({"layouts": [{"sharding": "zero4"}]}, "sharding cannot be 'zero4'"),
        ({"layouts": [{"ep": 2}]}, "ep needs modules called `experts`"),
        ({"layouts": [{"cp": 2, "dp": 8}]}, "dp x tp x pp x cp is 16"),
        ({"precision": "float8"}, "No float8 matmul is known"),
        ({"software": "fussed"}, "Did you mean 'fused'"),
        ({"imbalance": 0.5}, "at least 1"),
        ({"layouts": [{"offload": True}]}, "offload is a share"),
        ({"layouts": [{"offload": 50}]}, "offload is a share"),
        ({"layouts": [{"balance": "even"}]}, "balance cannot be 'even'"),
    ],
)
def test_what_is_impossible_is_refused_with_its_cause(changes, said):
    with pytest.raises(RigError, match=said):
        torchrig.forecast("gpt_small", {"tokens": 16}, **ON_A100S | changes)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(64, 4, bias=False)
        self.experts = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(4))

    def forward(self, x):
        weights, chosen = self.router(x).topk(1)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(chosen[:, 0] == number)
            out = out.index_add(0, rows, expert(x[rows]) * weights[rows])
        return torch.fft.fft(out).real if not out.isnan().any() else out


def test_data_dependent_code_and_operators_with_no_rule_are_named_with_their_shares():
    model, x = nn.Sequential(nn.Linear(64, 64, bias=False), Experts()).eval(), torch.randn(2, 64)
    machine = machines.built_in("h200", 8, None)
    traced = TracedModel(api.load_model(model, inputs=x), torch.float32)
    found = Forecaster(traced, machine, "float32", 256).answer(1, [{"micro_batch": 256}])
    notes = "\n".join(found.notes)
    assert "fft_r2c has no cost rule" in notes and "depend on data in 1 (aten.nonzero" in notes
    assert traced.step(256).flops(256) == 2 * 256 * 64 * (2 * 64 + 3 * 64 + 3 * 4)
    assert not model.training and model(x).isfinite().all()
    assert all(p.grad is None for p in model.parameters())
