"""The data-parallel layouts that can run here, and their rows of strong and weak scaling."""

from dataclasses import replace
from functools import partial

import torch

from torchrig.core.metrics import SCALING_EFFICIENCY, Metric
from torchrig.features.parallel import large, ranks
from torchrig.features.parallel.baselines import Baseline
from torchrig.features.parallel.data import nn_data_parallel, replica
from torchrig.features.parallel.data.replica import SILENT, WEAK, Replica, Strategy
from torchrig.features.parallel.layout import Layout, Timed
from torchrig.features.parallel.protocol import STEP
from torchrig.features.training.emulation import would_overrun
from torchrig.hardware import devices
from torchrig.models.workload import Workload
from torchrig.torch_internals import cuda
from torchrig.worker.context import MIN_ROUNDS, Context

COMMUNICATION_WAIT = Metric("communication_wait", "s", "lower", difference=True)

# What it costs to time a strategy for one round, and to check it. The unit is one step on the whole
# batch on one rank.
_STEPS_PER_ROUND = 3
_STEPS_OF_CHECKS = 6


def keep_runnable(
    ctx: Context, work: Workload, strategies: dict[str, Strategy], partly_unused: list[str]
) -> dict[str, Strategy]:
    """Return the strategies that can run, and omit each of the others with its reason.

    `partly_unused` names the parameters that get a gradient on only some ranks.
    """
    if partly_unused:
        ctx.finding(
            f"{work.name}: {partly_unused[0]} and {len(partly_unused) - 1} more parameters are "
            "unused in some ranks' shares, so DDP runs with find_unused_parameters."
        )
    steps = _STEPS_OF_CHECKS + _STEPS_PER_ROUND * (MIN_ROUNDS[ctx.preset] + 1)
    user_chose = "strategies" in ctx.configured or "autocast" in ctx.configured

    runnable = {}
    for name, options in strategies.items():
        reason = None
        if options.engine == "fsdp2" and partly_unused:
            reason = "FSDP2 would hang on parameters that are unused on only some ranks"
        elif options.autocast and not user_chose:
            # A device that only emulates the dtype may be too slow to run it unasked.
            reason = would_overrun(ctx, work.checked, options.autocast, steps)

        if reason:
            ctx.omit(f"{name} for {work.name}", reason)
        else:
            runnable[name] = replace(options, find_unused=bool(partly_unused))
    return runnable


def list_layouts(
    ctx: Context, work: Workload, strategies: dict[str, Strategy], rank_counts: list[int]
) -> list[Layout]:
    """A layout for each strategy at each number of ranks, and one for nn.DataParallel."""
    if work.is_large:
        if not rank_counts:
            return []
        return [_large_layout(ctx, work, name, options) for name, options in strategies.items()]

    layouts = []
    for name, options in strategies.items():
        layout = _layout(name, work, options, ctx.device)
        layouts += [replace(layout, ranks=count, record=record_scaling) for count in rank_counts]
    return layouts + _one_process_layouts(ctx, work)


def data_parallel_layout(name: str, work: Workload, device: torch.device) -> Layout:
    """One of `data_parallel`'s strategies, such as ddp or fsdp2, to time beside a user's own."""
    options = replica.strategy(name, devices.autocast_dtype(device))
    return _layout(name, work, options, device)


def _layout(name: str, work: Workload, options: Strategy, device: torch.device) -> Layout:
    baseline = Baseline(chunks=options.accumulate, autocast=options.autocast)
    return Layout(name, partial(Replica, work, options, device), baseline=baseline)


def _large_layout(ctx: Context, work: Workload, name: str, options: Strategy) -> Layout:
    """Return a layout on all the ranks, for a model that is built only in shards.

    Only FSDP2 can run such a model. Any other strategy gets no `build_checked`, so the runner
    leaves it out, and reports the bytes that it would need.
    """
    build = partial(Replica, work, options, ctx.device)
    if options.engine != "fsdp2":
        optimizer_ways = ctx.world_size if options.engine == "zero1" else 1
        state_bytes = large.state_bytes(work, optimizer_ways=optimizer_ways)
        return Layout(name, build, state_bytes=state_bytes)
    return Layout(
        name,
        build,
        record=lambda timed: timed.record_step(scaling="strong"),
        build_checked=partial(Replica, work.checked, options, ctx.device),
        state_bytes=large.state_bytes(work, ways=lambda _: ctx.world_size),
    )


def _one_process_layouts(ctx: Context, work: Workload) -> list[Layout]:
    """nn.DataParallel's layout, if it can run. With under two GPUs it would silently do nothing."""
    if not cuda.is_cuda(ctx.device) or devices.count(ctx.device.type) < 2 or work.batch % 2:
        ctx.omit("nn.DataParallel", "it needs two CUDA GPUs and an even batch")
        return []
    if not nn_data_parallel.can_scatter(work):
        reason = "it cuts every tensor along dimension 0, which is not the batch in all of these"
        ctx.omit(f"nn.DataParallel for {work.name}", reason)
        return []
    layout = Layout(
        "nn.DataParallel",
        lambda _: nn_data_parallel.DataParallel(work, ctx.device),
        ranks=2,
        one_process=True,
    )
    return [layout]


def record_scaling(timed: Timed) -> None:
    """Record a layout's strong and weak scaling, and its wait on communication.

    Strong scaling shares one batch out among the ranks. Weak scaling gives each rank a whole one.
    """
    _record_one_rank(timed)
    weak_samples = timed.batch * timed.group.size if timed.batch else None
    _record_efficiency(timed, "strong", STEP, timed.batch)
    _record_efficiency(timed, "weak", WEAK, weak_samples)

    if timed.has_step(SILENT):
        pairs = zip(timed.seconds(), timed.seconds(SILENT), strict=True)
        waits = [real - silent for real, silent in pairs]
        timed.group.ctx.record(COMMUNICATION_WAIT, samples=waits, **timed.labels)


def _record_efficiency(timed: Timed, scaling: str, step: str, samples: int | None) -> None:
    speedup = timed.record_step(step, samples, scaling=scaling)
    percents = [100 * sample / timed.group.size for sample in speedup["samples"]]
    timed.group.ctx.record(SCALING_EFFICIENCY, samples=percents, **timed.labels, scaling=scaling)


def _record_one_rank(timed: Timed) -> None:
    """Record the first point of a strategy's curve: its baseline, which all rank counts share."""
    ctx = timed.group.ctx
    baseline = timed.layout.baseline
    labels = timed.labels | {"ranks": 1}
    is_recorded = any(row["labels"] == labels for row in ctx.partial_record["rows"])
    if not is_recorded:
        ranks.record_step(ctx, timed.timings, baseline, timed.batch, baseline=baseline, **labels)
