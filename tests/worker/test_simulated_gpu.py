"""The CUDA branches of experiments and kernels, on a simulated GPU."""

import textwrap

import pytest
from jobs import omitted, on_gpus, rows, run_job, run_ok, value

from torchrig.features.profiler.memory.analyze import analyse

pytestmark = pytest.mark.slow
MIB = 2**20
MODELS = """
import torch
from torch import nn

def small():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(4, 8)

class Odd(nn.Sequential):
    def __init__(self, habit):
        super().__init__(*small()[0])
        self.habit = habit
    def forward(self, x):
        self.habit(x)
        return super().forward(x)

def hungry():
    return Odd(lambda x: x.device.type == "gpu" and x.new_empty(2**26)), torch.randn(4, 8)

def gpu_only():
    def require_gpu(x):
        assert x.device.type == "gpu"
    return Odd(require_gpu), torch.randn(4, 8)

def limited():
    def refuse_large_grids(x):
        if len(x) > 40:
            raise RuntimeError("CUDA error: invalid configuration argument")
    return Odd(refuse_large_grids), torch.randn(4, 8)

def wide():
    return Odd(lambda x: x[:, :1].expand(-1, 2**26)), torch.randn(4, 8)
"""


def run_models(folder, experiment, names, *, ranks=1, gpus=1, **params):
    (folder / "nets.py").write_text(MODELS)
    params["model"] = [f"nets.py:{name}" for name in names]
    fields = on_gpus(folder, gpus, memory=128 * MIB) | {"peak_tflops": {"float32": 1}}
    return run_job(folder, experiment, ranks=ranks, params=params, **fields)


def models_with(found, metric):
    return {row["labels"]["model"] for row in rows(found, metric)}


@pytest.mark.parametrize(
    ("experiment", "params", "metric", "status"),
    [
        ("training", {}, "time", "ok"),
        ("inference", {"batches": [2], "calls": 3}, "time", "ok"),
        ("profiler", {}, "time", "ok"),
        ("hardware", {"parts": ["tuning"]}, "time", "ok"),
        ("accuracy", {}, "culprits", "failed"),
    ],
)
def test_a_model_that_does_not_fit_costs_only_its_rows(
    tmp_path, experiment, params, metric, status
):
    found = run_models(tmp_path, experiment, ["hungry", "small"], **params)
    assert found["status"] == status, found["reason"]
    assert models_with(found, metric) == {"nets.py:small"}
    assert any(each["alarm"] and "hungry" in each["text"] for each in found["findings"])


def test_a_job_whose_only_model_fails_has_crashed(tmp_path):
    found = run_models(tmp_path, "training", ["hungry"])
    assert found["status"] == "crashed" and "OutOfMemoryError" in found["reason"]


@pytest.mark.parametrize(
    ("names", "status"), [(["gpu_only"], "skipped"), (["gpu_only", "small"], "ok")]
)
def test_a_model_that_needs_a_gpu_is_left_out_on_cpu_ranks(tmp_path, names, status):
    found = run_models(tmp_path, "data_parallel", names, ranks=2, strategies=["ddp"], steps=8)
    assert found["status"] == status, found["reason"]
    assert rows(found, "time", device="gpu", model="nets.py:gpu_only")
    assert not rows(found, "time", device="cpu", model="nets.py:gpu_only")
    assert bool(rows(found, "time", device="cpu", model="nets.py:small")) == (status == "ok")


def test_the_batch_search_stops_before_32_bit_indices_end_and_at_a_kernels_error(tmp_path):
    found = run_models(tmp_path, "hardware", ["wide", "limited"], parts=["batch"], max_batch=4096)
    assert found["status"] == "ok", found["reason"]
    assert value(found, "largest_batch", limit="32-bit indices") == 31  # of 2**26 elements each
    assert value(found, "largest_batch", limit="a kernel's error") == 40


@pytest.mark.parametrize("snapshots_fail", [False, True])
def test_the_profilers_snapshot_has_its_steps_and_never_fails_the_job(tmp_path, snapshots_fail):
    params = {"model": ["mlp"], "modes": ["training"]}
    fields = on_gpus(tmp_path, snapshots_fail=snapshots_fail) | {"peak_tflops": {"float32": 1}}
    found = run_ok(tmp_path, "profiler", params=params, **fields)
    files = list(tmp_path.rglob("memory-training*.pickle"))
    assert len(files) == (0 if snapshots_fail else 1)
    for file in files:
        (device,) = analyse(file)["devices"]
        weight_bytes = 4 * found["tables"]["Models"][0]["parameters"]
        assert device["steps"] >= 4 and not device["leaks"]
        assert device["peak_by_kind"]["gradients"] == pytest.approx(weight_bytes, rel=0.05)


