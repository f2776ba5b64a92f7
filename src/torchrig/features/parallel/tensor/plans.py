"""Resolves a tensor-parallel plan: which linear layers are split, by column or by row.

The style "column" splits a layer's output features over the ranks, and "row" its input features.
A plan's keys may be patterns. To resolve a plan is to expand them to the names of layers.
"""

import fnmatch
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import nn

from torchrig.core.errors import RigError, nearest
from torchrig.features.parallel.graph import CannotSplit, Graph
from torchrig.models.architectures import TransformerBlock
from torchrig.models.workload import Workload, wildcard_indices

Plan = Mapping[str, str]  # module name to "column" or "row"
BLOCK_PLAN = {
    "attention.qkv": "column",
    "attention.out": "row",
    "mlp.up": "column",
    "mlp.down": "row",
}
BLOCK_PARTS = {
    "mlp": {"up": "column", "down": "row"},
    "attention": {"qkv": "column", "out": "row"},
}
# For models with no `tp_plan`: GPT-2 and nanoGPT, timm's transformers, and the forks of nanoGPT
# that have a layer each for queries, keys and values.
_USUAL_PLANS = (
    {"*attn.c_attn": "column", "*mlp.c_fc": "column", "*attn.c_proj": "row", "*mlp.c_proj": "row"},
    {"*attn.qkv": "column", "*mlp.fc1": "column", "*attn.proj": "row", "*mlp.fc2": "row"},
    {"*attn.c_[qkv]": "column", "*mlp.c_fc": "column", "*attn.c_proj": "row", "*mlp.c_proj": "row"},
)
_HEAD_COUNT = re.compile(r"(n_?|num_)?(local_)?(kv_|key_value_|attention_|q_|query_)?heads?")
_HEAD_WIDTHS = ("head_dim", "head_width", "head_size", "attention_head_size", "d_head")


def own_plan(module: nn.Module) -> dict[str, str]:
    """The column and row entries of the `tp_plan` of this model, or of a model that it wraps."""
    for prefix, inner in module.named_modules():
        # `hasattr(inner, ...)` would not do: peft's wrappers pass it on to the model inside.
        if hasattr(type(inner), "tp_plan") or "tp_plan" in vars(inner):
            return _read_tp_plan(inner, prefix)
    return {}


def _read_tp_plan(module: nn.Module, prefix: str) -> dict[str, str]:
    names = [name for name, _ in module.named_modules()]
    plan = {}
    for pattern, style in dict(getattr(module, "tp_plan", None) or {}).items():
        is_linear_style = style in ("column", "row", "colwise", "rowwise")
        if is_linear_style and any(fnmatch.fnmatchcase(name, pattern) for name in names):
            plan[f"{prefix}.{pattern}".lstrip(".")] = style
    return plan


def given_or_own(work: Workload, plan: Plan | None) -> Plan:
    """The user's plan, or else the model's own, or else a usual one that fits its names."""
    if plan:
        return plan
    if isinstance(work.module, TransformerBlock):
        return BLOCK_PLAN
    models_plan = own_plan(work.module)
    if models_plan:
        return models_plan

    names = [name for name, _ in work.module.named_modules()]
    for usual_plan in _USUAL_PLANS:
        if all(fnmatch.filter(names, pattern) for pattern in usual_plan):
            return usual_plan
    raise CannotSplit("no `plan` says which of its linear layers to split")


def shrink_plan(work: Workload, layers: Plan) -> Plan:
    """Carry a resolved plan over to the model that is checked, which may have fewer layers."""
    if work.smaller is None:
        return layers
    styles = {wildcard_indices(name): style for name, style in layers.items()}
    names = [name for name, _ in work.smaller.module.named_modules()]
    return {
        name: styles[wildcard_indices(name)] for name in names if wildcard_indices(name) in styles
    }


def resolve_with_smaller(work: Workload, plan: Plan | None, ranks: int) -> tuple[Plan, Plan]:
    """Resolve the user's plan or the model's own, for `work` and for the model that is checked."""
    layers = resolve(given_or_own(work, plan), work.module, ranks)
    checked_layers = shrink_plan(work, layers)
    resolve(checked_layers, work.checked.module, ranks)  # refuses sizes that do not divide
    return layers, checked_layers


