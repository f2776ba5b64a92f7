"""A language model's time to its first token, and its speed while decoding with a cache."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from torchrig.metrics import TOKENS_PER_S, Metric
from torchrig.models.decoding import Decoder, cannot_decode
from torchrig.models.workload import Workload
from torchrig.numerics.errors import relative_error, tolerance
from torchrig.record import Labels
from torchrig.timing.engine import Variant
from torchrig.worker.context import BUDGET_S, Context

FIRST_TOKEN = Metric("time_to_first_token", "s", "lower")
Mode = Callable[[], AbstractContextManager[Any]]


def measure_decoding(
    ctx: Context, works: list[Workload], batches: list[int], new_tokens: int, mode: Mode
) -> None:
    """The prompt and the new tokens together are as long as the model's own inputs."""
    variants, planned = {}, []
    for work in works:
        if reason := cannot_decode(work):
            if work.token_ids is not None:
                ctx.omit(f"decoding for {work.name}", reason)
            continue
        assert work.token_ids is not None
        count = min(new_tokens, work.token_ids.shape[1] // 2)
        if not count or not _cache_is_right(ctx, work, count):
            continue
        for batch in batches:
            prompt = work.token_ids[torch.arange(batch) % work.batch, :-count]
            decoder, key = Decoder(work.module, prompt), (work.name, batch)
            variants[key, "prefill"] = Variant(decoder.prefill, context=mode)
            variants[key, "decode"] = Variant(partial(decoder.decode, count), decoder.prefill, mode)
            labels: Labels = {"model": work.name, "batch": batch, "prompt": prompt.shape[1]}
            planned.append((key, labels, count))
    if not variants:
        return
    ctx.progress("decoding")
    timings = ctx.time(variants, BUDGET_S[ctx.preset] * max(1, len(planned) / 2))
    for key, labels, count in planned:
        ctx.record(FIRST_TOKEN, samples=timings.samples[key, "prefill"], **labels)
        tokens = labels["batch"] * count
        ctx.record_rate(TOKENS_PER_S, tokens, "", timings, (key, "decode"), **labels, new=count)


@torch.no_grad()
def _cache_is_right(ctx: Context, work: Workload, count: int) -> bool:
    """Feeding the last tokens one by one must give the logits of feeding all at once."""
    assert work.token_ids is not None
    text, allowed = work.token_ids[:1], tolerance(next(work.module.parameters()).dtype)
    expected = Decoder(work.module, text).feed(text)
    decoder = Decoder(work.module, text[:, :-count])
    decoder.prefill()
    logits = [decoder.feed(token) for token in text[:, -count:].split(1, dim=1)][-1]
    forgetful = Decoder(work.module, text).feed(text[:, -1:])
    error, control = relative_error(logits, expected), relative_error(forgetful, expected)
    matches = ctx.check("decoding with the cache matches", error, allowed, model=work.name)
    caught = ctx.check("cache dropped", control, allowed, control=True, model=work.name)
    return matches and caught
