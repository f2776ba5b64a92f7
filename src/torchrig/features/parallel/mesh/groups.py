"""The process groups of a mesh."""

from dataclasses import dataclass, replace
from functools import cache

from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from torchrig.params import Mesh


@dataclass(frozen=True)
class Groups:
    """A group is None where it would have only this rank."""

    share: int  # which of the batch's shares this rank has
    shares: int
    data: DeviceMesh | None = None  # the ranks that hold the same weights, experts apart
    tensor: DeviceMesh | None = None
    expert: ProcessGroup | None = None
    same_experts: ProcessGroup | None = None
    context: DeviceMesh | None = None

    def context_alone(self) -> "Groups":
        """As if this rank's context-parallel group were the whole job."""
        return replace(Groups(0, 1), data=self.context, context=self.context)


@cache
def groups_of(mesh: Mesh, device_type: str) -> Groups:
    """Ranks are laid out as dp x cp x ep x tp, so that the most traffic is between neighbours."""

    def axes(**sizes: int) -> dict[str, DeviceMesh]:
        whole = init_device_mesh(device_type, (*sizes.values(),), mesh_dim_names=(*sizes,))
        return {name: whole[name] for name, size in sizes.items() if size > 1}

    for_weights = axes(data=mesh.dp * mesh.cp * mesh.ep, tp=mesh.tp)
    for_tokens = axes(dp=mesh.dp, cp=mesh.cp, ep=mesh.ep, tp=mesh.tp)
    for_experts = axes(same=mesh.dp * mesh.cp, rest=mesh.ep * mesh.tp) if mesh.ep > 1 else {}
    place = {name: axis.get_local_rank() for name, axis in for_tokens.items()}
    return Groups(
        share=place.get("dp", 0) * mesh.ep + place.get("ep", 0),
        shares=mesh.dp * mesh.ep,
        data=for_weights.get("data"),
        tensor=for_weights.get("tp"),
        expert=for_tokens["ep"].get_group() if mesh.ep > 1 else None,
        same_experts=for_experts["same"].get_group() if "same" in for_experts else None,
        context=for_tokens.get("cp"),
    )
