"""Trains a model under one variant or strategy, and evaluates it on held-out batches."""

import inspect
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from torchrig.core.errors import RigError
from torchrig.features.convergence import batches
from torchrig.features.convergence.batches import Batches
from torchrig.features.convergence.curve import Curve, evaluation_steps
from torchrig.features.parallel import ranks
from torchrig.features.parallel.data import replica
from torchrig.features.parallel.graph import CannotSplit
from torchrig.features.parallel.tensor import plans
from torchrig.features.parallel.tensor.split import Split
from torchrig.features.training.settings import Setting, Tuned
from torchrig.features.training.variants import options_of
from torchrig.hardware import devices
from torchrig.models.blocks import blocks_of
from torchrig.models.catalog import seeded
from torchrig.models.pytree import named_tensors
from torchrig.models.tasks import task_for
from torchrig.models.tensor_values import elements
from torchrig.models.training import Trainer, autocast_to
from torchrig.models.training_loop import Schedule, train
from torchrig.models.user_models import has_real_loss, with_batch
from torchrig.models.workload import Workload, freeze_unused, move
from torchrig.params import ONE_DEVICE, SCRIPT, split_model
from torchrig.worker.context import Context

DTENSOR = "dtensor"  # the one strategy that splits the model, and not the batch


@dataclass(frozen=True)
class Recipe:
    schedule: Schedule
    clip: float | None = None
    accumulate: int = 1
    eval_every: int | None = None


def batches_for(
    work: Workload, uses: str, batch: int | None, eval_batches: int, seed: int
) -> Batches:
    """`uses` is the model's own name, without the config's."""
    if work.data:
        return batches.of_data(work, batch, eval_batches, seed)
    source, _ = split_model(uses)
    if source in ("builtin", "torchvision", "timm") and (task := task_for(work, seed)):
        return batches.of_task(task, work.batch, eval_batches)
    remedy = "Write a function that returns (module, data, loss), with a Dataset or a DataLoader"
    if source == SCRIPT:
        remedy = "To train the script itself, list it under `commands`"
    raise RigError(f"{work.name} gives a single batch, which shows nothing of learning. {remedy}.")


def train_model(
    ctx: Context,
    work: Workload,
    data: Batches,
    recipe: Recipe,
    *,
    seed: int,
    variant: str,
    strategy: str | None,
    half: torch.dtype,
) -> Curve | None:
    """Return the curve on rank 0. On a single device, the other ranks are idle."""
    is_split = strategy not in (None, ONE_DEVICE)
    if ctx.rank and not is_split:
        return None
    work = _with_real_learning_rate(work)
    curve = Curve({"loss": f"held-out, on {data.source}"})
    first = next(data.training)
    data = replace(data, training=itertools.chain([first], data.training))
    curve.facts |= {"weights": _checksum([*work.module.parameters()]), "data": _checksum(first)}
    if strategy:
        curve.facts["resources"] = ranks.resources(ctx, ctx.world_size if is_split else 1)
        freeze_unused(work, ctx.device)
    work.module.train()
    run = _Run(ctx, work, variant, strategy if is_split else None, half)
    torch.manual_seed(seed + 2**31 * run.rank)  # ranks that share a batch share its dropout masks
    steps = (
        run.shares(itertools.islice(data.training, recipe.accumulate)) for _ in itertools.count()
    )
    losses, done, seconds = train(run.trainer, steps, recipe.schedule, recipe.clip), 0, 0.0
    with devices.torch_defaults():
        for step in (0, *evaluation_steps(recipe.schedule.steps, recipe.eval_every)):
            start = time.perf_counter()
            for _ in itertools.islice(losses, step - done):
                pass
            devices.synchronize(ctx.device)
            done, seconds = step, seconds + (time.perf_counter() - start if step else 0)
            if ctx.contention and (busy := ctx.contention.since_last_asked()) and step:
                curve.busy = busy
            curve.points.append((step, loss := run.evaluate(data.held_out), seconds))
            if is_split:
                loss = sum(ctx.gather(loss))
            if not math.isfinite(loss):
                break
    return None if ctx.rank else curve


class _Run:
    """This rank's model and optimizer. Every rank draws the whole batch, and takes its share."""

    def __init__(
        self, ctx: Context, work: Workload, variant: str, strategy: str | None, half: torch.dtype
    ) -> None:
        self.device, self.rank, self.ranks, self.parts = ctx.device, ctx.rank, 1, 1
        self.trainer: Trainer
        if strategy == DTENSOR:
            self.trainer = split = Split(work, strategy, _plan(work, ctx.world_size), ctx.device)
            self.work, self.rank = split.work, 0
            return
        if strategy:
            how = replica.strategy(strategy, half)
            self.trainer = own = replica.Replica(work, how, ctx.device, dist.group.WORLD)
            self.work, self.ranks, self.parts = own.whole, ctx.world_size, how.accumulate
            return
        options = options_of(variant, half)
        if "checkpointing" in options and not blocks_of(work):
            raise RigError(f"{work.name} has no list of blocks for checkpointing to recompute.")
        tuned = Tuned(work, Setting(variant, (), options), ctx.device)
        self.trainer, self.work = tuned.trainer(), tuned.work

    def shares(self, raw_batches: Iterator[Any]) -> list[Workload]:
        whole = [self._with(raw) for raw in raw_batches]
        return [part for w in whole for part in w.chunks(self.ranks)[self.rank].chunks(self.parts)]

    def evaluate(self, held_out: list[Any]) -> float:
        total, samples = 0.0, 0
        modes = {part: part.training for part in self.work.module.modules()}
        self.work.module.eval()
        with torch.no_grad(), seeded(0), autocast_to(self.device, self.trainer.autocast):
            for batch in map(self._with, held_out):
                if not has_real_loss(batch, output := batch.forward()):
                    raise RigError(f"{batch.name} has no loss. Return (module, data, loss).")
                total += float(batch.loss(output)) * (batch.samples or 1)
                samples += batch.samples or 1
        for part, mode in modes.items():
            part.training = mode
        return total / samples

    def _with(self, raw: Any) -> Workload:
        return with_batch(self.work, move(raw, self.device))


def _plan(work: Workload, ranks: int) -> dict[str, str]:
    try:
        return plans.resolve(plans.given_or_own(work, None), work.module, ranks)
    except CannotSplit as reason:
        raise RigError(f"{work.name} needs a `tp_plan` that can be applied: {reason}.") from None


def _with_real_learning_rate(work: Workload) -> Workload:
    """Without `lr`, one of torch's optimizers would get the tiny rate that timing uses."""
    choice = work.optimizer
    if not choice.is_torchs or "lr" in choice.options:
        return work
    rate = inspect.signature(choice.torch_class).parameters["lr"].default
    return replace(work, optimizer=replace(choice, options=choice.options | {"lr": rate}))


def _checksum(value: Any) -> float:
    """It does not depend on the tensors' names or order."""
    tensors = [elements(tensor.detach()) for tensor in named_tensors(value).values()]
    return float(f"{sum(float(t.cpu().abs().double().sum()) for t in tensors):.10g}")
