"""Exchanges values between the ranks that make a check, and notices a rank that never will.

A collective would hang, or pair up with some other collective, under `if ctx.rank == 0`. So each
rank posts its value in torch's store instead, and waits for the others' values. A slow rank is
waited for however long it takes. The wait ends with an error only if a rank cannot come:

- it has ended,
- it waits at another exchange for this rank, directly or through other ranks, or
- it has begun a collective that this rank has not joined.
"""

import json
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

import torch.distributed as dist

from torchrig.core.errors import RigError
from torchrig.torch_internals.collective_counts import CollectiveCounts

_REPORT_EVERY_S = 0.5
_LONGEST_PAUSE_S = 0.01
_REMEDY = (
    "Every rank must call ctx.measure alike, and make each check with the same name and labels and"
    " in the same order. A check that only some ranks make must list them, as in on_ranks=[0]."
)


class _Exchange(TypedDict):
    """One meeting of some ranks."""

    key: str  # the same on all of those ranks, and different for each meeting
    ranks: list[int]
    point: str  # in words that suit an error's message, such as "the check 'loss'"


class Rendezvous:
    """One rank's side of the exchanges. It writes these keys to the store:

    - `value/KEY/RANK` has the rank's value for one exchange.
    - `latest/RANK` has the exchange that the rank came to last.
    - `collectives/RANK` has the number of collectives that it has begun in each process group.
    - `ended/RANK` is there once its experiment has returned.
    """

    def __init__(self, store: dist.Store, rank: int, world_size: int) -> None:
        self._store = dist.PrefixStore("torchrig", store)
        self._rank = rank
        self._world_size = world_size
        self._visits: Counter[str] = Counter()
        self._collectives = CollectiveCounts()
        self._may_report = threading.Event()
        self._may_report.set()
        threading.Thread(target=self._report_collectives, daemon=True).start()

    def exchange(self, point: str, value: Any, ranks: Collection[int]) -> list[Any]:
        """Return the value that each of `ranks` brings to its next visit of `point`."""
        members = sorted(ranks)
        place = f"{point}/{members}"
        self._visits[place] += 1
        exchange = _Exchange(key=f"{place}/{self._visits[place]}", ranks=members, point=point)
        self._write(f"value/{exchange['key']}/{self._rank}", value)
        self._write(f"latest/{self._rank}", exchange)

        pause_s = 0.0
        while self._absent_ranks(exchange):
            self._require_that_all_can_come(exchange)
            time.sleep(pause_s)
            pause_s = min(_LONGEST_PAUSE_S, pause_s + 0.0002)
        return [self._read(f"value/{exchange['key']}/{rank}") for rank in members]

    def leave(self) -> None:
        """Tell the other ranks that this one will come to no more exchanges."""
        self._write(f"ended/{self._rank}", True)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep the reporting thread asleep, so that it takes nothing from a timed step."""
        self._may_report.clear()
        try:
            yield
        finally:
            self._may_report.set()

    def _require_that_all_can_come(self, exchange: _Exchange) -> None:
        obstacles = self._find_obstacles()
        # Ask who is absent only now. A rank may have come, and gone on, while we looked.
        for rank in self._absent_ranks(exchange):
            if rank in obstacles:
                raise RigError(
                    f"Rank {self._rank} waits at {exchange['point']}, but rank {rank} "
                    f"{obstacles[rank]}. {_REMEDY}"
                )

    def _find_obstacles(self) -> dict[int, str]:
        """Say what holds up each rank that cannot go on for as long as this rank waits."""
        other_ranks = [rank for rank in range(self._world_size) if rank != self._rank]
        our_counts = self._collectives.read()
        obstacles = {}
        for rank in other_ranks:
            their_counts = self._read(f"collectives/{rank}") or {}
            if self._read(f"ended/{rank}"):
                obstacles[rank] = "has ended without it"
            elif any(their_counts.get(group, 0) > count for group, count in our_counts.items()):
                obstacles[rank] = "has gone on to a collective without it"

        # A rank that waits for this rank, or for a held-up one, is held up too. Add such ranks
        # until no more are found.
        latest = {rank: self._read(f"latest/{rank}") for rank in other_ranks}
        held_up: set[int] = set()
        while held_up != {self._rank, *obstacles}:
            held_up = {self._rank, *obstacles}
            for rank, exchange in latest.items():
                if exchange and held_up.intersection(self._absent_ranks(exchange)):
                    obstacles.setdefault(rank, f"waits at {exchange['point']}")
        return obstacles

    def _report_collectives(self) -> None:
        """Post this rank's counts from a thread, since a rank inside a collective cannot."""
        reported = None
        while True:
            time.sleep(_REPORT_EVERY_S)
            self._may_report.wait()
            counts = self._collectives.read()
            if counts != reported:
                self._write(f"collectives/{self._rank}", counts)
                reported = counts

    def _absent_ranks(self, exchange: _Exchange) -> list[int]:
        prefix = f"value/{exchange['key']}"
        return [rank for rank in exchange["ranks"] if not self._store.check([f"{prefix}/{rank}"])]

    def _write(self, key: str, value: Any) -> None:
        self._store.set(key, json.dumps(value))

    def _read(self, key: str) -> Any:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None
