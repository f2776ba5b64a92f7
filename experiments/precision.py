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
from torchrig.worker.timing.engine import Timings

EXPECTED_S = {"smoke": 6, "quick": 25}
PRESETS = {
    "smoke": {"sizes": [64, 128], "budget_s": 1.5},
    "quick": {"sizes": [256, 512, 1024], "budget_s": 30},
}
CPU_SIZES = [512, 1024, 2048]
ACCELERATOR_SIZES = [*CPU_SIZES, 4096, 8192]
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
        sizes = CPU_SIZES if devices.runs_on_cpu(ctx.device) else ACCELERATOR_SIZES
    square_shapes = {(side, side, side) for side in sizes}
    other_shapes = {(m, n, k) for m, n, k in shapes or []}
    all_shapes = sorted(square_shapes | other_shapes)

    usable = [dtype for dtype in dict.fromkeys(dtypes) if gemm.is_supported(ctx, dtype)]
    hardware = devices.describe(ctx.device)
    native = hardware["native_dtypes"]
    ctx.table("Support", [{"dtype": dtype, "native": dtype in native} for dtype in usable])

    for shape in all_shapes:
        ctx.progress(f"matmul {shape_text(shape)}")
        with ctx.failures.out_of_memory(f"matmul {shape_text(shape)}"):
            _measure_shape(ctx, shape, usable, budget_s / len(all_shapes))
    if not ctx.partial_record["rows"] and not ctx.partial_record["checks"]:
        reasons = [omission["reason"] for omission in ctx.partial_record["omitted"][:3]]
        ctx.skip("No GEMM can run: " + "; ".join(reasons))

    record_percent_of_peak(ctx, hardware["name"])
    with ctx.failures.out_of_memory("bandwidth"):
        bandwidth.measure_bandwidth(ctx, hardware["name"])


def _measure_shape(ctx: Context, shape: Shape, dtypes: list[str], budget_s: float) -> None:
    """Check one shape in each dtype, and time the dtypes that pass against float32."""
    limit_s = budget_s / (MIN_ROUNDS[ctx.preset] + 2)  # the longest that one GEMM may take
    fast: dict[str, gemm.Matmul] = {}
    slow: dict[str, gemm.Matmul] = {}
    for dtype in dtypes:
        matmul, predicted_s = gemm.affordable(ctx, dtype, shape, limit_s)
        if matmul is None or not gemm.matches_float64(ctx, matmul, _labels(dtype, shape)):
            continue
        is_slow = predicted_s > limit_s / 20
        if is_slow and dtype != "float32":  # float32 is the baseline, and is taken from `fast`
            slow[dtype] = matmul
        else:
            fast[dtype] = matmul

    # The slow dtypes are timed apart, since one would leave the others only a few rounds. float32
    # is timed in both groups, so that every dtype has a paired ratio to it.
    baseline = {"float32": fast["float32"]} if "float32" in fast else {}
    for group in (fast, slow):
        if not group:
            continue
        timed = group | baseline
        largest_bytes = max(matmul.bytes for matmul in timed.values())
        variants = {dtype: matmul.variant() for dtype, matmul in timed.items()}
        is_cold = bandwidth.needs_cold_cache(largest_bytes, ctx.device)
        timings = ctx.time(variants, budget_s / 5, cold=is_cold)
        for matmul in group.values():
            _record_gemm(ctx, timings, matmul, shape)


def _record_gemm(ctx: Context, timings: Timings, matmul: gemm.Matmul, shape: Shape) -> None:
    dtype = matmul.dtype
    labels = _labels(dtype, shape)
    flops = gemm.flops(shape)
    ctx.record_time(timings, dtype, **labels)
    ctx.record_rate(GFLOPS, flops / 1e9, gemm.rate_unit(dtype), timings, dtype, **labels)
    ctx.record(RELATIVE_ERROR, matmul.error(), **labels)
    ctx.record(INTENSITY, flops / matmul.bytes, **labels)
    if dtype != "float32" and "float32" in timings.samples:
        ctx.record_ratio(timings, dtype, "float32", **labels, baseline="float32")


def _labels(dtype: str, shape: Shape) -> Labels:
    m, n, k = shape
    if m == n == k:
        return {"dtype": dtype, "size": m}
    return {"dtype": dtype, "shape": shape_text(shape)}
