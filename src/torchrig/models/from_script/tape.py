"""Makes the calls of a script's training loop again, as a module and as a criterion.

A script joins its modules and computes its loss in the body of its training loop, which is no
function that we could call. So those calls are put on a tape. Each tensor in a call is replaced by
a numbered slot, which a replay fills from new inputs and from the results of earlier calls.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.models.pytree import map_tensors, named_tensors

Values = dict[int, Tensor]  # by slot


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor in a tape's call."""

    index: int


@dataclass(frozen=True)
class Call:
    """One call of a torch function or a module. Any device in it stands for that of the replay."""

    function: Callable[..., Any] | str  # a string is the name of a module in the WholeStep
    args: Any
    kwargs: dict[str, Any]
    results: dict[str, int]  # slots, by path in what the call returns
    changed: tuple[int, ...] = ()  # the slots that it changes in place
    has_gradients: bool = True
    leaves_autocast: bool = False  # the script uses autocast, and makes this call outside it

    def replay(self, values: Values, device: torch.device, step: nn.Module | None = None) -> None:
        """Make the call on `values`, and add its results to them. `step` holds the modules."""

        def fill(_: str, placeholder: Any) -> Any:
            return values[placeholder.index] if isinstance(placeholder, Slot) else device

        args, kwargs = map_tensors(fill, (self.args, self.kwargs), is_leaf=_is_placeholder)
        function = self.function
        if isinstance(function, str):
            function = attrgetter(function)(step)
        elif function is Tensor.register_hook and not args[0].requires_grad:
            return  # torch refuses a hook on a tensor that needs no gradient
        elif step is not None and kwargs.get("training") is True:
            kwargs["training"] = step.training  # so that functional dropout obeys `step.eval()`

        with ExitStack() as modes:
            if not self.has_gradients:
                modes.enter_context(torch.no_grad())
            if self.leaves_autocast and torch.amp.is_autocast_available(device.type):
                modes.enter_context(torch.autocast(device.type, enabled=False))
            results = named_tensors(function(*args, **kwargs))
        for path, slot in self.results.items():
            values[slot] = results[path]


@dataclass(frozen=True)
class Tape:
    """Calls in the script's order, and the slots of the batch's tensors that they take."""

    calls: Sequence[Call]
    # For each tensor of the batch, its slot and the number of leading dimensions to flatten. The
    # script had flattened those, which hides the samples.
    batch: Sequence[tuple[int, int]]

    def __deepcopy__(self, _: Any) -> "Tape":
        return self  # it never changes, and holds no weights

    def replay(
        self,
        batch: Sequence[Tensor],
        values: Values,
        device: torch.device,
        step: nn.Module | None = None,
    ) -> Values:
        """Make all the calls on `batch`, and return every tensor by its slot.

        `values` has the calls' other inputs, such as weights and constants.
        """
        values = dict(values)
        for (slot, flattened_dims), tensor in zip(self.batch, batch, strict=True):
            values[slot] = tensor.flatten(0, flattened_dims - 1) if flattened_dims else tensor

        # The batch and the constants are used again in the next step, so in-place calls get clones.
        changed_slots = {slot for call in self.calls for slot in call.changed}
        for slot in changed_slots & values.keys():
            if not values[slot].requires_grad:
                values[slot] = values[slot].clone()

        for call in self.calls:
            call.replay(values, device, step)
        return values


class WholeStep(nn.Module):
    """All the modules and weights of a script's step, under the names that the script gave them.

    Its forward makes the script's calls up to the last use of a weight, and returns the tensors
    from which the losses are computed.
    """

    def __init__(
        self,
        tape: Tape,
        state_names: Mapping[int, str],
        output_slots: Sequence[int],
        differentiated_slots: Sequence[int],
    ) -> None:
        """`state_names` are those of the weights and constants that the tape uses, by slot.

        `differentiated_slots` are the inputs whose gradients the tape takes, for a penalty.
        """
        super().__init__()
        self.tape = tape
        self.state_names = dict(state_names)
        self.output_slots = tuple(output_slots)
        self.differentiated_slots = tuple(differentiated_slots)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        state = {slot: attrgetter(name)(self) for slot, name in self.state_names.items()}
        batch = list(inputs)
        for index, (slot, _) in enumerate(self.tape.batch):
            if slot in self.differentiated_slots and not batch[index].requires_grad:
                batch[index] = batch[index].detach().requires_grad_()

        device = next(self.parameters()).device
        takes_gradients = any(call.function is torch.autograd.grad for call in self.tape.calls)
        with torch.set_grad_enabled(takes_gradients or torch.is_grad_enabled()):
            values = self.tape.replay(batch, state, device, self)
        return tuple(values[slot] for slot in self.output_slots)


@dataclass(frozen=True)
class LossTape:
    """A criterion, which is called with a module's output and the targets."""

    tape: Tape
    outputs: dict[str, int]  # slots, by path in the module's output
    constants: Values
    losses: Sequence[int]  # the slots that are added up

    def __call__(self, output: Any, targets: Any) -> Tensor:
        tensors = named_tensors(output)
        return self.replay({slot: tensors[path] for path, slot in self.outputs.items()}, targets)

    def replay(self, outputs: Values, targets: Any) -> Tensor:
        floating = [output for output in outputs.values() if output.is_floating_point()]
        first_output = (floating or list(outputs.values()))[0]
        device = first_output.device

        # Constants follow the output's dtype. Targets keep theirs, except in a float64 reference.
        batch = []
        for target in named_tensors(targets).values():
            is_widened = target.is_floating_point() and first_output.dtype == torch.float64
            batch.append(target.to(device, torch.float64 if is_widened else None))
        values = dict(outputs)
        for slot, constant in self.constants.items():
            dtype = first_output.dtype if constant.is_floating_point() else None
            values[slot] = constant.to(device, dtype)

        values = self.tape.replay(batch, values, device)
        losses = [values[slot].sum() if values[slot].ndim else values[slot] for slot in self.losses]
        return sum(losses[1:], start=losses[0])


def apply_function(function: type[torch.autograd.Function], *args: Any, **kwargs: Any) -> Any:
    """Call a custom autograd function.

    A tape holds this in place of the bound `apply`, which would be pickled with the recorder's
    patch of that method.
    """
    return function.apply(*args, **kwargs)


def _is_placeholder(_: str, value: Any) -> bool:
    return isinstance(value, Slot | torch.device)
