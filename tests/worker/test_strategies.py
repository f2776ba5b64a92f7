"""The loop that every parallel strategy goes through, and its promise: wrong is never timed."""

from pathlib import Path

import pytest
from jobs import caught, omitted, rows, run_job, run_ok, value

from torchrig.core.record import OUTCOMES

EXAMPLE = Path(__file__).parents[2] / "examples/own-model/experiments/own_strategy.py"
SABOTAGED = """
import torch
from torchrig.core import locations
from torchrig.features.parallel.data import replica
from torchrig.features.parallel.tensor import linear
from torchrig.features.parallel.pipeline import strategy
from torchrig.core.sources import load_file

def run(ctx):
{sabotage}
    load_file(locations.EXPERIMENTS / "{name}.py").run(ctx, **{params})
"""
NAN_ON_RANK_1 = """
    update = replica.Replica.update
    def spoiled(self):
        update(self)
        if self.options.engine == "zero1" and ctx.rank == 1:
            self.inner.fc2.bias.data[0] = torch.nan
    replica.Replica.update = spoiled
"""
LOSS_DOUBLED = """
    loss = strategy.Pipeline._loss
    def spoiled(self, *args):
        return loss(self, *args) * (2 if self.schedule_name == "1f1b" else 1)
    strategy.Pipeline._loss = spoiled
"""
NO_SUM_IN_BACKWARD = """
    linear._CopyToRanks.backward = staticmethod(lambda _, gradient: gradient)
"""
UPDATE_SKIPPED_ON_RANK_1 = """
    update = strategy.Pipeline.update
    def spoiled(self):
        if self.schedule_name == "1f1b" and ctx.rank == 1:
            self.optimizer.zero_grad()
        update(self)
    strategy.Pipeline.update = spoiled
"""
# The softmax ignores a shift of all the logits, so the gradients and the update stay right.
LOGITS_SHIFTED_ON_RANK_1 = """
    build = replica.Replica.__init__
    def spoiled(self, *args):
        build(self, *args)
        if self.options.engine == "fsdp2" and ctx.rank == 1:
            self.inner.register_forward_hook(lambda _, args, logits: logits + 1)
    replica.Replica.__init__ = spoiled
"""
MLP = {"model": ["mlp"], "strategies": ["ddp", "zero1", "fsdp2"], "steps": 16}
TIMED = ("time", "throughput", "speedup", "scaling_efficiency", "bubble")


def sabotaged(name, sabotage, params):
    return SABOTAGED.format(name=name, sabotage=sabotage, params=params)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sabotage", "params", "broken", "sound", "said"),
    [
        ("data_parallel", NAN_ON_RANK_1, MLP, "zero1", "ddp", "error NaN in fc2.bias on rank 1"),
        (
            "model_parallel",
            LOSS_DOUBLED,
            {"model": ["mlp"], "micro_batches": [2]},
            "1f1b",
            "gpipe",
            "error 1 in fc",
        ),
        (
            "tensor_parallel",
            NO_SUM_IN_BACKWARD,
            {"model": "transformer_small", "strategies": ["own", "dtensor"]},
            "own",
            "dtensor",
            "input gradients match",
        ),
        (
            "model_parallel",
            UPDATE_SKIPPED_ON_RANK_1,
            {"model": ["mlp"], "micro_batches": [2]},
            "1f1b",
            "gpipe",
            "Check 'updated weights match' failed",
        ),
        (
            "data_parallel",
            LOGITS_SHIFTED_ON_RANK_1,
            MLP,
            "fsdp2",
            "ddp",
            "Check 'outputs match' failed",
        ),
    ],
    ids=["data", "pipeline", "tensor", "pipeline's update", "data's outputs"],
)
def test_a_broken_strategy_is_reported_and_not_timed(
    tmp_path, name, sabotage, params, broken, sound, said
):
    found = run_job(tmp_path, sabotaged(name, sabotage, params), ranks=2)
    assert found["status"] == "failed" and said in found["reason"], found["reason"]
    assert f"strategy={broken}" in found["reason"]
    assert not [row for metric in TIMED for row in rows(found, metric, strategy=broken)]
    assert rows(found, "speedup", strategy=sound)
    assert [why for what, why in omitted(found).items() if broken in what] == ["it failed a check"]


@pytest.mark.slow
def test_a_check_that_misses_its_control_vouches_for_nothing(tmp_path):
    sabotage = '    replica.CONTROLS["missing all-reduce"] = replica.Strategy()'
    found = run_job(tmp_path, sabotaged("data_parallel", sabotage, MLP), ranks=2)
    assert "Control 'missing all-reduce' was not caught" in found["reason"]
    assert not rows(found, "time", ranks=2)


@pytest.mark.slow
def test_strategies_share_their_rounds_and_their_baseline(tmp_path):
    found = run_ok(tmp_path, "data_parallel", ranks=2, params=MLP)
    (single,) = rows(found, "time", strategy="single device")
    for strategy in MLP["strategies"]:
        (one_rank,) = rows(found, "time", strategy=strategy, ranks=1)
        (split,) = rows(found, "time", strategy=strategy, scaling="strong")
        (speedup,) = rows(found, "speedup", strategy=strategy, scaling="strong")
        assert one_rank["samples"] == single["samples"]
        pairs = zip(single["samples"], split["samples"], strict=True)
        assert speedup["samples"] == pytest.approx([a / b for a, b in pairs], rel=1e-5)


