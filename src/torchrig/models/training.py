"""The training step that experiments time."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.core.errors import RigError, first_line
from torchrig.hardware import devices
from torchrig.models.optimizers import TIMING_RATE, optimizer_state
from torchrig.models.snapshots import gradients
from torchrig.models.tensor_values import is_sharded
from torchrig.models.workload import Workload, storage_bytes

MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]
# Our first loss scale. GradScaler's default overflows on purpose, and so skips the first steps.
LOSS_SCALE = 256.0


class CannotStepShards(RuntimeError):
    """The optimizer needs an operator that DTensor lacks, as Adafactor does. All ranks raise it."""


def adam(parameters: Iterable[nn.Parameter], **options: Any) -> torch.optim.Optimizer:
    options.setdefault("lr", TIMING_RATE)
    return torch.optim.Adam(parameters, **options)


def autocast_to(device: torch.device, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype=dtype)


def chosen_autocast(choice: str, work: Workload, device: torch.device) -> torch.dtype | None:
    """Return the dtype that an `autocast` parameter names. `auto` is a script's own, or none."""
    dtypes = {"auto": work.autocast, "none": None}
    dtype = dtypes[choice] if choice in dtypes else getattr(torch, choice)
    devices.require_autocast(device, dtype)
    return dtype


def unwrap(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, nn.parallel.DistributedDataParallel) else module


class Trainer:
    """Runs forward, backward and an optimizer step, over one or more chunks of a batch.

    The chunks are micro-batches that share one module, and their gradients are accumulated. Under
    `autocast`, the loss is scaled unless `scale_loss` is false.
    """

    def __init__(
        self,
        chunks: Sequence[Workload],
        device: torch.device,
        autocast: torch.dtype | None = None,
        make_optimizer: MakeOptimizer | None = None,
        *,
        scale_loss: bool = True,
    ) -> None:
        devices.require_autocast(device, autocast)
        self.chunks = list(chunks)
        self.device = device
        self.autocast = autocast
        self.module = chunks[0].module
        self._has_stepped = False

        trained = [p for p in self.module.parameters() if p.requires_grad]
        if not trained:
            raise RigError(f"{chunks[0].name} has nothing to train: all its weights are frozen.")
        if make_optimizer:
            self.optimizer = make_optimizer(trained)
        else:
            self.optimizer = chunks[0].optimizer.build(trained, unwrap(self.module))

        has_half_weights = any(p.itemsize < 4 for p in trained)  # CUDA cannot unscale their grads
        scale_loss = scale_loss and autocast is not None and not has_half_weights
        self.scaler = torch.amp.GradScaler(device.type, init_scale=LOSS_SCALE, enabled=scale_loss)

    def backward(self) -> Tensor:
        """Leave the scaled gradient of the mean loss in the parameters, and return that loss."""
        losses = []
        for index, chunk in enumerate(self.chunks):
            with self._gradient_sync(enabled=index == len(self.chunks) - 1):
                with autocast_to(self.device, self.autocast):
                    loss = chunk.loss(chunk.forward())
                if len(self.chunks) > 1:
                    loss = loss / len(self.chunks)
                self.scaler.scale(loss).backward()
            losses.append(loss.detach())
        return sum(losses[1:], start=losses[0])

    def update(self) -> None:
        """Step the optimizer, and clear the gradients."""
        try:
            self.scaler.step(self.optimizer)
        except RuntimeError as error:
            has_shards = any(is_sharded(p) for p in self.module.parameters())
            if devices.is_out_of_memory(error) or not has_shards:
                raise
            name = type(self.optimizer).__name__
            cause = first_line(error)
            raise CannotStepShards(f"{name} cannot update DTensors: {cause:.200}") from error
        self.scaler.update()
        self.optimizer.zero_grad()
        devices.end_graph(self.device)
        self._has_stepped = True

    def step(self) -> Tensor:
        loss = self.backward()
        self.update()
        return loss

    def checked_step(self, unwrapped: nn.Module | None = None) -> dict[str, Tensor]:
        """Run a step, and return its unscaled gradients under their names in `unwrapped`."""
        self.backward()
        self.scaler.unscale_(self.optimizer)
        devices.end_graph(self.device)
        step_gradients = gradients(self.module if unwrapped is None else unwrapped)
        self.update()
        return step_gradients

    def held_bytes(self) -> int:
        """What stays in memory between steps on this rank: weights, state and the batch."""
        held = [*self.module.parameters(), *self.module.buffers(), *optimizer_state(self.optimizer)]
        total = storage_bytes(held) + sum(chunk.batch_bytes for chunk in self.chunks)
        if isinstance(self.module, nn.parallel.DistributedDataParallel):
            # Its buckets are as large as the gradients, and are never freed.
            total += sum(p.nbytes for p in self.module.parameters() if p.requires_grad)
        return total

    def peak_bytes(self, *, warm: bool = False) -> int | None:
        """Run a step, and return the most tensor memory that it holds on this rank.

        A warm-up step comes first, unless this trainer has stepped or the caller passes `warm`.
        """
        if not (warm or self._has_stepped):
            self.step()  # the first step creates the optimizer's state
        extra_bytes = devices.extra_peak_bytes(self.device, self.step)
        return None if extra_bytes is None else self.held_bytes() + extra_bytes

    def _gradient_sync(self, *, enabled: bool) -> AbstractContextManager[Any]:
        """Return the context for one backward. DDP all-reduces in each, unless told not to."""
        no_sync = getattr(self.module, "no_sync", None)
        return nullcontext() if enabled or no_sync is None else no_sync()
