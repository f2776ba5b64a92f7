"""Accelerator paths, on a second device that computes on the CPU and on pretended hardware."""

import threading
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from jobs import omitted, on_npus, rows, run_job, run_ok, value

from torchrig import Context, Variant
from torchrig.core import spec
from torchrig.core.errors import RigError
from torchrig.features.precision import gemm
from torchrig.features.training import batch_search
from torchrig.features.training.settings import Setting
from torchrig.features.training.tuner import Tuner
from torchrig.hardware import datasheets, devices, machine
from torchrig.models import catalog
from torchrig.models.training import Trainer
from torchrig.worker.timing.device_clocks import DeviceClock

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
NOTING_TF32 = """
import traceback, torch

def note(*_):
    callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
    with open("seen", "a") as file:
        for caller, what in (("_time_block", "timed"), ("run_backward", "checked")):
            if caller in callers:
                print(what, torch.backends.cudnn.allow_tf32, file=file)

def build():
    model = torch.nn.Sequential(*(torch.nn.Conv1d(2, 2, 1) for _ in range(2)))
    model.register_forward_hook(note)
    return model, torch.randn(4, 2, 3)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks", "params"),
    [
        ("hardware", 1, {}),
        ("profiler", 1, {}),
        ("accuracy", 1, {"trace": True}),
        ("data_parallel", 2, {"model": ["mlp"], "strategies": ["ddp", "ddp_autocast"]}),
    ],
)
def test_experiments_run_on_an_accelerator_that_is_not_cuda(tmp_path, name, ranks, params):
    found = run_ok(tmp_path, name, ranks=ranks, params=params, **on_npus(2))
    (part,) = found["environment"]["parts"]
    assert [rank["device"] for rank in part["ranks"]] == ["npu:0", "npu:1"][:ranks]
    assert found["rows"] and not [each for each in found["findings"] if each["alarm"]]
    if name == "data_parallel":
        assert "npu has none" in omitted(found)["autocast"]


def test_the_second_device_catches_a_missing_to(tmp_path):
    source = "import torch\ndef run(ctx):\n    torch.ones(2).to(ctx.device) + torch.ones(2)\n"
    assert "expected one device" in run_job(tmp_path, source, **on_npus(1))["reason"]


def test_queued_work_is_inside_the_time_and_a_fault_in_an_operator_is_found(tmp_path):
    source = """
    import torch, torchrig, second_device
    def run(ctx):
        x = torch.ones(4, 4).to(ctx.device)
        second_device.cost_s[torch.ops.aten.mm.default] = 0.02
        ctx.measure({"mm": lambda: x @ x}, cache="warm")
        ctx.measure({"mm": lambda: x @ x}, cold=True, cache="cold")
        ctx.record("public", torchrig.measure({"mm": lambda: x @ x}, 0.1)["mm"].value)
        second_device.cost_s.clear()
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.Linear(8, 2))
        for state in ("healthy", "faulty"):
            found = torchrig.compare(model, None, torch.randn(4, 8), ctx.device)
            ctx.table(state, [{"name": f.name, "direction": f.direction} for f in found.faults])
            second_device.faults[torch.ops.aten.gelu_backward.default] = lambda g: 1.01 * g
    """
    found = run_ok(tmp_path, source, **on_npus(1))
    assert (
        min(
            value(found, "time", cache="warm"),
            value(found, "time", cache="cold"),
            value(found, "public"),
        )
        >= 0.0199
    )
    assert found["tables"] == {"healthy": [], "faulty": [{"name": "1", "direction": "backward"}]}


@pytest.mark.slow
def test_with_one_accelerator_the_ranks_run_on_the_cpu_and_say_so(tmp_path):
    source = (
        "def run(ctx):\n    ctx.record('ranks', ctx.world_size, preset=ctx.preset,"
        " on=ctx.device.type)\n"
    )
    found = run_ok(tmp_path, source, ranks=2, preset="auto", **on_npus(1))
    assert value(found, "ranks", device="npu", on="npu", preset="full") == 1
    assert value(found, "ranks", device="cpu", on="cpu", preset="quick") == 2


@pytest.mark.parametrize(
    ("gpus", "ranks", "parts"),
    [
        (0, 2, [("cpu", 2)]),
        (1, 1, [("cuda", 1)]),
        (1, 2, [("cuda", 1), ("cpu", 2)]),
        (2, 2, [("cuda", 2)]),
        (2, 4, [("cuda", 1), ("cpu", 4)]),
        (8, 4, [("cuda", 4)]),
        (8, 8, [("cuda", 8)]),
    ],
)
def test_two_ranks_never_share_a_gpu(gpus, ranks, parts):
    assert spec.placements("cuda" if gpus else "cpu", gpus or 1, ranks) == parts


@pytest.mark.parametrize(
    ("name", "capability", "tensor_cores", "native"),
    [
        ("Tesla T4", (7, 5), True, {"float16", "int8"}),
        ("NVIDIA GeForce GTX 1660", (7, 5), False, {"float16", "int8"}),
        ("NVIDIA A100-SXM4-80GB", (8, 0), True, {"tf32", "float16", "bfloat16", "int8"}),
        ("NVIDIA H200", (9, 0), True, {"tf32", "float16", "bfloat16", "int8", "float8"}),
    ],
)
def test_a_gpu_is_described_from_its_properties(
    monkeypatch, name, capability, tensor_cores, native
):
    properties = SimpleNamespace(
        name=name, major=capability[0], minor=capability[1], total_memory=1
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    found = devices.describe(CUDA)
    assert found["tensor_cores"] == tensor_cores
    assert set(found["native_dtypes"]) == native | {"float64", "float32"}
    assert devices.autocast_dtype(CUDA) == (
        torch.bfloat16 if "bfloat16" in native else torch.float16
    )


def test_clocks_and_throttling_are_read_from_the_driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="ab"))
    monkeypatch.setattr(
        machine,
        "ask",
        lambda *words: "--id=GPU-ab" in words and "1410, [N/A], 83, 0x0000000000000025",
    )
    assert devices.clocks(CUDA) == {
        "sm_mhz": 1410,
        "temperature_c": 83,
        "throttled": ["power cap", "temperature"],
    }


def test_a_datasheet_is_used_only_for_an_exact_name():
    assert datasheets.peak_gflops("NVIDIA A100-SXM4-80GB", "bfloat16") == 312e3
    assert datasheets.peak_gflops("NVIDIA H200 NVL", "bfloat16") is None


@pytest.mark.parametrize(
    ("gpu", "units", "ghz", "half_flops_per_unit_clock"),
    [
        ("NVIDIA A100-SXM4-40GB", 108, 1.41, 2048),
        ("NVIDIA L4", 58, 2.04, 1024),
        ("NVIDIA A10G", 80, 1.71, 512),
        ("NVIDIA GeForce RTX 3090", 82, 1.695, 512),
        ("NVIDIA GeForce RTX 4090", 128, 2.52, 512),
    ],
)
def test_a_datasheet_is_the_dense_rate_of_the_chips_units(
    gpu, units, ghz, half_flops_per_unit_clock
):
    expected = units * ghz * half_flops_per_unit_clock
    assert datasheets.peak_gflops(gpu, "bfloat16") == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("wanted", "said"),
    [("xla", "needs torch-xla"), ("lazy", "only its tracing"), ("tpu", "not available")],
)
def test_a_device_that_cannot_be_timed_is_refused(wanted, said):
    with pytest.raises(RigError, match=said):
        devices.choose_type(wanted)


def test_global_switches_are_restored_even_after_an_error():
    def state():
        return (
            torch.backends.cuda.matmul.allow_tf32,
            torch.backends.cudnn.benchmark,
            torch.get_num_threads(),
        )

    before = state()
    with (
        pytest.raises(KeyError),
        devices.switches(tf32_matmul=True, cudnn_benchmark=True, threads=3),
    ):
        assert state() == (True, True, 3)
        raise KeyError
    assert state() == before


def test_peak_memory_is_the_most_held_at_once():
    def call():
        kept = torch.empty(1000, dtype=torch.uint8)
        return [len(torch.empty(500, dtype=torch.uint8)) for _ in range(3)], len(kept)

    assert devices.extra_peak_bytes(CPU, call) == 1500


def test_the_batch_search_survives_running_out_of_memory(monkeypatch):
    step = Trainer.step

    def limited(trainer):
        if trainer.chunks[0].batch > 50:
            raise torch.OutOfMemoryError
        return step(trainer)

    monkeypatch.setattr(Trainer, "step", limited)
    assert 48 <= batch_search.BatchSearch(catalog.load("mlp"), CPU, 2**30).run(1000)[-1].batch <= 50


def test_no_other_gpus_statistics_are_read_while_the_clock_runs(monkeypatch):
    events = []
    module = SimpleNamespace(
        device_count=lambda: 8,
        memory_reserved=lambda index: events.append("read") or index == 3,
        synchronize=events.append,
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    DeviceClock(CUDA, None).time(lambda: events.append("call"), 1)
    assert events[events.index("call") :] == ["call", 0, 3]


def test_a_card_of_8_gb_takes_every_dtype_at_8192(monkeypatch):
    monkeypatch.setattr(machine, "memory_bytes", lambda: 32 * 2**30)
    free, shape = 7 * 2**30, (8192, 8192, 8192)
    for dtype, size in {"float64": 8, "float32": 4, "tf32": 4, "float16": 2, "bfloat16": 2}.items():
        assert gemm.missing_memory(dtype, shape, free) is None
        free -= 3 * size * 8192**2
    assert gemm.missing_memory("float64", (16384, 16384, 16384), 7 * 2**30)


def search_that_fails_past(most, said):
    def fail(_, inputs):
        if len(inputs[0]) > most:
            raise RuntimeError(said)

    work = catalog.load("mlp", batch=2)
    work.module.register_forward_pre_hook(fail)
    return batch_search.BatchSearch(work, CPU, 2**30)


@pytest.mark.parametrize("said", ["CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED"])
def test_the_batch_search_survives_a_librarys_own_lack_of_memory(said):
    search = search_that_fails_past(8, said)
    assert search.run(64)[-1].batch == 8 and not search.kernel_error


def test_a_kernel_that_refuses_a_size_ends_the_batch_search_and_is_named():
    search = search_that_fails_past(8, "invalid configuration argument")
    assert search.run(64)[-1].batch == 8
    assert "invalid configuration argument" in search.kernel_error


def test_a_models_own_error_is_raised_by_the_batch_search():
    with pytest.raises(RuntimeError, match="a mistake"):
        search_that_fails_past(0, "a mistake in the model").run(64)


@pytest.mark.slow
def test_cpu_ranks_that_stand_in_never_get_full_sizes_and_see_no_gpu(tmp_path):
    source = """
    import os
    def run(ctx):
        ctx.record("hidden", int(os.environ.get("CUDA_VISIBLE_DEVICES") == ""))
    """
    found = run_ok(tmp_path, source, ranks=2, preset="full", **on_npus(1))
    assert [value(found, "hidden", device=kind) for kind in ("npu", "cpu")] == [0, 1]
    presets = [(part["device"], part["preset"]) for part in found["environment"]["parts"]]
    assert presets == [("npu", "full"), ("cpu", "quick")]


@pytest.mark.parametrize(
    ("capability", "runs"), [((7, 0), False), ((7, 5), True), ((8, 9), True), ((13, 0), True)]
)
def test_a_gpu_that_torch_has_no_kernels_for_is_refused(monkeypatch, capability, runs):
    built = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_120", "compute_120"]
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    with nullcontext() if runs else pytest.raises(RigError, match="no kernels for the Tesla V100"):
        devices.require_kernels("cuda")


@pytest.mark.slow
def test_unlike_devices_are_never_ranks_of_one_job(tmp_path):
    found = run_ok(tmp_path, "def run(ctx):\n    pass\n", ranks=2, **on_npus(2, unlike="1"))
    placed = [(part["device"], len(part["ranks"])) for part in found["environment"]["parts"]]
    assert placed == [("npu", 1), ("cpu", 2)]
    assert "the first is the Ascend NPU" in omitted(found)["Small NPU"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks", "params"),
    [
        ("training", 1, {"variants": ["autocast"]}),
        ("data_parallel", 2, {"strategies": ["ddp"], "steps": 16}),
        ("profiler", 1, {}),
    ],
)
def test_steps_are_timed_under_torchs_defaults_and_checked_with_tf32_off(
    tmp_path, name, ranks, params
):
    (tmp_path / "net.py").write_text(NOTING_TF32)
    run_ok(tmp_path, name, ranks=ranks, params=params | {"model": ["net.py:build"]})
    seen = set((tmp_path / "seen").read_text().splitlines())
    assert "timed True" in seen and "timed False" not in seen
    assert "checked True" not in seen and ("checked False" in seen) == (name != "profiler")


def test_a_row_says_where_tf32_was_on(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "native_dtypes", lambda _: ["tf32"])
    in_use = devices.tf32_in_use
    monkeypatch.setattr(devices, "tf32_in_use", lambda _: in_use(CUDA))
    contexts = {
        "off": partial(devices.switches, tf32_matmul=False, tf32_conv=False),
        "convolutions": devices.torch_defaults,
        "products and convolutions": partial(devices.switches, tf32_matmul=True, tf32_conv=True),
    }
    ctx = Context(CPU, tmp_path, "smoke")
    ctx.measure({name: Variant(int, context=own) for name, own in contexts.items()})
    assert [row["tf32"] for row in rows(ctx.partial_record, "time")] == list(contexts)


def test_each_cudnn_setting_runs_forward_and_backward_on_a_thread_of_its_own(tmp_path):
    work, threads = catalog.load("resnet_small"), defaultdict(set)

    def note(*_):
        threads[torch.backends.cudnn.benchmark].add(threading.get_ident())

    work.module.register_forward_hook(lambda _, __, output: note(output.register_hook(note)))
    tuner = Tuner(Context(CPU, tmp_path, "smoke"), work)
    tuner.screen([Setting("cudnn_benchmark", (), {"cudnn_benchmark": True})])
    assert len(threads[True]) == 1 and not threads[True] & threads[False]


@pytest.mark.slow
def test_full_goes_on_to_every_device_and_keeps_what_fewer_ranks_measured(tmp_path):
    source = """
    from torchrig.core.errors import RigError
    from torchrig.features.parallel import ranks
    def run(ctx):
        if ctx.world_size == 5:
            raise RigError("12 heads do not divide by 5 ranks.")
        ctx.record("launch", ctx.world_size, ranks=1)
        ctx.table("Placement", [{"stages": ctx.world_size}])
        ctx.check("sum", 0, 0)
        for count in ranks.counts_to_measure(ctx):
            ctx.record("launch", ctx.world_size, ranks=count)
    """
    found = run_ok(tmp_path, source, ranks=2, preset="full", every_gpu=True, **on_npus(5))
    launches = [(row["labels"]["ranks"], row["value"]) for row in found["rows"]]
    assert launches == [(1, 2), (2, 2), (4, 4)]
    assert omitted(found)["5 ranks"].startswith("12 heads") and not found["findings"]
    assert [check["labels"] for check in found["checks"]] == [{}, {"ranks": 4}]
    assert found["tables"] == {
        "Placement": [{"stages": 2}],
        "Placement, on 4 ranks": [{"stages": 4}],
    }
    assert len(found["environment"]["parts"][0]["ranks"]) == 4
