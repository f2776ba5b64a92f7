"""All that an experiment needs to check and time a parallel strategy. See docs/strategies.md."""

from torchrig.checks.step import Comparison, StepReference
from torchrig.checks.tensor_error import tolerance, worst_error
from torchrig.features.parallel.data.layouts import data_parallel_layout, record_scaling
from torchrig.features.parallel.layout import Layout
from torchrig.features.parallel.protocol import ParallelStrategy
from torchrig.features.parallel.runner import measure_strategies
from torchrig.features.parallel.traffic import Traffic
from torchrig.models.catalog import load as load_model
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload
from torchrig.worker.context import Context

__all__ = [
    "Comparison",
    "Context",
    "Layout",
    "ParallelStrategy",
    "StepReference",
    "Traffic",
    "Trainer",
    "Workload",
    "data_parallel_layout",
    "load_model",
    "measure_strategies",
    "record_scaling",
    "tolerance",
    "worst_error",
]
