"""Training scripts in a study and on the command line: files, commits, archives and errors."""

import json
import subprocess
import sys
import zipfile

import pytest
from studies import ROOT, torchrig

from torchrig.core.errors import RigError
from torchrig.study.plan.fingerprint import Fingerprints
from torchrig.study.runtimes import engines

TRAIN = """
import os, torch
from net import WIDTH
assert not os.path.exists("last.pt"), "it would resume"
torch.manual_seed(0)
model = torch.nn.Linear(WIDTH, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
rows = int(open("data/rows.txt").read())
for x, in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(rows, WIDTH)), 4):
    model(x).square().mean().backward()
    optimizer.step()
    torch.save(model.state_dict(), "last.pt")
"""


def git(folder, *words):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
    return subprocess.check_output(["git", "-C", folder.path, *identity, *words], text=True)


@pytest.mark.slow
def test_a_commit_runs_from_its_own_checkout_and_everything_is_archived(folder):
    folder.write("train.py", TRAIN).write("net.py", "WIDTH = 8\n").write(".gitignore", "data\n")
    folder.write("data/rows.txt", "400").config("""
        peak_tflops: {float32: 0.1}
        experiments:
          script:
            processes: 1
            files: data/rows.txt
            commands:
              released: {run: python train.py, commit: 1.10}
              now: python train.py
          profiler: {model: "script:train.py", modes: training}
        """)
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"], ["tag", "1.10"]):
        git(folder, *words)
    folder.write("net.py", "WIDTH = 16\n")
    index = (folder.path / ".git/index").read_bytes()
    folder.run("report", "paper", "archive")

    found = folder.record("script")
    flops = [row["value"] for row in found["rows"] if row["metric"] == "flops_per_step"]
    assert flops == [2 * 2 * 4 * width for width in (8, 16)]
    assert found["tables"]["Commands"][0]["commit"] == git(folder, "rev-parse", "HEAD").strip()
    assert (
        set(found["sources"]) == set(folder.record("profiler")["sources"]) == {"train.py", "net.py"}
    )
    assert (folder.path / ".git/index").read_bytes() == index and not found["reads"]
    assert not (folder.path / "last.pt").exists() and not folder.processes()
    assert "differ by more than rounding" in (folder.results / "report.html").read_text()
    (archive,) = folder.results.glob("archives/*.zip")
    names = " ".join(zipfile.ZipFile(archive).namelist())
    assert "study/net.py" in names and "command-1/commit/net.py" in names
    torchrig("verify", archive)

    def why_stale():
        study = folder.study()
        return Fingerprints(study, engines.choose(study)).why_stale(study.jobs[0]) or ""

    assert "net.py" not in why_stale() and "commits" not in why_stale()
    folder.write("net.py", "WIDTH = 32\n")
    git(folder, "commit", "-qam", "second")
    git(folder, "tag", "-f", "1.10")
    assert "net.py" in why_stale() and "commits" in why_stale()


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("script: {commands: {a: python trian.py}}", "Did you mean 'train.py'"),
        ('script: {commands: {a: "python \'train.py"}}', "no closing quotation"),
        ("script: {commands: {a: {run: python train.py, comit: v1}}}", "Did you mean 'commit'"),
        ("script: {commands: {a: python -I train.py}}", "neither hooks nor guard"),
        ("script: {commands: {a: python -W ignore -Xdev -S train.py}}", "has -S"),
        ("script: {commands: {a: ''}}", "names no program"),
        ("script: {commands: {}}", "at least 1 item"),
        ("accuracy: {model: 'script:trian.py --lr 1'}", "Did you mean 'train.py'"),
    ],
)
def test_a_bad_command_is_refused_with_the_config(folder, entry, said):
    folder.write("train.py", TRAIN).config(f"experiments:\n  {entry}")
    with pytest.raises(RigError, match=said):
        folder.study()


def test_an_unknown_commit_is_refused_before_any_job(folder):
    folder.config("experiments:\n  script: {commands: {a: {run: python x.py, commit: v9}}}")
    assert "is in no git repository" in folder.run("script", status=2)
    assert not folder.attempts()


@pytest.mark.slow
def test_the_commands_advice_names_its_own_options(tmp_path):
    (tmp_path / "idle.py").write_text("import time\ntime.sleep(100)\n")
    words = ["script", "--stall-s", 1, "--", sys.executable, "idle.py"]
    assert "`--stall-s`" in torchrig(*words, status=2, cwd=tmp_path, torch=True)


@pytest.mark.slow
def test_the_command_measures_the_example_and_leaves_its_folder_alone(tmp_path):
    example = ROOT / "examples/script"
    before = sorted(example.rglob("*"))
    options = ["--steps", 36, "--out", tmp_path, "--html", tmp_path / "page.html"]
    said = torchrig("script", *options, "--", sys.executable, "train.py", cwd=example, torch=True)
    assert sorted(example.rglob("*")) == before
    assert "A step of train.py takes" in said and "checkpoints/last.pt" in said
    assert "<img" in (tmp_path / "page.html").read_text()
    found = json.loads((tmp_path / "script/record.json").read_text())
    value = {row["metric"]: row["value"] for row in found["rows"]}
    tokens, weights = 2 * 8 * 64, 2 * 12 * 128**2 + 128 * 256
    assert value["flops_per_step"] == tokens * (6 * weights + 12 * 2 * 64 * 128)
    assert value["tokens_per_s"] * value["time"] == pytest.approx(tokens, rel=1e-5)
