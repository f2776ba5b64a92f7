"""What the host makes of a number that was disturbed, is impossible or is not finite."""

import json
import math

import pytest
from studies import ANSWER, results, row

from torchrig.report import claims, diff, paper, sections
from torchrig.report.render import pages
from torchrig.report.results import frames
from torchrig.report.tables import row_tables, setup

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
