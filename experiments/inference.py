"""Inference latency by batch, and for a language model its first token and its decoding.

Each sample is one call, waited for to its end, so the tail is that of single requests. The models
take turns in the same rounds. Decoding is greedy, and its cache is checked against a full pass.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

import numpy as np
import torch

from torchrig import Context, Metric, Variant
from torchrig.core.errors import RigError
from torchrig.core.metrics import PEAK_MEMORY, THROUGHPUT
from torchrig.core.record import Labels, warn
from torchrig.features.training.decoding import measure_decoding, without_labels
from torchrig.hardware import devices
from torchrig.models.training import autocast_to, chosen_autocast
from torchrig.models.workload import Sizes, Workload
from torchrig.params import Model, Size
from torchrig.worker.timing.engine import Timings, Variants

EXPECTED_S = {"smoke": 10, "quick": 60}
PRESETS = {
    "smoke": {"model": ["llama_small"], "batches": [1, 2], "new_tokens": 4},
    "quick": {"model": ["gpt_small", "llama_small"], "batches": [1, 2, 4]},
}
SIZES = {
    "smoke": Sizes(batch=2, pixels=32, tokens=16),
    "quick": Sizes(batch=4, pixels=64, tokens=128),
    "full": Sizes(batch=8, pixels=224, tokens=512),
}
TAIL_CALLS = 100  # the fewest that have a 99th percentile
TAIL_LIMIT_S = 60  # the most that TAIL_CALLS rounds may take, unless the config sets `calls`
TIME_P99 = Metric("time_p99", "s", "lower")


def run(
    ctx: Context,
    *,
    model: list[Model] = ["gpt", "llama"],
    batches: list[Size] = [1, 8, 32],
    autocast: Literal["auto", "none", "float16", "bfloat16"] = "auto",
    new_tokens: Size = 32,
    calls: Size | None = None,
) -> None:
    """
    batches: The batch sizes to serve.
    batch: Refused, since `batches` takes its place.
    autocast: The dtype of the forward pass. `auto` is a script's own, if all the models share it.
    new_tokens: Decoded after a prompt that fills the rest of the model's sequence; at most half.
    calls: The fewest at each batch. By default 100, if they take under a minute in all.
    """
    if "batch" in ctx.configured:
        raise RigError("`inference` has no one `batch`. Give the sizes to serve in `batches`.")
    if ctx.device.type == "xla":
        ctx.skip("Decoding has new shapes at every token, and XLA would compile for each.")
    works = []
    for work in ctx.models(model, SIZES[ctx.preset]):
        with ctx.failures.of_model(work.name):
            works.append(without_labels(work).copy(ctx.device))
    dtypes = {chosen_autocast(autocast, work, ctx.device) for work in works}
    half = next(iter(dtypes)) if len(dtypes) == 1 else None
    if len(dtypes) > 1:
        ctx.finding("The models train under different autocasts, so all are served without one.")

    @contextmanager
    def serving() -> Iterator[None]:
        with torch.no_grad(), autocast_to(ctx.device, half), devices.torch_defaults():
            yield

    batches = sorted(set(batches))
    served = {}  # by the model's name and the batch size, which is None if it is unknown
    for work in works:
        work.module.eval()
        for size in _batch_sizes(ctx, work, batches):
            with ctx.failures.of_model(work.name, part=f"a batch of {size}"), serving():
                sized = work if work.why_fixed else work.resized(size)
                sized.forward()  # a batch that fails here is left out
                served[work.name, sized.samples] = sized
    if not served:
        return

    ctx.progress("latency")
    # A set-up, even an empty one, makes each sample a single call.
    variants = {
        key: Variant(work.forward, setup=lambda: None, context=serving)
        for key, work in served.items()
    }
    timings = _time_with_tail(ctx, variants, calls)

    for (name, batch), work in served.items():
        labels: Labels = {"model": name, "batch": batch} if batch else {"model": name}
        _record_latency(ctx, timings, (name, batch), labels)
        baseline = works[0].name
        if name != baseline and batch and (baseline, batch) in served:
            ctx.record_ratio(timings, (name, batch), (baseline, batch), **labels, baseline=baseline)
        with serving():
            extra_bytes = ctx.peak_memory(work.forward)
            if extra_bytes is not None:
                held_bytes = replace(work, targets=None).held_bytes
                ctx.record(PEAK_MEMORY, held_bytes + extra_bytes, **labels)

    measure_decoding(ctx, works, batches, new_tokens, serving)


def _time_with_tail(ctx: Context, variants: Variants, calls: int | None) -> Timings:
    """Time the variants, and again for longer if that gave too few calls for a percentile."""
    timings = ctx.time(variants)
    wanted_calls = calls or TAIL_CALLS
    if all(len(samples) >= wanted_calls for samples in timings.samples.values()):
        return timings
    round_s = sum(timings[key].value for key in variants)
    if calls or wanted_calls * round_s <= TAIL_LIMIT_S:
        return ctx.time(variants, min_rounds=wanted_calls)
    return timings


def _batch_sizes(ctx: Context, work: Workload, batches: list[int]) -> list[int]:
    """A batch that cannot be resized is served once, as it is."""
    if work.why_fixed:
        ctx.omit(f"other batch sizes for {work.name}", work.why_fixed)
        return [work.samples or 1]
    return batches


def _record_latency(ctx: Context, timings: Timings, key: Hashable, labels: Labels) -> None:
    ctx.record_time(timings, key, **labels)
    if "batch" in labels:
        ctx.record_rate(THROUGHPUT, labels["batch"], "", timings, key, **labels)

    seconds = timings.samples[key]
    if len(seconds) < TAIL_CALLS:
        ctx.omit(
            "the 99th percentile", f"{len(seconds)} calls have none; set `calls: {TAIL_CALLS}`"
        )
        return
    row = ctx.record(TIME_P99, np.quantile(seconds, 0.99), **labels)
    warn(row, f"a percentile of {len(seconds)} calls, with no interval")
