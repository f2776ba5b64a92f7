"""Loops with no torch.optim, and the lines that take time outside the model."""

import re

import pytest
import torch
from jobs import omitted, rows, value
from scripts import BATCH, FLOPS_PER_SAMPLE, START, findings, measure_ok
from torch import nn

from torchrig.features.script.hand_updates import HandUpdates


def through_data(weights, loss):
    loss.backward()
    yield
    for weight in weights:
        weight.data.add_(weight.grad, alpha=-0.1)
        weight.grad.data.zero_()


def with_new_tensors(weights, loss):
    gradients = torch.autograd.grad(loss, weights)
    yield
    pairs = zip(weights, gradients, strict=True)
    weights[:] = [(weight - 0.1 * gradient).detach().requires_grad_() for weight, gradient in pairs]


@pytest.mark.parametrize("passes_per_step", [1, 3])
@pytest.mark.parametrize(
    ("make", "update"),
    [(nn.Parameter, through_data), (torch.Tensor.requires_grad_, with_new_tensors)],
)
def test_each_update_by_hand_is_seen_at_the_next_backward_pass(make, update, passes_per_step):
    weights = [make(torch.randn(4, 4)), make(torch.randn(4))]
    updates = HandUpdates()
    seen = []
    for index in range(8 * passes_per_step):
        loss = (torch.randn(2, 4) @ weights[0] + weights[1]).tanh().sum()
        stages = update(weights, loss)
        next(stages)
        seen.append(updates.precedes([loss]))
        if (index + 1) % passes_per_step == 0:
            next(stages, None)
    assert seen == [index > 0 and index % passes_per_step == 0 for index in range(len(seen))]


def test_backward_passes_that_train_nothing_are_no_steps():
    model = nn.Linear(4, 1)
    updates = HandUpdates()
    for _ in range(10):
        loss = model(torch.randn(2, 4, requires_grad=True)).sum()  # as for a saliency map
        loss.backward()
        assert not updates.precedes([loss])


@pytest.mark.slow
def test_a_loop_that_updates_by_hand_is_timed_and_counted(tmp_path):
    found = measure_ok(
        tmp_path,
        """
        for index, (x, y) in enumerate(DataLoader(data, 8), start=1):
            F.cross_entropy(model(x), y).backward()
            time.sleep(0.005)
            if index % 2 == 0:
                for weight in model.parameters():
                    weight.data.add_(weight.grad, alpha=-0.1)
                model.zero_grad()
        """,
    )
    assert value(found, "time") >= 0.01
    assert round(value(found, "throughput") * value(found, "time")) == 2 * BATCH
    assert value(found, "flops_per_step") == 2 * BATCH * FLOPS_PER_SAMPLE
    assert not rows(found, "phase_time", phase="optimizer") and len(omitted(found)) == 1

    scope = {}
    with torch.random.fork_rng():
        exec(START + "x, y = data[:16]; loss = F.cross_entropy(model(x), y).item()", scope)
    assert found["tables"]["Commands"][0]["first_loss"] == pytest.approx(2 * scope["loss"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before_backward", "after_update"),
    [("pass", "tidy()"), ("tidy()", "pass"), ("pass", "step % 3 or tidy()")],
)
def test_time_outside_the_model_is_traced_to_its_line(tmp_path, before_backward, after_update):
    found = measure_ok(
        tmp_path,
        f"""
        import gc
        def tidy():
            print("a-secret", gc.collect())  # slow
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, (x, y) in enumerate(DataLoader(data, 8)):
            loss = F.cross_entropy(model(x), y)
            {before_backward}
            loss.backward()
            optimizer.step()
            {after_update}
        """,
    )
    lines = (tmp_path / "train.py").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "# slow" in text)
    named = re.search(rf"gc.collect\(\)\)` at train.py:{line} takes about (\d+)%", findings(found))
    assert named and int(named[1]) > 50, findings(found)
    assert "a-secret" not in findings(found)


@pytest.mark.slow
@pytest.mark.parametrize("every", [1, 3])
def test_an_action_that_is_chosen_with_gradients_is_not_the_batch(tmp_path, every):
    found = measure_ok(
        tmp_path,
        f"""
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in itertools.count():
            if step % {every} == 0:
                model(data[:1][0])
            F.cross_entropy(model(data[:8][0]), data[:8][1]).backward()
            optimizer.step()
        """,
    )
    assert found["tables"]["Commands"][0]["samples"] == BATCH


@pytest.mark.slow
def test_episodes_of_unequal_lengths_give_no_flops(tmp_path):
    found = measure_ok(
        tmp_path,
        """
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in itertools.count():
            sum(model(data[index][0]).sum() for index in range(1 + step % 5)).backward()
            optimizer.step()
        """,
    )
    assert rows(found, "time") and not rows(found, "flops_per_step") and not rows(found, "mfu")
