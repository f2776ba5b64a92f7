"""Chooses where to cut a single-device model, and makes its stages.

A user names a cut by the module after which it lies. Inside, a cut is a position: the module calls
of one forward pass are numbered from 1 in the order of their returns, and a cut has the number of
the last call before it.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.core.errors import RigError, nearest
from torchrig.features.parallel.graph import CannotSplit, Graph
from torchrig.features.parallel.pipeline.balance import balanced_starts
from torchrig.features.parallel.pipeline.cuts import Cuts
from torchrig.features.parallel.pipeline.stage import Stage, sendable
from torchrig.models.meta_init import runnable
from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.models.workload import Workload, move
from torchrig.worker.timing.engine import measure


class Splitter:
    """Lists the places where one model can be cut, chooses among them, and builds the stages.

    `cuts_for` traces the model at a batch size, and caches the result. Pass another splitter's to
    reuse that work for a copy of its model.
    """

    def __init__(self, work: Workload, cuts_for: Callable[[int], Cuts] | None = None) -> None:
        self.work = work
        self._cuts_for = cuts_for or cache(partial(_analyze_cuts, work))
        self._analysis = self._cuts_for(min(2, work.batch))
        self._position_after = _positions_after_modules(self._analysis.graph)
        self._obstacle = ""  # the latest reason why a place cannot be cut, for an error message

    @cached_property
    def cuts(self) -> dict[str, int]:
        """The possible cuts by name: between blocks, and wherever a single tensor would be sent."""
        blocks = _outermost_blocks(self.work.module)
        possible = {}
        for name, position in self._position_after.items():
            if self.work.is_large and name not in blocks:
                continue  # a large model has thousands of other places, and enough blocks
            try:
                sent_tensors = len(self._analysis.crossing(position))
            except CannotSplit as obstacle:
                self._obstacle = str(obstacle)
                continue
            is_between_blocks = name in blocks
            if sent_tensors == 1 or (is_between_blocks and sent_tensors > 1):
                possible[name] = position
        return possible

    def for_copy(self) -> "Splitter":
        """Return a splitter for a new copy of the model, which shares this one's analysis."""
        return Splitter(self.work.copy(), self._cuts_for)

    def received(self, position: int, chunk: Workload) -> tuple[Tensor, ...]:
        """Make up tensors like those that cross a cut for the micro-batch `chunk`.

        They serve a rank that cannot run the stages before the cut.
        """
        analysis = self._cuts_for(chunk.batch)
        tensors = []
        for value in analysis.crossing(position):
            call = analysis.by_position[value.position]
            template = named_tensors(call.template)[value.path]
            make_like = torch.randn_like if template.is_floating_point() else torch.zeros_like
            tensors.append(sendable(make_like(template, device=_input_device(chunk))))
        return tuple(tensors)

    def positions(self, names: Sequence[str]) -> list[int]:
        """Check the cuts that a user named, and return their positions in order."""
        for name in names:
            if name in self._position_after:
                continue
            if name in dict(self.work.module.named_modules()):
                reason = "nothing is called after it, or it never is"
            else:
                reason = "it has no such module"
            hint = nearest(name, self.cuts)
            raise RigError(f"cuts: cannot cut {self.work.name} after {name!r}: {reason}. {hint}")

        positions = sorted({self._position_after[name] for name in names})
        has_equal_cuts = len(positions) < len(names)  # the stage between those would be empty
        if has_equal_cuts or not all(map(_has_weights, self.stages(positions))):
            raise RigError(f"cuts: {list(names)} leave a stage of {self.work.name} no weights.")
        return positions

    def name_of(self, position: int) -> str:
        """Return the name of the outermost module that ends at a cut."""
        return next(name for name, cut in self._position_after.items() if cut == position)

    def stages(self, positions: Sequence[int]) -> list[Stage]:
        starts = [0, *positions]
        ends = [*positions, None]
        return [
            Stage(self.work, self._cuts_for, start, end)
            for start, end in zip(starts, ends, strict=True)
        ]

    def segment_times(self, chunk: Workload, budget_s: float) -> list[float]:
        """Measure each segment's forward and backward seconds for the micro-batch `chunk`.

        A segment is the part of the model between two neighbouring possible cuts.
        """
        segments = self.stages(self._possible_positions())
        inputs = stage_inputs(segments, chunk)
        steps = {
            index: partial(_run_forward_and_backward, segment, inputs[index], chunk)
            for index, segment in enumerate(segments)
        }
        timings = measure(steps, budget_s, device=_input_device(chunk))
        self.work.module.zero_grad()
        return [timings[index].value for index in steps]

    def balanced(self, times: Sequence[float], count: int) -> list[int]:
        """Return the cuts that make the slowest of `count` stages as fast as it can be.

        `times` has the seconds of each segment. Every stage must get some weights.
        """
        positions = self._possible_positions()
        has_weights = [_has_weights(segment) for segment in self.stages(positions)]
        starts = balanced_starts(times, has_weights, count)
        if starts is None:
            reason = f"it does not divide into {count} stages that each have weights"
            raise CannotSplit(f"{reason}: {self._obstacle}" if self._obstacle else reason)
        return [positions[start - 1] for start in starts]  # segment i begins at cut i - 1

    def stages_are_apart(self, positions: Sequence[int]) -> bool:
        """Whether the stages can lie on different devices in one process, with no copy of a weight.

        For that, each weight and buffer must lie in a module that only one stage runs.
        """
        held: list[Tensor] = []
        for stage in self.stages(positions):
            held += [*stage.parts.parameters(), *stage.parts.buffers()]
        in_model = {*self.work.module.parameters(), *self.work.module.buffers()}
        is_each_held_once = len(held) == len(set(held)) == len(in_model)

        # A stage runs the whole forward, and skips the calls before its cut. A call that it cannot
        # skip would need weights from another device. The last stage has the most to skip.
        last_cut = positions[-1]
        earlier = {call for call in self._analysis.graph.calls if call.position <= last_cut}
        outermost = {call for call in earlier if call.parent not in earlier}
        return is_each_held_once and outermost <= set(self._analysis.skipped(last_cut))

    def loss_outputs(self) -> list[str]:
        return self._analysis.loss_outputs()

    def loss(self, outputs: Any, targets: Tensor | None) -> Tensor:
        """Compute the workload's loss from the last stage's flat `outputs`.

        The criterion gets them in the structure that the unsplit model returns.
        """
        by_path = dict(zip(self.loss_outputs(), named_tensors(outputs).values(), strict=True))

        def restore(path: str, template: Tensor) -> Tensor:
            tensor = by_path.get(path, template)
            return tensor.reshape(()) if template.ndim == 0 else tensor

        model_output = map_tensors(restore, self._analysis.graph.root.template)
        return self.work.criterion(model_output, targets)

    def _possible_positions(self) -> list[int]:
        return sorted(set(self.cuts.values()))


