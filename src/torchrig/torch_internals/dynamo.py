"""Finds code that torch.compile has wrapped, runs it eagerly, and sees it run and recompile.

torch.compile wraps a function. On every call, that wrapper asks dynamo's `_callback_from_stance`
for the compiler to use, and runs the function eagerly if it gets None. Patching
`_callback_from_stance` therefore shows where each compiled region begins, and decides whether it
runs compiled.

Nothing here changes dynamo's state until compiled code has been found.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import nn

from torchrig.torch_internals.lookup import private, private_attribute

Backend = Callable[..., Any]

_FEATURE = "Comparing a compiled model"
_WATCHING = "Watching a script's compiled code"
_EVAL_FRAME = "torch._dynamo.eval_frame"
# These parts of torch, such as flex attention, compile themselves and cannot run uncompiled.
_ALWAYS_COMPILED = ("torch._higher_order_ops", "torch.nn.attention")


class CompiledRegions:
    """Runs the user's compiled code eagerly, and tells `on_entry` where each region begins."""

    def __init__(self, on_entry: Callable[[Backend], None] = lambda _: None) -> None:
        self._on_entry = on_entry
        self._region_frame: FrameType | None = None  # the frame of the latest region's wrapper

    @contextmanager
    def eagerly(self) -> Iterator[None]:
        """Patch dynamo within this context. It is for code that is known to be compiled."""
        private(f"{_EVAL_FRAME}._callback_from_stance", _FEATURE)  # raises if it is missing
        with (
            torch.compiler.set_stance("force_eager"),  # or `fullgraph` would raise an error
            mock.patch(f"{_EVAL_FRAME}._callback_from_stance", self._enter_region),
        ):
            yield

    @contextmanager
    def eagerly_once_found(self, on_found: Callable[[], None]) -> Iterator[None]:
        """Patch dynamo, and call `on_found`, only when compiled code is about to start.

        Looking at the modules would miss a compiled function, and one that `forward` compiles on
        its first call. So a profile hook waits for dynamo's wrapper of a compiled function, which
        holds the compiler in its variable `callback`.
        """
        with ExitStack() as stack:

            def start_patching() -> None:
                on_found()
                stack.enter_context(self.eagerly())

            def hook(frame: FrameType, event: str, _: Any) -> None:
                in_dynamo = event == "call" and frame.f_globals.get("__name__") == _EVAL_FRAME
                if in_dynamo and frame.f_locals.get("callback"):
                    sys.setprofile(None)
                    start_patching()

            if sys.getprofile() is None:
                # torch imports this for any dispatch mode, which would be slow under the hook.
                with suppress(ImportError):
                    import_module(_EVAL_FRAME)
                # The hook sees only this thread, and an accelerator's backward has its own.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
                stack.callback(sys.setprofile, None)
                sys.setprofile(hook)
            else:
                start_patching()  # there is only one profile hook, and a profiler has it
            yield

    @property
    def inside(self) -> bool:
        """Whether the caller runs within a region that would have been compiled."""
        frame = inspect.currentframe() if self._region_frame else None
        while frame and frame is not self._region_frame:
            frame = frame.f_back
        return frame is not None

    def _enter_region(self, callback: Any) -> Any:
        """Stand in for `_callback_from_stance`, which a compiled function calls as it begins."""
        wrapper_frame: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        calling_module = wrapper_frame.f_back.f_globals.get("__name__", "")
        if calling_module.startswith(_ALWAYS_COMPILED):
            return callback

        if callback and not self.inside:
            self._region_frame = wrapper_frame
            # Dynamo wraps the user's backend in several layers.
            backend = private_attribute(callback, "_torchdynamo_orig_backend", _FEATURE)
            while hasattr(backend, "_torchdynamo_orig_backend"):
                backend = backend._torchdynamo_orig_backend
            self._on_entry(backend)
        return None  # so the function runs eagerly


@dataclass(frozen=True)
class Compilation:
    """How to run compiled code in a replay, where the accuracy compare runs a call again."""

    backend: Backend
    alone: bool = False  # compile just this module, which is one part of the user's region
    draws: bool = False  # the code draws random numbers

    def callable(self, module: nn.Module) -> Callable[..., Any]:
        """Return a function that calls `module` as compiled code."""
        if not self.alone:  # the module holds the user's own compiled code
            return partial(nn.Module.__call__, module)
        dynamic = bool(getattr(self.backend, "dynamic", False))
        compiled = torch.compile(_call_alone, backend=self.backend, dynamic=dynamic)
        return lambda *args, **kwargs: compiled(module, args, kwargs)


