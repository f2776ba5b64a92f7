"""Runs a model's stages over the ranks with torch.distributed.pipelining."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from torchrig.checks.rank_step import OUTPUTS, RankStep, StepResults, snapshot_outputs
from torchrig.checks.step import Comparison, StepReference
from torchrig.checks.tensor_error import Tensors
from torchrig.features.parallel.pipeline.placement import Placement
from torchrig.features.parallel.pipeline.stage import Stage
from torchrig.features.parallel.pipeline.stages import Splitter, backward_from
from torchrig.features.parallel.pipeline.timeline import Recorder, Task
from torchrig.features.parallel.protocol import STEP, ParallelStrategy
from torchrig.features.parallel.traffic import Traffic
from torchrig.hardware import devices
from torchrig.models.optimizers import optimizer_state
from torchrig.models.pytree import named_tensors
from torchrig.models.workload import Workload, storage_bytes
from torchrig.models.zero_weights import zeros_perturbed
from torchrig.torch_internals.pipelining import make_schedule, step_schedule
from torchrig.worker.timing.engine import Variant

ALONE = "stages alone"  # the name of the step of `StagesAlone`, which is timed beside the pipeline
_SCHEDULES: dict[str, Any] = {
    "split": pipelining.ScheduleGPipe,  # of one micro-batch
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
}


def cannot_schedule(name: str, micro_batches: int, ranks: int) -> str | None:
    """Why this schedule cannot run with this many micro-batches, or None if it can."""
    if name == "1f1b" and micro_batches < ranks:
        return f"it needs at least as many micro-batches as ranks ({ranks})"
    if name == "interleaved" and micro_batches % ranks:
        return f"it needs a multiple of the ranks ({ranks}) as micro-batches"
    return None


class Pipeline(ParallelStrategy):
    """This rank's part of a pipeline.

    With `drop_one`, the first micro-batch adds nothing to the loss. That is the control.
    """

    def __init__(
        self, placement: Placement, schedule: str, micro_batches: int, *, drop_one: bool = False
    ) -> None:
        self.placement = placement
        self.schedule_name = schedule
        self.micro_batches = micro_batches
        self._drop_one = drop_one

        self.work = placement.splitter.work
        self.optimizer = placement.optimizer
        self.chunks = self.work.chunks(micro_batches)
        self.recorder = Recorder(placement.device)
        self.alone: StagesAlone | None = None  # made when the pipeline is timed
        # The schedule gets these in place of the inputs and the targets: see `_StageByIndex`. They
        # are on the CPU, so that reading one does not wait for the device.
        self._indexes = torch.arange(micro_batches)

        stages = [self._wrap_stage(index) for index in placement.own]
        self._schedule = make_schedule(
            _SCHEDULES[schedule],
            stages if schedule == "interleaved" else stages[0],
            micro_batches,
            loss_fn=self._loss,
            scale_grads=False,  # the loss is divided instead, which saves a pass over the weights
        )

    def backward(self, *, return_outputs: bool = True) -> Any:
        """Run all the micro-batches forward and backward. The last stage returns its outputs."""
        self.recorder.begin_step()
        target = self._indexes if self.placement.has_last_stage else None
        outputs = step_schedule(
            self._schedule, target=target, index=self._indexes, return_outputs=return_outputs
        )
        self.placement.sum_tied_gradients()
        return outputs

    def update(self) -> None:
        self.placement.update(self.recorder)

    def step(self) -> None:
        self.backward(return_outputs=False)
        self.update()

    def checks(self) -> list[Comparison]:
        # The runner has perturbed the all-zero weights of its model, but the stages have a copy.
        with zeros_perturbed(self.work.module):
            return self._reference.check(self._step_on_copy(drop_one=False))

    def controls(self) -> Iterator[Comparison]:
        with zeros_perturbed(self.work.module):
            broken = self._step_on_copy(drop_one=True)
            control = self._reference.control("dropped micro-batch", broken)
        yield replace(control, labels={"model": self.work.name})

    def timed_steps(self, silent_group: dist.ProcessGroup | None) -> dict[str, Variant]:
        self.alone = StagesAlone(self.placement, self.micro_batches)
        # A set-up, even an empty one, makes each sample one step that starts on all ranks together.
        steps = {STEP: self.step, ALONE: self.alone.step}
        return {name: Variant(step, setup=lambda: None) for name, step in steps.items()}

    def held_bytes(self) -> int:
        module = self.placement.module
        state = [*module.parameters(), *module.buffers(), *optimizer_state(self.optimizer)]

        # Only the first stage needs the inputs, and only the last stage needs the targets.
        batch = self.work
        if not self.placement.has_last_stage:
            batch = replace(batch, targets=None)
        if 0 not in self.placement.own:
            batch = replace(batch, args=(), kwargs={})
        return storage_bytes(state) + batch.batch_bytes

    def peak_bytes(self) -> int | None:
        extra = devices.extra_peak_bytes(self.placement.device, self.step)
        return None if extra is None else self.held_bytes() + extra

    def traffic_in_theory(self) -> Traffic:
        """Each micro-batch crosses each cut once forward and once backward."""
        stage_inputs = self.placement.stage_inputs(self.chunks[0])
        sent: list[Tensor] = []
        for index in self.placement.own:
            sent += stage_inputs[index]  # their gradients go back to the stage before
            if index + 1 < len(stage_inputs):
                sent += stage_inputs[index + 1]
        sizes = [tensor.nbytes for tensor in sent] * self.micro_batches
        theory = {"send": (len(sizes), sum(sizes))}

        tied_sizes = [weight.nbytes for weight, _ in self.placement.tied]
        if tied_sizes:
            theory["all_reduce"] = (len(tied_sizes), sum(tied_sizes))
        return theory

    @cached_property
    def _reference(self) -> StepReference:
        return StepReference(self.work, self.placement.device, chunks=self.micro_batches)

    def _step_on_copy(self, *, drop_one: bool) -> "_PipelineStep":
        """Return the step of an equal pipeline on a copy of the model.

        A check changes the weights and the optimizer, and the timed pipelines share the originals.
        """
        placement = self.placement.copy()
        twin = Pipeline(placement, self.schedule_name, self.micro_batches, drop_one=drop_one)
        return _PipelineStep(twin)

    def _loss(self, outputs: Any, target: Tensor) -> Tensor:
        index = int(target)  # the schedule's targets are the micro-batches' indexes
        share = 0 if self._drop_one and index == 0 else 1 / self.micro_batches
        return share * self.placement.splitter.loss(outputs, self.chunks[index].targets)

    def _wrap_stage(self, index: int) -> pipelining.PipelineStage:
        stages = self.placement.stages
        module = _StageByIndex(stages[index], self.chunks)
        stage = pipelining.PipelineStage(module, index, len(stages), self.placement.device)
        self._record_calls(stage, "forward_one_chunk", kind="forward")
        self._record_calls(stage, "backward_one_chunk", kind="backward")
        return stage

    def _record_calls(self, stage: Any, method_name: str, kind: str) -> None:
        """Put each call of one of the stage's methods on the timeline, as a task of this kind."""
        method: Callable[..., Any] = getattr(stage, method_name)

        def recorded(micro_batch: int, *args: Any, **kwargs: Any) -> Any:
            stage.submod.has_started = True
            with self.recorder.task(Task(kind, stage.stage_index, micro_batch)):
                return method(micro_batch, *args, **kwargs)

        setattr(stage, method_name, recorded)


