"""What fused kernels and float8 change in a trace, which was made of eager operators."""

from collections import defaultdict

import numpy as np

from torchrig.features.forecast.experts import ALL_TO_ALL
from torchrig.features.forecast.tracing import FakeTrace, TracedOperator

_FLOAT8_ALIGNMENT = 16


def kernel_of_operators(trace: FakeTrace, block: np.ndarray) -> np.ndarray:
    """Number the kernels. Element-wise operators, norms and losses that follow each other fuse."""
    stands_alone = np.array([_stands_alone(operator) for operator in trace.operators])
    starts = stands_alone | np.roll(stands_alone, 1) | (block != np.roll(block, 1))
    starts[trace.backward_from : trace.backward_from + 1] = True
    return np.cumsum(starts)


def fused_sizes(trace: FakeTrace, kernel: np.ndarray) -> np.ndarray:
    """Each storage's share of its traced size.

    An element-wise result that only one fused kernel reads is never written. Backward computes it
    again from its own inputs, so a kernel that saves no input keeps its last such tensor instead.
    """
    sizes, readers = np.ones(len(trace.storages)), defaultdict(set)
    saves_an_input, saved_inside = set(), {}
    fused = {kernel[at] for at, each in enumerate(trace.operators) if not _stands_alone(each)}
    for index, operator in enumerate(trace.operators):
        for place in operator.inputs:
            storage = trace.storages[place]
            if (index < trace.backward_from) == (storage.born < trace.backward_from):
                readers[place].add(kernel[index])
            is_from_outside = storage.born >= 0 and kernel[storage.born] != kernel[index]
            is_saved = storage.freed > trace.backward_from and storage.bytes % trace.batch == 0
            if is_from_outside and is_saved:
                saves_an_input.add(kernel[index])
    for place, storage in enumerate(trace.storages):
        is_temporary = storage.born >= 0 and storage.gradient_of is None
        if (
            is_temporary
            and len(readers[place]) == 1
            and {kernel[storage.born], *readers[place]} <= fused
        ):
            sizes[place] = 0
            if storage.born < trace.backward_from < storage.freed:
                saved_inside[kernel[storage.born]] = place
    for own in saved_inside.keys() - saves_an_input:
        sizes[saved_inside[own]] = 1
    for operator in trace.operators[: trace.backward_from]:
        for place, size in keys_and_values(trace, operator):
            sizes[place] = (
                min(1.0, size / trace.storages[place].bytes) if _is_copy(trace, place) else 1
            )
    return sizes


def keys_and_values(trace: FakeTrace, operator: TracedOperator) -> list[tuple[int, int]]:
    """The storages that a forward attention reads them from, and their bytes without repeats."""
    if not operator.attention_flops:
        return []
    found = []
    for place, size in operator.reads[1:3]:
        if _is_copy(trace, place):
            size = min(size, trace.operators[trace.storages[place].born].reads[0].bytes)
        found.append((place, size))
    return found


def float8_operators(trace: FakeTrace, in_blocks: np.ndarray) -> np.ndarray:
    """The blocks' linear layers, forward and backward. Attention and the head stay in bfloat16."""

    def is_linear(operator: TracedOperator) -> bool:
        weights = (trace.storages[place].weight for place in operator.inputs)
        sides = [side for gemm in operator.gemms for side in gemm[2:]]
        return any(weights) and bool(sides) and not any(s % _FLOAT8_ALIGNMENT for s in sides)

    forward = [is_linear(operator) for operator in trace.operators]
    return in_blocks & [bool(each.gemms) and forward[each.origin] for each in trace.operators]


def float8_sizes(trace: FakeTrace, is_float8: np.ndarray) -> np.ndarray:
    """Each storage's share of its traced size, with the float8 copy that a matmul saves of it.

    An activation that backward needs for nothing else is kept in float8 alone.
    """
    sizes, needed = np.ones(len(trace.storages)), set()
    for index in range(trace.backward_from, len(trace.operators)):
        if not is_float8[index]:
            needed.update(trace.operators[index].inputs)
    for index in np.flatnonzero(is_float8[: trace.backward_from]).tolist():
        for place in trace.operators[index].inputs:
            if trace.storages[place].born >= 0:
                sizes[place] = 1.5 if place in needed else 0.5
    return sizes


def _stands_alone(operator: TracedOperator) -> bool:
    return bool(operator.gemms or operator.attention_flops) or operator.name == ALL_TO_ALL


def _is_copy(trace: FakeTrace, place: int) -> bool:
    born = trace.storages[place].born
    return born >= 0 and trace.operators[born].name == "clone"
