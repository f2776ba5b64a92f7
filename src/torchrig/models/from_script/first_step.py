"""Runs inside the script: the losses and updates that make up its first step."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchrig.models.from_script.recorder import RecordedCall, Value, calls_behind

_DIVISIONS = (Tensor.div, Tensor.true_divide, torch.div, Tensor.__truediv__)
_DIVISIONS_IN_PLACE = (Tensor.div_, Tensor.__itruediv__)


class Loss:
    """A tensor that the script called backward on."""

    def __init__(self, value: Value, number: Tensor, source: tuple[Any, ...]) -> None:
        self.value = value
        self.number = number  # a copy of the tensor
        self.source = source  # the lines that were running
        self.micro_batches = 1
        self.calls = calls_behind([value])
        self.weights = {weight for call in self.calls for weight in call.weights}

    @property
    def ingredients(self) -> tuple[set[int], set[str]]:
        """Its modules and the names of its functions, which all of its micro-batches share."""
        module_ids = {id(call.module) for call in self.calls if call.module is not None}
        return module_ids, {getattr(call.function, "__name__", "") for call in self.calls}

    def undo_accumulation(self) -> None:
        """Go back to the loss as it was before a division by the number of micro-batches."""
        remaining = self.micro_batches
        while self.calls and self.calls[-1].function in _DIVISIONS + _DIVISIONS_IN_PLACE:
            division = self.calls[-1]
            divisor = division.args[1] if len(division.args) == 2 else None
            if not isinstance(divisor, int | float) or divisor not in (1, remaining):
                return
            self.calls.pop()
            self.value = division.inputs[0]
            self.number = self.number * divisor
            remaining //= int(divisor)


@dataclass
class FirstStep:
    """The first loss that trains each weight, and who updates those weights."""

    first_calls: dict[nn.Module, RecordedCall]  # of each module that has run with gradients
    losses: list[Loss] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)  # those that have stepped
    trained: set[Tensor] = field(default_factory=set)  # the weights that an update may change
    taken: set[Tensor] = field(default_factory=set)  # those of them that `losses` use
    followers: set[Tensor] = field(default_factory=set)  # they change untrained, as an average does
    names: dict[int, str] = field(default_factory=dict)  # of modules and weights, by their ids
    updates: int = 0  # that have a loss of their own
    has_repeated_updates: bool = False  # some weights were updated again before others' first turn
    _has_repeated: bool = False

    def add_update(
        self, weights: set[Tensor], losses: list[Loss], optimizer: Optimizer | None = None
    ) -> bool:
        """Take the losses of an update of `weights`, unless it repeats an earlier one. Say if so.

        An optimizer's first update is no repeat, even if other optimizers train the same modules.
        InfoGAN's third optimizer does so, and only its loss reaches two of the heads.
        """
        self.trained |= weights
        used = {weight for loss in losses for weight in loss.weights}
        is_first = bool(losses) and not self.losses
        if optimizer is not None and losses and optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
        elif not is_first and used & weights <= self.taken:
            self._has_repeated = True
            return False

        self.taken |= used & weights
        new_losses = [loss for loss in losses if loss not in self.losses]
        if new_losses:
            self.losses += new_losses
            self.updates += 1
            self.has_repeated_updates = self._has_repeated and not is_first
        return True

    def is_whole(self, optimizers: Collection[Optimizer]) -> bool:
        """Whether each of the script's optimizers, and each of their weights, has had its turn."""
        have_stepped = all(optimizer in self.optimizers for optimizer in optimizers)
        return have_stepped and not self.waiting_weights(optimizers)

    def waiting_weights(self, optimizers: Iterable[Optimizer]) -> set[Tensor]:
        """Return the weights that `optimizers` hold, and that no loss of the step trains yet.

        A GAN may freeze one network while it trains the other. So a frozen weight counts, until an
        optimizer has stepped without training it.
        """
        stepped = {weight for optimizer in self.optimizers for weight in weights_of(optimizer)}
        held = {weight for optimizer in optimizers for weight in weights_of(optimizer)}
        return (self.trained - self.taken) | (held - stepped - self.followers)


def weights_of(optimizer: Optimizer) -> set[Tensor]:
    return {weight for group in optimizer.param_groups for weight in group["params"]}
