"""Cuts a single-device model into stages."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx, nn

from torchrig.errors import RigError, nearest
from torchrig.models.nested import map_tensors, named_tensors
from torchrig.models.workload import Workload
from torchrig.timing.engine import measure


class CannotSplit(Exception):
    """A fact about the model, which skips it. A mistake in the config is a RigError."""


class _Flat(nn.Module):
    """Gives any model the one signature that fx can always trace."""

    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.model, self.inputs = work.module, (work.args, work.kwargs)

    def forward(self, tensors: Any) -> Any:
        index = {path: i for i, path in enumerate(named_tensors(self.inputs))}
        args, kwargs = map_tensors(lambda path, _: tensors[index[path]], self.inputs)
        return self.model(*args, **kwargs)


class Stage(nn.Module):
    """Takes tensors and gives tensors. It shares its parameters with the whole model."""

    def __init__(self, graph: fx.GraphModule, first: bool) -> None:
        super().__init__()
        self.graph, self.first = graph, first

    def forward(self, *tensors: Tensor) -> Any:
        outputs = named_tensors(self.graph(tensors if self.first else tensors[0]))
        flat = tuple(tensor.contiguous() for tensor in outputs.values())
        return flat[0] if len(flat) == 1 else flat


class Splitter:
    """Finds the places where one tensor is all that the rest of the model needs."""

    def __init__(self, work: Workload) -> None:
        self.work = work
        try:
            self.traced = fx.symbolic_trace(_Flat(work))
        except Exception as error:
            raise CannotSplit(
                f"torch.fx cannot trace it ({str(error).splitlines()[0]:.160})"
            ) from None
        self.nodes = list(self.traced.graph.nodes)
        self._changed_later: set[fx.Node] = set()
        self.cuts: dict[str, int] = {}  # module name to the position of its last node
        self._find_cuts()

    def positions(self, names: Sequence[str]) -> list[int]:
        for name in names:
            if name not in self.cuts:
                known = name in dict(self.work.module.named_modules())
                why = "more than one tensor crosses there" if known else "it has no such module"
                hint = nearest(name, self.cuts)
                raise RigError(f"cuts: cannot cut {self.work.name} after {name!r}: {why}. {hint}")
        found = sorted({self.cuts[name] for name in names})
        if len(found) < len(names) or not all(map(_trains, self.stages(found))):
            raise RigError(
                f"cuts: {list(names)} leave a stage of {self.work.name} nothing to train."
            )
        return found

    def name_of(self, position: int) -> str:
        return next(name for name, at in self.cuts.items() if at == position)

    def stages(self, positions: Sequence[int]) -> list[Stage]:
        edges = [0, *positions, len(self.nodes) - 2]
        return [self._stage(start, end) for start, end in pairwise(edges)]

    def segment_times(self, chunk: Workload, budget_s: float) -> list[float]:
        """Forward and backward seconds between each two neighbouring cuts."""
        inputs, steps = tuple(chunk.tensors.values()), {}
        for index, stage in enumerate(self.stages(sorted(set(self.cuts.values())))):
            steps[index] = lambda stage=stage, inputs=inputs: _forward_and_backward(stage, inputs)
            outputs = named_tensors(stage(*inputs)).values()
            inputs = tuple(t.detach().requires_grad_(t.is_floating_point()) for t in outputs)
        timings = measure(steps, budget_s, device=inputs[0].device)
        self.work.module.zero_grad()
        return [timings[index].value for index in steps]

    def balanced(self, times: Sequence[float], count: int) -> list[int]:
        """The cuts that make the slowest of `count` stages as fast as it can be."""
        positions = sorted(set(self.cuts.values()))
        trains = [_trains(stage) for stage in self.stages(positions)]

        @cache
        def best(start: int, left: int) -> tuple[float, tuple[int, ...]]:
            if left == 1:
                return (sum(times[start:]) if any(trains[start:]) else math.inf), ()
            options = [
                (max(sum(times[start:end]), rest[0]), (positions[end - 1], *rest[1]))
                for end in range(start + 1, len(times))
                if any(trains[start:end]) and (rest := best(end, left - 1))
            ]
            return min(options, default=(math.inf, ()))

        slowest, chosen = best(0, count)
        if math.isinf(slowest):
            raise CannotSplit(f"it does not divide into {count} stages that each have weights")
        return list(chosen)

    def loss(self, outputs: Any, targets: Tensor | None) -> Tensor:
        """The workload's loss, from the last stage's flat outputs."""
        flat = iter(outputs if isinstance(outputs, tuple | list) else [outputs])
        return self.work.criterion(map_tensors(lambda *_: next(flat), self._output), targets)

    def _find_cuts(self) -> None:
        seen = _Values(self.traced)
        with torch.no_grad():
            small = self.work.resized(min(2, self.work.batch))
            seen.run(tuple(small.tensors.values()))
            self._output = small.forward()  # in the model's own containers, not fx's frozen ones
        self._changed_later = {node for node, (t, was) in seen.tensors.items() if t._version != was}
        position = {node: i for i, node in enumerate(self.nodes)}
        last_use = {
            node: max(map(position.__getitem__, node.users), default=0) for node in position
        }
        last_of: dict[Any, int] = {}  # for modules by name, and for parameters
        for i, node in enumerate(self.nodes):
            last_of |= dict.fromkeys([*_enclosing(node), *self._parameters(node)], i)
        reach = 0  # of everything before this node, as a value or as a shared weight
        for i, node in enumerate(self.nodes[:-2]):
            reach = max([reach, *(last_of[p] for p in self._parameters(node))])
            if reach <= i and node in seen.tensors and node.users:
                self.cuts |= {name: i for name in _enclosing(node) if last_of[name] == i}
            reach = max(reach, last_use[node])

    def _parameters(self, node: fx.Node) -> list[int]:
        if node.op == "call_module":
            return [id(p) for p in self.traced.get_submodule(str(node.target)).parameters()]
        if node.op == "get_attr":
            return [id(p) for name, p in self.traced.named_parameters() if name == node.target]
        return []

    def _stage(self, start: int, end: int) -> Stage:
        graph = fx.Graph()
        given = graph.placeholder("x")
        if self.nodes[start] in self._changed_later:
            given = graph.call_method("clone", (given,))  # a received tensor is a leaf
        copies = {self.nodes[start]: given}
        for node in self.nodes[start + 1 : end + 1]:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        if end == len(self.nodes) - 2:
            graph.node_copy(self.nodes[-1], copies.__getitem__)
        else:
            graph.output(copies[self.nodes[end]])
        return Stage(fx.GraphModule(self.traced, graph), first=start == 0)


class _Values(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.tensors: dict[fx.Node, tuple[Tensor, int]] = {}

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if isinstance(value, Tensor) and value.is_floating_point():
            self.tensors[n] = (value, value._version)
        return value


class OverDevices(nn.Module):
    """The plain split in one process: each stage on its own device."""

    def __init__(self, stages: Sequence[Stage], places: Sequence[torch.device]) -> None:
        super().__init__()
        self.stages = nn.ModuleList(s.to(place) for s, place in zip(stages, places, strict=True))
        self.places = places

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        for stage, place in zip(self.stages, self.places, strict=True):
            tensors = tuple(named_tensors(stage(*(t.to(place) for t in tensors))).values())
        return tuple(t.to(self.places[0]) for t in tensors)  # where the targets are


def layer_summary(work: Workload, stages: Sequence[Stage], places: Sequence[str]) -> list[Any]:
    """A row for each module that has parameters or is a direct child, in order of use."""
    names, rows = {module: name for name, module in work.module.named_modules()}, {}
    place = {
        id(p): at for stage, at in zip(stages, places, strict=True) for p in stage.parameters()
    }

    def note(module: nn.Module, _: Any, output: Any) -> None:
        shapes = [" x ".join(map(str, t.shape)) for t in named_tensors(output).values()]
        rows[module] = {
            "model": work.name,
            "layer": names[module],
            "type": type(module).__name__,
            "output": ", ".join(shapes),
            "parameters": sum(p.numel() for p in module.parameters(recurse=False)),
            "on": ", ".join(sorted({place.get(id(p), "") for p in module.parameters()})),
        }

    holders = {module for module in names if list(module.parameters(recurse=False))}
    shown = [m for m, name in names.items() if name and ("." not in name or m in holders)]
    hooks = [module.register_forward_hook(note) for module in shown]
    with torch.no_grad():
        work.forward()
    for hook in hooks:
        hook.remove()
    return list(rows.values())


def _enclosing(node: fx.Node) -> list[str]:
    """The names of the modules that `node` lies in, outermost first."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return [path.removeprefix("model.") for path in paths if path != "model"]


def _trains(stage: nn.Module) -> bool:
    return any(p.requires_grad for p in stage.parameters())


def _forward_and_backward(stage: Stage, inputs: tuple[Tensor, ...]) -> None:
    outputs = [t for t in named_tensors(stage(*inputs)).values() if t.requires_grad]
    if outputs:
        torch.autograd.backward(outputs, [t.detach() for t in outputs])
