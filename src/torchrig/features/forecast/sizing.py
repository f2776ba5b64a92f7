"""Scales a traced step to the bytes and FLOPs of one rank, under any layout.

The step was traced whole, in eager operators, and with one expert for each stack. Rules stand in
for a new trace: they scale it to the micro-batch, divide what each kind of parallelism splits, and
drop what fused kernels never write.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from torchrig.features.forecast import fusion
from torchrig.features.forecast.fake_trace import StorageAccess
from torchrig.features.forecast.layouts import ParallelLayout
from torchrig.features.forecast.step import TracedStep
from torchrig.features.forecast.tensor_parallel import BATCH_AXIS, NOT_SPLIT

_TILE_ROWS = 128  # a grouped matmul computes whole tiles for each expert


@dataclass(frozen=True)
class TensorSizing:
    """The part of a layout that decides the sizes of tensors."""

    micro_batch: int
    tp: int = 1
    sequence_parallel: bool = False
    ep: int = 1
    cp: int = 1

    @staticmethod
    def from_layout(layout: ParallelLayout) -> "TensorSizing":
        return TensorSizing(
            micro_batch=layout.micro_batch,
            tp=layout.tp,
            sequence_parallel=layout.sequence_parallel,
            ep=layout.ep,
            cp=layout.cp,
        )

    @property
    def samples(self) -> float:
        """The samples whose work a rank does in a micro-batch, which may be a fraction.

        Under context parallelism, 1/cp of every sequence is costed as 1/cp of the samples.
        """
        return self.micro_batch / self.cp


@dataclass(frozen=True)
class Execution:
    """How the operators really run, where that differs from the trace."""

    is_fused: bool = False
    float8: bool = False
    imbalance: float = 1.0  # the tokens of the fullest expert-parallel rank, over the mean


@dataclass(frozen=True)
class OperatorWork:
    """The bytes and FLOPs of each operator, on one rank."""

    traffic_bytes: np.ndarray  # read from and written to the device's memory
    attention_flops: np.ndarray  # that its kernel really does
    all_reduced_bytes: np.ndarray  # over the tensor-parallel ranks
    routed_bytes: np.ndarray  # sent to or from the experts
    key_value_bytes: np.ndarray  # of this rank's tokens, which context parallelism passes on
    matmuls: np.ndarray  # a row of batch, m, n and k for each of `TracedStep.matmul_operators`


class _Accesses(NamedTuple):
    """A table of reads and writes, with one array for each column."""

    operator: np.ndarray
    storage: np.ndarray
    bytes: np.ndarray

    @staticmethod
    def from_operators(accesses_by_operator: list[list[StorageAccess]]) -> "_Accesses":
        rows = []
        for operator, accesses in enumerate(accesses_by_operator):
            rows += [(operator, access.storage, access.bytes) for access in accesses]
        return _Accesses(*np.array(rows, int).reshape(-1, 3).T)


class StepSizer:
    """Gives the sizes of one step's storages and operators for any `TensorSizing`."""

    def __init__(self, step: TracedStep, execution: Execution | None = None) -> None:
        self.step = step
        self.execution = execution or Execution()
        self._operator_count = len(step.trace.operators)
        self._accesses = _Accesses.from_operators(
            [operator.reads + operator.writes for operator in step.trace.operators]
        )
        self.storage_bytes = cache(self._size_storages)
        self.operator_work = cache(self._size_operators)

    @cached_property
    def is_float8(self) -> np.ndarray:
        """Whether each operator is a matmul that runs in float8."""
        block = self.step.operator_block
        head_block = len(self.step.repeats) - 1  # and block 0 is the embedding
        in_blocks = (block > 0) & (block < head_block)
        return fusion.float8_operators(self.step.trace, in_blocks) & self.execution.float8

    @cached_property
    def has_float8_copy(self) -> np.ndarray:
        """For each weight, whether a float8 matmul reads it."""
        is_read = np.zeros_like(self.step.is_weight)
        is_float8_access = self.is_float8[self._accesses.operator]
        is_read[self._accesses.storage[is_float8_access]] = True
        return is_read[self.step.is_weight]

    @cached_property
    def starts_a_kernel(self) -> np.ndarray:
        """Whether each operator is launched, rather than fused into the one before it."""
        if not self.execution.is_fused:
            return np.ones(self._operator_count, bool)
        return fusion.kernel_starts(self.step.trace, self.step.operator_block)

    def boundary_bytes(self, sizing: TensorSizing) -> float:
        """Return the bytes that pass between two stages, over all the tensor-parallel ranks."""
        sizes = self.step.traced_bytes[self.step.stage_boundary_storages]
        return float(self.step.scale_to_batch(sizes, sizing.samples).sum())

    def quantized_bytes(self, sizing: TensorSizing) -> np.ndarray:
        """For each operator, the bytes of activations or gradients that it casts to float8.

        Only a matmul that reads a weight casts its inputs. The matmul that computes a weight's
        gradient reuses those casts.
        """
        step = self.step
        storage_bytes = self._unfused_storage_bytes(sizing)
        quantized = np.zeros(self._operator_count)
        for index in np.flatnonzero(self.is_float8):
            inputs = step.trace.operators[index].inputs
            if step.is_weight[inputs].any():
                quantized[index] = storage_bytes[inputs] @ step.is_activation[inputs]
        return quantized

    def _size_storages(self, sizing: TensorSizing) -> np.ndarray:
        """Return the bytes that a rank allocates for each storage."""
        return self._unfused_storage_bytes(sizing) * self._fused_factors * self._float8_factors

    def _size_operators(self, sizing: TensorSizing) -> OperatorWork:
        step = self.step
        accesses = self._accesses
        access_bytes = self._size_accesses(accesses, sizing)

        # The stand-in for an all-to-all both reads and writes its message, so the message is half
        # of its bytes. Those bytes do not count as memory traffic.
        routed_bytes = self._sum_by_operator(accesses, access_bytes) / 2 * step.is_all_to_all
        access_bytes *= self._fused_factors[accesses.storage]
        access_bytes[step.is_all_to_all[accesses.operator]] = 0
        if self.execution.is_fused:
            # A grouped matmul writes each expert's gradient in its place, so nothing copies those.
            is_expert_state = (step.storage_experts > 0) & ~step.is_activation
            is_copy = step.is_elementwise[accesses.operator] & is_expert_state[accesses.storage]
            access_bytes[is_copy] = 0

        attention_flops = step.scale_to_batch(step.attention_flops, sizing.samples)
        head_shards = np.where(step.split.axes == NOT_SPLIT, 1, sizing.tp)
        all_reduced_bytes = step.scale_to_batch(step.split.all_reduced_bytes, sizing.samples)
        key_value_bytes = self._size_accesses(self._key_value_reads, sizing)
        return OperatorWork(
            traffic_bytes=self._sum_by_operator(accesses, access_bytes),
            attention_flops=attention_flops * step.attention_share / head_shards,
            all_reduced_bytes=all_reduced_bytes * (sizing.tp > 1),
            routed_bytes=routed_bytes,
            key_value_bytes=self._sum_by_operator(self._key_value_reads, key_value_bytes),
            matmuls=self._size_matmuls(sizing),
        )

    def _size_matmuls(self, sizing: TensorSizing) -> np.ndarray:
        """Return the batch, m, n and k of each matmul on one rank."""
        step = self.step
        matmuls = step.scale_to_batch(step.matmul_sizes, sizing.samples)

        # Tensor parallelism divides one of the four sizes of each matmul that it splits.
        axes = step.split.axes[step.matmul_operators]
        split_matmuls = np.flatnonzero(axes != NOT_SPLIT)
        matmuls[split_matmuls, axes[split_matmuls]] /= sizing.tp

        # A rank's experts share its rows equally, and each has a matmul of its own.
        experts = step.operator_experts[step.matmul_operators]
        token_shards = sizing.tp if sizing.sequence_parallel else 1
        for index in np.flatnonzero(experts):
            local_experts = experts[index] / sizing.ep
            # The rows, which are tokens, lie along the first axis that grows with the batch.
            row_axis = int((step.matmul_sizes[index] % step.trace.batch == 0).argmax())
            rank_rows = matmuls[index, row_axis] * (self._imbalance(sizing) / token_shards)
            expert_rows = rank_rows / local_experts
            if self.execution.is_fused:
                expert_rows = np.ceil(expert_rows / _TILE_ROWS) * _TILE_ROWS
            matmuls[index, row_axis] = expert_rows
            matmuls[index, BATCH_AXIS] *= local_experts
        return matmuls

    def _size_accesses(self, accesses: _Accesses, sizing: TensorSizing) -> np.ndarray:
        sizes = self.step.scale_to_batch(accesses.bytes, sizing.samples)
        return sizes * self._rank_factors(sizing)[accesses.storage]

    def _sum_by_operator(self, accesses: _Accesses, sizes: np.ndarray) -> np.ndarray:
        return np.bincount(accesses.operator, weights=sizes, minlength=self._operator_count)

    def _unfused_storage_bytes(self, sizing: TensorSizing) -> np.ndarray:
        sizes = self.step.scale_to_batch(self.step.traced_bytes, sizing.samples)
        return sizes * self._rank_factors(sizing)

    def _rank_factors(self, sizing: TensorSizing) -> np.ndarray:
        """Return what a rank holds of each storage, as a multiple of the traced one."""
        step = self.step
        # The traced expert has all of a rank's tokens, but the weights of one expert alone.
        local_experts = step.storage_experts / sizing.ep
        in_experts = np.where(step.is_activation, self._imbalance(sizing), local_experts)
        expert_factors = np.where(step.storage_experts > 0, in_experts, 1)

        # Sequence parallelism also splits the activations that tensor parallelism leaves whole.
        is_split = step.split.is_split | (step.is_activation & sizing.sequence_parallel)
        return expert_factors / np.where(is_split, sizing.tp, 1)

    def _imbalance(self, sizing: TensorSizing) -> float:
        return min(self.execution.imbalance, sizing.ep)  # at `ep`, one rank has all the tokens

    @cached_property
    def _fused_factors(self) -> np.ndarray:
        if not self.execution.is_fused:
            return np.ones(len(self.step.trace.storages))
        return fusion.fused_size_factors(self.step.trace, kernel=np.cumsum(self.starts_a_kernel))

    @cached_property
    def _float8_factors(self) -> np.ndarray:
        return fusion.float8_size_factors(self.step.trace, self.is_float8)

    @cached_property
    def _key_value_reads(self) -> _Accesses:
        """The keys and values of each attention operator. Backward has those of its forward."""
        trace = self.step.trace
        reads = []
        for operator in trace.operators:
            forward = trace.operators[operator.origin]
            reads.append(fusion.key_value_reads(trace, forward) if operator.attention_flops else [])
        return _Accesses.from_operators(reads)
