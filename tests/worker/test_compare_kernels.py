"""The compare on functions, and the `kernels` experiment."""

import importlib.util
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from jobs import caught, omitted, rows, run_job, run_ok, value
from torch.nn import functional as F

import torchrig
from benchmarks.kernel_cases import FAMILIES
from torchrig.core.errors import RigError

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
TRITON = Path(__file__).with_name("triton_kernels.py")


def compared(family, kernel, **options):
    torch.manual_seed(0)
    return torchrig.compare(
        FAMILIES[family].reference, kernel, FAMILIES[family].inputs(), **options
    )


@pytest.mark.parametrize(
    ("family", "fault", "said"),
    [
        ("softmax", "returns zeros", ["forward, output is off by 100%", "everywhere"]),
        ("softmax", "no maximum", ["not finite", "large values in input[0]"]),
        ("softmax", "pads with zeros", ["size 1 in dimension 1", "to fail is [1, 1]"]),
        ("softmax", "NaN after a masked block", ["not finite", "the first half of each row"]),
        ("attention", "takes a mask for a length", ["of each row masked in input[3]"]),
        ("router", "picks by a product with one-hot rows", ["of each row masked in input[0]"]),
        ("RMSNorm", "no gradient for the weight", ["input[1] is missing", "set requires_grad"]),
        ("RMSNorm", "skips the last rows", ["left uninitialised"]),
        ("RMSNorm", "reads one block of 1,024", ["size 1025", "to fail is [1, 1025], [1025]"]),
        ("RMSNorm", "caches its weight", ["cached from the earlier call", "in input[1]"]),
        ("RMSNorm", "assumes contiguous inputs", ["input[0] transposed"]),
        ("RMSNorm", "assumes a contiguous gradient", ["the output gradient transposed"]),
        ("RMSNorm", "overwrites the gradient", ["the gradient of output is overwritten"]),
        ("LayerNorm", "variance in one pass", ["a large mean"]),
        ("attention", "NaN in a masked row", ["fully masked row", "one row (row 0)"]),
        ("rotary", "works in place", ["input[0] is overwritten"]),
        ("rotary", "positions wrap at 32", ["the last row", "to fail is [1, 33, 2]"]),
        ("chunked loss", "ignores the incoming gradient", ["backward, the gradient of input"]),
    ],
)
def test_a_fault_is_found_with_its_place_and_its_input(family, fault, said):
    diagnosis = compared(family, FAMILIES[family].make(fault))
    assert not diagnosis.ok and [words for words in said if words not in str(diagnosis)] == [], (
        diagnosis
    )


