"""Records the torch calls between a module's output and backward, to make them again as a loss.

A script computes its loss in its training loop, where no function can be taken from. So the calls
on the way from the module's output to the loss are put on a tape. Each tensor in those calls is
replaced by a numbered slot, which a replay fills from a new output and new targets.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchrig.models.pytree import map_tensors, named_tensors

_RESHAPES = (Tensor.view, Tensor.reshape, torch.reshape)
_DIVISIONS = (Tensor.div, Tensor.true_divide, torch.div, Tensor.__truediv__)


class NotReplayable(Exception):
    """The loss depends on more than one module's output and tensors without gradients."""


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    result: Any  # as recorded, what the call returned; on a tape, its tensors' slots by path


@dataclass(frozen=True)
class Slot:
    """Stands for a tensor in a tape's call."""

    index: int


@dataclass
class LossTape:
    """A criterion, which is called with a module's output and the targets."""

    calls: list[Call] = field(default_factory=list)
    outputs: dict[str, int] = field(default_factory=dict)  # slots, by path in the module's output
    targets: list[int] = field(default_factory=list)  # slots, in the order of the targets
    constants: dict[int, Tensor] = field(default_factory=dict)  # by slot
    loss: int = 0  # the slot of the result

    def __call__(self, output: Any, targets: Any) -> Tensor:
        return self.replay(self.select_outputs(output), targets)

    def select_outputs(self, output: Any) -> dict[str, Tensor]:
        """Return the tensors of a module's output that the loss uses, by path."""
        tensors = named_tensors(output)
        return {path: tensors[path] for path in self.outputs}

    def replay(self, outputs: dict[str, Tensor], targets: Any) -> Tensor:
        values = {slot: outputs[path] for path, slot in self.outputs.items()}
        first_output = next(iter(values.values()))
        device = first_output.device

        # Constants follow the output's dtype. Targets keep theirs, except in a float64 reference.
        for slot, target in zip(self.targets, named_tensors(targets).values(), strict=True):
            is_widened = target.is_floating_point() and first_output.dtype == torch.float64
            values[slot] = target.to(device, torch.float64 if is_widened else None)
        for slot, constant in self.constants.items():
            dtype = first_output.dtype if constant.is_floating_point() else None
            values[slot] = constant.to(device, dtype)

        def fill(_: str, placeholder: Any) -> Any:
            return values[placeholder.index] if isinstance(placeholder, Slot) else device

        for call in self.calls:
            args, kwargs = map_tensors(fill, (call.args, call.kwargs), is_leaf=_is_placeholder)
            results = named_tensors(call.function(*args, **kwargs))
            for path, slot in call.result.items():
                values[slot] = results[path]
        return values[self.loss]


def undo_accumulation(calls: Sequence[Call], loss: Tensor, micro_batches: int) -> Tensor:
    """Return the loss as it was before a division by the number of micro-batches."""
    for call in reversed(calls):
        if call.function in _DIVISIONS and call.result is loss and len(call.args) == 2:
            dividend, divisor = call.args
            if isinstance(divisor, int | float) and divisor in (1, micro_batches):
                loss = dividend
                micro_batches //= int(divisor)
    return loss


def make_tape(
    calls: Sequence[Call], output: Any, loss: Tensor, batch_sizes: set[int]
) -> tuple[LossTape, Any]:
    """Return the tape that leads from `output` to `loss`, and the targets that it uses.

    A tensor that comes from neither the output nor a call on the tape is a target if its length is
    one of `batch_sizes`, and otherwise a constant.
    """
    # Tensors are told apart by their ids. One that the output holds twice gets its first path.
    output_paths = {id(tensor): path for path, tensor in reversed(named_tensors(output).items())}
    needed_calls, needed_ids = _trace_back(calls, loss, set(output_paths))
    slots = {tensor_id: slot for slot, tensor_id in enumerate(needed_ids)}

    tape = LossTape(loss=slots[id(loss)])
    targets = []
    known_ids = set(output_paths)
    for call in needed_calls:
        for tensor in _input_tensors(call):
            if id(tensor) in known_ids:
                continue
            known_ids.add(id(tensor))
            if tensor.requires_grad:
                raise NotReplayable("it also depends on weights, or on another call of a module")
            if tensor.ndim and len(tensor) in batch_sizes:
                tape.targets.append(slots[id(tensor)])
                targets.append(tensor.clone())
            else:
                tape.constants[slots[id(tensor)]] = tensor.clone()
        known_ids.update(map(id, named_tensors(call.result).values()))
        tape.calls.append(_to_tape_call(call, slots))

    for tensor_id, slot in slots.items():
        if tensor_id in output_paths:
            tape.outputs[output_paths[tensor_id]] = slot
    if not tape.outputs:
        raise NotReplayable("it is computed from another module's output")

    if len(targets) == 1:
        return tape, targets[0]
    return tape, tuple(targets) if targets else None


def _trace_back(
    calls: Sequence[Call], loss: Tensor, output_ids: set[int]
) -> tuple[list[Call], list[int]]:
    """Return the calls on which the loss depends, in order, and the ids of their tensors."""
    needed_ids = dict.fromkeys([id(loss)])  # an ordered set
    needed_calls = []
    for call in reversed(calls):
        written = call.args[0] if call.function is Tensor.__setitem__ else call.result
        written_ids = needed_ids.keys() & map(id, named_tensors(written).values())
        inputs = _input_tensors(call)
        if not written_ids or not inputs:
            continue

        # A call that only hands on the module's output is not needed, unless it changes it.
        is_in_place = bool(call.args) and written is call.args[0]
        if is_in_place or not written_ids <= output_ids:
            needed_calls.append(call)
            needed_ids |= dict.fromkeys(map(id, inputs))
    return needed_calls[::-1], list(needed_ids)


def _input_tensors(call: Call) -> list[Tensor]:
    return list(named_tensors((call.args, call.kwargs)).values())


def _to_tape_call(call: Call, slots: dict[int, int]) -> Call:
    """Replace a call's tensors by slots, and free it from the script's device and batch size.

    Every device becomes the CPU, which stands for the output's device in a replay.
    """
    function = call.function
    args = call.args
    if function in (Tensor.cuda, Tensor.cpu):
        function = Tensor.to
        args = (args[0], torch.device("cpu"))
    if function in _RESHAPES:
        shape = args[1] if len(args) == 2 and isinstance(args[1], Sequence) else args[1:]
        if shape and all(isinstance(size, int) and size > 0 for size in shape):
            args = (args[0], (-1, *shape[1:]))  # so that it takes any batch

    def placeholder(_: str, leaf: Any) -> Any:
        return Slot(slots[id(leaf)]) if isinstance(leaf, Tensor) else torch.device("cpu")

    args, kwargs = map_tensors(placeholder, (args, call.kwargs), is_leaf=_is_device)
    result_slots = {
        path: slots[id(tensor)]
        for path, tensor in named_tensors(call.result).items()
        if id(tensor) in slots
    }
    return Call(function, args, kwargs, result_slots)


def _is_device(_: str, value: Any) -> bool:
    is_name = isinstance(value, str) and value.partition(":")[0] in ("cpu", "cuda")
    return is_name or isinstance(value, torch.device)


def _is_placeholder(_: str, value: Any) -> bool:
    return isinstance(value, Slot | torch.device)
