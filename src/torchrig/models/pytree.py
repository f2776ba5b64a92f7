"""Finds the tensors in nested inputs and outputs: containers, dataclasses and cache objects.

Each tensor has a path, which is written as Python would reach it: `input[0]` or `output.logits`.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from enum import Enum
from types import ModuleType
from typing import Any

from torch import Tensor, nn

IsLeaf = Callable[[str, Any], bool]  # takes a path and a container


def map_tensors(
    function: Callable[[str, Any], Any], value: Any, path: str = "", is_leaf: IsLeaf | None = None
) -> Any:
    """Return a copy of `value` in which each tensor is replaced by `function(path, tensor)`.

    Plain objects, such as key-value caches, are copied too, so a call that changes the copy
    leaves the original alone. A container for which `is_leaf` is true goes to `function` whole.
    """
    return _map(function, value, path, {}, is_leaf)


def named_tensors(value: Any, path: str = "") -> dict[str, Tensor]:
    """Return the tensors in `value` by their paths, which all start with `path`."""
    tensors: dict[str, Tensor] = {}
    map_tensors(tensors.setdefault, value, path)
    return tensors


def _map(
    function: Callable[[str, Any], Any],
    value: Any,
    path: str,
    copies: dict[int, Any],
    is_leaf: IsLeaf | None,
) -> Any:
    """`copies` holds each object's copy by the original's id, so that a cycle ends."""
    if isinstance(value, Tensor) or (is_leaf and is_leaf(path, value)):
        return function(path, value)
    if id(value) in copies:
        return copies[id(value)]

    if isinstance(value, tuple | list):
        items = [
            _map(function, item, f"{path}[{index}]", copies, is_leaf)
            for index, item in enumerate(value)
        ]
        is_named_tuple = hasattr(value, "_fields")
        return type(value)(*items) if is_named_tuple else type(value)(items)

    if isinstance(value, Mapping) and hasattr(value, "__setitem__"):
        result = copies[id(value)] = copy.copy(value)
        for key, item in value.items():
            result[key] = _map(function, item, f"{path}.{key}", copies, is_leaf)
        return result

    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        attributes = [field.name for field in dataclasses.fields(value)]
    elif _is_plain_object(value):
        attributes = list(vars(value))
    else:
        return value
    result = copies[id(value)] = copy.copy(value)
    for name in attributes:
        item = _map(function, getattr(value, name), f"{path}.{name}", copies, is_leaf)
        object.__setattr__(result, name, item)  # which also works on a frozen dataclass
    return result


def _is_plain_object(value: Any) -> bool:
    """Say whether `value` merely holds data in its attributes, as a key-value cache does."""
    is_code = isinstance(value, nn.Module | Enum | ModuleType) or callable(value)
    is_from_library = type(value).__module__.partition(".")[0] in ("builtins", "logging", "torch")
    return hasattr(value, "__dict__") and not is_code and not is_from_library