@dataclass
class CompiledRun:
    ran: bool = False  # whether any compiled code ran; final once the context has ended


@contextmanager
def compiling(compilation: Compilation) -> Iterator[CompiledRun]:
    """Run compiled code as compiled. The yielded CompiledRun tells afterwards whether any ran.

    The user's cached code is used, unless it draws random numbers. Then it is compiled again with
    torch's own random operators, because Inductor's dropout masks cannot match the reference's.
    """
    run = CompiledRun()
    # Compiled code has run if dynamo found it in its cache, or has compiled a new graph.
    statistics = private("torch._dynamo.utils.counters", _FEATURE)["stats"]
    graphs_before = statistics["unique_graphs"]

    def after_guards(cache_hit: bool) -> bool:
        run.ran |= cache_hit
        return cache_hit

    with ExitStack() as stack:
        # Replays recompile often, and past these limits dynamo would quietly run eagerly.
        for limit in ("recompile_limit", "accumulated_recompile_limit"):
            private(f"torch._dynamo.config.{limit}", _FEATURE)  # raises if it is missing
            patch_config = private("torch._dynamo.config.patch", _FEATURE)
            stack.enter_context(patch_config(limit, 4096))

        if compilation.draws:
            backend = _TorchRandomBackend(compilation.backend)
            stack.enter_context(torch.compiler.set_stance("default", force_backend=backend))

        set_hook = private("torch._C._dynamo.eval_frame.set_guard_complete_hook", _FEATURE)
        previous_hook = set_hook(after_guards)
        stack.callback(set_hook, previous_hook)
        yield run
    run.ran |= statistics["unique_graphs"] > graphs_before


def without_compiling() -> AbstractContextManager[Any]:
    """A context in which compiled code runs eagerly. It does not import dynamo, which is slow."""
    if _EVAL_FRAME not in sys.modules:
        return nullcontext()
    return torch.compiler.set_stance("force_eager")


def before_compiled_code(listener: Callable[[tuple[Any, ...]], None]) -> None:
    """From now on, give `listener` the arguments of each compiled function as that is called."""
    callback_from_stance = private(f"{_EVAL_FRAME}._callback_from_stance", _WATCHING)

    def announce(callback: Any) -> Any:
        if callback:
            wrapper_locals = inspect.currentframe().f_back.f_locals  # type: ignore[union-attr]
            listener((wrapper_locals.get("args"), wrapper_locals.get("kwargs")))
        return callback_from_stance(callback)

    mock.patch(f"{_EVAL_FRAME}._callback_from_stance", announce).start()


def allow_recompilations(count: int) -> None:
    """Set how often one function may be compiled. torch 2.9 has no public name for that."""
    private("torch._dynamo.config", "Compiling several models").recompile_limit = count


def compiled_frames() -> int:
    """How many frames dynamo has compiled so far."""
    return private("torch._dynamo.utils.counters", _WATCHING)["frames"]["total"]


def recompilations() -> list[dict[str, Any]]:
    """List each function that was compiled again, with the guard that failed last."""
    failures_by_code = private("torch._dynamo.utils.guard_failures", _WATCHING)
    functions = []
    for code, failures in failures_by_code.items():
        if failures:
            function = {
                "function": code.co_name,
                "file": code.co_filename,
                "line": code.co_firstlineno,
                "reason": str(failures[-1]).partition("\n")[0],
            }
            functions.append(function)
    return functions


def clear_compiled_parts() -> None:
    """Drop the code that was compiled for modules alone. The user's own cached code stays."""
    private("torch._dynamo.reset_code", _FEATURE)(_call_alone.__code__)


def _call_alone(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return module(*args, **kwargs)


@dataclass(frozen=True, eq=False)
class _TorchRandomBackend:
    """Wraps a backend so that its code calls torch's own random operators."""

    backend: Backend

    def __call__(self, graph: Any, inputs: Any) -> Any:
        private("torch._inductor.config.fallback_random", _FEATURE)  # raises if it is missing
        with private("torch._inductor.config.patch", _FEATURE)(fallback_random=True):
            return self.backend(graph, inputs)

    def __eq__(self, other: object) -> bool:  # dynamo reuses code only for an equal backend
        return isinstance(other, _TorchRandomBackend) and other.backend == self.backend
