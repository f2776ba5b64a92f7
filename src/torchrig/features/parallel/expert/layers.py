"""Finds a model's experts, and leaves each rank with its own.

A layer's experts come in one of two forms. A list is an nn.ModuleList, whose members its parent
calls in turn. A stack is one module whose weights all have the experts along their first dimension,
and which is called with the tokens and the router's choices.

In this file, `layer` is the module name of one such list or stack. A row is one token for one of
its chosen experts.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchrig.core.errors import RigError, nearest
from torchrig.features.parallel.expert.dispatch import Dispatch
from torchrig.features.parallel.graph import CannotSplit
from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.models.workload import Workload


def find_experts(work: Workload, pattern: str | None, ranks: int) -> list[str]:
    """Return the name of each layer's list or stack of experts.

    Without a `pattern`, those are the modules called `experts`.
    """
    modules = dict(work.module.named_modules())
    if pattern:
        matches = [name for name in modules if name and fnmatchcase(name, pattern)]
        if not matches:
            raise RigError(f"experts: {pattern!r} matches no module. {nearest(pattern, modules)}")
    else:
        matches = [name for name in modules if name.rpartition(".")[2] == "experts"]
        if not matches:
            raise CannotSplit("it has no module called `experts`. Name them with `experts`")

    inside_a_match = tuple(f"{name}." for name in matches)
    outermost = [name for name in matches if not name.startswith(inside_a_match)]
    layers = list(dict.fromkeys(_find_list_or_stack(name, modules) for name in outermost))

    for layer in layers:
        count = count_of(modules[layer])
        if count % ranks:
            raise RigError(f"{layer}: {count} experts do not divide by {ranks} ranks.")
    return layers


def count_of(experts: nn.Module) -> int:
    """Return the number of experts in a list or a stack."""
    if isinstance(experts, nn.ModuleList):
        return len(experts)
    return len(next(experts.parameters()))


def weights_of(root: nn.Module, layers: list[str]) -> list[str]:
    """Return the full names of the experts' weights."""
    names: list[str] = []
    for layer in layers:
        names += [name for name, _ in root.get_submodule(layer).named_parameters(prefix=layer)]
    return names


def _find_list_or_stack(name: str, modules: dict[str, nn.Module]) -> str:
    """Return the name of the list or stack that is module `name`, its child, or its parent."""
    module = modules[name]
    if _is_list_or_stack(module):
        return name
    for child_name, child in module.named_children():
        if _is_list_or_stack(child):
            return f"{name}.{child_name}"
    parent = name.rpartition(".")[0]
    if isinstance(modules[parent], nn.ModuleList):
        return parent
    raise CannotSplit(
        f"{name} is neither an nn.ModuleList of experts, nor a module whose weights all have the "
        "experts along their first dimension"
    )


def _is_list_or_stack(module: nn.Module) -> bool:
    """A stack is known by weights that share their first size, of which at least one is 3-D."""
    if isinstance(module, nn.ModuleList):
        return True
    weights = list(module.parameters())
    first_sizes = {weight.shape[:1] for weight in weights}
    return len(first_sizes) == 1 and any(weight.ndim == 3 for weight in weights)


