"""`script:` models have the module, batch, loss and optimizer of the script's first step."""

import pytest
import torch
from scripts import LOOP, START, write
from test_script import ACCELERATE, LIGHTNING, TRAINER
from torch.nn import functional as F

from torchrig.core.errors import RigError
from torchrig.models import catalog
from torchrig.models.user_models import has_real_loss

pytest.importorskip("cloudpickle")


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def loaded(body, model="script:train.py", **options):
        write(tmp_path, body)
        return catalog.load(model, **options)

    return loaded


def own_model_and_data():
    scope = {}
    with torch.random.fork_rng():
        exec(START, scope)
    return scope["model"], scope["data"]


def test_the_loss_and_gradients_are_the_scripts_on_any_batch(load, tmp_path):
    (tmp_path / "losses.py").write_text(
        "import torch\nfrom torch.nn import functional as F\n"
        "def loss_of(logits, y):\n"
        "    weights = torch.tensor([1.0, 2, 3, 4]).to(logits.device)\n"
        "    return F.cross_entropy(logits.view(8, 4), y, weights) + 0.1 * logits.square().mean()\n"
    )
    work = load(
        """
        from losses import loss_of
        optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, float(sys.argv[1])))
        compiled, scaler = torch.compile(model), torch.amp.GradScaler("cpu")
        open("log.txt", "w").close()
        for step, (x, y) in enumerate(DataLoader(data, 8), 1):
            scaler.scale(loss_of(compiled(x), y) / 2).backward()
            if step % 2 == 0:
                scaler.step(optimizer)
        """,
        "script:train.py 0.95",
    )
    model, data = own_model_and_data()
    for batch in (work, work.resized(4), work.copy(dtype=torch.float64)):
        x, y = data[: batch.batch]
        logits = model(x)
        loss = F.cross_entropy(logits, y, torch.arange(1.0, 5)) + 0.1 * logits.square().mean()
        expected = torch.autograd.grad(loss, model.hidden.weight)[0]
        found = torch.autograd.grad(batch.loss(batch.forward()), batch.module.hidden.weight)[0]
        torch.testing.assert_close(found.float(), expected)
    assert str(work.optimizer) == "AdamW(betas=(0.9, 0.95))"
    assert "one of the 2 micro-batches" in str(work.batch_notes())
    assert str(catalog.load("script:train.py 0.95", optimizer={"name": "Adam"}).optimizer) == "Adam"
    assert not (tmp_path / "log.txt").exists()


@pytest.mark.slow
def test_what_cannot_be_taken_is_said(load):
    work = load(
        """
        class Mine(torch.optim.SGD): pass
        optimizer = Mine(model.parameters(), 0.1)
        compiled_loss = torch.jit.trace(lambda logits: logits.square().mean(), torch.ones(8, 4))
        compiled_loss(model(data[:8][0])).backward()
        optimizer.step()
        """
    )
    assert "Mine" in str(work.batch_notes())
    assert len(work.left_out) == 1
    assert not has_real_loss(work, work.forward())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "body"),
    [("accelerate", ACCELERATE), ("transformers", TRAINER), ("lightning", LIGHTNING)],
    ids=["accelerate", "transformers", "lightning"],
)
def test_training_libraries(load, library, body):
    pytest.importorskip(library)
    work = load(body)
    assert (work.batch, work.optimizer.name) == (8, "AdamW")
    assert "not taken" not in str(work.batch_notes())
    assert not work.left_out
    x, y = (work.kwargs["x"], work.kwargs["labels"]) if work.kwargs else (*work.args, work.targets)
    logits = work.module.head(work.module.hidden(x).relu())
    torch.testing.assert_close(work.loss(work.forward()), F.cross_entropy(logits, y))


def test_a_script_that_fails_gives_the_end_of_its_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("raise SystemExit('give --data')" + LOOP)
    with pytest.raises(RigError, match="give --data"):
        catalog.load("script:train.py")
