"""Chooses the peak that a step's MFU is a share of, and marks an MFU that is doubtful.

A peak is a device's highest FLOP/s. It is stated in the config, published in a datasheet, or
measured.
"""

from torchrig.core.flop_rules import SKIPPABLE_SHARES
from torchrig.core.metrics import DATASHEET, STUDY
from torchrig.core.record import Row
from torchrig.features.precision.peak import (
    PeakRate,
    convolution_dtype,
    known_peak,
    mark_share,
    measured_peak,
)
from torchrig.features.profiler.uncounted import uncounted_shares, warn_of_uncounted
from torchrig.features.training.variants import Step
from torchrig.hardware import devices
from torchrig.models.flop_counter import FlopCount
from torchrig.models.tensor_values import dtype_name
from torchrig.worker.context import Context


class MfuPeaks:
    """Records each peak once, when a step first needs it.

    All steps whose dtype has no stated or published peak get the same measured one, that of the
    device's fastest dtype, so their MFUs can be compared.
    """

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self._by_dtype: dict[str, Row] = {}
        self._measured: Row | None = None

    def of(self, step: Step) -> Row:
        """Return the row of the peak that this step's MFU is a share of."""
        dtype = convolution_dtype(step.tuned.work, step.trainer.autocast, self.ctx.device)
        return self.of_dtype(dtype)

    def of_dtype(self, dtype: str) -> Row:
        """Return the row of the stated or published peak for `dtype`, or else the measured one."""
        if dtype not in self._by_dtype:
            peak = known_peak(self.ctx, dtype) or self._float32_stand_in(dtype)
            if peak:
                self._by_dtype[dtype] = peak.record(self.ctx, STUDY, dtype=dtype)
            else:
                self._by_dtype[dtype] = self._fastest_measured()
        return self._by_dtype[dtype]

    def _float32_stand_in(self, dtype: str) -> PeakRate | None:
        """Return float32's peak for a dtype that the device lacks, since it runs on those units.

        A datasheet lists every dtype that its GPU has, so a dtype without a peak there is lacking.
        A config may state only some peaks, so beside a stated one the device itself is asked.
        """
        peak = known_peak(self.ctx, "float32")
        is_native = dtype in devices.native_dtypes(self.ctx.device)
        if peak and (peak.source == DATASHEET or not is_native):
            return peak
        return None

    def _fastest_measured(self) -> Row:
        if self._measured is None:
            dtypes = ["float32"]
            half = dtype_name(devices.autocast_dtype(self.ctx.device))
            if half in devices.native_dtypes(self.ctx.device):
                dtypes.append(half)
            peaks = [measured_peak(self.ctx, dtype) for dtype in dtypes]
            self._measured = max(peaks, key=lambda peak: peak.gflops).record(self.ctx, STUDY)
        return self._measured


def mark_peak(mfu: Row, peak: Row, count: FlopCount | None = None) -> None:
    """Note in an MFU's row which peak it is over, and any doubt about that peak.

    Kernels skip some FLOPs that MFU counts, so a healthy MFU can exceed 100%. `count` tells how
    many. Without it, the step is taken to be all causal attention, of which half can be skipped.
    """
    mfu["peak"] = peak["peak"]
    skippable_share = SKIPPABLE_SHARES["attention"]
    if count and count.model:
        skippable_share = count.skippable / count.model
    mark_share(mfu, peak, skippable_share)


def warn_of_undercount(ctx: Context, step: Step, step_s: float, flop_rows: list[Row]) -> None:
    """Mark a model's FLOP rows if operators with no FLOP rule take much of its step's time."""
    with step.tuned.switches():
        shares = uncounted_shares(step.trainer.step, step_s, step.count, ctx.device)
    warn_of_uncounted(ctx, step.labels["model"], shares, flop_rows)
