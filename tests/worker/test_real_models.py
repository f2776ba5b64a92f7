"""The parallel experiments on the models that people train, each against one device."""

from pathlib import Path

import pytest
from jobs import omitted, rows, run_job, run_ok

from torchrig.core.errors import RigError
from torchrig.features.parallel.graph import CannotSplit
from torchrig.features.parallel.pipeline.stages import Splitter
from torchrig.features.parallel.tensor import plans
from torchrig.models import catalog

ZOO = Path(__file__).with_name("zoo.py")
SENT = "Collectives in one step, on rank 0"


def zoo(*functions):
    if {"llama", "qwen", "gpt2", "lora"} & set(functions):
        pytest.importorskip("transformers")
        pytest.importorskip("peft")
    return [f"{ZOO}:{function}" for function in functions]


def timed(found, **labels):
    return {
        r["labels"]["model"] for r in rows(found, "speedup", **labels) if r["labels"]["ranks"] > 1
    }


def sent(found, model, strategy):
    lines = [r for r in found["tables"][SENT] if (r["model"], r["strategy"]) == (model, strategy)]
    return {line["collective"]: (line["count"], line["bytes"]) for line in lines}


@pytest.mark.slow
def test_language_models_run_in_every_schedule_and_tied_weights_are_summed(tmp_path):
    models = zoo("llama", "qwen", "gpt2", "lora")
    params = {"model": models, "micro_batches": [2], "schedules": ["1f1b", "interleaved"]}
    found = run_ok(tmp_path, "model_parallel", ranks=2, params=params)
    assert len(timed(found, strategy="1f1b")) == len(timed(found, strategy="interleaved")) == 4
    hidden, embedding = 4 * 4 * 6 * 32, 4 * 61 * 32
    assert sent(found, "zoo.py:llama", "1f1b") == {"send": (2, 2 * hidden)}
    assert sent(found, "zoo.py:qwen", "1f1b")["all_reduce"] == (1, embedding)
    assert not [finding for finding in found["findings"] if finding["alarm"]]


def test_several_tensors_cross_several_cuts(tmp_path):
    params = {"model": zoo("tangle"), "cuts": ["frozen", "blocks.1"], "schedules": ["gpipe"]}
    env = {"MALLOC_PERTURB_": "165"}  # so that an uninitialised index is always out of range
    found = run_ok(tmp_path, "model_parallel", ranks=3, threads=3, params=params, env=env)
    assert timed(found, strategy="gpipe") == {"zoo.py:tangle"}
    splitter = Splitter(work := catalog.load(*zoo("tangle")))
    first, _ = splitter.stages(splitter.positions(["blocks.1"]))
    assert len(first(chunk=work)) == 5  # the skip, the router's two, and each block's own


def test_a_cut_that_a_hidden_tensor_crosses_is_refused_by_the_modules_name():
    with pytest.raises(CannotSplit, match="first keeps a tensor that is used later"):
        Splitter(catalog.load(*zoo("hoarder"))).positions(["first"])


@pytest.mark.slow
def test_tensor_parallelism_follows_the_models_own_plan(tmp_path):
    models = zoo("llama", "qwen", "lora", "fixed_heads", "gpt2")
    params = {"model": models, "strategies": ["own", "dtensor"]}
    found = run_ok(tmp_path, "tensor_parallel", ranks=2, params=params)
    assert len(timed(found, strategy="own")) == len(timed(found, strategy="dtensor")) == 5
    # In each of two layers: five columns and two rows, and for Qwen two norms too.
    assert sent(found, "zoo.py:llama", "own")["all_reduce"][0] == 2 * 7
    assert sent(found, "zoo.py:qwen", "own")["all_reduce"][0] == 2 * 9


def test_a_plan_that_cannot_work_names_the_module_and_the_cause():
    work = catalog.load(*zoo("llama"), model_args={"kv_heads": 1})
    with pytest.raises(RigError, match="k_proj: 1 heads do not divide by 2"):
        plans.resolve(plans.own_plan(work.module), work.module, 2)
    with pytest.raises(CannotSplit, match="fc2 is split by column, and no row layer follows"):
        plans.replicated_inside(catalog.load("mlp"), {"fc2": "column"})


@pytest.mark.slow
def test_data_parallelism_takes_unused_and_frozen_weights_and_sees_unequal_shares(tmp_path):
    models = [*zoo("routed", "padded", "summed", "lora"), "resnet_small"]
    params = {"model": models, "strategies": ["ddp", "fsdp2"], "steps": 16}
    found = run_ok(tmp_path, "data_parallel", ranks=2, params=params)
    assert (len(timed(found, strategy="ddp")), len(timed(found, strategy="fsdp2"))) == (5, 4)
    assert "unused on only some ranks" in omitted(found)["fsdp2 for zoo.py:routed"]
    padded, summed = (finding["text"] for finding in found["findings"] if finding["alarm"])
    assert padded.startswith("zoo.py:padded") and "unequal token counts (64, 8)" in padded
    assert summed.startswith("zoo.py:summed") and "The loss is a sum" in summed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "numbers"), [({"name": "SGD", "momentum": 0.9}, 1), (f"{ZOO}:squashing_sgd", 0)]
)
def test_the_chosen_optimizer_is_the_one_that_is_checked_and_counted(tmp_path, optimizer, numbers):
    params = {"model": ["mlp"], "optimizer": optimizer, "strategies": ["ddp", "zero1", "fsdp2"]}
    found = run_job(tmp_path, "data_parallel", ranks=2, params=params | {"steps": 16})
    assert found["status"] == "ok", found["reason"]
    weights, state = (
        rows(found, "state_per_rank", strategy="ddp", state=kind)[0]["value"]
        for kind in ("parameters", "optimizer")
    )
    assert state == numbers * weights
    assert rows(found, "speedup", strategy="zero1")


GROUPS = """
import torch
def adamw(model):
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == m] for m in (True, False))
    return torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}], 1e-7)
"""


@pytest.mark.slow
def test_zero1_shards_the_state_of_an_optimizer_with_parameter_groups(tmp_path):
    (tmp_path / "groups.py").write_text(GROUPS)
    params = {"model": ["mlp"], "optimizer": "groups.py:adamw", "strategies": ["zero1"]}
    found = run_ok(tmp_path, "data_parallel", ranks=2, params=params | {"steps": 16})
    state = {r["labels"]["state"]: r["value"] for r in rows(found, "state_per_rank")}
    assert state["optimizer"] == state["parameters"] and rows(found, "speedup", strategy="zero1")


@pytest.mark.slow
def test_an_optimizer_that_cannot_update_shards_costs_only_that_strategy(tmp_path):
    params = {"model": ["mlp"], "optimizer": "Adafactor", "strategies": ["fsdp2", "zero1"]}
    found = run_ok(tmp_path, "data_parallel", ranks=2, params=params | {"steps": 16})
    assert rows(found, "speedup", strategy="zero1") and not rows(found, "time", strategy="fsdp2")
    assert "Adafactor cannot update DTensors" in " ".join(omitted(found).values())
