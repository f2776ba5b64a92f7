"""Every file that a job read makes its result stale, and an archive holds it or lists it."""

import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from studies import ROOT, Folder, published, torchrig

from torchrig.core import file_kinds
from torchrig.study.inputs.read_files import ReadFiles
from torchrig.study.plan.fingerprint import Fingerprints
from torchrig.study.runtimes import mounts
from torchrig.study.runtimes.engines import Runtime

MINE = """
import glob, json, os, sqlite3, subprocess, numpy
from torchrig.params import Data

def run(ctx, *, files: list[Data] = []):
    exec(open("settings/small.py").read())
    json.load(open("options.json")), json.load(open("patients.json"))
    subprocess.run(["bash", "-c", ". ./env.inc; cat ../elsewhere/notes.yaml public/a.txt"])
    sqlite3.connect("table.db").execute("select 1 from sqlite_master")
    subprocess.run(["bash", "-c", "[ -f local.env ] && . ./local.env"])
    os.path.exists("settings/override.yaml")
    numpy.memmap("large.bin", mode="r")
    listed = glob.glob("shards/*/*.bin") + glob.glob("*.csv")
    for name in listed + [f"images/{i}.png" for i in range(70)]:
        open(name).close()
    open("made.txt", "w").close(), open("made.txt").close()
    ctx.record("answer", 1)
"""
FILES = {
    "mine.py": MINE,
    "settings/small.py": "WIDTH = 8",
    "options.json": '{"layers": 2}',
    "patients.json": '[{"name": "a"}]',
    "env.inc": "export WIDTH=8",
    "../elsewhere/notes.yaml": "a: 1",
    "public/a.txt": "a",
    "public/deep/b.txt": "b",
    "table.db": "",
    "top.csv": "",
    "shards/a/0.bin": "",
    "unread.txt": "",
} | {f"images/{i}.png": "" for i in range(70)}


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    study = Folder(tmp_path_factory.mktemp("reads") / "study")
    for name, text in FILES.items():
        study.write(name, text)
    (study.path / "large.bin").write_bytes(bytes(2**24))
    study.config("experiments: {mine: {uses: mine.py, files: public}}").run("report", "archive")
    (study.archive,) = study.results.glob("archives/*.zip")
    return study


@pytest.fixture
def copy(measured, folder):
    shutil.copytree(measured.path, folder.path, dirs_exist_ok=True)
    return folder


def why_stale(folder):
    study = folder.study()
    return Fingerprints(study, Runtime("host")).why_stale(study.jobs[0])


@pytest.mark.parametrize(
    ("edited", "said"),
    [
        *((name, name) for name in ("settings/small.py", "env.inc", "table.db", "large.bin")),
        ("shards/a/0.bin", "shards/a/0.bin"),
        ("shards/a/new.bin", "shards/a/*.bin"),
        ("shards/more/1.bin", "shards/*"),
        ("new.csv", "*.csv"),
        ("local.env", "local.env"),
        ("settings/override.yaml", "settings/override.yaml"),
        ("images/3.png", "images/*.png"),
        ("public/deep/new.txt", "model or data files"),
        *((name, None) for name in ("unread.txt", "made.txt", "shards/notes.md", "new.md")),
    ],
)
def test_an_edit_counts_exactly_if_the_job_read_the_file(copy, edited, said):
    assert why_stale(copy) is None
    assert why_stale(copy.write(edited, "edited")) == (said and f"changed: {said}")


def test_data_that_is_not_on_this_machine_has_not_changed(copy):
    shutil.rmtree(copy.path / "shards")
    changes = dict(ReadFiles(copy.study()).changed(copy.record("mine")))
    assert changes["shards/*"] is changes["shards/a/*.bin"] is False  # neither is here


def test_in_a_copy_of_the_study_the_copy_of_a_file_beside_it_counts(copy):
    assert why_stale(copy.write("../elsewhere/notes.yaml", "a: 1")) is None
    assert why_stale(copy.write("../elsewhere/notes.yaml", "a: 2")).endswith("elsewhere/notes.yaml")


def test_the_archive_holds_code_settings_and_declared_data_and_lists_the_rest(measured):
    files = published(measured)
    held = {name.removeprefix("study/") for name in files if name.startswith("study/")}
    assert held - {"Snakefile", "config/config.yaml", "mine.py"} == {
        *("settings/small.py", "options.json", "env.inc", "public/a.txt", "public/deep/b.txt")
    }
    listed = {each["name"]: each for each in json.loads(files["manifest.json"])["not_held"]}
    (outside,) = [name for name, entry in listed.items() if entry["reason"] == "outside"]
    listed["../elsewhere/notes.yaml"] = listed.pop(outside)
    assert listed.pop("images")["ending"] == ".png" and outside.endswith("/elsewhere/notes.yaml")
    assert set(listed) == {
        "../elsewhere/notes.yaml",
        "patients.json",
        "table.db",
        "top.csv",
        "large.bin",
        "shards/a/0.bin",
    }
    for name, entry in listed.items():
        assert entry["digest"] == hashlib.sha256((measured.path / name).read_bytes()).hexdigest()
    said = torchrig("verify", measured.archive)
    assert "A rerun needs" in said and "images/*.png, large.bin, patients.json" in said


