"""Replays one call alone, forward and backward, on the candidate or on the reference.

A replay's results are all that the module's own code computes: its outputs, the inputs that it
hands to its stubbed children, the gradients of its inputs, weights and stubs' outputs, and its
buffers.

A *stub* stands in for a child, and returns the child's recorded outputs (see case.py). A *pair* is
one call as recorded on both sides, and a *path* names a tensor among its inputs or outputs.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.features.accuracy.peers import CannotCheck
from torchrig.features.accuracy.record.rng import SharedRandomMode, same_randomness
from torchrig.features.accuracy.record.run import (
    RecordedCall,
    autocast_as,
    make_input,
    map_inputs,
    named_inputs,
)
from torchrig.features.accuracy.record.store import StoredTensor, TensorLayout
from torchrig.features.accuracy.replay.case import (
    CPU,
    GRADIENT,
    CallPair,
    ReplayCase,
    Results,
    possessive,
    round_input,
)
from torchrig.features.accuracy.replay.gradients import (
    gradient_or_zeros,
    second_derivatives,
    typical_gradient,
)
from torchrig.features.accuracy.replay.reference_fallback import ReferenceFallback
from torchrig.features.accuracy.replay.rounding import Float64Mode, Jitter, named_noise
from torchrig.hardware import devices
from torchrig.models.functional_module import TensorCopies
from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.models.tensor_values import elements, is_inexact, is_strided, shape_of, whole
from torchrig.torch_internals import dynamo
from torchrig.torch_internals.autograd import is_in_backward
from torchrig.torch_internals.dispatch import OperatorMode, without_modes

_OTHER_PATH = "it took another path when run alone"


def replay_on_candidate(case: ReplayCase, watcher: OperatorMode | None = None) -> Results:
    """Run the candidate's code on its own device. `watcher` sees each operator."""
    return _Replay(case, case.side.convert, is_candidate=True).run(watcher)


def replay_on_reference(case: ReplayCase) -> Results:
    """Run the reference's code in the candidate's precision."""

    def copy_weight(name: str, weight: Tensor) -> Tensor:
        dtype = weight.dtype
        if weight.is_floating_point():
            dtype = case.side.cast(case.narrowest_dtype(name, weight))
        return weight.to(CPU, dtype, copy=True)

    return _Replay(case, copy_weight).run()


def replay_in_float64(
    case: ReplayCase, jitter: Jitter | None = None, watcher: OperatorMode | None = None
) -> Results:
    """Run the reference's code in float64, from the weights and inputs that the candidate has."""

    def copy_weight(name: str, weight: Tensor) -> Tensor:
        with without_modes():
            if weight.is_floating_point() and case.rounds(name):
                weight = weight.to(CPU, case.narrowest_dtype(name, weight))
            return weight.to(CPU, case.widened(weight.dtype), copy=True)

    return _Replay(case, copy_weight, float64_mode=Float64Mode(case.widest, jitter)).run(watcher)


@dataclass(frozen=True)
class _Output:
    """A tensor that the call made, and where to find the gradient that flows into it."""

    tensor: Tensor
    pair: CallPair
    path: str  # among the pair's outputs or inputs, or "" for a tensor that it left in an input
    layout: TensorLayout | None  # as recorded on the candidate


