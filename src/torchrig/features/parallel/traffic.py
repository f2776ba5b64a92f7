"""Counts the collectives that a piece of code really issues, and compares them with theory."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from torchrig.models.operator_recorder import OperatorCall, OperatorRecorder
from torchrig.torch_internals.dispatch import is_collective, tensors_in

# Maps a kind of collective to (count, bytes). Bytes are those of the whole buffer, as in
# nccl-tests: the output of an all-gather, and the input of a reduce-scatter or an all-to-all. In an
# expected Traffic, a count of None means that any count is right.
Traffic = dict[str, tuple[Any, int]]
_KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send")


def observe(call: Callable[[], object]) -> Traffic:
    """Run `call`, and return the collectives that it issued on this rank."""
    traffic: Traffic = {}
    with OperatorRecorder(partial(_count, traffic), eager=True):
        call()
    return traffic


def _count(traffic: Traffic, call: OperatorCall) -> None:
    kind = _kind_of(call)
    if kind is None:
        return
    count, size = traffic.get(kind, (0, 0))
    traffic[kind] = (count + 1, size + _buffer_bytes(call, kind))


def _kind_of(call: OperatorCall) -> str | None:
    if not is_collective(call.func):
        return None
    name = call.name.replace("_", "")  # torch has both `allreduce_` and `all_reduce`
    for kind in _KINDS:
        if name.startswith(kind.replace("_", "")):
            return kind
    return None


def _buffer_bytes(call: OperatorCall, kind: str) -> int:
    # A functional collective returns its output, and the others are given it as an argument.
    is_functional = "functional" in call.func.namespace
    if kind == "all_to_all":  # only its input counts, since more may arrive than was sent
        input_index = 0 if is_functional else 1
        buffers = [call.args[input_index]]
    elif is_functional:
        buffers = [*call.args, call.result]
    else:
        buffers = list(call.args)
    # The whole buffer is the largest of these, each of which may be a list of tensors.
    return max(sum(tensor.nbytes for tensor in tensors_in(buffer)) for buffer in buffers)


def add(*parts: Traffic) -> Traffic:
    total: Traffic = {}
    for part in parts:
        for kind, (count, size) in part.items():
            total_count, total_size = total.get(kind, (0, 0))
            total[kind] = (total_count + count, total_size + size)
    return total


def total_bytes(traffic: Traffic) -> int:
    return sum(size for _, size in traffic.values())


class ExpectedTraffic:
    """The traffic that a step should cause. Each layer adds its part as it runs."""

    def __init__(self) -> None:
        self.total: Traffic = {}

    def clear(self) -> None:
        self.total = {}

    def add(
        self, forward: Traffic, backward: Traffic | None = None, output: Tensor | None = None
    ) -> None:
        """Count `forward` at once, and `backward` when `output` gets its gradient.

        An output that checkpointing recomputes gets no gradient, so `backward` is counted once.
        """
        self.total = add(self.total, forward)
        if backward and output is not None and output.requires_grad:
            output.register_hook(lambda _: self.add(backward))


def mismatch(seen: Traffic, theory: Traffic) -> float:
    """The largest relative difference in any collective's count or bytes, or 0 if all are equal."""
    gaps = [0.0]
    for kind in seen | theory:
        for actual, expected in zip(seen.get(kind, (0, 0)), theory.get(kind, (0, 0)), strict=True):
            if expected is not None:
                gaps.append(abs(actual - expected) / max(actual, expected, 1))
    return max(gaps)
