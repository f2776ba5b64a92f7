"""Runs inside the script: times its steps after a warm-up, and reports them."""

import platform
import time
from collections.abc import Iterator
from typing import Any

import torch

from torchrig.core.record import FIRST_STEPS
from torchrig.features.profiler import snapshots
from torchrig.features.script import memory, untimed
from torchrig.features.script.names import COMPILATION, WARM_UP_STEPS
from torchrig.features.script.phases import StepLog
from torchrig.features.script.step_hooks import StepHooks
from torchrig.hardware import devices
from torchrig.sandbox import inside
from torchrig.torch_internals import dynamo

_MEMORY_READINGS = 8


class Watcher(StepHooks):
    def __init__(self, steps: int, counts_work: bool) -> None:
        """With `counts_work`, untimed steps follow the timed ones."""
        super().__init__()
        self.steps, self.counts_work = steps, counts_work
        self._memory: list[tuple[int, int]] = []
        self._untimed: Iterator[None] | None = None
        self._started, self._warm_up_s = time.perf_counter(), 0.0

    def step_ends(self) -> None:
        timed = len(self.logs) - WARM_UP_STEPS
        if timed == -1 and self.counts_work:
            self._save_snapshot()
        if timed == 0:
            self.phases.use_device(self.device)
            self._warm_up_s, self._memory = time.perf_counter() - self._started, []
        if 0 <= timed <= self.steps and timed % max(1, self.steps // _MEMORY_READINGS) == 0:
            self._memory.append((timed, memory.in_use_bytes(self.device)))
        if timed == self.steps:
            self._timing_ends()
        if self._untimed is not None:
            next(self._untimed)

    def _save_snapshot(self) -> None:
        """The history has run since CUDA started. Saving it does not count as warm-up."""
        if torch.cuda.is_initialized() and snapshots.are_possible():
            saving_from = time.perf_counter()
            snapshots.save_history(inside.snapshot(FIRST_STEPS))
            self._started += time.perf_counter() - saving_from

    def _timing_ends(self) -> None:
        devices.synchronize(self.device)
        found = {
            "device": self.device.type,
            "threads": torch.get_num_threads(),
            "torch": str(torch.__version__),
            "python": platform.python_version(),
            "first_loss": self.logs[0].loss(),
            "warm_up_s": self._warm_up_s,
            "warm_up_compilations": sum(x.events[COMPILATION] for x in self.logs[:WARM_UP_STEPS]),
            "steps": [_described(log) for log in self.logs[WARM_UP_STEPS:]],
            "memory": self._memory,
            "peak_bytes": memory.accelerator_peak_bytes(self.device),
            "recompilations": dynamo.recompilations(),
        }
        if not self.counts_work:
            inside.finish(found)
        self._untimed = untimed.steps(self.phases, self.device, found)


def _described(log: StepLog) -> dict[str, Any]:
    return {
        "seconds": log.seconds(),
        "events": +log.events,
        "shapes": log.shapes,
        "fetches": len(log.batches),
        "workers": log.workers,
    }
