"""Analyses what a trace's CPU threads did: operators, steps and allocations.

A trace has no call stacks, only spans with a start and a length. A span that lies within another
span on the same thread was called by it, and the stacks are rebuilt from that nesting.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any

from torchrig.features.profiler.traces.analysis.intervals import Interval, union
from torchrig.features.profiler.traces.event_model import Spans, Trace, device_name, is_step

_SLACK_US = 0.0015  # start and length are each rounded to nanoseconds
# For each device: the times of its allocations and frees, and the bytes allocated at each time.
Memory = dict[str, tuple[Sequence[float], Sequence[float]]]


def is_collective(name: str) -> bool:
    return name.startswith("gloo:")


def busy_intervals(
    trace: Trace, origin_us: float, is_wanted: Callable[[str], bool]
) -> list[Interval]:
    """Return the intervals in which any thread was in a span whose name `is_wanted` accepts."""
    return union(
        (start - origin_us, start - origin_us + length)
        for spans in trace.threads.values()
        for start, length, name in zip(spans.start, spans.length, spans.name, strict=True)
        if is_wanted(name)
    )


def thread_name(thread: object) -> str:
    """Return a key for a thread that is the same whether its id is a number or text.

    One schema gives a thread's id as a number for launches, and as text for operators.
    """
    return str(thread).replace("'", "")


def start_us(trace: Trace) -> float:
    return min((min(spans.start) for spans in trace.threads.values()), default=0.0)


def enclosing_spans(spans: Spans, moments: Sequence[float]) -> Iterator[list[int]]:
    """Yield the indices of the spans around each of the sorted `moments`, the outermost first."""
    order = _outer_first(spans)
    starts = spans.start
    lengths = spans.length

    stack: list[int] = []
    started_count = 0
    for moment in moments:
        while started_count < len(order) and starts[order[started_count]] <= moment:
            stack.append(order[started_count])
            started_count += 1
        stack = [index for index in stack if moment - starts[index] < lengths[index]]
        yield stack[:]


def call_stacks(spans: Spans) -> Iterator[list[int]]:
    """Yield each span's call stack as indices, with the span itself last.

    For speed the same list is yielded every time, so a caller must copy a stack to keep it.
    """
    stack: list[int] = []
    ends: list[float] = []
    origin = spans.start[0]
    for index in _outer_first(spans):
        start = spans.start[index] - origin
        end = start + spans.length[index]
        # Pop the spans that do not enclose this one: they have ended, or it outlasts them.
        while ends and (start >= ends[-1] or end > ends[-1] + _SLACK_US):
            stack.pop()
            ends.pop()
        stack.append(index)
        ends.append(end)
        yield stack


def self_intervals(spans: Spans, origin_us: float) -> Iterator[tuple[float, float, list[int]]]:
    """Yield (start, end, call stack) for each interval in which a thread's stack is constant.

    Such an interval is self time of the stack's last span. Times count from `origin_us`.
    """
    open_spans: list[int] = []
    since = 0.0  # when `open_spans` last changed
    for stack in chain(call_stacks(spans), [[]]):  # the empty stack closes the last spans
        # Close the spans that ended before this one started.
        while open_spans and len(open_spans) >= len(stack):
            innermost = open_spans[-1]
            end = spans.start[innermost] - origin_us + spans.length[innermost]
            yield since, end, open_spans
            since = max(since, end)
            open_spans = open_spans[:-1]

        if stack:
            start = spans.start[stack[-1]] - origin_us
            if open_spans:
                yield since, start, open_spans
            since = start
            open_spans = stack[:]


def self_times(trace: Trace) -> list[dict[str, Any]]:
    """Return each operator's self time, without that of its callees, as `key_averages()` does."""
    self_us: dict[str, float] = defaultdict(float)
    counts = Counter[str]()
    for spans in trace.threads.values():
        for stack in call_stacks(spans):
            name = spans.name[stack[-1]]
            length = spans.length[stack[-1]]
            caller = spans.name[stack[-2]] if len(stack) > 1 else None
            if caller is not None:
                self_us[caller] -= length
            self_us[name] += length
            if caller != name:  # an overload that calls another overload is one call
                counts[name] += 1

    names = [name for name in self_us if trace.is_operator(name)]
    names.sort(key=lambda name: -self_us[name])
    return [
        {"name": name, "self_us": max(self_us[name], 0.0), "count": counts[name]} for name in names
    ]


def find_steps(trace: Trace) -> list[dict[str, Any]]:
    """Return the ProfilerStep marks, by start time."""
    step_names = set(filter(is_step, trace.names))
    steps = []
    for spans in trace.threads.values():
        if step_names.isdisjoint(spans.name):
            continue
        for index, name in enumerate(spans.name):
            if name in step_names:
                steps.append((spans.start[index], name, spans.length[index]))
    steps.sort()
    return [{"name": name, "start_us": start, "time_us": length} for start, name, length in steps]


def drop_empty_steps(trace: Trace, steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Drop empty last steps, which a loop leaves if it ends while the profiler is active."""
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


def memory_over_time(trace: Trace) -> Memory:
    memory: Memory = {}
    for device, values in sorted(trace.memory.items()):
        name = device_name(*device)
        # `values` is flat, with three numbers for each event: its time, the total and the change.
        moments = values[::3]
        totals = values[1::3]
        if math.isnan(sum(totals)):  # old traces give only the changes
            events = sorted(zip(moments, values[2::3], strict=True))
            sorted_moments, changes = zip(*events, strict=True)
            memory[f"{name}, above the start"] = (sorted_moments, list(accumulate(changes)))
        else:
            memory[name] = (moments, totals)
    return memory


def _outer_first(spans: Spans) -> list[int]:
    """Return the spans' indices by start time. Of two that start together, the longer is first."""
    order = sorted(range(len(spans.start)), key=spans.length.__getitem__, reverse=True)
    order.sort(key=spans.start.__getitem__)
    return order
