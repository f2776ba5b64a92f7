"""Models activation checkpointing: what is recomputed, and how long each storage lives.

The step is traced once, without checkpointing. A segment is a run of forward operators that keeps
only its inputs and outputs, and that runs again just before its own backward.

Times are indices of operators, and fractions put events between two operators. A storage is freed
at i - 0.5, before operator i runs. If a segment's backward begins with operator i, its
recomputation lies from i - 0.4 to i - 0.1.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from torchrig.features.forecast.fake_trace import FakeTrace

_RECOMPUTATION_LEAD = 0.4  # a recomputation starts this long before its segment's backward
_RECOMPUTATION_LENGTH = 0.3


@dataclass(frozen=True)
class Lifetime:
    """When a storage is allocated and freed."""

    storage: int
    born: float
    freed: float


def block_by_module(trace: FakeTrace) -> dict[str, int]:
    """Map each module to its repeated block, counted from 1, or to 0 if it is in none."""
    numbers = {name: number for number, name in enumerate(trace.blocks, start=1)}

    def enclosing_block(name: str) -> int:
        while name and name not in numbers:
            name = name.rpartition(".")[0]
        return numbers.get(name, 0)

    modules = {operator.module for operator in trace.operators}
    return {name: enclosing_block(name) for name in modules}


def segments(trace: FakeTrace, checkpointing: str) -> list[range]:
    """Return the segments: whole blocks for `full`, and their attention for `attention`."""
    if checkpointing == "none":
        return []
    blocks = block_by_module(trace)
    operators_by_block = defaultdict(list)
    for index, operator in enumerate(trace.forward_operators):
        block = blocks[operator.module]
        if block:
            operators_by_block[block].append(index)
    whole_blocks = [range(indices[0], indices[-1] + 1) for indices in operators_by_block.values()]
    if checkpointing == "full":
        return whole_blocks
    return [core for block in whole_blocks for core in _attention_cores(trace, block)]


def recomputed_part(trace: FakeTrace, segment: range) -> range:
    """Return the part of a segment that runs again.

    torch stops as soon as it has every tensor that backward needs.
    """
    makers_of_saved = []
    for index in _inputs_of(trace, segment):
        storage = trace.storages[index]
        if storage.born in segment and storage.freed > trace.backward_from:
            makers_of_saved.append(storage.born)
    last = max(makers_of_saved, default=segment.stop - 1)
    return range(segment.start, last + 1)


def lifetimes(trace: FakeTrace, checkpointed: list[range]) -> list[Lifetime]:
    """List each storage's lifetimes, given the segments that are checkpointed.

    A segment keeps its inputs and outputs. Its other tensors are freed after their last use in
    forward, and get a second lifetime in backward.
    """
    last_forward_read = {}
    for index, operator in enumerate(trace.forward_operators):
        for storage in operator.inputs:
            last_forward_read[storage] = index
    backward_by_origin = defaultdict(list)  # for each forward operator, its backward operators
    for index, operator in enumerate(trace.backward_operators, start=trace.backward_from):
        backward_by_origin[operator.origin].append(index)

    freed = [storage.freed - 0.5 for storage in trace.storages]
    second_lifetimes = []
    for segment in checkpointed:
        backward = [index for origin in segment for index in backward_by_origin[origin]]
        if not backward:
            continue
        created = _created_in(trace, segment)
        # The segment's inputs live until its backward has ended.
        for storage in _inputs_of(trace, segment) - created:
            freed[storage] = max(freed[storage], max(backward) + 0.5)

        for storage in created:
            born = trace.storages[storage].born
            last_read = last_forward_read.get(storage, born)
            if last_read >= segment.stop:
                continue  # an output of the segment
            traced = Lifetime(storage, born, freed[storage])
            second_lifetimes.append(_second_lifetime(trace, traced, segment, min(backward)))
            freed[storage] = min(freed[storage], last_read + 0.5)

    first_lifetimes = [
        Lifetime(index, storage.born, freed[index]) for index, storage in enumerate(trace.storages)
    ]
    return first_lifetimes + second_lifetimes


def _second_lifetime(
    trace: FakeTrace, traced: Lifetime, segment: range, backward_start: int
) -> Lifetime:
    """Move a lifetime into its segment's recomputation, which ends just before `backward_start`."""

    def time_in_recomputation(time: float) -> float:
        progress = (min(time, segment.stop) - segment.start) / len(segment)
        return backward_start - _RECOMPUTATION_LEAD + _RECOMPUTATION_LENGTH * progress

    is_saved_for_backward = trace.backward_from <= traced.freed < math.inf
    if is_saved_for_backward:
        freed = max(traced.freed, time_in_recomputation(segment.stop))
    else:
        freed = time_in_recomputation(traced.freed)
    return Lifetime(traced.storage, time_in_recomputation(traced.born), freed)


def _attention_cores(trace: FakeTrace, block: range) -> list[range]:
    """Find a block's attention: a fused kernel, or a softmax and the batched matmuls around it."""
    operators = trace.operators
    cores = [range(index, index + 1) for index in block if operators[index].attention_flops]

    matmuls = [index for index in block if operators[index].name in ("bmm", "baddbmm")]
    softmaxes = [index for index in block if "softmax" in operators[index].name]
    for softmax in softmaxes:
        before = [index for index in matmuls if index < softmax]
        after = [index for index in matmuls if index > softmax]
        if before and after:
            cores.append(range(before[-1], after[0] + 1))
    return cores


def _inputs_of(trace: FakeTrace, segment: range) -> set[int]:
    return {storage for index in segment for storage in trace.operators[index].inputs}


def _created_in(trace: FakeTrace, segment: range) -> set[int]:
    written = {write.storage for index in segment for write in trace.operators[index].writes}
    return {storage for storage in written if trace.storages[storage].born in segment}
