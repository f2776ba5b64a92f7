"""Training speed and memory of several models or variants, side by side.

A variant is timed only once its outputs, gradients and update have matched the plain step's. That
check has dropout off, and the timing has it on. All steps take turns in the same rounds. MFU counts
the model's matmuls, convolutions and attention, forward and backward, without recomputation.
"""

import gc
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

import torch

from torchrig import Context
from torchrig.core.formatting import label_text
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
from torchrig.features.training.mfu import MfuPeaks, mark_peak, warn_of_undercount
from torchrig.features.training.variants import Step, Variants
from torchrig.hardware import devices
from torchrig.models.optimizers import OptimizerChoice
from torchrig.models.workload import Sizes, Workload
from torchrig.params import PLAIN, Model, Optimizer, Positive
from torchrig.worker.context import BUDGET_S
from torchrig.worker.gpu_sized_models import is_small_card, large_llama
from torchrig.worker.timing.engine import Timings, Variant

EXPECTED_S = {"smoke": 10, "quick": 15}
PRESETS = {
    "smoke": {"model": ["gpt_small", "llama_small"]},
    "quick": {"model": ["gpt_small", "llama_small"]},
}
SIZES = {
    "smoke": Sizes(batch=2, pixels=32, tokens=16),
    "quick": Sizes(batch=4, pixels=64, tokens=128),
    "full": Sizes(batch=8, pixels=224, tokens=512),
}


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
    variant_names: list[str] = [name for name in variants if name != PLAIN]
    half = devices.autocast_dtype(ctx.device) if autocast == "auto" else getattr(torch, autocast)
    main_optimizer, *others = optimizer if isinstance(optimizer, list) else [optimizer]
    other_optimizers = [OptimizerChoice.of(other) for other in others]
    peaks = MfuPeaks(ctx)

    works = ctx.models(model, SIZES[ctx.preset], optimizer=main_optimizer)
    steps = _checked_steps(ctx, works, half, variant_names, other_optimizers)
    _time_steps(ctx, steps, peaks, budget_s)
    del steps  # the large model needs their memory

    # Only `full` has a large model, on an accelerator. Otherwise there are no further steps.
    steps = _checked_steps(ctx, large_llama(ctx, main_optimizer), half, variants=[], optimizers=[])
    _time_steps(ctx, steps, peaks, budget_s)


def _checked_steps(
    ctx: Context,
    works: Iterable[Workload],
    half: torch.dtype,
    variants: list[str],
    optimizers: list[OptimizerChoice],
) -> dict[Step, Variant]:
    steps = {}
    for work in works:
        gc.collect()  # hooks tie the models of earlier checks into cycles
        ctx.progress(f"{work.name}: {PLAIN}")
        ctx.model(work)
        with ctx.failures.of_model(work.name):
            for step in Variants(ctx, work, half).steps(variants, optimizers):
                steps[step] = step.variant
    return steps


def _time_steps(
    ctx: Context, steps: dict[Step, Variant], peaks: MfuPeaks, budget_s: float | None
) -> None:
    """Time all steps in the same rounds.

    A variant is set against its model's plain step, and a plain step against the first model's.
    """
    ctx.progress("timing")
    budget_s = budget_s or BUDGET_S[ctx.preset] * max(1, len(steps) / 2)
    timings = ctx.failures.time_what_fits(
        lambda variants: ctx.time(variants, budget_s),
        steps,
        name=lambda step: f"{step.labels['variant']} for {step.labels['model']}",
    )
    if timings is None:
        return

    first = next(iter(steps))
    plain_steps = {step.labels["model"]: step for step in steps if step.labels["variant"] == PLAIN}
    flop_rows: dict[str, list[Row]] = defaultdict(list)
    for step in steps:
        model = step.labels["model"]
        flop_rows[model] += _record_step(ctx, timings, step, peaks.of(step))
        if step is not plain_steps[model]:
            ctx.record_ratio(timings, step, plain_steps[model], **step.labels, baseline=PLAIN)
        elif step is not first:
            _record_ratio_of_models(ctx, timings, step, first)

    for model, step in plain_steps.items():
        # The fastest sample is used, since it is set against each operator's fastest time.
        step_s = min(timings.samples[step])
        warn_of_undercount(ctx, step, step_s, flop_rows[model])


def _record_ratio_of_models(ctx: Context, timings: Timings, step: Step, first: Step) -> None:
    """Record the ratio of two models' times, for each token or sample if their steps differ."""
    labels = step.labels | {"baseline": first.labels["model"]}
    work = step.tuned.work
    first_work = first.tuned.work
    if work.tokens and first_work.tokens:
        unit = "token"
        work_ratio = work.tokens / first_work.tokens
    else:
        unit = "sample"
        work_ratio = work.samples / first_work.samples if work.samples and first_work.samples else 1

    for_equal_work = [seconds / work_ratio for seconds in timings.samples[step]]
    timings = replace(timings, samples=timings.samples | {step: for_equal_work})
    row = ctx.record_ratio(timings, step, first, **labels)
    if work_ratio != 1:
        row["per"] = unit


def _record_step(ctx: Context, timings: Timings, step: Step, peak: Row) -> list[Row]:
    """Record a step's rows, and return those that rest on its count of FLOPs."""
    work = step.tuned.work
    labels = step.labels
    ctx.record_time(timings, step, **labels)
    if work.samples:
        ctx.record_rate(THROUGHPUT, work.samples, "", timings, step, **labels)
    if work.tokens:
        ctx.record_rate(TOKENS_PER_S, work.tokens, "", timings, step, **labels)

    flops = ctx.record(FLOPS_PER_STEP, step.flops, **labels)
    executed = ctx.record(EXECUTED_FLOPS_PER_STEP, step.executed_flops, **labels)
    rate = ctx.record_rate(GFLOPS, step.flops / 1e9, "", timings, step, **labels)
    mfu = ctx.record_rate(MFU, 100 * step.flops / 1e9 / peak["value"], "", timings, step, **labels)
    mark_peak(mfu, peak, step.count)

    with step.tuned.switches(), ctx.failures.out_of_memory(f"the peak of {label_text(labels)}"):
        peak_bytes = step.trainer.peak_bytes()
        if peak_bytes is not None:
            ctx.record(PEAK_MEMORY, peak_bytes, **labels)
    return [flops, executed, rate, mfu]
