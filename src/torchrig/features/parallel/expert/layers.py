"""Finds a model's experts, and leaves each rank with its own.

They are either a list of modules, which their parent calls in turn, or one module whose weights
are stacked, which is given the tokens and the router's choices.
"""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.core.errors import RigError, nearest
from torchrig.features.parallel.expert.dispatch import Dispatch
from torchrig.features.parallel.graph import CannotSplit
from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.models.workload import Workload

_NOT_ROUTED = "is not called with its tokens, the experts chosen for each, and maybe their weights"


def find_experts(work: Workload, pattern: str | None, ranks: int) -> list[str]:
    """The name of each layer's list or stack of experts. By default those are called `experts`."""
    modules = dict(work.module.named_modules())
    if pattern:
        matches = [name for name in modules if name and fnmatchcase(name, pattern)]
        if not matches:
            raise RigError(f"experts: {pattern!r} matches no module. {nearest(pattern, modules)}")
    else:
        matches = [name for name in modules if name.rpartition(".")[2] == "experts"]
        if not matches:
            raise CannotSplit("it has no module called `experts`. Name them with `experts`")
    outermost = [name for name in matches if not any(name.startswith(f"{m}.") for m in matches)]
    layers = list(dict.fromkeys(_layer_of(name, modules) for name in outermost))
    for name in layers:
        if count_of(modules[name]) % ranks:
            count = count_of(modules[name])
            raise RigError(f"{name}: {count} experts do not divide by {ranks} ranks.")
    return layers


def count_of(experts: nn.Module) -> int:
    return len(experts) if isinstance(experts, nn.ModuleList) else len(next(experts.parameters()))


def weights_of(root: nn.Module, layers: list[str]) -> list[str]:
    return [name for at in layers for name, _ in root.get_submodule(at).named_parameters(at)]


def _is_stack(module: nn.Module) -> bool:
    weights = list(module.parameters())
    return any(w.ndim == 3 for w in weights) and len({w.shape[:1] for w in weights}) == 1


def _layer_of(name: str, modules: dict[str, nn.Module]) -> str:
    """A pattern may name the list or stack itself, its members, or the module that holds it."""
    module, parent = modules[name], name.rpartition(".")[0]
    if isinstance(module, nn.ModuleList) or _is_stack(module):
        return name
    for child_name, child in module.named_children():
        if isinstance(child, nn.ModuleList) or _is_stack(child):
            return f"{name}.{child_name}"
    if isinstance(modules[parent], nn.ModuleList):
        return parent
    raise CannotSplit(
        f"{name} is neither an nn.ModuleList of experts, nor a module whose weights all have the "
        "experts along their first dimension"
    )


def require_known_calls(work: Workload, layers: list[str]) -> None:
    """Run the unsplit model, and refuse experts that it calls in a way that cannot be sent."""
    seen: set[str] = set()

    def note(layer: str, is_list: bool, _: nn.Module, args: Any, kwargs: Any) -> None:
        seen.add(layer)
        tensors = list(named_tensors((args, kwargs)).values())
        if is_list and (len(args), len(kwargs)) != (1, 0):
            raise CannotSplit(f"an expert in {layer} takes more than its tokens")
        if not is_list and not _are_routed(tensors):
            raise CannotSplit(f"{layer} {_NOT_ROUTED}")

    hooks = []
    for layer in layers:
        experts = work.module.get_submodule(layer)
        is_list = isinstance(experts, nn.ModuleList)
        for part in experts.children() if is_list else [experts]:
            hook = partial(note, layer, is_list)
            hooks.append(part.register_forward_pre_hook(hook, with_kwargs=True))
    try:
        with torch.no_grad():
            work.few_samples().forward()
    finally:
        for handle in hooks:
            handle.remove()
    if unseen := [layer for layer in layers if layer not in seen]:
        raise CannotSplit(f"{unseen[0]} is never called. Its weights must not be read directly")


def _are_routed(tensors: list[Tensor]) -> bool:
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    if len(tensors) - len(floats) != 1 or len(floats) not in (1, 2):
        return False
    tokens, choices, weights = _routing(tensors)
    fits = tokens.shape[:-1] in (choices.shape, choices.shape[:-1])
    return (
        fits and choices.dtype != torch.bool and (weights is None or weights.shape == choices.shape)
    )


def _routing(tensors: list[Tensor]) -> tuple[Tensor, Tensor, Tensor | None]:
    tokens, *weights = [tensor for tensor in tensors if tensor.is_floating_point()]
    (choices,) = [tensor for tensor in tensors if not tensor.is_floating_point()]
    return tokens, choices, next(iter(weights), None)


def keep_own_experts(root: nn.Module, layers: list[str], dispatch: Dispatch) -> None:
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
    """Of the unsplit model's tensors by weight, those that a rank's split model `root` holds."""
    held, stacked = dict(root.named_parameters()), set(weights_of(root, layers))
    own = {name: tensor for name, tensor in whole.items() if name in held}
    for name in own.keys() & stacked:
        if len(own[name]) != len(held[name]):
            own[name] = own[name].chunk(ranks)[rank]
    return own


