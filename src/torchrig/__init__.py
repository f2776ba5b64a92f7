"""Checked, reproducible PyTorch experiments. Importing this package does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchrig.core.metrics import Metric
    from torchrig.features.accuracy.api import compare
    from torchrig.features.convergence.curves.verdict import compare_curves
    from torchrig.features.forecast.api import forecast
    from torchrig.models.flop_counter import add_flops
    from torchrig.study.load import load
    from torchrig.worker.context import Context
    from torchrig.worker.timing.engine import Variant, measure

__version__ = "0.2.0"
__all__ = [
    "Context",
    "Metric",
    "Variant",
    "add_flops",
    "compare",
    "compare_curves",
    "forecast",
    "load",
    "measure",
]

# The module that defines each public name. It is imported only when that name is first used.
_HOMES = {
    "Context": "torchrig.worker.context",
    "Metric": "torchrig.core.metrics",
    "Variant": "torchrig.worker.timing.engine",
    "add_flops": "torchrig.models.flop_counter",
    "compare": "torchrig.features.accuracy.api",
    "compare_curves": "torchrig.features.convergence.curves.verdict",
    "forecast": "torchrig.features.forecast.api",
    "load": "torchrig.study.load",
    "measure": "torchrig.worker.timing.engine",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module("torchrig.testing")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
