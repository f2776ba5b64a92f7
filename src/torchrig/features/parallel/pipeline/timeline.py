"""When each rank of a pipeline worked, and when it would have if messages cost nothing."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from torchrig.hardware import devices


class Task(NamedTuple):
    kind: str  # forward, backward or optimizer
    stage: int = -1
    micro_batch: int = -1


Spans = list[tuple[Task, float, float]]  # seconds from the start of one step on one rank


class Recorder:
    """Records each task's start and end in the timed steps, by events that need no synchronise."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._steps: list[tuple[Any, list[tuple[Task, Any, Any]]]] = []

    def begin_step(self) -> None:
        self._steps.append((self._mark(), []))

    @contextmanager
    def task(self, task: Task) -> Iterator[None]:
        start = self._mark()
        yield
        self._steps[-1][1].append((task, start, self._mark()))

    def last(self, steps: int, skip: int = 0) -> list[Spans]:
        """Return the spans of `steps` steps, which end `skip` steps before the latest one."""
        devices.synchronize(self.device)
        end = len(self._steps) - skip
        return [
            [(task, _seconds(origin, a), _seconds(origin, b)) for task, a, b in marks]
            for origin, marks in self._steps[max(0, end - steps) : end]
        ]

    def _mark(self) -> Any:
        if not devices.has_events(self.device):
            devices.synchronize(self.device)
            return time.perf_counter()
        event = devices.event(self.device)
        event.record()
        return event


def _seconds(origin: Any, mark: Any) -> float:
    return mark - origin if isinstance(mark, float) else origin.elapsed_time(mark) / 1e3


def ideal_bubble(ranks: int, micro_batches: int, stages_per_rank: int = 1) -> float:
    """GPipe's (p-1)/(m+p-1). Interleaving v stages on a rank acts as v times the micro-batches."""
    return (ranks - 1) / (stages_per_rank * micro_batches + ranks - 1)


def bubble(ranks: Sequence[Spans]) -> float:
    """The idle share of all ranks, from the first forward to the last backward."""
    passes = [(a, b) for spans in ranks for task, a, b in spans if task.kind != "optimizer"]
    span = max(b for _, b in passes) - min(a for a, _ in passes)
    return 1 - sum(b - a for a, b in passes) / (len(ranks) * span)


def durations(ranks: Sequence[Spans]) -> list[dict[Task, float]]:
    return [{task: end - start for task, start, end in spans} for spans in ranks]


def simulate(
    orders: Sequence[Sequence[Task]], seconds: Sequence[Mapping[Task, float]]
) -> list[Spans]:
    """Start each rank's tasks, in their order, as soon as what they need is done."""
    last_stage = max(task.stage for order in orders for task in order)
    done: dict[Task, float] = {}
    spans: list[Spans] = [[] for _ in orders]
    while waiting := [r for r, order in enumerate(orders) if len(spans[r]) < len(order)]:
        for rank in waiting:
            task = orders[rank][len(spans[rank])]
            needed = _needed(task, last_stage)
            if needed is None or needed in done:
                free = spans[rank][-1][2] if spans[rank] else 0.0
                start = max(free, done[needed] if needed else 0.0)
                done[task] = start + seconds[rank][task]
                spans[rank].append((task, start, done[task]))
                break
        else:
            raise ValueError("this order of tasks would deadlock")
    return spans


def _needed(task: Task, last_stage: int) -> Task | None:
    if task.kind == "backward":
        turning = task.stage == last_stage
        return task._replace(kind="forward") if turning else task._replace(stage=task.stage + 1)
    return task._replace(stage=task.stage - 1) if task.stage > 0 else None
