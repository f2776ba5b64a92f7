"""Model parallelism: a plain split and three pipeline schedules, against one device.

BatchNorm uses each micro-batch's own statistics, and the reference runs the same micro-batches.
Dropout is off. Micro-batching changes one device's speed too, so that is timed as well. The
prediction replays each schedule with the times that the stages take when no one waits or sends.
"""

import statistics
from collections.abc import Hashable
from dataclasses import replace
from functools import cache
from typing import Any, Literal

import torch

from torchrig import Context, Variant, devices
from torchrig.errors import RigError
from torchrig.models import catalog
from torchrig.models.catalog import Sizes
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload, train_without_dropout
from torchrig.numerics import errors
from torchrig.parallel import pipeline, stages, timeline, traffic
from torchrig.parallel.pipeline import Pipeline, Placement, StagesAlone
from torchrig.parallel.stages import CannotSplit, Splitter
from torchrig.params import File, InputShape, Model, Size
from torchrig.timing.engine import Timings
from torchrig.worker import ranks
from torchrig.worker.context import BUDGET_S
from torchrig.worker.ranks import ALL_CORES, ONE_DEVICE, idle

RANKS = 2
PRESETS = {
    "smoke": {"model": ["mlp", "resnet_small"], "micro_batches": [4]},
    "quick": {"micro_batches": [2, 4]},
}
SIZES = {"smoke": Sizes(8, 16, 16), "quick": Sizes(8, 64, 32), "full": Sizes(120, 128, 128)}
TWO_WAY_CUTS = {"mlp": ["relu"], **{f"resnet{n}": ["layer2"] for n in ("18", "50", "_small")}}
CHUNKED = "single device, micro-batched"


def run(
    ctx: Context,
    *,
    model: list[Model] = ["mlp", "resnet50"],
    weights: File | None = None,
    batch: Size | None = None,
    input_shape: InputShape | None = None,
    cuts: list[str] | None = None,
    balance: bool = False,
    schedules: list[Literal["gpipe", "1f1b", "interleaved"]] = ["gpipe", "1f1b", "interleaved"],
    micro_batches: list[Size] = [2, 4, 8],
) -> None:
    """
    cuts: The modules after which a new stage starts: one fewer than the ranks.
    balance: Take the cuts from measured layer times, as for any model with no usual cut.
    schedules: Run beside the plain split. `interleaved` has two balanced stages on each rank.
    micro_batches: The counts to sweep. Each must divide the batch.
    """
    ways, reasons = max(ctx.world_size, 2), []
    if cuts and (balance or (len(cuts) != ways - 1 and ctx.world_size > 1)):
        raise RigError(f"cuts: {ways} ranks take {ways - 1} cuts, and no `balance`. Got {cuts}.")
    counts = sorted(set(micro_batches) - {1})
    for name in model:
        sizes = SIZES[ctx.preset].in_parts(*counts)
        work = catalog.load(
            name, sizes, batch=batch, input_shape=input_shape, weights=weights, seed=ctx.seed
        )
        train_without_dropout(work.module)
        for count in counts:
            work.chunks(count)  # refuses an uneven batch before anything is measured
        ctx.table("Models", [work.describe()])
        usual = TWO_WAY_CUTS.get(name) if ways == 2 and not balance else None
        try:
            _study(ctx, work, cuts or usual, schedules, counts)
        except CannotSplit as reason:
            reasons.append(f"{work.name} cannot be split: {reason}")
            ctx.omit(work.name, f"it cannot be split: {reason}")
    if len(reasons) == len(model):
        ctx.skip("; ".join(reasons) + ".")


