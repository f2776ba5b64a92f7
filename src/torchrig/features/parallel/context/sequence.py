"""Splits the tokens inside a model, whose own code stays as it is.

Every rank is given the whole inputs, so the code before the first block makes the right embeddings,
positions and masks. The tokens are split as they enter that block. `survey` watches an unsplit run
to plan this, and `SplitSequence` applies the plan.
"""

from collections.abc import Callable, Container, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchrig.features.parallel.context.attention import ATTENTION, SplitAttention
from torchrig.features.parallel.context.positions import (
    FindPositionLines,
    SourceLine,
    UseTruePositions,
)
from torchrig.features.parallel.context.tokens import OwnTokens
from torchrig.models.blocks import blocks_of
from torchrig.models.patched_functions import PatchedFunctions
from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.models.workload import Workload, wildcard_indices

# A plan's scope says how much of the model works on split tokens.
TO_THE_LOSS = "to the loss"  # everything from the first block on
BLOCKS = "blocks"  # the tokens are gathered after the last block
ATTENTION_ALONE = "attention"  # each call of attention splits and gathers the tokens

BlockKind = tuple[str, type]  # a block's name in any layer, and its class
TokenDims = Mapping[str, int]  # the dimension of the tokens in each of a block's arguments, by path
_torch_cross_entropy = F.cross_entropy  # a split step replaces this name in F


@dataclass(frozen=True)
class SequencePlan:
    """Where and how the tokens of one model are split."""

    method: str  # of attention: RING or ALL_TO_ALL
    scope: str  # TO_THE_LOSS, BLOCKS or ATTENTION_ALONE
    # The arguments that hold tokens, for each kind of block. The first is the block's hidden state.
    blocks: Mapping[BlockKind, TokenDims] = field(default_factory=dict)
    position_lines: frozenset[SourceLine] = frozenset()  # on which a block numbers its tokens


class _BlockCall(NamedTuple):
    block: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def attention_length(work: Workload) -> int:
    """Return the most queries in any call of attention, or 0 if the model makes no such call."""
    lengths = []
    with _watch_attention(work, lambda query, _: lengths.append(query.shape[-2])):
        work.forward()
    return max(lengths, default=0)


def survey(work: Workload, method: str) -> SequencePlan:
    """Run the model on the whole sequence, and return the plan with the widest scope."""
    names = {module: name for name, module in work.module.named_modules()}
    tokens = attention_length(work)
    calls, mask_storages = _record_block_calls(work)

    blocks: dict[BlockKind, TokenDims] = {}
    position_lines: set[SourceLine] = set()
    for block, args, kwargs in calls:
        token_dims = {}
        for path, tensor in named_tensors((args, kwargs)).items():
            if tensor.untyped_storage() in mask_storages:
                continue  # attention needs its mask whole
            dim = _token_dim(tensor, tokens, work.samples)
            if dim is not None:
                token_dims[path] = dim

        kind = (wildcard_indices(names[block]), type(block))
        if token_dims and kind not in blocks:
            blocks[kind] = token_dims
            with FindPositionLines(position_lines, tokens):  # adds to `position_lines`
                block(*args, **kwargs)

    scope = TO_THE_LOSS if blocks else ATTENTION_ALONE
    return SequencePlan(method, scope, blocks, frozenset(position_lines))


def narrower(plan: SequencePlan) -> SequencePlan:
    """Return the plan with the next smaller scope, for a model that `plan` gets wrong."""
    if plan.scope == TO_THE_LOSS:
        return replace(plan, scope=BLOCKS)
    return SequencePlan(plan.method, ATTENTION_ALONE)


def _record_block_calls(work: Workload) -> tuple[list[_BlockCall], set[torch.UntypedStorage]]:
    """Run the model, and return its blocks' calls and the storages of its attention masks.

    The calls go from the first block that attends to the last one that does.
    """
    calls: list[_BlockCall] = []
    attending: list[int] = []  # for each call of attention, the index of the latest block call
    mask_storages = set()

    def note_block(block: nn.Module, args: Any, kwargs: Any) -> None:
        calls.append(_BlockCall(block, args, kwargs))

    def note_attention(_: Tensor, mask: Tensor | None) -> None:
        attending.append(len(calls) - 1)
        if mask is not None:
            mask_storages.add(mask.untyped_storage())

    blocks = blocks_of(work) or [work.module]
    with _watch_attention(work, note_attention), ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(note_block, with_kwargs=True))
        work.forward()

    first = max(attending[0], 0)  # attention may run before any block
    return calls[first : attending[-1] + 1], mask_storages


