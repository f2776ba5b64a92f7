"""How one block of calls is timed, and how ranks agree on its time."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torchrig.core.garbage_collector import paused_collector


@dataclass(frozen=True)
class Observed:
    """The circumstances of one timed block that may have changed its time."""

    tf32: str | None = None  # the operators that used TF32, on a device that has it
    compilations: int = 0  # that the device made by itself, as XLA does
    compile_s: float = 0.0
    warnings: tuple[str, ...] = ()


class Clock:
    """A wall clock that waits for queued device work on both sides of a block."""

    # The least that a block should last: far above the timer's cost and resolution, and far below
    # the time over which speeds drift.
    block_s = 0.001
    has_state = False  # whether `state` asks a driver

    def now(self) -> float:
        return time.perf_counter()

    def synchronize(self) -> None:
        """Wait until all the work queued so far is done."""

    def align(self) -> None:
        """Wait for the other ranks."""

    def slowest(self, values: Sequence[float]) -> list[float]:
        """Return each value's maximum over the ranks.

        Every decision to stop is made from such maxima, so that all the ranks stop together.
        """
        return list(values)

    def state(self) -> dict[str, Any]:
        """The device's clocks and throttling, where its driver tells."""
        return {}

    def observed(self) -> Observed:
        """What was observed during the block that has just been timed."""
        return Observed()

    def time(self, call: Callable[[], object], calls: int) -> float:
        """The seconds that `calls` calls take on this rank."""
        with paused_collector():
            self.synchronize()
            self.align()
            start = self.now()
            for _ in range(calls):
                call()
            self.synchronize()
            return self.now() - start
