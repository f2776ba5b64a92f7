"""`torchrig.load`, and labels on their way into frames, tables, claims and comparisons."""

import shutil

import pandas as pd
import pytest
from studies import ANSWER, ROOT, results, row, torchrig

import torchrig as package
from torchrig.core.errors import RigError
from torchrig.report import claims, diff, paper
from torchrig.report.figures import generic
from torchrig.report.results import frames
from torchrig.report.results.records import point_labels
from torchrig.report.tables import row_tables

FIXTURE = ROOT / "tests/fixtures/format-1.zip"
ALIKE = [row("depth", x, "", layer=layer) for x, layer in enumerate([1, "1", 1.0, True, "True"])]


def test_a_study_its_results_and_its_archive_load_alike(archived):
    frame = package.load(archived.results)
    assert list(frame.columns[:6]) == ["experiment", "metric", "value", "low", "high", "unit"]
    assert len(frame) == sum(len(archived.record(key)["rows"]) for key in archived.attempts())
    answers = frame.query("experiment == 'swept' and metric == 'answer'")
    assert dict(zip(answers["n"], answers["value"], strict=True)) == {1: 2, 2: 4}
    pd.testing.assert_frame_equal(package.load(str(archived.path)), frame)
    assert sorted(package.load(archived.archive)["value"]) == sorted(frame["value"])
    assert set(package.load(FIXTURE)["experiment"]) >= {"mine", "swept"}


@pytest.mark.slow
def test_a_study_is_read_from_the_results_folder_that_its_config_names(archived, tmp_path):
    study = shutil.copytree(archived.path, tmp_path / "study")
    (study / "results").rename(study / "out")
    with (study / "config/config.yaml").open("a") as config:
        config.write("results: out\n")
    assert "0 are on one side only" in torchrig("diff", study, archived.results)
    torchrig("report", study, tmp_path / "drawn")
    page = (tmp_path / "drawn/report.md").read_text()
    assert "## swept" in page and "| four | holds |" in page
    with pytest.raises(RigError, match="no file or folder"):
        package.load(tmp_path / "nowhere")


@pytest.mark.slow
def test_loading_warns_of_a_failed_check(folder):
    folder.write("mine.py", ANSWER + "    ctx.check('promise', 1, 0)\n")
    folder.config("experiments: {a: {uses: mine.py}}").run("a", status=1)
    with pytest.warns(UserWarning, match="a failed.*promise"):
        assert list(package.load(folder.path)["value"]) == [6]


def test_a_label_never_replaces_a_column_or_changes_its_type():
    clashing = row("m", 1.5)
    clashing["labels"] = {"value": "a", "label_value": "b", "unit": 2**60 + 1}
    frame = frames.results_frame(results([clashing, *ALIKE]))
    first = frame.iloc[0]
    assert (first["value"], first["label_label_value"], first["label_value"]) == (1.5, "a", "b")
    assert (first["unit"], first["label_unit"]) == ("s", 2**60 + 1)
    assert [repr(layer) for layer in frame["layer"][1:]] == ["1", "'1'", "1.0", "True", "'True'"]


def test_labels_that_print_alike_each_keep_their_value():
    (table,) = row_tables.tabulate_rows(ALIKE)
    assert dict(table.rows) == {"1": "0", '"1"': "1", "1.0": "2", "True": "3", '"True"': "4"}
    assert paper.number_files(results(ALIKE))["numbers.tex"].count(r"\rig@set{mine/") == 5
    claim = {"name": "c", "experiment": "mine", "metric": "depth", "min": 0}
    for expected, layer in enumerate([1, "1"]):
        judged = claims.judge(claim | {"labels": {"layer": layer}}, results(ALIKE))
        assert judged.row["value"] == expected


def test_two_rows_with_the_same_labels_get_a_line_each():
    (table,) = row_tables.tabulate_rows([row("m", x, "", rank=0) for x in (1, 2)])
    assert table.rows == [["0", "1"], ["0", "2"]]


def test_a_sweeps_label_gives_way_as_often_as_it_must():
    found = {"sweep": {"n": 1}, "rows": [row("m", 1, n=2, sweep_n=3)], "checks": []}
    assert point_labels(found) == {"sweep_sweep_n": 1}


@pytest.mark.parametrize(
    ("facts", "after", "verdict"),
    [
        ({"better": "higher"}, 200.0, "improvement"),
        ({"better": "lower"}, 200.0, "regression"),
        ({"better": "lower"}, 110.0, "inconclusive"),
        ({"better": "lower", "discrete": True}, 110.0, "regression"),
        ({"better": "lower", "difference": True}, 200.0, "not judged"),
    ],
)
def test_diff_judges_by_what_the_record_says_of_the_metric(facts, after, verdict):
    stored = {"m": {"discrete": False, "difference": False} | facts}
    a, b = (results([row("m", x, "s")], metrics=stored) for x in (100.0, after))
    assert diff.compare(a, b).changes[0].verdict == verdict


def test_a_plot_points_the_better_way_and_has_no_tick_between_two_counts():
    from matplotlib.figure import Figure

    stored = {"m": {"better": "lower", "discrete": True, "difference": False}}
    found = results([row("m", n % 2, "", n=n) for n in range(3)], metrics=stored)
    *_, plot = generic.view([each for _, _, each in found.rows()], [])
    plot.draw(axes := Figure().add_subplot())
    assert axes.get_ylabel() == "m ↓" and all(tick % 1 == 0 for tick in axes.get_yticks())


@pytest.mark.slow
def test_a_range_of_discrete_values_is_named_and_verifies(folder):
    source = "def run(ctx):\n    ctx.record('best', 128 if 'repeat' in ctx.out.name else 64)\n"
    folder.write("mine.py", source).config("experiments: {a: {uses: mine.py, repeats: 2}}")
    folder.run("report", "archive")
    page = (folder.results / "report.md").read_text()
    assert r"best is 64 \[64, 128\]" in page and "For best, brackets are the range" in page
    assert "The archive holds" in torchrig("verify", *folder.results.glob("archives/*.zip"))


def test_pandas_stays_out_of_a_run_with_nothing_to_do_and_of_a_traces_json(
    archived, tmp_path, monkeypatch
):
    """Snakemake's Slurm plug-in imports it by itself, so this asks which of our modules did."""
    (tmp_path / "sitecustomize.py").write_text(
        "import atexit, sys\n"
        "def ours():\n"
        "    modules = [m for name, m in sys.modules.items() if name.startswith('torchrig')]\n"
        "    if any(sys.modules.get('pandas', 0) is x for m in modules for x in vars(m).values()\n"
        "           if isinstance(x, type(sys))):\n"
        "        print('pandas was imported')\n"
        "atexit.register(ours)\n"
    )
    archived.run("report", env=archived.env)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    said = archived.run("report", env=archived.env)
    trace = next(archived.results.glob("profiler/attempts/*/trace-*.gz"))
    said += torchrig("trace", trace, "--json")
    assert "Nothing to be done" in said and "pandas was imported" not in said
    assert "pandas was imported" in torchrig("trace", trace, "--html", tmp_path / "page.html")
