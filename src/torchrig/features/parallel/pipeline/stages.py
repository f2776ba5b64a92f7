"""Chooses where to cut a single-device model, and makes its stages."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.core.errors import RigError, nearest
from torchrig.features.parallel.graph import CannotSplit, Graph, ModuleCall
from torchrig.features.parallel.pipeline.cuts import Cuts
from torchrig.features.parallel.pipeline.stage import Stage, sendable
from torchrig.models.meta_init import runnable
from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.models.workload import Workload, move
from torchrig.worker.timing.engine import measure


class Splitter:
    def __init__(self, work: Workload, cuts_for: Callable[[int], Cuts] | None = None) -> None:
        self.work = work
        self._cuts_for = cuts_for or cache(partial(_analyzed, work))
        self._cuts = self._cuts_for(min(2, work.batch))
        self._ends = _ends(self._cuts.graph)
        self._obstacle = ""  # why the model cannot be cut at the last place that was tried

    @cached_property
    def cuts(self) -> dict[str, int]:
        """The possible cuts: between blocks, and wherever a single tensor would be sent."""
        blocks, places = _outermost_members(self.work.module), {}
        for name, position in self._ends.items():
            if self.work.smaller and name not in blocks:
                continue  # a large model has thousands of other places, and enough blocks
            try:
                crossing = len(self._cuts.crossing(position))
            except CannotSplit as obstacle:
                self._obstacle = str(obstacle)
                continue
            if crossing == 1 or (crossing and name in blocks):
                places[name] = position
        return places

    def for_copy(self) -> "Splitter":
        """For another copy of the model, which shares this one's analysis."""
        return Splitter(self.work.copy(), self._cuts_for)

    def received(self, position: int, chunk: Workload) -> tuple[Tensor, ...]:
        """Tensors like those that cross a cut, for a rank that cannot run the stages before it."""
        cuts, device = self._cuts_for(chunk.batch), next(iter(chunk.tensors.values())).device
        found = []
        for at, path in cuts.crossing(position):
            like = named_tensors(cuts.by_position[at].template)[path]
            make = torch.randn_like if like.is_floating_point() else torch.zeros_like
            found.append(sendable(make(like, device=device)))
        return tuple(found)

    def positions(self, names: Sequence[str]) -> list[int]:
        for name in names:
            if name not in self._ends:
                known = name in dict(self.work.module.named_modules())
                why = (
                    "nothing is called after it, or it never is"
                    if known
                    else "it has no such module"
                )
                hint = nearest(name, self.cuts)
                raise RigError(f"cuts: cannot cut {self.work.name} after {name!r}: {why}. {hint}")
        positions = sorted({self._ends[name] for name in names})
        if len(positions) < len(names) or not all(map(_has_weights, self.stages(positions))):
            raise RigError(f"cuts: {list(names)} leave a stage of {self.work.name} no weights.")
        return positions

    def name_of(self, position: int) -> str:
        return next(name for name, at in self._ends.items() if at == position)

    def stages(self, positions: Sequence[int]) -> list[Stage]:
        edges: list[Any] = [0, *positions, None]
        return [Stage(self.work, self._cuts_for, start, end) for start, end in pairwise(edges)]

    def segment_times(self, chunk: Workload, budget_s: float) -> list[float]:
        """Forward and backward seconds between each two neighbouring cuts."""
        stages = self.stages(sorted(set(self.cuts.values())))
        steps = {
            index: partial(forward_and_backward, stage, received, chunk)
            for index, (stage, received) in enumerate(
                zip(stages, stage_inputs(stages, chunk), strict=True)
            )
        }
        timings = measure(steps, budget_s, device=next(iter(chunk.tensors.values())).device)
        self.work.module.zero_grad()
        return [timings[index].value for index in steps]

    def balanced(self, times: Sequence[float], count: int) -> list[int]:
        """The cuts that make the slowest of `count` stages as fast as it can be."""
        positions = sorted(set(self.cuts.values()))
        weighted = [_has_weights(stage) for stage in self.stages(positions)]

        @cache
        def best(start: int, left: int) -> tuple[float, tuple[int, ...]]:
            if left == 1:
                return (sum(times[start:]) if any(weighted[start:]) else math.inf), ()
            options = []
            for end in range(start + 1, len(times)):
                if any(weighted[start:end]):
                    slowest, rest = best(end, left - 1)
                    options.append(
                        (max(sum(times[start:end]), slowest), (positions[end - 1], *rest))
                    )
            return min(options, default=(math.inf, ()))

        slowest, chosen = best(0, count)
        if math.isinf(slowest):
            reason = f"it does not divide into {count} stages that each have weights"
            raise CannotSplit(f"{reason}: {self._obstacle}" if self._obstacle else reason)
        return list(chosen)

    def stages_are_apart(self, positions: Sequence[int]) -> bool:
        """Whether each weight and buffer that is read lies in a module that only one stage runs."""
        stages, graph = self.stages(positions), self._cuts.graph
        held = [t for stage in stages for t in (*stage.parts.parameters(), *stage.parts.buffers())]
        whole = {*self.work.module.parameters(), *self.work.module.buffers()}
        skipped = set(self._cuts.skipped(positions[-1]))
        before = [call for call in graph.calls if call.position <= positions[-1]]
        outermost = [call for call in before if call.parent not in before]
        return len(held) == len(whole) == len(set(held)) and skipped >= set(outermost)

    def loss_outputs(self) -> list[str]:
        return self._cuts.loss_outputs()

    def loss(self, outputs: Any, targets: Tensor | None) -> Tensor:
        """The workload's loss, from the last stage's flat outputs."""
        given = dict(zip(self.loss_outputs(), named_tensors(outputs).values(), strict=True))

        def restored(path: str, like: Tensor) -> Tensor:
            tensor = given.get(path, like)
            return tensor.reshape(()) if like.ndim == 0 else tensor

        return self.work.criterion(map_tensors(restored, self._cuts.graph.root.template), targets)


