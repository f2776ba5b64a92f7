"""Calls the candidate and the float64 reference on one case, forward and backward."""

import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchrig.features.accuracy.functions.inputs import GRADIENTS, Case, as_laid_out, place, refill
from torchrig.features.accuracy.judge.calibration import underflow, unit_roundoff
from torchrig.features.accuracy.record.run import as_non_leaf, autocast_as, map_inputs
from torchrig.features.accuracy.replay.case import GRADIENT, Results
from torchrig.features.accuracy.replay.rounding import Float64Mode, noise
from torchrig.models.pytree import named_tensors
from torchrig.torch_internals import dispatch

# Their results come from a cancellation, which noise on their inputs alone would not show.
_FUSED = ("layer_norm", "rms_norm", "group_norm", "softmax")


class BackwardFails(Exception):
    """The forward pass ran. The cause is the backward's own error."""


@dataclass(frozen=True)
class Precision:
    dtypes: Mapping[str, torch.dtype]  # of the floating inputs
    coarsest: torch.dtype
    name: str
    autocast: torch.dtype | None = None

    def rounded(self, case: Case, path: str, tensor: Tensor) -> Tensor:
        tensor = as_laid_out(tensor, case.layouts.get(path))
        if not tensor.is_floating_point():
            return tensor
        limit = torch.finfo(dtype := self.dtypes[path]).max
        return tensor.where(tensor.isinf(), tensor.double().clamp(-limit, limit)).to(dtype)


@dataclass
class Outcome:
    results: Results
    overwritten: list[str] = field(default_factory=list)
    earlier: Results = field(default_factory=dict)  # the results of the call before, if any


def call_candidate(
    function: Callable[..., Any],
    case: Case,
    precision: Precision,
    device: torch.device,
    trained: list[str],
    *,
    poison: bool = True,
) -> Outcome:
    first = case.before or case
    values = {path: precision.rounded(first, path, t) for path, t in first.tensors.items()}
    memory = {path: place(t, case.layouts.get(path), device) for path, t in values.items()}

    def once() -> Outcome:
        leaves, given, gradients = {}, {}, {}
        for path, tensor in memory.items():
            given[path] = tensor
            if path in trained:
                leaves[path], given[path] = as_non_leaf(tensor.detach())
        args, kwargs = map_inputs(lambda path, _: given[path], case.args, case.kwargs)
        torch.manual_seed(0)
        with autocast_as(device, precision.autocast):
            outputs = _named(function(*args, **kwargs))
        results = {("forward", name): t.detach() for name, t in outputs.items()}
        for name, output in outputs.items():
            if output.requires_grad and leaves:
                own = _output_gradient(case, name, output.shape, precision).to(output.dtype)
                gradients[name] = own, place(own, case.layouts.get(GRADIENTS), device)
        try:
            results |= _gradients(outputs, {n: pair[1] for n, pair in gradients.items()}, leaves)
        except Exception as error:
            raise BackwardFails from error
        kept = {path: (values[path], memory[path]) for path in memory}
        kept |= {f"{GRADIENT}{name}": pair for name, pair in gradients.items()}
        results |= {("forward", f"{path} after the call"): t for path, t in memory.items()}
        return Outcome(results, [name for name, pair in kept.items() if not _is_same(*pair)])

    with _uninitialised_as_nan() if poison else nullcontext():
        outcome = once()
        if case.before:
            held = {key: t for key, t in outcome.results.items() if key[1].startswith("output")}
            earlier = {key: tensor.clone() for key, tensor in outcome.results.items()}
            for path, tensor in case.tensors.items():
                values[path] = precision.rounded(case, path, tensor)
                refill(memory[path], values[path])
            held = {key: t for key, t in held.items() if _is_same(t, earlier[key])}  # not a view
            outcome = once()
            outcome.earlier = earlier
            reused = [key[1] for key in held if not _is_same(held[key], earlier[key])]
            outcome.overwritten += [f"the {name} of its earlier call" for name in reused]
    return outcome


def call_reference(
    function: Callable[..., Any],
    case: Case,
    precision: Precision,
    trained: list[str],
    widest: torch.dtype,
    jitter: int | None = None,
) -> Outcome:
    """With `jitter`, a trial's number, the inputs and every operator get a rounding's noise."""
    dtype, values, leaves, given = precision.coarsest, {}, {}, {}
    mode = Float64Mode(widest=widest)
    if jitter is not None:
        mode = _Decomposing(unit_roundoff(dtype), underflow(dtype), jitter, widest)
    for path, tensor in case.tensors.items():
        tensor = precision.rounded(case, path, tensor)
        values[path] = tensor.to(widest) if tensor.is_floating_point() else tensor
        if jitter is not None:
            values[path] = mode.jittered(values[path])
        given[path] = values[path].clone(memory_format=torch.contiguous_format)
        if path in trained:
            leaves[path], given[path] = as_non_leaf(given[path])
    args, kwargs = map_inputs(lambda path, _: given[path], case.args, case.kwargs)
    torch.manual_seed(0)
    with sdpa_kernel(SDPBackend.MATH), mode:
        outputs = _named(function(*args, **kwargs))
        with dispatch.without_modes():
            flowing = {
                name: _output_gradient(case, name, t.shape, precision).to(t.dtype).contiguous()
                for name, t in outputs.items()
                if t.requires_grad and leaves
            }
        results = _gradients(outputs, flowing, leaves)
    results = {("forward", name): t.detach() for name, t in outputs.items()} | results
    changed = [path for path in given if not _is_same(values[path], given[path])]
    results |= {("forward", f"{path} after the call"): given[path].detach() for path in changed}
    return Outcome(results, changed)


class _Decomposing(Float64Mode):
    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = dispatch.operator_name(func)
        if any(part in name for part in _FUSED) and (parts := dispatch.decomposition(func)):
            with self.reentered():
                return parts(*args, **kwargs)
        return super().run(func, args, kwargs)


def _named(output: Any) -> dict[str, Tensor]:
    """By their order, since one function may give a tuple where the other gives a dict."""
    tensors = named_tensors(output).values()
    return {f"output[{index}]" if index else "output": t for index, t in enumerate(tensors)}


def _output_gradient(case: Case, name: str, shape: torch.Size, precision: Precision) -> Tensor:
    """It is never near 1 or 0, so that a backward which ignores it is found."""
    values = noise(shape, zlib.crc32(name.encode()))
    values = (0.25 * values.sign() + 0.5 * values).to(precision.coarsest)
    return as_laid_out(values, case.layouts.get(GRADIENTS))


def _gradients(
    outputs: dict[str, Tensor], flowing: dict[str, Tensor], leaves: dict[str, Tensor]
) -> Results:
    if not flowing:
        return {}
    own = [outputs[name] for name in flowing]
    found = torch.autograd.grad(own, [*leaves.values()], [*flowing.values()], allow_unused=True)
    pairs = zip(leaves, found, strict=True)
    return {("backward", GRADIENT + path): each for path, each in pairs if each is not None}


def _is_same(one: Tensor, other: Tensor) -> bool:
    one, other = one.detach().cpu(), other.detach().cpu()
    return one.shape == other.shape and bool(
        ((one == other) | (one != one) & (other != other)).all()
    )


@contextmanager
def _uninitialised_as_nan() -> Iterator[None]:
    """In this mode, torch fills each new empty tensor with NaN."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*deterministic")
            yield
    finally:
        torch.set_deterministic_debug_mode(before)
