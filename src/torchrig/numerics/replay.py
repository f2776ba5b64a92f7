"""Runs one recorded call alone, with its children replaced by their recorded outputs.

What is left is the module's own code. So a residual add is blamed on the block that does it.
Values come from the reference's run, which no fault has touched. Dtypes, strides and offsets come
from the candidate's run, since some faults depend on them.
"""

import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrig.models.borrow import Borrowed, Model
from torchrig.models.nested import map_tensors, named_tensors
from torchrig.numerics import modes
from torchrig.numerics.end_to_end import MASK
from torchrig.numerics.recording import (
    Call,
    Side,
    autocast_as,
    fresh,
    map_inputs,
    named_inputs,
    same_randomness,
)
from torchrig.numerics.store import Kept, Layout

Results = dict[tuple[str, str], Tensor]  # (direction, tensor's name)
CPU = torch.device("cpu")


class CannotCheck(Exception):
    """The message is the reason."""


@dataclass(frozen=True)
class Pair:
    """One call as each side made it."""

    reference: Call
    candidate: Call

    @property
    def name(self) -> str:
        return self.reference.key[0]


@dataclass(frozen=True)
class Case:
    pair: Pair
    stubs: list[Pair]  # the children that are replaced, in order
    reference: Model
    side: Side  # the candidate's

    def on_candidate(self) -> Results:
        side = self.side
        return _Replay(self, side.model, side.device, side.convert, wide=False).run()

    def on_reference(self) -> Results:
        """The reference's code, in the candidate's precision."""
        return _Replay(self, self.reference, CPU, self._rounded_weight, wide=False).run()

    def in_float64(self, mode: modes.Wide | None = None) -> Results:
        def convert(name: str, tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor.to(CPU, copy=True)
            return tensor.to(CPU, self._dtype_of(name, tensor)).to(torch.float64, copy=True)

        return _Replay(self, self.reference, CPU, convert, wide=True).run(mode or modes.Wide())

    def _rounded_weight(self, name: str, tensor: Tensor) -> Tensor:
        dtype = self._dtype_of(name, tensor) if tensor.is_floating_point() else tensor.dtype
        return tensor.to(
            CPU, self.side.cast(dtype) if tensor.is_floating_point() else dtype, copy=True
        )

    def _dtype_of(self, name: str, tensor: Tensor) -> torch.dtype:
        """The narrowest dtype that the candidate's copy of this weight has been through."""
        stored = self.side.model.state.get(name, tensor).dtype
        stored = stored if stored.is_floating_point else tensor.dtype
        return min(stored, self.side.cast(stored), key=lambda dtype: dtype.itemsize)


class _Replay:
    def __init__(
        self, case: Case, model: Model, device: torch.device, convert: Any, *, wide: bool
    ) -> None:
        self.case, self.model, self.device, self.convert = case, model, device, convert
        self.wide, self.replaced = wide, {stub.reference.key for stub in case.stubs}
        self.leaves: dict[str, Tensor] = {}
        self.forward: dict[str, Tensor] = {}
        # Plain data: a bound method here would keep every replay's tensors until a collection.
        self.cotangents: dict[str, tuple[Pair, str, Layout]] = {}

    def run(self, mode: modes.Wide | None = None) -> Results:
        case, pair = self.case, self.case.pair
        queues: dict[str, list[Pair]] = {}
        for stub in case.stubs:
            queues.setdefault(stub.name, []).append(stub)
        stubs = {name: partial(self._stub, queue) for name, queue in queues.items()}
        made = self._make(pair.reference.inputs, pair.candidate.inputs, "")
        args, kwargs = map_inputs(lambda path, _: made[path], *pair.reference.arguments)
        versions = {id(tensor): tensor._version for tensor in made.values()}
        casting = autocast_as(self.device, None if self.wide else pair.candidate.autocast)
        with self.model.borrowed(pair.name, self.convert) as state, self._modes(mode) as draws:
            with self.model.intercepted(stubs), casting:
                result = self.model.modules[pair.name](*args, **kwargs)
            if any(queues.values()):
                raise CannotCheck("it took another path when run alone")
            for path, tensor in named_tensors(result, "output").items():
                self._output(path, tensor, pair, path, pair.candidate.outputs.get(path))
            for path, tensor in named_inputs(args, kwargs).items():  # a cache that it filled
                in_place = path in pair.reference.overwrites and path in pair.candidate.overwrites
                if id(tensor) not in versions or in_place:
                    self.forward[f"{path} after the call"] = tensor
            found = {("forward", name): t.detach() for name, t in self.forward.items()}
            found |= {("buffer", name): t.detach() for name, t in state.buffers().items()}
            found |= self._backward(state)
        if draws and draws.hidden and case.side.device != CPU:
            raise CannotCheck(f"{draws.hidden} draws random numbers that the CPU cannot repeat")
        return found

    @contextmanager
    def _modes(self, wide: modes.Wide | None) -> Iterator[modes.SameDraws | None]:
        with ExitStack() as stack:
            if wide:
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(torch.float64)
                stack.enter_context(wide)
            yield stack.enter_context(same_randomness(self.case.side.random))

    def _make(
        self, kept: dict[str, Kept], layouts: dict[str, Layout], of: str
    ) -> dict[str, Tensor]:
        made: dict[Kept, Tensor] = {}  # one tensor that was passed twice stays one
        with self._unwidened():
            for path, each in kept.items():
                if each not in made:
                    layout = layouts.get(path, each.layout)
                    values = _rounded(each.values(), layout.dtype)
                    wants = each.layout.requires_grad and values.is_floating_point()
                    leaf, made[each] = fresh(values, layout, *self._place(layout), wants)
                    if leaf is not None:
                        self.leaves[f"the gradient of {of}{path}"] = leaf
        return {path: made[each] for path, each in kept.items()}

    def _stub(self, queue: list[Pair], _: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not queue:
            raise CannotCheck("it took another path when run alone")
        child = queue.pop(0)
        call = child.reference.key[1]
        of = f"{child.name}{f' (call {call + 1})' if call else ''}'s "
        for path, tensor in named_inputs(args, kwargs).items():
            source = child.reference.sources.get(path)
            if (
                source
                and source == child.candidate.sources.get(path)
                and source[0] in self.replaced
            ):
                continue  # both sides only pass it on, and a copy of each would grow with depth
            self._output(of + path, tensor.clone(), child, None, child.candidate.inputs.get(path))
        made = self._make(child.reference.outputs, child.candidate.outputs, of)
        return map_tensors(lambda path, _: made[path], child.reference.result, "output")

    def _output(
        self, name: str, tensor: Tensor, pair: Pair, path: str | None, layout: Layout | None
    ) -> None:
        self.forward[name] = tensor
        if tensor.requires_grad and layout and layout.shape == tensor.shape:
            self.cotangents[name] = (pair, path or "", layout)

    def _cotangent(self, name: str, pair: Pair, path: str, layout: Layout) -> Tensor:
        """The recorded gradient, or else noise of the size of the call's own gradients."""
        scale, dtype, values = self.case.side.loss_scale, layout.dtype, None
        if kept := pair.reference.gradients.get(path):
            values = (kept.values() * scale).to(dtype)
            layout = pair.candidate.gradients.get(path, kept.layout)
        if values is None or not values.isfinite().all():
            sizes = [
                g.values().double().square().mean().sqrt()
                for g in pair.reference.gradients.values()
            ]
            size = next((float(s) * scale for s in sizes if 0 < s * scale < 1e3), 1.0)
            values = (size * modes.noise(layout.shape, zlib.crc32(name.encode()))).to(dtype)
            layout = Layout(layout.shape, dtype, values.stride(), 0, layout.on_cpu, False)
        device, _ = self._place(layout)
        return layout.fill(values, device, torch.float64 if self.wide else dtype)

    def _backward(self, state: Borrowed) -> Results:
        weights = {
            f"the gradient of {n}": p for n, p in state.parameters.items() if p.requires_grad
        }
        wanted = self.leaves | weights
        gradients: Any = [None] * len(wanted)
        if wanted and self.cotangents:
            with self._unwidened():
                cotangents = [self._cotangent(name, *of) for name, of in self.cotangents.items()]
            outputs = [self.forward[name] for name in self.cotangents]
            gradients = torch.autograd.grad(
                outputs, [*wanted.values()], cotangents, allow_unused=True
            )
        return {
            ("backward", name): _zeros_like(wanted[name]) if g is None else g
            for name, g in zip(wanted, gradients, strict=True)
        }

    def _place(self, layout: Layout) -> tuple[torch.device, torch.dtype]:
        wide = self.wide and layout.dtype.is_floating_point
        return CPU if layout.on_cpu else self.device, torch.float64 if wide else layout.dtype

    def _unwidened(self) -> Any:
        """Rounding a recorded value must really round it, and add no jitter."""
        return torch.utils._python_dispatch._disable_current_modes() if self.wide else ExitStack()


def _zeros_like(tensor: Tensor) -> Tensor:
    """In one element of memory."""
    return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = values.to(dtype)
    if dtype.is_floating_point and not rounded.isfinite().all():
        if values.isnan().any():
            raise CannotCheck("it is handed NaN from before it")
        limit = torch.finfo(dtype).max
        masks = values.isfinite() & (values.abs() > MASK)
        rounded = torch.where(masks, rounded.clamp(-limit, limit), rounded)
        if (rounded.isinf() & values.isfinite()).any() or (values == torch.inf).any():
            raise CannotCheck("it is handed values that overflowed before it")
    return rounded