def _study(
    ctx: Context, work: Workload, cuts: list[str] | None, schedules: list[Any], counts: list[int]
) -> None:
    splitter = Splitter(work.copy(ctx.device))
    own, ways = splitter.work, max(ctx.world_size, 2)

    @cache
    def layer_times() -> list[float]:
        chunk = own.chunks(max(counts, default=1))[0]
        return ctx.gather(splitter.segment_times(chunk, BUDGET_S[ctx.preset]))[0]

    positions = splitter.positions(cuts) if cuts else splitter.balanced(layer_times(), ways)
    whole = Trainer([work.copy(ctx.device)], ctx.device)
    variants: dict[Hashable, Any] = ranks.single_device(ctx, whole.step)
    peaks = {(ONE_DEVICE, 1): whole}
    for count in counts:
        peaks[CHUNKED, count] = chunked = Trainer(whole.chunks[0].chunks(count), ctx.device)
        chunked.optimizer = whole.optimizer
        variants[CHUNKED, count] = chunked.step if ctx.rank == 0 else idle
    if len(positions) == 1:
        variants |= _over_two_devices(ctx, work, positions)
    pipelines: dict[tuple[str, int], Pipeline] = {}
    if ctx.world_size == 1:
        ctx.omit("the schedules and their control", "one rank is only the baseline")
    else:
        placements = dict.fromkeys(
            ["split", "gpipe", "1f1b"], Placement(splitter, positions, ctx.device)
        )
        try:
            if "interleaved" in schedules:
                finer = splitter.balanced(layer_times(), 2 * ways)
                placements["interleaved"] = Placement(splitter, finer, ctx.device)
        except CannotSplit as reason:
            ctx.omit(f"interleaved for {work.name}", str(reason))
        wanted = [("split", 1), *((s, m) for s in schedules if s in placements for m in counts)]
        _describe(ctx, splitter, {s: placements[s] for s, _ in wanted})
        pipelines = _checked_pipelines(ctx, placements, wanted)
    for (strategy, count), trainer in peaks.items():
        peak = trainer.peak_bytes() if ctx.rank == 0 else None
        ranks.record_peak(
            ctx, peak, model=work.name, strategy=strategy, micro_batches=count, ranks=1
        )
    for (schedule, count), each in pipelines.items():
        labels = {"model": work.name, "strategy": schedule, "micro_batches": count, "ranks": ways}
        ranks.record_traffic(ctx, traffic.observe(each.step), each.traffic_in_theory(), **labels)
        ranks.record_peak(ctx, each.peak_bytes(), **labels)
    if reason_not_to := ranks.too_few_cores(ctx, ctx.world_size):
        ctx.omit("the pipelines' times", reason_not_to)
        pipelines = {}
    _time(ctx, work, variants, pipelines)


def _describe(ctx: Context, splitter: Splitter, placements: dict[str, Placement]) -> None:
    places = [f"rank {rank} ({on})" for rank, on in enumerate(ctx.gather(str(ctx.device)))]
    for schedule, placement in placements.items():
        ends = [*map(splitter.name_of, placement.cuts), "the output"]
        rows = [
            {"model": splitter.work.name, "strategy": schedule, "stage": index, "ends with": end}
            | {
                "on": places[index % len(places)],
                "parameters": sum(map(torch.numel, s.parameters())),
            }
            for index, (s, end) in enumerate(zip(placement.stages, ends, strict=True))
        ]
        ctx.table("Placement", rows)
    ctx.table("Layers", stages.layer_summary(splitter.work, placements["split"].stages, places))


def _checked_pipelines(
    ctx: Context, placements: dict[str, Placement], wanted: list[tuple[str, int]]
) -> dict[tuple[str, int], Pipeline]:
    work, passed = placements["split"].splitter.work, {}
    ctx.progress(f"{work.name}: checks")
    allowed = errors.tolerance(next(work.module.parameters()).dtype)
    expected = cache(lambda count: pipeline.on_one_device(work, count))
    for schedule, count in wanted:
        if reason := pipeline.cannot_schedule(schedule, count, ctx.world_size):
            ctx.omit(f"{schedule} with {count} micro-batches", reason)
            continue
        each = Pipeline(placements[schedule], schedule, count)
        labels: dict[str, Any] = {
            "model": work.name,
            "strategy": schedule,
            "micro_batches": count,
            "ranks": ctx.world_size,
        }
        found = each.errors(*expected(count))
        if all([ranks.check(ctx, f"{k} match", e, allowed, **labels) for k, e in found.items()]):  # noqa: C419
            passed[schedule, count] = each
    count = max(count for _, count in wanted)
    error = Pipeline(placements["split"], "gpipe", count, drop_one=True).errors(*expected(count))
    ranks.check(
        ctx, "dropped micro-batch", error["gradients"], allowed, control=True, model=work.name
    )
    return passed


