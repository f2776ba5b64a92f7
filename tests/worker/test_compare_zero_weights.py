"""Faults behind weights that start at zero."""

import copy

import pytest
import torch
from torch import nn

import torchrig
from benchmarks.faults import Backward
from torchrig.features.accuracy import api


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch, self.gate = nn.Linear(8, 8), nn.Parameter(torch.zeros(8))

    def forward(self, x):
        return x + self.gate * self.branch(x)


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 8).requires_grad_(False)
        self.branch, self.up = nn.Linear(8, 2), zeroed(nn.Linear(2, 8, bias=False))

    def forward(self, x):
        return self.base(x) + self.up(self.branch(x))


class Modulated(nn.Module):
    """Only the rows of its modulation that make the gate are zero."""

    def __init__(self):
        super().__init__()
        self.branch, self.modulation = nn.Linear(8, 8), nn.Linear(8, 16, bias=False)
        nn.init.zeros_(self.modulation.weight[8:])

    def forward(self, x):
        shift, gate = self.modulation(x).chunk(2, -1)
        return x + gate * self.branch(x + shift)


def zeroed(module):
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    return module


def stack(block, head=lambda layer: layer):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), block(), head(nn.Linear(8, 4)))


def batch():
    return torch.randn(16, 8, generator=torch.Generator().manual_seed(1))


def with_wrong_backward(model):
    candidate = copy.deepcopy(model)
    candidate[1].branch.register_forward_pre_hook(lambda _, a: Backward.apply(a[0], torch.neg))
    return candidate


@pytest.mark.parametrize("head", [lambda layer: layer, zeroed], ids=["alone", "in a chain"])
@pytest.mark.parametrize("block", [Gated, Lora, Modulated])
def test_a_fault_behind_a_zero_is_named_and_the_zeros_are_put_back(block, head):
    model = stack(block, head)
    candidate, before = with_wrong_backward(model), copy.deepcopy(model.state_dict())
    healthy = torchrig.compare(model, None, batch())
    assert healthy.ok and healthy.complete and "same random values" in str(healthy)
    diagnosis = torchrig.compare(model, candidate, batch())
    assert diagnosis.culprits == ["1.branch"] and "Zero weights hide this fault" in str(diagnosis)
    for each in (model, candidate):
        assert all(torch.equal(before[name], t) for name, t in each.state_dict().items())


def test_a_zero_that_hides_only_the_modules_own_code():
    def make(change):
        model = stack(Gated)
        del model[1].branch
        model[1].forward = lambda x: x + model[1].gate * Backward.apply(x, change)
        return model

    assert torchrig.compare(make(torch.clone), make(torch.neg), batch()).culprits == ["1"]


def test_zeros_that_are_only_added_cost_no_second_compare(monkeypatch):
    compares = []
    judge = api.judge_candidate
    monkeypatch.setattr(api, "judge_candidate", lambda *args: compares.append(1) or judge(*args))
    model = stack(Gated)
    nn.init.zeros_(model[0].bias)
    model[1].forward = lambda x: model[1].gate + model[1].branch(x)
    diagnosis = torchrig.compare(model, None, batch())
    assert diagnosis.ok and diagnosis.complete and not diagnosis.notes and compares == [1]


def test_a_saved_reference_says_what_stays_hidden(tmp_path):
    assert torchrig.compare(stack(Gated), None, batch(), save=tmp_path / "saved").complete
    diagnosis = torchrig.compare(stack(Gated), None, batch(), against=tmp_path / "saved")
    assert diagnosis.ok and not diagnosis.complete
    assert "zeros in 1.gate" in diagnosis.skipped[0] and "1.branch.weight" in diagnosis.skipped[0]
