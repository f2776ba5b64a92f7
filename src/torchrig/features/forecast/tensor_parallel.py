"""Models tensor parallelism: which storages of a trace are split, and where ranks all-reduce."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import nn

from torchrig.features.forecast.tracing import FakeTrace, TracedOperator

VOCABULARY = "vocabulary"  # the style of an embedding that is split by its rows


@dataclass(frozen=True)
class TensorParallelSplit:
    storages: np.ndarray  # whether each is split
    summed: np.ndarray  # for each operator, the bytes of its result that the ranks sum
    axes: np.ndarray  # for each operator, which of batch, m, n and k is split, or -1


def styles_by_weight(
    module: nn.Module, plan: Mapping[str, str], *, vocabulary: bool
) -> dict[str, str]:
    """With `vocabulary`, the largest embedding and the head are split too, as Megatron's are."""
    styles = {f"{name}.weight": style for name, style in plan.items()}
    styles |= {f"{name}.bias": style for name, style in plan.items() if style == "column"}
    layers = dict(module.named_modules())
    sizes = {n: m.num_embeddings for n, m in layers.items() if isinstance(m, nn.Embedding)}
    if not (vocabulary and sizes):
        return styles
    embedding = next(iter(sizes)) if len(sizes) == 2 else max(sizes, key=sizes.__getitem__)
    for name, layer in layers.items():
        if isinstance(layer, nn.Linear) and layer.out_features == sizes[embedding]:
            styles.setdefault(f"{name}.weight", "column")
    return styles | {f"{embedding}.weight": VOCABULARY}


def split(trace: FakeTrace, styles: Mapping[str, str]) -> TensorParallelSplit:
    """Propagate the weights' sharding through the trace.

    A result of a shard is a shard, until a matmul reduces over the split dimension.
    """
    style_of = {
        i: styles[str(s.weight)] for i, s in enumerate(trace.storages) if s.weight in styles
    }
    is_split = np.zeros(len(trace.storages), bool)
    is_split[list(style_of)] = True
    summed, axes = np.zeros(len(trace.operators), int), np.full(len(trace.operators), -1)
    inputs_summed = set()
    for index, operator in enumerate(trace.operators):
        origin = trace.operators[operator.origin]
        from_shard = is_split[operator.inputs].any()
        if operator.name == "embedding_dense_backward":
            from_shard = is_split[origin.inputs].any()
        if not from_shard:
            continue
        style = next((style_of[place] for place in operator.inputs if place in style_of), None)
        sums = _sums(operator, style, is_backward=index >= trace.backward_from)
        axes[index] = _axis(operator, sums=sums, has_weight=style is not None)
        if not sums:
            is_split[[use.storage for use in operator.writes]] = True
            continue
        # Query, key and value share an input, whose three gradients are added before the sum.
        shared = frozenset(p for p in origin.inputs if trace.storages[p].weight is None)
        if operator is origin or shared not in inputs_summed:
            summed[index] = operator.writes[0].bytes
        if operator is not origin:
            inputs_summed.add(shared)
    return TensorParallelSplit(is_split, summed, axes)


def _sums(operator: TracedOperator, style: str | None, *, is_backward: bool) -> bool:
    if style is None:
        return False
    if operator.gemms:
        return (style == "row") != is_backward
    return operator.name == "embedding"


def _axis(operator: TracedOperator, *, sums: bool, has_weight: bool) -> int:
    if not operator.gemms:
        return 0
    batch, m, n, _ = operator.gemms[0]
    if has_weight:
        return 3 if sums else 2
    if batch > 1:
        return 0  # attention's heads
    return 1 if m >= n else 2  # a weight's gradient
