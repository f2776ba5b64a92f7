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
    """One call of a random operator. Two equal draws get the same random numbers."""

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
        self.made: list[RandomDraw] = []  # the draws so far, in order
        self.hidden: str | None = None  # a random operator whose draws cannot be replaced
        self._seeds: dict[RandomDraw, int] = {}

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator. If it is random, overwrite its result with the shared draw."""
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        name = operator_name(func)
        arguments = named_arguments(func, args, kwargs)
        if _is_switched_off(name, arguments):
            return func(*args, **kwargs)

        state = _generator_checksum(arguments)
        result = func(*args, **kwargs)
        output = tensors_in(result)[0]
        draw = RandomDraw(() if output.is_nested else tuple(output.shape), state)
        self.made.append(draw)
        # Distinct draws are seeded 0, 1, 2 and so on. A draw that repeats gets its earlier seed.
        seed = self._seeds.setdefault(draw, len(self._seeds))
        source = np.random.RandomState(seed)
        if output.is_nested:
            return result  # its values come from operators that are seen in turn

        if name == "native_dropout":
            dropped, mask = result
            keep = 1 - arguments["p"]
            mask.copy_(self._draw_mask(source, draw, keep))
            dropped.copy_(args[0] * mask * (1 / keep if keep else 0))
        elif name == "bernoulli":
            # Without `p`, bernoulli_ tosses a fair coin, and bernoulli's input holds the odds.
            is_in_place = func.overloadpacket.__name__.endswith("_")
            probability = arguments.get("p", 0.5 if is_in_place else args[0])
            result.copy_(self._draw_mask(source, draw, probability))
        elif name in ("rand", "rand_like", "uniform"):
            low = arguments.get("from", 0)
            high = arguments.get("to", 1)
            uniform = _as_tensor(_CONSTANT if self.keep_all else source.random_sample(draw.shape))
            result.copy_(low + (high - low) * uniform)
        elif name in ("randn", "randn_like", "normal") and _are_numbers(arguments, "mean", "std"):
            normal = _as_tensor(_CONSTANT if self.keep_all else source.standard_normal(draw.shape))
            result.copy_(arguments.get("mean", 0.0) + arguments.get("std", 1.0) * normal)
        else:
            self.hidden = name
        return result

    def _draw_mask(
        self, source: np.random.RandomState, draw: RandomDraw, probability: Tensor | float
    ) -> Tensor:
        """Return a mask in which each element is True with this probability."""
        uniform = _as_tensor(source.random_sample(draw.shape))
        if self.keep_all:
            uniform = 0 * uniform
        return uniform < torch.as_tensor(probability).cpu()


@contextmanager
def same_randomness(
    pinned: bool, *, keep_all: bool = False, seed: bool = True
) -> Iterator[SharedRandomMode | None]:
    """A context in which each run gets the same random numbers.

    With `seed`, it seeds the generators of torch on the CPU, Python and NumPy. With `pinned`, it
    also draws through a SharedRandomMode, which it yields. Otherwise it yields None.
    """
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
    """Whether the device has a random generator of its own, whose state can be read."""
    return device.type != "cpu" and hasattr(devices.module_of(device), "get_rng_state")


class RandomState:
    """A snapshot of the random generators of Python, NumPy, torch and the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._python_state = random.getstate()
        self._numpy_state = np.random.get_state()
        self._torch_state = torch.get_rng_state()
        self._device_state = None
        if has_generator(device):
            devices.refuse_if_lost(device)
            self._device_state = devices.module_of(device).get_rng_state(device)

    def restore(self) -> None:
        random.setstate(self._python_state)
        np.random.set_state(self._numpy_state)
        torch.set_rng_state(self._torch_state)
        if self._device_state is None:
            return
        try:
            devices.module_of(self._device).set_rng_state(self._device_state, self._device)
        except RuntimeError:
            # An illegal access has been reported where it happened, and leaves nothing to restore.
            if not devices.is_lost(self._device):
                raise


def _is_switched_off(name: str, arguments: dict[str, Any]) -> bool:
    """Whether this call draws nothing. torch tags attention and RNNs as random regardless."""
    if name == "native_dropout":
        return arguments["train"] is False
    if "attention" in name or "dropout" in arguments:
        attention_drops = arguments.get("dropout_p")
        rnn_drops = arguments.get("dropout") and arguments.get("train")
        return not (attention_drops or rnn_drops)
    return False


def _generator_checksum(arguments: dict[str, Any]) -> int:
    """Return a checksum of the state of the generator that an operator is about to draw from."""
    tensors = [value for value in arguments.values() if isinstance(value, Tensor)]
    device = torch.device(arguments.get("device") or (tensors[0].device if tensors else "cpu"))
    with without_modes():
        if arguments.get("generator") is not None:
            state = arguments["generator"].get_state()
        elif has_generator(device):
            state = devices.module_of(device).get_rng_state(device)
        else:
            state = torch.get_rng_state()
            if device.type != "cpu":
                torch.rand(())  # the CPU's generator stands in for one that cannot be read
        return zlib.crc32(state.numpy().tobytes())


def _are_numbers(arguments: dict[str, Any], *names: str) -> bool:
    """Whether each of these arguments is a plain number or left out, and so is no tensor."""
    return not any(isinstance(arguments.get(name), Tensor) for name in names)


def _as_tensor(values: Any) -> Tensor:
    with without_modes():
        return torch.from_numpy(np.asarray(values, dtype=np.float32))
