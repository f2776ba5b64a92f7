"""One run's loss curve, and how a job records it."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchrig.core.metrics import FINAL_LOSS, LOSS, TIME
from torchrig.core.record import CURVE, NOT_IN_TURNS, RUN, warn
from torchrig.worker.context import Context

_EVALUATIONS = 20  # in a run, by default


class Point(NamedTuple):
    step: int
    loss: float
    seconds: float  # of training so far


@dataclass
class Curve:
    facts: dict[str, Any]  # what the loss is, and checksums that tell whether two runs began alike
    points: list[Point] = field(default_factory=list)
    busy: str | None = None  # the warning, if other programs were at work


def evaluation_steps(steps: int, every: int | None) -> list[int]:
    """Return the steps after which a run is evaluated. The last step is always one of them."""
    every = every or math.ceil(steps / _EVALUATIONS)
    return [*range(every, steps, every), steps]


def record_curve(ctx: Context, curve: Curve) -> None:
    for step, loss, seconds in curve.points:
        ctx.record(LOSS, loss, step=step)
        ctx.table(CURVE, [{"step": step, "seconds": seconds}])

    last = curve.points[-1]
    ctx.record(FINAL_LOSS, last.loss)
    row = ctx.record(TIME, last.seconds)
    warn(row, curve.busy)
    warn(row, NOT_IN_TURNS)
    ctx.table(RUN, [curve.facts])
