"""Data parallelism: DDP, ZeRO-1 and FSDP2, checked against one process and then timed.

BatchNorm uses each rank's own share of the batch, and the reference works through the same
shares. Dropout is off. Each strategy is timed beside one rank, and beside itself with collectives
that do nothing: the difference is the time that it waits on communication.
"""

import math
from collections.abc import Hashable
from functools import cache
from typing import Any, Literal

import torch

from torchrig import Context, devices
from torchrig.models import catalog
from torchrig.models.catalog import Sizes
from torchrig.models.training import Trainer, adam
from torchrig.models.workload import Workload, freeze_unused, train_without_dropout
from torchrig.parallel import data, traffic
from torchrig.parallel.data import Reference, Replica, Strategy
from torchrig.parallel.loader import Clusters, LoaderRun
from torchrig.params import Count, File, InputShape, Model, Size
from torchrig.worker import ranks
from torchrig.worker.ranks import ONE_DEVICE, idle

RANKS = 2
PRESETS = {"smoke": {"model": ["resnet_small"], "steps": 24}, "quick": {"steps": 48}}
SIZES = {"smoke": Sizes(16, 16, 16), "quick": Sizes(16, 32, 32), "full": Sizes(128, 128, 128)}
STRATEGIES: list[Any] = [
    "ddp",
    "zero1",
    "fsdp2",
    "ddp_autocast",
    "ddp_accumulate",
    "ddp_fp16_gradients",
]
EPOCHS = 4


def run(
    ctx: Context,
    *,
    model: list[Model] = ["mlp", "resnet18"],
    weights: File | None = None,
    batch: Size | None = None,
    input_shape: InputShape | None = None,
    strategies: list[
        Literal["ddp", "zero1", "fsdp2", "ddp_autocast", "ddp_accumulate", "ddp_fp16_gradients"]
    ] = STRATEGIES,
    autocast: Literal["auto", "float16", "bfloat16"] = "auto",
    workers: Count = 1,
    steps: Size = 200,
) -> None:
    """
    strategies: `ddp_accumulate` takes each rank's share in two parts.
    autocast: `auto` is bfloat16, or float16 on a GPU that lacks it. GradScaler is used with both.
    workers: DataLoader processes for each rank, in the MLP's training run.
    steps: The length of that run's loss curve.
    """
    half = devices.autocast_dtype(ctx.device) if autocast == "auto" else getattr(torch, autocast)
    precisions = [None, half] if devices.can_autocast(ctx.device, half) else [None]
    if half not in precisions:
        ctx.omit("autocast", f"{ctx.device.type} has none to {half}")
        strategies = [each for each in strategies if each != "ddp_autocast"]
    counts = ranks.rank_counts(ctx.world_size)
    parts = math.lcm(*counts) * (2 if "ddp_accumulate" in strategies else 1)
    if not counts:
        ctx.omit("the strategies and their controls", "one rank is only the baseline")
    for name in model:
        sizes = SIZES[ctx.preset].in_parts(parts)
        work = catalog.load(
            name, sizes, batch=batch, input_shape=input_shape, weights=weights, seed=ctx.seed
        )
        train_without_dropout(work.module)
        work.chunks(parts if counts else 1)  # refuses an uneven batch before anything is measured
        if unused := freeze_unused(work, ctx.device):
            ctx.finding(f"{work.name}: froze {len(unused)} unused parameters, such as {unused[0]}.")
        ctx.table("Models", [work.describe()])
        _compare(ctx, work, {each: data.strategy(each, half) for each in strategies}, counts)
        _in_one_process(ctx, work)
    _train_from_loader(ctx, precisions, workers, steps)


