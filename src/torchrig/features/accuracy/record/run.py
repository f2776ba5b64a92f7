"""Runs a whole model once, and records every module call in it."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchrig.features.accuracy.record.rng import RandomDraw, SharedRandomMode, same_randomness
from torchrig.features.accuracy.record.store import Store, StoredTensor, TensorLayout
from torchrig.hardware import devices
from torchrig.models.functional_module import FunctionalModule
from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.models.tensor_values import elements, is_inexact, is_strided, whole
from torchrig.torch_internals import autograd, dynamo

Key = tuple[str, int]  # a module's name, and the number of its call, from 0
_PLACEHOLDER = torch.empty(0)


@dataclass(frozen=True)
class ModelSetup:
    """A model, with the device and precision that it runs in."""

    model: FunctionalModule
    device: torch.device
    cast: Callable[[torch.dtype], torch.dtype]  # for floating weights and buffers
    cast_input: Callable[[torch.dtype], torch.dtype]
    autocast: torch.dtype | None = None
    loss_scale: float = 1.0
    random: bool = False  # the model draws random numbers
    weights: Mapping[str, StoredTensor] = field(default_factory=dict)  # override the model's

    def convert(self, name: str, tensor: Tensor) -> Tensor:
        dtype = self.cast(tensor.dtype) if tensor.is_floating_point() else tensor.dtype
        if name in self.weights:
            values = self.weights[name].values().to(tensor.dtype)
            return TensorLayout.of(tensor).fill(values, self.device, dtype)
        return tensor.to(device=self.device, dtype=dtype, copy=True)

    def input(self, tensor: Tensor, wants_gradient: bool) -> Tensor:
        dtype = self.cast_input(tensor.dtype) if tensor.is_floating_point() else tensor.dtype
        wants = wants_gradient and is_inexact(dtype) and is_strided(tensor)
        values, wants = whole(tensor.detach()), wants or tensor.requires_grad
        return make_input(values, TensorLayout.of(tensor), self.device, dtype, wants)[1]

    def inputs(self, given: tuple[Any, Any], want_gradients: bool) -> tuple[Any, Any]:
        made: dict[int, Tensor] = {}  # attention takes another path if its query *is* its key

        def once(_: str, tensor: Tensor) -> Tensor:
            if id(tensor) not in made:
                made[id(tensor)] = self.input(tensor, want_gradients)
            return made[id(tensor)]

        return map_inputs(once, *given)


class _NonLeaf(torch.autograd.Function):
    """Makes a tensor a non-leaf, so that it may be changed in place. A clone would lose strides."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, holder: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)  # a gradient that is not given stays None
        return holder[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None


def make_input(
    values: Tensor, layout: TensorLayout, device: Any, dtype: torch.dtype, wants_gradient: bool
) -> tuple[Tensor | None, Tensor]:
    """Return a leaf that collects the input's gradient, if wanted, and the input itself."""
    tensor = layout.fill(values, device, dtype)
    if not wants_gradient:
        return None, tensor
    if layout.placement or not is_strided(tensor):
        return tensor.requires_grad_(), tensor.clone()
    return as_non_leaf(tensor)


def as_non_leaf(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return a leaf that collects the tensor's gradient, and the tensor in its own memory."""
    leaf = (
        torch.zeros((), dtype=tensor.dtype).to(tensor.device).expand(tensor.shape).requires_grad_()
    )
    return leaf, _NonLeaf.apply(leaf, [tensor])


def run_eagerly(
    model: FunctionalModule, regions: dynamo.CompiledRegions | None = None
) -> AbstractContextManager[None]:
    """A context for a run of the whole model, in which its compiled code runs eagerly.

    Dynamo is left alone until the model is seen to have compiled code.
    """
    regions = regions or dynamo.CompiledRegions()
    if model.has_compiled_code:
        return regions.eagerly()
    return regions.eagerly_once_found(partial(setattr, model, "has_compiled_code", True))


def autocast_as(device: torch.device, dtype: torch.dtype | None) -> Any:
    return ExitStack() if dtype is None else torch.autocast(device.type, dtype, cache_enabled=False)


@dataclass
class RecordedCall:
    """One call of one module: its tensors, its children, and how it was run."""

    key: Key
    autocast: torch.dtype | None  # the autocast dtype when it began
    arguments: Any = None  # (args, kwargs), with placeholders for the tensors
    result: Any = None
    inputs: dict[str, Any] = field(default_factory=dict)  # by path: StoredTensor or TensorLayout
    outputs: dict[str, Any] = field(default_factory=dict)
    gradients: dict[str, Any] = field(default_factory=dict)  # of the outputs
    overwrites: list[str] = field(default_factory=list)  # inputs that it changed in place
    # For each input that is another call's output, unchanged: that call, and the output's path.
    sources: dict[str, tuple[Key, str]] = field(default_factory=dict)
    children: list[Key] = field(default_factory=list)
    settings: str = ""  # its arguments that are numbers or text
    draws: list[RandomDraw] = field(default_factory=list)  # including its children's
    tracks_gradients: bool = True
    recomputed: bool = False  # it is run again in backward, by checkpointing
    twice_differentiated: bool = False  # a gradient through it is part of the model's forward
    needs_children: bool = False  # it differentiates or recomputes them, so none can be replaced
    backend: dynamo.Backend | None = None  # set if it starts a compiled region
    fused: bool = False  # it is called from inside a compiled region


def named_inputs(args: Any, kwargs: Any) -> dict[str, Tensor]:
    return named_tensors(args, "input") | named_tensors(kwargs, "input")


def map_inputs(function: Callable[[str, Tensor], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    return map_tensors(function, args, "input"), map_tensors(function, kwargs, "input")


# Takes (kind, call, path, tensor), and returns what the RecordedCall keeps for that tensor.
Note = Callable[[str, Key, str, Tensor], Any]


class ModelRun:
    """One forward and backward pass, in which a `note` callback sees each module's tensors.

    `note` sees a tensor before anything can change it in place. The run is eager unless it is given
    a `compilation`. Then the `fused` modules, which lie inside compiled code, are not recorded,
    since the compiler would trace the recording code along with them.
    """

    def __init__(
        self,
        side: ModelSetup,
        inputs: tuple[Any, Any],
        store: Store,
        compilation: dynamo.Compilation | None = None,
        fused: Collection[str] = (),
    ) -> None:
        self.side, self._inputs, self._store = side, inputs, store
        self._compilation, self._fused = compilation, fused
        self.calls: dict[Key, RecordedCall] = {}  # in the order in which they end
        self.output: dict[str, Tensor] = {}
        self.trains = any(t.requires_grad for t in side.model.state.values())
        self.draws: SharedRandomMode | None = None  # the latest run's random draws
        self._can_spill = compilation is None  # whether saved activations may go to disk
        self._open: list[RecordedCall] = []
        self._counts = Counter[str]()
        self._made = WeakIdKeyDictionary()  # maps an output to its call, path and state
        self._regions = dynamo.CompiledRegions(self._note_compiled)
        self._recomputing: list[str] = []
        self._recomputed: dict[str, bool] = {}  # by name: whether checkpointing calls it directly

    def record(self, loss: Callable[[Any], Tensor], note: Note, *, seed: bool = True) -> None:
        side, eager = self.side, self._compilation is None
        names = [name for name in side.model.modules if name not in self._fused]
        compiler: AbstractContextManager[Any]
        if self._compilation:
            compiler = dynamo.compiling(self._compilation)
        else:
            compiler = run_eagerly(side.model, self._regions)
        with (
            side.model.with_tensor_copies("", side.convert, lazily=eager) as state,
            side.model.intercepted({name: partial(self._around, name, note) for name in names}),
            compiler,
            same_randomness(side.random, seed=seed) as self.draws,
        ):
            with self._store.saving_activations() if self._can_spill else nullcontext():
                output = self._forward(self.trains)
            self.output = cpu_copies(output)
            if any(t.requires_grad for t in named_tensors(output).values()):
                (loss(output) * side.loss_scale).backward()
            del output
            devices.end_graph(side.device)
            for name, parameter in state.parameters.items():
                if parameter.grad is not None:
                    note("parameter gradient", (name, 0), name, parameter.grad)
            for name, buffer in state.buffers().items():
                note("buffer", (name, 0), name, buffer)
        for call in self.calls.values():
            call.recomputed = call.key[0] in self._recomputed
            call.needs_children |= any(self._recomputed.get(name) for name, _ in call.children)

    def unrecorded(self, shielded: str | None = None) -> dict[str, Tensor]:
        """Return the output of a run with no recording. Module `shielded` gets cloned inputs.

        This also finds out whether `record` may move activations to disk, so call it first.
        """
        if self._can_spill:
            try:
                with torch.autograd.graph.saved_tensors_hooks(lambda _: None, _was_dropped):
                    return self._plain(shielded)
            except RuntimeError:  # its forward takes a gradient, or uses torch.func
                self._can_spill = False
        return self._plain(shielded)

    def trained_parameters(self, loss: Callable[[Any], Tensor]) -> set[str]:
        """The parameters that get a gradient when the inputs need none, as in training."""
        side = self.side
        with side.model.with_tensor_copies("", side.convert) as state, run_eagerly(side.model):
            value = loss(self._forward(False))
            if value.requires_grad:
                value.backward()
            return {name for name, p in state.parameters.items() if p.grad is not None}

    def _plain(self, shielded: str | None) -> dict[str, Tensor]:
        def shield(call: Any, /, *args: Any, **kwargs: Any) -> Any:
            args, kwargs = map_inputs(lambda _, t: t.clone(), args, kwargs)
            return call(*args, **kwargs)

        side, model = self.side, self.side.model
        with (
            model.with_tensor_copies("", side.convert),
            model.intercepted({} if shielded is None else {shielded: shield}),
            run_eagerly(side.model),
            same_randomness(side.random) as self.draws,
        ):
            return cpu_copies(self._forward(self.trains))

    def _forward(self, want_gradients: bool) -> Any:
        args, kwargs = self.side.inputs(self._inputs, want_gradients)
        with autocast_as(self.side.device, self.side.autocast):
            return self.side.model.modules[""](*args, **kwargs)

    def _around(self, name: str, note: Note, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if autograd.is_in_backward():
            return self._recompute(name, partial(inner, *args, **kwargs))
        if autograd.is_in_func_transform():  # its tensors are not valid outside the transform
            return inner(*args, **kwargs)
        given = named_inputs(args, kwargs)
        versions = {path: autograd.version(tensor) for path, tensor in given.items()}
        call = self._begin(name, args, kwargs)
        call.inputs = {path: note("input", call.key, path, t) for path, t in given.items()}
        for path, tensor in given.items():
            source, state = self._made.get(tensor, (None, None))
            if state == _state(tensor):
                call.sources[path] = source
        draws = self.draws.made if self.draws else []
        drawn_before = len(draws)
        self._open.append(call)
        try:
            result = inner(*args, **kwargs)
        finally:
            self._open.pop()
        call.draws = draws[drawn_before:]
        call.overwrites = [
            path for path, t in given.items() if autograd.version(t) != versions[path]
        ]
        call.result = map_tensors(lambda *_: _PLACEHOLDER, result)
        for path, tensor in named_tensors(result, "output").items():
            call.outputs[path] = note("output", call.key, path, tensor)
            if tensor.requires_grad:
                tensor.register_hook(partial(_note_gradient, note, self._open, call, path))
            self._made[tensor] = (call.key, path), _state(tensor)
        self.calls[call.key] = call
        return result

    def _begin(self, name: str, args: Any, kwargs: Any) -> RecordedCall:
        kind = self.side.device.type
        casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        call = RecordedCall(
            (name, self._counts[name]), torch.get_autocast_dtype(kind) if casting else None
        )
        self._counts[name] += 1
        if self._open:
            self._open[-1].children.append(call.key)
        call.arguments = map_inputs(lambda *_: _PLACEHOLDER, args, kwargs)
        given = [*enumerate(args), *sorted(kwargs.items())]
        call.settings = repr([(at, v) for at, v in given if isinstance(v, int | float | str)])
        call.tracks_gradients, call.fused = torch.is_grad_enabled(), self._regions.inside
        return call

    def _recompute(self, name: str, call: Callable[[], Any]) -> Any:
        self._recomputed[name] = self._recomputed.get(name) or not self._recomputing
        self._recomputing.append(name)
        try:
            return call()
        finally:
            self._recomputing.pop()

    def _note_compiled(self, backend: dynamo.Backend) -> None:
        if self._open and not self._open[-1].fused:
            self._open[-1].backend = backend


def _was_dropped(_: None) -> Tensor:
    raise RuntimeError("what autograd saved was dropped")


def _state(tensor: Tensor) -> tuple[int, int]:
    return autograd.version(tensor), autograd.count_gradient_hooks(tensor)


def _note_gradient(
    note: Note,
    still_open: list[RecordedCall],
    call: RecordedCall,
    path: str,
    gradient: Tensor | None,
) -> None:
    if still_open:  # so this is a gradient that the forward itself takes
        still_open[-1].needs_children = True
        call.twice_differentiated |= torch.is_grad_enabled()
    if gradient is not None:
        call.gradients[path] = note("output gradient", call.key, path, gradient)


def cpu_copies(output: Any) -> dict[str, Tensor]:
    tensors = named_tensors(output, "output")
    return {path: whole(t.detach()).to("cpu", copy=True) for path, t in tensors.items()}


class TensorSnapshots:
    """The reference's `note` callback: it stores each tensor once, however many calls see it."""

    def __init__(self, store: Store) -> None:
        self._store, self._seen = store, WeakIdKeyDictionary()
        self.state: dict[tuple[str, str], StoredTensor] = {}  # parameter gradients and buffers
        self.largest_gradient = 0.0

    def __call__(self, kind: str, key: Key, path: str, tensor: Tensor) -> StoredTensor:
        if "gradient" in kind and (numbers := elements(tensor.detach())).numel():
            low, high = torch.aminmax(numbers)
            if (size := max(-float(low), float(high))) < torch.inf:
                self.largest_gradient = max(self.largest_gradient, size)
        if kind in ("parameter gradient", "buffer"):
            self.state[kind, path] = self._store.keep(tensor, copy=False)
            return self.state[kind, path]
        version, kept = self._seen.get(tensor, (None, None))
        if version != autograd.version(tensor):
            kept = self._store.keep(tensor)
            self._seen[tensor] = (autograd.version(tensor), kept)
        return kept
