"""Runs a whole model once, and notes every module call in it."""

import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchrig.models.borrow import Model
from torchrig.models.nested import map_tensors, named_tensors
from torchrig.numerics.modes import SameDraws
from torchrig.numerics.store import Kept, Layout, Store

Key = tuple[str, int]  # a module's name, and which of its calls
_HOLE = torch.empty(0)


@dataclass(frozen=True)
class Side:
    """A model, with the device and precision that it runs in."""

    model: Model
    device: torch.device
    cast: Callable[[torch.dtype], torch.dtype]  # for floating weights and buffers
    cast_input: Callable[[torch.dtype], torch.dtype]
    autocast: torch.dtype | None = None
    loss_scale: float = 1.0
    random: bool = False  # the model draws random numbers

    def convert(self, _: str, tensor: Tensor) -> Tensor:
        dtype = self.cast(tensor.dtype) if tensor.is_floating_point() else tensor.dtype
        return tensor.to(device=self.device, dtype=dtype, copy=True)

    def input(self, tensor: Tensor, wants_gradient: bool) -> Tensor:
        floating = tensor.is_floating_point()
        dtype = self.cast_input(tensor.dtype) if floating else tensor.dtype
        return fresh(
            tensor.detach(), Layout.of(tensor), self.device, dtype, floating and wants_gradient
        )[1]


