"""The single-device experiments, against formulas."""

import gzip
import json

import pytest
from jobs import caught, omitted, rows, run_job, run_ok, value


@pytest.mark.slow
def test_precision_gives_gflops_and_errors_that_follow_from_first_principles(tmp_path):
    params = {"sizes": [64], "shapes": [[32, 48, 80]], "dtypes": ["float32", "bfloat16", "tf32"]}
    found = run_ok(tmp_path, "precision", params=params)
    seconds = value(found, "time", dtype="float32", shape="32x48x80")
    assert value(found, "gflops", dtype="float32", shape="32x48x80") == pytest.approx(
        2 * 32 * 48 * 80 / seconds / 1e9, rel=1e-5
    )
    for dtype, bits in (("float32", 24), ("bfloat16", 8)):
        assert 0.3 < value(found, "relative_error", dtype=dtype, size=64) * 2**bits < 6
    assert value(found, "arithmetic_intensity", dtype="float32", size=64) == pytest.approx(64 / 6)
    assert "compute capability" in omitted(found)["tf32"]
    assert caught(found) == {"half the sum left out"}


@pytest.mark.slow
def test_a_cell_over_the_budget_is_skipped_and_never_extrapolated(tmp_path):
    found = run_ok(
        tmp_path, "precision", params={"sizes": [64, 10000], "dtypes": ["float32"], "budget_s": 1}
    )
    assert "would take about" in omitted(found)["float32 at 10000x10000x10000"]
    assert not [row for row in found["rows"] if row["labels"].get("size") == 10000]


@pytest.mark.slow
def test_a_rate_above_the_datasheet_fails_a_check(tmp_path):
    source = """
    from torchrig.core import locations
    from torchrig.hardware import machine
    from torchrig.hardware import datasheets
    from torchrig.core.sources import load_file
    def run(ctx):
        datasheets._SHEETS[machine.cpu_name()] = ({"float32": 1e-6}, 100)
        precision = load_file(locations.EXPERIMENTS / "precision.py")
        precision.run(ctx, sizes=[64], dtypes=["float32"], budget_s=1)
    """
    found = run_job(tmp_path, source)
    assert found["status"] == "failed" and "at most the datasheet" in found["reason"]


@pytest.mark.slow
def test_hardware_recommends_only_what_was_confirmed_and_predicts_memory(tmp_path):
    found = run_ok(
        tmp_path,
        "hardware",
        params={"model": ["resnet_small"], "memory_mib": 12, "max_batch": 4096},
    )
    assert caught(found) == {"half the sum left out", "padded with ones", "gradients doubled"}
    assert {r["labels"]["width"] for r in rows(found, "rate_over_aligned")} == {112, 120, 127}
    (advice,) = found["tables"]["Recommendation"]
    confirmed = [
        r["labels"]["variant"]
        for r in rows(found, "time_ratio", part="confirmation")
        if r["verdict"] == "faster"
    ]
    assert {advice["setting"], *advice["setting"].split(" + ")} <= {*confirmed, "defaults"}
    largest = value(found, "largest_batch", limit="memory")
    peak = value(found, "peak_memory", batch=largest)
    assert 0.9 * 12 * 2**20 < peak <= 12 * 2**20
    assert value(found, "predicted_peak_memory", batch=largest) == pytest.approx(peak, rel=0.1)


@pytest.mark.slow
def test_the_profiler_keeps_a_trace_for_each_rank_and_counts_attention(tmp_path):
    found = run_ok(tmp_path, "profiler", ranks=2)
    forward = value(found, "flops_per_step", mode="inference", operators="attention")
    assert forward == 4 * 2 * 16**2 * 64
    assert value(found, "flops_per_step", mode="training", operators="attention") == 3 * forward
    assert {r["labels"]["phase"] for r in rows(found, "time", mode="training")} == {
        "step",
        "forward",
        "backward",
        "optimizer",
    }
    times = [row["self_s"] for row in found["tables"]["Operators"] if row["mode"] == "training"]
    assert times == sorted(times, reverse=True)
    for rank in (0, 1):
        trace = json.loads(
            gzip.decompress((tmp_path / f"out/trace-training-rank{rank}.json.gz").read_bytes())
        )
        assert trace["distributedInfo"]["rank"] == rank
        assert sum(e.get("name", "").startswith("ProfilerStep") for e in trace["traceEvents"]) == 3

    analyze = pytest.importorskip("torchrig.features.profiler.traces.analyze")  # the host's part
    traces = sorted(tmp_path.glob("out/trace-training-*"))
    modules = analyze.analyse_all(traces, modules=True)["modules"]
    (up,) = [line for line in modules if line["module"] == "mlp.up"]
    assert up["forward_s"] > 0 and up["backward_s"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("options", "status"), [({"fail_on_fault": False}, "ok"), ({}, "failed")])
def test_a_faulty_layer_fails_the_entry_unless_the_config_says_otherwise(tmp_path, options, status):
    (tmp_path / "nets.py").write_text(
        "import torch\ndef net(slope=0.1):\n    return torch.nn.Sequential(torch.nn.Linear(4, 4),"
        " torch.nn.LeakyReLU(slope)), torch.randn(8, 4)\ndef port():\n    return net(0.2)\n"
    )
    params = {
        "model": "nets.py:net",
        "candidate": "nets.py:port",
        **options,
        "trace": True,
    }
    found = run_job(tmp_path, "accuracy", params=params)
    assert found["status"] == status
    assert found["findings"][0]["text"].startswith("1 (LeakyReLU) is faulty")
    assert found["findings"][0]["text"].endswith("The candidate is nets.py:port.")
    assert value(found, "unchecked_calls") == 0
    assert (tmp_path / "out/reproducers/1-1/reproduce.py").exists()
    assert (tmp_path / "out/trace-candidate.json.gz").exists()


@pytest.mark.slow
def test_every_experiment_and_preset_measures_the_peak_on_the_same_large_gemm(tmp_path):
    source = """
    import torch
    from torchrig.core import locations
    from torchrig.core.sources import load_file
    from torchrig.hardware import devices
    from torchrig.features.precision import peak
    def run(ctx):
        devices.native_dtypes = lambda _: ["float32"]
        peak.gemm.predict_s = lambda *_: (0, None)
        time = ctx.time
        def noting(variants, *args, **kwargs):
            timings = time(variants, *args, **kwargs)
            call = getattr(variants.get("float32"), "call", None)
            if call and len(call.args[0]) == 1024:
                timings.samples["float32"][:] = [4e-3, 1e-3, 2e-3]
            return timings
        ctx.time = noting
        experiment = lambda name: load_file(locations.EXPERIMENTS / f"{name}.py").run
        experiment("precision")(ctx, sizes=[64], dtypes=["float32"], budget_s=0.5)
        experiment("training")(ctx, model=["mlp"], variants=["plain"])
        experiment("profiler")(ctx, model=["mlp"], modes=["inference"], steps=1)
    """
    peaks = [row["value"] for row in rows(run_ok(tmp_path, source), "peak")]
    assert peaks == pytest.approx([2 * 1024**3 / 1e9 / 1e-3] * 3)
