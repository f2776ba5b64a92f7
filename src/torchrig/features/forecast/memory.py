"""Predicts a layout's peak memory on its fullest rank, from the lifetimes of the storages.

The allocations and frees of one micro-batch are replayed at the layout's sizes. On top of them come
the weights, the optimizer's state, and the activations of the other micro-batches in a pipeline.
The peak lies either in that replay or in the optimizer's update.

Block 0 is the embedding, and the last block is the head with the loss. The real blocks are all of
the model's, of which the trace may hold only a few, as step.py explains.
"""

from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from torchrig.features.forecast.fusion import FLOAT8_SIZE
from torchrig.features.forecast.layouts import ParallelLayout
from torchrig.features.forecast.memory_events import (
    ACCUMULATED,
    ACTIVATION,
    GRADIENT,
    SCATTERED,
    MemoryEvents,
    list_events,
)
from torchrig.features.forecast.precisions import Precision
from torchrig.features.forecast.sizing import StepSizer, TensorSizing
from torchrig.features.forecast.step import StageBlocks


@dataclass(frozen=True)
class Memory:
    """Bytes of tensors, at the peak."""

    weights: float
    gradients: float
    optimizer: float
    activations: float

    @property
    def total(self) -> float:
        return self.weights + self.gradients + self.optimizer + self.activations


class Offload(NamedTuple):
    micro_batch_bytes: float  # that go to the host in forward, and come back in backward
    held_bytes: float  # in the host's memory at once


@dataclass(frozen=True)
class _PipelineRank:
    index: int
    blocks: np.ndarray  # a mask over the real blocks
    events: MemoryEvents  # of the storages that those blocks make


