"""Runs inside the script: saves its first step for load.py, which makes a workload of it.

The file also has notes for the report, on how that workload differs from the script's training.
"""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchrig.core.errors import counted
from torchrig.models.from_script import assemble, pickling
from torchrig.models.from_script.assemble import Model, NotReplayable
from torchrig.models.from_script.first_step import FirstStep, weights_of
from torchrig.models.from_script.load import FIRST_STEP
from torchrig.models.pytree import map_tensors
from torchrig.models.tensor_values import is_inexact, is_sharded
from torchrig.params import OPTIMIZERS
from torchrig.sandbox import inside

_NOT_OPTIONS = ("params", "lr", "capturable", "differentiable")  # not taken from an optimizer
_MOST_NAMED = 3  # modules that a note names


def hand_over(step: FirstStep, optimizers: list[Optimizer]) -> str | None:
    """Write the first step for `load.py`, or return why that cannot be done.

    `optimizers` are all of the script's, including those that have not stepped.
    """
    if not step.losses:
        return "it updates its weights without calling backward"
    if any(map(is_sharded, step.trained)):
        return "its weights are sharded. Give a command that trains in one process"
    rank, _ = inside.rank_of_world()
    if rank != 0:  # only the first rank writes the file
        return None

    left_out = []
    waiting = step.waiting_weights(optimizers)  # an optimizer holds them, but no loss trained them
    try:
        model = assemble.with_scripts_loss(step)
    except NotReplayable as error:
        if not step.first_calls:
            return f"it calls no nn.Module with trained weights, and as for its loss, {error}"
        model = assemble.with_projection(step)
        left_out.append(f"the script's loss was not taken, since {error}. A projection stands in")
        waiting -= step.trained & set(model.module.parameters())  # the projection trains these
    if not step.trained & set(model.module.parameters()):
        return "its optimizer holds none of the weights that its loss is computed from"
    if waiting:
        left_out.append(
            f"{_describe_weights(step, waiting)} had no update from a loss in the script's first "
            "steps, though an optimizer holds them. Their training was not taken"
        )

    notes = list(_notes(step, model))
    _prepare_to_leave(model, trained=step.trained | waiting)
    main_optimizer = _main_optimizer(step)
    contents = vars(model) | {
        "optimizer": _describe_optimizer(main_optimizer) if main_optimizer else "SGD",
        "notes": notes,
        "left_out": left_out,
    }
    try:
        pickling.save(contents, inside.artifact(FIRST_STEP))
    except Exception as error:
        return f"its module holds something that cannot be copied ({error!s:.200})"
    return None


def _prepare_to_leave(model: Model, trained: set[Tensor]) -> None:
    """Freeze the weights that nothing updates, and remove what is left of the script's autocast."""
    for weight in model.module.parameters():
        weight.requires_grad_(weight in trained and is_inexact(weight.dtype))
    for module in model.module.modules():
        if "_original_forward" in vars(module):  # accelerate's autocast, which holds its state
            del vars(module)["forward"]
            del vars(module)["_original_forward"]

    def widen(_: str, tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype == model.autocast else tensor

    # An input that was computed under autocast would not fit the weights in a run without it.
    if all(weight.dtype != model.autocast for weight in model.module.parameters()):
        inputs = (model.args, model.kwargs, model.targets)
        model.args, model.kwargs, model.targets = map_tensors(widen, inputs)


def _count_elements(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def _describe_weights(step: FirstStep, weights: set[Tensor]) -> str:
    """Write, for example, "1,024 weights (in netG)"."""
    names = {step.names[id(weight)] for weight in weights if id(weight) in step.names}
    owners = sorted({name.rpartition(".")[0] or name for name in names})
    listed = ", ".join(owners[:_MOST_NAMED]) + (" and more" if owners[_MOST_NAMED:] else "")
    count = counted(_count_elements(weights), "weight")
    return f"{count} (in {listed})" if owners else count


def _notes(step: FirstStep, model: Model) -> Iterator[str]:
    """Say in what ways the workload differs from the script's training."""
    note = (
        "every step uses the script's first batch, without its loading, clipping, schedule or "
        "passes without gradients"
    )
    micro_batches = max(loss.micro_batches for loss in step.losses)
    if micro_batches > 1:
        note += f". That is one of the {micro_batches} micro-batches of its step"
    yield note

    if step.updates > 1:
        note = (
            f"the script's step has {step.updates} updates. Here their losses are added up for one "
            "update, so a weight gets the gradient of every loss that uses it"
        )
        if step.has_repeated_updates:
            note += ". An update that the script makes more often than the others is taken once"
        yield note

    not_held: set[Tensor] = set()
    for weight in model.module.parameters():
        if weight.grad is not None and weight not in step.trained:
            not_held.add(weight)
    if not_held:
        yield f"{_describe_weights(step, not_held)} are frozen, since no optimizer trains them"
    yield from _optimizer_notes(step)


def _optimizer_notes(step: FirstStep) -> Iterator[str]:
    main = _main_optimizer(step)
    if main is None:
        yield "the script updates its weights by hand. SGD stands in, unless you set `optimizer`"
        return
    description = _describe_optimizer(main)
    if description is None:
        yield f"the script's optimizer, {type(main).__name__}, was not taken. Set `optimizer`"
    elif any(_describe_optimizer(other) != description for other in step.optimizers):
        yield f"all weights get the script's {type(main).__name__}, which trains the most of them"
    elif len(main.param_groups) > 1:
        yield "all weights get the options of the first parameter group of the script's optimizer"


def _main_optimizer(step: FirstStep) -> Optimizer | None:
    """Return the optimizer that holds the most weights, or None if the script updates by hand."""
    return max(
        step.optimizers, key=lambda optimizer: _count_elements(weights_of(optimizer)), default=None
    )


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
