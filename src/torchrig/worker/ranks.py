"""What every parallel experiment needs of its ranks: subgroups, shared verdicts and fair rows."""

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from torchrig import devices
from torchrig.parallel.traffic import Traffic, mismatch
from torchrig.record import Row
from torchrig.timing.engine import Timings, Variant
from torchrig.worker.context import Context

ONE_DEVICE = "single device"
ALL_CORES = "single device, all cores"


def rank_counts(world_size: int) -> list[int]:
    """The points of a scaling curve beyond one rank."""
    powers = {2**power for power in range(1, world_size.bit_length())}
    return sorted(powers | {world_size} - {1})


@cache
def subgroup(size: int, *, silent: bool = False) -> Any:
    """The first `size` ranks. All ranks must call this. A silent group's collectives do nothing."""
    if silent:
        import torch.testing._internal.distributed.fake_pg  # noqa: F401  (registers the backend)
    return dist.new_group(list(range(size)), backend="fake" if silent else None)


def idle() -> object:
    """What a rank does in a variant that it has no part in."""
    return None


def check(
    ctx: Context, name: str, error: float, tolerance: float, *, control: bool = False, **labels: Any
) -> bool:
    """`ctx.check` on the worst rank's error, so that all ranks take the same way afterwards."""
    worst = max(ctx.gather((error, tolerance)), key=lambda pair: (pair[0] > pair[1], pair[0]))
    return ctx.check(name, *worst, control=control, **labels)


def too_few_cores(ctx: Context, ranks: int) -> str | None:
    if ctx.oversubscribed and ranks > ctx.cores:
        return f"{ranks} ranks would share {ctx.cores} cores, so their times would say nothing"
    return None


def single_device(ctx: Context, step: Callable[[], object]) -> dict[Hashable, Variant]:
    """Baselines on rank 0: with one rank's share of the cores, and with all of them."""
    own = step if ctx.rank == 0 else idle
    variants: dict[Hashable, Variant] = {ONE_DEVICE: Variant(own)}
    if ctx.device.type == "cpu" and ctx.cores > torch.get_num_threads():
        variants[ALL_CORES] = Variant(own, context=partial(devices.switches, threads=ctx.cores))
    return variants


def resources(ctx: Context, ranks: int, *, all_cores: bool = False) -> str:
    if ctx.device.type != "cpu":
        return f"{ranks} {ctx.device.type} device{'s' * (ranks > 1)}"
    threads = ctx.cores if all_cores else torch.get_num_threads()
    return f"{ranks} CPU rank{'s' * (ranks > 1)} x {threads} thread{'s' * (threads > 1)}"


def record_step(
    ctx: Context,
    timings: Timings,
    key: Hashable,
    samples: int,
    /,
    *,
    baseline: Hashable = ONE_DEVICE,
    baseline_samples: int | None = None,
    **labels: Any,
) -> Row | None:
    """A step's time, throughput and speed-up, with the resources of each side."""
    own = resources(ctx, labels["ranks"], all_cores=key == ALL_CORES)
    ctx.record_time(timings, key, **labels)["resources"] = own
    ctx.record_rate("throughput", samples, "samples/s", timings, key, **labels)["resources"] = own
    if key == baseline:
        return None
    more_work = samples / (baseline_samples or samples)
    pairs = zip(timings.samples[baseline], timings.samples[key], strict=True)
    row = ctx.record("speedup", samples=[more_work * a / b for a, b in pairs], unit="x", **labels)
    row["resources"] = f"{own} against {resources(ctx, 1)}"
    return row


def record_peak(ctx: Context, peak_bytes: int | None, **labels: Any) -> None:
    """The fullest rank's. Ranks with no part give None."""
    if known := [peak for peak in ctx.gather(peak_bytes) if peak is not None]:
        ctx.record("peak_memory", max(known), unit="B", **labels)


def record_traffic(ctx: Context, seen: Traffic, theory: Traffic, **labels: Any) -> bool:
    """Check each rank's traffic in one step against theory, and record rank 0's."""
    passed = check(ctx, "collectives match theory", mismatch(seen, theory), 0, **labels)
    everyone = ctx.gather((seen, theory))
    seen, theory = everyone[0]
    rows = [
        labels
        | {"collective": kind}
        | dict(zip(("count", "bytes"), seen.get(kind, (0, 0)), strict=True))
        | dict(zip(("count in theory", "bytes in theory"), theory.get(kind, (0, 0)), strict=True))
        for kind in sorted(seen | theory)
    ]
    ctx.table("Collectives in one step, on rank 0", rows)
    most = max(sum(size for _, size in each.values()) for each, _ in everyone)
    ctx.record("communicated", most, unit="B", **labels)
    return passed
