"""Runs one rank's training step, and keeps the results that the step check compares.

A parallel strategy tells the step check two things through a `RankStep`: how to run its step, and
which part of the unsplit model's results this rank should have. It compares nothing itself.

The reference is the unsplit model, in step.py. A chunk is one of the equal parts in which the
reference takes the batch, such as a rank's share or a micro-batch.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from torchrig.checks.tensor_error import Tensors
from torchrig.hardware import devices
from torchrig.models.optimizers import retuned
from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.models.snapshots import snapshot
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload

# The kinds of result that a step has.
OUTPUTS = "outputs"
INPUT_GRADIENTS = "input gradients"
GRADIENTS = "gradients"
UPDATE = "update"

StepResults = dict[str, dict[str, Tensor]]  # by kind, and then by the tensor's name


class Updater(Protocol):
    """The part of a `Trainer` that changes the weights. A pipeline has it too."""

    @property
    def optimizer(self) -> torch.optim.Optimizer: ...

    def update(self) -> None: ...

    def step(self) -> object: ...


class RankStep(ABC):
    """One rank's training step, as the step check sees it.

    `module` holds the weights under the names that they have in the unsplit model. `chunk_indexes`
    says which of the reference's chunks of the batch this rank works on. None means all of them.
    """

    def __init__(
        self, updater: Updater, module: nn.Module, chunk_indexes: Sequence[int] | None = None
    ) -> None:
        self.updater = updater
        self.module = module
        self.chunk_indexes = chunk_indexes

    @abstractmethod
    def run_backward(self, *, input_gradients: bool = False) -> list[StepResults]:
        """Run forward and backward, and return each chunk's outputs and input gradients."""

    def gather(self, name: str, tensor: Tensor) -> Tensor:
        """Turn this rank's shard of the weight `name`, or of its gradient, into the whole tensor.

        A DTensor is gathered anyway, so only other kinds of shard need an override.
        """
        return tensor

    def align(self, kind: str, actual: Tensors, expected: Tensors) -> tuple[Tensors, Tensors]:
        """Make this rank's tensors of one kind comparable, name by name, with the reference's.

        Override this if the rank has only some of the tokens or weights. Returns both sides.
        """
        return actual, expected

    def read_gradients(self) -> dict[str, Tensor]:
        return {
            name: snapshot(self.gather(name, weight.grad))
            for name, weight in self.module.named_parameters()
            if weight.grad is not None
        }

    def run_update(self, optimizer_options: Mapping[str, float], steps: int) -> dict[str, Tensor]:
        """Finish the step that `run_backward` began, and run the rest of `steps`.

        Returns each weight's change. The weights themselves would be close to the reference's
        even if the optimizer did nothing.
        """
        retuned(self.updater.optimizer, optimizer_options)
        weights = dict(self.module.named_parameters())
        before = self._read_weights(weights)

        self.updater.update()
        for _ in range(steps - 1):
            self.updater.step()

        after = self._read_weights(weights)
        return {name: after[name] - before[name] for name in weights}

    def _read_weights(self, weights: Tensors) -> dict[str, Tensor]:
        return {name: snapshot(self.gather(name, weight)) for name, weight in weights.items()}


class TrainerStep(RankStep):
    """The step of a `Trainer`. `module` is the model inside a wrapper such as DDP."""

    def __init__(
        self,
        trainer: Trainer,
        module: nn.Module | None = None,
        chunk_indexes: Sequence[int] | None = None,
    ) -> None:
        super().__init__(trainer, trainer.module if module is None else module, chunk_indexes)
        self.trainer = trainer

    def run_backward(self, *, input_gradients: bool = False) -> list[StepResults]:
        trainer = self.trainer
        outputs_by_chunk: list[dict[str, Tensor]] = []

        def watch(chunk: Workload) -> Workload:
            """Return the chunk with a criterion that also keeps the model's outputs."""

            def criterion(output: Any, targets: Any) -> Tensor:
                outputs_by_chunk.append(self.read_outputs(output))
                return chunk.criterion(output, targets)

            watched = replace(chunk, criterion=criterion)
            return with_input_gradients(watched) if input_gradients else watched

        original_chunks = trainer.chunks
        watched_chunks = [watch(chunk) for chunk in original_chunks]
        trainer.chunks = watched_chunks
        trainer.backward()
        trainer.scaler.unscale_(trainer.optimizer)
        devices.end_graph(trainer.device)
        trainer.chunks = original_chunks

        results = [{OUTPUTS: outputs} for outputs in outputs_by_chunk]
        if input_gradients:
            for chunk_results, chunk in zip(results, watched_chunks, strict=True):
                chunk_results[INPUT_GRADIENTS] = _read_input_gradients(chunk)
        return results

    def read_outputs(self, output: Any) -> dict[str, Tensor]:
        """Copy what the criterion is given, under the names that the unsplit model gives it."""
        return snapshot_outputs(named_tensors(output, "output"))


def snapshot_outputs(outputs: Tensors) -> dict[str, Tensor]:
    """Copy the floating-point outputs. A scalar gets a dimension, so that chunks can be joined."""
    return {
        name: snapshot(torch.atleast_1d(tensor))
        for name, tensor in outputs.items()
        if tensor.is_floating_point()
    }


def with_input_gradients(work: Workload) -> Workload:
    """The same workload, with floating-point inputs that are new leaves and require gradients."""

    def make_leaf(_: str, tensor: Tensor) -> Tensor:
        return tensor.detach().requires_grad_(tensor.is_floating_point())

    args, kwargs = map_tensors(make_leaf, (work.args, work.kwargs))
    return replace(work, args=args, kwargs=kwargs)


def join_chunks(chunks: Sequence[StepResults]) -> StepResults:
    """Concatenate the chunks' results along dimension 0.

    A tensor whose shape differs between chunks is left out, and so is a kind with no tensors.
    """
    joined: StepResults = {}
    for kind, tensors in chunks[0].items():
        for name in tensors:
            parts = [chunk[kind][name] for chunk in chunks if name in chunk[kind]]
            if all(part.shape == parts[0].shape for part in parts):
                whole = parts[0] if len(parts) == 1 else torch.cat(parts)
                joined.setdefault(kind, {})[name] = whole
    return joined


def _read_input_gradients(work: Workload) -> dict[str, Tensor]:
    return {
        name: snapshot(torch.atleast_1d(tensor.grad))
        for name, tensor in work.tensors.items()
        if tensor.grad is not None
    }
