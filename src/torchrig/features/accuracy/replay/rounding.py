"""A dispatch mode that keeps a replay in float64, and can simulate rounding.

Rounding is simulated by *jitter*: noise of the size of one rounding, added around each operator. A
*trial* is one run with one pattern of that noise.
"""

import math
import random
import zlib
from dataclasses import dataclass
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
_POOL = 262_147  # the period of the noise: a prime, so that the pattern lines up with no axis
_HALF_UNIT = 1e-4  # a rounding to half precision is larger than this, and one to float32 smaller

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
    start = random.Random(seed).randrange(_POOL)
    values = _pool()[start : start + _POOL]
    count = shape.numel()
    if count > _POOL:
        values = values.repeat(math.ceil(count / _POOL))
    return values[:count].view(shape)


def named_noise(shape: torch.Size, name: str) -> Tensor:
    """Noise that depends only on `name`, so that both sides of a compare can make the same."""
    return noise(shape, zlib.crc32(name.encode()))


@dataclass(frozen=True)
class Jitter:
    """The noise that stands in for rounding in one trial.

    Trials 0 and 1 use opposite noise, as do 2 and 3, so that one trial of each pair pushes a value
    that is nearly 0 across 0.
    """

    unit: float  # its size, relative to the value
    underflow: float  # its least size, for a value that is not zero
    trial: int

    @property
    def sign(self) -> int:
        return (-1) ** self.trial

    @property
    def pair(self) -> int:
        """The number of the pair of trials, which share their noise but for its sign."""
        return self.trial // 2


class Float64Mode(OperatorMode):
    """Keeps a hard-coded `.float()` from taking the reference out of float64.

    With `jitter`, it also simulates rounding inside a module: it adds that noise to the inputs and
    outputs of every operator. With float32 as `widest` it only adds the jitter, for code that
    cannot run in float64.
    """

    def __init__(self, widest: torch.dtype = torch.float64, jitter: Jitter | None = None) -> None:
        self._widest = widest
        self._jitter = jitter
        self._seed = 10**6 * jitter.pair if jitter else 0

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._widest == torch.float64:
            args, kwargs = map_leaves(_widen, (args, kwargs))
        name = operator_name(func)
        if not self._jitter:
            return func(*args, **kwargs)
        rounds_nothing = func.is_view or name in _EXACT or "max_pool" in name
        if rounds_nothing:
            return func(*args, **kwargs)
        # A collective writes into its arguments, which its schema does not declare, and may still
        # be doing so when it returns. Jitter would lose its result, or race with it.
        if is_collective(func):
            return func(*args, **kwargs)

        # A sum's error grows with the root of its length, so large inputs get more jitter. That
        # does not hold in half precision, whose kernels accumulate in float32.
        growth = 1.0
        if self._jitter.unit < _HALF_UNIT:
            longest = max((_stored_values(t).numel() for t in tensors_in(args)), default=1)
            growth = max(1, math.sqrt(longest) / 256)

        # Inputs are jittered in copies. An argument that the operator writes to must stay itself.
        jittered_args = []
        for argument_name, value in named_arguments(func, args, {}).items():
            is_written = argument_name in written_arguments(func) or "running_" in argument_name
            if not is_written and self._needs_jitter(value):
                value = value.clone()
                self._add_jitter(_stored_values(value), growth)
            jittered_args.append(value)

        result = func(*jittered_args, **kwargs)
        shares_inputs_memory = "sparse_co" in name or "nested_" in name
        if not shares_inputs_memory:
            for tensor in tensors_in(result):
                if self._needs_jitter(tensor):
                    self._add_jitter(_stored_values(tensor), growth)
        return result

    def jittered(self, tensor: Tensor) -> Tensor:
        """A copy of an input with the noise of one rounding, or the input if there is no jitter."""
        if self._jitter and self._needs_jitter(tensor):
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            self._add_jitter(tensor)
        return tensor

    def _add_jitter(self, tensor: Tensor, growth: float = 1.0) -> None:
        jitter = self._jitter
        assert jitter is not None
        self._seed += 1
        size = (tensor.abs() * (jitter.unit * growth)).clamp_(max=1e20)  # masks stay masks
        size = torch.where(tensor != 0, size.clamp(min=jitter.underflow), size)
        tensor.addcmul_(size, noise(tensor.shape, self._seed), value=jitter.sign)

    def _needs_jitter(self, value: Any) -> bool:
        """Whether `value` is a tensor of the widest dtype that rounding could change.

        A tensor of small integers, as in a mask, is exact in every dtype.
        """
        if not isinstance(value, Tensor) or value.dtype.to_real() != self._widest:
            return False
        values = _stored_values(value)
        if not values.numel():
            return False
        # The first element usually has a fraction, which saves a pass over the rest.
        first = values[(0,) * values.ndim]
        return bool(first.frac() != 0 or values.frac().any() or values.abs().max() > 256)


def _widen(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return WIDER.get(value, value)
    if isinstance(value, Tensor) and value.dtype in WIDER:
        return value.to(WIDER[value.dtype])
    return value


def _stored_values(tensor: Tensor) -> Tensor:
    """A real, strided view of the memory that holds the tensor's numbers."""
    if tensor.is_sparse:
        tensor = uncoalesced_values(tensor)
    elif tensor.is_nested or is_sparse(tensor):
        tensor = tensor.values()
    if tensor.is_complex():
        return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    return tensor
