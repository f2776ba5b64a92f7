"""Runs a whole model once, and records every module call in it.

Each module's forward is intercepted. A `note` callback sees the call's inputs and outputs, and in
backward the outputs' gradients, and chooses what is kept of them. The reference keeps the values,
so that each call can be replayed alone. The candidate compares them, and keeps only the layouts.

A *path* names a tensor among a call's arguments or results, as in `input[0]`. A *side* is the
reference or the candidate, together with how it is run.
"""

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
# Takes (kind, call, path, tensor), and returns what the RecordedCall keeps for that tensor.
# The kind is "input", "output", "output gradient", "parameter gradient" or "buffer".
Note = Callable[[str, Key, str, Tensor], Any]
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
        """Return a copy of a weight or buffer, on this setup's device and in its precision."""
        dtype = self.cast(tensor.dtype) if tensor.is_floating_point() else tensor.dtype
        if name in self.weights:
            values = self.weights[name].values().to(tensor.dtype)
            return TensorLayout.of(tensor).fill(values, self.device, dtype)
        return tensor.to(device=self.device, dtype=dtype, copy=True)

    def input(self, tensor: Tensor, wants_gradient: bool) -> Tensor:
        """Return a copy of an input, with its strides, on this setup's device and in its dtype."""
        dtype = self.cast_input(tensor.dtype) if tensor.is_floating_point() else tensor.dtype
        can_have_gradient = is_inexact(dtype) and is_strided(tensor)
        needs_gradient = tensor.requires_grad or (wants_gradient and can_have_gradient)
        values = whole(tensor.detach())
        _, copy = make_input(values, TensorLayout.of(tensor), self.device, dtype, needs_gradient)
        return copy

    def inputs(self, arguments: tuple[Any, Any], want_gradients: bool) -> tuple[Any, Any]:
        """Copy the tensors in (args, kwargs). A tensor that is passed twice is copied once."""
        copies: dict[int, Tensor] = {}  # attention takes another path if its query *is* its key

        def copy_once(_path: str, tensor: Tensor) -> Tensor:
            if id(tensor) not in copies:
                copies[id(tensor)] = self.input(tensor, want_gradients)
            return copies[id(tensor)]

        return map_inputs(copy_once, *arguments)


class _NonLeaf(torch.autograd.Function):
    """Makes a tensor a non-leaf, so that it may be changed in place. A clone would lose strides.

    The tensor is passed inside the list `holder`, so that autograd does not see it as an input. Its
    gradient goes to `leaf`, whose values are never read.
    """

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
    zero = torch.zeros((), dtype=tensor.dtype).to(tensor.device)
    leaf = zero.expand(tensor.shape).requires_grad_()
    return leaf, _NonLeaf.apply(leaf, [tensor])


def run_eagerly(
    model: FunctionalModule, regions: dynamo.CompiledRegions | None = None
) -> AbstractContextManager[None]:
    """Return a context for a run of the whole model, in which its compiled code runs eagerly.

    Dynamo is left alone until the model is seen to have compiled code.
    """
    regions = regions or dynamo.CompiledRegions()
    if model.has_compiled_code:
        return regions.eagerly()
    return regions.eagerly_once_found(partial(setattr, model, "has_compiled_code", True))


def autocast_as(device: torch.device, dtype: torch.dtype | None) -> Any:
    """Return a context that autocasts to `dtype`, or that does nothing if `dtype` is None."""
    if dtype is None:
        return ExitStack()
    return torch.autocast(device.type, dtype, cache_enabled=False)


