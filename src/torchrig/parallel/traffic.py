"""Counts the collectives that a piece of code really issues."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Collective to (count, bytes). Bytes are those of the whole buffer, as in nccl-tests: the output
# of an all-gather and the input of a reduce-scatter. A count of None is not fixed by theory.
Traffic = dict[str, tuple[Any, int]]
_KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send")


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.traffic: Traffic = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor lowers the call, and its collectives come back here
        result = func(*args, **(kwargs or {}))
        if "c10d" in func.namespace:
            name = func.name().partition("::")[2].replace("_", "")
            for kind in (kind for kind in _KINDS if name.startswith(kind.replace("_", ""))):
                sizes = [
                    sum(t.nbytes for t in tree_leaves(part) if isinstance(t, Tensor))
                    for part in (*args, *([result] if "functional" in func.namespace else []))
                ]
                count, total = self.traffic.get(kind, (0, 0))
                self.traffic[kind] = (count + 1, total + max(sizes))
        return result


def observe(call: Callable[[], object]) -> Traffic:
    with _Counter() as counter:
        call()
    return counter.traffic


def add(*parts: Traffic) -> Traffic:
    total: Traffic = {}
    for part in parts:
        for kind, (count, size) in part.items():
            before = total.get(kind, (0, 0))
            total[kind] = (before[0] + count, before[1] + size)
    return total


def mismatch(seen: Traffic, theory: Traffic) -> float:
    """0 if they are equal. Otherwise the largest relative gap in a count or in bytes."""
    gaps = [0.0]
    for kind in seen | theory:
        pairs = zip(seen.get(kind, (0, 0)), theory.get(kind, (0, 0)), strict=True)
        gaps += [abs(a - b) / max(a, b, 1) for a, b in pairs if b is not None]
    return max(gaps)