class _Replay:
    """One run of a ReplayCase. `copy_weight` makes the copies of the weights that it runs on."""

    def __init__(
        self,
        case: ReplayCase,
        copy_weight: Callable[[str, Tensor], Tensor],
        *,
        float64_mode: Float64Mode | None = None,
        is_candidate: bool = False,
    ) -> None:
        self.case = case
        self.copy_weight = copy_weight
        self.float64_mode = float64_mode
        self.is_candidate = is_candidate
        self.model = case.side.model if is_candidate else case.reference
        self.device = case.side.device if is_candidate else CPU
        self.compilation = case.compilation if is_candidate else None
        self.leaves: dict[str, Tensor] = {}  # inputs and stubs' outputs, by their gradients' names
        self.outputs: dict[str, _Output] = {}

    def run(self, watcher: OperatorMode | None = None) -> Results:
        """Run forward and backward, and return the results. `watcher` sees each operator."""
        case = self.case
        waiting_stubs: dict[str, list[CallPair]] = {}  # each module's calls that are yet to come
        for stub in case.stubs:
            waiting_stubs.setdefault(stub.name, []).append(stub)
        stand_ins: dict[str, Any] = {
            name: partial(self._run_stub, queue) for name, queue in waiting_stubs.items()
        }
        # The reference's module runs in place of each culprit, so the culprit's own weights and
        # buffers are not used, and are left out of the results.
        culprits_state: set[str] = set()
        if self.is_candidate:
            for culprit in case.culprits:
                module = case.reference.modules[culprit.name]
                stand_ins[culprit.name] = ReferenceFallback(module, culprit.candidate, self.device)
                culprits_state |= self.model.state_within(culprit.name)

        lazily = not self.compilation
        with (
            self.model.with_tensor_copies(case.pair.name, self.copy_weight, lazily=lazily) as state,
            self.model.intercepted(stand_ins),
            self._compiler() as compiled,
            self._modes() as draws,
            watcher or nullcontext(),
        ):
            self._forward()
            if any(waiting_stubs.values()):
                raise CannotCheck(_OTHER_PATH)
            results = {("forward", name): output.tensor for name, output in self.outputs.items()}
            results |= self._backward(state)
            results |= {("buffer", name): buffer for name, buffer in state.buffers().items()}
        devices.end_graph(self.device)

        if self.compilation and not compiled.ran:
            raise CannotCheck("its compiled code did not run, since the compiler skipped it")
        if draws and draws.hidden and case.side.device != CPU:
            raise CannotCheck(f"{draws.hidden} draws random numbers that the CPU cannot repeat")
        if draws and draws.hidden and case.keep_all:
            raise CannotCheck(f"{draws.hidden} draws other random numbers on a shard")
        kept_results = {}
        for (direction, name), tensor in results.items():
            _, _, bare_name = name.rpartition(GRADIENT)
            if bare_name not in culprits_state:
                kept_results[direction, name] = whole(tensor.detach())
        return kept_results

    def _compiler(self) -> AbstractContextManager[Any]:
        if self.compilation:
            return dynamo.compiling(self.compilation)
        # A replay of the candidate may run the reference's modules too, in place of culprits.
        if self.case.reference.has_compiled_code or self.case.side.model.has_compiled_code:
            return dynamo.CompiledRegions().eagerly()
        return nullcontext()

    @contextmanager
    def _modes(self) -> Iterator[SharedRandomMode | None]:
        """Keep a float64 replay in float64, and give every replay the same random numbers."""
        with ExitStack() as stack:
            if self.float64_mode:
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(self.case.widest)
                stack.enter_context(self.float64_mode)
            randomness = same_randomness(self.case.side.random, keep_all=self.case.keep_all)
            yield stack.enter_context(randomness)

    def _forward(self) -> None:
        """Call the module on its recorded inputs, and add what it makes to `self.outputs`."""
        pair = self.case.pair
        unshared = pair.unshared_outputs
        shares_no_output = unshared and unshared >= pair.reference.outputs.keys()
        if shares_no_output:
            raise CannotCheck("the candidate gives other outputs")
        module = self.model.modules[pair.name]
        inputs = self._make_tensors(pair.reference, pair.reference.inputs, pair.candidate.inputs)
        args, kwargs = map_inputs(lambda path, _: inputs[path], *_call_structure(pair).arguments)

        # Skip a class's own `__call__`, where transformers checkpoints: it was not recorded.
        call: Any = partial(nn.Module.__call__, module)
        if self.compilation:
            call = self.compilation.callable(module)
        with autocast_as(self.device, None if self.float64_mode else pair.candidate.autocast):
            result = call(*args, **kwargs)
        for path, tensor in named_tensors(result, "output").items():
            if path not in unshared:
                self.outputs[path] = _Output(tensor, pair, path, pair.candidate.outputs.get(path))

        # What it left in its arguments, such as a cache that it filled, is an output too.
        input_ids = {id(tensor) for tensor in inputs.values()}
        for path, tensor in named_inputs(args, kwargs).items():
            in_place = path in pair.reference.overwrites and path in pair.candidate.overwrites
            if id(tensor) not in input_ids or in_place:
                self.outputs[f"{path} after the call"] = _Output(tensor, pair, path="", layout=None)

    def _run_stub(self, queue: list[CallPair], _: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Take a child's place: keep its inputs for checking, and return its recorded outputs."""
        if not queue or is_in_backward():
            raise CannotCheck(_OTHER_PATH)
        child = queue.pop(0)
        prefix = possessive(child.key)
        for path, tensor in named_inputs(args, kwargs).items():
            # Another stub's output that is passed on untouched is not kept, since the copies would
            # grow with the model's depth.
            if not self.case.passes_on(child, path):
                layout = child.candidate.inputs.get(path)
                self.outputs[prefix + path] = _Output(tensor.clone(), child, path, layout)

        outputs = self._make_tensors(
            child.reference, child.reference.outputs, child.candidate.outputs, prefix
        )
        return map_tensors(lambda path, _: outputs[path], _call_structure(child).result, "output")

    def _make_tensors(
        self,
        call: RecordedCall,
        recorded: dict[str, StoredTensor],
        layouts: dict[str, TensorLayout],
        prefix: str = "",
    ) -> dict[str, Tensor]:
        """Make tensors with the reference's `recorded` values, in the candidate's `layouts`.

        Each that needs a gradient gets a leaf, named by `prefix` and its path.
        """
        # Reentrant checkpointing runs a call with no graph, and takes its gradients later.
        is_deferred = call.recomputed and not call.tracks_gradients
        tensors: dict[StoredTensor, Tensor] = {}  # one tensor that was passed twice stays one
        with without_modes():  # rounding must really round, and add no jitter
            for path, stored in recorded.items():
                if stored in tensors:
                    continue
                layout = self._for_this_side(layouts.get(path, stored.layout))
                values = stored.values()
                if self.case.rounds(prefix + path):
                    values = round_input(values, layout.dtype)
                is_tracked = stored.layout.requires_grad or (is_deferred and is_strided(values))
                leaf, tensors[stored] = make_input(
                    values,
                    layout,
                    self._device_for(layout),
                    self._dtype_for(layout.dtype),
                    is_tracked and is_inexact(values.dtype),
                )
                if leaf is not None:
                    self.leaves[f"{GRADIENT}{prefix}{path}"] = leaf
        return {path: tensors[stored] for path, stored in recorded.items()}

    def _backward(self, state: TensorCopies) -> Results:
        """Run backward from all outputs, and return the gradients of the leaves and the weights."""
        outputs = []
        output_gradients = []
        for name, output in self.outputs.items():
            has_recorded_shape = output.layout and output.layout.shape == shape_of(output.tensor)
            if output.tensor.requires_grad and has_recorded_shape:
                outputs.append(output.tensor)
                with without_modes():
                    output_gradients.append(self._output_gradient(name, output))

        second_order: Results = {}
        if outputs and self.leaves and self.case.pair.reference.twice_differentiated:
            second_order = second_derivatives(
                outputs, output_gradients, self.leaves, _trained(state)
            )
        if outputs:
            # Reentrant checkpoints do not work with `torch.autograd.grad`.
            torch.autograd.backward(outputs, output_gradients)
        gradients = {
            ("backward", name): gradient_or_zeros(leaf.grad, leaf)
            for name, leaf in (self.leaves | _trained(state)).items()
        }
        return gradients | second_order

    def _output_gradient(self, name: str, output: _Output) -> Tensor:
        """The recorded gradient of an output, or else noise the size of the call's gradients."""
        assert output.layout is not None
        pair = output.pair
        loss_scale = self.case.side.loss_scale
        dtype = output.layout.dtype
        layout = replace(self._for_this_side(output.layout), stride=(), offset=0)

        values = None
        recorded = pair.reference.gradients.get(output.path)
        if recorded and recorded.layout.shape == layout.shape:
            values = (recorded.values() * loss_scale).to(dtype)
            if not output.layout.placement:
                candidates_layout = pair.candidate.gradients.get(output.path, recorded.layout)
                layout = self._for_this_side(candidates_layout)

        if values is None or not elements(values).isfinite().all():
            if not is_strided(output.tensor):
                return output.tensor.detach().clone()  # noise would not have its structure
            size = (typical_gradient(pair.reference) or self.case.usual_gradient) * loss_scale
            if not size < torch.finfo(dtype).max:  # the noise itself would overflow
                size = 1.0
            values = (size * named_noise(layout.shape, name)).to(dtype)
            layout = replace(layout, stride=values.stride(), offset=0)
        return layout.fill(values, self._device_for(layout), self._dtype_for(dtype))

    def _for_this_side(self, layout: TensorLayout) -> TensorLayout:
        """Drop the DTensor placement for the reference, since only the candidate is sharded."""
        return layout if self.is_candidate else replace(layout, placement=None)

    def _device_for(self, layout: TensorLayout) -> torch.device:
        return CPU if layout.on_cpu else self.device

    def _dtype_for(self, recorded: torch.dtype) -> torch.dtype:
        return self.case.widened(recorded) if self.float64_mode else recorded


def _call_structure(pair: CallPair) -> RecordedCall:
    """The side whose recorded `arguments` and `result` give the nesting of the call's tensors.

    That is the reference, unless it was saved: a folder holds the tensors, but not their nesting.
    """
    return pair.candidate if pair.reference.arguments is None else pair.reference


def _trained(state: TensorCopies) -> dict[str, Tensor]:
    """The trainable weights that the replay has used so far, by the names of their gradients."""
    parameters = state.parameters.items()
    return {GRADIENT + name: weight for name, weight in parameters if weight.requires_grad}
