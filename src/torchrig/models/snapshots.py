"""Copies of a module's weights and gradients, whole and on the CPU."""

from torch import Tensor, nn

from torchrig.models.tensor_values import whole


def snapshot(tensor: Tensor) -> Tensor:
    """Copy a tensor to the CPU. A sharded one is gathered, so all of its ranks must call this."""
    return whole(tensor).detach().to("cpu", copy=True)


def gradients(module: nn.Module) -> dict[str, Tensor]:
    """Copy the gradient of each parameter that has one, by the parameter's name."""
    return {
        name: snapshot(parameter.grad)
        for name, parameter in module.named_parameters()
        if parameter.grad is not None
    }


def weights(module: nn.Module) -> dict[str, Tensor]:
    """Copy each parameter, by its name."""
    return {name: snapshot(parameter) for name, parameter in module.named_parameters()}
