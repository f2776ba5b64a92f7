import gzip
import hashlib
import json
import shutil
import zipfile
from pathlib import Path

import pytest
import yaml
from rocrate.rocrate import ROCrate
from studies import ROOT, results, row, torchrig

from torchrig.archive import container
from torchrig.archive.scrub import Scrubber
from torchrig.errors import RigError
from torchrig.report import diff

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
    assert files["code/src/torchrig/stats.py"] == (ROOT / "src/torchrig/stats.py").read_bytes()
    everything = b"".join(
        gzip.decompress(data) if name.endswith(".gz") else data for name, data in files.items()
    )
    assert b"as user in ~/data from ." in everything and b"traceEvents" in everything
    for private in ("alice", archived.env["HOME"], "hunter2"):
        assert private.encode() not in everything


def test_it_is_an_ro_crate_with_citation_metadata(archived, tmp_path):
    container.unpack(archived.archive, tmp_path)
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
def test_it_verifies_and_redraws_without_torch(archived, tmp_path, which):
    archive = archived.archive if which == "new" else FIXTURE
    assert "Claim 'four': holds" in torchrig("verify", archive)
    torchrig("report", archive, tmp_path / "again")
    for name in ("report.html", "summary.csv") if which == "new" else ("summary.csv",):
        assert (tmp_path / "again" / name).read_bytes() == members(archive)[f"results/{name}"]
    assert " same" in torchrig("diff", archive, tmp_path / "again", "--fail-on-regression")


def test_a_rerun_uses_the_archives_code_and_judges_each_claim_again(
    archived, tmp_path, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    files = members(archived.archive) | {"study/helper.py": b"FACTOR = 4\n"}
    files["code/src/torchrig/__init__.py"] += b"__version__ = 'from the archive'\n"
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
    monkeypatch.setattr(container, "MAX_BYTES", 1000)
    with pytest.raises(RigError, match="The limit is"):
        container.unpack(FIXTURE, tmp_path)
    assert list(tmp_path.iterdir()) == [cut]


def test_a_user_name_that_is_also_a_word_goes_only_where_it_is_the_name(monkeypatch):
    monkeypatch.setenv("LOGNAME", "max")
    monkeypatch.setenv("HOME", "/home/max")
    text = b'aten::max /home/max/a /home/maxine /tmp/cache_max/b {"host_name": "max-pc"} max@pc'
    assert (
        Scrubber(Path("/study"), b"max(a, b)").text(text)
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
