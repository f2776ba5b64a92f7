"""The activation memory of a step: what its forward pass saves for backward."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.core.metrics import Metric
from torchrig.models.workload import Workload, local_part
from torchrig.params import ONE_DEVICE
from torchrig.worker.context import Context

ACTIVATION_MEMORY = Metric("activation_memory", "B", "lower", discrete=True)


def record_unsplit(ctx: Context, work: Workload, labels: dict[str, Any]) -> None:
    if ctx.rank == 0 and not work.smaller:
        own = work.copy(ctx.device)
        size = saved_bytes(own.module, lambda: own.loss(own.forward()))
        named: dict[str, Any] = {"model": work.name, "strategy": ONE_DEVICE, **labels, "ranks": 1}
        ctx.record(ACTIVATION_MEMORY, size, **named)


def saved_bytes(module: nn.Module, step: Callable[[], object]) -> int:
    """The storages that autograd keeps during `step`, without the weights."""
    saved, weights = set[Any](), set[Any]()

    def note_weights(part: nn.Module, _: Any) -> None:  # FSDP2 gathers them just before
        weights.update(_storage(weight) for weight in part.parameters(recurse=False))

    def pack(tensor: Tensor) -> Tensor:
        saved.add(_storage(tensor))
        return tensor.detach()

    with ExitStack() as stack:
        for part in module.modules():
            stack.enter_context(part.register_forward_pre_hook(note_weights))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept))
        step()
    return sum(storage.nbytes() for storage in saved - weights)


def _storage(tensor: Tensor) -> Any:
    return local_part(tensor.detach()).untyped_storage()
