"""The loss that a script meant, whatever its GradScaler does to it."""

import pytest
import torch

from torchrig.torch_internals.grad_scaler import UnscaledLosses


@pytest.fixture
def unscaled(monkeypatch):
    monkeypatch.setattr(torch.amp.GradScaler, "scale", torch.amp.GradScaler.scale)  # to restore it
    losses = UnscaledLosses()
    losses.install()
    return losses


def test_a_scaled_loss_is_replaced_once_and_scaling_still_works(unscaled):
    loss = torch.tensor(3.0, requires_grad=True).square()
    scaled = torch.amp.GradScaler("cpu", init_scale=8).scale(loss)
    assert scaled.item() == 72
    assert unscaled.take([scaled])[0] is loss
    later = torch.tensor(1.0)
    assert unscaled.take([later])[0] is later


def test_several_losses_that_are_scaled_together_are_all_unscaled(unscaled):
    scaled = torch.amp.GradScaler("cpu", init_scale=8).scale([torch.tensor(1.0), torch.tensor(2.0)])
    assert [loss.item() for loss in scaled] == [8, 16]
    assert [loss.item() for loss in unscaled.take(scaled)] == [1, 2]
