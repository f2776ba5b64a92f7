"""Runs a training command with one seed, and takes its curve from the losses of its steps."""

import itertools
from dataclasses import replace
from statistics import fmean

from torchrig.core.errors import RigError
from torchrig.core.record import command_folder
from torchrig.features.convergence.curve import Curve, evaluation_steps
from torchrig.features.script.launch import ScriptCommand, launch
from torchrig.worker.context import Context

_OBSERVER = "torchrig.features.convergence.observer"


def train_command(
    ctx: Context,
    command: ScriptCommand,
    steps: int,
    eval_every: int | None,
    seed: int,
    stall_s: float,
) -> Curve:
    seeded = replace(command, run=command.run.replace("{seed}", str(seed)))
    options, out = {"steps": steps}, ctx.out / command_folder(0)
    outcome = launch(ctx, seeded, _OBSERVER, options, timed=range(steps), stall_s=stall_s, out=out)
    if not outcome.reports:
        raise RigError(f"{outcome.error}\n  `steps` asks for {steps}.")
    losses = []
    for by_rank in zip(*(report["losses"] for report in outcome.reports), strict=True):
        if not (seen := [loss for loss in by_rank if loss is not None]):
            raise RigError(f"`{seeded.run}` made a step with no backward() on a single number.")
        losses.append(fmean(seen))
    seconds = max((report["seconds"] for report in outcome.reports), key=lambda each: each[-1])
    facts = {"loss": "the training loss, averaged since the point before", "weights": losses[0]}
    curve = Curve(facts, busy=outcome.busy)
    for start, end in itertools.pairwise([0, *evaluation_steps(steps, eval_every)]):
        curve.points.append((end, fmean(losses[start:end]), seconds[end - 1]))
    return curve
