"""Tensor parallelism: column and row splits, checked against the dense model and then timed.

It builds up from the NumPy identity, through an MLP with GELU and head-sharded attention, to a
whole transformer block. Outputs, input gradients, weight gradients and the weights after three
Adam steps are compared in float64 and float32. Dropout is off.
"""

from collections.abc import Hashable
from dataclasses import replace
from functools import cache
from typing import Any, Literal

import numpy as np
import torch

from torchrig import Context, devices
from torchrig.models import catalog
from torchrig.models.architectures import TransformerBlock
from torchrig.models.catalog import Sizes
from torchrig.models.workload import Workload, train_without_dropout
from torchrig.numerics.errors import relative_error, tolerance
from torchrig.parallel import linear, tensor, traffic
from torchrig.parallel.stages import CannotSplit
from torchrig.parallel.tensor import Dense, Plan, Split
from torchrig.params import File, InputShape, Model, Size
from torchrig.worker import ranks
from torchrig.worker.ranks import ONE_DEVICE

RANKS = 2
PRESETS = {"smoke": {"model": "transformer_small"}}
SIZES = {"smoke": Sizes(2, 32, 8), "quick": Sizes(4, 64, 64), "full": Sizes(8, 224, 1024)}
PARTS = {"mlp": {"up": "column", "down": "row"}, "attention": {"qkv": "column", "out": "row"}}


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
    dtypes = [torch.float64, torch.float32] if devices.has_float64(ctx.device) else [torch.float32]
    splits = {}
    if ctx.world_size == 1:
        ctx.omit("the splits and their controls", "one rank is only the baseline")
    else:
        _controls(ctx, dtypes)
        for name, part in PARTS.items() if is_block else ():
            _matching(
                ctx,
                replace(work, name=name, module=work.module.get_submodule(name)),
                part,
                ["own"],
                dtypes,
            )
        usable = [s for s in strategies if _can_run(ctx, s, work, is_block)]
        for strategy, dense in _matching(ctx, work, layers, usable, dtypes).items():
            split = Split(work, strategy, layers, ctx.device)
            if _account(
                ctx, split, dense, model=work.name, strategy=strategy, ranks=ctx.world_size
            ):
                splits[strategy] = split
    _time(ctx, work, splits)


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


def _controls(ctx: Context, dtypes: list[torch.dtype]) -> None:
    shape = [4, 16 * ctx.world_size]
    block = catalog.load("transformer_small", input_shape=shape, seed=ctx.seed)
    for dtype in dtypes:
        mlp = block.using(block.module.get_submodule("mlp")).copy(dtype=dtype)
        dense = Dense(mlp, PARTS["mlp"], ctx.device)
        for name, layers in linear.CONTROLS.items():
            broken = Split(mlp, "own", PARTS["mlp"], ctx.device, layers, **dense.adam_options)
            error = broken.errors(dense.results)["outputs"]
            ranks.check(ctx, name, error, tolerance(dtype), control=True, dtype=dtype)


def _can_run(ctx: Context, strategy: str, work: Workload, is_block: bool) -> bool:
    reason = None
    if strategy == "mesh" and (ctx.world_size < 4 or ctx.world_size % 2):
        reason = "FSDP2 on a 2-D mesh needs an even number of ranks, at least 4"
    elif strategy == "mesh" and work.batch % 2:
        reason = f"a batch of {work.batch} does not divide between two replicas"
    elif strategy == "sequence" and not is_block:
        reason = "a plan does not say where a model's tokens can be split"
    elif strategy == "sequence" and work.args[0].shape[1] % ctx.world_size:
        reason = f"{work.args[0].shape[1]} tokens do not divide by {ctx.world_size} ranks"
    if reason:
        ctx.omit(strategy, reason)
    return reason is None


def _matching(
    ctx: Context, work: Workload, plan: Plan, strategies: list[Any], dtypes: list[torch.dtype]
) -> dict[str, Dense]:
    """The strategies that match the dense model in every dtype, each with its float32 reference."""
    ctx.progress(f"{work.name}: checks")
    passed, failed = {}, set()
    for dtype in dtypes:
        typed = work.copy(dtype=dtype)
        dense = cache(lambda replicas, typed=typed: Dense(typed, plan, ctx.device, replicas))
        for strategy in strategies:
            passed[strategy] = truth = dense(2 if strategy == "mesh" else 1)
            split = Split(typed, strategy, plan, ctx.device, **truth.adam_options)
            labels = {
                "model": work.name,
                "strategy": strategy,
                "ranks": ctx.world_size,
                "dtype": dtype,
            }
            for kind, error in split.errors(truth.results).items():
                if not ranks.check(ctx, f"{kind} match", error, truth.tolerance(kind), **labels):
                    failed.add(strategy)
    return {strategy: truth for strategy, truth in passed.items() if strategy not in failed}


def _account(ctx: Context, split: Split, dense: Dense, **labels: Any) -> bool:
    sharded = ranks.check(ctx, "weights are sharded", split.unsharded_share(), 0, **labels)
    ranks.record_peak(ctx, split.peak_bytes(), **labels)
    seen, theory = traffic.observe(split.step), split.traffic_in_theory(dense.crossings)
    return ranks.record_traffic(ctx, seen, theory, **labels) and sharded


def _time(ctx: Context, work: Workload, splits: dict[str, Split]) -> None:
    ctx.progress(f"{work.name}: timing")
    dense = Split(work, "dense", {}, ctx.device)
    ranks.record_peak(ctx, dense.peak_bytes(), model=work.name, strategy=ONE_DEVICE, ranks=1)
    variants: dict[Hashable, Any] = ranks.single_device(ctx, dense.step)
    if reason := ranks.too_few_cores(ctx, ctx.world_size):
        ctx.omit("the splits' times", reason)
    else:
        variants |= {strategy: split.step for strategy, split in splits.items()}
    timings = ctx.time(variants)
    for key in variants:
        ways = ctx.world_size if key in splits else 1
        ranks.record_step(ctx, timings, key, work.batch, model=work.name, strategy=key, ranks=ways)
