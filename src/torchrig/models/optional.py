"""Imports the packages that only some models need."""

import importlib
from typing import Any

from torchrig.core.errors import RigError


def need(module: str, package: str) -> Any:
    """Import `module`, or raise an error that says how to install `package`, which provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        top_level_module = module.partition(".")[0]
        if error.name != top_level_module:
            raise  # the package is installed, and something else is missing
        raise RigError(
            f"This needs {package}. On the host, run `pip install {package}`. For a container, "
            f"add it to the config as `container: {{packages: [{package}]}}`."
        ) from None
