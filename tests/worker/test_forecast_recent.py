"""Forecasts with float8, Blackwell, experts and long context, against formulas."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from jobs import run_ok, value

import torchrig
from benchmarks import forecast_accuracy, published
from torchrig.core.errors import RigError
from torchrig.features.forecast import api, equal_blocks, machines, measured_machine
from torchrig.features.forecast.answers import side_by_side
from torchrig.features.forecast.fitted import EAGER, FUSED, TIME_RANGES
from torchrig.features.forecast.forecaster import Forecaster
from torchrig.features.forecast.layouts import ParallelLayout
from torchrig.features.forecast.sizing import StepSizer, TensorSizing
from torchrig.features.forecast.traced_model import TracedModel

LAYERS, WIDTH, FFN, TOKENS, EXPERTS, TOP_K = 6, 2048, 1024, 8192, 16, 4
SHAPE = {"layers": LAYERS, "width": WIDTH, "heads": 16, "kv_heads": 4, "tokens": TOKENS}
SHAPES = {"llama": SHAPE, "moe": SHAPE | {"experts": EXPERTS, "top_k": TOP_K, "expert_ffn": FFN}}
IN_EXPERTS = LAYERS * EXPERTS * 3 * WIDTH * FFN


@cache
def traced(name):
    return TracedModel(api.load_model(name, SHAPES[name]), torch.bfloat16)


def weights(name):
    return sum(p.numel() for p in traced(name).work.module.parameters())


def forecaster(name, gpu="h100-80gb", precision="mixed", software=FUSED, **assumed):
    usual = {"optimizer": None, "float32_gradients": False, "imbalance": 1, "anchor": None}
    machine = machines.built_in(gpu, None, None).running(software)
    return Forecaster(
        traced(name), machine, precision, 64, api.parse_assumptions(**usual | assumed)
    )


@pytest.mark.parametrize("name", ["llama", "moe"])
def test_equal_blocks_traced_once_give_what_tracing_them_all_gives(name, monkeypatch):
    once = forecaster(name)
    monkeypatch.setattr(equal_blocks, "_longest_equal_run", lambda model: [])
    whole = TracedModel(traced(name).work, torch.bfloat16)
    assert len(whole.step(1).trace.operators) > 1.5 * len(once.traced.step(1).trace.operators)
    every = Forecaster(whole, once.machine, "mixed", 64)
    for layout in (
        ParallelLayout(8, sharding="fsdp", checkpointing="full"),
        ParallelLayout(2, 2, 2, 2, "zero1", sequence_parallel=True),
    ):
        found, expected = once.forecast_layout(layout), every.forecast_layout(layout)
        assert found.step_s == pytest.approx(expected.step_s, rel=0.005)
        assert found.peak_bytes == pytest.approx(expected.peak_bytes, rel=0.005)
        assert found.ideal_s == pytest.approx(expected.ideal_s)


def test_a_rank_holds_its_share_of_the_experts_and_mfu_counts_those_that_are_used():
    found = forecaster("moe").forecast_layout(ParallelLayout(8, ep=4))
    assert found.memory.weights == 2 * (weights("moe") - IN_EXPERTS * 3 / 4)
    looked_up = traced("moe").work.module.get_parameter("embedding.weight").numel()
    used = weights("moe") - looked_up - IN_EXPERTS * (1 - TOP_K / EXPERTS)
    flops = 64 * TOKENS * (6 * used + 12 * LAYERS * WIDTH * TOKENS)
    assert found.ideal_s == pytest.approx(flops / 8 / 989.4e12, rel=0.001)


def test_experts_multiply_their_own_rows_and_every_choice_travels_four_times():
    step = traced("moe").step(2)
    work, rows = StepSizer(step).operator_work(TensorSizing(2, ep=4)), 2 * TOKENS * TOP_K
    of_experts = work.matmuls[step.operator_experts[step.matmul_operators] > 0]
    assert set(of_experts[:, 0]) == {EXPERTS / 4}
    assert all(rows / (EXPERTS / 4) in sizes for sizes in of_experts[:, 1:])
    assert work.routed_bytes @ step.repeats[step.operator_block] == 4 * LAYERS * rows * WIDTH * 2


def test_imbalance_is_stated_and_costs_time_and_memory_only_with_ep():
    even, uneven = forecaster("moe"), forecaster("moe", imbalance=2)
    split, whole = ParallelLayout(8, micro_batch=8, ep=8), ParallelLayout(8, micro_batch=8)
    assert uneven.forecast_layout(split).step_s > 1.1 * even.forecast_layout(split).step_s
    assert uneven.forecast_layout(split).peak_bytes > even.forecast_layout(split).peak_bytes
    assert uneven.forecast_layout(whole) == even.forecast_layout(whole)
    assert "2 times the mean" in " ".join(uneven.answer(8, [{"ep": 8}]).notes)


@pytest.mark.parametrize("layouts", [[{"ep": 2}], [{"ep": 8}, {"ep": 2}], [{}]])
def test_an_imbalance_above_ep_is_refused(layouts):
    with pytest.raises(RigError, match=r"imbalance of 2\.5 is above"):
        forecaster("moe", imbalance=2.5).answer(8, layouts)


def test_no_rank_gets_more_than_all_the_tokens():
    pair = ParallelLayout(8, ep=2)
    at_most, beyond = forecaster("moe", imbalance=2), forecaster("moe", imbalance=3)
    assert beyond.forecast_layout(pair) == at_most.forecast_layout(pair)  # as a search has it
    assert len(at_most.answer(8, [{}, {"ep": 2}])) == 2
    with pytest.raises(RigError, match="largest possible ep, 2"):
        beyond.answer(2, None)


def test_activations_are_offloaded_only_when_asked_and_that_takes_time():
    gb200 = forecaster("llama", "gb200")
    layout = ParallelLayout(1, micro_batch=64)
    kept = gb200.forecast_layout(layout)
    assert kept.offloaded_bytes == 0
    assert kept.peak_bytes == forecaster("llama", "b200").forecast_layout(layout).peak_bytes
    assert kept.peak_bytes > gb200.machine.memory_bytes and kept.fits == "no"
    assert not any(forecast.offloaded_bytes for forecast in gb200.search(1))

    moved = gb200.forecast_layout(replace(layout, offload=0.5))
    assert kept.peak_bytes - moved.peak_bytes == pytest.approx(moved.offloaded_bytes, rel=0.02)
    assert moved.step_s > kept.step_s
    over_pcie = forecaster("llama", "b200").forecast_layout(replace(layout, offload=0.9))
    assert over_pcie.step_s > 2 * over_pcie.offloaded_bytes / 64e9


@pytest.mark.slow
def test_every_recorded_layout_has_its_offload_if_one_has(tmp_path):
    layouts = [{"offload": 0.5}, {"tp": 2}]
    record = run_ok(tmp_path, "forecast", params={"layouts": layouts})
    moved, kept = record["tables"]["Forecast parts"]
    assert moved["offloaded_bytes"] > 0 and kept["offloaded_bytes"] == 0


def test_the_range_widens_with_the_share_of_an_assumed_network():
    def upper_end(layout, gpu="h100-80gb", node_gbps=None):
        machine = machines.built_in(gpu, None, node_gbps).running(FUSED)
        forecast = Forecaster(traced("llama"), machine, "mixed", 64).forecast_layout(layout)
        return forecast.step_range_s[1] / forecast.step_s

    usual = pytest.approx(TIME_RANGES[FUSED][1])
    pipeline = ParallelLayout(1, tp=4, pp=4)
    assert upper_end(ParallelLayout(1, tp=4, pp=2)) == usual
    assert upper_end(pipeline, gpu="gb200") == usual  # within one rack's NVLink
    assert 2 < upper_end(pipeline) < upper_end(pipeline, node_gbps=400)
    one_reduction = upper_end(ParallelLayout(16))
    assert TIME_RANGES[FUSED][1] < one_reduction < upper_end(ParallelLayout(16, sharding="fsdp"))


def test_the_eager_range_reaches_down_to_todays_attention_kernels():
    eager = forecaster("llama", software=EAGER).forecast_layout(ParallelLayout(8, micro_batch=2))
    assert eager.time_range[0] < 0.8 * TIME_RANGES[EAGER][0]  # at 8,192 tokens


def test_context_parallelism_divides_the_activations_and_not_the_weights():
    own = forecaster("llama")
    whole, split = (
        own.forecast_layout(ParallelLayout(8 // cp, micro_batch=8, cp=cp)).memory for cp in (1, 4)
    )
    assert split.activations == pytest.approx(whole.activations / 4, rel=0.02)
    assert split.weights == whole.weights


def test_a_search_splits_experts_and_long_sequences():
    found = [each.chosen for each in forecaster("moe").search(8)]
    assert {each.ep for each in found} == {1, 2, 4, 8} and {each.cp for each in found} == {1, 2}
    assert all(each.gpus == 8 and each.dp * each.tp * each.cp % each.ep == 0 for each in found)


def test_float8_is_faster_by_less_than_its_matmuls_and_keeps_a_copy_of_the_weights():
    layout = ParallelLayout(8, micro_batch=4)
    half, eighth = (
        forecaster("llama", "b200", each).forecast_layout(layout) for each in ("mixed", "float8")
    )
    assert 1.05 < half.step_s / eighth.step_s < 2630 / 1560
    blocks = traced("llama").work.module.blocks.parameters()
    copies = sum(p.numel() for p in blocks if p.ndim == 2)
    assert eighth.memory.weights - half.memory.weights == copies


def test_a_rack_of_gb200s_needs_no_network():
    def step_s(gpu, gbps):
        machine = machines.built_in(gpu, None, gbps).running(FUSED)
        return (
            Forecaster(traced("moe"), machine, "mixed", 64)
            .forecast_layout(ParallelLayout(64, ep=16))
            .step_s
        )

    assert step_s("gb200", 1) == step_s("gb200", 3200)
    assert step_s("b200", 1) > 10 * step_s("b200", 3200)


@pytest.mark.parametrize(
    ("assumed", "state", "gradient"),
    [
        ({}, 12, 2),
        ({"optimizer": "SGD"}, 4, 2),
        ({"optimizer": {"name": "SGD", "momentum": 0.9}}, 8, 2),
        ({"float32_gradients": True}, 12, 4),
    ],
)
def test_memory_follows_the_optimizer_and_the_gradients_dtype(assumed, state, gradient):
    found = forecaster("llama", **assumed).forecast_layout(ParallelLayout(8))
    assert found.memory.optimizer == state * weights("llama")
    assert found.memory.gradients == pytest.approx(gradient * weights("llama"), rel=0.01)


def test_time_follows_the_optimizer_and_the_gradients_dtype():
    changes = [{"optimizer": "SGD"}, {}, {"float32_gradients": True}, {"optimizer": "Muon"}]
    times = [
        forecaster("llama", **each).forecast_layout(ParallelLayout(64)).step_s for each in changes
    ]
    assert times[0] < times[1] < min(times[2:])


def test_the_default_software_and_the_range_follow_what_is_forecast():
    small = {"layers": 2, "tokens": 64}
    found = {
        "old": torchrig.forecast("llama_small", small, layouts={"sharding": "zero3"}),
        "new": torchrig.forecast("llama_small", small, layouts={"cp": 2}),
        "sparse": torchrig.forecast("moe_small", small, layouts={"ep": 2}),
    }
    assert found["old"][0].layout["sharding"] == "fsdp"
    assert "eager software" in found["old"].title and "fused software" in found["new"].title
    widths = [each[0].step_range_s[1] / each[0].step_range_s[0] for each in found.values()]
    assert max(widths[:2]) <= 1.7 and 1.8 <= widths[2] <= 2.5
    assert [line.split()[0] for line in side_by_side(found)][-3:] == list(found)
    assert found["old"][0].time_range == TIME_RANGES[EAGER]


def collectives_record(nodes, gb_per_s):
    labels = {"operation": "all_reduce", "ranks": 8 * nodes}
    rows = [
        {"metric": "bus_bandwidth", "value": rate, "labels": labels | {"bytes": size}}
        for size, rate in ((1024, 0.01), (2**30, gb_per_s))
    ]
    ranks = [{"host": f"node{rank // 8}"} for rank in range(8 * nodes)]
    return {"status": "ok", "rows": rows, "environment": {"parts": [{"ranks": ranks}]}}


def test_records_from_several_nodes_give_the_network(monkeypatch):
    records = [collectives_record(2, 200), collectives_record(64, 13)]
    monkeypatch.setattr(measured_machine, "read_records", lambda _: records)
    machine = api.choose_machine("h100-80gb", "results", "mixed", 512, None, None)
    for nodes, rate in ((2, 200e9), (64, 13e9), (128, 13e9)):
        ranks, size = 8 * nodes, np.array(1e12)
        seconds = machine.network.collective_s("all_reduce", size, ranks, 1)
        assert 2 * (ranks - 1) / ranks * size / seconds == pytest.approx(rate, rel=0.01)
    measured = Forecaster(traced("llama"), machine, "mixed", 512).answer(512, [{}])
    assert "measured on up to 64 nodes" in measured.notes[0]
    assert measured[0].time_range[1] == TIME_RANGES[EAGER][1]
    beyond = Forecaster(traced("llama"), machine, "mixed", 2048).answer(2048, [{}])
    assert beyond[0].time_range[1] > 2
    assert "assumed to give 85%" in forecaster("llama").answer(64, [{}]).notes[0]


def test_an_anchored_forecast_gives_the_measured_run_again(tmp_path):
    run = run_ok(tmp_path, "training", params={"model": ["llama_small"]})
    (file := tmp_path / "record.json").write_text(json.dumps(run))
    batch = round(value(run, "time") * value(run, "throughput"))
    work = api.load_model("llama_small", {"tokens": 16})
    name = run["environment"]["parts"][0]["hardware"]["name"]
    machine = replace(machines.built_in("h200", None, None), name=name)
    anchored = api.parse_assumptions(None, False, 1, file)
    own = api.build_forecaster(work, machine, "mixed", batch, None, assumptions=anchored)
    found = own.answer(1, [{"micro_batch": batch}])
    assert found[0].step_s == pytest.approx(value(run, "time"))
    assert "anchored on a measured run" in found.title
    with pytest.raises(RigError, match="the forecast is for NVIDIA H100"):
        torchrig.forecast("llama_small", {"tokens": 16}, anchor=file)
    with pytest.raises(RigError, match=r"a sample of .* takes"):
        api.build_forecaster(
            traced("llama").work, own.machine, "mixed", 8, None, assumptions=anchored
        )


def test_transformers_mixture_of_experts_is_split_as_ours_is():
    transformers = pytest.importorskip("transformers")
    config = transformers.MixtralConfig(num_hidden_layers=5, use_cache=False)

    def mixtral():
        return transformers.MixtralForCausalLM(config), torch.zeros(2, 256, dtype=torch.int64)

    whole, split = torchrig.forecast(mixtral, layouts=[{}, {"ep": 8}])
    assert whole.memory.weights - split.memory.weights == 2 * 5 * 7 * 3 * 4096 * 14336


def test_published_float8_runs_fit_and_llamas_are_within_the_target(shared):
    for run in published.bridge():
        if run.release == "26.04":
            found = forecast_accuracy.forecaster(run.model, run.gpu, "float8", run.batch)
            found = found.forecast_layout(run.layout)
            low, high = found.step_range_s
            assert low < run.step_s < high and found.fits != "no"
            if run.model != published.QWEN:
                assert found.step_s == pytest.approx(run.step_s, rel=0.12)
