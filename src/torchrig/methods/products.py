"""Which matrix products a device can run, and which of them a budget can pay for."""

from torchrig import devices, machine
from torchrig.numerics import matmul
from torchrig.numerics.matmul import Matmul, Shape, shape_text
from torchrig.worker.context import Context


def is_supported(ctx: Context, dtype: str) -> bool:
    reason = matmul.unsupported(dtype, ctx.device)
    try:
        if reason is None:
            Matmul(dtype, (64, 64, 64), ctx.device)
            return True
    except (RuntimeError, TypeError) as error:
        reason = f"torch cannot multiply it here: {str(error).splitlines()[0]}"
    ctx.omit(dtype, str(reason))
    return False


def affordable(
    ctx: Context, dtype: str, shape: Shape, limit_s: float
) -> tuple[Matmul | None, float]:
    """The product and its predicted seconds, unless it would take too long or too much memory."""
    (m, n, k), what = shape, f"{dtype} at {shape_text(shape)}"
    needed = 32 * (m * k + k * n + m * n)  # a shape's dtypes are all in memory together
    if needed > (devices.free_bytes(ctx.device) or machine.memory_bytes()):
        ctx.omit(what, f"it would take about {needed / 2**30:,.0f} GiB of memory")
        return None, 0
    try:
        predicted_s, probe = matmul.predict_s(dtype, shape, ctx.device, limit_s)
        if predicted_s <= limit_s:
            product = Matmul(dtype, shape, ctx.device)
            if product.first_call_s <= 2 * limit_s or predicted_s < limit_s / 100:
                return product, predicted_s
            predicted_s, probe = product.first_call_s, shape  # it fell out of the cache
        reason = (
            f"one product would take about {predicted_s:.2g} s, going by {shape_text(probe)}, "
            f"and budget_s allows {limit_s:.2g} s"
        )
    except RuntimeError as error:  # the 8-bit kernels refuse some shapes
        reason = str(error).splitlines()[0]
    ctx.omit(what, reason)
    return None, 0