def _watch_attention(
    work: Workload, on_call: Callable[[Tensor, Tensor | None], object]
) -> AbstractContextManager[None]:
    """Return a context in which `on_call` gets the query and mask of every call of attention."""
    attend = F.scaled_dot_product_attention

    def watched(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        mask = args[0] if args else kwargs.get("attn_mask")
        on_call(query, mask)
        return attend(query, key, value, *args, **kwargs)

    return PatchedFunctions(work.module, {ATTENTION: watched}).active()


def _token_dim(tensor: Tensor, tokens: int, samples: int | None) -> int | None:
    """Return the dimension of `tensor` that holds the tokens, if it has one.

    A width may equal the number of tokens, so dimension 1 is preferred where a batch precedes it.
    """
    dims = [dim for dim, size in enumerate(tensor.shape) if size == tokens]
    if not dims:
        return None
    starts_with_batch = len(tensor) in (1, samples)
    if 1 in dims and starts_with_batch:
        return 1
    return dims[0]


class SplitSequence:
    """Changes the blocks of `module` so that they run on this rank's tokens.

    The model's forward pass, loss and backward pass must run inside `functions.active()`, which
    replaces attention and the cross-entropy. A control, which is broken on purpose, can keep either
    function as it is by naming it in `unchanged`.
    """

    def __init__(
        self, module: nn.Module, plan: SequencePlan, own: OwnTokens, unchanged: Container[str] = ()
    ) -> None:
        self.plan = plan
        self.own_tokens = own
        self.tokens = 0  # in the whole sequence, as the first block last saw it
        self.attention = SplitAttention(
            own, plan.method, splits_itself=plan.scope == ATTENTION_ALONE
        )

        blocks: list[tuple[nn.Module, TokenDims]] = []
        for name, submodule in module.named_modules():
            kind = (wildcard_indices(name), type(submodule))
            if kind in plan.blocks:
                blocks.append((submodule, plan.blocks[kind]))
        for index, (block, token_dims) in enumerate(blocks):
            is_first = index == 0
            gathers = index == len(blocks) - 1 and plan.scope == BLOCKS
            block.forward = partial(self._run_block, block.forward, token_dims, is_first, gathers)

        stand_ins: dict[str, Callable[..., Tensor]] = {}
        if ATTENTION not in unchanged:
            stand_ins[ATTENTION] = self.attention
        if plan.scope == TO_THE_LOSS and "cross_entropy" not in unchanged:
            stand_ins["cross_entropy"] = self._cross_entropy
        self.functions = PatchedFunctions(module, stand_ins)

    def own_output(self, whole: Tensor, own: Tensor) -> Tensor:
        """Return the part of the unsplit model's output `whole` that should equal `own`."""
        is_split = whole.numel() == own.numel() * self.own_tokens.ranks
        if not is_split:
            return whole
        width = own.shape[-1] if own.ndim > 1 else 1
        by_token = whole.reshape(-1, self.tokens, width)
        return self.own_tokens.split(by_token, 1).reshape(own.shape)

    def _run_block(
        self,
        forward: Callable[..., Any],
        token_dims: TokenDims,
        is_first: bool,
        gathers: bool,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Split those of a block's arguments that are still whole, and run its `forward`.

        With `gathers`, the block's outputs are then gathered into the whole sequence.
        """
        hidden_path, hidden_dim = next(iter(token_dims.items()))
        hidden = named_tensors((args, kwargs))[hidden_path]
        if is_first:
            self.tokens = hidden.shape[hidden_dim]
        positions = self.own_tokens.positions(self.tokens, hidden.device)

        def split(path: str, tensor: Tensor) -> Tensor:
            is_whole = path in token_dims and tensor.shape[token_dims[path]] == self.tokens
            return self.own_tokens.split(tensor, token_dims[path]) if is_whole else tensor

        def gather(_: str, tensor: Tensor) -> Tensor:
            is_split = tensor.ndim > hidden_dim and tensor.shape[hidden_dim] == len(positions)
            return self.own_tokens.gather(tensor, hidden_dim) if is_split else tensor

        args, kwargs = map_tensors(split, (args, kwargs))
        lines = self.plan.position_lines
        with UseTruePositions(lines, positions) if lines else nullcontext():
            output = forward(*args, **kwargs)
        return map_tensors(gather, output) if gathers else output

    def _cross_entropy(
        self, input: Tensor, target: Tensor, *, reduction: str = "mean", **options: Any
    ) -> Tensor:
        """Stand in for `F.cross_entropy`, given this rank's logits and all the sequence's targets.

        The result is scaled so that its mean over the ranks is the unsplit model's loss.
        """
        local_target = self.own_tokens.split(target.reshape(-1, self.tokens), 1)
        if target.ndim == 1:
            local_target = local_target.flatten()
        local_sum = _torch_cross_entropy(input, local_target, reduction="sum", **options)
        scaled_sum = self.own_tokens.ranks * local_sum
        if reduction == "sum":
            return scaled_sum
        labelled_tokens = torch.ne(target, options.get("ignore_index", -100)).sum()
        return scaled_sum / labelled_tokens
