"""The interface of a parallel strategy, through which the runner checks and times it."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Protocol

from torch.distributed import ProcessGroup

from torchrig.checks.step import Comparison
from torchrig.features.parallel.traffic import Traffic
from torchrig.worker.timing.engine import Variant

STEP = "step"


class ParallelStrategy(Protocol):
    """One rank's part. Every rank of its group gets the same calls, in the same order."""

    @abstractmethod
    def step(self) -> object:
        """One whole training step."""

    @abstractmethod
    def checks(self) -> Iterable[Comparison]:
        """Its errors against one device. This instance is never timed, so it may be changed."""

    @abstractmethod
    def controls(self) -> Iterable[Comparison]:
        """The errors of variants that are broken on purpose. Each must exceed its tolerance."""

    def traffic_in_theory(self) -> Traffic | None:
        """The collectives that one step should issue on this rank."""
        return None

    def state_bytes(self) -> dict[str, int]:
        """What this rank holds, by kind."""
        return {}

    def state_in_theory(self, *, padded: bool = True) -> dict[str, int]:
        """What all the ranks together should hold, with or without the padding of shards."""
        return {}

    def held_bytes(self) -> int | None:
        """What stays in memory between steps on this rank."""
        return None

    def peak_bytes(self) -> int | None:
        """The most that a step holds on this rank."""
        return None

    def timed_steps(self, silent_group: ProcessGroup | None) -> dict[str, Variant]:
        """STEP, and any others to time beside it.

        The collectives of `silent_group` do nothing. It is None on a torch with no such backend.
        """
        return {STEP: Variant(self.step)}
