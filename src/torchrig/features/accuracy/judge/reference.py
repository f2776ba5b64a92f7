"""Records the reference's run once, for all passes over a candidate to share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchrig.core.errors import RigError
from torchrig.features.accuracy.judge.call_verdict import ExpectedResults
from torchrig.features.accuracy.record.run import ModelRun, ModelSetup, TensorSnapshots
from torchrig.features.accuracy.record.store import Store, StoredTensor
from torchrig.features.accuracy.replay.case import CPU, ReplayCase
from torchrig.models.functional_module import FunctionalModule
from torchrig.models.pytree import map_tensors
from torchrig.models.tensor_values import whole
from torchrig.models.workload import move

# The largest gradient is scaled to this, so that float16 holds both its sums and small gradients.
_LARGEST_SCALED = 256


@dataclass(frozen=True)
class RecordedReference:
    """The reference's one forward and backward pass, with every tensor that passed a module."""

    run: ModelRun
    keeper: TensorSnapshots  # it holds the parameters' gradients and the buffers after the run
    store: Store  # where the recorded tensors are kept, in memory or on disk
    inputs: tuple[Any, Any]  # (args, kwargs)
    loss: Callable[[Any], Tensor]
    # For a reference that was loaded from a folder, this looks up a call's results there.
    saved: Callable[[ReplayCase], ExpectedResults] | None = None

    @property
    def model(self) -> FunctionalModule:
        return self.run.side.model

    @property
    def usual_gradient(self) -> float:
        """A plausible size for an element of a gradient that has to be made up."""
        return self.keeper.largest_gradient / _LARGEST_SCALED or 1.0

    def gradients(self) -> dict[str, StoredTensor]:
        """Each parameter's gradient, if it got one."""
        state = self.keeper.state.items()
        return {name: stored for (kind, name), stored in state if kind == "parameter gradient"}

    def loss_scale(self, dtype: torch.dtype) -> float:
        """A power of two that brings the gradients into float16's range, or 1 for other dtypes."""
        if dtype != torch.float16 or not self.keeper.largest_gradient:
            return 1.0
        return 2.0 ** math.floor(math.log2(_LARGEST_SCALED / self.keeper.largest_gradient))


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def device_of(model: FunctionalModule) -> torch.device:
    return next((tensor.device for tensor in model.state.values()), CPU)


def reference_setup(model: FunctionalModule) -> ModelSetup:
    """A reference is recorded where it is, in float32 unless it is in float64."""
    return ModelSetup(model, device_of(model), cast=at_least_float32, cast_input=at_least_float32)


def record_reference(
    model: FunctionalModule, inputs: Any, loss: Callable[[Any], Tensor], store: Store
) -> RecordedReference:
    """Run the reference forward and backward, and keep every call's tensors in `store`."""
    setup = reference_setup(model)
    run = ModelRun(replace(setup, random=True), inputs, store)

    def shared_loss(output: Any) -> Tensor:
        """The loss is not under test, so both sides run it on the reference's device and dtype."""
        dtypes = [tensor.dtype for tensor in run.output.values() if tensor.is_floating_point()]
        output = map_tensors(lambda _, tensor: whole(tensor), output)
        value = loss(move(output, setup.device, dtypes[0] if dtypes else None))
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise RigError(f"The loss must be a tensor with one element, not {value!r:.80}")
        return value

    # A first run shows whether the model draws random numbers, which all later runs must share.
    run.unrecorded()
    run.side = replace(setup, random=bool(run.draws and run.draws.made))

    keeper = TensorSnapshots(store)
    run.record(shared_loss, keeper)
    return RecordedReference(run, keeper, store, inputs, shared_loss)
