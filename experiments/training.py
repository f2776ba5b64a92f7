"""Training speed and memory of several models or variants, side by side.

A variant is timed only once its outputs, gradients and update have matched the plain step's. That
check has dropout off, and the timing has it on. All steps take turns in the same rounds. MFU counts
the model's matmuls, convolutions and attention, forward and backward, without recomputation.
"""

import gc
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

import torch

from torchrig import Context
from torchrig.core.metrics import (
    EXECUTED_FLOPS_PER_STEP,
    FLOPS_PER_STEP,
    GFLOPS,
    MFU,
    PEAK_MEMORY,
    THROUGHPUT,
    TOKENS_PER_S,
)
from torchrig.core.record import Row
from torchrig.features.profiler.uncounted import uncounted_shares, warn_of_uncounted
from torchrig.features.training.gpu_sized_models import is_small_card, large_llama
from torchrig.features.training.mfu import MfuPeaks, mark_peak
from torchrig.features.training.variants import Step, Variants
from torchrig.hardware import devices
from torchrig.models.optimizers import OptimizerChoice
from torchrig.models.workload import Sizes, Workload
from torchrig.params import PLAIN, Model, Optimizer, Positive
from torchrig.worker.context import BUDGET_S
from torchrig.worker.timing.engine import Timings

EXPECTED_S = {"smoke": 10, "quick": 15}
PRESETS = {
    "smoke": {"model": ["gpt_small", "llama_small"]},
    "quick": {"model": ["gpt_small", "llama_small"]},
}
SIZES = {"smoke": Sizes(2, 32, 16), "quick": Sizes(4, 64, 128), "full": Sizes(8, 224, 512)}


def run(
    ctx: Context,
    *,
    model: list[Model] = ["gpt", "llama"],
    optimizer: list[Optimizer] = ["Adam"],
    variants: list[
        Literal[
            "plain",
            "autocast",
            "compile",
            "checkpointing",
            "autocast+compile",
            "autocast+checkpointing",
            "compile+checkpointing",
            "autocast+compile+checkpointing",
        ]
    ]
    | None = None,
    autocast: Literal["auto", "float16", "bfloat16"] = "auto",
    budget_s: Positive | None = None,
) -> None:
    """
    optimizer: The first is used throughout. Each further one is a variant of the plain step.
    variants: Beside the plain step. By default none, or two for the default models.
    autocast: `auto` is bfloat16, or float16 on a GPU that lacks it.
    budget_s: For the timing. By default it follows the preset and the number of steps.
    """
    if is_small_card(ctx):
        ctx.model_options["batch"] = ctx.model_options["batch"] or 2
        if variants is None:
            ctx.omit("autocast and checkpointing", "this card is small. Ask for them in `variants`")
            variants = ["plain"]
    if variants is None:
        variants = ["plain"] if "model" in ctx.configured else ["autocast", "checkpointing"]
    names: list[str] = [name for name in variants if name != PLAIN]
    half = devices.autocast_dtype(ctx.device) if autocast == "auto" else getattr(torch, autocast)
    first, *others = optimizer if isinstance(optimizer, list) else [optimizer]
    works = ctx.models(model, SIZES[ctx.preset], optimizer=first)
    optimizers, peaks = list(map(OptimizerChoice.of, others)), MfuPeaks(ctx)
    _measure(ctx, _steps(ctx, works, half, names, optimizers), peaks, budget_s)
    _measure(ctx, _steps(ctx, large_llama(ctx, first), half, [], []), peaks, budget_s)


def _steps(
    ctx: Context,
    works: Iterable[Workload],
    half: torch.dtype,
    variants: list[str],
    optimizers: list[OptimizerChoice],
) -> list[Step]:
    steps: list[Step] = []
    for work in works:
        gc.collect()  # hooks tie the models of earlier checks into cycles
        ctx.progress(f"{work.name}: {PLAIN}")
        ctx.model(work)
        steps += Variants(ctx, work, half).steps(variants, optimizers)
    return steps


def _measure(ctx: Context, steps: list[Step], peaks: MfuPeaks, budget_s: float | None) -> None:
    if not steps:
        return
    ctx.progress("timing")
    budget_s = budget_s or BUDGET_S[ctx.preset] * max(1, len(steps) / 2)
    timings = ctx.time({step: step.variant for step in steps}, budget_s)
    plain = {step.labels["model"]: step for step in steps if step.labels["variant"] == PLAIN}
    flop_rows: dict[str, list[Row]] = defaultdict(list)
    for step in steps:
        flop_rows[step.labels["model"]] += _record(ctx, timings, step, peaks.of(step))
        own_plain, first_model = plain[step.labels["model"]], steps[0].labels["model"]
        if step is not own_plain:
            ctx.record_ratio(timings, step, own_plain, **step.labels, baseline=PLAIN)
        elif step is not steps[0]:
            ctx.record_ratio(timings, step, steps[0], **step.labels, baseline=first_model)
    for name, step in plain.items():
        step_s = min(timings.samples[step])  # the operators' times are their least too
        with step.tuned.switches():
            shares = uncounted_shares(step.trainer.step, step_s, step.count, ctx.device)
        warn_of_uncounted(ctx, name, shares, flop_rows[name])


def _record(ctx: Context, timings: Timings, step: Step, peak: Row) -> list[Row]:
    """Record a step's rows, and return those that rest on its count of FLOPs."""
    work, labels = step.tuned.work, step.labels
    ctx.record_time(timings, step, **labels)
    if work.samples:
        ctx.record_rate(THROUGHPUT, work.samples, "", timings, step, **labels)
    if work.tokens:
        ctx.record_rate(TOKENS_PER_S, work.tokens, "", timings, step, **labels)
    flops = ctx.record(FLOPS_PER_STEP, step.flops, **labels)
    executed = ctx.record(EXECUTED_FLOPS_PER_STEP, step.executed_flops, **labels)
    rate = ctx.record_rate(GFLOPS, step.flops / 1e9, "", timings, step, **labels)
    mfu = ctx.record_rate(MFU, 100 * step.flops / 1e9 / peak["value"], "", timings, step, **labels)
    mark_peak(mfu, peak)
    with step.tuned.switches():
        if (peak_bytes := step.trainer.peak_bytes()) is not None:
            ctx.record(PEAK_MEMORY, peak_bytes, **labels)
    return [flops, executed, rate, mfu]
