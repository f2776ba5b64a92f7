import csv
import html
import json
import re
import shutil
import subprocess
from urllib.parse import unquote

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from studies import HOSTILE, ROOT, results, row

from torchrig.core import formatting
from torchrig.core.locations import EXPERIMENT_NAMES
from torchrig.report import claims, sections
from torchrig.report.file_sets import write_set
from torchrig.report.render import latex, pages
from torchrig.report.results.records import Results, read_folder
from torchrig.report.tables import row_tables


def test_every_experiment_ran_and_its_record_fits_the_schema(smoke):
    schema = json.loads((ROOT / "docs/record.schema.json").read_text())
    assert len(smoke.attempts()) == len(EXPERIMENT_NAMES) + 3 + 3  # ours, and convergence's runs
    for key in smoke.attempts():
        jsonschema.validate(smoke.record(key), schema)
        assert smoke.record(key)["status"] == "ok"
    assert smoke.output.splitlines()[-2] == f"Report: {smoke.results / 'report.html'}"


def test_the_page_is_self_contained_and_every_figure_says_where_it_ran(smoke):
    page = (smoke.results / "report.html").read_text()
    assert not re.search(r'src="(?!data:)|<link|<script src|https?://', page)
    captions = re.findall("<figcaption>(.*?)</figcaption>", page)
    assert len(captions) == len(list(smoke.results.glob("figures/*.png")))
    assert "(CPU, " in page.partition("<h2")[0] and "(CPU, " not in " ".join(captions)
    in_paper = re.findall("rig@c@fig:.*", (smoke.results / "paper/floats.tex").read_text())
    not_measured = [caption for caption in in_paper if "(CPU, " not in caption]
    assert len(in_paper) == len(captions)
    assert len(not_measured) == len(list(smoke.results.glob("figures/forecast-*.png")))
    assert " ".join(captions).count("(a forecast, not a measurement).") == len(not_measured)
    assert all("(a forecast, not a measurement)" in caption for caption in not_measured)
    bullets = re.findall("<li>(.*?)</li>", page)
    assert not [text for text in bullets if text.endswith(".") and text in " ".join(captions)]
    for name in (*EXPERIMENT_NAMES, "mine", "swept"):
        assert list(smoke.results.glob(f"figures/{name.replace('_', '-')}-*.png"))
    links = [unquote(link) for link in re.findall('href="([^#].*?)"', page)]
    assert all((smoke.results / link).is_file() for link in links)
    assert any(link.endswith("trace-training.json.gz") for link in links)


def test_the_summary_holds_every_row_unrounded(smoke):
    lines = list(csv.DictReader((smoke.results / "summary.csv").read_text().splitlines()))
    assert len(lines) == sum(len(f["rows"]) for f in read_folder(smoke.results).reported.values())
    assert [float(line["value"]) for line in lines if line["experiment"] == "precision"] == [
        r["value"] for r in smoke.reported("precision")["rows"]
    ]


def test_a_users_text_stays_text(smoke):
    rendered = MarkdownIt().enable("table").render((smoke.results / "report.md").read_text())
    assert "<script>" not in rendered and "<em>" not in rendered
    # After an alarm, as on a busy machine, Markdown wraps each item of the list in a paragraph.
    assert re.search(rf"<li>(\n<p>)?{re.escape(html.escape(HOSTILE))}</", rendered)
    cells = [
        cell
        for file in smoke.results.rglob("*.csv")
        for line in csv.reader(file.read_text().splitlines())
        for cell in line
    ]
    assert f"'{HOSTILE}" in cells and not [cell for cell in cells if cell.startswith(("=", "@"))]
    assert row_tables.as_csv([["-1.5", "-cmd", "\t=1"]]) == "-1.5,'-cmd,'\t=1\r\n"


def test_a_job_on_two_types_of_device_never_shares_a_figure(smoke):
    found = smoke.record("collectives")
    cpu = found["environment"]["parts"][0]
    found["environment"]["parts"] = [
        cpu | {"device": "cuda", "hardware": {"name": "Some GPU"}},
        cpu,
    ]
    found["rows"] = [
        r | {"labels": {"device": on} | r["labels"]}
        for on in ("cuda", "cpu")
        for r in found["rows"]
    ]
    (section,) = sections.document(Results(smoke.results, {"collectives": found})).sections
    assert [("Some GPU" in plot.caption, "(CPU" in plot.caption) for plot in section.plots] == [
        (True, False),
        (False, True),
    ]


@pytest.mark.parametrize("name", EXPERIMENT_NAMES)
def test_a_view_copes_when_checks_failed_and_nothing_was_timed(smoke, name):
    found = smoke.reported(name)
    checks = [check | {"error": None, "passed": check["control"]} for check in found["checks"]]
    failed = found | {"status": "failed", "reason": "NaN came out", "rows": [], "checks": checks}
    document = sections.document(Results(smoke.results, {name: failed}))
    assert "NaN came out" in pages.html(document, pages.pictures(document))
    assert not document.not_drawn


@pytest.mark.parametrize(
    ("figures", "unit", "text"),
    [
        ((0.0123456, 0.01231, 0.01242), "s", "12.35 ms [12.31, 12.42]"),
        ((158.63, 151.2, 167.9), "GFLOP/s", "159 GFLOP/s [151, 168]"),
        ((12345.6, 11800, 12900), "", "12,300 [11,800, 12,900]"),
        ((3.456e-7, None, None), "", "3.46e-7"),
        ((3 * 2**20, None, None), "B", "3 MiB"),
    ],
)
def test_numbers_keep_the_digits_that_their_intervals_support(figures, unit, text):
    assert (
        formatting.quantity(
            dict(zip(("value", "low", "high"), figures, strict=True)) | {"unit": unit}
        )
        == text
    )


