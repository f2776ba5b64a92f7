"""The experiment of `torchrig doctor --self-test`: checks that need a real accelerator."""

import copy
import math
import time
from collections.abc import Callable

import torch

from torchrig.core.metrics import Metric
from torchrig.core.record import Labels
from torchrig.features.accuracy.api import compare
from torchrig.features.precision.gemm import Matmul
from torchrig.features.training.variants import Variants
from torchrig.hardware import devices
from torchrig.models import catalog
from torchrig.models.optimizers import TIMING_RATE
from torchrig.worker.context import Context

OVER_PLAIN_SCRIPT = Metric("time_over_plain_script", "x")
# The factor by which torchrig's time and a plain script's may differ. A missing synchronisation or
# a wrong TF32 switch changes a time several-fold, and noise does not.
MOST_APART = 1.5
_SCRIPT_S = 0.5  # about how long a plain script is timed for


def run(ctx: Context) -> None:
    if ctx.device.type in ("cpu", "xla"):
        ctx.skip("There is no GPU to check.")
    ctx.progress("times against a plain script")
    _check_matmul_time(ctx)
    _check_step_time(ctx)
    if "tf32" in devices.native_dtypes(ctx.device):
        _check_tf32_switch(ctx)
    ctx.progress("the compare")
    for model, layer in (("resnet_small", "fc"), ("llama_small", "blocks.0.mlp.up")):
        for autocast in (None, devices.autocast_dtype(ctx.device)):
            if autocast is None or devices.can_autocast(ctx.device, autocast):
                _check_compare(ctx, model, layer, autocast)


def _check_matmul_time(ctx: Context) -> None:
    x = torch.randn(4096, 4096, device=ctx.device)
    ours_s = ctx.time({"matmul": lambda: x @ x}, budget_s=1.0)["matmul"].value
    _check_agreement(ctx, "a product", ours_s, _time_as_script(lambda: x @ x))


def _check_step_time(ctx: Context) -> None:
    work = catalog.load("resnet18", catalog.Sizes(batch=32, pixels=224))
    (step,) = Variants(ctx, work, torch.float16).steps(names=[], optimizers=[])
    ours_s = ctx.time({"step": step.variant}, budget_s=1.0)["step"].value
    plain = work.copy(ctx.device)
    optimizer = torch.optim.Adam(plain.module.train().parameters(), TIMING_RATE)

    def script() -> torch.Tensor:
        loss = plain.loss(plain.forward())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    with devices.torch_defaults():
        _check_agreement(ctx, "a training step", ours_s, _time_as_script(script))


def _time_as_script(call: Callable[[], torch.Tensor]) -> float:
    """Return the seconds per call. Like a script, it waits for the device by reading a result."""

    def seconds_per_call(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        result.flatten()[0].item()
        return (time.perf_counter() - start) / calls

    seconds_per_call(3)  # to warm up
    calls = math.ceil(_SCRIPT_S / seconds_per_call(3))
    return seconds_per_call(calls)


def _check_agreement(ctx: Context, what: str, ours_s: float, script_s: float) -> None:
    ctx.record(OVER_PLAIN_SCRIPT, ours_s / script_s, of=what)
    apart = max(ours_s / script_s, script_s / ours_s)
    ctx.check("time agrees with a plain script", apart, MOST_APART, of=what)


def _check_tf32_switch(ctx: Context) -> None:
    """Check that TF32 is on only where it is asked for."""
    float32 = Matmul("float32", (1024, 1024, 1024), ctx.device)
    tf32 = Matmul("tf32", (1024, 1024, 1024), ctx.device)
    ctx.check("float32 is not TF32", float32.error(), float32.tolerance)
    # As a control, this passes only if TF32's error is beyond float32's tolerance.
    ctx.check("TF32 switched on", tf32.error(), float32.tolerance, control=True)


def _check_compare(ctx: Context, model: str, layer: str, autocast: torch.dtype | None) -> None:
    """Check that the compare clears a healthy model, and finds a fault planted in `layer`."""
    work = catalog.load(model, catalog.Sizes(batch=2, pixels=32, tokens=16))
    broken = copy.deepcopy(work.module)
    broken.get_submodule(layer).register_forward_hook(lambda _, __, output: 1.01 * output)
    labels: Labels = {"model": model, "autocast": autocast or "none"}
    for name, candidate, expected in (
        ("a healthy model has no culprit", None, []),
        ("a planted fault is the only culprit", broken, [layer]),
    ):
        diagnosis = compare(work.module, candidate, work.inputs, ctx.device, autocast, work.loss)
        misjudged = set(diagnosis.culprits).symmetric_difference(expected)
        if not ctx.check(name, len(misjudged), 0, **labels):
            ctx.finding(str(diagnosis), alarm=True)
