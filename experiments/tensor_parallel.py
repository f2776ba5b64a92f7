"""Tensor parallelism: column and row splits, checked against the dense model and then timed.

It builds up from the NumPy identity, through an MLP with GELU and head-sharded attention, to a
whole transformer block. Outputs, input gradients, weight gradients and the weights after three
Adam steps are compared in float32, and in float64 if the model runs in it. Dropout is off.
"""

import math
from dataclasses import replace
from typing import Literal

import torch

from torchrig import Context
from torchrig.checks.tensor_error import tolerance
from torchrig.core.record import ONLY_BASELINE
from torchrig.features.parallel import large
from torchrig.features.parallel.layout import Layout
from torchrig.features.parallel.mesh.layouts import MeshPlanner, measure_on_mesh
from torchrig.features.parallel.mesh.strategy import MeshSplitWithInputGradients
from torchrig.features.parallel.runner import measure_each, measure_strategies
from torchrig.features.parallel.tensor import linear, plans
from torchrig.features.parallel.tensor.dense_check import refused_dtypes
from torchrig.features.parallel.tensor.plans import Plan
from torchrig.features.parallel.tensor.split import InputGradientTrainer, Split
from torchrig.models.architectures import TransformerBlock
from torchrig.models.tensor_values import dtype_name
from torchrig.models.workload import Sizes, Workload
from torchrig.params import CheckArgs, Mesh, MeshSizes, Model, Optimizer

RANKS = 2
EVERY_GPU = True
EXPECTED_S = {"smoke": 12, "quick": 30}
PRESETS = {"smoke": {"model": ["transformer_small"]}}
SIZES = {
    "smoke": Sizes(batch=2, pixels=32, tokens=8),
    "quick": Sizes(batch=4, pixels=64, tokens=64),
    "full": Sizes(batch=8, pixels=224, tokens=1024),
}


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
    tokens = math.ceil(sizes.tokens / ctx.world_size) * ctx.world_size
    sizes = replace(sizes, tokens=tokens, shards=ctx.world_size)
    if mesh:
        sizes = sizes.with_divisible_batch(max(1, ctx.world_size // mesh["tp"]))

    def measure(work: Workload) -> None:
        # The built-in block gets more heads if its own do not divide by the ranks. Its definition
        # then reads like "transformer with 24 heads".
        if isinstance(work.module, TransformerBlock) and work.definition.endswith(" heads"):
            ctx.finding(f"This is {work.definition}, since its own do not divide by the ranks.")
        if mesh:
            measure_on_mesh(ctx, work, mesh, plan)
            return
        layouts = _list_layouts(ctx, work, plan, list(dict.fromkeys(strategies)))
        measure_strategies(
            ctx,
            work,
            layouts,
            single_device=lambda: InputGradientTrainer(work.copy(ctx.device), ctx.device),
        )

    works = large.load_each(ctx, model, sizes, check_args, optimizer=optimizer, **ctx.model_options)
    measure_each(ctx, works, measure)


def _list_layouts(
    ctx: Context, work: Workload, plan: Plan | None, strategies: list[str]
) -> list[Layout]:
    """Return a layout for each strategy that can run here, and list the others as left out."""
    resolved_plan, _ = plans.resolve_with_smaller(work, plan, ctx.world_size)
    if ctx.world_size == 1:
        ctx.omit("the splits and their controls", ONLY_BASELINE)
        return []
    for dtype, refusal in refused_dtypes(work.checked, ctx.device).items():
        ctx.omit(f"the {dtype_name(dtype)} check of {work.name}", refusal)

    layouts = []
    is_block = isinstance(work.module, TransformerBlock) and not plan
    if is_block:
        layouts += [_part_layout(ctx, work, name) for name in plans.BLOCK_PARTS]

    for strategy in strategies:
        reason = _cannot_run(strategy, work, ctx.world_size, is_block=is_block)
        if reason:
            ctx.omit(strategy, reason)
        elif strategy == "mesh":
            planner = MeshPlanner(ctx, work, Mesh(dp=2, tp=ctx.world_size // 2), plan)
            layouts += planner.layouts("mesh", fsdp=True, strategy=MeshSplitWithInputGradients)
        else:
            layouts.append(_split_layout(ctx, work, strategy, resolved_plan))
    return layouts


def _cannot_run(strategy: str, work: Workload, ranks: int, *, is_block: bool) -> str | None:
    """Return the reason why a strategy cannot run, or None if it can.

    `is_block` says that the model is the built-in transformer block, with no plan from the config.
    """
    if strategy == "mesh":
        if ranks < 4 or ranks % 2:
            return "FSDP2 on a 2-D mesh needs an even number of ranks, at least 4"
        if work.why_fixed:
            return work.why_fixed
        if work.batch % 2:
            return f"a batch of {work.batch} does not divide between two replicas"
    if strategy == "sequence":
        if not is_block:
            return "a plan does not say where a model's tokens can be split"
        tokens = work.args[0].shape[1]
        if tokens % ranks:
            return f"{tokens} tokens do not divide by {ranks} ranks"
    return None


def _split_layout(ctx: Context, work: Workload, engine: str, plan: Plan) -> Layout:
    """Return the layout that splits the layers in `plan`. `engine` is the strategy's name."""

    def count_shards(weight_name: str) -> int:
        layer_name = weight_name.rpartition(".")[0]
        return ctx.world_size if layer_name in plan else 1

    checked_plan = plans.shrink_plan(work, plan)
    return Layout(
        engine,
        lambda _: Split(work, engine, plan, ctx.device),
        build_checked=lambda _: Split(work.checked, engine, checked_plan, ctx.device),
        state_bytes=large.state_bytes(work, count_shards),
    )


def _part_layout(ctx: Context, block: Workload, name: str) -> Layout:
    """A layout that only checks the block's MLP or its attention, on its own."""
    part = block.using(block.module.get_submodule(name))
    layout = _split_layout(ctx, part, "own", plans.BLOCK_PARTS[name])
    return replace(layout, labels={"model": name}, only_checked=True)
