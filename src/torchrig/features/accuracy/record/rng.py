"""Gives both sides of a compare the same dropout masks and noise."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchrig.hardware import devices
from torchrig.torch_internals.dispatch import (
    OperatorMode,
    named_arguments,
    operator_name,
    tensors_in,
    without_modes,
)

# Noise under `keep_all`. Stochastic depth keeps its branch at this value, whether it is written
# as `rand < keep` or as `floor(keep + rand)`.
_CONSTANT = 0.53125


class RandomDraw(NamedTuple):
    shape: tuple[int, ...]
    state: int  # a checksum of the state of the model's own generator before the draw


class SharedRandomMode(OperatorMode):
    """Draws dropout masks and noise on the CPU, the same for every device, dtype and layout.

    The model's own generator still advances, and a draw repeats exactly when that generator's state
    does. So checkpointing that restores the state gets the same masks again, and checkpointing that
    loses it gets new ones, as in training.

    With `keep_all`, dropout drops nothing, and other noise is a constant. That is for shards, whose
    draws cannot equal the whole tensor's.
    """

    def __init__(self, keep_all: bool = False) -> None:
        self.keep_all = keep_all
        self.made: list[RandomDraw] = []
        self.hidden: str | None = None  # a random operator whose draws cannot be replaced
        self._seeds: dict[RandomDraw, int] = {}

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        name = operator_name(func)
        given = named_arguments(func, args, kwargs)
        if _is_switched_off(name, given):
            return func(*args, **kwargs)
        state = _generator_state(given)
        result = func(*args, **kwargs)
        first = tensors_in(result)[0]
        draw = RandomDraw(() if first.is_nested else tuple(first.shape), state)
        self.made.append(draw)
        source = np.random.RandomState(self._seeds.setdefault(draw, len(self._seeds)))
        if first.is_nested:
            return result  # its values come from operators that are seen in turn
        if name == "native_dropout":
            keep = 1 - given["p"]
            result[1].copy_(self._mask(source, draw, keep))
            result[0].copy_(args[0] * result[1] * (1 / keep if keep else 0))
        elif name == "bernoulli":
            p = given.get("p", 0.5 if func.overloadpacket.__name__.endswith("_") else args[0])
            result.copy_(self._mask(source, draw, p))
        elif name in ("rand", "rand_like", "uniform"):
            low, high = given.get("from", 0), given.get("to", 1)
            uniform = _tensor(_CONSTANT if self.keep_all else source.random_sample(draw.shape))
            result.copy_(low + (high - low) * uniform)
        elif name in ("randn", "randn_like", "normal") and _are_numbers(given, "mean", "std"):
            normal = _tensor(_CONSTANT if self.keep_all else source.standard_normal(draw.shape))
            result.copy_(given.get("mean", 0.0) + given.get("std", 1.0) * normal)
        else:
            self.hidden = name
        return result

    def _mask(
        self, source: np.random.RandomState, draw: RandomDraw, keep: Tensor | float
    ) -> Tensor:
        uniform = _tensor(source.random_sample(draw.shape))
        return (0 * uniform if self.keep_all else uniform) < torch.as_tensor(keep).cpu()


@contextmanager
def same_randomness(
    pinned: bool, *, keep_all: bool = False, seed: bool = True
) -> Iterator[SharedRandomMode | None]:
    """Seed all host generators. With `pinned`, also draw through a SharedRandomMode."""
    if seed:
        torch.default_generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
    if not pinned:
        yield None
        return
    with SharedRandomMode(keep_all) as draws:
        yield draws


def has_generator(device: torch.device) -> bool:
    return device.type != "cpu" and hasattr(devices.module_of(device), "get_rng_state")


class RandomState:
    """A snapshot of the random generators of Python, NumPy, torch and the device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, devices.module_of(device)
        self._host = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._own = self._module.get_rng_state(device) if has_generator(device) else None

    def restore(self) -> None:
        random.setstate(self._host[0])
        np.random.set_state(self._host[1])
        torch.set_rng_state(self._host[2])
        if self._own is not None:
            self._module.set_rng_state(self._own, self._device)


def _is_switched_off(name: str, given: dict[str, Any]) -> bool:
    """Whether this call draws nothing. torch tags attention and RNNs as random regardless."""
    if name == "native_dropout":
        return given["train"] is False
    if "attention" in name or "dropout" in given:
        return not (given.get("dropout_p") or (given.get("dropout") and given.get("train")))
    return False


def _generator_state(given: dict[str, Any]) -> int:
    tensors = [value for value in given.values() if isinstance(value, Tensor)]
    device = torch.device(given.get("device") or (tensors[0].device if tensors else "cpu"))
    with without_modes():
        if given.get("generator") is not None:
            state = given["generator"].get_state()
        elif has_generator(device):
            state = devices.module_of(device).get_rng_state(device)
        else:
            state = torch.get_rng_state()
            if device.type != "cpu":
                torch.rand(())  # the CPU's generator stands in for one that cannot be read
        return zlib.crc32(state.numpy().tobytes())


def _are_numbers(given: dict[str, Any], *names: str) -> bool:
    return not any(isinstance(given.get(name), Tensor) for name in names)


def _tensor(values: Any) -> Tensor:
    with without_modes():
        return torch.from_numpy(np.asarray(values, dtype=np.float32))
