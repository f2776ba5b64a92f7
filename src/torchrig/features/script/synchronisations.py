"""Finds the lines that read a tensor's value, and so make the host wait for an accelerator."""

import inspect
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from torchrig.core import locations, sources
from torchrig.features.script.names import DATA, OPTIMIZER
from torchrig.features.script.phases import PhaseTracker

_METHODS = {
    **{name: f".{name}()" for name in ("item", "tolist", "cpu", "numpy", "nonzero")},
    **{f"__{name}__": f"{name}()" for name in ("bool", "float", "int", "format", "repr")},
}
_OUR_FOLDERS = (str(Path(torch.__file__).parent), str(locations.PACKAGE))
Place = tuple[str, int, str]  # a file, a line, and the call


class Synchronisations:
    def __init__(self, phases: PhaseTracker, device: torch.device) -> None:
        self.phases, self.device, self._is_inside = phases, device, False
        self._steps: list[Counter[Place]] = []  # the seconds at each place

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, call in _METHODS.items():
                timed = self._timed(getattr(Tensor, name), call)
                stack.enter_context(mock.patch.object(Tensor, name, timed))
            timed = self._timed(torch.cuda.synchronize, "torch.cuda.synchronize()")
            stack.enter_context(mock.patch.object(torch.cuda, "synchronize", timed))
            yield

    def start_step(self) -> None:
        self._steps.append(Counter())

    def in_every_step(self) -> list[dict[str, Any]]:
        found = []
        for place in self._steps[0]:
            if all(place in step for step in self._steps):
                seconds = min(step[place] for step in self._steps)
                found.append(
                    dict(zip(("file", "line", "call"), place, strict=True), wait_s=seconds)
                )
        return found

    def _timed(self, function: Callable[..., Any], call: str) -> Callable[..., Any]:
        @torch.compiler.disable
        def timed(*args: Any, **kwargs: Any) -> Any:
            if not self._counts(args):
                return function(*args, **kwargs)
            self._is_inside, start = True, time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self._is_inside, seconds = False, time.perf_counter() - start
                file, line = _caller()
                # On a CPU, nothing tells which of a library's tensors would be on an accelerator.
                if self.device.type != "cpu" or str(sources.as_imported(file)) in sources.loaded:
                    self._steps[-1][file, line, call] += seconds  # type: ignore[assignment]

        return timed

    def _counts(self, args: tuple[Any, ...]) -> bool:
        if self._is_inside or not self.phases.is_own_thread:
            return False
        if args and isinstance(args[0], Tensor) and args[0].device.type != self.device.type:
            return False
        # Samplers and optimizers read tensors that they keep on the CPU.
        return self.device.type != "cpu" or self.phases.phase not in (DATA, OPTIMIZER)


def _caller() -> tuple[str, int]:
    frame = inspect.currentframe()
    while frame and frame.f_back and frame.f_code.co_filename.startswith(_OUR_FOLDERS):
        frame = frame.f_back
    assert frame is not None
    return frame.f_code.co_filename, frame.f_lineno
