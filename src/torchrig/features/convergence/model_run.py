"""Trains a model under one variant or strategy, and evaluates it on held-out batches.

Each way of training that is compared with the others is called an arm.
"""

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
from torchrig.features.convergence.curve import Curve, Point, evaluation_steps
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
from torchrig.sandbox.seeds import offset_for
from torchrig.worker.context import Context

DTENSOR = "dtensor"  # the one strategy that splits the model, and not the batch


@dataclass(frozen=True)
class Recipe:
    schedule: Schedule
    clip: float | None = None
    accumulate: int = 1  # the loaded batches in one optimizer step
    eval_every: int | None = None


def batches_for(
    work: Workload, uses: str, batch: int | None, eval_batches: int, seed: int
) -> Batches:
    """Return batches of the model's own data, or of a generated task for a stock model.

    `uses` is the model's own name, such as `torchvision:resnet18`, and not the config's for it.
    """
    if work.data:
        return batches.from_model_data(work, batch, eval_batches, seed)
    source, _ = split_model(uses)
    if source in ("builtin", "torchvision", "timm"):
        task = task_for(work, seed)
        if task:
            return batches.from_task(task, work.batch, eval_batches)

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
    """Train one arm with one seed. Rank 0 returns the curve, and the other ranks None.

    Without a parallel strategy, only rank 0 trains.
    """
    is_parallel = strategy not in (None, ONE_DEVICE)
    if ctx.rank != 0 and not is_parallel:
        return None

    work = _with_real_learning_rate(work)
    first_batch = next(data.training)
    data = replace(data, training=itertools.chain([first_batch], data.training))
    facts: dict[str, Any] = {
        "loss": f"held-out, on {data.source}",
        "weights": _checksum(list(work.module.parameters())),
        "data": _checksum(first_batch),
    }
    if strategy:
        facts["resources"] = ranks.resources(ctx, ctx.world_size if is_parallel else 1)
        freeze_unused(work, ctx.device)

    work.module.train()
    arm = _Arm(ctx, work, variant, strategy if is_parallel else None, half)
    # Ranks with the same samples need the same dropout masks, and all others their own.
    torch.manual_seed(seed + offset_for(arm.data_rank))
    curve = Curve(facts)
    with devices.torch_defaults():
        _train_and_evaluate(ctx, arm, data, recipe, curve, is_parallel=is_parallel)
    return curve if ctx.rank == 0 else None


def _train_and_evaluate(
    ctx: Context, arm: "_Arm", data: Batches, recipe: Recipe, curve: Curve, *, is_parallel: bool
) -> None:
    """Add a point to `curve` before training and at each evaluation, until a loss is not finite.

    Evaluation does not count towards the time.
    """

    def micro_batches_by_step() -> Iterator[list[Workload]]:
        while True:
            yield arm.micro_batches(itertools.islice(data.training, recipe.accumulate))

    training = train(arm.trainer, micro_batches_by_step(), recipe.schedule, recipe.clip)
    steps_done = 0
    seconds = 0.0
    for step in (0, *evaluation_steps(recipe.schedule.steps, recipe.eval_every)):
        start = time.perf_counter()
        for _ in itertools.islice(training, step - steps_done):
            pass  # each item is one optimizer step
        devices.synchronize(ctx.device)
        elapsed_s = time.perf_counter() - start
        # If other programs disturbed these steps, this is a warning that says so.
        busy = ctx.contention.since_last_asked() if ctx.contention else None
        steps_done = step
        if step > 0:  # step 0 is the evaluation before training
            seconds += elapsed_s
            curve.busy = busy or curve.busy

        loss = arm.evaluate(data.held_out)
        curve.points.append(Point(step, loss, seconds))
        if is_parallel:
            loss = sum(ctx.gather(loss))  # so that all ranks stop together
        if not math.isfinite(loss):
            break


class _Arm:
    """This rank's model and optimizer. Every rank draws the whole batch, and takes its share."""

    def __init__(
        self, ctx: Context, work: Workload, variant: str, strategy: str | None, half: torch.dtype
    ) -> None:
        self.device = ctx.device
        self.data_rank = 0  # which share of a batch this rank takes
        self.data_rank_count = 1
        self.micro_batches_per_share = 1
        self.trainer: Trainer

        if strategy == DTENSOR:
            plan = _tensor_parallel_plan(work, ctx.world_size)
            split = Split(work, strategy, plan, ctx.device)
            self.trainer = split
            self.work = split.work
        elif strategy:
            data_parallelism = replica.strategy(strategy, half)
            model_replica = replica.Replica(work, data_parallelism, ctx.device, dist.group.WORLD)
            self.trainer = model_replica
            self.work = model_replica.whole
            self.data_rank = ctx.rank
            self.data_rank_count = ctx.world_size
            self.micro_batches_per_share = data_parallelism.accumulate
        else:
            options = options_of(variant, half)
            if "checkpointing" in options and not blocks_of(work):
                raise RigError(f"{work.name} has no list of blocks for checkpointing to recompute.")
            tuned = Tuned(work, Setting(variant, (), options), ctx.device)
            self.trainer = tuned.trainer()
            self.work = tuned.work

    def micro_batches(self, loaded_batches: Iterator[Any]) -> list[Workload]:
        """Return this rank's micro-batches for a step with these batches."""
        micro_batches = []
        for batch in loaded_batches:
            share = self._as_workload(batch).chunks(self.data_rank_count)[self.data_rank]
            micro_batches += share.chunks(self.micro_batches_per_share)
        return micro_batches

    def evaluate(self, held_out: list[Any]) -> float:
        """Return the mean loss of a held-out sample, and leave every module in its own mode."""
        was_training = {module: module.training for module in self.work.module.modules()}
        self.work.module.eval()

        loss_sum = 0.0
        sample_count = 0
        with torch.no_grad(), seeded(0), autocast_to(self.device, self.trainer.autocast):
            for batch in map(self._as_workload, held_out):
                output = batch.forward()
                if not has_real_loss(batch, output):
                    raise RigError(f"{batch.name} has no loss. Return (module, data, loss).")
                samples = batch.samples or 1
                loss_sum += float(batch.loss(output)) * samples
                sample_count += samples

        for module, training in was_training.items():
            module.training = training
        return loss_sum / sample_count

    def _as_workload(self, loaded_batch: Any) -> Workload:
        return with_batch(self.work, move(loaded_batch, self.device))


def _tensor_parallel_plan(work: Workload, rank_count: int) -> dict[str, str]:
    try:
        return plans.resolve(plans.given_or_own(work, None), work.module, rank_count)
    except CannotSplit as reason:
        raise RigError(f"{work.name} needs a `tp_plan` that can be applied: {reason}.") from None


def _with_real_learning_rate(work: Workload) -> Workload:
    """Give one of torch's optimizers its own default learning rate, if the user has set none.

    It would otherwise get the tiny rate that timing uses.
    """
    choice = work.optimizer
    if not choice.is_torchs or "lr" in choice.options:
        return work
    learning_rate = inspect.signature(choice.torch_class).parameters["lr"].default
    return replace(work, optimizer=replace(choice, options=choice.options | {"lr": learning_rate}))


def _checksum(value: Any) -> float:
    """Sum the magnitudes of all tensors in `value`, so that their names and order do not matter."""
    total = 0.0
    for tensor in named_tensors(value).values():
        total += float(elements(tensor.detach()).cpu().abs().double().sum())
    return float(f"{total:.10g}")
