"""Runs inside the script: follows a whole run, and reports each step's loss and time."""

import contextlib
import functools
import gc
import io
import multiprocessing.util
import sys
from collections.abc import Iterator
from typing import Any

import torch

from torchrig.features.script.step_hooks import StepHooks
from torchrig.features.script.step_log import StepLog
from torchrig.features.script.step_report import describe_steps
from torchrig.features.script.steps import EVALUATION
from torchrig.hardware import devices
from torchrig.sandbox import inside
from torchrig.torch_internals import cuda

# A step's log holds tensors and events, so a long run cannot keep the logs of all its steps.
_MOST_LOGS_HELD = 1000
# Loggers that hold values back: the module, the class, and the method that writes them out.
_BUFFERING_LOGGERS = (
    ("torch.utils.tensorboard.writer", "SummaryWriter", "flush"),
    ("tensorboardX.writer", "SummaryWriter", "flush"),
    ("lightning.fabric.loggers.csv_logs", "_ExperimentWriter", "save"),
    ("lightning_fabric.loggers.csv_logs", "_ExperimentWriter", "save"),
)


class RunWatcher:
    """Reports when the script ends, or else stops it one step after `steps`.

    That further step is not counted. It lets the script evaluate its last weights, and log that.
    """

    def __init__(self, steps: int | None) -> None:
        self.steps = steps
        self._hooks = StepHooks(on_step_end=self._step_ends)
        self._logs: list[StepLog] | None = None  # the hooks' list, which a new optimizer replaces
        self._autocast_dtypes: set[torch.dtype] = set()
        self._report: dict[str, Any] = {}

    def install(self) -> None:
        self._hooks.install()
        self._watch_autocast()
        # Unlike atexit, this also runs in a process that multiprocessing has started.
        multiprocessing.util.Finalize(None, self._script_ends, exitpriority=0)

    def _watch_autocast(self) -> None:
        enter = torch.autocast.__enter__

        @functools.wraps(enter)
        def enter_and_note(autocast: Any) -> Any:
            result = enter(autocast)
            if torch.is_autocast_enabled(autocast.device):
                self._autocast_dtypes.add(autocast.fast_dtype)
            return result

        torch.autocast.__enter__ = enter_and_note  # type: ignore[method-assign]

    def _step_ends(self) -> None:
        if self._logs is not self._hooks.logs:  # the first step, or a new optimizer's first
            self._start_report()
        steps_made = len(self._report["losses"]) + len(self._hooks.logs)
        if self.steps is not None and steps_made > self.steps:
            self._add_logs_to_report()
            _flush_logs()
            inside.finish(self._report)  # this never returns: it waits for the job to kill us
        if len(self._hooks.logs) > _MOST_LOGS_HELD:
            self._add_logs_to_report()
            self._hooks.logs.clear()

    def _script_ends(self) -> None:
        has_crashed = hasattr(sys, "last_value")  # a wrapper script may hide the exit status
        if self._logs is None or has_crashed:
            return
        self._hooks.logs.append(self._hooks.phases.end_step())
        self._add_logs_to_report(ends_after_last_step=True)
        inside.report(self._report | {"has_ended": True})

    def _start_report(self) -> None:
        """Begin an empty report. By now, the first update has shown the device and the dtypes."""
        self._logs = self._hooks.logs
        self._hooks.phases.use_device(self._hooks.device)
        modules = list(_instances_of(torch.nn.Module))
        rank, world_size = inside.rank_of_world()  # at the end, the process group may be gone
        self._report = {
            "rank": rank,
            "world_size": world_size,
            "device": self._hooks.device.type,
            "dtypes": self._dtypes(modules),
            "dropout": _dropout_rates(modules),
            "losses": [],
            "seconds": [],  # of each step, without evaluations and checkpoints
            "evaluations": [],  # the number of steps before each
        }

    def _dtypes(self, modules: list[torch.nn.Module]) -> list[str]:
        """Name the dtypes in which the script seems to multiply."""
        dtypes = set(self._autocast_dtypes)
        for module in modules:
            with contextlib.suppress(AttributeError):  # its __init__ may have failed
                dtypes.update(weight.dtype for weight in module.parameters(recurse=False))
        names = {str(dtype).removeprefix("torch.") for dtype in dtypes}
        if cuda.is_cuda(self._hooks.device):  # cuDNN's convolutions use TF32 by default
            names.add("tf32")
        return sorted(names)

    def _add_logs_to_report(self, *, ends_after_last_step: bool = False) -> None:
        """Add the loss, the time and any evaluation of each step that the hooks have logged.

        With `ends_after_last_step`, the last log covers what the script did after its last update.
        That log and the further step after `steps` add only their evaluations.
        """
        logs = self._hooks.logs
        devices.synchronize(self._hooks.device)
        for log, step in zip(logs, describe_steps(logs), strict=True):
            steps_before = len(self._report["losses"])
            if EVALUATION in step["events"]:
                self._report["evaluations"].append(steps_before)
            is_further_step = steps_before == self.steps
            is_after_last_step = ends_after_last_step and log is logs[-1]
            if is_further_step or is_after_last_step:
                break
            self._report["losses"].append(log.loss())
            # `apart_s` is the time of the step's evaluations and checkpoints.
            seconds = sum(step["seconds"].values()) - sum(step["apart_s"].values())
            self._report["seconds"].append(seconds)


def _instances_of(*classes: type) -> Iterator[Any]:
    """Yield the process's objects of these classes. `isinstance` would wake lazy proxies."""
    return (item for item in gc.get_objects() if issubclass(type(item), classes))


def _dropout_rates(modules: list[torch.nn.Module]) -> list[float]:
    """Return the distinct rates of the dropout modules that are in training mode.

    Dropout barely moves an untrained model's loss, so the first loss alone may not show that two
    scripts differ in it.
    """
    rates = set()
    for module in modules:
        if "Dropout" in type(module).__name__ and getattr(module, "training", False):
            rates.add(getattr(module, "p", 0))
    return sorted(rate for rate in rates if isinstance(rate, float) and rate > 0)


def _flush_logs() -> None:
    """Flush the script's loggers and then its files, since it is about to be killed."""
    writers = [(io.TextIOWrapper, "flush"), (io.BufferedWriter, "flush")]
    for module, name, method in _BUFFERING_LOGGERS:
        logger_class = getattr(sys.modules.get(module), name, None)
        if logger_class:
            writers.insert(0, (logger_class, method))

    for writer_class, method in writers:
        for writer in _instances_of(writer_class):
            with contextlib.suppress(OSError, ValueError):  # it is closed
                getattr(writer, method)()
