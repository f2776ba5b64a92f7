"""Predicts what half precision will cost from a small probe, since a CPU may only emulate it."""

import time
from functools import cache

import torch
from torch import nn

from torchrig.models import flop_counter
from torchrig.models.tensor_values import dtype_name
from torchrig.models.training import autocast_to
from torchrig.models.workload import Workload
from torchrig.worker.context import Context

LIMIT_S = {"smoke": 15, "quick": 15, "full": 120}  # for all the steps of one variant
EMULATED = 3  # a dtype counts as emulated if it is at least this many times slower than float32
_SIDE = 128  # of the probe's matrices
_LONGEST_PROBE_S = 1.0


def would_overrun(ctx: Context, work: Workload, dtype: torch.dtype, steps: int) -> str | None:
    """Return the reason to leave out `steps` training steps under autocast, if there is one.

    All ranks must call this together, and all get rank 0's answer.
    """
    if ctx.device.type != "cpu":
        return None
    costs_by_rank = ctx.gather((_seconds_per_flop(dtype), _seconds_per_flop(None)))
    half_s_per_flop, float32_s_per_flop = costs_by_rank[0]
    if half_s_per_flop < EMULATED * float32_s_per_flop:
        return None

    limit_s = LIMIT_S[ctx.preset]
    step_s = _predict_step_s(ctx, work, dtype, half_s_per_flop, allowed_s=limit_s / steps)
    predicted_s = ctx.gather(steps * step_s)[0]
    if predicted_s <= limit_s:
        return None
    return (
        f"this CPU emulates {dtype_name(dtype)}, so it would take about "
        f"{predicted_s:,.0f} s, where the {ctx.preset} preset allows {limit_s} s. "
        "Ask for it by name to run it anyway"
    )


def _predict_step_s(
    ctx: Context, work: Workload, dtype: torch.dtype, seconds_per_flop: float, allowed_s: float
) -> float:
    """Predict the seconds of one step under autocast.

    A rough prediction comes from the step's FLOPs. Shapes matter too, so a step on a smaller batch
    is timed, unless the rough one is far below `allowed_s` or that step would be too slow.
    """
    probe = work.copy()
    parts = 1.0  # how many of the probe's batches make a whole one
    if not work.why_fixed:
        probe = probe.resized(min(work.batch, max(2, work.batch // 8)))
        parts = work.batch / probe.batch

    def step(autocast: torch.dtype | None) -> None:
        with autocast_to(ctx.device, autocast):
            loss = probe.loss(probe.forward())
        loss.backward()

    rough_s = parts * flop_counter.count(lambda: step(None)).executed * seconds_per_flop
    is_far_below_limit = rough_s < allowed_s / 10
    is_probe_too_slow = rough_s / parts > _LONGEST_PROBE_S
    if is_far_below_limit or is_probe_too_slow:
        return rough_s

    start = time.thread_time()
    step(dtype)
    return parts * (time.thread_time() - start)


@cache
def _seconds_per_flop(dtype: torch.dtype | None) -> float:
    """Time a linear layer's three GEMMs, in CPU time, which other programs do not change."""
    layer = nn.Linear(_SIDE, _SIDE)
    x = torch.ones(_SIDE, _SIDE, requires_grad=True)
    seconds = []
    for _ in range(5):
        start = time.thread_time()
        with autocast_to(x.device, dtype):
            output = layer(x)
        output.backward(output.detach())
        seconds.append(time.thread_time() - start)
    flops = 3 * 2 * _SIDE**3  # one GEMM in forward, and two in backward
    return max(min(seconds), 1e-9) / flops
