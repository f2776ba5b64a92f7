"""Expert and context parallelism, meshes, fused layers, and models that are built in shards."""

from pathlib import Path

import pytest
import torch
from jobs import caught, omitted, rows, run_job, run_ok, value
from torch import nn

from torchrig.core.errors import RigError
from torchrig.features.parallel.context import tokens
from torchrig.features.parallel.context.mixing import refuse_other_mixing
from torchrig.features.parallel.expert.layers import find_experts
from torchrig.features.parallel.graph import CannotSplit
from torchrig.features.parallel.tensor import plans
from torchrig.features.parallel.tensor.local_shapes import fit_to_shards, restore_layout
from torchrig.models import catalog
from torchrig.models.meta_init import materialize, without_weights
from torchrig.params import DefinedModel
from torchrig.torch_internals import ring_attention

ZOO = Path(__file__).with_name("sparse_and_long.py")
TINY = {"width": 32, "heads": 4, "vocab": 64}
CPU = torch.device("cpu")


def load(function, **args):
    if function in ("from_transformers", "vision"):
        pytest.importorskip("timm" if function == "vision" else "transformers")
    work = catalog.load(f"{ZOO}:{function}", model_args=args)
    work.module.eval()
    return work


def run_on(folder, experiment, models, ranks=2, **params):
    """`models` maps a name to the arguments of a function in the zoo, which is under `uses`."""
    pytest.importorskip("transformers")
    defined = {
        name: {"uses": f"{ZOO}:{args.pop('uses', 'from_transformers')}", "args": args}
        for name, args in models.items()
    }
    params |= {"model": list(models)}
    return run_ok(folder, experiment, ranks=ranks, threads=ranks, params=params, models=defined)


def timed(found):
    own = [row["labels"] for row in rows(found, "time") if row["labels"]["ranks"] > 1]
    return {(labels["model"], labels["strategy"]) for labels in own}


def sent(found, **labels):
    table = found["tables"]["Collectives in one step, on rank 0"]
    return {r["collective"]: r["bytes"] for r in table if labels.items() <= r.items()}


def test_experts_get_the_routers_tokens_and_the_bytes_follow(tmp_path):
    args = TINY | {"layers": 1, "experts": 4, "expert_ffn": 16}
    params = {"model_args": args, "strategies": ["ep"]}
    found = run_ok(tmp_path, "expert_parallel", ranks=2, params=params)
    assert caught(found) >= {
        "expert gradients scaled by the wrong group's size",
        "tokens returned in the wrong order",
    }
    work, choices = catalog.load("moe_small", batch=4, model_args=args | {"tokens": 8}), []
    work.module.blocks[0].mlp.experts.register_forward_pre_hook(lambda _, a: choices.append(a[1]))
    work.forward()
    loads = choices[0].flatten().bincount().tolist()
    assert [row["value"] for row in rows(found, "expert_load")] == loads
    assert value(found, "rank_load", rank=0) == sum(loads[:2])
    assert value(found, "load_imbalance") == max(sum(loads[:2]), sum(loads[2:])) / 32
    # Rank 0's 32 rows go out and come back, as do those that it gets, and so do the counts.
    assert sent(found)["all_to_all"] == 2 * (32 + sum(loads[:2])) * 32 * 4 + 4 * 2 * 8
    assert rows(found, "imbalance_wait") and rows(found, "speedup", strategy="ep")


@pytest.mark.slow
def test_stacked_experts_match_also_when_a_rank_gets_no_token(tmp_path):
    models = {"qwen": {"family": "Qwen3Moe"}, "idle": {"uses": "stacked_for_one_rank"}}
    found = run_on(tmp_path, "expert_parallel", models, strategies=["ep_fsdp2"])
    assert timed(found) == {("qwen", "ep_fsdp2"), ("idle", "ep_fsdp2")}
    assert [row["value"] for row in rows(found, "rank_load", model="idle")] == [32, 0]


@pytest.mark.slow
def test_listed_experts_that_no_token_chose_are_not_decayed_on_a_mesh(tmp_path):
    options = {"experts": "*.specialists", "optimizer": "AdamW", "mesh": {"dp": 2, "ep": 2}}
    models = {"listed": {"uses": "listed", "favourites": 2}}
    found = run_on(tmp_path, "expert_parallel", models, 4, **options)
    assert timed(found) == {("listed", "ep_fsdp2")}
    first_layer = found["tables"]["Tokens in each layer"][0]
    assert (first_layer["by expert"], first_layer["by rank"]) == ("48 48 0 0", "48 0 48 0")


@pytest.mark.parametrize("pattern", ["*.specialists", "*.specialists.*", "[12]"])
def test_a_pattern_names_the_list_its_members_or_its_holder(pattern):
    assert find_experts(load("listed"), pattern, 2) == ["1.specialists", "2.specialists"]