@dataclass
class RecordedCall:
    """One call of one module: its tensors, its children, and how it was run."""

    key: Key
    autocast: torch.dtype | None  # the autocast dtype when it began
    arguments: Any = None  # (args, kwargs), with placeholders for the tensors
    result: Any = None  # what it returned, with placeholders too
    inputs: dict[str, Any] = field(default_factory=dict)  # by path: StoredTensor or TensorLayout
    outputs: dict[str, Any] = field(default_factory=dict)
    gradients: dict[str, Any] = field(default_factory=dict)  # of the outputs
    overwrites: list[str] = field(default_factory=list)  # inputs that it changed in place
    # For each input that is another call's output, unchanged: that call, and the output's path.
    sources: dict[str, tuple[Key, str]] = field(default_factory=dict)
    children: list[Key] = field(default_factory=list)
    settings: str = ""  # its arguments that are numbers or text
    draws: list[RandomDraw] = field(default_factory=list)  # including its children's
    tracks_gradients: bool = True  # grad mode was on when it began
    recomputed: bool = False  # it is run again in backward, by checkpointing
    twice_differentiated: bool = False  # a gradient through it is part of the model's forward
    needs_children: bool = False  # it differentiates or recomputes them, so none can be replaced
    backend: dynamo.Backend | None = None  # set if it starts a compiled region
    fused: bool = False  # it is called from inside a compiled region


def named_inputs(args: Any, kwargs: Any) -> dict[str, Tensor]:
    """Return the tensors among a call's arguments, by their paths."""
    return named_tensors(args, "input") | named_tensors(kwargs, "input")