KERNELS = """
import time, torch, second_device

def reference(x):
    return x * 2

def inputs():
    return (torch.randn(8, 16),)

def overruns_odd_rows(x):
    if len(x) % 2:
        torch.gpu.access_illegally()
    return x * 2

class OverrunsInBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    @staticmethod
    def backward(ctx, gradient):
        torch.gpu.access_illegally()
        return gradient * 2

class SlowToLaunch(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    @staticmethod
    def backward(ctx, gradient):
        time.sleep(0.02)
        return gradient * 2

second_device.cost_s[torch.ops.aten.add_.Tensor] = 0.005  # the overwrite of the cache
second_device.cost_s[torch.ops.aten.mul.Tensor] = 0.001
"""


def run_kernels(folder, *names, **params):
    (folder / "k.py").write_text(KERNELS)
    params |= {"reference": "k.py:reference", "inputs": "k.py:inputs", "compile": False}
    params |= {"candidates": {name: f"k.py:{name}" for name in names}, "dtypes": ["float32"]}
    return run_job(folder, "kernels", params=params, **on_gpus(folder))


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        ("overruns_odd_rows", ["forward", "size 1 in dimension 0"]),
        ("OverrunsInBackward", ["backward", "the example"]),
    ],
)
def test_an_illegal_access_is_a_fault_and_ends_the_trials(tmp_path, kernel, said):
    found = run_kernels(tmp_path, kernel, "SlowToLaunch")
    assert found["status"] == "failed", found["reason"]
    (alarm,) = [each["text"] for each in found["findings"] if each["alarm"]]
    assert all(words in alarm for words in [*said, "illegal memory access"]), alarm
    assert "Unsupported inputs" not in found["tables"]
    assert "SlowToLaunch" not in str(found["checks"]) and omitted(found)


def test_a_kernels_backward_time_is_the_devices(tmp_path):
    found = run_kernels(tmp_path, "SlowToLaunch", tries=[], budget_s=2)
    assert found["status"] == "ok", found["reason"]
    seconds = value(found, "time", kernel="SlowToLaunch", direction="backward")
    assert seconds == pytest.approx(0.001, rel=0.01)


def test_a_step_check_allows_what_the_device_does_not_repeat(tmp_path):
    source = """
    import torch, second_device
    from torchrig.checks.step import StepReference
    from torchrig.models import catalog
    from torchrig.models.training import Trainer
    def run(ctx):
        work = catalog.load("mlp", batch=4)
        unordered = lambda result: result * (1 + 3e-4 * torch.randn(result.shape))
        second_device.faults[torch.ops.aten.mm.default] = unordered
        reference = StepReference(work, ctx.device)
        for each in reference.check(Trainer([work.copy(ctx.device)], ctx.device)):
            ctx.check(each.name, each.error, each.tolerance)
        second_device.faults[torch.ops.aten.mm.default] = lambda result: 1.01 * unordered(result)
        wrong = reference.control("1% off", Trainer([work.copy(ctx.device)], ctx.device))
        ctx.check(wrong.name, wrong.error, wrong.tolerance, control=True)
    """
    found = run_ok(tmp_path, textwrap.dedent(source), **on_gpus(tmp_path))
    (gradients,) = [check for check in found["checks"] if check["name"] == "gradients match"]
    assert gradients["error"] > 2e-4


@pytest.mark.parametrize("experiment", ["context_parallel", "expert_parallel"])
def test_the_parallel_experiments_outside_the_default_study(tmp_path, experiment):
    found = run_ok(tmp_path, experiment, ranks=2, timeout_s=300, **on_gpus(tmp_path, 2))
    assert rows(found, "time", ranks=2)


def test_a_compare_names_an_illegal_access_and_the_next_one_is_refused(tmp_path):
    source = """
    import pytest, torch, torchrig
    def overruns(x):
        if x.device.type == "gpu":
            torch.gpu.access_illegally()
        return x * 2
    def run(ctx):
        inputs = torch.ones(4, 4)
        diagnosis = torchrig.compare(lambda x: x * 2, overruns, inputs, ctx.device)
        with pytest.raises(Exception, match="Start a new process"):
            torchrig.compare(torch.nn.Linear(4, 4), None, inputs, ctx.device)
        ctx.finding(str(diagnosis))
        ctx.check("faults", float(not diagnosis.ok), 0)
    """
    found = run_job(tmp_path, source, **on_gpus(tmp_path))
    assert found["status"] == "failed"
    assert "illegal memory access" in str(found["findings"]), found["reason"]
