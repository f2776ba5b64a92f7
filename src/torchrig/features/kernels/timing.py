"""Times checked kernels in turns, forward and backward, and places them on the roofline."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from torchrig.core.metrics import GFLOPS, PEAK_MEMORY, SPEEDUP, Metric
from torchrig.core.record import Labels, doubt, warn
from torchrig.features.accuracy.record.run import map_inputs, named_inputs
from torchrig.features.kernels.checking import REFERENCE, Function, Kernel
from torchrig.features.precision.bandwidth import BANDWIDTH, measure_bandwidth
from torchrig.features.precision.gemm import INTENSITY
from torchrig.features.precision.peak import peak_rate
from torchrig.hardware import devices
from torchrig.models.pytree import named_tensors
from torchrig.models.workload import move, split_inputs
from torchrig.worker.context import Context
from torchrig.worker.timing.engine import Timings, Variant

DATA_RATE = Metric("data_rate", "GB/s", "higher")
PERCENT_OF_ROOFLINE = Metric("percent_of_roofline", "%", "higher")


class _Call:
    """One kernel on its own copy of the inputs. `trained` are those that need a gradient."""

    def __init__(self, function: Function, inputs: Any, trained: list[str]) -> None:
        self.function = function
        self.args, self.kwargs = map_inputs(
            lambda path, t: t.detach().clone().requires_grad_(path in trained), *inputs
        )
        self.inputs = list(named_inputs(self.args, self.kwargs).values())
        self.leaves = [tensor for tensor in self.inputs if tensor.requires_grad]
        self._outputs = self.forward()
        self.output_bytes = sum(tensor.nbytes for tensor in self._outputs)
        self._gradients = [torch.randn_like(t) for t in self._outputs if t.requires_grad]

    def forward(self) -> list[Tensor]:
        return list(named_tensors(self.function(*self.args, **self.kwargs)).values())

    def prepare(self) -> None:
        self._outputs = self.forward()

    def backward(self) -> Any:
        outputs = [tensor for tensor in self._outputs if tensor.requires_grad]
        self._outputs = []
        return torch.autograd.grad(outputs, self.leaves, self._gradients, allow_unused=True)

    def whole(self) -> None:
        self.prepare()
        if self.leaves:
            self.backward()
        self._outputs = []

    @property
    def variant(self) -> Variant:
        if self.leaves:
            return Variant(self.backward, setup=self.prepare)
        return Variant(partial(self.function, *self.args, **self.kwargs))

    @property
    def least_bytes(self) -> int:
        """Each input, output and gradient passes through memory once."""
        return self.output_bytes + sum(tensor.nbytes for tensor in self.inputs + self.leaves)


@dataclass
class KernelTimer:
    ctx: Context
    budget_s: float | None

    def __post_init__(self) -> None:
        self._peak_gflops, self._gb_per_s = cache(self._record_peak), cache(self._record_bandwidth)

    def measure(
        self, kernels: Mapping[str, Kernel], inputs: Any, dtype: torch.dtype, labels: Labels
    ) -> None:
        if REFERENCE not in kernels:
            return
        inputs = move(split_inputs(inputs), self.ctx.device, dtype)
        forward = {name: _Call(kernel.function, inputs, []) for name, kernel in kernels.items()}
        flops = self.ctx.flops(forward[REFERENCE].forward)
        self._measure(forward, flops, labels | {"direction": "forward"})
        with_backward = {name: kernel for name, kernel in kernels.items() if kernel.differentiated}
        shared = [set(kernel.differentiated) for kernel in with_backward.values()]
        if REFERENCE in with_backward and (trained := sorted(set.intersection(*shared))):
            backward = {
                name: _Call(k.function, inputs, trained) for name, k in with_backward.items()
            }
            flops = self.ctx.flops(backward[REFERENCE].whole) - flops
            self._measure(backward, flops, labels | {"direction": "backward"})

    def _measure(self, calls: dict[str, _Call], flops: int, labels: Labels) -> None:
        ctx, size = self.ctx, calls[REFERENCE].least_bytes
        is_cached = size < 4 * devices.cache_bytes(ctx.device) and ctx.device.type not in (
            "cpu",
            "xla",
        )
        least_s = size / 1e9 / self._gb_per_s()
        if flops:
            least_s = max(least_s, flops / 1e9 / self._peak_gflops(labels["dtype"]))
            ctx.record(INTENSITY, flops / size, **labels)
        timings = ctx.time(
            {n: call.variant for n, call in calls.items()}, self.budget_s, cold=is_cached
        )
        for name in calls:
            own = {"kernel": name} | labels
            ctx.record_time(timings, name, **own)
            if name != REFERENCE:
                self._record_speedup(timings, name, own)
            ctx.record_rate(DATA_RATE, size / 1e9, "", timings, name, **own)
            if flops:
                ctx.record_rate(GFLOPS, flops / 1e9, "", timings, name, **own)
            ctx.record_rate(PERCENT_OF_ROOFLINE, 100 * least_s, "", timings, name, **own)
        for name, call in calls.items():
            if (peak := ctx.peak_memory(call.whole)) is not None:
                ctx.record(PEAK_MEMORY, peak, kernel=name, **labels)

    def _record_speedup(self, timings: Timings, name: str, labels: Labels) -> None:
        ratio = self.ctx.record_ratio(timings, name, REFERENCE, **labels)
        row = self.ctx.record(SPEEDUP, samples=[1 / each for each in ratio["samples"]], **labels)
        warn(row, doubt(ratio))

    def _record_peak(self, dtype: str) -> float:
        return float(peak_rate(self.ctx, dtype).record(self.ctx, "measured", dtype=dtype)["value"])

    def _record_bandwidth(self) -> float:
        measure_bandwidth(self.ctx, devices.describe(self.ctx.device)["name"])
        return max(
            row["value"] for row in self.ctx.found["rows"] if row["metric"] == BANDWIDTH.name
        )
