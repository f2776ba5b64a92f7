"""One arm's run, against a training loop that is written straight against torch."""

import itertools
import math

import pytest
import torch
from jobs import rows, run_job, run_ok, value
from scripts import START, write
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from torchrig.features.convergence import batches
from torchrig.models.training_loop import Schedule
from torchrig.models.user_models import as_workload

BUILD = """
def build():
    model.tp_plan = {"hidden": "column", "head": "row"}
    train, held_out = TensorDataset(*data[:64]), TensorDataset(*data[64:80])
    splits = {"train": DataLoader(train, 8), "validation": DataLoader(held_out, 8)}
    return model, splits, F.cross_entropy
def one_batch():
    return model, data[:8], F.cross_entropy
"""
RECIPE = {"steps": 6, "schedule": "linear", "warmup": 2, "clip": 0.1, "accumulate": 2}
RECIPE |= {"model": ["net.py:build"], "optimizer": [{"name": "SGD", "lr": 0.5}], "eval_every": 3}


def plain_torch_curve():
    scope = {}
    with torch.random.fork_rng():
        exec(START, scope)
    model, data = scope["model"], scope["data"]
    optimizer, curve = torch.optim.SGD(model.parameters()), []
    for step, factor in enumerate([0.5, 1, 1, 0.75, 0.5, 0.25, None]):
        if step % 3 == 0:
            curve.append(F.cross_entropy(model(data[64:80][0]), data[64:80][1]).item())
        if factor:
            x, y = data[16 * (step % 4) : 16 * (step % 4 + 1)]
            F.cross_entropy(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.param_groups[0]["lr"] = 0.5 * factor
            optimizer.step()
            optimizer.zero_grad()
    return curve


@pytest.mark.parametrize(
    "strategy", [None, "single device", "ddp_accumulate", "zero1", "fsdp2", "dtensor"]
)
def test_the_curve_is_that_of_a_plain_loop(tmp_path, strategy):
    write(tmp_path, BUILD, "net.py")
    params = RECIPE | ({"strategies": [strategy]} if strategy else {})
    found = run_ok(tmp_path, "convergence", params=params, ranks=2 if strategy else 1)
    assert [row["value"] for row in rows(found, "loss")] == pytest.approx(plain_torch_curve(), 1e-6)
    assert "not timed in turns" in str(rows(found, "time")[0]["warnings"])


@pytest.mark.slow
def test_tensor_parallelism_clips_split_and_whole_weights_together(tmp_path):
    params = {"model": ["llama_small"], "model_args": {"width": 32, "heads": 2, "vocab": 32}}
    params |= {"steps": 4, "clip": 0.01, "optimizer": [{"name": "SGD", "lr": 10}]}
    finals = []
    for strategy in ("single device", "dtensor"):
        (folder := tmp_path / strategy).mkdir()
        found = run_ok(folder, "convergence", params=params | {"strategies": [strategy]}, ranks=2)
        finals.append(value(found, "loss", step=0) - value(found, "final_loss"))
    assert finals[1] == pytest.approx(finals[0], rel=1e-3) and finals[0] > 0.01


def test_each_data_parallel_rank_draws_its_own_dropout_masks(tmp_path):
    note_draws = f"""
def note_a_draw(module, args):
    if module.training:
        with open(f"{tmp_path}/draw{{os.environ['RANK']}}", "w") as file:
            file.write(str(torch.rand(()).item()))
model.register_forward_pre_hook(note_a_draw)
"""
    write(tmp_path, note_draws + BUILD, "net.py")
    run_ok(tmp_path, "convergence", params=RECIPE | {"strategies": ["ddp"]}, ranks=4)
    assert len({(tmp_path / f"draw{rank}").read_text() for rank in range(4)}) == 4


def test_a_single_batch_is_refused_with_what_to_return(tmp_path):
    write(tmp_path, BUILD, "net.py")
    found = run_job(tmp_path, "convergence", params={"model": ["net.py:one_batch"]})
    assert found["status"] == "crashed" and "a Dataset or a DataLoader" in found["reason"]


@pytest.mark.parametrize(
    ("model", "args", "steps", "most"),
    [
        ("gpt_small", {"width": 64, "layers": 1, "vocab": 64}, 150, 1.5),  # the entropy is 1.11
        ("mlp", {}, 40, 1.5),
        ("transformer_small", {}, 60, 0.7),
    ],
)
def test_the_built_in_tasks_are_learned(tmp_path, model, args, steps, most):
    optimizer = [{"name": "Adam", "lr": 3e-3 if model == "mlp" else 1e-2}]
    params = {"model": [model], "model_args": args, "steps": steps, "optimizer": optimizer}
    found = run_ok(tmp_path, "convergence", params=params | {"eval_every": steps}, threads=1)
    assert value(found, "final_loss") < most < value(found, "loss", step=0)


def test_a_run_stops_at_nan_and_keeps_it(tmp_path):
    params = {"optimizer": [{"name": "SGD", "lr": 1e30}], "eval_every": 5}
    found = run_ok(tmp_path, "convergence", params=params)
    assert [row["value"] is None for row in rows(found, "loss")] == [False, True]
    assert value(found, "final_loss") is None


class Stream(IterableDataset):
    def __iter__(self):
        return ((torch.tensor([float(index)]),) for index in range(100))


NUMBERS = TensorDataset(torch.arange(100.0)[:, None])


@pytest.mark.parametrize(
    "data",
    [
        NUMBERS,
        DataLoader(NUMBERS, 4, shuffle=True),
        DataLoader(NUMBERS, batch_sampler=[[*range(at, at + 4)] for at in range(0, 100, 4)]),
        DataLoader(TensorDataset(NUMBERS.tensors[0].view(25, 4, 1)), None),
        Stream(),
    ],
)
def test_held_out_samples_are_never_trained_on_and_dropout_leaves_the_order_alone(data):
    work = as_workload("net", (nn.Linear(1, 1), data), None, 4)
    orders = []
    for draws in (0, 1):
        found, order = batches.from_model_data(work, None, 2, seed=0), []
        for (batch,) in itertools.islice(found.training, 60):
            order += batch.flatten().tolist()
            torch.rand(draws)
        held = {number for (batch,) in found.held_out for number in batch.flatten().tolist()}
        assert len(held) == 8 and set(order) == set(range(100)) - held
        orders.append(order)
    assert orders[0] == orders[1]


def test_the_cosine_schedule_is_torchs():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1.0)
    theirs = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    for step in range(10):
        assert math.isclose(Schedule("cosine", 10).factor(step), theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


@pytest.mark.slow
def test_a_commands_curve_is_the_scripts_own_training_loss(tmp_path):
    body = """
        torch.manual_seed(int(sys.argv[1]))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in DataLoader(data, 8, shuffle=True):
            loss = F.cross_entropy(model(x), y)
            print(loss.item(), sys.argv[1])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    write(tmp_path, body)
    params = {"commands": {"a": "python train.py {seed}"}, "steps": 8, "eval_every": 4}
    found = run_ok(tmp_path, "convergence", params=params | {"seeds": [7]})
    printed = (tmp_path / "out/command-1/output.txt").read_text().split()
    losses = torch.tensor([*map(float, printed[:16:2])]).view(2, 4).mean(1)
    assert [row["value"] for row in rows(found, "loss")] == pytest.approx(losses.tolist())
    assert printed[1] == "7"
