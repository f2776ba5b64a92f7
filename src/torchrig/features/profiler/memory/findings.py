"""Sentences on a snapshot's figures, each with its evidence."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torchrig.core.errors import counted
from torchrig.core.formatting import amount, signed_bytes
from torchrig.features.profiler.memory.growth import FEWEST_STEPS
from torchrig.features.profiler.memory.history import History
from torchrig.features.profiler.memory.reserve import REASONS
from torchrig.features.profiler.memory.stacks import BEFORE_RECORDING, NO_FRAMES

Device = dict[str, Any]
size = partial(amount, unit="B")
_NOTABLE = 0.05  # of a total
_FOR_A_KIND = {
    "activations": "A smaller micro-batch or activation checkpointing reduces those",
    "temporaries": "A smaller micro-batch, or fused kernels, reduce those",
    "optimizer": "Sharding it, as ZeRO and FSDP do, or an optimizer with less state reduces that",
    "weights": "Sharding them, as FSDP does, or a narrower dtype reduces those",
    "gradients": "Sharding them, as FSDP does, reduces those",
}


def warnings(history: History) -> Iterator[str]:
    if not any(event["action"] == "alloc" for event in history.events):
        yield (
            "There is no history, so the peak is only the moment of the snapshot. Call"
            " torch.cuda.memory._record_memory_history() at the start of the run."
        )
    elif (history.stack[history.start == 0] > 0).any():
        yield (
            f"The history has only the last {counted(history.last, 'event')}, as when"
            " `max_entries` is reached. An earlier peak may have been higher."
        )
    if history.unmatched:
        yield (
            f"The history never frees {counted(history.unmatched, 'allocation')} that the snapshot"
            " does not have. They count as live, so the peak may be too high."
        )


def of_device(found: Device) -> Iterator[str]:
    for failure in found["out_of_memory"][-1:]:
        yield _what_failed(failure, found["out_of_memory_events"])
        yield _why_it_failed(failure, found["expandable_segments"])
    if peak := found["peak_requested_bytes"]:
        yield of_peak(found)
        yield f"By kind, the peak is {_largest(found['peak_by_kind'], 0)}."
        without = (BEFORE_RECORDING.source, NO_FRAMES.source)
        unnamed = sum(s["bytes"] for s in found["peak_by_source"] if s["source"] in without)
        if unnamed > peak / 4:
            yield (
                f"{size(unnamed)} of it has no stack. To name that, start recording before the"
                ' model is built, with stacks="all".'
            )
    extra = found["reserved_beyond_requested"]
    yield (
        f"At the snapshot, {size(found['reserved_bytes'])} is reserved for"
        f" {size(found['requested_bytes'])} requested."
        + (f" The rest is {_reasons(extra)}." if any(extra.values()) else "")
    )
    yield from _growth(found)


def of_peak(found: Device) -> str:
    peak = found["peak_requested_bytes"]
    text = (
        f"Requested memory peaks at {size(peak)}, and reserved memory at"
        f" {size(found['peak_reserved_bytes'])}."
    )
    if top := next((line for line in found["peak_by_source"] if "file" in line), None):
        text += (
            f" The line with the most is {top['source']}: {size(top['bytes'])}"
            f" ({top['bytes'] / peak:.0%})."
        )
    return text


def _growth(found: Device) -> Iterator[str]:
    if leaks := found["leaks"]:
        total = sum(leak["bytes_per_step"] for leak in leaks)
        named = "; ".join(f"{size(x['bytes_per_step'])} from {x['source']}" for x in leaks[:3])
        more = f"; and {counted(len(leaks) - 3, 'more line')}" if leaks[3:] else ""
        yield (
            f"Memory leaks by {size(total)} a step, over {found['steps']:,} steps: {named}{more}."
            " Look for what keeps those tensors, such as a list, or a loss that is not detached."
        )
    elif found["steps"] >= FEWEST_STEPS:
        yield f"No source holds more and more memory over the {found['steps']:,} steps."
    elif found["events"]:
        yield f"Steps are not compared, since fewer than {FEWEST_STEPS} were found in the history."


def _what_failed(failure: dict[str, Any], count: int) -> str:
    largest, usable = failure["largest_free_block_bytes"], failure["largest_usable_block_bytes"]
    return (
        f"Out of memory{f', the last of {count:,} times' if count > 1 else ''}:"
        f" {failure['source']} asked for {size(failure['asked_bytes'])}, with"
        f" {size(failure['requested_bytes'])} in use and {size(failure['device_free_bytes'])} free"
        f" on the device. The largest free block was {size(largest)}"
        + (f", or {size(usable)} for this stream and pool." if usable < largest else ".")
    )


def _why_it_failed(failure: dict[str, Any], is_expandable: bool) -> str:
    unused = failure["unused_bytes"]
    if failure["cause"] == "limit":
        return (
            "The device had room, so the cause is a limit on this process, such as"
            " set_per_process_memory_fraction, or another process that has since freed memory."
        )
    if failure["cause"] == "demand":
        short = failure["asked_bytes"] - failure["device_free_bytes"] - sum(unused.values())
        text = "The cause is true demand"
        text += f": even with every free byte, {size(short)} is missing." if short > 0 else "."
        kinds = failure["by_kind"]
        if (kind := max(kinds, key=kinds.get, default="")) in _FOR_A_KIND:
            text += f" The largest kind is {kind}, with {size(kinds[kind])}. {_FOR_A_KIND[kind]}."
        return text
    text = (
        f"The cause is fragmentation: {size(sum(unused.values()))} was reserved and unused, as"
        f" {_reasons(unused)}."
    )
    most = max(unused, key=unused.get)
    if most == "private_pools":
        return f"{text} Let the graphs share one pool, or delete those that are done."
    if most == "other_streams":
        return f"{text} Each stream keeps its own blocks, so allocate on fewer streams."
    if not is_expandable:
        return f"{text} Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    return text


def of_difference(found: dict[str, Any]) -> Iterator[str]:
    yield (
        f"The peak is {size(found['new_bytes'])}, against {size(found['old_bytes'])}:"
        f" {signed_bytes(found['difference_bytes'])}."
    )
    for line in found["sources"][:1]:
        if line["difference_bytes"]:
            yield f"The largest part is {line['source']}: {signed_bytes(line['difference_bytes'])}."


def _reasons(sizes: Mapping[str, int]) -> str:
    return _largest({REASONS[reason]: each for reason, each in sizes.items()}, _NOTABLE, "in ")


def _largest(sizes: Mapping[str, int], least_share: float, joint: str = "") -> str:
    total, ranked = sum(sizes.values()), sorted(sizes.items(), key=lambda pair: -pair[1])
    return "; ".join(f"{size(n)} {joint}{name}" for name, n in ranked if n > least_share * total)
