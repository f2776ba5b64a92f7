"""What is particular to CUDA, behind one interface.

Events, streams and the allocator's statistics have the same names in every backend, and are reached
through `hardware.devices`. Everything else that torchrig asks of CUDA goes through `backend()` or a
function here, and nothing else in the worker compares a device with "cuda". So the tests can point
DEVICE_TYPE at a simulated GPU, and run the same lines as a real one does.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from torchrig.torch_internals.lookup import private

DEVICE_TYPE = "cuda"  # which a ROCm build of torch calls its GPUs too
_SNAPSHOTS = "A memory snapshot"
_DEFAULT_POOL = (0, 0)  # the id of the allocator's ordinary pool


def is_cuda(device: torch.device | str) -> bool:
    """Whether a device, or a device type, is a CUDA GPU."""
    return (device if isinstance(device, str) else device.type) == DEVICE_TYPE


def backend() -> Any:
    """Return `torch.cuda`."""
    return getattr(torch, DEVICE_TYPE)


def once_started(call: Callable[[], None]) -> None:
    """Run `call` when something else starts CUDA.

    Starting CUDA here would fix the visible devices before a script has chosen them.
    """
    private(f"torch.{DEVICE_TYPE}._lazy_call", _SNAPSHOTS)(call)


def has_own_allocator() -> bool:
    """Whether torch's own allocator is in use. cudaMallocAsync has no snapshots and no history."""
    return bool(backend().get_allocator_backend() == "native")


def idle_pool_bytes() -> Counter[int]:
    """Return the bytes in CUDA graphs' private pools that no tensor holds, by device index."""
    idle = Counter[int]()
    for segment in backend().memory_snapshot() if has_own_allocator() else ():
        if tuple(segment["segment_pool_id"]) != _DEFAULT_POOL:
            idle[segment["device"]] += segment["total_size"] - segment["allocated_size"]
    return idle


def record_history(max_entries: int) -> None:
    """Start recording allocations and frees. Frees get no stacks, which no analysis reads.

    The stacks are Python's alone. torch names C++ frames by running `addr2line`, which may be
    missing, and which takes minutes on torch's libraries.
    """
    record = private(f"torch.{DEVICE_TYPE}.memory._record_memory_history", _SNAPSHOTS)
    record("all", context="alloc", stacks="python", max_entries=max_entries)


def stop_history() -> None:
    private(f"torch.{DEVICE_TYPE}.memory._record_memory_history", _SNAPSHOTS)(None)


def snapshot() -> dict[str, Any]:
    return private(f"torch.{DEVICE_TYPE}.memory._snapshot", _SNAPSHOTS)()


def on_out_of_memory(observer: Callable[[int, int, int, int], None]) -> None:
    """Call `observer(device, requested_bytes, allowed_bytes, free_bytes)` when memory runs out."""
    private(f"torch._C._{DEVICE_TYPE}_attach_out_of_memory_observer", _SNAPSHOTS)(observer)
