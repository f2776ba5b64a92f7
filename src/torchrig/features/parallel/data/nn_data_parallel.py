"""nn.DataParallel, in which one process drives two devices."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.checks.step import StepReference
from torchrig.features.parallel.protocol import Comparison, ParallelStrategy
from torchrig.models.batch import leaves
from torchrig.models.tensor_values import is_strided
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload


class _WithLoss(nn.Module):
    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.module, self.criterion = work.module, work.criterion

    def forward(self, args: Any, kwargs: Any, targets: Any) -> Tensor:
        return self.criterion(self.module(*args, **kwargs), targets)[None]


def can_scatter(work: Workload) -> bool:
    """Whether the batch suits nn.DataParallel, which cuts every tensor along dimension 0."""
    dims = work.batch_description.dims
    tensors = leaves(work.all_inputs, lambda *_: False)
    return all(dims.get(path) == 0 and is_strided(tensor) for path, tensor in tensors.items())


def in_one_process(work: Workload, device_ids: list[int]) -> Workload:
    """nn.DataParallel, with each device taking the loss of its own share as a rank would."""
    return replace(
        work,
        module=nn.DataParallel(_WithLoss(work), device_ids),
        args=(work.args, work.kwargs, work.targets),
        kwargs={},
        described=None,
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

    def checks(self) -> Iterable[Comparison]:
        return StepReference(self.work, self.device, chunks=2).check(self, self.inner)

    def controls(self) -> Iterator[Comparison]:
        reference = StepReference(self.work, self.device, chunks=2, steps=0)
        half = Trainer(self.work.copy(self.device).chunks(2)[:1], self.device)
        yield reference.control("one device's share left out", half)
