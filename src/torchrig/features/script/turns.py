"""Runs several commands in turns, each in fresh processes, until their ratios are precise."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from torchrig.core import stats
from torchrig.core.errors import RigError
from torchrig.core.record import command_folder
from torchrig.features.script.launch import Outcome, ScriptCommand, launch
from torchrig.features.script.names import COUNTED_STEPS, TRACED_STEPS, WARM_UP_STEPS
from torchrig.features.script.steps import ScriptRun
from torchrig.worker.contention_monitor import WAIT_S
from torchrig.worker.context import Context

_OBSERVER = "torchrig.features.script.observer"
_ALONE, _FEWEST, _MOST = 3, 4, 24  # processes for each command
_PRECISE = 0.025  # the longer arm of a ratio's interval: half of a difference of 5%


@dataclass
class Measured:
    command: ScriptCommand
    first: Outcome  # only the first process traces and counts
    runs: list[ScriptRun] = field(default_factory=list)


def in_turns(
    ctx: Context,
    commands: Sequence[ScriptCommand],
    steps: int,
    processes: int | None,
    stall_s: float,
) -> list[Measured]:
    """Every other round has the reverse order, so that drift affects all commands alike."""
    found: dict[int, Measured] = {}
    rounds = processes or (_MOST if len(commands) > 1 else _ALONE)
    for done in range(rounds):
        if not processes and are_enough([ratios(each, found[0]) for each in found.values()]):
            break
        for index, command in sorted(enumerate(commands), reverse=done % 2 == 1):
            ctx.progress(f"{command.name}: process {done + 1}")
            out = ctx.out / command_folder(index)
            once = partial(_once, ctx, command, steps, stall_s, out, counts_work=done == 0)
            if ctx.contention and ctx.preset != "smoke":
                outcome, busy = ctx.contention.retried(once, ctx.gather, WAIT_S[ctx.preset])
            else:
                outcome, busy = once()
            measured = found.setdefault(index, Measured(command, outcome))
            measured.runs.append(ScriptRun(outcome.reports, busy))
    return list(found.values())


def ratios(measured: Measured, baseline: Measured) -> list[float]:
    """One ratio of the median steps for each round."""
    return [a.step_s / b.step_s for a, b in zip(measured.runs, baseline.runs, strict=True)]


def are_enough(all_ratios: list[list[float]]) -> bool:
    """Stopping looks at widths, never at which side of 1 a ratio lies."""
    rounds = len(all_ratios[0]) if all_ratios else 0
    if not _FEWEST <= rounds < _MOST:
        return rounds >= _MOST
    return all(stats.estimate(each, [1] * rounds).half_width <= _PRECISE for each in all_ratios)


def _once(
    ctx: Context,
    command: ScriptCommand,
    steps: int,
    stall_s: float,
    out: Path,
    *,
    counts_work: bool,
) -> tuple[Outcome, str | None]:
    options = {"steps": steps, "counts_work": counts_work}
    timed = range(WARM_UP_STEPS, WARM_UP_STEPS + steps)
    outcome = launch(ctx, command, _OBSERVER, options, timed=timed, stall_s=stall_s, out=out)
    if not outcome.reports:
        untimed = WARM_UP_STEPS + TRACED_STEPS + COUNTED_STEPS
        hint = f"\n  Timing {steps} steps takes {steps + untimed}, with warm-up and counting."
        if outcome.steps > untimed:
            hint += f" With `steps` at {outcome.steps - untimed} or less, it would have fitted."
        raise RigError(f"{outcome.error}{hint if outcome.steps else ''}")
    return outcome, outcome.busy
