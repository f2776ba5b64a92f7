"""Which peak a rate is set against: the config's, the datasheet's or a measured one."""

from types import SimpleNamespace

import pytest
import torch

from torchrig import Context
from torchrig.features.precision.peak import PeakRate, peak_rate
from torchrig.features.training import mfu
from torchrig.hardware import datasheets, devices

CPU = torch.device("cpu")
PRO_6000 = "NVIDIA RTX PRO 6000 Blackwell"


@pytest.mark.parametrize(
    ("gpu", "units", "ghz", "single_per_clock", "half_per_clock"),
    [
        ("NVIDIA GeForce RTX 5090", 170, 2.407, 256, 512),
        (f"{PRO_6000} Workstation Edition", 188, 2.617, 256, 1024),
        (f"{PRO_6000} Max-Q Workstation Edition", 188, 2.28, 256, 1024),
        ("AMD Instinct MI300X", 304, 2.1, 256, 2048),
    ],
)
def test_a_datasheet_agrees_with_units_times_clock(
    gpu, units, ghz, single_per_clock, half_per_clock
):
    for dtype, per_clock in {"float32": single_per_clock, "bfloat16": half_per_clock}.items():
        assert datasheets.peak_gflops(gpu, dtype) == pytest.approx(
            units * ghz * per_clock, rel=1e-3
        )


@pytest.mark.parametrize(
    ("gpu", "gpus", "sparse_pflops", "float32_tflops"),
    [("NVIDIA B200", 8, 36, 600), ("NVIDIA GB200", 72, 360, 5760)],
)
def test_a_datasheet_is_one_gpus_dense_share_of_its_system(
    gpu, gpus, sparse_pflops, float32_tflops
):
    assert datasheets.peak_gflops(gpu, "bfloat16") == 1e6 * sparse_pflops / 2 / gpus
    assert datasheets.peak_gflops(gpu, "float32") == 1e3 * float32_tflops / gpus


@pytest.mark.parametrize(("units", "gflops"), [(304, 1307.4e3), (38, None)])
def test_a_partition_of_a_gpu_does_not_get_the_whole_ones_datasheet(monkeypatch, units, gflops):
    properties = SimpleNamespace(
        name="AMD Instinct MI300X", gcnArchName="gfx942:xnack-", multi_processor_count=units
    )
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    name = devices.describe(torch.device("cuda", 0))["name"]
    assert datasheets.peak_gflops(name, "bfloat16") == gflops


@pytest.mark.parametrize(
    ("gpu", "stated", "autocast", "gflops", "said"),
    [
        ("NVIDIA B200", {}, torch.bfloat16, 2250e3, "datasheet bfloat16"),
        ("NVIDIA B200", {"bfloat16": 2000}, torch.bfloat16, 2000e3, "stated bfloat16"),
        ("NVIDIA B200", {"bfloat16": 2000}, None, 75e3, "datasheet float32"),
        ("Tesla T4", {}, torch.bfloat16, 8.1e3, "datasheet float32"),
        ("New GPU", {"float32": 5}, None, 5e3, "stated float32"),
        ("New GPU", {"float32": 5}, torch.bfloat16, 9, "measured bfloat16"),
        ("New GPU", {"bfloat16": 5}, None, 9, "measured bfloat16"),
    ],
)
def test_an_mfu_says_which_peak_it_is_over(
    monkeypatch, tmp_path, gpu, stated, autocast, gflops, said
):
    rates = {"float32": 3, "bfloat16": 9}
    monkeypatch.setattr(devices, "describe", lambda _: {"name": gpu})
    monkeypatch.setattr(devices, "native_dtypes", lambda _: list(rates))
    monkeypatch.setattr(
        mfu, "measured_peak", lambda _, dtype: PeakRate(rates[dtype], "measured", dtype)
    )
    ctx, work = (
        Context(CPU, tmp_path, peak_tflops=stated),
        SimpleNamespace(dtype=torch.float32, convolves=False),
    )
    step = SimpleNamespace(
        tuned=SimpleNamespace(work=work), trainer=SimpleNamespace(autocast=autocast)
    )
    peak, share = mfu.MfuPeaks(ctx).of(step), ctx.record("mfu", 40, "%")
    mfu.mark_peak(share, peak)
    assert (peak["value"], share["peak"]) == (gflops, said)


def test_a_stated_peak_holds_even_below_what_was_reached(tmp_path):
    ctx = Context(CPU, tmp_path, peak_tflops={"float32": 0.001})
    row = peak_rate(ctx, "float32", reached_gflops=50).record(ctx, "best measured")
    assert (row["value"], row["labels"]) == (1, {"source": "stated"})
