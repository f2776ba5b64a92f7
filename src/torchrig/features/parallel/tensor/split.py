"""Tensor parallelism over all the ranks, through our own layers or through DTensor.

Tensor parallelism together with FSDP2, or with any other axis, is in `mesh/`.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, parallel

from torchrig.checks.rank_step import INPUT_GRADIENTS, OUTPUTS, TrainerStep, with_input_gradients
from torchrig.checks.step import Comparison, StepReference
from torchrig.checks.tensor_error import Tensors
from torchrig.features.parallel import traffic
from torchrig.features.parallel.protocol import ParallelStrategy
from torchrig.features.parallel.tensor import linear
from torchrig.features.parallel.tensor.dense_check import check_against_dense, checked_dtypes
from torchrig.features.parallel.tensor.plans import BLOCK_PARTS, Plan
from torchrig.features.parallel.tensor.shards import TensorShards, expect_all_reduces
from torchrig.features.parallel.traffic import Traffic
from torchrig.models import catalog
from torchrig.models.meta_init import materialize, runnable
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload

_BLOCK_NORMS = ("norm1", "norm2")  # sequence parallelism runs these on a rank's own tokens


class InputGradientTrainer(Trainer):
    """A trainer that also computes its inputs' gradients, as a block inside a model would."""

    def __init__(self, work: Workload, device: torch.device) -> None:
        self.work = with_input_gradients(work)
        super().__init__([self.work], device)

    def backward(self) -> Tensor:
        for tensor in self.work.tensors.values():
            tensor.grad = None
        return super().backward()


class Split(InputGradientTrainer, ParallelStrategy):
    """This rank's part of a model whose linear layers are split by `plan`.

    `whole` is the unsplit model, and `engine` says how to split it:

    - "own" replaces the planned layers by the classes in `layers`.
    - "dtensor" uses torch's DTensor styles.
    - "sequence" does that too, and also splits the tokens outside the planned layers.
    """

    def __init__(
        self,
        whole: Workload,
        engine: str,
        plan: Plan,
        device: torch.device,
        layers: linear.Layers = linear.RIGHT,
    ) -> None:
        self.whole = whole
        self.engine = engine
        self.plan = plan
        self.layers = layers

        work = whole.copy(device)
        self.shards = TensorShards(work, plan, dist.get_world_size(), device)
        if engine == "own":
            self.shards.split_with_layers(layers)
        elif engine == "sequence":
            work = self._split_tokens_too(work, _mesh_of_all_ranks(device.type))
        else:
            self.shards.split_with_dtensor(_mesh_of_all_ranks(device.type))
        materialize(work.module, device)
        super().__init__(work, device)

    def backward(self) -> Tensor:
        loss = super().backward()
        for weight in self.module.parameters():
            # With split tokens, a norm's gradient is a partial sum over this rank's tokens. It is
            # all-reduced here, since Adam would otherwise do that twice.
            gradient = weight.grad
            if isinstance(gradient, DTensor) and any(p.is_partial() for p in gradient.placements):
                weight.grad = gradient.redistribute(placements=weight.placements)  # type: ignore[attr-defined]
        self.shards.sum_partial_gradients()
        return loss

    def checks(self) -> Iterator[Comparison]:
        def split(work: Workload) -> _SplitStep:
            return _SplitStep(type(self)(work, self.engine, self.plan, self.device, self.layers))

        yield from check_against_dense(self.whole, self.device, split)
        yield Comparison("weights are sharded", self.shards.sharding_error(), 0)

    def controls(self) -> Iterator[Comparison]:
        """The controls run on a small MLP with GELU, in which each mistake is sure to show."""
        block = catalog.load("transformer_small", input_shape=[4, 16 * dist.get_world_size()])
        for dtype in checked_dtypes(self.device):
            mlp = block.using(block.module.get_submodule("mlp")).copy(dtype=dtype)
            reference = StepReference(mlp, self.device, steps=0)
            for name, broken_layers in linear.CONTROLS.items():
                broken = Split(mlp, "own", BLOCK_PARTS["mlp"], self.device, broken_layers)
                control = reference.control(name, _SplitStep(broken), kind=OUTPUTS)
                yield replace(control, labels={"dtype": dtype})

    def traffic_in_theory(self) -> Traffic:
        count, size = self._count_all_reduces()
        if self.engine != "sequence":
            in_layers: Traffic = {"all_reduce": (count, size)}
            return traffic.add(in_layers, self.shards.partial_gradient_traffic())

        # Sequence parallelism turns each all-reduce into a reduce-scatter and an all-gather.
        norm_sizes = []
        for name in _BLOCK_NORMS:
            weights = self.module.get_submodule(name).parameters()
            norm_sizes += [weight.numel() * weight.element_size() for weight in weights]
        return {
            "all_gather": (count, size),
            "reduce_scatter": (count, size),
            "all_reduce": (len(norm_sizes), sum(norm_sizes)),
        }

    def _count_all_reduces(self) -> tuple[int, int]:
        """The number and the bytes of the layers' all-reduces, from a dense forward pass."""
        dense = with_input_gradients(self.whole.copy(self.device))
        parts: list[Traffic] = []

        def expect(forward: Traffic, backward: Traffic, _: Tensor) -> None:
            parts.extend([forward, backward])

        expect_all_reduces(dense.module, self.plan, expect)
        with runnable(dense) as traced:
            traced.forward()
        return traffic.add(*parts).get("all_reduce", (0, 0))

    def _split_tokens_too(self, work: Workload, mesh: DeviceMesh) -> Workload:
        """Apply sequence parallelism to the built-in block. Returns it with this rank's tokens."""
        self.shards.split_with_dtensor(mesh, column_input=Shard(1), row_output=Shard(1))
        norms: dict[str, parallel.ParallelStyle] = {
            name: parallel.SequenceParallel() for name in _BLOCK_NORMS
        }
        parallel.parallelize_module(work.module, mesh, norms)

        assert work.targets is not None
        ranks = mesh.size()
        return replace(
            work,
            args=(_local_tokens(work.args[0]),),
            targets=_local_tokens(work.targets),
            criterion=lambda output, targets: work.criterion(output, targets) / ranks,
        )


class _SplitStep(TrainerStep):
    """Lets the step check compare this rank's shards and tokens with the unsplit model's."""

    def __init__(self, split: Split) -> None:
        super().__init__(split)
        self.split = split

    def gather(self, name: str, tensor: Tensor) -> Tensor:
        return self.split.shards.gather(name, tensor)

    def align(self, kind: str, actual: Tensors, expected: Tensors) -> tuple[Tensors, Tensors]:
        if self.split.engine == "sequence" and kind in (OUTPUTS, INPUT_GRADIENTS):
            expected = {name: _local_tokens(tensor) for name, tensor in expected.items()}
        return actual, expected


def _local_tokens(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor of the shape [batch, tokens, ...]."""
    return tensor.chunk(dist.get_world_size(), dim=1)[dist.get_rank()].contiguous()


@cache
def _mesh_of_all_ranks(device_type: str) -> DeviceMesh:
    return init_device_mesh(device_type, (dist.get_world_size(),), mesh_dim_names=("tensor",))
