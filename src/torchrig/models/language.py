"""The architectures of GPT-2, Llama and Mixtral, as plain single-device code.

The host reads the keyword arguments of `gpt`, `llama` and `moe` from this file's source, to check a
config's `model_args` without importing torch. A seed must always give the same weights, so the
order in which layers are created matters.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchrig.core.errors import RigError
from torchrig.params import Size

HEAD_WIDTH = 64  # where `heads` is not given
# One layer's [keys, values], each of (batch, kv_heads, past tokens, head_width). The list is empty
# before the first token.
Cache = list[Tensor]


def gpt(
    *,
    layers: Size = 12,
    width: Size = 768,
    heads: Size | None = None,
    vocab: Size = 50257,
    tokens: Size = 1024,
    attention: Literal["fused", "unfused"] = "fused",
    dtype: Literal["float32", "bfloat16"] = "float32",
) -> "LanguageModel":
    """Learned positions, LayerNorm, biases, a GELU MLP of four times the width, and a tied head."""
    heads = heads or max(1, width // HEAD_WIDTH)
    make_attention = partial(
        SelfAttention, width, heads, kv_heads=heads, fused=attention == "fused", bias=True
    )
    make_norm = partial(nn.LayerNorm, width)
    blocks = [Block(make_attention(), GeluMlp(width), make_norm) for _ in range(layers)]
    positions = nn.Embedding(tokens, width)
    model = LanguageModel(vocab, width, tokens, blocks, make_norm(), positions, tied=True)
    return model.to(getattr(torch, dtype))


def llama(
    *,
    layers: Size = 12,
    width: Size = 768,
    heads: Size | None = None,
    kv_heads: Size | None = None,
    head_dim: Size | None = None,
    ffn: Size | None = None,
    vocab: Size = 32000,
    tokens: Size = 1024,
    tied: bool = False,
    attention: Literal["fused", "unfused"] = "fused",
    dtype: Literal["float32", "bfloat16"] = "float32",
) -> "LanguageModel":
    """Rotary positions, RMSNorm, no biases, grouped-query heads and a SwiGLU MLP."""
    ffn = ffn or _usual_ffn(width)
    make_attention = _rotary_attention(width, heads, kv_heads, head_dim, fused=attention == "fused")
    make_norm = partial(nn.RMSNorm, width, eps=1e-5)
    blocks = [Block(make_attention(), SwiGlu(width, ffn), make_norm) for _ in range(layers)]
    model = LanguageModel(vocab, width, tokens, blocks, make_norm(), positions=None, tied=tied)
    return model.to(getattr(torch, dtype))


def moe(
    *,
    layers: Size = 12,
    width: Size = 768,
    heads: Size | None = None,
    kv_heads: Size | None = None,
    head_dim: Size | None = None,
    ffn: Size | None = None,
    experts: Size = 8,
    top_k: Size = 2,
    expert_ffn: Size | None = None,
    vocab: Size = 32000,
    tokens: Size = 1024,
    tied: bool = False,
    attention: Literal["fused", "unfused"] = "fused",
    dtype: Literal["float32", "bfloat16"] = "float32",
) -> "LanguageModel":
    """`llama`, in which each token takes `top_k` of `experts` MLPs. No token is dropped."""
    expert_ffn = expert_ffn or ffn or _usual_ffn(width)
    make_attention = _rotary_attention(width, heads, kv_heads, head_dim, fused=attention == "fused")
    make_mixture = partial(Mixture, width, expert_ffn, experts, top_k)
    make_norm = partial(nn.RMSNorm, width, eps=1e-5)
    blocks = [Block(make_attention(), make_mixture(), make_norm) for _ in range(layers)]
    model = LanguageModel(vocab, width, tokens, blocks, make_norm(), positions=None, tied=tied)
    return model.to(getattr(torch, dtype))


def _usual_ffn(width: int) -> int:
    """Llama's hidden width: 8/3 of the model's width, rounded up to a multiple of 256."""
    return 256 * math.ceil(8 * width / 3 / 256)


def _rotary_attention(
    width: int, heads: int | None, kv_heads: int | None, head_dim: int | None, *, fused: bool
) -> Callable[[], nn.Module]:
    """Return a function that makes one layer's attention."""
    heads = heads or max(1, width // (head_dim or HEAD_WIDTH))
    kv_heads = kv_heads or heads
    return partial(SelfAttention, width, heads, kv_heads, fused, rotary=True, head_dim=head_dim)


class SelfAttention(nn.Module):
    """Causal self-attention over (batch, tokens, width), with grouped-query heads.

    `forward` takes the number of heads from the projections' outputs, so it also works when tensor
    parallelism leaves it only some of the heads.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int,
        fused: bool,
        *,
        bias: bool = False,
        rotary: bool = False,
        head_dim: int | None = None,
    ) -> None:
        super().__init__()
        self.head_width = head_dim or width // heads
        self.fused = fused
        self.rotary = rotary

        has_whole_heads = bool(head_dim) or width % heads == 0
        has_equal_groups = heads % kv_heads == 0
        can_rotate = not rotary or self.head_width % 2 == 0
        if not (has_whole_heads and has_equal_groups and can_rotate):
            raise RigError(
                f"A width of {width} does not divide into {heads} heads in {kv_heads} equal groups"
                + (", each head of an even width." if rotary else ".")
            )

        self.query = nn.Linear(width, heads * self.head_width, bias)
        self.key = nn.Linear(width, kv_heads * self.head_width, bias)
        self.value = nn.Linear(width, kv_heads * self.head_width, bias)
        self.out = nn.Linear(heads * self.head_width, width, bias)

    def forward(self, x: Tensor, cache: Cache | None = None) -> Tensor:
        q = self._split_heads(self.query(x))
        k = self._split_heads(self.key(x))
        v = self._split_heads(self.value(x))
        past = _cached_tokens(cache)
        if self.rotary:
            q = _rotated(q, past)
            k = _rotated(k, past)

        if cache:
            past_keys, past_values = cache
            k = torch.cat([past_keys, k], dim=2)
            v = torch.cat([past_values, v], dim=2)
        if cache is not None:  # an empty cache is filled too
            cache[:] = [k, v]

        queries_per_key = q.shape[1] // k.shape[1]
        if queries_per_key > 1:
            k = k.repeat_interleave(queries_per_key, dim=1)
            v = v.repeat_interleave(queries_per_key, dim=1)
        attended = self._attend(q, k, v, past)
        return self.out(attended.transpose(1, 2).flatten(2))

    def _split_heads(self, x: Tensor) -> Tensor:
        """Turn (batch, tokens, heads * head_width) into (batch, heads, tokens, head_width)."""
        return x.unflatten(-1, (-1, self.head_width)).transpose(1, 2)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, past: int) -> Tensor:
        # The fused kernel's causal mask assumes no past tokens. A single new token needs no mask.
        if self.fused and (past == 0 or q.shape[2] == 1):
            return F.scaled_dot_product_attention(q, k, v, is_causal=past == 0)
        scores = q @ k.transpose(2, 3) / math.sqrt(self.head_width)
        future = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu(past + 1)
        return scores.masked_fill(future, -math.inf).softmax(-1).to(v.dtype) @ v


def _cached_tokens(cache: Cache | None) -> int:
    return cache[0].shape[2] if cache else 0


def _rotated(x: Tensor, start: int) -> Tensor:
    """Apply rotary positions to (batch, heads, tokens, head_width), counting from `start`.

    The angles are never computed in half precision, which cannot tell late positions apart.
    """
    pairs = x.shape[-1] // 2
    angle_dtype = torch.promote_types(x.dtype, torch.float32)
    positions = torch.arange(start, start + x.shape[2], device=x.device, dtype=angle_dtype)[:, None]
    frequencies = 10000 ** (-torch.arange(pairs, device=x.device, dtype=angle_dtype) / pairs)
    angles = positions * frequencies  # (tokens, pairs)
    cos = angles.cos().to(x.dtype)
    sin = angles.sin().to(x.dtype)

    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class GeluMlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x), approximate="tanh"))


class SwiGlu(nn.Module):
    def __init__(self, width: int, ffn: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, ffn, bias=False)
        self.up = nn.Linear(width, ffn, bias=False)
        self.down = nn.Linear(ffn, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Mixture(nn.Module):
    """A mixture of experts, whose router sends each token to its `top_k` best experts."""

    def __init__(self, width: int, ffn: int, experts: int, top_k: int) -> None:
        super().__init__()
        if top_k > experts:
            raise RigError(f"`top_k` is {top_k}, and there are only {experts} experts.")
        self.top_k = top_k
        self.router = nn.Linear(width, experts, bias=False)
        self.experts = Experts(width, ffn, experts)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)  # one for each token
        scores, choices = self.router(rows).topk(self.top_k)
        return self.experts(rows, choices, scores.softmax(-1)).view_as(x)


class Experts(nn.Module):
    """SwiGLU MLPs whose weights are stacked, as those of transformers' mixtures are."""

    def __init__(self, width: int, ffn: int, experts: int) -> None:
        super().__init__()
        self.gate_up = nn.Parameter(torch.empty(experts, 2 * ffn, width))
        self.down = nn.Parameter(torch.empty(experts, width, ffn))

    def forward(self, rows: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """Return each token's weighted sum of its chosen experts' outputs.

        `rows` and the result are (tokens, width). `choices` and `weights` are (tokens, top_k).
        """
        # Sort the tokens * top_k choices by expert, so that each expert's rows lie together.
        order = choices.flatten().argsort(stable=True)
        counts = torch.bincount(choices.flatten(), minlength=len(self.down)).tolist()
        top_k = choices.shape[1]
        rows_by_expert = rows[order // top_k].split(counts)

        outputs = []
        for expert_rows, gate_up, down in zip(rows_by_expert, self.gate_up, self.down, strict=True):
            gate, up = F.linear(expert_rows, gate_up).chunk(2, -1)
            outputs.append(F.linear(F.silu(gate) * up, down))

        # Undo the sort, which gives (tokens, top_k, width).
        by_token = torch.cat(outputs)[order.argsort()].unflatten(0, choices.shape)
        return (by_token * weights[..., None]).sum(1)


class Block(nn.Module):
    def __init__(
        self, attention: nn.Module, mlp: nn.Module, make_norm: Callable[[], nn.Module]
    ) -> None:
        super().__init__()
        self.norm1 = make_norm()
        self.attention = attention
        self.norm2 = make_norm()
        self.mlp = mlp

    def forward(self, x: Tensor, cache: Cache | None = None) -> Tensor:
        x = x + self.attention(self.norm1(x), cache)
        return x + self.mlp(self.norm2(x))


class LanguageModel(nn.Module):
    """A decoder that returns the loss if it is given labels, and otherwise the logits.

    `past_key_values`, `use_cache` and `logits_to_keep` work as they do in transformers, so that one
    decoding loop serves both kinds of model.
    """

    def __init__(
        self,
        vocab: int,
        width: int,
        tokens: int,
        blocks: list[Block],
        norm: nn.Module,
        positions: nn.Embedding | None,
        *,
        tied: bool,
    ) -> None:
        super().__init__()
        self.vocab = vocab
        self.tokens = tokens
        self.embedding = nn.Embedding(vocab, width)
        self.positions = positions
        self.blocks = nn.ModuleList(blocks)
        self.norm = norm
        self.head = nn.Linear(width, vocab, bias=False)
        if tied:
            self.head.weight = self.embedding.weight
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)

    @property
    def tp_plan(self) -> dict[str, str]:
        """How tensor parallelism splits each linear layer, in the form that transformers uses."""
        plan = {}
        for name, module in self.blocks.named_modules():
            if isinstance(module, nn.Linear) and not name.endswith("router"):
                is_output = name.endswith(("attention.out", "mlp.down"))
                plan[f"blocks.{name}"] = "rowwise" if is_output else "colwise"
        return plan

    def forward(
        self,
        tokens: Tensor,
        labels: Tensor | None = None,
        *,
        past_key_values: list[Cache] | None = None,
        use_cache: bool = False,
        logits_to_keep: int = 0,
    ) -> Any:
        caches: list[Any] = past_key_values or [[] if use_cache else None for _ in self.blocks]
        x = self.embedding(tokens)
        if self.positions is not None:
            start = _cached_tokens(caches[0])
            x = x + self.positions(torch.arange(start, start + x.shape[1], device=x.device))
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, cache)

        if logits_to_keep:
            x = x[:, -logits_to_keep:]
        logits = self.head(self.norm(x))
        if labels is not None:
            return F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"logits": logits, "past_key_values": caches} if use_cache else logits
