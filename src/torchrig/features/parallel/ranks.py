"""What parallel experiments need of their ranks: subgroups, cores, and rows of speed."""

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from torchrig.core.errors import counted
from torchrig.core.metrics import PEAK_MEMORY, SPEEDUP, THROUGHPUT
from torchrig.core.record import Row
from torchrig.core.spec import rank_counts
from torchrig.hardware import devices
from torchrig.params import ONE_DEVICE
from torchrig.torch_internals.fake_process_group import fake_backend
from torchrig.worker.context import Context
from torchrig.worker.timing.engine import Timings, Variant

ALL_CORES = "single device, all cores"


def counts_to_measure(ctx: Context) -> list[int]:
    """The numbers of ranks, beyond one, that this launch measures."""
    return [ctx.world_size] if ctx.extends_curve else rank_counts(ctx.world_size)


@cache
def subgroup(size: int, *, silent: bool = False) -> Any:
    """The first `size` ranks. All ranks must call this. A silent group's collectives do nothing."""
    return dist.new_group(list(range(size)), backend=fake_backend() if silent else None)


def idle() -> object:
    """What a rank does in a variant that it has no part in."""
    return None


def too_few_cores(ctx: Context, ranks: int) -> str | None:
    """Why this many ranks cannot be timed here, or None if they can."""
    if ctx.oversubscribed and ranks > ctx.cores:
        return f"{ranks} ranks would share {ctx.cores} cores, so their times would say nothing"
    return None


def has_spare_cores(ctx: Context) -> bool:
    """Whether a CPU rank that ran alone could use more cores than its share."""
    return ctx.device.type == "cpu" and ctx.cores > torch.get_num_threads()


def on_all_cores(ctx: Context, step: Callable[[], object]) -> Variant:
    return Variant(step, context=partial(devices.switches, threads=ctx.cores))


def resources(ctx: Context, ranks: int, *, all_cores: bool = False) -> str:
    """Describe what a step ran on, such as "2 CPU ranks x 4 threads"."""
    if ctx.device.type != "cpu":
        return counted(ranks, f"{ctx.device.type} device")
    threads = ctx.cores if all_cores else torch.get_num_threads()
    return f"{counted(ranks, 'CPU rank')} x {counted(threads, 'thread')}"


def record_speed(
    ctx: Context, timings: Timings, key: Hashable, samples: int | None, /, **labels: Any
) -> Row:
    """Record a step's time and throughput, with its resources. Returns the time's row.

    `key` names the step in `timings`, and `samples` is the size of its batch, if that is known.
    """
    all_cores = ALL_CORES in (key, labels.get("strategy"))
    used_resources = resources(ctx, labels["ranks"], all_cores=all_cores)
    row = ctx.record_time(timings, key, **labels)
    row["resources"] = used_resources
    if samples:
        throughput_row = ctx.record_rate(THROUGHPUT, samples, "", timings, key, **labels)
        throughput_row["resources"] = used_resources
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
    """Record a step's time, throughput and speed-up, with the resources of each side.

    `key` and `baseline` name two steps in `timings`, whose batches have `samples` and
    `baseline_samples` samples. If the step has the larger batch, as in weak scaling, its speed-up
    is that much larger. Returns the speed-up's row, or None for the baseline itself.
    """
    used_resources = record_speed(ctx, timings, key, samples, **labels)["resources"]
    if key == baseline:
        return None

    work_ratio = samples / baseline_samples if samples and baseline_samples else 1
    pairs = zip(timings.samples[baseline], timings.samples[key], strict=True)
    speedups = [work_ratio * baseline_s / step_s for baseline_s, step_s in pairs]
    row = ctx.record(SPEEDUP, samples=speedups, **labels)
    row["resources"] = f"{used_resources} against {resources(ctx, 1)}"
    return row


def record_peak(ctx: Context, peak_bytes: int | None, **labels: Any) -> None:
    """Record the largest peak of any rank. An idle rank passes None."""
    peaks = [peak for peak in ctx.gather(peak_bytes) if peak is not None]
    if peaks:
        ctx.record(PEAK_MEMORY, max(peaks), **labels)
