"""What your own experiment needs beyond its `ctx`. See docs/own-experiments.md."""

from torchrig.checks.tensor_error import tolerance, worst_error
from torchrig.core.metrics import (
    FLOPS_PER_STEP,
    GFLOPS,
    MFU,
    PEAK_MEMORY,
    RELATIVE_ERROR,
    THROUGHPUT,
    TOKENS_PER_S,
    Metric,
)
from torchrig.hardware.devices import torch_defaults
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload
from torchrig.worker.context import Context
from torchrig.worker.timing.engine import Variant

__all__ = [
    "FLOPS_PER_STEP",
    "GFLOPS",
    "MFU",
    "PEAK_MEMORY",
    "RELATIVE_ERROR",
    "THROUGHPUT",
    "TOKENS_PER_S",
    "Context",
    "Metric",
    "Trainer",
    "Variant",
    "Workload",
    "tolerance",
    "torch_defaults",
    "worst_error",
]
