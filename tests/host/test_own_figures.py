"""An author's figures and tables, and figures that must not mislead, on made-up records."""

import csv
import math
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import matplotlib.figure
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from studies import results, row

from torchrig.core import record
from torchrig.core.errors import RigError
from torchrig.report import build, paper, sections
from torchrig.report.authored import own_items
from torchrig.report.figures import figure_labels
from torchrig.report.render import latex
from torchrig.report.tables import row_tables
from torchrig.study.config import presentation
from torchrig.study.config.reading import load_settings

SPEEDS = {"baseline": [100, 200, 400], "ours": [150, 202, 800]}
SPEED = "figures: {f: {experiment: mine, metric: speed, x: tokens, series: model%s}}"
MAIN = "tables: {t: {experiment: mine, metrics: [speed], rows: model, columns: tokens%s}}"


def speeds():
    return [
        row("speed", value, "tokens/s", model=model, tokens=tokens)
        | {"low": 0.98 * value, "high": 1.02 * value}
        for model, values in SPEEDS.items()
        for tokens, value in zip((128, 512, 2048), values, strict=True)
    ]


def configured(text, found=None):
    found = found or results(speeds())
    given = yaml.safe_load(text) | {"experiments": list(found.entries())}
    return replace(found, presentation=presentation.as_plain_data(load_settings([], given), Path()))


def drawn(plot):
    axes = matplotlib.figure.Figure().add_subplot()
    plot.draw(axes)
    return axes


def curves(axes):
    """Each series' line, by its name in the legend."""
    names = [text.get_text() for text in axes.figure.legends[0].get_texts()]
    return dict(zip(names, (container[0] for container in axes.containers), strict=True))


def own(text, found=None):
    document = sections.document(configured(text, found))
    assert not document.problems + document.not_drawn
    return document.authored.items[0]


def test_a_figure_has_the_authors_names_order_and_values():
    axes = drawn(own("names: {ours: Ours, baseline: SwiGLU, tokens: Length}\n" + SPEED % ""))
    lines = curves(axes)
    assert list(lines) == ["Ours", "SwiGLU"] and axes.get_xlabel() == "Length"
    assert list(lines["Ours"].get_ydata()) == SPEEDS["ours"]
    assert lines["Ours"].get_xdata()[1] != lines["SwiGLU"].get_xdata()[1]  # they overlap there


def test_a_baseline_divides_each_point_and_its_interval_takes_in_both():
    table = own(MAIN % ", baseline: baseline")
    assert [cell["value"] for cell in table.numbers[3]] == [1, 2]
    ends = table.numbers[3][1]["low"], table.numbers[3][1]["high"]
    assert ends == pytest.approx((2 * 0.98 / 1.02, 2 * 1.02 / 0.98))


def test_bold_is_the_best_and_what_cannot_be_told_from_it():
    assert own(MAIN % ", bold: true").bold == {(1, 1), (0, 2), (1, 2), (1, 3)}


def test_a_tables_csv_has_plain_numbers():
    lines = list(csv.DictReader(row_tables.table_csv(own(MAIN % "")).splitlines()))
    assert [float(line["Speed (tokens/s) by tokens, 2048 value"]) for line in lines] == [400, 800]


def test_experiments_are_joined_and_a_failed_one_is_left_out_by_name():
    found = results(speeds())
    found.records["again"] = record.blank("again") | {"rows": speeds()}
    text = (
        "figures: {f: {experiment: [mine, again], metric: speed, x: tokens, series: experiment,"
        " where: {model: ours}, caption: Ours twice}}"
    )
    assert list(curves(drawn(own(text, found)))) == ["mine", "again"]
    found.records["again"]["status"] = "failed"
    assert own(text, found).caption == "Ours twice. Left out: again (failed a check)."


@pytest.mark.parametrize("kind", ["line", "bar", "scatter", "heat map"])
def test_every_kind_marks_a_value_that_is_not_finite(kind):
    rows = speeds()
    rows[1] |= {"value": None, "low": None, "high": None}
    rows[4] |= {"value": None, "low": None, "high": None, "non_finite": "inf"}
    plot = own(SPEED % f", kind: {kind}", results(rows))
    assert {"NaN", "∞"} <= {text.get_text() for text in drawn(plot).texts}
    assert "2 of 6 values are NaN or infinite" in plot.caption