def test_experts_that_cannot_be_split_are_refused_with_the_cause():
    with pytest.raises(CannotSplit, match="Name them with `experts`"):
        find_experts(load("listed"), None, 2)
    with pytest.raises(RigError, match="matches no module"):
        find_experts(load("listed"), "*.specialist", 2)
    with pytest.raises(RigError, match="4 experts do not divide by 3 ranks"):
        find_experts(load("listed"), "*.specialists", 3)


@pytest.mark.slow
def test_context_parallelism_on_four_ranks_sends_grouped_heads_once(tmp_path):
    params = {"model_args": TINY | {"kv_heads": 2, "layers": 1}, "lengths": [16, 32]}
    found = run_ok(tmp_path, "context_parallel", ranks=4, threads=4, params=params)
    assert caught(found) >= {
        "positions restart on each rank",
        "causal mask on the local part alone",
    }
    head = 8 * 8 * 4  # bytes of one head of a rank's 8 tokens
    at = {"sequence_length": 32}
    assert sent(found, strategy="ring", **at)["all_to_all"] == (3 + 3 + 4) * 2 * 2 * head
    assert sent(found, strategy="all_to_all", **at)["all_to_all"] == 2 * 4 * 4 * head
    whole = value(found, "activation_memory", strategy="single device", **at)
    half = value(found, "activation_memory", strategy="single device", sequence_length=16)
    assert whole == pytest.approx(2 * half, rel=0.01)
    for strategy in ("ring", "all_to_all"):
        assert 0.2 < value(found, "activation_memory", strategy=strategy, **at) / whole < 0.27


@pytest.mark.slow
def test_positions_masks_and_unequal_labels_come_out_right_in_others_models(tmp_path):
    models = {"llama": {}, "padded": {"padded": True}, "encoder": {"uses": "encoder"}}
    models |= {kind: {"uses": "decoder", "kind": kind} for kind in ("plain", "shifted", "window")}
    found = run_on(tmp_path, "context_parallel", models, lengths=[16])
    assert timed(found) == {(m, strategy) for m in models for strategy in ("ring", "all_to_all")}

    def noted(words):
        return {each["text"].split(":")[0] for each in found["findings"] if words in each["text"]}

    assert noted("only attention is split") == {"window"}
    assert noted("gathered after its last block") == {"shifted", "encoder"}
    assert noted("keys and values are all-gathered") == {"padded", "encoder", "window"}


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_balanced_order_gives_each_rank_equal_causal_work(ranks):
    order = tokens.token_order(32, ranks, True, CPU)
    assert sorted(order.flatten().tolist()) == list(range(32))
    assert len(set((order + 1).sum(1).tolist())) == 1


class Pooled(nn.Linear):
    def forward(self, x):
        return super().forward(x.cumsum(1))


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("smooth", nn.Conv1d(16, 16, 3, padding=1)),
        ("out", Pooled(16, 16)),
    ],
)
def test_a_module_that_mixes_tokens_is_named(name, module):
    work = load("decoder")
    refuse_other_mixing(work, CPU)
    setattr(work.module.blocks[1], name, module)
    with pytest.raises(CannotSplit, match=rf"blocks.1.{name} \({type(module).__name__}\) mixes"):
        refuse_other_mixing(work, CPU)


def test_attention_by_hand_is_named():
    work = catalog.load("llama_small", model_args=TINY | {"attention": "unfused", "tokens": 12})
    with pytest.raises(CannotSplit, match=r"blocks.0.attention \(SelfAttention\) mixes tokens"):
        refuse_other_mixing(work, CPU)


@pytest.mark.parametrize("has_flash", [False, True])
def test_the_gpu_kernels_take_the_rings_arguments(monkeypatch, has_flash):
    monkeypatch.setattr(ring_attention, "_has_flash", lambda _: has_flash)
    query = torch.empty(2, 4, 40, 16, dtype=torch.bfloat16, device="meta")
    key = value = query[:, :2, :20]
    options = {"is_causal": False, "scale": None}
    out, logsumexp, *state = ring_attention.forward_block(query, key, value, **options)
    tensors = {"query": query, "key": key, "value": value, "out": out, "logsumexp": logsumexp}
    gradients = ring_attention.backward_block(gradient=out, **tensors, **options, state=state)
    assert logsumexp.shape == (2, 4, 40)
    assert [each.shape for each in gradients] == [query.shape, key.shape, value.shape]


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh",
    [{"dp": 2, "tp": 2}, {"dp": 2, "cp": 2}, {"tp": 2, "ep": 2}, {"ep": 2, "cp": 2}],
    ids=str,
)
def test_kinds_combine_on_four_ranks(tmp_path, mesh):
    params = {"model": ["moe_small"], "model_args": TINY | {"expert_ffn": 16}, "mesh": mesh}
    found = run_ok(tmp_path, "data_parallel", ranks=4, params=params)
    names = {check["name"] for check in found["checks"] if not check["control"]}
    assert names >= {"gradients match", "updated weights match", "collectives match theory"}
    assert {"all_gather", "reduce_scatter"} <= sent(found).keys()


