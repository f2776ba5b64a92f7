"""Runs a model on a CPU with stand-ins for a GPU's fused operators.

The stand-ins allocate what the GPU's operators would. Their values are wrong, and are never used.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchrig.models.patched_functions import PatchedFunctions

_ATTENTION = F.scaled_dot_product_attention  # torch's own, which `gpu_operators` replaces in F


@contextmanager
def training_mode(module: nn.Module) -> Iterator[None]:
    """A context with dropout on and the key-value cache off, as in transformers' Trainer."""
    with ExitStack() as stack:
        for submodule in module.modules():
            stack.enter_context(patch.object(submodule, "training", True))
            config = getattr(submodule, "config", None)
            if getattr(config, "use_cache", False):
                stack.enter_context(patch.object(config, "use_cache", False))
        yield


@contextmanager
def gpu_operators(module: nn.Module) -> Iterator[None]:
    """A context in which attention, RMSNorm and dropout use memory as a GPU's fused kernels do.

    On a CPU they decompose into operators that hold several times the memory.
    """
    stand_ins: dict[str, Callable[..., Tensor]] = {
        "scaled_dot_product_attention": _fused_attention,
        "rms_norm": _fused_rms_norm,
        "dropout": _fused_dropout,
    }
    with PatchedFunctions(module, stand_ins).active():
        yield


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Attention that stays on the CPU's fused kernel in the cases where a GPU's would.

    A GPU's kernel stores no dropout mask, and accepts values that are narrower than the queries.
    The CPU's kernel takes neither, so dropout is turned off and the values are padded.
    """
    width = value.shape[-1]
    if width >= query.shape[-1]:
        return _ATTENTION(query, key, value, attn_mask, 0.0, is_causal, **options)
    padded = F.pad(value, (0, query.shape[-1] - width))
    return _ATTENTION(query, key, padded, attn_mask, 0.0, is_causal, **options)[..., :width]


def _fused_rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """LayerNorm takes RMSNorm's place, since it reads and saves the same tensors."""
    return F.layer_norm(input, normalized_shape, weight)


def _fused_dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Dropout that saves a mask of one byte for each element, as a GPU's does."""
    if not training or p == 0:
        return input
    output, _ = torch.native_dropout(input, p, train=True)
    return output
