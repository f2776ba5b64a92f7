"""What the views say of real records, and what happens when one cannot say it."""

import pytest
from jobs import on_npus, run_ok

from torchrig.core import formatting
from torchrig.core.locations import EXPERIMENT_NAMES
from torchrig.report import build, paper, sections, views
from torchrig.report.document import Plot
from torchrig.report.figures import plots
from torchrig.report.render import pages
from torchrig.report.results.parts import RecordPart
from torchrig.report.results.records import Results


def section_of(smoke, name, found=None):
    document = sections.document(Results(smoke.results, {name: found or smoke.reported(name)}))
    return document.sections[0]


def best(found, metric, pick=max, **labels):
    own = [r for r in found["rows"] if r["metric"] == metric]
    own = [r for r in own if labels.items() <= r["labels"].items()]
    return pick(own, key=lambda row: row["value"])


# What the smoke preset leaves out, or gives only by chance.
BEYOND_SMOKE = {
    "hardware": {
        "params": {"model": ["mlp"], "parts": ["tuning"], "compile": True},
        "env": {"TORCHDYNAMO_DISABLE": "1"},  # only the row's name matters
    },
    "training": {
        "params": {"model": ["mlp"], "variants": ["compile"]},
        "env": {"TORCHDYNAMO_DISABLE": "1"},
    },
    "collectives": {"params": {"sizes": [1024, 2**26], "operations": ["all_reduce"]}, "ranks": 2},
}


@pytest.mark.parametrize("name", EXPERIMENT_NAMES)
def test_a_view_asks_only_for_what_its_experiment_records(smoke, tmp_path, monkeypatch, name):
    records = [smoke.reported(name)]
    if name in BEYOND_SMOKE:
        records.append(run_ok(tmp_path, name, **BEYOND_SMOKE[name]) | {"uses": name})
    asked = set()
    for method in (RecordPart.select, RecordPart.table):

        def noting(part, wanted, /, method=method, **labels):
            asked.add(wanted)
            return method(part, wanted, **labels)

        monkeypatch.setattr(RecordPart, method.__name__, noting)
    for found in records:
        assert not section_of(smoke, name, found).not_drawn
    recorded = {key for found in records for key in (*found["metrics"], *found["tables"])}
    assert asked and asked <= recorded


def test_each_headline_gives_the_right_row(smoke):
    def headline(name):
        return section_of(smoke, name).sentences[0]

    fastest = best(smoke.record("precision"), "gflops")
    assert f"is {fastest['labels']['dtype']} of size" in headline("precision")
    assert formatting.quantity(fastest) in headline("precision")
    widest = best(smoke.record("collectives"), "bus_bandwidth", operation="all_reduce")
    assert formatting.quantity(widest) in headline("collectives")
    step = best(smoke.record("profiler"), "time", mode="training", phase="step")
    assert f"training step of transformer_small takes {formatting.quantity(step)}" in headline(
        "profiler"
    )
    piped = best(smoke.record("model_parallel"), "speedup", model="mlp", ranks=2)
    assert formatting.quantity(piped) in headline("model_parallel")
    splits = [
        best(smoke.record("data_parallel"), "speedup", strategy=strategy, scaling="strong")
        for strategy in ("ddp", "zero1", "fsdp2", "ddp_fp16_gradients")
    ]
    assert formatting.quantity(max(splits, key=lambda r: r["value"])) in headline("data_parallel")
    assert headline("tensor_parallel").startswith("Every split matches the dense model")
    assert headline("accuracy").startswith("No layer is at fault in cyclegan_small")


def test_the_state_figure_adds_up_to_the_zero_formula(smoke):
    parameters = smoke.record("data_parallel")["tables"]["Models"][0]["parameters"]
    (plot,) = [p for p in section_of(smoke, "data_parallel").plots if p.name.endswith("state")]
    assert (
        f"fsdp2 on 2 ranks holds the least, {formatting.amount(8 * parameters, 'B')}"
        in plot.caption
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["data_parallel", "model_parallel", "tensor_parallel"])
def test_on_one_gpu_a_view_keeps_the_gpu_and_the_cpu_ranks_apart(tmp_path, name):
    params = {
        "data_parallel": {"model": ["mlp"], "strategies": ["ddp"], "steps": 16},
        "model_parallel": {"model": ["mlp"], "schedules": ["1f1b"]},
        "tensor_parallel": {"strategies": ["own"]},
    }[name]
    found = run_ok(tmp_path, name, ranks=2, params=params, **on_npus(1)) | {"uses": name}
    document = sections.document(Results(tmp_path, {name: found}))
    pages.pictures(document)
    (section,) = document.sections
    assert not section.not_drawn
    alone = best(found, "throughput", device="npu", strategy="single device")
    on_npu = [text for text in section.sentences if text.startswith("On npu: No split")]
    assert any(f"was timed; one device trains {formatting.quantity(alone)}" in t for t in on_npu)
    assert {"-npu-" in plot.name for plot in section.plots} == {True, False}
    assert all(("-cpu-" in plot.name) == ("(CPU, " in plot.caption) for plot in section.plots)
    assert {line[3] for line in document.tables[0].rows} >= {
        "1 npu device",
        "2 CPU ranks x 1 thread",
    }


