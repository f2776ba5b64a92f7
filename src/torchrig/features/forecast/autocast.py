"""Traces half precision as autocast runs it: a matmul casts its float32 operands down.

Otherwise one `.float()` in a model would make every later activation float32. Autocast also casts
some operators up to float32, but the CPU's list of those is not a GPU's, and the forecast's
constants are fitted to steps that cast none up. So autocast is on only for the operators below.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torchrig.torch_internals import autograd

_CAST_DOWN = {
    *("linear", "matmul", "rmatmul", "mm", "bmm", "addmm", "addbmm", "baddbmm", "prelu"),
    *("einsum", "tensordot", "linalg_multi_dot", "linalg_matmul", "linalg_vecdot"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("conv_tbc", "scaled_dot_product_attention", "multi_head_attention_forward"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu"),
    *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
}


@contextmanager
def in_forward(dtype: torch.dtype) -> Iterator[None]:
    """A context for the forward pass, in which matmuls run in `dtype`."""
    if dtype == torch.float32:
        yield
        return
    with torch.autocast("cpu", dtype, cache_enabled=False), _OnlyCastingDown():
        yield


def in_backward(dtype: torch.dtype) -> AbstractContextManager[None]:
    """Return a context for the backward pass.

    Activation checkpointing turns autocast on again there, and must recompute in the same dtypes.
    """
    if dtype == torch.float32:
        return nullcontext()
    return autograd.around_each_backward(lambda *_: _OnlyCastingDown())


class _OnlyCastingDown(TorchFunctionMode):
    """Turns autocast off around every function that is not in `_CAST_DOWN`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Both `mm.default` and `__matmul__` are reduced to their plain names.
        name = getattr(func, "__name__", "").partition(".")[0].strip("_")
        if name in _CAST_DOWN or not torch.is_autocast_enabled("cpu"):
            return func(*args, **(kwargs or {}))
        torch.set_autocast_enabled("cpu", False)
        try:
            return func(*args, **(kwargs or {}))
        finally:
            torch.set_autocast_enabled("cpu", True)
