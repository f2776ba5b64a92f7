"""Tensor parallelism: column and row splits, checked against the dense model and then timed.

It builds up from the NumPy identity, through an MLP with GELU and head-sharded attention, to a
whole transformer block. Outputs, input gradients, weight gradients and the weights after three
Adam steps are compared in float64 and float32. Dropout is off.
"""

from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import torch

from torchrig import Context
from torchrig.methods.strategies import Layout, measure_strategies
from torchrig.models import catalog
from torchrig.models.architectures import TransformerBlock
from torchrig.models.workload import Sizes, Workload, train_without_dropout
from torchrig.numerics.errors import relative_error, tolerance
from torchrig.parallel import tensor
from torchrig.parallel.stages import CannotSplit
from torchrig.parallel.tensor import Plan, Split
from torchrig.params import File, InputShape, Model, Size

RANKS = 2
PRESETS = {"smoke": {"model": "transformer_small"}}
SIZES = {"smoke": Sizes(2, 32, 8), "quick": Sizes(4, 64, 64), "full": Sizes(8, 224, 1024)}


def run(
    ctx: Context,
    *,
    model: Model = "transformer",
    weights: File | None = None,
    batch: Size | None = None,
    input_shape: InputShape | None = None,
    plan: dict[str, Literal["column", "row", "colwise", "rowwise"]] | None = None,
    strategies: list[Literal["own", "dtensor", "sequence", "mesh"]] = [
        "own",
        "dtensor",
        "sequence",
        "mesh",
    ],
) -> None:
    """
    plan: Which linear layers of your own model to split, by name or pattern, and which way.
    strategies: Our own layers, DTensor, DTensor with sequence parallelism, FSDP2 x DTensor.
    """
    _numpy_identity(ctx)
    sizes = SIZES[ctx.preset]
    sizes = replace(sizes, tokens=sizes.tokens + -sizes.tokens % ctx.world_size)
    work = catalog.load(
        model, sizes, batch=batch, input_shape=input_shape, weights=weights, seed=ctx.seed
    )
    train_without_dropout(work.module)
    ctx.table("Models", [work.describe()])
    is_block = isinstance(work.module, TransformerBlock) and not plan
    if not (plan or is_block):
        ctx.skip(f"{work.name} has no `plan` that says which of its linear layers to split.")
    try:
        layers = tensor.resolve(plan or tensor.BLOCK_PLAN, work.module, ctx.world_size)
    except CannotSplit as reason:
        ctx.skip(f"{work.name} cannot be split: {reason}.")
    layouts = []
    if ctx.world_size == 1:
        ctx.omit("the splits and their controls", "one rank is only the baseline")
    else:
        if is_block:
            layouts += [_part_alone(ctx, work, name) for name in tensor.BLOCK_PARTS]
        for engine in dict.fromkeys(strategies):
            if why := tensor.cannot_run(engine, work, ctx.world_size, is_block=is_block):
                ctx.omit(engine, why)
            else:
                layouts.append(_layout(ctx, work, engine, layers))
    dense = partial(Split, work, "dense", {}, ctx.device)
    measure_strategies(ctx, work, layouts, single_device=dense)


def _layout(ctx: Context, work: Workload, engine: str, plan: Plan) -> Layout:
    return Layout(engine, lambda _: Split(work, engine, plan, ctx.device))


def _part_alone(ctx: Context, block: Workload, name: str) -> Layout:
    part = block.using(block.module.get_submodule(name))
    layout = _layout(ctx, part, "own", tensor.BLOCK_PARTS[name])
    return replace(layout, labels={"model": name}, only_checked=True)


def _numpy_identity(ctx: Context) -> None:
    """X [A1 A2] = [X A1, X A2], and [X1 X2] [A1; A2] = X1 A1 + X2 A2."""
    rng, ways = np.random.default_rng(ctx.seed), max(ctx.world_size, 2)
    x, a = rng.normal(size=(16, 8 * ways)), rng.normal(size=(8 * ways, 4 * ways))
    results = {
        "column": np.hstack([x @ part for part in np.hsplit(a, ways)]),
        "row": sum(xi @ ai for xi, ai in zip(np.hsplit(x, ways), np.vsplit(a, ways), strict=True)),
    }
    for split, result in results.items():
        error = relative_error(torch.as_tensor(result), torch.as_tensor(x @ a))
        ctx.check("NumPy identity", error, tolerance(torch.float64), split=split)
