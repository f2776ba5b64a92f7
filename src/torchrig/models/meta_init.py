"""Builds a model with no weights, runs it on fake tensors, and gives its shards random values.

This is how a model that is too large for one device is loaded: its parameters are created on the
meta device, the model is sharded, and each rank then allocates only its own part.
"""

import math
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from torchrig.models.fake_tensors import FakeTensorRunner
from torchrig.models.functional_module import FunctionalModule
from torchrig.models.tensor_values import is_sharded
from torchrig.models.workload import Workload, keeping_ties, local_part

_SMALL_BYTES = 2**24  # a layer may allocate a tensor of this size, even in a model with no weights


@contextmanager
def without_weights(after_bytes: int = 0) -> Iterator[None]:
    """Within this context, new parameters go to the meta device. Inputs and buffers stay real.

    The first parameters stay real too, up to a total of `after_bytes`.
    """
    # Each parameter's stand-in, or None if it stays real. A tied parameter is registered twice, and
    # must get the same stand-in both times.
    replacements = WeakIdKeyDictionary()
    total_bytes = 0

    def to_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> nn.Parameter | None:
        nonlocal total_bytes
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            return None
        if parameter not in replacements:
            total_bytes += parameter.nbytes
            replacement = None
            if total_bytes > after_bytes:
                replacement = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
            replacements[parameter] = replacement
        return replacements[parameter]

    register_hook: Any = nn.modules.module.register_module_parameter_registration_hook
    with register_hook(to_meta), _EmptyOnMeta(above_bytes=max(after_bytes, _SMALL_BYTES)):
        yield


class _EmptyOnMeta(TorchFunctionMode):
    """Puts a large `torch.empty` on the meta device, if a constructor calls it.

    A layer allocates its weight before it registers it, and so before `to_meta` can replace it.
    Even that brief allocation may exceed a memory limit.
    """

    def __init__(self, above_bytes: int) -> None:
        super().__init__()
        self.above_bytes = above_bytes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty and sys._getframe(1).f_code.co_name == "__init__":  # the caller
            on_meta = func(*args, **kwargs | {"device": "meta"})
            if on_meta.nbytes > self.above_bytes:
                return on_meta
        return func(*args, **kwargs)


@contextmanager
def runnable(work: Workload) -> Iterator[Workload]:
    """Yield `work` for a run that needs only shapes. A large model runs on fake tensors."""
    if work.smaller is None:
        yield work
        return
    fake_device = FakeTensorRunner().as_probe_device()
    args, kwargs, targets = fake_device.convert(work.all_inputs)
    model = FunctionalModule(work.module)
    with (
        model.with_tensor_copies("", lambda _, tensor: fake_device.convert(tensor), lazily=False),
        fake_device.context(),
    ):
        yield replace(work, args=args, kwargs=kwargs, targets=targets, smaller=None)


def materialize(module: nn.Module, device: torch.device) -> None:
    """If the weights are on the meta device, allocate and initialize this rank's part of each."""
    if not any(weight.is_meta for weight in module.parameters()):
        return

    # The buffers are real, and `to_empty` would lose their values.
    buffers = {owner: dict(owner.named_buffers(recurse=False)) for owner in module.modules()}
    with keeping_ties(module):
        module.to_empty(device=device)
    for owner, owners_buffers in buffers.items():
        for name, buffer in owners_buffers.items():
            setattr(owner, name, buffer)

    for name, weight in module.named_parameters():
        initialize(name, weight)


@torch.no_grad()
def initialize(name: str, weight: Tensor) -> None:
    """Fill this rank's part of `weight` with values that keep activations finite.

    The seed comes from the weight's name and the shard's position, so ranks that hold the same
    shard get the same values.
    """
    local = local_part(weight)
    if weight.ndim < 2 or not weight.is_floating_point():
        is_bias = "bias" in name.rpartition(".")[2]
        local.fill_(0 if is_bias else 1)
        return

    seed_text = name
    if is_sharded(weight):
        sharded: Any = weight
        axes = zip(sharded.placements, sharded.device_mesh.get_coordinate(), strict=True)
        seed_text += str([index for placement, index in axes if not placement.is_replicate()])
    generator = torch.Generator(local.device).manual_seed(zlib.crc32(seed_text.encode()))

    # Three dimensions are a stack of matrices, as experts have, or a 1-D convolution's filters.
    # A filter's last dimension is its kernel size, which is taken to be at most 16.
    is_stack = weight.ndim == 3 and weight.shape[-1] > 16
    fan_in = weight.shape[-1] if is_stack else math.prod(weight.shape[1:])
    local.normal_(std=0.5 / math.sqrt(fan_in), generator=generator)
