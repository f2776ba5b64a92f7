"""A `script:` model is the script's whole step: all its modules, weights and losses."""

import textwrap

import pytest
import torch
from jobs import run_job, run_ok
from scripts import START, write
from torch import nn

from torchrig.features.accuracy.named_candidate import Candidate
from torchrig.models import catalog
from torchrig.models.batch_probe import with_inferred_batch
from torchrig.models.workload import Workload
from torchrig.params import names_of_scripts

pytest.importorskip("cloudpickle")
CPU = torch.device("cpu")
TRAIN = """
optimizer = torch.optim.SGD(weights, 0.1)
for _ in range(3):
    loss_of(*batch).backward()
    optimizer.step()
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def loaded(*bodies):
        write(tmp_path, "".join(map(textwrap.dedent, bodies)))
        return catalog.load("script:train.py")

    return loaded


def run_here(setup):
    scope = {}
    with torch.random.fork_rng():
        exec(START + textwrap.dedent(setup), scope)
    return scope


def assert_same_step(work, scope, loss):
    """Each trained weight has the script's name for it, and its gradient of `loss`."""
    trained = {name: p for name, p in work.module.named_parameters() if p.requires_grad}
    found = work.loss(work.forward())
    torch.testing.assert_close(found, loss)
    originals = [eval(name, scope) for name in trained]
    assert set(originals) == set(scope["weights"])
    torch.testing.assert_close(
        torch.autograd.grad(found, list(trained.values())), torch.autograd.grad(loss, originals)
    )


SEVERAL_MODULES = """
class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -gradient)
reverse = Reverse.apply
class Flipped(nn.Linear):
    def forward(self, x):
        return super().forward(reverse(x))
class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = Flipped(4, 3), nn.Linear(4, 1)
agent, frozen, scale = Agent(), nn.Linear(4, 4), torch.ones(3, requires_grad=True)
weights = [*model.parameters(), *agent.parameters(), scale]
batch = (data[:8][0], data[:8][1] % 3)
def loss_of(x, y):
    hidden = frozen(model(x))
    hidden[:, :2].mul_(3)
    hidden.register_hook(lambda gradient: 2 * gradient)
    values = agent.critic(Reverse.apply(hidden)).view(len(x))
    errors = F.cross_entropy(agent.actor(hidden) * scale, y, reduction="none") + values.square()
    mask = y > 0
    return (errors * mask).sum() / mask.sum()
"""


def test_every_module_and_weight_is_taken_with_the_calls_between_them(load):
    work = load(SEVERAL_MODULES, TRAIN)
    scope = run_here(SEVERAL_MODULES)
    x, y = scope["batch"]
    assert (work.name, work.batch, work.left_out) == ("train.py", 8, ())
    assert_same_step(work.copy(), scope, scope["loss_of"](x, y))
    assert_same_step(work.resized(4), scope, scope["loss_of"](x[:4], y[:4]))


GAN = """
netG, netD = nn.Linear(3, 32), nn.Linear(32, 1)
weights = [*netG.parameters(), *netD.parameters()]
real, noise, label = data[:8][0], torch.randn(8, 3), torch.ones(8, 1)
judge = lambda x, target: F.binary_cross_entropy_with_logits(netD(x), label.fill_(target))
"""


@pytest.mark.slow
@pytest.mark.parametrize("generator_starts", [2, 100])
def test_a_gan_has_both_networks_or_is_incomplete(load, generator_starts):
    work = load(
        GAN,
        f"""
        for_G, for_D = (torch.optim.Adam(net.parameters(), 0.1) for net in (netG, netD))
        for step in range(1000):
            judge(real, 1).backward()
            fake = netG(noise)
            judge(fake.detach(), 0).backward()
            for_D.step()
            if step >= {generator_starts}:
                netD.requires_grad_(False)
                judge(fake, 1).backward()
                for_G.step()
                netD.requires_grad_(True)
        """,
    )
    diagnosis = Candidate.named(work, None, CPU, "none", None).diagnose()
    assert diagnosis.ok
    assert diagnosis.complete == (generator_starts == 2)
    if not diagnosis.complete:
        assert "netG" in str(work.left_out)
        return
    scope = run_here(GAN + "label.fill_ = lambda target: torch.full((8, 1), float(target))")
    judge, fake = scope["judge"], scope["netG"](scope["noise"])
    loss = judge(scope["real"], 1) + judge(fake.detach(), 0) + judge(fake, 1)
    assert_same_step(work, scope, loss)


