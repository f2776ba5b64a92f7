"""Turns a trace's figures into sentences, each of which gives its evidence.

The "span" is the time from a device's first kernel or copy to the end of its last. `span_us` is
None for a trace with no work on a device.
"""

import statistics
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from torchrig.core.errors import counted
from torchrig.core.formatting import duration

Analysis = dict[str, Any]  # of one trace, with the keys that `torchrig trace --json` prints
_LARGE_SHARE = 0.3  # of the span, from which idle time or communication is called a bottleneck


def file_name(analysis: Analysis) -> str:
    """Return the trace's file name, with its folder if another trace has the same name."""
    return str(PurePosixPath(analysis["folder"], analysis["file"]))


def describe_trace(analysis: Analysis) -> list[str]:
    sentences: list[str] = []
    if len(analysis["devices"]) > 1:
        for device in analysis["devices"]:
            sentences += [f"Device {device['device']}: {text}" for text in device["findings"]]
    elif analysis["span_us"]:
        sentences += describe_device(analysis, analysis["span_us"], analysis["device_kind"])
    else:
        sentences += _describe_cpu(analysis)
    sentences += _describe_steps(analysis)
    return sentences


def describe_device(figures: dict[str, Any], file_span_us: float, kind: str) -> Iterator[str]:
    """Yield the findings for one device. `kind` is what the device is called, such as GPU.

    `file_span_us` is needed because one of several devices may start late or end early, which its
    own span does not show.
    """
    yield _describe_idle_time(figures, file_span_us, kind)

    communication_us = figures["communication_us"]
    if communication_us:
        exposed_share = communication_us * (1 - figures["overlap_pct"] / 100) / figures["span_us"]
        label = "Communication-bound" if exposed_share > _LARGE_SHARE else "Communication"
        yield (
            f"{label}: collectives take {duration(communication_us)}, and compute covers "
            f"{figures['overlap_pct']:.0f}% of that. The rest is {exposed_share:.0%} of the span."
        )

    busy_us = figures["span_us"] - figures["idle_us"]
    copies_us = figures["memory_us"]
    if busy_us > 0 and copies_us > 0.25 * busy_us:
        yield (
            f"Copies and fills take {duration(copies_us)}, {copies_us / busy_us:.0%} of the"
            f" {kind}'s busy time."
        )

    if figures["top_kernels"]:
        kernel = figures["top_kernels"][0]
        origin = f", launched by {launchers(kernel)}" if kernel["operators"] else ""
        yield (
            f"The top kernel is {kernel['short_name']}{origin}: "
            f"{duration(kernel['total_us'])} in {counted(kernel['count'], 'call')}."
        )


def _describe_idle_time(figures: dict[str, Any], file_span_us: float, kind: str) -> str:
    span_us = figures["span_us"]
    idle_us = figures["idle_us"]
    evidence = (
        f"the {kind} is idle {idle_us / span_us:.0%} of the span"
        f" ({duration(idle_us)} of {duration(span_us)})"
    )

    if idle_us < _LARGE_SHARE * span_us:
        idle_share_of_file = 1 - (span_us - idle_us) / file_span_us
        if idle_share_of_file < _LARGE_SHARE:
            return f"Busy: {evidence}."
        return (
            f"Often idle: the {kind} has no work for {idle_share_of_file:.0%} of the file's span,"
            " counting the time before its first work and after its last."
        )

    host_wait_us = figures["host_wait_us"]
    if host_wait_us is not None and host_wait_us > idle_us / 2:
        return (
            f"Launch-bound: {evidence}, and for {host_wait_us / idle_us:.0%} of that its next work"
            " had not been launched."
        )
    return f"Often idle: {evidence}."


def launchers(kernel: dict[str, Any]) -> str:
    """Name the operators that launched a kernel, with their shares if there are several."""
    names = kernel["operators"]
    total_us = kernel["total_us"]
    if len(names) == 1 or not total_us:
        return ", ".join(names)
    return ", ".join(f"{name} ({kernel['operator_us'][name] / total_us:.0%})" for name in names)


def _describe_cpu(analysis: Analysis) -> Iterator[str]:
    why_no_device_work = "There is no GPU work"
    if analysis["left_out"]:
        why_no_device_work = "Any work on a device is among the events that could not be read"
    elif analysis["launches"]:
        why_no_device_work = (
            f"The trace does not hold the work of {counted(analysis['launches'], 'kernel call')}"
        )

    total = sum(operator["self_us"] for operator in analysis["operators"])
    if total:
        top = analysis["operators"][0]
        yield (
            f"{why_no_device_work}. The top operator is {top['name']}: {duration(top['self_us'])}"
            f" in {counted(top['count'], 'call')}, {top['self_us'] / total:.0%} of the operators'"
            " self time."
        )
    else:
        yield f"{why_no_device_work}, and no operator took any time."


def working_steps(analysis: Analysis) -> list[dict[str, Any]]:
    """Return the steps without the empty ones, which are always the last."""
    return list(analysis["steps"][: len(analysis["steps"]) - analysis["empty_steps"]])


def _describe_steps(analysis: Analysis) -> Iterator[str]:
    if analysis["empty_steps"]:
        yield f"{analysis['steps'][-1]['name']} is empty, and is left out of the time per step."

    steps = working_steps(analysis)
    if len(steps) < 3:
        return
    median_us = statistics.median(step["time_us"] for step in steps)
    slowest = max(steps, key=lambda step: step["time_us"])
    if median_us and slowest["time_us"] > 1.5 * median_us:
        yield (
            f"Uneven steps: {slowest['name']} takes {duration(slowest['time_us'])}, against a"
            f" median of {duration(median_us)}."
        )