def test_a_scatter_plot_takes_a_second_metric():
    rows = speeds() + [r | {"metric": "cost", "value": r["value"] + 1} for r in speeds()]
    text = "figures: {f: {experiment: mine, metric: speed, x: cost, kind: scatter, series: model}}"
    points = [each[0].get_xydata()[0] for each in drawn(own(text, results(rows))).containers]
    assert sorted(map(tuple, points)) == sorted((v + 1, v) for vs in SPEEDS.values() for v in vs)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (SPEED.replace(", series: model", "") % "", "They differ in model (baseline, ours)"),
        (SPEED % ", where: {model: our}", "The labels are model (baseline, ours); tokens (128,"),
        (SPEED % ", where: {model: [ours, base]}", "no speed row with model=base"),
        (SPEED.replace("x: tokens", "x: token") % "", "tokens (128, 512, 2048)"),
        (SPEED.replace("speed", "sped") % "", "Did you mean 'speed'"),
        (MAIN.replace(", columns: tokens", "") % "", "They differ in tokens"),
    ],
)
def test_no_row_or_several_is_an_error_that_lists_the_labels(text, said, tmp_path):
    (problem,) = build.write_report(found := configured(text), tmp_path).problems
    assert said in problem
    with pytest.raises(RigError, match=r"figures\.f|tables\.t"):
        paper.write_paper(found, tmp_path / "paper")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (SPEED % ", serie: x", "unknown key figures.f.serie. Did you mean 'series'"),
        (SPEED % ", kind: pie", "figures.f.kind"),
        (SPEED.replace("mine", "mien") % "", "Did you mean 'mine'"),
        (SPEED.replace("{f:", "{../f:") % "", "becomes a file name"),
    ],
)
def test_a_mistake_in_a_specification_is_refused_before_anything_runs(text, said):
    with pytest.raises(RigError) as refusal:
        configured(text)
    assert said in str(refusal.value)


def test_one_name_has_one_colour_and_marker_throughout():
    rows = speeds() + [
        row("loss", n, "", model=model, tokens=n) for model in ("ours", "third") for n in (1, 2, 3)
    ]
    document = sections.document(configured(SPEED % ", where: {model: ours}", results(rows)))
    every = [curves(drawn(plot)) for each in document.all_sections for plot in each.plots]
    looks = [
        {name: (line.get_color(), line.get_marker()) for name, line in own.items()} for own in every
    ]
    assert len(looks) == 3 and len({own["ours"] for own in looks}) == 1
    assert all(len({colour for colour, _ in own.values()}) == len(own) for own in looks)


def automatic(rows, **fields):
    return drawn(sections.document(results(rows, **fields)).sections[0].plots[0])


def test_a_line_breaks_at_a_diverged_run():
    rows = [row("loss", loss, "", rate=rate) for rate, loss in ((1, 2.0), (2, None), (3, 1.0))]
    axes = automatic(rows)
    assert math.isnan(axes.containers[0][0].get_ydata()[1])
    assert "NaN" in [text.get_text() for text in axes.texts]
    assert "NaN or infinite" in sections.document(results(rows)).warnings[0]


def test_no_line_runs_through_a_job_that_crashed():
    jobs = {
        f"mine/n={n}": record.blank("mine", status)
        | {"sweep": {"n": n}, "rows": [row("loss", 1.0)]}
        for n, status in ((1, "ok"), (2, "crashed"), (3, "ok"))
    }
    text = "figures: {f: {experiment: mine, metric: loss, x: n}}"
    document = sections.document(configured(text, replace(results([]), records=jobs)))
    for section in document.all_sections:
        axes = drawn(section.plots[0])
        assert math.isnan(axes.containers[0][0].get_ydata()[1])
        assert [text.get_text() for text in axes.texts] == ["no result"]


def test_models_with_their_own_batch_sizes_are_never_joined():
    sizes = {"small": (1, 2), "large": (8, 16)}
    rows = [row("time", 1.0, model=model, batch=n) for model in sizes for n in sizes[model]]
    lines = curves(automatic(rows))
    assert {name: len(line.get_xdata()) for name, line in lines.items()} == {"small": 2, "large": 2}
    plot = own("figures: {f: {experiment: mine, metric: time, x: batch}}", results(rows))
    assert list(curves(drawn(plot))) == ["small", "large"]