def is_conv1d(layer: nn.Module) -> bool:
    """Whether this is transformers' linear layer for GPT-2, whose weight is transposed."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def features(layer: Any, style: str) -> int:
    """The size of the dimension that `style` splits."""
    outputs, inputs = layer.weight.shape[::-1] if is_conv1d(layer) else layer.weight.shape
    return int(outputs if style == "column" else inputs)


def resolve(plan: Plan, module: nn.Module, ranks: int) -> dict[str, str]:
    """Expand a plan's patterns to the names of layers, and refuse a layer that cannot be split.

    DTensor would only warn of a pattern that matches nothing, and then shard nothing.
    """
    modules = dict(module.named_modules())
    uses_by_weight = Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))

    layers = {}
    for pattern, style_word in plan.items():
        names = [name for name in modules if name and fnmatch.fnmatchcase(name, pattern)]
        if not names:
            raise RigError(f"plan: {pattern!r} matches no module. {nearest(pattern, modules)}")
        style = _parse_style(pattern, style_word)

        for name in names:
            parent = modules[name.rpartition(".")[0]]
            for linear_name in _linear_layers(name, modules[name], style):
                layer = modules[linear_name]
                _require_plain_linear(linear_name, layer, uses_by_weight)
                _require_equal_shares(name, features(layer, style), parent, ranks)
                layers[linear_name] = style
    return layers


def _parse_style(pattern: str, word: str) -> str:
    if word.lower().startswith("col"):
        return "column"
    if word.lower().startswith("row"):
        return "row"
    raise RigError(f"plan: {pattern!r} is `column` or `row`, not {word!r}.")


def _require_plain_linear(name: str, layer: nn.Module, uses_by_weight: Counter[int]) -> None:
    if type(layer) is not nn.Linear and not is_conv1d(layer):
        raise CannotSplit(f"{name} is a {type(layer).__name__}, and only nn.Linear can be split")
    if uses_by_weight[id(layer.weight)] > 1:
        raise CannotSplit(f"{name} shares its weight with another module")


def head_counts(module: nn.Module) -> dict[str, int]:
    """The attributes in which `module` keeps its numbers of heads."""
    return {
        name: value
        for name, value in vars(module).items()
        if type(value) is int and _HEAD_COUNT.fullmatch(name)
    }


def replicated_inside(work: Workload, plan: Plan) -> list[str]:
    """The replicated weights that act on a shard, as Qwen3's `q_norm` does on a rank's heads.

    Each rank then has only a part of their gradient.
    """
    if work.smaller:  # a large model has no weights to run with, so its smaller one is traced
        in_checked_model = replicated_inside(work.smaller, shrink_plan(work, plan))
        kinds = {wildcard_indices(name) for name in in_checked_model}
        names = [name for name, _ in work.module.named_parameters()]
        return sorted(name for name in names if wildcard_indices(name) in kinds)

    weights = _weights_on_shards(Graph(work.few_samples()), plan)
    return sorted(name for name in weights if work.module.get_parameter(name).requires_grad)


def _weights_on_shards(graph: Graph, plan: Plan) -> set[str]:
    """Follow each column layer's output up to a row layer, and collect the weights that it meets.

    Raises CannotSplit if such an output reaches the loss.
    """
    planned_layer_at = {}  # by the index of each operator that runs inside a planned layer
    for call in graph.calls:
        if call.name in plan:
            planned_layer_at.update(dict.fromkeys(range(call.start, call.end), call.name))
    depends_on_data = graph.downstream_of(graph.inputs)

    # For each operator that works on a shard, the column layer that made the shard.
    column_layer_of: dict[int, str] = {}
    # For each operator that reads no data, such as `1 + weight`, the weights in its result.
    weights_behind: dict[int, set[str]] = {}
    on_shards: set[str] = set()
    for index, operator in enumerate(graph.operators):
        sources = []
        weights = set()
        for tensor in operator.reads:
            sources += graph.sources(tensor, index)
            if tensor in graph.parameters:
                weights.add(graph.parameters[tensor])
        for source in sources:
            weights |= weights_behind.get(source, set())
        if not depends_on_data[index]:
            weights_behind[index] = weights

        sharded_sources = [source for source in sources if source in column_layer_of]
        if index in planned_layer_at:
            if plan[planned_layer_at[index]] == "column":
                column_layer_of[index] = planned_layer_at[index]
        elif sharded_sources:
            column_layer_of[index] = column_layer_of[sharded_sources[0]]
            on_shards |= weights

    for source in graph.sources(graph.loss, len(graph.operators)):
        if source in column_layer_of:
            layer = column_layer_of[source]
            raise CannotSplit(f"{layer} is split by column, and no row layer follows it")
    return on_shards


def _linear_layers(name: str, layer: nn.Module, style: str) -> list[str]:
    """The linear layers to split for one entry of a plan.

    A LoRA layer splits its base, and the one factor that has the same split dimension.
    """
    if not (hasattr(layer, "base_layer") and hasattr(layer, "lora_A")):
        return [name]
    factor = "lora_B" if style == "column" else "lora_A"
    adapters = getattr(layer, factor)
    return [f"{name}.base_layer", *(f"{name}.{factor}.{adapter}" for adapter in adapters)]


def _require_equal_shares(name: str, features: int, parent: nn.Module, ranks: int) -> None:
    """Raise unless the layer's features, and the heads of its `parent`, divide by `ranks`."""
    counts = list(head_counts(parent).values())
    for attribute in _HEAD_WIDTHS:  # a module may keep the width of a head, and not their number
        head_width = getattr(parent, attribute, None)
        if isinstance(head_width, int) and features % head_width == 0:
            counts.append(features // head_width)

    for heads in counts:
        if heads % ranks:
            raise RigError(f"{name}: {heads} heads do not divide by {ranks} ranks.")
    if features % ranks:
        raise RigError(f"{name}: {features} features do not divide by {ranks} ranks.")
