"""Plans how a model is split on a mesh, and makes the layouts that the runner measures."""

from dataclasses import replace
from functools import partial
from typing import Any

from torchrig.core.errors import RigError
from torchrig.core.record import ONLY_BASELINE
from torchrig.features.parallel import large
from torchrig.features.parallel.batch_split import freeze_and_report_unused, survey_shares
from torchrig.features.parallel.context.activations import ACTIVATION_MEMORY, saved_bytes
from torchrig.features.parallel.context.attention import RING
from torchrig.features.parallel.context.mixing import refuse_other_mixing
from torchrig.features.parallel.expert import layers as expert_layers
from torchrig.features.parallel.expert import load
from torchrig.features.parallel.graph import CannotSplit
from torchrig.features.parallel.layout import Layout, Timed
from torchrig.features.parallel.mesh.groups import make_groups
from torchrig.features.parallel.mesh.sequence_trial import plan_sequence
from torchrig.features.parallel.mesh.strategy import BALANCED, MeshPlan, MeshSplit
from torchrig.features.parallel.rank_group import RankGroup
from torchrig.features.parallel.runner import measure_strategies
from torchrig.features.parallel.tensor import plans
from torchrig.models.workload import Workload
from torchrig.params import Mesh
from torchrig.worker.context import Context


def choose_mesh(ctx: Context, sizes: dict[Any, int]) -> Mesh | None:
    """Return the mesh with these sizes, or None if this job cannot form it. The record says why."""
    if ctx.world_size == 1:
        ctx.omit("the splits and their controls", ONLY_BASELINE)
        return None
    try:
        return Mesh.of(sizes, ctx.world_size)
    except ValueError as problem:  # the config is valid, but this machine has too few devices
        ctx.omit("the mesh", f"it {problem}")
        return None


def measure_on_mesh(
    ctx: Context, work: Workload, sizes: dict[str, int], plan: plans.Plan | None = None
) -> None:
    """Measure the one strategy that `data_parallel` or `tensor_parallel` has with a `mesh`."""
    mesh = choose_mesh(ctx, sizes)
    layouts = MeshPlanner(ctx, work, mesh, plan).layouts("mesh", fsdp=True) if mesh else []
    measure_strategies(ctx, work, layouts)


