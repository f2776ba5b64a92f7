"""`scaled_dot_product_attention` for tokens that are split over ranks.

Every query must see every key, and there are two ways to arrange that. With `ring`, each rank keeps
its queries, and the keys and values pass from rank to rank. With `all_to_all`, as in
DeepSpeed-Ulysses, the ranks swap a split by tokens for a split by heads, attend as usual, and swap
back. Queries, keys and values have the shape (batch, heads, tokens, head width).
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from torchrig.features.parallel.context.tokens import OwnTokens
from torchrig.features.parallel.exchange import all_to_all
from torchrig.features.parallel.graph import CannotSplit
from torchrig.features.parallel.traffic import Traffic
from torchrig.torch_internals import ring_attention

RING = "ring"
ALL_TO_ALL = "all_to_all"
ATTENTION = "scaled_dot_product_attention"
_torch_attention = F.scaled_dot_product_attention  # a split step replaces this name in F
_HEAD_DIM = 1
_TOKEN_DIM = 2


def ring_traffic(key_value_bytes: int, itemsize: int, ranks: int) -> tuple[Traffic, Traffic]:
    """Return ring attention's traffic in forward and in backward.

    A rank's keys and values, of `key_value_bytes` together, visit every other rank in both passes.
    In backward their float32 gradients travel with them, and make one more hop to get home. Each
    hop is issued as an all-to-all.
    """
    hops = ranks - 1
    passed_bytes = hops * key_value_bytes
    gradient_hops = ranks
    gradient_bytes = gradient_hops * key_value_bytes * torch.float32.itemsize // itemsize

    forward = {"all_to_all": (hops, passed_bytes)}
    backward = {"all_to_all": (hops + gradient_hops, passed_bytes + gradient_bytes)}
    return forward, backward


class SplitAttention:
    """A stand-in for `scaled_dot_product_attention` that takes and returns this rank's tokens.

    `method` is RING or ALL_TO_ALL. With `splits_itself` it takes and returns the whole sequence,
    and splits only its own work. It applies no dropout.
    """

    def __init__(self, own_tokens: OwnTokens, method: str, *, splits_itself: bool = False) -> None:
        self.own_tokens = own_tokens
        self.method = method
        self.splits_itself = splits_itself
        self.gathers_keys = False  # becomes true at a call that the ring cannot take
        self._copies_by_head_count: dict[int, int] = {}

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if query.ndim == 3:  # a single head, which gets a dimension of its own
            if attn_mask is not None and attn_mask.ndim == 3:
                attn_mask = attn_mask.unsqueeze(_HEAD_DIM)
            query, key, value = (tensor.unsqueeze(_HEAD_DIM) for tensor in (query, key, value))
            output = self(query, key, value, attn_mask, dropout_p, is_causal, scale=scale)
            return output[:, 0]  # without the added dimension
        if query.ndim != 4:
            raise CannotSplit(f"its queries have {query.ndim} dimensions, and not 3 or 4")

        if self.splits_itself:
            query = self.own_tokens.split(query, _TOKEN_DIM)
            key = self.own_tokens.split(key, _TOKEN_DIM)
            value = self.own_tokens.split(value, _TOKEN_DIM)
        key, value = self._drop_repeated_heads(key, value)
        if attn_mask is not None:
            attn_mask = self._mask_over_all_keys(attn_mask, local_keys=key.shape[_TOKEN_DIM])

        attend = self._attend_by_ring if self.method == RING else self._attend_by_heads
        output = attend(query, key, value, attn_mask, is_causal, scale)
        return self.own_tokens.gather(output, _TOKEN_DIM) if self.splits_itself else output

    def _attend_by_ring(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        is_causal: bool,
        scale: float | None,
    ) -> Tensor:
        """Use torch's ring attention where it can run, and otherwise all-gather keys and values."""
        own_tokens = self.own_tokens
        if mask is None and ring_attention.can_run(query, key, value, is_causal):
            output = ring_attention.attend(query, key, value, is_causal, scale, own_tokens.group)
            key_value_bytes = key.nbytes + value.nbytes
            forward, backward = ring_traffic(key_value_bytes, key.itemsize, own_tokens.ranks)
            own_tokens.expected.add(forward, backward, output)
            return output

        self.gathers_keys = True
        key = own_tokens.gather(key, _TOKEN_DIM)
        value = own_tokens.gather(value, _TOKEN_DIM)

        if is_causal:
            # torch's causal mask would take this rank's queries for the start of the sequence.
            tokens = own_tokens.ranks * query.shape[_TOKEN_DIM]
            query_positions = own_tokens.positions(tokens, query.device)
            key_positions = torch.arange(key.shape[_TOKEN_DIM], device=query.device)
            mask = query_positions[:, None] >= key_positions
        elif mask is not None and mask.shape[-2] > 1:  # it has a row for each query
            mask = own_tokens.split(mask, mask.ndim - 2)

        key = _repeat_heads(key, query.shape[_HEAD_DIM])
        value = _repeat_heads(value, query.shape[_HEAD_DIM])
        return _torch_attention(query, key, value, mask, scale=scale)

    def _attend_by_heads(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        is_causal: bool,
        scale: float | None,
    ) -> Tensor:
        """Give each rank all the tokens of some heads, attend, and send the outputs back."""
        ranks = self.own_tokens.ranks
        heads = query.shape[_HEAD_DIM]
        if heads % ranks:
            raise CannotSplit(f"its {heads} heads do not divide by {ranks} ranks")

        # Grouped heads are repeated just enough to give every rank a whole number of them.
        key = _repeat_heads(key, math.lcm(key.shape[_HEAD_DIM], ranks))
        value = _repeat_heads(value, math.lcm(value.shape[_HEAD_DIM], ranks))
        query = self._exchange(query, split_dim=_HEAD_DIM, join_dim=_TOKEN_DIM)
        key = self._exchange(key, split_dim=_HEAD_DIM, join_dim=_TOKEN_DIM)
        value = self._exchange(value, split_dim=_HEAD_DIM, join_dim=_TOKEN_DIM)

        if mask is not None and mask.ndim > 2 and mask.shape[-3] > 1:  # it differs between heads
            mask = mask.chunk(ranks, -3)[self.own_tokens.group.rank()]
        key = _repeat_heads(key, query.shape[_HEAD_DIM])
        value = _repeat_heads(value, query.shape[_HEAD_DIM])
        output = _torch_attention(query, key, value, mask, is_causal=is_causal, scale=scale)
        return self._exchange(output, split_dim=_TOKEN_DIM, join_dim=_HEAD_DIM)

    def _exchange(self, tensor: Tensor, *, split_dim: int, join_dim: int) -> Tensor:
        """Send one chunk along `split_dim` to each rank, and join what arrives along `join_dim`."""
        chunks = torch.stack(tensor.chunk(self.own_tokens.ranks, split_dim))
        arrived = all_to_all(chunks, self.own_tokens.group)
        traffic = {"all_to_all": (1, tensor.nbytes)}
        self.own_tokens.expected.add(traffic, traffic, arrived)
        return torch.cat(arrived.unbind(), join_dim)

    def _mask_over_all_keys(self, mask: Tensor, local_keys: int) -> Tensor:
        """All-gather a mask, such as one for padding, that covers only this rank's keys."""
        covers_only_local_keys = mask.shape[-1] == local_keys  # a mask is (..., queries, keys)
        if not covers_only_local_keys:
            return mask
        has_row_for_each_query = mask.shape[-2] > 1
        if has_row_for_each_query:
            raise CannotSplit("a block builds its mask from the tokens that it is given")
        return self.own_tokens.gather(mask, mask.ndim - 1)

    def _drop_repeated_heads(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Keep one copy of each key and value head, so that the other copies are not sent.

        Many models repeat their grouped heads before they call attention.
        """
        heads = key.shape[_HEAD_DIM]
        if heads not in self._copies_by_head_count:
            self._copies_by_head_count[heads] = _count_head_copies(key, value)
        copies = self._copies_by_head_count[heads]
        return key[:, ::copies], value[:, ::copies]


def _count_head_copies(key: Tensor, value: Tensor) -> int:
    """Return how many times in a row each head occurs, in both the keys and the values."""
    heads = key.shape[_HEAD_DIM]
    for copies in range(heads, 1, -1):
        if heads % copies == 0 and _has_copies(key, copies) and _has_copies(value, copies):
            return copies
    return 1


def _has_copies(tensor: Tensor, copies: int) -> bool:
    return torch.equal(tensor, _repeat_heads(tensor[:, ::copies], tensor.shape[_HEAD_DIM]))


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    """Repeat each head of `tensor`, so that it has `heads` of them."""
    copies = heads // tensor.shape[_HEAD_DIM]
    return tensor if copies == 1 else tensor.repeat_interleave(copies, _HEAD_DIM)
