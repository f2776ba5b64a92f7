"""Traces a run of equal blocks once. The first two and the last run, and the others are skipped."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import nn

from torchrig.models.blocks import repeated_blocks
from torchrig.models.functional_module import FunctionalModule
from torchrig.models.pytree import named_tensors

_TRACED = 3


class UnequalBlocks(Exception):
    """The blocks turned out to differ, or there is work between them, so all must be traced."""


class EqualBlocks:
    """The second block of the longest run stands for those that are skipped."""

    def __init__(self, model: FunctionalModule, count_operators: Callable[[], int]) -> None:
        root, names = model.modules[""], {module: name for name, module in model.modules.items()}
        blocks = repeated_blocks(root, Counter(root.modules()), frozen_too=True)
        runs = itertools.groupby((names[b] for b in blocks), lambda n: _form(n, model.modules[n]))
        run = max((list(members) for _, members in runs), key=len, default=[])
        self.skipped = run[_TRACED - 1 : -1]
        self.repeated = run[1] if self.skipped else None
        self._last = run[-1] if self.skipped else None
        self._count_operators = count_operators
        self._seen: tuple[Any, Any, int] | None = None  # its inputs' shapes, its output, its end
        self._calls = 0

    def call(self, name: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if name == self.repeated:
            output = forward(*args, **kwargs)
            if not self._calls:  # or else this is a recomputation
                self._seen = _shapes(args, kwargs), output, self._count_operators()
            return output
        if name in self.skipped:
            if self._seen is None or self._seen[::2] != (
                _shapes(args, kwargs),
                self._count_operators(),
            ):
                raise UnequalBlocks
            self._calls += 1
            return self._seen[1]
        if name == self._last:
            if self._calls != len(self.skipped):
                raise UnequalBlocks
            self._seen = None  # which would keep that output alive
        return forward(*args, **kwargs)


def _form(name: str, block: nn.Module) -> Any:
    """All that may decide a block's work. An attribute that holds its own index does not."""
    parent, _, index = name.rpartition(".")
    settings = [
        (key, value)
        for part in block.modules()
        for key, value in vars(part).items()
        if isinstance(value, bool | int | str | None)
        if not (str(value) == index and any(word in key for word in ("layer", "idx", "index")))
    ]
    weights = [(key, w.shape, w.requires_grad) for key, w in block.named_parameters()]
    return parent, [type(part) for part in block.modules()], weights, settings


def _shapes(args: Any, kwargs: Any) -> dict[str, Any]:
    return {path: (t.shape, t.dtype) for path, t in named_tensors((args, kwargs)).items()}
