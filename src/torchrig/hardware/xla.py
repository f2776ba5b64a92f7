"""Support for torch-xla, whose tensors are lazy: operators run only when a graph is compiled.

This module also stands in for the `torch.xla` that `torch.get_device_module` does not have.
"""

import importlib.util
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from torchrig.core.errors import RigError
from torchrig.torch_internals import backends


@dataclass(frozen=True)
class XlaCounters:
    """What XLA has done so far. Subtract two readings to get what it did between them."""

    compilations: int
    compile_s: float
    executions: int
    fallbacks: Counter[str]  # operators that XLA lacks, and that torch ran on the CPU instead

    def __sub__(self, earlier: "XlaCounters") -> "XlaCounters":
        return XlaCounters(
            **{name: now - getattr(earlier, name) for name, now in vars(self).items()}
        )


def is_installed() -> bool:
    return importlib.util.find_spec("torch_xla") is not None


def is_in_use() -> bool:
    return "torch_xla" in sys.modules and backends.is_xla_initialized(_torch_xla())


def select() -> torch.device:
    """Start XLA's runtime, and return its device. Call this before the first backward pass."""
    return torch.device(_torch_xla().device())


def keep_float32() -> None:
    """Keep float32 matmuls in float32, which a TPU would otherwise run in bfloat16."""
    backends.set_xla_matmul_precision(_torch_xla(), "highest")


def hardware() -> str:
    """What XLA compiles for: CPU or TPU, for example."""
    return str(_torch_xla().runtime.device_type())


def device_kind() -> str:
    return str(_torch_xla().core.xla_model.xla_device_kind())


def end_graph() -> None:
    """Start computing every tensor that is still alive. A result that was dropped never runs."""
    _torch_xla().sync()


def synchronize() -> None:
    """Wait for the device. `sync(wait=True)` alone returns once the graph has been handed over."""
    end_graph()
    _torch_xla().core.xla_model.wait_device_ops()


def as_one_graph(call: Callable[[], object]) -> Callable[[], object]:
    """Wrap `call` so that each call is a graph of its own.

    If several equal calls shared one graph, XLA would compute only one of them.
    """

    def run() -> object:
        result = call()
        end_graph()
        return result

    return run


def counters() -> XlaCounters:
    metrics = _torch_xla().debug.metrics
    compilations, compile_ns, _ = metrics.metric_data("CompileTime") or (0, 0, ())
    fallback_names = [name for name in metrics.counter_names() if name.startswith("aten::")]
    return XlaCounters(
        compilations=compilations,
        compile_s=compile_ns / 1e9,
        executions=metrics.counter_value("ExecuteComputation") or 0,
        fallbacks=Counter({name: metrics.counter_value(name) for name in fallback_names}),
    )


@cache
def _torch_xla() -> Any:
    try:
        import torch_xla.core.xla_model
        import torch_xla.debug.metrics
    except ImportError as error:
        raise RigError(
            f"torch-xla cannot be loaded beside torch {torch.__version__}: {error}. Its version"
            " must be torch's, and Python's lib folder may need to be on LD_LIBRARY_PATH."
        ) from None
    _let_grus_run_on_the_cpu()
    return torch_xla


def _let_grus_run_on_the_cpu() -> None:
    """Make a GRU use torch's own `forward` while its weights are on the CPU.

    torch-xla replaces nn.GRU with a class that takes only XLA tensors, but the reference model of
    a check runs on the CPU.
    """
    from torch_xla.experimental.gru import GRU

    xla_forward = GRU.forward
    plain_forward = GRU.__base__.forward

    def forward(self: Any, input: Any, hx: Any = None) -> Any:
        if self.weight_ih_l0.device.type == "xla":
            return xla_forward(self, input, hx)
        return plain_forward(self, input, hx)

    GRU.forward = forward
