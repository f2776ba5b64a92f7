"""Stores the events that the analysis needs, in compact columns of numbers.

Every reader fills a `Trace`. It sorts events into work on a device's streams, spans on CPU threads,
and the launches that link the two.
"""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchrig.features.profiler.traces.events import Args, Event
from torchrig.features.profiler.traces.operator_inputs import ITEM_BYTES, Inputs, dtype_named

RANGES = "cuda_profiler_range"  # CUPTI ranges: kernels whose times are not real
_MTIA = "mtia_ccp_events"
_KERNEL, _COPY, _OPERATOR, _ANNOTATION, _UNCATEGORISED, _LAUNCH, _NO_WORK = range(7)
# The categories of each kind of event, as the versions of the profiler spell them.
_CATEGORIES = {
    _KERNEL: ("kernel", "Kernel", _MTIA, RANGES),
    _COPY: ("gpu_memcpy", "gpu_memset", "Memcpy", "Memset", "memcpy", "memset"),
    _OPERATOR: ("cpu_op", "Operator"),
    _UNCATEGORISED: ("",),
    _ANNOTATION: ("user_annotation",),
    _LAUNCH: ("cuda_runtime", "cuda_driver", "Runtime", "xpu_runtime", "mtia_runtime"),
    # These only mark or wait for work that other events hold.
    _NO_WORK: (
        "Trace",
        "python_function",
        "gpu_user_annotation",
        "cuda_sync",
        "overhead",
        "enqueue",
        "dequeue",
    ),
}
_KIND_BY_CATEGORY = {category: kind for kind in _CATEGORIES for category in _CATEGORIES[kind]}
_NO_ARGS = Args()
Track = list[tuple[float, float]]  # starts and lengths, since an absolute end would lose digits
_DEVICE_TYPES = {0: "cpu", 1: "cuda", 6: "hip", 12: "xpu", 13: "mps"}


def is_step(name: str) -> bool:
    return name.startswith("ProfilerStep#")


def _doubles() -> "array[float]":
    return array("d")


@dataclass
class Spans:
    """The events of one thread or stream, by column.

    Times are in microseconds. For a device's work and its launches, `tag` is the correlation id
    that links the two. For a CPU thread's spans, it is autograd's sequence number. It is -1 if the
    event has neither.
    """

    start: "array[float]" = field(default_factory=_doubles)
    length: "array[float]" = field(default_factory=_doubles)
    name: list[str] = field(default_factory=list)  # one object for each distinct name
    tag: "array[float]" = field(default_factory=_doubles)
    inputs: dict[int, Inputs] = field(default_factory=dict)  # by index, where they were recorded
    task_types: dict[int, str] = field(default_factory=dict)  # likewise, on an Ascend

    def add(self, start: float, length: float, name: str, tag: float) -> None:
        self.start.append(start)
        self.length.append(length)
        self.name.append(name)
        self.tag.append(tag)


class CollectiveInfo(NamedTuple):
    """What a trace says about a collective: its name, its process group and its size."""

    name: str
    group: str = ""  # empty where the trace does not say
    group_size: int | None = None
    bytes: int | None = None  # of the whole buffer


class Allocation(NamedTuple):
    time_us: float
    thread: tuple[Any, Any]
    address: int
    change: int  # in bytes, and negative for a free
    total: int | None  # the bytes allocated afterwards, if the trace states them


