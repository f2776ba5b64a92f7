"""Gives a block that numbers its own tokens, from 0, their positions in the whole sequence.

Such a block calls `torch.arange(tokens)`, or slices a table as in `self.cos[:tokens]`. On a part of
the sequence, both give the wrong positions. `FindPositionLines` watches a run on the whole sequence
and notes the source lines that do so. `UseTruePositions` corrects the results of those lines.
"""

import sys
from collections.abc import Container, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

SourceLine = tuple[CodeType, int]


class FindPositionLines(TorchFunctionMode):
    """Adds to `lines` every source line that makes or looks up `tokens` positions."""

    def __init__(self, lines: set[SourceLine], tokens: int) -> None:
        super().__init__()
        self.lines = lines
        self.tokens = tokens

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if _may_number_tokens(func) and _counts_to(self.tokens, func, args, result):
            self.lines.add(_calling_line())
        return result


class UseTruePositions(TorchFunctionMode):
    """Makes `lines` use `positions`, which has the place of each of this rank's tokens."""

    def __init__(self, lines: Container[SourceLine], positions: Tensor) -> None:
        super().__init__()
        self.lines = lines
        self.positions = positions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not _may_number_tokens(func) or _calling_line() not in self.lines:
            return result
        local_tokens = len(self.positions)
        if not _counts_to(local_tokens, func, args, result):
            return result

        if func is torch.arange:
            start = result[:1]
            return start + self.positions.to(result)

        # The call is `table[index]`. Its slice is replaced by the rows at the true positions.
        table = args[0]
        index = list(_as_tuple(args[1]))
        (place,) = _slices_of_length(index, local_tokens)
        start = index[place].start or 0
        index[place] = start + self.positions.to(table.device)
        return table[tuple(index)]


def _may_number_tokens(func: Any) -> bool:
    return func is torch.arange or func is Tensor.__getitem__


def _calling_line() -> SourceLine:
    """Return the model's line that led to the `__torch_function__` which calls this."""
    frame = sys._getframe(2)
    return frame.f_code, frame.f_lineno


def _counts_to(length: int, func: Any, args: Any, result: Tensor) -> bool:
    """Whether a call makes a range of `length` numbers, or slices `length` rows from a table.

    A table is a weight, or a tensor with no gradient.
    """
    if func is torch.arange:
        return len(result) == length
    tensor, index = args
    is_table = isinstance(tensor, nn.Parameter) or not tensor.requires_grad
    return is_table and len(_slices_of_length(_as_tuple(index), length)) == 1


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _slices_of_length(index: Sequence[Any], length: int) -> list[int]:
    """Return the places in `index` of the slices that take `length` rows."""
    places = []
    for place, item in enumerate(index):
        is_plain_slice = (
            isinstance(item, slice) and isinstance(item.stop, int) and item.step is None
        )
        if is_plain_slice and item.stop - (item.start or 0) == length:
            places.append(place)
    return places
