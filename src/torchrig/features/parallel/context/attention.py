"""`scaled_dot_product_attention` for tokens that are split over ranks."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torchrig.features.parallel.context.tokens import OwnTokens
from torchrig.features.parallel.exchange import all_to_all
from torchrig.features.parallel.graph import CannotSplit
from torchrig.features.parallel.traffic import Traffic
from torchrig.torch_internals import ring_attention

RING, ALL_TO_ALL = "ring", "all_to_all"
ATTENTION = "scaled_dot_product_attention"
_attend = F.scaled_dot_product_attention  # torch's own, which a split step replaces in F
_HEADS, _TOKENS = 1, 2  # the dimensions


def ring_traffic(keys_and_values: int, itemsize: int, ranks: int) -> tuple[Traffic, Traffic]:
    """Forward and backward, from the bytes of a rank's own keys and values.

    They pass round the ring in both, and their float32 gradients make one more hop to get home.
    """
    passed, gradients = (ranks - 1) * keys_and_values, ranks * keys_and_values * 4 // itemsize
    return {"all_to_all": (ranks - 1, passed)}, {"all_to_all": (2 * ranks - 1, passed + gradients)}


class SplitAttention:
    """Is given this rank's tokens, or with `splits_itself` the whole sequence."""

    def __init__(self, own: OwnTokens, method: str, *, splits_itself: bool = False) -> None:
        self.own, self.method, self.splits_itself = own, method, splits_itself
        self.gathers_keys = False  # since the ring cannot take some call
        self._repeats: dict[int, int] = {}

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
        if query.ndim == 3:  # one head
            mask = (
                attn_mask[:, None] if attn_mask is not None and attn_mask.ndim == 3 else attn_mask
            )
            heads = query[:, None], key[:, None], value[:, None]
            return self(*heads, mask, dropout_p, is_causal, scale=scale)[:, 0]
        if query.ndim != 4:
            raise CannotSplit(f"its queries have {query.ndim} dimensions, and not 3 or 4")
        if self.splits_itself:
            query, key, value = (self.own.split(each, _TOKENS) for each in (query, key, value))
        key, value = self._without_repeats(key, value)
        mask = None if attn_mask is None else self._whole_mask(attn_mask, key.shape[_TOKENS])
        attend = self._by_ring if self.method == RING else self._by_heads
        output = attend(query, key, value, mask, is_causal, scale)
        return self.own.gather(output, _TOKENS) if self.splits_itself else output

    def _by_ring(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: Any
    ) -> Tensor:
        own = self.own
        if mask is None and ring_attention.can_run(q, k, v, is_causal):
            output = ring_attention.attend(q, k, v, is_causal, scale, own.group)
            own.expected.add(*ring_traffic(k.nbytes + v.nbytes, k.itemsize, own.ranks), output)
            return output
        self.gathers_keys = True
        k, v = own.gather(k, _TOKENS), own.gather(v, _TOKENS)
        if is_causal:
            positions = own.positions(own.ranks * q.shape[_TOKENS], q.device)
            mask = positions[:, None] >= torch.arange(k.shape[_TOKENS], device=q.device)
        elif mask is not None and mask.shape[-2] > 1:
            mask = own.split(mask, mask.ndim - 2)
        k, v = (_repeated(each, q.shape[_HEADS]) for each in (k, v))
        return _attend(q, k, v, mask, scale=scale)

    def _by_heads(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: Any
    ) -> Tensor:
        """Each rank gets all the tokens of some heads, as in DeepSpeed-Ulysses."""
        ranks, heads = self.own.ranks, q.shape[_HEADS]
        if heads % ranks:
            raise CannotSplit(f"its {heads} heads do not divide by {ranks} ranks")
        k, v = (_repeated(each, math.lcm(each.shape[_HEADS], ranks)) for each in (k, v))
        q, k, v = (self._exchange(each, _HEADS, _TOKENS) for each in (q, k, v))
        if mask is not None and mask.ndim > 2 and mask.shape[-3] > 1:
            mask = mask.chunk(ranks, -3)[self.own.group.rank()]
        k, v = (_repeated(each, q.shape[_HEADS]) for each in (k, v))
        output = _attend(q, k, v, mask, is_causal=is_causal, scale=scale)
        return self._exchange(output, _TOKENS, _HEADS)

    def _exchange(self, tensor: Tensor, to_split: int, to_join: int) -> Tensor:
        arrived = all_to_all(torch.stack(tensor.chunk(self.own.ranks, to_split)), self.own.group)
        sent = {"all_to_all": (1, tensor.nbytes)}
        self.own.expected.add(sent, sent, arrived)
        return torch.cat(arrived.unbind(), to_join)

    def _whole_mask(self, mask: Tensor, own_keys: int) -> Tensor:
        if mask.shape[-1] != own_keys:
            return mask
        if mask.shape[-2] > 1:
            raise CannotSplit("a block builds its mask from the tokens that it is given")
        return self.own.gather(mask, mask.ndim - 1)

    def _without_repeats(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Many models repeat their grouped heads before this call. Copies need not be sent."""
        heads = key.shape[_HEADS]
        if heads not in self._repeats:
            self._repeats[heads] = max(
                count
                for count in range(1, heads + 1)
                if heads % count == 0 and (count == 1 or _repeats(key, value, count))
            )
        return key[:, :: self._repeats[heads]], value[:, :: self._repeats[heads]]


def _repeats(key: Tensor, value: Tensor, count: int) -> bool:
    return all(torch.equal(t, _repeated(t[:, ::count], t.shape[_HEADS])) for t in (key, value))


def _repeated(tensor: Tensor, heads: int) -> Tensor:
    count = heads // tensor.shape[_HEADS]
    return tensor if count == 1 else tensor.repeat_interleave(count, _HEADS)
