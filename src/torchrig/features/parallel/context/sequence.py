"""Splits the tokens inside a model, whose own code stays as it is.

Every rank is given the whole inputs, so the code before the first block makes the right embeddings,
positions and masks. The tokens are split as they enter that block.
"""

from collections.abc import Callable, Container, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchrig.features.parallel.context.attention import ATTENTION, SplitAttention
from torchrig.features.parallel.context.positions import Line, Positions
from torchrig.features.parallel.context.tokens import OwnTokens
from torchrig.models.blocks import blocks_of
from torchrig.models.patched_functions import PatchedFunctions
from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.models.workload import Workload, in_any_layer

# How much of a model works on split tokens, from the most to the least.
TO_THE_LOSS, BLOCKS, ATTENTION_ALONE = "to the loss", "blocks", "attention"
Kind = tuple[str, type]  # of a block: its name in any layer, and its class
_cross_entropy = F.cross_entropy  # torch's own, which a split step replaces in F


@dataclass(frozen=True)
class SequencePlan:
    method: str
    scope: str
    # For each kind of block, the dimension of the tokens in each argument. The first is its input.
    blocks: Mapping[Kind, Mapping[str, int]] = field(default_factory=dict)
    position_lines: frozenset[Line] = frozenset()


def attention_length(work: Workload) -> int:
    """The most queries in any call of attention, or 0 if it makes none."""
    lengths = [0]
    with _watching_attention(work, lambda query, _: lengths.append(query.shape[-2])):
        work.forward()
    return max(lengths)


def survey(work: Workload, method: str) -> SequencePlan:
    """Run the whole sequence, and give the widest plan."""
    names = {module: name for name, module in work.module.named_modules()}
    tokens, candidates = attention_length(work), blocks_of(work) or [work.module]
    calls: list[tuple[nn.Module, Any]] = []
    attending: list[int] = []  # the calls after whose start attention ran
    masks = set()

    def note(_: Tensor, mask: Tensor | None) -> None:
        attending.append(len(calls) - 1)
        masks.add(None if mask is None else mask.untyped_storage())

    with _watching_attention(work, note), ExitStack() as hooks:
        for block in candidates:
            hook = block.register_forward_pre_hook(
                lambda called, *given: calls.append((called, given)), with_kwargs=True
            )
            hooks.enter_context(hook)
        work.forward()
    blocks, lines = {}, set[Line]()
    for block, (args, kwargs) in calls[max(attending[0], 0) : attending[-1] + 1]:
        given = named_tensors((args, kwargs))
        dims = {
            path: dim
            for path, tensor in given.items()
            if tensor.untyped_storage() not in masks
            if (dim := _token_dim(tensor, tokens, work.samples)) is not None
        }
        if dims and (kind := (in_any_layer(names[block]), type(block))) not in blocks:
            blocks[kind] = dims
            with Positions(lines, tokens):
                block(*args, **kwargs)
    scope = TO_THE_LOSS if blocks else ATTENTION_ALONE
    return SequencePlan(method, scope, blocks, frozenset(lines))


def narrower(plan: SequencePlan) -> SequencePlan:
    if plan.scope == TO_THE_LOSS:
        return replace(plan, scope=BLOCKS)
    return SequencePlan(plan.method, ATTENTION_ALONE)


def _watching_attention(
    work: Workload, note: Callable[[Tensor, Tensor | None], object]
) -> AbstractContextManager[None]:
    attend = F.scaled_dot_product_attention

    def watched(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        note(query, next(iter(args), kwargs.get("attn_mask")))
        return attend(query, key, value, *args, **kwargs)

    return PatchedFunctions(work.module, {ATTENTION: watched}).active()


def _token_dim(tensor: Tensor, tokens: int, samples: int | None) -> int | None:
    """A width may equal the number of tokens, so the usual places come first."""
    dims = [dim for dim, size in enumerate(tensor.shape) if size == tokens]
    if 1 in dims and (len(dims) == 1 or len(tensor) in (1, samples)):
        return 1
    return next(iter(dims), None)


class SplitSequence:
    """Changes the blocks of `module`. Its forward, loss and backward must run in `functions`."""

    def __init__(
        self, module: nn.Module, plan: SequencePlan, own: OwnTokens, unchanged: Container[str] = ()
    ) -> None:
        """A control leaves some functions `unchanged`."""
        self.plan, self.own = plan, own
        self.tokens = 0  # in the whole sequence, as the first block last saw it
        self.attention = SplitAttention(
            own, plan.method, splits_itself=plan.scope == ATTENTION_ALONE
        )
        blocks = [
            (block, dims)
            for name, block in module.named_modules()
            if (dims := plan.blocks.get((in_any_layer(name), type(block))))
        ]
        for block, dims in blocks:
            is_first = block is blocks[0][0]
            gathers = block is blocks[-1][0] and plan.scope == BLOCKS
            block.forward = partial(self._run_block, block.forward, dims, is_first, gathers)
        stand_ins: dict[str, Callable[..., Tensor]] = {ATTENTION: self.attention}
        if plan.scope == TO_THE_LOSS:
            stand_ins["cross_entropy"] = self._cross_entropy
        stand_ins = {name: each for name, each in stand_ins.items() if name not in unchanged}
        self.functions = PatchedFunctions(module, stand_ins)

    def own_output(self, whole: Tensor, own: Tensor) -> Tensor:
        """What this rank's output `own` should be, given the unsplit model's."""
        if whole.numel() != own.numel() * self.own.ranks:
            return whole
        width = own.shape[-1] if own.ndim > 1 else 1
        return self.own.split(whole.reshape(-1, self.tokens, width), 1).reshape(own.shape)

    def _run_block(
        self,
        forward: Callable[..., Any],
        dims: Mapping[str, int],
        is_first: bool,
        gathers: bool,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        path, dim = next(iter(dims.items()))
        hidden = named_tensors((args, kwargs))[path]
        if is_first:
            self.tokens = hidden.shape[dim]
        positions = self.own.positions(self.tokens, hidden.device)

        def split(path: str, tensor: Tensor) -> Tensor:
            is_whole = path in dims and tensor.shape[dims[path]] == self.tokens
            return self.own.split(tensor, dims[path]) if is_whole else tensor

        def gather(_: str, tensor: Tensor) -> Tensor:
            is_split = tensor.shape[dim : dim + 1] == positions.shape
            return self.own.gather(tensor, dim) if is_split else tensor

        args, kwargs = map_tensors(split, (args, kwargs))
        lines = set(self.plan.position_lines)
        with Positions(lines, self.tokens, positions) if lines else nullcontext():
            output = forward(*args, **kwargs)
        return map_tensors(gather, output) if gathers else output

    def _cross_entropy(
        self, input: Tensor, target: Tensor, *, reduction: str = "mean", **options: Any
    ) -> Tensor:
        """This rank's logits against the whole targets. The mean over ranks is the whole loss."""
        own_target = self.own.split(target.reshape(-1, self.tokens), 1)
        own_target = own_target.flatten() if target.ndim == 1 else own_target
        total = self.own.ranks * _cross_entropy(input, own_target, reduction="sum", **options)
        if reduction == "sum":
            return total
        return total / torch.ne(target, options.get("ignore_index", -100)).sum()
