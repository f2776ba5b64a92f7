"""No command replaces a file that torchrig did not write."""

import zipfile

import pytest
from made_traces import event, rank_file
from studies import ANSWER, ROOT, torchrig

from torchrig.core.errors import RigError
from torchrig.report.file_sets import write_set

KEPT = "torchrig did not write it"


@pytest.mark.parametrize(
    "words",
    [
        ["trace", "--html", "mine", "other"],
        ["curves", "--baseline", "a", "--html", "mine", "other"],
        ["memory", "other", "--html", "mine"],
        ["diff", "other", "other", "--html", "mine"],
        ["script", "--html", "mine", "--", "python", "other"],
    ],
)
def test_a_page_replaces_no_file_of_the_users(tmp_path, words):
    (tmp_path / "mine").write_text(text := "<!DOCTYPE html><p>My own page")
    assert KEPT in torchrig(*words, status=2, cwd=tmp_path)
    assert (tmp_path / "mine").read_text() == text


def test_a_page_replaces_an_earlier_one(tmp_path):
    trace = rank_file(tmp_path, 0, event("gemm", 0, 10))
    for _ in range(2):
        torchrig("trace", trace, "--html", tmp_path / "page.html")


@pytest.mark.parametrize("name", ["summary.csv", "report.md", "report.html", "mine/record.json"])
def test_a_study_stops_before_it_measures(folder, name):
    folder.write("mine.py", ANSWER).config("experiments: {mine: {uses: mine.py}}")
    said = folder.write(f"results/{name}", "mine").run("report", status=2)
    assert f"{name} exists, and {KEPT}" in said
    assert (folder.results / name).read_text() == "mine" and not list(folder.results.rglob("log*"))


def test_a_figure_of_the_users_is_kept_and_nothing_is_written(tmp_path):
    (tmp_path / "loss.png").write_text("mine")
    with pytest.raises(RigError, match=KEPT):
        write_set(tmp_path, {"a.png": "", "loss.png": ""})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_the_first_releases_outputs_are_known_as_ours(tmp_path):
    zipfile.ZipFile(ROOT / "tests/fixtures/format-1.zip").extractall(tmp_path)
    before = (tmp_path / "results/report.html").read_bytes()
    torchrig("report", tmp_path / "results", tmp_path / "results")
    assert (tmp_path / "results/report.html").read_bytes() != before
