"""What every tensor-parallel strategy does beside splitting its layers, and Megatron's traffic."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, parallel

from torchrig.features.parallel.tensor import linear
from torchrig.features.parallel.tensor.input_width import see_true_width, sees_true_width
from torchrig.features.parallel.tensor.local_shapes import fit_to_shards, restore_layout
from torchrig.features.parallel.tensor.plans import Plan, replicated_inside
from torchrig.features.parallel.traffic import Traffic
from torchrig.models.tensor_values import whole
from torchrig.models.workload import Workload, local_part

# A callback that takes a layer's traffic in forward, its traffic in backward, and its output.
ExpectTraffic = Callable[[Traffic, Traffic, Tensor], None]


class TensorShards:
    """One rank's shards of the linear layers that `plan` names.

    Making one prepares `work.module` in place to run on shards. One of the two `split_` methods
    then splits the layers.
    """

    def __init__(self, work: Workload, plan: Plan, ways: int, device: torch.device) -> None:
        self.module = work.module
        self.plan = plan
        self._group: dist.ProcessGroup | None = None  # None is all the ranks
        self._dense_elements = sum(weight.numel() for weight in self._planned_weights())
        # These weights are replicated but act on a shard, so a rank has a part of their gradient.
        self._partial_weights = replicated_inside(work, plan)
        self._undo_steps = fit_to_shards(work, plan, ways, device)

    def split_with_layers(self, layers: linear.Layers) -> None:
        """Replace each planned layer by one of ours, which is split over all the ranks."""
        for name, style in self.plan.items():
            dense: Any = self.module.get_submodule(name)
            layer = layers[style](dense)
            if sees_true_width(dense):
                see_true_width(layer)
            self.module.set_submodule(name, layer)

    def split_with_dtensor(
        self,
        mesh: DeviceMesh,
        *,
        column_input: Placement | None = None,
        row_output: Placement | None = None,
    ) -> None:
        """Split the layers with torch's styles. By default inputs and outputs are replicated."""
        self._group = mesh.get_group()
        styles = {
            "column": parallel.ColwiseParallel(input_layouts=column_input),
            "row": parallel.RowwiseParallel(output_layouts=row_output),
        }
        by_layer = {name: styles[style] for name, style in self.plan.items()}
        parallel.parallelize_module(self.module, mesh, by_layer)

    def sum_partial_gradients(self) -> None:
        for name in self._partial_weights:
            gradient = self.module.get_parameter(name).grad
            if gradient is not None:
                dist.all_reduce(local_part(gradient), group=self._group)

    def partial_gradient_traffic(self) -> Traffic:
        """The collectives of `sum_partial_gradients`."""
        weights = [self.module.get_parameter(name) for name in self._partial_weights]
        sizes = [local_part(weight).nbytes for weight in weights]
        return {"all_reduce": (len(sizes), sum(sizes))} if sizes else {}

    def gather(self, name: str, tensor: Tensor) -> Tensor:
        """Turn a shard of the weight `name`, or of its gradient, into the dense model's tensor."""
        gathered = whole(linear.gather_shards(self.module, name, tensor))
        return restore_layout(self._undo_steps, name, gathered)

    def sharding_error(self) -> float:
        """The relative gap between the planned weights' size on this rank and an equal share."""
        held_elements = sum(local_part(weight).numel() for weight in self._planned_weights())
        return abs(held_elements * dist.get_world_size() / self._dense_elements - 1)

    def _planned_weights(self) -> list[nn.Parameter]:
        return [self.module.get_parameter(f"{name}.weight") for name in self.plan]


def expect_all_reduces(module: nn.Module, plan: Plan, expect: ExpectTraffic) -> None:
    """Hook each planned layer, so that every call tells `expect` which all-reduce it should cause.

    A row layer all-reduces its output in forward. A column layer all-reduces its input's gradient
    in backward.
    """

    def count(style: str, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        if style == "row":
            expect({"all_reduce": (1, output.nbytes)}, {}, output)
        elif args[0].requires_grad:
            expect({}, {"all_reduce": (1, local_part(args[0]).nbytes)}, output)

    for name, style in plan.items():
        module.get_submodule(name).register_forward_hook(partial(count, style))
