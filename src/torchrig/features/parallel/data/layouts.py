"""The data-parallel layouts that can run here, and their rows of strong and weak scaling."""

from dataclasses import replace
from functools import partial

import torch

from torchrig.core.metrics import Metric
from torchrig.features.parallel import large, ranks
from torchrig.features.parallel.baselines import Baseline
from torchrig.features.parallel.data import nn_data_parallel, replica
from torchrig.features.parallel.data.replica import SILENT, WEAK
from torchrig.features.parallel.layout import Layout, Timed
from torchrig.features.parallel.protocol import STEP
from torchrig.features.training.emulation import would_overrun
from torchrig.hardware import devices
from torchrig.models.workload import Workload
from torchrig.worker.context import MIN_ROUNDS, Context

_STEPS_PER_ROUND, _STEPS_OF_CHECKS = 3, 6  # in whole batches on one rank


def runnable(
    ctx: Context, work: Workload, chosen: dict[str, replica.Strategy], partly_unused: list[str]
) -> dict[str, replica.Strategy]:
    """The strategies that can run. Each of the others is omitted with its reason."""
    if partly_unused:
        ctx.finding(
            f"{work.name}: {partly_unused[0]} and {len(partly_unused) - 1} more parameters are "
            "unused in some ranks' shares, so DDP runs with find_unused_parameters."
        )
    steps, kept = _STEPS_OF_CHECKS + _STEPS_PER_ROUND * (MIN_ROUNDS[ctx.preset] + 1), {}
    for name, how in chosen.items():
        how = replace(how, find_unused=bool(partly_unused))
        reason = replica.cannot_run(how, work)
        if how.autocast and not {"strategies", "autocast"} & ctx.configured:
            reason = would_overrun(ctx, work.checked, how.autocast, steps)
        if reason:
            ctx.omit(f"{name} for {work.name}", reason)
        else:
            kept[name] = how
    return kept


def layouts(
    ctx: Context, work: Workload, chosen: dict[str, replica.Strategy], counts: list[int]
) -> list[Layout]:
    if work.smaller:
        return [_for_large_model(ctx, work, name, how) for name, how in chosen.items() if counts]
    return [
        Layout(
            name,
            partial(replica.Replica, work, how, ctx.device),
            ranks=count,
            baseline=Baseline(how.accumulate, how.autocast),
            record=record_scaling,
        )
        for name, how in chosen.items()
        for count in counts
    ] + _in_one_process(ctx, work)


def _for_large_model(ctx: Context, work: Workload, name: str, how: replica.Strategy) -> Layout:
    """It runs on all the ranks, and only FSDP2 holds it in shards."""
    build = partial(replica.Replica, work, how, ctx.device)
    if how.engine != "fsdp2":
        sharers = ctx.world_size if how.engine == "zero1" else 1
        return Layout(name, build, state_bytes=large.state_bytes(work, optimizer_ways=sharers))
    return Layout(
        name,
        build,
        record=lambda timed: timed.record_step(scaling="strong"),
        build_checked=partial(replica.Replica, work.checked, how, ctx.device),
        state_bytes=large.state_bytes(work, lambda _: ctx.world_size),
    )


def data_parallel_layout(name: str, work: Workload, device: torch.device) -> Layout:
    """One of `data_parallel`'s strategies, such as ddp or fsdp2, to time beside a user's own."""
    how = replica.strategy(name, devices.autocast_dtype(device))
    build = partial(replica.Replica, work, how, device)
    return Layout(name, build, baseline=Baseline(how.accumulate, how.autocast))


def _in_one_process(ctx: Context, work: Workload) -> list[Layout]:
    """With fewer than two GPUs, nn.DataParallel would silently do nothing."""
    if ctx.device.type != "cuda" or devices.count("cuda") < 2 or work.batch % 2:
        ctx.omit("nn.DataParallel", "it needs two CUDA GPUs and an even batch")
        return []
    if not nn_data_parallel.can_scatter(work):
        reason = "it cuts every tensor along dimension 0, which is not the batch in all of these"
        ctx.omit(f"nn.DataParallel for {work.name}", reason)
        return []
    return [
        Layout(
            "nn.DataParallel",
            lambda _: nn_data_parallel.DataParallel(work, ctx.device),
            2,
            one_process=True,
        )
    ]


EFFICIENCY = Metric("scaling_efficiency", "%", "higher")
COMMUNICATION_WAIT = Metric("communication_wait", "s", "lower", difference=True)


def record_scaling(timed: Timed) -> None:
    """Strong scaling shares one batch out. Weak scaling gives each rank a whole one."""
    ctx, count = timed.group.ctx, timed.group.size
    _record_one_rank(timed)
    for scaling, step, samples in (
        ("strong", STEP, timed.batch),
        ("weak", WEAK, timed.batch and timed.batch * count),
    ):
        speedup = timed.record_step(step, samples, scaling=scaling)
        shares = [100 * sample / count for sample in speedup["samples"]]
        ctx.record(EFFICIENCY, samples=shares, **timed.labels, scaling=scaling)
    if (timed.layout, SILENT) in timed.timings.samples:
        pairs = zip(timed.seconds(), timed.seconds(SILENT), strict=True)
        waits = [real - silent for real, silent in pairs]
        ctx.record(COMMUNICATION_WAIT, samples=waits, **timed.labels)


def _record_one_rank(timed: Timed) -> None:
    """A strategy's curve starts at its baseline, which all its rank counts share."""
    ctx, baseline, labels = timed.group.ctx, timed.layout.baseline, timed.labels | {"ranks": 1}
    if not any(row["labels"] == labels for row in ctx.found["rows"]):
        ranks.record_step(ctx, timed.timings, baseline, timed.batch, baseline=baseline, **labels)
