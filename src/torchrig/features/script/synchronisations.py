"""Runs inside the script: finds the lines that read a tensor's value in every step.

Such a line makes the host wait for an accelerator.
"""

import inspect
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from torchrig.core import locations, sources
from torchrig.features.script.phases import PhaseTracker
from torchrig.features.script.steps import DATA, OPTIMIZER
from torchrig.torch_internals import cuda

# The methods of a tensor that read its value, and how a script spells each call.
_METHODS = {
    "item": ".item()",
    "tolist": ".tolist()",
    "cpu": ".cpu()",
    "numpy": ".numpy()",
    "nonzero": ".nonzero()",
    "__bool__": "bool()",
    "__float__": "float()",
    "__int__": "int()",
    "__format__": "format()",
    "__repr__": "repr()",
}
_TORCH_AND_TORCHRIG = (f"{Path(torch.__file__).parent}/", f"{locations.PACKAGE}/")


class CallSite(NamedTuple):
    file: str
    line: int
    call: str


class Synchronisations:
    """Times each call that reads a tensor's value or waits for the device, by line and by step."""

    def __init__(self, phases: PhaseTracker, device: torch.device) -> None:
        self.phases = phases
        self.device = device
        self._is_in_timed_call = False
        self._seconds_by_step: list[dict[CallSite, float]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, call in _METHODS.items():
                timed = self._add_timer(getattr(Tensor, name), call)
                stack.enter_context(mock.patch.object(Tensor, name, timed))
            timed = self._add_timer(cuda.backend().synchronize, "torch.cuda.synchronize()")
            stack.enter_context(mock.patch.object(cuda.backend(), "synchronize", timed))
            yield

    def start_step(self) -> None:
        self._seconds_by_step.append(defaultdict(float))

    def in_every_step(self) -> list[dict[str, Any]]:
        """Return the call sites that every step reached, each with its least wait in a step."""
        steps = self._seconds_by_step
        return [
            site._asdict() | {"wait_s": min(step[site] for step in steps)}
            for site in steps[0]
            if all(site in step for step in steps)
        ]

    def _add_timer(self, function: Callable[..., Any], call: str) -> Callable[..., Any]:
        @torch.compiler.disable
        def timed(*args: Any, **kwargs: Any) -> Any:
            if not self._should_time(args):
                return function(*args, **kwargs)
            self._is_in_timed_call = True
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                seconds = time.perf_counter() - start
                self._is_in_timed_call = False
                self._add_wait(call, seconds)

        return timed

    def _add_wait(self, call: str, seconds: float) -> None:
        """Charge `seconds` to the line that made the call, in the present step."""
        file, line = _caller()
        # On a CPU, nothing tells which of a library's tensors would be on an accelerator. So only
        # the script's own files count there.
        if self.device.type != "cpu" or _is_scripts_own(file):
            self._seconds_by_step[-1][CallSite(file, line, call)] += seconds

    def _should_time(self, args: tuple[Any, ...]) -> bool:
        if self._is_in_timed_call or not self.phases.is_training_thread:
            return False
        if args and isinstance(args[0], Tensor) and args[0].device.type != self.device.type:
            return False  # the tensor is not on the training device
        if self.device.type != "cpu":
            return True
        # Samplers and optimizers read tensors that would stay on the CPU beside an accelerator too.
        return self.phases.phase not in (DATA, OPTIMIZER)


def _is_scripts_own(file: str) -> bool:
    return str(sources.as_imported(file)) in sources.loaded


def _caller() -> tuple[str, int]:
    """Return the file and line of the innermost frame outside torch and torchrig."""
    frame = inspect.currentframe()
    while frame and frame.f_back and frame.f_code.co_filename.startswith(_TORCH_AND_TORCHRIG):
        frame = frame.f_back
    assert frame is not None
    return frame.f_code.co_filename, frame.f_lineno
