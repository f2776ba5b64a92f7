"""Finds the weights that start at zero, and gives them values for the length of a check.

Behind a zero gate, LoRA's B or a zero-initialised residual, every output and gradient is zero
whether the code is right or wrong.
"""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from torchrig.models.functional_module import plain_name
from torchrig.models.tensor_values import is_strided

NEGLIGIBLE = 1e-5  # LayerScale starts at this or below, and hides its branch as well as zero does


def values_for_zeros(module: nn.Module, at_most: float = 0.0) -> dict[str, Tensor]:
    """Return new values for each weight that is zero, or has whole rows or columns of zeros.

    An element counts as zero if its magnitude is `at_most` or less. The new values depend only on
    the weight's name and shape. Biases are left out: a bias is added, and so hides nothing.
    """
    embedding_ids = {id(m.weight) for m in module.modules() if isinstance(m, nn.Embedding)}
    perturbed = {}
    for name, parameter in module.named_parameters():
        is_plain = is_strided(parameter) and parameter.is_floating_point() and parameter.numel() > 0
        if not is_plain or "bias" in name.rpartition(".")[2]:
            continue
        weight = parameter.detach()
        # A row or column of zeros would show at the edges, so most weights are read no further.
        if not (_edges(weight).abs() <= at_most).any():
            continue

        is_zero = weight.abs() <= at_most
        if weight.ndim > 1 and id(parameter) not in embedding_ids:
            to_replace = _zero_slices(is_zero, dim=0) | _zero_slices(is_zero, dim=1)
        else:
            # A vector or an embedding must be all zero. An embedding has a zero row for padding.
            to_replace = is_zero.all()
        if to_replace.any():
            perturbed[name] = torch.where(to_replace, _random_values(name, weight), weight)
    return perturbed


@contextmanager
def zeros_perturbed(module: nn.Module) -> Iterator[list[str]]:
    """Perturb the zero weights within this context, which yields their names."""
    values = values_for_zeros(module, NEGLIGIBLE)
    originals = {name: module.get_parameter(name).detach().clone() for name in values}
    set_weights(module, values)
    try:
        yield list(values)
    finally:
        set_weights(module, originals)


@torch.no_grad()
def set_weights(module: nn.Module, values: dict[str, Tensor]) -> None:
    for name, value in values.items():
        module.get_parameter(name).copy_(value)


def perturbed_note(model: str, names: list[str]) -> str:
    """Return the report's note that the checks of `model` perturbed the weights `names`."""
    if len(names) > 1:
        weights_start = f"{names[0]} and {len(names) - 1} more start"
    else:
        weights_start = f"{names[0]} starts"
    return (
        f"{model}: {weights_start} at zero, which would hide a fault behind it, so the checks "
        "ran with random values there on both sides. The timing has the model's own weights."
    )


def _edges(weight: Tensor) -> Tensor:
    """Return one element of each row and of each column: the first column and the first row."""
    if weight.ndim < 2:
        return weight
    while weight.ndim > 2:
        weight = weight[..., 0]
    return torch.cat([weight[0], weight[:, 0]])


def _zero_slices(is_zero: Tensor, dim: int) -> Tensor:
    """Return a mask, which broadcasts to the weight, of the slices along `dim` that are all zero.

    A slice of a single element does not count: it may be zero by chance, or pruned.
    """
    has_single_element_slices = is_zero.numel() == is_zero.shape[dim]
    if has_single_element_slices:
        return is_zero.all()
    other_dims = [other for other in range(is_zero.ndim) if other != dim]
    return is_zero.all(other_dims, keepdim=True)


def _random_values(name: str, weight: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(plain_name(name).encode()))
    if weight.ndim < 2:
        values = 0.25 + 0.25 * torch.rand(weight.shape, generator=generator)
    else:
        fan_in = weight[0].numel()
        values = 0.5 * torch.randn(weight.shape, generator=generator) / math.sqrt(fan_in)
    return values.to(weight.device, weight.dtype)