@pytest.mark.slow
def test_a_rerun_takes_the_missing_files_from_a_folder_and_notices_other_data(measured, copy):
    copy.write("patients.json", "[]")
    said = torchrig("verify", measured.archive, "--rerun", "--files", copy.path, torch=True)
    assert "patients.json: other content" in said and "large.bin: other" not in said


def test_an_edit_made_while_the_job_ran_leaves_the_result_stale(folder):
    source = """
    import os, time
    def run(ctx):
        open("data.txt").close()
        time.sleep(0.05)
        os.utime("data.txt")  # as another program's edit would, with no open of ours
    """
    folder.write("mine.py", source).write("data.txt", "5")
    folder.config("experiments: {mine: {uses: mine.py}}").run("mine")
    assert why_stale(folder) == "changed: data.txt"


def test_where_the_kernel_cannot_watch_every_file_of_the_study_counts(folder):
    folder.write("mine.py", "import os\ndef run(ctx):\n    os.system('cat data.txt')\n")
    folder.write("data.txt", "5").config("experiments: {mine: {uses: mine.py}}")
    forbid = "import guarded, os, sys; guarded.forbid(guarded.SECCOMP); "
    prefix = [sys.executable, "-c", f"{forbid}os.execv(sys.argv[1], sys.argv[1:])"]
    search_path = [str(ROOT / "tests/worker"), *filter(None, [os.environ.get("PYTHONPATH")])]
    folder.run("report", prefix=prefix, env={"PYTHONPATH": os.pathsep.join(search_path)})
    assert why_stale(folder) is None
    assert why_stale(folder.write("data.txt", "7")) == "changed: a file of the study"


@pytest.mark.slow
def test_what_a_launcher_sources_and_a_script_executes_counts_and_is_rerun(folder):
    folder.write("run.sh", "#!/bin/bash\nsource width\nPYTHONPATH=. python train.py")
    (folder.write("width", "W=4").path / "run.sh").chmod(0o755)
    sample = "exec(open('tune.txt').read())\nimport runpy\nrunpy.run_module(NAME, None, '__main__')"
    folder.write("train.py", sample).write("tune.txt", "NAME = 'torchrig.features.script.sample'")
    folder.config("peak_tflops: {float32: 1}\nexperiments: {script: {commands: {a: ./run.sh}}}")
    folder.run("report", "archive")
    assert set(folder.record("script")["reads"]) == {"run.sh", "width", "tune.txt"}
    torchrig("verify", next(folder.results.glob("archives/*.zip")), "--rerun", torch=True)
    assert why_stale(folder.write("width", "W=8")) == "changed: width"


@pytest.mark.parametrize(
    ("name", "text", "is_held"),
    [
        ("configs/data/cifar.yaml", "batch: 8", True),
        ("ds_z3.json", '{"zero_optimization": {"stage": 3}, "betas": [0.9, 0.95]}', True),
        ("launch", "#!/bin/sh\npython train.py", True),
        ("data/train.json", '{"a": 1}', False),
        ("answers.json", '{"rows": [{"patient": 1}]}', False),
        ("people.yaml", "# all of them\n- name: a", False),
        ("notes.txt", "To be, or not to be", False),
        ("data/confidential/a.json", '{"a": 1}', False),
        ("zero_shot_eval.json", '[{"batch": 1}]', False),
        ("diagnoses.json", '{"p001": "flu", "p002": "none"}', False),
        ("patients.yaml", "alice: {age: 44}\nbob: {age: 45}", False),
        ("run.json", '{"n":3,"fast":true}', True),
        ("small.yaml", "model:\n  name: gpt\n  n_layer: 2", True),
        ("table.csv", "a,b\n1,2", False),
    ],
)
def test_settings_are_told_from_data(tmp_path, name, text, is_held):
    (tmp_path / "file").write_text(text)
    assert file_kinds.is_code_or_settings(tmp_path / "file", Path(name)) == is_held


def test_a_containers_paths_are_mapped_to_the_hosts():
    words = ["-v", "/a:/x:ro", "--mount=type=bind,source=/b,target=/x/y", "--volume=named:/z"]
    given = mounts.given_in([*words, "--bind", "/c,/d:/e"])
    seen = [mounts.on_host(Path(path), given) for path in ("/x/1", "/x/y/2", "/z/3", "/c/4", "/e")]
    assert seen == [Path("/a/1"), Path("/b/2"), None, Path("/c/4"), Path("/d")]
