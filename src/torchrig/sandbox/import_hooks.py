"""Calls a function once a module has been imported, without importing it."""

import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], None]


class _Finder:
    """An entry of sys.meta_path that lets Python find a module, and wraps that module's loader."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callback]] = defaultdict(list)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # The callbacks are taken out for a moment, because the search below asks this finder again.
        callbacks = self.waiting.pop(name, None)
        if not callbacks:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:  # a library may only be asking whether the module exists
            self.waiting[name] = callbacks
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_call(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # one loader may serve several modules
                for callback in self.waiting.pop(name, []):
                    callback(module)

        spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec


_finder = _Finder()


def after_import(name: str, callback: Callback) -> None:
    """Call `callback` with the module `name` once it is imported, or now if it already is."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _finder.waiting[name].append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
