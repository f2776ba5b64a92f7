"""The model's FLOPs, those executed, and what is left uncounted, each against a formula."""

import time
from functools import partial

import pytest
import torch
from jobs import rows, run_ok, value
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import register_flop_formula

import torchrig
from torchrig.features.profiler import profiler
from torchrig.features.profiler.uncounted import uncounted_shares
from torchrig.models.flop_counter import count, count_flops

CPU = torch.device("cpu")
ROWS, WIDTH = 12, 16
GEMM = 2 * ROWS * WIDTH * WIDTH  # square weights, so that sizes alone tell nothing apart


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def counted(forward):
    x, w = leaves((ROWS, WIDTH), (WIDTH, WIDTH))
    found = count(lambda: forward(x, w).sum().backward())
    return found.model / GEMM, found.executed / GEMM


def layer(x, w):
    return (x @ w).sin()


class Recomputing(torch.autograd.Function):
    """`layer`, which keeps only its inputs."""

    @staticmethod
    def forward(ctx, x, w, how):
        ctx.save_for_backward(x, w)
        ctx.how = how
        return layer(x, w)

    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        if ctx.how == "autograd":
            with torch.enable_grad():
                x, w = (each.detach().requires_grad_() for each in (x, w))
                return *torch.autograd.grad(layer(x, w), (x, w), gradient), None
        again = torch.empty_like(gradient)
        if ctx.how == "rows":
            for part in (slice(0, 5), slice(5, None)):
                again[part] = x[part] @ w
        else:
            again = torch.cat([x @ columns for columns in w.chunk(4, 1)], 1)
        inner = gradient * again.cos()
        return inner @ w.T, x.T @ inner, None


