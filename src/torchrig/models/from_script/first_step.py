"""Runs inside the script: the losses and updates that make up its first step.

An *update* is one change of the weights, by an optimizer or by hand. A *step* may have several, as
a GAN's has. It lasts until every weight has had its *turn*: an update from a loss that uses it.
"""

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

    def __init__(self, value: Value, number: Tensor, call_stack: tuple[Any, ...]) -> None:
        self.value = value  # the recorder's record of the tensor
        self.number = number  # a copy of the tensor
        self.call_stack = call_stack  # the code and line of each frame that led to backward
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

    first_calls: dict[nn.Module, RecordedCall]  # for each module that has run with gradients
    losses: list[Loss] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)  # those that have stepped
    trained: set[Tensor] = field(default_factory=set)  # the weights that an update may change
    had_turn: set[Tensor] = field(default_factory=set)  # those of `trained` that `losses` use
    # The weights that change without being trained, as those of a moving average do.
    followers: set[Tensor] = field(default_factory=set)
    names: dict[int, str] = field(default_factory=dict)  # of modules and weights, by their ids
    updates: int = 0  # how many updates have a loss of their own
    # Whether some weights were updated again before others had their first turn, as a WGAN's
    # critic is. A repeat alone does not show that, since it may be the next step's beginning.
    has_repeated_updates: bool = False
    _saw_repeat: bool = False

    def add_update(
        self, weights: set[Tensor], losses: list[Loss], optimizer: Optimizer | None = None
    ) -> bool:
        """Add an update of `weights` to the step. Return False if it only repeats earlier ones.

        `losses` are those that the update follows from. An update by hand has no `optimizer`.

        An update is a repeat if it trains no weight that the step does not train already. An
        optimizer's first update is never one. InfoGAN's third optimizer, for example, trains the
        same modules as the other two, but only its loss reaches two of the heads.
        """
        self.trained |= weights
        reached = weights & {weight for loss in losses for weight in loss.weights}

        is_first_update = bool(losses) and not self.losses
        is_new_optimizer = bool(losses) and optimizer not in (None, *self.optimizers)
        trains_new_weights = bool(reached - self.had_turn)
        if not (is_first_update or is_new_optimizer or trains_new_weights):
            self._saw_repeat = True
            return False

        if optimizer and is_new_optimizer:
            self.optimizers.append(optimizer)
        self.had_turn |= reached
        new_losses = [loss for loss in losses if loss not in self.losses]
        if new_losses:
            self.losses += new_losses
            self.updates += 1
            self.has_repeated_updates = self._saw_repeat and not is_first_update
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
        without_loss = self.trained - self.had_turn
        never_stepped = held - stepped - self.followers
        return without_loss | never_stepped


def weights_of(optimizer: Optimizer) -> set[Tensor]:
    return {weight for group in optimizer.param_groups for weight in group["params"]}
