"""Mixtures of experts, long-context models and fused layers as people write them."""

import torch
from torch import nn
from torch.nn import functional as F

SIZE = {"vocab_size": 61, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = SIZE | {"head_dim": 8, "intermediate_size": 48, "num_key_value_heads": 2}


def from_transformers(family: str = "Llama", padded: bool = False, layers: int = 2):
    import transformers as t

    sizes = {
        "Mixtral": LLAMA | {"num_local_experts": 4},
        "Qwen3Moe": LLAMA
        | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 8},
        "Mistral": LLAMA | {"sliding_window": 5},
        "Phi3": LLAMA | {"pad_token_id": 0},
        "GPT2": SIZE | {"n_positions": 16},
    }.get(family, LLAMA) | {"num_hidden_layers": layers, "initializer_range": 0.2}
    model = t.AutoModelForCausalLM.from_config(getattr(t, f"{family}Config")(**sizes))
    tokens, mask = torch.randint(61, (4, 16)), torch.ones(4, 16, dtype=torch.int64)
    labels = tokens.clone()
    labels[:, :9] = -100  # a prompt, so that one rank of two has no label in its contiguous half
    if padded:
        mask[0, 12:], labels[0, 12:] = 0, -100
    return model, {"input_ids": tokens, "attention_mask": mask, "labels": labels}


class Mixture(nn.Module):
    """Loops over the choices and the experts, and skips those with no token."""

    def __init__(self, favourites):
        super().__init__()
        self.gate = nn.Linear(8, 4)
        self.gate.bias.data[:favourites] += 100
        self.specialists = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8)) for _ in range(4)
        )

    def forward(self, x):
        scores, chosen = self.gate(x).topk(2)
        weights, out = scores.softmax(-1), torch.zeros_like(x)
        for slot in range(2):
            for index, expert in enumerate(self.specialists):
                if (taken := chosen[..., slot] == index).any():
                    out[taken] += weights[..., slot][taken, None] * expert(x[taken])
        return x + out


def listed(favourites: int = 0):
    model = nn.Sequential(nn.Linear(5, 8), Mixture(favourites), Mixture(0), nn.Linear(8, 3))
    return model, (torch.randn(8, 6, 5), torch.randn(8, 6, 3)), F.mse_loss


class _FirstTwo(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.tensor([50.0, 50.0, 0.0, 0.0], device=x.device)


def stacked_for_one_rank():
    from torchrig.models import language

    model = language.moe(layers=1, width=16, heads=2, experts=4, expert_ffn=8, vocab=20, tokens=4)
    model.blocks[0].mlp.router = _FirstTwo(16, 4)
    return model, (torch.randint(20, (4, 4)), torch.randint(20, (4, 4)))


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.heads = kind, 4
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.register_buffer("phases", torch.randn(64, 4))
        self.smooth = nn.Conv1d(16, 16, 3, padding=1) if kind == "convolution" else None

    def forward(self, x):
        batch, tokens, _ = x.shape
        q, k, v = (
            self.qkv(self.norm(x)).view(batch, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        )
        q, k = q * self.phases[:tokens], k * self.phases[:tokens]
        if self.kind == "window":
            mask = torch.ones(tokens, tokens, dtype=torch.bool, device=x.device).tril().triu(-3)
            mixed = F.scaled_dot_product_attention(q, k, v, mask)
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.smooth(x.mT).mT if self.smooth else x


class Decoder(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.words, self.places = nn.Embedding(30, 16), nn.Parameter(torch.randn(64, 16))
        self.blocks = nn.ModuleList([Block("plain"), Block(kind)])
        self.head = nn.Linear(16, 30)

    def forward(self, tokens):
        x = self.words(tokens) + self.places[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def decoder(kind: str = "plain"):
    """Its 16 tokens equal its width."""
    tokens = torch.randint(30, (2, 16))
    labels = tokens.masked_fill(torch.rand(2, 16) < torch.linspace(1, 0, 16), -100)

    def loss(logits, labels):
        if kind == "shifted":
            logits, labels = logits[:, :-1], labels[:, 1:]
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    return Decoder(kind), (tokens, labels), loss


def encoder():
    layer = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True)
    padding = torch.arange(8) >= torch.tensor([[8], [5]])
    inputs = {"src": torch.randn(2, 8, 16), "src_key_padding_mask": padding}
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), inputs


def vision():
    from timm.models.vision_transformer import VisionTransformer

    model = VisionTransformer(12, 4, num_classes=5, embed_dim=32, depth=2, num_heads=4)
    return model, (torch.randn(4, 3, 12, 12), torch.randint(5, (4,))), F.cross_entropy


class _FixedSizes(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.proj = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        q, k, v = self.qkv(x).split(8, -1)
        return self.proj(F.scaled_dot_product_attention(q, k, v))


def fixed_sizes():
    return nn.Sequential(_FixedSizes()), torch.randn(2, 4, 8)


class _WidthFromInput(nn.Module):
    """Attention in the styles of nanoGPT and its forks."""

    def __init__(self, style):
        super().__init__()
        self.style, self.n_head, self.n_embd = style, 6, 12
        self.norm, self.qkv, self.proj = nn.LayerNorm(12), nn.Linear(12, 36), nn.Linear(12, 12)

    def forward(self, x):
        inputs = x
        if self.style == "norm inside":
            x = self.norm(x)
        B, T, C = x.size() if self.style == "size" else x.shape
        q, k, v = (
            part.view(B, T, self.n_head, C // self.n_head).transpose(1, 2)
            for part in self.qkv(x).split(self.n_embd if self.style == "size" else C, dim=2)
        )
        weights = (q @ k.mT * (C // self.n_head) ** -0.5).softmax(-1)
        y = self.proj((weights @ v).transpose(1, 2).contiguous().view(B, T, C))
        return inputs + y if self.style == "norm inside" else y


def width_from_input():
    layers = [_WidthFromInput("size")]
    for style in ("shape", "norm inside"):
        layers = [nn.Sequential(*layers), type(style, (_WidthFromInput,), {})(style)]
    return nn.Sequential(*layers), torch.randn(2, 4, 12)
