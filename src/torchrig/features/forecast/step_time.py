"""A layout's step time, from its operators' times and its collectives.

An operator's time comes from its FLOPs and its memory traffic, as in a roofline model. Those are
summed for each pipeline rank, along with the communication that compute does not hide and the time
that the host takes to launch it all. The busiest rank sets the pace of the micro-batches. The
pipeline's bubble, the reduction of the gradients and the optimizer's update come once a step.

Arrays have a column for each pipeline rank. Seconds have a row for forward and one for backward.
Bytes of weights have a row for the dense weights and one for the experts, as `layout.replicas` has.

Communication is *exposed* where compute does not hide it. A *domain* is a set of GPUs that NVLink
joins. *Eager* software runs operators one by one, while *fused* software joins element-wise
operators, groups the experts' matmuls and overlaps most communication.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from torchrig.features.forecast.fusion import FLOAT8_SIZE
from torchrig.features.forecast.layouts import ParallelLayout
from torchrig.features.forecast.machines import Machine
from torchrig.features.forecast.precisions import UNFUSED_UPDATE_TRAFFIC, Precision
from torchrig.features.forecast.sizing import StepSizer, TensorSizing
from torchrig.features.forecast.step import BACKWARD, StageBlocks
from torchrig.features.parallel.context.attention import ring_traffic
from torchrig.features.parallel.pipeline.balance import balanced_starts

# To cast an operand to float8 is to read it for its largest value, to read it again, and to write
# it in two layouts of half its size.
_CAST_TRAFFIC = 3
# Interleaved ranks advance stage by stage together, so unequal stages stall them more than a rank's
# sum shows. They keep equal blocks, as in Megatron, unless balancing gains at least this much.
_LEAST_INTERLEAVED_GAIN = 1.1


@dataclass(frozen=True)
class Time:
    """Seconds of one step, on the busiest rank."""

    compute: float
    communication: float  # exposed: not overlapped with compute
    bubble: float
    host: float  # in which the GPU waits for launches

    @property
    def total(self) -> float:
        return self.compute + self.communication + self.bubble + self.host


class StepTimeModel:
    """Predicts the time of one traced step on one machine, for any layout."""

    def __init__(self, sizer: StepSizer, machine: Machine, precision: Precision) -> None:
        self.sizer = sizer
        self.step = sizer.step
        self.is_fused = sizer.execution.is_fused
        self.machine = machine
        self.network = machine.network
        self.constants = machine.constants
        self.precision = precision

        # A search asks for thousands of layouts, most of which share these.
        self.operator_s = cache(self._time_operators)
        self._block_s = cache(self._time_blocks)
        self._weight_bytes = cache(self._count_weight_bytes)
        self._balanced_stages = cache(self._balance_stages)

    def stage_blocks(self, layout: ParallelLayout) -> StageBlocks:
        """Return the number of blocks in each of the layout's pipeline stages."""
        if layout.pp == 1 or layout.balance == "blocks":
            return self.step.equal_stages(layout.stages)
        sizing = TensorSizing.from_layout(layout)
        return self._balanced_stages(sizing, layout.checkpointing, layout.pp, layout.stages)

    def time(
        self,
        layout: ParallelLayout,
        micro_batches: int,
        stage_blocks: StageBlocks | None = None,
        offloaded_bytes: float = 0,
    ) -> Time:
        """Predict the time of a step of `micro_batches` micro-batches.

        By default the stages are balanced as the layout says. `offloaded_bytes` is what a rank
        copies to the host for each micro-batch.
        """
        sizing = TensorSizing.from_layout(layout)
        stage_blocks = stage_blocks or self.stage_blocks(layout)
        block_ranks = self.step.pipeline_ranks(layout.pp, stage_blocks)
        is_on_rank = np.eye(layout.pp)[block_ranks]  # (blocks, pipeline ranks)
        weight_bytes, trained_bytes = self._weight_bytes(
            layout.tp, layout.ep, layout.pp, stage_blocks
        )
        gradient_bytes = self.precision.gradient_factor * trained_bytes

        # One micro-batch.
        compute_s, exposed_s, launch_s = self._block_s(sizing, layout.checkpointing) @ is_on_rank
        compute_s[BACKWARD] += self._accumulation_s(layout, gradient_bytes, micro_batches)
        if layout.shards_gradients:
            exposed_s += self._sharding_s(layout, compute_s, weight_bytes, gradient_bytes)
        exposed_s += self._pipeline_send_s(layout)
        if offloaded_bytes:
            exposed_s += self._offload_s(compute_s, offloaded_bytes)
        launch_s += self._collective_launch_s(layout, blocks_by_rank=is_on_rank.sum(axis=0))

        device_s = compute_s + exposed_s
        micro_batch_s = _soft_maximum(device_s, launch_s).sum(axis=0)
        busiest = int(micro_batch_s.argmax())
        waiting_for_host_s = (micro_batch_s - device_s.sum(axis=0))[busiest]

        # Once a step. While the pipeline fills and drains, one micro-batch passes through one stage
        # of each of the other ranks. With equal stages, that is GPipe's bubble.
        bubble_s = (micro_batch_s.sum() - micro_batch_s[busiest]) / layout.stages_per_rank
        reduction_s = self._reduction_s(layout, compute_s, trained_bytes, gradient_bytes)[busiest]
        update_s = self._update_s(layout, trained_bytes)
        return Time(
            compute=micro_batches * compute_s[:, busiest].sum() + update_s,
            communication=micro_batches * exposed_s[:, busiest].sum() + reduction_s,
            bubble=bubble_s,
            host=micro_batches * waiting_for_host_s,
        )

    def blocking_sends_s(self, layout: ParallelLayout, micro_batches: int) -> float:
        """Return the most that a pipeline's sends between domains can add to a step.

        At worst, each tensor-parallel rank sends the whole activation and not its share. In each
        pass a stage then waits for two messages, its receive and its send, and its host cannot run
        ahead meanwhile.
        """
        if layout.pp == 1 or layout.gpus <= self.network.domain:
            return 0.0
        size = self.sizer.boundary_bytes(TensorSizing.from_layout(layout))
        message_s = self.network.send_s(size, crosses_domains=True)
        passes = 2 * (micro_batches * layout.stages_per_rank + layout.pp - 1)
        return float(2 * passes * message_s)

    def _balance_stages(
        self, sizing: TensorSizing, checkpointing: str, pp: int, stages: int
    ) -> StageBlocks:
        """Divide the blocks into stages of about equal time, or equally if that is no slower.

        The embedding and the head count too. With a large vocabulary, the head and the loss take as
        long as several blocks.
        """
        step = self.step
        compute_s, exposed_s, launch_s = self._block_s(sizing, checkpointing)
        weight_sizes = self.sizer.storage_bytes(sizing)[step.is_weight]
        trained_bytes = step.weights_by_block @ (weight_sizes * step.is_trained[step.is_weight])
        gradient_bytes = self.precision.gradient_factor * trained_bytes[step.traced_block]
        device_s = compute_s + exposed_s
        device_s[BACKWARD] += self._add_gradients_s(gradient_bytes)
        block_s = _soft_maximum(device_s, launch_s).sum(axis=0)

        equal = step.equal_stages(stages)
        has_weights = step.weights_by_block[step.traced_block].sum(axis=1) > 0
        starts = balanced_starts(block_s, has_weights, stages)
        if starts is None:
            return equal
        # Only the repeated blocks are counted. They run from block 1 to just before the last one.
        balanced = tuple(np.diff([1, *starts, step.block_count - 1]).tolist())

        def busiest_rank_s(stage_blocks: StageBlocks) -> float:
            return np.bincount(step.pipeline_ranks(pp, stage_blocks), weights=block_s).max()

        is_interleaved = stages > pp
        least_gain = _LEAST_INTERLEAVED_GAIN if is_interleaved else 1
        is_better = busiest_rank_s(equal) > least_gain * busiest_rank_s(balanced)
        return balanced if is_better else equal

    def _time_operators(self, sizing: TensorSizing) -> np.ndarray:
        """Return the device's seconds for each operator."""
        step = self.step
        machine = self.machine
        work = self.sizer.operator_work(sizing)
        rate = machine.sustained_matmul()

        matmul_s = rate.arithmetic_s(work.matmuls)
        in_float8 = self.sizer.is_float8[step.matmul_operators]
        float8_rate = machine.sustained_matmul(float8=True)
        matmul_s[in_float8] = float8_rate.arithmetic_s(work.matmuls[in_float8])
        arithmetic_s = work.attention_flops / machine.attention_flops
        np.add.at(arithmetic_s, step.matmul_operators, matmul_s)

        bandwidth = np.where(
            step.is_elementwise, machine.elementwise_bytes_per_s, machine.bytes_per_s
        )
        memory_s = work.traffic_bytes * np.where(self.sizer.is_float8, FLOAT8_SIZE, 1) / bandwidth
        if machine.is_gpu:  # Megatron's kernel and torch.compile's fuse these into the softmax
            memory_s[step.is_attention_scale_or_mask] = 0

        further_launches = self._count_launches(sizing) - 1  # `kernel_s` has one launch
        seconds = rate.kernel_s(arithmetic_s, memory_s) + rate.launch_s * further_launches
        if self.precision.float8:
            seconds += _CAST_TRAFFIC * self.sizer.quantized_bytes(sizing) / machine.bytes_per_s
        return seconds

    def _count_launches(self, sizing: TensorSizing) -> np.ndarray:
        """Return the number of kernels that each operator launches.

        Eager experts run one by one, and fused ones as a group. A cast to float8 takes two eager
        kernels, or one fused kernel.
        """
        if self.is_fused:
            return self.sizer.starts_a_kernel + 1.0 * self.sizer.is_float8
        local_experts = np.maximum(1, self.step.operator_experts / sizing.ep)
        return np.where(self.step.is_elementwise, 1, local_experts) + 2.0 * self.sizer.is_float8

    def _time_blocks(self, sizing: TensorSizing, checkpointing: str) -> np.ndarray:
        """Return the seconds of one micro-batch, with the shape (3, passes, real blocks).

        The first axis has the compute, the exposed time of the collectives inside the layers, and
        the host's time for launches.
        """
        step = self.step
        constants = self.constants
        exposed_s = (
            self._tensor_parallel_s(sizing)
            + self._expert_parallel_s(sizing)
            + self._context_parallel_s(sizing)
        )
        has_all_reduce = self.sizer.operator_work(sizing).all_reduced_bytes > 0
        launch_s = 1e-6 * (
            constants.host_operator_us * self._count_launches(sizing)
            + constants.host_collective_us * has_all_reduce
            + constants.host_routing_us * step.is_all_to_all
        )

        def sum_by_pass_and_block(seconds: np.ndarray) -> list[np.ndarray]:
            return [
                np.bincount(step.operator_block, runs * seconds, minlength=len(step.repeats))
                for runs in step.run_counts(checkpointing)
            ]

        kinds = (self.operator_s(sizing), exposed_s, launch_s)
        by_traced_block = np.array([sum_by_pass_and_block(seconds) for seconds in kinds])
        return by_traced_block[..., step.traced_block]

    def _tensor_parallel_s(self, sizing: TensorSizing) -> np.ndarray:
        """Return, for each operator, the exposed time of summing its result over the ranks."""
        size = self.sizer.operator_work(sizing).all_reduced_bytes
        if sizing.sequence_parallel:  # a reduce-scatter and an all-gather
            seconds = 2 * self.network.collective_s("all_gather", size, sizing.tp, stride=1)
        else:
            seconds = self.network.collective_s("all_reduce", size, sizing.tp, stride=1)
        return self.constants.exposed_share * seconds

    def _expert_parallel_s(self, sizing: TensorSizing) -> np.ndarray:
        """Return, for each operator, the exposed time of its all-to-all."""
        size = self.sizer.operator_work(sizing).routed_bytes
        # Fused software sends a token to another domain only once, however many experts it chose.
        copies = self.step.choices_per_token if self.is_fused else 1
        seconds = self.network.all_to_all_s(size, sizing.ep, copies)
        if sizing.ep > self.network.domain:  # fused kernels hide a part only within a domain
            return seconds
        return self.constants.exposed_share * seconds

    def _context_parallel_s(self, sizing: TensorSizing) -> np.ndarray | float:
        """Return, for each operator, the ring's exposed time. Keys travel while attention runs."""
        if sizing.cp == 1:
            return 0.0
        key_value_bytes = self.sizer.operator_work(sizing).key_value_bytes
        crosses_domains = sizing.tp * sizing.cp > self.network.domain

        # The ring's traffic is linear in the keys and values, so ask for that of one element.
        itemsize = self.precision.dtype.itemsize
        pass_seconds = []
        for traffic in ring_traffic(key_value_bytes=itemsize, itemsize=itemsize, ranks=sizing.cp):
            hops, sent_per_element = traffic["all_to_all"]
            hop_bytes = key_value_bytes * sent_per_element / itemsize / hops
            hop_s = self.network.send_s(hop_bytes, crosses_domains=crosses_domains)
            pass_seconds.append(hops * hop_s)

        forward_s, backward_s = pass_seconds
        ring_s = np.where(self.step.is_backward, backward_s, forward_s) * (key_value_bytes > 0)
        return self._exposed_s(ring_s, self.operator_s(sizing), pieces=sizing.cp)

    def _count_weight_bytes(
        self, tp: int, ep: int, pp: int, stage_blocks: StageBlocks
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the bytes of each rank's weights before sharding, and of the trained ones."""
        step = self.step
        block_ranks = step.pipeline_ranks(pp, stage_blocks)
        copies = np.array([step.weight_counts(block_ranks == rank) for rank in range(pp)]).T

        sizes = self.sizer.storage_bytes(TensorSizing(micro_batch=1, tp=tp, ep=ep))[step.is_weight]
        is_expert = step.storage_experts[step.is_weight] > 0
        weight_bytes = np.stack([sizes * ~is_expert, sizes * is_expert])
        trained_bytes = weight_bytes * step.is_trained[step.is_weight]
        return weight_bytes @ copies, trained_bytes @ copies

    def _accumulation_s(
        self, layout: ParallelLayout, gradient_bytes: np.ndarray, micro_batches: int
    ) -> np.ndarray:
        """Return the time to add a micro-batch's gradients to those of the earlier ones."""
        if layout.shards_gradients:
            gradient_bytes = gradient_bytes / _replica_counts(layout)
        seconds = self._add_gradients_s(gradient_bytes.sum(axis=0))
        if self.precision.gradient_factor == 1:
            # Gradients stay in the weights' dtype, so the first micro-batch's need no addition.
            seconds *= 1 - 1 / micro_batches
        return seconds

    def _add_gradients_s(self, gradient_bytes: np.ndarray) -> np.ndarray:
        """Return the time to add new gradients to the accumulated ones.

        An eager addition reads both terms and writes the sum. Fused software adds within the matmul
        that makes the gradient, which costs only one more read.
        """
        return gradient_bytes * (1 if self.is_fused else 3) / self.machine.bytes_per_s

    def _offload_s(self, compute_s: np.ndarray, size: float) -> np.ndarray:
        """Return the exposed time of copying activations to the host in forward, and back again.

        The copies run beside the pass, and take their share of the device's memory bandwidth. If
        they are slower than the pass, it waits for them.
        """
        assert self.machine.host_bytes_per_s
        copy_s = size / self.machine.host_bytes_per_s
        return np.maximum(size / self.machine.bytes_per_s, copy_s - compute_s)

    def _sharding_s(
        self,
        layout: ParallelLayout,
        compute_s: np.ndarray,
        weight_bytes: np.ndarray,
        gradient_bytes: np.ndarray,
    ) -> np.ndarray:
        """Return ZeRO-2's or FSDP's exposed time for a micro-batch.

        Both reduce-scatter the gradients in backward, and FSDP all-gathers the weights in both
        passes. One block's collectives overlap with the next block's compute.
        """
        has_replicas = _replica_counts(layout) > 1
        gathered_bytes = weight_bytes * has_replicas * layout.shards_weights
        scattered_bytes = gradient_bytes * has_replicas

        blocks_per_rank = max(1, (self.step.block_count - 2) // layout.pp)
        units = blocks_per_rank + 1  # the weights outside the blocks are one more
        gather_s = units * self._replica_collective_s("all_gather", gathered_bytes / units, layout)
        # A reduce-scatter takes as long as an all-gather of the same size.
        scatter_s = units * self._replica_collective_s(
            "all_gather", scattered_bytes / units, layout
        )
        collective_s = np.stack([gather_s, gather_s + scatter_s])

        # Each message is also copied, with a read and a write, to or from one flat buffer.
        copied_bytes = np.stack([gathered_bytes, gathered_bytes + scattered_bytes]).sum(axis=1)
        copy_s = 2 * copied_bytes / self.machine.bytes_per_s
        return copy_s + self._exposed_s(collective_s, compute_s, pieces=units)

    def _pipeline_send_s(self, layout: ParallelLayout) -> np.ndarray | float:
        """Return the pipeline's exposed send time in one pass.

        Each tensor-parallel rank sends its share, as in Megatron. If any boundary crosses domains,
        all wait for it.
        """
        if layout.pp == 1:
            return 0.0
        size = self.sizer.boundary_bytes(TensorSizing.from_layout(layout)) / layout.tp
        seconds = self.network.send_s(size, crosses_domains=layout.gpus > self.network.domain)
        return self.constants.exposed_share * layout.stages_per_rank * seconds

    def _collective_launch_s(
        self, layout: ParallelLayout, blocks_by_rank: np.ndarray
    ) -> np.ndarray | float:
        """Return the host's time to launch a pass's pipeline sends and sharding collectives."""
        launches: np.ndarray | float = layout.stages_per_rank if layout.pp > 1 else 0
        if layout.shards_gradients and layout.replicas.dense.ranks > 1:
            # Each block has an all-gather in both passes, and a reduce-scatter in backward.
            launches = launches + np.outer([1, 2], blocks_by_rank)
        return launches * (1e-6 * self.constants.host_collective_us)

    def _reduction_s(
        self,
        layout: ParallelLayout,
        compute_s: np.ndarray,
        trained_bytes: np.ndarray,
        gradient_bytes: np.ndarray,
    ) -> np.ndarray:
        """Return the exposed time of reducing the gradients and gathering the updated weights.

        DDP overlaps the reduction with the last backward pass, and eager Megatron does not. Fused
        software always does, and gathers the weights during the next forward pass.
        """
        reduce_s = gather_s = np.zeros(layout.pp)
        if layout.sharding == "none":
            reduce_s = self._replica_collective_s("all_reduce", gradient_bytes, layout)
        elif layout.sharding == "zero1":  # a reduce-scatter, which takes as long as an all-gather
            reduce_s = self._replica_collective_s("all_gather", gradient_bytes, layout)
        if layout.sharding in ("zero1", "zero2"):
            gather_s = self._replica_collective_s("all_gather", trained_bytes, layout)

        pieces = self.step.block_count
        if self.is_fused:
            # The last micro-batches of a pipeline's ranks overlap, as do the first.
            overlapping_s = compute_s * layout.pp
            by_pass_s = np.stack([gather_s, reduce_s])
            return self._exposed_s(by_pass_s, overlapping_s, pieces).sum(axis=0)
        uses_ddp = layout.tp == layout.pp == 1  # any other layout is taken to run on Megatron
        if uses_ddp:
            reduce_s = self._exposed_s(reduce_s, compute_s[BACKWARD], pieces)
        return reduce_s + gather_s

    def _update_s(self, layout: ParallelLayout, trained_bytes: np.ndarray) -> float:
        """Return the time of the optimizer's update, on the rank that has the most to update."""
        machine = self.machine
        precision = self.precision
        shards = _replica_counts(layout) if layout.shards_optimizer else 1
        updated_bytes = (trained_bytes / shards).sum(axis=0).max()
        arithmetic_s = precision.optimizer_flops * updated_bytes / machine.sustained_matmul().flops

        if not machine.is_gpu:
            traffic = UNFUSED_UPDATE_TRAFFIC * precision.update_traffic_factor * updated_bytes
            return arithmetic_s + traffic / machine.elementwise_bytes_per_s
        traffic = precision.update_traffic_factor * updated_bytes
        if precision.float8:  # all the new weights are cast again, and not only this rank's shard
            traffic += _CAST_TRAFFIC * trained_bytes.sum(axis=0).max()
        return float(arithmetic_s + traffic / machine.bytes_per_s)

    def _replica_collective_s(
        self, kind: str, sizes: np.ndarray, layout: ParallelLayout
    ) -> np.ndarray:
        """Return the time of two collectives: among the dense replicas, and the experts'."""
        dense, experts = layout.replicas
        dense_bytes, expert_bytes = sizes
        dense_s = self.network.collective_s(kind, dense_bytes, dense.ranks, dense.stride)
        expert_s = self.network.collective_s(kind, expert_bytes, experts.ranks, experts.stride)
        return dense_s + expert_s

    def _exposed_s(
        self, communication_s: np.ndarray, compute_s: np.ndarray, pieces: int
    ) -> np.ndarray:
        """Return what communication adds to the compute that runs beside it.

        It is sent in `pieces`, of which one never overlaps. What does overlap still slows the
        compute, by the fitted `overlap_cost`.
        """
        hidden_s = np.minimum(communication_s, compute_s) * (1 - 1 / pieces)
        return communication_s - (1 - self.constants.overlap_cost) * hidden_s


def _replica_counts(layout: ParallelLayout) -> np.ndarray:
    """Return a column with the number of ranks that share the dense weights, and the experts."""
    return np.array([[group.ranks] for group in layout.replicas])


def _soft_maximum(device_s: np.ndarray, host_s: np.ndarray) -> np.ndarray:
    """Return the time of a pass, which is about the larger of the device's time and the host's.

    Where the two are close the result is larger than both, since each then waits for the other in
    some parts of the pass.
    """
    return (device_s**4 + host_s**4) ** 0.25
