"""Results stay with the machine that measured them, and follow all that they were measured with."""

import gzip
import importlib.machinery
import json
import shutil
import subprocess
import sysconfig
import zipfile
from pathlib import Path

import pytest
from studies import ANSWER, ROOT, Folder, torchrig

from torchrig.core import locations, sources
from torchrig.study.plan.fingerprint import Fingerprints
from torchrig.study.plan.reuse import RecordReuse, ReusePolicy
from torchrig.study.publish.scrub import Scrubber
from torchrig.study.runtimes import variables
from torchrig.study.runtimes.engines import Runtime

CONFIG = "experiments: {a: {uses: mine.py}}\n"
EVERYTHING = """
import ctypes, math
from pathlib import Path
import linked, far.away, native
from torchrig.params import File

def run(ctx, *, version: str, code: str, split: str, limits: dict, table: File = "table.txt"):
    if Path("notes.txt").exists():
        Path("notes.txt").read_text()
    Path(table).read_text()
    total = linked.X + far.away.X + native.X + ctypes.CDLL("./libplain.so").seven()
    ctx.record("total", total, version=version, code=code, split=split, model="bert-base")
    ctx.record("psnr", limits["top"], "dB")
    ctx.record("parameters", samples=[124439808] * 3, user="bert")
"""
ALL_OF_IT = """
experiments:
  a: {uses: mine.py, version: 2.10, code: 000500, split: 80:20, limits: {top: .inf}}
claims:
  - {name: total, experiment: a, metric: total, labels: {model: bert-base}, min: 18, max: 18}
  - {name: psnr, experiment: a, metric: psnr, min: 40}
archive: {files: [notes.txt, ../one]}
"""
NATIVE = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "native"};
PyObject *PyInit_native(void) {
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "X", 8);
    return module;
}
"""
EXTENSION = "native" + importlib.machinery.EXTENSION_SUFFIXES[0]


def why_stale(folder):
    study = folder.study()
    return Fingerprints(study, Runtime("host")).why_stale(study.jobs[0])


def search_path(folder):
    return f"{folder}:{ROOT / 'src'}"


def edit_record(folder, change):
    found = folder.record("a")
    change(found)
    (folder.results / "a/record.json").write_text(json.dumps(found))


def from_elsewhere(found, **environment):
    found["inputs"]["hardware"]["cpu"] = found["environment"]["parts"][0]["hardware"]["name"] = (
        "Far"
    )
    found["environment"]["packages"]["torch"] = "0.0"
    found["environment"] |= environment


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    study = Folder(tmp_path_factory.mktemp("measured")).config(CONFIG).write("mine.py", ANSWER)
    study.run("report", "paper")
    return study


@pytest.fixture
def copy(measured, folder):
    shutil.copytree(measured.path, folder.path, dirs_exist_ok=True)
    return folder


@pytest.fixture(scope="module")
def tangled(tmp_path_factory):
    """A study of the login `bert`, with code from a link, from PYTHONPATH and from a compiler."""
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    home = tmp_path_factory.mktemp("homes") / "josé"
    study = Folder(home / "study").config(ALL_OF_IT).write("mine.py", EVERYTHING)
    study.write("notes.txt", "").write("table.txt", "").write("native.c", NATIVE)
    study.write("plain.c", "int seven(void) { return 7; }")
    for name, x in (("one", 1), ("two", 100)):
        study.write(f"../{name}/far/away.py", f"X = {x}").write(f"../{name}.py", f"X = {2 * x}")
    (study.path / "linked.py").symlink_to("../one.py")
    include = f"-I{sysconfig.get_path('include')}"
    for source, target in (("native.c", EXTENSION), ("plain.c", "libplain.so")):
        subprocess.run(
            ["gcc", "-shared", "-fPIC", include, source, "-o", target], cwd=study.path, check=True
        )
    study.env = {"HOME": str(home), "LOGNAME": "bert", "PYTHONPATH": search_path(home / "one")}
    study.env |= {"TORCH_HUB_TOKEN": "hunter2", "TORCH_OURS": "swordfish"}
    study.output = study.run("report", "archive", env=study.env)
    return study


@pytest.mark.slow
def test_values_arrive_and_are_stored_as_they_were_given(tangled):
    total, psnr, parameters = tangled.record("a")["rows"]
    assert total["labels"] == {
        "version": "2.10",
        "code": "000500",
        "split": "80:20",
        "model": "bert-base",
    }
    assert psnr["non_finite"] == "inf" and "Claim 'psnr': holds" in tangled.output
    assert parameters["value"] == parameters["samples"][0] == 124439808
    assert "124,439,808" in (tangled.results / "report.md").read_text()


def test_a_number_with_leading_zeros_is_decimal(folder):
    folder.write("mine.py", ANSWER).config(CONFIG.replace("}}", ", n: 010}}"))
    assert folder.study().jobs[0].params == {"n": 10}


@pytest.mark.slow
def test_the_archive_keeps_data_drops_identity_and_runs_again(tangled, tmp_path, monkeypatch):
    assert "A rerun needs" not in tangled.output
    (archive,) = tangled.results.glob("archives/*.zip")
    with zipfile.ZipFile(archive) as zipped:
        kept = [name for name in zipped.namelist() if not name.startswith("code/")]
        everything = b"".join(map(zipped.read, kept))
        assert (
            json.loads(zipped.read("results/a/record.json"))["rows"] == tangled.record("a")["rows"]
        )
    for private in ("hunter2", "swordfish", "josé", "jos\\u00e9"):
        assert private.encode() not in everything
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    rerun = torchrig("verify", archive, "--rerun").split("The rerun, whose")[1]
    assert "Claim 'total': holds" in rerun and "Claim 'psnr': holds" in rerun
    (again,) = tmp_path.glob("torchrig-rerun-*/rerun/a/record.json")
    assert json.loads(again.read_text())["rows"] == tangled.record("a")["rows"]


def repoint(study, _):
    (study.path / "linked.py").unlink()
    (study.path / "linked.py").symlink_to("../two.py")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (repoint, "linked.py"),
        (lambda s, _: s.write(EXTENSION, "rebuilt"), EXTENSION),
        (lambda s, _: s.write("libplain.so", "rebuilt"), "libplain.so"),
        (lambda s, _: s.write("table.txt", "edited"), "model or data files"),
        (lambda s, m: m.setenv("PYTHONPATH", str(s.path.parent / "two")), "~/one/far/away.py"),
        (lambda _, m: m.setenv("LD_PRELOAD", "libjemalloc.so"), "LD_PRELOAD"),
        (lambda _, m: m.setenv("TORCH_OURS", "another"), "variables"),
        (lambda _, m: m.setattr(sources, "build_of", lambda _: "another"), "torch"),
    ],
)
def test_each_hidden_dependency_makes_it_stale(tangled, tmp_path, monkeypatch, change, said):
    home = shutil.copytree(tangled.path.parent, tmp_path / "home", symlinks=True)
    moved = {"HOME": str(home), "PYTHONPATH": str(home / "one")}
    for name, value in (tangled.env | moved).items():
        monkeypatch.setenv(name, value)
    study = Folder.__new__(Folder)
    study.path, study.results = home / "study", home / "study/results"
    assert why_stale(study) is None
    change(study, monkeypatch)
    assert said in why_stale(study)


@pytest.mark.slow
def test_a_helper_that_is_saved_between_repeats_is_no_result(folder):
    source = (
        "import helper, pathlib\ndef run(ctx):\n    ctx.record('x', helper.X)\n"
        "    pathlib.Path('helper.py').write_text('X = 1')\n"
    )
    folder.write("mine.py", source).write("helper.py", "X = 100")
    folder.config(CONFIG.replace("}}", ", repeats: 2}}"))
    assert "helper.py changed while the job ran" in folder.run("a", status=1)


@pytest.mark.slow
def test_a_release_that_changes_nothing_that_a_job_imported_leaves_it_current(
    copy, tmp_path, monkeypatch
):
    package = shutil.copytree(locations.PACKAGE, tmp_path / "torchrig")
    monkeypatch.setattr(locations, "PACKAGE", package)
    version = (package / "__init__.py").read_text().replace('__version__ = "', '__version__ = "9.')
    (package / "__init__.py").write_text(version)
    for name in (
        "features/training/new.py",
        "features/parallel/tensor/split.py",
        "report/paper.py",
    ):
        (package / name).write_text("# another release")
    assert why_stale(copy) is None
    (package / "core/stats.py").write_text("# another release")
    assert why_stale(copy) == "changed: worker code"


@pytest.mark.slow
def test_the_paper_and_the_archive_take_another_machines_result_and_force_measures_here(copy):
    edit_record(copy, from_elsewhere)
    before = copy.attempts()
    said = copy.run("paper", "archive", "--config", "runtime=apptainer")
    assert "Kept a: measured on Far (CPU" in said and "Archive: " in said
    assert "Far" in (copy.results / "paper/setup.tex").read_text() and copy.attempts() == before
    copy.run("paper", "--force")
    assert "Far" not in (copy.results / "paper/setup.tex").read_text()


@pytest.mark.parametrize(
    ("environment", "kept"), [({}, False), ({"scheduled": True}, True), ({"device": "npu"}, True)]
)
def test_the_report_keeps_only_what_this_machine_could_not_measure(copy, environment, kept):
    edit_record(copy, lambda found: from_elsewhere(found, **environment))

    def why_run(accept):
        study = copy.study()
        return RecordReuse(Fingerprints(study, Runtime("host")), accept).why_run(study.jobs[0])

    assert (why_run(ReusePolicy.UNREPEATABLE) is None) == kept
    copy.config(CONFIG + "seed: 1")
    assert "settings" in why_run(ReusePolicy.ANY)


@pytest.mark.slow
def test_going_back_reuses_history_and_the_paper_follows_the_report(copy):
    def in_paper():
        return (copy.results / "paper/numbers.tex").read_text().splitlines()[-2]

    first = copy.attempts()
    copy.config(CONFIG.replace("}}", ", n: 4}}")).run("report")
    assert in_paper().startswith(r"\rig@set{a/answer}{8}")
    assert "Kept a: the matching result of" in copy.config(CONFIG).run("report")
    assert copy.attempts() == first and in_paper().startswith(r"\rig@set{a/answer}{6}")
    assert len(list(copy.results.glob("a/history/*.json"))) == 1


@pytest.mark.slow
def test_touch_is_refused_and_a_removed_entry_stays_out(copy, tmp_path):
    assert "--touch cannot make a result current" in copy.run("report", "--touch", status=2)
    copy.config("experiments: {b: {uses: mine.py}}").run("report")
    assert "no longer has them: a" in torchrig("report", copy.results, tmp_path / "drawn")
    assert "## a" not in (tmp_path / "drawn/report.md").read_text()


def test_under_a_scheduler_the_submitters_variables_and_partition_count(copy):
    study = copy.study()
    inputs = [
        Fingerprints(study, None, {"variables": v, "profile": p}).inputs(study.jobs[0])
        for v, p in (({}, {}), ({"NCCL_ALGO": "Ring"}, {}), ({}, {"slurm_partition": "h100"}))
    ]
    assert inputs[1] != inputs[0] != inputs[2]


def test_a_setting_is_recorded_and_a_secret_is_not(monkeypatch):
    given = {"TORCH_LOGS": "recompiles", "NCCL_IB_PKEY": "7", "TORCH_API_KEY": "x", "TORCH_X": "1"}
    given |= {"TRITON_F32_DEFAULT": "ieee"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    recorded = variables.recorded_variables()
    assert {name: recorded.get(name) for name in given} == given | {"TORCH_API_KEY": None}


def test_a_damaged_gzip_file_is_archived_as_it_is(tmp_path):
    damaged = gzip.compress(b"a")[:10] + bytes([255] * 20)
    (tmp_path / "a.gz").write_bytes(damaged)
    Scrubber(tmp_path, b"").copy(tmp_path / "a.gz", tmp_path / "copy.gz")
    assert (tmp_path / "copy.gz").read_bytes() == damaged


def test_a_gzip_file_that_was_cut_off_is_scrubbed_too(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"read /study/data, and more")[:-8])
    Scrubber(Path("/study"), b"").copy(tmp_path / "a.gz", tmp_path / "copy.gz")
    assert gzip.decompress((tmp_path / "copy.gz").read_bytes()) == b"read ./data, and more"


def test_a_name_goes_from_paths_and_never_from_words(monkeypatch):
    monkeypatch.setenv("LOGNAME", "bert")
    words = ["bert-base", "google-bert/bert-base", "https://hub/bert/x", "models/bert/net.py"]
    scrubbed = Scrubber(Path("/study"), b"").scrub_json([*words, "/scratch/bert/x"])
    assert scrubbed == [*words, "/scratch/user/x"]


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("gcc -I/home/al/include -L/scratch/al/lib", "gcc -I~/include -L/scratch/user/lib"),
        (r'"a\n/home/al/x" "b\t/scratch/al"', r'"a\n~/x" "b\t/scratch/user"'),
        ("file:///scratch/al/x host:/data/al", "file:///scratch/user/x host:/data/user"),
        ("PATH=bin:/scratch/al/bin", "PATH=bin:/scratch/user/bin"),
    ],
)
def test_a_path_is_scrubbed_wherever_it_begins(monkeypatch, text, scrubbed):
    monkeypatch.setenv("LOGNAME", "al")
    monkeypatch.setenv("HOME", "/home/al")
    assert Scrubber(Path("/study"), b"").scrub_text(text.encode()).decode() == scrubbed
