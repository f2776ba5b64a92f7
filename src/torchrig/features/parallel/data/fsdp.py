"""Applies FSDP2 to any model, and says what it should send."""

import math
from collections.abc import Iterable

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from torchrig.features.parallel.traffic import Traffic
from torchrig.models.blocks import blocks_of
from torchrig.models.workload import Workload, local_part


def shard_with_fsdp(
    work: Workload,
    mesh: DeviceMesh,
    blocks: list[nn.Module] | None = None,
    ignored: set[nn.Parameter] | None = None,
) -> list[list[nn.Parameter]]:
    """Shard each block, then the root. Gives each unit's parameters as they were; the root last."""
    units, taken = [], set(ignored or ())
    before = dict.fromkeys(work.module.parameters())
    for block in blocks_of(work) if blocks is None else blocks:
        if own := [p for p in block.parameters() if p not in taken and p in before]:
            units.append(own)
            taken.update(own)
            fully_shard(block, mesh=mesh, ignored_params=ignored)
    units.append([p for p in before if p not in taken])
    fully_shard(work.module, mesh=mesh, ignored_params=ignored)
    shapes = [[(local_part(p), p.requires_grad) for p in unit] for unit in units]
    return [[nn.Parameter(p.detach().to("meta"), on) for p, on in unit] for unit in shapes]


def fsdp_traffic(units: list[list[nn.Parameter]], ranks: int) -> Traffic:
    """Each block is gathered for forward and again for backward. The root stays gathered."""
    gathers = [unit for unit in (*units, *units[:-1]) if unit]
    scatters = [kept for unit in units if (kept := [p for p in unit if p.requires_grad])]
    return {
        "all_gather": (len(gathers), sum(padded_bytes(unit, ranks) for unit in gathers)),
        "reduce_scatter": (len(scatters), sum(padded_bytes(unit, ranks) for unit in scatters)),
    }


def padded_bytes(tensors: Iterable[Tensor], ranks: int) -> int:
    """Bytes, with each first dimension rounded up to a multiple of `ranks`."""
    return sum(
        math.ceil(len(t) / ranks) * ranks * t[0].nbytes if t.ndim else t.nbytes for t in tensors
    )
