"""The plain split of a model, with one process that drives two devices."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from torchrig.checks.step import GRADIENTS, StepReference, run_backward
from torchrig.features.parallel.pipeline.stages import OverDevices, Splitter
from torchrig.features.parallel.protocol import Comparison, ParallelStrategy
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload


class SplitOverDevices(Trainer, ParallelStrategy):
    """The plain split, with one process that drives two devices."""

    def __init__(self, work: Workload, cuts: Sequence[int], device: torch.device) -> None:
        splitter = Splitter(work.copy(device))
        self.work, self.inner = work, splitter.work.module
        places = [torch.device(device.type, index) for index in (0, 1)]
        spread = replace(
            splitter.work,
            module=OverDevices(splitter.stages(cuts), places),
            args=tuple(splitter.work.tensors.values()),
            kwargs={},
            described=None,
            criterion=splitter.loss,
        )
        super().__init__([spread], device)

    def peak_bytes(self, *, warm: bool = False) -> None:
        """The allocator counts one device at a time."""

    def checks(self) -> Iterator[Comparison]:
        reference = StepReference(self.work, self.device, steps=0)
        yield reference.compare("gradients match", GRADIENTS, run_backward(self, self.inner))

    def controls(self) -> Iterator[Comparison]:
        reference = StepReference(self.work, self.device, steps=0)
        self.backward()
        found = reference.control("gradients added twice", self, self.inner)
        self.optimizer.zero_grad()
        yield found
