"""Runs a whole model with the reference's recorded tensors put in at the edges of each pair.

No error then passes from one pair to the next, so one run gives the results of each pair's own
code. What a call is handed beside those tensors, such as rotary angles, counts as its own.
"""

import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrig.features.accuracy.judge.reference import RecordedReference
from torchrig.features.accuracy.ports.pairs import ROOT, Pair
from torchrig.features.accuracy.record.rng import same_randomness
from torchrig.features.accuracy.record.run import (
    Key,
    ModelSetup,
    autocast_as,
    map_inputs,
    run_eagerly,
)
from torchrig.features.accuracy.replay.case import rounded
from torchrig.features.accuracy.replay.rounding import noise
from torchrig.hardware import devices
from torchrig.models.pytree import map_tensors
from torchrig.torch_internals import autograd, dispatch

Edge = tuple[Pair, str, int]  # a pair, "inputs" or "outputs", and an index into those


@dataclass
class ForcedResults:
    made: dict[Edge, Tensor] = field(default_factory=dict)  # what arrived, before it was replaced
    gradients: dict[Edge, Tensor] = field(default_factory=dict)  # of what was put in its place
    weight_gradients: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class ForcedRun:
    recorded: RecordedReference
    side: ModelSetup
    pairs: list[Pair]
    is_candidate: bool
    dtypes: dict[Edge, torch.dtype]  # the candidate's run fills these in, and the reference's reads

    def __call__(
        self,
        convert: Callable[[str, Tensor], Tensor],
        mode: AbstractContextManager[Any] | None = None,
    ) -> ForcedResults:
        side, self._found, self._counts = self.side, ForcedResults(), Counter[str]()
        self._leaves: dict[Edge, Tensor] = {}
        self._by_key = {self._key(pair): pair for pair in self.pairs}
        arounds = {name: partial(self._around, name) for name, _ in self._by_key}
        args, kwargs = side.inputs(self.recorded.inputs, want_gradients=False)
        with ExitStack() as stack:
            state = stack.enter_context(side.model.with_tensor_copies("", convert))
            for context in (side.model.intercepted(arounds), run_eagerly(side.model), mode):
                stack.enter_context(context or nullcontext())
            for module in side.model.modules.values() if side.random else ():
                module.training &= hasattr(module, "track_running_stats")  # until the copies go
            stack.enter_context(same_randomness(side.random, keep_all=True))
            with autocast_as(side.device, side.autocast):
                side.model.modules[""](*args, **kwargs)
            self._backward()
        devices.end_graph(side.device)
        weights = {name: p.grad for name, p in state.parameters.items() if p.grad is not None}
        gradients = {
            edge: leaf.grad for edge, leaf in self._leaves.items() if leaf.grad is not None
        }
        made = {edge: tensor.detach() for edge, tensor in self._found.made.items()}
        return ForcedResults(made, gradients, weights)

    def _key(self, pair: Pair) -> Key:
        return pair.candidate if self.is_candidate else pair.reference

    def _around(self, name: str, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._counts[name] += not autograd.is_in_backward()  # checkpointing calls it again
        if not (pair := self._by_key.get((name, self._counts[name] - 1))):
            return inner(*args, **kwargs)
        args, kwargs = map_inputs(partial(self._replaced, pair, "inputs"), args, kwargs)
        return map_tensors(
            partial(self._replaced, pair, "outputs"), inner(*args, **kwargs), "output"
        )

    def _replaced(self, pair: Pair, kind: str, path: str, tensor: Tensor) -> Tensor:
        own = [paths[self.is_candidate] for paths in getattr(pair, kind)]
        if path not in own:
            return tensor
        edge = pair, kind, (index := own.index(path))
        if edge not in self._leaves:
            self._found.made[edge] = tensor.clone()
            kept = getattr(self.recorded.run.calls[pair.reference], kind)
            dtype = self.dtypes.setdefault(edge, tensor.dtype)
            with dispatch.without_modes():
                values = rounded(kept[getattr(pair, kind)[index][0]].values(), dtype)
                wide = tensor.dtype if self.is_candidate else self.side.cast(tensor.dtype)
                leaf = values.reshape(tensor.shape).to(tensor.device, wide, copy=True)
            self._leaves[edge] = leaf.requires_grad_()
        return self._leaves[edge].clone()

    def _backward(self) -> None:
        """The gradient that flows into each tensor is noise, and the same on both sides."""
        flowing = {edge: t for edge, t in self._found.made.items() if t.requires_grad}
        gradients = []
        with dispatch.without_modes():
            for (pair, kind, index), tensor in flowing.items():
                seed = zlib.crc32(repr((pair.reference, kind, index)).encode())
                # These values are exact in every dtype.
                values = (noise(tensor.shape, seed) * 64).round() / 64
                gradients.append(values.to(tensor.device, tensor.dtype))
        if flowing:
            torch.autograd.backward(list(flowing.values()), gradients)


def is_root_input(edge: Edge) -> bool:
    return edge[0].reference == ROOT and edge[1] == "inputs"
