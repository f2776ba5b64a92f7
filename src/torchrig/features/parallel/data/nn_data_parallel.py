"""nn.DataParallel, in which one process drives two devices."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.checks.rank_step import OUTPUTS, StepResults, TrainerStep
from torchrig.checks.step import Comparison, StepReference
from torchrig.features.parallel.protocol import ParallelStrategy
from torchrig.models.batch import leaves
from torchrig.models.pytree import named_tensors
from torchrig.models.tensor_values import is_strided
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload


def can_scatter(work: Workload) -> bool:
    """Whether the batch suits nn.DataParallel, which cuts every tensor along dimension 0."""
    dims = work.batch_description.dims
    tensors = leaves(work.all_inputs, is_leaf=lambda *_: False)
    return all(dims.get(path) == 0 and is_strided(tensor) for path, tensor in tensors.items())


class DataParallel(Trainer, ParallelStrategy):
    """nn.DataParallel over the first two GPUs. Each takes its share's loss, as a rank would."""

    def __init__(self, work: Workload, device: torch.device) -> None:
        self.work = work
        local_work = work.copy(device)
        self.inner = local_work.module
        # The targets become an input, so that nn.DataParallel scatters them with the samples.
        scattered = replace(
            local_work,
            module=nn.DataParallel(_ModelWithLoss(local_work), device_ids=[0, 1]),
            args=(local_work.args, local_work.kwargs, local_work.targets),
            kwargs={},
            described=None,
            criterion=lambda losses, _: losses.mean(),
        )
        super().__init__([scattered], device)

    def peak_bytes(self, *, warm: bool = False) -> None:
        """The peak is unknown, since the allocator counts one device at a time."""

    def checks(self) -> Iterable[Comparison]:
        reference = StepReference(self.work, self.device, chunks=2)
        return reference.check(_ScatteredStep(self, self.inner))

    def controls(self) -> Iterator[Comparison]:
        reference = StepReference(self.work, self.device, chunks=2, steps=0)
        first_share, _ = self.work.copy(self.device).chunks(2)
        yield reference.control("one device's share left out", Trainer([first_share], self.device))


class _ModelWithLoss(nn.Module):
    """Returns the loss with the shape [1], which nn.DataParallel can gather."""

    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.module = work.module
        self.criterion = work.criterion

    def forward(self, args: Any, kwargs: Any, targets: Any) -> Tensor:
        return self.criterion(self.module(*args, **kwargs), targets)[None]


class _ScatteredStep(TrainerStep):
    """Reads the model's outputs on each device, since the trainer sees only the losses."""

    def run_backward(self, *, input_gradients: bool = False) -> list[StepResults]:
        outputs_by_device = {}  # the devices run in threads, and so end in any order

        def keep_outputs(_: nn.Module, args: Any, output: Any) -> None:
            first_tensor = next(iter(named_tensors(output).values()))
            outputs_by_device[first_tensor.device.index or 0] = self.read_outputs(output)

        with self.module.register_forward_hook(keep_outputs):  # the replicas share its hooks
            super().run_backward()
        return [{OUTPUTS: outputs_by_device[index]} for index in sorted(outputs_by_device)]
