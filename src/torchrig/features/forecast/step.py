"""A trace as arrays, at any layout's sizes, summed for each block.

Blocks count from 1. What runs before the first is 0, and what runs after the last is one more.
Operators and storages have the number of a traced block, which may stand for several real ones.
"""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from torchrig.features.forecast import activation_checkpointing, fusion
from torchrig.features.forecast.experts import ALL_TO_ALL
from torchrig.features.forecast.layouts import ParallelLayout
from torchrig.features.forecast.tensor_parallel import TensorParallelSplit
from torchrig.features.forecast.tracing import FakeTrace

_TILE_ROWS = 128  # an expert's matmul computes whole tiles


@dataclass(frozen=True)
class TensorSizing:
    """The part of a layout that decides the sizes of tensors."""

    micro_batch: int
    tp: int = 1
    sequence_parallel: bool = False
    ep: int = 1
    cp: int = 1

    @staticmethod
    def of(layout: ParallelLayout) -> "TensorSizing":
        own = layout.micro_batch, layout.tp, layout.sequence_parallel, layout.ep, layout.cp
        return TensorSizing(*own)

    @property
    def samples(self) -> float:
        """A part of each sequence costs what that part of the samples would."""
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

    traffic_bytes: np.ndarray
    attention_flops: np.ndarray  # that its kernel really does
    summed_bytes: np.ndarray  # all-reduced over the tensor-parallel ranks
    routed_bytes: np.ndarray  # sent to or from the experts
    key_value_bytes: np.ndarray  # of this rank's tokens, which context parallelism passes on
    matmuls: np.ndarray  # a row of batch, m, n and k for each of `TracedStep.matmul_operators`


