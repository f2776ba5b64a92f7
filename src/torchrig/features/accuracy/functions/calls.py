"""Calls the candidate and the float64 reference on one case, forward and backward.

A *case* is one set of arguments, and a *path* names a tensor among them, as in `input[0]`. *Jitter*
is noise of the size of a rounding, which shows how far rounding can move a result.
"""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchrig.features.accuracy.functions.inputs import GRADIENTS, Case, as_laid_out, place, refill
from torchrig.features.accuracy.judge.precision_ladder import Precision
from torchrig.features.accuracy.record.run import as_non_leaf, autocast_as, map_inputs
from torchrig.features.accuracy.replay.case import GRADIENT, Results, gradient_key
from torchrig.features.accuracy.replay.rounding import Float64Mode, Jitter, named_noise, noise
from torchrig.hardware import devices
from torchrig.models.pytree import named_tensors
from torchrig.torch_internals import dispatch

# These operators' results come from a cancellation, which noise on their inputs would not show.
_FUSED = ("layer_norm", "rms_norm", "group_norm", "softmax")
_SELECTING = ("topk", "sort")


class BackwardFails(Exception):
    """The candidate's backward pass raised an error, which is this exception's `__cause__`."""


@dataclass(frozen=True)
class CallSetup:
    """How both functions are called, whatever the case."""

    precision: Precision
    input_dtypes: Mapping[str, torch.dtype]  # by path, in the candidate's own precision
    device: torch.device  # the candidate's
    trained: list[str]  # the inputs whose gradients are compared
    widest: torch.dtype = torch.float64  # the reference's dtype
    outputs: Collection[str] | None = None  # the names of the outputs to compare, or None for all

    def rounded_input(self, case: Case, path: str, tensor: Tensor) -> Tensor:
        """The values that the candidate gets for an input. Rounding makes none of them infinite."""
        tensor = as_laid_out(tensor, case.layouts.get(path))
        if not tensor.is_floating_point():
            return tensor
        dtype = self.input_dtypes[path] if self.precision.is_own else self.precision.dtype
        limit = torch.finfo(dtype).max
        return tensor.where(tensor.isinf(), tensor.double().clamp(-limit, limit)).to(dtype)

    def output_gradient(self, case: Case, name: str, output: Tensor) -> Tensor:
        """Noise that is never near 1 or 0, so that a backward which ignores it is found."""
        values = named_noise(output.shape, name)
        values = (0.25 * values.sign() + 0.5 * values).to(self.precision.dtype)
        return as_laid_out(values, case.layouts.get(GRADIENTS)).to(output.dtype)


@dataclass
class Outcome:
    """What one call of a function gave, and what else it did."""

    results: Results  # the outputs, the inputs' gradients, and inputs as they are after the call
    # What it changed in place: inputs, output gradients, or the outputs of the call before.
    overwritten: list[str] = field(default_factory=list)
    earlier: Results = field(default_factory=dict)  # the results of the call before, if any
    outputs: dict[str, Tensor] = field(default_factory=dict)  # as returned, complex ones too
    is_random: bool = False  # it drew from torch's generator


def call_candidate(
    function: Callable[..., Any], case: Case, setup: CallSetup, *, poison: bool = True
) -> Outcome:
    """Call the candidate on `case`, after a call on `case.before` in the same memory, if any.

    With `poison`, memory that the candidate allocates and does not fill holds NaN.
    """
    first = case.before or case
    values = {path: setup.rounded_input(first, path, t) for path, t in first.tensors.items()}
    inputs = {path: place(t, case.layouts.get(path), setup.device) for path, t in values.items()}

    with _uninitialised_as_nan() if poison else nullcontext():
        first_outcome = _call_once(function, case, setup, inputs, values)
        if not case.before:
            return first_outcome

        earlier = {key: tensor.clone() for key, tensor in first_outcome.results.items()}
        for path, tensor in case.tensors.items():
            values[path] = setup.rounded_input(case, path, tensor)
            refill(inputs[path], values[path])
        # The second call must leave the first call's outputs alone. An output that the refill has
        # changed is exempt, since it is a view of the inputs and may change again.
        first_outputs = {
            (direction, name): tensor
            for (direction, name), tensor in first_outcome.results.items()
            if name.startswith("output") and _is_same(tensor, earlier[direction, name])
        }

        outcome = _call_once(function, case, setup, inputs, values)
        outcome.earlier = earlier
        for (direction, name), tensor in first_outputs.items():
            if not _is_same(tensor, earlier[direction, name]):
                outcome.overwritten.append(f"the {name} of its earlier call")
        return outcome


def _call_once(
    function: Callable[..., Any],
    case: Case,
    setup: CallSetup,
    inputs: dict[str, Tensor],
    values: dict[str, Tensor],
) -> Outcome:
    """Call the candidate on `inputs`. `values` holds copies of them, which show an overwrite."""
    leaves = {}
    arguments = dict(inputs)
    for path, tensor in inputs.items():
        if path in setup.trained:
            leaves[path], arguments[path] = as_non_leaf(tensor.detach())
    args, kwargs = map_inputs(lambda path, _: arguments[path], case.args, case.kwargs)

    torch.manual_seed(0)
    with autocast_as(setup.device, setup.precision.autocast):
        returned = _name_outputs(function(*args, **kwargs))
    devices.synchronize(setup.device)  # a queued kernel's error must be put down to its own pass
    if setup.outputs is not None:
        returned = {name: output for name, output in returned.items() if name in setup.outputs}
    outputs = _as_real(returned)
    results = {("forward", name): output.detach() for name, output in outputs.items()}

    gradient_values = {}
    gradients = {}
    for name, output in outputs.items():
        if output.requires_grad and leaves:
            gradient_values[name] = setup.output_gradient(case, name, output)
            layout = case.layouts.get(GRADIENTS)
            gradients[name] = place(gradient_values[name], layout, setup.device)
    try:
        results |= _backward(outputs, gradients, leaves)
        devices.synchronize(setup.device)
    except Exception as error:
        raise BackwardFails from error
    results |= {("forward", f"{path} after the call"): t for path, t in inputs.items()}

    overwritten = [path for path in inputs if not _is_same(values[path], inputs[path])]
    for name, gradient in gradients.items():
        if not _is_same(gradient_values[name], gradient):
            overwritten.append(GRADIENT + name)
    return Outcome(results, overwritten, outputs=returned)


