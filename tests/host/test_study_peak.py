"""A study has one peak for each device and dtype, whichever jobs it has and in whatever order."""

import copy
from itertools import permutations
from pathlib import Path

import pytest
from studies import results, row

import torchrig
from torchrig.core import formatting, metrics, record
from torchrig.core.errors import RigError
from torchrig.report import claims
from torchrig.report.results.records import Results, read_folder
from torchrig.report.tables import row_tables, setup
from torchrig.study.plan.fingerprint import Fingerprints

BUSY = "busy: another program ran"


def job(rows, threads=2, status="ok"):
    part = {"device": "cpu", "hardware": {"name": "a CPU"}, "ranks": [{"threads": threads}]}
    environment = {"parts": [part], "torch": "2", "variables": {}}
    return record.blank("job") | {"rows": rows, "environment": environment, "status": status}


def peak_row(gflops, of_dtype="float32", kind="measured", **labels):
    peak = row("peak", gflops, "GFLOP/s", **{"source": kind} | labels)
    peak["peak"] = f"{kind} {of_dtype}"
    if kind != "stated":
        peak["peak_candidate"] = of_dtype
    return peak


def share_rows(metric, gflops, peak, **labels):
    rate = row("gflops", [gflops] * 9, "GFLOP/s", **labels)
    share = row(metric, [100 * gflops / peak["value"]] * 9, "%", **labels)
    if metric == "mfu":
        share["peak"] = peak["peak"]
    return [rate, share]


def training(peak):
    return job([peak, *share_rows("mfu", 20.0, peak, model="gpt")])


def precision(gflops):
    peak = peak_row(gflops, dtype="float32", source="best measured")
    rate, share = share_rows("percent_of_peak", 50.0, peak, dtype="float32")
    share["labels"]["source"] = "best measured"
    return job([peak, rate, share])


def reported(metric, **jobs):
    """Return the rows of a metric, as a report gets them, in the order of the jobs' names."""
    rows = sorted(Results(Path(), jobs).rows(), key=lambda item: item[0])
    return [row for _, _, row in rows if row["metric"] == metric]


def values(metric, **jobs):
    return pytest.approx([row["value"] for row in reported(metric, **jobs)])


def test_every_order_of_jobs_gives_the_best_peak_and_changes_no_record():
    jobs = {"a": precision(80.0), "b": training(peak_row(100.0)), "c": training(peak_row(90.0))}
    stored = copy.deepcopy(jobs)
    for order in permutations(jobs):
        in_order = {name: jobs[name] for name in order}
        assert values("peak", **in_order) == [100, 100, 100]
        assert values("mfu", **in_order) == [20, 20]
        assert values("percent_of_peak", **in_order) == [50]
    assert jobs == stored


def test_a_rerun_moves_the_peak_of_the_jobs_that_were_not_run_again():
    earlier = training(peak_row(80.0))
    assert values("mfu", a=earlier, b=precision(200.0)) == [10]
    assert values("mfu", a=earlier, b=precision(100.0)) == [20]


def test_a_rate_over_its_own_jobs_peak_is_within_the_studys():
    slow = peak_row(40.0, dtype="float32", size=1024)
    other = peak_row(400.0, "bfloat16", dtype="bfloat16")
    rows = [slow, other, *share_rows("percent_of_peak", 50.0, slow, mode="training")]
    rows[-1]["warnings"] = [metrics.impossibility(rows[-1])]
    rows += share_rows("percent_of_peak", 100.0, other, mode="autocast")
    shares = reported("percent_of_peak", a=job(rows), b=training(peak_row(100.0)))
    assert [share["value"] for share in shares] == pytest.approx([50, 25])
    assert not any(map(record.doubt, shares))


def test_a_faster_matmul_raises_the_peak_but_an_impossible_mfu_does_not():
    matmul = row("gflops", [16.0] * 9, "GFLOP/s", dtype="float32") | {"peak_candidate": "float32"}
    (mfu,) = reported("mfu", a=training(peak_row(10.0)), b=job([matmul]))
    assert mfu["value"] == pytest.approx(125)
    assert record.doubt(mfu).startswith(record.IMPOSSIBLE)


@pytest.mark.parametrize(("intensity", "percent"), [(100.0, 20), (6.0, 100 / 3), (1.0, 200)])
def test_a_kernels_roofline_has_the_studys_peak_as_its_roof(intensity, percent):
    case = {"dtype": "float32", "direction": "forward"}
    over_own_roof = 100 * 20 / min(40, 10 * intensity)
    rows = [
        peak_row(40.0, dtype="float32"),
        row("bandwidth", [10.0] * 9, "GB/s", kernel="add"),
        row("arithmetic_intensity", intensity, "FLOP/B", **case),
        row("percent_of_roofline", [over_own_roof] * 9, "%", kernel="ours", **case),
    ]
    assert values("percent_of_roofline", a=job(rows), b=precision(100.0)) == [percent]


