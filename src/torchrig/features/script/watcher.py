"""Runs inside the script: times its steps after a warm-up, and reports them.

A command's first process then goes on for a few untimed steps. In those it takes a trace, and
counts the FLOPs, samples and tokens of a step.
"""

import platform
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.profiler import ProfilerAction

from torchrig.core.record import FIRST_STEPS
from torchrig.features.profiler import profiler, snapshots
from torchrig.features.profiler.uncounted import uncounted_in_profile
from torchrig.features.script import memory
from torchrig.features.script.phases import PhaseTracker
from torchrig.features.script.step_hooks import StepHooks
from torchrig.features.script.step_report import describe_steps
from torchrig.features.script.steps import (
    COMPILATION,
    COUNTED_STEPS,
    NO_GRADIENTS,
    TRACED_STEPS,
    WARM_UP_STEPS,
    Report,
    workload_of,
)
from torchrig.features.script.synchronisations import Synchronisations
from torchrig.features.script.work_counter import WorkCounter
from torchrig.hardware import devices
from torchrig.sandbox import inside
from torchrig.torch_internals import dynamo

_MEMORY_READINGS = 8


class Watcher:
    def __init__(self, steps: int, counts_work: bool) -> None:
        """`steps` are timed. With `counts_work`, the untimed steps follow them."""
        self.steps = steps
        self.counts_work = counts_work
        self._hooks = StepHooks(on_step_end=self._step_ends)
        self._memory_readings: list[tuple[int, int]] = []  # timed steps so far, and bytes in use
        self._untimed_steps: Iterator[None] | None = None
        self._started_at = time.perf_counter()
        self._warm_up_s = 0.0

    def install(self) -> None:
        self._hooks.install()

    def _step_ends(self) -> None:
        device = self._hooks.device
        timed_so_far = len(self._hooks.logs) - WARM_UP_STEPS
        if timed_so_far == -1 and self.counts_work:  # one step of warm-up is left
            self._save_snapshot()

        if timed_so_far == 0:
            self._hooks.phases.use_device(device)
            self._warm_up_s = time.perf_counter() - self._started_at
            self._memory_readings = []

        reading_interval = max(1, self.steps // _MEMORY_READINGS)
        if 0 <= timed_so_far <= self.steps and timed_so_far % reading_interval == 0:
            self._memory_readings.append((timed_so_far, memory.in_use_bytes(device)))

        if timed_so_far == self.steps:
            report = self._report_timed_steps()
            if not self.counts_work:
                inside.finish(report)  # which does not return
            self._untimed_steps = _trace_and_count(self._hooks.phases, device, report)

        if self._untimed_steps is not None:
            next(self._untimed_steps)

    def _save_snapshot(self) -> None:
        """Save the memory history since CUDA started. The saving does not count as warm-up."""
        if torch.cuda.is_initialized() and snapshots.can_record():
            saving_from = time.perf_counter()
            snapshots.save_history(inside.snapshot(FIRST_STEPS))
            self._started_at += time.perf_counter() - saving_from

    def _report_timed_steps(self) -> Report:
        device = self._hooks.device
        warm_up_logs = self._hooks.logs[:WARM_UP_STEPS]
        devices.synchronize(device)
        steps = describe_steps(self._hooks.logs)
        return {
            "device": device.type,
            "threads": torch.get_num_threads(),
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            "first_loss": warm_up_logs[0].loss(),
            "warm_up_s": self._warm_up_s,
            "warm_up_compilations": sum(log.events[COMPILATION] for log in warm_up_logs),
            "warm_up_has_rollout": any(
                NO_GRADIENTS in step["events"] for step in steps[:WARM_UP_STEPS]
            ),
            "stated_period": self._hooks.stated_period(),
            "steps": steps[WARM_UP_STEPS:],
            "memory": self._memory_readings,
            "peak_bytes": memory.accelerator_peak_bytes(device),
            "recompilations": dynamo.recompilations(),
        }


def _trace_and_count(phases: PhaseTracker, device: torch.device, report: Report) -> Iterator[None]:
    """Add the results of the untimed steps to `report`, and then stop the script.

    The script makes one step at each `yield`. The report is sent after each stage, in case the
    script fails or ends during the next.
    """
    inside.report(report)

    synchronisations = Synchronisations(phases, device)
    wait_for_device = devices.waiter(device)
    with profiler.make_profiler(device, schedule=lambda _: ProfilerAction.RECORD) as profile:
        for index in range(TRACED_STEPS):
            if index > 0:
                profile.step()
            synchronisations.start_step()
            with synchronisations.watching():
                yield
            wait_for_device()  # so that a step's kernels lie inside it

    report["synchronisations"] = synchronisations.in_every_step()
    if device.type == "cpu":
        report["peak_bytes"] = memory.cpu_peak_bytes(profile)
    rank, _ = inside.rank_of_world()
    profiler.save_trace(profile, inside.artifact(f"trace-rank{rank}.json.gz"))
    inside.report(report)

    events = profiler.Events(profile, device, TRACED_STEPS)
    uncounted = _recurring_workloads(report)
    report["work"] = []
    while True:
        counter = WorkCounter(phases, device)
        with counter.counting() as flop_count:
            yield
        report["work"].append(counter.totals())
        uncounted.discard(workload_of(report["work"][-1]))
        if len(report["work"]) < COUNTED_STEPS:  # more than one, since one may hold an evaluation
            continue
        if "uncounted_s" not in report:
            report["uncounted_s"] = uncounted_in_profile(events, flop_count)
            inside.report(report)
        if not uncounted or len(report["work"]) >= len(report["steps"]):
            inside.finish(report)


def _recurring_workloads(report: Report) -> set[Any]:
    """Return the kinds of work that several timed steps had, such as a second optimizer's."""
    counts = Counter(workload_of(step) for step in report["steps"])
    return {workload for workload, count in counts.items() if count > 1}
