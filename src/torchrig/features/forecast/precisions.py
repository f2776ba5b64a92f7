"""What a precision and an optimizer cost for each weight, in memory and in time."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import nn

from torchrig.models.flop_counter import count_flops
from torchrig.models.optimizers import OptimizerChoice, optimizer_state


class Precision(NamedTuple):
    """How training stores its numbers. Its factors are bytes for each byte of trained weights."""

    dtype: torch.dtype  # of the weights, gradients and activations that a step computes with
    has_master_weights: bool = False  # in float32, as the optimizer's state then is
    float8: bool = False  # in the blocks' linear layers
    moments: float = 2  # the optimizer's numbers for each weight
    optimizer_flops: float = 0  # for each byte of weights, as in Muon's iterations
    float32_gradients: bool = False

    @property
    def state_factor(self) -> float:
        """The size of the optimizer's state, with any master weights."""
        if self.has_master_weights:
            return self._float32_factor * (1 + self.moments)
        return self.moments

    @property
    def gradient_factor(self) -> float:
        return self._float32_factor if self.float32_gradients else 1

    @property
    def update_traffic_factor(self) -> float:
        """The memory traffic of a fused update.

        It reads the gradient, and both reads and writes the weight and the optimizer's state.
        """
        if not self.has_master_weights:
            return self.gradient_factor + 2 * (1 + self.moments)

        float32 = self._float32_factor
        cast = 1 + float32  # reads one dtype and writes the other
        widen_gradient = 0 if self.float32_gradients else cast
        update = float32 + 2 * self.state_factor
        narrow_weight = cast
        return widen_gradient + update + narrow_weight

    @property
    def _float32_factor(self) -> float:
        return torch.float32.itemsize / self.dtype.itemsize


PRECISIONS = {
    "mixed": Precision(torch.bfloat16, has_master_weights=True),
    "bfloat16": Precision(torch.bfloat16),
    "float32": Precision(torch.float32),
    "float8": Precision(torch.bfloat16, has_master_weights=True, float8=True),
}
# A CPU's Adam is seven operators, which move this much more than a fused one.
UNFUSED_UPDATE_TRAFFIC = 18 / 7
_TRIAL_WIDTH = 128  # of the small layer on which an optimizer is tried


def add_optimizer_costs(
    precision: Precision, choice: OptimizerChoice, model: nn.Module
) -> Precision:
    """Return `precision` with the state and FLOPs of an optimizer, from a step on a small layer."""
    layer = nn.Linear(_TRIAL_WIDTH, _TRIAL_WIDTH, bias=False)
    optimizer = _optimizer_ready_to_step(choice, layer)
    trial_flops = count_flops(optimizer.step)  # the step also creates the state
    state_bytes = sum(tensor.nbytes for tensor in optimizer_state(optimizer))
    precision = precision._replace(moments=round(state_bytes / layer.weight.nbytes, 1))
    if not trial_flops:
        return precision

    trained_weights = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    trained_bytes = precision.dtype.itemsize * trained_weights
    return precision._replace(optimizer_flops=_count_update_flops(choice, model) / trained_bytes)


def _count_update_flops(choice: OptimizerChoice, model: nn.Module) -> float:
    """Count the optimizer's matmuls on each of the model's trained matrices, but its embeddings."""
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    matrices_by_shape: Counter[tuple[int, ...]] = Counter()
    for weight in model.parameters():
        if weight.requires_grad and weight.ndim > 1 and weight not in embeddings:
            matrices_by_shape[tuple(weight.shape[-2:])] += weight.shape[:-2].numel()

    flops = 0
    for (out_features, in_features), count in matrices_by_shape.items():
        layer = nn.Linear(in_features, out_features, bias=False, device="meta")
        flops += count * count_flops(_optimizer_ready_to_step(choice, layer).step)
    return flops


def _optimizer_ready_to_step(choice: OptimizerChoice, layer: nn.Linear) -> torch.optim.Optimizer:
    layer.weight.grad = torch.ones_like(layer.weight)
    return choice.build(list(layer.parameters()), layer)