def require_known_calls(work: Workload, layers: list[str]) -> None:
    """Run the unsplit model, and refuse experts that it calls in a way that cannot be sent."""
    called_layers: set[str] = set()

    def check_listed_expert(layer: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        called_layers.add(layer)
        if len(args) != 1 or kwargs:
            raise CannotSplit(f"an expert in {layer} takes more than its tokens")

    def check_stack(layer: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        called_layers.add(layer)
        _parse_routing(layer, args, kwargs)  # raises CannotSplit for any other arguments

    with ExitStack() as hooks, torch.no_grad():
        for layer in layers:
            experts = work.module.get_submodule(layer)
            is_list = isinstance(experts, nn.ModuleList)
            check = partial(check_listed_expert if is_list else check_stack, layer)
            for module in experts.children() if is_list else [experts]:
                hooks.enter_context(module.register_forward_pre_hook(check, with_kwargs=True))
        work.few_samples().forward()

    for layer in layers:
        if layer not in called_layers:
            raise CannotSplit(f"{layer} is never called. Its weights must not be read directly")


class _Routing(NamedTuple):
    """The tensors that a stack of experts is called with."""

    tokens: Tensor  # (..., width)
    choices: Tensor  # (...) or (..., top k), the chosen experts' indices
    weights: Tensor | None  # of the choices, with their shape


def _parse_routing(layer: str, args: Any, kwargs: Any) -> _Routing:
    """Tell a stack's arguments apart by their dtypes and order, or raise CannotSplit."""
    tensors = named_tensors((args, kwargs)).values()
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    integers = [tensor for tensor in tensors if not tensor.is_floating_point()]

    if len(integers) == 1 and len(floats) in (1, 2):
        tokens = floats[0]
        choices = integers[0]
        weights = floats[1] if len(floats) == 2 else None
        choices_fit = tokens.shape[:-1] in (choices.shape, choices.shape[:-1])
        weights_fit = weights is None or weights.shape == choices.shape
        if choices_fit and weights_fit and choices.dtype != torch.bool:
            return _Routing(tokens, choices, weights)

    raise CannotSplit(
        f"{layer} is not called with its tokens, the experts chosen for each, and maybe their "
        "weights"
    )


def keep_own_experts(root: nn.Module, layers: list[str], dispatch: Dispatch) -> None:
    """Drop the other ranks' experts from `root`, and send its tokens through `dispatch`."""
    for layer in layers:
        experts = root.get_submodule(layer)
        if isinstance(experts, nn.ModuleList):
            parent = root.get_submodule(layer.rpartition(".")[0])
            parent.forward = _ListedExperts(layer, experts, parent.forward, dispatch)
        else:
            experts.forward = _StackedExperts(layer, experts, dispatch)


def own_part(
    root: nn.Module, layers: list[str], whole: dict[str, Tensor], rank: int, ranks: int
) -> dict[str, Tensor]:
    """Cut the unsplit model's tensors down to what a rank's split model `root` holds.

    `whole` has a tensor, such as a gradient, under the name of each weight.
    """
    local_weights = dict(root.named_parameters())
    expert_weights = set(weights_of(root, layers))
    local_tensors = {}
    for name, tensor in whole.items():
        if name not in local_weights:
            continue  # a listed expert of another rank
        is_stacked = name in expert_weights and len(tensor) != len(local_weights[name])
        local_tensors[name] = tensor.chunk(ranks)[rank] if is_stacked else tensor
    return local_tensors


class _StackedExperts:
    """Takes the place of a stack's forward, which then runs on the rows that arrive."""

    def __init__(self, layer: str, experts: nn.Module, dispatch: Dispatch) -> None:
        self.layer = layer
        self.dispatch = dispatch
        self.forward = experts.forward
        self.expert_count = count_of(experts)

        for module in experts.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                shard = weight.detach().chunk(dispatch.ranks)[dispatch.rank].clone()
                setattr(module, name, nn.Parameter(shard, weight.requires_grad))
            # The module's code may loop over an attribute such as `num_experts`.
            for name, value in list(vars(module).items()):
                if type(value) is int and value == self.expert_count and name.endswith("experts"):
                    setattr(module, name, value // dispatch.ranks)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        tokens, choices, weights = _parse_routing(self.layer, args, kwargs)
        rows = tokens.flatten(0, -2)
        choices_per_token = choices.numel() // len(rows)
        rows = rows.repeat_interleave(choices_per_token, dim=0)

        def run_experts(arrived: Tensor, local_choices: Tensor, _: list[int]) -> Tensor:
            """Call the stack as the model did, with each row as a token that has one choice."""
            row_count = len(arrived)
            if row_count == 0:
                # With a dummy row, backward still reaches this rank's weights and collectives.
                arrived = torch.cat([arrived, arrived.new_zeros(1, arrived.shape[1])])
                local_choices = local_choices.new_zeros(1)

            def substitute(_: str, argument: Tensor) -> Tensor:
                shape = (len(arrived),) + (1,) * (argument.ndim - 1)
                if argument is tokens:
                    return arrived.view(*shape[:-1], -1)
                if argument is choices:
                    return local_choices.view(shape).to(argument)
                return argument.new_ones(shape)  # the sending rank applies the router's weights

            local_args, local_kwargs = map_tensors(substitute, (args, kwargs))
            return self.forward(*local_args, **local_kwargs).flatten(1)[:row_count]

        called = torch.ones(self.expert_count, dtype=torch.int64, device=rows.device)
        results = self.dispatch(self.layer, rows, choices.flatten().long(), called, run_experts)
        results = results.view(*choices.shape, -1)
        if weights is None:
            return results

        weighted = (results * weights[..., None]).to(results.dtype)
        has_top_k_dim = choices.ndim == tokens.ndim
        return weighted.sum(-2) if has_top_k_dim else weighted


class _ListedExperts:
    """Takes the place of the forward that loops over a list of experts, and runs it twice.

    The first run only collects each expert's tokens, so that all of them go in one all-to-all and
    the ranks work at the same time. The second run gets the results.
    """

    def __init__(
        self, layer: str, experts: nn.ModuleList, forward: Callable[..., Any], dispatch: Dispatch
    ) -> None:
        self.layer = layer
        self.dispatch = dispatch
        self.forward = forward
        self.expert_count = len(experts)

        per_rank = self.expert_count // dispatch.ranks
        local_indices = range(per_rank * dispatch.rank, per_rank * (dispatch.rank + 1))
        self.local_forwards = [experts[index].forward for index in local_indices]
        for index in range(self.expert_count):
            if index not in local_indices:
                experts[index] = nn.Module()
            experts[index].forward = partial(self._stand_in_for_expert, index)

        self._calls: list[tuple[int, Tensor]] = []  # each expert and its tokens, in the first run
        self._results: Iterator[Tensor] | None = None  # of those calls, during the second run
        self._empty_result: Tensor | None = None  # no rows, with a result's width and dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._calls = []
        self.forward(*args, **kwargs)
        self._results = iter(self._dispatch_calls())
        try:
            return self.forward(*args, **kwargs)
        finally:
            self._results = None

    def _dispatch_calls(self) -> tuple[Tensor, ...]:
        """Send the tokens of the first run to their experts, and return each call's result."""
        rows_by_call = [tokens.reshape(-1, tokens.shape[-1]) for _, tokens in self._calls]
        expert_by_call = torch.tensor([index for index, _ in self._calls])
        self._calls = []

        sizes = [len(rows) for rows in rows_by_call]
        rows = torch.cat(rows_by_call)
        choices = expert_by_call.repeat_interleave(torch.tensor(sizes)).to(rows.device)
        called = torch.bincount(expert_by_call, minlength=self.expert_count).clamp(max=1)
        results = self.dispatch(
            self.layer, rows, choices, called.to(rows.device), self._run_experts
        )
        return results.split(sizes)

    def _stand_in_for_expert(self, index: int, tokens: Tensor) -> Tensor:
        """Note the tokens and return zeros in the first run. Return the result in the second."""
        if self._results is not None:
            result = next(self._results)
            return result.view(*tokens.shape[:-1], result.shape[-1]).clone()

        self._calls.append((index, tokens))
        if self._empty_result is None:
            with torch.no_grad():
                one_row = tokens.new_zeros(1, tokens.shape[-1])
                self._empty_result = self.local_forwards[0](one_row)[:0]
        return self._empty_result.new_zeros(*tokens.shape[:-1], self._empty_result.shape[-1])

    def _run_experts(self, arrived: Tensor, choices: Tensor, used: list[int]) -> Tensor:
        """Run only the `used` experts, so that the others get no gradient, as when unsplit."""
        assert self._empty_result is not None
        if not used:
            # No rows arrived. The empty result must still be computed from `arrived`, because its
            # backward is an all-to-all that the other ranks wait for.
            return arrived[:, :1].to(self._empty_result) + self._empty_result

        order = choices.argsort(stable=True)
        loads = torch.bincount(choices, minlength=len(self.local_forwards)).tolist()
        rows_by_expert = arrived[order].split(loads)
        results = torch.cat([self.local_forwards[index](rows_by_expert[index]) for index in used])
        return results[order.argsort()]
