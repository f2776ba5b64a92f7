import gzip
import hashlib
import io
import json
import shutil
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import yaml
from rocrate.rocrate import ROCrate
from studies import ROOT, results, row, torchrig

from torchrig import __version__
from torchrig.core.errors import RigError
from torchrig.report import diff
from torchrig.report.results import archive_zip
from torchrig.study.publish import verify
from torchrig.study.publish.scrub import Scrubber

FIXTURE = ROOT / "tests/fixtures/format-1.zip"


def members(archive):
    with zipfile.ZipFile(archive) as zipped:
        return {name: zipped.read(name) for name in zipped.namelist()}


def repacked(files, target, *, resign=False):
    if resign:
        sums = (
            f"{hashlib.sha256(data).hexdigest()}  {name}\n"
            for name, data in files.items()
            if name != "SHA256SUMS"
        )
        files = files | {"SHA256SUMS": "".join(sums)}
    with zipfile.ZipFile(target, "w") as zipped:
        for name, data in files.items():
            zipped.writestr(name, data)
    return target


def edited(files, name, change):
    found = json.loads(files[name])
    change(found)
    return files | {name: json.dumps(found).encode()}


def test_it_holds_what_the_study_used_and_nothing_of_the_user(archived):
    files = members(archived.archive)
    assert {name for name in files if name.startswith("study/")} == {
        f"study/{name}"
        for name in (
            "Snakefile",
            "config/config.yaml",
            "mine.py",
            "helper.py",
            "external/home/nets/net.py",
        )
    }
    assert {
        "code/docker/Dockerfile",
        "code/docker/requirements.txt",
        "results/report.html",
        "results/paper/numbers.tex",
    } <= files.keys()
    assert b"rule copy:" in files["study/Snakefile"]
    assert {
        "results/paper/figures/doubling.pdf",
        "results/paper/tables/answers.csv",
    } <= files.keys()
    assert "'free for all' is no SPDX name" in archived.output
    assert (
        files["code/src/torchrig/core/stats.py"]
        == (ROOT / "src/torchrig/core/stats.py").read_bytes()
    )
    everything = b"".join(
        gzip.decompress(data) if name.endswith(".gz") else data for name, data in files.items()
    )
    assert b"as user in ~/data from ." in everything and b"traceEvents" in everything
    for private in ("alice", archived.env["HOME"], "hunter2"):
        assert private.encode() not in everything


def test_it_is_an_ro_crate_with_citation_metadata(archived, tmp_path):
    archive_zip.unpack(archived.archive, tmp_path)
    crate = ROCrate(tmp_path)
    assert {entity["name"] for entity in crate.data_entities} == members(
        archived.archive
    ).keys() - {"SHA256SUMS", "ro-crate-metadata.json"}
    assert all(entity.source.is_file() for entity in crate.data_entities)
    assert all(
        crate.root_dataset.get(key) for key in ("name", "description", "datePublished", "license")
    )
    assert {"cff-version", "message", "title", "authors"} <= yaml.safe_load(
        (tmp_path / "CITATION.cff").read_text()
    ).keys()


@pytest.mark.slow
def test_the_same_results_give_the_same_bytes_and_nothing_is_overwritten(archived):
    data = archived.archive.read_bytes()
    archived.archive.write_bytes(b"altered")
    try:
        archived.run("archive", env=archived.env | {"PYTHONHASHSEED": "7"})
        (second,) = set(archived.results.glob("archives/*")) - {archived.archive}
        assert archived.archive.read_bytes() == b"altered" and second.read_bytes() == data
    finally:
        archived.archive.write_bytes(data)


def test_stale_results_are_refused_by_name(archived):
    assert "swept/n=1: changed: settings" in archived.run(
        "archive", "--config", "seed=5", env=archived.env, status=1
    )


@pytest.mark.parametrize("which", ["new", "format 1"])
@pytest.mark.slow
def test_it_verifies_and_redraws_without_torch(archived, tmp_path, which):
    archive = archived.archive if which == "new" else FIXTURE
    said = torchrig("verify", archive)
    assert "Claim 'four': holds" in said and ("Not checked" in said) == (which != "new")
    torchrig("report", archive, tmp_path / "again")
    if which == "new":
        for name in ("report.html", "summary.csv"):
            assert (tmp_path / "again" / name).read_bytes() == members(archive)[f"results/{name}"]
    stored = pd.read_csv(io.BytesIO(members(archive)["results/summary.csv"]))
    redrawn = pd.read_csv(tmp_path / "again/summary.csv")  # which may have newer columns too
    pd.testing.assert_frame_equal(redrawn[stored.columns], stored)
    assert " same" in torchrig("diff", archive, tmp_path / "again", "--fail-on-regression")


