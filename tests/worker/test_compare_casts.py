"""What it costs to cast a buffer, a weight or an input to half precision."""

import copy

import pytest
import torch
from torch import nn

import torchrig


class Waves(nn.Module):
    """Adds sines of the position, and computes them in at least float32."""

    def __init__(self, holds):
        super().__init__()
        rates = torch.logspace(0, -2, 8)
        if holds == "buffer":
            self.register_buffer("rates", rates)
        else:
            self.rates = nn.Parameter(rates, requires_grad=holds == "trained weight")

    def waves(self, x):
        wide = torch.promote_types(x.dtype, torch.float32)
        return (torch.arange(len(x), dtype=wide)[:, None] * self.rates.to(wide)).sin()

    def forward(self, x):
        return (x * self.waves(x)).to(x.dtype)


def model_with(holds):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), Waves(holds))


def cast_by(who, model, inputs):
    if who == "torchrig":
        return torchrig.compare(model, None, inputs, dtype=torch.bfloat16)
    return torchrig.compare(model, copy.deepcopy(model).bfloat16(), inputs)


@pytest.mark.parametrize("who", ["torchrig", "the user"])
@pytest.mark.parametrize(
    ("holds", "verdict"),
    [("buffer", "faulty"), ("frozen weight", "faulty"), ("trained weight", "ill-conditioned")],
)
def test_rounded_frequencies_are_named_with_their_cost(who, holds, verdict):
    model, x = model_with(holds), torch.randn(1024, 8)
    diagnosis = cast_by(who, model, x)
    (named,) = diagnosis.faults + diagnosis.ill_conditioned
    assert (named.name, named.verdict) == ("1", verdict)
    assert f"the {holds.split()[-1]} 1.rates to bfloat16" in str(diagnosis)
    exact, rounded = (copy.deepcopy(model[1]).to(d).double() for d in (torch.float, torch.bfloat16))
    hidden = model[0](x).detach().double()
    cost = (rounded(hidden) - exact(hidden)).norm() / exact(hidden).norm()
    assert named.error == pytest.approx(cost.item(), rel=1e-3)


def test_a_cast_that_costs_little_is_quiet():
    diagnosis = cast_by("torchrig", model_with("buffer"), torch.randn(8, 8))
    assert diagnosis.ok and diagnosis.complete and not diagnosis.ill_conditioned


def test_a_buffer_that_is_kept_in_float32_is_quiet_and_one_cast_alone_is_not():
    model, x = model_with("buffer"), torch.randn(1024, 8)
    candidate = copy.deepcopy(model)
    candidate[0].bfloat16()
    diagnosis = torchrig.compare(model, candidate, x)
    assert diagnosis.ok and diagnosis.complete and not diagnosis.ill_conditioned
    candidate = copy.deepcopy(model)
    candidate[1].bfloat16()
    assert torchrig.compare(model, candidate, x).culprits == ["1"]


class Timestep(nn.Module):
    def forward(self, steps):
        return (steps.double() * torch.logspace(0, -2, 8).double()).sin().to(steps.dtype)


def test_an_input_that_its_cast_spoils_is_named():
    model = nn.Sequential(Timestep(), nn.Linear(8, 8))
    diagnosis = cast_by("torchrig", model, torch.arange(960.0, 1000.0)[:, None])
    assert diagnosis.culprits == ["0"] and "cast of its input[0] to bfloat16" in str(diagnosis)
