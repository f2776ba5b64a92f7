"""Predicts a layout's peak memory on its fullest rank, from the lifetimes of the storages."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from torchrig.features.forecast import activation_checkpointing
from torchrig.features.forecast.layouts import SHARDINGS, ParallelLayout
from torchrig.features.forecast.precisions import Precision
from torchrig.features.forecast.step import TensorSizing, TracedStep, stages_of_blocks

# What an event does: an activation comes or goes, a gradient comes, is added to an earlier
# micro-batch's, or is reduce-scattered at the end of its block's backward.
ACTIVATION, GRADIENT, ADDED, SCATTERED = range(4)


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


@dataclass(frozen=True)
class _Events:
    """Allocations and frees, in the order in which they happen."""

    storage: np.ndarray
    sign: np.ndarray
    kind: np.ndarray
    owner: np.ndarray  # the block that made the storage
    during: np.ndarray  # the block that is running
    is_backward: np.ndarray

    def of(self, chosen: np.ndarray) -> "_Events":
        return _Events(*(column[chosen] for column in vars(self).values()))


class MemoryModel:
    def __init__(self, step: TracedStep, precision: Precision, *, fused_optimizer: bool) -> None:
        self.step, self.precision, self._fused_optimizer = step, precision, fused_optimizer
        self._events, self._ranks = cache(self._list_events), cache(self._unlike_ranks)

    def peak(self, layout: ParallelLayout, micro_batches: int) -> Memory:
        """Return the memory of the fullest rank."""
        ranks = self._ranks(layout.pp, layout.stages_per_rank, layout.checkpointing)
        peaks = [self._of_rank(layout, micro_batches, *rank) for rank in ranks]
        return max(peaks, key=lambda memory: memory.total)

    def _unlike_ranks(
        self, pp: int, stages_per_rank: int, checkpointing: str
    ) -> list[tuple[int, np.ndarray, _Events]]:
        """Of ranks with equal blocks only the first, which holds the most micro-batches."""
        layout = ParallelLayout(1, 1, pp, stages_per_rank=stages_per_rank)
        ranks, events = stages_of_blocks(self.step.count, layout), self._events(checkpointing)
        unlike: dict[tuple[float, ...], int] = {}
        for rank in range(pp):
            sizes = self.step.block_bytes[:, ranks == rank].sum(axis=1)
            unlike.setdefault((rank == 0, *sizes), rank)  # the first receives nothing
        return [(r, ranks == r, events.of(ranks[events.owner] == r)) for r in unlike.values()]

    def _of_rank(
        self,
        layout: ParallelLayout,
        micro_batches: int,
        rank: int,
        blocks: np.ndarray,
        events: _Events,
    ) -> Memory:
        step, precision, is_weight = self.step, self.precision, self.step.is_weight
        sizes = step.storage_bytes(TensorSizing.of(layout))
        changes = events.sign * sizes[events.storage]
        counts = step.weight_counts(blocks)
        held = sizes[is_weight] * counts
        trained = held * step.is_trained[is_weight]
        dense, of_experts = layout.replicas
        replicas = np.where(step.storage_experts, of_experts.ranks, dense.ranks)
        sharded = SHARDINGS.index(layout.sharding)
        state_ways, gradient_ways, weight_ways = (replicas ** (sharded > n) for n in range(3))
        state = precision.state * (trained / state_ways[is_weight]).sum()
        own_gradients = precision.gradient * (trained / gradient_ways[is_weight]).sum()
        own_weights = (held * (1 + 0.5 * step.has_float8_copy) / weight_ways[is_weight]).sum()

        made = changes * (events.kind == ACTIVATION)
        saved = made[~events.is_backward & (events.owner < step.count - 1)].sum()
        if rank:  # the activations that it received from the previous stage
            saved += sizes[step.stage_boundary_storages].sum() * layout.stages_per_rank
        activations = np.cumsum(made) + (_in_flight(layout, micro_batches, rank) - 1) * saved
        # DDP's buckets exist from the start. A CPU's expert and context parallelism have none.
        has_buckets = self._fused_optimizer or layout.ep == layout.cp == 1
        is_kept = has_buckets and dense.ranks > 1 and layout.sharding in ("none", "zero1")
        is_kept = is_kept or micro_batches > 1 or precision.gradient > 1
        gradients = _gradients(events, changes, gradient_ways, is_kept) + is_kept * own_gradients
        weights = np.full(len(changes), own_weights)
        if (weight_ways > 1).any():
            gathered, scattering = self._fsdp_buffers(
                events, (sizes * (weight_ways > 1))[is_weight], blocks
            )
            weights, gradients = weights + gathered, gradients + scattering
        at = int((weights + gradients + activations).argmax())
        passing = Memory(weights[at], gradients[at], state, activations[at])
        updated = (sizes / state_ways)[is_weight][trained > 0]
        updating = Memory(
            own_weights, own_gradients, state + self._update_bytes(updated), max(0.0, made.sum())
        )
        return max(passing, updating, key=lambda memory: memory.total)

    def _update_bytes(self, trained: np.ndarray) -> float:
        """Return unfused Adam's temporaries: two for a weight, and one left from the one before."""
        if self._fused_optimizer or self.precision.moments < 2 or not len(trained):
            return 0.0
        return float((2 * trained + np.append(0, trained[:-1])).max())

    def _fsdp_buffers(
        self, events: _Events, sizes: np.ndarray, blocks: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return FSDP2's gathered weights and unreduced gradients at each event.

        Weights outside the blocks stay gathered for the whole step. A block has its own weights and
        one all-gather buffer: its own in forward, and the next block's in backward. In backward,
        the previous block's gradients also wait to be reduce-scattered.
        """
        weights_by_block, last = self.step.weights_by_block, self.step.count - 1
        root = sizes[weights_by_block[[0, -1]][blocks[[0, last]]].any(axis=0)].sum()
        units = (weights_by_block @ sizes)[self.step.traced_block] * blocks
        units[[0, last]] = 0
        earlier, own, later = (np.roll(units, shift)[events.during] for shift in (1, 0, -1))
        buffer = np.where(events.is_backward | (events.during == last), earlier, own)
        return root + own + buffer, np.where(events.is_backward, later, 0)

    def _list_events(self, checkpointing: str) -> _Events:
        step, trace = self.step, self.step.trace
        ends = {block: index for index, block in enumerate(step.block)}
        end = len(trace.operators)
        rows = []
        for lifetime in activation_checkpointing.lifetimes(
            trace, activation_checkpointing.segments(trace, checkpointing)
        ):
            if step.is_weight[lifetime.storage]:
                continue
            owner = step.block[trace.storages[lifetime.storage].born] if lifetime.born >= 0 else 0
            if not step.is_gradient[lifetime.storage]:
                changes = [(lifetime.born, 1, ACTIVATION), (lifetime.freed, -1, ACTIVATION)]
            else:
                scattered = ends[owner] + 0.5 if 0 < owner < len(step.repeats) - 1 else end
                changes = [(lifetime.born, 1, GRADIENT), (lifetime.born + 0.5, -1, ADDED)]
                changes.append((scattered, -1, SCATTERED))
            rows += [
                (t, lifetime.storage, sign, kind, owner) for t, sign, kind in changes if t <= end
            ]
        time, *columns = np.array(sorted(rows, key=lambda row: (row[0], row[2]))).T
        running = np.clip(np.ceil(time), 0, end - 1).astype(int)
        storage, sign, kind, owner = np.array(columns, int)
        traced = _Events(storage, sign, kind, owner, step.block[running], step.is_backward[running])
        return _with_skipped_blocks(step, traced, time)


def _with_skipped_blocks(step: TracedStep, events: _Events, time: np.ndarray) -> _Events:
    """Repeat the events of the block that stands for several, at their places in the real step."""
    block = int(step.repeats.argmax())
    extra, is_own = int(step.repeats[block]) - 1, events.owner == block
    if not extra:
        return events
    chosen = np.concatenate([np.arange(len(time)), np.tile(np.flatnonzero(is_own), extra)])
    copy = np.concatenate([np.zeros(len(time), int), np.repeat(np.arange(extra) + 1, is_own.sum())])
    events, time, is_own = events.of(chosen), time[chosen], is_own[chosen]
    # How many real blocks later each event happens than its traced one.
    later = extra * ((events.during > block) | ((events.during == block) & (events.owner > block)))
    later = np.where(is_own & (abs(events.during - block) <= 1), copy, later)
    forward, backward = (
        np.sum((step.block == block) & (step.is_backward == each)) for each in (0, 1)
    )
    time = time + np.where(
        events.is_backward, extra * forward + (extra - later) * backward, later * forward
    )
    owner = events.owner + copy + extra * (events.owner > block)
    real = replace(events, owner=owner, during=events.during + later)
    return real.of(np.lexsort((events.sign, time)))


def _gradients(events: _Events, changes: np.ndarray, ways: np.ndarray, is_kept: bool) -> np.ndarray:
    """The bytes of new gradients at each event. With `is_kept`, they are added to earlier ones."""
    if (ways == 1).all():
        shares = 1.0 * (events.kind == GRADIENT) + is_kept * (events.kind == ADDED)
        return np.cumsum(changes * shares)
    ways = ways[events.storage]
    freed = np.where(ways > 1, events.kind == SCATTERED, is_kept & (events.kind == ADDED))
    return np.cumsum(
        changes * ((events.kind == GRADIENT) + freed * (1 if is_kept else 1 - 1 / ways))
    )


def _in_flight(layout: ParallelLayout, micro_batches: int, rank: int) -> float:
    """The micro-batches whose activations a rank holds at once, under 1F1B."""
    later, each = layout.pp - rank - 1, layout.stages_per_rank
    if each == 1:
        return min(micro_batches, later + 1)
    return min(micro_batches, (2 * later + (each - 1) * layout.pp + 1) / each)
