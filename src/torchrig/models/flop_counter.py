"""Counts a call's floating-point operations from the shapes of the operators that it runs.

The call runs under a dispatch mode that sees every operator, forward and backward.
operator_flops.py gives each operator's FLOPs, and recomputation.py decides whether they are the
model's own or are recomputation. A kernel that torch does not dispatch states its FLOPs with
`add_flops`.
"""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from torchrig.core import flop_rules
from torchrig.models import operator_flops
from torchrig.models.operator_recorder import OperatorCall
from torchrig.models.recomputation import RecomputationTracker
from torchrig.torch_internals import autograd, dispatch

# Gets an operator's name, its inputs, its FLOPs, and whether those are recomputation.
Listener = Callable[[str, Sequence[torch.Tensor], int, bool], None]


@dataclass
class FlopCount:
    model: int = 0  # the FLOPs without recomputation, which MFU counts
    skippable: float = 0.0  # at most this many of `model` may be skipped by healthy kernels
    recomputed: Counter[str] = field(default_factory=Counter)  # by operator
    # What may have computed without being counted, under the names that the profiler gives it.
    operators_without_rule: set[str] = field(default_factory=set)
    functions_without_count: set[str] = field(default_factory=set)  # autograd.Functions

    @property
    def executed(self) -> int:
        return self.model + self.recomputed.total()


def count_flops(call: Callable[[], object]) -> int:
    """The model's own FLOPs in `call`, which leave recomputation out."""
    return count(call).model


def count(call: Callable[[], object]) -> FlopCount:
    """Count the FLOPs in `call`, with torch's fused RNNs and encoder layers turned off."""
    with _unfused():
        return count_as_run(call)


def count_as_run(call: Callable[[], object]) -> FlopCount:
    """Count with torch's fused RNNs and encoder layers left on, as a profile of `call` has them."""
    with _counting_as_run() as flop_count:
        call()
    return flop_count


@contextmanager
def counting(listener: Listener) -> Iterator[FlopCount]:
    """Count the FLOPs within this context. The count is complete once the context has ended."""
    with _unfused(), _counting_as_run(listener) as flop_count:
        yield flop_count


@contextmanager
def _counting_as_run(listener: Listener | None = None) -> Iterator[FlopCount]:
    counter = _FlopCounter(listener)
    _running_counters.append(counter)
    try:
        with counter.tracker.watching(), counter, _following_into_threads(counter):
            yield counter.flop_count
    finally:
        _running_counters.remove(counter)
    counter.finish()


@contextmanager
def _following_into_threads(counter: "_FlopCounter") -> Iterator[None]:
    """Also count the modules that run on other threads, as nn.DataParallel's replicas do.

    A dispatch mode belongs to the thread that entered it, and to autograd's threads. So any other
    thread enters the mode as its outermost module call starts, and leaves it as that call ends.
    """
    own_thread = threading.get_ident()
    depths: Counter[int] = Counter()  # of the module calls, by thread

    def is_other_thread() -> bool:
        return threading.get_ident() != own_thread and not autograd.is_in_backward()

    def module_starts(*_: Any) -> None:
        if is_other_thread():
            depths[threading.get_ident()] += 1
            if depths[threading.get_ident()] == 1:
                counter.reentered().__enter__()

    def module_ends(*_: Any) -> None:
        if is_other_thread() and depths[threading.get_ident()]:
            depths[threading.get_ident()] -= 1
            if depths[threading.get_ident()] == 0:
                counter.reentered().__exit__(None, None, None)

    with (
        register_module_forward_pre_hook(module_starts),
        register_module_forward_hook(module_ends, always_call=True),
    ):
        yield


def add_flops(flops: float) -> None:
    """Give the FLOPs of a kernel of your own, each time that it runs. A multiply-add is two.

    Call it beside the kernel: in the body of a custom operator, or in both the forward and the
    backward of an autograd.Function. It does nothing unless torchrig is counting.
    """
    if not _running_counters:
        return
    if isinstance(flops, torch.Tensor):
        flops = flops.item()
    if not (isinstance(flops, Real) and 0 <= flops < math.inf):
        raise ValueError(f"add_flops needs a number of at least 0, not {flops!r:.60}")
    for counter in _running_counters:
        counter.add_stated(round(flops))


