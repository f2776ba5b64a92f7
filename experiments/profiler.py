"""Where the time and memory go, in inference and in a whole training step.

The trace gives time by operator and by module, and the FLOP/s that the heavy operators reach.
Step and phase times come from unprofiled steps, and the profiler's own cost is measured against
those. With several ranks the training step runs under DDP, and each rank keeps its trace.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import record_function

from torchrig import Context, Variant, devices
from torchrig.models import catalog, profiling
from torchrig.models.catalog import Sizes
from torchrig.models.training import Trainer, autocast_to
from torchrig.models.workload import Workload, freeze_unused, storage_bytes
from torchrig.numerics import matmul
from torchrig.params import File, InputShape, Model, Size
from torchrig.worker import heap

PRESETS = {"smoke": {"model": "transformer_small", "steps": 3}}
SIZES = {"smoke": Sizes(2, 32, 16), "quick": Sizes(4, 64, 128), "full": Sizes(32, 224, 128)}


def run(
    ctx: Context,
    *,
    model: Model = "transformer",
    weights: File | None = None,
    batch: Size | None = None,
    input_shape: InputShape | None = None,
    modes: list[Literal["inference", "training"]] = ["inference", "training"],
    autocast: Literal["none", "float16", "bfloat16"] = "none",
    steps: Size = 6,
) -> None:
    """
    modes: What to profile. Each gets a trace of its own.
    autocast: The dtype of the forward pass, and of the measured peak.
    steps: Recorded in each trace, after one that is skipped and one that warms the profiler up.
    """
    sizes = SIZES[ctx.preset]
    work = catalog.load(
        model, sizes, batch=batch, input_shape=input_shape, weights=weights, seed=ctx.seed
    )
    ctx.table("Models", [work.describe()])
    half = None if autocast == "none" else getattr(torch, autocast)
    devices.require_autocast(ctx.device, half)
    peak = _measured_peak(ctx, "float32" if half is None else autocast)
    for mode in dict.fromkeys(modes):
        ctx.progress(f"{work.name}: {mode}")
        own = work.copy(ctx.device)
        labels: dict[str, Any] = {"model": work.name, "mode": mode}
        own.module.train(mode == "training")
        step, peak_bytes, phases = (_training if mode == "training" else _inference)(ctx, own, half)
        rank = f"-rank{ctx.rank}" if ctx.world_size > 1 else ""
        if ctx.device.type == "cpu" and peak_bytes:
            # The profiler's own records fragment the heap, which then grows in every step.
            heap.warm(steps * peak_bytes // ctx.world_size)
        with profiling.naming_modules(own.module):
            found = profiling.trace(
                step, ctx.device, ctx.out / f"trace-{mode}{rank}.json.gz", steps
            )
        if ctx.rank == 0:
            _record_events(ctx, profiling.Events(found, ctx.device, steps), peak, labels)
        if peak_bytes is not None:
            ctx.record("peak_memory", peak_bytes, unit="B", **labels)

        @contextmanager
        def profiled(module: torch.nn.Module = own.module) -> Iterator[None]:
            with profiling.naming_modules(module), profiling.profiler(ctx.device):
                yield

        timings = ctx.time({"step": step, "profiled": Variant(step, context=profiled), **phases})
        for phase in ("step", *phases):
            ctx.record_time(timings, phase, **labels, phase=phase)
        pairs = zip(timings.samples["profiled"], timings.samples["step"], strict=True)
        ctx.record(
            "profiler_overhead", samples=[100 * (a / b - 1) for a, b in pairs], unit="%", **labels
        )


Prepared = tuple[Callable[[], object], int | None, dict[str, Variant]]  # step, peak bytes, phases


def _inference(ctx: Context, work: Workload, half: torch.dtype | None) -> Prepared:
    def step() -> None:
        with torch.no_grad(), autocast_to(ctx.device, half):
            work.forward()

    step()
    held = storage_bytes(
        [*work.module.parameters(), *work.module.buffers(), *work.tensors.values()]
    )
    extra = devices.extra_peak_bytes(ctx.device, step)
    return step, None if extra is None else held + extra, {}


def _training(ctx: Context, work: Workload, half: torch.dtype | None) -> Prepared:
    if ctx.world_size > 1:
        freeze_unused(work, ctx.device)
        work = work.using(DistributedDataParallel(work.module))
    trainer, losses = Trainer([work], ctx.device, half), []

    def forward() -> None:
        with record_function("forward"), autocast_to(ctx.device, half):
            losses.append(work.loss(work.forward()))

    def backward() -> None:
        with record_function("backward"):
            trainer.scaler.scale(losses.pop()).backward()

    def step() -> None:
        forward()
        backward()
        with record_function("optimizer"):
            trainer.update()

    @contextmanager
    def between(
        before: list[Callable[[], object]], after: list[Callable[[], object]]
    ) -> Iterator[None]:
        """The rest of the step runs around the timed phase, so each phase sees its usual state."""
        for phase in before:
            phase()
        yield
        for phase in after:
            phase()

    order: list[Callable[[], object]] = [forward, backward, trainer.update]
    phases = {
        name: Variant(
            order[i], setup=lambda: None, context=partial(between, order[:i], order[i + 1 :])
        )
        for i, name in enumerate(("forward", "backward", "optimizer"))
    }
    return step, trainer.peak_bytes(), phases


def _measured_peak(ctx: Context, dtype: str) -> float:
    """The best rate of a large square product, with this rank's share of the machine."""
    side = 128 if ctx.preset == "smoke" else 1024 if ctx.device.type == "cpu" else 4096
    while (
        side > 128
        and max(ctx.gather(matmul.predict_s(dtype, (side,) * 3, ctx.device, 0.2)[0])) > 0.2
    ):
        side //= 2
    shape = (side, side, side)
    timings = ctx.time({dtype: matmul.Matmul(dtype, shape, ctx.device).variant()})
    peak = matmul.flops(shape) / 1e9 / min(timings.samples[dtype])
    ctx.record("peak", peak, unit="GFLOP/s", dtype=dtype, size=side, source="fastest sample")
    return peak


def _record_events(
    ctx: Context, events: profiling.Events, peak: float, labels: dict[str, Any]
) -> None:
    clock = ctx.device.type if events.on_device else "cpu"
    operators, mode = events.by_operator(), {"mode": labels["mode"]}
    total_s = sum(row["self_s"] for row in operators)
    rows = [mode | {"on": clock} | row | {"share": row["self_s"] / total_s} for row in operators]
    ctx.table("Operators", rows)
    ctx.table("Modules", [mode | row for row in events.by_module()])
    if clock != ctx.device.type:
        ctx.omit(
            "achieved FLOP/s", f"the profiler gives no times on {ctx.device.type}, only launches"
        )
        return
    for kind, steps in events.work().items():
        ctx.record("flops_per_step", steps[0][0], unit="FLOP", **labels, operators=kind)
        if rates := [flops / seconds / 1e9 for flops, seconds in steps if seconds > 0]:
            ctx.record("gflops", samples=rates, unit="GFLOP/s", **labels, operators=kind)
            shares = [100 * rate / peak for rate in rates]
            ctx.record("percent_of_peak", samples=shares, unit="%", **labels, operators=kind)
