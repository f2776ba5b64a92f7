"""What the host makes of a number that was disturbed, is impossible or is not finite."""

import csv
import json
import math

import pytest
from studies import ANSWER, results, row

from torchrig.core import metrics, record
from torchrig.report import build, claims, diff, paper, sections
from torchrig.report.render import pages
from torchrig.report.results import frames
from torchrig.report.tables import row_tables, setup
from torchrig.study.publish import verify_statistics
from torchrig.worker import merge

WARNING = "busy: other programs took 1.0 of our cores"
CLAIM = {"name": "c", "experiment": "mine", "metric": "m", "min": 40}
PLACE = {"device": "cpu", "runtime": "host", "parts": []}


@pytest.mark.slow
def test_a_busy_job_is_named_wherever_its_numbers_are_read_and_in_the_next_run(folder):
    claims_text = "claims: {name: c, experiment: a, metric: answer, min: 0}"
    folder.write("mine.py", ANSWER).config(f"experiments: {{a: {{uses: mine.py}}}}\n{claims_text}")
    folder.run("a")
    found = folder.record("a")
    found["rows"][0]["warnings"] = [WARNING]
    (folder.results / "a/record.json").write_text(json.dumps(found))
    said = folder.run("report", "paper")
    assert "Claim 'c': inconclusive" in said and "snakemake --cores 1 a --force" in said
    first_screen = (folder.results / "report.html").read_text().split('<table class="overview">')[0]
    assert "other programs took 1.0 of our cores" in first_screen
    assert (
        "busy with other work during parts of a" in (folder.results / "paper/setup.tex").read_text()
    )
    assert "which was busy" in (folder.results / "paper/floats.tex").read_text()


def test_no_setting_is_recommended_from_a_busy_machine():
    advice = [{"model": "net", "setting": "defaults", "paste": "", "busy": True}]
    sizes = [
        row("largest_batch", 8, "samples", model="net", limit="memory"),
        row("memory_budget", 2**20, "B", model="net"),
        row("throughput", 9.0, "samples/s", model="net", batch=4),
        row("best_batch", 4, "samples", model="net") | {"warnings": [WARNING]},
    ]
    found = results(sizes, uses="hardware", tables={"Recommendation": advice})
    said = " ".join(sections.document(found).sections[0].sentences)
    assert "no setting is recommended" in said and "A batch of 8" in said and "3%" not in said


@pytest.mark.parametrize(
    ("metric", "value", "unit"), [("percent_of_peak", 2830.0, "%"), ("fitted_latency", -1.0, "s")]
)
def test_an_impossible_figure_is_never_printed_bare(metric, value, unit):
    found = results([row(metric, value, unit)])
    figure = f"{value:,.0f}"
    page = pages.markdown(sections.document(found))
    texts = [*page.splitlines(), *paper.number_files(found)["numbers.tex"].splitlines()[-2:]]
    assert [text for text in texts if figure in text]
    assert all("impossible" in text for text in texts if figure in text)
    assert claims.judge(CLAIM | {"metric": metric}, found).verdict == "inconclusive"


def test_infinity_is_infinity_and_nan_is_nan():
    infinite = results([row("m", None, "dB") | {"non_finite": "inf"}])
    assert (claims.judge(CLAIM, infinite).verdict, claims.judge(CLAIM, infinite).found) == (
        "holds",
        "inf dB",
    )
    assert claims.judge(CLAIM, results([row("m", None)])).verdict == "fails"
    assert frames.results_frame(infinite)["value"][0] == math.inf
    assert ",m,{},inf," in row_tables.summary_csv(infinite)
    assert diff.compare(infinite, results([row("m", None, "dB")])).changes[0].verdict == "changed"


def test_diff_says_how_to_settle_what_it_cannot_and_never_judges_a_busy_row():
    def timed(seconds, **more):
        return results([row("m", [seconds * (1 + i / 1000) for i in range(9)]) | more])

    slower = diff.compare(timed(1), timed(1.38))
    assert "`repeats: 5`" in " ".join(diff.document(slower, "a", "b").lead)
    assert diff.compare(timed(1), timed(9, warnings=[WARNING])).changes[0].verdict == "inconclusive"


def test_the_set_up_states_each_entrys_own_method():
    once = results([row("m", [1.0, 2.0, 3.0])], environment=PLACE)
    thrice = results([row("m", [1.0, 2.0, 3.0]) | {"runs": [1, 1, 1]}], environment=PLACE)
    once.records["repeated"] = thrice.records["mine"]
    single, repeated = setup.sentences(once)[-2:]
    assert single.startswith("In mine,") and "within a process" in single
    assert repeated.startswith("In repeated,") and "3 fresh processes" in repeated


