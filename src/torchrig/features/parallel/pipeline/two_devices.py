"""A model in two stages with no pipelining, where one process drives both devices."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchrig.checks.rank_step import OUTPUTS, TrainerStep
from torchrig.checks.step import Comparison, StepReference
from torchrig.checks.tensor_error import Tensors
from torchrig.features.parallel.pipeline.stages import OverDevices, Splitter
from torchrig.features.parallel.pipeline.strategy import keep_shared_outputs, snapshot_last_outputs
from torchrig.features.parallel.protocol import ParallelStrategy
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload


class SplitOverDevices(Trainer, ParallelStrategy):
    """Trains a model whose first stage is on device 0, and whose second is on device 1."""

    def __init__(self, work: Workload, cuts: Sequence[int], device: torch.device) -> None:
        self.work = work
        self.splitter = Splitter(work.copy(device))
        unsplit = self.splitter.work
        two_devices = [torch.device(device.type, index) for index in (0, 1)]
        spread = replace(
            unsplit,
            module=OverDevices(self.splitter.stages(cuts), two_devices),
            args=tuple(unsplit.tensors.values()),
            kwargs={},
            described=None,
            criterion=self.splitter.loss,
        )
        # A user's optimizer may group the weights by the names that they have in the model.
        super().__init__(
            [spread],
            device,
            make_optimizer=lambda weights: work.optimizer.build(list(weights), unsplit.module),
        )

    def peak_bytes(self, *, warm: bool = False) -> None:
        """The peak is unknown, since the allocator counts one device at a time."""

    def checks(self) -> list[Comparison]:
        return StepReference(self.work, self.device).check(_TwoDeviceStep(self))

    def controls(self) -> Iterator[Comparison]:
        reference = StepReference(self.work, self.device, steps=0)
        self.backward()  # the control's own backward adds to these gradients
        control = reference.control("gradients added twice", _TwoDeviceStep(self))
        self.optimizer.zero_grad()
        yield control


class _TwoDeviceStep(TrainerStep):
    """Lets the step check compare the last stage's outputs with the unsplit model's."""

    def __init__(self, split: SplitOverDevices) -> None:
        super().__init__(split, split.splitter.work.module)
        self.splitter = split.splitter

    def read_outputs(self, output: Any) -> dict[str, Tensor]:
        return snapshot_last_outputs(self.splitter, output)

    def align(self, kind: str, actual: Tensors, expected: Tensors) -> tuple[Tensors, Tensors]:
        return keep_shared_outputs(actual, expected) if kind == OUTPUTS else (actual, expected)
