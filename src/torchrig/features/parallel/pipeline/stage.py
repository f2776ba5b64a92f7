"""One stage of a pipeline: the model's own forward, from one cut to the next.

A stage runs the whole model's `forward`, so it needs no tracing or rewriting of the model. Each
module call before the stage's first cut is skipped, and returns the tensors that were received,
or zeros where the stage will not read them. At its last cut, an exception leaves `forward`.

A cut is the position of the last module call before it, where calls are numbered in the order of
their returns. A `Value` names one output tensor of one call. cuts.py finds those that cross a cut.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.core.errors import RigError
from torchrig.features.parallel.graph import ModuleCall
from torchrig.features.parallel.pipeline.cuts import Cuts, Value
from torchrig.models.functional_module import FunctionalModule
from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.models.workload import Workload


class _Stop(BaseException):
    """Leaves the model's forward at the stage's last cut, past any `except Exception`."""


class Stage(nn.Module):
    """Takes the tensors that cross the cut `start`, and gives those that cross the cut `end`.

    It shares its parameters with the whole model. The last stage gives what the loss reads.
    """

    def __init__(
        self, work: Workload, cuts_for: Callable[[int], Cuts], start: int, end: int | None
    ) -> None:
        """`cuts_for` analyses the model at a batch size. `end` is None for the last stage."""
        super().__init__()
        self.work = work
        self.start = start
        self.end = end
        self.route = cache(lambda batch: _Route(cuts_for(batch), start, end))
        self._model = FunctionalModule(work.module)

        # The stage's parameters are those of `parts`, the modules that run wholly inside it, and
        # `loose`, the other weights that it reads.
        cuts = cuts_for(min(2, work.batch))
        names = dict.fromkeys(call.name for call in cuts.graph.calls if self._holds(call))
        self.parts = nn.ModuleList(self._model.modules[name] for name in names)
        used = [self._model.state[name] for name in sorted(cuts.parameters_used(start, end))]
        in_parts = set(self.parts.parameters())
        self.loose = nn.ParameterList(weight for weight in used if weight not in in_parts)

    def forward(self, *received: Tensor, chunk: Workload) -> Any:
        """`chunk` is the micro-batch, which every stage has."""
        route = self.route(chunk.batch)
        device = next(iter(chunk.tensors.values())).device
        run = _Run(route, received, device)
        interceptors = {
            name: partial(run.intercept, iter(calls)) for name, calls in route.watched.items()
        }
        try:
            with self._model.intercepted(interceptors):
                model_outputs = named_tensors(chunk.forward())
            outputs = [torch.atleast_1d(model_outputs[path]) for path in route.loss_outputs]
        except _Stop:  # every stage but the last ends here
            outputs = [sendable(run.value(value)) for value in route.outgoing]

        if received and route.may_lack_gradients:
            # Tie every received tensor to one of the outputs, so that backward reaches it.
            first = next(i for i, tensor in enumerate(outputs) if tensor.is_floating_point())
            outputs[first] = _ZeroGradients.apply(outputs[first], *received)
        outputs = [tensor.contiguous() for tensor in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _holds(self, call: ModuleCall) -> bool:
        """Whether all of `call` runs here: no cut falls inside it."""
        ends_here = self.end is None or call.position <= self.end
        return ends_here and call.first_position > self.start


class _Route:
    """What a stage does at each module call, at one batch size."""

    def __init__(self, cuts: Cuts, start: int, end: int | None) -> None:
        self.cuts = cuts
        self.end = end
        self.skipped = set(cuts.skipped(start))
        self.incoming = cuts.crossing(start) if start else []
        self.outgoing = [] if end is None else cuts.crossing(end)
        self.loss_outputs = cuts.loss_outputs()
        self.fresh_outputs = {call: cuts.fresh_outputs(call) for call in self.skipped}
        self.watched = self._find_watched_calls()
        self._zeros: dict[Any, Tensor] = {}

        # The schedule sends a gradient back for each received tensor. Backward is sure to make that
        # gradient only if just one tensor is received, and that tensor requires one.
        wants_gradient = [cuts.graph.wants_gradient[self._tensor_of(v)] for v in self.incoming]
        self.may_lack_gradients = len(wants_gradient) > 1 or not all(wants_gradient)

    def is_changed_later(self, call: ModuleCall, path: str) -> bool:
        """Whether an in-place operator changes this output after the call has returned."""
        return bool(self.cuts.graph.mutations(call.outputs[path], call.end))

    def zeros_like(self, template: Tensor, device: torch.device) -> Tensor:
        """Zeros that are allocated once, and shared by all the micro-batches."""
        key = (template.shape, template.dtype, device)
        if key not in self._zeros:
            self._zeros[key] = torch.zeros(template.shape, dtype=template.dtype, device=device)
        return self._zeros[key]

    def _tensor_of(self, value: Value) -> int:
        return self.cuts.by_position[value.position].outputs[value.path]

    def _find_watched_calls(self) -> dict[str, list[ModuleCall]]:
        """The calls, in order, of each module that is skipped, sends a tensor or ends the stage.

        A call inside a skipped call never happens, and is left out.
        """
        calls = self.cuts.graph.calls
        positions = {self.end, *(value.position for value in self.outgoing)}
        names = {call.name for call in calls if call in self.skipped or call.position in positions}

        watched = defaultdict(list)
        never_called: set[ModuleCall | None] = set()
        for call in calls:
            if call.parent in never_called or call.parent in self.skipped:
                never_called.add(call)
            elif call.name in names:
                watched[call.name].append(call)
        return watched


class _Run:
    """The state of one micro-batch's forward pass through a stage.

    `values` starts with the tensors that were received, and gains those that are to be sent on.
    """

    def __init__(self, route: _Route, received: Sequence[Tensor], device: torch.device) -> None:
        self.route = route
        self.device = device
        self.values = dict(zip(route.incoming, received, strict=True))

    def intercept(
        self, calls: Iterator[ModuleCall], forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Stand in for a watched module's `forward`. `calls` are its calls still to come."""
        call = next(calls, None)
        if call is None:
            raise self._path_changed_error()

        if call in self.route.skipped:
            output = map_tensors(partial(self._stand_in, call, (args, kwargs)), call.template)
        else:
            output = forward(*args, **kwargs)
            self._keep_outgoing(call, output)

        if call.position == self.route.end:
            raise _Stop
        return output

    def value(self, value: Value) -> Tensor:
        if value not in self.values:
            raise self._path_changed_error()
        return self.values[value]

    def _keep_outgoing(self, call: ModuleCall, output: Any) -> None:
        """Keep the outputs of `call` that go to the next stage, as they were when it returned."""
        for position, path in self.route.outgoing:
            if position == call.position:
                tensor = named_tensors(output)[path]
                may_change = position != self.route.end and self.route.is_changed_later(call, path)
                self.values[Value(position, path)] = tensor.clone() if may_change else tensor

    def _stand_in(self, call: ModuleCall, arguments: Any, path: str, template: Tensor) -> Tensor:
        """The tensor that a skipped call returns at `path` of its output."""
        route = self.route
        if path not in route.fresh_outputs[call]:  # the call only passes one of its inputs on
            input_paths = [at for at, tensor in call.inputs.items() if tensor == call.outputs[path]]
            return named_tensors(arguments)[input_paths[0]]

        tensor = self._find_received(call, path)
        if tensor is None:
            tensor = route.zeros_like(template, self.device)
        tensor = tensor.to(template.dtype)
        return tensor.clone() if route.is_changed_later(call, path) else tensor

    def _find_received(self, call: ModuleCall, path: str) -> Tensor | None:
        """Return the received tensor for the output of `call` at `path`, or None if none was sent.

        A call may return one tensor at several paths, and it is sent under only one of them.
        """
        for other_path, tensor_id in call.outputs.items():
            value = Value(call.position, other_path)
            if tensor_id == call.outputs[path] and value in self.values:
                return self.values[value]
        return None

    def _path_changed_error(self) -> RigError:
        return RigError(
            "The model calls other modules for this micro-batch than for its first samples, so it "
            "cannot be cut here. Choose `cuts` outside the part that depends on the data."
        )


def sendable(tensor: Tensor) -> Tensor:
    """Make a tensor floating-point, and let it require a gradient.

    torch's schedules expect a gradient for every tensor that is sent, even from frozen layers.
    """
    if not tensor.is_floating_point():
        tensor = tensor.to(torch.float32 if tensor.dtype == torch.bool else torch.float64)
    return tensor if tensor.requires_grad else tensor.detach().requires_grad_()


class _ZeroGradients(torch.autograd.Function):
    """Gives each received tensor a gradient to send back, even if the loss does not reach it."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *received: Tensor) -> Tensor:
        ctx.save_for_backward(*received)
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *map(torch.zeros_like, ctx.saved_tensors)
