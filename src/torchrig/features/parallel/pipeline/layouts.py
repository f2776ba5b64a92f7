"""Balances a model's pipeline stages, and lists the layouts of its schedules."""

from collections.abc import Mapping
from functools import cached_property

from torch import nn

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
        self.ctx, self.micro_batches = ctx, micro_batches
        self.splitter = Splitter(work.copy(ctx.device))

    def cuts(self, stage_count: int) -> list[int]:
        return self.splitter.balanced(self._layer_times, stage_count)

    @cached_property
    def _layer_times(self) -> list[float]:
        if self.splitter.work.smaller:
            segments = self.splitter.stages(sorted(set(self.splitter.cuts.values())))
            return [sum(p.numel() for p in segment.parameters()) for segment in segments]
        chunk = self.splitter.work.chunks(self.micro_batches)[0]
        with devices.torch_defaults():
            times = self.splitter.segment_times(chunk, BUDGET_S[self.ctx.preset])
        return list(self.ctx.gather(times)[0])


def schedule_layouts(
    ctx: Context, balancer: Balancer, cuts: list[int], schedules: list[str], counts: list[int]
) -> list[Layout]:
    if ctx.world_size == 1:
        ctx.omit("the schedules and their control", "one rank is only the baseline")
        return []
    splitter, work = balancer.splitter, balancer.splitter.work
    checked = Balancer(ctx, work.smaller, balancer.micro_batches) if work.smaller else balancer
    plain = _Stages(splitter, cuts, checked)
    by_schedule = {name: plain for name in ("split", *schedules) if name != "interleaved"}
    if "interleaved" in schedules:
        try:
            finer = balancer.cuts(2 * ctx.world_size)
            by_schedule["interleaved"] = _Stages(splitter, finer, checked)
        except CannotSplit as reason:
            ctx.omit(f"interleaved for {work.name}", str(reason))
    _describe(ctx, by_schedule)
    layouts = []
    for schedule, own in by_schedule.items():
        for count in [1] if schedule == "split" else counts:
            if why := strategy.cannot_schedule(schedule, count, ctx.world_size):
                ctx.omit(f"{schedule} with {count} micro-batches", why)
            else:
                layouts.append(own.layout(schedule, count))
    return layouts


class _Stages:
    """A model's stages for some cuts, and as many stages of the model that is checked."""

    def __init__(self, splitter: Splitter, cuts: list[int], checked: Balancer) -> None:
        self.splitter, self.cuts, self.stages = splitter, cuts, splitter.stages(cuts)
        self.ranks, self.device = checked.ctx.world_size, checked.ctx.device
        checked_cuts = cuts
        if splitter.work.smaller:
            try:
                checked_cuts = checked.cuts(len(self.stages))
            except CannotSplit as reason:
                raise CannotSplit(f"with `check_args`, {reason}") from None
        self.checked = Placement(checked.splitter, checked_cuts, self.device)

    def layout(self, schedule: str, count: int) -> Layout:
        return Layout(
            schedule,
            lambda _: Pipeline(self._placement(), schedule, count),
            labels={"micro_batches": count},
            record=record_pipeline,
            build_checked=lambda _: Pipeline(self.checked, schedule, count),
            state_bytes=max(map(self._state_bytes, range(self.ranks))),
        )

    def _placement(self) -> Placement:
        """A large model's is made for each layout, so that its weights are freed with that."""
        if self.splitter.work.smaller:
            return Placement(self.splitter.for_copy(), self.cuts, self.device)
        return self.checked

    def _state_bytes(self, rank: int) -> int:
        own = nn.ModuleList(self.stages[rank :: self.ranks])
        return large.state_bytes(self.splitter.work.using(own))


def over_two_devices(
    ctx: Context, work: Workload, splitter: Splitter, cuts: list[int]
) -> list[Layout]:
    if len(cuts) != 1 or work.smaller:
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


def _describe(ctx: Context, placements: Mapping[str, _Stages]) -> None:
    places = [f"rank {rank} ({on})" for rank, on in enumerate(ctx.gather(str(ctx.device)))]
    for schedule, placement in placements.items():
        splitter = placement.splitter
        ends = [*map(splitter.name_of, placement.cuts), "the output"]
        for index, (stage, end) in enumerate(zip(placement.stages, ends, strict=True)):
            line = {
                "model": splitter.work.name,
                "strategy": schedule,
                "stage": index,
                "ends with": end,
                "on": places[index % len(places)],
                "parameters": sum(p.numel() for p in stage.parameters()),
            }
            ctx.table("Placement", [line])
    plain = placements["split"]
    if not plain.splitter.work.smaller:
        ctx.table("Layers", stages.layer_summary(plain.splitter.work, plain.stages, places))
