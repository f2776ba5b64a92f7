"""The interface of a parallel strategy, through which the runner checks and times it."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Protocol

from torch.distributed import ProcessGroup

from torchrig.checks.step import Comparison
from torchrig.features.parallel.traffic import Traffic
from torchrig.worker.timing.engine import Variant

STEP = "step"  # the name of a strategy's ordinary step, among those that it times


class ParallelStrategy(Protocol):
    """One rank's part of a strategy. Every rank of its group gets the same calls, in order."""

    @abstractmethod
    def step(self) -> object:
        """Run one whole training step."""

    @abstractmethod
    def checks(self) -> Iterable[Comparison]:
        """Compare a step with one device's. This instance is never timed, so it may be changed."""

    @abstractmethod
    def controls(self) -> Iterable[Comparison]:
        """Compare variants that are broken on purpose. Each error must exceed its tolerance."""

    def traffic_in_theory(self) -> Traffic | None:
        """The collectives that one step should issue on this rank, if they are known."""
        return None

    def state_bytes(self) -> dict[str, int]:
        """The bytes that this rank holds, by kind, such as parameters or gradients."""
        return {}

    def state_in_theory(self, *, padded: bool = True) -> dict[str, int]:
        """The bytes that all ranks together should hold, with or without the padding of shards."""
        return {}

    def held_bytes(self) -> int | None:
        """The bytes that stay in memory between steps on this rank."""
        return None

    def peak_bytes(self) -> int | None:
        """The most bytes that a step holds on this rank."""
        return None

    def timed_steps(self, silent_group: ProcessGroup | None) -> dict[str, Variant]:
        """The steps to time, by name. One is STEP, and any others take turns with it.

        The collectives of `silent_group` do nothing, so a step in that group shows the time without
        communication. It is None if this version of torch has no such backend.
        """
        return {STEP: Variant(self.step)}
