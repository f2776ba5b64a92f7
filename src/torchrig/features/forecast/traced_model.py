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

# One trace serves every batch size if the FLOPs that do not grow with the batch are at most this
# fraction of the FLOPs at a batch of one.
_MOST_FIXED_FLOPS = 0.02


class TracedModel:
    """Traces a model once, and gives its step for any micro-batch.

    A `plan` says which linear layers tensor parallelism splits, and only those are split. Without
    one the model's own plan is used, and the vocabulary is split too.

    The trace is made at a prime batch size, so that the sizes which grow with the batch are those
    that the prime divides. `tp`, `ep` and `cp` count tensor-, expert- and context-parallel ranks.
    """

    def __init__(
        self,
        work: Workload,
        dtype: torch.dtype,
        *,
        on_gpu: bool = True,
        plan: Mapping[str, str] | None = None,
    ) -> None:
        self.work = work
        self._dtype = dtype
        self._on_gpu = on_gpu
        self._plan = plan or _default_plan(work.module)
        self._splits_vocabulary = not plan
        self._resolved_plan = cache(self._resolve_plan)
        self._step_at_batch = cache(self._trace)
        if plan:
            styles = set(plans.resolve(plan, work.module, ranks=1).values())
            has_columns_and_rows = len(styles) >= 2
            if not has_columns_and_rows:
                raise RigError(
                    "plan: a column layer needs a row layer after it, to sum its shards."
                )

        primes = tracing.prime_batches(work)
        step = self._trace(next(primes), follows_batch=True)
        # `prime_batches` avoids only the sizes of weights and inputs. An inner size that equals the
        # prime makes a tensor look as if it grew with the batch squared, so try the next prime.
        if step.has_quadratic_sizes:
            step = self._trace(next(primes), follows_batch=True)
        self.prime_batch_step = step
        self._is_linear = step.flops(batch=0) <= _MOST_FIXED_FLOPS * step.flops(batch=1)

        self.blocks = step.block_count - 2  # without the model's two ends
        # `ep` must divide the number of experts in every layer. This is 0 without stacked experts.
        self.experts = math.gcd(*step.trace.experts.values())
        self.sequence_length = (work.tokens or 0) // work.batch

    def step(self, micro_batch: int) -> TracedStep:
        """Return a step that can be evaluated at `micro_batch`.

        Usually that is the one trace at the prime batch, whose methods scale to any batch. A model
        whose work is not linear in the batch, as with a list of experts, is traced at each size.
        """
        if self._is_linear:
            return self.prime_batch_step
        return self._step_at_batch(micro_batch, follows_batch=False)

    @property
    def summary(self) -> str:
        """The model's name and size, and the shape of the largest input of one sample."""
        work = self.work
        millions = sum(weight.numel() for weight in work.module.parameters()) / 1e6
        shapes = work.sample_shapes
        batched_shapes = [shapes[path] for path in shapes if path in work.batch_description.dims]
        largest = max(batched_shapes or shapes.values(), key=math.prod)
        shape = "x".join(map(str, largest)) or "1"
        return f"{work.name} ({millions:,.1f} M weights, samples of {shape})"

    @property
    def checkpointings(self) -> list[str]:
        """The checkpointing modes worth searching. `attention` saves nothing in a fused kernel."""
        attentions = activation_checkpointing.segments(self.prime_batch_step.trace, "attention")
        has_unfused_attention = any(len(operators) > 1 for operators in attentions)
        return ["none", "attention", "full"] if has_unfused_attention else ["none", "full"]

    def why_no_tp(self, tp: int) -> str | None:
        """Return the reason why the layers cannot be split over `tp` ranks, if there is one."""
        if tp == 1:
            return None
        styles_or_reason = self._resolved_plan(tp)
        return styles_or_reason if isinstance(styles_or_reason, str) else None

    def why_no_ep(self, ep: int) -> str | None:
        """Return the reason why the experts cannot be split over `ep` ranks, if there is one."""
        if ep == 1:
            return None
        if not self.experts:
            return "ep needs modules called `experts` whose weights are stacked"
        if not self._is_linear:
            return "ep needs a model whose work is in proportion to the batch"
        if self.experts % ep:
            return f"{self.experts} experts do not divide by {ep}"
        return None

    def why_no_cp(self, cp: int) -> str | None:
        """Return the reason why the tokens cannot be split over `cp` ranks, if there is one."""
        if cp == 1:
            return None
        if not self.prime_batch_step.has_fused_attention:
            return "cp needs a model that calls scaled_dot_product_attention"
        if not self._is_linear:
            return "cp needs a model whose work is in proportion to the batch"
        if self.sequence_length % (2 * cp):
            return f"{self.sequence_length} tokens do not divide into {2 * cp} equal runs"
        return None

    def _resolve_plan(self, tp: int) -> dict[str, str] | str:
        """Return the style of each layer that `tp` ranks split, or the reason why they cannot."""
        if not self._plan:
            return "the model has no `tp_plan`, and no `plan` says which linear layers to split"
        try:
            return plans.resolve(self._plan, self.work.module, tp)
        except MissingInTorch:
            raise
        except (RigError, CannotSplit) as reason:
            return str(reason).rstrip(".")

    def _trace(self, batch: int, *, follows_batch: bool) -> TracedStep:
        trace = tracing.trace_step(self.work, batch, self._dtype, on_gpu=self._on_gpu)
        styles_or_reason = self._resolved_plan(1)  # the styles are the same for any number of ranks
        weight_styles = {}
        if not isinstance(styles_or_reason, str):
            weight_styles = tensor_parallel.styles_by_weight(
                self.work.module, styles_or_reason, splits_vocabulary=self._splits_vocabulary
            )
        split = tensor_parallel.propagate_split(trace, weight_styles)
        return TracedStep(trace, split, follows_batch=follows_batch)


def _default_plan(module: torch.nn.Module) -> Mapping[str, str] | None:
    if isinstance(module, TransformerBlock):
        return plans.BLOCK_PLAN
    return plans.own_plan(module)
