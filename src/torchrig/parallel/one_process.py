"""The two strategies in which one process drives two devices."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.models import snapshots
from torchrig.models.optimizers import retuned
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload
from torchrig.numerics import errors
from torchrig.parallel.data import Reference, Strategy
from torchrig.parallel.pipeline import on_one_device, tolerance_for
from torchrig.parallel.protocol import Comparison, ParallelStrategy
from torchrig.parallel.stages import OverDevices, Splitter


class _WithLoss(nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.module, self.criterion = work.module, work.criterion

    def forward(self, args: Any, kwargs: Any, targets: Any) -> Tensor:
        return self.criterion(self.module(*args, **kwargs), targets)[None]


def in_one_process(work: Workload, device_ids: list[int]) -> Workload:
    """nn.DataParallel, with each device taking the loss of its own share as a rank would."""
    return replace(
        work,
        module=nn.DataParallel(_WithLoss(work), device_ids),
        args=(work.args, work.kwargs, work.targets),
        kwargs={},
        criterion=lambda losses, _: losses.mean(),
    )


class DataParallel(Trainer, ParallelStrategy):
    """nn.DataParallel over the first two GPUs."""

    def __init__(self, work: Workload, device: torch.device) -> None:
        self.work, own = work, work.copy(device)
        self.inner = own.module
        super().__init__([in_one_process(own, [0, 1])], device)

    def peak_bytes(self, *, warm: bool = False) -> None:
        """The allocator counts one device at a time."""

    def checks(self) -> Iterator[Comparison]:
        truth = Reference(self.work, 2, self.device, None)
        retuned(self.optimizer, truth.adam_options)
        error = max(truth.errors(self, self.inner).values())
        tolerance = truth.tolerance(Strategy(), 2)
        yield Comparison("gradients and updated weights match", error, tolerance)

    def controls(self) -> Iterator[Comparison]:
        truth = Reference(self.work, 2, self.device, None)
        half = Trainer(self.work.copy(self.device).chunks(2)[:1], self.device)
        error = errors.worst_error(half.checked_step(), truth.gradients)
        yield Comparison("one device's share left out", error, truth.tolerance(Strategy(), 2))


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
            criterion=splitter.loss,
        )
        super().__init__([spread], device)

    def peak_bytes(self, *, warm: bool = False) -> None:
        """The allocator counts one device at a time."""

    def checks(self) -> Iterator[Comparison]:
        _, expected = on_one_device(self.work.copy(self.device), 1)
        error = errors.worst_error(self.checked_step(self.inner), expected)
        yield Comparison("gradients match", error, tolerance_for(self.work))

    def controls(self) -> Iterator[Comparison]:
        _, expected = on_one_device(self.work.copy(self.device), 1)
        self.backward()
        self.backward()
        error = errors.worst_error(snapshots.gradients(self.inner), expected)
        self.optimizer.zero_grad()
        yield Comparison("gradients added twice", error, tolerance_for(self.work))
