"""Loads a model that may be larger than a device, and says what each rank must hold of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torchrig.core.errors import RigError
from torchrig.core.formatting import amount
from torchrig.hardware import devices, machine
from torchrig.models import catalog
from torchrig.models.fake_tensors import FakeTensorRunner
from torchrig.models.meta_init import without_weights
from torchrig.models.workload import Sizes, Workload, train_without_dropout
from torchrig.params import SCRIPT, DefinedModel
from torchrig.worker.context import Context

_SURELY_FITS = 2**27  # bytes of weights. A model up to this size is built only once


def load_each(
    ctx: Context,
    models: Sequence[str],
    sizes: Sizes,
    check_args: dict[str, Any] | None,
    **options: Any,
) -> Iterator[Workload]:
    """Each model in turn, with dropout off, and listed in the record."""
    load = partial(_load_large, ctx, check_args) if check_args else partial(_load_whole, ctx)
    for work in catalog.load_each(models, sizes, load, seed=ctx.seed, **options):
        for each in (work, work.checked):
            train_without_dropout(each.module)
        ctx.model(work)
        yield work


def state_bytes(
    work: Workload, ways: Callable[[str], int] = lambda _: 1, optimizer_ways: int = 1
) -> int:
    """A rank's weights, gradients and optimizer state, if each weight is split in `ways(name)`."""
    states = work.optimizer.state_per_weight() or 0
    copies = 2 + states / optimizer_ways
    return round(
        sum(
            weight.nbytes * (copies if weight.requires_grad else 1) / ways(name)
            for name, weight in work.module.named_parameters()
        )
    )


def memory_budget(ctx: Context) -> float:
    """The least bytes of any rank. A CPU gets a wide margin: it raises no out-of-memory."""
    return (0.5 if ctx.device.type == "cpu" else 0.9) * _memory_of_a_rank(ctx)


def why_not(needed: int, budget: float, *, is_sharded: bool) -> str | None:
    """Why a strategy cannot run a large model, if so."""
    needs = (
        f"it needs at least {amount(needed, 'B')} ({needed:,} bytes) on a rank for its weights, "
        "gradients and optimizer state"
    )
    if needed > budget:
        return f"{needs}, and a rank has room for {amount(budget, 'B')}"
    return None if is_sharded else f"{needs}, and with `check_args` a model is built only in shards"


def _memory_of_a_rank(ctx: Context) -> float:
    if ctx.device.type == "cpu":
        return float(min(ctx.gather(machine.memory_bytes() * len(ctx.hosts) / ctx.world_size)))
    return float(min(ctx.gather(devices.free_bytes(ctx.device) or float("inf"))))


def _load_large(
    ctx: Context, check_args: dict[str, Any], model: str, sizes: Sizes, **options: Any
) -> Workload:
    smaller_args = catalog.without_download(model) | check_args
    smaller = _load_whole(ctx, model, sizes, model_args=smaller_args, **options)
    try:
        work = _load_without_weights(model, sizes, 0, options)
    except (NotImplementedError, RuntimeError) as error:
        raise RigError(
            f"{model} cannot be built on the meta device: {str(error).strip():.200}. Its function "
            "must not move, load or read its weights."
        ) from error
    checked_with = ", ".join(f"{key}={value}" for key, value in check_args.items())
    ctx.finding(
        f"{work.name} is timed with random weights, and is built only in shards. Its checks ran on "
        f"a smaller model, with {checked_with}."
    )
    if ctx.device.type == "cpu":
        ctx.finding(
            f"To fit {work.name}, its ranks return large blocks of freed memory to the system, so "
            "its times include page faults."
        )
    smaller = replace(smaller, name=work.name)
    return replace(work, smaller=smaller, checked_with=checked_with, weights="random, in shards")


def _load_whole(ctx: Context, model: str, sizes: Sizes, **options: Any) -> Workload:
    """Refuse a model that is too large, before its weights are allocated."""
    room, sized = _memory_of_a_rank(ctx), None
    uses = model.uses if isinstance(model, DefinedModel) else model
    is_from_hub = bool(catalog.without_download(model))
    if not uses.startswith(f"{SCRIPT}:"):
        with suppress(Exception):  # it may need its weights. A real error is raised again below
            sized = _load_without_weights(model, sizes, 0 if is_from_hub else _SURELY_FITS, options)
    if sized and not any(weight.is_meta for weight in sized.module.parameters()):
        if not options.get("weights"):
            return sized
    elif sized and (needed := state_bytes(sized)) > room:
        advice = (
            "Give `check_args`, such as {layers: 2}, which make a smaller model for the checks."
        )
        if "model_args" in options:
            advice = "That is with its `check_args`, so make those smaller."
        needs = f"take {amount(needed, 'B')}, and a rank has {amount(room, 'B')}"
        raise RigError(
            f"{sized.name} is too large to be checked on one device: its weights, gradients and "
            f"optimizer state {needs}. {advice}"
        )
    return catalog.load(model, sizes, **options)


def _load_without_weights(
    model: str, sizes: Sizes, real_bytes: int, options: dict[str, Any]
) -> Workload:
    model_args = options.get("model_args", {}) | catalog.without_download(model)
    options = options | {"weights": None, "model_args": model_args}
    with without_weights(real_bytes):
        fake_device = FakeTensorRunner().as_probe_device()
        return catalog.load(model, sizes, fake_device=fake_device, **options)