@dataclass
class Trace:
    """All that was read from one file."""

    header: dict[str, Any]
    faults: Counter[str]  # how often each kind of damage was met
    events: int = 0

    # Streams are keyed by (device, stream), and threads and launches by (process, thread).
    streams: dict[tuple[Any, Any], Spans] = field(default_factory=lambda: defaultdict(Spans))
    threads: dict[tuple[Any, Any], Spans] = field(default_factory=lambda: defaultdict(Spans))
    launches: dict[Hashable, Spans] = field(default_factory=lambda: defaultdict(Spans))
    copies: set[str] = field(default_factory=set)  # names of GPU work that is no kernel
    computes: set[str] = field(default_factory=set)  # names that the trace itself calls compute
    annotations: set[str] = field(default_factory=set)  # names on a thread that are no operator

    # By (device type, index): three numbers for each event, its time, total or NaN, and change.
    memory: dict[tuple[int, int], "array[float]"] = field(
        default_factory=lambda: defaultdict(_doubles)
    )
    # The same events with their addresses, by device. None if they are not wanted.
    allocations: dict[tuple[int, int], list[Allocation]] | None = None

    names: dict[str, str] = field(default_factory=dict)  # one object for each distinct name
    inputs: dict[Inputs, Inputs] = field(default_factory=dict)  # likewise
    categories: set[str] = field(default_factory=set)  # of the work on devices
    left_out: dict[str, list[float]] = field(default_factory=dict)  # by kind: a count and a time
    collectives: dict[float, CollectiveInfo] = field(default_factory=dict)  # by correlation id

    # By (process, thread): the events with no category, and the begin events that await their end.
    uncategorised: dict[tuple[Any, Any], Spans] = field(default_factory=lambda: defaultdict(Spans))
    begun: dict[tuple[Any, Any], list[Event]] = field(default_factory=lambda: defaultdict(list))

    # What an Ascend NPU's trace has in place of categories and correlation ids. A flow is an arrow
    # from a launch to its task on the device.
    processes: dict[Any, str] = field(default_factory=dict)  # each process id's name
    flows: dict[Any, int] = field(default_factory=dict)  # a flow's id to its tag
    flow_ends: dict[tuple[Any, float], int] = field(default_factory=dict)  # by stream and time
    stated_lanes: dict[Any, dict[str, Track]] = field(default_factory=dict)  # from its summary
    device_names: dict[Any, str] = field(default_factory=dict)

    @property
    def device_kind(self) -> str:
        if self.device_names:
            return "NPU"
        return "MTIA" if _MTIA in self.categories else "GPU"

    def is_operator(self, name: str) -> bool:
        return name not in self.annotations and not is_step(name)

    def leave_out(self, kind: str, length: float) -> None:
        """Count an event that is not analysed, and its time, for a warning."""
        tally = self.left_out.setdefault(kind, [0, 0.0])
        tally[0] += 1
        tally[1] += length

    def settle_uncategorised(self) -> None:
        """Make the events with no category the operators, or else count them as left out.

        The oldest traces give operators no category, so that applies if there are no other spans.
        """
        if not self.threads:
            self.threads.update(self.uncategorised)
        else:
            for (process, _), spans in self.uncategorised.items():
                for length in spans.length:
                    self.leave_out(
                        f"no category, in {self.processes.get(process, process)}", length
                    )
        self.uncategorised.clear()

    def add(self, batch: list[Event]) -> None:
        """Sort a Chrome trace's events into the columns.

        Every event of the file passes through this loop, so the usual cases make no further calls.
        """
        self.events += len(batch)
        intern_name = self.names.setdefault
        kind_of_category = _KIND_BY_CATEGORY.get
        inf = math.inf
        for event in batch:
            if event.ph != "X":  # "X" is a complete event, with a start and a length
                if event.name == "[memory]" and event.args and event.ts is not None:
                    self._add_memory(event, event.ts, event.args)
                elif event.ph == "M" or event.cat == "async_npu":  # "M" is metadata
                    self._add_process_or_flow(event)
                elif event.ph in ("B", "E"):
                    self._add_begin_or_end(event)
                continue

            kind = kind_of_category(event.cat)
            if kind == _NO_WORK:
                continue
            start = event.ts
            length = event.dur
            if start is None or length is None or not (0 <= length < inf and -inf < start < inf):
                self.faults["event with no time or a negative length, which was dropped"] += 1
                continue
            if kind is None:
                self.leave_out(event.cat, length)
                continue
            if kind <= _COPY:  # a kernel or a copy
                self._add_work(event, start, length, is_copy=kind == _COPY)
                continue

            name = event.name
            args = event.args
            if kind == _LAUNCH:
                spans = self.launches[event.pid, event.tid]
                tag = None if args is None else args.correlation
            elif event.pid == "CUDA functions":
                self.faults["GPU-side operator of the legacy profiler, which is no kernel"] += 1
                continue
            else:
                threads = self.uncategorised if kind == _UNCATEGORISED else self.threads
                spans = threads[event.pid, event.tid]
                tag = None if args is None else args.sequence
                if kind == _ANNOTATION:
                    self.annotations.add(name)
                if args and (len(args.shapes) or args.task_type):
                    self._add_inputs(spans, name, args)

            spans.start.append(start)
            spans.length.append(length)
            spans.name.append(intern_name(name, name))
            spans.tag.append(-1 if tag is None else tag)

    def _add_memory(self, event: Event, time_us: float, args: Args) -> None:
        device = (args.device_type, args.device_id)
        total = args.allocated
        self.memory[device].extend((time_us, math.nan if total is None else total, args.change))
        if self.allocations is not None and args.address is not None:
            thread = (event.pid, event.tid)
            allocation = Allocation(time_us, thread, args.address, args.change, total)
            self.allocations.setdefault(device, []).append(allocation)

    def _add_work(self, event: Event, start: float, length: float, *, is_copy: bool) -> None:
        name = self.names.setdefault(event.name, event.name)
        args = event.args or _NO_ARGS
        if is_copy or name == "dma_request":  # which is MTIA's copy
            self.copies.add(name)
        self.categories.add(event.cat)
        tag = -1 if args.correlation is None else args.correlation
        device = event.pid if args.device is None else args.device
        self.streams[device, event.tid].add(start, length, name, tag)

        if args.collective and tag >= 0:
            item_bytes = ITEM_BYTES.get(dtype_named(args.dtype) or "", 0)
            size = item_bytes * max(args.elements_in, args.elements_out)
            group = f"{args.group_name} {args.group}".strip()
            self.collectives[tag] = CollectiveInfo(
                args.collective, group, args.group_size, size or None
            )

    def _add_inputs(self, spans: Spans, name: str, args: Args) -> None:
        """Keep the inputs of the span that is about to be added to `spans`."""
        if args.task_type:
            spans.task_types[len(spans.start)] = str(args.task_type)
            return
        # Other operators' arguments vary from call to call, and decide no cost.
        arguments = bytes(args.arguments) if "convolution" in name or "attention" in name else b""
        inputs = Inputs(bytes(args.shapes), bytes(args.types), arguments)
        spans.inputs[len(spans.start)] = self.inputs.setdefault(inputs, inputs)

    def _add_begin_or_end(self, event: Event) -> None:
        """Count a pair of begin and end events as left out, since torch writes none."""
        begun = self.begun[event.pid, event.tid]
        if event.ph == "B":
            begun.append(event)
        elif begun:
            begin = begun.pop()
            length = max(0.0, (event.ts or 0) - (begin.ts or 0))
            self.leave_out(f"{begin.cat or 'no category'}, as a begin and an end", length)

    def _add_process_or_flow(self, event: Event) -> None:
        """Note a process's name, or one end of a flow from an Ascend's launch to its task."""
        if event.name == "process_name" and event.args:
            self.processes[event.pid] = str(event.args.name)
        elif event.ph in ("s", "f") and event.ts is not None:  # a flow's start or finish
            tag = self.flows.setdefault(str(event.id), len(self.flows))
            if event.ph == "s":
                self.launches[event.pid, event.tid].add(event.ts, 0.0, event.name, tag)
            else:
                self.flow_ends[event.tid, event.ts] = tag


def device_name(kind: int, index: int) -> str:
    name = _DEVICE_TYPES.get(kind, f"device type {kind}")
    return name if kind == 0 else f"{name}:{index}"
