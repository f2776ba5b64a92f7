"""The parts of a replay's backward pass that need no knowledge of the replay itself."""

from typing import Any

import torch
from torch import Tensor

from torchrig.features.accuracy.record.run import RecordedCall
from torchrig.features.accuracy.replay.case import GRADIENT, Results
from torchrig.features.accuracy.replay.rounding import named_noise
from torchrig.models.tensor_values import elements, shape_of
from torchrig.torch_internals.dispatch import without_modes


def typical_gradient(call: RecordedCall) -> float | None:
    """The RMS of the call's first output gradient that is neither zero nor infinite."""
    for gradient in call.gradients.values():
        size = float(elements(gradient.values()).double().square().mean().sqrt())
        if 0 < size < torch.inf:
            return size
    return None


def gradient_or_zeros(gradient: Tensor | None, leaf: Tensor) -> Tensor:
    """The gradient, or if there is none a broadcast zero, which takes no memory."""
    if gradient is not None:
        return gradient
    with without_modes():
        return torch.zeros((), dtype=leaf.dtype).expand(shape_of(leaf))


def second_derivatives(
    outputs: list[Tensor],
    output_gradients: list[Tensor],
    inputs: dict[str, Tensor],
    weights: dict[str, Tensor],
) -> Results:
    """Differentiate a random projection of the inputs' gradients, as a gradient penalty would.

    The derivatives are taken with respect to the inputs, the weights and the output gradients.
    `inputs` and `weights` hold leaf tensors, under names such as "the gradient of bias".
    """
    output_gradients = [gradient.detach().requires_grad_() for gradient in output_gradients]
    leaves = inputs | weights
    for index, gradient in enumerate(output_gradients):
        leaves[f"{GRADIENT}output gradient {index}"] = gradient

    input_gradients = torch.autograd.grad(
        outputs, list(inputs.values()), output_gradients, create_graph=True, allow_unused=True
    )
    projections = []
    for name, input_gradient in zip(inputs, input_gradients, strict=True):
        if input_gradient is not None and input_gradient.requires_grad:
            with without_modes():  # signs are exact in every dtype
                signs = named_noise(input_gradient.shape, name).sign().to(input_gradient)
            projections.append((input_gradient * signs).sum())

    derivatives: Any = [None] * len(leaves)
    if projections:
        derivatives = torch.autograd.grad(
            projections, list(leaves.values()), retain_graph=True, allow_unused=True
        )
    return {
        ("backward", f"the second derivative in {name}"): gradient_or_zeros(derivative, leaf)
        for (name, leaf), derivative in zip(leaves.items(), derivatives, strict=True)
    }
