"""Pretended GPUs: exclusive-process mode, the rounds that read their clocks, and ROCm."""

import threading
from types import SimpleNamespace

import pytest
import torch
from jobs import omitted, rows, run_ok

from torchrig.hardware import devices, machine
from torchrig.worker.__main__ import _describe
from torchrig.worker.timing.clocks import Clock
from torchrig.worker.timing.device_clocks import ColdClock
from torchrig.worker.timing.engine import Variant, measure


@pytest.mark.parametrize(
    ("mode", "is_exclusive"), [("Exclusive_Process", True), ("Default", False), ("[N/A]", False)]
)
def test_a_gpus_compute_mode_is_read_from_the_driver(monkeypatch, mode, is_exclusive):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="ab"))
    monkeypatch.setattr(machine, "ask", lambda *_: f"GPU-cd, Exclusive_Process\nGPU-ab, {mode}")
    assert devices.is_exclusive(torch.device("cuda", 1)) == is_exclusive


def test_describing_a_gpu_opens_no_context(monkeypatch):
    properties = SimpleNamespace(name="NVIDIA H200", major=9, minor=0)
    monkeypatch.setattr(devices, "default_type", lambda: "cuda")
    monkeypatch.setattr(devices, "require_kernels", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: pytest.fail("it opened a context"))
    assert _describe("auto")["hardware"]["name"] == "NVIDIA H200"


def test_the_engine_counts_the_rounds_that_follow_the_last_sample():
    calls, asked, answered = [], threading.Event(), threading.Event()

    class SlowDriver(Clock):
        has_state = True

        def time(self, call, _):
            calls.append(call())
            if asked.is_set():
                answered.set()
            return float(len(calls))

        def state(self):
            asked.set()
            answered.wait()
            return {}

    timings = measure({"step": Variant(int, setup=int)}, 0.01, clock=SlowDriver())
    assert timings.samples["step"][-1] == len(calls) - timings.later_rounds < len(calls)


def test_a_pipeline_on_exclusive_gpus_draws_its_timeline_from_the_timed_steps(tmp_path):
    source = """
    from torchrig.core import locations, sources
    from torchrig.hardware import devices
    from torchrig.features.parallel import runner
    from torchrig.features.parallel.pipeline import layouts, timeline
    from torchrig.worker.timing import engine

    def run(ctx):
        is_late, mark = [], timeline.Recorder._mark
        # The marks of untimed steps are a billion times as far apart.
        timeline.Recorder._mark = lambda own: mark(own) * (1e9 if is_late else 1)

        def state_under_load(rounds):
            is_late.append(True)
            rounds.once()
            is_late.clear()
            return {}, 1

        def never_built(_):
            raise RuntimeError("CUDA-capable device(s) is/are busy or unavailable")

        engine._Rounds.state_under_load = state_under_load
        devices.is_exclusive = lambda _: True
        one_process = runner.Layout("in one process", never_built, 2, one_process=True)
        layouts.over_two_devices = lambda *_: [one_process]
        experiment = sources.load_file(locations.EXPERIMENTS / "model_parallel.py")
        experiment.run(ctx, model=["mlp"], schedules=[])
    """
    found = run_ok(tmp_path, source, ranks=2)
    assert "exclusive-process" in omitted(found)["the time of in one process (ranks=2) for mlp"]
    (predicted,) = rows(found, "predicted_time", strategy="split")
    assert max(predicted["samples"]) < 1000
    assert max(line["end_s"] for line in found["tables"]["Timeline"]) < 1000


@pytest.mark.parametrize(("architecture", "kind"), [("gfx942:sramecc+", "cuda"), ("gfx90c", "cpu")])
def test_a_rocm_build_takes_the_gpu_if_it_has_kernels_for_it(monkeypatch, architecture, kind):
    properties = SimpleNamespace(gcnArchName=architecture, L2_cache_size=4 * 2**20)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(devices, "default_type", lambda: "cuda")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["gfx90a", "gfx942"])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert devices.choose_type("auto") == kind
    monkeypatch.setattr(torch, "zeros", lambda count, dtype, device: count * dtype.itemsize)
    assert ColdClock(torch.device("cuda", 0), None).filler > 256 * 2**20
