"""A trace as NumPy arrays, and its division into blocks.

Blocks count from 1. What runs before the first, such as the embedding, is block 0, and what runs
after the last, such as the head and the loss, is one more block.

A traced block may stand for several equal blocks of the real model. Operators and storages carry
the number of their traced block, while pipeline stages are made of real blocks.
"""

from functools import cache, cached_property

import numpy as np

from torchrig.features.forecast import activation_checkpointing
from torchrig.features.forecast.experts import ALL_TO_ALL
from torchrig.features.forecast.fake_trace import FakeTrace
from torchrig.features.forecast.tensor_parallel import TensorParallelSplit

FORWARD, BACKWARD = range(2)  # the rows of an array that has one for each pass
# The number of repeated blocks in each pipeline stage. The first stage also has the embedding and
# the last has the head, so those two may have none.
StageBlocks = tuple[int, ...]


class TracedStep:
    """What is known of a step before a layout or a machine is chosen.

    With `follows_batch`, the step was traced at a prime batch, and can be scaled to any other.
    """

    def __init__(
        self, trace: FakeTrace, split: TensorParallelSplit, *, follows_batch: bool
    ) -> None:
        self.trace = trace
        self.split = split
        self.follows_batch = follows_batch
        operators = trace.operators
        storages = trace.storages

        # For each traced block, how many real ones it stands for.
        self.repeats = np.array([1, *(trace.repeats.get(name, 1) for name in trace.blocks), 1])
        # For each real block, the traced one that stands for it.
        self.traced_block = np.repeat(np.arange(len(self.repeats)), self.repeats)
        self.block_count = len(self.traced_block)  # of real blocks, with the two at the ends

        # For each operator. `operator_experts` is the number of experts in the stack that runs the
        # operator, and is 0 outside such a stack.
        self.is_backward = np.arange(len(operators)) >= trace.backward_from
        self.operator_block = self._assign_blocks()
        self.operator_experts = np.array([trace.experts_at(op.module) for op in operators])
        self.is_all_to_all = np.array([op.name == ALL_TO_ALL for op in operators])
        self.attention_flops = np.array([op.attention_flops for op in operators], int)
        self.attention_share = np.array([op.attention_share for op in operators])

        # For each matmul, of which an operator may have several. Sizes are batch, m, n and k.
        matmul_counts = [len(op.gemms) for op in operators]
        self.matmul_operators = np.repeat(np.arange(len(operators)), matmul_counts)
        gemms = [gemm for op in operators for gemm in op.gemms]
        self.matmul_sizes = np.array(gemms, int).reshape(-1, 4)

        # For each storage.
        self.traced_bytes = np.array([storage.bytes for storage in storages], int)
        self.is_weight = np.array([storage.weight is not None for storage in storages])
        self.is_gradient = np.array([storage.gradient_of is not None for storage in storages])
        self.is_trained = np.array([storage.is_trained for storage in storages])
        grows_with_batch = self.traced_bytes % trace.batch == 0
        self.is_activation = grows_with_batch & ~self.is_weight & ~self.is_gradient
        self.storage_experts = self._assign_experts_to_storages()

        self.run_counts = cache(self._count_runs)

    def scale_to_batch(self, sizes: np.ndarray, batch: float) -> np.ndarray:
        """Scale traced sizes to `batch`.

        A size that the traced batch divides grows with the batch. One that its square divides, as
        in a contrastive loss, grows with the square.
        """
        if not self.follows_batch:
            return sizes.astype(float)
        prime = self.trace.batch
        power = (sizes % prime == 0).astype(int) + (sizes % prime**2 == 0)
        return sizes * (batch / prime) ** power

    def flops(self, batch: int) -> float:
        """Count the step's FLOPs as MFU does: with attention in full, and no recomputation."""
        flops = self.scale_to_batch(self.attention_flops, batch)
        matmul_flops = 2 * self.scale_to_batch(self.matmul_sizes, batch).prod(axis=1)
        np.add.at(flops, self.matmul_operators, matmul_flops)

        is_replay = np.array([op.is_replay for op in self.trace.operators])
        return float((flops * self.repeats[self.operator_block])[~is_replay].sum())

    def weight_counts(self, blocks: np.ndarray) -> np.ndarray:
        """Return, for each traced weight, how many real weights it stands for within `blocks`.

        `blocks` is a mask over the real blocks. A weight of a repeated block counts once for each
        chosen repeat. Any other weight counts at most once, even if two blocks share it.
        """
        chosen_by_traced_block = np.bincount(self.traced_block, weights=blocks)
        uses = chosen_by_traced_block @ self.weights_by_block
        is_in_repeated_block = self.weights_by_block[self.repeats > 1].any(axis=0)
        return np.where(is_in_repeated_block, uses, np.minimum(uses, 1))

    def equal_stages(self, stages: int) -> StageBlocks:
        """Give each stage the same number of blocks, as Megatron does.

        Left-over blocks go to the second stage and those after it, since the first stage also has
        the embedding. The last stage, which has the head, is the last to get one.
        """
        per_stage, left_over = divmod(self.block_count - 2, stages)
        counts = np.full(stages, per_stage)
        counts[1 : 1 + left_over] += 1
        return tuple(counts.tolist())

    def pipeline_ranks(self, pp: int, stage_blocks: StageBlocks) -> np.ndarray:
        """Return the pipeline rank of each real block. Stages go to the `pp` ranks in turn."""
        stages = len(stage_blocks)
        block_stages = np.array([0, *np.repeat(np.arange(stages), stage_blocks), stages - 1])
        return block_stages % pp

    @property
    def has_quadratic_sizes(self) -> bool:
        """Whether any size seems to grow with the batch's square."""
        sizes = self.traced_bytes[self.traced_bytes > 0]
        return bool((sizes % self.trace.batch**2 == 0).any())

    @property
    def has_fused_attention(self) -> bool:
        return bool(self.attention_flops.any())

    @property
    def unreached_share(self) -> float:
        """The fraction of the trained weights that got no gradient."""
        is_reached = np.zeros_like(self.is_weight)
        for storage in self.trace.storages:
            if storage.gradient_of is not None:
                is_reached[storage.gradient_of] = True
        return 1 - self._model_bytes(is_reached) / self._model_bytes(self.is_trained)

    @property
    def split_share(self) -> float:
        """The fraction of the weights outside experts that tensor parallelism splits."""
        return self._model_bytes(self.split.is_split) / self._model_bytes(self.storage_experts == 0)

    @cached_property
    def block_bytes(self) -> np.ndarray:
        """Two rows: the bytes of each real block's weights, and of the tensors that it creates."""
        # `born` is the operator that made a storage, and is -1 for weights and inputs.
        born = np.array([storage.born for storage in self.trace.storages])
        is_created = (born >= 0) & (born < len(self.trace.operators))
        created_bytes = np.bincount(
            self.operator_block[born[is_created]],
            weights=self.traced_bytes[is_created],
            minlength=len(self.repeats),
        )
        weight_bytes = self.weights_by_block @ self.traced_bytes[self.is_weight]
        return np.stack([weight_bytes, created_bytes])[:, self.traced_block]

    @cached_property
    def is_elementwise(self) -> np.ndarray:
        """Whether each operator is neither a matmul, nor attention, nor a softmax."""
        operators = self.trace.operators
        return np.array(
            [not (op.gemms or op.attention_flops or "softmax" in op.name) for op in operators]
        )

    @cached_property
    def is_attention_scale_or_mask(self) -> np.ndarray:
        """Whether each operator scales or masks the scores of unfused attention."""
        attention_operators: set[int] = set()  # their indices in the forward pass
        for segment in activation_checkpointing.segments(self.trace, "attention"):
            attention_operators.update(segment)
        is_in_attention = [
            op.origin in attention_operators and op.name != "clone" for op in self.trace.operators
        ]
        return self.is_elementwise & is_in_attention

    @cached_property
    def choices_per_token(self) -> float:
        """The router's top k, as the size of an all-to-all over that of the hidden state."""
        all_to_alls = np.flatnonzero(self.is_all_to_all)
        hidden_bytes = self.traced_bytes[self.stage_boundary_storages].max(initial=0)
        if not (len(all_to_alls) and hidden_bytes):
            return 1.0
        routed_bytes = self.trace.operators[all_to_alls[0]].writes[0].bytes
        return max(1.0, routed_bytes / hidden_bytes)

    @cached_property
    def weights_by_block(self) -> np.ndarray:
        """A mask of shape (traced blocks, weights), of which block reads which weight.

        A tied weight has two blocks. A weight that nothing reads is given to block 0.
        """
        is_read = np.zeros((len(self.repeats), len(self.trace.storages)), bool)
        for index, operator in enumerate(self.trace.forward_operators):
            is_read[self.operator_block[index], operator.inputs] = True
        is_read = is_read[:, self.is_weight]
        is_read[0] |= ~is_read.any(axis=0)
        return is_read

    @cached_property
    def stage_boundary_storages(self) -> np.ndarray:
        """The storages that pass from the middle block to the next, and so between stages."""
        middle = len(self.trace.blocks) // 2
        read_by_next = set()
        for index in np.flatnonzero((self.operator_block == middle + 1) & ~self.is_backward):
            read_by_next.update(self.trace.operators[index].inputs)

        passed = []
        for storage in read_by_next:
            born = self.trace.storages[storage].born
            if born >= 0 and self.operator_block[born] == middle:
                passed.append(storage)
        return np.array(passed, int)

    def _model_bytes(self, is_chosen: np.ndarray) -> float:
        """Return the bytes of the chosen weights in the real model, over all blocks and experts."""
        sizes = self.traced_bytes * is_chosen * np.maximum(self.storage_experts, 1)
        return float(sizes[self.is_weight] @ self.weight_counts(np.ones(self.block_count)))

    def _count_runs(self, checkpointing: str) -> np.ndarray:
        """Return how often each operator runs in each pass, with the shape (2, operators).

        A checkpointed forward operator runs again in backward, if a gradient reaches its segment.
        """
        runs = np.stack([~self.is_backward, self.is_backward]).astype(float)
        differentiated = {op.origin for op in self.trace.backward_operators}
        for segment in activation_checkpointing.segments(self.trace, checkpointing):
            has_backward = not differentiated.isdisjoint(segment)
            if has_backward:
                runs[BACKWARD, activation_checkpointing.recomputed_part(self.trace, segment)] = 1
        return runs

    def _assign_blocks(self) -> np.ndarray:
        """Return each operator's traced block. Work between two blocks joins the earlier one."""
        trace = self.trace
        block_by_module = activation_checkpointing.block_by_module(trace)
        enclosing_block = np.array([block_by_module[op.module] for op in trace.forward_operators])
        forward_block = np.maximum.accumulate(enclosing_block)
        if trace.blocks:
            last_in_a_block = np.flatnonzero(enclosing_block).max(initial=0)
            forward_block[last_in_a_block + 1 :] = len(self.repeats) - 1
        # A backward operator is in the block of its origin, the operator that it differentiates.
        return forward_block[[op.origin for op in trace.operators]]

    def _assign_experts_to_storages(self) -> np.ndarray:
        """Return the number of experts in the stack that holds or made each storage, or else 0."""
        experts = []
        for storage in self.trace.storages:
            if storage.born >= 0:
                experts.append(self.operator_experts[storage.born])
            else:
                experts.append(self.trace.experts_at(storage.weight or ""))
        return np.array(experts)
