"""Lists matmuls, convolutions and attention by shape, against the roofline of a known GPU.

The roofline is the least time that a call can take: that of its FLOPs at the datasheet's peak rate,
or that of its bytes at the memory bandwidth, whichever is longer.

A "line" is a dict for one operator with one shape, whose keys docs/traces.md lists. In this file,
`model` is a GPU's model, such as an H100.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any

from torchrig.core.errors import counted
from torchrig.core.flop_rules import short_name
from torchrig.core.formatting import duration
from torchrig.features.profiler.traces.analysis import cpu, gpu, operator_sizes, operator_time
from torchrig.features.profiler.traces.analysis.findings import Analysis
from torchrig.features.profiler.traces.analysis.operator_sizes import Line
from torchrig.features.profiler.traces.analysis.operator_time import (
    OperatorCost,
    OperatorSlice,
    Owner,
)
from torchrig.features.profiler.traces.event_model import Trace
from torchrig.features.profiler.traces.operator_inputs import ITEM_BYTES
from torchrig.hardware import datasheets

# The key under which an analysis lists each kind of operator.
LISTS = {"matmul": "products", "convolution": "convolutions", "attention": "attention"}
ALIGNED_BYTES = 16  # the fastest kernels need a row's bytes to be a multiple of this
LEAST_TO_PAD = 32  # a smaller size, such as 3 colour channels, can seldom be changed
MOST_NAMED = 3
_IN_TF32 = re.compile("tf32|s1688|tensorop", re.IGNORECASE)


def by_shape(
    trace: Trace, activity: gpu.DeviceActivity, gpu_models: dict[Any, str | None]
) -> dict[str, list[Line]]:
    """List the shapes of each kind of operator, the longest first.

    `gpu_models` has each device's model, and each model gets lines of its own.
    """
    lists: dict[str, list[Line]] = {key: [] for key in LISTS.values()}
    if not trace.inputs:
        return lists

    slices_by_model: dict[str | None, list[Iterator[OperatorSlice]]] = defaultdict(list)
    for device_id, device in activity.devices.items():
        slices_by_model[gpu_models[device_id]].append(operator_time.device_slices(trace, device))
    if not activity.work:
        slices_by_model[None].append(operator_time.cpu_slices(trace, cpu.start_us(trace)))

    for model, slices in slices_by_model.items():
        costs = operator_time.sum_by_owner(chain(*slices))
        for kind, line in _lines(costs, model):
            lists[LISTS[kind]].append(line)
    return {key: _longest_first(lines) for key, lines in lists.items()}


def _lines(costs: dict[Owner, OperatorCost], model: str | None) -> Iterator[tuple[str, Line]]:
    """Yield each shape's kind and line. Calls that differ only in a bias's shape are merged."""
    sizes = operator_sizes.read_sizes(costs)
    owners_by_shape = defaultdict(list)
    for owner, (_, line) in sizes.items():
        owners_by_shape[repr(line)].append(owner)

    for owners in owners_by_shape.values():
        shape_costs = [costs[owner] for owner in owners]
        if sum(cost.time_us for cost in shape_costs) > 0:
            kind, line = sizes[owners[0]]
            line = line | {"gpu": model} | _rates(line, shape_costs)
            yield kind, line | _roofline(line, shape_costs)


def _rates(line: Line, costs: list[OperatorCost]) -> Line:
    calls = sum(len(cost.calls) for cost in costs)
    time_us = sum(cost.time_us for cost in costs)
    return {
        "calls": calls,
        "kernel_us": time_us,
        "tflops": calls * line["flops"] / time_us / 1e6 if line["flops"] else None,
        "gb_per_s": calls * line["bytes"] / time_us / 1e3 if line["bytes"] else None,
    }


def _roofline(line: Line, costs: list[OperatorCost]) -> Line:
    """Return the least time that the calls could take, and how much longer they took."""
    unknown = dict.fromkeys(("peak_dtype", "peak_tflops", "roof_us", "lost_us"))
    model = line["gpu"]
    if not (model and line["flops"] and line["bytes"]):
        return unknown
    dtype = "tf32" if _ran_in_tf32(line, costs, model) else line["dtype"]
    peak_gflops = datasheets.peak_gflops(model, dtype)
    if not peak_gflops:
        return unknown

    compute_ns = line["flops"] / peak_gflops
    memory_ns = line["bytes"] / (datasheets.peak_gb_per_s(model) or math.inf)
    roof_us = line["calls"] * max(compute_ns, memory_ns) / 1e3
    return {
        "peak_dtype": dtype,
        "peak_tflops": peak_gflops / 1e3,
        "roof_us": roof_us,
        "lost_us": max(0.0, line["kernel_us"] - roof_us),
    }


def _ran_in_tf32(line: Line, costs: list[OperatorCost], model: str) -> bool:
    """Infers TF32 from a kernel's name or speed, since a trace records only `float`."""
    if line["dtype"] != "float32" or not datasheets.peak_gflops(model, "tf32"):
        return False
    if any(_IN_TF32.search(kernel or "") for cost in costs for kernel in cost.kernels):
        return True
    return bool(1e3 * line["tflops"] > datasheets.peak_gflops(model, "float32"))


