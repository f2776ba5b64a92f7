import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Muon, RAdam, RMSprop

import torchrig


class ByHand(torch.optim.Optimizer):
    """Applies `rule`, which takes a gradient and a dict of state, and returns a direction."""

    def __init__(self, rule, parameters):
        super().__init__(parameters, {})
        self.rule = rule

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 1e-3 * self.rule(parameter.grad, self.state[parameter])


def adam(gradient, state):
    """Adam with its constants in the gradient's dtype, as a GPU kernel has them."""
    first, second = torch.tensor([0.9, 0.999], dtype=gradient.dtype)
    state["step"] = step = state.get("step", 0) + 1
    state["mean"] = first * state.get("mean", 0) + (1 - first) * gradient
    state["square"] = second * state.get("square", 0) + (1 - second) * gradient**2
    root = (state["square"] / (1 - second**step)).sqrt()
    return state["mean"] / (1 - first**step) / (root + 1e-8)


def lion(gradient, state, second=0.99):
    mean = state.get("mean", 0)
    state["mean"] = second * mean + (1 - second) * gradient
    return (0.9 * mean + 0.1 * gradient).sign()


def diagnose(reference, candidate, width=24, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(width, width, bias=False))
    options |= {"optimizer": reference, "candidate_optimizer": candidate}
    return torchrig.compare(model, None, torch.randn(8, width), **options)


WRONG_AFTER_ONE_STEP = {
    "second beta": (Adam, partial(Adam, betas=(0.9, 0.99))),
    "first beta": (Adam, partial(Adam, betas=(0.85, 0.999))),
    "no AMSGrad": (partial(Adam, amsgrad=True), Adam),
    "momentum": (partial(SGD, lr=1, momentum=0.9), partial(SGD, lr=1, momentum=0.8)),
    "RAdam's second beta": (partial(RAdam, lr=0.1), partial(RAdam, lr=0.1, betas=(0.9, 0.99))),
    "Lion's second beta": (partial(ByHand, lion), partial(ByHand, partial(lion, second=0.9))),
}


@pytest.mark.parametrize("name", WRONG_AFTER_ONE_STEP)
@pytest.mark.parametrize("width", [24, 200])
def test_a_rule_that_only_later_steps_show_is_named(name, width):
    diagnosis = diagnose(*WRONG_AFTER_ONE_STEP[name], width)
    assert diagnosis.culprits == ["0"]
    assert diagnosis.faults[0].tensor == "the update of 0.weight over 8 steps"


HEALTHY = {
    "foreach": (AdamW, partial(AdamW, foreach=True)),
    "fused": (AdamW, partial(AdamW, fused=True)),
    "RMSprop": (RMSprop, partial(RMSprop, foreach=True)),
    "by hand": (Adam, partial(ByHand, adam)),
    "Lion": (partial(ByHand, lion),) * 2,
    "Muon": (Muon, partial(Muon, eps=2e-7)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_optimizer_is_sound(name):
    diagnosis = diagnose(*HEALTHY[name])
    assert diagnosis.ok and diagnosis.complete, str(diagnosis)


def test_muon_computes_in_bfloat16_and_its_wrong_momentum_is_still_named():
    assert diagnose(Muon, partial(Muon, momentum=0.7)).culprits == ["0"]


def test_the_same_stock_optimizer_takes_one_step_on_each_side():
    steps = []

    def counted(parameters):
        optimizer = Adam(parameters)
        optimizer.register_step_post_hook(lambda *_: steps.append(1))
        return optimizer

    assert diagnose(counted, counted).ok
    assert len(steps) == 2


def test_an_optimizer_that_needs_the_weights_own_shape_steps_all_of_it():
    mask = torch.ones(200, 200).tril()

    def masked(second):
        return partial(ByHand, lambda gradient, state: mask * lion(gradient, state, second))

    assert diagnose(masked(0.99), masked(0.99), 200).ok
    assert diagnose(masked(0.99), masked(0.9), 200).culprits == ["0"]


def test_a_sparse_optimizer_is_checked_over_several_steps():
    model, ids = nn.Embedding(9, 4, sparse=True), torch.arange(5)
    wrong = partial(torch.optim.SparseAdam, lr=0.01, betas=(0.9, 0.9))
    assert torchrig.compare(model, None, ids).ok
    assert torchrig.compare(model, None, ids, candidate_optimizer=wrong).culprits == [""]


@pytest.mark.slow
def test_the_reproducer_takes_the_same_steps(tmp_path):
    diagnosis = diagnose(*WRONG_AFTER_ONE_STEP["second beta"], reproducers=tmp_path)
    command = [sys.executable, "-I", diagnosis.reproducers["0"]]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert f"relative error {diagnosis.faults[0].error:.3g}," in done.stdout
