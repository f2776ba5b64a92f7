"""Whether models, variants, parallel strategies or commands learn the same, over several seeds.

Each arm and seed is a job of its own, which gets only its own value of each list below. Arms that
share a seed share their first weights and their order of data, and are compared in pairs with the
first arm. The verdict is drawn from all those jobs, so `seeds`, `margin` and `target` rerun none.
Nor does another `metric`, since a command's logs are kept.
"""

from typing import Literal

import torch

from torchrig import Context
from torchrig.core.errors import RigError
from torchrig.features.convergence.command_run import train_command
from torchrig.features.convergence.curve import record_curve
from torchrig.features.convergence.model_run import Recipe, batches_for, train_model
from torchrig.hardware import devices
from torchrig.models import catalog
from torchrig.models.training_loop import Schedule
from torchrig.models.workload import Sizes
from torchrig.params import Command, Count, Data, File, InputShape, Model, Optimizer, Positive, Size

ARMS = True
EXPECTED_S = {"smoke": 5, "quick": 30}
PRESETS = {"smoke": {"model": ["mlp"], "steps": 20, "seeds": 2}}
SIZES = {
    "smoke": Sizes(batch=16, pixels=16, tokens=16, resnet="resnet_small"),
    "quick": Sizes(batch=16, pixels=32, tokens=64, mlp_factor=4, resnet="resnet_small"),
    "full": Sizes(batch=32, pixels=64, tokens=256, mlp_factor=4),
}


def run(
    ctx: Context,
    *,
    model: list[Model] = ["gpt_small"],
    variants: list[
        Literal[
            "plain",
            "autocast",
            "compile",
            "checkpointing",
            "autocast+compile",
            "autocast+checkpointing",
            "compile+checkpointing",
            "autocast+compile+checkpointing",
        ]
    ]
    | None = None,
    strategies: list[
        Literal[
            "single device",
            "ddp",
            "zero1",
            "fsdp2",
            "ddp_autocast",
            "ddp_accumulate",
            "ddp_fp16_gradients",
            "dtensor",
        ]
    ]
    | None = None,
    commands: dict[str, Command] | None = None,
    metric: str | None = None,
    better: Literal["lower", "higher"] | None = None,
    optimizer: list[Optimizer] = [{"name": "AdamW", "lr": 1e-3}],
    steps: Size | None = 200,
    seeds: Size | list[Count] = 5,
    margin: Positive | None = None,
    target: float | None = None,
    schedule: Literal["constant", "linear", "cosine"] = "constant",
    warmup: Count = 0,
    clip: Positive | None = None,
    accumulate: Size = 1,
    eval_every: Size | None = None,
    eval_batches: Size = 8,
    weights: File | None = None,
    batch: Size | None = None,
    input_shape: InputShape | None = None,
    autocast: Literal["auto", "float16", "bfloat16"] = "auto",
    files: list[Data] = [],
    stall_s: Positive = 300,
) -> None:
    """
    variants: Arms beside `plain`. With no other arms and no `model`, that is `autocast`.
    strategies: Arms beside `single device`, on 2 ranks by default. `dtensor` needs a `tp_plan`.
    commands: Arms as in `script`. `{seed}` is filled in, or else their own seeds are offset.
    metric: What the commands are judged by, as their output or their log files name it.
    better: Which way `metric` is better, if its name does not tell.
    optimizer: The first is used throughout. Each further one is an arm, like a variant.
    steps: Optimizer steps in each run. With a `metric`, the default is a command's whole run.
    seeds: How many, from the config's `seed` on, or a list of them.
    margin: A difference of the final loss or `metric` that does not matter.
    target: A loss or a value of `metric`, to which the steps and the time are given.
    schedule: How the learning rate falls to zero, after the warm-up.
    warmup: Steps in which the learning rate rises from zero.
    clip: The largest norm of all gradients together.
    accumulate: Batches in each step.
    eval_every: Steps between evaluations. By default there are 20.
    eval_batches: Held-out batches in each evaluation.
    autocast: `auto` is bfloat16, or float16 on a GPU that lacks it.
    files: Data to archive, as files or folders. What the runs read is fingerprinted anyway.
    stall_s: A command that makes no optimizer step for this long counts as hung.
    """
    # This job is one arm with one seed, so each list holds only this job's value. An arm is one of
    # the things that are compared: a model, variant, strategy, optimizer or command.
    seed = seeds[0] if isinstance(seeds, list) else ctx.seed
    if commands:
        name = next(iter(commands))
        command_curve = train_command(
            ctx,
            name,
            commands[name],
            steps=steps,
            eval_every=eval_every,
            seed=seed,
            stall_s=stall_s,
        )
        record_curve(ctx, command_curve)
        return

    if steps is None:
        raise RigError("Only `commands` can run without `steps`.")
    if strategies and ctx.world_size == 1:
        ctx.skip("A strategy needs several ranks.")
    half = devices.autocast_dtype(ctx.device) if autocast == "auto" else getattr(torch, autocast)
    work = catalog.load(
        model[0],
        SIZES[ctx.preset].with_divisible_batch(2 * ctx.world_size),
        optimizer=optimizer[0],
        seed=seed,
        batch=batch,
        input_shape=input_shape,
        weights=weights,
    )
    ctx.table("Models", [work.describe()])

    # A model from the config's `models` has a `uses`, which names what it is built from.
    model_source = getattr(model[0], "uses", model[0])
    data = batches_for(work, model_source, batch, eval_batches, seed)
    recipe = Recipe(
        Schedule(schedule, steps, warmup), clip=clip, accumulate=accumulate, eval_every=eval_every
    )
    curve = train_model(
        ctx,
        work,
        data,
        recipe,
        seed=seed,
        variant=variants[0] if variants else "plain",
        strategy=strategies[0] if strategies else None,
        half=half,
    )
    if curve:  # only rank 0 has one
        record_curve(ctx, curve)
