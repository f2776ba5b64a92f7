"""Runs one recorded call alone, with its children replaced by their recorded outputs.

What is left is the module's own code, so a residual add is blamed on the block that does it. Values
come from the reference's run, which no fault has touched. Dtypes, strides and offsets come from the
candidate's run, since some faults depend on them.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.features.accuracy.peers import CannotCheck
from torchrig.features.accuracy.record.end_to_end import MASK
from torchrig.features.accuracy.record.rng import SharedRandomMode, same_randomness
from torchrig.features.accuracy.record.run import (
    ModelSetup,
    RecordedCall,
    autocast_as,
    make_input,
    map_inputs,
    named_inputs,
)
from torchrig.features.accuracy.record.store import StoredTensor, TensorLayout
from torchrig.features.accuracy.replay import rounding
from torchrig.features.accuracy.replay.reference_fallback import ReferenceFallback
from torchrig.hardware import devices
from torchrig.models.functional_module import FunctionalModule, TensorCopies
from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.models.tensor_values import elements, is_inexact, is_strided, shape_of, whole
from torchrig.torch_internals import dynamo
from torchrig.torch_internals.autograd import is_in_backward
from torchrig.torch_internals.dispatch import OperatorMode, without_modes

Results = dict[tuple[str, str], Tensor]  # keyed by direction and the tensor's name
CPU = torch.device("cpu")
GRADIENT = "the gradient of "


@dataclass(frozen=True)
class CallPair:
    """One module call, as recorded on the reference and on the candidate."""

    reference: RecordedCall
    candidate: RecordedCall

    @property
    def name(self) -> str:
        return self.reference.key[0]

    @property
    def possessive(self) -> str:
        """The start of the names of its tensors, in its parent's results."""
        call = self.reference.key[1]
        return f"{self.name}{f' (call {call + 1})' if call else ''}'s "


@dataclass(frozen=True)
class ReplayCase:
    """One call to replay, on the candidate, on the reference or in float64."""

    pair: CallPair
    stubs: list[CallPair]  # the calls within it that are replaced, in order
    reference: FunctionalModule
    side: ModelSetup  # the candidate's
    culprits: list[CallPair] = field(default_factory=list)  # children that run as the reference
    compilation: dynamo.Compilation | None = None
    keep_all: bool = False  # dropout drops nothing
    widest: torch.dtype = torch.float64  # float32 for code that has no float64 form
    usual_gradient: float = 1.0  # a size for noise, if the call has no gradient of its own
    may_flip: bool = False  # the two sides called its children differently, as after another route
    # Whether a float64 replay starts from this weight or input as the candidate has rounded it.
    rounds: Callable[[str], bool] = lambda _: True

    def on_candidate(self, watcher: OperatorMode | None = None) -> Results:
        side = self.side
        return _Replay(self, side.model, side.device, side.convert, is_candidate=True).run(watcher)

    def on_reference(self) -> Results:
        """Run the reference's code in the candidate's precision."""
        return _Replay(self, self.reference, CPU, self._rounded_weight).run()

    def in_float64(
        self, mode: rounding.Float64Mode | None = None, watcher: OperatorMode | None = None
    ) -> Results:
        def convert(name: str, tensor: Tensor) -> Tensor:
            with without_modes():
                if tensor.is_floating_point() and self.rounds(name):
                    tensor = tensor.to(CPU, self.dtype_of(name, tensor))
                return tensor.to(CPU, self.widened(tensor.dtype), copy=True)

        wide = mode or rounding.Float64Mode(widest=self.widest)
        return _Replay(self, self.reference, CPU, convert, wide=wide).run(watcher)

    def recorded_outputs(self) -> dict[str, StoredTensor]:
        """The tensors that the call made in the reference's own run, where nothing was cast."""
        outputs = dict(self.pair.reference.outputs)
        for stub in self.stubs:
            outputs |= {stub.possessive + at: kept for at, kept in stub.reference.inputs.items()}
        return outputs

    def widened(self, dtype: torch.dtype) -> torch.dtype:
        if dtype.is_complex:
            return self.widest.to_complex()
        return self.widest if dtype.is_floating_point else dtype

    def passes_on(self, child: CallPair, path: str) -> bool:
        """Whether both sides hand `child` another replaced call's output, untouched."""
        source = child.reference.sources.get(path)
        if not source or source != child.candidate.sources.get(path):
            return False
        return any(stub.reference.key == source[0] for stub in self.stubs)

    def _rounded_weight(self, name: str, tensor: Tensor) -> Tensor:
        dtype = tensor.dtype
        if tensor.is_floating_point():
            dtype = self.side.cast(self.dtype_of(name, tensor))
        return tensor.to(CPU, dtype, copy=True)

    def dtype_of(self, name: str, tensor: Tensor) -> torch.dtype:
        """The narrowest dtype that the candidate's copy of this weight has been through."""
        stored = self.side.model.state.get(name, tensor).dtype
        stored = stored if stored.is_floating_point else tensor.dtype
        return min(stored, self.side.cast(stored), key=lambda dtype: dtype.itemsize)


