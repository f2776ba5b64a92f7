"""Attributes time to operators: their kernels' time on a device, or their self time on a CPU."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from torchrig.core import flop_rules
from torchrig.features.profiler.traces.analysis import cpu, gpu
from torchrig.features.profiler.traces.event_model import Spans, Trace, is_step
from torchrig.features.profiler.traces.operator_inputs import Inputs


class Owner(NamedTuple):
    """The operator, with its inputs, to which a slice of time is attributed."""

    name: str
    inputs: Inputs | None = None


NO_OWNER = Owner("(no operator)")


class OperatorSlice(NamedTuple):
    """One kernel, or one interval of a CPU thread's self time."""

    start_us: float  # from the origin
    length_us: float
    owner: Owner
    call: tuple[int, int] | None  # identifies the owner's call: its thread, and its index there
    kernel: str | None = None


@dataclass
class OperatorCost:
    """The sum of one owner's slices, with the distinct calls and kernels among them."""

    time_us: float = 0.0
    calls: set[tuple[int, int] | None] = field(default_factory=set)
    kernels: set[str | None] = field(default_factory=set)


def sum_by_owner(slices: Iterable[OperatorSlice]) -> dict[Owner, OperatorCost]:
    costs: dict[Owner, OperatorCost] = defaultdict(OperatorCost)
    for time_slice in slices:
        cost = costs[time_slice.owner]
        cost.time_us += time_slice.length_us
        cost.calls.add(time_slice.call)
        cost.kernels.add(time_slice.kernel)
    return costs


def device_slices(trace: Trace, device: gpu.DeviceActivity) -> Iterator[OperatorSlice]:
    """Yield a slice for each compute kernel of a device."""
    compute = device.work_in_lane("compute")
    for spans, stack, work in gpu.launch_stacks(trace, compute, device.launches):
        start, length, kernel, _ = work
        owner, call = _find_owner(spans, stack)
        yield OperatorSlice(start - device.origin_us, length, owner, call, kernel)


def cpu_slices(trace: Trace, origin_us: float) -> Iterator[OperatorSlice]:
    """Yield the CPU threads' slices, without collectives and without time outside any operator."""
    for spans in trace.threads.values():
        for start, end, stack in cpu.self_intervals(spans, origin_us):
            owner, call = _find_owner(spans, stack)
            if call is None or end <= start:
                continue
            if not any(cpu.is_collective(spans.name[index]) for index in stack):
                yield OperatorSlice(start, end - start, owner, call)


def _find_owner(spans: Spans, stack: list[int]) -> tuple[Owner, tuple[int, int] | None]:
    """Return the owner of a call stack's time, and the `call` for an `OperatorSlice`.

    The owner is the outermost matmul, convolution or attention, or else the innermost span. Thus
    such an operator gets its whole time, whichever library's operators it calls.
    """
    if not stack or is_step(spans.name[stack[-1]]):
        return NO_OWNER, None
    owner_index = next((index for index in stack if _has_flops(spans.name[index])), stack[-1])
    return Owner(spans.name[owner_index], spans.inputs.get(owner_index)), (id(spans), owner_index)


@cache
def _has_flops(name: str) -> bool:
    return flop_rules.kind_of(name) is not None
