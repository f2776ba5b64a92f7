"""Loads the functions that a `kernels` entry names, and makes their inputs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torchrig.core import locations
from torchrig.core.errors import RigError
from torchrig.core.sources import load_function
from torchrig.features.accuracy.functions.diagnose import as_function
from torchrig.features.kernels.checking import COMPILED, REFERENCE, Function
from torchrig.models.catalog import call_with, seeded

_OUR_LABELS = ("kernel", "direction", "dtype")


def load_functions(
    reference: str | None, candidates: Mapping[str, str], inputs: str | None
) -> tuple[dict[str, Function], Function]:
    """Return the reference and the candidates by name, and the function that makes inputs."""
    if not (reference and inputs):
        raise RigError("`kernels` needs both `reference` and `inputs`, each as FILE.py:FUNCTION.")
    for name in (REFERENCE, COMPILED):
        if name in candidates:
            raise RigError(
                f"No candidate may be called {name!r}, which is a kernel's label already."
            )

    sources = {REFERENCE: reference, **candidates}
    functions = {name: as_function(_load(source)) for name, source in sources.items()}
    return functions, _load(inputs)


def build_inputs(make_inputs: Function, size: dict[str, Any], seed: int) -> Any:
    """Call the user's `inputs` function with one entry of `sizes`."""
    for key, value in size.items():
        if key in _OUR_LABELS or not isinstance(value, int | float | str):
            raise RigError(
                f"`sizes` has {key}: {value}. A size's keys become labels, so each must hold one "
                f"number or word, and none may be {', '.join(_OUR_LABELS)}."
            )
    with seeded(seed):
        return call_with("`inputs`", make_inputs, size)


def _load(source: str) -> Function:
    """Load FILE.py:FUNCTION."""
    file, _, name = source.rpartition(":")
    return load_function(locations.expand(file, Path.cwd()), name)