class _StageByIndex(nn.Module):
    """A stage that looks its micro-batch up by an index.

    A schedule can cut only simple batches, so it is given a tensor of indexes to cut instead.
    """

    def __init__(self, stage: Stage, chunks: list[Workload]) -> None:
        super().__init__()
        self.stage = stage
        self.chunks = chunks
        self.has_started = False  # `Pipeline._record_calls` sets it at the first real micro-batch

    def forward(self, *received: Tensor, index: Tensor) -> Any:
        if not self.has_started:
            # torch infers shapes on uninitialised tensors, whose indices can be out of range.
            for tensor in received:
                tensor.detach().zero_()
        return self.stage(*received, chunk=self.chunks[int(index)])


class _PipelineStep(RankStep):
    """A pipeline's step. Each rank answers for its own weights, and the last for the outputs."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline, pipeline.work.module)
        self.pipeline = pipeline
        self.placement = pipeline.placement

    def run_backward(self, *, input_gradients: bool = False) -> list[StepResults]:
        outputs = self.pipeline.backward()  # the schedule has joined the micro-batches' outputs
        if not self.placement.has_last_stage:
            return [{}]
        return [{OUTPUTS: snapshot_last_outputs(self.placement.splitter, outputs)}]

    def align(self, kind: str, actual: Tensors, expected: Tensors) -> tuple[Tensors, Tensors]:
        if kind == OUTPUTS:
            return keep_shared_outputs(actual, expected)
        # Other ranks' tensors are filled in with the expected values. Leaving them out would leave
        # a frozen stage nothing to compare. It would also change a small tensor's relative error,
        # whose denominator has a floor that depends on all the tensors.
        remote_names = self.placement.remote_weight_names() & expected.keys()
        return dict(actual) | {name: expected[name] for name in remote_names}, expected


def snapshot_last_outputs(splitter: Splitter, outputs: Any) -> dict[str, Tensor]:
    """Copy the last stage's flat outputs, under the names that the unsplit model gives them."""
    names = [f"output{path}" for path in splitter.loss_outputs()]
    return snapshot_outputs(dict(zip(names, named_tensors(outputs).values(), strict=True)))


def keep_shared_outputs(actual: Tensors, expected: Tensors) -> tuple[Tensors, Tensors]:
    """The last stage returns only the outputs that the loss reads, so only those are compared."""
    return actual, {name: tensor for name, tensor in expected.items() if name in actual}


class StagesAlone:
    """Runs this rank's part of a step on fixed inputs, with no messages and no waiting.

    bubbles.py predicts the pipeline's step from the times of these passes.
    """

    def __init__(self, placement: Placement, micro_batches: int) -> None:
        self.placement = placement
        self.micro_batches = micro_batches
        self.recorder = Recorder(placement.device)
        self.chunk = placement.splitter.work.chunks(micro_batches)[0]
        self.inputs = placement.stage_inputs(self.chunk)

    def step(self) -> None:
        self.recorder.begin_step()
        for micro_batch in range(self.micro_batches):
            for index in self.placement.own:
                self._run_stage(index, micro_batch)
        self.placement.update(self.recorder)

    def _run_stage(self, index: int, micro_batch: int) -> None:
        placement = self.placement
        with self.recorder.task(Task("forward", index, micro_batch)):
            output = placement.stages[index](*self.inputs[index], chunk=self.chunk)
            if index == len(placement.stages) - 1:
                output = placement.splitter.loss(output, self.chunk.targets)
        with self.recorder.task(Task("backward", index, micro_batch)):
            backward_from(output)
        for tensor in self.inputs[index]:
            tensor.grad = None
