"""Builds the step to profile, and its forward, backward and optimizer phases to time alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import record_function

from torchrig.hardware import devices
from torchrig.models.training import Trainer, autocast_to
from torchrig.models.workload import Workload, freeze_unused
from torchrig.worker.context import Context
from torchrig.worker.timing.engine import Variant

Prepared = tuple[Callable[[], object], int | None, dict[str, Variant]]  # step, peak bytes, phases


def prepare(ctx: Context, work: Workload, mode: str, half: torch.dtype | None) -> Prepared:
    work.module.train(mode == "training")
    return training(ctx, work, half) if mode == "training" else inference(ctx, work, half)


def inference(ctx: Context, work: Workload, half: torch.dtype | None) -> Prepared:
    def step() -> None:
        with torch.no_grad(), autocast_to(ctx.device, half):
            work.forward()

    step()
    held = replace(work, targets=None).held_bytes
    extra = devices.extra_peak_bytes(ctx.device, step)
    return step, None if extra is None else held + extra, {}


def training(ctx: Context, work: Workload, half: torch.dtype | None) -> Prepared:
    if ctx.world_size > 1:
        freeze_unused(work, ctx.device)
        work = work.using(DistributedDataParallel(work.module))
    trainer, losses = Trainer([work], ctx.device, half, scale_loss=half == torch.float16), []

    def forward() -> None:
        with record_function("forward"), autocast_to(ctx.device, half):
            losses.append(work.loss(work.forward()))

    def backward() -> None:
        with record_function("backward"):
            trainer.scaler.scale(losses.pop()).backward()

    def step() -> None:
        forward()
        backward()
        with record_function("optimizer"):
            trainer.update()

    @contextmanager
    def rest_of_step(
        before: list[Callable[[], object]], after: list[Callable[[], object]]
    ) -> Iterator[None]:
        """The rest of the step runs around the timed phase, so each phase sees its usual state."""
        for phase in before:
            phase()
        yield
        for phase in after:
            phase()

    order: list[Callable[[], object]] = [forward, backward, trainer.update]
    # Any set-up, even an empty one, makes the timer run one call in each block.
    phases = {
        name: Variant(
            order[i], setup=lambda: None, context=partial(rest_of_step, order[:i], order[i + 1 :])
        )
        for i, name in enumerate(("forward", "backward", "optimizer"))
    }
    return step, trainer.peak_bytes(), phases
