"""Runs inside the script: the steps after the timed ones, in a command's first process.

They give a trace, and the FLOPs, samples and tokens of a step. If much of a step is spent outside
the model, further steps find the lines that take that time.
"""

import math
from collections import Counter
from collections.abc import Generator, Iterator
from statistics import fmean
from typing import Any

import torch
from torch.profiler import ProfilerAction

from torchrig.features.profiler import profiler
from torchrig.features.profiler.uncounted import uncounted_in_profile
from torchrig.features.script import memory, periods
from torchrig.features.script.line_times import LineTimes
from torchrig.features.script.phases import PhaseTracker
from torchrig.features.script.steps import (
    COUNTED_STEPS,
    NOTABLE_SHARE,
    REST,
    TRACED_STEPS,
    Report,
    kind_of,
)
from torchrig.features.script.synchronisations import Synchronisations
from torchrig.features.script.work_counter import WorkCounter
from torchrig.hardware import devices
from torchrig.sandbox import inside

_SAMPLING_S = 0.5  # how long the search for slow lines lasts, unless rare slow steps need longer


def run(phases: PhaseTracker, device: torch.device, report: Report) -> Iterator[None]:
    """Add the results of the untimed steps to `report`.

    The script makes one step at each `yield`. The report is sent after each stage, in case the
    script fails or ends during the next.
    """
    inside.report(report)
    lines_while_tracing = LineTimes(phases)
    profile = yield from _trace(phases, device, report, lines_while_tracing)
    yield from _count(phases, device, report, profile)

    has_slow_line = any(line["share"] >= NOTABLE_SHARE for line in lines_while_tracing.slowest())
    if has_slow_line or _rest_share(report) >= NOTABLE_SHARE:
        # These times stand in if the script ends during the search. On an accelerator they would
        # mislead, since they include waits for the device.
        if device.type == "cpu":
            report["slow_lines"] = lines_while_tracing.slowest()
        inside.report(report)
        yield from _find_slow_lines(phases, device, report)

    _, world_size = inside.rank_of_world()
    if world_size == 1:
        inside.finish(report)  # which does not return
    # Another rank may still be looking for its slow lines, and it needs this one to go on training.
    inside.report(report | {"is_final": True})
    while True:
        yield


def _trace(
    phases: PhaseTracker, device: torch.device, report: Report, line_times: LineTimes
) -> Generator[None, None, Any]:
    """Save a trace, note the synchronisations, and return the profile."""
    synchronisations = Synchronisations(phases, device)
    wait_for_device = devices.waiter(device)
    with profiler.make_profiler(device, schedule=lambda _: ProfilerAction.RECORD) as profile:
        for index in range(TRACED_STEPS):
            if index > 0:
                profile.step()
            synchronisations.start_step()
            with synchronisations.watching(), line_times.sampling():
                yield
            wait_for_device()  # so that a step's kernels lie inside it

    report["synchronisations"] = synchronisations.in_every_step()
    if device.type == "cpu":
        report["peak_bytes"] = memory.cpu_peak_bytes(profile)
    rank, _ = inside.rank_of_world()
    profiler.save_trace(profile, inside.artifact(f"trace-rank{rank}.json.gz"))
    inside.report(report)
    return profile


def _count(
    phases: PhaseTracker, device: torch.device, report: Report, profile: Any
) -> Iterator[None]:
    """Count the work of each recurring kind of step."""
    events = profiler.Events(profile, device, TRACED_STEPS)
    kinds_to_count = _recurring_kinds(report)
    counted_steps: list[dict[str, Any]] = []
    while True:
        counter = WorkCounter(phases, device)
        with counter.counting() as flop_count:
            yield
        if phases.step.has_replay:
            report["why_uncounted"] = "it replays a CUDA graph, whose operators cannot be seen"
            return
        counted_steps.append(counter.totals())
        kinds_to_count.discard(kind_of(counted_steps[-1]))
        if len(counted_steps) < COUNTED_STEPS:  # more than one, since one may hold an evaluation
            continue
        report["work"] = counted_steps
        if "uncounted_s" not in report:  # the time of the operators that have no FLOP rule
            report["uncounted_s"] = uncounted_in_profile(events, flop_count)
            inside.report(report)
        # A kind that has not come back within as many steps as were timed is given up.
        if not kinds_to_count or len(counted_steps) >= len(report["steps"]):
            return


def _find_slow_lines(phases: PhaseTracker, device: torch.device, report: Report) -> Iterator[None]:
    """Sample the script's lines over further steps, and report the slowest."""
    steps = _steps_to_sample(report)

    yield  # one step is left out, since a compiled model may be compiled again after the counting
    # A line that waits for the device would otherwise be blamed for the model's own work.
    phases.wait_at_each_change(devices.waiter(device))
    line_times = LineTimes(phases)
    with line_times.sampling():
        for _ in range(steps):
            yield
    report["slow_lines"] = line_times.slowest()


def _steps_to_sample(report: Report) -> int:
    """Return how many steps the search for slow lines needs. They make up whole periods."""
    times = [sum(step["seconds"].values()) for step in report["steps"]]
    period = periods.find_period(times)
    steps = max(TRACED_STEPS, math.ceil(_SAMPLING_S / fmean(times)))
    if period == 1 and periods.has_rare_slow_steps(times):
        steps = len(times)
    return period * math.ceil(min(steps, len(times)) / period)


def _rest_share(report: Report) -> float:
    """Return the share of the timed steps that is in REST, without evaluations and checkpoints."""
    rest_s = sum(step["seconds"][REST] - step["apart_s"][REST] for step in report["steps"])
    return float(rest_s / sum(sum(step["seconds"].values()) for step in report["steps"]))


def _recurring_kinds(report: Report) -> set[Any]:
    """Return the kinds of step that occur more than once among the timed steps."""
    counts = Counter(kind_of(step) for step in report["steps"])
    return {kind for kind, count in counts.items() if count > 1}
