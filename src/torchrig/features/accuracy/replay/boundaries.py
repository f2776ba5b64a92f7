"""Copies and records the tensors that pass from one module to the next in a real run.

A *real run* is a run of the whole model as its user makes it (see real_run.py). A `Key` is a
module's name and the number of its call, and a *path* names a tensor among a call's arguments or
results, as in `input[0]`.
"""

from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from torchrig.features.accuracy.record.run import Key
from torchrig.features.accuracy.record.store import Store, StoredTensor
from torchrig.features.accuracy.replay.real_run import checksum
from torchrig.models.functional_module import FunctionalModule
from torchrig.models.tensor_values import is_strided
from torchrig.torch_internals import autograd


class Crossing(NamedTuple):
    """A tensor on its way into or out of a module call."""

    direction: str  # forward or backward
    call: Key
    path: str
    maker: Key  # the call whose own code computed it, or passed it on: this call or its parent


class _Watched(NamedTuple):
    """A tensor that should keep its values for the rest of the run."""

    tensor: Tensor
    checksum: str
    version: int | None  # its version counter, if an ordinary in-place change is allowed
    holder: str  # the only module whose own code can reach the tensor
    description: str  # as in "it overwrites ..."


class _CopiedInput(NamedTuple):
    original: Tensor
    copy: Tensor
    version: int  # the copy's, before the call


class ModuleBoundaries:
    """Gives modules their own copies of the tensors and gradients that they are handed.

    A module that overwrites a copy harms no other, and the change to the copy gives it away. Only
    the modules in `isolated` get copies, by default all. With a `store`, the values are kept too.
    """

    def __init__(
        self,
        model: FunctionalModule,
        isolated: Collection[str] | None = None,
        store: Store | None = None,
    ) -> None:
        # The interceptors to give to a RealRun, one for each module.
        self.arounds = {name: partial(self._around, name) for name in model.modules}
        self.crossings: dict[Crossing, StoredTensor] = {}  # in the order of execution
        self._isolated = model.modules if isolated is None else isolated
        self._store = store
        self._counts = Counter[str]()
        self._open: list[Key] = []  # the calls that are running, the innermost last
        self._watched: list[_Watched] = []

    def overwriters(self) -> dict[str, str]:
        """Map each module that changed a watched tensor to that tensor's description.

        Without its copy, such a module would have overwritten a tensor that it shares with others.
        """
        overwritten: dict[str, str] = {}
        for watched in self._watched:
            if watched.version is not None and watched.version != autograd.version(watched.tensor):
                continue  # an ordinary in-place operator, which autograd has seen
            if checksum(watched.tensor) != watched.checksum:
                overwritten.setdefault(watched.holder, watched.description)
        return overwritten

    def _around(self, name: str, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for the call `inner` of module `name`, and pass its tensors through `_cross`."""
        if autograd.is_in_func_transform():  # its tensors are not valid outside the transform
            return inner(*args, **kwargs)
        key = (name, self._counts[name])
        self._counts[name] += 1
        parent = self._open[-1] if self._open else key
        copies: dict[int, _CopiedInput] = {}

        def enter(path: str, tensor: Tensor) -> Tensor:
            if id(tensor) not in copies:  # attention takes another path if its query *is* its key
                copy = self._cross(tensor, key, path, giver=parent, taker=key)
                copies[id(tensor)] = _CopiedInput(tensor, copy, autograd.version(copy))
            return copies[id(tensor)].copy

        def leave(path: str, tensor: Tensor) -> Tensor:
            if name in self._isolated:
                self._watch(tensor, name, f"its own {path}, after it has returned it")
                tensor = tensor.clone()
            return self._cross(tensor, key, path, giver=key, taker=parent)

        args = _map_bare_tensors(enter, args, "input")
        kwargs = {
            keyword: _map_bare_tensors(enter, value, f"input.{keyword}")
            for keyword, value in kwargs.items()
        }
        self._open.append(key)
        try:
            result = inner(*args, **kwargs)
        finally:
            self._open.pop()

        for tensor, copy, version in copies.values():
            if name in self._isolated and autograd.version(copy) != version:
                tensor.copy_(copy)  # the caller may rely on an ordinary in-place change
        return _map_bare_tensors(leave, result, "output")

    def _cross(self, tensor: Tensor, call: Key, path: str, giver: Key, taker: Key) -> Tensor:
        """Hand `tensor` from one call's code to another's. Its gradient goes the other way.

        `tensor` is the input or output `path` of `call`. One of `giver` and `taker` is that call,
        and the other is its parent.
        """

        call_name, _ = call
        giver_name, _ = giver
        taker_name, _ = taker

        def describe_to(holder: Key) -> str:
            return f"its {path}" if holder == call else f"{call_name}'s {path}"

        def on_gradient(gradient: Tensor | None) -> Tensor | None:
            if gradient is None:
                return None
            self._keep(Crossing("backward", call, path, maker=taker), gradient)
            if giver_name in self._isolated:
                gradient = gradient.clone()
                self._watch(gradient, giver_name, f"the gradient of {describe_to(giver)}")
            return gradient

        if not autograd.is_in_backward():  # a recomputation has no counterpart in the reference
            self._keep(Crossing("forward", call, path, maker=giver), tensor)
        if taker_name in self._isolated:
            tensor = tensor.clone()
            self._watch(tensor, taker_name, describe_to(taker), autograd.version(tensor))
        if tensor.requires_grad:
            tensor.register_hook(on_gradient)
        return tensor

    def _watch(
        self, tensor: Tensor, holder: str, description: str, version: int | None = None
    ) -> None:
        self._watched.append(_Watched(tensor, checksum(tensor), version, holder, description))

    def _keep(self, crossing: Crossing, tensor: Tensor) -> None:
        if self._store:
            self.crossings[crossing] = self._store.keep(tensor)


def _map_bare_tensors(function: Any, value: Any, path: str) -> Any:
    """Map tensors and tuples of them. A list or a cache must stay the object that it is."""
    if isinstance(value, Tensor):
        return function(path, value) if is_strided(value) else value
    if type(value) is tuple:
        return tuple(_map_bare_tensors(function, v, f"{path}[{i}]") for i, v in enumerate(value))
    return value
