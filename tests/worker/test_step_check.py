"""The one step check: a fault in any tensor is found and named, and rounding is no fault."""

from collections import defaultdict
from functools import partial

import pytest
import torch
from jobs import caught, omitted, rows, run_job
from torch import nn

from torchrig import Context
from torchrig.checks.step import GRADIENTS, Comparison, StepReference
from torchrig.core.record import OUTCOMES
from torchrig.features.parallel.data.nn_data_parallel import DataParallel
from torchrig.features.parallel.pipeline.stages import Splitter
from torchrig.features.parallel.pipeline.two_devices import SplitOverDevices
from torchrig.features.training.setting_check import SettingCheck
from torchrig.features.training.settings import Setting, Tuned
from torchrig.models import catalog
from torchrig.models.training import Trainer
from torchrig.models.workload import Sizes, classifier, train_without_dropout
from torchrig.models.zero_weights import values_for_zeros

CPU = torch.device("cpu")
AUTOCAST = Setting("autocast", options={"autocast": torch.bfloat16})


def with_a_small_gradient(share):
    """The bias before BatchNorm has a true gradient of zero, and PReLU's has one element."""
    torch.manual_seed(0)
    layers = [nn.Linear(8, 16), nn.BatchNorm1d(16), nn.PReLU(), nn.LayerNorm(16)]
    model = nn.Sequential(*layers, nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4))
    nn.init.normal_(model[4].weight, std=share)
    return classifier(model, torch.randn(16, 8), 4)


def worst(reference, tuned):
    results = tuned.results(reference)
    found = [reference.compare(k, k, results, rounding=tuned.rounding) for k in results]
    return max(found, key=lambda each: each.error / each.tolerance)


@pytest.mark.parametrize("share", [1e-2, 1e-5])
@pytest.mark.parametrize("factor", [0, 0.5, -1, 2])
@pytest.mark.parametrize("setting", [AUTOCAST, Setting("plain")], ids=lambda each: each.name)
def test_a_wrong_gradient_is_named_however_small_it_is_beside_the_others(setting, factor, share):
    work = with_a_small_gradient(share)
    reference, tuned = StepReference(work, CPU), Tuned(work, setting, CPU)
    healthy = worst(reference, tuned)
    assert healthy.error <= healthy.tolerance
    tuned.module[3].weight.register_hook(lambda gradient: factor * gradient)
    found = reference.compare("", GRADIENTS, tuned.results(reference), rounding=tuned.rounding)
    assert found.error > found.tolerance and found.error.tensor == "3.weight"


@pytest.mark.parametrize("model", ["resnet_small", "cyclegan_small", "transformer_small"])
def test_a_healthy_model_passes_under_autocast(model):
    work = catalog.load(model, Sizes(batch=2, pixels=16, tokens=4))
    train_without_dropout(work.module)
    found = worst(StepReference(work, CPU), Tuned(work, AUTOCAST, CPU))
    assert 1e-4 < found.error <= found.tolerance