@pytest.mark.slow
def test_a_rerun_uses_the_archives_code_and_judges_each_claim_again(
    archived, tmp_path, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("FACTOR", "4")
    files = members(archived.archive)
    version = f'"{__version__}"'.encode()
    assert files["code/src/torchrig/__init__.py"].count(version) == 1
    files["code/src/torchrig/__init__.py"] = files["code/src/torchrig/__init__.py"].replace(
        version, b'"from the archive"'
    )
    output = torchrig(
        "verify", repacked(files, tmp_path / "a.zip", resign=True), "--rerun", status=1
    )
    archive, rerun = output.split("This now runs the archive's own code")
    assert (
        "Claim 'four': holds" in archive
        and "Claim 'four': fails" in rerun.split("The rerun, whose")[1]
    )
    assert "-> from the archive" in rerun and "crashed" not in rerun


def test_a_changed_missing_or_extra_file_is_named(tmp_path):
    files = members(FIXTURE) | {"README.md": b"", "new.txt": b""}
    del files["study/mine.py"]
    output = torchrig("verify", repacked(files, tmp_path / "a.zip"), status=1)
    assert output.splitlines()[:3] == [
        "Changed: README.md",
        "Missing: study/mine.py",
        "Extra: new.txt",
    ]


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        (
            "results/mine/record.json",
            lambda r: r["rows"][1].update(value=r["rows"][1]["low"] / 2),
            "Does not follow from its samples: mine: time",
        ),
        (
            "results/mine/record.json",
            lambda r: r["rows"][0].update(value=7),
            "Does not follow from the records: results/summary.csv",
        ),
        (
            "results/mine/record.json",
            lambda r: r["checks"][0].update(error=1),
            "Does not follow from its error",
        ),
        ("manifest.json", lambda m: m["claims"][1].update(value=5), "Claim 'four': fails"),
    ],
)
def test_an_edit_with_fresh_checksums_is_still_found(tmp_path, name, change, said):
    assert said in torchrig(
        "verify",
        repacked(edited(members(FIXTURE), name, change), tmp_path / "a.zip", resign=True),
        status=1,
    )


def replaced(files, name, old, new):
    assert old in files[name]
    return {name: files[name].replace(old, new)}


def problems_of(files, tmp_path):
    said = []
    assert not verify.verify(repacked(files, tmp_path / "a.zip", resign=True), said.append)
    return "\n".join(said)


def test_every_edit_of_a_drawn_file_or_an_input_is_named(archived, tmp_path):
    files = members(archived.archive)
    edits = {
        **replaced(files, "results/report.html", b"is 6 (", b"is 7 ("),
        **replaced(files, "results/report.md", b"is 6 (", b"is 7 ("),
        **replaced(files, "results/paper/floats.tex", b"highest is 4", b"highest is 5"),
        **replaced(files, "README.md", b"found 4", b"found 5"),
        "results/figures/doubling.png": files["results/figures/mine-time.png"],
        "results/paper/figures/doubling.pdf": files["results/paper/figures/mine-time.pdf"],
        "results/paper/tables/added.tex": b"",
        "study/helper.py": b"FACTOR = 3\n",
        **replaced(files, "study/mine.py", b"n * FACTOR", b"n + FACTOR"),
        **replaced(files, "study/external/home/nets/net.py", b"4, 4", b"4, 8"),
        **replaced(files, "code/experiments/profiler.py", b"def run(", b"\n# \ndef run("),
    }
    config = yaml.safe_load(files["study/config/config.yaml"])
    config["claims"][1]["value"], config["experiments"]["swept"]["sweep"]["n"] = 5, [1, 3]
    config["names"]["plain"], config["experiments"]["mine"]["n"] = "other", 3
    edits_of_config = {"study/config/config.yaml": yaml.safe_dump(config, sort_keys=False).encode()}
    said = problems_of(files | edits | edits_of_config, tmp_path)
    assert not [name for name in edits if f": {name}" not in said]
    for what in ("claims", "names", "swept/n=2: parameters", "mine: parameters"):
        assert f"The config does not agree with the records: {what}" in said


