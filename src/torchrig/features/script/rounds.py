"""Runs several commands in turns, each in fresh processes, until their ratios are precise.

In a round, every command runs once. Each round gives one ratio of each command's step time to the
first command's, and the ratio's interval is taken over the rounds.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torchrig.core import stats
from torchrig.core.errors import RigError
from torchrig.core.record import OUT_OF_MEMORY_TABLE, command_folder
from torchrig.features.script.launch import Outcome, ScriptCommand, launch
from torchrig.features.script.script_run import ScriptRun
from torchrig.features.script.steps import COUNTED_STEPS, TRACED_STEPS, WARM_UP_STEPS
from torchrig.worker.contention_monitor import WAIT_S
from torchrig.worker.context import Context

_OBSERVER = "torchrig.features.script.observer"
_ROUNDS_FOR_ONE_COMMAND = 3
_FEWEST_ROUNDS = 4
_MOST_ROUNDS = 24
_PRECISE_HALF_WIDTH = 0.025  # of a ratio's interval: half of a difference of 5%
_UNTIMED_STEPS = WARM_UP_STEPS + TRACED_STEPS + COUNTED_STEPS
# A run that is too short to show all recurring work is repeated with more steps, within limits.
_LONGER_BY = 4
_MOST_STEPS = 2000
_LONGEST_RUN_S = 120.0


@dataclass
class MeasuredCommand:
    command: ScriptCommand
    first_outcome: Outcome  # only the first run records a trace and counts the FLOPs
    runs: list[ScriptRun]  # one for each round


class _OutOfMemory(RigError):
    """A command did not fit. That is a result, and the other commands go on."""

    def __init__(self, message: str, evidence: str) -> None:
        super().__init__(message)
        self.evidence = evidence


def run_interleaved(
    ctx: Context,
    commands: Sequence[ScriptCommand],
    *,
    steps: int,
    processes: int | None,
    stall_s: float,
) -> list[MeasuredCommand]:
    """Run each command `processes` times, or by default until all ratios are precise.

    A command that runs out of memory is recorded as such, and is left out of the result.
    """
    measured: dict[ScriptCommand, MeasuredCommand] = {}
    remaining = list(commands)
    for round_index in range(processes or _MOST_ROUNDS):
        # The order alternates, so that drift affects all commands alike.
        direction = -1 if round_index % 2 else 1
        for command in remaining[::direction]:  # a copy, since the loop may remove a command
            ctx.progress(f"{command.name}: process {round_index + 1}")
            out = ctx.out / command_folder(commands.index(command))
            try:
                if round_index == 0:
                    measured[command] = _run_first(ctx, command, steps, stall_s, out)
                else:
                    _run_again(ctx, measured[command], stall_s, out)
            except _OutOfMemory as error:
                remaining.remove(command)
                _record_out_of_memory(ctx, command, error, is_last=not remaining)

        if not processes and _is_precise([measured[command] for command in remaining]):
            break
    return [measured[command] for command in remaining]


def _is_precise(all_measured: list[MeasuredCommand]) -> bool:
    first = all_measured[0]
    if len(all_measured) == 1:
        return len(first.runs) >= _ROUNDS_FOR_ONE_COMMAND
    return has_enough_rounds([time_ratios(measured, first) for measured in all_measured])


def _record_out_of_memory(
    ctx: Context, command: ScriptCommand, error: _OutOfMemory, *, is_last: bool
) -> None:
    """Record that a command did not fit. If it was the last one left, end the job by raising.

    A sweep is expected to run out of memory, so there the job is skipped and does not fail.
    """
    ctx.table(OUT_OF_MEMORY_TABLE, [{"command": command.name, "error": error.evidence}])
    if not is_last:
        text = f"{command.name}: it ran out of memory, and has no rows ({error.evidence})."
        ctx.finding(text, alarm=not ctx.is_swept)
    elif ctx.is_swept:
        ctx.skip(f"Every command ran out of memory ({error.evidence}).")
    else:
        raise error


def time_ratios(measured: MeasuredCommand, baseline: MeasuredCommand) -> list[float]:
    """Return the ratio of the times of a step in each round."""
    rounds = zip(measured.runs, baseline.runs, strict=True)
    return [run.step_s / baseline_run.step_s for run, baseline_run in rounds]


def has_enough_rounds(all_ratios: list[list[float]]) -> bool:
    """Decide from each command's ratios so far whether to stop.

    This looks only at the intervals' widths. Looking at which side of 1 a ratio lies on would
    stop on chance differences.
    """
    rounds = len(all_ratios[0]) if all_ratios else 0
    if rounds < _FEWEST_ROUNDS:
        return False
    if rounds >= _MOST_ROUNDS:
        return True
    # Each ratio comes from processes of its own, so each is a run of one sample.
    estimates = [stats.estimate(ratios, runs=[1] * rounds) for ratios in all_ratios]
    return all(estimate.half_width <= _PRECISE_HALF_WIDTH for estimate in estimates)


def _run_first(
    ctx: Context, command: ScriptCommand, steps: int, stall_s: float, out: Path
) -> MeasuredCommand:
    """Make a command's first run, with as many steps as its recurring work needs.

    Recurring work is in only some steps, as a rollout is. While the run is too short to show that
    work's share, it is replaced by a longer one.
    """
    outcome = _run(ctx, command, steps, stall_s, out, counts_work=True)
    _require_reports(outcome, steps)
    run = ScriptRun(outcome.reports, outcome.busy)

    most_steps = min(_MOST_STEPS, int(_LONGEST_RUN_S / run.step_s))
    while run.unseen_work:
        steps = min(max(_LONGER_BY * len(run.times), 2 * run.stated_period), most_steps)
        if steps <= len(run.times):
            break
        ctx.progress(f"{command.name}: {steps} steps, to see {run.unseen_work}")
        longer = _run(ctx, command, steps, stall_s, out, counts_work=True)
        if longer.reports:
            outcome = longer
            run = ScriptRun(outcome.reports, outcome.busy)
        else:  # the script has fewer steps than that
            most_steps = min(steps - 1, longer.steps - _UNTIMED_STEPS)
    return MeasuredCommand(command, outcome, [run])


def _run_again(ctx: Context, measured: MeasuredCommand, stall_s: float, out: Path) -> None:
    steps = len(measured.runs[0].times)
    outcome = _run(ctx, measured.command, steps, stall_s, out, counts_work=False)
    _require_reports(outcome, steps)
    measured.runs.append(ScriptRun(outcome.reports, outcome.busy))


def _run(
    ctx: Context,
    command: ScriptCommand,
    steps: int,
    stall_s: float,
    out: Path,
    *,
    counts_work: bool,
) -> Outcome:
    """Run the command once, and again if other programs disturbed it."""
    options = {"steps": steps, "counts_work": counts_work}
    timed = range(WARM_UP_STEPS, WARM_UP_STEPS + steps)

    def run_once() -> tuple[Outcome, str | None]:
        outcome = launch(ctx, command, _OBSERVER, options, timed=timed, stall_s=stall_s, out=out)
        return outcome, outcome.busy if outcome.reports else None

    if ctx.contention and ctx.preset != "smoke":
        outcome, busy = ctx.contention.retried(run_once, ctx.gather, WAIT_S[ctx.preset])
    else:
        outcome, busy = run_once()
    return replace(outcome, busy=busy)


def _require_reports(outcome: Outcome, steps: int) -> None:
    """Raise unless every rank has reported. The error is _OutOfMemory if that was the cause."""
    if outcome.reports:
        return
    message = str(outcome.error)
    if outcome.out_of_memory:
        raise _OutOfMemory(message, outcome.out_of_memory)
    if outcome.steps:
        needed = steps + _UNTIMED_STEPS
        message += f"\n  Timing {steps} steps takes {needed}, with warm-up and counting."
    if outcome.steps > _UNTIMED_STEPS:
        fitting = outcome.steps - _UNTIMED_STEPS
        message += f" With `steps` at {fitting} or less, it would have fitted."
    raise RigError(message)