class FusedLoss(torch.autograd.Function):
    """Half the sum of squares. It scales by its incoming gradient last."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return (x @ w).square().sum() / 2

    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        y = x @ w
        return (y @ w.T) * gradient, (x.T @ y) * gradient


class Opaque(torch.autograd.Function):
    """The identity, by a kernel that torch does not see."""

    @staticmethod
    def forward(ctx, x, flops=None, seconds=0):
        ctx.flops, ctx.seconds = flops, seconds
        return Opaque.kernel(ctx, x)

    @staticmethod
    def backward(ctx, gradient):
        return Opaque.kernel(ctx, gradient), None, None

    @staticmethod
    def kernel(ctx, x):
        out = torch.empty(x.shape)
        out.numpy()[:] = x.detach().numpy()
        time.sleep(ctx.seconds)
        if ctx.flops is not None:
            torchrig.add_flops(ctx.flops)
        return out


class OpaqueThenMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        ctx.flops, ctx.seconds = None, 0
        return x @ w

    @staticmethod
    def backward(ctx, gradient):
        (x, w), copy = ctx.saved_tensors, Opaque.kernel(ctx, gradient)
        return copy @ w.T, x.T @ copy


def twice(x, w):
    return layer(layer(x, w), w)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("block", "model", "again"),
    [
        (twice, 6, 2),
        (lambda x, w: layer(Opaque.apply(layer(x, w)), w), 6, 2),
        (lambda x, w: layer(Opaque.apply(x, GEMM, 0), w), 5, 2),
        (lambda x, w: layer(Recomputing.apply(x, w, "rows"), w), 6, 3),
        (lambda x, w: layer(x + torch.no_grad()(layer)(x, w), w), 4, 2),
        (lambda x, w: layer(checkpoint(layer, x, w, use_reentrant=False), w), 6, 3),
    ],
    ids=["plain", "opaque kernel", "stated count", "custom backward", "frozen part", "nested"],
)
def test_checkpointing_adds_only_to_the_executed_flops(block, model, again, reentrant):
    assert counted(block)[0] == model
    assert counted(partial(checkpoint, block, use_reentrant=reentrant)) == (model, model + again)


@pytest.mark.parametrize("how", ["autograd", "rows", "columns"])
def test_a_custom_backward_that_recomputes_is_seen(how):
    assert counted(lambda x, w: layer(Recomputing.apply(x, w, how), w)) == (6, 7)


def test_the_gradients_of_a_hand_written_backward_are_real_work():
    assert counted(lambda x, w: FusedLoss.apply(layer(x, w), w)) == (6, 7)
    assert counted(lambda x, w: layer(OpaqueThenMatmul.apply(x, w), w)) == (6, 6)


def test_a_gradient_penalty_and_gradients_taken_in_forward_are_real_work():
    def penalty(x, w):
        y = layer(x, w)
        return torch.autograd.grad(y, x, torch.randn_like(y), create_graph=True)[0].square()

    assert counted(penalty) == (6, 6)  # forward, the input's gradient, and two for each of those
    x, w = torch.randn(ROWS, WIDTH), torch.randn(WIDTH, WIDTH)
    found = count(lambda: torch.func.grad(lambda w: twice(x, w).sum())(w))
    assert found.model == found.executed == 5 * GEMM


@pytest.mark.slow
def test_transformers_gradient_checkpointing_leaves_the_models_flops_alone():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, num_hidden_layers=2, use_cache=False, **sizes)
    model, tokens = transformers.LlamaForCausalLM(config).train(), torch.randint(16, (2, 8))
    plain = count(lambda: model(tokens, labels=tokens).loss.backward())
    model.gradient_checkpointing_enable()
    found = count(lambda: model(tokens, labels=tokens).loss.backward())
    assert plain.executed == plain.model == found.model < found.executed / 1.2
    assert not plain.operators_without_rule


def sparse(layout):
    return torch.eye(6, 5).to_sparse(layout=layout)  # five values


def nested(layout):
    parts = [torch.randn(2, 5), torch.randn(4, 5)]
    return torch.nested.nested_tensor(parts, layout=layout, requires_grad=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("call", "multiply_adds"),
    [
        (lambda: nn.Bilinear(3, 5, 7)(*leaves((2, 3), (2, 5))), 2 * 3 * 5 * 7),
        (lambda: nn.Bilinear(3, 5, 7)(*leaves((2, 3), (2, 5))).sum().backward(), 4 * 210),
        (lambda: torch.dot(*leaves(5, 5)), 5),
        (lambda: torch.addr(*leaves((3, 5), 3, 5)), 15),
        (lambda: torch.cdist(*leaves((2, 3, 5), (2, 4, 5)), p=1).sum().backward(), 3 * 120),
        (lambda: torch.cdist(*leaves((30, 5), (40, 5))).sum().backward(), 3 * 6000),
        (lambda: torch.pdist(*leaves((4, 5))), 6 * 5),
        (lambda: torch.conv_tbc(*leaves((9, 2, 3), (4, 3, 5), 5)).sum().backward(), 3 * 12 * 60),
        (lambda: torch.sparse.mm(sparse(torch.sparse_coo), torch.ones(5, 7)), 5 * 7),
        (lambda: sparse(torch.sparse_csr) @ torch.ones(5, 7), 5 * 7),
        (lambda: torch.sparse.mm(sparse(torch.sparse_coo), *leaves((5, 7))).sum().backward(), 70),
        (lambda: nn.Linear(5, 7)(nested(torch.jagged)).values().sum().backward(), 3 * 6 * 35),
        (lambda: nn.Linear(5, 7)(nested(torch.strided)).to_padded_tensor(0).sum().backward(), 630),
        (lambda: (x := nested(torch.strided)) @ x.transpose(1, 2), (4 + 16) * 5),
        (lambda: torch.inference_mode()(F.linear)(torch.ones(2, 3), torch.ones(5, 3)), 30),
    ],
)
def test_operators_that_do_a_matmuls_work_count_it(call, multiply_adds):
    found = count(call)
    assert (found.model, found.operators_without_rule) == (2 * multiply_adds, set())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_flex_attention_and_the_branch_of_a_cond_count():
    from torch.nn.attention.flex_attention import flex_attention

    q, x = torch.randn(2, 3, 8, 16), torch.ones(4, 4)
    assert count_flops(lambda: flex_attention(q, q, q)) == 4 * 2 * 3 * 8 * 8 * 16
    branches = (lambda x: x @ x, lambda x: x + 1)
    assert count_flops(lambda: torch.cond(x.sum() > 0, *branches, (x,))) == 2 * 4**3


def test_the_profiler_counts_a_bilinear_layer_as_the_counter_does(tmp_path):
    module, inputs = nn.Bilinear(3, 5, 7), leaves((2, 3), (2, 5))
    found = profiler.trace(lambda: module(*inputs).sum().backward(), CPU, tmp_path / "t.json.gz", 1)
    assert profiler.Events(found, CPU, 1).work()["matmul"][0][0] == 2 * 4 * 210


def slow_operator(name, body=lambda: None):
    @torch.library.custom_op(f"flop_tests::{name}", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        time.sleep(0.02)
        body()
        return x.clone()

    return operator


def named(step):
    return set(uncounted_shares(step, 0.05, count(step), CPU))


def test_a_slow_kernel_is_named_until_its_count_is_given():
    (x,) = leaves(4)
    unknown, registered = slow_operator("unknown"), slow_operator("registered")
    stated = slow_operator("stated", lambda: torchrig.add_flops(5))
    register_flop_formula(torch.ops.flop_tests.registered)(lambda shape, **_: 7 * shape[0])
    assert named(lambda: unknown(x)) == {"flop_tests::unknown"}
    assert named(lambda: Opaque.apply(x, None, 0.02).sum().backward()) == {
        "Opaque",
        "OpaqueBackward",
    }
    assert not named(lambda: (stated(x), registered(x), Opaque.apply(x, 3, 0.02).sum().backward()))
    assert count_flops(lambda: (stated(x), registered(x))) == 5 + 28
    with pytest.raises(ValueError, match="add_flops needs a number"):
        count(lambda: torchrig.add_flops(-1))


def test_only_operators_that_compute_lack_a_rule():
    x, w = leaves((ROWS, WIDTH), (WIDTH, WIDTH))
    image = x[None, None]
    traffic = count(lambda: F.interpolate(image, scale_factor=2, mode="bilinear").sort()[0].norm())
    assert not traffic.operators_without_rule
    assert count(lambda: torch.fft.rfft(x)).operators_without_rule == {"aten::_fft_r2c"}
    reentrant = count(lambda: checkpoint(layer, x, w, use_reentrant=True).sum().backward())
    assert not reentrant.functions_without_count
    assert not named(lambda: Recomputing.apply(x, w, "rows").sum().backward())


MODEL = """
import time, torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Slow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        time.sleep(0.02)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient

