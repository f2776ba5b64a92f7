"""Gives a block that numbers its own tokens, from 0, their positions in the whole sequence.

Such a block calls `torch.arange(tokens)`, or slices a table as in `self.cos[:tokens]`. A run on the
whole sequence shows on which lines it does so.
"""

import sys
from collections.abc import Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Line = tuple[CodeType, int]


class Positions(TorchFunctionMode):
    """Without `own` positions, it only notes the lines that count to `tokens`."""

    def __init__(self, lines: set[Line], tokens: int, own: Tensor | None = None) -> None:
        super().__init__()
        self.lines, self.tokens, self.own = lines, tokens, own

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is not torch.arange and func is not Tensor.__getitem__:
            return result
        caller = sys._getframe(1)
        line = caller.f_code, caller.f_lineno
        if self.own is None:
            if _counts_to(self.tokens, func, args, result):
                self.lines.add(line)
            return result
        if line not in self.lines or not _counts_to(len(self.own), func, args, result):
            return result
        if func is torch.arange:
            return result[:1] + self.own.to(result)
        table, index = args[0], list(_as_tuple(args[1]))
        (at,) = _slices(index, len(self.own))
        index[at] = (index[at].start or 0) + self.own.to(table.device)
        return table[tuple(index)]


def _counts_to(length: int, func: Any, args: Any, result: Tensor) -> bool:
    """A table is a weight, or a tensor with no gradient."""
    if func is torch.arange:
        return len(result) == length
    is_table = isinstance(args[0], nn.Parameter) or not args[0].requires_grad
    return is_table and len(_slices(_as_tuple(args[1]), length)) == 1


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _slices(index: Sequence[Any], length: int) -> list[int]:
    """The parts of `index` that take `length` rows."""
    return [
        at
        for at, part in enumerate(index)
        if isinstance(part, slice) and isinstance(part.stop, int) and part.step is None
        if part.stop - (part.start or 0) == length
    ]
