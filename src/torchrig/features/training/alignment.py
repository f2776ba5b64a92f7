"""What aligned sizes are worth: in a GEMM, and in an MLP whose hidden layer is padded."""

import math

import torch

from torchrig.checks.tensor_error import relative_error, tolerance
from torchrig.core.errors import first_line
from torchrig.core.metrics import GFLOPS, Metric
from torchrig.core.record import Labels
from torchrig.features.precision import gemm
from torchrig.features.precision.peak import offer_as_peak
from torchrig.hardware import devices
from torchrig.models import architectures
from torchrig.models.padding import pad_hidden
from torchrig.models.tensor_values import dtype_name
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload, classifier
from torchrig.worker.context import Context
from torchrig.worker.timing.engine import Variant

ALIGNED = 64
RATE_OVER_ALIGNED = Metric("rate_over_aligned", "x", "higher")


def measure_alignment(ctx: Context, rough_width: int) -> None:
    """Time GEMMs whose widths are multiples of 64, 16, 8 and 1, in each dtype that is native."""
    aligned_width = ALIGNED * math.ceil(rough_width / ALIGNED)
    # `widths` maps 64, 16, 8 and 1 to a width that is a multiple of that number. The unaligned
    # widths are narrower, since a wider GEMM would need more tiles, which costs time of its own.
    widths = {ALIGNED: aligned_width}
    for multiple in (16, 8, 1):
        widths[multiple] = aligned_width - multiple

    half = dtype_name(devices.autocast_dtype(ctx.device))
    for dtype in ("float32", half, "int8"):
        if dtype in devices.native_dtypes(ctx.device):
            _measure_widths(ctx, dtype, widths)
        else:
            ctx.omit(f"alignment in {dtype}", "this device would only emulate it")


def _measure_widths(ctx: Context, dtype: str, widths: dict[int, int]) -> None:
    gemms = _checked_gemms(ctx, dtype, widths)
    if ALIGNED not in gemms:
        return
    timings = ctx.time(gemms)

    for multiple in gemms:
        width = widths[multiple]
        labels: Labels = {"dtype": dtype, "width": width, "multiple_of": multiple}
        flops = gemm.flops((widths[ALIGNED], width, width))
        unit = gemm.rate_unit(dtype)
        rate = ctx.record_rate(GFLOPS, flops / 1e9, unit, timings, multiple, **labels)
        offer_as_peak(rate, dtype)
        if multiple != ALIGNED:
            relative_work = (width / widths[ALIGNED]) ** 2
            pairs = zip(timings.samples[ALIGNED], timings.samples[multiple], strict=True)
            rates = [relative_work * aligned_s / unaligned_s for aligned_s, unaligned_s in pairs]
            ctx.record(RATE_OVER_ALIGNED, samples=rates, **labels)


def _checked_gemms(ctx: Context, dtype: str, widths: dict[int, int]) -> dict[int, Variant]:
    """Return the GEMMs that run here and match float64, under the same keys as `widths`."""
    gemms = {}
    for multiple, width in widths.items():
        try:
            matmul = gemm.Matmul(dtype, (widths[ALIGNED], width, width), ctx.device)
        except RuntimeError as failure:
            ctx.omit(f"{dtype} at width {width}", first_line(failure))
            continue
        if gemm.matches_float64(ctx, matmul, {"dtype": dtype, "width": width}):
            gemms[multiple] = matmul.variant()
    return gemms


def measure_padding(ctx: Context, hidden: int, batch: int) -> None:
    """Time an MLP's training step against the same with its hidden layer padded with zeros."""
    inputs = torch.randn(batch, 784)  # flattened MNIST images, which have 10 classes
    plain = classifier(architectures.mlp(hidden=hidden), inputs, 10)
    padded = plain.copy()
    pad_hidden(padded.module.fc1, padded.module.fc2)  # type: ignore[arg-type]
    padded_width = padded.module.get_parameter("fc1.bias").numel()
    if padded_width == hidden:
        ctx.omit("padding", f"a hidden width of {hidden} is already a multiple of 64")
        return
    if not _check_padding(ctx, plain, padded, hidden):
        return

    works = {f"hidden {hidden}": plain, f"padded to {padded_width}": padded}
    steps = {
        name: Trainer([work.copy(ctx.device)], ctx.device).step for name, work in works.items()
    }
    ctx.measure(steps, part="padding")


def _check_padding(ctx: Context, plain: Workload, padded: Workload, hidden: int) -> bool:
    """Check in float64 that padding keeps the outputs, and that padding with ones would not."""
    expected = plain.copy(dtype=torch.float64).forward()
    padded = padded.copy(dtype=torch.float64)
    allowed = tolerance(torch.float64)
    error = relative_error(padded.forward(), expected)
    matches = ctx.check("padding keeps the outputs", error, allowed)

    with torch.no_grad():
        padded.module.get_parameter("fc1.bias")[hidden:] = 1
        padded.module.get_parameter("fc2.weight")[:, hidden:] = 1
    control_error = relative_error(padded.forward(), expected)
    caught = ctx.check("padded with ones", control_error, allowed, control=True)
    return matches and caught
