"""One run's loss curve, and how a job records it."""

import math
from dataclasses import dataclass, field
from typing import Any

from torchrig.core.metrics import FINAL_LOSS, LOSS, TIME
from torchrig.core.record import CURVE, NOT_IN_TURNS, RUN, warn
from torchrig.worker.context import Context

_EVALUATIONS = 20  # in a run, by default


@dataclass
class Curve:
    facts: dict[str, Any]  # what the loss is, and checksums that tell whether two arms began alike
    points: list[tuple[int, float, float]] = field(default_factory=list)  # step, loss and seconds
    busy: str | None = None


def evaluation_steps(steps: int, every: int | None) -> list[int]:
    every = every or math.ceil(steps / _EVALUATIONS)
    return [*range(every, steps, every), steps]


def record_curve(ctx: Context, curve: Curve) -> None:
    for step, loss, seconds in curve.points:
        ctx.record(LOSS, loss, step=step)
        ctx.table(CURVE, [{"step": step, "seconds": seconds}])
    _, loss, seconds = curve.points[-1]
    ctx.record(FINAL_LOSS, loss)
    row = ctx.record(TIME, seconds)
    warn(row, curve.busy)
    warn(row, NOT_IN_TURNS)
    ctx.table(RUN, [curve.facts])
