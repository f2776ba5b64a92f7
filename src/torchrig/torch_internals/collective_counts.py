"""Counts the collectives that this rank has begun in each process group.

All members of a group make the same collectives, so a member whose count is higher than ours has
begun one that we have not. The counts come from the backend's own sequence number, which also
covers the collectives that DDP makes in C++.
"""

import threading
from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch.distributed as dist

from torchrig.torch_internals.lookup import private, private_attribute

_FEATURE = "A check on several ranks"
_BACKENDS_THAT_COUNT = ("gloo", "nccl")
# These methods may advance the sequence number too, and not equally on every member.
_POINT_TO_POINT = ("send", "recv", "recv_anysource", "monitored_barrier", "_start_coalescing")


class CollectiveCounts:
    """This rank's counts. Any thread may call `read`.

    Make one before any communication, since it patches ProcessGroup, for the rest of the process,
    to leave the point-to-point calls out of the counts.
    """

    def __init__(self) -> None:
        # How far the point-to-point calls have advanced each group's sequence number.
        self._point_to_point_calls: Counter[dist.ProcessGroup] = Counter()
        self._lock = threading.RLock()
        for name in _POINT_TO_POINT:
            method = private_attribute(dist.ProcessGroup, name, _FEATURE)
            setattr(dist.ProcessGroup, name, self._leave_uncounted(method))

    def read(self) -> dict[str, int]:
        """Return the count of each group, by the name that all its members know it by."""
        groups = list(private("torch.distributed.distributed_c10d._world", _FEATURE).pg_names)
        counts = {}
        with self._lock:
            for group in groups:
                uncounted = self._point_to_point_calls[group]
                counts[group.group_name] = _sequence_number(group) - uncounted
        return counts

    def _leave_uncounted(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            with self._lock:
                before = _sequence_number(group)
                try:
                    return method(group, *args, **kwargs)
                finally:
                    self._point_to_point_calls[group] += _sequence_number(group) - before

        return call


def _sequence_number(group: dist.ProcessGroup) -> int:
    if group.name() not in _BACKENDS_THAT_COUNT:
        return 0
    return int(private_attribute(group, "_get_sequence_number_for_group", _FEATURE)())
