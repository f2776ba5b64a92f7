"""Resolves a tensor-parallel plan: which linear layers are split, by column or by row."""

import fnmatch
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import nn

from torchrig.core.errors import RigError, nearest
from torchrig.features.parallel.graph import CannotSplit, Graph
from torchrig.models.architectures import TransformerBlock
from torchrig.models.workload import Workload, in_any_layer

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
# For models with no `tp_plan`: GPT-2 and its copies, and timm's transformers.
_USUAL_PLANS = (
    {"*attn.c_attn": "column", "*mlp.c_fc": "column", "*attn.c_proj": "row", "*mlp.c_proj": "row"},
    {"*attn.qkv": "column", "*mlp.fc1": "column", "*attn.proj": "row", "*mlp.fc2": "row"},
)
_HEAD_COUNT = re.compile(r"(n_?|num_)?(local_)?(kv_|key_value_|attention_|q_|query_)?heads?")
_HEAD_WIDTHS = ("head_dim", "head_width", "head_size", "attention_head_size", "d_head")


def own_plan(module: nn.Module) -> dict[str, str]:
    """The column and row entries of the model's `tp_plan`, or of the model that it wraps."""
    for prefix, inner in module.named_modules():
        # Not getattr, which peft's wrappers pass on to the model inside.
        if hasattr(type(inner), "tp_plan") or "tp_plan" in vars(inner):
            entries = dict(getattr(inner, "tp_plan", None) or {})
            names = [name for name, _ in inner.named_modules()]
            return {
                f"{prefix}.{pattern}".lstrip("."): style
                for pattern, style in entries.items()
                if style in ("column", "row", "colwise", "rowwise")
                if any(fnmatch.fnmatchcase(name, pattern) for name in names)
            }
    return {}


def given_or_own(work: Workload, plan: Plan | None) -> Plan:
    if isinstance(work.module, TransformerBlock):
        return plan or BLOCK_PLAN
    names = [name for name, _ in work.module.named_modules()]
    usual = (each for each in _USUAL_PLANS if all(fnmatch.filter(names, key) for key in each))
    if found := plan or own_plan(work.module) or next(usual, None):
        return found
    raise CannotSplit("no `plan` says which of its linear layers to split")


def in_smaller(work: Workload, layers: Plan) -> Plan:
    """A resolved plan, for the model that is checked."""
    if work.smaller is None:
        return layers
    styles = {in_any_layer(name): style for name, style in layers.items()}
    names = [name for name, _ in work.smaller.module.named_modules()]
    return {name: styles[in_any_layer(name)] for name in names if in_any_layer(name) in styles}


def resolve_with_smaller(work: Workload, plan: Plan | None, ranks: int) -> tuple[Plan, Plan]:
    """Resolve the user's plan or the model's own, for `work` and for the model that is checked."""
    layers = resolve(given_or_own(work, plan), work.module, ranks)
    checked_layers = in_smaller(work, layers)
    resolve(checked_layers, work.checked.module, ranks)  # refuses sizes that do not divide
    return layers, checked_layers


def is_conv1d(layer: nn.Module) -> bool:
    """transformers' linear layer for GPT-2, whose weight is transposed."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def features(layer: Any, style: str) -> int:
    """The size of the dimension that `style` splits."""
    outputs, inputs = layer.weight.shape[::-1] if is_conv1d(layer) else layer.weight.shape
    return int(outputs if style == "column" else inputs)


def resolve(plan: Plan, module: nn.Module, ranks: int) -> dict[str, str]:
    """Expand the patterns. DTensor only warns of one that matches nothing, and shards nothing."""
    modules, layers = dict(module.named_modules()), dict[str, str]()
    owners = Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
    for pattern, given in plan.items():
        if not (names := [name for name in modules if name and fnmatch.fnmatchcase(name, pattern)]):
            raise RigError(f"plan: {pattern!r} matches no module. {nearest(pattern, modules)}")
        if not given.lower().startswith(("col", "row")):
            raise RigError(f"plan: {pattern!r} is `column` or `row`, not {given!r}.")
        style = "column" if given.lower().startswith("col") else "row"
        for name in names:
            for inner in _linear_layers(name, modules[name], style):
                layer = modules[inner]
                if type(layer) is not nn.Linear and not is_conv1d(layer):
                    kind = type(layer).__name__
                    raise CannotSplit(f"{inner} is a {kind}, and only nn.Linear can be split")
                if owners[id(layer.weight)] > 1:
                    raise CannotSplit(f"{inner} shares its weight with another module")
                parent = modules[name.rpartition(".")[0]]
                _require_equal_shares(name, features(layer, style), parent, ranks)
                layers[inner] = style
    return layers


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
    if work.smaller:
        kinds = set(map(in_any_layer, replicated_inside(work.smaller, in_smaller(work, plan))))
        return sorted(n for n, _ in work.module.named_parameters() if in_any_layer(n) in kinds)
    graph = Graph(work.few_samples())
    planned = {i: c.name for c in graph.calls if c.name in plan for i in range(c.start, c.end)}
    from_data = graph.downstream_of(graph.inputs)
    split_by: list[str | None] = []  # for each operator, the column layer whose shard it works on
    weights: list[set[str]] = []  # for each one that reads no data, the weights behind its result
    inside: set[str] = set()
    for index, operator in enumerate(graph.operators):
        sources = [s for tensor in operator.reads for s in graph.sources(tensor, index)]
        behind = {graph.parameters[t] for t in operator.reads if t in graph.parameters}
        behind = behind.union(*(weights[source] for source in sources))
        weights.append(set() if from_data[index] else behind)
        if index in planned:
            split_by.append(planned[index] if plan[planned[index]] == "column" else None)
            continue
        split_by.append(next(filter(None, (split_by[source] for source in sources)), None))
        if split_by[index]:
            inside |= behind
    for source in graph.sources(graph.loss, len(graph.operators)):
        if split_by[source]:
            raise CannotSplit(f"{split_by[source]} is split by column, and no row layer follows it")
    return sorted(name for name in inside if work.module.get_parameter(name).requires_grad)


def _linear_layers(name: str, layer: nn.Module, style: str) -> list[str]:
    """A LoRA layer splits its base, and the one factor that has the same split dimension."""
    if not (hasattr(layer, "base_layer") and hasattr(layer, "lora_A")):
        return [name]
    factor = "lora_B" if style == "column" else "lora_A"
    adapters = getattr(layer, factor)
    return [f"{name}.base_layer", *(f"{name}.{factor}.{adapter}" for adapter in adapters)]


def _require_equal_shares(name: str, features: int, parent: nn.Module, ranks: int) -> None:
    counts = list(head_counts(parent).values())
    widths = [getattr(parent, key, None) for key in _HEAD_WIDTHS]
    counts += [features // w for w in widths if isinstance(w, int) and features % w == 0]
    for heads in counts:
        if heads % ranks:
            raise RigError(f"{name}: {heads} heads do not divide by {ranks} ranks.")
    if features % ranks:
        raise RigError(f"{name}: {features} features do not divide by {ranks} ranks.")