@pytest.mark.parametrize("kind", [*record.DOUBTS, None])
def test_a_doubt_follows_its_number_into_every_output(kind):
    warnings = [f"{kind}: for a reason"] if kind else []
    rows = [row("m", 123.0, n=1) | {"warnings": warnings}, row("m", 456.0, n=2)]
    found = results(rows)

    files = paper.number_files(found)
    doubted, sound = [line for line in files["numbers.tex"].splitlines() if "{mine/m/" in line]
    assert doubted.count(f"({kind})") == (3 if kind else 0) and "(" not in sound
    summary = csv.DictReader(row_tables.summary_csv(found).splitlines())
    assert [line["warnings"] for line in summary] == ["".join(warnings), ""]
    assert list(frames.results_frame(found)["warnings"]) == ["".join(warnings), ""]
    (plot,) = sections.document(found).sections[0].plots
    assert plot.doubts == ([kind] if kind else [])
    claim = {"name": "c", "experiment": "mine", "metric": "m", "labels": {"n": 1}, "max": 200}
    assert claims.judge(claim, found).verdict == ("inconclusive" if kind else "holds")


def test_an_early_archives_busy_number_is_redrawn_as_it_was():
    found = results([row("m", 123.0) | {"warnings": [WARNING]}])
    assert r"{mine/m}{123\,s}{123~s}{123}" in paper.number_files(found, 4)["numbers.tex"]
    assert paper.summary_file(found, 4).splitlines()[0].endswith(",unit,samples")


def test_an_undercounted_number_is_still_a_lower_bound():
    found = results([row("m", 50.0) | {"warnings": ["undercounted: for a reason"]}])
    assert claims.judge(CLAIM, found).verdict == "holds"
    assert claims.judge(CLAIM | {"min": 60}, found).verdict == "inconclusive"


def launch(*rows, **fields):
    return record.blank("mine") | {"rows": list(rows)} | fields


def test_the_set_up_counts_the_processes_that_an_experiment_started_itself():
    def counted(repeats):
        launches = [launch(row("m", [1.0, 2, 3, 4]) | {"runs": [1] * 4}) for _ in range(repeats)]
        job = merge.merge_repeats(launches) | {"environment": PLACE | {"repeats": repeats}}
        return setup.facts(job)["processes per interval"]

    assert (counted(1), counted(3)) == ("4", "12")


def test_a_warning_of_any_repeat_stays_on_a_value_that_all_agree_on():
    launches = [launch(row("best", 4, "")), launch(row("best", 4, "") | {"warnings": [WARNING]})]
    assert merge.merge_repeats(launches)["rows"][0]["warnings"] == [WARNING]


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("is_difference", [False, True])
def test_only_a_difference_of_times_has_an_interval_below_zero(repeats, is_difference):
    stored = {"wait": metrics.Metric("wait", "s", difference=is_difference).stored()}
    launches = [launch(row("wait", [0.0, 0.1, 3.0]), metrics=stored) for _ in range(repeats)]
    (merged,) = merge.merge_repeats(launches)["rows"]
    assert merged["low"] < 0 if is_difference else merged["low"] == 0
    assert not list(verify_statistics.disagreements(results([merged])))
    assert list(verify_statistics.disagreements(results([merged | {"low": 0.05}])))


def test_a_stored_interval_below_zero_still_follows_from_its_samples():
    stored = row("time", [0.0, 0.1, 3.0])
    assert stored["low"] < 0 and not list(verify_statistics.disagreements(results([stored])))
    found = results([stored, row("time", 2.0, n=1) | {"low": -3, "high": 7, "interval": "seeds"}])
    assert list(frames.results_frame(found)["low"]) == [0, 0]
    assert str(stored["low"]) in paper.summary_file(found, 4)


def test_the_rows_of_a_failed_job_say_so_in_the_dataframe():
    (warning,) = frames.results_frame(results([row("m", 1.0)], status="failed"))["warnings"]
    assert warning.startswith("failed")


@pytest.mark.parametrize("layout", [4, paper.TABLE_LAYOUT])
def test_the_summary_of_any_release_is_known_as_ours(tmp_path, layout):
    found = results([row("m", 1.0)])
    (tmp_path / "summary.csv").write_text(paper.summary_file(found, layout))
    build.write_report(found, tmp_path)
    assert (tmp_path / "summary.csv").read_bytes().decode() == row_tables.summary_csv(found)
