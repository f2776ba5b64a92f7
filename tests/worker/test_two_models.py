"""Real traces of two models, compared by phase and by module; and keeping memory snapshots."""

import inspect

import pytest
import torch
from jobs import run_ok

from benchmarks.made_snapshots import MIB, Allocator, in_model
from torchrig.features.profiler import snapshots
from torchrig.features.profiler.memory.analyze import analyse
from torchrig.torch_internals import cuda

NETS = """
from collections import OrderedDict

import torch
from torch import nn

def build(hidden, depth):
    layers = lambda: {"up": nn.Linear(32, hidden), "act": nn.Tanh(), "down": nn.Linear(hidden, 32)}
    blocks = [nn.Sequential(OrderedDict(layers())) for _ in range(depth)]
    return nn.Sequential(*blocks), torch.randn(64, 32)

def narrow():
    return build(64, 2)

def wide():
    return build(1024, 3)
"""


def test_two_models_differ_by_what_their_own_traces_and_their_activations_say(tmp_path):
    analyze = pytest.importorskip("torchrig.features.profiler.traces.analyze", exc_type=ImportError)
    (tmp_path / "nets.py").write_text(NETS)
    models = [f"{tmp_path}/nets.py:{name}" for name in ("narrow", "wide")]
    found = run_ok(tmp_path, "profiler", params={"model": models, "modes": ["training"]})
    new, old = (next(tmp_path.rglob(f"trace-training{x}.json.gz")) for x in ("-model2", ""))
    (pair,) = analyze.analyse_all([new], against=[old])["against"]
    phases, modules = ({x["name"]: x for x in pair[key]} for key in ("phases", "modules"))
    assert {"forward", "backward", "optimizer"} <= phases.keys()
    for lines in (phases, modules):
        assert sum(x["difference_us"] for x in lines.values()) == pytest.approx(
            pair["difference_us"]
        )
    assert "Modules" not in found["tables"]
    alone = {line["module"]: line for line in analyze.analyse_all([new], modules=True)["modules"]}
    for name in ("*.up", "*.act", "*.down"):
        alone_us = 1e6 * (alone[name]["forward_s"] + alone[name]["backward_s"])
        assert alone_us == pytest.approx(modules[name]["new_us"])
    # Both Tanhs save their output, and the peak comes as the last one makes its gradient.
    assert modules["*.act"]["old_bytes"] == 3 * 64 * 64 * 4
    assert modules["*.act"]["new_bytes"] % (64 * 1024 * 4) == 0 < modules["*.act"]["new_bytes"]


def test_a_failed_allocation_is_kept_also_when_no_history_is_recorded(tmp_path, monkeypatch):
    allocator, observers = Allocator(), []
    allocator.allocate(MIB, in_model(30))
    monkeypatch.setattr(cuda, "snapshot", lambda: allocator.snapshot() | {"device_traces": [[]]})
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    monkeypatch.setattr(cuda, "on_out_of_memory", observers.append)
    snapshots.save_when_out_of_memory(lambda: tmp_path / "failed.pickle")
    observers[0](0, 8 * MIB, 80 * MIB, 2 * MIB)
    (found,) = analyse(tmp_path / "failed.pickle")["devices"]
    (failure,) = found["out_of_memory"]
    assert (failure["asked_bytes"], failure["cause"]) == (8 * MIB, "demand")
    assert "no history" in found["warnings"][0]


def test_the_history_is_started_with_arguments_that_torch_takes(monkeypatch):
    signature, calls = inspect.signature(torch.cuda.memory._record_memory_history), []

    def record(*args, **kwargs):
        calls.append(signature.bind(*args, **kwargs).arguments["enabled"])

    monkeypatch.setattr(cuda, "private", lambda *_: record)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    snapshots.start_history()
    snapshots.stop_history()
    assert calls == ["all", None]
