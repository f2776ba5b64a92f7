"""The collectives that every strategy is made of, over message sizes.

Each result is checked exactly before it is timed. Size and bus bandwidth are those of nccl-tests.
A straight line through each round's times gives a latency and a bandwidth.
"""

from functools import partial
from typing import Any, Literal

from torchrig import Context, Metric
from torchrig.checks.step import Comparison
from torchrig.core.bus_bandwidth import bus_factor
from torchrig.core.record import MISSED_CONTROL
from torchrig.features.parallel import collectives, ranks
from torchrig.features.parallel.collectives import Collective
from torchrig.features.parallel.rank_group import RankGroup
from torchrig.params import Size

RANKS = 2
EVERY_GPU = True
EXPECTED_S = {"smoke": 8, "quick": 15}
PRESETS = {
    "smoke": {"sizes": [1024, 1048576]},
    "quick": {"sizes": [1024, 16384, 262144, 4194304, 16777216]},
}
OPERATIONS: list[Any] = [
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "broadcast",
    "send_receive",
    "all_to_all",
]
BUS_BANDWIDTH = Metric("bus_bandwidth", "GB/s", "higher")
FITTED_LATENCY = Metric("fitted_latency", "s", "lower")
FITTED_BANDWIDTH = Metric("fitted_bus_bandwidth", "GB/s", "higher")
_FLOAT32_BYTES = 4


def run(
    ctx: Context,
    *,
    sizes: list[Size] = [1024, 16384, 262144, 4194304, 67108864, 268435456],
    operations: list[
        Literal[
            "all_reduce", "all_gather", "reduce_scatter", "broadcast", "send_receive", "all_to_all"
        ]
    ] = OPERATIONS,
) -> None:
    """
    sizes: Bytes of the whole buffer. Each is rounded up to equal float32 shares.
    operations: `send_receive` passes a buffer round a ring.
    """
    if ctx.world_size == 1:
        ctx.skip("A collective needs at least two ranks.")
    for count in ranks.counts_to_measure(ctx):
        rounded_sizes = sorted(
            {_FLOAT32_BYTES * collectives.elements(size, count) for size in sizes}
        )
        control_group = _set_up(ctx, "all_reduce", rounded_sizes[0], count)
        if not control_group.check(_check_without_running, {"ranks": count}, control=True):
            ctx.omit(f"times at {count} ranks", MISSED_CONTROL)
            continue
        for operation in dict.fromkeys(operations):
            _measure(ctx, operation, rounded_sizes, count)


def _measure(ctx: Context, operation: str, sizes: list[int], count: int) -> None:
    """Check one operation on `count` ranks at each size, and time the sizes that pass."""
    ctx.progress(f"{operation} on {count} ranks")
    labels: dict[str, Any] = {"operation": operation, "ranks": count}
    calls = {}
    for size in sizes:
        group = _set_up(ctx, operation, size, count)
        if group.check(_run_and_check, labels | {"bytes": size}):
            calls[size] = group.variant(lambda collective: collective.call)

    reason = ranks.too_few_cores(ctx, count)
    if reason:
        ctx.omit(f"times at {count} ranks", reason)
    elif calls:
        _time(ctx, calls, operation, count)


def _set_up(ctx: Context, operation: str, size: int, count: int) -> RankGroup[Collective]:
    return RankGroup(ctx, count, partial(collectives.make, operation, size, device=ctx.device))


def _run_and_check(collective: Collective) -> list[Comparison]:
    collective.call()
    return [Comparison("result is exact", collective.error(), 0)]


def _check_without_running(collective: Collective) -> list[Comparison]:
    """The control: the collective has not run, so the check must find its result wrong."""
    return [Comparison("missing all-reduce", collective.error(), 0)]


def _time(ctx: Context, calls: dict[int, Any], operation: str, count: int) -> None:
    timings = ctx.time(calls)
    factor = bus_factor(operation, count)
    labels: dict[str, Any] = {"operation": operation, "ranks": count}
    for size in calls:
        ctx.record_time(timings, size, **labels, bytes=size)
        row = ctx.record_rate(
            BUS_BANDWIDTH, factor * size / 1e9, "GB/s", timings, size, **labels, bytes=size
        )
        row["resources"] = ranks.resources(ctx, count)

    fit_name = f"the fit for {operation} on {count} ranks"
    if len(calls) < 2:
        ctx.omit(fit_name, "it needs at least two sizes")
        return
    # A line is fitted to each round's times, which gives the fit an interval. A line's slope is in
    # seconds per byte, so only one that rises gives a bandwidth.
    rounds = zip(*timings.samples.values(), strict=True)
    fits = [collectives.fit(list(calls), times) for times in rounds]
    rising = [(latency, slope) for latency, slope in fits if slope > 0]
    mostly_rises = len(rising) >= 0.9 * len(fits)
    if not mostly_rises:
        ctx.omit(fit_name, "time does not grow over these sizes; add larger ones")
        return
    ctx.record(FITTED_LATENCY, samples=[latency for latency, _ in rising], **labels)
    rates = [factor / slope / 1e9 for _, slope in rising]
    ctx.record(FITTED_BANDWIDTH, samples=rates, **labels)
