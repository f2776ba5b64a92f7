"""The product as it is installed. test_manual.py runs what the docs show."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from studies import ANSWER, ROOT, torchrig

from torchrig.core.errors import RigError
from torchrig.models import catalog
from torchrig.report.results import archive_zip
from torchrig.study import scaffold
from torchrig.study.plan.fingerprint import Fingerprints
from torchrig.study.runtimes import downloads
from torchrig.study.runtimes.engines import Runtime


def wheel_of(source, folder):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(command, cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


@pytest.mark.slow
def test_a_wheel_runs_a_study_whose_archive_builds_a_wheel_again(folder, tmp_path):
    site = wheel_of(ROOT, tmp_path / "first")
    folder.write("mine.py", "import torchrig\ndef run(ctx):\n    ctx.finding(torchrig.__file__)\n")
    folder.config("experiments: {a: {uses: mine.py}, precision: {sizes: 64, dtypes: fp32}}")
    folder.run("report", "archive", env={"PYTHONPATH": str(site)})
    assert folder.record("a")["findings"][0]["text"].startswith(str(site))
    (unpacked := tmp_path / "unpacked").mkdir()
    archive_zip.unpack(next(folder.results.glob("archives/*.zip")), unpacked)
    again = wheel_of(unpacked / "code", tmp_path / "second")
    assert archive_zip.files_of(again / "torchrig/bundle").keys() == {
        name for name in archive_zip.files_of(site / "torchrig/bundle") if "__pycache__" not in name
    }


def test_the_host_side_never_imports_torch(folder, tmp_path):
    """Any Python but the worker's is made to fail on it."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "def refuse(event, args):\n"
        "    assert event != 'import' or args[0] != 'torch', 'the host imported torch'\n"
        "if 'torchrig.worker' not in sys.orig_argv:\n"
        "    sys.addaudithook(refuse)\n"
    )
    env = {"PYTHONPATH": str(tmp_path)}
    assert subprocess.run(
        [sys.executable, "-c", "import torch"], env=os.environ | env, capture_output=True
    ).returncode
    folder.write("mine.py", ANSWER).config("experiments: {a: {uses: mine.py}}").run(
        "report", "paper", "archive", env=env
    )


def test_init_adds_only_what_a_project_lacks(tmp_path):
    shutil.copytree(ROOT / "examples/script", tmp_path, dirs_exist_ok=True)
    (tmp_path / ".gitignore").write_text("checkpoints/\n")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    torchrig("init", ".", cwd=tmp_path)
    assert {file: file.read_bytes() for file in before} == before
    assert (tmp_path / "Snakefile").read_text() == (ROOT / "Snakefile").read_text()
    assert (tmp_path / "workflow/profiles/slurm/config.yaml").exists()


def test_init_does_not_write_through_a_broken_link(tmp_path):
    (tmp_path / ".gitignore").symlink_to(tmp_path / "elsewhere")
    scaffold.init(tmp_path)
    assert not (tmp_path / "elsewhere").exists()


@pytest.mark.parametrize("name", ["Snakefile", "workflow/Snakefile"])
def test_init_says_how_to_join_a_workflow_of_the_users(tmp_path, name):
    snakefile = tmp_path / name
    snakefile.parent.mkdir(exist_ok=True)
    snakefile.write_text("rule mine:\n    shell: 'true'\n")
    with pytest.raises(RigError, match="does not include torchrig's rules") as refusal:
        scaffold.init(tmp_path)
    assert not (tmp_path / "config").exists()

    lines_to_add = str(refusal.value).splitlines()[-2:]
    snakefile.write_text(snakefile.read_text() + "\n".join(lines_to_add))
    scaffold.init(tmp_path)
    assert (tmp_path / "config/config.yaml").exists()
    assert list(tmp_path.rglob("Snakefile")) == [snakefile]


