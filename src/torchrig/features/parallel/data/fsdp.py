"""Applies FSDP2 to any model, and says what it should send."""

import math
from collections.abc import Iterable

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from torchrig.features.parallel.traffic import Traffic
from torchrig.models.blocks import blocks_of
from torchrig.models.workload import Workload, local_part

Unit = list[nn.Parameter]  # the weights that FSDP2 gathers in one collective


def shard_with_fsdp(
    work: Workload,
    mesh: DeviceMesh,
    blocks: list[nn.Module] | None = None,
    ignored: set[nn.Parameter] | None = None,
) -> list[Unit]:
    """Shard each block, and then the root, which takes the weights that are left.

    Returns a unit for each block that has weights to shard, and then the root's unit. The units'
    weights are copies on the meta device, with the shapes that they had on this rank before FSDP2.
    """
    if blocks is None:
        blocks = blocks_of(work)
    # The weights that no unit has taken yet. It is a dict so that it keeps their order.
    unsharded = dict.fromkeys(work.module.parameters())
    for weight in ignored or ():
        unsharded.pop(weight, None)

    units = []
    for block in blocks:
        unit = [weight for weight in block.parameters() if weight in unsharded]
        if not unit:
            continue
        units.append(unit)
        for weight in unit:
            del unsharded[weight]
        fully_shard(block, mesh=mesh, ignored_params=ignored)

    units.append(list(unsharded))
    fully_shard(work.module, mesh=mesh, ignored_params=ignored)
    return [_keep_only_shapes(unit) for unit in units]


def fsdp_traffic(units: list[Unit], ranks: int) -> Traffic:
    """The collectives of one step under FSDP2.

    Each block is gathered for forward and again for backward, while the root stays gathered. The
    gradients of each unit's trained weights are reduce-scattered once.
    """
    block_units = units[:-1]  # the last unit is the root's
    gathered_units = [*units, *block_units]  # in forward, and then in backward
    gathered_bytes = [padded_bytes(unit, ranks) for unit in gathered_units if unit]

    scattered_bytes = []
    for unit in units:
        trained = [weight for weight in unit if weight.requires_grad]
        if trained:
            scattered_bytes.append(padded_bytes(trained, ranks))

    return {
        "all_gather": (len(gathered_bytes), sum(gathered_bytes)),
        "reduce_scatter": (len(scattered_bytes), sum(scattered_bytes)),
    }


def padded_bytes(tensors: Iterable[Tensor], ranks: int) -> int:
    """The tensors' bytes, with each first dimension rounded up to a multiple of `ranks`."""
    total = 0
    for tensor in tensors:
        if tensor.ndim == 0:
            total += tensor.nbytes
        else:
            padded_rows = math.ceil(len(tensor) / ranks) * ranks
            total += padded_rows * tensor[0].nbytes
    return total


def _keep_only_shapes(unit: Unit) -> Unit:
    return [
        nn.Parameter(local_part(weight).detach().to("meta"), weight.requires_grad)
        for weight in unit
    ]
