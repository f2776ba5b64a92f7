"""The data-parallel layouts that a model, a device and a budget allow."""

from dataclasses import replace
from functools import partial

from torchrig import devices
from torchrig.methods.baselines import Baseline
from torchrig.methods.costs import would_overrun
from torchrig.methods.scaling import record_scaling
from torchrig.methods.strategies import Layout
from torchrig.models.workload import Workload
from torchrig.parallel import data, one_process
from torchrig.worker.context import MIN_ROUNDS, Context

_STEPS_PER_ROUND, _STEPS_OF_CHECKS = 3, 6  # in whole batches on one rank


def runnable(
    ctx: Context, work: Workload, chosen: dict[str, data.Strategy], partly_unused: list[str]
) -> dict[str, data.Strategy]:
    """Omits the others, each with its reason."""
    if partly_unused:
        ctx.finding(
            f"{work.name}: {partly_unused[0]} and {len(partly_unused) - 1} more parameters are "
            "unused in some ranks' shares, so DDP runs with find_unused_parameters."
        )
    steps, kept = _STEPS_OF_CHECKS + _STEPS_PER_ROUND * (MIN_ROUNDS[ctx.preset] + 1), {}
    for name, how in chosen.items():
        how = replace(how, find_unused=bool(partly_unused))
        reason = data.cannot_run(how, work)
        if how.autocast and not {"strategies", "autocast"} & ctx.configured:
            reason = would_overrun(ctx, work, how.autocast, steps)
        if reason:
            ctx.omit(f"{name} for {work.name}", reason)
        else:
            kept[name] = how
    return kept


def layouts(
    ctx: Context, work: Workload, chosen: dict[str, data.Strategy], counts: list[int]
) -> list[Layout]:
    return [
        Layout(
            name,
            partial(data.Replica, work, how, ctx.device),
            ranks=count,
            baseline=Baseline(how.accumulate, how.autocast),
            record=record_scaling,
        )
        for name, how in chosen.items()
        for count in counts
    ] + _in_one_process(ctx, work)


def _in_one_process(ctx: Context, work: Workload) -> list[Layout]:
    """With fewer than two GPUs, nn.DataParallel would silently do nothing."""
    if ctx.device.type != "cuda" or devices.count("cuda") < 2 or work.batch % 2:
        ctx.omit("nn.DataParallel", "it needs two CUDA GPUs and an even batch")
        return []
    return [
        Layout(
            "nn.DataParallel",
            lambda _: one_process.DataParallel(work, ctx.device),
            2,
            one_process=True,
        )
    ]
