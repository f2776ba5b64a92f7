"""Runs a training command with one seed, and takes its curve from the losses of its steps."""

import itertools
from dataclasses import replace
from statistics import fmean
from typing import Any

from torchrig.core.errors import RigError
from torchrig.core.record import command_folder
from torchrig.features.convergence.curve import Curve, Point, evaluation_steps
from torchrig.features.script.launch import ScriptCommand, launch
from torchrig.worker.context import Context

_OBSERVER = "torchrig.features.convergence.observer"


def train_command(
    ctx: Context,
    name: str,
    entry: Any,
    *,
    steps: int,
    eval_every: int | None,
    seed: int,
    stall_s: float,
) -> Curve:
    """Train the command that the config gives as `entry`, and return its curve."""
    command = ScriptCommand.parse(name, entry)
    command = replace(command, run=command.run.replace("{seed}", str(seed)))
    outcome = launch(
        ctx,
        command,
        _OBSERVER,
        options={"steps": steps},
        timed=range(steps),
        stall_s=stall_s,
        out=ctx.out / command_folder(0),
    )
    if not outcome.reports:
        raise RigError(f"{outcome.error}\n  `steps` asks for {steps}.")

    losses = []
    for losses_by_rank in zip(*(report["losses"] for report in outcome.reports), strict=True):
        known_losses = [loss for loss in losses_by_rank if loss is not None]
        if not known_losses:
            raise RigError(f"`{command.run}` made a step with no backward() on a single number.")
        losses.append(fmean(known_losses))
    slowest_report = max(outcome.reports, key=lambda report: report["seconds"][-1])
    seconds = slowest_report["seconds"]

    # A script's weights cannot be read, so its first loss stands in for their checksum.
    facts = {"loss": "the training loss, averaged since the point before", "weights": losses[0]}
    curve = Curve(facts, busy=outcome.busy)
    for start, end in itertools.pairwise([0, *evaluation_steps(steps, eval_every)]):
        curve.points.append(
            Point(step=end, loss=fmean(losses[start:end]), seconds=seconds[end - 1])
        )
    return curve
