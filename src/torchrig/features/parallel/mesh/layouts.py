"""Plans how a model is split on a mesh, and makes the layouts that the runner measures."""

from dataclasses import replace
from functools import partial
from typing import Any

from torchrig.core.errors import RigError
from torchrig.features.parallel import large
from torchrig.features.parallel.batch_split import survey_shares
from torchrig.features.parallel.context.attention import RING
from torchrig.features.parallel.context.mixing import refuse_other_mixing
from torchrig.features.parallel.expert import layers as expert_layers
from torchrig.features.parallel.graph import CannotSplit
from torchrig.features.parallel.layout import Layout
from torchrig.features.parallel.mesh import rows
from torchrig.features.parallel.mesh.groups import groups_of
from torchrig.features.parallel.mesh.sequence_trial import plan_sequence
from torchrig.features.parallel.mesh.strategy import MeshPlan, MeshSplit
from torchrig.features.parallel.runner import measure_strategies
from torchrig.features.parallel.tensor import plans
from torchrig.models.workload import Workload, freeze_unused
from torchrig.params import Mesh
from torchrig.worker.context import Context


def mesh_of(ctx: Context, given: dict[Any, int] | None, axis: str) -> Mesh | None:
    """The config's mesh, or else all the ranks along `axis`. None if nothing can be split here."""
    if ctx.world_size == 1:
        ctx.omit("the splits and their controls", "one rank is only the baseline")
        return None
    try:
        return Mesh.of(given or {axis: ctx.world_size}, ctx.world_size)
    except ValueError as problem:  # the host has checked it, but this machine has fewer devices
        ctx.omit("the mesh", f"it {problem}")
        return None


class MeshPlanner:
    """Raises CannotSplit for a model that does not suit the mesh. All ranks must use it alike."""

    def __init__(
        self,
        ctx: Context,
        work: Workload,
        mesh: Mesh,
        plan: plans.Plan | None = None,
        experts: str | None = None,
    ) -> None:
        self.ctx, self.work, self.mesh = ctx, work, mesh
        self.groups = groups_of(mesh, ctx.device.type)
        self.plans = [MeshPlan(), MeshPlan()]  # for the model, and for the one that is checked
        if mesh.tp > 1:
            linear = plans.resolve(plans.given_or_own(work, plan), work.module, mesh.tp)
            self.plans = [MeshPlan(linear=linear), MeshPlan(linear=plans.in_smaller(work, linear))]
            plans.resolve(self.plans[1].linear, work.checked.module, mesh.tp)
        if mesh.cp > 1:
            refuse_other_mixing(work.checked, ctx.device)
        of_experts = self._find_experts(experts) if mesh.ep > 1 else set()
        if unused := freeze_unused(work, ctx.device, of_experts):
            ctx.finding(f"{work.name}: froze {len(unused)} unused parameters, such as {unused[0]}.")
        self.partly_unused: list[str] = []
        if self.groups.shares > 1:
            if work.why_fixed:
                raise CannotSplit(work.why_fixed)
            work.chunks(self.groups.shares)  # refuses an uneven batch before anything is measured
            partly_unused = survey_shares(ctx, work.checked, self.groups.shares)
            self.partly_unused = [name for name in partly_unused if name not in of_experts]

    def layouts(
        self, name: str, *, fsdp: bool, method: str = RING, labels: dict[str, Any] | None = None
    ) -> list[Layout]:
        """One layout, or none if it cannot run, which is then omitted with its reason."""
        ctx, work, mesh, labels = self.ctx, self.work, self.mesh, labels or {}
        try:
            if fsdp and self.partly_unused:
                raise CannotSplit(
                    f"FSDP2 would hang on {self.partly_unused[0]}, which only some ranks use"
                )
            tokens = plan_sequence(ctx, work.checked, self.groups, method) if mesh.cp > 1 else None
        except CannotSplit as reason:
            at = f" at {labels['sequence_length']} tokens" if labels else ""
            ctx.omit(f"{name} for {work.name}{at}", str(reason))
            return []
        own, checked = (replace(plan, fsdp=fsdp, sequence=tokens) for plan in self.plans)
        of_experts = set(expert_layers.weights_of(work.module, own.experts))

        def ways(weight: str) -> int:
            if weight in of_experts:
                return mesh.ep
            by_tp = mesh.tp if weight.rpartition(".")[0] in own.linear else 1
            return by_tp * (mesh.ranks // mesh.tp if fsdp else 1)

        layout = Layout(
            name,
            lambda _: MeshSplit(work, own, self.groups, ctx.device),
            labels=labels | ({"mesh": str(mesh)} if "mesh" in ctx.configured else {}),
            account=partial(rows.account, mesh),
            record=rows.record_times,
            build_checked=lambda _: MeshSplit(work.checked, checked, self.groups, ctx.device),
            state_bytes=large.state_bytes(work, ways),
        )
        return [layout]

    def _find_experts(self, pattern: str | None) -> set[str]:
        """Add them to the plans, and give the names of their weights."""
        weights = set()
        for index, work in enumerate((self.work, self.work.checked)):
            layers = expert_layers.find_experts(work, pattern, self.mesh.ep)
            own = expert_layers.weights_of(work.module, layers)
            linear = self.plans[index].linear
            if both := [name for name in linear if f"{name}.weight" in own]:
                raise RigError(f"plan: {both[0]} is in an expert, and `ep` splits those.")
            self.plans[index] = MeshPlan(linear=linear, experts=layers)
            weights.update(own)
        expert_layers.require_known_calls(self.work.checked.copy(self.ctx.device), layers)
        return weights


def measure_on_mesh(
    ctx: Context, work: Workload, sizes: dict[str, int], plan: plans.Plan | None = None
) -> None:
    """The one strategy of `data_parallel` or `tensor_parallel` with a `mesh`."""
    layouts = []
    if mesh := mesh_of(ctx, sizes, ""):
        layouts = MeshPlanner(ctx, work, mesh, plan).layouts("mesh", fsdp=True)
    measure_strategies(ctx, work, layouts)
