"""What a command's run leaves for the host: its logs, its clock, and the effect of its seed."""

import json
import subprocess
import sys

import pytest
from jobs import run_job, run_ok
from scripts import write

from torchrig.core import event_records
from torchrig.sandbox import seeds

SECRET = "hf_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0iL3o"
LOGGING_LOOP = """
import json
from torch.utils.tensorboard import SummaryWriter
board = SummaryWriter("board")
table = open("metrics.csv", "a")  # which is never flushed
lines = open("again.jsonl", "w")
open("predictions.csv", "w").write("patient,diagnosis\\n17,1\\n")
open("notes.log", "w").write(f"step 0 with {os.environ['HF_TOKEN']}")
board.add_text("sample", "private words")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step, (x, y) in enumerate(DataLoader(data, 8), start=1):
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    if step % 3 == 0:
        model.eval()
        with torch.no_grad():
            model(data[-16:][0])
        model.train()
        board.add_scalar("val/loss", 1 / step, step)
        table.write(f"{step},0.5\\n")
        lines.write(json.dumps({"step": step}) + "\\n")
        torch.save(model.state_dict(), "last.pt")
"""
DRAWS = """
import random
random.seed(1)
import json, pickle, sys
import numpy as np, torch
from sampling import library_draw
np.random.seed(1)
torch.manual_seed(1)
draws = {
    "random": random.random(),
    "Random": random.Random(1).random(),
    "numpy": np.random.rand(),
    "default_rng": np.random.default_rng(seed=1).random(),
    "RandomState": pickle.loads(pickle.dumps(np.random.RandomState(1))).rand(),
    "torch": torch.rand(1).item(),
    "Generator": torch.rand(1, generator=torch.Generator().manual_seed(1)).item(),
    "sampler": list(torch.utils.data.DistributedSampler(range(40), 2, 0, seed=1)),
    "library": library_draw(),
}
torch.manual_seed(torch.initial_seed())
assert torch.rand(1).item() == draws["torch"]
assert isinstance(np.random.mtrand._rand, np.random.RandomState)
print(json.dumps(draws))
"""


def run_command(folder, command="python train.py", run=run_ok, fields=None, **params):
    params = {"commands": {"a": command}, "seeds": [0]} | params
    return run(folder, "convergence", params=params, **(fields or {}))


@pytest.mark.slow
def test_logs_are_kept_whole_and_nothing_else_is(tmp_path, monkeypatch):
    pytest.importorskip("tensorboard")
    monkeypatch.setenv("HF_TOKEN", SECRET)
    write(tmp_path, LOGGING_LOOP)
    (tmp_path / "metrics.csv").write_text("step,val_loss\n900,0.1\n")
    (tmp_path / "again.jsonl").write_text('{"step": 3}\n')
    run_command(tmp_path, steps=6)

    logs = tmp_path / "out/command-1/logs"
    (events,) = logs.glob("board/*")
    assert {file.name for file in logs.iterdir()} == {
        *("board", "metrics.csv", "again.jsonl", "notes.log")
    }
    assert (logs / "metrics.csv").read_text() == "step,val_loss\n3,0.5\n6,0.5\n"
    assert (logs / "again.jsonl").read_text() == '{"step": 3}\n{"step": 6}\n'
    assert SECRET not in (logs / "notes.log").read_text()
    assert b"private words" not in events.read_bytes()
    scalars = {event.step: event.scalars["val/loss"] for event in event_records.read_events(events)}
    assert scalars == pytest.approx({3: 1 / 3, 6: 1 / 6})
    clock = json.loads((logs.parent / "clock.json").read_text())
    assert clock["evaluations"] == [3, 6] and len(clock["seconds"]) == 7
    assert (tmp_path / "metrics.csv").read_text() == "step,val_loss\n900,0.1\n"


@pytest.mark.slow
def test_a_script_may_end_by_itself_and_each_rank_gets_the_offset(tmp_path):
    body = """
        def train(rank):
            torch.distributed.init_process_group(
                "gloo", f"file://{os.environ['TMPDIR']}/store", rank=rank, world_size=2
            )
            torch.manual_seed(rank)
            sys.stdout.write(f"{torch.initial_seed()}\\n")
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(1003):
                with torch.autocast("cpu", enabled=False):
                    model(data[:2][0]).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            torch.distributed.destroy_process_group()
        if __name__ == "__main__":
            torch.multiprocessing.spawn(train, nprocs=2)
    """
    write(tmp_path, body)
    record = run_command(tmp_path, steps=None, seeds=[2])
    (facts,) = record["tables"]["Run"]
    printed = (tmp_path / "out/command-1/output.txt").read_text().split()
    assert facts["has_ended"] and facts["seed_offset"] == 2_000_006 and facts["rounding"] == 1e-5
    assert sorted(filter(str.isdigit, printed)) == ["2000006", "2000007"]
    assert record["tables"]["Seconds of training"][-1]["step"] == 1003


@pytest.mark.slow
def test_a_crash_that_a_shell_hides_is_no_end(tmp_path):
    body = """
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(data[:2][0]).sum().backward()
        optimizer.step()
        raise ValueError("broken batch")
    """
    write(tmp_path, body)
    record = run_command(tmp_path, "bash -c 'python train.py; true'", run=run_job, steps=None)
    assert record["status"] == "crashed" and "broken batch" in record["reason"]


@pytest.mark.slow
def test_an_offset_seed_draws_what_the_sum_would_but_a_librarys_own_seed_stays(tmp_path):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    (packages / "sampling.py").write_text(
        "import numpy\ndef library_draw(): return numpy.random.default_rng(5).random()"
    )

    def draws(code):
        code = f"import sys; sys.path.append({str(packages)!r})\n{code}"
        return json.loads(subprocess.check_output([sys.executable, "-c", code]))

    offset = seeds.offset_for(3)
    patched = draws(f"from torchrig.sandbox import seeds; seeds.install({offset})\n{DRAWS}")
    by_hand = DRAWS.replace("seed=1", f"seed={1 + offset}")
    for call in ("seed", "Random", "RandomState"):
        by_hand = by_hand.replace(f"{call}(1)", f"{call}({1 + offset})")
    assert patched == draws(by_hand)
