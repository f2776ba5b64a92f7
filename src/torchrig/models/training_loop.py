"""The loop of every real training run: a new batch in each step, clipping and a schedule."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from torchrig.models.tensor_values import is_sharded, whole
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload


@dataclass(frozen=True)
class Schedule:
    """The learning rate rises linearly for `warmup` steps, and then follows `shape`.

    The linear and cosine shapes fall to zero at `steps`.
    """

    shape: str = "constant"  # or linear or cosine
    steps: int = 1
    warmup: int = 0

    def factor(self, step: int) -> float:
        """Return the share of the full learning rate for `step`, which counts from 0."""
        if step < self.warmup:
            return (step + 1) / self.warmup
        progress = (step - self.warmup) / max(1, self.steps - self.warmup)
        if self.shape == "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        if self.shape == "linear":
            return 1 - progress
        return 1.0


def train(
    trainer: Trainer,
    steps: Iterable[list[Workload]],
    schedule: Schedule | None = None,
    clip: float | None = None,
) -> Iterator[Tensor]:
    """Train on each step's micro-batches, and yield the step's loss.

    The loss stays on the device, so only a caller that reads its value waits for the step.
    """
    full_rates = [group.get("lr") for group in trainer.optimizer.param_groups]
    for step, chunks in enumerate(steps):
        trainer.chunks = chunks
        for group, rate in zip(trainer.optimizer.param_groups, full_rates, strict=True):
            if schedule and rate is not None:
                group["lr"] = rate * schedule.factor(step)
        loss = trainer.backward()
        if clip:
            trainer.scaler.unscale_(trainer.optimizer)
            _clip_gradients(trainer.module, clip)
        trainer.update()
        yield loss


def _clip_gradients(module: torch.nn.Module, max_norm: float) -> None:
    """Clip as `clip_grad_norm_` does, which cannot take DTensors and plain tensors together."""
    trained = [weight for weight in module.parameters() if weight.grad is not None]
    plain = [weight for weight in trained if not is_sharded(weight)]
    sharded = [weight for weight in trained if is_sharded(weight)]
    groups = [group for group in (plain, sharded) if group]
    if not groups:
        return

    norms = []
    for group in groups:
        gradients = [weight.grad for weight in group if weight.grad is not None]
        norms.append(whole(get_total_norm(gradients)))
    total_norm = torch.stack(norms).norm()
    for group in groups:
        clip_grads_with_norm_(group, max_norm, total_norm)