def map_inputs(function: Callable[[str, Tensor], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Return (args, kwargs), with each tensor replaced by `function(path, tensor)`."""
    return map_tensors(function, args, "input"), map_tensors(function, kwargs, "input")


def scalar_arguments(args: Any, kwargs: Any) -> list[tuple[int | str, Any]]:
    """Return a call's arguments that are numbers or text, each after its position or name."""
    arguments = [*enumerate(args), *sorted(kwargs.items())]
    return [(name, value) for name, value in arguments if isinstance(value, int | float | str)]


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
        self.side = side
        self.calls: dict[Key, RecordedCall] = {}  # in the order in which they end
        self.output: dict[str, Tensor] = {}
        self.trains = any(tensor.requires_grad for tensor in side.model.state.values())
        self.draws: SharedRandomMode | None = None  # the latest run's random draws

        self._inputs = inputs
        self._store = store
        self._compilation = compilation
        self._fused = fused
        self._can_spill = compilation is None  # whether saved activations may go to disk
        self._open_calls: list[RecordedCall] = []  # the outermost first
        self._call_counts = Counter[str]()
        # Maps an output to its call and path, and to its state when the call returned it.
        self._producers = WeakIdKeyDictionary()
        self._regions = dynamo.CompiledRegions(self._note_compiled)
        self._recomputing: list[str] = []  # the modules that checkpointing is running again
        # Each module that checkpointing has run again, and whether it was the outermost of those.
        self._recomputed: dict[str, bool] = {}

    def record(self, loss: Callable[[Any], Tensor], note: Note, *, seed: bool = True) -> None:
        """Run forward and backward on copies of the weights, and fill `calls` and `output`."""
        side = self.side
        interceptors = {
            name: partial(self._record_call, name, note)
            for name in side.model.modules
            if name not in self._fused
        }
        compiler: AbstractContextManager[Any]
        if self._compilation:
            compiler = dynamo.compiling(self._compilation)
        else:
            compiler = run_eagerly(side.model, self._regions)

        is_eager = self._compilation is None
        with (
            side.model.with_tensor_copies("", side.convert, lazily=is_eager) as state,
            side.model.intercepted(interceptors),
            compiler,
            same_randomness(side.random, seed=seed) as self.draws,
        ):
            with self._store.saving_activations() if self._can_spill else nullcontext():
                output = self._forward(want_gradients=self.trains)
            self.output = cpu_copies(output)
            if any(tensor.requires_grad for tensor in named_tensors(output).values()):
                (loss(output) * side.loss_scale).backward()
            del output
            devices.end_graph(side.device)

            for name, parameter in state.parameters.items():
                if parameter.grad is not None:
                    note("parameter gradient", (name, 0), name, parameter.grad)
            for name, buffer in state.buffers().items():
                note("buffer", (name, 0), name, buffer)

        for (name, _), call in self.calls.items():
            call.recomputed = name in self._recomputed
            checkpoints_a_child = any(self._recomputed.get(child) for child, _ in call.children)
            call.needs_children |= checkpoints_a_child

    def unrecorded(self, shielded: str | None = None) -> dict[str, Tensor]:
        """Return the output of a run with no recording. Module `shielded` gets cloned inputs.

        This also finds out whether `record` may move activations to disk, so call it first.
        """
        if self._can_spill:
            # Drop all that autograd saves. If the forward needs any of it, this run fails.
            try:
                with torch.autograd.graph.saved_tensors_hooks(lambda _: None, _refuse_to_unpack):
                    return self._run_forward_only(shielded)
            except RuntimeError:  # its forward takes a gradient, or uses torch.func
                self._can_spill = False
        return self._run_forward_only(shielded)

    def trained_parameters(self, loss: Callable[[Any], Tensor]) -> set[str]:
        """Return the parameters that get a gradient when the inputs need none, as in training."""
        side = self.side
        with side.model.with_tensor_copies("", side.convert) as state, run_eagerly(side.model):
            value = loss(self._forward(want_gradients=False))
            if value.requires_grad:
                value.backward()
            return {name for name, weight in state.parameters.items() if weight.grad is not None}

    def _run_forward_only(self, shielded: str | None) -> dict[str, Tensor]:
        def call_on_clones(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            args, kwargs = map_inputs(lambda _, tensor: tensor.clone(), args, kwargs)
            return forward(*args, **kwargs)

        side = self.side
        with (
            side.model.with_tensor_copies("", side.convert),
            side.model.intercepted({} if shielded is None else {shielded: call_on_clones}),
            run_eagerly(side.model),
            same_randomness(side.random) as self.draws,
        ):
            return cpu_copies(self._forward(want_gradients=self.trains))

    def _forward(self, *, want_gradients: bool) -> Any:
        args, kwargs = self.side.inputs(self._inputs, want_gradients)
        with autocast_as(self.side.device, self.side.autocast):
            return self.side.model.modules[""](*args, **kwargs)

    def _record_call(
        self, name: str, note: Note, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Stand in for the call of module `name`: run its `forward`, and record that."""
        if autograd.is_in_backward():
            return self._recompute(name, partial(forward, *args, **kwargs))
        if autograd.is_in_func_transform():  # its tensors are not valid outside the transform
            return forward(*args, **kwargs)

        inputs = named_inputs(args, kwargs)
        versions = {path: autograd.version(tensor) for path, tensor in inputs.items()}
        call = self._begin_call(name, args, kwargs)
        self._note_inputs(call, inputs, note)

        draws = self.draws.made if self.draws else []
        drawn_before = len(draws)
        self._open_calls.append(call)
        try:
            result = forward(*args, **kwargs)
        finally:
            self._open_calls.pop()

        call.draws = draws[drawn_before:]
        call.overwrites = [
            path for path, tensor in inputs.items() if autograd.version(tensor) != versions[path]
        ]
        self._note_outputs(call, result, note)
        self.calls[call.key] = call
        return result

    def _begin_call(self, name: str, args: Any, kwargs: Any) -> RecordedCall:
        device_type = self.side.device.type
        autocast = None
        if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
            autocast = torch.get_autocast_dtype(device_type)

        call = RecordedCall(
            key=(name, self._call_counts[name]),
            autocast=autocast,
            arguments=map_inputs(lambda *_: _PLACEHOLDER, args, kwargs),
            settings=repr(scalar_arguments(args, kwargs)),
            tracks_gradients=torch.is_grad_enabled(),
            fused=self._regions.inside,
        )
        self._call_counts[name] += 1
        if self._open_calls:
            self._open_calls[-1].children.append(call.key)
        return call

    def _note_inputs(self, call: RecordedCall, inputs: dict[str, Tensor], note: Note) -> None:
        for path, tensor in inputs.items():
            call.inputs[path] = note("input", call.key, path, tensor)
        for path, tensor in inputs.items():
            source, state_when_returned = self._producers.get(tensor, (None, None))
            if state_when_returned == _mutation_state(tensor):
                call.sources[path] = source

    def _note_outputs(self, call: RecordedCall, result: Any, note: Note) -> None:
        call.result = map_tensors(lambda *_: _PLACEHOLDER, result)
        for path, tensor in named_tensors(result, "output").items():
            call.outputs[path] = note("output", call.key, path, tensor)
            if tensor.requires_grad:
                tensor.register_hook(partial(_note_gradient, note, self._open_calls, call, path))
            self._producers[tensor] = (call.key, path), _mutation_state(tensor)

    def _recompute(self, name: str, forward: Callable[[], Any]) -> Any:
        """Run a call that checkpointing repeats in backward, and note only that it happened."""
        is_outermost = not self._recomputing
        self._recomputed[name] = self._recomputed.get(name, False) or is_outermost
        self._recomputing.append(name)
        try:
            return forward()
        finally:
            self._recomputing.pop()

    def _note_compiled(self, backend: dynamo.Backend) -> None:
        """Mark the running call as the start of a compiled region, unless it lies within one."""
        if self._open_calls and not self._open_calls[-1].fused:
            self._open_calls[-1].backend = backend


def _refuse_to_unpack(_: None) -> Tensor:
    raise RuntimeError("what autograd saved was dropped")


def _mutation_state(tensor: Tensor) -> tuple[int, int]:
    """Return a value that changes when the tensor is changed in place or gets a gradient hook."""
    return autograd.version(tensor), autograd.count_gradient_hooks(tensor)


def _note_gradient(
    note: Note,
    open_calls: list[RecordedCall],
    call: RecordedCall,
    path: str,
    gradient: Tensor | None,
) -> None:
    """The hook on an output of `call`. `open_calls` holds the calls whose forward is running."""
    if open_calls:  # so this is a gradient that the forward itself takes
        open_calls[-1].needs_children = True
        call.twice_differentiated |= torch.is_grad_enabled()
    if gradient is not None:
        call.gradients[path] = note("output gradient", call.key, path, gradient)


def cpu_copies(output: Any) -> dict[str, Tensor]:
    """Return a whole copy on the CPU of each tensor in a model's output, by its path."""
    tensors = named_tensors(output, "output")
    return {path: whole(tensor.detach()).to("cpu", copy=True) for path, tensor in tensors.items()}


class TensorSnapshots:
    """The reference's `note` callback: it stores each tensor once, however many calls see it."""

    def __init__(self, store: Store) -> None:
        self.state: dict[tuple[str, str], StoredTensor] = {}  # parameter gradients and buffers
        self.largest_gradient = 0.0  # the largest finite magnitude
        self._store = store
        self._seen = WeakIdKeyDictionary()  # maps a tensor to its version and its stored copy

    def __call__(self, kind: str, key: Key, path: str, tensor: Tensor) -> StoredTensor:
        if "gradient" in kind:
            self._track_largest_gradient(tensor)
        if kind in ("parameter gradient", "buffer"):
            self.state[kind, path] = self._store.keep(tensor, copy=False)
            return self.state[kind, path]

        stored_version, stored = self._seen.get(tensor, (None, None))
        if stored_version != autograd.version(tensor):
            stored = self._store.keep(tensor)
            self._seen[tensor] = (autograd.version(tensor), stored)
        return stored

    def _track_largest_gradient(self, gradient: Tensor) -> None:
        values = elements(gradient.detach())
        if not values.numel():
            return
        low, high = torch.aminmax(values)
        magnitude = max(-float(low), float(high))
        if magnitude < torch.inf:
            self.largest_gradient = max(self.largest_gradient, magnitude)