BLIND = """
from torchrig.checks import step
from torchrig.checks.tensor_error import TensorError
from torchrig.core import locations
from torchrig.core.sources import load_file
from torchrig.features.parallel.collectives import Collective
from torchrig.features.precision.gemm import Matmul
from torchrig.features.training import alignment
def run(ctx):
    step.StepReference.compare = lambda _, name, *a, **k: step.Comparison(name, TensorError(0), 1)
    Collective.error = Matmul.kernel_error = alignment.relative_error = lambda *a, **k: 0
    load_file(locations.EXPERIMENTS / "{name}.py").run(ctx, **{params})
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "params", "ranks"),
    [
        ("training", {"model": ["mlp"], "variants": ["autocast"]}, 1),
        ("hardware", {"model": ["mlp"], "parts": ["tuning"], "compile": False}, 1),
        ("hardware", {"parts": ["alignment"], "width": 64}, 1),
        ("collectives", {"sizes": [64], "operations": ["broadcast"]}, 2),
    ],
)
def test_a_missed_control_stops_the_timing(tmp_path, name, params, ranks):
    found = run_job(tmp_path, BLIND.format(name=name, params=params), ranks=ranks)
    assert found["status"] == "failed" and "was not caught" in found["reason"], found["reason"]
    timed = [row["labels"].get("variant") for row in rows(found, "time")]
    assert set(timed) <= {"plain", "defaults"} and not rows(found, "rate_over_aligned")
    assert "alignment" in str(params) or "its check missed a control" in omitted(found).values()


class Gated(nn.Module):
    """Its branch returns -10 times the right result under autocast."""

    def __init__(self, gate):
        super().__init__()
        self.branch, self.out, self.gate = nn.Linear(8, 8), nn.Linear(8, 8), nn.Parameter(gate)

    def forward(self, x):
        branch = self.branch(x) * (-10 if torch.is_autocast_enabled("cpu") else 1)
        gated = branch @ self.gate if self.gate.ndim == 2 else branch * self.gate
        return self.out(x + gated)


@pytest.mark.parametrize(
    "gate", [torch.zeros(()), torch.zeros(8), torch.full((8,), 1e-6), torch.zeros(8, 8)]
)
def test_a_fault_behind_a_zero_weight_is_found_and_the_weight_is_left_as_it_was(tmp_path, gate):
    ctx, work = Context(CPU, tmp_path), classifier(Gated(gate.clone()), torch.randn(4, 8), 8)
    check, tuned = SettingCheck(ctx, work), Tuned(work, AUTOCAST, CPU)
    outputs, *_ = check.compare(tuned.results(check.reference), tuned.rounding)
    assert outputs.error > outputs.tolerance
    assert "gate starts at zero" in ctx.partial_record["findings"][0]["text"]
    assert torch.equal(tuned.module.gate, gate) and torch.equal(work.module.gate, gate)


def test_only_zeros_that_can_hide_something_are_perturbed():
    model = nn.Sequential(nn.Embedding(4, 4, padding_idx=0), nn.LayerNorm(4), nn.Linear(4, 6))
    assert not values_for_zeros(model)
    nn.init.zeros_(model[2].weight[3:])
    (new,) = values_for_zeros(model).values()
    assert new.all() and torch.equal(new[:3], model[2].weight[:3])


GATED = """
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self, mixes):
        super().__init__()
        self.up, self.down, self.head = nn.Linear(8, 16), nn.Linear(16, 8), nn.Linear(8, 8)
        self.mixes, self.gate = mixes, nn.Parameter(torch.zeros(8))
        nn.init.zeros_(self.head.weight)
    def forward(self, x, t):
        hidden = self.up(x + t.float() @ self.head.bias[None])
        return self.head(x + self.gate * self.down(hidden.softmax(-1) if self.mixes else hidden))
def sound():
    return Net(False), (torch.randn(4, 8), torch.ones(4, 1))
def wrong():
    return Net(True), (torch.randn(4, 8), torch.ones(4, 1))
"""


def test_a_wrong_split_behind_zero_weights_fails_also_where_float64_cannot_run(tmp_path):
    (tmp_path / "nets.py").write_text(GATED)
    params = {"model": ["nets.py:sound", "nets.py:wrong"], "strategies": ["own"]}
    params["plan"] = {"up": "column", "down": "row"}
    found = run_job(tmp_path, "tensor_parallel", ranks=2, params=params)
    assert "'outputs match' failed (model=nets.py:wrong" in found["reason"]
    assert {row["labels"]["model"] for row in rows(found, "speedup", ranks=2)} == {"nets.py:sound"}
    assert "dtype" in omitted(found)["the float64 check of nets.py:sound"]


STEP_CHECKS = {"outputs match", "gradients match", "updated weights match"}


def failing(comparisons):
    return {each.name for each in comparisons if not each.error <= each.tolerance}


def second_share_with_whole_gradients(work):
    """A trainer like rank 1 of two, which gets the other rank's gradients without a collective."""

    class SecondRank(Trainer):
        def backward(self):
            first = copy.chunks(2)[0]
            first.loss(first.forward()).backward()
            loss = super().backward()
            for weight in self.module.parameters():
                weight.grad /= 2
            return loss

    copy = work.copy()
    return SecondRank([copy.chunks(2)[1]], CPU)


def test_a_users_trainer_has_the_outputs_of_its_own_share_checked():
    work = with_a_small_gradient(1e-2)
    reference = StepReference(work, CPU, chunks=2)
    comparisons = reference.check(second_share_with_whole_gradients(work))
    assert {each.name for each in comparisons} == STEP_CHECKS and not failing(comparisons)

    shifted = second_share_with_whole_gradients(work)
    shifted.module.register_forward_hook(lambda _, args, logits: logits + 1)  # softmax hides this
    assert failing(reference.check(shifted)) == {"outputs match"}


