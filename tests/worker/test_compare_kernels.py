"""The compare on functions, and the `kernels` experiment."""

import importlib.util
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


def test_a_missing_gradient_is_a_fault_where_the_input_asks_for_one():
    x, weight = torch.randn(4, 8), torch.randn(8)
    assert "no gradient for input[1]" in str(
        torchrig.compare(torch.mul, lambda a, b: a * b.detach(), (x, weight))
    )
    asked = x.requires_grad_(), weight.requires_grad_()
    diagnosis = torchrig.compare(torch.mul, lambda a, b: a * b.detach(), asked)
    assert "the gradient of input[1] is missing" in str(diagnosis.faults[0]) and x.grad is None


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
