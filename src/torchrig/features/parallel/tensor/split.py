"""Tensor parallelism by a plan, through our own layers or through DTensor."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor import parallel as tp

from torchrig.checks import tensor_error
from torchrig.checks.step import (
    GRADIENTS,
    INPUT_GRADIENTS,
    OUTPUTS,
    UPDATE,
    StepReference,
    StepResults,
    run_backward,
    run_update,
    with_input_gradients,
)
from torchrig.features.parallel import traffic
from torchrig.features.parallel.data import fsdp
from torchrig.features.parallel.protocol import Comparison, ParallelStrategy
from torchrig.features.parallel.tensor import linear
from torchrig.features.parallel.tensor.local_shapes import fit_to_shards, restored
from torchrig.features.parallel.tensor.plans import BLOCK_PARTS, Plan, replicated_inside
from torchrig.hardware import devices
from torchrig.models import catalog
from torchrig.models.meta_init import materialize, runnable
from torchrig.models.optimizers import retuned
from torchrig.models.tensor_values import whole as whole_tensor
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload, local_part

_NORMS = ("norm1", "norm2")
STEPS = 3
_CHECK_NAMES = {
    OUTPUTS: "outputs",
    INPUT_GRADIENTS: "input gradients",
    GRADIENTS: "weight gradients",
    UPDATE: f"weights after {STEPS} steps",
}
# The engines of one model share its dense results, for as long as that model lives.
_REFERENCES = WeakKeyDictionary[nn.Module, dict[Any, StepReference]]()


@cache
def _mesh(kind: str, data_parallel: int) -> DeviceMesh:
    shape = (data_parallel, dist.get_world_size() // data_parallel)
    return init_device_mesh(kind, shape, mesh_dim_names=("data", "tensor"))


class Split(Trainer, ParallelStrategy):
    """This rank's part of a model that `engine` split: own, dtensor, sequence, mesh or dense."""

    def __init__(
        self,
        whole: Workload,
        engine: str,
        plan: Plan,
        device: torch.device,
        layers: linear.Layers = linear.RIGHT,
        **adam_options: Any,
    ) -> None:
        self.whole, self.engine, self.plan, self.layers = whole, engine, plan, layers
        self.cut: Callable[[Tensor], Tensor] = lambda tensor: tensor  # a whole output to our part
        self.replicas = 2 if engine == "mesh" else 1
        self.ways = 1 if engine == "dense" else dist.get_world_size() // self.replicas
        self.units: list[list[nn.Parameter]] = []
        work = whole.copy(device)
        self.dense_sizes = {name: p.numel() for name, p in work.module.named_parameters()}
        self.group: Any = None  # of the ranks that share each split layer; None is all
        self.partial_weights = [] if engine == "dense" else replicated_inside(work, plan)
        self.restore = {} if engine == "dense" else fit_to_shards(work, plan, self.ways, device)
        if engine == "own":
            for name, style in plan.items():
                dense: Any = work.module.get_submodule(name)
                work.module.set_submodule(name, layers[style](dense))
        elif engine != "dense":
            work = self._with_dtensor(work, _mesh(device.type, self.replicas))
        materialize(work.module, device)
        self.work = with_input_gradients(work)
        super().__init__([self.work], device)
        retuned(self.optimizer, adam_options)

    def backward(self) -> Tensor:
        for tensor in self.work.tensors.values():
            tensor.grad = None
        loss = super().backward()
        for p in self.module.parameters():
            # Each rank saw only its own tokens. Left partial, Adam would reduce these twice.
            if isinstance(p.grad, DTensor) and any(way.is_partial() for way in p.grad.placements):
                p.grad = p.grad.redistribute(placements=p.placements)  # type: ignore[attr-defined]
        sum_gradients(self.module, self.partial_weights, self.group)
        return loss

    def checks(self) -> Iterator[Comparison]:
        refused = refused_dtypes(self.whole, self.device)
        dtypes = [dtype for dtype in _checked_dtypes(self.device) if dtype not in refused]
        for dtype in dtypes or [self.whole.dtype]:
            reference = self._reference(dtype)
            options = reference.optimizer_options
            twin = type(self)(
                reference.work, self.engine, self.plan, self.device, self.layers, **options
            )
            for kind, error in twin.errors(reference.results).items():
                name, tolerance = f"{_CHECK_NAMES[kind]} match", reference.tolerance(kind)
                yield Comparison(name, error, tolerance, {"dtype": dtype})
        yield Comparison("weights are sharded", self.unsharded_share(), 0)

    def controls(self) -> Iterator[Comparison]:
        """The controls run on a small MLP with GELU, in which each mistake is sure to show."""
        block = catalog.load("transformer_small", input_shape=[4, 16 * dist.get_world_size()])
        plan = BLOCK_PARTS["mlp"]
        for dtype in _checked_dtypes(self.device):
            mlp = block.using(block.module.get_submodule("mlp")).copy(dtype=dtype)
            reference = StepReference(mlp, self.device, steps=0)
            for name, layers in linear.CONTROLS.items():
                broken = Split(mlp, "own", plan, self.device, layers)
                found = reference.compare(name, OUTPUTS, run_backward(broken))
                yield replace(found, labels={"dtype": dtype})

    def errors(self, dense: StepResults) -> dict[str, float]:
        """Train for STEPS steps, and give the worst error of each kind against `dense`."""

        def gather(name: str, tensor: Tensor) -> Tensor:
            return restored(
                self.restore, name, whole_tensor(linear.whole(self.module, name, tensor))
            )

        own = run_backward(self, gather=gather, input_gradients=True)
        own |= run_update(self, gather=gather, steps=STEPS)
        if INPUT_GRADIENTS in own:  # a replica's loss is the mean over its own share alone
            gradients = own[INPUT_GRADIENTS].items()
            own[INPUT_GRADIENTS] = {name: g / self.replicas for name, g in gradients}
        errors: dict[str, float] = {}
        for kind, expected in dense.items():
            if kind in (OUTPUTS, INPUT_GRADIENTS):
                expected = {name: self.cut(tensor) for name, tensor in expected.items()}
            errors[kind] = tensor_error.worst_error(own.get(kind, {}), expected)
        return errors

    def unsharded_share(self) -> float:
        """How far the planned weights on this rank are from an equal share of the dense ones."""
        weights = {name: self.module.get_parameter(f"{name}.weight") for name in self.plan}
        held = sum(local_part(w).numel() for w in weights.values())
        dense = sum(self.dense_sizes[f"{name}.weight"] for name in weights)
        return abs(held * self.ways * self.replicas / dense - 1)

    def traffic_in_theory(self, crossings: list[tuple[str, int]] | None = None) -> traffic.Traffic:
        """Megatron's count: an all-reduce after each row layer, and one in each column's backward.

        Sequence parallelism turns each into a reduce-scatter and an all-gather.
        """
        if crossings is None:
            crossings = crossing_bytes(self.whole, self.plan, self.device)
        count, size = len(crossings), sum(size for _, size in crossings) // self.replicas
        if self.engine == "sequence":
            norms = [p for name in _NORMS for p in self.module.get_submodule(name).parameters()]
            small = (len(norms), sum(p.numel() * p.element_size() for p in norms))
            return {
                "all_gather": (count, size),
                "reduce_scatter": (count, size),
                "all_reduce": small,
            }
        sharding = fsdp.fsdp_traffic(self.units, self.replicas) if self.units else {}
        summed = [
            local_part(self.module.get_parameter(name)).nbytes for name in self.partial_weights
        ]
        return traffic.add({"all_reduce": (count + len(summed), size + sum(summed))}, sharding)

    def _reference(self, dtype: torch.dtype) -> StepReference:
        known = _REFERENCES.setdefault(self.whole.module, {})
        if (dtype, self.replicas) not in known:
            work = self.whole.copy(dtype=dtype)
            known[dtype, self.replicas] = dense_reference(work, self.device, self.replicas)
        return known[dtype, self.replicas]

    def _with_dtensor(self, work: Workload, mesh: DeviceMesh) -> Workload:
        by_tokens, self.group = self.engine == "sequence", mesh["tensor"].get_group()
        column = {"input_layouts": Shard(1)} if by_tokens else {}
        row = {"output_layouts": Shard(1)} if by_tokens else {}
        with_dtensor(work.module, self.plan, mesh["tensor"], column=column, row=row)
        if by_tokens:
            norms: dict[str, Any] = {name: tp.SequenceParallel() for name in _NORMS}
            tp.parallelize_module(work.module, mesh["tensor"], norms)
            assert work.targets is not None
            self.cut = lambda tensor: tensor.chunk(self.ways, 1)[dist.get_rank()].contiguous()
            whole_loss = work.criterion
            return replace(
                work,
                args=(self.cut(work.args[0]),),
                targets=self.cut(work.targets),
                criterion=lambda output, targets: whole_loss(output, targets) / self.ways,
            )
        if self.engine == "mesh":
            index = mesh["data"].get_local_rank()
            self.cut = lambda tensor: tensor.chunk(self.replicas)[index]
            self.units = fsdp.shard_with_fsdp(work, mesh["data"])
            return work.chunks(self.replicas)[index]
        return work


