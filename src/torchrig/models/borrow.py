"""Runs a caller's module on stand-in weights, and gives it back as it was.

A deep copy would not do: a patched `forward` or a hook's closure goes on using the original.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from torchrig.models.nested import map_tensors

Convert = Callable[[str, Tensor], Tensor]  # (name, original) to a copy that may be changed
Around = Callable[..., Any]  # (the module's own call, *args, **kwargs)
_BOOKKEEPING = frozenset(vars(nn.Module())) | {"_flat_weights", "_flat_weight_refs"}


class _Lazy(dict[str, Any]):
    """Converts on first use, so that replaying a parent does not copy its children's weights."""

    def __init__(self, originals: Mapping[str, Any], convert: Callable[[Tensor], Tensor]) -> None:
        super().__init__(originals)
        self._convert, self.used = convert, set[str]()

    def __getitem__(self, name: str) -> Any:
        if name not in self.used and (original := super().__getitem__(name)) is not None:
            self[name] = self._convert(original)
        return super().__getitem__(name)

    def __setitem__(self, name: str, value: Any) -> None:
        self.used.add(name)
        super().__setitem__(name, value)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        return ((name, self[name]) for name in list(self))

    def values(self) -> Any:
        return (self[name] for name in list(self))


class Borrowed:
    """The stand-ins that a run used, by their names in the whole model."""

    def __init__(self, names: Mapping[int, str], convert: Convert) -> None:
        self._names, self._convert = names, convert
        self.parameters: dict[str, Tensor] = {}
        self._buffers: list[tuple[str, _Lazy]] = []

    def buffers(self) -> dict[str, Tensor]:
        return {
            f"{prefix}.{name}".lstrip("."): lazy[name]
            for prefix, lazy in self._buffers
            for name in sorted(lazy.used)
            if name in lazy and lazy[name] is not None
        }

    def _install(self, prefix: str, module: nn.Module) -> None:
        state = vars(module)
        for name, value in state.items():
            if name not in _BOOKKEEPING and isinstance(value, Tensor | list | dict | tuple):
                state[name] = map_tensors(lambda _, t: self._other(t), value)
        state["_parameters"] = _Lazy(module._parameters, self._parameter)
        state["_buffers"] = _Lazy(module._buffers, self._other)
        self._buffers.append((prefix, state["_buffers"]))

    def _parameter(self, original: Tensor) -> Tensor:
        name = self._names[id(original)]  # tied weights share one name, and so one stand-in
        if name not in self.parameters:
            own = nn.Parameter(self._convert(name, original.detach()), original.requires_grad)
            for hook in (original._backward_hooks or {}).values():
                own.register_hook(hook)
            self.parameters[name] = own
        return self.parameters[name]

    def _other(self, original: Tensor) -> Tensor:
        if isinstance(original, nn.Parameter) and id(original) in self._names:
            return self._parameter(original)
        return self._convert(self._names.get(id(original), ""), original.detach())


class Model:
    def __init__(self, root: nn.Module) -> None:
        self.modules = dict(root.named_modules())
        self.state: dict[str, Tensor] = dict([*root.named_parameters(), *root.named_buffers()])
        self._tensor_names = {id(tensor): name for name, tensor in self.state.items()}
        self._module_names = {id(module): name for name, module in self.modules.items()}

    @contextmanager
    def borrowed(self, name: str, convert: Convert) -> Iterator[Borrowed]:
        """Module `name` and all inside it. Whatever a run does to their attributes is undone."""
        saved = [(module, dict(vars(module))) for module in self.modules[name].modules()]
        found = Borrowed(self._tensor_names, convert)
        try:
            for module, _ in saved:
                found._install(self._module_names[id(module)], module)
            yield found
        finally:
            for module, state in saved:
                vars(module).clear()
                vars(module).update(state)
            found._buffers.clear()  # they refer back to it, and that cycle would hold the weights

    @contextmanager
    def intercepted(self, arounds: Mapping[str, Around]) -> Iterator[None]:
        """Wrap whole calls, with the user's own hooks inside.

        Unlike a hook, this does not turn off fused paths such as TransformerEncoderLayer's.
        """
        modules = [self.modules[name] for name in arounds]
        try:
            for module, around in zip(modules, arounds.values(), strict=True):
                vars(module)["_call_impl"] = partial(around, module._call_impl)
            yield
        finally:
            for module in modules:
                vars(module).pop("_call_impl", None)
