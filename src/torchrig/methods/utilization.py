"""The peak that MFU is a share of."""

from functools import cache

from torchrig import devices
from torchrig.methods.variants import Step
from torchrig.metrics import PEAK, STUDY
from torchrig.numerics import matmul
from torchrig.record import Row
from torchrig.timing import datasheets
from torchrig.worker.context import Context


class Peaks:
    """The datasheet's for the step's dtype, or else the fastest product that this device runs."""

    def __init__(self, ctx: Context) -> None:
        self.ctx, self.name = ctx, devices.describe(ctx.device)["name"]
        self._of_dtype, self._measured = cache(self._datasheet), cache(self._measure)

    def of(self, step: Step) -> Row:
        if datasheets.peak_gflops(self.name, "float32") is None:
            return self._measured()
        dtype = str(step.trainer.autocast or next(step.tuned.module.parameters()).dtype)
        dtype = dtype.removeprefix("torch.")
        convolves = any(p.ndim > 2 for p in step.tuned.module.parameters())
        if dtype == "float32" and convolves and "tf32" in devices.native_dtypes(self.ctx.device):
            dtype = "tf32"  # which cuDNN uses by default
        return self._of_dtype(dtype)

    def _datasheet(self, dtype: str) -> Row:
        """A dtype that the GPU lacks runs on its float32 units."""
        peak = datasheets.peak_gflops(self.name, dtype) or datasheets.peak_gflops(
            self.name, "float32"
        )
        assert peak is not None
        row = self.ctx.record(PEAK, peak, dtype=dtype, source="datasheet")
        row.pop("warnings", None)  # no neighbour disturbs a datasheet
        return row

    def _measure(self) -> Row:
        ctx, native = self.ctx, devices.native_dtypes(self.ctx.device)
        half = str(devices.autocast_dtype(ctx.device)).removeprefix("torch.")
        side = 1024 if ctx.device.type == "cpu" else 4096
        if ctx.preset == "smoke":
            side = 512
        dtypes = [dtype for dtype in ("float32", half) if dtype in native]
        shape = (side, side, side)
        timings = ctx.time(
            {each: matmul.Matmul(each, shape, ctx.device).variant() for each in dtypes}
        )
        fastest_s = min(min(samples) for samples in timings.samples.values())
        peak = matmul.flops(shape) / 1e9 / fastest_s
        return ctx.record(PEAK, peak, source=STUDY)
