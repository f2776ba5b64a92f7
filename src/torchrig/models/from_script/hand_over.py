"""Runs inside the script: saves its first step, with the script's own classes as code."""

import inspect
import marshal
import sys
from collections.abc import Iterator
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
    without_accumulation,
)
from torchrig.models.optional import need
from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.models.tensor_values import dtype_name, is_sharded
from torchrig.models.workload import projection
from torchrig.params import OPTIMIZERS
from torchrig.sandbox import inside

_REPLAY_TOLERANCE = 0.02  # the script's loss may have run under autocast
_NOT_OPTIONS = ("lr", "capturable", "differentiable")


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
    """Write the first step for `load.py`, or return why that cannot be done."""
    if not step.modules:
        return "it calls no nn.Module with trained weights before its first backward"
    call = max(step.modules, key=lambda each: _trained(each.module))
    if any(map(is_sharded, call.module.parameters())):
        return "its weights are sharded. Give a command that trains in one process"
    if inside.rank_of_world()[0]:
        return None
    notes = list(_notes(step, call, optimizer))
    found: dict[str, Any] = {"module": call.module, "is_divisible": True}
    try:
        tape, targets = _checked_tape(step, call)
        found |= {"criterion": tape, "is_divisible": _is_divisible(tape, call.output, targets)}
    except NotReplayable as error:
        found["criterion"], targets = projection, None
        notes.append(f"the script's loss was not taken, since {error}. A projection stands in")
    # With this count of a whole step's tokens, a transformers model's loss is no mean of its batch.
    call.inputs[1].pop("num_items_in_batch", None)
    found |= {"args": call.inputs[0], "kwargs": call.inputs[1], "targets": targets}
    found |= {"optimizer": _described(optimizer), "notes": notes}
    if "_original_forward" in vars(call.module):  # accelerate's autocast, which holds its state
        del vars(call.module)["forward"], vars(call.module)["_original_forward"]
    cloudpickle = need("cloudpickle", "cloudpickle")
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if inspect.ismodule(module) else None
        if file and str(sources.as_imported(file)) in sources.loaded:
            cloudpickle.register_pickle_by_value(module)
    cloudpickle.Pickler.dispatch_table[CodeType] = _code_with_its_file
    try:
        torch.save(found, inside.artifact(FIRST_STEP), pickle_module=cloudpickle)
    except Exception as error:
        return f"its module holds something that cannot be copied ({error!s:.200})"
    return None


def _code_with_its_file(code: CodeType) -> tuple[Any, ...]:
    """cloudpickle drops a function's file name, by which the compare names a faulty line."""
    return marshal.loads, (marshal.dumps(code),)


def _trained(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if p.requires_grad)


def _notes(step: FirstStep, call: ModuleCall, optimizer: Optimizer) -> Iterator[str]:
    note = "every step uses the script's first batch, without its loading, clipping or schedule"
    if step.micro_batches > 1:
        note += f". That is one of the {step.micro_batches} micro-batches of its step"
    yield note
    own = set(call.module.parameters())
    others = {p for each in step.modules for p in each.module.parameters()}
    others |= {p for group in optimizer.param_groups for p in group["params"]}
    if outside := sum(p.numel() for p in others - own if p.requires_grad):
        name = type(call.module).__name__
        yield f"only its {name} was taken, and not {counted(outside, 'trained weight')} outside it"
    if call.autocast:
        yield f"the script's {dtype_name(call.autocast)} autocast was not taken. Set `autocast`"
    if _described(optimizer) is None:
        yield f"the script's optimizer, {type(optimizer).__name__}, was not taken. Set `optimizer`"
    elif len(optimizer.param_groups) > 1:
        yield "all weights get the options of the first parameter group of the script's optimizer"


def _described(optimizer: Optimizer) -> dict[str, Any] | None:
    """As a config would name it. Timing has a learning rate of its own."""
    name = type(optimizer).__name__
    if name not in OPTIMIZERS or type(optimizer) is not getattr(torch.optim, name):
        return None
    group, parameters = optimizer.param_groups[0], inspect.signature(type(optimizer)).parameters
    options = {key: group[key] for key in parameters if key in group and key != "params"}
    changed = {key: value for key, value in options.items() if value != parameters[key].default}
    return {"name": name} | {k: v for k, v in changed.items() if k not in _NOT_OPTIONS}


def _checked_tape(step: FirstStep, call: ModuleCall) -> tuple[LossTape, Any]:
    """The replayed loss must give the script's value, and its gradient for the module's output."""
    assert step.loss is not None
    loss = without_accumulation(step.calls, step.loss, step.micro_batches)
    if loss.numel() != 1:
        raise NotReplayable("backward was called on more than one number")
    sizes = {each.samples for each in candidate_dims((*call.inputs, None))}
    sizes |= {len(t) for t in named_tensors(call.inputs).values() if t.ndim}
    tape, targets = make_tape(step.calls, call.output, loss, sizes)
    outputs = {path: named_tensors(call.output)[path] for path in tape.outputs}
    copies = {p: t.detach().requires_grad_(t.requires_grad).clone() for p, t in outputs.items()}
    try:
        again = tape.replay(copies, targets)
        pairs = zip(_with_gradients(loss, outputs), _with_gradients(again, copies), strict=True)
    except RuntimeError as error:
        raise NotReplayable(f"its calls fail when they are made again ({error!s:.100})") from None
    if not all((a - b).norm() <= _REPLAY_TOLERANCE * a.norm() for a, b in pairs):
        raise NotReplayable("its calls give another result when they are made again")
    return tape, targets


def _with_gradients(loss: Tensor, outputs: dict[str, Tensor]) -> list[Tensor]:
    """An output that the module has computed from another is left out, as that path is not ours."""
    trained = [tensor for tensor in outputs.values() if tensor.requires_grad]
    found = torch.autograd.grad(loss, trained) if len(trained) == 1 else ()
    return [tensor.detach().float() for tensor in (loss, *found)]


def _is_divisible(tape: LossTape, output: Any, targets: Any) -> bool:
    """Whether the loss also takes half of the batch. It may have the batch's size built in."""

    def half(_: str, tensor: Tensor) -> Tensor:
        return tensor.detach()[len(tensor) // 2 :].clone() if tensor.ndim else tensor

    outputs = {path: named_tensors(output)[path] for path in tape.outputs}
    try:
        tape.replay(*map_tensors(half, (outputs, targets)))
    except (RuntimeError, ValueError, IndexError):
        return False
    return True