class TracedStep:
    def __init__(
        self,
        trace: FakeTrace,
        split: TensorParallelSplit,
        *,
        follows_batch: bool,
        execution: Execution | None = None,
    ) -> None:
        """With `follows_batch`, sizes that the traced batch divides scale with the batch."""
        self.trace, self._split, self.follows_batch = trace, split, follows_batch
        self.execution = execution or Execution()
        operators, storages = trace.operators, trace.storages
        # How many real blocks each traced one stands for, and each real block's traced one.
        self.repeats = np.array([1, *(trace.repeats.get(name, 1) for name in trace.blocks), 1])
        self.traced_block = np.repeat(np.arange(len(self.repeats)), self.repeats)
        self.count = len(self.traced_block)
        self.is_backward = np.arange(len(operators)) >= trace.backward_from
        self.block = self._blocks()
        self.matmul_operators = np.array([i for i, o in enumerate(operators) for _ in o.gemms], int)
        self._matmuls = np.array([p for o in operators for p in o.gemms], int).reshape(-1, 4)
        uses = [(i, *use) for i, o in enumerate(operators) for use in (*o.reads, *o.writes)]
        self._user, self._used, self._used_bytes = np.array(uses, int).T
        self._bytes = np.array([storage.bytes for storage in storages], int)
        self._born = np.array([storage.born for storage in storages])
        self._attention = np.array([operator.attention_flops for operator in operators], int)
        self._attention_share = np.array([operator.attention_share for operator in operators])
        self.is_weight = np.array([storage.weight is not None for storage in storages])
        self.is_gradient = np.array([storage.gradient_of is not None for storage in storages])
        self.is_trained = np.array([storage.is_trained for storage in storages])
        self._is_replay = np.array([operator.is_replay for operator in operators])
        self.is_all_to_all = np.array([operator.name == ALL_TO_ALL for operator in operators])
        # The experts of the layer that each operator or storage belongs to, or else 0.
        self.experts = np.array([trace.experts_at(operator.module) for operator in operators])
        self.storage_experts = np.array(
            [
                trace.experts_at(s.weight or "") if s.born < 0 else self.experts[s.born]
                for s in storages
            ]
        )
        self._is_activation = (self._bytes % trace.batch == 0) & ~self.is_weight & ~self.is_gradient
        self.storage_bytes, self.work = cache(self._storage_bytes), cache(self._work)
        self.runs = cache(self._runs)

    def executed(self, execution: Execution) -> "TracedStep":
        return TracedStep(
            self.trace, self._split, follows_batch=self.follows_batch, execution=execution
        )

    def flops(self, batch: int) -> float:
        """Count the step's FLOPs as MFU does: with attention in full, and no recomputation."""
        flops = self._scaled_to_batch(self._attention, batch)
        matmuls = 2 * self._scaled_to_batch(self._matmuls, batch).prod(axis=1)
        np.add.at(flops, self.matmul_operators, matmuls)
        return float((flops * self.repeats[self.block])[~self._is_replay].sum())

    def weight_counts(self, blocks: np.ndarray) -> np.ndarray:
        """How many copies of each traced weight these real blocks have. A tied one counts once."""
        uses = np.bincount(self.traced_block, blocks) @ self.weights_by_block
        is_repeated = self.weights_by_block[self.repeats > 1].any(axis=0)
        return np.where(is_repeated, uses, np.minimum(uses, 1))

    @property
    def has_quadratic_sizes(self) -> bool:
        """Whether any size seems to grow with the batch's square."""
        return bool((self._bytes[self._bytes > 0] % self.trace.batch**2 == 0).any())

    @property
    def has_fused_attention(self) -> bool:
        return bool(self._attention.any())

    @property
    def unreached_share(self) -> float:
        """The fraction of the trained weights that got no gradient."""
        is_reached = np.zeros_like(self.is_weight)
        is_reached[[s.gradient_of for s in self.trace.storages if s.gradient_of is not None]] = True
        return 1 - self._weight_bytes_of(is_reached) / self._weight_bytes_of(self.is_trained)

    @property
    def split_share(self) -> float:
        """The fraction of the weights outside experts that tensor parallelism splits."""
        dense = self._weight_bytes_of(self.storage_experts == 0)
        return self._weight_bytes_of(self._split.storages) / dense

    @cached_property
    def block_bytes(self) -> np.ndarray:
        """Two rows: the bytes of each real block's weights, and of the tensors that it creates."""
        is_made = (self._born >= 0) & (self._born < len(self.block))
        made = np.bincount(self.block[self._born[is_made]], self._bytes[is_made], len(self.repeats))
        weights = self.weights_by_block @ self._bytes[self.is_weight]
        return np.stack([weights, made])[:, self.traced_block]

    @cached_property
    def is_elementwise(self) -> np.ndarray:
        """Whether each operator is neither a matmul, nor attention, nor a softmax."""
        heavy = [o.gemms or o.attention_flops or "softmax" in o.name for o in self.trace.operators]
        return np.array([not each for each in heavy])

    @cached_property
    def is_attention_scale_or_mask(self) -> np.ndarray:
        """Whether each operator scales or masks the scores of unfused attention."""
        inside = {
            index
            for core in activation_checkpointing.segments(self.trace, "attention")
            for index in core
        }
        is_inside = [o.origin in inside and o.name != "clone" for o in self.trace.operators]
        return self.is_elementwise & is_inside

    @cached_property
    def is_float8(self) -> np.ndarray:
        in_blocks = (self.block > 0) & (self.block < len(self.repeats) - 1)
        return fusion.float8_operators(self.trace, in_blocks) & self.execution.float8

    @cached_property
    def has_float8_copy(self) -> np.ndarray:
        """For each weight, whether a float8 matmul reads it."""
        is_read = np.zeros_like(self.is_weight)
        is_read[self._used[self.is_float8[self._user]]] = True
        return is_read[self.is_weight]

    @cached_property
    def starts_a_kernel(self) -> np.ndarray:
        if not self.execution.is_fused:
            return np.ones(len(self.block), bool)
        return np.diff(fusion.kernel_of_operators(self.trace, self.block), prepend=-1) > 0

    @cached_property
    def choices_per_token(self) -> float:
        """The rows that go to the experts, for each token that passes between blocks."""
        sizes = [
            self.trace.operators[at].writes[0].bytes for at in np.flatnonzero(self.is_all_to_all)
        ]
        hidden = self._bytes[self.stage_boundary_storages].max(initial=0)
        return max(1.0, sizes[0] / hidden) if sizes and hidden else 1.0

    @cached_property
    def weights_by_block(self) -> np.ndarray:
        """A matrix of which traced block uses which weight. A tied weight has two."""
        used = np.zeros((len(self.repeats), len(self._bytes)), bool)
        for index, operator in enumerate(self.trace.operators[: self.trace.backward_from]):
            used[self.block[index], operator.inputs] = True
        used = used[:, self.is_weight]
        used[0] |= ~used.any(axis=0)
        return used

    @cached_property
    def stage_boundary_storages(self) -> np.ndarray:
        """The storages that pass from the middle block to the next, and so between stages."""
        middle, trace = len(self.trace.blocks) // 2, self.trace
        after = np.flatnonzero((self.block == middle + 1) & ~self.is_backward)
        read = {place for index in after for place in trace.operators[index].inputs}
        born = {place: trace.storages[place].born for place in read}
        return np.array([p for p, at in born.items() if at >= 0 and self.block[at] == middle], int)

    def boundary_bytes(self, shape: TensorSizing) -> float:
        """What passes between two stages, over all the tensor-parallel ranks."""
        sizes = self._bytes[self.stage_boundary_storages]
        return float(self._scaled_to_batch(sizes, shape.samples).sum())

    def _weight_bytes_of(self, chosen: np.ndarray) -> float:
        sizes = (self._bytes * chosen * np.maximum(self.storage_experts, 1))[self.is_weight]
        return float(sizes @ self.weight_counts(np.ones(self.count)))

    def _runs(self, checkpointing: str) -> np.ndarray:
        """How often each operator runs, in forward and in backward."""
        runs = np.stack([~self.is_backward, self.is_backward]).astype(float)
        differentiated = {o.origin for o in self.trace.operators[self.trace.backward_from :]}
        for segment in activation_checkpointing.segments(self.trace, checkpointing):
            if not differentiated.isdisjoint(segment):
                runs[1, activation_checkpointing.replayed(self.trace, segment)] = 1
        return runs

    @cached_property
    def _fused_sizes(self) -> np.ndarray:
        if not self.execution.is_fused:
            return np.ones(len(self._bytes))
        return fusion.fused_sizes(self.trace, np.cumsum(self.starts_a_kernel))

    @cached_property
    def _float8_sizes(self) -> np.ndarray:
        return fusion.float8_sizes(self.trace, self.is_float8)

    @cached_property
    def _keys_and_values(self) -> np.ndarray:
        """Three rows: an attention operator, a storage that it reads, and the bytes of that."""
        trace, attending = self.trace, np.flatnonzero(self._attention)
        found = [
            (index, *read)
            for index in attending
            for read in fusion.keys_and_values(
                trace, trace.operators[trace.operators[index].origin]
            )
        ]
        return np.array(found, int).reshape(-1, 3).T

    def _storage_bytes(self, shape: TensorSizing) -> np.ndarray:
        sizes = self._scaled_to_batch(self._bytes, shape.samples) * self._shares(shape)
        return sizes * self._fused_sizes * self._float8_sizes

    def _work(self, shape: TensorSizing) -> OperatorWork:
        batch, axes, shares = shape.samples, self._split.axes, self._shares(shape)
        moved = self._scaled_to_batch(self._used_bytes, batch) * shares[self._used]
        routed = np.bincount(self._user, moved, len(axes)) / 2 * self.is_all_to_all
        moved *= self._fused_sizes[self._used] * ~self.is_all_to_all[self._user]
        if self.execution.is_fused:  # a grouped matmul writes each expert's gradient in its place
            is_copy = self.is_elementwise[self._user] & (self.storage_experts[self._used] > 0)
            moved *= ~is_copy | self._is_activation[self._used]
        attention = self._scaled_to_batch(self._attention, batch) * self._attention_share
        attending, read, sizes = self._keys_and_values
        return OperatorWork(
            np.bincount(self._user, moved, len(axes)),
            attention / np.where(axes >= 0, shape.tp, 1),
            self._scaled_to_batch(self._split.summed, batch) * (shape.tp > 1),
            routed,
            np.bincount(attending, self._scaled_to_batch(sizes, batch) * shares[read], len(axes)),
            self._matmuls_at(shape),
        )

    def quantized_bytes(self, shape: TensorSizing) -> np.ndarray:
        """The activation or gradient that each float8 matmul with a weight casts to float8."""
        found = np.zeros(len(self.block))
        sizes = self._scaled_to_batch(self._bytes, shape.samples) * self._shares(shape)
        for index in np.flatnonzero(self.is_float8):
            inputs = self.trace.operators[index].inputs
            if self.is_weight[inputs].any():
                found[index] = sizes[inputs] @ self._is_activation[inputs]
        return found

    def _matmuls_at(self, shape: TensorSizing) -> np.ndarray:
        """A rank's experts share its rows equally, and each has a matmul of its own."""
        matmuls = self._scaled_to_batch(self._matmuls, shape.samples)
        axes = self._split.axes[self.matmul_operators]
        split = np.flatnonzero(axes >= 0)
        matmuls[split, axes[split]] /= shape.tp
        for at in np.flatnonzero(self.experts[self.matmul_operators]):
            held = self.experts[self.matmul_operators[at]] / shape.ep
            rows = int((self._matmuls[at] % self.trace.batch == 0).argmax())
            matmuls[at, rows] *= self._load(shape) / (shape.tp if shape.sequence_parallel else 1)
            matmuls[at, rows] /= held
            if self.execution.is_fused:
                matmuls[at, rows] = np.ceil(matmuls[at, rows] / _TILE_ROWS) * _TILE_ROWS
            matmuls[at, 0] *= held
        return matmuls

    def _shares(self, shape: TensorSizing) -> np.ndarray:
        """What a rank holds of each storage, as a multiple of the traced one.

        Sequence parallelism also splits the activations that tensor parallelism leaves whole.
        """
        is_split = self._split.storages | (self._is_activation & shape.sequence_parallel)
        in_experts = np.where(
            self._is_activation, self._load(shape), self.storage_experts / shape.ep
        )
        return np.where(self.storage_experts, in_experts, 1) / np.where(is_split, shape.tp, 1)

    def _load(self, shape: TensorSizing) -> float:
        return self.execution.imbalance if shape.ep > 1 else 1

    def _scaled_to_batch(self, sizes: np.ndarray, batch: float) -> np.ndarray:
        """Scale traced sizes to `batch`. Some grow with its square, as in a contrastive loss."""
        if not self.follows_batch:
            return sizes.astype(float)
        marker = self.trace.batch
        power = (sizes % marker == 0).astype(int) + (sizes % marker**2 == 0)
        return sizes * (batch / marker) ** power

    def _blocks(self) -> np.ndarray:
        trace, of_module = self.trace, activation_checkpointing.block_of_modules(self.trace)
        own = np.array([of_module[o.module] for o in trace.operators[: trace.backward_from]])
        forward = np.maximum.accumulate(own)
        if trace.blocks:
            forward[np.flatnonzero(own).max(initial=0) + 1 :] = len(self.repeats) - 1
        return forward[[operator.origin for operator in trace.operators]]


def stages_of_blocks(count: int, layout: ParallelLayout) -> np.ndarray:
    """The pipeline rank of each block. The ends, which do more, get the fewest blocks."""
    chunks = layout.pp * layout.stages_per_rank
    sizes = np.full(chunks, (count - 2) // chunks)
    sizes[1 : 1 + (count - 2) % chunks] += 1
    return np.array([0, *np.repeat(np.arange(chunks), sizes), chunks - 1]) % layout.pp