@pytest.mark.parametrize("dtype", [None, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_healthy_kernel_is_quiet(family, dtype):
    diagnosis = compared(family, FAMILIES[family].make(""), dtype=dtype)
    assert diagnosis.ok and diagnosis.complete and len(diagnosis.calls) > 20, diagnosis


def test_the_assertion_names_the_last_columns():
    def kernel(x):
        return F.pad(x[:, :-3].tanh(), (0, 3))

    with pytest.raises(AssertionError, match=r"output is off by .*in the last 3 columns"):
        torchrig.testing.assert_matches(torch.tanh, kernel, torch.randn(8, 35))


def test_a_refused_input_is_no_fault_and_tries_narrows_the_search():
    def kernel(x):
        assert x.shape[-1] % 8 == 0 and x.dtype == torch.bfloat16, "the width must divide by 8"
        return torch.from_numpy(x.detach().float().numpy()).tanh().to(x.dtype)

    diagnosis = torchrig.testing.assert_matches(torch.tanh, kernel, torch.randn(8, 16).bfloat16())
    assert "no backward" in str(diagnosis) and "size 17 in dimension 1" in str(
        diagnosis.unsupported
    )
    broken = FAMILIES["softmax"].make("pads with zeros")
    assert compared("softmax", broken, tries=["layouts", "repeats"]).ok
    with pytest.raises(RigError, match="Did you mean 'sizes'"):
        compared("softmax", broken, tries="size")
    with pytest.raises(AssertionError, match="refuses the example itself"):
        torchrig.testing.assert_matches(torch.tanh, kernel, torch.randn(8, 16))


class RefusesTheWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        if ctx.needs_input_grad[1]:
            raise NotImplementedError
        return gradient * ctx.saved_tensors[0], None


@pytest.mark.parametrize(
    ("kernel", "required", "missing"),
    [
        (lambda x, w: x * w.detach(), (False, False), "input[1]"),
        (lambda x, w: x * w.detach(), (True, True), "input[1]"),
        (lambda x, w: x * w.detach(), (True, False), None),
        (lambda x, w: (x * w).detach(), (False, False), None),
        (lambda x, w: (x * w).detach(), (True, False), "input[0]"),
        (RefusesTheWeight, (False, False), "input[1]"),
        (RefusesTheWeight, (True, False), None),
    ],
)
def test_the_gradients_that_a_kernel_must_give(kernel, required, missing):
    x, weight = (torch.randn(4, 8, requires_grad=is_required) for is_required in required)
    diagnosis = torchrig.compare(torch.mul, kernel, (x, weight), tries=[])
    assert [fault.tensor for fault in diagnosis.faults] == [f"the gradient of {missing}"] * bool(
        missing
    )
    assert diagnosis.complete and x.grad is None


@pytest.mark.parametrize("direction", ["outputs", "gradients"])
def test_a_few_wrong_elements_of_a_large_result_are_found(direction):
    kernel = FAMILIES["large SiLU"].make(f"zeroes the last 8 {direction}")
    (fault,) = compared("large SiLU", kernel, dtype=torch.bfloat16, tries=[]).faults
    assert fault.direction == {"outputs": "forward", "gradients": "backward"}[direction]
    assert fault.precision == "bfloat16" and "the last row" in fault.symptom


def with_zeroed_tail(function):
    """It is wrong only in bfloat16, so the pass in float32 cannot help."""

    def kernel(x):
        output = function(x).clone()
        if x.dtype == torch.bfloat16:
            output.data.view(-1)[-16:] = 0
        return output

    return kernel


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("wrap", [lambda function: function, Calls])
def test_a_wrong_span_of_small_values_is_found(wrap):
    x = (torch.randn(64, 64) * torch.logspace(0, -2, 64)[:, None]).bfloat16()
    (fault,) = torchrig.compare(wrap(F.silu), wrap(with_zeroed_tail(F.silu)), x).faults
    assert fault.error == 1 and "[63, 48]" in fault.tensor


def test_a_wrong_span_of_integers_is_found():
    def quantise(x):
        return (127 * x.float() / x.abs().amax(-1, True)).round().to(torch.int8)

    x = torch.randn(64, 64).bfloat16()
    assert torchrig.compare(quantise, quantise, x, tries=[]).ok
    assert not torchrig.compare(quantise, with_zeroed_tail(quantise), x, tries=[]).ok


def test_a_router_is_sound_where_large_logits_tie():
    def reference(logits):
        top, chosen = logits.float().softmax(-1).topk(2)
        return (top / top.sum(-1, True)).to(logits.dtype), chosen

    def kernel(logits):
        top, chosen = logits.topk(2)
        return top.float().softmax(-1).to(logits.dtype), chosen

    torch.manual_seed(0)
    logits = torch.randn(512, 16).bfloat16()
    torchrig.testing.assert_matches(reference, kernel, logits, tries=["values"])


def test_a_gradient_that_the_reference_refuses_exempts_no_other():
    def reference(logits, labels, weights, scale):
        return F.cross_entropy(logits, labels, weights) * scale

    def kernel(logits, labels, weights, scale):
        return reference(logits, labels, weights, scale.detach())

    inputs = torch.randn(8, 16), torch.arange(8), torch.rand(16), torch.tensor(2.0)
    (fault,) = torchrig.compare(reference, kernel, inputs, tries=[]).faults
    assert fault.tensor == "the gradient of input[3]"


@pytest.mark.parametrize(
    ("reference", "kernel", "is_sound"),
    [
        (torch.tanh, lambda x: x.float().tanh(), False),
        (torch.tanh, lambda x: x.tanh().half(), False),
        (lambda x: x.float().tanh(), torch.tanh, False),
        (lambda x: x > 0, lambda x: (x > 0).to(x.dtype), False),
        (torch.sum, lambda x: x.float().sum(), True),
        (lambda x: x.float().sum(), torch.sum, False),
        (lambda x: x.sum(-1, True), lambda x: x.float().sum(-1, True), True),
        (torch.tanh, lambda x: x.bfloat16().tanh(), True),  # it has no float32 form
    ],
)
def test_an_output_has_the_references_dtype_unless_it_is_reduced(reference, kernel, is_sound):
    diagnosis = torchrig.compare(reference, kernel, torch.randn(4, 8).bfloat16(), tries=[])
    assert diagnosis.ok == is_sound and diagnosis.complete, diagnosis


def test_a_router_may_pick_any_of_the_masked_experts():
    def reference(logits):
        top, chosen = logits.topk(3)
        return top.softmax(-1), chosen

    def from_the_end(logits):
        top, chosen = logits.flip(-1).sort(dim=-1, descending=True, stable=True)
        return top[:, :3].softmax(-1), logits.shape[-1] - 1 - chosen[:, :3]

    torchrig.testing.assert_matches(reference, from_the_end, torch.randn(8, 16), tries=["masks"])


def test_a_router_may_pick_any_expert_whose_probability_underflows():
    def reference(logits):
        return logits.softmax(-1).topk(3).indices

    inputs = torch.randn(32, 16)
    torchrig.testing.assert_matches(reference, lambda x: x.topk(3).indices, inputs)
    assert not torchrig.compare(reference, lambda x: x.abs().topk(3).indices, inputs).ok


def test_a_loss_by_logsumexp_is_sound_at_large_logits():
    def kernel(logits, labels):
        return (logits.logsumexp(-1) - logits.gather(1, labels[:, None])[:, 0]).mean()

    for seed in range(8):
        torch.manual_seed(seed)
        inputs = 3 * torch.randn(160, 100), torch.randint(100, (160,))
        torchrig.testing.assert_matches(F.cross_entropy, kernel, inputs, tries=["values"])


def test_an_integer_mask_is_varied_as_a_mask():
    def reference(x, mask):
        return x.masked_fill(mask == 0, -torch.inf).softmax(-1)

    def additive(x, mask):
        return (x + mask.to(x.dtype).log()).softmax(-1)

    inputs = torch.randn(4, 16), torch.ones(4, 16, dtype=torch.long)
    torchrig.testing.assert_matches(reference, additive, inputs)
    assert not torchrig.compare(reference, lambda x, _: x.softmax(-1), inputs).ok


def test_masked_logits_keep_their_labels_visible():
    def by_one_hot(logits, labels):
        return -(F.one_hot(labels, logits.shape[-1]) * logits.log_softmax(-1)).sum(-1).mean()

    inputs = torch.randn(8, 16), torch.arange(8)
    assert not torchrig.compare(F.cross_entropy, by_one_hot, inputs, tries=["masks"]).ok


@pytest.mark.parametrize(
    ("kernel", "is_sound"),
    [
        (lambda x: (1j * x).exp(), True),
        (lambda x: (1j * x).exp().conj(), False),
        (torch.cos, False),
    ],
)
def test_a_complex_output_is_judged(kernel, is_sound):
    diagnosis = torchrig.compare(
        lambda x: torch.complex(x.cos(), x.sin()), kernel, torch.randn(4, 8), tries=["layouts"]
    )
    assert diagnosis.ok == is_sound and diagnosis.complete, diagnosis


@pytest.mark.parametrize("shape", [(0, 8), (4, 0), (0,)])
def test_an_empty_example_is_judged_and_then_filled(shape):
    torchrig.testing.assert_matches(F.silu, lambda x: x * x.sigmoid(), torch.empty(shape))
    assert not torchrig.compare(F.silu, F.gelu, torch.empty(shape)).ok


def test_an_empty_cache_beside_other_inputs_and_an_output_of_the_kernels_own():
    def reference(cache, x):
        return torch.cat([cache, x]).softmax(-1)

    def kernel(cache, x):
        return reference(cache, x), x.logsumexp(-1)

    torchrig.testing.assert_matches(reference, kernel, (torch.empty(0, 8), torch.randn(4, 8)))


def test_offsets_and_the_dimension_that_they_divide_are_not_varied():
    def reference(x, offsets):
        return torch.cat([part.softmax(0) for part in x.tensor_split(offsets[1:-1].tolist())])

    def kernel(x, offsets):
        out = torch.empty_like(x)
        for start, end in itertools.pairwise(offsets):
            out[start:end] = x[start:end].softmax(0)
        return out

    torchrig.testing.assert_matches(
        reference, kernel, (torch.randn(12, 16), torch.tensor([0, 5, 12]))
    )


def test_a_random_reference_is_refused():
    with pytest.raises(RigError, match="random"):
        torchrig.compare(F.dropout, F.dropout, torch.randn(4, 8))


def test_a_custom_operator_with_no_backward_and_an_integer_size():
    @torch.library.custom_op("torchrig_test::row_mean", mutates_args=())
    def row_mean(x: torch.Tensor, width: int) -> torch.Tensor:
        return x.sum(-1) / width

    diagnosis = torchrig.compare(lambda x, _: x.mean(-1), row_mean, (torch.randn(4, 24), 24))
    assert diagnosis.ok and diagnosis.complete and "no backward" in str(diagnosis)


ON_TRITON = """
import torch, torchrig, triton_kernels as own
x = torch.randn(4, 32)
for name in ("softmax", "softmax_padded_with_zeros", "softmax_of_any_strides"):
    diagnosis = torchrig.compare(own.reference, getattr(own, name), x)
    print(name, diagnosis.ok, diagnosis.complete, repr(str(diagnosis)))
for kernel in (own.SwiGlu, own.SwiGluOfWholeBlocks):
    reference = lambda gate, up: torch.nn.functional.silu(gate) * up
    diagnosis = torchrig.compare(reference, kernel, (x, x.flip(0)))
    print(kernel.__name__, diagnosis.ok, diagnosis.complete, repr(str(diagnosis)))
"""


@needs_triton
@pytest.mark.slow
def test_triton_kernels_under_the_interpreter():
    env = os.environ | {"TRITON_INTERPRET": "1"}
    command = [sys.executable, "-c", ON_TRITON]
    lines = subprocess.check_output(command, cwd=TRITON.parent, env=env, text=True).splitlines()
    assert [line.split()[1:3] for line in lines] == [
        [str(ok), "True"] for ok in (True, False, False, True, False)
    ], lines
    assert "size 3 in" in lines[1] and "transposed" in lines[2] and "uninitialised" in lines[4]


@needs_triton
@pytest.mark.slow
def test_the_experiment_checks_a_triton_kernel_and_never_times_it(tmp_path):
    params = {"reference": f"{TRITON}:reference", "inputs": f"{TRITON}:inputs", "tries": ["values"]}
    params |= {"candidates": {"mine": f"{TRITON}:softmax"}, "sizes": [{"rows": 2}]}
    record = run_ok(tmp_path, "kernels", params=params, env={"TRITON_INTERPRET": "1"})
    assert rows(record, "relative_error", kernel="mine") and not rows(record, "time", kernel="mine")
    assert "interpreter" in omitted(record)["the times of mine"]


MATMULS = """
import torch
def reference(a, b): return a @ b
def transposed(a, b): return (b.T @ a.T).T
def wrong_if_wide(a, b): return a[:, :16] @ b[:16]
def inputs(k): return torch.randn(8, k), torch.randn(k, 4)
"""


def test_the_experiment_times_only_what_has_passed(tmp_path):
    (tmp_path / "mm.py").write_text(MATMULS)
    names = {name: f"mm.py:{name}" for name in ("transposed", "wrong_if_wide")}
    params = {"reference": "mm.py:reference", "inputs": "mm.py:inputs", "candidates": names}
    record = run_job(
        tmp_path, "kernels", params=params | {"sizes": [{"k": 16}, {"k": 32}], "tries": []}
    )
    assert record["status"] == "failed" and caught(record) == {"outputs doubled"}
    assert {row["labels"]["k"] for row in rows(record, "time", kernel="wrong_if_wide")} == {16}
    for direction, passes in (("forward", 1), ("backward", 2)):
        labels = {"kernel": "transposed", "direction": direction, "k": 32, "dtype": "float32"}
        flops = 1e9 * value(record, "gflops", **labels) * value(record, "time", **labels)
        assert flops == pytest.approx(passes * 2 * 8 * 32 * 4, rel=1e-4)
        assert value(record, "speedup", **labels) == pytest.approx(
            1 / value(record, "time_ratio", **labels)
        )
        assert value(record, "relative_error", **labels) < 1e-6
    assert value(record, "peak_memory", kernel="reference", direction="forward", k=32) == 4 * 8 * 4


UNCHECKABLE = """
import torch
def reference(x): return x.tanh()
def refuses(x): raise ValueError("needs another GPU")
def broken_backward(x): return x.tanh().mul_(1)
def inputs(): return (torch.randn(4, 8),)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["refuses", "broken_backward"])
def test_a_candidate_that_could_not_be_checked_fails_the_experiment(tmp_path, name):
    (tmp_path / "k.py").write_text(UNCHECKABLE)
    params = {"reference": "k.py:reference", "inputs": "k.py:inputs", "tries": []}
    record = run_job(tmp_path, "kernels", params=params | {"candidates": {"mine": f"k.py:{name}"}})
    assert record["status"] == "failed" and not rows(record, "time", kernel="mine")
