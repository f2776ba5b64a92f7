"""The table and sentences that set each command against the baseline, and captions like them."""

import csv
from pathlib import Path

import pytest
from studies import HOSTILE, row

from torchrig.core import metrics, record
from torchrig.report import compute, paper, sections, style
from torchrig.report.comparison import headline
from torchrig.report.render import latex, pages
from torchrig.report.results.records import WITHOUT_STUDY, Results
from torchrig.study.config.schema import FigureSpec

COMMANDS = {"base": "python train.py", "ours": "python train.py --ours"}
PART = {"device": "cpu", "preset": "quick", "params": {}, "hardware": {"name": "Chip"}}
PLACE = {"device": "cpu", "runtime": "host", "parts": [PART]}
ROUNDS = [0.99, 1.0, 1.0, 1.01]


def timed(ratio=0.5, commands=COMMANDS, sweep=None, **ratio_fields):
    """Return a `script` record in which ours takes `ratio` of the time and 3/4 of the memory."""
    baseline, ours = commands
    rows = []
    for name, seconds, memory in ((baseline, 0.2, 2**22), (ours, 0.2 * ratio, 3 * 2**20)):
        times = [seconds * noise for noise in ROUNDS]
        rows.append(row("time", times, command=name))
        rows.append(row("phase_time", times, command=name, phase="forward"))
        rows.append(row("tokens_per_s", [100 / time for time in times], "tokens/s", command=name))
        rows.append(row("peak_memory", memory, "B", command=name))
    ratios = [ratio * noise for noise in ROUNDS]
    ratio_row = row("time_ratio", ratios, "x", command=ours, baseline=baseline) | ratio_fields
    rows.append(ratio_row | {"verdict": metrics.verdict(ratio_row)})
    return record.blank("script") | {
        "uses": "script",
        "rows": rows,
        "params": {"commands": commands},
        "sweep": sweep or {},
        "environment": PLACE,
        "tables": {"Commands": [{"command": name} for name in commands]},
    }


def trained(gap=0.2, commands=COMMANDS, name="quality", first_loss_gap=0):
    """Return the runs of a `convergence` entry in which ours ends `gap` above the baseline."""
    runs = {}
    for is_ours, arm in enumerate(commands):
        for seed in range(3):
            final = 2 + seed / 10 + is_ours * (gap + seed / 1000)
            first = 5 + seed + is_ours * first_loss_gap
            labels = {"label": "command", "name": arm, "seed": seed}
            runs[f"{name}/command={arm}+seed={seed}"] = record.blank(name) | {
                "uses": "convergence",
                "arm": labels | {"baseline": next(iter(commands)), "margin": 0.01, "target": None},
                "sweep": {"command": arm, "seed": seed},
                "params": {"commands": {arm: commands[arm] + " --seed {seed}"}},
                "environment": PLACE
                | {"parts": [PART | {"params": {"steps": 2, "eval_every": 1}}]},
                "rows": [
                    row("loss", 4, "", step=1),
                    row("loss", final, "", step=2),
                    row("time", 2),
                ],
                "tables": {
                    record.CURVE: [{"step": 1, "seconds": 1}, {"step": 2, "seconds": 2}],
                    record.RUN: [{"loss": "the training loss", "weights": first}],
                },
            }
    return runs


def study(records, **presentation):
    return Results(Path(), records, presentation=presentation)


def lines_of(records, **presentation):
    table = headline.build(study(records, **presentation)).table
    return [dict(zip(table.columns, line, strict=True)) for line in table.rows]


def swept(ratios):
    return {f"script/length={n}": timed(ratio, sweep={"length": n}) for n, ratio in ratios.items()}


@pytest.mark.parametrize(("gap", "verdict"), [(0.2, "worse"), (-0.2, "better"), (0, "equivalent")])
def test_one_line_has_speed_memory_and_quality(gap, verdict):
    records = {"script": timed()} | trained(gap)
    baseline, ours = lines_of(records)
    assert (baseline["Command"], baseline["Speed"]) == ("base", "–")
    assert ours["Time ratio (×)"].startswith("0.500 [") and ours["Speed"] == "faster"
    assert ours["Memory ratio (×)"] == "0.750" and ours["Quality"] == verdict
    assert float(ours["Difference"].split()[0]) == pytest.approx(gap + 0.001, abs=1e-3)
    (sentence,) = headline.build(study(records)).sentences
    assert all(text in sentence for text in ("0.500×", "faster", "0.750×", verdict))


