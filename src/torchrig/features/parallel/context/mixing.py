"""Finds a module that mixes tokens in another way than by attention.

Context parallelism lets the ranks see each other's tokens only inside attention, so a convolution
or a recurrence over the tokens would give wrong results. To find one, attention is replaced by a
function that mixes nothing. One token's output must then have no gradient to any other token.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.features.parallel.context.attention import ATTENTION
from torchrig.features.parallel.context.lengths import input_length
from torchrig.features.parallel.context.sequence import BlockKind, attention_length
from torchrig.features.parallel.graph import CannotSplit
from torchrig.models.patched_functions import PatchedFunctions
from torchrig.models.pytree import named_tensors
from torchrig.models.workload import Workload, wildcard_indices
from torchrig.models.zero_weights import NEGLIGIBLE, set_weights, values_for_zeros


def refuse_other_mixing(work: Workload, device: torch.device) -> None:
    """Raise CannotSplit if the model mixes tokens outside attention, or has no attention.

    The error names the innermost module that mixes tokens, since that one returns first.
    """
    work = work.few_samples().copy(device)
    # A weight that is zero or frozen could hide a path between two tokens from the gradients.
    set_weights(work.module, values_for_zeros(work.module, NEGLIGIBLE))
    for weight in work.module.parameters():
        weight.requires_grad_(weight.is_floating_point())

    attended_tokens = attention_length(work)
    tokens = attended_tokens or input_length(work)
    tested_kinds: set[BlockKind] = set()

    def test_module(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """A forward hook that raises if the module mixes tokens. Equal layers are tested once."""
        sequence_in = _find_sequence((args, kwargs), tokens)
        sequence_out = _find_sequence(output, tokens)
        if sequence_in is None or sequence_out is None or sequence_in is sequence_out:
            return
        kind = (wildcard_indices(name), type(module))
        if kind in tested_kinds:
            return
        tested_kinds.add(kind)
        if not _keeps_tokens_apart(sequence_in, sequence_out, tokens):
            raise CannotSplit(
                f"{name or 'its own forward'} ({type(module).__name__}) mixes tokens in another "
                f"way than by {ATTENTION}"
            )

    with ExitStack() as stack:
        for name, module in work.module.named_modules():
            hook = module.register_forward_hook(partial(test_module, name), with_kwargs=True)
            stack.enter_context(hook)
        stand_in = PatchedFunctions(work.module, {ATTENTION: _attend_without_mixing})
        stack.enter_context(stand_in.active())
        work.forward()
    if not attended_tokens:
        raise CannotSplit(f"it never calls {ATTENTION}")


def _attend_without_mixing(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
    """Return a tensor like attention's output, in which each token depends on itself alone."""
    output = query.mean(-1, keepdim=True).expand(*query.shape[:-1], value.shape[-1])
    is_self_attention = key.shape[-2] == query.shape[-2]
    if is_self_attention:
        for tensor in (key, value):
            # These may have fewer heads than the queries, so their heads are averaged too.
            averaged_dims = (-3, -1) if tensor.ndim > 3 else -1
            output = output + tensor.mean(averaged_dims, keepdim=True)
    return output.contiguous()


def _find_sequence(value: Any, tokens: int) -> Tensor | None:
    """Return the first tensor in `value` that looks like the activations of a sequence."""
    for tensor in named_tensors(value).values():
        if tensor.requires_grad and tensor.ndim > 2 and tokens in tensor.shape:
            return tensor
    return None


def _keeps_tokens_apart(sequence_in: Tensor, sequence_out: Tensor, tokens: int) -> bool:
    """Whether one token of the output depends on no other token of the input.

    Any dimension of size `tokens` may be the one that holds the tokens. So it is enough that this
    is true for one such dimension of the output and one of the input.
    """
    # A token at the start of a causal window sees no other. So take one just past the middle.
    token = min(tokens // 2 + 1, tokens - 1)
    token_index = torch.tensor([token], device=sequence_in.device)
    for output_dim in _dims_of_size(sequence_out, tokens):
        token_output = sequence_out.select(output_dim, token)
        (gradient,) = torch.autograd.grad(
            token_output,
            sequence_in,
            torch.randn_like(token_output),
            retain_graph=True,
            allow_unused=True,
        )
        if gradient is None:
            return True
        for input_dim in _dims_of_size(sequence_in, tokens):
            gradient_to_others = gradient.index_fill(input_dim, token_index, 0)
            if not gradient_to_others.any():
                return True
    return False


def _dims_of_size(tensor: Tensor, size: int) -> list[int]:
    return [dim for dim in range(tensor.ndim) if tensor.shape[dim] == size]
