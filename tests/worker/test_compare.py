import copy
import math
import random
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import torchrig
from benchmarks import faults
from benchmarks.subjects import SUBJECTS
from torchrig.features.accuracy.record.store import Store


def planted(fault):
    """In the first model that has a site where the fault does harm."""
    subjects = ("resnet", "decoder", *SUBJECTS)
    return next(filter(None, (faults.plant(subject, fault, 0) for subject in subjects)))


def diagnose(case, **options):
    return torchrig.compare(
        case.reference,
        case.candidate,
        case.inputs,
        candidate_optimizer=faults.loses_strided_updates,
        **options,
    )


def reproduce(script):
    return subprocess.run([sys.executable, "-I", script], capture_output=True, text=True)


def with_fault(model, name, change):
    candidate = copy.deepcopy(model)
    candidate.get_submodule(name).register_forward_hook(lambda _, __, output: change(output))
    return candidate


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("fault", faults.FAULTS)
def test_a_planted_fault_is_named_alone(fault, autocast):
    case = planted(fault)
    assert diagnose(case, autocast=autocast).culprits == [case.site]


@pytest.mark.parametrize(
    "options", [{}, {"autocast": torch.bfloat16}, {"autocast": torch.float16}], ids=str
)
@pytest.mark.parametrize("subject", ["resnet", "cyclegan", "mobilenet"])
def test_a_healthy_model_is_sound_in_every_call(subject, options):
    model, inputs = SUBJECTS[subject]()
    diagnosis = torchrig.compare(model, None, inputs, **options)
    assert diagnosis.ok, str(diagnosis)
    assert not diagnosis.not_checked


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_cast_weights_are_sound_and_a_fault_in_them_is_found(dtype):
    model, inputs = SUBJECTS["resnet"]()
    healthy = torchrig.compare(model, copy.deepcopy(model).to(dtype), inputs)
    assert healthy.ok, str(healthy)
    assert any("scaled" in note for note in healthy.notes) == (dtype == torch.float16)
    assert torchrig.compare(
        model, with_fault(model, "fc", torch.neg), inputs, dtype=dtype
    ).culprits == ["fc"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "verdict", "direction"),
    [
        ("output negated", "faulty", "forward"),
        ("input gradient 5% too large", "faulty", "backward"),
        ("wrong momentum", "faulty", "buffer"),
        ("update lost on a strided weight", "faulty", "optimizer"),
        ("overflow in float16", "overflow or NaN", "forward"),
    ],
)
def test_the_verdict_says_where_and_the_reproducer_reproduces(fault, verdict, direction, tmp_path):
    case = planted(fault)
    diagnosis = diagnose(case, reproducers=tmp_path)
    assert (diagnosis.faults[0].verdict, diagnosis.faults[0].direction) == (verdict, direction)
    script = diagnosis.reproducers[case.site]
    done = reproduce(script)
    assert (done.returncode, done.stderr) == (1, "")
    assert "import torchrig" not in script.read_text()


def test_a_reproducer_passes_once_the_fault_is_gone(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4))
    diagnosis = torchrig.compare(
        model, with_fault(model, "0", lambda x: 1.25 * x), torch.randn(3, 4), reproducers=tmp_path
    )
    script = diagnosis.reproducers["0"]
    script.write_text(script.read_text().replace("1.25", "1.0"))
    assert reproduce(script).returncode == 0


def test_several_faults_are_all_named_worst_first():
    model, inputs = SUBJECTS["resnet"]()
    candidate = with_fault(
        with_fault(model, "conv1", lambda x: 1.01 * x), "layer3.0.bn1", torch.neg
    )
    assert torchrig.compare(model, candidate, inputs).culprits == ["layer3.0.bn1", "conv1"]


def test_a_wrong_residual_add_is_blamed_on_its_block():
    model, inputs = SUBJECTS["cyclegan"]()
    candidate = copy.deepcopy(model)
    block = candidate.blocks[1]
    block.forward = lambda x: 0.99 * x + block.body(x)
    assert torchrig.compare(model, candidate, inputs).culprits == ["blocks.1"]


def test_torchs_own_layer_norm_fault_is_found_exactly_where_torch_has_it():
    model, inputs = nn.Sequential(nn.LayerNorm(96)), torch.randn(4096, 96)
    half = copy.deepcopy(model).bfloat16()
    half(inputs.bfloat16()).sum().backward()
    is_wrong = abs(float(half[0].bias.grad[0]) / 4096 - 1) > 0.05
    diagnosis = torchrig.compare(model, None, inputs, loss=torch.sum, dtype=torch.bfloat16)
    assert [fault.tensor for fault in diagnosis.faults] == ["the gradient of 0.bias"] * is_wrong


