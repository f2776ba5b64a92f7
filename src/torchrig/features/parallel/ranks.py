"""What parallel experiments need of their ranks: subgroups, checks and rows of speed."""

from collections.abc import Callable, Hashable, Iterable
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from torchrig.core.errors import counted
from torchrig.core.metrics import PEAK_MEMORY, SPEEDUP, THROUGHPUT, Metric
from torchrig.core.record import Check, Row
from torchrig.core.spec import rank_counts
from torchrig.features.parallel.traffic import Traffic, mismatch
from torchrig.hardware import devices
from torchrig.params import ONE_DEVICE
from torchrig.torch_internals.fake_process_group import fake_backend
from torchrig.worker import verdicts
from torchrig.worker.context import Context
from torchrig.worker.timing.engine import Timings, Variant

ALL_CORES = "single device, all cores"
COMMUNICATED = Metric("communicated", "B", "lower", discrete=True)


def curve(ctx: Context) -> list[int]:
    """The numbers of ranks, beyond one, that this launch measures."""
    return [ctx.world_size] if ctx.extends_curve else rank_counts(ctx.world_size)


@cache
def subgroup(size: int, *, silent: bool = False) -> Any:
    """The first `size` ranks. All ranks must call this. A silent group's collectives do nothing."""
    return dist.new_group(list(range(size)), backend=fake_backend() if silent else None)


def idle() -> object:
    """What a rank does in a variant that it has no part in."""
    return None


def settle(ctx: Context, own: Iterable[Check]) -> bool:
    """Share the verdict on a list of checks. All ranks call this, with or without any."""
    return ctx.settle(list(own), point="of a strategy", on_ranks=range(ctx.world_size))


def check(
    ctx: Context, name: str, error: float, tolerance: float, *, control: bool = False, **labels: Any
) -> bool:
    """A check that every rank makes."""
    return settle(
        ctx, [verdicts.make(name, error, tolerance, control, labels, ctx.rank_if_several)]
    )


def too_few_cores(ctx: Context, ranks: int) -> str | None:
    if ctx.oversubscribed and ranks > ctx.cores:
        return f"{ranks} ranks would share {ctx.cores} cores, so their times would say nothing"
    return None


def has_spare_cores(ctx: Context) -> bool:
    return ctx.device.type == "cpu" and ctx.cores > torch.get_num_threads()


def on_all_cores(ctx: Context, step: Callable[[], object]) -> Variant:
    return Variant(step, context=partial(devices.switches, threads=ctx.cores))


def single_device(ctx: Context, step: Callable[[], object]) -> dict[Hashable, Variant]:
    """Baselines on rank 0: with one rank's share of the cores, and with all of them."""
    own = step if ctx.rank == 0 else idle
    variants: dict[Hashable, Variant] = {ONE_DEVICE: Variant(own)}
    if has_spare_cores(ctx):
        variants[ALL_CORES] = on_all_cores(ctx, own)
    return variants


def resources(ctx: Context, ranks: int, *, all_cores: bool = False) -> str:
    if ctx.device.type != "cpu":
        return counted(ranks, f"{ctx.device.type} device")
    threads = ctx.cores if all_cores else torch.get_num_threads()
    return f"{counted(ranks, 'CPU rank')} x {counted(threads, 'thread')}"


def record_speed(
    ctx: Context, timings: Timings, key: Hashable, samples: int | None, /, **labels: Any
) -> Row:
    """A step's time and throughput, with its resources. Gives the time's row."""
    all_cores = ALL_CORES in (key, labels.get("strategy"))
    used = resources(ctx, labels["ranks"], all_cores=all_cores)
    row = ctx.record_time(timings, key, **labels)
    row["resources"] = used
    if samples:
        ctx.record_rate(THROUGHPUT, samples, "", timings, key, **labels)["resources"] = used
    return row


def record_step(
    ctx: Context,
    timings: Timings,
    key: Hashable,
    samples: int | None,
    /,
    *,
    baseline: Hashable = ONE_DEVICE,
    baseline_samples: int | None = None,
    **labels: Any,
) -> Row | None:
    """A step's time, throughput and speed-up, with the resources of each side."""
    used = record_speed(ctx, timings, key, samples, **labels)["resources"]
    if key == baseline:
        return None
    more_work = samples / baseline_samples if samples and baseline_samples else 1
    pairs = zip(timings.samples[baseline], timings.samples[key], strict=True)
    row = ctx.record(SPEEDUP, samples=[more_work * a / b for a, b in pairs], **labels)
    row["resources"] = f"{used} against {resources(ctx, 1)}"
    return row


def record_peak(ctx: Context, peak_bytes: int | None, **labels: Any) -> None:
    """Record the largest peak of any rank. An idle rank passes None."""
    if known := [peak for peak in ctx.gather(peak_bytes) if peak is not None]:
        ctx.record(PEAK_MEMORY, max(known), **labels)


def record_traffic(ctx: Context, seen: Traffic, theory: Traffic, **labels: Any) -> bool:
    """Check each rank's traffic in one step against theory, and record rank 0's."""
    passed = check(ctx, "collectives match theory", mismatch(seen, theory), 0, **labels)
    everyone = ctx.gather((seen, theory))
    seen, theory = everyone[0]
    for kind in sorted(seen | theory):
        count, size = seen.get(kind, (0, 0))
        expected_count, expected_size = theory.get(kind, (0, 0))
        line = {"collective": kind, "count": count, "bytes": size}
        line |= {"count in theory": expected_count, "bytes in theory": expected_size}
        ctx.table("Collectives in one step, on rank 0", [labels | line])
    most = max(sum(size for _, size in sent.values()) for sent, _ in everyone)
    ctx.record(COMMUNICATED, most, **labels)
    return passed
