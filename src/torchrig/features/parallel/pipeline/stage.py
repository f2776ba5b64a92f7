"""One stage of a pipeline: the model's own forward, from one cut to the next."""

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
    """Takes the tensors that cross its first cut, and gives those that cross its last.

    It shares its parameters with the whole model. The last stage gives what the loss reads.
    """

    def __init__(
        self, work: Workload, cuts_for: Callable[[int], Cuts], start: int, end: int | None
    ) -> None:
        """`cuts_for` analyses the model at a batch size."""
        super().__init__()
        self.work, self.start, self.end = work, start, end
        self.route = cache(lambda batch: _Route(cuts_for(batch), start, end))
        self._model = FunctionalModule(work.module)
        cuts = cuts_for(min(2, work.batch))
        names = dict.fromkeys(call.name for call in cuts.graph.calls if self._holds(call))
        self.parts = nn.ModuleList(self._model.modules[name] for name in names)
        used = [self._model.state[name] for name in sorted(cuts.parameters_used(start, end))]
        in_parts = set(self.parts.parameters())
        self.loose = nn.ParameterList(weight for weight in used if weight not in in_parts)

    def forward(self, *received: Tensor, chunk: Workload) -> Any:
        """`chunk` is the micro-batch, which every stage has."""
        route = self.route(chunk.batch)
        run = _Run(route, received, next(iter(chunk.tensors.values())).device)
        arounds = {name: partial(run.around, iter(calls)) for name, calls in route.watched.items()}
        try:
            with self._model.intercepted(arounds):
                outputs = named_tensors(chunk.forward())
            flat = [torch.atleast_1d(outputs[path]) for path in route.loss_outputs]
        except _Stop:
            flat = [sendable(run.value(value)) for value in route.outgoing]
        if received and route.may_lack_gradients:
            first = next(i for i, tensor in enumerate(flat) if tensor.is_floating_point())
            flat[first] = _ZeroGradients.apply(flat[first], *received)
        flat = [tensor.contiguous() for tensor in flat]
        return flat[0] if len(flat) == 1 else tuple(flat)

    def _holds(self, call: ModuleCall) -> bool:
        """Whether all of `call` runs here: no cut falls inside it."""
        ends_here = self.end is None or call.position <= self.end
        return ends_here and call.first_position > self.start


class _Route:
    """What a stage does at each module call, at one batch size."""

    def __init__(self, cuts: Cuts, start: int, end: int | None) -> None:
        self.cuts, self.end, self.skipped = cuts, end, set(cuts.skipped(start))
        self.incoming = cuts.crossing(start) if start else []
        self.outgoing = [] if end is None else cuts.crossing(end)
        self.loss_outputs = cuts.loss_outputs()
        self.fresh = {call: cuts.fresh_outputs(call) for call in self.skipped}
        self.zeros: dict[Any, Tensor] = {}
        tensors = [self.tensor_of(value) for value in self.incoming]
        wanted = [cuts.graph.wants_gradient[tensor] for tensor in tensors]
        self.may_lack_gradients = len(wanted) > 1 or not all(wanted)
        positions = {end, *(value.position for value in self.outgoing)}
        names = {c.name for c in cuts.graph.calls if c in self.skipped or c.position in positions}
        # Each watched module's calls in order, except those inside a skipped call.
        self.watched: dict[str, list[ModuleCall]] = defaultdict(list)
        hidden = set[ModuleCall | None]()
        for call in cuts.graph.calls:
            if call.parent in hidden or call.parent in self.skipped:
                hidden.add(call)
            elif call.name in names:
                self.watched[call.name].append(call)

    def tensor_of(self, value: Value) -> int:
        return self.cuts.by_position[value.position].outputs[value.path]

    def is_changed_later(self, call: ModuleCall, path: str) -> bool:
        return bool(self.cuts.graph.mutations(call.outputs[path], call.end))


class _Run:
    """The state of one micro-batch's forward pass through a stage."""

    def __init__(self, route: _Route, received: Sequence[Tensor], device: torch.device) -> None:
        self.route, self.device = route, device
        self.values = dict(zip(route.incoming, received, strict=True))

    def around(self, calls: Iterator[ModuleCall], inner: Any, /, *args: Any, **kwargs: Any) -> Any:
        route = self.route
        if (call := next(calls, None)) is None:
            raise self._path_changed_error()
        if call in route.skipped:
            output = map_tensors(partial(self._stand_in, call, (args, kwargs)), call.template)
        else:
            output = inner(*args, **kwargs)
            self._keep(call, output)
        if call.position == route.end:
            raise _Stop
        return output

    def value(self, value: Value) -> Tensor:
        if value not in self.values:
            raise self._path_changed_error()
        return self.values[value]

    def _keep(self, call: ModuleCall, output: Any) -> None:
        for position, path in self.route.outgoing:
            if position == call.position:
                tensor = named_tensors(output)[path]
                may_change = position != self.route.end and self.route.is_changed_later(call, path)
                self.values[Value(position, path)] = tensor.clone() if may_change else tensor

    def _stand_in(self, call: ModuleCall, arguments: Any, path: str, like: Tensor) -> Tensor:
        route = self.route
        if path not in route.fresh[call]:
            given = next(at for at, tensor in call.inputs.items() if tensor == call.outputs[path])
            return named_tensors(arguments)[given]
        aliases = [at for at, tensor in call.outputs.items() if tensor == call.outputs[path]]
        received = [self.values.get(Value(call.position, at)) for at in aliases]
        tensor = next((each for each in received if each is not None), None)
        if tensor is None:
            key = (like.shape, like.dtype, self.device)
            if key not in route.zeros:
                route.zeros[key] = torch.zeros(like.shape, dtype=like.dtype, device=self.device)
            tensor = route.zeros[key]
        tensor = tensor.to(like.dtype)
        return tensor.clone() if route.is_changed_later(call, path) else tensor

    def _path_changed_error(self) -> RigError:
        return RigError(
            "The model calls other modules for this micro-batch than for its first samples, so it "
            "cannot be cut here. Choose `cuts` outside the part that depends on the data."
        )


def sendable(tensor: Tensor) -> Tensor:
    """torch's schedules expect a gradient for every tensor sent, even from frozen layers."""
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
