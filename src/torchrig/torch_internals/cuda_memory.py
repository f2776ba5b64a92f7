"""Private calls into the CUDA caching allocator: its history, and its out-of-memory observers."""

from collections.abc import Callable
from typing import Any

from torchrig.torch_internals.lookup import private

_FEATURE = "A memory snapshot"


def record_history(max_entries: int) -> None:
    """Start recording allocations and frees. Frees get no stacks, which no analysis reads."""
    record = private("torch.cuda.memory._record_memory_history", _FEATURE)
    record("all", context="alloc", max_entries=max_entries)


def stop_history() -> None:
    private("torch.cuda.memory._record_memory_history", _FEATURE)(None)


def snapshot() -> dict[str, Any]:
    return private("torch.cuda.memory._snapshot", _FEATURE)()


def on_out_of_memory(observer: Callable[[int, int, int, int], None]) -> None:
    """Call `observer(device, requested_bytes, allowed_bytes, free_bytes)` when memory runs out."""
    private("torch._C._cuda_attach_out_of_memory_observer", _FEATURE)(observer)


def once_cuda_starts(call: Callable[[], None]) -> None:
    """Run `call` when something else starts CUDA.

    Starting CUDA here would fix the visible devices before a script has chosen them.
    """
    private("torch.cuda._lazy_call", _FEATURE)(call)
