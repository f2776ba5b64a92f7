"""Sentences computed from a trace's figures, each with its evidence."""

import statistics
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from torchrig.core.errors import counted
from torchrig.core.formatting import duration

Analysis = dict[str, Any]


def file_name(found: Analysis) -> str:
    """Returns the trace's file name, with its folder if another trace has the same name."""
    return str(PurePosixPath(found["folder"], found["file"]))


def of_trace(found: Analysis) -> list[str]:
    if len(devices := found["devices"]) > 1:
        said = [f"Device {each['device']}: {text}" for each in devices for text in each["findings"]]
    elif found["span_us"]:
        said = list(on_gpu(found, found["span_us"], found["device_kind"]))
    else:
        said = list(_on_cpu(found))
    return [*said, *_steps(found)]


def on_gpu(found: Analysis, file_span_us: float, kind: str) -> Iterator[str]:
    """Yields the findings for one device.

    `file_span_us` is needed because one of several devices may start late or end early, which its
    own span does not show.
    """
    span, idle, waited = found["span_us"], found["idle_us"], found["host_wait_us"]
    evidence = (
        f"the {kind} is idle {idle / span:.0%} of the span ({duration(idle)} of {duration(span)})"
    )
    idle_in_file = 1 - (span - idle) / file_span_us
    if idle < 0.3 * span and idle_in_file >= 0.3:
        yield (
            f"Often idle: the {kind} has no work for {idle_in_file:.0%} of the file's span,"
            " counting the time before its first work and after its last."
        )
    elif idle < 0.3 * span:
        yield f"Busy: {evidence}."
    elif waited is not None and waited > idle / 2:
        yield (
            f"Launch-bound: {evidence}, and for {waited / idle:.0%} of that its next work had not"
            " been launched."
        )
    else:
        yield f"Often idle: {evidence}."
    if communication_us := found["communication_us"]:
        exposed = communication_us * (1 - found["overlap_pct"] / 100) / span
        head = "Communication-bound" if exposed > 0.3 else "Communication"
        yield (
            f"{head}: collectives take {duration(communication_us)}, and compute covers "
            f"{found['overlap_pct']:.0f}% of that. The rest is {exposed:.0%} of the span."
        )
    if found["memory_us"] > 0.25 * (span - idle) > 0:
        share = found["memory_us"] / (span - idle)
        yield (
            f"Copies and fills take {duration(found['memory_us'])}, {share:.0%} of the {kind}'s"
            " busy time."
        )
    for kernel in found["top_kernels"][:1]:
        origin = f", launched by {launchers(kernel)}" if kernel["operators"] else ""
        yield (
            f"The top kernel is {kernel['short_name']}{origin}: "
            f"{duration(kernel['total_us'])} in {counted(kernel['count'], 'call')}."
        )


def launchers(kernel: dict[str, Any]) -> str:
    """Names the operators that launched a kernel, with their shares of its time if there are
    several.
    """
    names, total_us = kernel["operators"], kernel["total_us"]
    if len(names) == 1 or not total_us:
        return ", ".join(names)
    return ", ".join(f"{name} ({kernel['operator_us'][name] / total_us:.0%})" for name in names)


def _on_cpu(found: Analysis) -> Iterator[str]:
    absent = "There is no GPU work"
    if found["left_out"]:
        absent = "Any work on a device is among the events that could not be read"
    elif found["launches"]:
        absent = f"The trace does not hold the work of {counted(found['launches'], 'kernel call')}"
    if total := sum(operator["self_us"] for operator in found["operators"]):
        top = found["operators"][0]
        yield (
            f"{absent}. The top operator is {top['name']}: {duration(top['self_us'])}"
            f" in {counted(top['count'], 'call')}, {top['self_us'] / total:.0%} of the operators'"
            " self time."
        )
    else:
        yield f"{absent}, and no operator took any time."


def working_steps(found: Analysis) -> list[dict[str, Any]]:
    return list(found["steps"][: len(found["steps"]) - found["empty_steps"]])


def _steps(found: Analysis) -> Iterator[str]:
    if found["empty_steps"]:
        yield f"{found['steps'][-1]['name']} is empty, and is left out of the time per step."
    steps = working_steps(found)
    if len(steps) >= 3 and (middle := statistics.median(step["time_us"] for step in steps)):
        worst = max(steps, key=lambda step: step["time_us"])
        if worst["time_us"] > 1.5 * middle:
            yield (
                f"Uneven steps: {worst['name']} takes {duration(worst['time_us'])}, against a"
                f" median of {duration(middle)}."
            )
