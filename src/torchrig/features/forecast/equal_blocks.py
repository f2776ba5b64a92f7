"""Traces a run of equal blocks once, so that a deep model takes no longer than a shallow one.

The first two blocks and the last one run, and the others are skipped. The second stands for those
that are skipped, since the first and the last have other neighbours.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from torchrig.models.blocks import repeated_blocks
from torchrig.models.functional_module import FunctionalModule
from torchrig.models.pytree import named_tensors


class UnequalBlocks(Exception):
    """The blocks turned out to differ, or there is work between them, so all must be traced."""


class _RepresentativeCall(NamedTuple):
    input_shapes: dict[str, Any]
    output: Any
    operator_count: int  # in the trace, when it returned


class EqualBlocks:
    """Skips most of the longest run of equal blocks. `representative` stands for the `skipped`."""

    def __init__(self, model: FunctionalModule, count_operators: Callable[[], int]) -> None:
        run = _longest_equal_run(model)
        self.skipped = run[2:-1]  # all but the first two and the last
        self.representative = run[1] if self.skipped else None
        self._last_block = run[-1] if self.skipped else None
        self._count_operators = count_operators
        self._representative_call: _RepresentativeCall | None = None
        self._skipped_calls = 0

    def call(self, name: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run module `name`. A skipped block returns the representative's output instead.

        This raises UnequalBlocks if the representative turns out not to stand for the others.
        """
        if name == self.representative:
            output = forward(*args, **kwargs)
            if not self._skipped_calls:  # or else this is a recomputation
                self._representative_call = _RepresentativeCall(
                    _input_shapes(args, kwargs), output, self._count_operators()
                )
            return output

        if name in self.skipped:
            earlier = self._representative_call
            if earlier is None or earlier.input_shapes != _input_shapes(args, kwargs):
                raise UnequalBlocks
            if earlier.operator_count != self._count_operators():  # there is work between blocks
                raise UnequalBlocks
            self._skipped_calls += 1
            return earlier.output

        if name == self._last_block:
            if self._skipped_calls != len(self.skipped):
                raise UnequalBlocks
            self._representative_call = None  # which would keep that output alive
        return forward(*args, **kwargs)


def _longest_equal_run(model: FunctionalModule) -> list[str]:
    root = model.modules[""]
    names = {module: name for name, module in model.modules.items()}
    blocks = repeated_blocks(root, Counter(root.modules()), frozen_too=True)

    runs = []
    for _, members in itertools.groupby(blocks, lambda block: _structure(names[block], block)):
        runs.append([names[block] for block in members])
    return max(runs, key=len, default=[])


def _structure(name: str, block: nn.Module) -> Any:
    """Return all that may decide a block's work. Blocks count as equal if this is equal.

    An attribute that only holds the block's own position, such as `layer_idx`, is left out.
    """
    parent, _, index = name.rpartition(".")
    settings = []
    for module in block.modules():
        for key, value in vars(module).items():
            if not isinstance(value, bool | int | str | None):
                continue
            is_named_as_index = any(word in key for word in ("layer", "idx", "index"))
            is_own_position = is_named_as_index and str(value) == index
            if not is_own_position:
                settings.append((key, value))

    classes = [type(module) for module in block.modules()]
    weights = [
        (key, weight.shape, weight.requires_grad) for key, weight in block.named_parameters()
    ]
    return parent, classes, weights, settings


def _input_shapes(args: Any, kwargs: Any) -> dict[str, Any]:
    tensors = named_tensors((args, kwargs))
    return {path: (tensor.shape, tensor.dtype) for path, tensor in tensors.items()}
