"""Python runs this file as it starts, since the sandbox puts its folder first on sys.path.

The interpreter may be another one than ours. So torchrig is loaded from its path, and the folder
around it, which may hold our own torch, stays off sys.path.
"""

import importlib.machinery
import importlib.util
import os
import sys
import traceback

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load_module(spec: importlib.machinery.ModuleSpec) -> None:
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])  # type: ignore[union-attr]


def _activate_sandbox() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        raise RuntimeError(f"torchrig needs Python 3.10 or later, and {sys.executable} is older.")
    sys.path.remove(_HERE)
    # This file has taken the place of any sitecustomize that the environment has, so run that too.
    hidden_sitecustomize = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden_sitecustomize:
        _load_module(hidden_sitecustomize)
    package = os.path.join(os.path.dirname(os.path.dirname(_HERE)), "__init__.py")
    _load_module(importlib.util.spec_from_file_location("torchrig", package))  # type: ignore[arg-type]
    importlib.import_module("torchrig.sandbox.inside").activate()


try:
    _activate_sandbox()
except Exception:  # Python would only print this, and run the script unwatched
    traceback.print_exc()
    os._exit(1)