class MemoryModel:
    """Predicts the memory of one traced step, for any layout.

    `fused_optimizer` is true for GPUs. A CPU's optimizer runs operator by operator.
    """

    def __init__(self, sizer: StepSizer, precision: Precision, *, fused_optimizer: bool) -> None:
        self.sizer = sizer
        self.step = sizer.step
        self.precision = precision
        self._fused_optimizer = fused_optimizer
        self._events = cache(partial(list_events, self.step))
        self._distinct_ranks = cache(self._find_distinct_ranks)

    def peak(
        self, layout: ParallelLayout, micro_batches: int, stage_blocks: StageBlocks | None = None
    ) -> Memory:
        """Return the memory of the fullest rank. By default the stages have equal blocks."""
        stage_blocks = stage_blocks or self.step.equal_stages(layout.stages)
        ranks = self._distinct_ranks(layout.pp, stage_blocks, layout.checkpointing)
        peaks = [self._rank_peak(layout, micro_batches, rank) for rank in ranks]
        return max(peaks, key=lambda memory: memory.total)

    def offload(
        self, layout: ParallelLayout, micro_batches: int, stage_blocks: StageBlocks
    ) -> Offload:
        """Return the most that any rank moves to the host's memory, and the most that it holds."""
        if not layout.offload:
            return Offload(0.0, 0.0)
        sizes = self.sizer.storage_bytes(TensorSizing.from_layout(layout))
        moved = []
        held = []
        for rank in self._distinct_ranks(layout.pp, stage_blocks, layout.checkpointing):
            events = rank.events
            activation_changes = events.sign * sizes[events.storage] * (events.kind == ACTIVATION)
            size = layout.offload * self._saved_bytes(layout, rank, sizes, activation_changes)
            moved.append(size)
            held.append(size * _micro_batches_in_flight(layout, micro_batches, rank.index))
        return Offload(micro_batch_bytes=float(max(moved)), held_bytes=float(max(held)))

    def _find_distinct_ranks(
        self, pp: int, stage_blocks: StageBlocks, checkpointing: str
    ) -> list[_PipelineRank]:
        """Return the pipeline ranks that may be the fullest.

        Among ranks with equal blocks that is only the first, which holds the most micro-batches.
        """
        block_ranks = self.step.pipeline_ranks(pp, stage_blocks)
        events = self._events(checkpointing)
        distinct = {}
        for index in range(pp):
            blocks = block_ranks == index
            weight_bytes, created_bytes = self.step.block_bytes[:, blocks].sum(axis=1)
            receives_activations = index > 0
            key = (receives_activations, weight_bytes, created_bytes)
            if key not in distinct:
                rank_events = events.select(blocks[events.owner_block])
                distinct[key] = _PipelineRank(index, blocks, rank_events)
        return list(distinct.values())

    def _rank_peak(self, layout: ParallelLayout, micro_batches: int, rank: _PipelineRank) -> Memory:
        """Return one pipeline rank's memory at its fullest: during the passes, or in the update."""
        step = self.step
        is_weight = step.is_weight
        events = rank.events
        sizes = self.sizer.storage_bytes(TensorSizing.from_layout(layout))
        changes = events.sign * sizes[events.storage]

        # For each storage, the ranks over which ZeRO divides each kind of state.
        dense, experts = layout.replicas
        replicas = np.where(step.storage_experts > 0, experts.ranks, dense.ranks)
        unsharded = np.ones_like(replicas)
        state_shards = replicas if layout.shards_optimizer else unsharded
        gradient_shards = replicas if layout.shards_gradients else unsharded
        weight_shards = replicas if layout.shards_weights else unsharded

        # What the rank holds at the end of backward, by ZeRO's formula.
        held = sizes[is_weight] * step.weight_counts(rank.blocks)  # for each weight, unsharded
        trained = held * step.is_trained[is_weight]
        held_with_float8 = held * (1 + FLOAT8_SIZE * self.sizer.has_float8_copy)
        weight_bytes = (held_with_float8 / weight_shards[is_weight]).sum()
        gradient_bytes = (
            self.precision.gradient_factor * (trained / gradient_shards[is_weight]).sum()
        )
        state_bytes = self.precision.state_factor * (trained / state_shards[is_weight]).sum()

        # What it holds after each event of a micro-batch.
        activation_changes = changes * (events.kind == ACTIVATION)
        activations = self._activation_bytes(layout, micro_batches, rank, sizes, activation_changes)

        has_buffer = self._has_gradient_buffer(layout, micro_batches)
        gradients = _new_gradient_bytes(events, changes, gradient_shards, has_buffer=has_buffer)
        if has_buffer:
            gradients += gradient_bytes

        weights = np.full(len(changes), weight_bytes)
        if (weight_shards > 1).any():
            sharded_weight_sizes = (sizes * (weight_shards > 1))[is_weight]
            gathered, unreduced = self._fsdp_buffers(rank, sharded_weight_sizes)
            weights += gathered
            gradients += unreduced

        fullest = int((weights + gradients + activations).argmax())
        during_passes = Memory(
            weights=weights[fullest],
            gradients=gradients[fullest],
            optimizer=state_bytes,
            activations=activations[fullest],
        )
        updated_sizes = (sizes / state_shards)[is_weight][trained > 0]
        during_update = Memory(
            weights=weight_bytes,
            gradients=gradient_bytes,
            optimizer=state_bytes + self._update_temporaries(updated_sizes),
            activations=max(0.0, activation_changes.sum()),  # those that outlive backward
        )
        return max(during_passes, during_update, key=lambda memory: memory.total)

    def _activation_bytes(
        self,
        layout: ParallelLayout,
        micro_batches: int,
        rank: _PipelineRank,
        sizes: np.ndarray,
        activation_changes: np.ndarray,
    ) -> np.ndarray:
        """Return the bytes of activations on the device after each event of a micro-batch.

        These include what the other micro-batches in flight have saved, less what is offloaded.
        """
        saved_bytes = self._saved_bytes(layout, rank, sizes, activation_changes)
        other_micro_batches = _micro_batches_in_flight(layout, micro_batches, rank.index) - 1
        activations = np.cumsum(activation_changes) + other_micro_batches * saved_bytes
        if layout.offload:
            is_before_head = rank.events.owner_block < self.step.block_count - 1
            saved_so_far = np.cumsum(activation_changes * is_before_head).clip(0, saved_bytes)
            activations -= layout.offload * (saved_so_far + other_micro_batches * saved_bytes)
        return activations

    def _saved_bytes(
        self,
        layout: ParallelLayout,
        rank: _PipelineRank,
        sizes: np.ndarray,
        activation_changes: np.ndarray,
    ) -> float:
        """Return what a micro-batch keeps on a rank while it waits for its backward pass.

        The head and the loss keep nothing, since their backward follows their forward at once.
        """
        events = rank.events
        is_before_head = events.owner_block < self.step.block_count - 1
        saved = activation_changes[~events.is_backward & is_before_head].sum()
        if rank.index > 0:  # the activations that it received from the previous stage
            saved += sizes[self.step.stage_boundary_storages].sum() * layout.stages_per_rank
        return saved

    def _has_gradient_buffer(self, layout: ParallelLayout, micro_batches: int) -> bool:
        """Whether the gradients exist before backward, so that each new one is added and freed."""
        if micro_batches > 1 or self.precision.gradient_factor > 1:
            return True
        # DDP's buckets exist from the start. A CPU's expert and context parallelism have none.
        is_gpu = self._fused_optimizer
        has_buckets = is_gpu or layout.ep == layout.cp == 1
        return has_buckets and layout.replicas.dense.ranks > 1 and not layout.shards_gradients

    def _update_temporaries(self, sizes: np.ndarray) -> float:
        """Return the bytes of unfused Adam's temporaries, given each weight's size in order.

        It has two for the weight that it updates, and one that is left from the weight before.
        """
        if self._fused_optimizer or self.precision.moments < 2 or not len(sizes):
            return 0.0
        previous_sizes = np.append(0, sizes[:-1])
        return float((2 * sizes + previous_sizes).max())

    def _fsdp_buffers(
        self, rank: _PipelineRank, weight_sizes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return FSDP2's gathered weights and unreduced gradients at each event.

        Weights outside the blocks stay gathered for the whole step. A block has its own weights and
        one all-gather buffer: its own in forward, and in backward that of the block which runs
        next. In backward, the gradients of the block that just ran also await their reduce-scatter.
        """
        step = self.step
        events = rank.events
        ends = [0, -1]  # the embedding's block and the head's
        is_root_weight = step.weights_by_block[ends][rank.blocks[ends]].any(axis=0)
        root_bytes = weight_sizes[is_root_weight].sum()

        block_bytes = (step.weights_by_block @ weight_sizes)[step.traced_block] * rank.blocks
        block_bytes[ends] = 0
        running_bytes = block_bytes[events.running_block]
        earlier_block_bytes = np.roll(block_bytes, 1)[events.running_block]
        later_block_bytes = np.roll(block_bytes, -1)[events.running_block]

        is_in_head = events.running_block == step.block_count - 1
        buffer_bytes = np.where(events.is_backward | is_in_head, earlier_block_bytes, running_bytes)
        gathered = root_bytes + running_bytes + buffer_bytes
        unreduced = np.where(events.is_backward, later_block_bytes, 0)
        return gathered, unreduced


def _new_gradient_bytes(
    events: MemoryEvents, changes: np.ndarray, shards: np.ndarray, *, has_buffer: bool
) -> np.ndarray:
    """Return the bytes of this micro-batch's own gradients after each event.

    `shards` has, for each storage, the ranks over which it is reduce-scattered. With a buffer, a
    gradient is freed whole once it is added or scattered. Without one, the rank keeps its shard.
    """
    is_created = events.kind == GRADIENT
    is_added_to_buffer = has_buffer & (events.kind == ACCUMULATED)
    if (shards == 1).all():
        return np.cumsum(changes * (is_created | is_added_to_buffer))

    event_shards = shards[events.storage]
    is_freed = np.where(event_shards > 1, events.kind == SCATTERED, is_added_to_buffer)
    freed_share = 1 if has_buffer else 1 - 1 / event_shards
    return np.cumsum(changes * (is_created + is_freed * freed_share))


def _micro_batches_in_flight(layout: ParallelLayout, micro_batches: int, rank: int) -> float:
    """Return the micro-batches whose activations a rank holds at once, under 1F1B.

    A rank runs some forward passes to warm up, as many as in Megatron's schedules, and one more
    before its first backward. An interleaved pass covers only one of the rank's stages.
    """
    later_ranks = layout.pp - rank - 1
    stages = layout.stages_per_rank
    warm_up_passes = later_ranks if stages == 1 else 2 * later_ranks + (stages - 1) * layout.pp
    return min(micro_batches, (warm_up_passes + 1) / stages)