class OverDevices(nn.Module):
    """Runs the stages one after another in one process, each on its own device in `places`."""

    def __init__(self, stages: Sequence[Stage], places: Sequence[torch.device]) -> None:
        super().__init__()
        work = stages[0].work
        for stage in stages:
            # Fill the stage's cache now. That traces the whole model, which cannot run once its
            # parts are on several devices.
            stage.route(work.batch)

        self.places = places
        self.stages = nn.ModuleList()
        self.chunks = []  # a copy of the model's inputs on each device
        for stage, place in zip(stages, places, strict=True):
            self.stages.append(stage.to(place))
            chunk = replace(work, args=move(work.args, place), kwargs=move(work.kwargs, place))
            self.chunks.append(chunk)

    def forward(self, *_: Tensor) -> tuple[Tensor, ...]:
        """Ignore the arguments, since each stage reads the inputs from its own device's chunk."""
        tensors: tuple[Tensor, ...] = ()
        for stage, place, chunk in zip(self.stages, self.places, self.chunks, strict=True):
            output = stage(*move(tensors, place), chunk=chunk)
            tensors = tuple(named_tensors(output).values())
        return tuple(move(tensors, self.places[0]))  # where the targets are


def stage_inputs(stages: Sequence[Stage], chunk: Workload) -> list[tuple[Tensor, ...]]:
    """Run the stages on the micro-batch `chunk`, and return what each of them receives."""
    inputs: list[tuple[Tensor, ...]] = [()]
    for stage in stages[:-1]:
        outputs = named_tensors(stage(*inputs[-1], chunk=chunk)).values()
        inputs.append(tuple(tensor.detach().requires_grad_() for tensor in outputs))
    return inputs


