"""Decides whether a kernel's outputs have the dtypes that its reference's have."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from torchrig.features.accuracy.functions.calls import CallSetup
from torchrig.features.accuracy.functions.inputs import Case
from torchrig.models.tensor_values import dtype_name


@dataclass(frozen=True)
class WrongDtype:
    output: str
    actual: torch.dtype
    expected: torch.dtype

    @property
    def reason(self) -> str:
        return f"is {dtype_name(self.actual)}, where the reference's is {dtype_name(self.expected)}"


def find_wrong_dtype(
    actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], case: Case, setup: CallSetup
) -> WrongDtype | None:
    """Return the first of the candidate's `actual` outputs whose dtype is not allowed, if any.

    `expected` holds the outputs that the reference gives in the candidate's precision.
    """
    for name, output in expected.items():
        if name in actual and not _is_allowed(actual[name].dtype, output, case, setup):
            return WrongDtype(name, actual[name].dtype, output.dtype)
    return None


def _is_allowed(dtype: torch.dtype, expected: Tensor, case: Case, setup: CallSetup) -> bool:
    """Whether the candidate may return `dtype` where the reference returns `expected`."""
    if dtype == expected.dtype:
        return True
    if not (dtype.is_floating_point and expected.is_floating_point()):
        return False
    # Autocast chooses a dtype for each operator, so two healthy ways to write a function differ.
    if setup.precision.autocast and dtype in (setup.precision.autocast, torch.float32):
        return True
    # A reduction, such as a loss, may be returned in a wider dtype.
    return _is_reduced(expected, case) and dtype.itemsize > expected.itemsize


def _is_reduced(output: Tensor, case: Case) -> bool:
    """Whether the output has lost a dimension of the first floating input, as a loss has."""
    if output.numel() == 1:
        return True
    first = next((tensor for tensor in case.tensors.values() if tensor.is_floating_point()), output)
    return output.squeeze().ndim < first.squeeze().ndim and output.numel() < first.numel()
