"""What fused kernels and float8 change in a trace, which was made of eager operators."""

from collections import defaultdict

import numpy as np

from torchrig.features.forecast.experts import ALL_TO_ALL
from torchrig.features.forecast.fake_trace import FakeTrace, StorageAccess, TracedOperator

_FLOAT8_ALIGNMENT = 16  # a float8 matmul needs n and k to be multiples of this
FLOAT8_SIZE = 0.5  # of a tensor in float8, over its traced size in bfloat16


def kernel_starts(trace: FakeTrace, operator_block: np.ndarray) -> np.ndarray:
    """For each operator, whether it begins a new kernel under fused software.

    Element-wise operators, norms and losses that follow each other fuse, within one block and pass.
    """
    stands_alone = np.array([_stands_alone(operator) for operator in trace.operators])
    follows_one_that_does = np.roll(stands_alone, 1)
    begins_block = operator_block != np.roll(operator_block, 1)
    begins_pass = np.isin(np.arange(len(stands_alone)), [0, trace.backward_from])
    return stands_alone | follows_one_that_does | begins_block | begins_pass


def fused_size_factors(trace: FakeTrace, kernel: np.ndarray) -> np.ndarray:
    """Return each storage's size under fused software, over its traced size.

    `kernel` has the number of each operator's kernel. A result that a fused kernel makes, and that
    only one fused kernel reads, is never written to memory, so its factor is 0. If backward needs
    such a result, it computes it again from the kernel's inputs. A kernel whose inputs are not
    saved cannot do that, and keeps the last of the results that backward needs.
    """
    fused_kernels = {
        kernel[index]
        for index, operator in enumerate(trace.operators)
        if not _stands_alone(operator)
    }
    readers = _reading_kernels(trace, kernel)

    factors = np.ones(len(trace.storages))
    last_saved_by_kernel = {}
    for index, storage in enumerate(trace.storages):
        is_temporary = storage.born >= 0 and storage.gradient_of is None
        if not is_temporary or len(readers[index]) != 1:
            continue
        writer = kernel[storage.born]
        if writer in fused_kernels and readers[index] <= fused_kernels:
            factors[index] = 0
            is_saved_for_backward = storage.born < trace.backward_from < storage.freed
            if is_saved_for_backward:
                last_saved_by_kernel[writer] = index

    for writer in last_saved_by_kernel.keys() - _kernels_that_save_an_input(trace, kernel):
        factors[last_saved_by_kernel[writer]] = 1

    # Fused attention reads grouped keys and values as they are, with no copy that repeats them.
    for operator in trace.forward_operators:
        for read in key_value_reads(trace, operator):
            factors[read.storage] = 1
            if _is_clone(trace, read.storage):
                factors[read.storage] = min(1.0, read.bytes / trace.storages[read.storage].bytes)
    return factors


def key_value_reads(trace: FakeTrace, operator: TracedOperator) -> list[StorageAccess]:
    """Return a forward attention's reads of its keys and values, without their repeated heads.

    Grouped-query attention is traced with a clone that repeats the heads. The size is then that of
    what the clone read.
    """
    if not operator.attention_flops:
        return []
    reads = []
    for storage, size in operator.reads[1:3]:  # it reads the queries, the keys and the values
        if _is_clone(trace, storage):
            clone = trace.operators[trace.storages[storage].born]
            size = min(size, clone.reads[0].bytes)
        reads.append(StorageAccess(storage, size))
    return reads


def float8_operators(trace: FakeTrace, in_blocks: np.ndarray) -> np.ndarray:
    """For each operator, whether it is a matmul of a block's linear layer, in either pass.

    Attention and the head stay in bfloat16.
    """

    def is_aligned_linear(operator: TracedOperator) -> bool:
        has_weight = any(trace.storages[storage].weight for storage in operator.inputs)
        if not (has_weight and operator.gemms):
            return False
        return all(
            n % _FLOAT8_ALIGNMENT == 0 and k % _FLOAT8_ALIGNMENT == 0
            for _, _, n, k in operator.gemms
        )

    is_linear = np.array([is_aligned_linear(operator) for operator in trace.operators])
    is_matmul = np.array([bool(operator.gemms) for operator in trace.operators])
    # A backward matmul is in float8 if the forward matmul that it differentiates is.
    origins = [operator.origin for operator in trace.operators]
    return in_blocks & is_matmul & is_linear[origins]


def float8_size_factors(trace: FakeTrace, is_float8: np.ndarray) -> np.ndarray:
    """Return each storage's size with the float8 copy that a matmul saves, over its traced size.

    An activation that backward needs for nothing else is kept in float8 alone.
    """
    needed_in_bfloat16 = set()
    for index, operator in enumerate(trace.backward_operators, start=trace.backward_from):
        if not is_float8[index]:
            needed_in_bfloat16.update(operator.inputs)

    factors = np.ones(len(trace.storages))
    for index, operator in enumerate(trace.forward_operators):
        if not is_float8[index]:
            continue
        for storage in operator.inputs:
            if trace.storages[storage].born >= 0:
                factors[storage] = 1 + FLOAT8_SIZE if storage in needed_in_bfloat16 else FLOAT8_SIZE
    return factors


def _reading_kernels(trace: FakeTrace, kernel: np.ndarray) -> dict[int, set[int]]:
    """Map each storage to the kernels that read it in the pass that made it."""
    readers = defaultdict(set)
    for index, operator in enumerate(trace.operators):
        is_forward = index < trace.backward_from
        for storage in operator.inputs:
            is_from_forward = trace.storages[storage].born < trace.backward_from
            if is_forward == is_from_forward:
                readers[storage].add(kernel[index])
    return readers


def _kernels_that_save_an_input(trace: FakeTrace, kernel: np.ndarray) -> set[int]:
    """Return the kernels that read another kernel's activation which lives until backward."""
    kernels = set()
    for index, operator in enumerate(trace.operators):
        for storage_index in operator.inputs:
            storage = trace.storages[storage_index]
            is_from_outside = storage.born >= 0 and kernel[storage.born] != kernel[index]
            is_activation = storage.bytes % trace.batch == 0  # its size grows with the batch
            if is_from_outside and is_activation and storage.freed > trace.backward_from:
                kernels.add(kernel[index])
    return kernels


def _stands_alone(operator: TracedOperator) -> bool:
    """Whether the operator is a kernel of its own, which is never fused with its neighbours."""
    return bool(operator.gemms or operator.attention_flops) or operator.name == ALL_TO_ALL


def _is_clone(trace: FakeTrace, storage: int) -> bool:
    born = trace.storages[storage].born
    return born >= 0 and trace.operators[born].name == "clone"
