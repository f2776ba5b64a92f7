"""Runs inside the script: follows its first micro-batch, and stops it before its first update."""

import functools
import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from torchrig.models.from_script.hand_over import FirstStep, ModuleCall, hand_over
from torchrig.models.from_script.loss_tape import Call
from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.sandbox import inside
from torchrig.torch_internals.grad_scaler import UnscaledLosses


class _Observer(TorchFunctionMode):
    """Records the calls of modules, and the torch calls after them, up to the first backward."""

    def __init__(self) -> None:
        super().__init__()
        self.step = FirstStep()
        self._unscaled_losses = UnscaledLosses()
        self._is_in_module = False

    def install(self) -> None:
        self._watch_module_calls()
        register_optimizer_step_pre_hook(self._update_starts)
        self._unscaled_losses.install()
        self.__enter__()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.backward, torch.autograd.backward):
            self.step.micro_batches += 1
            if self.step.loss is None:
                roots = [args[0]] if isinstance(args[0], Tensor) else list(args[0])
                self.step.loss = self._unscaled_losses.take(roots)[0]
                kwargs = kwargs | {"retain_graph": True}  # the replayed loss is checked against it
            return func(*args, **kwargs)

        result = func(*args, **kwargs)
        if self.step.modules and self.step.loss is None and not self._is_in_module:
            self.step.calls.append(Call(func, args, kwargs, result))
        return result

    def _watch_module_calls(self) -> None:
        """Patch nn.Module, since a hook on all modules would not get their keyword arguments."""
        call_module = nn.Module.__call__

        @functools.wraps(call_module)
        def record_and_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self._is_in_module or self.step.loss is not None or not _is_model(module):
                return call_module(module, *args, **kwargs)

            self._is_in_module = True
            try:
                inputs = map_tensors(lambda _, tensor: tensor.detach().clone(), (args, kwargs))
                output = call_module(module, *args, **kwargs)
                if any(tensor.requires_grad for tensor in named_tensors(output).values()):
                    call = ModuleCall(module, inputs, output, _autocast_dtype(module))
                    self.step.modules.append(call)
            finally:
                self._is_in_module = False
            return output

        nn.Module.__call__ = record_and_call  # type: ignore[method-assign]

    def _update_starts(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if callable(closure):  # Lightning runs forward and backward there
            with torch.enable_grad():
                closure()

        if self.step.loss is not None:
            self.__exit__(None, None, None)
            inside.finish({"problem": hand_over(self.step, optimizer)})


def _is_model(module: nn.Module) -> bool:
    """Whether it has weights, as a loss does not, and is not one of torch's wrappers."""
    wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    is_wrapper = isinstance(module, wrappers) or type(module).__name__ == "OptimizedModule"
    return not is_wrapper and next(module.parameters(), None) is not None


def _autocast_dtype(module: nn.Module) -> torch.dtype | None:
    device_type = next(module.parameters()).device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def install(seed: int) -> None:
    """The sandbox's entry point. A script that sets its own seeds overrides `seed`."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    _Observer().install()
