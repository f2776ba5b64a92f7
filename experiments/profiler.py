"""Where the time and memory go, in inference and in a whole training step.

The trace gives time by operator and by module, and the FLOP/s that the heavy operators reach.
Step and phase times come from unprofiled steps, and the profiler's own cost is measured against
those. With several ranks the training step runs under DDP, and each rank keeps its trace.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch

from torchrig import Context, Metric, Variant, devices
from torchrig.methods import operators, phases
from torchrig.metrics import PEAK_MEMORY
from torchrig.models import catalog, profiling
from torchrig.models.workload import Sizes, Workload
from torchrig.params import File, InputShape, Model, Optimizer, Size
from torchrig.record import Labels, Row, trace_name
from torchrig.worker import heap

EXPECTED_S = {"smoke": 8, "quick": 20}
PRESETS = {"smoke": {"model": ["transformer_small"], "steps": 3}}
SIZES = {"smoke": Sizes(2, 32, 16), "quick": Sizes(4, 64, 128), "full": Sizes(32, 224, 128)}
OVERHEAD = Metric("profiler_overhead", "%", "lower", difference=True)


def run(
    ctx: Context,
    *,
    model: list[Model] = ["transformer"],
    weights: File | None = None,
    batch: Size | None = None,
    input_shape: InputShape | None = None,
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
    half = None if autocast == "none" else getattr(torch, autocast)
    devices.require_autocast(ctx.device, half)
    peak = operators.measure_peak(ctx, "float32" if half is None else autocast)
    options = {"batch": batch, "input_shape": input_shape, "weights": weights, "seed": ctx.seed}
    works = catalog.load_each(model, SIZES[ctx.preset], optimizer=optimizer, **options)
    for index, work in enumerate(works):
        ctx.table("Models", [work.describe()])
        for mode in dict.fromkeys(modes):
            ctx.progress(f"{work.name}: {mode}")
            file = ctx.out / trace_name(mode, index, ctx.rank_if_several)
            _profile(ctx, work.copy(ctx.device), mode, half, steps, peak, file)


def _profile(
    ctx: Context,
    work: Workload,
    mode: str,
    half: torch.dtype | None,
    steps: int,
    peak: Row,
    file: Path,
) -> None:
    labels: Labels = {"model": work.name, "mode": mode}
    work.module.train(mode == "training")
    prepare = phases.training if mode == "training" else phases.inference
    step, peak_bytes, parts = prepare(ctx, work, half)
    if ctx.device.type == "cpu" and peak_bytes:
        # The profiler's own records fragment the heap, which then grows in every step.
        heap.warm(steps * peak_bytes // ctx.world_size)
    with profiling.naming_modules(work.module):
        trace = profiling.trace(step, ctx.device, file, steps)
    if ctx.rank == 0:
        operators.record_events(ctx, profiling.Events(trace, ctx.device, steps), peak, labels)
    if peak_bytes is not None:
        ctx.record(PEAK_MEMORY, peak_bytes, **labels)

    @contextmanager
    def profiled() -> Iterator[None]:
        with profiling.naming_modules(work.module), profiling.profiler(ctx.device):
            yield

    timings = ctx.time({"step": step, "profiled": Variant(step, context=profiled), **parts})
    for phase in ("step", *parts):
        ctx.record_time(timings, phase, **labels, phase=phase)
    pairs = zip(timings.samples["profiled"], timings.samples["step"], strict=True)
    ctx.record(OVERHEAD, samples=[100 * (a / b - 1) for a, b in pairs], **labels)
