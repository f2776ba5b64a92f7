"""Chooses the peak rate that a training step's MFU is a share of."""

from functools import cache

from torchrig.core.metrics import DATASHEET, STUDY
from torchrig.core.record import Row, doubt, warn
from torchrig.features.precision.peak import PeakRate, convolution_dtype, known_peak, measured_peak
from torchrig.features.training.variants import Step
from torchrig.hardware import devices
from torchrig.models.tensor_values import dtype_name
from torchrig.worker.context import Context


class MfuPeaks:
    """Each peak is recorded once, when a step first needs it."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self.of_dtype, self._measured = cache(self._record), cache(self._record_fastest_dtype)

    def of(self, step: Step) -> Row:
        """Return the stated or published peak for the step's dtype, or else the measured one."""
        return self.of_dtype(
            convolution_dtype(step.tuned.work, step.trainer.autocast, self.ctx.device)
        )

    def _record(self, dtype: str) -> Row:
        peak = known_peak(self.ctx, dtype) or self._in_float32(dtype)
        return peak.record(self.ctx, STUDY, dtype=dtype) if peak else self._measured()

    def _in_float32(self, dtype: str) -> PeakRate | None:
        """Return float32's peak for a dtype that the device lacks, since it runs on those units.

        A datasheet lists the dtypes that its GPU has, but a config may state only some of them.
        """
        peak = known_peak(self.ctx, "float32")
        is_native = dtype in devices.native_dtypes(self.ctx.device)
        return peak if peak and (peak.source == DATASHEET or not is_native) else None

    def _record_fastest_dtype(self) -> Row:
        device, dtypes = self.ctx.device, ["float32"]
        half = dtype_name(devices.autocast_dtype(device))
        if half in devices.native_dtypes(device):
            dtypes.append(half)
        peaks = [measured_peak(self.ctx, dtype) for dtype in dtypes]
        return max(peaks, key=lambda peak: peak.gflops).record(self.ctx, STUDY)


def mark_peak(mfu: Row, peak: Row) -> None:
    """Note in an MFU's row which peak it is over, and any doubt about that peak."""
    mfu["peak"] = peak["peak"]
    warn(mfu, doubt(peak))
