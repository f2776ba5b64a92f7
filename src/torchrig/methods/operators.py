"""What a trace says of operators and modules, against the rate that this rank can reach."""

from typing import Any

from torchrig.metrics import FLOPS_PER_STEP, GFLOPS, PEAK, PERCENT_OF_PEAK
from torchrig.models import profiling
from torchrig.numerics import matmul
from torchrig.record import Row, doubt, warn
from torchrig.worker.context import Context

LONGEST_PRODUCT_S = 0.2


def measure_peak(ctx: Context, dtype: str) -> Row:
    """The best rate of a large square product, with this rank's share of the machine."""
    side = 1024 if ctx.device.type == "cpu" else 4096
    if ctx.preset == "smoke":
        side = 128
    while side > 128:
        predicted_s, _ = matmul.predict_s(dtype, (side,) * 3, ctx.device, LONGEST_PRODUCT_S)
        if max(ctx.gather(predicted_s)) <= LONGEST_PRODUCT_S:
            break
        side //= 2
    shape = (side, side, side)
    timings = ctx.time({dtype: matmul.Matmul(dtype, shape, ctx.device).variant()})
    peak = matmul.flops(shape) / 1e9 / min(timings.samples[dtype])
    return ctx.record(PEAK, peak, dtype=dtype, size=side, source="fastest sample")


def record_events(
    ctx: Context, events: profiling.Events, peak: Row, labels: dict[str, Any]
) -> None:
    clock = ctx.device.type if events.on_device else "cpu"
    operators = events.by_operator()
    total_s = sum(row["self_s"] for row in operators)
    rows = [labels | {"on": clock} | row | {"share": row["self_s"] / total_s} for row in operators]
    ctx.table("Operators", rows)
    ctx.table("Modules", [labels | row for row in events.by_module()])
    if clock != ctx.device.type:
        ctx.omit(
            "achieved FLOP/s", f"the profiler gives no times on {ctx.device.type}, only launches"
        )
        return
    for kind, steps in events.work().items():
        ctx.record(FLOPS_PER_STEP, steps[0][0], **labels, operators=kind)
        if rates := [flops / seconds / 1e9 for flops, seconds in steps if seconds > 0]:
            ctx.record(GFLOPS, samples=rates, **labels, operators=kind)
            shares = [100 * rate / peak["value"] for rate in rates]
            share = ctx.record(PERCENT_OF_PEAK, samples=shares, **labels, operators=kind)
            warn(share, doubt(peak))
