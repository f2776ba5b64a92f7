"""Where the time and memory go, in inference and in a whole training step.

The trace gives time by operator and by module, and the FLOP/s that the heavy operators reach.
Step and phase times come from unprofiled steps, and the profiler's own cost is measured against
those. With several ranks the training step runs under DDP, and each rank keeps its trace.
On a GPU it also keeps memory snapshots, of its first steps and of an allocation that fails.
"""

from pathlib import Path
from typing import Literal

import torch

from torchrig import Context
from torchrig.core.metrics import PEAK_MEMORY
from torchrig.core.record import OUT_OF_MEMORY, Labels, snapshot_name, trace_name
from torchrig.features.profiler import operators, phases, profiler, snapshots
from torchrig.features.training.gpu_sized_models import large_llama
from torchrig.hardware import devices
from torchrig.models.workload import Sizes, Workload
from torchrig.params import Model, Optimizer, Size
from torchrig.worker import heap

EXPECTED_S = {"smoke": 8, "quick": 20}
PRESETS = {"smoke": {"model": ["transformer_small"], "steps": 3}}
SIZES = {"smoke": Sizes(2, 32, 16), "quick": Sizes(4, 64, 128), "full": Sizes(32, 224, 128)}


def run(
    ctx: Context,
    *,
    model: list[Model] = ["transformer"],
    optimizer: Optimizer = "Adam",
    modes: list[Literal["inference", "training"]] = ["inference", "training"],
    autocast: Literal["none", "float16", "bfloat16"] = "none",
    steps: Size = 6,
) -> None:
    """
    modes: What to profile. Each gets a trace of its own.
    autocast: The dtype of the forward pass, and of the measured peak.
    steps: Recorded in each trace, after one that is skipped and one that warms the profiler up.
    """
    if ctx.device.type == "xla":
        ctx.skip("torch's profiler sees only XLA's tracing, and not the compiled graph's work.")
    half = None if autocast == "none" else getattr(torch, autocast)
    devices.require_autocast(ctx.device, half)
    works = list(ctx.models(model, SIZES[ctx.preset], optimizer=optimizer))
    works += large_llama(ctx, optimizer)
    for work in works:
        ctx.model(work)
    cases = [(index, mode) for index in range(len(works)) for mode in dict.fromkeys(modes)]
    peaks = operators.OperatorPeaks(ctx)
    with devices.torch_defaults():
        if ctx.device.type == "cuda" and snapshots.are_possible():
            failed = ctx.out / snapshot_name(OUT_OF_MEMORY, 0, ctx.rank_if_several)
            snapshots.save_when_out_of_memory(lambda: failed)
            for index, mode in cases:
                file = ctx.out / snapshot_name(mode, index, ctx.rank_if_several)
                _snapshot(ctx, works[index], mode, half, file)
        # Times come before traces: once a profiler has attached, a GPU's launches stay slower.
        plain_s = {case: _time(ctx, works[case[0]], case[1], half) for case in cases}
        for index, mode in cases:
            file = ctx.out / trace_name(mode, index, ctx.rank_if_several)
            _trace(ctx, works[index], mode, half, steps, peaks, plain_s[index, mode], file)


def _snapshot(
    ctx: Context, work: Workload, mode: str, half: torch.dtype | None, file: Path
) -> None:
    snapshots.start_history()
    step, _, _ = phases.prepare(ctx, work.copy(ctx.device), mode, half)
    for _ in range(snapshots.STEPS):
        step()
    snapshots.save_history(file)


def _time(ctx: Context, work: Workload, mode: str, half: torch.dtype | None) -> float:
    ctx.progress(f"{work.name}: {mode}")
    labels: Labels = {"model": work.name, "mode": mode}
    step, peak_bytes, parts = phases.prepare(ctx, work.copy(ctx.device), mode, half)
    if peak_bytes is not None:
        ctx.record(PEAK_MEMORY, peak_bytes, **labels)
    timings = ctx.time({"step": step, **parts})
    for phase in ("step", *parts):
        ctx.record_time(timings, phase, **labels, phase=phase)
    return timings["step"].value


def _trace(
    ctx: Context,
    work: Workload,
    mode: str,
    half: torch.dtype | None,
    steps: int,
    peaks: operators.OperatorPeaks,
    plain_s: float,
    file: Path,
) -> None:
    ctx.progress(f"{work.name}: tracing {mode}")
    labels: Labels = {"model": work.name, "mode": mode}
    own_peaks, work = peaks.of(work, half), work.copy(ctx.device)
    recomputed = operators.recomputed_flops(work, ctx.device, half) if mode == "training" else None
    step, peak_bytes, _ = phases.prepare(ctx, work, mode, half)
    if ctx.device.type == "cpu" and peak_bytes:
        # The profiler's own records fragment the heap, which then grows in every step.
        heap.warm(steps * peak_bytes // ctx.world_size)
    with profiler.naming_modules(work.module):
        trace = profiler.trace(step, ctx.device, file, steps)
    if ctx.rank == 0:
        events = profiler.Events(trace, ctx.device, steps)
        operators.record_events(ctx, events, own_peaks, labels, recomputed)
    operators.record_overhead(ctx, work, step, plain_s, labels)
