"""Clocks for work that runs on a torch device, on one rank or several."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from torchrig.core.errors import RigError
from torchrig.core.garbage_collector import paused_collector
from torchrig.hardware import devices, xla
from torchrig.torch_internals import cuda
from torchrig.worker.timing.clocks import Clock, Observed

# The most overwrites of the cache before one call, which take a few milliseconds. There must be a
# limit, since a call that synchronises makes the device wait for the host after any number.
_MOST_OVERWRITES = 64


class DeviceClock(Clock):
    """A wall clock that synchronises the device.

    It does not time by CUDA events, which would miss the work on other streams and devices.
    """

    def __init__(self, device: torch.device, group: dist.ProcessGroup | None) -> None:
        self.device = device
        self.group = group
        self.has_state = cuda.is_cuda(device)
        self._wait: Callable[[], None] = partial(devices.synchronize, device)
        if device.type != "cpu" or group is not None:
            self.block_s = 0.005  # a synchronisation or a barrier costs tens of microseconds

    def synchronize(self) -> None:
        self._wait()

    def time(self, call: Callable[[], object], calls: int) -> float:
        self._wait = devices.waiter(self.device)  # the warm-up shows which devices a call uses
        return super().time(call, calls)

    def align(self) -> None:
        if self.group is not None:
            self.slowest([0.0])  # the all-reduce serves as a barrier

    def slowest(self, values: Sequence[float]) -> list[float]:
        if self.group is None:
            return list(values)
        maxima = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(maxima, dist.ReduceOp.MAX, group=self.group)
        return maxima.tolist()

    def state(self) -> dict[str, Any]:
        return devices.clocks(self.device)

    def observed(self) -> Observed:
        return Observed(tf32=devices.tf32_in_use(self.device))


class ColdClock(DeviceClock):
    """Overwrites the device's cache before each call, outside the timed region."""

    def __init__(self, device: torch.device, group: dist.ProcessGroup | None) -> None:
        super().__init__(device, group)
        self.block_s = 0.0002  # each call drags an overwrite along, so blocks stay short
        filler_bytes = 2 * devices.cache_bytes(device)
        self.filler = torch.zeros(filler_bytes // 4, dtype=torch.int32, device=device)
        self._overwrites: dict[int, int] = {}  # how many precede a call, by the callable's id
        self._includes_launch = False  # in the block that has just been timed

    def time(self, call: Callable[[], object], calls: int) -> float:
        if devices.has_events(self.device):
            return self._time_with_events(call, calls)
        total_s = 0.0
        for _ in range(calls):
            self.filler.add_(1)
            total_s += super().time(call, 1)
        return total_s

    def _time_with_events(self, call: Callable[[], object], calls: int) -> float:
        """Time the device's work alone, without the host's time to launch it.

        For that, the host must queue the whole call while the device is still busy overwriting the
        cache. Queueing a backward pass takes longer than one overwrite. So if the device reaches a
        call too early, later blocks get more overwrites. Their number settles during the warm-up.
        """
        events = [(devices.event(self.device), devices.event(self.device)) for _ in range(calls)]
        overwrites = self._overwrites.get(id(call), 1)
        has_waited_for_host = False
        with paused_collector():
            self.align()
            for start, end in events:
                for _ in range(overwrites):
                    self.filler.add_(1)
                start.record()
                call()
                end.record()
                has_waited_for_host |= start.query()  # true if the device has passed `start`
            self.synchronize()

        self._includes_launch = has_waited_for_host and overwrites == _MOST_OVERWRITES
        if has_waited_for_host:
            self._overwrites[id(call)] = min(4 * overwrites, _MOST_OVERWRITES)
        total_ms = sum(start.elapsed_time(end) for start, end in events)
        return total_ms / 1e3

    def observed(self) -> Observed:
        if not self._includes_launch:
            return super().observed()
        warning = "the device waited for the host, so the time includes a part of the launch"
        return replace(super().observed(), warnings=(warning,))


class XlaClock(DeviceClock):
    """Runs each call as a graph of its own, and notes what XLA did meanwhile."""

    def time(self, call: Callable[[], object], calls: int) -> float:
        self.synchronize()  # what a set-up left pending is not this block's
        before = xla.counters()
        seconds = super().time(xla.as_one_graph(call), calls)
        self._block_counters = xla.counters() - before
        return seconds

    def observed(self) -> Observed:
        counters = self._block_counters
        warnings = []
        if counters.fallbacks:
            operators = ", ".join(sorted(counters.fallbacks))
            warnings.append(f"torch ran these outside XLA, on the CPU: {operators}")
        elif not counters.executions:
            warnings.append(
                "XLA ran nothing: it computes only results that a call returns or keeps"
            )
        return Observed(
            compilations=counters.compilations,
            compile_s=counters.compile_s,
            warnings=tuple(warnings),
        )


def device_clock(
    device: Any, *, cold: bool = False, group: dist.ProcessGroup | None = None
) -> Clock:
    """Return the clock for `device`, or the default device. `group` must reduce CPU tensors."""
    device = torch.device(devices.default_type() if device is None else device)
    devices.refuse_lazy(device.type)
    if device.type == "xla":
        if cold:
            raise RigError("cold=True is not supported on XLA, which has no events to time by.")
        return XlaClock(device, group)

    if cuda.is_cuda(device) and device.index is None:
        # The GPU's clock rates are read on another thread, which has its own current device.
        device = torch.device(device.type, cuda.backend().current_device())
    return ColdClock(device, group) if cold else DeviceClock(device, group)
