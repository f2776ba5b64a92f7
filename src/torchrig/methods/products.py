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


def missing_memory(dtype: str, shape: Shape, free_on_device: int | None) -> int | None:
    """The bytes that the product needs, if it cannot have them."""
    m, n, k = shape
    elements = m * k + k * n + m * n
    on_host = 32 * elements  # its operands are drawn there, and on a CPU all dtypes stay there
    if on_host > machine.memory_bytes():
        return on_host
    # What is free already leaves out the earlier dtypes. Twice the size allows for workspaces.
    on_device = 2 * max(2, matmul.stored_as(dtype).itemsize) * elements
    return on_device if free_on_device is not None and on_device > free_on_device else None


def affordable(
    ctx: Context, dtype: str, shape: Shape, limit_s: float
) -> tuple[Matmul | None, float]:
    """The product and its predicted seconds, unless it would take too long or too much memory."""
    what = f"{dtype} at {shape_text(shape)}"
    if needed := missing_memory(dtype, shape, devices.free_bytes(ctx.device)):
        ctx.omit(what, f"it would take about {needed / 2**30:,.1f} GiB of memory")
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