@pytest.mark.slow
def test_strategies_that_do_not_fit_together_are_timed_apart_and_say_so(tmp_path):
    little_memory = (
        "    from torchrig.hardware import machine; machine.memory_bytes = lambda: 2**25"
    )
    found = run_ok(tmp_path, sabotaged("data_parallel", little_memory, MLP), ranks=2)
    assert [line["group"] for line in found["tables"][OUTCOMES]] == [1, 2, 3]
    assert "timed in 3 groups" in found["findings"][0]["text"]
    assert len(rows(found, "time", strategy="single device")) == 1
    assert len(rows(found, "speedup", scaling="strong")) == 3


def test_a_users_strategy_is_checked_accounted_and_timed_beside_idle_ranks(tmp_path):
    source = EXAMPLE.read_text().replace("work, ctx.device))", "work, ctx.device), ranks=2)")
    found = run_ok(tmp_path, source, ranks=4, threads=4)
    assert caught(found) == {"missing all-reduce", "gradients summed, not averaged"}
    mine = {"strategy": "after backward", "ranks": 2}
    passed = {c["name"] for c in found["checks"] if mine.items() <= c["labels"].items()}
    assert passed >= {"outputs match", "gradients match", "updated weights match"}
    assert value(found, "communicated", **mine) == 4 * (784 * 256 + 256 + 256 * 10 + 10)
    assert value(found, "peak_memory", **mine) > 0 and value(found, "speedup", **mine) > 0
    assert value(found, "speedup", strategy="ddp", ranks=4) > 0


BY_NAME = """
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.head = nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 4)
        self.unused, self.dropout = nn.Linear(2, 2), nn.Dropout()
    def forward(self, x):
        return self.head(self.dropout(self.norm(self.up(x).tanh())))
def build():
    return Net().bfloat16(), torch.randn(8, 8).bfloat16()
def optimizer(model):
    norms = [p for name, p in model.named_parameters() if "norm" in name]
    others = [p for name, p in model.named_parameters() if "norm" not in name]
    groups = [{"params": norms, "weight_decay": 0.0}, {"params": others}]
    return torch.optim.AdamW(groups, lr=1e-7, weight_decay=0.5)
"""


def test_a_pipeline_updates_as_one_device_when_the_optimizer_groups_weights_by_name(tmp_path):
    (tmp_path / "net.py").write_text(BY_NAME)
    params = {"model": ["net.py:build"], "optimizer": "net.py:optimizer", "cuts": ["up"]}
    params |= {"schedules": ["1f1b"], "micro_batches": [2]}
    found = run_ok(tmp_path, "model_parallel", ranks=2, params=params)
    updates = [check for check in found["checks"] if check["name"] == "updated weights match"]
    assert [check["labels"]["strategy"] for check in updates] == ["split", "1f1b"]


def test_a_strategy_without_a_check_is_refused(tmp_path):
    source = EXAMPLE.read_text().replace("return self.one_device().check(self)", "return []")
    assert (
        "after backward: its checks() gave nothing" in run_job(tmp_path, source, ranks=2)["reason"]
    )


def test_each_layout_must_catch_its_own_controls_whatever_its_class_is_called(tmp_path):
    source = """
    from torchrig.strategies import *
    class Mine(Trainer, ParallelStrategy):
        def __init__(self, work, device, control_error):
            super().__init__([work.copy(device)], device)
            self.control_error = control_error
        def checks(self):
            yield Comparison("matches", 0, 1)
        def controls(self):
            yield Comparison("broken", self.control_error, 1, {"shared": True})
    def run(ctx):
        work = load_model("mlp")
        errors = {"a": 2, "blind": 0, "b": 2}
        layouts = [Layout(n, lambda _, e=e: Mine(work, ctx.device, e)) for n, e in errors.items()]
        measure_strategies(ctx, work, layouts)
    """
    found = run_job(tmp_path, source, ranks=2)
    assert "Control 'broken' was not caught (model=mlp, strategy=blind" in found["reason"]
    assert {row["labels"]["strategy"] for row in rows(found, "speedup", ranks=2)} == {"a", "b"}
    assert [check["passed"] for check in found["checks"] if check["control"]] == [True, False]


@pytest.mark.slow
def test_without_torchs_fake_process_group_only_the_wait_is_left_out(tmp_path):
    sabotage = "    del torch._C._distributed_c10d.FakeProcessGroup"
    params = MLP | {"strategies": ["ddp"]}
    found = run_ok(tmp_path, sabotaged("data_parallel", sabotage, params), ranks=2)
    assert rows(found, "speedup", strategy="ddp") and not rows(found, "communication_wait")
    assert "FakeProcessGroup, which torch" in omitted(found)["the wait on communication"]
