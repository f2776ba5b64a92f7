"""Ports with other names, such as our llama and gpt against transformers'."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchrig
from torchrig.core.errors import RigError
from torchrig.models import language

SIZES = {"layers": 2, "width": 32, "heads": 4, "vocab": 48, "tokens": 12}
TOKENS = torch.randint(48, (2, 12), generator=torch.Generator().manual_seed(0))
LLAMA_NAMES = {
    "embedding": "model.embed_tokens",
    "blocks": "model.layers",
    "head": "lm_head",
    "attention": "self_attn",
    "query": "q_proj",
    "key": "k_proj",
    "value": "v_proj",
    "out": "o_proj",
    "gate": "gate_proj",
    "up": "up_proj",
    "down": "down_proj",
    "norm1": "input_layernorm",
    "norm2": "post_attention_layernorm",
    "norm": "model.norm",
}
GPT_NAMES = {
    "embedding": "transformer.wte",
    "positions": "transformer.wpe",
    "head": "lm_head",
    "blocks": "transformer.h",
    "attention": "attn",
    "out": "c_proj",
    "up": "c_fc",
    "down": "c_proj",
    "norm1": "ln_1",
    "norm2": "ln_2",
    "norm": "transformer.ln_f",
}


def renamed(model, names):
    weights = model.state_dict().items()
    return {".".join(names.get(word, word) for word in key.split(".")): t for key, t in weights}


def llamas():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    ours = language.llama(**SIZES, kv_heads=2, ffn=40)
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "vocab_size": 48}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    theirs = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, **heads, rms_norm_eps=1e-5)
    )
    theirs.load_state_dict(renamed(ours, LLAMA_NAMES))
    return theirs, ours


def gpts():
    """transformers' has dropout, one projection for q, k and v, and transposed weights."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    ours = language.gpt(**SIZES)
    config = transformers.GPT2Config(vocab_size=48, n_positions=12, n_embd=32, n_layer=2, n_head=4)
    theirs, state = transformers.GPT2LMHeadModel(config), renamed(ours, GPT_NAMES)
    for key in [key for key in state if "query" in key]:
        parts = [state.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        state[key.replace("query", "c_attn")] = torch.cat(parts)
    theirs.load_state_dict(
        {k: t.T if re.search(r"c_\w+.weight", k) else t for k, t in state.items()}
    )
    return theirs, ours


@pytest.mark.parametrize("dtype", [None, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("models", [llamas, gpts])
def test_a_healthy_port_is_quiet_and_complete(models, order, dtype):
    diagnosis = torchrig.compare(*models()[::order], TOKENS, dtype=dtype)
    assert diagnosis.ok and diagnosis.complete, str(diagnosis)
    assert sum(call.verdict == "sound" for call in diagnosis.calls) >= 20


def attending(change):
    def plant(block):
        attend = block.attention._attend
        block.attention._attend = lambda q, k, v, past: attend(*change(q, k, v), past)

    return plant


def interleaved(block):
    def turned(x):
        pairs = torch.cat([x[..., ::2], x[..., 1::2]], -1)
        return language._rotated(pairs, 0)

    block.attention.rotary = False
    attending(lambda q, k, v: (turned(q), turned(k), v))(block)


def exact_gelu(block):
    block.mlp.forward = lambda x: block.mlp.down(F.gelu(block.mlp.up(x)))


@pytest.mark.parametrize(
    ("models", "plant", "culprit"),
    [
        (llamas, interleaved, "attention"),
        (llamas, lambda block: setattr(block.norm2, "eps", 1e-6), "norm2"),
        (
            llamas,
            attending(lambda q, k, v: (q, k[:, [0, 2, 1, 3]], v[:, [0, 2, 1, 3]])),
            "attention",
        ),
        (gpts, attending(lambda q, k, v: (q / 2, k, v)), "attention"),
        (gpts, exact_gelu, "mlp"),
        (gpts, lambda block: setattr(block.norm1, "eps", 1e-6), "norm1"),
    ],
)
def test_a_fault_is_placed_in_its_module(models, plant, culprit):
    theirs, ours = models()
    plant(ours.blocks[1])
    diagnosis = torchrig.compare(theirs, ours, TOKENS)
    assert diagnosis.culprits == [f"blocks.1.{culprit}"], str(diagnosis)


def test_a_lost_tie_is_a_fault():
    theirs, ours = gpts()
    ours.head.weight = nn.Parameter(ours.embedding.weight.detach().clone())
    assert not torchrig.compare(theirs, ours, TOKENS).ok


class Outside(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
        self.squash = nn.Softsign()

    def forward(self, x):
        x = self.first(x)
        return self.squash(x + self.mlp(x))


class Inside(nn.Module):
    """Its feed-forward module adds the residual itself, through a module with no counterpart."""

    def __init__(self, other, act=torch.tanh, squash=F.softsign):
        super().__init__()
        self.stem, self.ffn, self.last = other.first, nn.Module(), nn.Module()
        self.ffn.up, self.ffn.down, self.ffn.act = other.mlp[0], other.mlp[2], nn.Module()
        self.ffn.act.inner = nn.Identity()
        self.ffn.act.forward = lambda x: act(self.ffn.act.inner(x))
        self.ffn.forward = lambda x: x + self.ffn.down(self.ffn.act(self.ffn.up(x)))
        self.last.inner, self.last.forward = nn.Identity(), lambda x: squash(self.last.inner(x))

    def forward(self, x):
        return self.last(self.ffn(self.stem(x)))


def test_models_that_divide_their_work_differently():
    torch.manual_seed(0)
    reference, x = Outside(), torch.randn(4, 8)
    diagnosis = torchrig.compare(reference, Inside(reference), x)
    assert diagnosis.ok and diagnosis.complete, str(diagnosis)
    wrong = Inside(reference, squash=torch.tanh)
    assert "" in torchrig.compare(reference, wrong, x).culprits
    assert torchrig.compare(reference, wrong, x, names={"squash": "last"}).culprits == ["last"]
    with pytest.raises(RigError, match="Did you mean 'squash'"):
        torchrig.compare(reference, wrong, x, names={"sqash": "last"})
    with pytest.raises(RigError, match="none of its weights' values"):
        torchrig.compare(reference, Inside(Outside()), x)


@pytest.mark.parametrize(
    ("momentum", "training", "culprits"),
    [(1 - 0.9, True, []), (0.9, True, ["norm"]), (None, True, ["norm"]), (0.9, False, [])],
)
def test_a_ports_batch_norm_has_the_references_momentum(momentum, training, culprits):
    original = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).train(training)
    port = nn.Sequential()
    port.linear = nn.Linear(8, 8)
    port.norm = nn.BatchNorm1d(8, momentum=momentum)
    port.linear.load_state_dict(original[0].state_dict())

    diagnosis = torchrig.compare(original, port.train(training), torch.randn(16, 8))
    assert diagnosis.culprits == culprits and diagnosis.complete, str(diagnosis)
