"""Loads a model that may be larger than a device, and says what each rank must hold of it.

With `check_args`, the model is built on the meta device, and a smaller one is built beside it for
the checks. Without them it is built whole, after making sure that it fits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from torchrig.core.errors import RigError
from torchrig.core.formatting import amount
from torchrig.hardware import devices, machine
from torchrig.models import catalog
from torchrig.models.fake_tensors import FakeTensorRunner
from torchrig.models.meta_init import without_weights
from torchrig.models.workload import Sizes, Workload, train_without_dropout
from torchrig.params import BUILTIN_MODELS, SCRIPT, DefinedModel
from torchrig.worker.context import Context

_SURELY_FITS = 2**27  # bytes of weights. A model up to this size is built only once


def load_each(
    ctx: Context,
    models: Sequence[str],
    sizes: Sizes,
    check_args: dict[str, Any] | None,
    **options: Any,
) -> Iterator[Workload]:
    """Load each model in turn, turn its dropout off, and list it in the record."""
    load = partial(_load_large, ctx, check_args) if check_args else partial(_load_whole, ctx)

    def load_and_try(model: str, *args: Any, **kwargs: Any) -> Workload | None:
        """Find a model's errors now. Once the ranks work together, one would end the whole job."""
        return ctx.failures.try_on_all_ranks(
            model, lambda: _try_one_step(ctx, load(model, *args, **kwargs))
        )

    for work in ctx.loaded_models(models, sizes, load_and_try, seed=ctx.seed, **options):
        train_without_dropout(work.module)
        train_without_dropout(work.checked.module)
        ctx.model(work)
        yield work


def _try_one_step(ctx: Context, work: Workload) -> Workload:
    """Run a user's model forward and backward, so that any error shows. Returns `work`."""
    if work.name not in BUILTIN_MODELS:
        trial = work.checked.few_samples().copy(ctx.device)
        with torch.random.fork_rng(devices=[]):
            loss = trial.loss(trial.forward())
        if loss.requires_grad:
            loss.backward()
    return work


def state_bytes(
    work: Workload, ways: Callable[[str], int] = lambda _: 1, optimizer_ways: int = 1
) -> int:
    """The bytes of a rank's weights, gradients and optimizer state.

    Each weight is split in `ways(name)` shards, and its optimizer state in `optimizer_ways` more.
    """
    states_per_weight = work.optimizer.state_per_weight() or 0
    trained_copies = 2 + states_per_weight / optimizer_ways  # 2 is the weight and its gradient
    total = 0.0
    for name, weight in work.module.named_parameters():
        copies = trained_copies if weight.requires_grad else 1
        total += weight.nbytes * copies / ways(name)
    return round(total)


def memory_budget(ctx: Context) -> float:
    """The bytes that every rank can use. A CPU raises no out-of-memory, so its margin is wide."""
    return (0.5 if ctx.device.type == "cpu" else 0.9) * _memory_of_a_rank(ctx)


def cannot_hold(needed: int, budget: float, *, is_sharded: bool) -> str | None:
    """Return why a strategy that needs these bytes on a rank cannot run a large model, or None."""
    needs = (
        f"it needs at least {amount(needed, 'B')} ({needed:,} bytes) on a rank for its weights, "
        "gradients and optimizer state"
    )
    if needed > budget:
        return f"{needs}, and a rank has room for {amount(budget, 'B')}"
    return None if is_sharded else f"{needs}, and with `check_args` a model is built only in shards"


def _memory_of_a_rank(ctx: Context) -> float:
    """Return the bytes of the rank that has the least. CPU ranks share their host's memory."""
    if ctx.device.type == "cpu":
        return float(min(ctx.gather(machine.memory_bytes() * len(ctx.hosts) / ctx.world_size)))
    return float(min(ctx.gather(devices.free_bytes(ctx.device) or float("inf"))))


def _load_large(
    ctx: Context, check_args: dict[str, Any], model: str, sizes: Sizes, **options: Any
) -> Workload:
    """Load the model on the meta device, together with the smaller one that the checks use."""
    smaller_args = catalog.without_download(model) | check_args
    smaller = _load_whole(ctx, model, sizes, model_args=smaller_args, **options)
    try:
        work = _load_without_weights(model, sizes, real_bytes=0, options=options)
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
    """Load a model with all its weights. If it is too large, raise before they are allocated."""
    rank_bytes = _memory_of_a_rank(ctx)
    trial = _try_loading_without_weights(model, sizes, options)
    if trial and any(weight.is_meta for weight in trial.module.parameters()):
        has_check_args = "model_args" in options  # as `_load_large` passes them on
        _refuse_if_too_large(trial, rank_bytes, has_check_args=has_check_args)
    elif trial and not options.get("weights"):  # the trial never loads the user's `weights`
        return trial  # it was small enough to get real weights, so it need not be built again
    return catalog.load(model, sizes, **options)


def _try_loading_without_weights(
    model: str, sizes: Sizes, options: dict[str, Any]
) -> Workload | None:
    """Load the model cheaply, to learn its size. Returns None if it cannot be loaded that way."""
    uses = model.uses if isinstance(model, DefinedModel) else model
    if uses.startswith(f"{SCRIPT}:"):
        return None
    is_from_hub = bool(catalog.without_download(model))
    real_bytes = 0 if is_from_hub else _SURELY_FITS
    with suppress(Exception):  # it may need its weights. The real load raises a real error again
        return _load_without_weights(model, sizes, real_bytes, options)
    return None


def _refuse_if_too_large(work: Workload, rank_bytes: float, *, has_check_args: bool) -> None:
    needed = state_bytes(work)
    if needed <= rank_bytes:
        return
    advice = "Give `check_args`, such as {layers: 2}, which make a smaller model for the checks."
    if has_check_args:
        advice = "That is with its `check_args`, so make those smaller."
    raise RigError(
        f"{work.name} is too large to be checked on one device: its weights, gradients and "
        f"optimizer state take {amount(needed, 'B')}, and a rank has {amount(rank_bytes, 'B')}. "
        f"{advice}"
    )


def _load_without_weights(
    model: str, sizes: Sizes, real_bytes: int, options: dict[str, Any]
) -> Workload:
    """Give the model at most `real_bytes` of real weights, and the rest on the meta device."""
    model_args = options.get("model_args", {}) | catalog.without_download(model)
    options = options | {"weights": None, "model_args": model_args}
    with without_weights(real_bytes):
        fake_device = FakeTensorRunner().as_probe_device()
        return catalog.load(model, sizes, fake_device=fake_device, **options)
