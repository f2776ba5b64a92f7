"""Runs inside the script: reads how much memory it holds."""

import ctypes
import gc
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from torchrig.hardware import devices
from torchrig.torch_internals import cuda


class _MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)  # the fields of glibc's mallinfo2


_MAPPED = 4  # the index of `hblkhd`, the bytes in blocks that have a mapping of their own
_IN_USE = 7  # the index of `uordblks`, the bytes in use on the heap


def in_use_bytes(device: torch.device) -> int:
    """Return the bytes that are allocated now, or 0 if that is unknown.

    On a CPU this asks malloc, since the process's resident size would hide a leak.
    """
    if device.type != "cpu":
        backend = devices.module_of(device)
        return backend.memory_allocated(device) if hasattr(backend, "memory_allocated") else 0

    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo is None:
        return 0
    mallinfo.restype = _MallocInfo
    counts = mallinfo().counts
    return counts[_MAPPED] + counts[_IN_USE]


def forget_peak(device: torch.device) -> None:
    backend = devices.module_of(device)
    if hasattr(backend, "reset_peak_memory_stats"):
        for used in devices.in_use(device):
            backend.reset_peak_memory_stats(used)


def accelerator_peak_bytes(device: torch.device, *, with_graph_pools: bool) -> int | None:
    """Return the most that any of the process's devices has held since `forget_peak`.

    The replay of a CUDA graph allocates nothing. It works in a pool that was set aside when it was
    captured, and that the allocator counts as free. `with_graph_pools` adds those pools.
    """
    backend = devices.module_of(device)
    if not hasattr(backend, "max_memory_allocated"):
        return None

    idle_pool_bytes = Counter[int]()
    if with_graph_pools and cuda.is_cuda(device):
        idle_pool_bytes = cuda.idle_pool_bytes()
    peaks = [
        backend.max_memory_allocated(used) + idle_pool_bytes[used.index]
        for used in devices.in_use(device)
    ]
    return int(max(peaks))


def cpu_peak_bytes(profile: Any) -> int:
    """Return the most tensor memory in the last step of a profile that has just ended.

    A profile misses the freeing of older tensors, so its own total is wrong. Instead, this starts
    from what is held now, and undoes the step's allocations and frees from the last to the first.
    """
    events = profile.profiler.kineto_results.events()
    step_marks = [event for event in events if event.name().startswith("ProfilerStep")]
    last_step_ns = max(mark.start_ns() for mark in step_marks)
    changes = [
        event for event in events if event.name() == "[memory]" and event.start_ns() >= last_step_ns
    ]
    changes.sort(key=lambda event: -event.start_ns())
    undone_changes = (-event.nbytes() for event in changes)
    return max(accumulate(undone_changes, initial=_held_bytes()))


def _held_bytes() -> int:
    """Sum the tensors that Python can reach, without data mapped from a file or from NumPy."""
    tensors = [value for value in gc.get_objects() if issubclass(type(value), Tensor)]
    weights = [tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter)]
    gradients = [weight.grad for weight in weights if weight.grad is not None]

    # Mapped storage cannot be resized. Weights count even so, as when a checkpoint is mapped.
    storages = _cpu_storages(weights + gradients)
    storages += [storage for storage in _cpu_storages(tensors) if storage.resizable()]
    size_by_address = {storage.data_ptr(): storage.nbytes() for storage in storages}
    return sum(size_by_address.values())


def _cpu_storages(tensors: Sequence[Tensor]) -> list[torch.UntypedStorage]:
    storages = []
    for tensor in tensors:
        # Skip a wrapper such as a DTensor, since the shard inside it is found by itself.
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter)
        if is_plain and tensor.is_cpu and tensor.layout == torch.strided:
            storages.append(tensor.untyped_storage())
    return storages
