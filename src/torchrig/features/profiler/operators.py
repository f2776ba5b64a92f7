"""Records a profiled step's time by operator, and its operators' rates against the peak."""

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
from torchrig.features.precision.peak import convolution_dtype, mark_share, peak_rate
from torchrig.features.profiler import profiler
from torchrig.models import flop_counter
from torchrig.models.tensor_values import dtype_name
from torchrig.models.training import autocast_to
from torchrig.models.workload import Workload
from torchrig.worker.context import Context
from torchrig.worker.timing.engine import Variant

OVERHEAD = Metric("profiler_overhead", "%", "lower", difference=True)


class OperatorPeaks:
    """Measures and records the peak rate of each dtype once, when it is first needed."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self._peak_in_dtype = cache(partial(_record_peak_rate, ctx))

    def by_kind(self, work: Workload, half: torch.dtype | None) -> dict[str, Row]:
        """Return the row of the peak that each kind of operator is compared with.

        `half` is the dtype for autocast, if any.
        """
        matmul = self._peak_in_dtype(dtype_name(half or work.dtype))
        convolution = self._peak_in_dtype(convolution_dtype(work, half, self.ctx.device))
        return {"matmul": matmul, "attention": matmul, "convolution": convolution}


def _record_peak_rate(ctx: Context, dtype: str) -> Row:
    peak = peak_rate(ctx, dtype)
    size = {"size": peak.side} if peak.side else {}
    return peak.record(ctx, measured_source="fastest sample", unit="", dtype=dtype, **size)


def recomputed_flops(
    work: Workload, device: torch.device, half: torch.dtype | None
) -> Counter[str]:
    """Count the FLOPs that a training step recomputes, by kind of operator.

    A profile does not tell a recomputed operator from one that runs for the first time.
    """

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


def record_operator_times(ctx: Context, events: profiler.Events, labels: dict[str, Any]) -> None:
    timed_on = ctx.device.type if events.on_device else "cpu"
    operators = events.by_operator()
    total_s = sum(operator["self_s"] for operator in operators)
    lines = [
        {**labels, "on": timed_on, **operator, "share": operator["self_s"] / total_s}
        for operator in operators
    ]
    ctx.table("Operators", lines)


def record_rates(
    ctx: Context,
    events: profiler.Events,
    peaks: dict[str, Row],
    recomputed: Counter[str],
    labels: dict[str, Any],
) -> None:
    """Record the FLOPs of each kind of operator, its FLOP/s, and its share of the peak."""
    if ctx.device.type != "cpu" and not events.on_device:
        ctx.omit(
            "achieved FLOP/s", f"the profiler gives no times on {ctx.device.type}, only launches"
        )
        return

    # A causal attention kernel skips half of its FLOPs. A step's count has them, a rate does not.
    counted_work = events.work()
    for kind, steps in events.work(executed=True).items():
        kind_labels: dict[str, Any] = labels | {"operators": kind}
        flops_with_recomputation, _ = counted_work[kind][0]  # of the first step
        ctx.record(FLOPS_PER_STEP, flops_with_recomputation - recomputed[kind], **kind_labels)
        ctx.record(EXECUTED_FLOPS_PER_STEP, flops_with_recomputation, **kind_labels)

        rates = [flops / seconds / 1e9 for flops, seconds in steps if seconds > 0]
        if rates:
            ctx.record(GFLOPS, samples=rates, **kind_labels)
            percents = [100 * rate / peaks[kind]["value"] for rate in rates]
            row = ctx.record(PERCENT_OF_PEAK, samples=percents, **kind_labels)
            mark_share(row, peaks[kind], events.skippable_share(kind))


def record_overhead(
    ctx: Context, work: Workload, step: Callable[[], object], plain: Row, labels: dict[str, Any]
) -> None:
    """Record how much the profiler slows the step.

    `plain` is the step's time before any profiler ran. A GPU's launches stay slower once one has
    attached, so only on a CPU is the plain step timed again, in turns with the profiled one.
    """

    @contextmanager
    def profiled() -> Iterator[None]:
        with profiler.naming_modules(work.module), profiler.make_profiler(ctx.device):
            yield

    variants = {"profiled": Variant(step, context=profiled)}
    if ctx.device.type == "cpu":
        variants["plain"] = Variant(step)
    seconds = ctx.time(variants).samples

    plain_times = seconds.get("plain") or repeat(plain["value"])
    pairs = zip(seconds["profiled"], plain_times, strict=False)
    overheads = [100 * (slowed_s / plain_s - 1) for slowed_s, plain_s in pairs]
    row = ctx.record(OVERHEAD, samples=overheads, **labels)
    if "plain" not in seconds:
        warn(row, doubt(plain))