class OverDevices(nn.Module):
    """The plain split in one process: each stage on its own device."""

    def __init__(self, stages: Sequence[Stage], places: Sequence[torch.device]) -> None:
        super().__init__()
        work = stages[0].work
        for stage in stages:
            stage.route(work.batch)  # while the whole model can still run
        self.stages = nn.ModuleList(s.to(place) for s, place in zip(stages, places, strict=True))
        self.places = places
        self.chunks = [
            replace(work, args=move(work.args, place), kwargs=move(work.kwargs, place))
            for place in places
        ]

    def forward(self, *_: Tensor) -> tuple[Tensor, ...]:
        tensors: tuple[Tensor, ...] = ()
        for stage, place, chunk in zip(self.stages, self.places, self.chunks, strict=True):
            tensors = tuple(named_tensors(stage(*move(tensors, place), chunk=chunk)).values())
        return tuple(move(tensors, self.places[0]))  # where the targets are


def stage_inputs(stages: Sequence[Stage], chunk: Workload) -> list[tuple[Tensor, ...]]:
    """What each stage receives for one micro-batch."""
    inputs: list[tuple[Tensor, ...]] = [()]
    for stage in stages[:-1]:
        outputs = named_tensors(stage(*inputs[-1], chunk=chunk)).values()
        inputs.append(tuple(tensor.detach().requires_grad_() for tensor in outputs))
    return inputs


def forward_and_backward(stage: Stage, received: tuple[Tensor, ...], chunk: Workload) -> None:
    backward_from(stage(*received, chunk=chunk))


def backward_from(output: Any) -> None:
    """Run backward from an arbitrary gradient, since only the time matters."""
    if tensors := [t for t in named_tensors(output).values() if t.requires_grad]:
        torch.autograd.backward(tensors, [t.detach() for t in tensors])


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


def _analyzed(work: Workload, batch: int) -> Cuts:
    with runnable(work.resized(batch)) as traced:
        return Cuts(Graph(traced))


def _ends(graph: Graph) -> dict[str, int]:
    """The cut after each module's last call, outermost names first.

    Calls with no operator between their returns share a cut. A list ends with its last member.
    """
    calls: list[ModuleCall] = [call for call in graph.calls[1:] if call.end < graph.root.end]
    last_to_return = {call.end: call.position for call in sorted(calls, key=lambda c: c.position)}
    ends: dict[str, int] = {}
    for call in graph.calls[1:]:
        parts = call.name.split(".")
        for name in (".".join(parts[: count + 1]) for count in range(len(parts))):
            ends[name] = max(ends.get(name, 0), call.end)
    return {name: last_to_return[end] for name, end in ends.items() if end in last_to_return}


def _outermost_members(module: nn.Module) -> set[str]:
    """The model's own children, and the members of its outermost lists of blocks."""

    def members(parent: nn.Module, prefix: str) -> set[str]:
        children = {f"{prefix}{name}": child for name, child in parent.named_children()}
        if isinstance(parent, nn.Sequential | nn.ModuleList):
            return set(children)
        return {inner for name, child in children.items() for inner in members(child, f"{name}.")}

    return {name for name, _ in module.named_children()} | members(module, "")


def _has_weights(stage: nn.Module) -> bool:
    return next(stage.parameters(), None) is not None
