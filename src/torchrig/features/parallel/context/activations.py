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
    """Record the activation memory on one device, unless the model is built only in shards."""
    if ctx.rank != 0 or work.is_large:
        return
    unsplit = work.copy(ctx.device)
    size = saved_bytes(unsplit.module, lambda: unsplit.loss(unsplit.forward()))
    ctx.record(ACTIVATION_MEMORY, size, model=work.name, strategy=ONE_DEVICE, **labels, ranks=1)


def saved_bytes(module: nn.Module, step: Callable[[], object]) -> int:
    """Return the bytes of the storages that autograd saves during `step`, without the weights."""
    saved_storages: set[torch.UntypedStorage] = set()
    weight_storages: set[torch.UntypedStorage] = set()

    # FSDP2 gathers a module's weights just before its forward, so they are looked up in a hook.
    # The hook also notes the children's weights, since a child's own hook may never run:
    # nn.MultiheadAttention reads the weight of its `out_proj` without calling it.
    def note_weights(submodule: nn.Module, _: Any) -> None:
        weight_storages.update(_storage(weight) for weight in submodule.parameters())

    def pack(tensor: Tensor) -> Tensor:
        saved_storages.add(_storage(tensor))
        return tensor.detach()

    with ExitStack() as hooks:
        for submodule in module.modules():
            hooks.enter_context(submodule.register_forward_pre_hook(note_weights))
        hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor))
        step()
    return sum(storage.nbytes() for storage in saved_storages - weight_storages)


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    return local_part(tensor.detach()).untyped_storage()