class Net(nn.Module):
    def __init__(self, own):
        super().__init__()
        self.own = own
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.own else block(x)
        return Slow.apply(x) if self.own else x

def plain():
    return Net(False), torch.randn(4, 8)

def own():
    return Net(True), torch.randn(4, 8)
"""


@pytest.mark.slow
def test_training_records_both_counts_and_names_what_the_mfu_lacks(tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    params = {"model": ["net.py:plain", "net.py:own"], "variants": ["checkpointing"]}
    found, gemm = run_ok(tmp_path, "training", params=params), 2 * 4 * 8 * 8
    assert {row["value"] for row in rows(found, "flops_per_step")} == {5 * gemm}
    executed = [row["value"] / gemm for row in rows(found, "executed_flops_per_step")]
    assert executed[:3] == [5, 7, 7]
    for row in rows(found, "mfu"):
        is_named = any("no FLOP rule for Slow (" in text for text in row.get("warnings", []))
        assert is_named == (row["labels"]["model"] == "net.py:own")
    (finding,) = [each for each in found["findings"] if "add_flops" in each["text"]]
    assert finding["alarm"] and "net.py:own leave out Slow" in finding["text"]


def test_the_profiler_records_both_counts(tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    found = run_ok(tmp_path, "profiler", params={"model": ["net.py:own"], "modes": ["training"]})
    counts = [value(found, name) for name in ("flops_per_step", "executed_flops_per_step")]
    assert counts == [5 * 2 * 4 * 8 * 8, 7 * 2 * 4 * 8 * 8]
