"""Runs inside the script: saves its first step, with the script's own classes as code."""

import inspect
import marshal
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchrig.core import sources
from torchrig.core.errors import counted
from torchrig.models.batch import candidate_dims
from torchrig.models.from_script.load import FIRST_STEP
from torchrig.models.from_script.loss_tape import (
    Call,
    LossTape,
    NotReplayable,
    make_tape,
    undo_accumulation,
)
from torchrig.models.optional import need
from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.models.tensor_values import dtype_name, is_sharded
from torchrig.models.workload import projection
from torchrig.params import OPTIMIZERS
from torchrig.sandbox import inside

_REPLAY_TOLERANCE = 0.02  # the script's loss may have run under autocast
_NOT_OPTIONS = ("params", "lr", "capturable", "differentiable")


@dataclass
class ModuleCall:
    module: nn.Module
    inputs: tuple[tuple[Any, ...], dict[str, Any]]  # copies of its args and kwargs
    output: Any
    autocast: torch.dtype | None


@dataclass
class FirstStep:
    """The outermost calls of trained modules before the first backward, and what followed them."""

    modules: list[ModuleCall] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    loss: Tensor | None = None
    micro_batches: int = 0


def hand_over(step: FirstStep, optimizer: Optimizer) -> str | None:
    """Write the first step for `load.py`, or return why that cannot be done.

    The model is the module with the most trained weights, among those that the script called.
    """
    if not step.modules:
        return "it calls no nn.Module with trained weights before its first backward"
    call = max(step.modules, key=lambda call: _count_trained(call.module.parameters()))
    if any(map(is_sharded, call.module.parameters())):
        return "its weights are sharded. Give a command that trains in one process"
    rank, _ = inside.rank_of_world()
    if rank != 0:
        return None

    contents = _collect_contents(step, call, optimizer)
    if "_original_forward" in vars(call.module):  # accelerate's autocast, which holds its state
        del vars(call.module)["forward"]
        del vars(call.module)["_original_forward"]

    pickler = _pickler_for_script_code()
    try:
        torch.save(contents, inside.artifact(FIRST_STEP), pickle_module=pickler)
    except Exception as error:
        return f"its module holds something that cannot be copied ({error!s:.200})"
    return None


def _collect_contents(step: FirstStep, call: ModuleCall, optimizer: Optimizer) -> dict[str, Any]:
    notes = list(_notes(step, call, optimizer))
    criterion: Callable[..., Tensor]
    try:
        criterion, targets = _make_checked_tape(step, call)
        is_divisible = _is_divisible(criterion, call.output, targets)
    except NotReplayable as error:
        criterion = projection
        targets = None
        is_divisible = True
        notes.append(f"the script's loss was not taken, since {error}. A projection stands in")

    args, kwargs = call.inputs
    # With this count of a whole step's tokens, a transformers model's loss is no mean of its batch.
    kwargs.pop("num_items_in_batch", None)
    return {
        "module": call.module,
        "args": args,
        "kwargs": kwargs,
        "targets": targets,
        "criterion": criterion,
        "is_divisible": is_divisible,
        "optimizer": _describe_optimizer(optimizer),
        "notes": notes,
    }


def _pickler_for_script_code() -> Any:
    """Return cloudpickle, set up to save the script's own modules as code and not by name."""
    cloudpickle = need("cloudpickle", "cloudpickle")
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if inspect.ismodule(module) else None
        if file and str(sources.as_imported(file)) in sources.loaded:
            cloudpickle.register_pickle_by_value(module)
    cloudpickle.Pickler.dispatch_table[CodeType] = _reduce_code
    return cloudpickle


def _reduce_code(code: CodeType) -> tuple[Any, ...]:
    """Pickle a function's code with its file name, which cloudpickle would drop.

    The accuracy compare needs that name to point at a faulty line.
    """
    return marshal.loads, (marshal.dumps(code),)


def _count_trained(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights if weight.requires_grad)


