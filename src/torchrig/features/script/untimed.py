"""The steps after the timed ones, in which a trace is taken and the work is counted."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.profiler import ProfilerAction

from torchrig.features.profiler import profiler
from torchrig.features.profiler.uncounted import uncounted_in_profile
from torchrig.features.script import memory
from torchrig.features.script.names import COUNTED_STEPS, TRACED_STEPS
from torchrig.features.script.phases import PhaseTracker
from torchrig.features.script.synchronisations import Synchronisations
from torchrig.features.script.work import WorkCounter
from torchrig.hardware import devices
from torchrig.sandbox import inside


def steps(phases: PhaseTracker, device: torch.device, found: dict[str, Any]) -> Iterator[None]:
    """The script makes one step at each `yield`. Each stage is reported, in case the next fails."""
    inside.report(found)
    waits, wait = Synchronisations(phases, device), devices.waiter(device)
    with profiler.profiler(device, schedule=lambda _: ProfilerAction.RECORD) as profile:
        for index in range(TRACED_STEPS):
            if index:
                profile.step()
            waits.start_step()
            with waits.watching():
                yield
            wait()  # so that a step's kernels lie inside it
    found["synchronisations"] = waits.in_every_step()
    if device.type == "cpu":
        found["peak_bytes"] = memory.cpu_peak_bytes(profile)
    profiler.save(profile, inside.artifact(f"trace-rank{inside.rank_of_world()[0]}.json.gz"))
    inside.report(found)

    counted = []
    for _ in range(COUNTED_STEPS):  # one of them may hold an evaluation
        counter = WorkCounter(phases, device)
        with counter.counting() as count:
            yield
        counted.append(counter.found())
    events = profiler.Events(profile, device, TRACED_STEPS)
    inside.finish(found | {"work": counted, "uncounted_s": uncounted_in_profile(events, count)})
