"""One GEMM in one dtype: its operands, its error, and whether a device and a budget allow it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor

from torchrig.checks.tensor_error import exact, relative_error, tolerance
from torchrig.core.errors import first_line
from torchrig.core.flop_rules import Gemm
from torchrig.core.formatting import amount
from torchrig.core.metrics import Metric
from torchrig.core.record import Labels
from torchrig.hardware import devices, machine
from torchrig.torch_internals.lookup import MissingInTorch, private
from torchrig.worker.context import Context
from torchrig.worker.timing.device_clocks import device_clock
from torchrig.worker.timing.engine import Variant

INTENSITY = Metric("arithmetic_intensity", "FLOP/B")
Shape = tuple[int, int, int]  # M, N, K: an M x K matrix times a K x N one
_STORED = {"tf32": torch.float32, "int8": torch.int8, "float8": torch.float8_e4m3fn}
# These kernels are checked with the tolerance of another dtype, which rounds about as they do.
_ROUNDED_LIKE = {"tf32": torch.float16, "int8": torch.float64, "float8": torch.bfloat16}
# Only the result's last rows and columns are checked, this many of each. Computing all of it in
# float64 would take longer than the timing.
_CHECKED = 128


def flops(shape: Shape) -> int:
    return Gemm(1, *shape).flops


def shape_text(shape: Shape) -> str:
    return "x".join(map(str, shape))


def stored_as(dtype: str) -> torch.dtype:
    return _STORED.get(dtype) or getattr(torch, dtype)


def rate_unit(dtype: str) -> str:
    return "GOP/s" if dtype == "int8" else "GFLOP/s"


def unsupported(dtype: str, device: torch.device) -> str | None:
    """Return why `dtype` cannot run on `device`, as when torch would ignore its switch."""
    if dtype == "tf32" and dtype not in devices.native_dtypes(device):
        return "TF32 needs an NVIDIA GPU of compute capability 8.0 or later"
    if dtype in ("int8", "float8") and device.type == "xla":
        return "torch would run this matmul outside XLA"
    return None


class Matmul:
    """One GEMM on random operands, which has run once and is ready to be timed.

    Making one raises RuntimeError or TypeError where torch has no kernel for the dtype and shape.
    """

    def __init__(self, dtype: str, shape: Shape, device: torch.device) -> None:
        m, n, k = shape
        self.dtype = dtype
        stored = stored_as(dtype)
        self.tolerance = tolerance(_ROUNDED_LIKE.get(dtype, stored))

        # Random data: zeros draw less power, and run faster than any real workload.
        generator = torch.Generator().manual_seed(m + n + k)
        wide = torch.float64 if dtype == "float64" else torch.float32
        a = torch.randn(m, k, generator=generator, dtype=wide)
        b = torch.randn(k, n, generator=generator, dtype=wide)
        self._expected = exact(a[-_CHECKED:]) @ exact(b[:, -_CHECKED:])

        a, a_scale = _quantize(a, stored)
        b, b_scale = _quantize(b, stored)
        self._rounded_operands = exact(a[-_CHECKED:]), exact(b[:, -_CHECKED:])
        self._scale = a_scale * b_scale
        if stored.itemsize == 1:
            b = b.t().contiguous().t()  # the layout that the 8-bit kernels are written for
        self.call = _kernel(a.to(device), b.to(device))

        result, self.first_call_s = self._time_first_call(device)
        self._result = exact(result[max(0, m - _CHECKED) :, max(0, n - _CHECKED) :])
        self.bytes = a.nbytes + b.nbytes + result.nbytes

    def _time_first_call(self, device: torch.device) -> tuple[Tensor, float]:
        """Return the product, and the seconds that it took without any compilation."""
        results: list[Tensor] = []
        clock = device_clock(device)
        with self.switches():
            seconds = clock.time(lambda: results.append(self.call()), 1)
        return results[0], seconds - clock.observed().compile_s

    def switches(self) -> AbstractContextManager[None]:
        return devices.switches(tf32_matmul=self.dtype == "tf32")

    def variant(self) -> Variant:
        return Variant(self.call, context=self.switches)

    def error(self) -> float:
        """Return the error that a user of this dtype gets, with the rounding of the operands."""
        return relative_error(self._result * self._scale, self._expected)

    def kernel_error(self, *, half_summed: bool = False) -> float:
        """Return the error against the float64 product of the rounded operands.

        It shows whether the timed call is this GEMM. `half_summed` takes every other term out of
        the result, for a control.
        """
        a, b = self._rounded_operands
        result = self._result
        if half_summed:
            result = result - a[:, ::2] @ b[::2]
        return relative_error(result, a @ b)


def predict_s(
    dtype: str, shape: Shape, device: torch.device, limit_s: float
) -> tuple[float, Shape]:
    """Predict one GEMM's seconds from a smaller one. Return them, and the shape that was timed.

    `limit_s` is the most that the GEMM may take. The probe grows until it can settle that.
    """
    clock = device_clock(device)
    side = 64
    while True:
        m, n, k = (min(length, side) for length in shape)
        probe = Matmul(dtype, (m, n, k), device)
        with probe.switches():
            took_s = min(clock.time(probe.call, 1) for _ in range(2))
        predicted_s = took_s * flops(shape) / flops((m, n, k))
        # A short probe is mostly overhead, and so predicts too much. Its prediction is accepted
        # only if even that is far under the limit.
        is_long_enough = took_s > 0.005
        is_far_under_limit = predicted_s < limit_s / 100
        if (m, n, k) == shape or is_long_enough or is_far_under_limit:
            return predicted_s, (m, n, k)
        side *= 2


def _quantize(tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, float]:
    """Cast a tensor, and return it with its scale. An 8-bit one is scaled to fill its range."""
    if dtype.itemsize > 1:
        return tensor.to(dtype), 1.0
    largest = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    scale = float(tensor.abs().max()) / largest
    scaled = tensor / scale
    if dtype == torch.int8:
        scaled = scaled.round()
    return scaled.to(dtype), scale


def _kernel(a: Tensor, b: Tensor) -> Callable[[], Tensor]:
    if a.dtype == torch.int8:
        return partial(private("torch._int_mm", "An int8 matmul"), a, b)
    if a.dtype == torch.float8_e4m3fn:
        one = torch.ones((), device=a.device)
        scaled_mm = private("torch._scaled_mm", "A float8 matmul")
        return partial(scaled_mm, a, b, one, one, out_dtype=torch.bfloat16)
    return partial(torch.mm, a, b, out=a.new_empty(len(a), b.shape[1]))


def is_supported(ctx: Context, dtype: str) -> bool:
    """Whether a small GEMM in `dtype` runs here. If not, the record gets the reason."""
    reason = unsupported(dtype, ctx.device)
    try:
        if reason is None:
            Matmul(dtype, (64, 64, 64), ctx.device)
            return True
    except (RuntimeError, TypeError, MissingInTorch) as error:
        reason = f"torch cannot multiply it here: {first_line(error)}"
    ctx.omit(dtype, str(reason))
    return False


def missing_memory(dtype: str, shape: Shape, free_on_device: int | None) -> int | None:
    """Return the bytes that the GEMM needs, if that is more than is free."""
    m, n, k = shape
    elements = m * k + k * n + m * n
    # The operands are drawn on the host, and on a CPU those of every dtype stay there.
    on_host = 32 * elements
    if on_host > machine.memory_bytes():
        return on_host
    # `free_on_device` already allows for the GEMMs of earlier dtypes. Twice this GEMM's size allows
    # for workspaces.
    on_device = 2 * max(2, stored_as(dtype).itemsize) * elements
    return on_device if free_on_device is not None and on_device > free_on_device else None


def affordable(
    ctx: Context, dtype: str, shape: Shape, limit_s: float
) -> tuple[Matmul | None, float]:
    """Return the GEMM and its predicted seconds.

    If it needs too much time or memory, return (None, 0), and give the record the reason.
    """
    what = f"{dtype} at {shape_text(shape)}"
    needed_bytes = missing_memory(dtype, shape, devices.free_bytes(ctx.device))
    if needed_bytes:
        ctx.omit(what, f"it would take about {amount(needed_bytes, 'B')} of memory")
        return None, 0

    try:
        predicted_s, timed_shape = predict_s(dtype, shape, ctx.device, limit_s)
        if predicted_s <= limit_s:
            matmul = Matmul(dtype, shape, ctx.device)
            is_first_call_in_time = matmul.first_call_s <= 2 * limit_s
            is_far_under_limit = predicted_s < limit_s / 100
            if is_first_call_in_time or is_far_under_limit:
                return matmul, predicted_s
            # The probe was too fast, since it fitted in the cache and this GEMM does not.
            predicted_s = matmul.first_call_s
            timed_shape = shape
        reason = (
            f"one GEMM would take about {predicted_s:.2g} s, going by {shape_text(timed_shape)}, "
            f"and budget_s allows {limit_s:.2g} s"
        )
    except RuntimeError as error:  # the 8-bit kernels refuse some shapes
        reason = first_line(error)
    ctx.omit(what, reason)
    return None, 0


def matches_float64(ctx: Context, matmul: Matmul, labels: Labels) -> bool:
    """Whether the GEMM passes its check, and that check catches its control."""
    allowed = matmul.tolerance
    if not ctx.check("product matches float64", matmul.kernel_error(), allowed, **labels):
        return False
    broken = matmul.kernel_error(half_summed=True)
    return ctx.check("half the sum left out", broken, allowed, control=True, **labels)
