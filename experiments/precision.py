"""Matmul speed and error in each precision, against the roofline.

Each product is checked against float64 before it is timed. One that would overrun the budget is
predicted from a smaller size and skipped: a prediction is never recorded as a result.
"""

from functools import partial
from typing import Any

import torch

from torchrig import Context, devices, machine
from torchrig.numerics import matmul
from torchrig.numerics.matmul import Matmul, Shape
from torchrig.params import Dtype, Positive, Size
from torchrig.timing import datasheets
from torchrig.worker.context import MIN_ROUNDS

PRESETS = {
    "smoke": {"sizes": [64, 128], "budget_s": 1.5},
    "quick": {"sizes": [256, 512, 1024], "budget_s": 30},
}
ALL_DTYPES: list[Dtype] = ["float64", "float32", "tf32", "float16", "bfloat16", "int8", "float8"]


def run(
    ctx: Context,
    *,
    sizes: list[Size] | None = None,
    shapes: list[tuple[Size, Size, Size]] | None = None,
    dtypes: list[Dtype] = ALL_DTYPES,
    budget_s: Positive = 60,
) -> None:
    """
    sizes: Sides of square products. The default is 512 to 2048, and on to 8192 on a GPU.
    shapes: Further products, each as [M, N, K] or MxNxK.
    dtypes: Those that the device lacks are shown as skipped.
    budget_s: Time for all the products together.
    """
    sizes = sizes or [512, 1024, 2048, *([] if ctx.device.type == "cpu" else [4096, 8192])]
    products = sorted({*((s, s, s) for s in sizes), *((m, n, k) for m, n, k in shapes or [])})
    usable = [dtype for dtype in dict.fromkeys(dtypes) if _is_supported(ctx, dtype)]
    hardware = devices.describe(ctx.device)
    native = hardware["native_dtypes"]
    ctx.table("Support", [{"dtype": dtype, "native": dtype in native} for dtype in usable])
    for shape in products:
        ctx.progress(f"matmul {_text(shape)}")
        _measure_shape(ctx, shape, usable, budget_s / len(products))
    if not ctx.found["rows"] and not ctx.found["checks"]:
        ctx.skip("No product can run: " + "; ".join(o["reason"] for o in ctx.found["omitted"][:3]))
    _relate_to_peak(ctx, hardware["name"])
    _measure_bandwidth(ctx, hardware["name"])


def _is_supported(ctx: Context, dtype: str) -> bool:
    reason = matmul.unsupported(dtype, ctx.device)
    try:
        if reason is None:
            Matmul(dtype, (64, 64, 64), ctx.device)
            return True
    except (RuntimeError, TypeError) as error:
        reason = f"torch cannot multiply it here: {str(error).splitlines()[0]}"
    ctx.omit(dtype, str(reason))
    return False


def _measure_shape(ctx: Context, shape: Shape, dtypes: list[str], budget_s: float) -> None:
    where = {"size": shape[0]} if len(set(shape)) == 1 else {"shape": _text(shape)}
    limit_s = budget_s / (MIN_ROUNDS[ctx.preset] + 2)
    cells, slow = {}, set()
    for dtype in dtypes:
        cell, predicted_s = _affordable(ctx, dtype, shape, limit_s)
        error = cell.kernel_error() if cell else 0
        if cell and ctx.check(
            "product matches float64", error, cell.tolerance, dtype=dtype, **where
        ):
            broken = cell.kernel_error(half_summed=True)
            ctx.check(
                "half the sum left out", broken, cell.tolerance, control=True, dtype=dtype, **where
            )
            cells[dtype] = cell
            slow |= {dtype} if predicted_s > limit_s / 20 and dtype != "float32" else set()
    # One slow dtype would leave the others only a few rounds. Each group has float32 to pair with.
    baseline = {"float32"} & cells.keys()
    for group in (cells.keys() - slow, slow):
        if not group:
            continue
        variants = {dtype: cells[dtype].variant() for dtype in dtypes if dtype in group | baseline}
        small = max(cells[dtype].bytes for dtype in variants) < 4 * devices.cache_bytes(ctx.device)
        timings = ctx.time(variants, budget_s / 3, cold=small and ctx.device.type != "cpu")
        for dtype in (dtype for dtype in dtypes if dtype in group):
            labels: dict[str, Any] = {"dtype": dtype, **where}
            cell, flops = cells[dtype], matmul.flops(shape)
            unit = "GOP/s" if dtype == "int8" else "GFLOP/s"
            ctx.record_time(timings, dtype, **labels)
            ctx.record_rate("gflops", flops / 1e9, unit, timings, dtype, **labels)
            ctx.record("relative_error", cell.error(), **labels)
            ctx.record("arithmetic_intensity", flops / cell.bytes, unit="FLOP/B", **labels)
            if baseline and dtype != "float32":
                ctx.record_ratio(timings, dtype, "float32", **labels, baseline="float32")