def test_the_end_to_end_table_agrees_with_a_direct_computation():
    model, x = nn.Sequential(nn.Linear(5, 6), nn.ReLU(inplace=True)), torch.randn(7, 5)
    diagnosis = torchrig.compare(model, with_fault(model, "0", lambda y: y + 0.25), x)
    (row,) = [r for r in diagnosis.end_to_end if (r.name, r.kind) == ("0", "output")]
    truth = model[0](x).detach().flatten()  # before the ReLU overwrites it
    assert (row.l1, row.maximum) == pytest.approx((0.25, 0.25), rel=1e-5)
    assert row.relative == pytest.approx(0.25 * math.sqrt(42) / float(truth.norm()), rel=1e-5)
    assert row.cosine == pytest.approx(
        float(torch.cosine_similarity(truth, truth + 0.25, 0)), rel=1e-5
    )


def test_the_caller_gets_everything_back_as_it_was():
    model, inputs = SUBJECTS["mobilenet"]()
    state = copy.deepcopy(model.state_dict())
    original_inputs = inputs.clone()
    before = torch.get_rng_state(), random.getstate(), [set(vars(m)) for m in model.modules()]
    torchrig.compare(model, None, inputs, autocast=torch.bfloat16)
    assert all(torch.equal(state[name], tensor) for name, tensor in model.state_dict().items())
    assert all(p.grad is None for p in model.parameters())
    assert torch.equal(inputs, original_inputs) and torch.equal(before[0], torch.get_rng_state())
    assert before[1:] == (random.getstate(), [set(vars(m)) for m in model.modules()])


@dataclass
class Out:
    values: list


class Cached(nn.Linear):
    def forward(self, x, cache):
        cache.append(super().forward(x.float() if x.dtype == torch.half else x))
        return torch.cat(cache)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.cached, self.unused = Cached(8, 8), nn.Linear(2, 2)
        self.frozen = nn.Linear(4, 8).requires_grad_(False)
        self.fused = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x, steps):
        cache = []
        for _ in range(steps):
            y = self.cached(x, cache)
        return Out([self.fused(self.frozen(y[:, 1::2])[None]), {"count": torch.tensor(steps)}])


@pytest.mark.parametrize("site", [None, "cached", "frozen", "fused.linear2"])
def test_caches_dataclasses_dropout_and_frozen_or_fused_modules(site):
    model = Awkward()
    diagnosis = torchrig.compare(
        model, site and with_fault(model, site, lambda x: 1.01 * x), (torch.randn(3, 8), 2)
    )
    assert diagnosis.culprits == [site] * bool(site), str(diagnosis)
    assert "unused" in [call.name for call in diagnosis.not_checked if call.reason]
    assert [call.call for call in diagnosis.calls if call.name == "cached"] == [0, 1]


def test_a_fault_that_needs_a_storage_offset_survives_the_replay():
    class Sliced(nn.Sequential):
        def forward(self, x):
            return super().forward((2 * x)[1:])

    model = Sliced(nn.Linear(4, 4))
    candidate = copy.deepcopy(model)
    candidate[0].register_forward_pre_hook(
        lambda _, a: a[0].as_strided(a[0].shape, a[0].stride(), 0)
    )
    assert torchrig.compare(model, candidate, torch.randn(5, 4)).culprits == ["0"]


def test_a_layer_that_is_hopeless_in_its_dtype_is_ill_conditioned_not_sound():
    class Cancels(nn.Module):
        def forward(self, x):
            return (x + 300) - 300

    diagnosis = torchrig.compare(
        nn.Sequential(nn.Linear(8, 8), Cancels()), None, torch.randn(16, 8), dtype=torch.bfloat16
    )
    assert diagnosis.ok
    assert [call.name for call in diagnosis.ill_conditioned] == ["1"]


def test_spilling_to_disk_changes_no_verdict(monkeypatch):
    spilled = []
    close = Store.close
    monkeypatch.setattr(Store, "close", lambda store: (spilled.append(store.spilled), close(store)))
    case = planted("input gradient 5% too large")
    assert str(diagnose(case, memory_mib=0.05)) == str(diagnose(case))
    assert spilled[0] > 50 and spilled[1] == 0
