"""The one rule for which operators of a backward pass only recompute the forward pass.

It needs no values, so the FLOP counter and the forecast share it. An operator in backward is
recomputation if none of its inputs depends on an incoming gradient, and either

- forward code is running again, as under activation checkpointing, or
- it is in a hand-written backward, and repeats a GEMM of that function's forward, whole or in
  chunks.

The second case needs its test of the GEMM because of fused losses. Such a loss may multiply by its
incoming gradient last, so the GEMMs that compute its gradients do not depend on that gradient
either. Only their sizes and their total FLOPs tell them from recomputation.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakIdKeyDictionary

from torchrig.core.flop_rules import Gemm
from torchrig.models.operator_recorder import OperatorCall
from torchrig.torch_internals import autograd, dispatch

# The marks that a storage may get in backward. Reading either counts as reading a gradient.
_GRADIENT = "depends on a gradient"
_UNWRITTEN = "no operator has written it"


@dataclass
class _Work:
    """The work of one operator call, or of all those in a function's forward."""

    flops: int
    sizes: set[tuple[int, int] | None]  # see `_gemm_sizes`


class RecomputationTracker:
    """Within `watching()`, give `is_recomputed` every operator call, in order."""

    def __init__(self) -> None:
        self.functions: dict[int, str] = {}  # the names of autograd.Functions' nodes, by number
        self._marks = WeakIdKeyDictionary()  # by storage
        self._forward_work: list[tuple[int, _Work]] = []  # each with its autograd node
        self._repeatable: dict[int, _Work] = {}  # by node: what it has not recomputed yet
        self._creates_graph: list[bool] = []  # for each backward pass that is running

    @contextmanager
    def watching(self) -> Iterator[None]:
        with autograd.around_each_backward(self._around_backward):
            yield

    @property
    def in_backward(self) -> bool:
        return bool(self._creates_graph)

    def is_recomputed(self, call: OperatorCall, flops: int, gemms: Sequence[Gemm]) -> bool:
        work = _Work(flops, _gemm_sizes(gemms))
        if not self.in_backward:
            self._note_forward(work)
            return False
        depends_on_gradient = self._propagate_marks(call)
        if depends_on_gradient or not flops:
            return False
        if self.is_forward_running_again():
            self._note_forward(work)  # a reentrant checkpoint differentiates this run
            return True
        return self._repeats_own_forward(work, call.backward_node)

    def is_forward_running_again(self) -> bool:
        """Say whether a backward pass is running forward code, as activation checkpointing does."""
        if not self.in_backward:
            return False
        if autograd.has_saved_tensor_hooks():  # as a non-reentrant checkpoint's recomputation has
            return True
        if self._creates_graph[-1]:  # so gradients are computed with grad enabled too
            return False
        return torch.is_grad_enabled() or autograd.is_in_function_forward()

    def _note_forward(self, work: _Work) -> None:
        if work.flops:
            self._forward_work.append((autograd.newest_node(), work))

    def _repeats_own_forward(self, work: _Work, node: int | None) -> bool:
        """Say whether a hand-written backward repeats `work` from its own forward.

        Each FLOP of that forward can be repeated once, so this also uses up `work`'s share.
        """
        if node is None or node not in self.functions:
            return False
        if node not in self._repeatable:
            self._repeatable[node] = self._forward_work_since(node)

        remaining = self._repeatable[node]
        has_unknown_sizes = None in remaining.sizes
        sizes_match = has_unknown_sizes or bool(work.sizes & remaining.sizes)
        if work.flops > remaining.flops or not sizes_match:
            return False
        remaining.flops -= work.flops
        return True

    def _forward_work_since(self, first_node: int) -> _Work:
        """Add up the forward work from `first_node` on.

        A node is numbered as its forward starts. Nothing tells where that forward ended, so the
        total also includes all later work.
        """
        total = _Work(flops=0, sizes=set())
        for node, work in self._forward_work:
            if node >= first_node:
                total.flops += work.flops
                total.sizes |= work.sizes
        return total

    def _propagate_marks(self, call: OperatorCall) -> bool:
        """Mark the call's results, and say whether it read anything that depends on a gradient."""
        if "empty" in call.name:
            # A kernel that torch does not dispatch may fill this buffer from a gradient.
            if not self.is_forward_running_again():
                self._mark(call.outputs, _UNWRITTEN)
            return False
        if call.name.startswith("new_") or call.name.endswith("_like"):
            return False  # it reads only a shape

        written = call.written
        for memory in _memory_of(written):
            if self._marks.get(memory) == _UNWRITTEN:
                del self._marks[memory]

        depends_on_gradient = any(memory in self._marks for memory in _memory_of(call.inputs))
        if depends_on_gradient:
            # An existing mark is kept, since taking a view of an empty buffer does not write it.
            for memory in _memory_of([*call.outputs, *written]):
                self._marks.setdefault(memory, _GRADIENT)
        return depends_on_gradient

    def _mark(self, tensors: Sequence[Tensor], mark: str) -> None:
        self._marks.update(dict.fromkeys(_memory_of(tensors), mark))

    def _mark_incoming(self, gradients: Any) -> None:
        self._mark(dispatch.tensors_in(gradients), _GRADIENT)

    @contextmanager
    def _around_backward(self, outputs: list[Any], create_graph: bool) -> Iterator[None]:
        """Hook every node of one backward pass, so that its incoming gradients are marked."""
        # An output is a tensor or a GradientEdge.
        roots = [out.grad_fn if isinstance(out, Tensor) else out.node for out in outputs]
        hooks = []
        for node in _graph_from(roots):
            hooks.append(node.register_prehook(self._mark_incoming))
            if isinstance(node, BackwardCFunction):
                self.functions[autograd.node_number(node)] = type(node).__name__
        self._creates_graph.append(create_graph)
        try:
            yield
        finally:
            self._creates_graph.pop()
            for hook in hooks:
                hook.remove()
            if not self.in_backward:
                self._marks.clear()
                self._repeatable.clear()


def _gemm_sizes(gemms: Sequence[Gemm]) -> set[tuple[int, int] | None]:
    """Return the sizes that survive cutting a GEMM into chunks: (k, n) by rows, (k, m) by columns.

    The set holds only None if the work is no GEMM, so that its sizes are unknown.
    """
    sizes: set[tuple[int, int] | None] = set()
    for gemm in gemms:
        sizes |= {(gemm.k, gemm.m), (gemm.k, gemm.n)}
    return sizes or {None}


def _graph_from(roots: list[Any]) -> set[Any]:
    """The autograd nodes that a backward pass may run, without those that only store a gradient."""
    nodes = set()
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes and node.next_functions:
            nodes.add(node)
            pending += [next_node for next_node, _ in node.next_functions]
    return nodes


def _memory_of(tensors: Sequence[Tensor]) -> list[Any]:
    """The objects that a tensor shares with its views: its storage, and those of inner tensors."""
    memory: list[Any] = []
    for tensor in map(torch.func.debug_unwrap, tensors):
        if hasattr(tensor, "__tensor_flatten__"):
            inner_names, _ = tensor.__tensor_flatten__()
            # Only the first inner tensor holds a jagged tensor's values.
            memory += _memory_of([getattr(tensor, inner_names[0])])
        try:
            memory.append(tensor.untyped_storage())
        except RuntimeError:  # a sparse tensor has none
            memory.append(tensor)
    return memory