def _compare(
    ctx: Context, work: Workload, strategies: dict[str, Strategy], counts: list[int]
) -> None:
    @cache
    def reference(chunks: int, autocast: torch.dtype | None) -> Reference:
        return Reference(work, chunks, ctx.device, autocast)

    def matches(how: Strategy, count: int, control: str | None = None, **labels: Any) -> bool:
        group, found, allowed = (
            ranks.subgroup(count),
            {"gradients": 0.0, "updated weights": 0.0},
            0.0,
        )
        if ctx.rank < count:
            truth = reference(count * how.accumulate, how.autocast)
            replica = Replica(work, how, ctx.device, group, **truth.adam_options)
            found, allowed = truth.errors(replica, replica.inner), truth.tolerance(how, count)
        labels |= {"model": work.name, "ranks": count}
        if control:
            return ranks.check(ctx, control, found["gradients"], allowed, control=True, **labels)
        return all([ranks.check(ctx, f"{k} match", e, allowed, **labels) for k, e in found.items()])  # noqa: C419

    for name, broken in data.CONTROLS.items() if counts else ():
        matches(broken, counts[-1], control=name)
    _time_one_device(ctx, work, {how.autocast for how in strategies.values()})
    for name, how in strategies.items() if counts else ():
        ctx.progress(f"{work.name}: {name}")
        replicas = {}
        for count in (count for count in counts if matches(how, count, strategy=name)):
            group = ranks.subgroup(count)
            replica = Replica(work, how, ctx.device, group) if ctx.rank < count else None
            _account(ctx, replica, model=work.name, strategy=name, ranks=count)
            if reason := ranks.too_few_cores(ctx, count):
                ctx.omit(f"scaling at {count} ranks", reason)
            else:
                replicas[count] = replica
        if replicas:
            _time_scaling(ctx, work, how, replicas, model=work.name, strategy=name)


def _account(ctx: Context, replica: Replica | None, **labels: Any) -> None:
    """Bytes held and bytes sent, beside theory."""
    for _ in range(2 if replica else 0):  # DDP settles its buckets in the second step
        replica and replica.step()
    held = [each for each in ctx.gather(replica.state_bytes() if replica else None) if each]
    theory = ctx.gather(
        replica and (replica.state_in_theory(), replica.state_in_theory(padded=False))
    )
    (padded, formula), count = theory[0], labels["ranks"]
    for state in padded:
        total = sum(each[state] for each in held)
        ctx.check("state bytes match theory", total - padded[state], 0, state=state, **labels)
        ctx.record("state_per_rank", total / count, unit="B", state=state, **labels)
        ctx.record("state_by_formula", formula[state] / count, unit="B", state=state, **labels)
    seen = traffic.observe(replica.step) if replica else {}
    ranks.record_traffic(ctx, seen, replica.traffic_in_theory() if replica else {}, **labels)
    # A buffer that one of gloo's threads happens to free is not seen to go, which inflates a peak.
    peaks = [replica.peak_bytes(warm=True) for _ in range(3)] if replica else []
    ranks.record_peak(ctx, min(filter(None, peaks), default=None), **labels)


def _time_one_device(ctx: Context, work: Workload, autocasts: set[torch.dtype | None]) -> None:
    plain = Trainer([work.copy(ctx.device)], ctx.device)
    variants: dict[Hashable, Any] = ranks.single_device(ctx, plain.step)
    for half in autocasts - {None}:
        step = Trainer([work.copy(ctx.device)], ctx.device, half).step if ctx.rank == 0 else idle
        variants[f"{ONE_DEVICE}, {str(half).removeprefix('torch.')} autocast"] = step
    timings = ctx.time(variants)
    labels: dict[str, Any] = {"model": work.name, "ranks": 1}
    for key in variants:
        ranks.record_step(ctx, timings, key, work.batch, strategy=key, **labels)
    ranks.record_peak(ctx, plain.peak_bytes(warm=ctx.rank == 0), strategy=ONE_DEVICE, **labels)


