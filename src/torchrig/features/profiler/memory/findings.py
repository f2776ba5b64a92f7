"""Turns a snapshot's figures into sentences, each of which gives its evidence."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torchrig.core.errors import counted
from torchrig.core.formatting import amount, signed_bytes
from torchrig.features.profiler.memory.history import History
from torchrig.features.profiler.memory.reserve import REASONS
from torchrig.features.profiler.memory.stacks import BEFORE_RECORDING, NO_FRAMES
from torchrig.features.profiler.memory.steps import FEWEST_STEPS

Device = dict[str, Any]  # one device's analysis, with the keys that `torchrig memory --json` prints
format_bytes = partial(amount, unit="B")
_NOTABLE_SHARE = 0.05  # of a total
_REMEDY_BY_KIND = {
    "activations": "A smaller micro-batch or activation checkpointing reduces those",
    "temporaries": "A smaller micro-batch, or fused kernels, reduce those",
    "optimizer": "Sharding it, as ZeRO and FSDP do, or an optimizer with less state reduces that",
    "weights": "Sharding them, as FSDP does, or a narrower dtype reduces those",
    "gradients": "Sharding them, as FSDP does, reduces those",
}


def warnings(history: History) -> Iterator[str]:
    """Yield the reasons for which the peak may be wrong."""
    if not any(event["action"] == "alloc" for event in history.events):
        yield (
            "There is no history, so the peak is only the moment of the snapshot. Call"
            " torch.cuda.memory._record_memory_history() at the start of the run."
        )
    elif (history.stack[history.start == 0] > 0).any():
        # A start of 0 means that a block has no `alloc` event, and a stack index over 0 that it
        # has a stack. Only a recorded allocation has a stack, so that event was dropped.
        yield (
            f"The history has only the last {counted(history.event_count, 'event')}, as when"
            " `max_entries` is reached. An earlier peak may have been higher."
        )
    if history.unmatched:
        yield (
            f"The history never frees {counted(history.unmatched, 'allocation')} that the snapshot"
            " does not have. They count as live, so the peak may be too high."
        )


def describe_device(device: Device) -> Iterator[str]:
    if device["out_of_memory"]:
        failure = device["out_of_memory"][-1]
        yield _describe_failure(failure, device["out_of_memory_events"])
        yield _explain_failure(failure, is_expandable=device["expandable_segments"])

    peak = device["peak_requested_bytes"]
    if peak:
        yield describe_peak(device)
        kinds = _largest_first(device["peak_by_kind"])
        parts = [f"{format_bytes(size)} {kind}" for kind, size in kinds]
        yield f"By kind, the peak is {'; '.join(parts)}."

        no_stack = (BEFORE_RECORDING.source, NO_FRAMES.source)
        unnamed_lines = [line for line in device["peak_by_source"] if line["source"] in no_stack]
        unnamed_bytes = sum(line["bytes"] for line in unnamed_lines)
        if unnamed_bytes > peak / 4:
            yield (
                f"{format_bytes(unnamed_bytes)} of it has no stack. To name that, start recording"
                ' before the model is built, with stacks="all".'
            )

    yield _describe_reserve(device)
    yield from _describe_growth(device)


def describe_peak(device: Device) -> str:
    peak = device["peak_requested_bytes"]
    text = (
        f"Requested memory peaks at {format_bytes(peak)}, and reserved memory at"
        f" {format_bytes(device['peak_reserved_bytes'])}."
    )
    # A source such as "(no frames)" is no line of code, and has no `file`.
    source_lines = [line for line in device["peak_by_source"] if "file" in line]
    if source_lines:
        top = source_lines[0]
        text += (
            f" The line with the most is {top['source']}: {format_bytes(top['bytes'])}"
            f" ({top['bytes'] / peak:.0%})."
        )
    return text


def _describe_reserve(device: Device) -> str:
    text = (
        f"At the snapshot, {format_bytes(device['reserved_bytes'])} is reserved for"
        f" {format_bytes(device['requested_bytes'])} requested."
    )
    extra_bytes = device["reserved_beyond_requested"]
    if any(extra_bytes.values()):
        text += f" The rest is {_list_reasons(extra_bytes)}."
    return text


def _describe_growth(device: Device) -> Iterator[str]:
    leaks = device["leaks"]
    steps = device["steps"]
    if leaks:
        total = format_bytes(sum(leak["bytes_per_step"] for leak in leaks))
        parts = [
            f"{format_bytes(leak['bytes_per_step'])} from {leak['source']}" for leak in leaks[:3]
        ]
        if len(leaks) > 3:
            parts.append(f"and {counted(len(leaks) - 3, 'more line')}")
        yield (
            f"Memory leaks by {total} a step, over {steps:,} steps: {'; '.join(parts)}."
            " Look for what keeps those tensors, such as a list, or a loss that is not detached."
        )
    elif steps >= FEWEST_STEPS:
        yield f"No source holds more and more memory over the {steps:,} steps."
    elif device["events"]:
        yield f"Steps are not compared, since fewer than {FEWEST_STEPS} were found in the history."


def _describe_failure(failure: dict[str, Any], failure_count: int) -> str:
    which = f", the last of {failure_count:,} times" if failure_count > 1 else ""
    largest = failure["largest_free_block_bytes"]
    usable = failure["largest_usable_block_bytes"]
    text = (
        f"Out of memory{which}: {failure['source']} asked for"
        f" {format_bytes(failure['asked_bytes'])}, with {format_bytes(failure['requested_bytes'])}"
        f" in use and {format_bytes(failure['device_free_bytes'])} free on the device. The largest"
        f" free block was {format_bytes(largest)}"
    )
    if usable < largest:
        text += f", or {format_bytes(usable)} for this stream and pool"
    return f"{text}."


def _explain_failure(failure: dict[str, Any], *, is_expandable: bool) -> str:
    if failure["cause"] == "limit":
        return (
            "The device had room, so the cause is a limit on this process, such as"
            " set_per_process_memory_fraction, or another process that has since freed memory."
        )
    if failure["cause"] == "demand":
        return _explain_demand(failure)
    return _explain_fragmentation(failure["unused_bytes"], is_expandable=is_expandable)


def _explain_demand(failure: dict[str, Any]) -> str:
    free_bytes = failure["device_free_bytes"] + sum(failure["unused_bytes"].values())
    missing_bytes = failure["asked_bytes"] - free_bytes
    text = "The cause is true demand"
    if missing_bytes > 0:
        text += f": even with every free byte, {format_bytes(missing_bytes)} is missing"
    text += "."

    by_kind = failure["by_kind"]
    kind = max(by_kind, key=by_kind.get, default="")
    if kind in _REMEDY_BY_KIND:
        text += f" The largest kind is {kind}, with {format_bytes(by_kind[kind])}."
        text += f" {_REMEDY_BY_KIND[kind]}."
    return text


def _explain_fragmentation(unused_bytes: dict[str, int], *, is_expandable: bool) -> str:
    text = (
        f"The cause is fragmentation: {format_bytes(sum(unused_bytes.values()))} was reserved and"
        f" unused, as {_list_reasons(unused_bytes)}."
    )
    main_reason = max(unused_bytes, key=lambda reason: unused_bytes[reason])
    if main_reason == "private_pools":
        return f"{text} Let the graphs share one pool, or delete those that are done."
    if main_reason == "other_streams":
        return f"{text} Each stream keeps its own blocks, so allocate on fewer streams."
    if not is_expandable:
        return f"{text} Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    return text


def describe_difference(comparison: dict[str, Any]) -> Iterator[str]:
    yield (
        f"The peak is {format_bytes(comparison['new_bytes'])}, against"
        f" {format_bytes(comparison['old_bytes'])}: {signed_bytes(comparison['difference_bytes'])}."
    )
    sources = comparison["sources"]
    if sources and sources[0]["difference_bytes"]:
        difference = signed_bytes(sources[0]["difference_bytes"])
        yield f"The largest part is {sources[0]['source']}: {difference}."


def _list_reasons(sizes: Mapping[str, int]) -> str:
    """List the notable reasons for which memory is reserved and not requested."""
    least_bytes = _NOTABLE_SHARE * sum(sizes.values())
    return "; ".join(
        f"{format_bytes(size)} in {REASONS[reason]}"
        for reason, size in _largest_first(sizes)
        if size > least_bytes
    )


def _largest_first(sizes: Mapping[str, int]) -> list[tuple[str, int]]:
    return sorted(sizes.items(), key=lambda item: -item[1])
