"""Reads the numbers in any kind of tensor: strided, sparse, nested, complex or sharded."""

from collections.abc import Iterable

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    """Say whether `tensor` is a DTensor, without importing torch.distributed."""
    return hasattr(tensor, "full_tensor")


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout not in (torch.strided, torch.jagged) and not tensor.is_mkldnn


def is_strided(tensor: Tensor) -> bool:
    """Say whether `tensor` is an ordinary dense tensor, neither sparse nor nested."""
    return tensor.layout == torch.strided and not tensor.is_nested


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def holds_integers(tensor: Tensor) -> bool:
    return not is_inexact(tensor.dtype) and tensor.dtype != torch.bool


def whole(tensor: Tensor) -> Tensor:
    """The tensor's full value as a plain tensor. All ranks of a DTensor must call this together."""
    if is_sharded(tensor):
        tensor = tensor.full_tensor()  # type: ignore[attr-defined]
    if hasattr(tensor, "trigger_wait"):  # the result of a collective that may still be running
        # `wait` would cut the tensor off from autograd. A clone also waits, and keeps the graph.
        tensor = tensor.clone() if tensor.requires_grad else tensor.wait()  # type: ignore[attr-defined]
    return tensor.to_dense() if tensor.is_mkldnn else tensor


def shape_of(tensor: Tensor) -> torch.Size:
    """A shape that can be compared. For a nested tensor it is the number of elements.

    A ragged size is equal only to itself, so two nested tensors' own shapes would never match.
    """
    return torch.Size([tensor.numel()]) if tensor.is_nested else tensor.shape


def unnested(tensor: Tensor) -> Tensor:
    """Flatten and concatenate a nested tensor's parts. Any other tensor is returned as it is."""
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    return tensor


def elements(tensor: Tensor) -> Tensor:
    """The real numbers that `tensor` stores, as a strided tensor. Do not change them."""
    if is_sparse(tensor):
        tensor = tensor.to_sparse_coo().coalesce().values()
    tensor = unnested(tensor)
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    if tensor.is_floating_point() and tensor.itemsize == 1:  # float8 has next to no operators
        return tensor.float()
    return tensor


def side_by_side(one: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Return the elements of two tensors of one shape, aligned so that they can be subtracted.

    Two sparse tensors are not made dense. Each gets explicit zeros at the other's indices instead.
    """
    if one.is_complex() != other.is_complex():
        one = one + 0j
        other = other + 0j
    if is_sparse(one) and is_sparse(other):
        one = one.to_sparse_coo().coalesce()
        other = other.to_sparse_coo().coalesce()
        if one.sparse_dim() == other.sparse_dim():
            return elements(_with_zeros_at(one, other)), elements(_with_zeros_at(other, one))
    return elements(_dense(one)), elements(_dense(other))


def _dense(tensor: Tensor) -> Tensor:
    return tensor.to_dense() if is_sparse(tensor) else tensor


def _with_zeros_at(tensor: Tensor, other: Tensor) -> Tensor:
    """Return the sparse `tensor` with explicit zeros added at the indices that `other` stores."""
    indices = torch.cat([tensor.indices(), other.indices()], dim=1)
    values = torch.cat([tensor.values(), tensor.values().new_zeros(other.values().shape)])
    return torch.sparse_coo_tensor(indices, values, tensor.shape, check_invariants=False)


def floating_dtypes(weights: Iterable[Tensor]) -> list[torch.dtype]:
    """Return each floating or complex weight's real dtype, in order, but with the scalars last.

    A scalar says little about the model's dtype. Even if it is a float64 temperature from NumPy,
    it does not change the dtype of the tensors that it is combined with.
    """
    scalars_last = sorted(weights, key=lambda weight: weight.shape == ())
    dtypes = [weight.dtype.to_real() for weight in scalars_last]
    return [dtype for dtype in dtypes if dtype.is_floating_point]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
