"""`models`, `model_args` and `optimizer` in a config, and the worked example that uses them."""

import re
import shutil
import zipfile

import pytest
from studies import ROOT, torchrig

import torchrig as package
from torchrig.core.errors import RigError
from torchrig.study.plan.fingerprint import Fingerprints
from torchrig.study.runtimes.engines import Runtime

NET = """
from pathlib import Path
import torch
from torchrig.params import File, Size

def build(text: File = "data/text.txt", width: Size = 4):
    count = len(Path(text).read_text())
    return torch.nn.Linear(count, width), torch.randn(2, count)
"""
DESCRIBE = """
from torchrig.models import catalog
from torchrig.params import Model

def run(ctx, *, model: Model = "ours"):
    work = catalog.load(model)
    ctx.record("parameters", work.describe()["parameters"], model=work.name)
"""
MODELS = "models: {ours: {uses: 'net.py:build', width: 2}, small: {uses: llama, layers: 1}}\n"


@pytest.fixture
def study(folder):
    return folder.write("net.py", NET).write("data/text.txt", "abc").write("mine.py", DESCRIBE)


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("model: our", "Did you mean 'ours'"),
        ("model: ours, model_args: {widht: 3}", "ours has no such parameter. Did you mean 'width'"),
        ("model: ours, model_args: {width: 0}", "width = 0: must be greater than 0"),
        ("model: ours, model_args: {text: nope.txt}", "there is no file .*nope.txt"),
        ("model: [small, mlp], model_args: {tokens: 8}", "mlp has no such parameter"),
        ("model: small, sweep: {model_args.attention: [flash]}", "Valid: fused, unfused"),
        ("model_args: {tokens: 8}, sweep: {model_args.tokens: [4]}", "both alone and in `sweep`"),
        ("model_args: 8", "must be a mapping"),
        ("optimizer: AdamV", "Did you mean 'adam"),
        ("optimizer: {lr: 0.1}", "needs a name"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(study, entry, said):
    with pytest.raises(RigError, match=said):
        study.config(MODELS + f"experiments: {{training: {{{entry}}}}}").study()


def test_an_optimizer_has_one_spelling(study):
    entry = "optimizer: [adamw, {name: torch.optim.SGD, lr: 1e-3}]"
    (job,) = study.config(f"experiments: {{training: {{{entry}}}}}").study().jobs
    assert job.params["optimizer"] == [{"name": "AdamW"}, {"name": "SGD", "lr": 0.001}]


@pytest.mark.slow
def test_a_models_arguments_and_data_reach_it_and_are_fingerprinted_and_archived(study):
    entry = "experiments: {a: {uses: mine.py}, b: {uses: mine.py, sweep: {model_args.width: [5]}}}"
    output = study.config(MODELS + entry).run("report", "archive")
    assert "[0:00 of a first run] starting" in output
    frame = package.load(study.path)
    assert list(frame["value"]) == [3 * 2 + 2, 3 * 5 + 5] and set(frame["model"]) == {"ours"}
    assert frame["width"].iloc[1] == 5
    with zipfile.ZipFile(next(study.results.glob("archives/*.zip"))) as archive:
        assert archive.read("study/data/text.txt") == b"abc"

    def why_stale():
        now = study.study()
        return Fingerprints(now, Runtime("host")).why_stale(now.jobs[0])

    study.config(MODELS.replace("layers: 1", "layers: 2") + entry)
    assert why_stale() is None
    study.config(MODELS.replace("width: 2", "width: 3") + entry)
    assert why_stale() == "changed: models"
    study.config(MODELS + entry).write("data/text.txt", "abcd")
    assert why_stale() == "changed: model or data files"
    assert re.search(r"\[0:00 of about 0:\d\d\] starting", study.run("a"))


@pytest.mark.slow
def test_the_command_takes_a_named_model_and_its_arguments(study):
    study.config(MODELS + "experiments: {precision: {}}")
    words = ["compare", "ours", "--autocast", "none", "--model-arg"]
    assert "ours on cpu" in torchrig(*words, "width=3", cwd=study.path, torch=True)
    assert "Did you mean 'width'" in torchrig(*words, "widht=3", cwd=study.path, status=2)


@pytest.mark.slow
def test_the_new_block_example_runs_and_all_its_mfu_is_over_one_peak(folder):
    shutil.copytree(ROOT / "examples/new-block", folder.path, dirs_exist_ok=True)
    output = folder.run("report", "--config", "preset=smoke", "runtime=host")
    assert "Claim 'same results': holds" in output and "Could not draw" not in output
    frame = package.load(folder.path)
    training = frame.query("experiment == 'training'").pivot_table(
        "value", ["tokens", "model"], "metric"
    )
    assert list(training.index) == [(n, m) for n in (32, 128) for m in ("baseline", "ours")]
    peaks = frame.query("metric == 'peak'").set_index("tokens")["value"]
    assert peaks.nunique() == 1
    expected = (100 * training["flops_per_step"] / training["time"] / 1e9).div(
        peaks, level="tokens"
    )
    assert list(training["mfu"]) == pytest.approx(list(expected), rel=1e-5)
    assert training["peak_memory"][128, "ours"] < training["peak_memory"][128, "baseline"]
    split = frame.query("metric == 'speedup' and ranks == 2")
    assert set(split["strategy"]) >= {"fsdp2", "dtensor", "1f1b"}
