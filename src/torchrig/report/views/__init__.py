"""For each built-in experiment, the sentences, plots and tables that are computed from its rows."""

from collections.abc import Callable, Iterator

from torchrig.report.document import Item
from torchrig.report.views import (
    accuracy,
    collectives,
    data_parallel,
    hardware,
    model_parallel,
    precision,
    profiler,
    tensor_parallel,
)
from torchrig.results.records import Part

VIEWS: dict[str, Callable[[Part], Iterator[Item]]] = {
    "accuracy": accuracy.view,
    "collectives": collectives.view,
    "data_parallel": data_parallel.view,
    "hardware": hardware.view,
    "model_parallel": model_parallel.view,
    "precision": precision.view,
    "profiler": profiler.view,
    "tensor_parallel": tensor_parallel.view,
}


def names() -> list[str]:
    return list(VIEWS)
