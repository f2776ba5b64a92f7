"""Runs a whole model with the reference's recorded tensors put in at the edges of each pair.

A *pair* is a call of the reference and the candidate's call that does the same, and its *edges* are
the inputs and outputs that both have. To *force* an edge is to replace the tensor that arrives
there by the recorded one.

No error then passes from one pair to the next, so one run gives the results of each pair's own
code. What a call is handed beside its edges, such as rotary angles, counts as its own.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrig.features.accuracy.judge.reference import RecordedReference
from torchrig.features.accuracy.ports.pairs import Pair
from torchrig.features.accuracy.record.rng import same_randomness
from torchrig.features.accuracy.record.run import ModelSetup, autocast_as, map_inputs, run_eagerly
from torchrig.features.accuracy.replay.case import round_input
from torchrig.features.accuracy.replay.rounding import named_noise
from torchrig.hardware import devices
from torchrig.models.pytree import map_tensors
from torchrig.torch_internals import autograd, dispatch


class Edge(NamedTuple):
    """A tensor that enters or leaves a pair of calls, and that both models have."""

    pair: Pair
    kind: str  # "inputs" or "outputs"
    position: int  # in `pair.inputs` or `pair.outputs`

    @property
    def reference_path(self) -> str:
        path, _ = getattr(self.pair, self.kind)[self.position]
        return str(path)

    @property
    def candidate_path(self) -> str:
        _, path = getattr(self.pair, self.kind)[self.position]
        return str(path)


@dataclass
class ForcedResults:
    arrived: dict[Edge, Tensor]  # what the model computed, before it was replaced
    gradients: dict[Edge, Tensor]  # of what was put in its place
    weight_gradients: dict[str, Tensor]


class ForcedRun:
    """One forward and backward pass of the candidate or of the reference.

    The candidate's run fills in `dtypes`. The reference's run reads them, so that both start from
    tensors that are rounded alike.
    """

    def __init__(
        self,
        recorded: RecordedReference,
        setup: ModelSetup,
        pairs: list[Pair],
        dtypes: dict[Edge, torch.dtype],
        *,
        is_candidate: bool,
    ) -> None:
        self._recorded = recorded
        self._setup = setup
        self._dtypes = dtypes
        self._is_candidate = is_candidate
        self._pairs = {pair.candidate if is_candidate else pair.reference: pair for pair in pairs}
        self._call_counts = Counter[str]()
        self._arrived: dict[Edge, Tensor] = {}
        self._leaves: dict[Edge, Tensor] = {}  # the recorded tensors that were put in

    def run(
        self,
        copy_weight: Callable[[str, Tensor], Tensor],
        mode: AbstractContextManager[Any] | None = None,
    ) -> ForcedResults:
        """Run within `mode`, on the copies of the weights that `copy_weight` makes."""
        setup = self._setup
        model = setup.model
        args, kwargs = setup.inputs(self._recorded.inputs, want_gradients=False)
        with (
            model.with_tensor_copies("", copy_weight) as state,
            model.intercepted({name: partial(self._around, name) for name, _ in self._pairs}),
            run_eagerly(model),
            mode or nullcontext(),
        ):
            if setup.random:
                # Switch dropout off, but not batch statistics. This is undone with the copies.
                for module in model.modules.values():
                    module.training &= hasattr(module, "track_running_stats")
            with same_randomness(setup.random, keep_all=True):
                with autocast_as(setup.device, setup.autocast):
                    model.modules[""](*args, **kwargs)
                self._backward()
        devices.end_graph(setup.device)

        leaves = self._leaves.items()
        weights = state.parameters.items()
        return ForcedResults(
            arrived={edge: tensor.detach() for edge, tensor in self._arrived.items()},
            gradients={edge: leaf.grad for edge, leaf in leaves if leaf.grad is not None},
            weight_gradients={name: w.grad for name, w in weights if w.grad is not None},
        )

    def _around(self, name: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for the call of module `name`, and force its edges if it is in a pair."""
        # In backward, checkpointing repeats a call, which is not counted as a new one.
        if not autograd.is_in_backward():
            self._call_counts[name] += 1
        pair = self._pairs.get((name, self._call_counts[name] - 1))
        if not pair:
            return call(*args, **kwargs)
        args, kwargs = map_inputs(partial(self._force, pair, "inputs"), args, kwargs)
        return map_tensors(partial(self._force, pair, "outputs"), call(*args, **kwargs), "output")

    def _force(self, pair: Pair, kind: str, path: str, tensor: Tensor) -> Tensor:
        """If `tensor` is at an edge, keep it, and return the reference's recorded one instead."""
        paths = [
            candidate_path if self._is_candidate else reference_path
            for reference_path, candidate_path in getattr(pair, kind)
        ]
        if path not in paths:
            return tensor

        edge = Edge(pair, kind, paths.index(path))
        if edge not in self._leaves:
            self._arrived[edge] = tensor.clone()
            recorded = getattr(self._recorded.run.calls[pair.reference], kind)[edge.reference_path]
            candidates_dtype = self._dtypes.setdefault(edge, tensor.dtype)
            dtype = tensor.dtype if self._is_candidate else self._setup.cast(tensor.dtype)
            with dispatch.without_modes():
                values = round_input(recorded.values(), candidates_dtype)
                leaf = values.reshape(tensor.shape).to(tensor.device, dtype, copy=True)
            self._leaves[edge] = leaf.requires_grad_()
        return self._leaves[edge].clone()

    def _backward(self) -> None:
        """Run backward from every edge, with noise as its gradient that is alike on both sides."""
        outputs = {edge: tensor for edge, tensor in self._arrived.items() if tensor.requires_grad}
        gradients = []
        with dispatch.without_modes():
            for edge, tensor in outputs.items():
                name = repr((edge.pair.reference, edge.kind, edge.position))
                values = (named_noise(tensor.shape, name) * 64).round() / 64  # exact in every dtype
                gradients.append(values.to(tensor.device, tensor.dtype))
        if outputs:
            torch.autograd.backward(list(outputs.values()), gradients)