@pytest.mark.parametrize("name", EXPERIMENT_NAMES)
def test_a_copy_or_a_sweep_of_a_built_in_keeps_its_figures(smoke, name):
    found = smoke.reported(name)
    own = {plot.name.removeprefix(name.replace("_", "-")) for plot in section_of(smoke, name).plots}
    copied = section_of(smoke, name, found | {"uses": "experiments/my_copy.py"})
    assert all(any(plot.name.endswith(end) for plot in copied.plots) for end in own)
    points = {f"{name}/seed={n}": found | {"sweep": {"seed": n}} for n in (1, 2)}
    (swept,) = sections.document(Results(smoke.results, points)).sections
    for n in (1, 2):
        drawn = [plot.name for plot in swept.plots if plot.caption.endswith(f"with seed={n}.")]
        assert len(drawn) >= len(own) - 4 * (
            name in ("profiler", "script")
        )  # whose traces lie elsewhere
    assert not copied.not_drawn + swept.not_drawn


def test_rows_that_a_view_does_not_know_still_get_figures_and_a_report(smoke):
    renamed, unlabelled = smoke.record("collectives"), smoke.record("data_parallel")
    for row in renamed["rows"]:
        row["metric"] += "_renamed"
    for row in unlabelled["rows"]:
        row.pop("resources", None)
    document = sections.document(Results(smoke.results, {"a": renamed, "b": unlabelled}))
    assert (
        document.sections[0].plots and "KeyError: 'resources'" in document.sections[1].not_drawn[0]
    )
    assert "Could not be drawn" in document.tables[0].rows[0][2]


def raises_at_once(part):
    yield "A sentence that must not stand alone."
    raise KeyError("renamed")


def raises_when_drawn(part):
    yield Plot("broken", "A caption.", lambda axes: plots.log_axis(axes.renamed))


@pytest.mark.parametrize("view", [raises_at_once, raises_when_drawn])
def test_a_view_that_raises_costs_only_its_own_figures(smoke, tmp_path, monkeypatch, view):
    monkeypatch.setitem(views.VIEWS, "precision", view)
    found = Results(smoke.results, {key: smoke.record(key) for key in ("precision", "collectives")})
    build.write_report(found, tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "Could not draw" in page and "renamed" in page and "must not stand" not in page
    assert [file.name for file in tmp_path.glob("figures/*.png")] == [
        "collectives-bandwidth-2-ranks.png"
    ]
    (said,) = paper.write_paper(found, tmp_path / "paper")
    assert said.startswith("precision: Could not draw")
    assert "precision/gflops" in (tmp_path / "paper/numbers.tex").read_text()


def test_every_figure_has_a_title_of_its_own_that_names_its_model(smoke):
    for name in EXPERIMENT_NAMES:
        models = [line["model"] for line in smoke.reported(name)["tables"].get("Models", [])]
        titles = [plot.title for plot in section_of(smoke, name).plots]
        assert all(titles) and len(set(titles)) == len(titles), titles
        of_the_device = ("Matmul", "Loss curve")
        nameless = [title for title in titles if models and not any(m in title for m in models)]
        assert all(title.startswith(of_the_device) for title in nameless), nameless


def test_a_slow_strategy_is_not_called_best_for_its_efficiency(smoke):
    found = smoke.record("data_parallel")
    for row in found["rows"]:
        if row["labels"].get("strategy") == "ddp_autocast":
            factor = {"throughput": 1e-3, "scaling_efficiency": 1e3}.get(row["metric"], 1)
            row |= {"value": factor * row["value"], "low": None, "high": None}
    (plot,) = [p for p in section_of(smoke, "data_parallel", found).plots if "strong" in p.name]
    assert "is the fastest" in plot.caption and "ddp_autocast" not in plot.caption
