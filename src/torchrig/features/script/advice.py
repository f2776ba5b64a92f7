"""Says what to fix in a script, from one run's evidence, with its share of the step.

`rest` is the phase of a step that is outside the data loader, the model and the optimizer. Time
that is "set apart" is that of compilations, evaluations and checkpoints, which are no training.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from torchrig.core import locations
from torchrig.core.errors import counted, listed
from torchrig.core.formatting import amount, percent
from torchrig.features.script.script_run import ScriptRun
from torchrig.features.script.steps import (
    COMPILATION,
    DATA,
    NOTABLE_SHARE,
    ORDINARY,
    REST,
    SET_APART,
)

_LEAST_GROWTH_BYTES = 2**14  # in a step. torchrig's own log and a list of losses take less
_LARGE_REST = 0.25  # of a step
_LEAST_GROWING_SHARE = 0.85  # of the intervals between readings of the memory


class Advice(NamedTuple):
    text: str  # without the command's name before it, or a full stop after it
    is_alarm: bool


def advise(run: ScriptRun) -> Iterator[Advice]:
    yield from _recompilations(run)
    yield from _straggler(run)
    yield from _slow_loader(run)
    yield from _time_outside_model(run)
    yield from _synchronisations(run)
    yield from _memory_growth(run)
    yield from _uneven_steps(run)
    yield from _time_set_apart(run)


def _time_and_share(seconds: float, run: ScriptRun) -> str:
    return f"{amount(seconds, 's')} ({percent(max(1e-4, seconds / run.step_s))} of a step)"


def _file_and_line(call: dict[str, Any]) -> str:
    file = call["file"].rpartition("site-packages/")[2]
    return f"{locations.shorten(Path(file), Path.cwd())}:{call['line']}"


def _slow_loader(run: ScriptRun) -> Iterator[Advice]:
    wait_s = run.phase_medians()[DATA]
    if wait_s < NOTABLE_SHARE * run.step_s:
        return
    if run.workers:
        remedy = f"It has {counted(run.workers, 'worker')}: add more, or make a sample cheaper"
    else:
        remedy = "It has no workers, so set num_workers to load batches while the model runs"
    text = f"the data loader cannot keep up: waiting for it takes {_time_and_share(wait_s, run)}"
    yield Advice(f"{text}. {remedy}", is_alarm=True)


def _time_outside_model(run: ScriptRun) -> Iterator[Advice]:
    """Name the slow lines in `rest`, and give the size of `rest` if that is large."""
    report = run.reports[run.shown_rank]
    rest_s = run.phase_medians()[REST]
    has_large_rest = rest_s >= _LARGE_REST * run.step_s
    least_share = NOTABLE_SHARE / 2 if has_large_rest else NOTABLE_SHARE
    lines = [line for line in report.get("slow_lines", []) if line["share"] >= least_share]

    places = []
    for line in lines:
        code = f"`{line['code']}` at " if line["code"] else ""
        places.append(f"{code}{_file_and_line(line)} takes about {line['share']:.0%} of a step")
    has_very_slow_line = any(line["share"] >= _LARGE_REST for line in lines)
    # An update by hand counts as `rest`, so there the slow line may be the update itself.
    is_alarm = has_very_slow_line and not report["updates_by_hand"]

    if has_large_rest:
        text = f"{_time_and_share(rest_s, run)} is spent outside the model and the optimizer"
        yield Advice(f"{text}: {'; '.join(places)}" if places else text, is_alarm)
    elif places:
        yield Advice(f"outside the model and the optimizer, {'; '.join(places)}", is_alarm)


def _synchronisations(run: ScriptRun) -> Iterator[Advice]:
    shown_report = run.reports[run.shown_rank]
    wait_s_by_call: dict[str, float] = {}
    for report in (shown_report, *run.reports):  # a script may log on rank 0 alone
        for call in report.get("synchronisations", []):
            wait_s_by_call.setdefault(f"{call['call']} at {_file_and_line(call)}", call["wait_s"])
    if not wait_s_by_call:
        return

    calls = listed(sorted(wait_s_by_call, key=lambda name: -wait_s_by_call[name]))
    wait = _time_and_share(sum(wait_s_by_call.values()), run)
    is_cpu = shown_report["device"] == "cpu"
    if is_cpu:
        cost = f"On this CPU that takes {wait}, but on a GPU the host would wait for it"
    else:
        cost = f"The host waits {wait} there, and cannot queue work ahead"
    remedy = "Keep the value on the device, and read it every few steps"
    text = f"every step synchronises with the device, in {calls}. {cost}. {remedy}"
    yield Advice(text, is_alarm=not is_cpu)


def _recompilations(run: ScriptRun) -> Iterator[Advice]:
    steps = zip(run.wall_times, run.kinds, strict=True)
    compiling_times = [time for time, kind in steps if kind == COMPILATION]
    count = len(compiling_times)
    if not count:
        return
    # If every step recompiled, the usual time is unknown, and all of their time counts as lost.
    usual_s = run.step_s if count < len(run.times) else 0
    lost_s = max(0.0, sum(compiling_times) - usual_s * count)
    text = (
        f"torch.compile recompiled in {count} of {counted(len(run.times), 'step')}, which "
        f"took {amount(lost_s, 's')} ({percent(lost_s / sum(run.wall_times))} of their time)"
    )

    causes = [cause for report in run.reports for cause in report["recompilations"]]
    if causes:
        cause = causes[0]
        where = f"{cause['function']} at {_file_and_line(cause)}"
        text += f". {where} failed the guard `{cause['reason']}`"
    text += ". Keep shapes and Python values fixed, or mark them as dynamic"
    yield Advice(text, is_alarm=True)


def _straggler(run: ScriptRun) -> Iterator[Advice]:
    straggler = run.straggler
    if straggler:
        text = (
            f"rank {straggler.rank} is a straggler: the others wait"
            f" {_time_and_share(straggler.late_s, run)} for it, most of which it loses in the"
            f" {straggler.phase} phase"
        )
        yield Advice(text, is_alarm=True)


def _memory_growth(run: ScriptRun) -> Iterator[Advice]:
    """Name the first rank whose memory grows steadily."""
    for report in run.reports:
        readings = report["memory"]  # pairs of a step's number and the bytes in use
        growths = [
            (later_bytes - earlier_bytes) / (later_step - earlier_step)
            for (earlier_step, earlier_bytes), (later_step, later_bytes) in pairwise(readings)
        ]
        if len(growths) < 4 or fmean(growth > 0 for growth in growths) < _LEAST_GROWING_SHARE:
            continue
        bytes_per_step = median(growths)
        if bytes_per_step < _LEAST_GROWTH_BYTES:
            continue

        _, in_use_bytes = readings[-1]
        where = f" on rank {report['rank']}" if len(run.reports) > 1 else ""
        text = (
            f"memory grows by {amount(bytes_per_step, 'B')} in every step{where}"
            f" ({percent(bytes_per_step / in_use_bytes)} of what is in use). Look for tensors that"
            " are kept in a list or a sum"
        )
        yield Advice(text, is_alarm=True)
        return


def _uneven_steps(run: ScriptRun) -> Iterator[Advice]:
    """Say how much of the time is in steps that are rare and slow."""
    usual_s = median(run.times)
    if run.step_s - usual_s < NOTABLE_SHARE * run.step_s:
        return
    extra_s_by_kind: dict[str, float] = defaultdict(float)
    for time, kind in zip(run.times, run.kinds, strict=True):
        # `times` leaves out what is set apart, so that cannot be why such a step is slow.
        extra_s_by_kind[ORDINARY if kind in SET_APART else kind] += time - usual_s
    kind = max(extra_s_by_kind, key=lambda kind: extra_s_by_kind[kind])

    cause = "slow steps" if kind == ORDINARY else f"steps with {kind}"
    if run.period > 1:
        cause += f", which come every {run.period} steps,"
    text = (
        f"most steps take {amount(usual_s, 's')}, and {cause} add"
        f" {_time_and_share(run.step_s - usual_s, run)} to the mean"
    )
    yield Advice(text, is_alarm=False)


def _time_set_apart(run: ScriptRun) -> Iterator[Advice]:
    """A whole run pays for evaluations and checkpoints, although no row includes them."""
    steps = zip(run.wall_times, run.times, run.kinds, strict=True)
    apart_s = sum(wall_s - time for wall_s, time, kind in steps if kind != COMPILATION)
    share = apart_s / sum(run.wall_times)
    if share >= NOTABLE_SHARE:
        text = (
            f"evaluations and checkpoints took {amount(apart_s, 's')}, or {percent(share)} of the"
            " time that was watched. They are not in the step's time"
        )
        yield Advice(text, is_alarm=False)
