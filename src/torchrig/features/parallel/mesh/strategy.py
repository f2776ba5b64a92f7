"""One rank's part of a model that is split along the axes of a mesh.

The axes are applied from the inside out: tensor parallelism splits linear layers, expert
parallelism drops the other ranks' experts, context parallelism splits the tokens, and FSDP2 shards
the weights that are left. The mean of the ranks' losses is the unsplit model's loss.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import Partial

from torchrig.checks.rank_step import (
    INPUT_GRADIENTS,
    OUTPUTS,
    TrainerStep,
    with_input_gradients,
)
from torchrig.checks.step import Comparison, StepReference
from torchrig.checks.tensor_error import Tensors
from torchrig.features.parallel import traffic
from torchrig.features.parallel.context.attention import ATTENTION, RING
from torchrig.features.parallel.context.sequence import SequencePlan, SplitSequence, survey
from torchrig.features.parallel.context.tokens import OwnTokens
from torchrig.features.parallel.data import fsdp
from torchrig.features.parallel.expert import layers as experts
from torchrig.features.parallel.expert.dispatch import Dispatcher
from torchrig.features.parallel.mesh.gradients import reduce_gradients, reduction_traffic
from torchrig.features.parallel.mesh.groups import Groups
from torchrig.features.parallel.protocol import STEP, ParallelStrategy
from torchrig.features.parallel.tensor import plans
from torchrig.features.parallel.tensor.dense_check import check_against_dense
from torchrig.features.parallel.tensor.shards import TensorShards, expect_all_reduces
from torchrig.models import catalog
from torchrig.models.blocks import blocks_of
from torchrig.models.meta_init import materialize
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload
from torchrig.worker.timing.engine import Variant

BALANCED = "balanced"  # a step in which every expert gets equally many tokens

# The controls, each of which is a fault that `MeshSplit` can be built with.
_NOT_AVERAGED = "missing all-reduce"
_NO_ROW_SUM = "missing all-reduce after a row layer"
_WRONG_SCALE = "expert gradients scaled by the wrong group's size"
_WRONG_ORDER = "tokens returned in the wrong order"
_LOCAL_POSITIONS = "positions restart on each rank"
_LOCAL_MASK = "causal mask on the local part alone"


@dataclass(frozen=True)
class MeshPlan:
    """What each axis of the mesh splits in one model."""

    fsdp: bool = False  # or else the weights are replicated, and their gradients all-reduced
    linear: plans.Plan = field(default_factory=dict)
    experts: list[str] = field(default_factory=list)  # the modules that hold experts
    sequence: SequencePlan | None = None


class MeshSplit(Trainer, ParallelStrategy):
    """This rank's part of `work`. `fault` names a control, and breaks the split in that way."""

    def __init__(
        self, work: Workload, plan: MeshPlan, groups: Groups, device: torch.device, fault: str = ""
    ) -> None:
        self.whole = work  # the unsplit model and its whole batch
        self.plan = plan
        self.groups = groups
        self.fault = fault
        self.expected = traffic.ExpectedTraffic()
        self._data_group = groups.data.get_group() if groups.data else None

        local_work = work.copy(device)
        # Finding the blocks runs the model, so it comes before the splits, which add collectives.
        blocks = blocks_of(local_work) if plan.fsdp else []
        self.shards = self._split_linear_layers(local_work, device)
        self.dispatcher = self._split_experts(local_work)
        self.sequence = self._split_sequence(local_work)

        module = local_work.module
        expert_names = experts.weights_of(module, plan.experts)
        self._fsdp_units: list[fsdp.Unit] = []
        if plan.fsdp and groups.data:
            ignored = {module.get_parameter(name) for name in expert_names}
            self._fsdp_units = fsdp.shard_with_fsdp(local_work, groups.data, blocks, ignored)
        materialize(module, device)

        # FSDP2 averages the gradients of the weights that it shards. `backward` averages the rest.
        trained = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._expert_weights = [trained.pop(name) for name in expert_names if name in trained]
        self._replicated_weights = [] if self._fsdp_units else list(trained.values())

        share = local_work.chunks(groups.shares)[groups.share]
        super().__init__([share], device)

    def backward(self) -> Tensor:
        self.expected.clear()
        with self.sequence.functions.active() if self.sequence else nullcontext():
            loss = super().backward()
        if self.shards:
            self.shards.sum_partial_gradients()
        self._average_gradients()
        return loss

    def checks(self) -> Iterator[Comparison]:
        """Compare a step of a second, equal split with the unsplit model's.

        A half-precision model is checked in float32, since its rounding changes a router's choices.
        """
        work = self.whole
        if work.dtype.itemsize <= 2:
            work = work.copy(dtype=torch.float32)
        reference = StepReference(work, self.device, chunks=self.groups.shares)
        twin = MeshSplit(work, self.plan, self.groups, self.device)
        for comparison in reference.check(MeshStep(twin)):
            yield replace(comparison, labels={"dtype": work.dtype})

    def controls(self) -> Iterator[Comparison]:
        """The controls run on a small mixture of experts, in which each mistake is sure to show."""
        work = _control_model(self.groups)
        plan = MeshPlan(
            linear=plans.resolve(plans.own_plan(work.module), work.module, ranks=1),
            experts=experts.find_experts(work, pattern=None, ranks=1) if self.groups.expert else [],
            sequence=survey(work, self.plan.sequence.method) if self.plan.sequence else None,
        )
        reference = StepReference(work, self.device, chunks=self.groups.shares, steps=0)
        for fault in _possible_faults(self.groups):
            broken = MeshSplit(work, plan, self.groups, self.device, fault)
            yield reference.control(fault, MeshStep(broken))

    def timed_steps(self, silent_group: dist.ProcessGroup | None) -> dict[str, Variant]:
        steps = {STEP: Variant(self.step)}
        if self.dispatcher:
            steps[BALANCED] = Variant(self._take_balanced_step)
        return steps

    def traffic_in_theory(self) -> traffic.Traffic:
        """The traffic of the last step, since what is sent to the experts depends on the router."""
        parts = [
            self.expected.total,
            reduction_traffic(self._replicated_weights, self._data_group),
            reduction_traffic(self._expert_weights, self.groups.same_experts),
        ]
        if self._fsdp_units:
            parts.append(fsdp.fsdp_traffic(self._fsdp_units, self.groups.data_ranks))
        if self.shards:
            parts.append(self.shards.partial_gradient_traffic())
        return traffic.add(*parts)

    def _split_linear_layers(self, work: Workload, device: torch.device) -> TensorShards | None:
        mesh = self.groups.tensor
        if mesh is None:
            return None
        shards = TensorShards(work, self.plan.linear, mesh.size(), device)
        shards.split_with_dtensor(mesh, row_output=Partial() if self.fault == _NO_ROW_SUM else None)
        expect_all_reduces(work.module, self.plan.linear, self.expected.add)
        return shards

    def _split_experts(self, work: Workload) -> Dispatcher | None:
        if self.groups.expert is None:
            return None
        dispatcher = Dispatcher(self.groups.expert, self.expected)
        dispatcher.reverses_results = self.fault == _WRONG_ORDER
        experts.keep_own_experts(work.module, self.plan.experts, dispatcher)
        return dispatcher

    def _split_sequence(self, work: Workload) -> SplitSequence | None:
        if self.groups.context is None:
            return None
        plan = self.plan.sequence
        assert plan
        if self.fault == _LOCAL_POSITIONS:
            plan = replace(plan, position_lines=frozenset())
        is_balanced = plan.method == RING  # with all-to-all, every rank attends over all the tokens
        tokens = OwnTokens(self.groups.context.get_group(), is_balanced, self.expected)
        unsplit_functions = [ATTENTION] if self.fault == _LOCAL_MASK else []
        return SplitSequence(work.module, plan, tokens, unsplit_functions)

    def _average_gradients(self) -> None:
        groups = self.groups
        if self.fault != _NOT_AVERAGED:
            reduce_gradients(self._replicated_weights, self._data_group, groups.data_ranks)
        if groups.expert:
            # An expert's gradient is already a sum over the ranks that sent tokens to it, so it is
            # divided by more ranks than it is reduced over.
            divisor = groups.data_ranks
            if self.fault == _WRONG_SCALE:
                divisor //= groups.expert.size()
            reduce_gradients(self._expert_weights, groups.same_experts, divisor)

    def _take_balanced_step(self) -> None:
        assert self.dispatcher
        self.dispatcher.is_balanced = True
        self.step()
        self.dispatcher.is_balanced = False


