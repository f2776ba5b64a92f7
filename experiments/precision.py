"""Matmul speed and error in each precision, against the roofline.

Each GEMM is checked against float64 before it is timed. One that would overrun the budget is
predicted from a smaller size and skipped: a prediction is never recorded as a result.
"""

from torchrig import Context
from torchrig.core.metrics import GFLOPS, RELATIVE_ERROR
from torchrig.core.record import Labels
from torchrig.features.precision import bandwidth, gemm
from torchrig.features.precision.gemm import INTENSITY, Shape, shape_text
from torchrig.features.precision.peak import record_percent_of_peak
from torchrig.hardware import devices
from torchrig.params import Dtype, Positive, Size
from torchrig.worker.context import MIN_ROUNDS

EXPECTED_S = {"smoke": 6, "quick": 25}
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
    sizes: Sides of square GEMMs. The default is 512 to 2048, and on to 8192 on a GPU.
    shapes: Further GEMMs, each as [M, N, K] or MxNxK.
    dtypes: Those that the device lacks are shown as skipped.
    budget_s: Time for all the GEMMs together.
    """
    if not sizes:
        sizes = (
            [512, 1024, 2048] if devices.runs_on_cpu(ctx.device) else [512, 1024, 2048, 4096, 8192]
        )
    every_shape = sorted({*((s, s, s) for s in sizes), *((m, n, k) for m, n, k in shapes or [])})
    usable = [dtype for dtype in dict.fromkeys(dtypes) if gemm.is_supported(ctx, dtype)]
    hardware = devices.describe(ctx.device)
    native = hardware["native_dtypes"]
    ctx.table("Support", [{"dtype": dtype, "native": dtype in native} for dtype in usable])
    for shape in every_shape:
        ctx.progress(f"matmul {shape_text(shape)}")
        _measure_shape(ctx, shape, usable, budget_s / len(every_shape))
    if not ctx.found["rows"] and not ctx.found["checks"]:
        ctx.skip("No GEMM can run: " + "; ".join(o["reason"] for o in ctx.found["omitted"][:3]))
    record_percent_of_peak(ctx, hardware["name"])
    bandwidth.measure_bandwidth(ctx, hardware["name"])


def _measure_shape(ctx: Context, shape: Shape, dtypes: list[str], budget_s: float) -> None:
    where: Labels = {"size": shape[0]} if len(set(shape)) == 1 else {"shape": shape_text(shape)}
    limit_s = budget_s / (MIN_ROUNDS[ctx.preset] + 2)
    fast, slow = {}, {}
    for dtype in dtypes:
        matmul, predicted_s = gemm.affordable(ctx, dtype, shape, limit_s)
        if matmul is None or not gemm.matches_float64(ctx, matmul, {"dtype": dtype} | where):
            continue
        if predicted_s > limit_s / 20 and dtype != "float32":
            slow[dtype] = matmul
        else:
            fast[dtype] = matmul
    # One slow dtype would leave the others only a few rounds. Each group has float32 to pair with.
    baseline = {"float32": fast["float32"]} if "float32" in fast else {}
    can_be_cold = ctx.device.type not in ("cpu", "xla")
    for group in filter(None, (fast, slow)):
        timed = group | baseline
        small = max(each.bytes for each in timed.values()) < 4 * devices.cache_bytes(ctx.device)
        variants = {dtype: matmul.variant() for dtype, matmul in timed.items()}
        timings = ctx.time(variants, budget_s / 5, cold=small and can_be_cold)
        for dtype, matmul in group.items():
            labels: Labels = {"dtype": dtype} | where
            flops = gemm.flops(shape)
            ctx.record_time(timings, dtype, **labels)
            ctx.record_rate(GFLOPS, flops / 1e9, gemm.rate_unit(dtype), timings, dtype, **labels)
            ctx.record(RELATIVE_ERROR, matmul.error(), **labels)
            ctx.record(INTENSITY, flops / matmul.bytes, **labels)
            if baseline and dtype != "float32":
                ctx.record_ratio(timings, dtype, "float32", **labels, baseline="float32")
