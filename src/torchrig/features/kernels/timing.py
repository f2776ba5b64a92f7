"""Times checked kernels in turns, forward and backward, and places them on the roofline."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from torchrig.core.metrics import GFLOPS, PEAK, PEAK_MEMORY, SPEEDUP, Metric
from torchrig.core.record import Labels, doubt, warn
from torchrig.features.accuracy.record.run import map_inputs, named_inputs
from torchrig.features.kernels.checking import REFERENCE, Function, Kernel
from torchrig.features.precision.bandwidth import BANDWIDTH, measure_bandwidth, needs_cold_cache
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
    """One kernel on its own copy of the inputs. `trained` names the inputs that get a gradient."""

    def __init__(self, function: Function, inputs: Any, trained: list[str]) -> None:
        def copy_input(path: str, tensor: Tensor) -> Tensor:
            return tensor.detach().clone().requires_grad_(path in trained)

        self.function = function
        self.args, self.kwargs = map_inputs(copy_input, *inputs)
        self.inputs = list(named_inputs(self.args, self.kwargs).values())
        self.leaves = [tensor for tensor in self.inputs if tensor.requires_grad]
        self._outputs = self.forward()
        self.output_bytes = sum(tensor.nbytes for tensor in self._outputs)
        self._gradients = [
            torch.randn_like(output) for output in self._outputs if output.requires_grad
        ]

    def forward(self) -> list[Tensor]:
        return list(named_tensors(self.function(*self.args, **self.kwargs)).values())

    def prepare(self) -> None:
        """Run the forward pass, whose graph the next `backward` uses up."""
        self._outputs = self.forward()

    def backward(self) -> Any:
        outputs = [tensor for tensor in self._outputs if tensor.requires_grad]
        self._outputs = []
        return torch.autograd.grad(outputs, self.leaves, self._gradients, allow_unused=True)

    def run_both_passes(self) -> None:
        self.prepare()
        if self.leaves:
            self.backward()
        self._outputs = []

    @property
    def variant(self) -> Variant:
        """What is timed: the backward pass alone if any input is trained, and else the forward."""
        if self.leaves:
            return Variant(self.backward, setup=self.prepare)
        return Variant(partial(self.function, *self.args, **self.kwargs))

    @property
    def least_bytes(self) -> int:
        """The bytes moved if each input, output and gradient passes through memory once."""
        return self.output_bytes + sum(tensor.nbytes for tensor in self.inputs + self.leaves)


class KernelTimer:
    """Times one case after another. It measures the roofline once, when that is first needed."""

    def __init__(self, ctx: Context, budget_s: float | None) -> None:
        self.ctx = ctx
        self.budget_s = budget_s
        self._peak_gflops = cache(self._record_peak)
        self._gb_per_s = cache(self._record_bandwidth)

    def measure(
        self, kernels: Mapping[str, Kernel], inputs: Any, dtype: torch.dtype, labels: Labels
    ) -> None:
        """Time the kernels' forward pass at one size and dtype, and then their backward pass."""
        if REFERENCE not in kernels:
            return
        inputs = move(split_inputs(inputs), self.ctx.device, dtype)
        calls = {name: _Call(kernel.function, inputs, []) for name, kernel in kernels.items()}
        forward_flops = self.ctx.flops(calls[REFERENCE].forward)
        self._measure_direction(calls, forward_flops, labels | {"direction": "forward"})

        with_backward = {name: kernel for name, kernel in kernels.items() if kernel.differentiated}
        if REFERENCE not in with_backward:
            return
        # The kernels must do equal work, so an input is trained only if all give it a gradient.
        differentiated = [set(kernel.differentiated) for kernel in with_backward.values()]
        trained = sorted(set.intersection(*differentiated))
        if not trained:
            return
        calls = {
            name: _Call(kernel.function, inputs, trained) for name, kernel in with_backward.items()
        }
        backward_flops = self.ctx.flops(calls[REFERENCE].run_both_passes) - forward_flops
        self._measure_direction(calls, backward_flops, labels | {"direction": "backward"})

    def _measure_direction(self, calls: dict[str, _Call], flops: int, labels: Labels) -> None:
        """Time either the forward or the backward pass of the kernels, and record their rows.

        The roofline is the least time that the device's bandwidth and peak FLOP rate allow.
        """
        ctx = self.ctx
        least_bytes = calls[REFERENCE].least_bytes
        roofline_s = least_bytes / 1e9 / self._gb_per_s()
        if flops:
            roofline_s = max(roofline_s, flops / 1e9 / self._peak_gflops(labels["dtype"]))
            ctx.record(INTENSITY, flops / least_bytes, **labels)

        variants = {name: call.variant for name, call in calls.items()}
        # A cold measurement starts each call with an empty cache. It is also chosen wherever the
        # device has events, since it times by those and so leaves out the time of the launch.
        is_cold = devices.has_events(ctx.device) or needs_cold_cache(least_bytes, ctx.device)
        timings = ctx.time(variants, self.budget_s, cold=is_cold)
        for name in calls:
            row_labels = {"kernel": name} | labels
            ctx.record_time(timings, name, **row_labels)
            if name != REFERENCE:
                self._record_speedup(timings, name, row_labels)
            ctx.record_rate(DATA_RATE, least_bytes / 1e9, "", timings, name, **row_labels)
            if flops:
                ctx.record_rate(GFLOPS, flops / 1e9, "", timings, name, **row_labels)
            share = ctx.record_rate(
                PERCENT_OF_ROOFLINE, 100 * roofline_s, "", timings, name, **row_labels
            )
            warn(share, self._doubt_about_roofline())

        for name, call in calls.items():
            peak_bytes = ctx.peak_memory(call.run_both_passes)
            if peak_bytes is not None:
                ctx.record(PEAK_MEMORY, peak_bytes, kernel=name, **labels)

    def _record_speedup(self, timings: Timings, name: str, labels: Labels) -> None:
        ratio = self.ctx.record_ratio(timings, name, REFERENCE, **labels)
        speedups = [1 / sample for sample in ratio["samples"]]
        row = self.ctx.record(SPEEDUP, samples=speedups, **labels)
        warn(row, doubt(ratio))

    def _doubt_about_roofline(self) -> str | None:
        """Return the first warning on the rows of the peak rate and the bandwidth, if any."""
        rows = self.ctx.partial_record["rows"]
        roofs = [row for row in rows if row["metric"] in (PEAK.name, BANDWIDTH.name)]
        return next(filter(None, map(doubt, roofs)), None)

    def _record_peak(self, dtype: str) -> float:
        row = peak_rate(self.ctx, dtype).record(self.ctx, "measured", dtype=dtype)
        return float(row["value"])

    def _record_bandwidth(self) -> float:
        measure_bandwidth(self.ctx, devices.describe(self.ctx.device)["name"])
        return max(
            row["value"]
            for row in self.ctx.partial_record["rows"]
            if row["metric"] == BANDWIDTH.name
        )