def call_reference(
    function: Callable[..., Any], case: Case, setup: CallSetup, jitter: Jitter | None = None
) -> Outcome:
    """Call the reference in float64. `jitter` goes on its inputs, and on every operator."""
    mode = _DecomposingMode(setup.widest, jitter) if jitter else Float64Mode(setup.widest)
    values = {}
    arguments = {}
    leaves = {}
    for path, tensor in case.tensors.items():
        tensor = setup.rounded_input(case, path, tensor)
        if tensor.is_floating_point():
            tensor = tensor.to(setup.widest)
        values[path] = mode.jittered(tensor)
        arguments[path] = values[path].clone(memory_format=torch.contiguous_format)
        if path in setup.trained:
            leaves[path], arguments[path] = as_non_leaf(arguments[path])
    args, kwargs = map_inputs(lambda path, _: arguments[path], case.args, case.kwargs)

    random_state = torch.manual_seed(0).get_state()
    with sdpa_kernel(SDPBackend.MATH), mode:
        outputs = _as_real(_name_outputs(function(*args, **kwargs)))
        with dispatch.without_modes():
            gradients = {
                name: setup.output_gradient(case, name, output).contiguous()
                for name, output in outputs.items()
                if output.requires_grad and leaves
            }
        input_gradients = _backward(outputs, gradients, leaves)

    results = {("forward", name): output.detach() for name, output in outputs.items()}
    results |= input_gradients
    overwritten = [path for path in arguments if not _is_same(values[path], arguments[path])]
    for path in overwritten:
        results["forward", f"{path} after the call"] = arguments[path].detach()
    is_random = not torch.equal(random_state, torch.get_rng_state())
    return Outcome(results, overwritten, outputs=outputs, is_random=is_random)


class _DecomposingMode(Float64Mode):
    """Runs fused operators as their parts, so that each part gets jitter. It also breaks ties."""

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = dispatch.operator_name(func)
        if name in _SELECTING and args[0].is_floating_point() and not kwargs.get("stable"):
            return self._select_with_ties_broken(func, args, kwargs)
        is_fused = any(fused in name for fused in _FUSED)
        decomposed = dispatch.decomposition(func) if is_fused else None
        if decomposed:
            with self.reentered():
                return decomposed(*args, **kwargs)
        return super().run(func, args, kwargs)

    def _select_with_ties_broken(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Put equal scores in a random order, since a kernel may pick any of them.

        A router meets them where experts are masked, or where their probabilities underflow.
        """
        assert self._jitter is not None
        scores, *other_args = args
        limits = torch.finfo(scores.dtype)
        finite = scores.clamp(limits.min / 2, limits.max / 2)
        nudge = finite.abs() * (16 * limits.eps) + max(self._jitter.underflow, limits.tiny)
        distinct = finite + nudge * noise(scores.shape, self._jitter.trial).to(scores.dtype)

        _, indices = func(distinct, *other_args, **kwargs)
        dim = dispatch.named_arguments(func, args, kwargs).get("dim", -1)
        return scores.gather(dim, indices), indices


def _name_outputs(output: Any) -> dict[str, Tensor]:
    """Name tensors by their order, since one function may give a tuple and the other a dict."""
    tensors = named_tensors(output).values()
    return {f"output[{index}]" if index else "output": t for index, t in enumerate(tensors)}


def _as_real(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give a complex output a last dimension for its two parts, so that both get a gradient."""
    return {
        name: torch.view_as_real(output.resolve_conj()) if output.is_complex() else output
        for name, output in outputs.items()
    }


def _backward(
    outputs: dict[str, Tensor], output_gradients: dict[str, Tensor], leaves: dict[str, Tensor]
) -> Results:
    """The gradient of each leaf that gets one."""
    if not output_gradients:
        return {}
    gradients = torch.autograd.grad(
        [outputs[name] for name in output_gradients],
        list(leaves.values()),
        list(output_gradients.values()),
        allow_unused=True,
    )
    return {
        gradient_key(path): gradient
        for path, gradient in zip(leaves, gradients, strict=True)
        if gradient is not None
    }


def _is_same(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors are equal, where NaN equals NaN."""
    if one.shape != other.shape:
        return False
    one = one.detach().cpu()
    other = other.detach().cpu()
    return bool(((one == other) | (one.isnan() & other.isnan())).all())


@contextmanager
def _uninitialised_as_nan() -> Iterator[None]:
    """Turn on torch's deterministic mode, which fills each new empty tensor with NaN."""
    previous_mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*deterministic")
            yield
    finally:
        torch.set_deterministic_debug_mode(previous_mode)
