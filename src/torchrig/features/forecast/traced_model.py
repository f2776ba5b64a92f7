"""A model that has been traced, with the ways in which it can be split."""

import math
from collections.abc import Mapping
from functools import cache

import torch

from torchrig.core.errors import RigError
from torchrig.features.forecast import activation_checkpointing, tensor_parallel, tracing
from torchrig.features.forecast.step import TracedStep
from torchrig.features.parallel.graph import CannotSplit
from torchrig.features.parallel.tensor import plans
from torchrig.models.architectures import TransformerBlock
from torchrig.models.workload import Workload
from torchrig.torch_internals.lookup import MissingInTorch

_FOLLOWING = 0.98  # the share of the FLOPs that must grow with the batch, for one trace to serve


class TracedModel:
    def __init__(
        self,
        work: Workload,
        dtype: torch.dtype,
        *,
        on_gpu: bool = True,
        plan: Mapping[str, str] | None = None,
    ) -> None:
        """A given `plan` splits only its layers.

        The model's own plan also splits the vocabulary.
        """
        self.work, self._dtype, self._on_gpu = work, dtype, on_gpu
        own = plans.BLOCK_PLAN if isinstance(work.module, TransformerBlock) else None
        self._plan, self._splits_vocabulary = plan or own or plans.own_plan(work.module), not plan
        self._layers, self._at_batch = cache(self._resolve), cache(self._traced)
        if plan and len(set(plans.resolve(plan, work.module, 1).values())) < 2:
            raise RigError("plan: a column layer needs a row layer after it, to sum its shards.")
        primes = tracing.marking_batches(work)
        self.prime_batch_step = self._traced(next(primes), follows_batch=True)
        if (
            self.prime_batch_step.has_quadratic_sizes
        ):  # the prime may be one of the model's own sizes
            self.prime_batch_step = self._traced(next(primes), follows_batch=True)
        self._is_linear = self.prime_batch_step.flops(0) <= (
            1 - _FOLLOWING
        ) * self.prime_batch_step.flops(1)
        self.blocks = self.prime_batch_step.count - 2
        self.experts = math.gcd(*self.prime_batch_step.trace.experts.values())  # or else 0
        self.sequence_length = (work.tokens or 0) // work.batch

    def step(self, micro_batch: int) -> TracedStep:
        """Return the step for a micro-batch.

        A model whose work is not linear in the batch, as with experts, is traced again at each
        size.
        """
        return (
            self.prime_batch_step
            if self._is_linear
            else self._at_batch(micro_batch, follows_batch=False)
        )

    @property
    def summary(self) -> str:
        """The model's name and size, and the shape of the largest input of one sample."""
        millions = sum(p.numel() for p in self.work.module.parameters()) / 1e6
        shapes, dims = self.work.sample_shapes, self.work.batch_description.dims
        own = [shape for path, shape in shapes.items() if path in dims] or shapes.values()
        shape = "x".join(map(str, max(own, key=math.prod))) or "1"
        return f"{self.work.name} ({millions:,.1f} M weights, samples of {shape})"

    @property
    def checkpointings(self) -> list[str]:
        """The checkpointing modes worth searching.

        With fused attention, `attention` saves nothing.
        """
        cores = activation_checkpointing.segments(self.prime_batch_step.trace, "attention")
        return ["none", *(["attention"] if any(len(core) > 1 for core in cores) else []), "full"]

    def cannot_split(self, tp: int) -> str | None:
        if tp == 1:
            return None
        layers = self._layers(tp)
        return layers if isinstance(layers, str) else None

    def cannot_route(self, ep: int) -> str | None:
        if ep == 1:
            return None
        if not (self.experts and self._is_linear):
            return "ep needs modules called `experts` whose weights are stacked"
        return f"{self.experts} experts do not divide by {ep}" if self.experts % ep else None

    def cannot_split_tokens(self, cp: int) -> str | None:
        if cp == 1:
            return None
        if not (self.prime_batch_step.has_fused_attention and self._is_linear):
            return "cp needs a model that calls scaled_dot_product_attention"
        if self.sequence_length % (2 * cp):
            return f"{self.sequence_length} tokens do not divide into {2 * cp} equal runs"
        return None

    def _resolve(self, tp: int) -> dict[str, str] | str:
        if not self._plan:
            return "the model has no `tp_plan`, and no `plan` says which linear layers to split"
        try:
            return plans.resolve(self._plan, self.work.module, tp)
        except MissingInTorch:
            raise
        except (RigError, CannotSplit) as reason:
            return str(reason).rstrip(".")

    def _traced(self, batch: int, *, follows_batch: bool) -> TracedStep:
        trace = tracing.trace(self.work, batch, self._dtype, on_gpu=self._on_gpu)
        layers, styles = self._layers(1), {}
        if not isinstance(layers, str):
            module, vocabulary = self.work.module, self._splits_vocabulary
            styles = tensor_parallel.styles_by_weight(module, layers, vocabulary=vocabulary)
        return TracedStep(trace, tensor_parallel.split(trace, styles), follows_batch=follows_batch)
