"""A result is redone exactly when something that it depends on changed, and none is lost."""

import json
import os
import shutil
import subprocess

import pytest
from studies import ANSWER, Folder

from torchrig.core import record
from torchrig.hardware import machine
from torchrig.study.plan import fingerprint
from torchrig.study.plan.fingerprint import Fingerprints
from torchrig.study.runtimes.engines import Runtime

USES_HELPER = """
import importlib, torch
def run(ctx, *, n: int = 3):
    ctx.record("answer", n * importlib.import_module("helper").FACTOR)
    ctx.record("threads", torch.get_num_threads())
"""
CONFIG = "experiments: {mine: {uses: mine.py}}\n"


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    study = Folder(tmp_path_factory.mktemp("measured")).config(CONFIG)
    study.write("mine.py", USES_HELPER).write("helper.py", "FACTOR = 2\n")
    git = ["git", "-C", study.path, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "start"]):
        subprocess.run([*git, *words], check=True)
    study.run()
    return study


@pytest.fixture
def copy(measured, folder):
    shutil.copytree(measured.path, folder.path, dirs_exist_ok=True)
    return folder


def why_stale(folder, runtime=None):
    study = folder.study()
    return Fingerprints(study, runtime or Runtime("host")).why_stale(study.jobs[0])


def test_the_default_target_reports_with_all_allowed_cores_and_provenance(measured):
    found = measured.record("mine")
    assert found["rows"][1]["value"] == found["environment"]["threads"] == machine.allowed_cores()
    assert (found["environment"]["commit"], found["environment"]["dirty"]) == (
        machine.ask("git", "-C", str(measured.path), "rev-parse", "HEAD"),
        False,
    )
    assert "on the host, not in a container" in (measured.results / "report.html").read_text()


def test_nothing_is_redone_after_a_move_a_touch_or_the_loss_of_snakemakes_state(measured, copy):
    shutil.rmtree(copy.path / ".snakemake")
    for name in ("mine.py", "helper.py", "config/config.yaml"):
        (copy.path / name).touch()
    assert "Nothing to be done" in copy.run("report")
    assert copy.attempts() == measured.attempts()


@pytest.mark.slow
def test_an_edit_to_an_import_is_measured_and_force_measures_again(copy):
    shutil.rmtree(copy.path / ".snakemake")
    assert "changed: helper.py" in copy.write("helper.py", "FACTOR = 5\n").run("mine")
    copy.run("mine", "--force")
    history = [
        json.loads(file.read_bytes()) for file in sorted(copy.results.glob("mine/history/*.json"))
    ]
    assert [each["rows"][0]["value"] for each in [*history, copy.record("mine")]] == [6, 15, 15]
    copy.run("report")
    assert ",answer,{},15," in (copy.results / "summary.csv").read_text()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda f, _: f.config(CONFIG.replace("}}", ", n: 4}}")), "parameters"),
        (lambda f, _: f.config(CONFIG + "seed: 1"), "settings"),
        (lambda f, _: f.config(CONFIG.replace("}}", ", repeats: 2}}")), "ranks"),
        (lambda f, _: f.write("mine.py", USES_HELPER + "# edited"), "experiment file"),
        (lambda _, m: m.setattr(machine, "cpu_name", lambda: "another"), "hardware"),
        (lambda _, m: m.setattr(fingerprint, "_allowed_cores", lambda: 99), "threads"),
        (lambda _, m: m.setattr(fingerprint, "_installed_version", lambda _: "0"), "torch"),
        (
            lambda _, m: m.setattr(fingerprint, "code_digest", lambda _: "edited"),
            "worker code",
        ),
        (lambda _, m: m.setenv("ONEDNN_MAX_CPU_ISA", "SSE41"), "variables"),
        (lambda f, _: (f.results / "mine/record.json").write_text('{"format": 1'), "damaged"),
    ],
)
def test_each_dependency_makes_it_stale(copy, monkeypatch, change, said):
    assert why_stale(copy) is None
    change(copy, monkeypatch)
    assert said in why_stale(copy)


def test_the_runtime_counts_and_report_code_and_limits_do_not(copy):
    assert "runtime" in why_stale(copy, Runtime("podman", "image", "sha256:1"))
    assert why_stale(copy.config(CONFIG.replace("}}", ", timeout_s: 50}}"))) is None
    imported = json.loads((copy.results / "mine/record.json").read_text())["code"]
    assert "worker/context.py" in imported
    assert not [name for name in imported if name.startswith("report/") or "/views/" in name]


@pytest.mark.slow
def test_a_damaged_record_is_kept_and_measured_again_and_a_newer_one_is_left_alone(copy):
    file = copy.results / "mine/record.json"
    file.write_text(json.dumps(copy.record("mine") | {"format": record.FORMAT + 1}))
    assert "Upgrade torchrig" in copy.run("report", status=2)
    file.write_text("{broken")
    assert "its record is damaged" in copy.run("report")
    assert [f.read_text() for f in copy.results.glob("mine/history/*.damaged")] == ["{broken"]


@pytest.mark.slow
def test_a_crash_stops_nothing_else_and_only_it_is_retried(folder):
    folder.write("fine.py", ANSWER).write(
        "fails.py", "def run(ctx):\n    ctx.check('promise', 1, 0)\n"
    )
    folder.write(
        "crashes.py", "def run(ctx):\n    ctx.record('partial', 1)\n    open('<b>needed')\n"
    )
    folder.config("experiments: {a: {uses: crashes.py}, b: {uses: fails.py}, c: {uses: fine.py}}")
    assert "(crashes.py, line 3)" in folder.run("report", status=1)
    page, first = (folder.results / "report.html").read_text(), folder.attempts()
    assert (
        "FileNotFoundError" in page
        and "&lt;b&gt;needed" in page
        and "Check &#39;promise&#39; failed" in page
    )
    assert "partial" not in (folder.results / "summary.csv").read_text()
    assert "a: it crashed" in folder.run("archive", status=1)
    folder.write("<b>needed", "").run(
        "report", status=1
    )  # the failed check is a result, and stands
    assert [name for name, attempt in folder.attempts().items() if attempt != first[name]] == ["a"]
    assert folder.record("a")["status"] == "ok"


@pytest.mark.slow
def test_a_sweep_runs_only_new_points_alone_and_force_reruns_all(folder):
    folder.write(
        "mine.py", "import time\ndef run(ctx, n: int = 0):\n    ctx.record('at', time.time())\n"
    )
    folder.config("experiments: {s: {uses: mine.py, sweep: {n: [1]}}}").run("s")
    first = folder.attempts()
    folder.config("experiments: {s: {uses: mine.py, sweep: {n: [1, 2]}}}").run("report")
    second = folder.attempts()
    assert second.keys() == {"s/n=1", "s/n=2"} and second["s/n=1"] == first["s/n=1"]
    assert (folder.results / "figures/s-at.png").exists()
    output = folder.run("s", "--force", cores=("--cores", "8"))
    assert not set(folder.attempts().values()) & set(second.values())
    lines = [line.split(": ")[1][:2] for line in output.splitlines() if line.startswith("  s/n=")]
    assert lines[:4] == ["as", "ok", "as", "ok"]  # each ends before the next is asked for


def test_affinity_and_cgroup_quotas_limit_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(1000, 1016)))
    monkeypatch.setattr(machine, "_cgroup_folders", lambda _: [tmp_path])
    assert machine.allowed_cores() == 16
    (tmp_path / "cpu.max").write_text("350000 100000\n")
    assert machine.allowed_cores() == 3