PHI3 = {"*.qkv_proj": "column", "*.gate_up_proj": "column", "*.o_proj": "row", "*.down_proj": "row"}


@pytest.mark.parametrize(
    ("function", "args", "plan", "layer", "first_rank"),
    [
        ("vision", {}, None, "blocks.0.attn.qkv", [(0, 16), (32, 48), (64, 80)]),
        ("from_transformers", {"family": "Phi3"}, PHI3, "qkv_proj", [(0, 16), (32, 40), (48, 56)]),
        ("from_transformers", {"family": "Phi3"}, PHI3, "gate_up_proj", [(0, 24), (48, 72)]),
        ("from_transformers", {"family": "GPT2"}, None, "c_attn", [(0, 16), (32, 48), (64, 80)]),
    ],
)
def test_each_part_of_a_fused_layer_is_split_on_its_own(function, args, plan, layer, first_rank):
    work = load(function, **args)
    layers = plans.resolve(plans.given_or_own(work, plan), work.module, 2)
    name = next(f"{each}.weight" for each in layers if each.endswith(layer))
    before = work.module.get_parameter(name).detach().clone()
    restore = fit_to_shards(work, layers, 2, CPU)
    after, dense = work.module.get_parameter(name), before.T if layer == "c_attn" else before
    assert torch.equal(after.chunk(2)[0], torch.cat([dense[a:b] for a, b in first_rank]))
    assert torch.equal(restore_layout(restore, name, after), before)


def test_a_fused_layer_that_cannot_be_split_is_named_with_a_hint():
    with pytest.raises(CannotSplit, match=r"0.qkv is a fused layer.*its own attributes"):
        fit_to_shards(load("fixed_sizes"), {"0.qkv": "column", "0.proj": "row"}, 2, CPU)


@pytest.mark.slow
def test_attention_that_reads_its_width_from_its_input_is_split(tmp_path):
    """On three ranks, a shard of `qkv` is as wide as the input."""
    params = {
        "model": [f"{ZOO}:width_from_input"],
        "plan": {"*qkv": "column", "*proj": "row"},
        "strategies": ["own", "dtensor"],
    }
    found = run_ok(tmp_path, "tensor_parallel", ranks=3, params=params)
    checks = [check for check in found["checks"] if check["name"] == "weight gradients match"]
    assert {check["labels"]["strategy"] for check in checks} == {"own", "dtensor"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "params", "first", "second"),
    [
        ("tensor_parallel", {"model": ["gpt"]}, "own", "dtensor"),
        ("model_parallel", {"model": ["gpt"], "schedules": ["1f1b"]}, "split", "1f1b"),
        ("expert_parallel", {"model": ["moe"]}, "ep", "ep_fsdp2"),
    ],
)
def test_a_large_model_is_timed_in_shards_against_the_first_that_fits(
    tmp_path, experiment, params, first, second
):
    params |= {"model_args": TINY | {"layers": 3}, "check_args": {"layers": 2}}
    found = run_ok(tmp_path, experiment, ranks=2, params=params)
    assert {row["labels"]["checked_with"] for row in found["rows"]} == {"layers=2"}
    (speedup,) = rows(found, "speedup")
    assert (speedup["labels"]["strategy"], speedup["labels"]["baseline"]) == (second, first)
    times = [rows(found, "time", strategy=name)[0]["samples"][0] for name in (first, second)]
    assert speedup["samples"][0] == pytest.approx(times[0] / times[1], rel=1e-5)
    assert "not timed in turns" in str(speedup["warnings"])


def test_a_model_that_is_too_large_is_told_what_it_needs(tmp_path):
    huge = {"model": ["llama"], "model_args": {"layers": 40, "width": 16384}}
    parameters = 40 * (4 * 16384**2 + 3 * 16384 * 43776 + 2 * 16384) + 2 * 32000 * 16384 + 16384
    found = run_job(tmp_path / "whole", "tensor_parallel", ranks=2, params=huge)
    assert found["status"] == "crashed" and "Give `check_args`" in found["reason"]
    params = huge | {"check_args": {"layers": 1, "width": 64}, "mesh": {"dp": 2}}
    found = run_job(tmp_path / "shards", "data_parallel", ranks=2, params=params)
    assert found["status"] == "skipped" and f"{8 * parameters:,} bytes" in found["reason"]
    reasons = omitted(found)
    assert f"({16 * parameters:,} bytes)" in reasons.pop("single device for llama")
    assert [f"({8 * parameters:,} bytes)" in reason for reason in reasons.values()] == [True]


def test_materializing_keeps_ties_and_buffers():
    with without_weights():
        model = catalog.load(DefinedModel("gpt_small", args=TINY)).module
    model.register_buffer("table", torch.arange(3.0))
    materialize(model, CPU)
    assert model.head.weight is model.embedding.weight and model.table.tolist() == [0, 1, 2]
    assert 0.1 < model(torch.randint(64, (2, 8))).std() < 10
