"""Models activation checkpointing: what is recomputed, and how long each storage lives."""

import math
from collections import defaultdict
from dataclasses import dataclass

from torchrig.features.forecast.tracing import FakeTrace

_REPLAY = 0.3  # a segment's recomputation takes this much of the gap between two operators


@dataclass(frozen=True)
class Lifetime:
    """When a storage is allocated and freed, as positions in the trace's list of operators."""

    storage: int
    born: float
    freed: float


def block_of_modules(trace: FakeTrace) -> dict[str, int]:
    """Map each module to its repeated block, counted from 1, or to 0 if it is in none."""
    numbers = {name: number for number, name in enumerate(trace.blocks, start=1)}

    def block(name: str) -> int:
        return numbers.get(name) or (block(name.rpartition(".")[0]) if name else 0)

    return {name: block(name) for name in {operator.module for operator in trace.operators}}


def segments(trace: FakeTrace, checkpointing: str) -> list[range]:
    """The runs of forward operators that are computed again in backward."""
    blocks, inside = block_of_modules(trace), defaultdict(list)
    for index, operator in enumerate(trace.operators[: trace.backward_from]):
        if block := blocks[operator.module]:
            inside[block].append(index)
    whole = [range(own[0], own[-1] + 1) for own in inside.values()]
    if checkpointing == "attention":
        return [core for block in whole for core in _attention_cores(trace, block)]
    return whole if checkpointing == "full" else []


def replayed(trace: FakeTrace, segment: range) -> range:
    """Return the part of a segment that is recomputed.

    torch stops as soon as it has every tensor that backward needs.
    """
    read = {place for index in segment for place in trace.operators[index].inputs}
    made = [trace.storages[place] for place in read if trace.storages[place].born in segment]
    needed = [storage.born for storage in made if storage.freed > trace.backward_from]
    return range(segment.start, max(needed, default=segment.stop - 1) + 1)


def _attention_cores(trace: FakeTrace, block: range) -> list[range]:
    """Find a block's attention: a fused kernel, or a softmax and the batched matmuls around it."""
    operators = trace.operators
    matmuls = [index for index in block if operators[index].name in ("bmm", "baddbmm")]
    cores = [range(index, index + 1) for index in block if operators[index].attention_flops]
    for index in (index for index in block if "softmax" in operators[index].name):
        before, after = [i for i in matmuls if i < index], [i for i in matmuls if i > index]
        if before and after:
            cores.append(range(before[-1], after[0] + 1))
    return cores


def lifetimes(trace: FakeTrace, recomputed: list[range]) -> list[Lifetime]:
    """List each storage's lifetimes.

    A checkpointed segment keeps its inputs and outputs, and its other tensors get a second lifetime
    in backward.
    """
    last_read = {
        place: index
        for index, operator in enumerate(trace.operators[: trace.backward_from])
        for place in operator.inputs
    }
    backward_of = defaultdict(list)
    for index, operator in enumerate(trace.operators):
        if index >= trace.backward_from:
            backward_of[operator.origin].append(index)
    freed = [storage.freed - 0.5 for storage in trace.storages]
    again = []
    for segment in recomputed:
        if not (backward := [index for own in segment for index in backward_of[own]]):
            continue
        operators = [trace.operators[index] for index in segment]
        made = {use.storage for operator in operators for use in operator.writes}
        made = {place for place in made if trace.storages[place].born in segment}
        for place in {place for operator in operators for place in operator.inputs} - made:
            freed[place] = max(freed[place], max(backward) + 0.5)
        for place in made:
            if last_read.get(place, 0) < segment.stop:
                born = trace.storages[place].born
                again.append(
                    _replayed(Lifetime(place, born, freed[place]), segment, min(backward), trace)
                )
                freed[place] = min(freed[place], last_read.get(place, born) + 0.5)
    first = [Lifetime(place, each.born, freed[place]) for place, each in enumerate(trace.storages)]
    return first + again


def _replayed(lifetime: Lifetime, segment: range, before: int, trace: FakeTrace) -> Lifetime:
    def moved(time: float) -> float:
        share = (min(time, segment.stop) - segment.start) / len(segment)
        return before - 0.4 + _REPLAY * share

    is_saved = trace.backward_from <= lifetime.freed < math.inf
    freed = max(lifetime.freed, moved(segment.stop)) if is_saved else moved(lifetime.freed)
    return Lifetime(lifetime.storage, moved(lifetime.born), freed)
