"""Measures a device's memory bandwidth, and sets it beside the datasheet's."""

from functools import partial
from typing import Any

import torch

from torchrig.core.metrics import Metric
from torchrig.core.record import set_warning
from torchrig.hardware import datasheets, devices
from torchrig.worker.context import Context

BANDWIDTH = Metric("bandwidth", "GB/s", "higher")
PEAK_BANDWIDTH = Metric("peak_bandwidth", "GB/s", "higher")
# A measured bandwidth may be this many times the datasheet's, because the cache can hold a quarter
# of a buffer. A timer that fails to wait for the device is off by far more.
_HEADROOM = 4 / 3


def needs_cold_cache(touched_bytes: int, device: torch.device) -> bool:
    """Whether a kernel's data could stay in an accelerator's cache between timed calls."""
    return device.type not in ("cpu", "xla") and touched_bytes < 4 * devices.cache_bytes(device)


def measure_bandwidth(ctx: Context, device_name: str) -> None:
    """Record the bandwidth of three kernels, on buffers far larger than the cache.

    As in STREAM, the bytes that are read and the bytes that are written both count.
    """
    # An element has four bytes, so each buffer is at least four times the size of the cache.
    count = max(devices.cache_bytes(ctx.device), 2**25 if ctx.preset != "smoke" else 0)
    a = torch.rand(count, device=ctx.device)
    b = torch.rand(count, device=ctx.device)
    out = torch.zeros_like(a)
    # For each kernel: the number of buffers that it reads or writes, and its call.
    kernels: dict[str, tuple[int, Any]] = {
        "read": (1, a.sum),
        "copy": (2, partial(out.copy_, a)),
        "add": (3, partial(torch.add, a, b, out=out)),
    }
    if ctx.device.type == "xla":
        del kernels["copy"]
        ctx.omit("the bandwidth of a copy", "XLA gives both tensors one buffer, and moves nothing")

    timings = ctx.time({name: call for name, (_, call) in kernels.items()})
    rows = [
        ctx.record_rate(BANDWIDTH, buffers * a.nbytes / 1e9, "GB/s", timings, name, kernel=name)
        for name, (buffers, _) in kernels.items()
    ]

    published = datasheets.peak_gb_per_s(device_name)
    if published:
        best = max(row["value"] for row in rows)
        peak_row = ctx.record(PEAK_BANDWIDTH, published, source="datasheet")
        set_warning(peak_row, None)  # it was not measured, so no warning about this run applies
        ctx.check("bandwidth is at most the datasheet's", best / published, _HEADROOM)