def with_dtensor(
    module: nn.Module, plan: Plan, mesh: DeviceMesh, *, column: Any = None, row: Any = None
) -> None:
    """`column` and `row` are options for torch's styles."""
    styles = {"column": tp.ColwiseParallel(**column or {}), "row": tp.RowwiseParallel(**row or {})}
    tp.parallelize_module(module, mesh, {name: styles[style] for name, style in plan.items()})


def sum_gradients(module: nn.Module, names: list[str], group: Any) -> None:
    for name in names:
        if (gradient := module.get_parameter(name).grad) is not None:
            dist.all_reduce(local_part(gradient), group=group)


def dense_reference(work: Workload, device: torch.device, replicas: int) -> StepReference:
    return StepReference(work, device, chunks=replicas, steps=STEPS, lr=1e-3, input_gradients=True)


def crossing_bytes(work: Workload, plan: Plan, device: torch.device) -> list[tuple[str, int]]:
    """The style and the bytes of each tensor that ranks must sum, from the unsplit model."""
    dense, crossings = with_input_gradients(work.copy(device)), []

    def note(style: str, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        if style == "row":
            crossings.append((style, output.nbytes))
        elif args[0].requires_grad:
            crossings.append((style, args[0].nbytes))

    for name, style in plan.items():
        dense.module.get_submodule(name).register_forward_hook(partial(note, style))
    with runnable(dense) as traced:
        traced.forward()
    return crossings


def refused_dtypes(work: Workload, device: torch.device) -> dict[torch.dtype, str]:
    """The dtypes of the check that the model cannot run in, as when it calls `.float()`."""
    refused = {}
    for dtype in set(_checked_dtypes(device)) - {work.dtype}:
        probe = work.few_samples().copy(device, dtype)
        try:
            probe.loss(probe.forward()).backward()
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            refused[dtype] = f"the model does not run in it: {str(error).strip():.200}"
    return refused


def _checked_dtypes(device: torch.device) -> list[torch.dtype]:
    return [torch.float64, torch.float32] if devices.has_float64(device) else [torch.float32]
