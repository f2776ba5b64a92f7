"""Runs inside the script: saves objects together with the script's own code.

The script's helper files are saved whole, with whatever else they hold: locks, open files, loaders.
None of that may stop a model from being saved, so such objects are replaced by stand-ins.
"""

import inspect
import io
import marshal
import sys
import threading
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from torchrig.core import sources
from torchrig.models.optional import need

_LOCKS = (type(threading.Lock()), type(threading.RLock()))


class CopyableLock(type(threading.RLock())):  # type: ignore[misc]
    """Stands for any of the script's locks. A copy is a new lock, which nobody holds."""

    def __reduce__(self) -> tuple[Any, ...]:
        return CopyableLock, ()


class LeftBehind:
    """Stands for an object that could not be saved, and raises only if the model uses it."""

    def __init__(self, kind: str) -> None:
        self.left_behind_kind = kind

    def __getattr__(self, name: str) -> NoReturn:
        # Copying and torch both probe objects for attributes, so this must be an AttributeError.
        kind = vars(self).get("left_behind_kind")
        raise AttributeError(f"The model uses `{name}` of a {kind} that cannot leave its script")


def save(contents: Any, file: Path) -> None:
    """Write `contents` for `torch.load`, with the script's own modules as code and not by name."""
    cloudpickle = need("cloudpickle", "cloudpickle")
    for module in list(sys.modules.values()):
        source = vars(module).get("__file__") if inspect.ismodule(module) else None
        if source and str(sources.as_imported(source)) in sources.loaded:
            cloudpickle.register_pickle_by_value(module)

    class Pickler(cloudpickle.Pickler):  # type: ignore[name-defined]
        def reducer_override(self, value: Any) -> Any:
            reduced = _reduce_special(value)
            if reduced is NotImplemented:
                reduced = super().reducer_override(value)
            is_plain = not isinstance(value, type | Tensor | nn.Module) and not callable(value)
            if reduced is NotImplemented and is_plain and type(value) not in self.dispatch_table:
                return _reduce_or_leave_behind(value)
            return reduced

    torch.save(contents, file, pickle_module=SimpleNamespace(Pickler=Pickler, __name__="pickle"))


def _reduce_special(value: Any) -> Any:
    """Return how to rebuild `value`, in `__reduce__`'s form, or NotImplemented for the default."""
    if isinstance(value, CodeType):
        # cloudpickle would drop the file's name, by which the accuracy compare points at a line.
        return marshal.loads, (marshal.dumps(value),)
    if isinstance(value, _LOCKS):
        return CopyableLock, ()
    if type(value) is threading.local:
        return SimpleNamespace, (), dict(vars(value))
    if inspect.ismethod(value) and value.__name__ == "apply" and inspect.isclass(value.__self__):
        # Look an autograd function's `apply` up at loading, since the recorder has patched it here.
        return getattr, (value.__self__, "apply")
    if _is_log(value):
        return io.StringIO, ()  # the model will run outside the sandbox, and must not write there
    return NotImplemented


def _is_log(value: Any) -> bool:
    """Whether it is a text file that is closed or open for writing, other than stdout or stderr."""
    if not isinstance(value, io.TextIOWrapper) or value in (sys.stdout, sys.stderr):
        return False
    return value.closed or value.writable()


def _reduce_or_leave_behind(value: Any) -> Any:
    try:
        return value.__reduce_ex__(torch.serialization.DEFAULT_PROTOCOL)
    except Exception:  # each class refuses in its own way
        return LeftBehind, (type(value).__name__,)
