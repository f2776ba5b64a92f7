"""Matmuls, convolutions and attention by shape, against the roofline where the GPU is known."""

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

LISTS = {"matmul": "products", "convolution": "convolutions", "attention": "attention"}
ALIGNED_BYTES = 16  # of a row, for the fastest kernels
LEAST_TO_PAD = 32  # a smaller size, such as 3 colour channels, can seldom be changed
MOST_NAMED = 3
_IN_TF32 = re.compile("tf32|s1688|tensorop", re.IGNORECASE)


def by_shape(
    trace: Trace, on_device: gpu.DeviceActivity, names: dict[Any, str | None]
) -> dict[str, list[Line]]:
    """Lists the shapes of each kind of operator, the longest first.

    `names` has each device's GPU model, and each model gets lines of its own.
    """
    found: dict[str, list[Line]] = {name: [] for name in LISTS.values()}
    if not trace.inputs:
        return found
    slices: dict[str | None, list[Iterator[OperatorSlice]]] = defaultdict(list)
    for device, own in on_device.devices.items():
        slices[names[device]].append(operator_time.of_device(trace, own))
    if not on_device.work:
        slices[None].append(operator_time.of_threads(trace, cpu.start_us(trace)))
    for model, own_slices in slices.items():
        for kind, line in _lines(operator_time.by_owner(chain(*own_slices)), model):
            found[LISTS[kind]].append(line)
    return {name: _longest_first(lines) for name, lines in found.items()}


def _lines(by_owner: dict[Owner, OperatorCost], model: str | None) -> Iterator[tuple[str, Line]]:
    """Yields a line for each shape. Calls that differ only in the shape of a bias are merged."""
    alike = defaultdict(list)
    for owner, (kind, line) in operator_sizes.of_owners(by_owner).items():
        alike[repr(line)].append((kind, line, by_owner[owner]))
    for own in alike.values():
        kinds, lines, own_costs = zip(*own, strict=True)
        if sum(cost.time_us for cost in own_costs) > 0:
            yield kinds[0], _timed(lines[0], own_costs, model)


def _timed(line: Line, spent: tuple[OperatorCost, ...], model: str | None) -> Line:
    calls, time_us = sum(len(cost.calls) for cost in spent), sum(cost.time_us for cost in spent)
    flops, size = line["flops"], line["bytes"]
    timed = line | {
        "gpu": model,
        "calls": calls,
        "kernel_us": time_us,
        "tflops": calls * flops / time_us / 1e6 if flops else None,
        "gb_per_s": calls * size / time_us / 1e3 if size else None,
    }
    no_roof = dict.fromkeys(("peak_dtype", "peak_tflops", "roof_us", "lost_us"))
    if not (model and flops and size):
        return timed | no_roof
    dtype = "tf32" if _ran_in_tf32(timed, spent, model) else line["dtype"]
    if not (peak := datasheets.peak_gflops(model, dtype)):
        return timed | no_roof
    roof_us = calls * max(flops / peak, size / (datasheets.peak_gb_per_s(model) or math.inf)) / 1e3
    return timed | {
        "peak_dtype": dtype,
        "peak_tflops": peak / 1e3,
        "roof_us": roof_us,
        "lost_us": max(0.0, time_us - roof_us),
    }


def _ran_in_tf32(line: Line, spent: tuple[OperatorCost, ...], model: str) -> bool:
    """Infers TF32 from a kernel's name or speed, since a trace records only `float`."""
    if line["dtype"] != "float32" or not datasheets.peak_gflops(model, "tf32"):
        return False
    if any(_IN_TF32.search(kernel or "") for cost in spent for kernel in cost.kernels):
        return True
    return bool(1e3 * line["tflops"] > datasheets.peak_gflops(model, "float32"))


def _longest_first(lines: list[Line]) -> list[Line]:
    return sorted(lines, key=lambda line: -line["kernel_us"])


def every_line(found: Analysis) -> list[Line]:
    return _longest_first([line for name in LISTS.values() for line in found[name]])


def title(line: Line) -> str:
    if "m" in line:
        about = f"M {line['m']}, N {line['n']}, K {line['k']}"
        if line["batch"] > 1:
            about += f", batch {line['batch']}"
    else:
        tensors = [value for value in line.values() if isinstance(value, list)]
        about = " by ".join("x".join(map(str, shape)) for shape in tensors)
    if line.get("causal"):
        about += ", causal"
    return f"{short_name(line['operator'])} ({about})"


def findings(found: Analysis) -> Iterator[str]:
    if not (lines := every_line(found)):
        return
    if uncounted := [line for line in lines if line["flops"] is None]:
        yield f"The trace records too little to count FLOPs in {_count_and_time(uncounted)}."
    if not found["span_us"]:
        return
    yield from _on_the_roofline(found, lines)
    if unaligned := [line for line in lines if _unaligned(line)]:
        named = [f"{title(line)}: {_unaligned(line)}" for line in unaligned[:MOST_NAMED]]
        yield f"Unaligned sizes in {_count_and_time(unaligned)}: {'; '.join(named)}."


def _on_the_roofline(found: Analysis, lines: list[Line]) -> Iterator[str]:
    if losing := sorted((e for e in lines if e["lost_us"]), key=lambda line: -line["lost_us"]):
        named = [
            f"{title(line)} loses {duration(line['lost_us'])} of {duration(line['kernel_us'])}"
            for line in losing[:MOST_NAMED]
        ]
        placed_us = sum(line["kernel_us"] for line in lines if line["roof_us"])
        compute_us = sum(device["compute_us"] for device in found["devices"])
        yield (
            f"Furthest under the roofline: {'; '.join(named)}. The roofline covers"
            f" {duration(placed_us)} of the {duration(compute_us)} of compute."
        )
    if above := [line for line in lines if (line["roof_us"] or 0) > line["kernel_us"]]:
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
    return f"{counted(len(lines), 'shape')} ({duration(sum(e['kernel_us'] for e in lines))})"


def _unaligned(line: Line) -> str:
    if line["dtype"] is None:
        return ""
    multiple = ALIGNED_BYTES // ITEM_BYTES[line["dtype"]]
    odd = [size for size in _row_lengths(line) if size % multiple and size >= LEAST_TO_PAD]
    if not odd:
        return ""
    return f"pad {' and '.join(map(str, dict.fromkeys(odd)))} to a multiple of {multiple}"


def _row_lengths(line: Line) -> list[int]:
    """Returns the sizes that should be aligned.

    A matmul's M is left out, as it is no row's length.
    """
    if "m" in line:
        return [line["n"], line["k"]]
    return list(line["weight"][:2] if "weight" in line else line["query"][-1:])