def test_an_edit_of_the_code_that_measured_is_named(archived, tmp_path):
    files = members(archived.archive)
    name = "code/src/torchrig/core/stats.py"
    edit = replaced(files, name, b"import math", b"import math, os")
    assert f": {name}" in problems_of(files | edit, tmp_path)


def test_another_matplotlib_leaves_only_what_figures_show_unchecked(archived, tmp_path):
    files = edited(
        members(archived.archive), "manifest.json", lambda m: m["drawn_with"].update(matplotlib="1")
    )
    files |= replaced(files, "results/report.html", b"highest is 4", b"highest is 5")
    files["results/figures/doubling.png"] = files["results/figures/mine-time.png"]
    said = problems_of(files, tmp_path)
    assert "records: results/report.html" in said and "are not those in results/figures/" in said
    assert "Not checked: what its figures show, since they were drawn with matplotlib 1" in said


def test_in_a_released_archive_code_config_and_added_tables_are_checked(tmp_path):
    files = members(FIXTURE) | {"study/helper.py": b"", "results/paper/tables/added.tex": b""}
    files |= replaced(files, "study/config/config.yaml", b"sizes: 64", b"sizes: 96")
    said = problems_of(files, tmp_path)
    assert "study/helper.py" in said and "added.tex" in said and "precision: parameters" in said


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda files: files | {"../outside": b""}, "points outside"),
        (
            lambda files: edited(files, "manifest.json", lambda m: m.update(traces=["/outside"])),
            "points outside",
        ),
        (
            lambda files: edited(files, "manifest.json", lambda m: m.update(format=2)),
            "Upgrade torchrig",
        ),
        (lambda _: {"other.txt": b""}, "is no torchrig archive"),
    ],
)
def test_a_hostile_or_foreign_zip_is_refused(tmp_path, change, said):
    assert said in torchrig(
        "verify", repacked(change(members(FIXTURE)), tmp_path / "a.zip", resign=True), status=2
    )


def test_a_truncated_or_oversized_zip_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    (cut := tmp_path / "cut.zip").write_bytes(FIXTURE.read_bytes()[:-200])
    assert "truncated" in torchrig("verify", cut, status=2)
    monkeypatch.setattr(archive_zip, "MAX_BYTES", 1000)
    with pytest.raises(RigError, match="The limit is"):
        archive_zip.unpack(FIXTURE, tmp_path)
    assert list(tmp_path.iterdir()) == [cut]


def test_a_user_name_that_is_also_a_word_goes_only_where_it_is_the_name(monkeypatch):
    monkeypatch.setenv("LOGNAME", "max")
    monkeypatch.setenv("HOME", "/home/max")
    text = b'aten::max /home/max/a /home/maxine /tmp/cache_max/b {"host_name": "max-pc"} max@pc'
    assert (
        Scrubber(Path("/study"), b"max(a, b)").scrub_text(text)
        == b'aten::max ~/a /home/maxine /tmp/cache_user/b {"host_name": "user-pc"} user@pc'
    )


@pytest.mark.parametrize(
    ("unit", "factor", "verdict"),
    [
        ("s", 1.005, "same"),
        ("s", 1.38, "inconclusive"),
        ("s", 2, "regression"),
        ("s", 0.5, "improvement"),
        ("GB/s", 0.5, "regression"),
        ("%", 2, "changed"),
    ],
)
def test_diff_allows_for_the_spread_between_runs_and_knows_which_way_is_worse(
    unit, factor, verdict
):
    a, b = (results([row("m", [k * (1 + i / 1000) for i in range(9)], unit)]) for k in (1, factor))
    (change,) = diff.compare(a, b).changes
    assert (change.verdict, change.ratio) == (verdict, pytest.approx(factor))


def test_diff_names_changed_checks_lone_rows_and_the_environment(archived, tmp_path):
    other = shutil.copytree(archived.results, tmp_path / "other")
    found = archived.record("mine")
    found["checks"][0]["passed"], found["environment"]["torch"] = False, "9.9"
    found["rows"][0]["metric"] = "renamed"
    (other / "mine/record.json").write_text(json.dumps(found))
    output = torchrig("diff", archived.results, other, "--html", tmp_path / "diff.html")
    assert "2 are on one side only, and 1 checks" in output and "9.9" in output
    assert "<script>" not in (tmp_path / "diff.html").read_text()
    torchrig("diff", archived.results, other, "--fail-on-regression", status=1)
