"""Replaces functions of torch.nn.functional while a model runs."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn import functional as F


class PatchedFunctions:
    """Within `active()`, each function named in `stand_ins` is replaced by its stand-in.

    A function is replaced in torch.nn.functional, and also in each of the model's source files (its
    Python modules) that imported it by name. A TorchFunctionMode would not do: it would miss
    recomputation in backward, and torch's own calls of these functions.
    """

    def __init__(self, module: nn.Module, stand_ins: Mapping[str, Callable[..., Any]]) -> None:
        model_files = {sys.modules.get(type(part).__module__) for part in module.modules()} - {None}
        self._stand_ins: dict[tuple[Any, str], Callable[..., Any]] = {}  # by file and name
        for name, stand_in in stand_ins.items():
            for file in (*model_files, F):
                if vars(file).get(name) is getattr(F, name):
                    self._stand_ins[file, name] = stand_in

    @contextmanager
    def active(self) -> Iterator[None]:
        originals = {(file, name): getattr(file, name) for file, name in self._stand_ins}
        _install(self._stand_ins)
        try:
            yield
        finally:
            _install(originals)


def _install(functions: Mapping[tuple[Any, str], Callable[..., Any]]) -> None:
    for (file, name), function in functions.items():
        setattr(file, name, function)
