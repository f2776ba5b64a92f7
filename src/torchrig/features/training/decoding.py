"""Checks and times greedy decoding with a KV cache, and the time to the first token."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.checks.tensor_error import relative_error, tolerance
from torchrig.core.metrics import TOKENS_PER_S, Metric
from torchrig.core.record import Labels
from torchrig.models.user_models import forward_signature, label_arguments
from torchrig.models.workload import Workload
from torchrig.worker.context import BUDGET_S, Context
from torchrig.worker.timing.engine import Variant


def without_labels(work: Workload) -> Workload:
    """The workload with its labels removed, unless its forward requires them."""
    labels, signature = label_arguments(work), forward_signature(work.module)
    positional, args = list(signature.parameters)[: len(work.args)], work.args
    if positional and positional[-1] in labels:
        args = args[:-1]
    kwargs = {name: value for name, value in work.kwargs.items() if name not in labels}
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return work
    return replace(work, args=args, kwargs=kwargs)


def cannot_decode(work: Workload) -> str | None:
    if work.token_ids is None:
        return "it takes no tokens"
    if getattr(getattr(work.module, "config", None), "is_encoder_decoder", False):
        return "it is an encoder-decoder"
    cache = _cache_name(work.module)
    if cache is None or "use_cache" not in _accepted(work.module):
        return "its forward takes no `use_cache` with `cache` or `past_key_values`"
    with torch.no_grad():
        output = work.module(work.token_ids[:1], use_cache=True)
    if not isinstance(output, Mapping) or not {"logits", cache} <= output.keys():
        return f"it gives no `logits` and `{cache}`"
    return None


class Decoder:
    def __init__(self, module: nn.Module, prompt: Tensor) -> None:
        self.module, self.prompt = module, prompt
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in _accepted(module) else {}
        self._cache_name, self._cache = str(_cache_name(module)), None
        self.token = prompt

    def prefill(self) -> None:
        """Run the prompt, which gives the first new token."""
        self._cache = None
        self.feed(self.prompt)

    def decode(self, count: int) -> None:
        for _ in range(count):
            self.feed(self.token)

    def feed(self, tokens: Tensor) -> Tensor:
        """Gives the logits of the token after these."""
        options = self._options | {self._cache_name: self._cache}
        output = self.module(tokens, use_cache=True, **options)
        logits, self._cache = output["logits"][:, -1], output[self._cache_name]
        self.token = logits.argmax(-1, keepdim=True)
        return logits


def _cache_name(module: nn.Module) -> str | None:
    """The name of the cache argument, which differs between versions of transformers."""
    return next((name for name in ("past_key_values", "cache") if name in _accepted(module)), None)


def _accepted(module: nn.Module) -> set[str]:
    """peft's wrapper hands its **kwargs to the model inside."""
    inner: Any = module.get_base_model() if hasattr(module, "get_base_model") else module  # type: ignore[operator]
    return set(forward_signature(inner).parameters)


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
