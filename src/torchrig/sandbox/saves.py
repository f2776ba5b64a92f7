"""Runs inside the script: notices when it saves a checkpoint, or any other binary file."""

import builtins
import functools
import io
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torchrig.sandbox.import_hooks import after_import

_listeners: list[Callable[[], None]] = []
# Functions that open their files in C++ or Rust, by module.
_NATIVE_WRITERS = {
    "torch": (
        *("save", "serialization.save", "export.save"),
        *("jit.save", "jit.RecursiveScriptModule.save"),
    ),
    "safetensors.torch": ("save_file",),
    "safetensors.numpy": ("save_file",),
}


def install() -> None:
    """Call this early, before a library has taken its own reference to one of the functions."""
    builtins.open = io.open = _NotingOpen(io.open)
    for module, names in _NATIVE_WRITERS.items():
        after_import(module, functools.partial(_note_calls, names))


def on_save(listener: Callable[[], None]) -> None:
    _listeners.append(listener)


class _NotingOpen:
    """Like the built-in `open`, and unlike a function, this does not bind as a class's method."""

    def __init__(self, real_open: Callable[..., Any]) -> None:
        functools.update_wrapper(self, real_open)
        self.__module__ = "io"
        self._real_open = real_open

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "b" in mode and set(mode) & set("wx") and not isinstance(file, int):
            _announce()
        return self._real_open(file, mode, *args, **kwargs)

    def __reduce__(self) -> str:
        return "open"


def _note_calls(names: tuple[str, ...], module: ModuleType) -> None:
    for dotted in names:
        *owners, name = dotted.split(".")
        owner = functools.reduce(getattr, owners, module)
        setattr(owner, name, _announcing(getattr(owner, name)))


def _announcing(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def announcing(*args: Any, **kwargs: Any) -> Any:
        _announce()
        return save(*args, **kwargs)

    return announcing


def _announce() -> None:
    for listener in _listeners:
        listener()