class _StackedExperts:
    """Takes the place of the module's forward, which then runs on the rows that arrive."""

    def __init__(self, layer: str, experts: nn.Module, dispatch: Dispatch) -> None:
        self.layer, self.dispatch, self.forward = layer, dispatch, experts.forward
        self.count, rank, ranks = count_of(experts), dispatch.rank, dispatch.ranks
        for part in experts.modules():
            for name, weight in list(part.named_parameters(recurse=False)):
                own = weight.detach().chunk(ranks)[rank].clone()
                setattr(part, name, nn.Parameter(own, weight.requires_grad))
            for name, value in list(vars(part).items()):
                if type(value) is int and value == self.count and name.endswith("experts"):
                    setattr(part, name, value // ranks)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if not _are_routed(tensors := list(named_tensors((args, kwargs)).values())):
            raise CannotSplit(f"{self.layer} {_NOT_ROUTED}")
        tokens, choices, weights = _routing(tensors)
        rows = tokens.flatten(0, -2)
        rows = rows.repeat_interleave(choices.numel() // len(rows), 0)

        def run(arrived: Tensor, own_choices: Tensor, _: list[int]) -> Tensor:
            count = len(arrived)
            if not count:  # one row keeps this rank's weights and collectives in backward
                arrived = torch.cat([arrived, arrived.new_zeros(1, arrived.shape[1])])
                own_choices = own_choices.new_zeros(1)

            def for_arrived(_: str, given: Tensor) -> Tensor:
                shape = (len(arrived), *[1] * (given.ndim - 1))
                if given is tokens:
                    return arrived.view(*shape[:-1], -1)
                return (
                    own_choices.view(shape).to(given) if given is choices else given.new_ones(shape)
                )

            own_args, own_kwargs = map_tensors(for_arrived, (args, kwargs))
            return self.forward(*own_args, **own_kwargs).flatten(1)[:count]

        called = torch.ones(self.count, dtype=torch.int64, device=rows.device)
        results = self.dispatch(self.layer, rows, choices.flatten().long(), called, run)
        results = results.view(*choices.shape, -1)
        if weights is None:
            return results
        weighted = (results * weights[..., None]).to(results.dtype)
        return weighted.sum(-2) if choices.ndim == tokens.ndim else weighted


class _ListedExperts:
    """Takes the place of the forward that loops over the experts, and runs it twice.

    The first run only collects each expert's tokens, so that all of them go in one all-to-all and
    the ranks work at the same time. The second run gets the results.
    """

    def __init__(
        self, layer: str, experts: nn.ModuleList, forward: Callable[..., Any], dispatch: Dispatch
    ) -> None:
        self.layer, self.dispatch, self.forward, self.count = layer, dispatch, forward, len(experts)
        held = self.count // dispatch.ranks
        own = range(held * dispatch.rank, held * (dispatch.rank + 1))
        self.own = [experts[index].forward for index in own]
        for index in range(self.count):
            if index not in own:
                experts[index] = nn.Module()
            experts[index].forward = partial(self._expert, index)
        self._calls: list[tuple[int, Tensor]] = []
        self._results: Iterator[Tensor] | None = None
        self._no_rows: Tensor | None = None  # has the width and the dtype of a result

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._calls, self._results = [], None
        self.forward(*args, **kwargs)
        calls, self._calls = self._calls, []
        parts = [tokens.reshape(-1, tokens.shape[-1]) for _, tokens in calls]
        sizes, device = [len(part) for part in parts], parts[0].device
        chosen = torch.tensor([index for index, _ in calls])
        choices = chosen.repeat_interleave(torch.tensor(sizes)).to(device)
        called = torch.bincount(chosen, minlength=self.count).clamp(max=1).to(device)
        results = self.dispatch(self.layer, torch.cat(parts), choices, called, self._run)
        self._results = iter(results.split(sizes))
        try:
            return self.forward(*args, **kwargs)
        finally:
            self._results = None

    def _expert(self, index: int, tokens: Tensor) -> Tensor:
        if self._results is not None:
            result = next(self._results)
            return result.view(*tokens.shape[:-1], result.shape[-1]).clone()
        self._calls.append((index, tokens))
        if self._no_rows is None:
            with torch.no_grad():
                self._no_rows = self.own[0](tokens.new_zeros(1, tokens.shape[-1]))[:0]
        return self._no_rows.new_zeros(*tokens.shape[:-1], self._no_rows.shape[-1])

    def _run(self, arrived: Tensor, choices: Tensor, used: list[int]) -> Tensor:
        """An expert that no rank called gets no gradient, as in the unsplit model."""
        assert self._no_rows is not None
        if not used:  # the result must still come from `arrived`, whose backward is a collective
            return arrived[:, :1].to(self._no_rows) + self._no_rows
        order = choices.argsort(stable=True)
        by_expert = arrived[order].split(torch.bincount(choices, minlength=len(self.own)).tolist())
        return torch.cat([self.own[index](by_expert[index]) for index in used])[order.argsort()]