def test_a_users_trainer_that_cuts_the_batch_in_its_own_way_still_passes():
    work = catalog.load("mlp", batch=8)
    comparisons = StepReference(work, CPU).check(second_share_with_whole_gradients(work))
    assert {each.name for each in comparisons} == STEP_CHECKS - {"outputs match"}
    assert not failing(comparisons)


def test_logits_may_be_masked_with_infinity_but_only_where_the_references_are():
    def masked(classes):
        torch.manual_seed(0)
        model = nn.Linear(8, 6)
        mask = torch.zeros(6).index_fill(0, torch.tensor(classes), -torch.inf)
        model.register_forward_hook(lambda _, args, logits: logits + mask)
        return classifier(model, torch.randn(4, 8), 4)

    reference = StepReference(masked([5]), CPU)
    assert not failing(reference.check(Trainer([masked([5])], CPU)))
    assert "outputs match" in failing(reference.check(Trainer([masked([4, 5])], CPU)))


@pytest.mark.parametrize("kind", ["nn.DataParallel", "two devices"])
def test_strategies_in_one_process_go_through_the_step_check(monkeypatch, kind):
    """On a CPU, nn.DataParallel calls its module, and both devices of the split are the CPU."""
    work = catalog.load("mlp", batch=8)
    if kind == "two devices":
        build = partial(SplitOverDevices, work, Splitter(work).positions(["relu"]), CPU)
    elif torch.cuda.is_available():
        pytest.skip("nn.DataParallel would scatter to the GPUs")
    else:
        build = partial(DataParallel, work, CPU)

    strategy = build()
    (control,) = strategy.controls()
    comparisons = strategy.checks()
    assert {each.name for each in comparisons} == STEP_CHECKS and not failing(comparisons)
    assert failing([control])

    monkeypatch.setattr(StepReference, "compare", lambda _, name, *a, **k: Comparison(name, 0, 1))
    assert not failing(build().controls())


PARALLEL_EXPERIMENTS = {
    "data_parallel": {"model": ["mlp"], "strategies": ["ddp", "zero1", "fsdp2"], "steps": 16},
    "model_parallel": {"model": ["mlp"], "schedules": ["1f1b"], "micro_batches": [2]},
    "tensor_parallel": {"model": ["transformer_small"], "strategies": ["own", "dtensor"]},
    "expert_parallel": {"model": ["moe_small"], "strategies": ["ep"]},
    "context_parallel": {"model": ["llama_small"], "lengths": [16]},
}
BLIND_STRATEGIES = """
from torchrig.checks import step
from torchrig.core import locations
from torchrig.core.sources import load_file
def run(ctx):
    step.StepReference.compare = lambda _, name, *a, **k: step.Comparison(name, 0.0, 1e-300)
    load_file(locations.EXPERIMENTS / "{name}.py").run(ctx, **{params})
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", PARALLEL_EXPERIMENTS)
def test_a_blind_step_check_sees_no_error_in_any_strategy_and_misses_every_control(tmp_path, name):
    source = BLIND_STRATEGIES.format(name=name, params=PARALLEL_EXPERIMENTS[name])
    record = run_job(tmp_path, source, ranks=2)
    assert record["status"] == "failed" and "was not caught" in record["reason"], record["reason"]
    assert not caught(record) and not rows(record, "time", ranks=2)

    # Only the blind check gives this tolerance, so each strategy sent all three kinds through it.
    names_by_strategy = defaultdict(set)
    for check in record["checks"]:
        if not check["control"] and check["tolerance"] == 1e-300:
            names_by_strategy[check["labels"]["strategy"]].add(check["name"])
    wanted = STEP_CHECKS
    if name == "tensor_parallel":
        kinds = ("outputs", "input gradients", "weight gradients", "weights after 3 steps")
        wanted = {f"{kind} match" for kind in kinds}
    assert names_by_strategy.keys() == {line["strategy"] for line in record["tables"][OUTCOMES]}
    assert all(names == wanted for names in names_by_strategy.values()), names_by_strategy
