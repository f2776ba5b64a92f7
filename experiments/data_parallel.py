"""Data parallelism: DDP, ZeRO-1 and FSDP2, checked against one process and then timed.

BatchNorm uses each rank's own share of the batch, and the reference works through the same
shares. Dropout is off. The strategies are timed in turns with each other, with one rank, and with
themselves under collectives that do nothing: the difference is the wait on communication.
"""

import math
from collections.abc import Iterator
from typing import Any, Literal

import torch

from torchrig import Context
from torchrig.core.record import ONLY_BASELINE
from torchrig.features.parallel import large, ranks
from torchrig.features.parallel.baselines import Baseline
from torchrig.features.parallel.batch_split import freeze_and_report_unused, survey_shares
from torchrig.features.parallel.data import replica
from torchrig.features.parallel.data.layouts import keep_runnable, list_layouts
from torchrig.features.parallel.data.loss_curve import train_from_loader
from torchrig.features.parallel.graph import CannotSplit
from torchrig.features.parallel.mesh.layouts import measure_on_mesh
from torchrig.features.parallel.runner import measure_each, measure_strategies
from torchrig.hardware import devices
from torchrig.models.workload import Sizes, Workload
from torchrig.params import CheckArgs, Count, MeshSizes, Model, Optimizer, Size

RANKS = 2
EVERY_GPU = True
EXPECTED_S = {"smoke": 25, "quick": 90}
PRESETS = {"smoke": {"model": ["resnet_small"], "steps": 24}, "quick": {"steps": 48}}
SIZES = {
    "smoke": Sizes(batch=16, pixels=16, tokens=16, resnet="resnet_small"),
    "quick": Sizes(batch=16, pixels=32, tokens=32, mlp_factor=192, resnet="resnet_small"),
    "full": Sizes(batch=128, pixels=128, tokens=128),
}
STRATEGIES: list[Any] = [
    "ddp",
    "zero1",
    "fsdp2",
    "ddp_autocast",
    "ddp_accumulate",
    "ddp_fp16_gradients",
]


def run(
    ctx: Context,
    *,
    model: list[Model] = ["mlp", "resnet18"],
    check_args: CheckArgs | None = None,
    optimizer: Optimizer = "Adam",
    strategies: list[
        Literal["ddp", "zero1", "fsdp2", "ddp_autocast", "ddp_accumulate", "ddp_fp16_gradients"]
    ] = STRATEGIES,
    autocast: Literal["auto", "float16", "bfloat16"] = "auto",
    workers: Count = 1,
    steps: Size = 200,
    mesh: MeshSizes | None = None,
) -> None:
    """
    strategies: `ddp_accumulate` takes each rank's share in two parts.
    autocast: `auto` is bfloat16, or float16 on a GPU that lacks it. GradScaler is for fp32 weights.
    workers: DataLoader processes for each rank, in the MLP's training run.
    steps: The length of that run's loss curve.
    """

    def load_models(batch_parts: int) -> Iterator[Workload]:
        sizes = SIZES[ctx.preset].with_divisible_batch(batch_parts)
        return large.load_each(
            ctx, model, sizes, check_args, optimizer=optimizer, **ctx.model_options
        )

    if mesh:
        measure_each(
            ctx, load_models(ctx.world_size), lambda work: measure_on_mesh(ctx, work, mesh)
        )
        return

    half = devices.autocast_dtype(ctx.device) if autocast == "auto" else getattr(torch, autocast)
    precisions = [None, half]  # None is without autocast
    if not devices.can_autocast(ctx.device, half):
        ctx.omit("autocast", f"{ctx.device.type} has none to {half}")
        precisions = [None]
    chosen = {str(name): replica.strategy(name, half) for name in strategies}
    chosen = {name: options for name, options in chosen.items() if options.autocast in precisions}

    # One batch must divide equally for every number of ranks and every strategy.
    rank_counts = ranks.counts_to_measure(ctx)
    if rank_counts:
        accumulation = max((options.accumulate for options in chosen.values()), default=1)
        batch_parts = math.lcm(*rank_counts) * accumulation
    else:
        ctx.omit("the strategies and their controls", ONLY_BASELINE)
        batch_parts = 1

    works = load_models(batch_parts)
    measure_each(ctx, works, lambda work: _measure(ctx, work, chosen, rank_counts, batch_parts))
    for precision in precisions:
        train_from_loader(ctx, precision, workers, steps)


def _measure(
    ctx: Context,
    work: Workload,
    strategies: dict[str, replica.Strategy],
    rank_counts: list[int],
    batch_parts: int,
) -> None:
    if work.why_fixed:
        raise CannotSplit(work.why_fixed)
    work.chunks(batch_parts)  # refuses an uneven batch before anything is measured
    freeze_and_report_unused(ctx, work)
    # These are the parameters that only some of the batch's shares use.
    partly_unused = survey_shares(ctx, work.checked, batch_parts) if rank_counts else []

    runnable = keep_runnable(ctx, work, strategies, partly_unused)
    layouts = list_layouts(ctx, work, runnable, rank_counts)
    baselines = [Baseline(autocast=options.autocast) for options in runnable.values()]
    measure_strategies(ctx, work, layouts, baselines=baselines)