class MeshSplitWithInputGradients(MeshSplit):
    """The `mesh` strategy of the `tensor_parallel` experiment.

    Like that experiment's other strategies, it also computes and checks its inputs' gradients.
    """

    def __init__(
        self, work: Workload, plan: MeshPlan, groups: Groups, device: torch.device
    ) -> None:
        super().__init__(work, plan, groups, device)
        self.chunks = [with_input_gradients(chunk) for chunk in self.chunks]

    def backward(self) -> Tensor:
        for tensor in self.chunks[0].tensors.values():
            tensor.grad = None
        return super().backward()

    def checks(self) -> Iterator[Comparison]:
        def split(work: Workload) -> MeshStep:
            return MeshStep(type(self)(work, self.plan, self.groups, self.device))

        yield from check_against_dense(self.whole, self.device, split, chunks=self.groups.shares)
        assert self.shards
        yield Comparison("weights are sharded", self.shards.sharding_error(), 0)


class MeshStep(TrainerStep):
    """Lets the step check compare a rank's samples, tokens and experts with the unsplit model's."""

    def __init__(self, split: MeshSplit) -> None:
        super().__init__(split, chunk_indexes=[split.groups.share])
        self.split = split

    def gather(self, name: str, tensor: Tensor) -> Tensor:
        return self.split.shards.gather(name, tensor) if self.split.shards else tensor

    def align(self, kind: str, actual: Tensors, expected: Tensors) -> tuple[Tensors, Tensors]:
        groups = self.split.groups
        if kind == OUTPUTS:
            return self._align_outputs(actual, expected)
        if kind == INPUT_GRADIENTS:  # a rank's loss is the mean over its own share alone
            return {name: gradient / groups.shares for name, gradient in actual.items()}, expected
        if groups.expert:
            layers = self.split.plan.experts
            rank, ranks = groups.expert.rank(), groups.expert.size()
            expected = experts.own_part(self.module, layers, dict(expected), rank, ranks)
        return actual, expected

    def _align_outputs(self, actual: Tensors, expected: Tensors) -> tuple[Tensors, Tensors]:
        """Cut the expected outputs down to this rank's tokens, and average any loss over ranks."""
        # Sorted, so that all ranks average their losses in the same order.
        local_outputs = {name: actual[name] for name in sorted(actual.keys() & expected.keys())}
        sequence = self.split.sequence
        if sequence is None:
            return local_outputs, expected

        local_expected = dict(expected)
        for name, output in local_outputs.items():
            local_expected[name] = sequence.own_output(expected[name], output)
            if output.numel() == 1:  # a loss, which is right only in the mean over all the tokens
                local_outputs[name] = self._average_over_context(output)
        return local_outputs, local_expected

    def _average_over_context(self, tensor: Tensor) -> Tensor:
        context = self.split.groups.context
        assert context
        total = tensor.to(self.split.device)
        dist.all_reduce(total, group=context.get_group())
        return total.cpu() / context.size()


def _possible_faults(groups: Groups) -> list[str]:
    faults = []
    if groups.data:
        faults += [_NOT_AVERAGED]
    if groups.tensor:
        faults += [_NO_ROW_SUM]
    if groups.expert:
        faults += [_WRONG_SCALE, _WRONG_ORDER]
    if groups.context:
        faults += [_LOCAL_POSITIONS, _LOCAL_MASK]
    return faults


def _control_model(groups: Groups) -> Workload:
    """A tiny mixture of experts, with heads, experts and tokens that divide among the ranks."""
    tp = groups.tensor.size() if groups.tensor else 1
    ep = groups.expert.size() if groups.expert else 1
    cp = groups.context.size() if groups.context else 1
    model_args = {
        "layers": 1,
        "width": 32,
        "heads": 2 * tp * cp,
        "head_dim": 8,
        "tokens": 8 * cp,
        "experts": 2 * ep,
        "expert_ffn": 16,
        "vocab": 32,
    }
    work = catalog.load("moe", batch=2 * groups.shares, model_args=model_args)
    for weight in work.module.parameters():
        if weight.ndim > 1:  # with its usual small weights, attention would ignore positions
            weight.data *= 10
    return work
