"""Runs a training command with one seed, and keeps what the host needs to judge it.

The job's own curve is the training loss. The script's output and its log files stay with the
record, and `curves.script_metric` reads the script's own metric from them.
"""

import itertools
import math
import sys
from dataclasses import replace
from statistics import fmean
from typing import Any

from torchrig.core.errors import RigError
from torchrig.core.files import write_json
from torchrig.core.record import CLOCK_FILE, command_folder
from torchrig.features.convergence.curve import Curve, Point, evaluation_steps
from torchrig.features.script.first_loss import loss_rounding
from torchrig.features.script.launch import ScriptCommand, launch
from torchrig.sandbox import seeds
from torchrig.worker.context import Context

_OBSERVER = "torchrig.features.convergence.observer"
_FAILED_STEPS = 5  # a run has diverged if it ends with this many losses that are not finite


def train_command(
    ctx: Context,
    name: str,
    entry: Any,
    *,
    steps: int | None,
    eval_every: int | None,
    seed: int,
    stall_s: float,
) -> Curve:
    """Train the command that the config gives as `entry`, to its end or for at most `steps`."""
    command = ScriptCommand.parse(name, entry)
    # A command that is not told the seed has an offset added to the seeds that it sets itself.
    seed_offset = None if "{seed}" in command.run else seeds.offset_for(seed)
    command = replace(command, run=command.run.replace("{seed}", str(seed)))
    out = ctx.out / command_folder(0)
    outcome = launch(
        ctx,
        command,
        _OBSERVER,
        options={"steps": steps},
        timed=range(steps or sys.maxsize),
        stall_s=stall_s,
        out=out,
        seed_offset=seed_offset or 0,
        keeps_logs=True,
    )
    if outcome.error or not outcome.reports:
        raise RigError(outcome.error or f"Some ranks of `{command.run}` made no step.")

    first_report = outcome.reports[0]
    losses = _mean_over_ranks(outcome.reports, command)
    slowest_report = max(outcome.reports, key=lambda report: sum(report["seconds"]))
    seconds = list(itertools.accumulate(slowest_report["seconds"], initial=0.0))
    if ctx.rank == 0:
        clock = {"seconds": seconds, "evaluations": first_report["evaluations"]}
        write_json(out / CLOCK_FILE, clock)

    facts = {
        "loss": "the training loss, averaged since the point before",
        # A script's first weights cannot be read, so its first loss stands in for their checksum.
        "weights": losses[0],
        "rounding": loss_rounding(first_report["dtypes"]),
        "dropout": ", ".join(map(str, first_report["dropout"])) or "none",
        "seed_offset": seed_offset,
        "has_ended": "has_ended" in first_report,
        "has_diverged": not any(map(math.isfinite, losses[-_FAILED_STEPS:])),
        "logs_too_large": ", ".join(outcome.logs_too_large),
    }
    if seed_offset is not None:
        ctx.finding(
            f"{name} has no `{{seed}}`, so its own seeds for torch, NumPy and `random` were offset"
            f" by {seeds.offset_for(1):,} times the run's seed."
        )
    curve = Curve(facts, busy=outcome.busy)
    for start, end in itertools.pairwise([0, *evaluation_steps(len(losses), eval_every)]):
        curve.points.append(Point(step=end, loss=fmean(losses[start:end]), seconds=seconds[end]))
    return curve


def _mean_over_ranks(reports: list[dict[str, Any]], command: ScriptCommand) -> list[float]:
    """Return each step's training loss. With uneven data, some ranks may have ended sooner."""
    losses = []
    for losses_by_rank in zip(*(report["losses"] for report in reports), strict=False):
        known_losses = [loss for loss in losses_by_rank if loss is not None]
        if not known_losses:
            raise RigError(f"`{command.run}` made a step with no backward() on a single number.")
        losses.append(fmean(known_losses))
    return losses
