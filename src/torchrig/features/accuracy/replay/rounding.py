"""A dispatch mode that keeps a replay in float64, and can simulate rounding."""

import math
import random
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrig.models.tensor_values import is_sparse
from torchrig.torch_internals.dispatch import (
    OperatorMode,
    is_collective,
    map_leaves,
    named_arguments,
    operator_name,
    tensors_in,
    without_modes,
    written_arguments,
)
from torchrig.torch_internals.tensors import uncoalesced_values

WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_POOL = 262_147  # a prime, so that the pattern lines up with no axis

# These only move or select values, so they round nothing. Jitter in front of one would break
# ties, as in max pooling, and excuse errors that no real kernel makes.
_EXACT = frozenset(
    """abs amax amin argmax argmin cat clamp clamp_max clamp_min clone constant_pad_nd copy
    embedding empty empty_like empty_strided eq fill flip full full_like gather ge gt hardtanh
    hardtanh_backward index index_select le lift_fresh local_scalar_dense lt masked_fill max
    maximum min minimum ne neg new_empty new_empty_strided new_full new_zeros ones ones_like
    reflection_pad2d relu repeat roll scalar_tensor select_backward slice_backward sort stack
    threshold_backward to_copy topk tril triu unsafe_view where zero zeros zeros_like""".split()  # noqa: SIM905
)


@cache
def _pool() -> Tensor:
    """Noise from NumPy's legacy generator. It never changes, and saved references rely on that."""
    with without_modes():
        return torch.from_numpy(np.random.RandomState(0).uniform(-1, 1, 2 * _POOL))


def noise(shape: torch.Size, seed: int) -> Tensor:
    """Uniform noise in (-1, 1), sliced from a pool, since drawing it costs more than a replay."""
    start, count = random.Random(seed).randrange(_POOL), shape.numel()
    cycle = _pool()[start : start + _POOL]
    return (cycle if count <= _POOL else cycle.repeat(-(-count // _POOL)))[:count].view(shape)


class Float64Mode(OperatorMode):
    """Keeps a hard-coded `.float()` from taking the reference out of float64.

    With a `unit`, it also simulates rounding inside a module: it adds jitter of that relative size
    to the inputs and outputs of every operator. Trials 0 and 1 use opposite noise, as do 2 and 3,
    so that one trial of each pair pushes a value that is nearly 0 across 0.

    With float32 as `widest` it only adds jitter, for code that cannot run in float64.
    """

    def __init__(
        self,
        unit: float = 0.0,
        underflow: float = 0.0,
        trial: int = 0,
        widest: torch.dtype = torch.float64,
    ) -> None:
        self.unit, self.underflow, self.widest = unit, underflow, widest
        self._sign, self._seed = (-1) ** trial, 10**6 * (trial // 2)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.widest == torch.float64:
            args, kwargs = map_leaves(_widened, (args, kwargs))
        name = operator_name(func)
        if not self.unit or func.is_view or name in _EXACT or "max_pool" in name:
            return func(*args, **kwargs)
        # A collective writes into its arguments, which its schema does not declare, and may still
        # be doing so when it returns. Jitter would lose its result, or race with it.
        if is_collective(func):
            return func(*args, **kwargs)
        sizes = [_stored(t).numel() for t in tensors_in(args)]
        # A sum's error grows with the root of its length. Half kernels accumulate in float32.
        drift = max(1, math.sqrt(max(sizes, default=1)) / 256) if self.unit < 1e-4 else 1
        given = []
        for argument, arg in named_arguments(func, args, {}).items():
            written = argument in written_arguments(func) or "running_" in argument
            if not written and self._rounds(arg):
                arg = arg.clone()
                self._jitter(_stored(arg), self.unit * drift)
            given.append(arg)
        result = func(*given, **kwargs)
        if "sparse_co" not in name and "nested_" not in name:  # these share their inputs' memory
            for tensor in filter(self._rounds, tensors_in(result)):
                self._jitter(_stored(tensor), self.unit * drift)
        return result

    def jittered(self, tensor: Tensor) -> Tensor:
        """A copy of an input, with the noise of one rounding."""
        if self._rounds(tensor):
            self._jitter(tensor := tensor.clone(memory_format=torch.contiguous_format), self.unit)
        return tensor

    def _jitter(self, tensor: Tensor, unit: float) -> None:
        self._seed += 1
        size = (tensor.abs() * unit).clamp_(max=1e20)  # masks stay masks
        if self.underflow:
            size = torch.where(tensor != 0, size.clamp(min=self.underflow), size)
        tensor.addcmul_(size, noise(tensor.shape, self._seed), value=self._sign)

    def _rounds(self, value: Any) -> bool:
        """Whether to jitter `value`. Small integers, as in masks, are exact in every dtype."""
        if not isinstance(value, Tensor) or value.dtype.to_real() != self.widest:
            return False
        stored = _stored(value)
        if not stored.numel():
            return False
        first = stored[(0,) * stored.ndim]
        return bool(first.frac() != 0 or stored.frac().any() or stored.abs().max() > 256)


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return WIDER.get(value, value)
    if isinstance(value, Tensor) and value.dtype in WIDER:
        return value.to(WIDER[value.dtype])
    return value


def _stored(tensor: Tensor) -> Tensor:
    """A real, strided view of the memory that holds the tensor's numbers."""
    if tensor.is_sparse:
        tensor = uncoalesced_values(tensor)
    elif tensor.is_nested or is_sparse(tensor):
        tensor = tensor.values()
    if tensor.is_complex():
        return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    return tensor
