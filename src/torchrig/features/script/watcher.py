"""Runs inside the script: times its steps after a warm-up, and reports them."""

import platform
import time
from collections.abc import Iterator

import torch

from torchrig.core.record import FIRST_STEPS
from torchrig.features.profiler import snapshots
from torchrig.features.script import memory, untimed_steps
from torchrig.features.script.step_hooks import StepHooks
from torchrig.features.script.step_report import describe_steps
from torchrig.features.script.steps import (
    COMPILATION,
    GRAPH,
    NO_GRADIENTS,
    WARM_UP_STEPS,
    Report,
)
from torchrig.features.script.work_counter import work_from_shapes
from torchrig.hardware import devices
from torchrig.sandbox import inside
from torchrig.torch_internals import dynamo

_MEMORY_READINGS = 8  # about how often the memory in use is read during the timed steps


class Watcher:
    """Leads one process through its warm-up, its timed steps and its untimed steps.

    The script's own loop makes the steps. The watcher acts only between two of them, in
    `_step_ends`.
    """

    def __init__(self, steps: int, counts_work: bool) -> None:
        """Time this many `steps`. With `counts_work`, untimed steps then trace and count a step."""
        self.steps = steps
        self.counts_work = counts_work
        self._hooks = StepHooks(on_step_end=self._step_ends)
        self._memory_readings: list[tuple[int, int]] = []  # timed steps so far, and bytes in use
        self._untimed_steps: Iterator[None] | None = None
        self._started_at = time.perf_counter()
        self._warm_up_s = 0.0
        self._has_saved_snapshot = False
        self._has_seen_graph = False

    def install(self) -> None:
        self._hooks.install()

    def _step_ends(self) -> None:
        device = self._hooks.device
        self._warm_up_again_at_first_graph()
        timed_so_far = len(self._hooks.logs) - WARM_UP_STEPS  # negative during the warm-up
        if timed_so_far == -1 and self.counts_work:  # one step of warm-up is left
            self._save_snapshot()

        if timed_so_far == 0:
            # The warm-up's peak may include the workspaces in which cuDNN tried every algorithm.
            memory.forget_peak(device)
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
            # This estimate stands until a step has been counted.
            report["work"] = [work_from_shapes(self._hooks.logs)]
            self._untimed_steps = untimed_steps.run(self._hooks.phases, device, report)

        if self._untimed_steps is not None:
            next(self._untimed_steps)  # it runs until it needs the script to make another step

    def _warm_up_again_at_first_graph(self) -> None:
        """Restart the warm-up when the script first replays a CUDA graph.

        A script runs some eager steps before it captures its graph, and those must not be timed.
        """
        logs = self._hooks.logs
        has_graph = any(stretch.phase == GRAPH for stretch in logs[-1].stretches)
        if has_graph and not self._has_seen_graph and self._untimed_steps is None:
            self._has_seen_graph = True
            del logs[1:]  # the first log is kept for its loss

    def _save_snapshot(self) -> None:
        """Save the memory history since CUDA started. The saving does not count as warm-up."""
        if snapshots.can_record() and not self._has_saved_snapshot:
            self._has_saved_snapshot = True
            saving_from = time.perf_counter()
            snapshots.save(inside.snapshot(FIRST_STEPS))
            snapshots.stop_history()
            self._started_at += time.perf_counter() - saving_from

    def _report_timed_steps(self) -> Report:
        device = self._hooks.device
        warm_up_logs = self._hooks.logs[:WARM_UP_STEPS]
        devices.synchronize(device)
        steps = describe_steps(self._hooks.logs)
        has_graphs = any(log.has_replay for log in self._hooks.logs[WARM_UP_STEPS:])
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
            "updates_by_hand": self._hooks.updates_by_hand,
            "stated_period": self._hooks.stated_period(),
            "steps": steps[WARM_UP_STEPS:],
            "memory": self._memory_readings,
            "peak_bytes": memory.accelerator_peak_bytes(device, with_graph_pools=has_graphs),
            "recompilations": dynamo.recompilations(),
        }
