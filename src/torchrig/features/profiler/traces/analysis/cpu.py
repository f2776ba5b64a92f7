"""What a trace's CPU threads did: operators, steps and allocations."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any

from torchrig.features.profiler.traces.analysis.intervals import Interval, union
from torchrig.features.profiler.traces.event_model import Spans, Trace, device_name, is_step

_SLACK_US = 0.0015  # start and length are each rounded to nanoseconds
Memory = dict[str, tuple[Sequence[float], Sequence[float]]]


def is_collective(name: str) -> bool:
    return name.startswith("gloo:")


def lane(trace: Trace, origin_us: float, wanted: Callable[[str], bool]) -> list[Interval]:
    """Returns the intervals in which any thread was in a span whose name `wanted` accepts."""
    return union(
        (start - origin_us, start - origin_us + length)
        for spans in trace.threads.values()
        for start, length, name in zip(spans.start, spans.length, spans.name, strict=True)
        if wanted(name)
    )


def thread_name(thread: object) -> str:
    """One schema gives a thread's id as a number for launches, and as text for operators."""
    return str(thread).replace("'", "")


def start_us(trace: Trace) -> float:
    return min((min(spans.start) for spans in trace.threads.values()), default=0.0)


def enclosing_spans(spans: Spans, moments: Sequence[float]) -> Iterator[list[int]]:
    """Yields the indices of the spans around each of the sorted `moments`, the outermost first."""
    order, starts, lengths = _outer_first(spans), spans.start, spans.length
    stack: list[int] = []
    taken = 0
    for moment in moments:
        while taken < len(order) and starts[order[taken]] <= moment:
            stack.append(order[taken])
            taken += 1
        stack = [at for at in stack if moment - starts[at] < lengths[at]]
        yield stack[:]


def call_stacks(spans: Spans) -> Iterator[list[int]]:
    """Yields each span's call stack as indices, with the span itself last."""
    stack: list[int] = []
    ends: list[float] = []
    origin = spans.start[0]
    for index in _outer_first(spans):
        start, length = spans.start[index] - origin, spans.length[index]
        while ends and (start >= ends[-1] or start + length > ends[-1] + _SLACK_US):
            stack.pop()
            ends.pop()
        stack.append(index)
        ends.append(start + length)
        yield stack


def self_intervals(spans: Spans, origin_us: float) -> Iterator[tuple[float, float, list[int]]]:
    """Yields (start, end, call stack) for each interval in which a thread's call stack stays the
    same.
    """
    inside: list[int] = []
    since = 0.0
    for stack in chain(call_stacks(spans), [[]]):
        while inside and len(inside) >= len(stack):
            end = spans.start[inside[-1]] - origin_us + spans.length[inside[-1]]
            yield since, end, inside
            since, inside = max(since, end), inside[:-1]
        if stack:
            start = spans.start[stack[-1]] - origin_us
            if inside:
                yield since, start, inside
            since, inside = start, stack[:]


def self_times(trace: Trace) -> list[dict[str, Any]]:
    """Returns each operator's self time, without that of its callees, as `key_averages()` does."""
    own: dict[str, float] = defaultdict(float)
    counts = Counter[str]()
    for spans in trace.threads.values():
        for stack in call_stacks(spans):
            name, length = spans.name[stack[-1]], spans.length[stack[-1]]
            caller = spans.name[stack[-2]] if len(stack) > 1 else None
            if caller is not None:
                own[caller] -= length
            own[name] += length
            counts[name] += caller != name  # an overload that calls another is one call
    names = [name for name in own if trace.is_operator(name)]
    names.sort(key=lambda name: -own[name])
    return [{"name": name, "self_us": max(own[name], 0.0), "count": counts[name]} for name in names]


def steps(trace: Trace) -> list[dict[str, Any]]:
    marks = set(filter(is_step, trace.names))
    found = sorted(
        (spans.start[index], name, spans.length[index])
        for spans in trace.threads.values()
        if not marks.isdisjoint(spans.name)
        for index, name in enumerate(spans.name)
        if name in marks
    )
    return [{"name": name, "start_us": start, "time_us": length} for start, name, length in found]


def with_work(trace: Trace, steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Drops empty last steps, which a loop leaves if it ends while the profiler is active."""
    if not steps:
        return []
    starts = (
        start
        for spans in trace.threads.values()
        for start, name in zip(spans.start, spans.name, strict=True)
        if not is_step(name)
    )
    last_start = max(starts, default=math.inf)
    return [step for step in steps if step["start_us"] <= last_start]


def memory(trace: Trace) -> Memory:
    """Returns each device's timestamps and the bytes allocated at each, in the file's order."""
    found: Memory = {}
    for device, values in sorted(trace.memory.items()):
        if math.isnan(sum(totals := values[1::3])):  # old traces give only the changes
            moments, changes = zip(
                *sorted(zip(values[::3], values[2::3], strict=True)), strict=True
            )
            found[f"{device_name(*device)}, above the start"] = moments, list(accumulate(changes))
        else:
            found[device_name(*device)] = values[::3], totals
    return found


def _outer_first(spans: Spans) -> list[int]:
    order = sorted(range(len(spans.start)), key=spans.length.__getitem__, reverse=True)
    order.sort(key=spans.start.__getitem__)
    return order
