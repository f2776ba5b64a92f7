"""Runs the reference's module in place of a faulty one, so that its parent can still be judged."""

from typing import Any

import torch
from torch import Tensor, nn

from torchrig.features.accuracy.peers import CannotCheck
from torchrig.features.accuracy.record.run import RecordedCall, map_inputs
from torchrig.models.pytree import map_tensors


class ReferenceFallback:
    """Runs the reference's module in the culprit's place, on the CPU and in at least float32.

    It is used where a recorded output cannot be: in a call that is recomputed or differentiated
    twice.

    An instance intercepts the culprit's calls. Its first argument, `own_call`, is the call that it
    has intercepted.
    """

    def __init__(self, module: nn.Module, call: RecordedCall, device: torch.device) -> None:
        self._module = module
        self._call = call  # as recorded on the candidate
        self._device = device
        self._running = False

    def __call__(self, own_call: Any, /, *args: Any, **kwargs: Any) -> Any:
        # If the reference and the candidate are one module object, the reference's call below is
        # intercepted too, and must be let through.
        if self._running:
            return own_call(*args, **kwargs)
        tensors = [*self._module.named_parameters(), *self._module.named_buffers()]
        state = {name: _widen_on_cpu(name, tensor.detach()) for name, tensor in tensors}
        self._running = True
        try:
            with torch.autocast("cpu", enabled=False):
                args, kwargs = map_inputs(_widen_on_cpu, args, kwargs)
                result = torch.func.functional_call(self._module, state, args, kwargs)
        finally:
            self._running = False
        return map_tensors(self._cast_as_recorded, result, "output")

    def _cast_as_recorded(self, path: str, tensor: Tensor) -> Tensor:
        layout = self._call.outputs.get(path)
        if layout is None:  # only the reference gives this output
            return tensor.to(self._device)
        cast = tensor.to("cpu" if layout.on_cpu else self._device, layout.dtype)
        if (tensor.isfinite() & ~cast.isfinite()).any():
            name, _ = self._call.key
            raise CannotCheck(f"its input has already overflowed in {name}")
        return cast


def _widen_on_cpu(_: str, tensor: Tensor) -> Tensor:
    dtype = tensor.dtype
    if tensor.is_floating_point():
        dtype = torch.promote_types(dtype, torch.float32)
    return tensor.to("cpu", dtype, copy=True)
