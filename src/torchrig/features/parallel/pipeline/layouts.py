"""Balances a model's pipeline stages, and lists the layouts of its schedules."""

from collections.abc import Mapping
from functools import cached_property

from torch import nn

from torchrig.core.record import ONLY_BASELINE
from torchrig.features.parallel import large
from torchrig.features.parallel.graph import CannotSplit
from torchrig.features.parallel.layout import Layout
from torchrig.features.parallel.pipeline import stages, strategy
from torchrig.features.parallel.pipeline.bubbles import record_pipeline, record_split
from torchrig.features.parallel.pipeline.placement import Placement
from torchrig.features.parallel.pipeline.stages import Splitter
from torchrig.features.parallel.pipeline.strategy import Pipeline
from torchrig.features.parallel.pipeline.two_devices import SplitOverDevices
from torchrig.hardware import devices
from torchrig.models.workload import Workload
from torchrig.worker.context import BUDGET_S, Context


class Balancer:
    """Chooses cuts from rank 0's layer times, so that all ranks choose alike.

    A large model cannot be timed whole, and is balanced by its weights.
    """

    def __init__(self, ctx: Context, work: Workload, micro_batches: int) -> None:
        self.ctx = ctx
        self.micro_batches = micro_batches
        self.splitter = Splitter(work.copy(ctx.device))

    def cuts(self, stage_count: int) -> list[int]:
        return self.splitter.balanced(self._segment_costs, stage_count)

    @cached_property
    def _segment_costs(self) -> list[float]:
        """The cost of each segment between two possible cuts, in seconds or in parameters."""
        if self.splitter.work.is_large:
            segments = self.splitter.stages(sorted(set(self.splitter.cuts.values())))
            return [sum(p.numel() for p in segment.parameters()) for segment in segments]
        chunk = self.splitter.work.chunks(self.micro_batches)[0]
        with devices.torch_defaults():
            times = self.splitter.segment_times(chunk, BUDGET_S[self.ctx.preset])
        return list(self.ctx.gather(times)[0])


def schedule_layouts(
    ctx: Context, balancer: Balancer, cuts: list[int], schedules: list[str], counts: list[int]
) -> list[Layout]:
    """Return a layout for each schedule at each of the `counts` of micro-batches.

    The first layout is always "split", which has one micro-batch and so no pipelining.
    """
    if ctx.world_size == 1:
        ctx.omit("the schedules and their control", ONLY_BASELINE)
        return []
    partitions = _partition_for_each(ctx, balancer, cuts, schedules)
    _record_placement(ctx, partitions)

    layouts = []
    for schedule, partition in partitions.items():
        schedule_counts = [1] if schedule == "split" else counts
        for count in schedule_counts:
            reason = strategy.cannot_schedule(schedule, count, ctx.world_size)
            if reason:
                ctx.omit(f"{schedule} with {count} micro-batches", reason)
            else:
                layouts.append(partition.layout(schedule, count))
    return layouts


def _partition_for_each(
    ctx: Context, balancer: Balancer, cuts: list[int], schedules: list[str]
) -> dict[str, "_Partition"]:
    """All schedules share one partition, except `interleaved`, which has two stages on a rank."""
    splitter = balancer.splitter
    work = splitter.work
    checked = Balancer(ctx, work.smaller, balancer.micro_batches) if work.smaller else balancer

    plain = _Partition(splitter, cuts, checked)
    partitions = {name: plain for name in ("split", *schedules) if name != "interleaved"}
    if "interleaved" in schedules:
        try:
            finer_cuts = balancer.cuts(2 * ctx.world_size)
            partitions["interleaved"] = _Partition(splitter, finer_cuts, checked)
        except CannotSplit as reason:
            ctx.omit(f"interleaved for {work.name}", str(reason))
    return partitions


class _Partition:
    """A model that is cut into stages, from which a layout is made for each schedule.

    `checked` balances the model that the checks run on. That is the same model, unless it is large.
    A large model's checks run on a smaller one, which is cut into the same number of stages.
    """

    def __init__(self, splitter: Splitter, cuts: list[int], checked: Balancer) -> None:
        self.splitter = splitter
        self.cuts = cuts
        self.stages = splitter.stages(cuts)
        self.ranks = checked.ctx.world_size
        self.device = checked.ctx.device

        checked_cuts = cuts
        if splitter.work.is_large:
            try:
                checked_cuts = checked.cuts(len(self.stages))
            except CannotSplit as reason:
                raise CannotSplit(f"with `check_args`, {reason}") from None
        self.checked_placement = Placement(checked.splitter, checked_cuts, self.device)

    def layout(self, schedule: str, count: int) -> Layout:
        return Layout(
            schedule,
            lambda _: Pipeline(self._timed_placement(), schedule, count),
            labels={"micro_batches": count},
            record=record_pipeline,
            build_checked=lambda _: Pipeline(self.checked_placement, schedule, count),
            state_bytes=max(map(self._state_bytes, range(self.ranks))),
        )

    def _timed_placement(self) -> Placement:
        """Each layout of a large model gets a new placement, whose weights are freed with it."""
        if self.splitter.work.is_large:
            return Placement(self.splitter.for_copy(), self.cuts, self.device)
        return self.checked_placement  # any other model is both checked and timed

    def _state_bytes(self, rank: int) -> int:
        local_stages = nn.ModuleList(self.stages[rank :: self.ranks])
        return large.state_bytes(self.splitter.work.using(local_stages))


def over_two_devices(
    ctx: Context, work: Workload, splitter: Splitter, cuts: list[int]
) -> list[Layout]:
    """The layout in which one process drives two stages on two devices, if it can run."""
    if len(cuts) != 1 or work.is_large:
        return []
    if devices.count(ctx.device.type) < 2:
        ctx.omit("one process over two devices", "it needs two GPUs")
        return []
    if not splitter.stages_are_apart(cuts):
        ctx.omit(f"one process over two devices for {work.name}", "its stages share tensors")
        return []
    layout = Layout(
        "split in one process",
        lambda _: SplitOverDevices(work, cuts, ctx.device),
        ranks=2,
        labels={"micro_batches": 1},
        record=record_split,
        one_process=True,
    )
    return [layout]


def _record_placement(ctx: Context, partitions: Mapping[str, _Partition]) -> None:
    """Fill the tables that say where each stage and each layer runs."""
    places = [f"rank {rank} ({device})" for rank, device in enumerate(ctx.gather(str(ctx.device)))]
    for schedule, partition in partitions.items():
        splitter = partition.splitter
        ends = [*map(splitter.name_of, partition.cuts), "the output"]
        for index, (stage, end) in enumerate(zip(partition.stages, ends, strict=True)):
            line = {
                "model": splitter.work.name,
                "strategy": schedule,
                "stage": index,
                "ends with": end,
                "on": places[index % len(places)],
                "parameters": sum(p.numel() for p in stage.parameters()),
            }
            ctx.table("Placement", [line])

    plain = partitions["split"]
    if not plain.splitter.work.is_large:
        ctx.table("Layers", stages.layer_summary(plain.splitter.work, plain.stages, places))
