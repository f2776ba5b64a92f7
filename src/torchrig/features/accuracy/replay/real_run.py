"""Runs a whole model as its user does, with nothing between its modules.

A recorded run makes every input need a gradient and hooks what autograd saves. A replay gives each
call tensors of its own. Both can hide a fault that this run shows.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.features.accuracy.record.rng import SharedRandomMode, same_randomness
from torchrig.features.accuracy.record.run import (
    ModelSetup,
    cpu_copies,
    map_inputs,
    named_inputs,
    run_eagerly,
)
from torchrig.features.accuracy.replay.case import Results, gradient_key
from torchrig.hardware import devices
from torchrig.models.functional_module import FunctionalModule, TensorCopies
from torchrig.models.pytree import named_tensors
from torchrig.models.tensor_values import elements, is_sharded, is_strided, whole
from torchrig.torch_internals import dynamo
from torchrig.torch_internals.dispatch import OperatorMode, without_modes
from torchrig.torch_internals.modules import BOOKKEEPING, registry

# This factor on the weights stands in for an optimizer step. It is many roundings in any dtype.
_WEIGHT_STEP = 1 + 2**-4
# Every training step changes these, and replays check them. They do not make a module stateful.
_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


@dataclass(frozen=True)
class RunMode:
    """One of the ways in which a user runs a model."""

    grad_enabled: bool = True
    # The results are those of a second call, on the samples in another order. In training mode the
    # weights have changed too, so that whatever was cached from either is stale.
    second_call: bool = False
    keep_all: bool = False  # dropout drops nothing

    @property
    def is_first_step(self) -> bool:
        """Whether this is a first call with gradients, as the recorded run is."""
        return self.grad_enabled and not self.second_call


@dataclass(frozen=True)
class RealResults:
    """What a real run gave, and what it changed in the model."""

    results: Results  # outputs, buffers, and the gradients that the run produced
    stateful: list[str]  # the modules whose tensors or numbers the run changed
    draws: SharedRandomMode | None  # the random draws, if the model makes any


@dataclass(frozen=True)
class RealRun:
    """A forward and a backward pass of a whole model, on copies of its weights."""

    side: ModelSetup
    inputs: tuple[Any, Any]
    loss: Callable[[Any], Tensor]
    mode: RunMode
    compilation: dynamo.Compilation | None = None
    prepare_inputs: Callable[[tuple[Any, Any]], tuple[Any, Any]] | None = None  # before each call

    def __call__(
        self,
        *,
        arounds: Mapping[str, Any] | None = None,
        forward_mode: OperatorMode | None = None,
        backward_mode: OperatorMode | None = None,
    ) -> RealResults:
        """Run the model, twice if `mode.second_call` is set, and return the last call's results.

        `arounds` maps module names to functions that intercept those modules in the last call. The
        two operator modes are entered around each forward and each backward pass.
        """
        model = self.side.model
        inputs = self.inputs
        compiler: AbstractContextManager[Any] = (
            dynamo.compiling(self.compilation) if self.compilation else run_eagerly(model)
        )
        with model.with_tensor_copies("", self.side.convert, lazily=False) as state, compiler:
            before = _module_states(model)
            if self.mode.second_call:
                self._step(inputs, state, forward_mode, backward_mode)
                self._change_weights(state)
                inputs = _reorder_samples(inputs)
            with model.intercepted(arounds or {}):
                results, draws = self._step(inputs, state, forward_mode, backward_mode)
            after = _module_states(model)

        stateful = [name for name in after if after[name] != before[name]]
        return RealResults(results, stateful, draws)

    def _step(
        self,
        inputs: tuple[Any, Any],
        state: TensorCopies,
        forward_mode: OperatorMode | None,
        backward_mode: OperatorMode | None,
    ) -> tuple[Results, SharedRandomMode | None]:
        side = self.side
        if self.prepare_inputs:
            inputs = self.prepare_inputs(inputs)
        args, kwargs = side.inputs(inputs, want_gradients=False)
        gradients: dict[str, Tensor | None] = {}
        for path, tensor in named_inputs(args, kwargs).items():
            if tensor.requires_grad:  # it is no leaf, so it has no `grad`
                tensor.register_hook(partial(gradients.__setitem__, path))

        with (
            same_randomness(side.random, keep_all=self.mode.keep_all) as draws,
            torch.set_grad_enabled(self.mode.grad_enabled),
        ):
            # Unlike a replay, this keeps autocast's cache of weights, which can lose gradients.
            autocast = torch.autocast(side.device.type, side.autocast) if side.autocast else None
            with forward_mode or nullcontext(), autocast or nullcontext():
                output = side.model.modules[""](*args, **kwargs)
            results = {("forward", path): t for path, t in cpu_copies(output).items()}
            has_graph = any(t.requires_grad for t in named_tensors(output).values())
            if has_graph and self.mode.grad_enabled:
                loss = self.loss(output) * side.loss_scale
                with backward_mode or nullcontext():
                    loss.backward()
        devices.end_graph(side.device)

        gradients |= {name: parameter.grad for name, parameter in state.parameters.items()}
        for name, gradient in gradients.items():
            if gradient is not None:
                results[gradient_key(name)] = whole(gradient.detach())
        for name, buffer in state.buffers().items():
            results["buffer", name] = whole(buffer.detach())
        return results, draws

    @torch.no_grad()
    def _change_weights(self, state: TensorCopies) -> None:
        """Stand in for the optimizer's step and `zero_grad`."""
        for parameter in state.parameters.values():
            if parameter.grad is not None and self.side.model.modules[""].training:
                parameter.mul_(_WEIGHT_STEP)
            parameter.grad = None


def _reorder_samples(inputs: tuple[Any, Any]) -> tuple[Any, Any]:
    """The batch rolled by one sample, if all its tensors agree on the first dimension's size."""
    tensors = named_inputs(*inputs).values()
    if not all(is_strided(tensor) and not is_sharded(tensor) for tensor in tensors):
        return inputs
    if len({len(tensor) for tensor in tensors if tensor.ndim}) != 1:
        return inputs
    rolled = {id(t): t.roll(1, 0) if t.ndim else t for t in tensors}
    return map_inputs(lambda _, tensor: rolled[id(tensor)], *inputs)


def checksum(tensor: Tensor) -> str:
    """A summary of a tensor's values on this rank, which shows writes that autograd cannot see."""
    with without_modes():
        tensor = tensor.detach()
        if is_sharded(tensor):
            tensor = tensor.to_local()  # type: ignore[attr-defined]
        values = elements(whole(tensor)).flatten()
        values = values if values.dtype == torch.float64 else values.float()
        return repr((float(values.sum()), float(values.dot(values))))


def held_tensors(module: nn.Module) -> dict[str, Tensor]:
    """A module's own buffers, and the tensors in its other attributes."""
    attributes = {key: value for key, value in vars(module).items() if key not in BOOKKEEPING}
    tensors = named_tensors(attributes) | registry(module, "buffers")
    return {key: tensor for key, tensor in tensors.items() if tensor is not None and tensor.numel()}


def _module_states(model: FunctionalModule) -> dict[str, dict[str, str]]:
    """For each module, a summary of the tensors and numbers that it holds."""
    states = {}
    for name, module in model.modules.items():
        state = {key: repr(v) for key, v in vars(module).items() if isinstance(v, int | float)}
        for key, tensor in (held_tensors(module) | registry(module, "parameters")).items():
            if tensor is not None and key not in _RUNNING_STATISTICS:
                state[key] = checksum(tensor)
        states[name] = state
    return states
