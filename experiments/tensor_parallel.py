"""Tensor parallelism: column and row splits, checked against the dense model and then timed.

It builds up from the NumPy identity, through an MLP with GELU and head-sharded attention, to a
whole transformer block. Outputs, input gradients, weight gradients and the weights after three
Adam steps are compared in float32, and in float64 if the model runs in it. Dropout is off.
"""

from dataclasses import replace
from functools import partial
from typing import Literal

import torch

from torchrig import Context
from torchrig.checks.tensor_error import tolerance
from torchrig.features.parallel import large
from torchrig.features.parallel.layout import Layout
from torchrig.features.parallel.mesh.layouts import measure_on_mesh
from torchrig.features.parallel.runner import measure_each, measure_strategies
from torchrig.features.parallel.tensor import linear, plans
from torchrig.features.parallel.tensor.plans import Plan
from torchrig.features.parallel.tensor.split import Split, refused_dtypes
from torchrig.models.architectures import TransformerBlock
from torchrig.models.tensor_values import dtype_name
from torchrig.models.workload import Sizes, Workload
from torchrig.params import CheckArgs, MeshSizes, Model, Optimizer

RANKS = 2
EVERY_GPU = True
EXPECTED_S = {"smoke": 12, "quick": 30}
PRESETS = {"smoke": {"model": ["transformer_small"]}}
SIZES = {"smoke": Sizes(2, 32, 8), "quick": Sizes(4, 64, 64), "full": Sizes(8, 224, 1024)}


def run(
    ctx: Context,
    *,
    model: list[Model] = ["transformer"],
    check_args: CheckArgs | None = None,
    optimizer: Optimizer = "Adam",
    plan: dict[str, Literal["column", "row", "colwise", "rowwise"]] | None = None,
    strategies: list[Literal["own", "dtensor", "sequence", "mesh"]] = [
        "own",
        "dtensor",
        "sequence",
        "mesh",
    ],
    mesh: MeshSizes | None = None,
) -> None:
    """
    plan: Which linear layers of your own model to split, and which way. By default its `tp_plan`.
    strategies: Our own layers, DTensor, DTensor with sequence parallelism, FSDP2 x DTensor.
    """
    for split, error in linear.identity_errors(max(ctx.world_size, 2), ctx.seed).items():
        ctx.check("NumPy identity", error, tolerance(torch.float64), split=split)
    sizes = SIZES[ctx.preset]
    sizes = replace(
        sizes, tokens=sizes.tokens + -sizes.tokens % ctx.world_size, shards=ctx.world_size
    )

    def measure(work: Workload) -> None:
        if isinstance(work.module, TransformerBlock) and work.definition.endswith(" heads"):
            ctx.finding(f"This is {work.definition}, since its own do not divide by the ranks.")
        if mesh:
            measure_on_mesh(ctx, work, mesh, plan)
        else:
            _measure(ctx, work, plan, list(dict.fromkeys(strategies)))

    if mesh:
        sizes = sizes.in_parts(ctx.world_size // mesh["tp"] or 1)
    measure_each(
        ctx,
        large.load_each(ctx, model, sizes, check_args, optimizer=optimizer, **ctx.model_options),
        measure,
    )


def _measure(ctx: Context, work: Workload, plan: Plan | None, strategies: list[str]) -> None:
    is_block = isinstance(work.module, TransformerBlock) and not plan
    layers = plans.resolve(plans.given_or_own(work, plan), work.module, ctx.world_size)
    plans.resolve(plans.in_smaller(work, layers), work.checked.module, ctx.world_size)
    layouts = []
    if ctx.world_size == 1:
        ctx.omit("the splits and their controls", "one rank is only the baseline")
    else:
        for dtype, reason in refused_dtypes(work.checked, ctx.device).items():
            ctx.omit(f"the {dtype_name(dtype)} check of {work.name}", reason)
        if is_block:
            layouts += [_part_alone(ctx, work, name) for name in plans.BLOCK_PARTS]
        for engine in strategies:
            if why := plans.cannot_run(engine, work, ctx.world_size, is_block=is_block):
                ctx.omit(engine, why)
            else:
                layouts.append(_layout(ctx, work, engine, layers))
    dense = partial(Split, work, "dense", {}, ctx.device)
    measure_strategies(ctx, work, layouts, single_device=dense)


def _layout(ctx: Context, work: Workload, engine: str, plan: Plan) -> Layout:
    replicas = 2 if engine == "mesh" else 1

    def ways(weight: str) -> int:
        return ctx.world_size if weight.rpartition(".")[0] in plan else replicas

    return Layout(
        engine,
        lambda _: Split(work, engine, plan, ctx.device),
        build_checked=lambda _: Split(
            work.checked, engine, plans.in_smaller(work, plan), ctx.device
        ),
        state_bytes=large.state_bytes(work, ways),
    )


def _part_alone(ctx: Context, block: Workload, name: str) -> Layout:
    part = block.using(block.module.get_submodule(name))
    layout = _layout(ctx, part, "own", plans.BLOCK_PARTS[name])
    return replace(layout, labels={"model": name}, only_checked=True)
