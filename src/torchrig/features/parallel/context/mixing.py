"""Finds a module that mixes tokens in another way than by attention."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.features.parallel.context.attention import ATTENTION
from torchrig.features.parallel.context.lengths import input_length
from torchrig.features.parallel.context.sequence import attention_length
from torchrig.features.parallel.graph import CannotSplit
from torchrig.models.patched_functions import PatchedFunctions
from torchrig.models.pytree import named_tensors
from torchrig.models.workload import Workload, in_any_layer
from torchrig.models.zero_weights import NEGLIGIBLE, perturbed_zeros, set_weights


def refuse_other_mixing(work: Workload, device: torch.device) -> None:
    """With attention replaced, one token's output must have no gradient to any other token.

    The innermost module that breaks this rule is named.
    """
    work = work.few_samples().copy(device)
    set_weights(work.module, perturbed_zeros(work.module, NEGLIGIBLE))
    for weight in work.module.parameters():
        weight.requires_grad_(weight.is_floating_point())
    in_attention = attention_length(work)
    tokens = in_attention or input_length(work)
    tried: set[tuple[str, type]] = set()

    def test(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        given, result = _sequence((args, kwargs), tokens), _sequence(output, tokens)
        kind = in_any_layer(name), type(module)
        if given is None or result is None or given is result or kind in tried:
            return
        tried.add(kind)
        if not any(_stays_in_place(given, result, tokens)):
            raise CannotSplit(
                f"{name or 'its own forward'} ({type(module).__name__}) mixes tokens in another "
                f"way than by {ATTENTION}"
            )

    with ExitStack() as stack:
        for name, module in work.module.named_modules():
            stack.enter_context(module.register_forward_hook(partial(test, name), with_kwargs=True))
        stack.enter_context(PatchedFunctions(work.module, {ATTENTION: _within_tokens}).active())
        work.forward()
    if not in_attention:
        raise CannotSplit(f"it never calls {ATTENTION}")


def _within_tokens(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
    output = query.mean(-1, keepdim=True).expand(*query.shape[:-1], value.shape[-1])
    if key.shape[-2] == query.shape[-2]:
        for each in (key, value):
            output = output + each.mean((-3, -1) if each.ndim > 3 else -1, keepdim=True)
    return output.contiguous()


def _sequence(value: Any, tokens: int) -> Tensor | None:
    tensors = named_tensors(value).values()
    return next((t for t in tensors if t.requires_grad and t.ndim > 2 and tokens in t.shape), None)


def _stays_in_place(given: Tensor, result: Tensor, tokens: int) -> Iterator[bool]:
    """An answer for each pair of dimensions that may be the tokens'."""
    token = min(tokens // 2 + 1, tokens - 1)  # inside a window of any size, and not at its start
    for dim in _dims_of(result, tokens):
        part = result.select(dim, token)
        (gradient,) = torch.autograd.grad(
            part, given, torch.randn_like(part), retain_graph=True, allow_unused=True
        )
        for source in _dims_of(given, tokens):
            at = torch.tensor([token], device=given.device)
            yield gradient is None or not gradient.index_fill(source, at, 0).any()


def _dims_of(tensor: Tensor, size: int) -> list[int]:
    return [dim for dim in range(tensor.ndim) if tensor.shape[dim] == size]
