"""The optimizer that a config chooses: one of torch's by name, or a user's function."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.core import locations
from torchrig.core.errors import RigError
from torchrig.core.sources import load_function
from torchrig.params import optimizer_text, split_optimizer

# Timing repeats one batch hundreds of times. A real learning rate would fit it, and gradients that
# fall into denormal numbers slow a CPU down. The arithmetic of a step does not depend on the rate.
TIMING_RATE = 1e-7


@dataclass(frozen=True)
class OptimizerChoice:
    """An optimizer's name and options, from which each variant builds an optimizer of its own."""

    name: str = "Adam"  # a class in torch.optim, or FILE.py:FUNCTION
    options: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(value: Any) -> "OptimizerChoice":
        """Parse the value of an `Optimizer` parameter."""
        try:
            return OptimizerChoice(*split_optimizer(value or "Adam"))
        except ValueError as error:
            raise RigError(f"optimizer {value!r}: {error}") from None

    @property
    def is_torchs(self) -> bool:
        """Whether it is a class in torch.optim, and not a user's function."""
        return ":" not in self.name

    @property
    def arguments(self) -> dict[str, Any]:
        """The options for torch's class. A config has lists where torch wants tuples."""
        arguments: dict[str, Any] = {"lr": TIMING_RATE}
        for key, value in self.options.items():
            arguments[key] = tuple(value) if isinstance(value, list) else value
        return arguments

    @property
    def can_fuse(self) -> bool:
        """Whether torch has a fused form of it, and the config has left that choice open."""
        if not self.is_torchs or "fused" in self.options or self.options.get("foreach"):
            return False
        return "fused" in inspect.signature(self.torch_class).parameters

    @property
    def torch_class(self) -> Any:
        return getattr(torch.optim, self.name)

    def __str__(self) -> str:
        return optimizer_text(self.name, self.options)

    def fused(self) -> "OptimizerChoice":
        return replace(self, options=self.options | {"fused": True})

    def build(self, parameters: Sequence[nn.Parameter], module: nn.Module) -> torch.optim.Optimizer:
        if not parameters:  # a pipeline's stage may be all frozen
            return torch.optim.SGD([{"params": []}])
        if not self.is_torchs:
            return self._build_from_function(parameters, module)
        # The foreach path, CUDA's default, cannot mix DTensors with plain tensors in one group.
        by_mesh: dict[Any, list[nn.Parameter]] = {}
        for parameter in parameters:
            by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
        try:
            groups = [{"params": group} for group in by_mesh.values()]
            return self.torch_class(groups, **self.arguments)
        except (TypeError, ValueError, AttributeError) as error:
            raise RigError(f"optimizer {self}: {error}") from None

    def state_per_weight(self) -> int | None:
        """Count the state tensors of each weight, such as Adam's 2, by running one step.

        Return None for a user's optimizer, and where some state does not have its weight's shape.
        """
        if not self.is_torchs:
            return None
        weight = nn.Parameter(torch.ones(3, 5))
        weight.grad = torch.ones(3, 5)
        optimizer = self.build([weight], nn.Module())
        optimizer.step()
        shapes = [state.shape for state in optimizer_state(optimizer)]
        return len(shapes) if all(shape == weight.shape for shape in shapes) else None

    def _build_from_function(
        self, parameters: Sequence[nn.Parameter], module: nn.Module
    ) -> torch.optim.Optimizer:
        """Call the user's function with the parameters.

        It is given the module instead if its first argument is named `model` or `module`.
        """
        file, _, name = self.name.rpartition(":")
        function: Callable[..., Any] = load_function(locations.expand(file, Path.cwd()), name)
        first_argument = next(iter(inspect.signature(function).parameters), None)
        wants_module = first_argument in ("model", "module")
        optimizer = function(module if wants_module else parameters, **self.options)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise RigError(f"{self.name} must return a torch optimizer, not {optimizer!r:.80}")
        return optimizer


def retuned(optimizer: torch.optim.Optimizer, options: Mapping[str, Any]) -> torch.optim.Optimizer:
    """Set those of `options` that `optimizer` holds as plain numbers, such as `lr` and `eps`."""
    for group in optimizer.param_groups:
        for key, value in options.items():
            if isinstance(group.get(key), int | float):
                group[key] = value
    return optimizer


def optimizer_state(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """Return the per-element state that this rank holds, without step counters."""
    # A ZeRO optimizer keeps its state in `optim`, the optimizer of this rank's shard.
    local_optimizer = getattr(optimizer, "optim", optimizer)
    tensors = []
    for weight, state in local_optimizer.state.items():
        for name, value in state.items():
            if not isinstance(value, Tensor) or name == "step":
                continue
            is_per_element = value.ndim > 0 or weight.ndim == 0
            if is_per_element:
                tensors.append(value)
    return tensors