@settings(max_examples=300, derandomize=True)
@given(st.floats(-1, 1), st.floats(1e-6, 1), st.floats(0, 1), st.integers(-12, 12))
def test_a_printed_interval_holds_the_computed_one(value, below, above, power):
    low, value, high = (x * 10.0**power for x in (value - below, value, value + above))
    shown = [
        float(text.replace(",", ""))
        for text in formatting.rounded({"value": value, "low": low, "high": high})
    ]
    slack = 1e-6 * (high - low)
    assert (
        shown[1] - slack <= low and high <= shown[2] + slack and abs(shown[0] - value) <= high - low
    )


@pytest.mark.parametrize(
    ("claim", "verdict"),
    [
        ({"min": 9}, "holds"),
        ({"min": 10.5}, "inconclusive"),
        ({"max": 8.9}, "fails"),
        ({"value": 10, "tolerance": 0.2}, "holds"),
        ({"value": 10, "tolerance": 0.01}, "inconclusive"),
        ({"min": 0, "labels": {"dtype": "FP32", "size": "64"}}, "holds"),
        ({"min": 0, "labels": {"size": 64}}, "error"),
        ({"min": 0, "labels": {"size": 65}}, "error"),
        ({"min": 0, "metric": "tmie"}, "error"),
    ],
)
def test_a_claim_is_judged_from_the_interval_of_exactly_one_row(claim, verdict):
    found = results(
        [
            row("time", [9, 10, 10, 10, 10, 11], dtype=dtype, size=64)
            for dtype in ("float32", "float16")
        ]
    )
    claim = {
        "name": "c",
        "experiment": "mine",
        "metric": "time",
        "labels": {"dtype": "float32"},
    } | claim
    assert claims.judge(claim, found).verdict == verdict


@pytest.mark.parametrize("gap", ["unchecked_calls", "skipped_checks"])
@pytest.mark.parametrize(("model", "verdict"), [("whole", "holds"), ("partial", "inconclusive")])
def test_no_claim_holds_on_an_incomplete_diagnosis(gap, model, verdict):
    counts = [row("culprits", 0, model=name) for name in ("whole", "partial")]
    counts += [row(gap, 0, model="whole"), row(gap, 2, model="partial")]
    claim = {"name": "c", "experiment": "mine", "metric": "culprits", "max": 0}
    assert claims.judge(claim | {"labels": {"model": model}}, results(counts)).verdict == verdict


def test_no_claim_holds_on_a_failed_check_or_a_crash():
    claim = {"name": "c", "experiment": "mine", "metric": "x", "min": 0}
    assert {
        claims.judge(claim, results([row("x", 1)], status=s)).verdict for s in ("failed", "crashed")
    } == {"inconclusive"}


@pytest.mark.slow
def test_a_claim_without_its_row_fails_the_run_and_a_changed_claim_redraws_the_report(archived):
    before, wrong = (
        archived.attempts(),
        "claims=[{name: w, experiment: swept, metric: answer, min: 1}]",
    )
    said = archived.run("report", "--config", "only=swept", wrong, status=1, env=archived.env)
    assert "they differ in n" in said
    assert "Claim 'four': holds" in archived.run("report", env=archived.env)
    assert archived.attempts() == before


@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdffonts")), reason="needs TeX Live and poppler"
)
def test_the_example_paper_compiles_with_embedded_fonts(smoke, tmp_path):
    paper = shutil.copytree(smoke.results / "paper", tmp_path / "paper")
    example = (paper / "example.tex").read_text()
    uses = (
        r"Found \rig{swept/answer/kind=plain,n=2} and \rigvalue{claim/four};"
        r" \rigci{precision/gflops/dtype=float32,size=64}."
    )

    def compiled(text):
        (paper / "own.tex").write_text(example.replace(r"\appendix", text + r"\appendix"))
        return subprocess.run(
            ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "own.tex"],
            cwd=paper,
            capture_output=True,
            text=True,
            errors="replace",
        )

    assert "No number is called no_such" in compiled(r"\rig{no_such}").stdout
    assert (done := compiled(uses)).returncode == 0, done.stdout[-2000:]
    assert "Overfull \\hbox" not in done.stdout
    text = subprocess.check_output(["pdftotext", "own.pdf", "-"], cwd=paper, text=True)
    text = " ".join(text.split())
    assert "Found 4 and 4;" in text and "5% & #1 \\x" in text
    fonts = subprocess.check_output(
        ["pdffonts", next(paper.glob("figures/*.pdf"))], text=True
    ).splitlines()[2:]
    assert fonts and all("TrueType" in font and font.split()[-5] == "yes" for font in fonts)


def test_two_rows_never_share_a_macro():
    assert len(latex.keys([("a%b", row("x", 1)), ("a&b", row("x", 2))])) == 2


def test_old_generated_files_go_and_the_users_own_stay(tmp_path):
    write_set(tmp_path, {"figures/old.pdf": "", "kept.tex": ""})
    (tmp_path / "mine.tex").touch()
    write_set(tmp_path, {"kept.tex": ""})
    assert {path.name for path in tmp_path.rglob("*.*")} == {"kept.tex", "mine.tex", ".generated"}
