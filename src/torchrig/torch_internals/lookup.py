"""Finds one of torch's private names when a feature first needs it."""

import pkgutil
from functools import cache
from typing import Any

import torch

from torchrig.core.errors import RigError


class MissingInTorch(RigError):
    """This version of torch lacks a private name. Only the feature that needs it is lost."""


@cache
def private(path: str, feature: str) -> Any:
    """Return the object at a dotted `path`. If it is missing, the error blames `feature`.

    `feature` starts a sentence, as "Ring attention" does. Some callers ignore the result, and call
    this only to get that error before they patch or set the name.
    """
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        raise _missing(path, feature) from None


def private_attribute(owner: Any, name: str, feature: str) -> Any:
    """A private attribute of a tensor, a module or another of torch's objects."""
    try:
        return getattr(owner, name)
    except AttributeError:
        raise _missing(f"{type(owner).__name__}.{name}", feature) from None


def _missing(path: str, feature: str) -> MissingInTorch:
    return MissingInTorch(
        f"{feature} needs {path}, which torch {torch.__version__} does not have. "
        "Use a version of torch from 2.9 to 2.14, or a newer torchrig."
    )