def test_an_undecided_difference_is_not_quoted():
    (sentence,) = headline.build(study(trained(-0.5, first_loss_gap=-2))).sentences
    assert "undecided" in sentence and "base" in sentence and not any(map(str.isdigit, sentence))


def test_a_doubtful_ratio_keeps_its_mark_and_its_caveat():
    warnings = ["busy: others ran", "its first loss and that of base differ"]
    comparison = headline.build(study({"script": timed(warnings=warnings)}))
    (sentence,) = comparison.sentences
    assert "(busy)" in sentence and "faster" not in sentence and warnings[1] in sentence
    assert "(busy)" in " ".join(comparison.table.rows[1]) and "busy" in comparison.table.title


def test_a_ratio_for_each_token_says_so_and_stands_beside_the_rates():
    records = {"script": timed(per="token")}
    _, ours = lines_of(records)
    assert ours["Time ratio (×)"].endswith("per token") and ours["Tokens/s"].startswith("1,000")
    assert "for each token" in headline.build(study(records)).sentences[0]


@pytest.mark.parametrize(
    "ours",
    ["python train.py --other", "python train.py --ours --lr 2", "python train.py --ours 0"],
)
def test_the_speed_of_one_program_never_gets_the_quality_of_another(ours):
    lines = lines_of({"script": timed()} | trained(commands=COMMANDS | {"ours": ours}))
    outcomes = [(line["Entries"], line["Speed"], line["Quality"]) for line in lines[1::2]]
    assert outcomes == [("script", "faster", "–"), ("quality", "–", "worse")]


def test_each_entry_is_matched_with_the_one_that_has_its_baseline():
    def sized(size):
        return {name: f"{command} --size {size}" for name, command in COMMANDS.items()}

    records = {"small": timed(0.5, sized(1)), "large": timed(2, sized(9))}
    records |= trained(0.2, sized(9), "long") | trained(0, sized(1), "short")
    lines = lines_of(records)[1::2]
    assert [(line["Entries"], line["Speed"], line["Quality"]) for line in lines] == [
        ("small and short", "faster", "equivalent"),
        ("large and long", "slower", "worse"),
    ]


def test_a_sweep_gives_each_point_and_the_range():
    records = swept({128: 2, 256: 0.8, 512: 0.5, 1024: 0.1})
    last = records["script/length=1024"]
    last["rows"] = [row for row in last["rows"][:-1] if row["labels"]["command"] == "ours"]
    last["tables"][record.OUT_OF_MEMORY_TABLE] = [{"command": "base"}]
    assert lines_of(records)[-2]["Step (ms)"] == "OOM"
    lines = lines_of(records)[1::2]
    assert [line["Length"] for line in lines] == ["128", "256", "512", "1024"]
    assert [line["Speed"] for line in lines] == ["slower", "faster", "faster", "–"]
    (sentence,) = headline.build(study(records)).sentences
    assert sentence.index("0.500×") < sentence.index("=512") < sentence.index("2.00")
    assert "slower at 1" in sentence and "base runs out of memory at length=1024" in sentence


def test_a_job_that_failed_gives_no_number():
    records = swept({128: 2, 256: 0.5})
    records["script/length=256"] |= {"status": "failed", "reason": "A check failed."}
    comparison = headline.build(study(records))
    assert "faster" not in comparison.sentences[0] and "length=256" in comparison.table.title


def test_one_command_has_no_comparison():
    assert headline.build(study({"script": timed() | {"params": {"commands": {"a": "x"}}}})) is None


