"""What a precision and an optimizer cost for each weight, in memory and in time."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import nn

from torchrig.models.flop_counter import count_flops
from torchrig.models.optimizers import OptimizerChoice, optimizer_state


class Precision(NamedTuple):
    dtype: torch.dtype  # of the weights, gradients and activations that a step computes with
    has_master_weights: bool = False  # in float32, as the optimizer's state then is
    float8: bool = False  # in the blocks' linear layers
    moments: float = 2  # the optimizer's numbers for each weight
    optimizer_flops: float = 0  # for each byte of weights, as in Muon's iterations
    float32_gradients: bool = False

    @property
    def state(self) -> float:
        """The optimizer's bytes, for each byte of weights."""
        return 2 + 2 * self.moments if self.has_master_weights else self.moments

    @property
    def gradient(self) -> float:
        """A gradient's bytes, likewise."""
        return 4 / self.dtype.itemsize if self.float32_gradients else 1

    @property
    def traffic(self) -> float:
        """The bytes that a fused update reads and writes, likewise.

        With master weights, the gradient is widened first, and the weight narrowed last.
        """
        if self.has_master_weights:
            return (9 if self.float32_gradients else 12) + 4 * self.moments
        return 2 + self.gradient + 2 * self.moments


PRECISIONS = {
    "mixed": Precision(torch.bfloat16, has_master_weights=True),
    "bfloat16": Precision(torch.bfloat16),
    "float32": Precision(torch.float32),
    "float8": Precision(torch.bfloat16, has_master_weights=True, float8=True),
}
LOOP_TRAFFIC = 18 / 7  # a CPU's Adam is seven operators, which move this much more than a fused one
_TRIAL_SIDE = 128


def with_optimizer(precision: Precision, choice: OptimizerChoice, model: nn.Module) -> Precision:
    """Measure the optimizer on one small layer, and count any matmuls at the model's own shapes."""
    layer = nn.Linear(_TRIAL_SIDE, _TRIAL_SIDE, bias=False)
    optimizer = _with_gradient(choice, layer)
    has_matmuls = count_flops(optimizer.step) > 0
    state = sum(tensor.nbytes for tensor in optimizer_state(optimizer))
    precision = precision._replace(moments=round(state / layer.weight.nbytes, 1))
    if not has_matmuls:
        return precision
    tables = {part.weight for part in model.modules() if isinstance(part, nn.Embedding)}
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    shapes = Counter[tuple[int, ...]]()
    for weight in trained:
        if weight.ndim > 1 and weight not in tables:
            shapes[tuple(weight.shape[-2:])] += weight.shape[:-2].numel()
    flops = 0
    for (outputs, inputs), count in shapes.items():
        layer = nn.Linear(inputs, outputs, bias=False, device="meta")
        flops += count * count_flops(_with_gradient(choice, layer).step)
    size = precision.dtype.itemsize * sum(weight.numel() for weight in trained)
    return precision._replace(optimizer_flops=flops / size)


def _with_gradient(choice: OptimizerChoice, layer: nn.Linear) -> torch.optim.Optimizer:
    layer.weight.grad = torch.ones_like(layer.weight)
    return choice.build(list(layer.parameters()), layer)