def _over_two_devices(ctx: Context, work: Workload, positions: list[int]) -> dict[Hashable, Any]:
    if devices.count(ctx.device.type) < 2:
        ctx.omit("one process over two devices", "it needs two GPUs")
        return {}
    step, error, key = idle, 0.0, ("split in one process", 1)
    if ctx.rank == 0:
        splitter = Splitter(work.copy(ctx.device))
        own, places = splitter.work, [torch.device(ctx.device.type, index) for index in (0, 1)]
        _, expected = pipeline.on_one_device(own, 1)
        module = stages.OverDevices(splitter.stages(positions), places)
        inputs = tuple(own.tensors.values())
        spread = replace(own, module=module, args=inputs, kwargs={}, criterion=splitter.loss)
        trainer = Trainer([spread], ctx.device)
        step, error = trainer.step, errors.worst_error(trainer.checked_step(own.module), expected)
    labels: dict[str, Any] = {
        "model": work.name,
        "strategy": key[0],
        "micro_batches": 1,
        "ranks": 2,
    }
    allowed = errors.tolerance(next(work.module.parameters()).dtype)
    return {key: step} if ranks.check(ctx, "gradients match", error, allowed, **labels) else {}


def _time(
    ctx: Context,
    work: Workload,
    variants: dict[Hashable, Any],
    pipelines: dict[tuple[str, int], Pipeline],
) -> None:
    ctx.progress(f"{work.name}: timing")
    alone = {(p.placement, m): StagesAlone(p.placement, m) for (_, m), p in pipelines.items()}
    # A set-up, even an empty one, makes each sample one step that starts on all ranks together.
    marked = {key: Variant(each.step, setup=idle) for key, each in (pipelines | alone).items()}
    timings = ctx.time(variants | marked)
    for key in (*variants, *pipelines):
        strategy, count = key if isinstance(key, tuple) else (key, 1)
        ways = 1 if strategy in (ONE_DEVICE, ALL_CORES, CHUNKED) else max(ctx.world_size, 2)
        labels = {"model": work.name, "strategy": strategy, "micro_batches": count, "ranks": ways}
        ranks.record_step(ctx, timings, key, work.batch, **labels)
        if ways > 1:
            same_chunks = (CHUNKED, count) if count > 1 else ONE_DEVICE
            pairs = list(zip(timings.samples[key], timings.samples[same_chunks], strict=True))
            if count == 1:
                ctx.record(
                    "overhead", samples=[100 * (a / b - 1) for a, b in pairs], unit="%", **labels
                )
            else:
                ctx.record(
                    "gain_from_pipelining", samples=[b / a for a, b in pairs], unit="x", **labels
                )
        if isinstance(key, tuple) and key in pipelines:
            each = pipelines[key]
            _explain(ctx, timings, key, each, alone[each.placement, count], labels)


def _explain(
    ctx: Context, timings: Timings, key: Hashable, each: Pipeline, alone: StagesAlone, labels: Any
) -> None:
    """The measured step and bubble, beside the formula and beside a prediction."""
    seconds = timings.samples[key]
    measured = list(zip(*ctx.gather(each.recorder.last(len(seconds))), strict=True))
    unhindered = zip(*ctx.gather(alone.recorder.last(len(seconds))), strict=True)
    orders = [[task for task, _, _ in spans] for spans in measured[0]]
    predicted = [
        timeline.simulate(orders, [{task: b - a for task, a, b in spans} for spans in step])
        for step in unhindered
    ]
    ends = [max(spans[-1][2] for spans in step) for step in predicted]
    ctx.record("predicted_time", samples=ends, unit="s", **labels)
    gaps = [real - end for real, end in zip(seconds, ends, strict=True)]
    ctx.record("unexplained_time", samples=gaps, unit="s", **labels)
    for metric, steps in (("bubble", measured), ("predicted_bubble", predicted)):
        ctx.record(
            metric, samples=[100 * timeline.bubble(step) for step in steps], unit="%", **labels
        )
    ideal = timeline.ideal_bubble(ctx.world_size, each.micro_batches, len(each.placement.own))
    ctx.record("ideal_bubble", 100 * ideal, unit="%", **labels)
    typical = measured[seconds.index(statistics.median_low(seconds))]
    rows = [
        labels | {"rank": rank, **task._asdict(), "start_s": start, "end_s": end}
        for rank, spans in enumerate(typical)
        for task, start, end in spans
    ]
    ctx.table("Timeline", rows)
