"""torch's ring attention, on the fused kernel of a CPU or a CUDA GPU.

Each rank holds the queries, keys and values of some tokens, as (batch, heads, tokens, width). The
keys and values pass from rank to rank, and each rank attends to one block of them at a time. The
blocks' outputs are merged by their log-sum-exps.

torch's public `context_parallel` takes only the GPU's kernels, so the ring itself is called here.
The tokens must be in torch's load-balanced order, in which each rank has one chunk from the first
half of the sequence and the mirrored chunk from the second half.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional as F

from torchrig.torch_internals.lookup import private

_TOKEN_DIM = 2
_NO_DROPOUT = 0.0
_LOGSUMEXP_ALIGNMENT = 32  # the memory-efficient kernel pads the tokens to a multiple of this


def _ring_internal(name: str) -> Any:
    module = "torch.distributed.tensor.experimental._context_parallel._attention"
    if torch.__version__ < "2.10":
        module = "torch.distributed.tensor.experimental._attention"
    return private(f"{module}.{name}", "Ring attention")


def _kernel(name: str) -> Any:
    return private(f"torch.ops.aten._scaled_dot_product_{name}", "Ring attention")


def can_run(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> bool:
    """Say whether one of the fused kernels takes these inputs."""
    width = query.shape[-1]
    if value.shape[-1] != width or len(key) != len(query):
        return False
    if is_causal and key.shape[_TOKEN_DIM] != query.shape[_TOKEN_DIM]:
        return False
    if query.is_cuda:
        return width % 8 == 0 and query.itemsize <= 4 and not torch.version.hip
    return query.is_cpu


def attend(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None, group: Any
) -> Tensor:
    """Attend over the tokens of all ranks in `group`. Keys and values may have fewer heads."""
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query = query.to(dtype)
        key = key.to(dtype)
        value = value.to(dtype)
    return _RingAttention.apply(query, key, value, is_causal, scale, group)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: Any, group: Any
    ) -> Tensor:
        run_ring = _ring_internal("_templated_ring_attention")
        with _ring_options(is_causal):
            out, logsumexp, *random_state = run_ring(
                group, _TOKEN_DIM, forward_block, q, k, v, is_causal, scale=scale
            )
        ctx.save_for_backward(q, k, v, out, logsumexp)
        ctx.random_state = random_state
        ctx.is_causal = is_causal
        ctx.scale = scale
        ctx.group = group
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        run_ring = _ring_internal("_templated_ring_attention_backward")
        run_block = partial(backward_block, scale=ctx.scale, state=ctx.random_state)
        with _ring_options(ctx.is_causal):
            q_gradient, k_gradient, v_gradient, *_ = run_ring(
                ctx.group,
                _TOKEN_DIM,
                run_block,
                gradient,
                "gradient",  # the keyword under which `run_block` takes it
                *ctx.saved_tensors,
                ctx.is_causal,
            )
        return q_gradient, k_gradient, v_gradient, None, None, None


def _ring_options(is_causal: bool) -> AbstractContextManager[Any]:
    options = {
        "enable_load_balance": is_causal,
        # This passes the blocks from rank to rank. By default torch all-gathers the keys and
        # values, and so holds them whole.
        "rotate_method": _ring_internal("_RotateMethod").ALL_TO_ALL,
        "convert_to_f32": True,
    }
    return patch.dict(vars(_ring_internal("_cp_options")), options)


def _has_flash(query: Tensor) -> bool:
    """Say whether the GPU's flash kernel takes `query`. If not, the memory-efficient one runs."""
    is_recent = torch.cuda.get_device_capability(query.device) >= (8, 0)
    return is_recent and query.itemsize == 2 and query.shape[-1] <= 128


def _repeat_heads(tensor: Tensor, query: Tensor) -> Tensor:
    """Repeat grouped keys or values, so that they have as many heads as `query`."""
    repeats = query.shape[1] // tensor.shape[1]
    return tensor if repeats == 1 else tensor.repeat_interleave(repeats, dim=1)


def _sum_repeated_heads(gradient: Tensor, heads: int) -> Tensor:
    """The backward of `_repeat_heads`."""
    return gradient.unflatten(1, (heads, -1)).sum(2)


def forward_block(
    query: Tensor, key: Tensor, value: Tensor, *, is_causal: bool, scale: float | None
) -> tuple[Tensor, ...]:
    """Attend to one block. Return the output, the scores' log-sum-exp, and any random state."""
    inputs = (query, _repeat_heads(key, query), _repeat_heads(value, query))
    if query.is_cpu:
        return _kernel("flash_attention_for_cpu")(*inputs, _NO_DROPOUT, is_causal, scale=scale)
    if _has_flash(query):
        results = _kernel("flash_attention")(*inputs, _NO_DROPOUT, is_causal, scale=scale)
        out, logsumexp = results[:2]
        random_state = results[6:8]  # results 2 to 5 are the sequences' offsets and lengths
        return out, logsumexp, *random_state

    bias = None
    computes_logsumexp = True
    out, padded_logsumexp, *random_state = _kernel("efficient_attention")(
        *inputs, bias, computes_logsumexp, _NO_DROPOUT, is_causal, scale=scale
    )
    return out, padded_logsumexp[..., : query.shape[_TOKEN_DIM]], *random_state


def backward_block(
    *,
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    is_causal: bool,
    scale: float | None,
    state: list[Tensor],
) -> tuple[Tensor, ...]:
    """Return one block's share of the gradients of the queries, the keys and the values."""
    inputs = (gradient, query, _repeat_heads(key, query), _repeat_heads(value, query))
    if query.is_cpu:
        kernel = _kernel("flash_attention_for_cpu_backward")
        gradients = kernel(*inputs, out, logsumexp, _NO_DROPOUT, is_causal, scale=scale)
    elif _has_flash(query):
        kernel = _kernel("flash_attention_backward")
        # The first two are the offsets of packed sequences, which these are not.
        lengths = (None, None, query.shape[_TOKEN_DIM], key.shape[_TOKEN_DIM])
        gradients = kernel(
            *inputs, out, logsumexp, *lengths, _NO_DROPOUT, is_causal, *state, scale=scale
        )
    else:
        kernel = _kernel("efficient_attention_backward")
        bias = None
        out = out.transpose(1, 2).contiguous().transpose(1, 2)  # the layout that the kernel reads
        padded = F.pad(logsumexp, (0, -logsumexp.shape[-1] % _LOGSUMEXP_ALIGNMENT))
        wanted = [True, True, True, False]  # every gradient but the bias's
        gradients = kernel(
            *inputs, bias, out, padded, *state, _NO_DROPOUT, wanted, is_causal, scale=scale
        )

    query_gradient, key_gradient, value_gradient = gradients[:3]
    kv_heads = key.shape[1]
    return (
        query_gradient,
        _sum_repeated_heads(key_gradient, kv_heads),
        _sum_repeated_heads(value_gradient, kv_heads),
    )