def _time_scaling(
    ctx: Context, work: Workload, how: Strategy, replicas: dict[int, Replica | None], **labels: Any
) -> None:
    """Strong scaling shares one batch out. Weak scaling gives each rank a whole one."""
    one = Trainer(work.copy(ctx.device).chunks(how.accumulate), ctx.device, how.autocast)
    variants: dict[Hashable, Any] = {ONE_DEVICE: one.step if ctx.rank == 0 else idle}
    for count, replica in replicas.items():
        silent = (data.for_silent_group(how), ctx.device, ranks.subgroup(count, silent=True))
        variants[count, "strong"] = replica.step if replica else idle
        variants[count, "weak"] = replica.step_on_whole_batch if replica else idle
        variants[count, "silent"] = Replica(work, *silent).step if replica else idle
    timings = ctx.time(variants)
    ranks.record_step(ctx, timings, ONE_DEVICE, work.batch, **labels, ranks=1)
    for count in replicas:
        for scaling, samples in (("strong", work.batch), ("weak", work.batch * count)):
            own = labels | {"ranks": count, "scaling": scaling}
            key = (count, scaling)
            speedup = ranks.record_step(
                ctx, timings, key, samples, baseline_samples=work.batch, **own
            )
            assert speedup is not None
            shares = [100 * x / count for x in speedup["samples"]]
            ctx.record("scaling_efficiency", samples=shares, unit="%", **own)
        pairs = zip(timings.samples[count, "strong"], timings.samples[count, "silent"], strict=True)
        waits = [real - silent for real, silent in pairs]
        ctx.record("communication_wait", samples=waits, unit="s", **labels, ranks=count)


def _in_one_process(ctx: Context, work: Workload) -> None:
    """With fewer than two GPUs, nn.DataParallel would silently do nothing."""
    if ctx.device.type != "cuda" or devices.count("cuda") < 2 or work.batch % 2:
        ctx.omit("nn.DataParallel", "it needs two CUDA GPUs and an even batch")
        return
    labels: dict[str, Any] = {"model": work.name, "strategy": "nn.DataParallel", "ranks": 2}
    variants, error, allowed = {ONE_DEVICE: idle, "both": idle}, 0.0, 0.0
    if ctx.rank == 0:
        truth, own = Reference(work, 2, ctx.device, None), work.copy(ctx.device)
        spread = [data.in_one_process(own, [0, 1])]
        checked = Trainer(spread, ctx.device, None, lambda ps: adam(ps, **truth.adam_options))
        error, allowed = (
            max(truth.errors(checked, own.module).values()),
            truth.tolerance(Strategy(), 2),
        )
        timed = {
            ONE_DEVICE: work.copy(ctx.device),
            "both": data.in_one_process(work.copy(ctx.device), [0, 1]),
        }
        variants = {key: Trainer([each], ctx.device).step for key, each in timed.items()}
    if ranks.check(ctx, "gradients and updated weights match", error, allowed, **labels):
        ranks.record_step(ctx, ctx.time(variants), "both", work.batch, **labels)


def _train_from_loader(ctx: Context, precisions: list[Any], workers: int, steps: int) -> None:
    ctx.progress("mlp: training from a DataLoader")
    work = catalog.load("mlp", Sizes(batch=64).in_parts(ctx.world_size), seed=ctx.seed)
    dataset = Clusters(work.batch * math.ceil(max(steps, 16) / EPOCHS), 784, 10, ctx.seed)
    for autocast in precisions:
        precision = (
            "float32" if autocast is None else f"{str(autocast).removeprefix('torch.')} autocast"
        )
        epochs: dict[int, Any] = {}
        for count in sorted({1, ctx.world_size}):
            labels: dict[str, Any] = {"precision": precision, "ranks": count}
            group = ranks.subgroup(count)
            own = (
                LoaderRun(work, dataset, ctx.device, group, autocast, workers)
                if ctx.rank < count
                else None
            )
            losses = [float(loss) for _ in range(EPOCHS) for loss in own.epoch()] if own else None
            curve = [
                sum(step) / count for step in zip(*filter(None, ctx.gather(losses)), strict=True)
            ]
            ctx.table(
                "Loss curve", [labels | {"step": i + 1, "loss": x} for i, x in enumerate(curve)]
            )
            described = filter(None, ctx.gather(own and {"rank": ctx.rank} | own.describe()))
            ctx.table("Ranks in the training run", [labels | each for each in described])
            learned = ctx.check("loss falls to under half", curve[-1] / curve[0], 0.5, **labels)
            if learned and not ranks.too_few_cores(ctx, count):
                epochs[count] = own.epoch if own else idle
        if not epochs:
            continue
        timings = ctx.time(epochs)
        for count in epochs:
            labels = {"precision": precision, "ranks": count, "workers": workers}
            row = ctx.record_rate(
                "loader_throughput", len(dataset), "samples/s", timings, count, **labels
            )
            row["resources"] = ranks.resources(ctx, count)
