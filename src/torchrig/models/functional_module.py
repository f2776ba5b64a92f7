"""Runs a caller's module on copies of its weights, and leaves the module as it was.

A deep copy of the module would not do: a patched `forward` or a hook's closure would go on using
the original.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from torchrig.models.pytree import map_tensors
from torchrig.torch_internals import autograd, dispatch, modules

Convert = Callable[[str, Tensor], Tensor]  # takes a name and a tensor, and returns a copy
Around = Callable[..., Any]  # takes the module's own call, and then that call's arguments


class _CopyOnRead(dict[str, Any]):
    """A dict that copies each tensor on first use, so that a run copies only what it needs.

    It stands in for a module's registry, which is its own dict of parameters or of buffers.
    """

    def __init__(self, originals: Mapping[str, Any], convert: Callable[[Tensor], Tensor]) -> None:
        super().__init__(originals)
        self._convert = convert
        self.used: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        if name not in self.used:
            original = super().__getitem__(name)
            if original is not None:  # an absent bias is registered as None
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


class TensorCopies:
    """The copies of weights and buffers that a run used, by their names in the whole model."""

    def __init__(self, names: Mapping[int, str], convert: Convert, lazily: bool = True) -> None:
        self._names = names  # of the original tensors, by their ids
        self._convert = convert
        self._lazily = lazily
        self.parameters: dict[str, Tensor] = {}
        self._buffers: list[tuple[str, dict[str, Any]]] = []  # each module's name and registry
        # By the original's id, so that modules that shared a tensor share its copy.
        self._tensor_copies: dict[int, Tensor] = {}

    def buffers(self) -> dict[str, Tensor]:
        """Return the present buffers. They are looked up anew, since a run may replace them."""
        buffers = {}
        for module_name, registry in self._buffers:
            used_names = registry.used if isinstance(registry, _CopyOnRead) else registry.keys()
            for name in sorted(used_names):
                if registry.get(name) is not None:
                    buffers[f"{module_name}.{name}".lstrip(".")] = registry[name]
        return buffers

    def install(self, module_name: str, module: nn.Module) -> None:
        """Give `module` copies of its parameters, buffers and other tensor attributes."""
        attributes = vars(module)
        for name, value in attributes.items():
            if name not in modules.BOOKKEEPING and isinstance(value, Tensor | list | dict | tuple):
                attributes[name] = map_tensors(lambda _, tensor: self._copy_tensor(tensor), value)

        parameters: dict[str, Any]
        buffers: dict[str, Any]
        parameters = _CopyOnRead(modules.registry(module, "parameters"), self._copy_parameter)
        buffers = _CopyOnRead(modules.registry(module, "buffers"), self._copy_tensor)
        if not self._lazily:  # reading the items copies them all
            parameters = dict(parameters.items())
            buffers = dict(buffers.items())
        modules.set_registry(module, "parameters", parameters)
        modules.set_registry(module, "buffers", buffers)
        self._buffers.append((module_name, buffers))

    def release_buffers(self) -> None:
        """Forget the registries. They refer back to this object, so the copies would stay alive."""
        self._buffers.clear()

    def _copy_parameter(self, original: Tensor) -> Tensor:
        name = self._names[id(original)]  # tied weights share one name, and so one copy
        if name not in self.parameters:
            copy = nn.Parameter(self._copy(name, original), original.requires_grad)
            autograd.copy_gradient_hooks(original, copy)
            vars(copy).update(vars(original))  # such as Megatron's `sequence_parallel`
            self.parameters[name] = copy
        return self.parameters[name]

    def _copy_tensor(self, original: Tensor) -> Tensor:
        if isinstance(original, nn.Parameter) and id(original) in self._names:
            return self._copy_parameter(original)
        if id(original) not in self._tensor_copies:
            name = self._names.get(id(original), "")
            self._tensor_copies[id(original)] = self._copy(name, original)
        return self._tensor_copies[id(original)]

    def _copy(self, name: str, original: Tensor) -> Tensor:
        if not self._lazily:
            return self._convert(name, original.detach())
        # The run may be under a dispatch mode, and a copy to XLA made there gives wrong results.
        with dispatch.without_modes():
            return self._convert(name, original.detach())


def plain_name(name: str) -> str:
    """Remove the parts that torch.compile and checkpointing add to a module's or tensor's name."""
    return ".".join(part for part in name.split(".") if part not in modules.WRAPPER_NAMES)


class FunctionalModule:
    """Indexes a module's parts by plain name, and lets a run replace its tensors and calls.

    The root's name is "". A wrapped module shares its plain name with its wrapper, and `modules`
    holds the wrapper. `state` holds the parameters and buffers.
    """

    def __init__(self, root: nn.Module) -> None:
        self.modules: dict[str, nn.Module] = {}
        self.classes: dict[str, str] = {}  # the name of each module's class, without its wrappers
        self.has_compiled_code = False  # the accuracy compare sets this once it sees such code run
        self._module_names: dict[int, str] = {}
        for path, module in root.named_modules():
            name = plain_name(path)
            self._module_names[id(module)] = name
            self.modules.setdefault(name, module)
            self.classes[name] = type(module).__name__

        tensors = [*root.named_parameters(), *root.named_buffers()]
        self.state: dict[str, Tensor] = {plain_name(name): tensor for name, tensor in tensors}
        self._tensor_names = {id(tensor): name for name, tensor in self.state.items()}

    def aliases(self) -> dict[str, list[str]]:
        """All the names of each tensor in `state`. A tied weight has several."""
        root = self.modules[""]
        tensors = [
            *root.named_parameters(remove_duplicate=False),
            *root.named_buffers(remove_duplicate=False),
        ]
        aliases: dict[str, list[str]] = {name: [] for name in self.state}
        for name, tensor in tensors:
            aliases[self._tensor_names[id(tensor)]].append(plain_name(name))
        return aliases

    def weight_names(self) -> set[str]:
        """The names of the parameters, including every name of a tied one."""
        parameters = self.modules[""].named_parameters(remove_duplicate=False)
        return {plain_name(name) for name, _ in parameters}

    def state_within(self, name: str) -> set[str]:
        """The names of module `name`'s weights and buffers. Tied weights share one name."""
        module = self.modules[name]
        return {self._tensor_names[id(t)] for t in (*module.parameters(), *module.buffers())}

    @contextmanager
    def with_tensor_copies(
        self, name: str, convert: Convert, lazily: bool = True
    ) -> Iterator[TensorCopies]:
        """A context in which module `name` and its children use copies made by `convert`.

        Whatever a run does to their attributes is undone afterwards. With `lazily`, a tensor is
        copied only when it is first used, which torch.compile cannot trace.
        """
        saved = [(module, dict(vars(module))) for module in self.modules[name].modules()]
        copies = TensorCopies(self._tensor_names, convert, lazily)
        try:
            for module, _ in saved:
                copies.install(self._module_names[id(module)], module)
            yield copies
        finally:
            for module, attributes in saved:
                vars(module).clear()
                vars(module).update(attributes)
            copies.release_buffers()

    @contextmanager
    def intercepted(self, arounds: Mapping[str, Around]) -> Iterator[None]:
        """A context in which each named module is called through its function in `arounds`.

        The user's own hooks run inside that function. Unlike a hook, this does not turn off fused
        paths such as TransformerEncoderLayer's.
        """
        with ExitStack() as stack:
            for name, around in arounds.items():
                module = self.modules[name]
                attribute = modules.call_attribute(module)
                wrapped = partial(around, getattr(module, attribute))
                # Afterwards, restore the instance's own attribute, or uncover the class's.
                if attribute in vars(module):
                    stack.callback(vars(module).update, {attribute: vars(module)[attribute]})
                else:
                    stack.callback(vars(module).pop, attribute, None)
                vars(module)[attribute] = wrapped
            yield
