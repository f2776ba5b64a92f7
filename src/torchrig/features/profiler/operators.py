"""Records a profiled step's time by operator and by module, and its rates against the peak."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import repeat
from typing import Any

import torch

from torchrig.core import flop_rules
from torchrig.core.metrics import (
    EXECUTED_FLOPS_PER_STEP,
    FLOPS_PER_STEP,
    GFLOPS,
    PERCENT_OF_PEAK,
    Metric,
)
from torchrig.core.record import Row, doubt, warn
from torchrig.features.precision.peak import convolution_dtype, peak_rate
from torchrig.features.profiler import profiler
from torchrig.models import flop_counter
from torchrig.models.tensor_values import dtype_name
from torchrig.models.training import autocast_to
from torchrig.models.workload import Workload
from torchrig.worker.context import Context
from torchrig.worker.timing.engine import Variant

OVERHEAD = Metric("profiler_overhead", "%", "lower", difference=True)


class OperatorPeaks:
    """The peak rate for each kind of operator. Each dtype's is recorded when it is first needed."""

    def __init__(self, ctx: Context) -> None:
        self.ctx, self._of_dtype = ctx, cache(partial(record_peak_rate, ctx))

    def of(self, work: Workload, half: torch.dtype | None) -> dict[str, Row]:
        matmul = self._of_dtype(dtype_name(half or work.dtype))
        convolution = self._of_dtype(convolution_dtype(work, half, self.ctx.device))
        return {"matmul": matmul, "attention": matmul, "convolution": convolution}


def record_peak_rate(ctx: Context, dtype: str) -> Row:
    peak = peak_rate(ctx, dtype)
    size = {"size": peak.side} if peak.side else {}
    return peak.record(ctx, "fastest sample", "", dtype=dtype, **size)


def recomputed_flops(
    work: Workload, device: torch.device, half: torch.dtype | None
) -> Counter[str]:
    """The FLOPs that a training step recomputes, by kind of operator, which no profile tells."""

    def step() -> None:
        with autocast_to(device, half):
            loss = work.loss(work.forward())
        loss.backward()

    work.module.train()
    by_kind = Counter[str]()
    for operator, flops in flop_counter.count_as_run(step).recomputed.items():
        if flop_rules.has_rule(operator):
            by_kind[profiler.kind_of(operator)] += flops
    work.module.zero_grad()
    return by_kind


def record_events(
    ctx: Context,
    events: profiler.Events,
    peaks: dict[str, Row],
    labels: dict[str, Any],
    recomputed: Counter[str] | None = None,
) -> None:
    clock = ctx.device.type if events.on_device else "cpu"
    operators = events.by_operator()
    total_s = sum(row["self_s"] for row in operators)
    rows = [labels | {"on": clock} | row | {"share": row["self_s"] / total_s} for row in operators]
    ctx.table("Operators", rows)
    ctx.table("Modules", [labels | row for row in events.by_module()])
    if clock != ctx.device.type:
        ctx.omit(
            "achieved FLOP/s", f"the profiler gives no times on {ctx.device.type}, only launches"
        )
        return
    in_full = events.work()
    for kind, steps in events.work(executed=True).items():
        executed = in_full[kind][0][0]
        own = executed - recomputed[kind] if recomputed else executed
        ctx.record(FLOPS_PER_STEP, own, **labels, operators=kind)
        ctx.record(EXECUTED_FLOPS_PER_STEP, executed, **labels, operators=kind)
        if rates := [flops / seconds / 1e9 for flops, seconds in steps if seconds > 0]:
            ctx.record(GFLOPS, samples=rates, **labels, operators=kind)
            shares = [100 * rate / peaks[kind]["value"] for rate in rates]
            share = ctx.record(PERCENT_OF_PEAK, samples=shares, **labels, operators=kind)
            warn(share, doubt(peaks[kind]))


def record_overhead(
    ctx: Context, work: Workload, step: Callable[[], object], plain_s: float, labels: dict[str, Any]
) -> None:
    """Record how much the profiler slows the step.

    `plain_s` is the step's time before any profiler ran. A GPU's launches stay slower once one has
    attached, so only on a CPU is the plain step timed again, in turns with the profiled one.
    """

    @contextmanager
    def profiled() -> Iterator[None]:
        with profiler.naming_modules(work.module), profiler.profiler(ctx.device):
            yield

    variants = {"profiled": Variant(step, context=profiled)}
    if ctx.device.type == "cpu":
        variants["plain"] = Variant(step)
    seconds = ctx.time(variants).samples
    pairs = zip(seconds["profiled"], seconds.get("plain") or repeat(plain_s), strict=False)
    ctx.record(OVERHEAD, samples=[100 * (a / b - 1) for a, b in pairs], **labels)
