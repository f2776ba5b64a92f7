"""A layout's step time, from its operators' times and its collectives."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from torchrig.features.forecast.layouts import ParallelLayout, Replicas
from torchrig.features.forecast.machines import Machine
from torchrig.features.forecast.precisions import LOOP_TRAFFIC, Precision
from torchrig.features.forecast.step import TensorSizing, TracedStep, stages_of_blocks
from torchrig.features.parallel.context.attention import ring_traffic

# To cast an operand to float8 is to read it for its largest value, to read it again, and to write
# it in two layouts of half its size.
_CAST_TRAFFIC = 3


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
    def __init__(self, step: TracedStep, machine: Machine, precision: Precision) -> None:
        self.step, self.machine, self.precision = step, machine, precision
        self.network, self.constants = machine.network, machine.constants
        self.is_fused = step.execution.is_fused
        self.operator_s, self._by_block = cache(self._operator_s), cache(self._sum_by_block)
        self._weight_bytes = cache(self._weight_bytes_by_rank)

    def time(self, layout: ParallelLayout, micro_batches: int) -> Time:
        """Predict a step's time.

        Arrays have a column for each pipeline rank, and some have a row each for forward and
        backward.
        """
        step, shape = self.step, TensorSizing.of(layout)
        on_rank = np.eye(layout.pp)[stages_of_blocks(step.count, layout)]
        compute, waiting, launching = self._by_block(shape, layout.checkpointing) @ on_rank
        weights, trained = self._weight_bytes(
            layout.tp, layout.ep, layout.pp, layout.stages_per_rank
        )
        groups, is_sharded = layout.replicas, layout.sharding in ("zero2", "fsdp")
        ways = np.array([[group.ranks] for group in groups])
        gradients = self.precision.gradient * trained
        # A gradient is added to the earlier micro-batches'. Fused, the matmul only reads those too.
        adding = (gradients / ways if is_sharded else gradients).sum(axis=0)
        adding *= 1 if self.is_fused else 3
        if self.precision.gradient == 1:  # the first micro-batch's are then kept as they are
            adding *= 1 - 1 / micro_batches
        compute[1] += adding / self.machine.bytes_per_s
        if is_sharded:
            waiting += self._sharding_s(layout, compute, weights, gradients)
        waiting += self._sending_s(layout)
        collective_s = 1e-6 * self.constants.host_collective_us
        if layout.pp > 1:
            launching += layout.stages_per_rank * collective_s
        if is_sharded and ways[0] > 1:  # an all-gather for each block, and a reduce-scatter too
            launching += np.outer([1, 2], on_rank.sum(axis=0)) * collective_s
        each = _slower(compute + waiting, launching).sum(axis=0)
        busiest = int(each.argmax())
        closing = self._reducing_s(layout, compute, trained, gradients)[busiest]
        updated = trained if layout.sharding == "none" else trained / ways
        return Time(
            compute=micro_batches * compute[:, busiest].sum() + self._update_s(updated, trained),
            communication=micro_batches * waiting[:, busiest].sum() + closing,
            bubble=(each.sum() - each[busiest]) / layout.stages_per_rank,
            host=micro_batches * (each - (compute + waiting).sum(axis=0))[busiest],
        )

    def _operator_s(self, shape: TensorSizing) -> np.ndarray:
        step, machine, work = self.step, self.machine, self.step.work(shape)
        matmul, is_float8 = machine.matmul(), step.is_float8[step.matmul_operators]
        matmul_s = matmul.arithmetic_s(work.matmuls)
        matmul_s[is_float8] = machine.matmul(float8=True).arithmetic_s(work.matmuls[is_float8])
        arithmetic_s = work.attention_flops / machine.attention_flops
        np.add.at(arithmetic_s, step.matmul_operators, matmul_s)
        rates = np.where(step.is_elementwise, machine.elementwise_bytes_per_s, machine.bytes_per_s)
        memory_s = work.traffic_bytes * np.where(step.is_float8, 0.5, 1) / rates
        if machine.is_gpu:  # Megatron's kernel and torch.compile's fuse these into the softmax
            memory_s[step.is_attention_scale_or_mask] = 0
        seconds = matmul.kernel_s(arithmetic_s, memory_s) + matmul.launch_s * (
            self._launches(shape) - 1
        )
        if self.precision.float8:
            seconds += _CAST_TRAFFIC * step.quantized_bytes(shape) / machine.bytes_per_s
        return seconds

    def _launches(self, shape: TensorSizing) -> np.ndarray:
        """Each operator's kernels. Eager experts run one by one, and fused ones as a group."""
        step = self.step
        if self.is_fused:
            return step.starts_a_kernel + 1.0 * step.is_float8
        each = np.where(step.is_elementwise, 1, np.maximum(1, step.experts / shape.ep))
        return each + 2.0 * step.is_float8

    def _sum_by_block(self, shape: TensorSizing, checkpointing: str) -> np.ndarray:
        """The device's, the layers' own collectives' and the host's seconds, by pass and block."""
        step, work, constants = self.step, self.step.work(shape), self.constants
        if shape.sequence_parallel:  # a reduce-scatter and an all-gather
            summing = 2 * self.network.collective_s("all_gather", work.summed_bytes, shape.tp, 1)
        else:
            summing = self.network.collective_s("all_reduce", work.summed_bytes, shape.tp, 1)
        copies = step.choices_per_token if self.is_fused else 1
        routing = self.network.all_to_all_s(work.routed_bytes, shape.ep, copies)
        if shape.ep <= self.network.domain:  # only there do fused kernels hide a part of it
            routing = constants.exposed_share * routing
        waiting = constants.exposed_share * summing + routing + self._ring_s(shape)
        launching = 1e-6 * (
            constants.host_operator_us * self._launches(shape)
            + constants.host_collective_us * (work.summed_bytes > 0)
            + constants.host_routing_us * step.is_all_to_all
        )
        by_traced_block = np.array(
            [
                [
                    np.bincount(step.block, runs * seconds, len(step.repeats))
                    for runs in step.runs(checkpointing)
                ]
                for seconds in (self.operator_s(shape), waiting, launching)
            ]
        )
        return by_traced_block[..., step.traced_block]

    def _ring_s(self, shape: TensorSizing) -> np.ndarray | float:
        """Context parallelism's exposed time. Keys and values travel while attention runs."""
        if shape.cp == 1:
            return 0.0
        own, crosses = (
            self.step.work(shape).key_value_bytes,
            shape.tp * shape.cp > self.network.domain,
        )
        passes = []
        for traffic in ring_traffic(2, self.precision.dtype.itemsize, shape.cp):
            hops, size = traffic["all_to_all"]
            passes.append(
                hops * self.network.send_s(own * size / 2 / hops, crosses_domains=crosses)
            )
        seconds = np.where(self.step.is_backward, passes[1], passes[0]) * (own > 0)
        return self._exposed_s(seconds, self.operator_s(shape), shape.cp)

    def _weight_bytes_by_rank(
        self, tp: int, ep: int, pp: int, stages_per_rank: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each rank's weights, and those that are trained. The second row has the experts."""
        step, is_weight = self.step, self.step.is_weight
        ranks = stages_of_blocks(
            step.count, ParallelLayout(1, 1, pp, stages_per_rank=stages_per_rank)
        )
        held = np.array([step.weight_counts(ranks == rank) for rank in range(pp)]).T
        sizes = step.storage_bytes(TensorSizing(1, tp, ep=ep))[is_weight]
        is_expert = step.storage_experts[is_weight] > 0
        by_kind = np.stack([sizes * ~is_expert, sizes * is_expert])
        return by_kind @ held, (by_kind * step.is_trained[is_weight]) @ held

    def _gather_s(
        self, sizes: np.ndarray, groups: tuple[Replicas, ...], kind: str = "all_gather"
    ) -> np.ndarray:
        pairs = zip(sizes, groups, strict=True)
        return np.sum([self.network.collective_s(kind, size, *group) for size, group in pairs], 0)

    def _sharding_s(
        self,
        layout: ParallelLayout,
        compute: np.ndarray,
        weights: np.ndarray,
        gradients: np.ndarray,
    ) -> np.ndarray:
        """Return ZeRO-2's or FSDP's exposed time for a micro-batch.

        One block's collectives overlap with the next block's compute.
        """
        units, groups = max(1, (self.step.count - 2) // layout.pp) + 1, layout.replicas
        is_shared = np.array([[group.ranks > 1] for group in groups])
        gathered, scattered = (
            weights * is_shared * (layout.sharding == "fsdp"),
            gradients * is_shared,
        )
        gather_s, scatter_s = (
            units * self._gather_s(s / units, groups) for s in (gathered, scattered)
        )
        copied = np.stack([gathered, gathered + scattered]).sum(axis=1)
        seconds = np.stack([gather_s, gather_s + scatter_s])
        return 2 * copied / self.machine.bytes_per_s + self._exposed_s(seconds, compute, units)

    def _exposed_s(self, seconds: np.ndarray, beside: np.ndarray, pieces: int) -> np.ndarray:
        """Return the communication time that compute does not hide. One piece never overlaps."""
        hidden = np.minimum(seconds, beside) * (1 - 1 / pieces)
        return seconds - (1 - self.constants.overlap_cost) * hidden

    def _sending_s(self, layout: ParallelLayout) -> np.ndarray | float:
        """Return the pipeline's exposed send time in one pass.

        Each tensor-parallel rank sends its share, as in Megatron. If any boundary crosses domains,
        all wait for it.
        """
        if layout.pp == 1:
            return 0.0
        size = self.step.boundary_bytes(TensorSizing.of(layout)) / layout.tp
        seconds = self.network.send_s(size, crosses_domains=layout.gpus > self.network.domain)
        return self.constants.exposed_share * layout.stages_per_rank * seconds

    def _reducing_s(
        self,
        layout: ParallelLayout,
        compute: np.ndarray,
        trained: np.ndarray,
        gradients: np.ndarray,
    ) -> np.ndarray:
        """Return the exposed time of the gradient reduction and what follows it, once a step.

        DDP overlaps the reduction with the last backward pass, and eager Megatron does not. Fused
        software always does, and gathers the weights during the next forward pass.
        """
        groups, pieces = layout.replicas, self.step.count
        reduce_s = after_s = np.zeros(layout.pp)
        if layout.sharding in ("none", "zero1"):
            kind = "all_reduce" if layout.sharding == "none" else "all_gather"
            reduce_s = self._gather_s(gradients, groups, kind)
        if layout.sharding in ("zero1", "zero2"):
            after_s = self._gather_s(trained, groups)
        if self.is_fused:
            # The last micro-batches of a pipeline's ranks overlap, as do the first.
            beside = compute * layout.pp
            return self._exposed_s(np.stack([after_s, reduce_s]), beside, pieces).sum(axis=0)
        if layout.tp == layout.pp == 1:
            reduce_s = self._exposed_s(reduce_s, compute[1], pieces)
        return reduce_s + after_s

    def _update_s(self, updated: np.ndarray, trained: np.ndarray) -> float:
        """`updated` is a rank's share of the `trained` bytes, which float8 casts each step."""
        machine, precision, own = self.machine, self.precision, updated.sum(axis=0).max()
        seconds = precision.optimizer_flops * own / machine.matmul().flops
        if not machine.is_gpu:
            return (
                seconds + LOOP_TRAFFIC * precision.traffic * own / machine.elementwise_bytes_per_s
            )
        cast = _CAST_TRAFFIC * trained.sum(axis=0).max() * precision.float8
        return float(seconds + (precision.traffic * own + cast) / machine.bytes_per_s)


def _slower(device_s: np.ndarray, host_s: np.ndarray) -> np.ndarray:
    """A soft maximum: where the two are alike, each waits for the other in parts of the pass."""
    return (device_s**4 + host_s**4) ** 0.25
