"""Checks and times greedy decoding with a KV cache, and the time to the first token."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.checks.tensor_error import relative_error, tolerance
from torchrig.core.formatting import label_text
from torchrig.core.metrics import TOKENS_PER_S, Metric
from torchrig.core.record import Labels
from torchrig.models.user_models import forward_signature, label_arguments
from torchrig.models.workload import Workload
from torchrig.worker.context import BUDGET_S, Context
from torchrig.worker.timing.engine import Variant

FIRST_TOKEN = Metric("time_to_first_token", "s", "lower")
Mode = Callable[[], AbstractContextManager[Any]]  # opens the context that a model is served in


def without_labels(work: Workload) -> Workload:
    """Return the workload with its labels removed, unless its forward requires them."""
    labels = label_arguments(work)
    signature = forward_signature(work.module)
    args = work.args
    positional_names = list(signature.parameters)[: len(args)]
    if positional_names and positional_names[-1] in labels:
        args = args[:-1]
    kwargs = {name: value for name, value in work.kwargs.items() if name not in labels}
    try:
        signature.bind(*args, **kwargs)  # raises if a required argument is now missing
    except TypeError:
        return work
    return replace(work, args=args, kwargs=kwargs)


def cannot_decode(work: Workload) -> str | None:
    """Return the reason why the model cannot decode with a KV cache, or None if it can."""
    if work.token_ids is None:
        return "it takes no tokens"
    if getattr(getattr(work.module, "config", None), "is_encoder_decoder", False):
        return "it is an encoder-decoder"
    cache = _cache_name(work.module)
    if cache is None or "use_cache" not in _forward_arguments(work.module):
        return "its forward takes no `use_cache` with `cache` or `past_key_values`"
    with torch.no_grad():
        output = work.module(work.token_ids[:1], use_cache=True)
    if not isinstance(output, Mapping) or not {"logits", cache} <= output.keys():
        return f"it gives no `logits` and `{cache}`"
    return None


class Decoder:
    """Decodes greedily after a prompt of shape [batch, tokens], and holds the KV cache."""

    def __init__(self, module: nn.Module, prompt: Tensor) -> None:
        self.module = module
        self.prompt = prompt
        self.token = prompt  # what is fed next
        self._cache = None
        self._cache_name = str(_cache_name(module))
        self._options = {}
        if "logits_to_keep" in _forward_arguments(module):
            self._options["logits_to_keep"] = 1

    def prefill(self) -> None:
        """Run the prompt, which gives the first new token."""
        self.forget()
        self.feed(self.prompt)

    def forget(self) -> None:
        self._cache = None

    def decode(self, count: int) -> None:
        for _ in range(count):
            self.feed(self.token)

    def feed(self, tokens: Tensor) -> Tensor:
        """Feed the tokens, and return the next token's logits: [batch, vocabulary]."""
        options = self._options | {self._cache_name: self._cache}
        output = self.module(tokens, use_cache=True, **options)
        self._cache = output[self._cache_name]
        logits = output["logits"][:, -1]
        self.token = logits.argmax(-1, keepdim=True)
        return logits


def _cache_name(module: nn.Module) -> str | None:
    """Return the name of the cache argument, which differs between versions of transformers."""
    for name in ("past_key_values", "cache"):
        if name in _forward_arguments(module):
            return name
    return None


def _forward_arguments(module: Any) -> set[str]:
    if hasattr(module, "get_base_model"):  # peft's wrapper hands its **kwargs to the model inside
        module = module.get_base_model()
    return set(forward_signature(module).parameters)


@dataclass(frozen=True)
class _Case:
    """One model at one batch size."""

    labels: Labels
    decoder: Decoder
    new_tokens: int  # for each sequence

    @property
    def key(self) -> tuple[str, int]:
        return self.labels["model"], self.labels["batch"]


def measure_decoding(
    ctx: Context, works: list[Workload], batches: list[int], new_tokens: int, mode: Mode
) -> None:
    """Time the first token and the decoding of each language model at each batch size."""
    cases = []
    for work in works:
        with ctx.failures.of_model(work.name, part="decoding"):
            cases += _checked_cases(ctx, work, batches, new_tokens)
    cases = [case for case in cases if _fits(ctx, case, mode)]
    if not cases:
        return

    variants = {}
    for case in cases:
        decode = partial(case.decoder.decode, case.new_tokens)
        variants[case.key, "prefill"] = Variant(case.decoder.prefill, context=mode)
        variants[case.key, "decode"] = Variant(decode, setup=case.decoder.prefill, context=mode)
    ctx.progress("decoding")
    timings = ctx.time(variants, BUDGET_S[ctx.preset] * max(1, len(cases) / 2))

    for case in cases:
        ctx.record(FIRST_TOKEN, samples=timings.samples[case.key, "prefill"], **case.labels)
        tokens = case.labels["batch"] * case.new_tokens
        labels = case.labels | {"new": case.new_tokens}
        ctx.record_rate(TOKENS_PER_S, tokens, "", timings, (case.key, "decode"), **labels)


def _fits(ctx: Context, case: _Case, mode: Mode) -> bool:
    """Whether the case's cache fits in memory, beside those of the cases before it."""
    with ctx.failures.out_of_memory(f"decoding with {label_text(case.labels)}"), mode():
        case.decoder.prefill()
        case.decoder.decode(case.new_tokens)
        return True
    # This is reached only if memory ran out, since the context swallows that error.
    case.decoder.forget()
    return False


def _checked_cases(
    ctx: Context, work: Workload, batches: list[int], new_tokens: int
) -> list[_Case]:
    """Return a case for each batch size, or none if the model cannot decode or its cache is wrong.

    The prompt and the new tokens together are as long as the model's own inputs.
    """
    if work.token_ids is None:
        return []
    reason = cannot_decode(work)
    if reason:
        ctx.omit(f"decoding for {work.name}", reason)
        return []
    new_tokens = min(new_tokens, work.token_ids.shape[1] // 2)
    if not new_tokens or not _check_cache(ctx, work, new_tokens):
        return []

    cases = []
    for batch in batches:
        sequences = torch.arange(batch) % work.batch  # a larger batch repeats the model's own
        prompt = work.token_ids[sequences, :-new_tokens]
        labels: Labels = {"model": work.name, "batch": batch, "prompt": prompt.shape[1]}
        cases.append(_Case(labels, Decoder(work.module, prompt), new_tokens))
    return cases


@torch.no_grad()
def _check_cache(ctx: Context, work: Workload, new_tokens: int) -> bool:
    """Check that feeding the last tokens one by one gives the logits of feeding all at once."""
    assert work.token_ids is not None
    text = work.token_ids[:1]
    expected = Decoder(work.module, text).feed(text)

    decoder = Decoder(work.module, text[:, :-new_tokens])
    decoder.prefill()
    for token in text[:, -new_tokens:].split(1, dim=1):
        with_cache = decoder.feed(token)
    # The control feeds only the last token, as if the cache had been lost.
    without_cache = Decoder(work.module, text).feed(text[:, -1:])

    allowed = tolerance(next(work.module.parameters()).dtype)
    error = relative_error(with_cache, expected)
    control_error = relative_error(without_cache, expected)
    matches = ctx.check("decoding with the cache matches", error, allowed, model=work.name)
    caught = ctx.check("cache dropped", control_error, allowed, control=True, model=work.name)
    return matches and caught
