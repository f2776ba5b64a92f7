"""The compare on differences that are no faults: other inner tensors, and torch's TF32 switches."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchrig
from torchrig.hardware import devices


class Mask(nn.Module):
    def __init__(self, is_eager, hides=True):
        super().__init__()
        self.is_eager = is_eager
        self.hides = hides

    def forward(self, is_token):
        visible = is_token[:, None, :] | (not self.hides)
        return torch.where(visible, 0.0, -math.inf) if self.is_eager else visible


class Attention(nn.Module):
    def __init__(self, is_eager, scale):
        super().__init__()
        self.qkv = nn.Linear(8, 24)
        self.is_eager = is_eager
        self.scale = scale

    def forward(self, x, mask=None):
        q, k, v = self.qkv(x).chunk(3, -1)
        if not self.is_eager:
            return F.scaled_dot_product_attention(q, k, v, mask, scale=self.scale), None
        weights = (q @ k.mT * self.scale + (0 if mask is None else mask)).softmax(-1)
        return weights @ v, weights


class Net(nn.Module):
    def __init__(self, is_eager, scale=0.3, hides=True, use=None):
        super().__init__()
        torch.manual_seed(0)
        self.mask = Mask(is_eager, hides)
        self.attention = Attention(is_eager, scale)
        self.out = nn.Linear(8, 8)
        self.use = use

    def forward(self, x, is_token=None):
        mixed, weights = self.attention(x, None if is_token is None else self.mask(is_token))
        if self.use and weights is not None:
            mixed = mixed + self.use(weights[..., :1])
        return self.out(mixed)


def inputs(is_padded):
    x = torch.randn(2, 6, 8)
    return (x, torch.arange(6) < torch.tensor([[6], [4]])) if is_padded else (x,)


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("is_eager", [False, True])
def test_eager_attention_matches_sdpa_unless_its_scale_differs(is_eager, is_padded):
    torchrig.testing.assert_matches(Net(is_eager), Net(not is_eager), inputs(is_padded))
    diagnosis = torchrig.compare(Net(is_eager), Net(not is_eager, scale=0.31), inputs(is_padded))
    assert diagnosis.culprits == ["" if is_padded else "attention"] and diagnosis.complete


@pytest.mark.parametrize("is_eager", [False, True])
def test_a_wrong_mask_of_another_kind_is_a_fault(is_eager):
    assert not torchrig.compare(Net(is_eager), Net(not is_eager, hides=False), inputs(True)).ok


@pytest.mark.parametrize("use", [torch.clone, torch.detach])
def test_a_missing_output_is_a_fault_if_anything_uses_it(use):
    diagnosis = torchrig.compare(Net(True, use=use), Net(False, use=use), inputs(False))
    assert diagnosis.culprits == [""]


def test_sdpa_matches_a_saved_eager_reference(tmp_path):
    example = inputs(is_padded=False)
    torchrig.compare(Net(True), None, example, save=tmp_path / "saved")
    torchrig.testing.assert_matches(Net(False), None, example, against=tmp_path / "saved")


def tf32_switches():
    backends = torch.backends
    return [op.fp32_precision for op in (backends.cuda.matmul, backends.cudnn.conv)]


@pytest.mark.parametrize(
    "set_switches",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee"),
    ],
)
def test_tf32_is_off_during_a_compare_however_it_was_set(set_switches):
    seen = set()
    model = nn.Conv1d(2, 2, 1)
    model.register_forward_hook(lambda *_: seen.update(tf32_switches()))
    with devices.without_tf32(), devices.torch_defaults():  # which undo what the test sets
        set_switches()
        before = tf32_switches()
        torchrig.compare(model, None, torch.randn(2, 2, 3))
        torchrig.compare(model.forward, model, torch.randn(2, 2, 3), tries=[])
        assert seen == {"ieee"} and tf32_switches() == before and "tf32" in before
