"""Model parallelism: a plain split and three pipeline schedules, against one device.

BatchNorm uses each micro-batch's own statistics, and the reference runs the same micro-batches.
Dropout is off. Micro-batching changes one device's speed too, so that is timed as well. The
prediction replays each schedule with the times that the stages take when no one waits or sends.
"""

from typing import Literal

from torchrig import Context
from torchrig.core.errors import RigError
from torchrig.features.parallel import large
from torchrig.features.parallel.baselines import Baseline
from torchrig.features.parallel.batch_split import survey_shares
from torchrig.features.parallel.graph import CannotSplit
from torchrig.features.parallel.pipeline.layouts import Balancer, over_two_devices, schedule_layouts
from torchrig.features.parallel.runner import measure_each, measure_strategies
from torchrig.models.workload import Sizes, Workload
from torchrig.params import CheckArgs, Model, Optimizer, Size

RANKS = 2
EVERY_GPU = True
EXPECTED_S = {"smoke": 15, "quick": 110}
PRESETS = {
    "smoke": {"model": ["mlp", "resnet_small"], "micro_batches": [4]},
    "quick": {"micro_batches": [2, 4]},
}
SIZES = {
    "smoke": Sizes(batch=8, pixels=16, tokens=16, resnet="resnet_small"),
    "quick": Sizes(batch=8, pixels=32, tokens=32, resnet="resnet_small"),
    "full": Sizes(batch=120, pixels=128, tokens=128, resnet="resnet50"),
}
# The module after which each built-in model is cut into two stages.
TWO_WAY_CUTS = {
    "mlp": ["relu"],
    "resnet18": ["layer2"],
    "resnet50": ["layer2"],
    "resnet_small": ["layer2"],
}
# The `quick` preset's small images give the early layers little work, so its cut comes later.
QUICK_CUTS = TWO_WAY_CUTS | {"resnet50": ["layer3"]}


def run(
    ctx: Context,
    *,
    model: list[Model] = ["mlp", "resnet50"],
    check_args: CheckArgs | None = None,
    optimizer: Optimizer = "Adam",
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
    stage_count = max(ctx.world_size, 2)
    # These are the numbers of micro-batches. The plain split has one, and the schedules the others.
    counts = sorted({1, *micro_batches})
    _, *pipelined_counts = counts
    most_micro_batches = max(counts)
    if cuts:
        has_wrong_count = ctx.world_size > 1 and len(cuts) != stage_count - 1
        if balance or has_wrong_count:
            raise RigError(
                f"cuts: {stage_count} ranks take {stage_count - 1} cuts, and no `balance`. "
                f"Got {cuts}."
            )

    def measure(work: Workload) -> None:
        if work.why_fixed:
            raise CannotSplit(work.why_fixed)
        for count in counts:
            work.chunks(count)  # refuses an uneven batch before anything is measured

        cut_names = cuts
        if not cuts and not balance and stage_count == 2:
            cut_names = _usual_cuts(ctx, work)
        balancer = Balancer(ctx, work, most_micro_batches)
        splitter = balancer.splitter
        positions = splitter.positions(cut_names) if cut_names else balancer.cuts(stage_count)
        # This records an alarm if micro-batching changes the gradient.
        survey_shares(ctx, work.checked, most_micro_batches)

        layouts = over_two_devices(ctx, work, splitter, positions)
        layouts += schedule_layouts(ctx, balancer, positions, list(schedules), pipelined_counts)
        baselines = [Baseline(chunks=count, labels={"micro_batches": count}) for count in counts]
        measure_strategies(ctx, work, layouts, baselines=baselines)

    sizes = SIZES[ctx.preset].with_divisible_batch(*counts)
    works = large.load_each(ctx, model, sizes, check_args, optimizer=optimizer, **ctx.model_options)
    measure_each(ctx, works, measure)


def _usual_cuts(ctx: Context, work: Workload) -> list[str] | None:
    """Where an unchanged built-in model is cut in two. None for any other model."""
    if work.definition:  # the config has defined or changed this model
        return None
    cuts_by_model = QUICK_CUTS if ctx.preset == "quick" else TWO_WAY_CUTS
    return cuts_by_model.get(work.name)