def test_a_gpu_and_the_cpu_ranks_beside_it_are_never_one_line():
    rows = [row("time", 1.0, device=device, ranks=n) for device, n in (("cuda", 1), ("cpu", 2))]
    found = results(rows, environment={"parts": [{"device": "cuda"}, {"device": "cpu"}]})
    found = configured("figures: {f: {experiment: mine, metric: time, x: ranks}}", found)
    assert "ran on cuda and cpu" in own_items.section(found).problems[0]


def test_a_legend_does_not_say_a_model_twice():
    rows = [
        row("time", 1.0, sweep_model=f"models/{model}", model=model, batch=batch)
        for model in ("lm.py:a", "lm.py:b")
        for batch in (1, 2, 3)
    ]
    assert list(curves(automatic(rows))) == ["lm.py:a", "lm.py:b"]


@settings(max_examples=200, derandomize=True)
@given(st.lists(st.text("ab", max_size=4), min_size=2, max_size=6, unique=True), st.integers(0, 60))
def test_labels_that_differ_are_never_cut_alike(parts, padding):
    labels = ["x" * padding + ("y" * 25).join(part) + "z" * 40 for part in parts]
    cut = figure_labels.shortened(labels, 30)
    assert len(set(cut)) == len(set(labels)) and max(map(len, cut)) <= 34


def test_letters_that_a_font_lacks_stay_apart_and_are_warned_of():
    rows = [row("time", 1.0, model=name) for name in ("模型甲", "模型乙")]
    assert len({tick.get_text() for tick in automatic(rows).get_yticklabels()}) == 2
    assert "'模型甲'" in sections.document(results(rows)).warnings[0]
    assert not sections.document(
        configured("names: {模型甲: A, 模型乙: B}", results(rows))
    ).warnings


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs TeX Live")
def test_tables_fit_one_column_of_a_paper_and_keep_their_letters(tmp_path):
    signs = "α β Ω °C ± ≤ m² → – ’ ő ℃ µs"
    assert "U+" not in latex.text(signs + "".join(latex._SPECIAL))
    rows = speeds() + [r | {"metric": "a_second_long_metric"} for r in speeds()]
    text = (
        f"names: {{ours: '{signs}'}}\n"
        + MAIN.replace("[speed]", "[speed, a_second_long_metric]") % ""
    )
    paper.write_paper(configured(text, results(rows)), tmp_path)
    floats = [
        rf"\begin{{table}}\centering\input{{tables/{file.name}}}\end{{table}}"
        for file in tmp_path.glob("tables/*.tex")
    ]
    (tmp_path / "own.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\input{floats}"
        rf"\begin{{document}}{' '.join(map(latex.text, latex._SPECIAL))}"
        rf"{''.join(floats)}\rigtable{{t}}\end{{document}}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "own.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and "Overfull" not in done.stdout, done.stdout[-2000:]
    assert "α" in subprocess.check_output(["pdftotext", "own.pdf", "-"], cwd=tmp_path, text=True)


@pytest.mark.slow
def test_changing_a_figure_measures_nothing_and_a_users_rule_follows_the_summary(folder):
    source = "def run(ctx, *, n: int = 3):\n    ctx.record('answer', n * 2, unit='count')\n"
    folder.write("mine.py", source).config("experiments: {mine: {uses: mine.py}}")
    with (folder.path / "Snakefile").open("a") as snakefile:
        snakefile.write('rule copy:\n  input: "results/summary.csv"\n  output: "copy.csv"\n')
        snakefile.write('  shell: "cp {input} {output}"\n')
    said = folder.run("copy")
    assert "mine: ok" in said and "SNAKEMAKE" not in said and ".snakemake" not in said
    before = folder.attempts()
    folder.write("mine.py", "# For the paper\nTABLES = {'t': {'metrics': ['answer']}}\n\n" + source)
    assert "SNAKEMAKE" in folder.run("paper", "--verbose")
    assert folder.attempts() == before and (folder.results / "paper/tables/t.tex").is_file()
    folder.config("experiments: {mine: {uses: mine.py, n: 21}}").run("copy")
    assert ",42," in (folder.path / "copy.csv").read_text()