def _longest_first(lines: list[Line]) -> list[Line]:
    return sorted(lines, key=lambda line: -line["kernel_us"])


def all_lines(analysis: Analysis) -> list[Line]:
    return _longest_first([line for name in LISTS.values() for line in analysis[name]])


def title(line: Line) -> str:
    """Name a line by its operator and sizes, as in `mm (M 64, N 32, K 16)`."""
    if "m" in line:  # a matmul
        about = f"M {line['m']}, N {line['n']}, K {line['k']}"
        if line["batch"] > 1:
            about += f", batch {line['batch']}"
    else:
        tensors = [value for value in line.values() if isinstance(value, list)]
        about = " by ".join("x".join(map(str, shape)) for shape in tensors)
    if line.get("causal"):
        about += ", causal"
    return f"{short_name(line['operator'])} ({about})"


def findings(analysis: Analysis) -> Iterator[str]:
    lines = all_lines(analysis)
    uncounted = [line for line in lines if line["flops"] is None]
    if uncounted:
        yield f"The trace records too little to count FLOPs in {_count_and_time(uncounted)}."
    if not analysis["span_us"]:  # a CPU has no roofline, and no need for aligned sizes
        return

    yield from _roofline_findings(analysis, lines)
    unaligned = [line for line in lines if _padding_advice(line)]
    if unaligned:
        named = [f"{title(line)}: {_padding_advice(line)}" for line in unaligned[:MOST_NAMED]]
        yield f"Unaligned sizes in {_count_and_time(unaligned)}: {'; '.join(named)}."


def _roofline_findings(analysis: Analysis, lines: list[Line]) -> Iterator[str]:
    losing = [line for line in lines if line["lost_us"]]
    losing.sort(key=lambda line: -line["lost_us"])
    if losing:
        named = [
            f"{title(line)} loses {duration(line['lost_us'])} of {duration(line['kernel_us'])}"
            for line in losing[:MOST_NAMED]
        ]
        with_roof_us = sum(line["kernel_us"] for line in lines if line["roof_us"])
        compute_us = sum(device["compute_us"] for device in analysis["devices"])
        yield (
            f"Furthest under the roofline: {'; '.join(named)}. The roofline covers"
            f" {duration(with_roof_us)} of the {duration(compute_us)} of compute."
        )

    above = [line for line in lines if (line["roof_us"] or 0) > line["kernel_us"]]
    if above:
        yield (
            f"Above the roofline: {_count_and_time(above)}, such as {title(above[0])}. Its"
            " operands were in the cache, or it did less than its shapes say."
        )

    for model in dict.fromkeys(line["gpu"] for line in lines):
        if model is None:
            yield "There is no roofline, since the trace does not name the device's model."
        elif not datasheets.peak_gb_per_s(model):
            yield f"There is no roofline for the {model}, since torchrig has no datasheet for it."


def _count_and_time(lines: list[Line]) -> str:
    return f"{counted(len(lines), 'shape')} ({duration(sum(line['kernel_us'] for line in lines))})"


def _padding_advice(line: Line) -> str:
    """Say which sizes to pad for the fastest kernels. The text is empty if all are aligned."""
    if line["dtype"] is None:
        return ""
    multiple = ALIGNED_BYTES // ITEM_BYTES[line["dtype"]]
    odd = [size for size in _row_lengths(line) if size % multiple and size >= LEAST_TO_PAD]
    if not odd:
        return ""
    return f"pad {' and '.join(map(str, dict.fromkeys(odd)))} to a multiple of {multiple}"


def _row_lengths(line: Line) -> list[int]:
    """Return the sizes that should be aligned."""
    if "m" in line:  # a matmul, whose M is no row's length
        return [line["n"], line["k"]]
    if "weight" in line:
        return list(line["weight"][:2])  # a convolution's channels
    return list(line["query"][-1:])  # attention's head dimension
