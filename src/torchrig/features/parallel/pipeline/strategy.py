"""Runs stages over ranks with torch.distributed.pipelining."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from torchrig.checks.step import GRADIENTS, OUTPUTS, StepReference
from torchrig.checks.tensor_error import Tensors, worst_error
from torchrig.features.parallel.pipeline.placement import Placement
from torchrig.features.parallel.pipeline.stage import Stage
from torchrig.features.parallel.pipeline.stages import backward_from
from torchrig.features.parallel.pipeline.timeline import Recorder, Task
from torchrig.features.parallel.protocol import STEP, Comparison, ParallelStrategy
from torchrig.features.parallel.traffic import Traffic
from torchrig.hardware import devices
from torchrig.models import snapshots
from torchrig.models.optimizers import optimizer_state
from torchrig.models.pytree import named_tensors
from torchrig.models.workload import Workload, storage_bytes
from torchrig.models.zero_weights import zeros_perturbed
from torchrig.worker.timing.engine import Variant

ALONE = "stages alone"  # the step that a pipeline times beside its own
_SCHEDULES: dict[str, Any] = {
    "split": pipelining.ScheduleGPipe,  # of one micro-batch
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
}


def cannot_schedule(name: str, micro_batches: int, ranks: int) -> str | None:
    if name == "1f1b" and micro_batches < ranks:
        return f"it needs at least as many micro-batches as ranks ({ranks})"
    if name == "interleaved" and micro_batches % ranks:
        return f"it needs a multiple of the ranks ({ranks}) as micro-batches"
    return None


class _OnMicroBatches(nn.Module):
    """A schedule cuts up an index, and the stage looks its own micro-batch up by that."""

    def __init__(self, stage: Stage, chunks: list[Workload]) -> None:
        super().__init__()
        self.stage, self.chunks = stage, chunks
        self.has_started = False

    def forward(self, *received: Tensor, index: Tensor) -> Any:
        if not self.has_started:
            # torch infers shapes on uninitialised tensors, whose indices can be out of range.
            for tensor in received:
                tensor.detach().zero_()
        return self.stage(*received, chunk=self.chunks[int(index)])


class Pipeline(ParallelStrategy):
    def __init__(
        self, placement: Placement, schedule: str, micro_batches: int, *, drop_one: bool = False
    ) -> None:
        self.placement, self.micro_batches, self._drop_one = placement, micro_batches, drop_one
        self.schedule_name = schedule
        self.alone: StagesAlone | None = None  # made when it is timed
        self.work, self.recorder = placement.splitter.work, Recorder(placement.device)
        self.chunks = self.work.chunks(micro_batches)
        count, stages = len(placement.stages), []
        for index in placement.own:
            module = _OnMicroBatches(placement.stages[index], self.chunks)
            stages.append(stage := pipelining.PipelineStage(module, index, count, placement.device))
            self._mark(stage, "forward", "forward_one_chunk")
            self._mark(stage, "backward", "backward_one_chunk")
        self._schedule = _SCHEDULES[schedule](
            stages if schedule == "interleaved" else stages[0],
            micro_batches,
            loss_fn=self._loss,
            scale_grads=False,  # the loss is divided instead, which saves a pass over the weights
        )
        self._indexes = torch.arange(micro_batches)  # on the CPU, so reading one waits for nothing
        self._has_last_stage = count - 1 in placement.own

    def backward(self, **options: Any) -> Any:
        self.recorder.begin_step()
        target = self._indexes if self._has_last_stage else None
        outputs = self._schedule.step(target=target, index=self._indexes, **options)
        self.placement.sum_tied_gradients()
        return outputs

    def step(self) -> None:
        self.backward(return_outputs=False)
        self.placement.update(self.recorder)

    def checks(self) -> Iterator[Comparison]:
        for kind, error in self._errors_of(self).items():
            yield Comparison(f"{kind} match", error, self._reference.tolerance(kind))

    def controls(self) -> Iterator[Comparison]:
        broken = Pipeline(self.placement, self.schedule_name, self.micro_batches, drop_one=True)
        error = self._errors_of(broken)[GRADIENTS]
        tolerance, labels = self._reference.tolerance(GRADIENTS), {"model": self.work.name}
        yield Comparison("dropped micro-batch", error, tolerance, labels)

    def errors(self, outputs: Tensors, gradients: Tensors) -> dict[str, float]:
        """This rank's errors against the results of one device on the same micro-batches."""
        module = self.work.module
        module.zero_grad()
        own_outputs = self.backward()
        holders, rank = self.placement.holders, dist.get_rank()
        elsewhere = {n for n, p in module.named_parameters() if rank not in holders.get(p, {rank})}
        actual = {name: gradients[name] for name in elsewhere & gradients.keys()}
        actual |= snapshots.gradients(module)
        module.zero_grad()
        found: dict[str, float] = {GRADIENTS: worst_error(actual, gradients), OUTPUTS: 0}
        if self._has_last_stage:
            names = [f"output{path}" for path in self.placement.splitter.loss_outputs()]
            own = dict(zip(names, named_tensors(own_outputs).values(), strict=True))
            own = {name: torch.atleast_1d(t) for name, t in own.items() if t.is_floating_point()}
            found[OUTPUTS] = worst_error(own, {name: outputs[name] for name in own})
        return found

    def timed_steps(self, silent_group: dist.ProcessGroup | None) -> dict[str, Variant]:
        self.alone = StagesAlone(self.placement, self.micro_batches)
        # A set-up, even an empty one, makes each sample one step that starts on all ranks together.
        steps = {STEP: self.step, ALONE: self.alone.step}
        return {name: Variant(step, setup=lambda: None) for name, step in steps.items()}

    def held_bytes(self) -> int:
        module, optimizer = self.placement.module, self.placement.optimizer
        held = [*module.parameters(), *module.buffers(), *optimizer_state(optimizer)]
        # Of the batch, the first stage needs the inputs and the last stage the targets.
        batch = self.work if self._has_last_stage else replace(self.work, targets=None)
        if 0 not in self.placement.own:
            batch = replace(batch, args=(), kwargs={})
        return storage_bytes(held) + batch.batch_bytes

    def peak_bytes(self) -> int | None:
        extra = devices.extra_peak_bytes(self.placement.device, self.step)
        return None if extra is None else self.held_bytes() + extra

    def traffic_in_theory(self) -> Traffic:
        """Each micro-batch crosses each cut once forward and once backward."""
        inputs, last = self.placement.inputs(self.chunks[0]), len(self.placement.stages) - 1
        cuts = [
            cut for index in self.placement.own for cut in (index, index + 1) if 0 < cut <= last
        ]
        sizes = [tensor.nbytes for cut in cuts for tensor in inputs[cut]] * self.micro_batches
        theory = {"send": (len(sizes), sum(sizes))}
        if tied := [weight.nbytes for weight, _ in self.placement.tied]:
            theory["all_reduce"] = (len(tied), sum(tied))
        return theory

    @cached_property
    def _reference(self) -> StepReference:
        return StepReference(self.work, self.placement.device, chunks=self.micro_batches, steps=0)

    def _errors_of(self, pipeline: "Pipeline") -> dict[str, float]:
        with zeros_perturbed(self.work.module):  # the stages' own copy of the model
            results = self._reference.results
            return pipeline.errors(results[OUTPUTS], results[GRADIENTS])

    def _loss(self, outputs: Any, target: Tensor) -> Tensor:
        index = int(target)
        share = 0 if self._drop_one and index == 0 else 1 / self.micro_batches
        return share * self.placement.splitter.loss(outputs, self.chunks[index].targets)

    def _mark(self, stage: Any, kind: str, method: str) -> None:
        inner: Callable[..., Any] = getattr(stage, method)

        def marked(micro_batch: int, *args: Any, **kwargs: Any) -> Any:
            stage.submod.has_started = True
            with self.recorder.task(Task(kind, stage.stage_index, micro_batch)):
                return inner(micro_batch, *args, **kwargs)

        setattr(stage, method, marked)


class StagesAlone:
    """A step's tasks with no messages and no waiting. A prediction is made from their times."""

    def __init__(self, placement: Placement, micro_batches: int) -> None:
        self.placement, self.micro_batches = placement, micro_batches
        self.recorder = Recorder(placement.device)
        self.chunk = placement.splitter.work.chunks(micro_batches)[0]
        self.inputs = placement.inputs(self.chunk)

    def step(self) -> None:
        placement = self.placement
        self.recorder.begin_step()
        for micro_batch in range(self.micro_batches):
            for index in placement.own:
                with self.recorder.task(Task("forward", index, micro_batch)):
                    output = placement.stages[index](*self.inputs[index], chunk=self.chunk)
                    if index == len(placement.stages) - 1:
                        output = placement.splitter.loss(output, self.chunk.targets)
                with self.recorder.task(Task("backward", index, micro_batch)):
                    backward_from(output)
                for tensor in self.inputs[index]:
                    tensor.grad = None
        placement.update(self.recorder)