def test_init_overwrites_nothing_and_doctor_says_what_would_run(tmp_path):
    torchrig("init", tmp_path)
    (tmp_path / "config/config.yaml").write_text(
        "runtime: host\ndevice: cpu\nthreads: 1\nexperiments: {collectives: }"
    )
    torchrig("init", tmp_path)
    said = torchrig("doctor", cwd=tmp_path, torch=True)
    assert "native dtypes: float64, float32" in said
    assert "collectives: 2 on cpu (quick), too many for the cores" in said


@pytest.mark.slow
def test_compare_exits_with_1_on_a_fault_and_2_if_it_cannot_tell(tmp_path):
    (tmp_path / "nets.py").write_text(
        "import torch\ndef net(how='none'):\n    return torch.nn.Sequential(torch.nn.Linear(4, 4),"
        " torch.nn.GELU(how)), torch.randn(8, 4)\ndef port():\n    return net('tanh')\n"
        "def mute():\n    model, x = net()\n    return model, x * torch.nan\n"
    )
    options = {"cwd": tmp_path, "torch": True}
    saving = ["--autocast", "BF16", "--save", "kept"]
    assert "3 sound" in torchrig("compare", "nets.py:net", *saving, **options)
    words = ["compare", "nets.py:net", "--candidate", "nets.py:port", "--against", "kept"]
    said = torchrig(*words, "--compile", "--backend", "eager", status=1, **options)
    assert "nets.py:port compiled by eager" in said and "1 (GELU) is faulty" in said
    answer = json.loads(torchrig(*words, "--json", status=1, **options))
    assert (answer["ok"], answer["complete"], answer["culprits"]) == (False, True, ["1"])
    assert "Incomplete" in torchrig("compare", "nets.py:mute", status=2, **options)
    assert "Did you mean 'resnet18'" in torchrig("compare", "resnet81", status=2, **options)


@pytest.mark.slow
def test_a_hub_model_is_read_offline_and_its_revision_is_in_the_fingerprint(
    folder, tmp_path, monkeypatch
):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50)

    def publish(revision):
        home = downloads.folder("hf:someone/tiny")
        transformers.GPT2LMHeadModel(config).save_pretrained(home / "snapshots" / revision)
        (home / "refs").mkdir(exist_ok=True)
        (home / "refs/main").write_text(revision)

    publish("a" * 40)
    folder.config(
        "experiments: {accuracy: {model: 'hf:someone/tiny', autocast: none, fail_on_fault: true}}"
    ).run("accuracy")
    assert (
        folder.record("accuracy")["tables"]["Models"][0]["weights"] == f"someone/tiny at {'a' * 40}"
    )
    publish("b" * 40)
    assert (
        Fingerprints(folder.study(), Runtime("host")).why_stale(folder.study().jobs[0])
        == "changed: hub revisions"
    )
    pinned = f"hf:someone/tiny@{'a' * 40}"
    assert downloads.revision(pinned) == "a" * 40
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert catalog.load(pinned).weights == f"someone/tiny at {'a' * 40}"


def test_a_model_with_a_shard_missing_is_downloaded_again(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    model, commit = f"hf:someone/large@{'c' * 40}", "c" * 40
    (snapshot := downloads.folder(model) / "snapshots" / commit).mkdir(parents=True)
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (snapshot / "model.safetensors.index.json").write_text(json.dumps(index))
    for name in ("config.json", "model-1.safetensors"):
        (snapshot / name).touch()
    assert downloads.revision(model) is None
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs/second").touch()

    def download(*_, **__):
        (snapshot / "model-2.safetensors").symlink_to(tmp_path / "blobs/second")

    monkeypatch.setattr(hub, "snapshot_download", download)
    downloads.fetch(model)
    assert downloads.revision(model) == commit
    assert (snapshot / "model-2.safetensors").resolve().parent in downloads.folders(model)


@pytest.mark.slow
def test_the_example_study_runs(folder):
    shutil.copytree(ROOT / "examples/own-model", folder.path, dirs_exist_ok=True)
    output = folder.run("report", "--config", "preset=smoke", "runtime=host")
    assert {folder.record(key)["status"] for key in folder.attempts()} == {"ok"}
    assert len(folder.attempts()) == 10 and "Claim 'no faulty layer': holds" in output
