"""Serving a model: a forward pass without labels, and greedy decoding with a key-value cache."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.models.user_models import forward_signature, label_arguments
from torchrig.models.workload import Workload


def without_labels(work: Workload) -> Workload:
    """As it is, if its forward cannot do without them."""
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
        """From the prompt to the first new token."""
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
    """transformers has used both."""
    return next((name for name in ("past_key_values", "cache") if name in _accepted(module)), None)


def _accepted(module: nn.Module) -> set[str]:
    """peft's wrapper hands its **kwargs to the model inside."""
    inner: Any = module.get_base_model() if hasattr(module, "get_base_model") else module  # type: ignore[operator]
    return set(forward_signature(inner).parameters)