def backward_from(output: Any) -> None:
    """Run backward from an arbitrary gradient, since only the time matters."""
    tensors = [tensor for tensor in named_tensors(output).values() if tensor.requires_grad]
    if tensors:
        torch.autograd.backward(tensors, [tensor.detach() for tensor in tensors])


def layer_summary(work: Workload, stages: Sequence[Stage], places: Sequence[str]) -> list[Any]:
    """Return a table row for each module that has parameters or is a direct child, in order of use.

    `places` says where each stage runs.
    """
    place_by_weight = {}
    for stage, place in zip(stages, places, strict=True):
        for weight in stage.parameters():
            place_by_weight[id(weight)] = place
    rows = {}

    def add_row(name: str, module: nn.Module, _: Any, output: Any) -> None:
        shapes = [" x ".join(map(str, tensor.shape)) for tensor in named_tensors(output).values()]
        module_places = {place_by_weight.get(id(weight), "") for weight in module.parameters()}
        rows[name] = {
            "model": work.name,
            "layer": name,
            "type": type(module).__name__,
            "output": ", ".join(shapes),
            "parameters": sum(weight.numel() for weight in module.parameters(recurse=False)),
            "on": ", ".join(sorted(module_places)),
        }

    with ExitStack() as hooks, torch.no_grad():
        for name, module in work.module.named_modules():
            is_direct_child = "." not in name
            if name and (is_direct_child or list(module.parameters(recurse=False))):
                hooks.enter_context(module.register_forward_hook(partial(add_row, name)))
        work.forward()
    return list(rows.values())


def _run_forward_and_backward(stage: Stage, received: tuple[Tensor, ...], chunk: Workload) -> None:
    backward_from(stage(*received, chunk=chunk))


def _analyze_cuts(work: Workload, batch: int) -> Cuts:
    with runnable(work.resized(batch)) as traced:
        return Cuts(Graph(traced))


def _positions_after_modules(graph: Graph) -> dict[str, int]:
    """Map each module's name to the cut after its last call, with the outermost names first.

    A call's `end` counts the operators before its return, so calls with the same `end` have nothing
    between them, and share a cut. A module that ends together with the model has no cut.
    """
    inner_calls = graph.calls[1:]
    cut_by_end: dict[int, int] = {}
    for call in inner_calls:
        if call.end < graph.root.end:
            cut_by_end[call.end] = max(cut_by_end.get(call.end, 0), call.position)

    # A call counts for all its module's ancestors, so that a list ends with its last member.
    end_by_name: dict[str, int] = {}
    for call in inner_calls:
        parts = call.name.split(".")
        for depth in range(1, len(parts) + 1):
            name = ".".join(parts[:depth])
            end_by_name[name] = max(end_by_name.get(name, 0), call.end)
    return {name: cut_by_end[end] for name, end in end_by_name.items() if end in cut_by_end}


def _outermost_blocks(model: nn.Module) -> set[str]:
    """Return the names of the model's own children, and of the members of its outermost lists."""
    names = {name for name, _ in model.named_children()}

    def add_members(parent: nn.Module, prefix: str) -> None:
        for name, child in parent.named_children():
            if isinstance(parent, nn.Sequential | nn.ModuleList):
                names.add(f"{prefix}{name}")
            else:
                add_members(child, f"{prefix}{name}.")

    add_members(model, "")
    return names


def _has_weights(stage: nn.Module) -> bool:
    return next(stage.parameters(), None) is not None


def _input_device(work: Workload) -> torch.device:
    return next(iter(work.tensors.values())).device
