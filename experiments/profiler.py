"""Where the time and memory go, in inference and in a whole training step.

The trace gives time by operator and by module, and the FLOP/s that the heavy operators reach.
Step and phase times come from unprofiled steps, and the profiler's own cost is measured against
those. With several ranks the training step runs under DDP, and each rank keeps its trace.
On a GPU it also keeps memory snapshots, of its first steps and of an allocation that fails.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch

from torchrig import Context
from torchrig.core.metrics import PEAK_MEMORY
from torchrig.core.record import OUT_OF_MEMORY, Labels, Row, snapshot_name, trace_name
from torchrig.features.profiler import operators, phases, profiler, snapshots
from torchrig.hardware import devices
from torchrig.models.training import chosen_autocast
from torchrig.models.workload import Sizes, Workload
from torchrig.params import Model, Optimizer, Size
from torchrig.torch_internals import cuda
from torchrig.worker import heap
from torchrig.worker.gpu_sized_models import large_llama

EXPECTED_S = {"smoke": 8, "quick": 20}
PRESETS = {"smoke": {"model": ["transformer_small"], "steps": 3}}
SIZES = {
    "smoke": Sizes(batch=2, pixels=32, tokens=16),
    "quick": Sizes(batch=4, pixels=64, tokens=128),
    "full": Sizes(batch=32, pixels=224, tokens=128),
}


def run(
    ctx: Context,
    *,
    model: list[Model] = ["transformer"],
    optimizer: Optimizer = "Adam",
    modes: list[Literal["inference", "training"]] = ["inference", "training"],
    autocast: Literal["auto", "none", "float16", "bfloat16"] = "auto",
    steps: Size = 6,
) -> None:
    """
    modes: What to profile. Each gets a trace of its own.
    autocast: The dtype of the forward pass, and of the measured peak. `auto` is a script's own.
    steps: Recorded in each trace, after one that is skipped and one that warms the profiler up.
    """
    if ctx.device.type == "xla":
        ctx.skip("torch's profiler sees only XLA's tracing, and not the compiled graph's work.")
    works = list(ctx.models(model, SIZES[ctx.preset], optimizer=optimizer))
    works += large_llama(ctx, optimizer)
    for work in works:
        ctx.model(work)

    cases = []
    for model_index, work in enumerate(works):
        half = chosen_autocast(autocast, work, ctx.device)
        cases += [_Case(work, model_index, mode, half) for mode in dict.fromkeys(modes)]

    def for_each_case(cases: Iterable[_Case], call: Callable[[_Case], Any]) -> dict[_Case, Any]:
        """Return the result for each case that does not fail."""
        results = {}
        for case in cases:
            with ctx.failures.of_model(case.work.name, part=case.mode):
                results[case] = call(case)
        return results

    with devices.torch_defaults():
        if cuda.is_cuda(ctx.device) and snapshots.can_record():
            failure_file = ctx.out / snapshot_name(OUT_OF_MEMORY, 0, ctx.rank_if_several)
            snapshots.save_when_out_of_memory(lambda: failure_file)
            # A case that fails is left out of the later stages, here and below.
            cases = list(for_each_case(cases, partial(_save_snapshot, ctx)))

        # Times come before traces: once a profiler has attached, a GPU's launches stay slower.
        unprofiled_times = for_each_case(cases, partial(_time_step, ctx))
        peaks = operators.OperatorPeaks(ctx)
        for_each_case(
            unprofiled_times.keys(),
            lambda case: _trace_step(
                ctx, case, peaks, steps=steps, unprofiled_time=unprofiled_times[case]
            ),
        )


@dataclass(frozen=True, eq=False)
class _Case:
    """One model in one mode."""

    work: Workload
    model_index: int
    mode: str
    half: torch.dtype | None  # the dtype for autocast

    @property
    def labels(self) -> Labels:
        return {"model": self.work.name, "mode": self.mode}


def _save_snapshot(ctx: Context, case: _Case) -> None:
    snapshots.start_history()
    try:
        step = phases.prepare_step(ctx, case.work.copy(ctx.device), case.mode, case.half)
        for _ in range(snapshots.STEPS):
            step.run()
        name = snapshot_name(case.mode, case.model_index, ctx.rank_if_several)
        snapshots.save(ctx.out / name)
    finally:
        snapshots.stop_history()


def _time_step(ctx: Context, case: _Case) -> Row:
    """Record the unprofiled times of the step and its phases, and return the step's."""
    ctx.progress(f"{case.work.name}: {case.mode}")
    step = phases.prepare_step(ctx, case.work.copy(ctx.device), case.mode, case.half)
    if step.peak_bytes is not None:
        ctx.record(PEAK_MEMORY, step.peak_bytes, **case.labels)

    timings = ctx.time({"step": step.run, **step.phases})
    step_time = ctx.record_time(timings, "step", **case.labels, phase="step")
    for phase in step.phases:
        ctx.record_time(timings, phase, **case.labels, phase=phase)
    return step_time


def _trace_step(
    ctx: Context, case: _Case, peaks: operators.OperatorPeaks, *, steps: int, unprofiled_time: Row
) -> None:
    """Save a trace, and record its operators and how much the profiler slows the step."""
    ctx.progress(f"{case.work.name}: tracing {case.mode}")
    peak_by_kind = peaks.by_kind(case.work, case.half)
    work = case.work.copy(ctx.device)
    recomputed = Counter[str]()
    if case.mode == "training":
        recomputed = operators.recomputed_flops(work, ctx.device, case.half)

    step = phases.prepare_step(ctx, work, case.mode, case.half)
    if ctx.device.type == "cpu" and step.peak_bytes:
        # The profiler's own records fragment the heap, which then grows in every step.
        heap.warm(steps * step.peak_bytes // ctx.world_size)
    file = ctx.out / trace_name(case.mode, case.model_index, ctx.rank_if_several)
    with profiler.naming_modules(work.module):
        recording = ctx.undisturbed(lambda: profiler.trace(step.run, ctx.device, file, steps))

    if ctx.rank == 0:
        events = profiler.Events(recording, ctx.device, steps)
        operators.record_operator_times(ctx, events, case.labels)
        operators.record_rates(ctx, events, peak_by_kind, recomputed, case.labels)
    operators.record_overhead(ctx, work, step.run, unprofiled_time, case.labels)
