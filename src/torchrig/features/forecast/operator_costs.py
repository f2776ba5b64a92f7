"""What an operator costs: its GEMMs, its attention, and the tensors that it really moves."""

from typing import Any

import torch
from torch import Tensor

from torchrig.core import flop_rules
from torchrig.core.flop_rules import Gemm
from torchrig.models.operator_flops import argument_shapes
from torchrig.torch_internals.dispatch import full_name


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_RECOMPUTED_SCORES = 1.25  # a fused backward has four matmuls, and computes the scores again
# The scalar that each of these losses returns keeps the storage of the whole unreduced loss alive.
# Fake tensors do not show that.
KEEP_UNREDUCED = ("mse_loss", "smooth_l1_loss", "soft_margin_loss", "binary_cross_entropy")
# These move no data.
FREE = _names(
    "empty empty_strided new_empty new_empty_strided unsafe_view local_scalar_dense"
    " lift_fresh lift_fresh_copy unsafe_split scalar_tensor"
)
# These read only the shape of their first argument, or only the rows of it that they return.
_SKIP_FIRST_INPUT = _names(
    "copy fill zero zeros_like ones_like full_like new_zeros new_ones new_full rand_like randn_like"
    " empty_like embedding index index_select gather nll_loss_forward"
)
# Beside those that torch tags as pointwise, these are bound by memory.
_STREAMING = _names(
    """alias_copy bincount repeat_interleave
    all amax amin any arange argmax argmin bernoulli cat clone constant_pad_nd cumsum flip full
    index_add index_copy index_put linalg_vector_norm masked_fill max mean min normal ones prod rand
    randn randint repeat roll scatter scatter_add sort stack sum to_copy topk tril triu uniform var
    var_mean zeros embedding_dense select slice floor_divide histc nonzero one_hot glu gelu silu
    hardswish hardsigmoid hardtanh leaky_relu elu softplus mish threshold log_sigmoid_forward
    native_dropout mse_loss nll_loss nll_loss2d nll_loss2d_forward"""
)
_STREAMING_FAMILIES = ("norm", "softmax", "pool", "upsample", "pad", "cross_entropy")


def has_rule(func: Any, name: str) -> bool:
    """Whether an operator's cost is known: it has a formula for its FLOPs, or only moves memory."""
    if func.namespace != "aten":
        return False
    if flop_rules.has_rule(full_name(func)) or torch.Tag.pointwise in func.tags:
        return True
    forward_name = name.removesuffix("_data").removesuffix("_backward")
    if forward_name in _STREAMING or forward_name in _SKIP_FIRST_INPUT:
        return True
    return any(family in name for family in _STREAMING_FAMILIES)


def inputs_read_in_full(name: str, inputs: list[Tensor]) -> list[Tensor]:
    return inputs[1:] if name in _SKIP_FIRST_INPUT else inputs


def gemms(func: Any, args: Any) -> list[Gemm]:
    return flop_rules.gemms(full_name(func), argument_shapes(args), args) or []


def attention_flops(func: Any, args: Any) -> tuple[int, float]:
    """Return attention's FLOPs as MFU counts them, and the multiple of those that its kernel does.

    A fused kernel skips the masked half of causal attention. Any other operator gives zeros.
    """
    name = full_name(func)
    if flop_rules.kind_of(name) != "attention":
        return 0, 0.0
    shapes = argument_shapes(args)
    counted = flop_rules.flops(name, shapes, args)
    if not counted:
        return 0, 0.0

    executed = flop_rules.flops(name, shapes, args, executed=True) or 0
    recomputation = _RECOMPUTED_SCORES if name.endswith("backward") else 1
    return counted, executed / counted * recomputation
