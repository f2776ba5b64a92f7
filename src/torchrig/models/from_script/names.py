"""Runs inside the script: finds the names that it has for its modules and weights."""

import inspect
import re
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from torch import Tensor, nn

from torchrig.torch_internals import modules

_MOST_ITEMS = 256  # a longer list or dict holds data, and is not searched


def is_wrapper(module: nn.Module) -> bool:
    """Whether the module is DDP's, DataParallel's or torch.compile's wrapper of another."""
    wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    return isinstance(module, wrappers) or modules.uncompiled(module) is not None


def names_in_script() -> dict[int, str]:
    """Return a name, such as `netG` or `agent.critic`, for the id of each module and weight.

    They come from the variables of the functions that are running. A module that is a part of
    another is named through the largest such module.
    """
    variables = list(_variables())
    roots = [(name, _unwrap(value)) for name, value in variables if isinstance(value, nn.Module)]
    roots.sort(key=_count_modules, reverse=True)

    names: dict[int, str] = {}
    for root_name, root in roots:
        for name, part in (
            *root.named_modules(prefix=root_name),
            *root.named_parameters(root_name),
        ):
            names.setdefault(id(part), name)
    for name, value in variables:
        if isinstance(value, Tensor):
            names.setdefault(id(value), name)
    return names


def _count_modules(named_root: tuple[str, nn.Module]) -> int:
    _, root = named_root
    return len(list(root.modules()))


def _variables() -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each variable of the running functions, the outermost first.

    Then yield what those variables hold: the attributes of `self`, and the items of containers.
    """
    frames: list[FrameType] = []
    frame = inspect.currentframe()
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith(("torchrig.", "torch.")):
            frames.insert(0, frame)
        frame = frame.f_back

    variables = []
    for frame in frames:
        variables += [*frame.f_locals.items(), *frame.f_globals.items()]
    for name, value in variables:
        yield (type(value).__name__ if name == "self" else name), value

    for name, value in variables:
        if name == "self" and not isinstance(value, nn.Module):  # such as a trainer
            yield from getattr(value, "__dict__", {}).items()
        elif type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            for key, item in list(items):
                yield re.sub(r"\W", "_", f"{name}_{key}"), item


def _unwrap(module: Any) -> nn.Module:
    while is_wrapper(module):
        compiled = modules.uncompiled(module)
        module = module.module if compiled is None else compiled
    return module
