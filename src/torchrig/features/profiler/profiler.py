"""Profiles a step, and reads its time by operator and its FLOPs from the profiler's events.

Modules are only marked in the trace here. The report reads their times from the trace file, in
`traces/analysis/locations.py`.
"""

import gzip
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function, schedule

from torchrig.core import flop_rules
from torchrig.core.record import MODULE
from torchrig.hardware import devices
from torchrig.models.functional_module import FunctionalModule

# The events in which CUPTI reports its own cost. Before torch 2.14, such an event also got the
# kernels of any operator with the same id, so an operator around it had them twice.
_OVERHEADS = {
    "Activity Buffer Request",
    "Buffer Flush",
    "Command Buffer Full",
    "Driver Compiler",
    "Instrumentation",
    "Lazy Function Loading",
    "Resource",
    "Runtime Triggered Module Loading",
    "UVM Activity Init",
    "Unknown",
    "Unrecognized",
}


def make_profiler(device: torch.device, *, details: bool = True, **options: Any) -> profile:
    """Return a profiler of the CPU and of `device`.

    With `details`, it also records shapes and memory, which makes each operator slower.
    """
    device_activity = getattr(ProfilerActivity, device.type.upper(), ProfilerActivity.PrivateUse1)
    activities = {ProfilerActivity.CPU, device_activity} & torch.profiler.supported_activities()
    return profile(activities=activities, record_shapes=details, profile_memory=details, **options)


def trace(step: Callable[[], object], device: torch.device, path: Path, steps: int = 2) -> profile:
    """Skip one step, warm the profiler on another, record `steps`, and write a Chrome trace."""
    wait = devices.waiter(device)
    plan = schedule(wait=1, warmup=1, active=steps, repeat=1)
    with make_profiler(device, schedule=plan) as recording:
        for _ in range(2 + steps):
            step()
            wait()  # so that a step's kernels lie inside it
            recording.step()
    save_trace(recording, path)
    return recording


def save_trace(recording: profile, path: Path) -> None:
    """Write a gzipped Chrome trace."""
    plain = path.with_suffix("")
    recording.export_chrome_trace(str(plain))
    with plain.open("rb") as source, gzip.GzipFile(path, "wb", compresslevel=6, mtime=0) as target:
        shutil.copyfileobj(source, target)
    plain.unlink()


@contextmanager
def naming_modules(module: nn.Module) -> Iterator[None]:
    """Put each submodule's forward pass into a range `module::NAME` of the profile."""

    def call_within_mark(name: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        with record_function(MODULE + name):
            return call(*args, **kwargs)

    model = FunctionalModule(module)
    with model.intercepted({name: partial(call_within_mark, name) for name in model.modules}):
        yield


class Events:
    """A profile's events. Times are in seconds per step, on the device that did the work.

    `all` has the CPU's events, each with the time of the kernels that it launched. `operators` is
    `all` without the annotations. `on_device` is whether the profiler timed an accelerator's work.
    """

    def __init__(self, recording: profile, device: torch.device, steps: int) -> None:
        self.all = [
            event for event in recording.events() or [] if event.device_type == DeviceType.CPU
        ]
        for event in self.all:
            if event.name in _OVERHEADS:
                event.kernels = []
        self.on_device = device.type != "cpu" and any(
            event.self_device_time_total for event in self.all
        )
        self.operators = [event for event in self.all if not _is_annotation(event)]
        self.steps = steps
        step_marks = [event for event in self.all if event.name.startswith("ProfilerStep")]
        self._step_starts = [mark.time_range.start for mark in step_marks]

    def by_operator(self) -> list[dict[str, Any]]:
        """Return a line for each operator and shapes of inputs, the longest self time first."""
        groups = defaultdict(list)
        for event in self.operators:
            tensor_shapes = [shape for shape in event.input_shapes or [] if shape]
            groups[event.name, str(tensor_shapes)].append(event)

        memory_field = "self_device_memory_usage" if self.on_device else "self_cpu_memory_usage"
        rows = [
            {
                "operator": name,
                "shapes": shapes,
                "calls": len(events) / self.steps,
                "self_s": sum(map(self._self_s, events)),
                "allocated_bytes": sum(max(getattr(event, memory_field), 0) for event in events)
                // self.steps,
            }
            for (name, shapes), events in groups.items()
        ]
        return sorted(rows, key=lambda row: -row["self_s"])

    def work(self, *, executed: bool = False) -> dict[str, list[tuple[int, float]]]:
        """Return the (FLOPs, seconds) in each step, for matmul, convolution and attention.

        With `executed`, the FLOPs are those that took the time, for a rate. That leaves out what a
        causal attention kernel skips, and any operator whose kernels the profiler has dropped.
        """
        totals: dict[str, dict[int, tuple[int, float]]] = defaultdict(dict)  # by kind and step
        for event in self.operators:
            flops = _count_flops(event, executed=executed)
            if flops is None:
                continue
            if any(_count_flops(caller) is not None for caller in _callers(event)):
                continue  # the caller's count includes this one

            time_us = event.device_time_total if self.on_device else event.cpu_time_total
            if executed and not time_us:
                flops = 0
            by_step = totals[kind_of(event.name)]
            step = self._step_number(event)
            flops_so_far, seconds_so_far = by_step.get(step, (0, 0.0))
            by_step[step] = (flops_so_far + flops, seconds_so_far + time_us / 1e6)
        return {kind: list(by_step.values()) for kind, by_step in totals.items()}

    def skippable_share(self, kind: str) -> float:
        """Return the most of their FLOPs that the operators of one kind may never execute."""
        names = {event.name for event in self.operators if flop_rules.has_rule(event.name)}
        return max(flop_rules.skippable_share(name) for name in names if kind_of(name) == kind)

    def _step_number(self, event: Any) -> int:
        return sum(start <= event.time_range.start for start in self._step_starts)

    def _self_s(self, event: Any) -> float:
        time_us = event.self_device_time_total if self.on_device else event.self_cpu_time_total
        return time_us / 1e6 / self.steps


def _count_flops(event: Any, *, executed: bool = False) -> int | None:
    """Return an event's FLOPs, or None if its operator has no rule."""
    return flop_rules.flops(
        event.name, event.input_shapes, event.concrete_inputs, executed=executed
    )


def kind_of(operator: str) -> str:
    """The kind of an operator that has a rule. One such as nn.Bilinear's goes with the matmuls."""
    return flop_rules.kind_of(operator) or "matmul"


def _is_annotation(event: Any) -> bool:
    return bool(event.is_user_annotation or event.name.startswith(("ProfilerStep", "[memory]")))


def _callers(event: Any) -> Iterator[Any]:
    caller = event.cpu_parent
    while caller is not None:
        yield caller
        caller = caller.cpu_parent