@pytest.mark.slow
def test_a_further_optimizer_of_the_same_module_adds_its_loss(load):
    setup = """
    weights, (x, y) = list(model.parameters()), data[:8]
    losses = [lambda: F.cross_entropy(model(x), y), lambda: model(x).square().mean()]
    """
    work = load(
        setup,
        """
        optimizers = [torch.optim.SGD(weights, 0) for _ in losses]
        while True:
            for optimizer, loss in zip(optimizers, losses):
                loss().backward()
                optimizer.step()
        """,
    )
    scope = run_here(setup)
    assert_same_step(work, scope, sum(loss() for loss in scope["losses"]))


@pytest.mark.slow
def test_a_product_with_a_transposed_weight_is_in_the_model_beside_a_float64_scalar(load):
    setup = """
    scale, table = torch.tensor(np.log(2), requires_grad=True), nn.Parameter(torch.randn(7, 4))
    weights, batch = [scale, table, *model.parameters()], data[:8]
    loss_of = lambda x, y: F.cross_entropy(model(x) * scale @ table.T, y)
    """
    work = load("import numpy as np", setup, TRAIN)
    (logits,) = work.forward()
    assert (logits.shape, work.dtype) == ((8, 7), torch.float32)
    diagnosis = Candidate.named(work, None, CPU, "none", None).diagnose()
    assert diagnosis.ok and diagnosis.complete


PENALTY = """
critic = nn.Linear(4, 1)
weights, batch = [*model.parameters(), *critic.parameters()], data[:8][:1]
def loss_of(x):
    x = x.clone().requires_grad_()
    scores = critic(model(x))
    (slope,) = torch.autograd.grad(scores, x, torch.ones_like(scores), create_graph=True)
    return scores.mean() + (slope.norm(dim=1) - 1).square().mean()
"""
BY_HAND = """
for _ in range(5):
    loss_of(*batch).backward()
    for weight in weights:
        weight.data -= 0.1 * weight.grad
        weight.grad = None
"""


@pytest.mark.slow
def test_a_gradient_penalty_in_a_loop_that_updates_by_hand(load):
    work = load(PENALTY, BY_HAND)
    scope = run_here(PENALTY)
    assert (work.optimizer.name, work.left_out) == ("SGD", ())
    assert_same_step(work, scope, scope["loss_of"](*scope["batch"]))
    diagnosis = Candidate.named(work, None, CPU, "none", None).diagnose()
    assert max(row.relative for row in diagnosis.end_to_end) < 1e-4


@pytest.mark.slow
def test_two_networks_that_are_updated_by_hand_after_both_backward_passes(load):
    work = load(
        """
        other, (x, y) = nn.Linear(data[0][0].numel(), 1), data[:8]
        while True:
            F.cross_entropy(model(x), y).backward()
            other(x).square().mean().backward()
            for weight in (*model.parameters(), *other.parameters()):
                weight.data -= 0.1 * weight.grad
                weight.grad = None
        """
    )
    trained = [name for name, weight in work.module.named_parameters() if weight.requires_grad]
    assert {name.partition(".")[0] for name in trained} == {"model", "other"}
    assert work.left_out == ()


@pytest.mark.slow
def test_a_target_network_with_an_unused_optimizer_is_not_missed(load):
    work = load(
        """
        target = nn.Linear(4, 4)
        optimizer, unused = (torch.optim.SGD(net.parameters(), 0.1) for net in (model, target))
        while True:
            F.cross_entropy(model(data[:8][0]), data[:8][1]).backward()
            optimizer.step()
            for weight in target.parameters():
                weight.data.mul_(0.9)
        """
    )
    assert not work.left_out


