"""Profiles a step, and reads its time by operator and by module, and its FLOPs, from the events."""

import gzip
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function, schedule

from torchrig.core import flop_rules
from torchrig.core.record import BACKWARD_NODE, MODULE
from torchrig.hardware import devices
from torchrig.models.functional_module import FunctionalModule


def profiler(device: torch.device, *, details: bool = True, **options: Any) -> profile:
    """With `details`, it also records shapes and memory, which makes each operator slower."""
    own = getattr(ProfilerActivity, device.type.upper(), ProfilerActivity.PrivateUse1)
    activities = {ProfilerActivity.CPU, own} & torch.profiler.supported_activities()
    return profile(activities=activities, record_shapes=details, profile_memory=details, **options)


def trace(step: Callable[[], object], device: torch.device, path: Path, steps: int = 2) -> profile:
    """Skip one step, warm the profiler on another, record `steps`, and write a Chrome trace."""
    wait = devices.waiter(device)
    with profiler(device, schedule=schedule(wait=1, warmup=1, active=steps, repeat=1)) as found:
        for _ in range(2 + steps):
            step()
            wait()  # so that a step's kernels lie inside it
            found.step()
    save(found, path)
    return found


def save(found: profile, path: Path) -> None:
    """Write a gzipped Chrome trace."""
    plain = path.with_suffix("")
    found.export_chrome_trace(str(plain))
    with plain.open("rb") as source, gzip.GzipFile(path, "wb", 6, mtime=0) as target:
        shutil.copyfileobj(source, target)
    plain.unlink()


@contextmanager
def naming_modules(module: nn.Module) -> Iterator[None]:
    def named(name: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        with record_function(MODULE + name):
            return call(*args, **kwargs)

    model = FunctionalModule(module)
    with model.intercepted({name: partial(named, name) for name in model.modules}):
        yield


class Events:
    """A profile's events. Times are in seconds per step, on the device that did the work."""

    def __init__(self, found: profile, device: torch.device, steps: int) -> None:
        self.all = [e for e in found.events() or [] if e.device_type == DeviceType.CPU]
        self.on_device = device.type != "cpu" and any(e.self_device_time_total for e in self.all)
        self.operators = [e for e in self.all if not _is_annotation(e)]
        self.steps = steps
        self._starts = [e.time_range.start for e in self.all if e.name.startswith("ProfilerStep")]

    def by_operator(self) -> list[dict[str, Any]]:
        groups = defaultdict(list)
        for event in self.operators:
            groups[event.name, str([shape for shape in event.input_shapes or [] if shape])].append(
                event
            )
        memory = "self_device_memory_usage" if self.on_device else "self_cpu_memory_usage"
        rows = [
            {
                "operator": name,
                "shapes": shapes,
                "calls": len(events) / self.steps,
                "self_s": sum(map(self._self_s, events)),
                "allocated_bytes": sum(max(getattr(e, memory), 0) for e in events) // self.steps,
            }
            for (name, shapes), events in groups.items()
        ]
        return sorted(rows, key=lambda row: -row["self_s"])

    def by_module(self) -> list[dict[str, Any]]:
        """A backward operator belongs to the module whose forward has its sequence number."""
        made_by = {}
        for event in self.operators:
            if event.sequence_nr >= 0 and (module := _enclosing(event, MODULE)):
                made_by[event.sequence_nr] = module.name
        forward, backward = Counter[str](), Counter[str]()
        for event in self.operators:
            if node := _enclosing(event, BACKWARD_NODE):
                if name := made_by.get(node.sequence_nr):
                    backward[name] += self._self_s(event)  # type: ignore[assignment]
            elif module := _enclosing(event, MODULE):
                forward[module.name] += self._self_s(event)  # type: ignore[assignment]
        return [
            {
                "module": name.removeprefix(MODULE) or "(top)",
                "forward_s": forward[name],
                "backward_s": backward[name],
            }
            for name, _ in (forward + backward).most_common()
        ]

    def work(self, *, executed: bool = False) -> dict[str, list[tuple[int, float]]]:
        """(FLOPs, seconds) in each step, for matmul, convolution and attention."""
        steps: dict[str, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for event in self.operators:
            counted = count_flops(event, executed=executed)
            if counted and not any(map(count_flops, _ancestors(event))):
                micros = event.device_time_total if self.on_device else event.cpu_time_total
                steps[counted[0]][self._step_of(event)].append((counted[1], micros / 1e6))
        return {
            kind: [(sum(f for f, _ in each), sum(s for _, s in each)) for each in found.values()]
            for kind, found in steps.items()
        }

    def _step_of(self, event: Any) -> int:
        return sum(start <= event.time_range.start for start in self._starts)

    def _self_s(self, event: Any) -> float:
        micros = event.self_device_time_total if self.on_device else event.self_cpu_time_total
        return micros / 1e6 / self.steps


def count_flops(event: Any, *, executed: bool = False) -> tuple[str, int] | None:
    """An event's kind of operator and its FLOPs, if it has a rule."""
    shapes, arguments = event.input_shapes, event.concrete_inputs
    flops = flop_rules.flops(event.name, shapes, arguments, executed=executed)
    return None if flops is None else (kind_of(event.name), flops)


def kind_of(operator: str) -> str:
    """The kind of an operator that has a rule. One such as nn.Bilinear's goes with the matmuls."""
    return flop_rules.kind_of(operator) or "matmul"


def _is_annotation(event: Any) -> bool:
    return bool(event.is_user_annotation or event.name.startswith(("ProfilerStep", "[memory]")))


def _ancestors(event: Any) -> Iterable[Any]:
    while (event := event.cpu_parent) is not None:
        yield event


def _enclosing(event: Any, prefix: str) -> Any:
    return next((e for e in (event, *_ancestors(event)) if e.name.startswith(prefix)), None)