class _FlopCounter(dispatch.OperatorMode):
    """The dispatch mode that adds each operator's FLOPs to `flop_count`."""

    eager = True  # compiled code runs eagerly, so that its operators are seen
    sees_all = True  # so are higher-order operators, such as `cond`

    def __init__(self, listener: Listener | None) -> None:
        self.flop_count = FlopCount()
        self.tracker = RecomputationTracker()
        self._listener = listener
        self._lock = threading.Lock()
        self._add_flops_calls = 0
        # The autograd nodes whose forward, or whose backward, has called add_flops.
        self._stated_forward: set[int] = set()
        self._stated_backward: set[int | None] = set()

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self._run_in_parts(func, args, kwargs)
        if result is not NotImplemented:
            return result

        add_flops_calls_before = self._add_flops_calls
        call = OperatorCall(func, args, kwargs, func(*args, **kwargs))
        has_stated_flops = self._add_flops_calls > add_flops_calls_before

        name = dispatch.full_name(func)
        counted = operator_flops.count_call(call)
        flops, gemms = counted or (0, [])
        is_recomputed = self.tracker.is_recomputed(call, flops, gemms)
        self._add(name, call.inputs, flops, is_recomputed=is_recomputed)

        is_counted = counted is not None or has_stated_flops
        is_pointwise = torch.Tag.pointwise in getattr(func, "tags", ())
        if not is_counted and not is_pointwise and flop_rules.may_compute(name):
            self.flop_count.operators_without_rule.add(name)
        return call.result

    def add_stated(self, flops: int) -> None:
        """Add the FLOPs that `add_flops` was given, and note which autograd node stated them."""
        self._add_flops_calls += 1
        is_recomputed = self.tracker.is_forward_running_again()
        self._add("add_flops", [], flops, is_recomputed=is_recomputed)
        if is_recomputed or not self.tracker.in_backward:
            self._stated_forward.add(autograd.newest_node())
        else:
            self._stated_backward.add(autograd.running_node())

    def finish(self) -> None:
        """List the autograd.Functions whose forward or backward never called `add_flops`."""
        for node, name in self.tracker.functions.items():
            if name == "CheckpointFunctionBackward":  # torch's own, which only calls the model
                continue
            if node not in self._stated_forward:
                self.flop_count.functions_without_count.add(name.removesuffix("Backward"))
            if node not in self._stated_backward:
                self.flop_count.functions_without_count.add(name)

    def _add(
        self, operator: str, inputs: Sequence[torch.Tensor], flops: int, *, is_recomputed: bool
    ) -> None:
        with self._lock:
            if flops and self._listener:
                self._listener(operator, inputs, flops, is_recomputed)
            if is_recomputed:
                self.flop_count.recomputed[operator] += flops
            else:
                self.flop_count.model += flops
                self.flop_count.skippable += flops * flop_rules.skippable_share(operator)

    def _run_in_parts(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator that is made of others, and count those. Else return NotImplemented.

        Autograd splits `linear` and its like before they come here, but not in inference mode.
        """
        if func is torch.ops.higher_order.cond:
            predicate, if_true, if_false, operands = args
            branch = if_true if predicate else if_false
            with self.reentered():
                return branch(*operands)
        if dispatch.is_higher_order(func) or func.namespace == "prim":
            return NotImplemented
        is_nested = any(tensor.is_nested for tensor in dispatch.tensors_in(args))
        if is_nested or operator_flops.is_countable(func):
            return NotImplemented
        with self.reentered():
            return func.decompose(*args, **kwargs)  # NotImplemented if it has no parts


_running_counters: list[_FlopCounter] = []


@contextmanager
def _unfused() -> Iterator[None]:
    """Turn off the kernels that run a whole RNN or encoder layer, since those have no FLOP rule."""
    backends: Any = torch.backends
    had_mkldnn = backends.mkldnn.enabled
    had_cudnn = backends.cudnn.enabled
    had_fast_path = backends.mha.get_fastpath_enabled()
    backends.mkldnn.enabled = False
    backends.cudnn.enabled = False
    backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        backends.mkldnn.enabled = had_mkldnn
        backends.cudnn.enabled = had_cudnn
        backends.mha.set_fastpath_enabled(had_fast_path)