def test_it_comes_first_in_every_output_with_the_authors_names(tmp_path):
    results = study({"script": timed()} | trained(), names={"ours": HOSTILE, "base": "Plain"})
    document = sections.document(results)
    (sentence,) = document.comparison.sentences
    assert sentence.startswith(HOSTILE) and "Plain" in sentence
    assert pages.markdown(document).split("\n\n")[2] == pages.markdown_text(sentence)
    assert "<script>$" not in pages.html(document, dict.fromkeys(pages.pictures(document), b""))

    paper.write_paper(results, tmp_path)
    assert (tmp_path / "comparison.tex").read_text().startswith(latex.text(HOSTILE))
    example = (tmp_path / "example.tex").read_text()
    assert example.count(r"\rigtable{comparison}") == 1
    assert example.index(r"\rigtable{comparison}") < example.index("setup.tex")
    _, ours = csv.DictReader((tmp_path / "tables/comparison.csv").read_text().splitlines())
    assert float(ours["Memory ratio (×) value"]) == 0.75
    assert "tables/comparison.tex" in paper.number_files(results)
    assert "tables/comparison.tex" not in paper.number_files(results, layout=4)


@pytest.mark.parametrize("baseline", [None, {"command": "base"}])
def test_a_caption_compares_at_equal_points_and_does_not_name_the_highest(baseline):
    keys = {"experiment": "script", "metric": "tokens_per_s", "x": "length", "series": "command"}
    spec = FigureSpec.model_validate(keys | ({"baseline": baseline} if baseline else {}))
    results = study(swept({128: 2, 512: 0.25}), figures={"speed": spec.model_dump()})
    document = sections.document(results)
    (caption,) = [plot.caption for plot in document.authored.plots]
    assert "0.500×" in caption and "4.00×" in caption and "2,000" not in caption


@pytest.mark.parametrize("points", [(128, 512), ("short", "long")])
def test_a_sweeps_own_caption_compares_too(points):
    (section,) = sections.document(study(swept(dict.fromkeys(points, 0.5)))).sections
    (memory,) = [plot for plot in section.plots if plot.name == "script-peak-memory"]
    assert "0.750×" in memory.caption and "MiB" not in memory.caption


def test_names_reach_every_title_and_caption():
    commands = {"old_way": "python train.py", "new_way": "python train.py --ours"}
    records = {"script": timed(commands=commands)} | trained(commands=commands)
    document = sections.document(study(records, names={"old_way": "Adam", "new_way": "Lion"}))
    plots = [plot for section in document.sections for plot in section.plots]
    text = " ".join(f"{plot.title} {plot.caption} {plot.page_caption}" for plot in plots)
    assert "_way" not in text and "Adam" in text and "Lion" in text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("baseline beats the baseline's.", "Adam beats the baseline's."),
        ("a takes a step of a.", "Lion takes a step of Lion."),
        ("baseline_2, baseline.py and --baseline", "baseline_2, baseline.py and --baseline"),
        ("time with length=512, kind=a.", "time with sequence length=512, kind=Lion."),
    ],
)
def test_only_a_labels_value_is_renamed_in_a_sentence(text, expected):
    names = {"baseline": "Adam", "a": "Lion", "time": "Latency", "length": "Sequence length"}
    assert style.renamed(text, names, ["baseline", "a"]) == expected


def test_only_a_study_is_advised_to_run_snakemake():
    busy = timed(warnings=["busy: others ran"])
    for extra, has_study in (({}, True), ({WITHOUT_STUDY: True}, False)):
        (section,) = sections.document(study({"script": busy | extra})).sections
        (alarm,) = section.alarms
        assert ("snakemake" in alarm) == has_study


def test_the_compute_includes_failed_and_interrupted_attempts(tmp_path):
    part = PART | {"device": "cuda", "ranks": [{"host": "node"}] * 4}
    job = timed() | {"environment": PLACE | {"parts": [part]}}
    folder = tmp_path / "script"
    crashed = {"status": "crashed", "reason": "It crashed.", "duration_s": 1800}
    for attempt, fields in (("1", crashed), ("2", {"duration_s": 3600})):
        (folder / "attempts" / attempt).mkdir(parents=True)
        record.publish(folder, job | fields, attempt)
    killed = folder / "attempts/killed/.work"
    killed.mkdir(parents=True)
    (killed / record.ELAPSED).write_text('{"seconds": 1800}')

    results = Results(tmp_path, {"script": record.read(folder / "record.json")})
    reported, total = compute.sentences(results, reported=results)
    assert "4 GPU-hours on Chip" in reported
    assert "2 failed" in total and "8 GPU-hours on Chip" in total
