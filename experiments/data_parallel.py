"""Data parallelism: DDP, ZeRO-1 and FSDP2, checked against one process and then timed.

BatchNorm uses each rank's own share of the batch, and the reference works through the same
shares. Dropout is off. The strategies are timed in turns with each other, with one rank, and with
themselves under collectives that do nothing: the difference is the wait on communication.
"""

import math
from typing import Any, Literal

import torch

from torchrig import Context
from torchrig.features.parallel import large, ranks
from torchrig.features.parallel.baselines import Baseline
from torchrig.features.parallel.batch_split import survey_shares
from torchrig.features.parallel.data import layouts, replica
from torchrig.features.parallel.data.loss_curve import train_from_loader
from torchrig.features.parallel.mesh.layouts import measure_on_mesh
from torchrig.features.parallel.runner import measure_each, measure_strategies
from torchrig.hardware import devices
from torchrig.models.workload import Sizes, freeze_unused
from torchrig.params import (
    CheckArgs,
    Count,
    MeshSizes,
    Model,
    Optimizer,
    Size,
)

RANKS = 2
EVERY_GPU = True
EXPECTED_S = {"smoke": 25, "quick": 90}
PRESETS = {"smoke": {"model": ["resnet_small"], "steps": 24}, "quick": {"steps": 48}}
SIZES = {
    "smoke": Sizes(16, 16, 16, resnet="resnet_small"),
    "quick": Sizes(16, 32, 32, mlp_factor=192, resnet="resnet_small"),
    "full": Sizes(128, 128, 128),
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
    if mesh:
        sizes = SIZES[ctx.preset].in_parts(ctx.world_size)
        works = large.load_each(
            ctx, model, sizes, check_args, optimizer=optimizer, **ctx.model_options
        )
        measure_each(ctx, works, lambda work: measure_on_mesh(ctx, work, mesh))
        return
    half = devices.autocast_dtype(ctx.device) if autocast == "auto" else getattr(torch, autocast)
    precisions = [None, half]
    if not devices.can_autocast(ctx.device, half):
        ctx.omit("autocast", f"{ctx.device.type} has none to {half}")
        precisions = [None]
    chosen = {str(name): replica.strategy(name, half) for name in strategies}
    chosen = {name: how for name, how in chosen.items() if how.autocast in precisions}
    parts = 1
    if counts := ranks.curve(ctx):
        parts = math.lcm(*counts) * max((how.accumulate for how in chosen.values()), default=1)
    else:
        ctx.omit("the strategies and their controls", "one rank is only the baseline")
    sizes = SIZES[ctx.preset].in_parts(parts)
    for work in large.load_each(
        ctx, model, sizes, check_args, optimizer=optimizer, **ctx.model_options
    ):
        if work.why_fixed:
            ctx.omit(work.name, f"its batch cannot be split: {work.why_fixed}")
            continue
        work.chunks(parts)  # refuses an uneven batch before anything is measured
        if unused := freeze_unused(work, ctx.device):
            ctx.finding(f"{work.name}: froze {len(unused)} unused parameters, such as {unused[0]}.")
        partly_unused = survey_shares(ctx, work.checked, parts) if counts else []
        usable = layouts.runnable(ctx, work, chosen, partly_unused)
        baselines = [Baseline(autocast=how.autocast) for how in usable.values()]
        measure_strategies(
            ctx, work, layouts.layouts(ctx, work, usable, counts), baselines=baselines
        )
    for precision in precisions:
        train_from_loader(ctx, precision, workers, steps)
