"""A forecast in a study: from the machine's own records, and never read as a measurement."""

import csv
import json

import pytest
from jobs import rows
from studies import results, row, torchrig

from benchmarks import published
from torchrig import forecast
from torchrig.core.errors import RigError
from torchrig.features.forecast import machines, measured_machine
from torchrig.features.forecast.forecaster import Forecaster
from torchrig.report import claims, sections
from torchrig.report.results.records import Results
from torchrig.study.publish import verify_statistics


def test_every_place_that_shows_a_forecast_says_so(smoke):
    found = smoke.record("forecast")
    own = Results(smoke.results, {"forecast": found})
    document = sections.document(own)
    (section,) = document.sections
    assert len(section.plots) == 2 and "Measured" not in " ".join(document.lead)
    for text in (section.where, *(plot.caption for plot in section.plots)):
        assert "16 x NVIDIA H100 80GB HBM3 (a forecast, not a measurement)" in text
    lines = csv.DictReader((smoke.results / "summary.csv").read_text().splitlines())
    marked = {
        (line["device"], line["metric"][:9]) for line in lines if line["experiment"] == "forecast"
    }
    assert marked == {("forecast", "forecast_")} and not list(verify_statistics.disagreements(own))
    claim = {"name": "fast", "experiment": "mine", "metric": "forecast_time", "max": 100}
    judged = claims.judge(claim | {"labels": {"choice": 1}}, results(found["rows"]))
    assert "holds by forecast" in str(judged) and "not a measurement" in judged.found


def test_a_machine_has_the_rates_of_its_own_records(smoke):
    machine = measured_machine.from_records([smoke.path], "float32", 2, None, None)
    talk = smoke.record("collectives")
    for fit in rows(talk, "fitted_bus_bandwidth"):
        link = machine.network.links[fit["labels"]["operation"]][2]
        assert link.bytes_per_s == 1e9 * fit["value"]
    alone = {"records": smoke.results / "precision", "batch": 4, "precision": "float32"}
    assert forecast("gpt_small", {"tokens": 16}, gpus=1, **alone)[0].fits == "yes"
    with pytest.raises(RigError, match="Run `collectives`"):
        forecast("gpt_small", {"tokens": 16}, gpus=2, **alone)


def test_the_rate_and_launch_time_behind_a_record_are_found_again():
    def seconds(side):
        return 4e-6 + 2 * side**2 * (side + 100) / 3e14

    times = [
        row("time", seconds(side), dtype="bfloat16", size=side) for side in (256, 512, 2048, 8192)
    ]
    products = measured_machine._fit_matmul_rate({"rows": times}, "bfloat16", 1.0)
    assert products == pytest.approx((3e14, 0, 100, 4e-6), rel=1e-4)


@pytest.mark.slow
def test_the_command_answers_a_layout_and_exits_with_1_if_it_does_not_fit():
    words = ["forecast", "gpt", "--gpu", "a100-40gb", "--model-arg", "layers=2"]
    said = torchrig(*words, "--layout", "tp=2, micro_batch=128", status=1, torch=True)
    assert "dp 4, tp 2, pp 1, micro-batch 128" in said and "It would fit as dp" in said


@pytest.mark.slow
def test_the_command_prints_the_same_figures_as_json():
    words = ["forecast", "gpt_small", "--layout", "pp=2", "--layout", "tp=2", "--json"]
    said = torchrig(*words, torch=True)
    printed, _ = json.JSONDecoder().raw_decode(said, said.index("{"))
    (model,) = printed["models"]
    expected = forecast("gpt_small", layouts=[{"pp": 2}, {"tp": 2}])
    for figures, answer in zip(model["forecasts"], expected, strict=True):
        assert figures["layout"] == answer.layout
        assert figures["step_range_s"] == pytest.approx(answer.step_range_s)
        assert sum(figures["time"].values()) == pytest.approx(answer.step_s)
        assert figures["peak_bytes"] == answer.peak_bytes


@pytest.mark.parametrize(
    "words",
    [("--layout", "tp=2, tp=4"), ("--model-arg", "layers=2", "--model-arg", "layers=4")],
)
def test_a_repeated_key_is_refused(words):
    assert "more than once" in torchrig("forecast", "gpt", *words, status=2)


def test_megatrons_published_steps_are_within_a_tenth(shared):
    for run in published.sets()["Megatron"][:2]:
        machine = machines.built_in(run.gpu, 8, None)
        found = Forecaster(
            published.traced_model(run.model), machine, "mixed", run.batch
        ).forecast_layout(run.layout)
        assert found.step_s == pytest.approx(run.step_s, rel=0.1) and found.fits != "no"
