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
        "save",
        "serialization.save",
        "export.save",
        "jit.save",
        "jit.RecursiveScriptModule.save",
    ),
    "safetensors.torch": ("save_file",),
    "safetensors.numpy": ("save_file",),
}


def install() -> None:
    """Wrap `open` and the libraries' save functions, so that they call the listeners.

    Call this early, before a library has taken its own reference to one of the functions.
    """
    announcing_open = _AnnouncingOpen(io.open)
    builtins.open = announcing_open
    io.open = announcing_open
    for module, names in _NATIVE_WRITERS.items():
        after_import(module, functools.partial(_wrap_writers, names))


def on_save(listener: Callable[[], None]) -> None:
    """Have `listener` called just before each save."""
    _listeners.append(listener)


class _AnnouncingOpen:
    """Replaces `open`, and announces each file that is opened for writing in binary mode.

    This is an object and not a function, because a Python function turns into a method when a class
    keeps it as an attribute. The built-in `open` does not, so its replacement must not either.
    """

    def __init__(self, real_open: Callable[..., Any]) -> None:
        functools.update_wrapper(self, real_open)
        self.__module__ = "io"
        self._real_open = real_open

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        # A file that is given as an int is a descriptor, and so was opened earlier.
        if "b" in mode and set(mode) & set("wx") and not isinstance(file, int):
            _announce_save()
        return self._real_open(file, mode, *args, **kwargs)

    def __reduce__(self) -> str:
        """Pickle this as the name `io.open`, like the function that it replaces."""
        return "open"


def _wrap_writers(dotted_names: tuple[str, ...], module: ModuleType) -> None:
    for dotted_name in dotted_names:
        *owner_names, function_name = dotted_name.split(".")
        owner = functools.reduce(getattr, owner_names, module)
        setattr(owner, function_name, _with_announcement(getattr(owner, function_name)))


def _with_announcement(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def announce_and_save(*args: Any, **kwargs: Any) -> Any:
        _announce_save()
        return save(*args, **kwargs)

    return announce_and_save


def _announce_save() -> None:
    for listener in _listeners:
        listener()