def _notes(step: FirstStep, call: ModuleCall, optimizer: Optimizer) -> Iterator[str]:
    """Say in what ways the workload differs from the script's training."""
    note = "every step uses the script's first batch, without its loading, clipping or schedule"
    if step.micro_batches > 1:
        note += f". That is one of the {step.micro_batches} micro-batches of its step"
    yield note

    all_weights: set[Tensor] = set()
    for module_call in step.modules:
        all_weights.update(module_call.module.parameters())
    for group in optimizer.param_groups:
        all_weights.update(group["params"])
    outside = _count_trained(all_weights.difference(call.module.parameters()))
    if outside:
        name = type(call.module).__name__
        yield f"only its {name} was taken, and not {counted(outside, 'trained weight')} outside it"

    if call.autocast:
        yield f"the script's {dtype_name(call.autocast)} autocast was not taken. Set `autocast`"
    if _describe_optimizer(optimizer) is None:
        yield f"the script's optimizer, {type(optimizer).__name__}, was not taken. Set `optimizer`"
    elif len(optimizer.param_groups) > 1:
        yield "all weights get the options of the first parameter group of the script's optimizer"


def _describe_optimizer(optimizer: Optimizer) -> dict[str, Any] | None:
    """Return the optimizer as a config would give it, or None if it is not one of torch's.

    Only options that differ from their defaults are given. Timing has a learning rate of its own.
    """
    name = type(optimizer).__name__
    if name not in OPTIMIZERS or type(optimizer) is not getattr(torch.optim, name):
        return None

    description = {"name": name}
    group = optimizer.param_groups[0]
    for option, parameter in inspect.signature(type(optimizer)).parameters.items():
        if option in group and option not in _NOT_OPTIONS and group[option] != parameter.default:
            description[option] = group[option]
    return description


def _make_checked_tape(step: FirstStep, call: ModuleCall) -> tuple[LossTape, Any]:
    """Return the script's loss as a tape, and its targets."""
    assert step.loss is not None
    loss = undo_accumulation(step.calls, step.loss, step.micro_batches)
    if loss.numel() != 1:
        raise NotReplayable("backward was called on more than one number")

    batch_sizes = {candidate.samples for candidate in candidate_dims((*call.inputs, None))}
    batch_sizes |= {len(tensor) for tensor in named_tensors(call.inputs).values() if tensor.ndim}
    tape, targets = make_tape(step.calls, call.output, loss, batch_sizes)
    _check_replay(tape, tape.select_outputs(call.output), targets, loss)
    return tape, targets


def _check_replay(tape: LossTape, outputs: dict[str, Tensor], targets: Any, loss: Tensor) -> None:
    """Require that the tape gives the script's loss, and its gradient for the module's output."""
    # The clone is no leaf, so the loss may change it in place.
    copies = {
        path: tensor.detach().requires_grad_(tensor.requires_grad).clone()
        for path, tensor in outputs.items()
    }
    try:
        replayed_loss = tape.replay(copies, targets)
        originals = _loss_and_gradient(loss, outputs)
        replays = _loss_and_gradient(replayed_loss, copies)
    except RuntimeError as error:
        raise NotReplayable(f"its calls fail when they are made again ({error!s:.100})") from None

    for original, replay in zip(originals, replays, strict=True):
        is_close = (original - replay).norm() <= _REPLAY_TOLERANCE * original.norm()
        if not is_close:
            raise NotReplayable("its calls give another result when they are made again")


def _loss_and_gradient(loss: Tensor, outputs: dict[str, Tensor]) -> list[Tensor]:
    """Return the loss, and its gradient if the module has only one trained output.

    Of several outputs, the module may have computed one from another. That path is not on the tape,
    so the gradients would differ.
    """
    trained = [tensor for tensor in outputs.values() if tensor.requires_grad]
    results = [loss]
    if len(trained) == 1:
        results += torch.autograd.grad(loss, trained)
    return [tensor.detach().float() for tensor in results]


def _is_divisible(tape: LossTape, output: Any, targets: Any) -> bool:
    """Whether the loss also takes half of the batch. It may have the batch's size built in."""

    def second_half(_: str, tensor: Tensor) -> Tensor:
        return tensor.detach()[len(tensor) // 2 :].clone() if tensor.ndim else tensor

    outputs = tape.select_outputs(output)
    try:
        tape.replay(*map_tensors(second_half, (outputs, targets)))
    except (RuntimeError, ValueError, IndexError):
        return False
    return True
