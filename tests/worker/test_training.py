"""Language models, their FLOPs, and the `training` and `inference` experiments."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from jobs import caught, omitted, rows, run_job, run_ok, value
from torch import nn

from torchrig import Context
from torchrig.core.errors import RigError
from torchrig.features.training import emulation
from torchrig.models import catalog, language
from torchrig.models.flop_counter import count_flops
from torchrig.models.training import Trainer
from torchrig.models.user_models import as_workload, reshaped
from torchrig.models.workload import Sizes
from torchrig.worker import gpu_sized_models

ZOO = Path(__file__).with_name("zoo.py")
TINY = {"layers": 2, "width": 32, "heads": 4, "vocab": 50, "tokens": 12}


@pytest.mark.parametrize(
    ("build", "args", "published"),
    [
        (language.gpt, {}, 124_439_808),
        (language.gpt, {"layers": 48, "width": 1600}, 1_557_611_200),
        (language.llama, {"layers": 32, "width": 4096, "heads": 32}, 6_738_415_616),
        (
            language.llama,
            {
                "layers": 32,
                "width": 4096,
                "heads": 32,
                "kv_heads": 8,
                "ffn": 14336,
                "vocab": 128256,
            },
            8_030_261_248,
        ),
        (
            language.llama,
            {
                "layers": 16,
                "width": 2048,
                "kv_heads": 8,
                "ffn": 8192,
                "vocab": 128256,
                "tied": True,
            },
            1_235_814_400,
        ),
        (
            language.moe,
            {"layers": 32, "width": 4096, "heads": 32, "kv_heads": 8, "expert_ffn": 14336},
            46_702_792_704,
        ),
        (
            language.moe,
            {"layers": 48, "width": 2048, "heads": 32, "kv_heads": 4, "head_dim": 128}
            | {"experts": 128, "top_k": 8, "expert_ffn": 768, "vocab": 151936},
            30_532_122_624 - 48 * 2 * 128,  # less its norms of the queries and the keys
        ),
    ],
    ids=["GPT-2", "GPT-2 XL", "Llama 2", "Llama 3", "Llama 3.2", "Mixtral 8x7B", "Qwen3-30B-A3B"],
)
def test_parameter_counts_are_the_published_ones(build, args, published):
    with torch.device("meta"):
        assert sum(p.numel() for p in build(**args).parameters()) == published


@pytest.mark.parametrize("attention", ["fused", "unfused"])
def test_our_llama_computes_what_transformers_llama_does(attention):
    t = pytest.importorskip("transformers")
    ours = language.llama(**TINY, kv_heads=2, ffn=48, attention=attention)
    config = t.LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        rms_norm_eps=1e-5,
        initializer_range=0.3,
    )
    theirs = t.LlamaForCausalLM(config)
    projections = [
        [p for p in model.parameters() if p.ndim == 2] for model in (ours, theirs)
    ]  # both lists are in the order of use, and all norms start as ones
    for own, other in zip(*projections, strict=True):
        own.data = other.data
    tokens = torch.randint(50, (2, 12))
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("attention", ["fused", "unfused"])
@pytest.mark.parametrize("name", ["gpt", "llama"])
def test_flops_are_6n_plus_attention(name, attention):
    work = catalog.load(name, batch=3, model_args=TINY | {"attention": attention})
    in_products = sum(m.weight.numel() for m in work.module.modules() if isinstance(m, nn.Linear))
    per_token = 6 * in_products + 12 * TINY["layers"] * TINY["width"] * TINY["tokens"]
    assert count_flops(lambda: work.forward().backward()) == 3 * TINY["tokens"] * per_token


def test_our_mixture_computes_what_transformers_mixtral_does():
    t = pytest.importorskip("transformers")
    ours = language.moe(**TINY, kv_heads=2, head_dim=6, experts=5, expert_ffn=48)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 6}
    config = t.MixtralConfig(**sizes, num_local_experts=5, initializer_range=0.3, rope_theta=1e4)
    theirs = t.MixtralForCausalLM(config)
    matrices = [[p for p in model.parameters() if p.ndim > 1] for model in (ours, theirs)]
    for own, other in zip(*matrices, strict=True):
        own.data = other.data
    tokens = torch.randint(50, (2, 12))
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("experts", [3, 16])
def test_a_mixtures_flops_count_the_experts_that_are_used(experts):
    args = TINY | {"experts": experts, "top_k": 2, "expert_ffn": 20}
    work = catalog.load("moe", batch=3, model_args=args)
    in_a_layer = 4 * 32 * 32 + experts * 32 + 2 * 3 * 32 * 20
    per_token = 6 * (2 * in_a_layer + 50 * 32) + 12 * 2 * 32 * 12
    assert count_flops(lambda: work.forward().backward()) == 3 * 12 * per_token


def test_flops_are_right_where_torchs_own_counter_is_not():
    depthwise, x = nn.Conv2d(8, 8, 3, groups=8), torch.randn(1, 8, 10, 10, requires_grad=True)
    assert count_flops(lambda: depthwise(x).sum().backward()) == 3 * 2 * 8 * 8 * 8 * 9
    with torch.no_grad():
        lstm = nn.LSTM(4, 6)
        assert count_flops(lambda: lstm(torch.randn(5, 2, 4))) == 2 * 5 * 2 * 4 * 6 * (4 + 6)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
        weights = 4 * 8 * 8 + 2 * 8 * 16
        assert count_flops(lambda: layer(torch.randn(1, 5, 8))) == 2 * 5 * weights + 4 * 25 * 8


def test_several_targets_take_the_new_shape_too():
    batch = torch.randn(2, 4), (torch.randn(2, 4), torch.randn(2, 4))
    returned = nn.PReLU(), batch, lambda output, targets: (output - sum(targets)).square().mean()
    work = as_workload("net", returned, batch=None, usual_batch=2)
    assert [target.shape for target in reshaped(work, (6,)).targets] == [(2, 6), (2, 6)]


def test_a_model_that_returns_its_loss_is_trained_on_it_at_any_length():
    work = catalog.load(f"{ZOO}:summed", input_shape=[40])
    assert work.describe()["inputs"] == "8 x 40, 8 x 40"
    assert work.loss(loss := work.forward()) is loss


@pytest.mark.parametrize(
    ("function", "batch", "samples"),
    [("from_dataset", None, 3), ("from_loader", None, 5), ("from_loader", 8, 8)],
)
def test_a_dataset_or_a_loader_gives_its_first_batch(function, batch, samples):
    work = catalog.load(f"{ZOO}:{function}", Sizes(batch=3), batch=batch)
    assert torch.equal(work.args[0], torch.arange(3.0 * samples).view(-1, 3))
    expected = nn.functional.cross_entropy(work.forward(), torch.arange(samples) % 2)
    assert work.loss(work.forward()) == expected


def test_an_argument_that_a_model_lacks_is_named():
    with pytest.raises(RigError, match=r"llama: .*'depth'"):
        catalog.load("llama", model_args={"depth": 2})


def test_training_rows_follow_from_the_times_and_the_variants_are_checked(tmp_path):
    params = {
        "model": ["gpt", "llama"],
        "model_args": TINY,
        "batch": 32,
        "variants": ["autocast", "checkpointing"],
        "optimizer": ["Adam", {"name": "SGD"}],
    }
    found = run_ok(tmp_path, "training", params=params)
    plain = {"model": "llama", "variant": "plain"}
    seconds, flops = value(found, "time", **plain), value(found, "flops_per_step", **plain)
    assert value(found, "throughput", **plain) == pytest.approx(32 / seconds, rel=1e-5)
    assert value(found, "tokens_per_s", **plain) == pytest.approx(32 * 12 / seconds, rel=1e-5)
    peak = 1e9 * value(found, "peak")
    assert value(found, "mfu", **plain) == pytest.approx(100 * flops / seconds / peak, rel=1e-5)
    times = [rows(found, "time", model=m, variant="plain")[0]["samples"] for m in ("llama", "gpt")]
    (ratio,) = rows(found, "time_ratio", **plain, baseline="gpt")
    assert ratio["samples"] == pytest.approx(np.divide(*times), rel=1e-5)
    memory = {r["labels"]["variant"]: r["value"] for r in rows(found, "peak_memory", model="llama")}
    assert memory["checkpointing"] < memory["plain"] > memory["SGD"]
    assert value(found, "flops_per_step", model="llama", variant="checkpointing") == flops
    error = value(found, "relative_error", model="llama", variant="autocast", tensors="gradients")
    assert 1e-4 < error < 0.05 and caught(found) == {"gradients doubled"}


def test_a_compiled_step_that_is_wrong_is_reported_and_not_timed(tmp_path):
    (tmp_path / "nets.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        factor = self.factor if torch.compiler.is_compiling() else 1\n"
        "        return super().forward(x) * factor\n"
        "    def compile(self, **_):\n"
        "        super().compile(backend='aot_eager')  # inductor takes half a minute\n"
        "def build(factor):\n"
        "    net = Net(4, 4)\n"
        "    net.factor = factor\n"
        "    return net, torch.ones(2, 4)\n"
    )
    models = {n: {"uses": "nets.py:build", "args": {"factor": f}} for n, f in (("a", 1), ("b", 2))}
    source = (
        "from torchrig.core import locations\n"
        "from torchrig.params import Model\n"
        "from torchrig.core.sources import load_file\n"
        "def run(ctx, model: list[Model] = ['a', 'b']):\n"
        "    training = load_file(locations.EXPERIMENTS / 'training.py')\n"
        "    training.run(ctx, model=model, variants=['compile'])\n"
    )
    found = run_job(tmp_path, source, models=models)
    assert "'outputs as in the plain step' failed (model=b, variant=compile)" in found["reason"]
    assert {row["labels"]["model"] for row in rows(found, "time", variant="compile")} == {"a"}
    assert value(found, "compile_time", model="a") > 0


def test_half_precision_that_would_overrun_is_predicted_from_its_flops(monkeypatch, tmp_path):
    ctx, work = Context(torch.device("cpu"), tmp_path, "smoke"), catalog.load("mlp", batch=1000)
    monkeypatch.setattr(emulation, "_seconds_per_flop", lambda dtype: 1e-7 if dtype else 1e-11)
    flops = 1000 * (4 * 784 * 256 + 6 * 256 * 10)
    assert f"about {100 * flops * 1e-7:,.0f} s" in emulation.would_overrun(
        ctx, work, torch.bfloat16, 100
    )
    monkeypatch.setattr(emulation, "_seconds_per_flop", lambda dtype: 1e-9 if dtype else 1e-11)
    assert emulation.would_overrun(ctx, work, torch.bfloat16, 1) is None
    monkeypatch.setattr(emulation, "_seconds_per_flop", lambda _: 1e-9)
    assert emulation.would_overrun(ctx, work, torch.bfloat16, 100) is None


@pytest.mark.parametrize("params", [{}, {"variants": ["autocast"]}], ids=["default", "by name"])
def test_a_costly_variant_is_omitted_unless_it_was_asked_for(tmp_path, params):
    source = """
    from torchrig.core import locations
    from torchrig.features.training import emulation
    from torchrig.core.sources import load_file
    def run(ctx, **params):
        emulation._seconds_per_flop = lambda dtype: 1.0 if dtype else 1e-11
        load_file(locations.EXPERIMENTS / "training.py").run(ctx, model=["mlp"], **params)
    """
    found = run_ok(tmp_path, source, params=params)
    assert bool(rows(found, "time", variant="autocast")) == bool(params)
    assert ("emulates bfloat16" in omitted(found).get("autocast for mlp", "")) != bool(params)


def test_inference_gives_the_tail_of_single_calls_and_decodes_with_a_cache(tmp_path):
    pytest.importorskip("peft")
    models = ["gpt_small", f"{ZOO}:qwen", f"{ZOO}:lora", "mlp"]
    found = run_ok(tmp_path, "inference", params={"model": models, "batches": [2]})
    (latency,) = rows(found, "time", model="gpt_small")
    assert latency["calls_per_sample"] == 1 and len(latency["samples"]) >= 100
    assert value(found, "time_p99", model="gpt_small") == pytest.approx(
        np.percentile(latency["samples"], 99), rel=1e-5
    )
    decoded = {row["labels"]["model"] for row in rows(found, "tokens_per_s")}
    assert decoded == {"gpt_small", "zoo.py:qwen", "zoo.py:lora"}
    assert value(found, "time_to_first_token", model="gpt_small", prompt=12) > 0
    assert caught(found) == {"cache dropped"}


@pytest.mark.parametrize(
    ("gib", "millions"), [(7.6, 134), (22.0, 374), (39.4, 1159), (79.1, 1159), (139.8, 1159)]
)
def test_the_large_llama_is_what_its_name_says_and_its_state_leaves_room(gib, millions):
    model, batch = gpu_sized_models.choose_for_memory(gib * 2**30)
    with torch.device("meta"):
        work = catalog.load(model, batch=batch)
    count = work.describe()["parameters"]
    assert round(count / 1e6) == millions and work.dtype == torch.bfloat16
    assert 8 * count < gib * 2**30 / 4


@pytest.mark.parametrize(
    ("gib", "configured", "small"), [(8, set(), True), (8, {"model"}, False), (24, set(), False)]
)
def test_only_the_default_models_shrink_on_a_small_card(monkeypatch, gib, configured, small):
    monkeypatch.setattr(
        gpu_sized_models.devices, "describe", lambda _: {"memory_bytes": gib * 2**30}
    )
    ctx = SimpleNamespace(preset="full", device=torch.device("cuda"), configured=configured)
    assert gpu_sized_models.is_small_card(ctx) == small


def test_half_precision_weights_get_no_loss_scale_which_cuda_could_not_undo():
    cpu, work = torch.device("cpu"), catalog.load("mlp")
    assert Trainer([work], cpu, torch.bfloat16).scaler.is_enabled()
    work.module.bfloat16()
    assert not Trainer([work], cpu, torch.bfloat16).scaler.is_enabled()


@pytest.mark.slow
def test_a_model_with_half_the_batch_is_compared_for_each_sample(tmp_path):
    (tmp_path / "nets.py").write_text(
        "import torch\n"
        "def whole(): return torch.nn.Linear(8, 8), torch.ones(8, 8)\n"
        "def half(): return torch.nn.Linear(8, 8), torch.ones(4, 8)\n"
    )
    models = ["nets.py:whole", "nets.py:half"]
    found = run_ok(tmp_path, "training", params={"model": models})
    (ratio,) = rows(found, "time_ratio")
    whole, half = (rows(found, "throughput", model=name)[0]["samples"] for name in models)
    assert ratio["per"] == "sample"
    expected = [a / b for a, b in zip(whole, half, strict=True)]
    assert ratio["samples"] == pytest.approx(expected, rel=1e-5)
