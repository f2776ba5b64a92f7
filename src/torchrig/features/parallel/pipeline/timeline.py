"""When each rank of a pipeline worked, and when it would have if messages cost nothing."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from torchrig.hardware import devices


class Task(NamedTuple):
    """One pass of one stage on one micro-batch, or the optimizer's update, which has neither."""

    kind: str  # forward, backward or optimizer
    stage: int = -1
    micro_batch: int = -1


class Span(NamedTuple):
    """When a task ran, in seconds from the start of its step."""

    task: Task
    start_s: float
    end_s: float


Spans = list[Span]  # of one step on one rank
_Mark = Any  # a moment: the device's event, or a reading of the host's clock


class _MarkedStep(NamedTuple):
    origin: _Mark
    tasks: list[tuple[Task, _Mark, _Mark]]  # each with its start and end


class Recorder:
    """Records the start and end of each task in every step.

    On a device that has events it uses those, so that recording never waits for the device.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._steps: list[_MarkedStep] = []

    def begin_step(self) -> None:
        self._steps.append(_MarkedStep(origin=self._mark(), tasks=[]))

    @contextmanager
    def task(self, task: Task) -> Iterator[None]:
        start = self._mark()
        yield
        self._steps[-1].tasks.append((task, start, self._mark()))

    def last(self, steps: int, skip: int = 0) -> list[Spans]:
        """Return the spans of `steps` steps, which end `skip` steps before the latest one."""
        devices.synchronize(self.device)
        end = len(self._steps) - skip
        start = max(0, end - steps)
        return [_to_spans(step) for step in self._steps[start:end]]

    def _mark(self) -> _Mark:
        if not devices.has_events(self.device):
            devices.synchronize(self.device)
            return time.perf_counter()
        event = devices.event(self.device)
        event.record()
        return event


def _to_spans(step: _MarkedStep) -> Spans:
    def seconds(mark: _Mark) -> float:
        if isinstance(mark, float):
            return mark - step.origin
        return step.origin.elapsed_time(mark) / 1e3

    return [Span(task, seconds(start), seconds(end)) for task, start, end in step.tasks]


def ideal_bubble(ranks: int, micro_batches: int, stages_per_rank: int = 1) -> float:
    """Return GPipe's idle share, (p-1)/(m+p-1) for p ranks and m micro-batches.

    Interleaving v stages on each rank has the effect of v times as many micro-batches.
    """
    return (ranks - 1) / (stages_per_rank * micro_batches + ranks - 1)


def bubble(spans_by_rank: Sequence[Spans]) -> float:
    """Return the idle share of all ranks, from the first forward to the last backward."""
    passes: Spans = []
    for spans in spans_by_rank:
        passes += [span for span in spans if span.task.kind != "optimizer"]
    elapsed_s = max(span.end_s for span in passes) - min(span.start_s for span in passes)
    busy_s = sum(span.end_s - span.start_s for span in passes)
    return 1 - busy_s / (len(spans_by_rank) * elapsed_s)


def durations(spans_by_rank: Sequence[Spans]) -> list[dict[Task, float]]:
    """Return the seconds of each task, for each rank."""
    return [{task: end - start for task, start, end in spans} for spans in spans_by_rank]


def simulate(
    orders: Sequence[Sequence[Task]], seconds: Sequence[Mapping[Task, float]]
) -> list[Spans]:
    """Return each rank's spans in a step whose messages take no time.

    Rank r runs the tasks `orders[r]`, which take `seconds[r]`. A task starts as soon as its rank is
    free and its input is ready.
    """
    last_stage = max(task.stage for order in orders for task in order)
    end_by_task: dict[Task, float] = {}
    spans_by_rank: list[Spans] = [[] for _ in orders]

    def run_one_ready_task() -> None:
        for rank, spans in enumerate(spans_by_rank):
            if len(spans) == len(orders[rank]):
                continue
            task = orders[rank][len(spans)]
            producer = _input_producer(task, last_stage)
            if producer is not None and producer not in end_by_task:
                continue

            rank_free_s = spans[-1].end_s if spans else 0.0
            input_ready_s = 0.0 if producer is None else end_by_task[producer]
            start_s = max(rank_free_s, input_ready_s)
            end_by_task[task] = start_s + seconds[rank][task]
            spans.append(Span(task, start_s, end_by_task[task]))
            return
        raise ValueError("this order of tasks would deadlock")

    for _ in range(sum(len(order) for order in orders)):
        run_one_ready_task()
    return spans_by_rank


def _input_producer(task: Task, last_stage: int) -> Task | None:
    """Return the task whose result `task` needs. The first forward and the optimizer have none."""
    if task.kind != "backward":  # the optimizer's stage is -1, so it gets None
        return task._replace(stage=task.stage - 1) if task.stage > 0 else None
    if task.stage == last_stage:
        return task._replace(kind="forward")
    return task._replace(stage=task.stage + 1)