@dataclass(frozen=True)
class _Output:
    """A tensor that the call made, and where to find the gradient that flows into it."""

    tensor: Tensor
    pair: CallPair
    path: str  # among the pair's outputs or inputs, or "" for a tensor that it left in an input
    layout: TensorLayout | None


class _Replay:
    def __init__(
        self,
        case: ReplayCase,
        model: FunctionalModule,
        device: torch.device,
        convert: Any,
        *,
        wide: rounding.Float64Mode | None = None,
        is_candidate: bool = False,
    ) -> None:
        self.case, self.model, self.device, self.convert = case, model, device, convert
        self.wide, self.is_candidate = wide, is_candidate
        self.compilation = case.compilation if is_candidate else None
        self.leaves: dict[str, Tensor] = {}
        self.outputs: dict[str, _Output] = {}

    def run(self, watcher: OperatorMode | None = None) -> Results:
        case, name = self.case, self.case.pair.name
        queues: dict[str, list[CallPair]] = {}
        for stub in case.stubs:
            queues.setdefault(stub.name, []).append(stub)
        arounds: dict[str, Any] = {at: partial(self._stub, queue) for at, queue in queues.items()}
        replaced_state: set[str] = set()
        if self.is_candidate:
            for culprit in case.culprits:
                module = case.reference.modules[culprit.name]
                arounds[culprit.name] = ReferenceFallback(module, culprit.candidate, self.device)
                replaced_state |= self.model.state_within(culprit.name)
        with (
            self.model.with_tensor_copies(name, self.convert, lazily=not self.compilation) as state,
            self.model.intercepted(arounds),
            self._compiler() as compiled,
            self._modes() as draws,
            watcher or nullcontext(),
        ):
            self._forward()
            if any(queues.values()):
                raise CannotCheck("it took another path when run alone")
            found = {("forward", at): each.tensor for at, each in self.outputs.items()}
            found |= self._backward(state)
            found |= {("buffer", at): buffer for at, buffer in state.buffers().items()}
        devices.end_graph(self.device)
        if self.compilation and not compiled.ran:
            raise CannotCheck("its compiled code did not run, since the compiler skipped it")
        if draws and draws.hidden and case.side.device != CPU:
            raise CannotCheck(f"{draws.hidden} draws random numbers that the CPU cannot repeat")
        if draws and draws.hidden and case.keep_all:
            raise CannotCheck(f"{draws.hidden} draws other random numbers on a shard")
        return {
            key: whole(tensor.detach())
            for key, tensor in found.items()
            if key[1].rpartition(GRADIENT)[2] not in replaced_state
        }

    def _compiler(self) -> AbstractContextManager[Any]:
        if self.compilation:
            return dynamo.compiling(self.compilation)
        # A replay of the candidate may run the reference's modules too, in place of culprits.
        if self.case.reference.has_compiled_code or self.case.side.model.has_compiled_code:
            return dynamo.CompiledRegions().eagerly()
        return nullcontext()

    @contextmanager
    def _modes(self) -> Iterator[SharedRandomMode | None]:
        with ExitStack() as stack:
            if self.wide:
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(self.case.widest)
                stack.enter_context(self.wide)
            pinned = same_randomness(self.case.side.random, keep_all=self.case.keep_all)
            yield stack.enter_context(pinned)

    def _forward(self) -> None:
        pair, module = self.case.pair, self.model.modules[self.case.pair.name]
        made = self._make(pair, pair.reference.inputs, pair.candidate.inputs, "")
        args, kwargs = map_inputs(lambda path, _: made[path], *self._call_structure(pair).arguments)
        # Skip a class's own `__call__`, where transformers checkpoints: it was not recorded.
        call: Any = partial(nn.Module.__call__, module)
        if self.compilation:
            call = self.compilation.callable(module)
        with autocast_as(self.device, None if self.wide else pair.candidate.autocast):
            result = call(*args, **kwargs)
        for path, tensor in named_tensors(result, "output").items():
            self.outputs[path] = _Output(tensor, pair, path, pair.candidate.outputs.get(path))
        given = set(map(id, made.values()))
        for path, tensor in named_inputs(args, kwargs).items():  # a cache that it filled
            in_place = path in pair.reference.overwrites and path in pair.candidate.overwrites
            if id(tensor) not in given or in_place:
                self.outputs[f"{path} after the call"] = _Output(tensor, pair, "", None)

    def _call_structure(self, pair: CallPair) -> RecordedCall:
        """The call whose containers to use. A saved reference holds only the tensors in them."""
        return pair.candidate if pair.reference.arguments is None else pair.reference

    def _make(
        self,
        pair: CallPair,
        kept: dict[str, StoredTensor],
        layouts: dict[str, TensorLayout],
        of: str,
    ) -> dict[str, Tensor]:
        # Reentrant checkpointing runs a call with no graph, and takes its gradients later.
        deferred = pair.reference.recomputed and not pair.reference.tracks_gradients
        made: dict[StoredTensor, Tensor] = {}  # one tensor that was passed twice stays one
        with without_modes():  # rounding must really round, and add no jitter
            for path, each in kept.items():
                if each not in made:
                    layout = self._own(layouts.get(path, each.layout))
                    values = each.values()
                    if self.case.rounds(of + path):
                        values = rounded(values, layout.dtype)
                    wants = each.layout.requires_grad or (deferred and is_strided(values))
                    wants = wants and is_inexact(values.dtype)
                    leaf, made[each] = make_input(values, layout, *self._place(layout), wants)
                    if leaf is not None:
                        self.leaves[f"{GRADIENT}{of}{path}"] = leaf
        return {path: made[each] for path, each in kept.items()}

    def _stub(self, queue: list[CallPair], _: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Take a child's place: keep its inputs for checking, and return its recorded outputs."""
        if not queue or is_in_backward():
            raise CannotCheck("it took another path when run alone")
        child = queue.pop(0)
        of = child.possessive
        for path, tensor in named_inputs(args, kwargs).items():
            if not self.case.passes_on(child, path):  # a copy of each would grow with depth
                layout = child.candidate.inputs.get(path)
                self.outputs[of + path] = _Output(tensor.clone(), child, path, layout)
        made = self._make(child, child.reference.outputs, child.candidate.outputs, of)
        return map_tensors(lambda path, _: made[path], self._call_structure(child).result, "output")

    def _backward(self, state: TensorCopies) -> Results:
        flowing = {
            name: each
            for name, each in self.outputs.items()
            if each.tensor.requires_grad
            if each.layout and each.layout.shape == shape_of(each.tensor)
        }
        with without_modes():
            cotangents = [self._cotangent(name, each) for name, each in flowing.items()]
        outputs = [each.tensor for each in flowing.values()]
        found: Results = {}
        if outputs and self.leaves and self.case.pair.reference.twice_differentiated:
            found = self._second_derivatives(outputs, cotangents, self._wanted(state))
        if outputs:
            torch.autograd.backward(outputs, cotangents)  # reentrant checkpoints refuse `grad`
        gradients = {
            ("backward", name): _or_zeros(leaf.grad, leaf)
            for name, leaf in self._wanted(state).items()
        }
        return gradients | found

    def _wanted(self, state: TensorCopies) -> dict[str, Tensor]:
        weights = {GRADIENT + name: p for name, p in state.parameters.items() if p.requires_grad}
        return self.leaves | weights

    def _second_derivatives(
        self, outputs: list[Tensor], cotangents: list[Tensor], wanted: dict[str, Tensor]
    ) -> Results:
        """The gradients of a random projection of the inputs' gradients."""
        cotangents = [each.detach().requires_grad_() for each in cotangents]
        wanted = wanted | {f"{GRADIENT}output gradient {i}": c for i, c in enumerate(cotangents)}
        firsts = torch.autograd.grad(
            outputs, [*self.leaves.values()], cotangents, create_graph=True, allow_unused=True
        )
        terms = []
        for name, first in zip(self.leaves, firsts, strict=True):
            if first is not None and first.requires_grad:
                with without_modes():
                    signs = _noise(first.shape, name).sign().to(first)  # exact in every dtype
                terms.append((first * signs).sum())
        seconds: Any = [None] * len(wanted)
        if terms:
            seconds = torch.autograd.grad(
                terms, [*wanted.values()], retain_graph=True, allow_unused=True
            )
        return {
            ("backward", f"the second derivative in {name}"): _or_zeros(second, leaf)
            for (name, leaf), second in zip(wanted.items(), seconds, strict=True)
        }

    def _cotangent(self, name: str, output: _Output) -> Tensor:
        """The recorded gradient of an output, or else noise the size of the call's gradients."""
        assert output.layout is not None
        pair, scale, dtype = output.pair, self.case.side.loss_scale, output.layout.dtype
        layout = replace(self._own(output.layout), stride=(), offset=0)
        values = None
        kept = pair.reference.gradients.get(output.path)
        if kept and kept.layout.shape == layout.shape:
            values = (kept.values() * scale).to(dtype)
            if not output.layout.placement:
                layout = self._own(pair.candidate.gradients.get(output.path, kept.layout))
        if values is None or not elements(values).isfinite().all():
            if not is_strided(output.tensor):
                return output.tensor.detach().clone()  # noise would not have its structure
            size = (typical_gradient(pair.reference) or self.case.usual_gradient) * scale
            size = size if size < torch.finfo(dtype).max else 1.0
            values = (size * _noise(layout.shape, name)).to(dtype)
            layout = replace(layout, stride=values.stride(), offset=0)
        device, _ = self._place(layout)
        return layout.fill(values, device, self.case.widened(dtype) if self.wide else dtype)

    def _own(self, layout: TensorLayout) -> TensorLayout:
        """Drop the DTensor placement for the reference, since only the candidate is sharded."""
        return layout if self.is_candidate else replace(layout, placement=None)

    def _place(self, layout: TensorLayout) -> tuple[torch.device, torch.dtype]:
        dtype = self.case.widened(layout.dtype) if self.wide else layout.dtype
        return CPU if layout.on_cpu else self.device, dtype


def _noise(shape: torch.Size, name: str) -> Tensor:
    return rounding.noise(shape, zlib.crc32(name.encode()))


def typical_gradient(call: RecordedCall) -> float | None:
    for kept in call.gradients.values():
        size = float(elements(kept.values()).double().square().mean().sqrt())
        if 0 < size < torch.inf:
            return size
    return None


def _or_zeros(gradient: Tensor | None, leaf: Tensor) -> Tensor:
    """The gradient, or if there is none a broadcast zero, which takes no memory."""
    if gradient is not None:
        return gradient
    with without_modes():
        return torch.zeros((), dtype=leaf.dtype).expand(shape_of(leaf))


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round `values` to `dtype`. Mask values are clamped, and an overflow raises CannotCheck."""
    result = values.to(dtype)
    if not dtype.is_floating_point or elements(result).isfinite().all():
        return result
    if elements(values).isnan().any():
        raise CannotCheck("its input already holds NaN")
    if is_strided(values):
        limit = torch.finfo(dtype).max
        masks = values.isfinite() & (values.abs() > MASK)
        result = torch.where(masks, result.clamp(-limit, limit), result)
    before, after = elements(values), elements(result)
    if (after.isinf() & before.isfinite()).any() or (before == torch.inf).any():
        raise CannotCheck("its input has already overflowed")
    return result
