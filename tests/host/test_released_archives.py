"""Archives and a saved reference that earlier releases wrote, read by today's code."""

import csv
import hashlib
import io
import json
import zipfile

import pytest
import torch
from studies import ROOT
from studies import torchrig as command
from torch import nn

import torchrig
from torchrig.study.config.jobs import make_study
from torchrig.study.config.reading import load_settings

RELEASE = ROOT / "tests/fixtures/release-534d55f"
ARCHIVE = RELEASE / "archive.zip"
# Its config and records hold a made-up token, which that release did not set apart.
LATEST = ROOT / "tests/fixtures/release-f651673/archive.zip"
TABLE = "results/paper/tables/answers.csv"


@pytest.fixture(scope="module")
def files():
    with zipfile.ZipFile(ARCHIVE) as zipped:
        return {name: zipped.read(name) for name in zipped.namelist()}


@pytest.mark.filterwarnings("ignore:.*busy machine")
def test_it_opens_with_every_row_of_its_own_summary(files):
    rows = list(csv.DictReader(io.StringIO(files["results/summary.csv"].decode())))
    frame = torchrig.load(ARCHIVE)
    assert list(frame["metric"]) == [row["metric"] for row in rows]
    assert list(frame["value"]) == pytest.approx([float(row["value"]) for row in rows])
    answers = frame[frame["metric"] == "answer"]
    assert dict(zip(answers["n"], answers["value"], strict=True)) == {1: 2, 2: 4}


@pytest.mark.parametrize("archive", [ARCHIVE, LATEST], ids=lambda path: path.parent.name)
def test_it_verifies_with_its_config_and_tables_checked(archive):
    output = command("verify", archive)
    assert "Tables: redrawn" in output and "Claim 'four': holds" in output
    assert "paper/tables/" not in output and "its config" not in output, output


@pytest.mark.slow
def test_an_old_archive_reruns_with_the_code_that_it_carries(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert command("verify", LATEST, "--rerun").count("Claim 'four': holds") == 3
    (record,) = tmp_path.glob("*/rerun/script/record.json")
    assert json.loads(record.read_text())["environment"]["torchrig"] == "0.1.0"


def test_a_changed_table_is_found_though_its_checksum_matches(files, tmp_path):
    table = files[TABLE].replace(b"4", b"5")
    old, new = (hashlib.sha256(data).hexdigest().encode() for data in (files[TABLE], table))
    changed = files | {TABLE: table, "SHA256SUMS": files["SHA256SUMS"].replace(old, new)}
    with zipfile.ZipFile(tmp_path / "changed.zip", "w") as zipped:
        for name, data in changed.items():
            zipped.writestr(name, data)
    output = command("verify", tmp_path / "changed.zip", status=1)
    assert f"Does not follow from the records: {TABLE}" in output


def test_it_is_redrawn_and_does_not_differ_from_the_copy(files, tmp_path):
    out = tmp_path / "redrawn"
    assert "Could not draw" not in command("report", ARCHIVE, out)
    with (out / "summary.csv").open(newline="") as file:
        without_warnings = [line[:-1] for line in csv.reader(file)]
    assert without_warnings == list(csv.reader(io.StringIO(files["results/summary.csv"].decode())))
    assert (out / "figures/doubling.png").is_file() and (out / "paper/tables/answers.tex").is_file()
    assert "answer" in command("diff", ARCHIVE, out, "--all", "--fail-on-regression")


def test_its_config_still_gives_its_jobs(tmp_path):
    with zipfile.ZipFile(ARCHIVE) as zipped:
        zipped.extractall(tmp_path, [n for n in zipped.namelist() if n.startswith("study/")])
    root = tmp_path / "study"
    study = make_study(load_settings([root / "config/config.yaml"]), root)
    assert [job.key for job in study.jobs] == ["training", "swept/n=1", "swept/n=2"]


@pytest.mark.parametrize(("gain", "culprits"), [(1.0, []), (1.01, ["1"])])
def test_its_saved_reference_passes_a_sound_model_and_finds_a_fault(gain, culprits):
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
    model[1].register_forward_hook(lambda _, __, output: gain * output)
    inputs = torch.linspace(-1, 1, 12).reshape(3, 4)
    found = torchrig.compare(model, None, inputs, against=RELEASE / "reference")
    assert found.culprits == culprits and found.complete, str(found)