class _NonLeaf(torch.autograd.Function):
    """A leaf cannot be changed in place, and a clone would lose the layout."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, holder: list[Tensor]) -> Tensor:
        return holder[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def fresh(
    values: Tensor, layout: Layout, device: Any, dtype: torch.dtype, wants_gradient: bool
) -> tuple[Tensor | None, Tensor]:
    """(the leaf that collects its gradient, a tensor to hand to a module)."""
    tensor = layout.fill(values, device, dtype)
    if not wants_gradient:
        return None, tensor
    leaf = torch.zeros((), dtype=dtype).to(device).expand(tensor.shape).requires_grad_()
    return leaf, _NonLeaf.apply(leaf, [tensor])


@contextmanager
def same_randomness(pinned: bool) -> Iterator[SameDraws | None]:
    torch.default_generator.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    with ExitStack() as stack:
        yield stack.enter_context(SameDraws()) if pinned else None


def autocast_as(device: torch.device, dtype: torch.dtype | None) -> Any:
    return ExitStack() if dtype is None else torch.autocast(device.type, dtype, cache_enabled=False)


@dataclass
class Call:
    key: Key
    autocast: torch.dtype | None  # in force when it began
    arguments: Any = None  # (args, kwargs), with holes for the tensors
    result: Any = None
    inputs: dict[str, Any] = field(default_factory=dict)  # by path: a Kept, or only a Layout
    outputs: dict[str, Any] = field(default_factory=dict)
    gradients: dict[str, Any] = field(default_factory=dict)  # of the outputs
    overwrites: list[str] = field(default_factory=list)  # inputs that it changed in place
    sources: dict[str, tuple[Key, str]] = field(default_factory=dict)  # of untouched outputs
    children: list[Key] = field(default_factory=list)


def named_inputs(args: Any, kwargs: Any) -> dict[str, Tensor]:
    return named_tensors(args, "input") | named_tensors(kwargs, "input")


def map_inputs(function: Callable[[str, Tensor], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    return map_tensors(function, args, "input"), map_tensors(function, kwargs, "input")


Note = Callable[[str, Key, str, Tensor], Any]  # (kind, call, path, tensor) to what a Call holds


class Run:
    """One forward and backward pass. `note` sees each tensor before anything can change it."""

    def __init__(self, side: Side, inputs: tuple[Any, Any], store: Store) -> None:
        self.side, self._inputs, self._store = side, inputs, store
        self.calls: dict[Key, Call] = {}  # in the order in which they end
        self.output: dict[str, Tensor] = {}
        self.trains = any(t.requires_grad for t in side.model.state.values())
        self._open: list[Call] = []
        self._counts = Counter[str]()
        self._made = WeakIdKeyDictionary()  # an output to its call and path, and its state then

    def record(self, loss: Callable[[Any], Tensor], note: Note) -> None:
        side = self.side
        arounds = {name: partial(self._around, name, note) for name in side.model.modules}
        with side.model.borrowed("", side.convert) as state, same_randomness(side.random):
            with side.model.intercepted(arounds), self._store.saving_activations():
                output = self._forward()
            self.output = _copies(output)
            if any(t.requires_grad for t in named_tensors(output).values()):
                (loss(output) * side.loss_scale).backward()
            del output
            for name, parameter in state.parameters.items():
                if parameter.grad is not None:
                    note("parameter gradient", (name, 0), name, parameter.grad)
            for name, buffer in state.buffers().items():
                note("buffer", (name, 0), name, buffer)

    def unrecorded(self, shielded: str | None = None) -> dict[str, Tensor]:
        """The output with nothing intercepted, or with one module given copies of its inputs."""

        def shield(call: Any, /, *args: Any, **kwargs: Any) -> Any:
            args, kwargs = map_inputs(lambda _, t: t.clone(), args, kwargs)
            return call(*args, **kwargs)

        side, model = self.side, self.side.model
        with (
            model.borrowed("", side.convert),
            same_randomness(side.random),
            model.intercepted({} if shielded is None else {shielded: shield}),
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: _HOLE),
        ):
            return _copies(self._forward())

    def _forward(self) -> Any:
        made: dict[int, Tensor] = {}  # attention takes another path if its query *is* its key

        def once(_: str, tensor: Tensor) -> Tensor:
            if id(tensor) not in made:
                made[id(tensor)] = self.side.input(tensor, self.trains)
            return made[id(tensor)]

        args, kwargs = map_inputs(once, *self._inputs)
        with autocast_as(self.side.device, self.side.autocast):
            return self.side.model.modules[""](*args, **kwargs)

    def _around(self, name: str, note: Note, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = self.side.device.type
        casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        call = Call((name, self._counts[name]), torch.get_autocast_dtype(kind) if casting else None)
        self._counts[name] += 1
        if self._open:
            self._open[-1].children.append(call.key)
        given = named_inputs(args, kwargs)
        versions = {path: tensor._version for path, tensor in given.items()}
        call.arguments = map_inputs(lambda *_: _HOLE, args, kwargs)
        call.inputs = {path: note("input", call.key, path, t) for path, t in given.items()}
        for path, tensor in given.items():
            source, state = self._made.get(tensor, (None, None))
            if state == _state(tensor):
                call.sources[path] = source
        self._open.append(call)
        try:
            result = inner(*args, **kwargs)
        finally:
            self._open.pop()
        call.overwrites = [path for path, t in given.items() if t._version != versions[path]]
        call.result = map_tensors(lambda *_: _HOLE, result)
        for path, tensor in named_tensors(result, "output").items():
            call.outputs[path] = note("output", call.key, path, tensor)
            if tensor.requires_grad:
                tensor.register_hook(partial(_note_gradient, note, call, path))
            self._made[tensor] = (call.key, path), _state(tensor)
        self.calls[call.key] = call
        return result


def _state(tensor: Tensor) -> tuple[int, int]:
    return tensor._version, len(tensor._backward_hooks or ())


def _note_gradient(note: Note, call: Call, path: str, gradient: Tensor | None) -> None:
    if gradient is not None:
        call.gradients[path] = note("output gradient", call.key, path, gradient)


def _copies(output: Any) -> dict[str, Tensor]:
    return {k: t.detach().to("cpu", copy=True) for k, t in named_tensors(output, "output").items()}


class TensorSnapshots:
    """The reference's `note`: stores every tensor, once however many calls it passes through."""

    def __init__(self, store: Store) -> None:
        self._store, self._seen = store, WeakIdKeyDictionary()
        self.state: dict[tuple[str, str], Kept] = {}  # parameter gradients and buffers
        self.largest_gradient = 0.0

    def __call__(self, kind: str, key: Key, path: str, tensor: Tensor) -> Kept:
        if "gradient" in kind and tensor.numel():
            low, high = torch.aminmax(tensor)
            if (size := max(-float(low), float(high))) < torch.inf:
                self.largest_gradient = max(self.largest_gradient, size)
        if kind in ("parameter gradient", "buffer"):
            self.state[kind, path] = self._store.keep(tensor, copy=False)
            return self.state[kind, path]
        version, kept = self._seen.get(tensor, (None, None))
        if version != tensor._version:
            kept = self._store.keep(tensor)
            self._seen[tensor] = (tensor._version, kept)
        return kept