@pytest.mark.slow
def test_flattened_targets_an_averaged_copy_and_a_helpers_state(load, tmp_path):
    (tmp_path / "helpers.py").write_text(
        "import threading\n"
        "LOCK, LOG, STREAM = threading.Lock(), open('log.txt', 'w'), (i for i in range(3))\n"
        "def log():\n    with LOCK:\n        LOG.write('called')\n"
    )
    setup = """
    class Task(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.average = nn.Embedding(50, 50), nn.Embedding(50, 50)
        def forward(self, x):
            helpers.log()
            return self.net(x)
    task, text = Task(), torch.randint(50, (6, 13))
    weights, batch = task.net.parameters(), (text[:, :-1], text[:, 1:].reshape(-1))
    loss_of = lambda x, y: F.cross_entropy(task(x).view(-1, 50), y)
    """
    work = load("import helpers, threading", setup, "task.lock = threading.Lock()", TRAIN)
    assert (work.batch, work.tokens, work.describe()["trained"]) == (6, 72, 2500)
    text = run_here(setup)["text"][:3]
    half = work.copy().resized(3)
    expected = nn.functional.cross_entropy(half.module.net(text[:, :-1]).mT, text[:, 1:])
    torch.testing.assert_close(half.loss(half.forward()), expected)
    assert not (tmp_path / "log.txt").exists()


@pytest.mark.slow
def test_the_scripts_autocast_is_in_its_plain_step(tmp_path):
    write(
        tmp_path,
        """
        weights, batch = model.parameters(), data[:8]
        loss_of = torch.autocast("cpu", torch.bfloat16)(lambda x, y: F.cross_entropy(model(x), y))
        """
        + textwrap.indent(TRAIN, " " * 8),
    )
    peaks = {"float32": 1, "bfloat16": 8}
    params = {"model": ["script:train.py"], "variants": ["plain"]}
    found = run_ok(tmp_path, "training", params=params, peak_tflops=peaks)
    value = {row["metric"]: row["value"] for row in found["rows"]}
    assert value["mfu"] == pytest.approx(100 * value["gflops"] / 8000, rel=1e-3)


@pytest.mark.slow
def test_a_step_that_is_not_whole_fails_an_experiment(tmp_path):
    unused = "weights, batch = [*model.parameters(), nn.Parameter(torch.ones(1))], data[:8]\n"
    write(tmp_path, unused + "loss_of = lambda x, y: F.cross_entropy(model(x), y)" + TRAIN)
    params = {"model": ["script:train.py"], "variants": ["plain"]}
    found = run_job(tmp_path, "training", params=params, peak_tflops={"float32": 1})
    assert [check["error"] for check in found["checks"] if not check["passed"]] == [1]


@pytest.mark.parametrize(
    ("layer", "shape", "samples"),
    [
        (nn.Conv2d(3, 2, 1), (3, 5, 5), None),
        (nn.GRU(4, 2), (6, 4), None),
        (nn.Conv1d(5, 2, 1), (3, 5, 5), 3),
    ],
)
def test_the_first_size_of_an_unbatched_input_is_not_its_samples(layer, shape, samples):
    assert with_inferred_batch(Workload("", layer, (torch.randn(shape),))).samples == samples


@pytest.mark.parametrize(
    ("commands", "names"),
    [
        (["A=1 python src/train.py --lr 3e-4", "-m lm.fit --lr 1"], ["train.py", "lm.fit"]),
        (["train.py --lr 1", "train.py --lr 1 --fused"], ["train.py", "train.py --fused"]),
        (["a/main.py -x", "b/main.py -x"], ["a/main.py", "b/main.py"]),
        (["train.py 1 2", "train.py 2 1"], ["train.py 1", "train.py 2"]),
    ],
)
def test_scripts_get_short_names_that_differ(commands, names):
    models = [f"script:{command}" for command in commands]
    assert names_of_scripts([*models, "gpt"]) == dict(zip(models, names, strict=True))
