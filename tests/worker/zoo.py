"""Small models in the shapes that people write, for use as `zoo.py:FUNCTION`."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

SIZE = {"vocab_size": 61, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = SIZE | {"head_dim": 8, "intermediate_size": 48, "num_key_value_heads": 2}


def _causal(model):
    tokens = torch.randint(61, (8, 6))
    return model, {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}


def llama(kv_heads: int = 2):
    import transformers as t

    return _causal(t.LlamaForCausalLM(t.LlamaConfig(**LLAMA | {"num_key_value_heads": kv_heads})))


def qwen():
    import transformers as t

    return _causal(t.Qwen3ForCausalLM(t.Qwen3Config(**LLAMA, tie_word_embeddings=True)))


def gpt2():
    import transformers as t

    return _causal(t.GPT2LMHeadModel(t.GPT2Config(**SIZE, n_positions=16)))


def lora():
    import peft

    model, inputs = llama()
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config), inputs


class _Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class _Route(nn.Linear):
    def forward(self, x):
        scores = super().forward(x)
        return scores, scores.argmax(-1, keepdim=True)


class Tangle(nn.Module):
    """A skip over stages, integers, a frozen start, in-place glue and a backward of its own."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.route, self.offset = _Route(6, 6), nn.Parameter(torch.randn(6))
        self.blocks = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))

    def forward(self, x, labels):
        skip = self.frozen(x)
        h, chosen = self.route(skip)
        h += self.offset
        for block in self.blocks:
            h = h + block(_Reverse.apply(h)).tanh()
        return F.cross_entropy(h + skip + h.gather(1, chosen) * h, labels)


def tangle():
    return Tangle(), (torch.randn(8, 6), torch.randint(6, (8,)))


class _Balanced(nn.Linear):
    def forward(self, x):
        self.penalty = (y := super().forward(x)).square().mean()
        return y.tanh()


class Hoarder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = _Balanced(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.second(self.first(x)).square().mean() + self.first.penalty


def hoarder():
    return Hoarder(), torch.randn(8, 4)


class _FixedHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_heads, self.scale = 4, nn.Parameter(torch.rand(4))
        self.q, self.k, self.v, self.o = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        q, k, v = (
            f(x).view(*x.shape[:2], self.n_heads, -1).transpose(1, 2)
            for f in (self.q, self.k, self.v)
        )
        mixed = F.scaled_dot_product_attention(q * (1 + self.scale), k, v)
        return self.o(mixed.transpose(1, 2).flatten(2))


def fixed_heads():
    model = nn.Sequential(_FixedHeads())
    model.tp_plan = {"0.[qkv]": "colwise", "0.o": "rowwise"}
    return model, torch.randn(4, 5, 16), lambda y: y.square().mean()


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 8)
        self.experts = nn.ModuleList(nn.Linear(8, 4) for _ in range(2))

    def forward(self, x, task):
        h, out = self.stem(x).tanh(), x.new_zeros(len(x), 4)
        for index, expert in enumerate(self.experts):
            if len(rows := (task == index).nonzero()[:, 0]):
                out = out.index_add(0, rows, expert(h[rows]).to(out.dtype))
        return (out - 1).square().mean()


def routed():
    return Routed(), (torch.randn(8, 8), torch.arange(8) // 4)


class Tagger(nn.Sequential):
    def __init__(self, reduction):
        super().__init__(nn.Embedding(40, 16), nn.Linear(16, 40))
        self.reduction = reduction

    def forward(self, ids, labels):
        logits = super().forward(ids).flatten(0, 1)
        return F.cross_entropy(logits, labels.flatten(), reduction=self.reduction)


def padded():
    ids, labels = torch.randint(40, (2, 8, 16))
    labels[4:, 2:] = -100
    return Tagger("mean"), (ids, labels)


def summed():
    return Tagger("sum"), tuple(torch.randint(40, (2, 8, 16)))


def from_dataset():
    data = TensorDataset(torch.arange(60.0).view(20, 3), torch.arange(20) % 2)
    return nn.Linear(3, 2), data, F.cross_entropy


def from_loader():
    model, data, _ = from_dataset()
    return model, DataLoader(data, batch_size=5), nn.CrossEntropyLoss()


class _Sign(torch.optim.SGD):
    def step(self):
        for weight in (p for group in self.param_groups for p in group["params"]):
            weight.grad = weight.grad.tanh()
        return super().step()


def squashing_sgd(model, rate=1e-6):
    return _Sign([p for p in model.parameters() if p.requires_grad], lr=rate)