def _affordable(
    ctx: Context, dtype: str, shape: Shape, limit_s: float
) -> tuple[Matmul | None, float]:
    (m, n, k), what = shape, f"{dtype} at {_text(shape)}"
    needed = 32 * (m * k + k * n + m * n)  # a shape's dtypes are all in memory together
    if needed > (devices.free_bytes(ctx.device) or machine.memory_bytes()):
        ctx.omit(what, f"it would take about {needed / 2**30:,.0f} GiB of memory")
        return None, 0
    try:
        predicted_s, probe = matmul.predict_s(dtype, shape, ctx.device, limit_s)
        if predicted_s <= limit_s:
            cell = Matmul(dtype, shape, ctx.device)
            if cell.first_call_s <= 2 * limit_s or predicted_s < limit_s / 100:
                return cell, predicted_s
            predicted_s, probe = cell.first_call_s, shape  # it fell out of the cache
        reason = (
            f"one product would take about {predicted_s:.2g} s, going by {_text(probe)}, "
            f"and budget_s allows {limit_s:.2g} s"
        )
    except RuntimeError as error:  # the 8-bit kernels refuse some shapes
        reason = str(error).splitlines()[0]
    ctx.omit(what, reason)
    return None, 0


def _relate_to_peak(ctx: Context, device_name: str) -> None:
    rates = [row for row in ctx.found["rows"] if row["metric"] == "gflops"]
    for dtype in dict.fromkeys(row["labels"]["dtype"] for row in rates):
        own = [row for row in rates if row["labels"]["dtype"] == dtype]
        best, published = (
            max(row["value"] for row in own),
            datasheets.peak_gflops(device_name, dtype),
        )
        peak, source = (published, "datasheet") if published else (best, "best measured")
        ctx.record("peak", peak, unit=own[0]["unit"], dtype=dtype, source=source)
        for row in own:
            shares = [100 * rate / peak for rate in row["samples"]]
            ctx.record("percent_of_peak", samples=shares, unit="%", **row["labels"], source=source)
        if published:
            ctx.check("rate is at most the datasheet's", best / published, 1.0, dtype=dtype)


def _measure_bandwidth(ctx: Context, device_name: str) -> None:
    """Counts the bytes read and written, as STREAM does, in buffers far larger than the cache."""
    count = max(devices.cache_bytes(ctx.device), 2**25 if ctx.preset != "smoke" else 0)
    a, b = (torch.rand(count, device=ctx.device) for _ in range(2))
    out = torch.zeros_like(a)
    kernels: dict[str, tuple[int, Any]] = {
        "read": (1, a.sum),
        "copy": (2, partial(out.copy_, a)),
        "add": (3, partial(torch.add, a, b, out=out)),
    }
    timings = ctx.time({name: call for name, (_, call) in kernels.items()})
    rows = [
        ctx.record_rate("bandwidth", passes * a.nbytes / 1e9, "GB/s", timings, name, kernel=name)
        for name, (passes, _) in kernels.items()
    ]
    if published := datasheets.peak_gb_per_s(device_name):
        best = max(row["value"] for row in rows)
        ctx.record("peak_bandwidth", published, unit="GB/s", source="datasheet")
        ctx.check("bandwidth is at most the datasheet's", best / published, 1.0)


def _text(shape: Shape) -> str:
    return "x".join(map(str, shape))
