import copy
import inspect

import pytest
import torch
from torch import nn

import torchrig


class Halves(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, share):
        ctx.share = share
        return x / 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.share, None  # share


class Mixer(nn.Module):
    scale, axis, share, extra = 0.5, -1, 0.5, False

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        y = self.first(x).tanh() + x
        y = y * self.scale  # scale
        y = y.softmax(self.axis)  # axis
        if self.extra:
            y = y.sqrt()  # extra
        return self.last(Halves.apply(y, self.share).exp())


def line_of(word):
    lines = inspect.getsource(inspect.getmodule(Mixer)).splitlines()
    return next(at for at, line in enumerate(lines, 1) if line.endswith(f"# {word}"))


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize(
    ("setting", "value", "operator"),
    [
        ("scale", 0.51, "mul"),
        ("axis", 0, "softmax"),
        ("share", 0.6, "mul"),
        ("extra", True, "sqrt"),
    ],
)
def test_a_function_between_modules_is_placed_on_its_line(setting, value, operator, autocast):
    torch.manual_seed(0)
    model = nn.Sequential(Mixer())
    candidate = copy.deepcopy(model)
    setattr(candidate[0], setting, value)
    (fault,) = torchrig.compare(model, candidate, torch.randn(16, 8), autocast=autocast).faults
    assert fault.name == "0"
    assert f"aten.{operator}, at " in str(fault)
    assert fault.source.endswith(f"test_compare_operators.py:{line_of(setting)}")


class Padded(nn.Embedding):
    def forward(self, ids):
        return nn.functional.embedding(ids, self.weight, self.padding_idx).tanh()  # padding


def test_a_backward_operator_is_placed_on_its_forward_line():
    model = Padded(6, 4, padding_idx=0)
    candidate = copy.deepcopy(model)
    candidate.padding_idx = None
    (fault,) = torchrig.compare(model, candidate, torch.arange(6)).faults
    assert fault.operator == "aten.embedding_dense_backward"
    assert fault.source.endswith(f":{line_of('padding')}")


def test_another_implementation_has_no_operator_named():
    model = nn.Sequential(nn.GELU())
    candidate = copy.deepcopy(model)
    candidate[0].forward = lambda x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3)))
    (fault,) = torchrig.compare(model, candidate, torch.randn(16, 8)).faults
    assert "aten." not in str(fault)