class MeshPlanner:
    """Works out what each axis of a mesh splits in a model. All ranks must make the same calls.

    `plan` names the linear layers for `tp`, and `experts` is a pattern for the experts of `ep`.
    Raises CannotSplit for a model that does not suit the mesh.
    """

    def __init__(
        self,
        ctx: Context,
        work: Workload,
        mesh: Mesh,
        plan: plans.Plan | None = None,
        experts: str | None = None,
    ) -> None:
        self.ctx = ctx
        self.work = work
        self.mesh = mesh
        self.groups = make_groups(mesh, ctx.device.type)
        self.timed_plan = MeshPlan()
        self.checked_plan = MeshPlan()  # differs for a large model, whose checks use a smaller one

        if mesh.tp > 1:
            self._plan_linear_layers(plan)
        if mesh.cp > 1:
            refuse_other_mixing(work.checked, ctx.device)
        expert_weights = self._plan_experts(experts) if mesh.ep > 1 else set()

        # An expert may get no token in this batch, and must still be trained.
        freeze_and_report_unused(ctx, work, keep=expert_weights)
        self.partly_unused = [name for name in self._survey_shares() if name not in expert_weights]

    def layouts(
        self,
        name: str,
        *,
        fsdp: bool,
        method: str = RING,
        labels: dict[str, Any] | None = None,
        strategy: type[MeshSplit] = MeshSplit,
    ) -> list[Layout]:
        """Return a list of one layout, or an empty list if it cannot run. The record says why.

        `method` is how attention gets the other ranks' tokens, on a mesh with `cp`.
        """
        ctx = self.ctx
        work = self.work
        labels = dict(labels or {})
        try:
            timed_plan, checked_plan = self._finish_plans(fsdp=fsdp, method=method)
        except CannotSplit as reason:
            at_length = f" at {labels['sequence_length']} tokens" if labels else ""
            ctx.omit(f"{name} for {work.name}{at_length}", str(reason))
            return []

        if "mesh" in ctx.configured:
            labels["mesh"] = str(self.mesh)
        layout = Layout(
            name,
            lambda _: strategy(work, timed_plan, self.groups, ctx.device),
            labels=labels,
            account=partial(_record_loads_and_activations, self.mesh),
            record=_record_times,
            build_checked=lambda _: strategy(work.checked, checked_plan, self.groups, ctx.device),
            state_bytes=self._state_bytes(timed_plan),
        )
        return [layout]

    def _plan_linear_layers(self, plan: plans.Plan | None) -> None:
        timed, checked = plans.resolve_with_smaller(self.work, plan, self.mesh.tp)
        self.timed_plan = replace(self.timed_plan, linear=timed)
        self.checked_plan = replace(self.checked_plan, linear=checked)

    def _plan_experts(self, pattern: str | None) -> set[str]:
        """Add the experts to both plans, and return the names of their weights in either model."""
        work, checked = self.work, self.work.checked
        self.timed_plan = self._add_experts(self.timed_plan, work, pattern)
        self.checked_plan = self._add_experts(self.checked_plan, checked, pattern)
        expert_layers.require_known_calls(checked.copy(self.ctx.device), self.checked_plan.experts)
        return {
            *expert_layers.weights_of(work.module, self.timed_plan.experts),
            *expert_layers.weights_of(checked.module, self.checked_plan.experts),
        }

    def _add_experts(self, plan: MeshPlan, work: Workload, pattern: str | None) -> MeshPlan:
        layers = expert_layers.find_experts(work, pattern, self.mesh.ep)
        expert_weights = expert_layers.weights_of(work.module, layers)
        for name in plan.linear:
            if f"{name}.weight" in expert_weights:
                raise RigError(f"plan: {name} is in an expert, and `ep` splits those.")
        return replace(plan, experts=layers)

    def _survey_shares(self) -> list[str]:
        """Check that the batch can be shared out. Returns the weights that only some shares use."""
        if self.groups.shares == 1:
            return []
        if self.work.why_fixed:
            raise CannotSplit(self.work.why_fixed)
        self.work.chunks(self.groups.shares)  # refuses an uneven batch before anything is measured
        return survey_shares(self.ctx, self.work.checked, self.groups.shares)

    def _finish_plans(self, *, fsdp: bool, method: str) -> tuple[MeshPlan, MeshPlan]:
        """One strategy's plans, for the timed model and for the checked one."""
        if fsdp and self.partly_unused:
            raise CannotSplit(
                f"FSDP2 would hang on {self.partly_unused[0]}, which only some ranks use"
            )
        sequence = None
        if self.mesh.cp > 1:
            sequence = plan_sequence(self.ctx, self.work.checked, self.groups, method)
        return (
            replace(self.timed_plan, fsdp=fsdp, sequence=sequence),
            replace(self.checked_plan, fsdp=fsdp, sequence=sequence),
        )

    def _state_bytes(self, plan: MeshPlan) -> int:
        """Return the bytes of a rank's weights, gradients and optimizer state under `plan`."""
        mesh = self.mesh
        expert_weights = set(expert_layers.weights_of(self.work.module, plan.experts))
        fsdp_ways = mesh.ranks // mesh.tp if plan.fsdp else 1

        def count_shards(weight_name: str) -> int:
            if weight_name in expert_weights:
                return mesh.ep
            layer_name = weight_name.rpartition(".")[0]
            return fsdp_ways * (mesh.tp if layer_name in plan.linear else 1)

        return large.state_bytes(self.work, count_shards)


def _record_loads_and_activations(
    mesh: Mesh, group: RankGroup[Any], labels: dict[str, Any]
) -> None:
    if mesh.ep > 1:
        loads = group.gather(lambda split: split.dispatcher.loads)
        load.record_loads(group.ctx, loads, mesh.ep, mesh.tp, labels)
    if mesh.cp > 1:
        sizes = group.gather(lambda split: saved_bytes(split.module, split.step))
        group.ctx.record(ACTIVATION_MEMORY, max(sizes), **labels)


def _record_times(timed: Timed) -> None:
    """Record the step's time, and with experts the time that their uneven loads cost."""
    timed.record_step()
    if timed.has_step(BALANCED):
        pairs = zip(timed.seconds(), timed.seconds(BALANCED), strict=True)
        waits = [routed - balanced for routed, balanced in pairs]
        timed.group.ctx.record(load.IMBALANCE_WAIT, samples=waits, **timed.labels)
