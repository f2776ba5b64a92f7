"""One rank's part of a model that is split along the axes of a mesh."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import Partial

from torchrig.checks.step import (
    GRADIENTS,
    OUTPUTS,
    UPDATE,
    StepReference,
    run_backward,
    run_update,
)
from torchrig.features.parallel import traffic
from torchrig.features.parallel.context.attention import ATTENTION, RING
from torchrig.features.parallel.context.sequence import SequencePlan, SplitSequence, survey
from torchrig.features.parallel.context.tokens import OwnTokens
from torchrig.features.parallel.data import fsdp
from torchrig.features.parallel.expert import layers as experts
from torchrig.features.parallel.expert.dispatch import Dispatcher
from torchrig.features.parallel.mesh.gradients import reduce_gradients, reduction_traffic
from torchrig.features.parallel.mesh.groups import Groups
from torchrig.features.parallel.protocol import STEP, Comparison, ParallelStrategy
from torchrig.features.parallel.tensor import plans, split
from torchrig.features.parallel.tensor.local_shapes import Restore, fit_to_shards, restored
from torchrig.models import catalog
from torchrig.models.blocks import blocks_of
from torchrig.models.meta_init import materialize
from torchrig.models.optimizers import retuned
from torchrig.models.tensor_values import whole
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload, local_part
from torchrig.worker.timing.engine import Variant

BALANCED = "balanced"  # the step that is timed beside one with experts
_NOT_AVERAGED = "missing all-reduce"
_NO_ROW_SUM = "missing all-reduce after a row layer"
_WRONG_SCALE = "expert gradients scaled by the wrong group's size"
_WRONG_ORDER = "tokens returned in the wrong order"
_LOCAL_POSITIONS = "positions restart on each rank"
_LOCAL_MASK = "causal mask on the local part alone"
_CHECKS = {OUTPUTS: "outputs match", GRADIENTS: "gradients match", UPDATE: "updated weights match"}


@dataclass(frozen=True)
class MeshPlan:
    fsdp: bool = False  # or else the weights are replicated, and their gradients all-reduced
    linear: plans.Plan = field(default_factory=dict)
    experts: list[str] = field(default_factory=list)
    sequence: SequencePlan | None = None


class MeshSplit(Trainer, ParallelStrategy):
    """The mean of the ranks' losses is the unsplit model's. `fault` names a control."""

    def __init__(
        self, work: Workload, plan: MeshPlan, groups: Groups, device: torch.device, fault: str = ""
    ) -> None:
        self.whole, self.plan, self.groups, self.fault = work, plan, groups, fault
        self.expected = traffic.ExpectedTraffic()
        self.dispatcher: Dispatcher | None = None
        self.sequence: SplitSequence | None = None
        self._restore: Restore = {}
        self._partial_weights: list[str] = []
        own = work.copy(device)
        blocks = blocks_of(own) if plan.fsdp else []
        if groups.tensor:
            self._split_linear_layers(own, device)
        if groups.expert:
            self.dispatcher = Dispatcher(groups.expert, self.expected)
            self.dispatcher.reverses_results = fault == _WRONG_ORDER
            experts.keep_own_experts(own.module, plan.experts, self.dispatcher)
        if groups.context:
            self._split_sequence(own)
        of_experts = experts.weights_of(own.module, plan.experts)
        self._units = []
        if plan.fsdp and groups.data:
            ignored = {own.module.get_parameter(name) for name in of_experts}
            self._units = fsdp.shard_with_fsdp(own, groups.data, blocks, ignored)
        materialize(own.module, device)
        trained = {name: p for name, p in own.module.named_parameters() if p.requires_grad}
        self._of_experts = [trained.pop(name) for name in of_experts if name in trained]
        self._replicated = [] if self._units else list(trained.values())
        self._data_group = groups.data.get_group() if groups.data else None
        super().__init__([own.chunks(groups.shares)[groups.share]], device)

    def backward(self) -> Tensor:
        self.expected.clear()
        with self._split_functions():
            loss = super().backward()
        groups = self.groups
        if groups.tensor:
            split.sum_gradients(self.module, self._partial_weights, groups.tensor.get_group())
        ranks = groups.data.size() if groups.data else 1
        if self.fault != _NOT_AVERAGED:
            reduce_gradients(self._replicated, self._data_group, ranks)
        if groups.expert:  # an expert's gradient is already a sum over the ranks that sent to it
            divisor = ranks // groups.expert.size() if self.fault == _WRONG_SCALE else ranks
            reduce_gradients(self._of_experts, groups.same_experts, divisor)
        return loss

    def checks(self) -> Iterator[Comparison]:
        """Half precision is checked in float32, since its rounding changes a router's choices."""
        work = self.whole if self.whole.dtype.itemsize > 2 else self.whole.copy(dtype=torch.float32)
        reference = StepReference(work, self.device, chunks=self.groups.shares)
        twin = MeshSplit(work, self.plan, self.groups, self.device)
        for kind, found in twin.compare_with(reference).items():
            yield replace(found, name=_CHECKS[kind], labels={"dtype": work.dtype})

    def controls(self) -> Iterator[Comparison]:
        """The controls run on a small mixture of experts, in which each mistake is sure to show."""
        groups, plan = self.groups, self.plan
        work = _control_model(groups)
        plan = MeshPlan(
            linear=plans.resolve(plans.own_plan(work.module), work.module, 1),
            experts=experts.find_experts(work, None, 1) if groups.expert else [],
            sequence=plan.sequence and survey(work, plan.sequence.method),
        )
        faults = [_NOT_AVERAGED] if groups.data else []
        faults += [_NO_ROW_SUM] if groups.tensor else []
        faults += [_WRONG_SCALE, _WRONG_ORDER] if groups.expert else []
        faults += [_LOCAL_POSITIONS, _LOCAL_MASK] if groups.context else []
        reference = StepReference(work, self.device, chunks=groups.shares, steps=0)
        for fault in faults:
            broken = MeshSplit(work, plan, groups, self.device, fault)
            yield replace(broken.compare_with(reference)[GRADIENTS], name=fault)

    def compare_with(self, reference: StepReference) -> dict[str, Comparison]:
        """Take a step, and compare this rank's part of each kind of result that it has."""

        def gather(name: str, tensor: Tensor) -> Tensor:
            return restored(self._restore, name, whole(tensor))

        own = run_backward(self, gather=gather)
        if reference.steps:
            retuned(self.optimizer, reference.optimizer_options)
            own |= run_update(self, gather=gather)
        found = {}
        for kind, expected in reference.results.items():
            if kind == OUTPUTS:
                own[kind], expected = self._own_outputs(own[kind], expected)
            elif group := self.groups.expert:
                at = group.rank(), group.size()
                expected = experts.own_part(self.module, self.plan.experts, expected, *at)
            found[kind] = reference.compare(kind, kind, own, expected=expected)
        return found

    def timed_steps(self, silent_group: dist.ProcessGroup | None) -> dict[str, Variant]:
        steps = {STEP: Variant(self.step)}
        return steps | {BALANCED: Variant(self._balanced_step)} if self.dispatcher else steps

    def traffic_in_theory(self) -> traffic.Traffic:
        """That of the last step, since what is sent to the experts depends on the router."""
        groups, parts = self.groups, [self.expected.total]
        parts.append(reduction_traffic(self._replicated, self._data_group))
        parts.append(reduction_traffic(self._of_experts, groups.same_experts))
        if self._units and groups.data:
            parts.append(fsdp.fsdp_traffic(self._units, groups.data.size()))
        for name in self._partial_weights:
            parts.append({"all_reduce": (1, local_part(self.module.get_parameter(name)).nbytes)})
        return traffic.add(*parts)

    def _balanced_step(self) -> None:
        assert self.dispatcher
        self.dispatcher.is_balanced = True
        self.step()
        self.dispatcher.is_balanced = False

    def _split_linear_layers(self, own: Workload, device: torch.device) -> None:
        mesh, plan = self.groups.tensor, self.plan.linear
        assert mesh
        self._partial_weights = plans.replicated_inside(own, plan)
        self._restore = fit_to_shards(own, plan, mesh.size(), device)
        row = {"output_layouts": Partial()} if self.fault == _NO_ROW_SUM else {}
        split.with_dtensor(own.module, plan, mesh, row=row)
        for name, style in plan.items():
            own.module.get_submodule(name).register_forward_hook(self._expect_sum(style))

    def _expect_sum(self, style: str) -> Any:
        """Megatron's count: an all-reduce after a row layer, and one in a column's backward."""

        def hook(_: Any, args: tuple[Tensor, ...], output: Tensor) -> None:
            if style == "row":
                self.expected.add({"all_reduce": (1, output.nbytes)})
            elif args[0].requires_grad:
                self.expected.add({}, {"all_reduce": (1, local_part(args[0]).nbytes)}, output)

        return hook

    def _split_sequence(self, own: Workload) -> None:
        plan, mesh = self.plan.sequence, self.groups.context
        assert plan and mesh
        if self.fault == _LOCAL_POSITIONS:
            plan = replace(plan, position_lines=frozenset())
        tokens = OwnTokens(mesh.get_group(), plan.method == RING, self.expected)
        kept = [ATTENTION] if self.fault == _LOCAL_MASK else []
        self.sequence = SplitSequence(own.module, plan, tokens, kept)

    def _split_functions(self) -> AbstractContextManager[Any]:
        return self.sequence.functions.active() if self.sequence else nullcontext()

    def _own_outputs(
        self, own: dict[str, Tensor], everyones: dict[str, Tensor]
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """This rank's outputs, and what they should be. A loss is right only in the mean."""
        groups = self.groups
        own = {name: own[name] for name in sorted(own.keys() & everyones.keys())}
        expected = {n: t.chunk(groups.shares)[groups.share] for n, t in everyones.items()}
        if self.sequence and groups.context:
            for name, tensor in own.items():
                expected[name] = self.sequence.own_output(expected[name], tensor)
                if tensor.numel() == 1:
                    dist.all_reduce(
                        total := tensor.to(self.device), group=groups.context.get_group()
                    )
                    own[name] = total.cpu() / groups.context.size()
        return own, expected


def _control_model(groups: Groups) -> Workload:
    tp, ep, cp = (
        axis.size() if axis else 1 for axis in (groups.tensor, groups.expert, groups.context)
    )
    sizes = {"layers": 1, "width": 32, "heads": 2 * tp * cp, "head_dim": 8, "tokens": 8 * cp}
    sizes |= {"experts": 2 * ep, "expert_ffn": 16, "vocab": 32}
    work = catalog.load("moe", batch=2 * groups.shares, model_args=sizes)
    for weight in work.module.parameters():
        if weight.ndim > 1:  # with its usual small weights, attention would ignore positions
            weight.data *= 10
    return work
