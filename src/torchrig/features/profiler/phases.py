"""Builds the step to profile, and its forward, backward and optimizer phases to time alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import record_function

from torchrig.hardware import devices
from torchrig.models.training import Trainer, autocast_to
from torchrig.models.workload import Workload, freeze_unused
from torchrig.worker.context import Context
from torchrig.worker.timing.engine import Variant

Action = Callable[[], object]


@dataclass(frozen=True)
class PreparedStep:
    run: Action
    peak_bytes: int | None
    phases: dict[str, Variant] = field(default_factory=dict)  # inference has none


def prepare_step(ctx: Context, work: Workload, mode: str, half: torch.dtype | None) -> PreparedStep:
    """Build the step, and run it to measure its peak memory.

    `mode` is `training` or `inference`, and `half` is the dtype for autocast, if any.
    """
    work.module.train(mode == "training")
    if mode == "training":
        return _prepare_training(ctx, work, half)
    return _prepare_inference(ctx, work, half)


def _prepare_inference(ctx: Context, work: Workload, half: torch.dtype | None) -> PreparedStep:
    def step() -> None:
        with torch.no_grad(), autocast_to(ctx.device, half):
            work.forward()

    step()
    held_bytes = replace(work, targets=None).held_bytes
    extra_bytes = devices.extra_peak_bytes(ctx.device, step)
    return PreparedStep(step, None if extra_bytes is None else held_bytes + extra_bytes)


def _prepare_training(ctx: Context, work: Workload, half: torch.dtype | None) -> PreparedStep:
    if ctx.world_size > 1:
        freeze_unused(work, ctx.device)
        work = work.using(DistributedDataParallel(work.module))
    trainer = Trainer([work], ctx.device, half, scale_loss=half == torch.float16)
    pending_losses = []

    def forward() -> None:
        with record_function("forward"), autocast_to(ctx.device, half):
            pending_losses.append(work.loss(work.forward()))

    def backward() -> None:
        with record_function("backward"):
            trainer.scaler.scale(pending_losses.pop()).backward()

    def step() -> None:
        forward()
        backward()
        with record_function("optimizer"):
            trainer.update()

    phases = {
        "forward": _phase_alone(forward, before=[], after=[backward, trainer.update]),
        "backward": _phase_alone(backward, before=[forward], after=[trainer.update]),
        "optimizer": _phase_alone(trainer.update, before=[forward, backward], after=[]),
    }
    return PreparedStep(step, trainer.peak_bytes(), phases)


def _phase_alone(phase: Action, *, before: list[Action], after: list[Action]) -> Variant:
    """Time only `phase`. The rest of the step runs around it, so that it sees its usual state."""

    @contextmanager
    def rest_of_step() -> Iterator[None]:
        for earlier_phase in before:
            earlier_phase()
        yield
        for later_phase in after:
            later_phase()

    # Any set-up, even an empty one, makes the timer run one call in each block.
    return Variant(phase, setup=lambda: None, context=rest_of_step)
