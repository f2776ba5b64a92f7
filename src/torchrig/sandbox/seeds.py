"""Runs inside the script: adds an offset to its seeds, so that one command gives several runs.

The global generators of torch, NumPy and `random` are offset whoever seeds them, which covers
helpers such as `transformers.set_seed`. A private generator is offset only if the user's own code
or torch seeds it. Another library may derive a constant from its seed, or cache the result under
that seed, as `datasets` does in a folder that is really written.
"""

import ctypes
import functools
import gc
import numbers
import random
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torchrig.sandbox.import_hooks import after_import

# Scripts add the rank or the epoch to their seed, so the seeds of two runs must lie far apart.
_STRIDE = 1_000_003
_LOW_BITS = 2**32  # NumPy takes no larger seed, so a sum wraps around within these bits
_PACKAGE_FOLDERS = ("/site-packages/", "/dist-packages/")


def offset_for(run_seed: int) -> int:
    """Return what is added to each seed in a run. The run with seed 0 is the script as written."""
    return run_seed * _STRIDE % _LOW_BITS


def install(offset: int) -> None:
    """Call this before the script starts, since it may seed `random` before it imports torch."""
    seeds = _Seeds(offset)
    _patch_random(seeds)
    after_import("numpy.random", lambda module: _patch_numpy(module, seeds))
    after_import("torch", lambda module: _patch_torch(module, seeds))


class _Seeds:
    """Adds one run's offset to seeds."""

    def __init__(self, offset: int) -> None:
        self._offset = offset
        self._shifted_seeds: set[int] = set()  # those that `shift` has returned

    def shift(self, seed: Any) -> Any:
        """Offset an integer, or each one in a list. Leave anything else, such as None, alone."""
        if isinstance(seed, list | tuple):
            return [self.shift(part) for part in seed]
        if not isinstance(seed, numbers.Integral):
            return seed
        # `manual_seed(initial_seed())` must replay the same numbers, so no seed is offset twice.
        if int(seed) in self._shifted_seeds:
            return seed
        high, low = divmod(int(seed), _LOW_BITS)
        result = high * _LOW_BITS + (low + self._offset) % _LOW_BITS
        self._shifted_seeds.add(result)
        return result

    def shift_private(self, seed: Any) -> Any:
        """Offset the seed of a private generator, unless a library other than torch chose it."""
        # The seed was chosen by the first caller that is neither our wrappers nor `random` itself.
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") in (__name__, "random"):
            frame = frame.f_back
        is_torch = frame.f_globals.get("__name__", "").startswith("torch.")
        is_library = any(folder in frame.f_code.co_filename for folder in _PACKAGE_FOLDERS)
        is_other_library = is_library and not is_torch
        return seed if is_other_library else self.shift(seed)


def _patch_random(seeds: _Seeds) -> None:
    set_seed = random.Random.seed
    global_generator = random.seed.__self__  # type: ignore[attr-defined]

    @functools.wraps(set_seed)
    def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
        shift = seeds.shift if generator is global_generator else seeds.shift_private
        set_seed(generator, shift(a), version)

    random.Random.seed = seed  # type: ignore[method-assign,assignment]
    random.seed = global_generator.seed  # the old `random.seed` is bound to the unpatched method


def _patch_numpy(module: Any, seeds: _Seeds) -> None:
    module.seed = _with_shifted_seed(module.seed, seeds.shift)
    module.default_rng = _with_shifted_seed(module.default_rng, seeds.shift_private)
    real_class = module.RandomState

    class AcceptsRealInstances(type):
        """NumPy's own instances must still pass `isinstance(x, np.random.RandomState)`."""

        def __instancecheck__(cls, instance: Any) -> bool:
            if cls is RandomState:
                return isinstance(instance, real_class)
            return super().__instancecheck__(instance)

    class RandomState(real_class, metaclass=AcceptsRealInstances):  # type: ignore[misc,valid-type]
        def __init__(self, seed: Any = None) -> None:
            super().__init__(seeds.shift_private(seed))

        def seed(self, seed: Any = None) -> None:
            super().seed(seeds.shift_private(seed))

    module.RandomState = RandomState


def _with_shifted_seed(function: Callable[[Any], Any], shift: Callable[[Any], Any]) -> Any:
    @functools.wraps(function)
    def call_with_shifted_seed(seed: Any = None) -> Any:
        return function(shift(seed))

    return call_with_shifted_seed


def _patch_torch(torch: ModuleType, seeds: _Seeds) -> None:
    """Patch Generator's method, in which `torch.manual_seed` and the samplers all end."""
    set_seed = torch.Generator.manual_seed

    def manual_seed(generator: Any, seed: Any) -> Any:
        return set_seed(generator, seeds.shift_private(seed))

    # Python refuses to set an attribute of a class that is written in C, and a subclass would miss
    # the generators that torch makes itself. So the class's own dictionary is changed.
    (attributes,) = gc.get_referents(torch.Generator.__dict__)
    attributes["manual_seed"] = manual_seed
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.Generator))