def test_a_datasheet_gives_way_only_to_a_card_that_was_seen_to_boost_past_it():
    published = training(peak_row(80.0, kind="datasheet", dtype="float32"))
    (alone,) = reported("mfu", a=published)
    (boosted,) = reported("mfu", a=published, b=precision(100.0))
    assert (alone["value"], alone["peak"]) == (pytest.approx(25), "datasheet float32")
    assert (boosted["value"], boosted["peak"]) == (pytest.approx(20), "measured float32")


def test_jobs_that_disagree_on_the_fastest_dtype_still_share_one_peak():
    jobs = {"a": training(peak_row(80.0)), "b": training(peak_row(100.0, "bfloat16"))}
    mfus = reported("mfu", **jobs)
    assert [mfu["peak"] for mfu in mfus] == ["measured bfloat16"] * 2
    assert values("mfu", **jobs) == [20, 20]


def test_an_mfu_over_a_stated_peak_is_not_rescaled():
    rows = []
    for peak in (peak_row(40.0), peak_row(200.0, "bfloat16", "stated", dtype="bfloat16")):
        rows += [peak, *share_rows("mfu", 20.0, peak, variant=peak["peak"])]
    assert values("mfu", a=job(rows), b=precision(100.0)) == [20, 10]


def test_another_machine_a_failed_job_and_an_old_record_do_not_set_the_peak():
    old = training(peak_row(400.0, source=metrics.STUDY))
    del old["rows"][0]["peak_candidate"]
    jobs = {
        "a": training(peak_row(100.0)),
        "b": job([peak_row(200.0)], threads=4),
        "c": job([peak_row(300.0)], status="failed"),
        "d": old,
    }
    assert values("peak", **jobs) == [100, 200, 100, 400]


def test_a_quiet_peak_lifts_the_doubt_about_a_busy_one_but_not_an_undercount():
    undercount = "undercounted: there is no FLOP rule for my::scan (40% of the step)"
    busy = training(peak_row(40.0) | {"warnings": [BUSY]})
    busy["rows"][-1]["warnings"] = [BUSY, undercount]
    (alone,) = reported("mfu", a=busy)
    (mfu,) = reported("mfu", a=busy, b=precision(100.0))
    assert alone["warnings"] == [BUSY, undercount]
    assert (mfu["value"], mfu["warnings"]) == (pytest.approx(20), [undercount])


@pytest.mark.slow
def test_a_real_study_reports_one_float32_peak_also_after_a_rerun(folder):
    folder.config(
        """
        experiments:
          training: {model: [mlp], variants: [plain]}
          precision: {dtypes: [float32]}
          profiler: {model: [mlp], modes: [inference], steps: 1}
        """
    )
    for command in (["report"], ["precision", "--force"]):
        folder.run(*command)
        peaks = {
            name: row["value"]
            for name, _, row in read_folder(folder.path).rows()
            if row["metric"] == "peak" and row["peak"] == "measured float32"
        }
        assert {"precision", "profiler"} <= peaks.keys()  # training's may be in half precision
        (peak,) = set(peaks.values())

        frame = torchrig.load(folder.path)
        rates = frame.query("experiment == 'precision' and metric == 'gflops'")["value"]
        shares = frame.query("experiment == 'precision' and metric == 'percent_of_peak'")["value"]
        assert list(shares) == pytest.approx(list(100 * rates / peak), rel=1e-4)
        assert shares.max() <= 100.001


def test_wherever_an_mfu_is_printed_its_peak_is_named():
    mfu = row("mfu", 40, "%") | {"peak": "stated bfloat16"}
    claim = {"name": "a", "experiment": "mine", "metric": "mfu", "min": 30}
    assert formatting.quantity(mfu) == "40% of the stated bfloat16 peak"
    assert "stated bfloat16 peak" in str(claims.judge(claim, results([mfu])))
    assert row_tables.pivot("", [mfu | {"labels": {"a": 1}}]).rows == [
        ["1", "40", "stated bfloat16"]
    ]
    assert setup.peak_sentences([mfu]) == ["MFU is over the stated bfloat16 peak."]


def test_a_stated_peak_is_part_of_the_fingerprint(folder):
    def inputs(text):
        study = folder.config(f"experiments: {{training: {{}}}}\n{text}").study()
        return Fingerprints(study, None).inputs(study.jobs[0])

    assert "peak_tflops" not in inputs("")
    assert inputs("peak_tflops: {bf16: 1e3}")["peak_tflops"] == {"bfloat16": 1000}


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("989", "for each dtype"),
        ("{bfloat: 1}", "Did you mean 'bfloat16'"),
        ("{bf16: 1, bfloat16: 2}", "bfloat16 twice"),
        ("{bf16: 0}", "greater than 0"),
        ("{bf16: .inf}", "finite"),
        ("{bf16: 989e12}", "The unit is TFLOP/s"),
    ],
)
def test_a_peak_that_cannot_be_meant_is_refused(folder, given, said):
    with pytest.raises(RigError, match=f"peak_tflops.*{said}"):
        folder.config(f"experiments: {{training: {{}}}}\npeak_tflops: {given}").study()
