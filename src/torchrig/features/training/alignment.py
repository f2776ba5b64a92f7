"""What aligned sizes are worth: in a GEMM, and in an MLP whose hidden layer is padded."""

import torch

from torchrig.checks.tensor_error import relative_error, tolerance
from torchrig.core.metrics import GFLOPS, Metric
from torchrig.core.record import Labels
from torchrig.features.precision import gemm
from torchrig.hardware import devices
from torchrig.models import architectures
from torchrig.models.padding import pad_hidden
from torchrig.models.tensor_values import dtype_name
from torchrig.models.training import Trainer
from torchrig.models.workload import classifier
from torchrig.worker.context import Context
from torchrig.worker.timing.engine import Variant

ALIGNED = 64
RATE_OVER_ALIGNED = Metric("rate_over_aligned", "x", "higher")


def measure_alignment(ctx: Context, about: int) -> None:
    base = -(-about // ALIGNED) * ALIGNED
    # Each width, by the power of two that divides it. The unaligned ones are narrower, since a
    # wider GEMM would need more tiles, which costs time of its own.
    widths = {ALIGNED: base, 16: base - 16, 8: base - 8, 1: base - 1}
    half = dtype_name(devices.autocast_dtype(ctx.device))
    for dtype in ("float32", half, "int8"):
        if dtype not in devices.native_dtypes(ctx.device):
            ctx.omit(f"alignment in {dtype}", "this device would only emulate it")
            continue
        gemms = _checked_gemms(ctx, dtype, widths)
        if ALIGNED not in gemms:
            continue
        timings, unit = ctx.time(gemms), gemm.rate_unit(dtype)
        for multiple in gemms:
            width = widths[multiple]
            labels: Labels = {"dtype": dtype, "width": width, "multiple_of": multiple}
            flops = gemm.flops((base, width, width))
            ctx.record_rate(GFLOPS, flops / 1e9, unit, timings, multiple, **labels)
            if multiple != ALIGNED:
                pairs = zip(timings.samples[ALIGNED], timings.samples[multiple], strict=True)
                rates = [(width / base) ** 2 * aligned / own for aligned, own in pairs]
                ctx.record(RATE_OVER_ALIGNED, samples=rates, **labels)


def _checked_gemms(ctx: Context, dtype: str, widths: dict[int, int]) -> dict[int, Variant]:
    gemms = {}
    for multiple, width in widths.items():
        try:
            matmul = gemm.Matmul(dtype, (widths[ALIGNED], width, width), ctx.device)
        except RuntimeError as failure:
            ctx.omit(f"{dtype} at width {width}", str(failure).splitlines()[0])
            continue
        if gemm.matches_float64(ctx, matmul, {"dtype": dtype, "width": width}):
            gemms[multiple] = matmul.variant()
    return gemms


def measure_padding(ctx: Context, hidden: int, batch: int) -> None:
    inputs = torch.randn(batch, 784)
    plain = classifier(architectures.mlp(hidden=hidden), inputs, 10)
    padded = plain.copy()
    pad_hidden(padded.module.fc1, padded.module.fc2)  # type: ignore[arg-type]
    wide = padded.module.get_parameter("fc1.bias").numel()
    if wide == hidden:
        ctx.omit("padding", f"a hidden width of {hidden} is already a multiple of 64")
        return
    expected, exact = plain.copy(dtype=torch.float64).forward(), padded.copy(dtype=torch.float64)
    allowed = tolerance(torch.float64)
    kept = ctx.check(
        "padding keeps the outputs", relative_error(exact.forward(), expected), allowed
    )
    with torch.no_grad():
        exact.module.get_parameter("fc1.bias")[hidden:] = 1
        exact.module.get_parameter("fc2.weight")[:, hidden:] = 1
    caught = ctx.check(
        "padded with ones", relative_error(exact.forward(), expected), allowed, control=True
    )
    if kept and caught:
        both = {f"hidden {hidden}": plain, f"padded to {wide}": padded}
        steps = {name: Trainer([w.copy(ctx.device)], ctx.device).step for name, w in both.items()}
        ctx.measure(steps, part="padding")
