"""Keeps the ranks that run one compare together in agreement."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from torchrig.core.errors import RigError
from torchrig.torch_internals.dispatch import OperatorMode, is_collective, operator_name

T = TypeVar("T")


class CannotCheck(Exception):
    """A call cannot be checked. The message is the reason, which goes into its verdict."""


@dataclass(frozen=True)
class PeerRanks:
    """The ranks that run one compare together. The default is a single process.

    Ranks whose modules exchange tensors must replay the same calls in the same order, or they would
    hang. So every decision that could differ between ranks is shared through this class.
    """

    group: Any = None

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group) if self.group else 0

    def gather(self, value: T) -> list[T]:
        """Return each rank's `value`, in the order of the ranks."""
        if not self.group:
            return [value]
        values: list[Any] = [None] * dist.get_world_size(self.group)
        dist.all_gather_object(values, value, self.group)
        return values

    def union(self, mapping: dict[Any, T]) -> dict[Any, T]:
        """Merge all ranks' mappings. Where they share a key, the last rank's value stays."""
        merged: dict[Any, T] = {}
        for rank_mapping in self.gather(mapping):
            merged |= rank_mapping
        return merged

    def attempt(self, replay: Callable[[], T]) -> T:
        """Return the result of `replay`. If it fails on any rank, raise CannotCheck on all.

        A RigError, which is meant for the user, is raised as it is.
        """
        guard = _CollectiveGuard(self)
        failure: CannotCheck | None = None
        try:
            with guard if self.group else nullcontext():
                result = replay()
        except CannotCheck as error:
            failure = type(error)(str(error))  # without its traceback, which holds tensors
        except RigError as error:
            guard.finish(RigError(str(error)))
            raise
        except Exception as error:  # it worked in the whole model, so only the replay failed
            lines = str(error).strip().splitlines()
            message = lines[0] if lines else ""
            failure = CannotCheck(f"run alone, it raises {type(error).__name__}: {message:.200}")

        first_failure = guard.finish(failure)
        if first_failure:
            raise first_failure
        return result

    def raising_everywhere(self, work: Callable[[], T]) -> T:
        """Return the result of `work`. If any rank raises a RigError, raise it on all.

        Unlike `attempt`, this lets other errors through, and does not guard collectives in `work`.
        """
        message = None
        try:
            result = work()
        except RigError as error:
            message = str(error)
        for rank_message in self.gather(message):
            if rank_message:
                raise RigError(rank_message)
        return result


class _CollectiveGuard(OperatorMode):
    """Stops a replay before a collective that another rank will not join, since it has failed.

    Before each collective, and at its end, every rank says whether it is still running or has
    failed.
    """

    def __init__(self, peers: PeerRanks) -> None:
        self._peers = peers
        self._failure: Exception | None = None  # the lowest failed rank's

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # Not every rank takes part in a send, and a wait ends a collective that has begun.
        if is_collective(func) and not operator_name(func).startswith(("send", "recv", "wait")):
            if not self._failure:
                self._exchange_states(
                    is_running=True
                )  # this sets `_failure` if another rank has failed
            if self._failure:
                raise CannotCheck(str(self._failure))
        return func(*args, **kwargs)

    def finish(self, failure: Exception | None) -> Exception | None:
        """Wait until all ranks have ended or one has failed, and return that failure."""
        # A rank that has ended keeps answering, since the others report before each collective.
        while not self._failure and self._exchange_states(is_running=False, failure=failure):
            pass
        return self._failure

    def _exchange_states(self, *, is_running: bool, failure: Exception | None = None) -> bool:
        """Exchange the ranks' states, keep any failure, and return whether a rank still runs."""
        states = self._peers.gather((is_running, failure))
        self._failure = next((failure for _, failure in states if failure), None)
        return any(is_running for is_running, _ in states)
