"""Models tensor parallelism: which storages of a trace are split, and where ranks all-reduce.

As in Megatron, a `column` layer splits its outputs over the ranks. A `row` layer splits its inputs,
so each rank gets a partial result, and an all-reduce sums them. In backward the two swap roles.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import nn

from torchrig.features.forecast.fake_trace import FakeTrace, TracedOperator

VOCABULARY = "vocabulary"  # the style of an embedding that is split by its rows

# The axes of `batch` matmuls of (m, k) by (k, n), in the order in which their sizes are listed.
BATCH_AXIS, M_AXIS, N_AXIS, K_AXIS = range(4)
NOT_SPLIT = -1


@dataclass(frozen=True)
class TensorParallelSplit:
    """How tensor parallelism divides one trace, whatever the number of ranks."""

    is_split: np.ndarray  # for each storage
    all_reduced_bytes: np.ndarray  # for each operator, the bytes of its result that the ranks sum
    axes: np.ndarray  # for each operator, the axis that is split, or NOT_SPLIT


def styles_by_weight(
    module: nn.Module, plan: Mapping[str, str], *, splits_vocabulary: bool
) -> dict[str, str]:
    """Map the name of each weight that is split to its style, given a `plan` of linear layers.

    With `splits_vocabulary`, the token embedding and the head are split too, as Megatron's are.
    """
    styles = {}
    for name, style in plan.items():
        styles[f"{name}.weight"] = style
        if style == "column":
            styles[f"{name}.bias"] = style

    layers = dict(module.named_modules())
    table_rows = {
        name: layer.num_embeddings
        for name, layer in layers.items()
        if isinstance(layer, nn.Embedding)
    }
    if not (splits_vocabulary and table_rows):
        return styles

    # The token embedding is the largest table. But of exactly two tables it is the first, since the
    # second is for positions, and a model may have more positions than kinds of token.
    if len(table_rows) == 2:
        embedding = next(iter(table_rows))
    else:
        embedding = max(table_rows, key=lambda name: table_rows[name])
    for name, layer in layers.items():
        is_head = isinstance(layer, nn.Linear) and layer.out_features == table_rows[embedding]
        if is_head:
            styles.setdefault(f"{name}.weight", "column")
    styles[f"{embedding}.weight"] = VOCABULARY
    return styles


def propagate_split(trace: FakeTrace, styles: Mapping[str, str]) -> TensorParallelSplit:
    """Propagate the weights' sharding through the trace.

    A result of a shard is a shard, until a matmul reduces over the split dimension.
    """
    style_by_storage = {
        index: styles[str(storage.weight)]
        for index, storage in enumerate(trace.storages)
        if storage.weight in styles
    }
    is_split = np.zeros(len(trace.storages), bool)
    is_split[list(style_by_storage)] = True
    all_reduced_bytes = np.zeros(len(trace.operators), int)
    axes = np.full(len(trace.operators), NOT_SPLIT)
    inputs_with_reduced_gradient = set()

    for index, operator in enumerate(trace.operators):
        origin = trace.operators[operator.origin]
        # An embedding's backward does not read the table, but its result is split like the table.
        sources = origin.inputs if operator.name == "embedding_dense_backward" else operator.inputs
        if not is_split[sources].any():
            continue

        weights = [storage for storage in operator.inputs if storage in style_by_storage]
        style = style_by_storage[weights[0]] if weights else None
        is_partial = _has_partial_result(operator, style, is_backward=index >= trace.backward_from)
        axes[index] = _split_axis(operator, is_partial=is_partial, has_weight=bool(weights))
        if not is_partial:
            is_split[[write.storage for write in operator.writes]] = True
            continue

        if operator is not origin:  # in backward
            # Query, key and value share an input. Its three gradients are added on the rank, and so
            # need only one all-reduce.
            layer_inputs = frozenset(
                storage for storage in origin.inputs if trace.storages[storage].weight is None
            )
            if layer_inputs in inputs_with_reduced_gradient:
                continue
            inputs_with_reduced_gradient.add(layer_inputs)
        all_reduced_bytes[index] = operator.writes[0].bytes
    return TensorParallelSplit(is_split, all_reduced_bytes, axes)


def _has_partial_result(operator: TracedOperator, style: str | None, *, is_backward: bool) -> bool:
    """Whether the ranks must sum the result of an operator whose weight has this `style`."""
    if style is None:
        return False
    if not operator.gemms:
        return operator.name == "embedding"  # each rank finds only the tokens in its own rows
    if is_backward:
        return style != "row"  # a column layer, or a head that is tied to the split embedding
    return style == "row"


def _split_axis(operator: TracedOperator, *, is_partial: bool, has_weight: bool) -> int:
    """Return the axis along which the ranks divide the work of an operator that reads a shard."""
    if not operator.gemms:
        return BATCH_AXIS
    if has_weight:
        return K_AXIS if is_partial else N_AXIS
    batch, m, n, _ = operator.gemms[0]
    if batch > 1:
        return BATCH_AXIS  # attention's heads
    return M_AXIS if m >= n else N_AXIS  # a weight's gradient
