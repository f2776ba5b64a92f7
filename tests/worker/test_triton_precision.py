"""What Triton compiles for an H100, which needs no GPU."""

import subprocess
import sys

import pytest

pytest.importorskip("triton")

COMPILING = """
import torch, triton, triton.language as tl
from types import SimpleNamespace
from triton.backends.compiler import GPUTarget
from torchrig.torch_internals.triton_precision import without_tf32

triton.runtime.driver.set_active(SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
))

@triton.jit
def square(source, target, PRECISION: tl.constexpr):
    places = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    block = tl.load(source + places)
    if PRECISION is None:
        tl.store(target + places, tl.dot(block, block))
    else:
        tl.store(target + places, tl.dot(block, block, input_precision=PRECISION))

def say_if_tf32():
    for precision in (None, "tf32"):
        compiled = square.warmup(torch.float32, torch.float32, precision, grid=(1,))
        print(".tf32" in compiled.asm["ptx"])

say_if_tf32()
with without_tf32():
    say_if_tf32()
say_if_tf32()
square.device_caches.clear()
triton.knobs.language.fp32_default = "ieee"
say_if_tf32()
"""


@pytest.mark.slow
def test_tf32_is_off_within_the_context_and_no_cache_carries_that_out(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "compiling.py").write_text(COMPILING)
    said = subprocess.check_output([sys.executable, tmp_path / "compiling.py"], text=True).split()
    before, within, after, with_users_default = zip(said[::2], said[1::2], strict=True)
    assert before == after == ("True", "True")
    assert within == ("False", "False")
    assert with_users_default == ("False", "True")
