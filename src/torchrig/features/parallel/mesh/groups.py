"""The process groups of a mesh.

A mesh arranges the ranks along four axes: data (dp), context (cp), expert (ep) and tensor (tp)
parallelism. The batch is cut into dp * ep shares.
"""

from dataclasses import dataclass
from functools import cache

from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from torchrig.params import Mesh


@dataclass(frozen=True)
class Groups:
    """The groups that this rank is in. A group is None where it would have only this rank."""

    share: int  # which of the batch's shares this rank has
    shares: int
    data: DeviceMesh | None = None  # the ranks that hold the same weights, not counting experts
    tensor: DeviceMesh | None = None  # the ranks that split each linear layer
    expert: ProcessGroup | None = None  # the ranks that together hold one copy of each expert
    same_experts: ProcessGroup | None = None  # the ranks that hold the same experts as this one
    context: DeviceMesh | None = None  # the ranks that split the same sequences

    @property
    def data_ranks(self) -> int:
        return self.data.size() if self.data else 1

    def context_alone(self) -> "Groups":
        """The groups as they would be if this rank's context-parallel group were the whole job."""
        return Groups(share=0, shares=1, data=self.context, context=self.context)


@cache
def make_groups(mesh: Mesh, device_type: str) -> Groups:
    """Lay the ranks out as dp x cp x ep x tp, so that the most traffic is between neighbours.

    The three device meshes below are that same grid. Those for the weights and for the experts
    merge some of its axes.
    """
    weight_axes = _make_axes(device_type, data=mesh.dp * mesh.cp * mesh.ep, tp=mesh.tp)
    token_axes = _make_axes(device_type, dp=mesh.dp, cp=mesh.cp, ep=mesh.ep, tp=mesh.tp)
    expert_axes = {}
    if mesh.ep > 1:
        expert_axes = _make_axes(device_type, same=mesh.dp * mesh.cp, rest=mesh.ep * mesh.tp)

    coordinates = {name: axis.get_local_rank() for name, axis in token_axes.items()}
    return Groups(
        share=coordinates.get("dp", 0) * mesh.ep + coordinates.get("ep", 0),
        shares=mesh.dp * mesh.ep,
        data=weight_axes.get("data"),
        tensor=weight_axes.get("tp"),
        expert=token_axes["ep"].get_group() if "ep" in token_axes else None,
        same_experts=expert_axes["same"].get_group() if "same" in expert_axes else None,
        context=token_axes.get("cp"),
    )


def _make_axes(device_type: str, **sizes: int) -> dict[str, DeviceMesh]:
    """Make a device mesh of these sizes, and return its axes that have more than one rank."""
    grid = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return {name: grid[name] for name, size in sizes.items() if size > 1}
