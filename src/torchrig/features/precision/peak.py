"""The rule for a device's peak rate, which MFU and every percent of peak are a share of.

The peak for a dtype is the rate that the config states, or else the datasheet's, or else a measured
one. A job measures a peak of its own, and `study_peak.py` gives all of a study's jobs the best one.
A "share" is a row that gives a rate as a percentage of a peak, such as an MFU.
"""

from dataclasses import dataclass
from typing import Any

import torch

from torchrig.core.metrics import DATASHEET, GFLOPS, MEASURED, PEAK, PERCENT_OF_PEAK, STATED
from torchrig.core.record import Row, doubt, set_warning, warn
from torchrig.features.precision import gemm
from torchrig.hardware import datasheets, devices
from torchrig.models.tensor_values import dtype_name
from torchrig.models.workload import Workload
from torchrig.worker.context import Context

# No preset changes these: a small GEMM is far from the peak, and would inflate every share of it.
_CPU_SIDE = 1024
_ACCELERATOR_SIDE = 4096
_SMALLEST_SIDE = 128
LONGEST_GEMM_S = 0.1  # an emulated dtype gets a smaller GEMM
_BUDGET_S = 0.3
_MIN_ROUNDS = 5
_MEASURED_HEADROOM = 1.25  # another shape, or a higher clock, can beat the GEMM that was timed


@dataclass(frozen=True)
class PeakRate:
    """A device's peak rate in one dtype, and where that figure came from."""

    gflops: float
    source: str  # DATASHEET, STATED or MEASURED
    dtype: str
    side: int | None = None  # of the square GEMM that was timed
    busy: str | None = None  # the warning, if other programs disturbed that timing

    def record(self, ctx: Context, measured_source: str, unit: str = "", **labels: Any) -> Row:
        """Record this peak. If it was measured, its `source` label is `measured_source`."""
        source = measured_source if self.source == MEASURED else self.source
        row = ctx.record(PEAK, self.gflops, unit=unit, **labels, source=source)
        row["peak"] = f"{self.source} {self.dtype}"
        if self.source != STATED:
            offer_as_peak(row, self.dtype)
        set_warning(row, self.busy)
        return row


def offer_as_peak(rate: Row, dtype: str) -> None:
    """Mark a rate as one that the device reaches in `dtype`, so the study's peak is no lower."""
    rate["peak_candidate"] = dtype


def mark_share(share: Row, peak: Row, skippable_share: float) -> None:
    """Copy any doubt about `peak` to `share`, and set the share's `ceiling`.

    The ceiling is the highest percentage that a correct measurement can show. It is over 100 if the
    peak was only measured, or if the kernels may skip some of the counted FLOPs. `skippable_share`
    is the fraction that they may skip.
    """
    warn(share, doubt(peak))
    headroom = _MEASURED_HEADROOM if peak["peak"].startswith(MEASURED) else 1
    share["ceiling"] = 100 * headroom / (1 - skippable_share)


def peak_rate(ctx: Context, dtype: str, reached_gflops: float = 0.0) -> PeakRate:
    """Return the config's rate, or else the datasheet's, or else a measured one.

    `reached_gflops` is a rate that the caller has measured itself. A measured peak is at least
    that high. If it shows that an RTX card boosts past its datasheet, the peak is measured too.
    Every rank must call this.
    """
    return known_peak(ctx, dtype, reached_gflops) or measured_peak(ctx, dtype, reached_gflops)


def known_peak(ctx: Context, dtype: str, reached_gflops: float = 0.0) -> PeakRate | None:
    """Return the rate that the config states, or else the datasheet's.

    Return None if there is neither, or if `reached_gflops` beats the datasheet by an amount that a
    boosted clock explains.
    """
    if dtype in ctx.peak_tflops:
        return PeakRate(1e3 * ctx.peak_tflops[dtype], STATED, dtype)

    device_name = devices.describe(ctx.device)["name"]
    published = datasheets.peak_gflops(device_name, dtype)
    if not published:
        return None
    boosts_past_datasheet = 1 < reached_gflops / published <= datasheets.headroom(device_name)
    return None if boosts_past_datasheet else PeakRate(published, DATASHEET, dtype)


def measured_peak(ctx: Context, dtype: str, reached_gflops: float = 0.0) -> PeakRate:
    """Return the rate of the fastest sample of a large square GEMM on this rank."""
    side = _CPU_SIDE if devices.runs_on_cpu(ctx.device) else _ACCELERATOR_SIDE
    free_bytes = devices.free_bytes(ctx.device)
    # Halve the side until the GEMM fits in memory and is quick enough, on every rank.
    while side > _SMALLEST_SIDE:
        if any(ctx.gather(gemm.missing_memory(dtype, (side, side, side), free_bytes))):
            side //= 2
            continue
        predicted_s, _ = gemm.predict_s(dtype, (side, side, side), ctx.device, LONGEST_GEMM_S)
        if max(ctx.gather(predicted_s)) <= LONGEST_GEMM_S:
            break
        side //= 2

    shape = (side, side, side)
    variant = gemm.Matmul(dtype, shape, ctx.device).variant()
    timings = ctx.time({dtype: variant}, _BUDGET_S, min_rounds=_MIN_ROUNDS)
    gflops = gemm.flops(shape) / 1e9 / min(timings.samples[dtype])
    return PeakRate(max(gflops, reached_gflops), MEASURED, dtype, side=side, busy=timings.busy)


def convolution_dtype(work: Workload, autocast: torch.dtype | None, device: torch.device) -> str:
    """Return the dtype of the model's convolutions, or of its matmuls if it has none."""
    dtype = dtype_name(autocast or work.dtype)
    if dtype == "float32" and work.convolves and "tf32" in devices.native_dtypes(device):
        return "tf32"  # which cuDNN uses by default
    return dtype


def record_percent_of_peak(ctx: Context, device_name: str) -> None:
    """Record each GEMM rate that the job has so far as a share of the peak for its dtype."""
    rates_by_dtype: dict[str, list[Row]] = {}
    for row in ctx.partial_record["rows"]:
        if row["metric"] == GFLOPS.name:
            rates_by_dtype.setdefault(row["labels"]["dtype"], []).append(row)

    for dtype, rates in rates_by_dtype.items():
        best_gflops = max(rate["value"] for rate in rates)
        peak = peak_rate(ctx, dtype, best_gflops)
        peak_row = peak.record(ctx, "best measured", unit=rates[0]["unit"], dtype=dtype)
        for rate in rates:
            percentages = [100 * gflops / peak_row["value"] for gflops in rate["samples"]]
            labels = rate["labels"] | {"source": peak_row["labels"]["source"]}
            share = ctx.record(PERCENT_OF_PEAK, samples=percentages, **labels)
            set_warning(share, doubt(rate) or doubt(peak_row))

        published = datasheets.peak_gflops(device_name, dtype)
        if published:
            ctx.check(
                "rate is at most the datasheet's",
                best_gflops / published,
                datasheets.headroom(device_name),
                dtype=dtype,
            )
