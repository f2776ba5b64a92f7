"""The memory that a running script holds."""

import ctypes
import gc
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from torchrig.hardware import devices


class _MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)  # the fields of glibc's mallinfo2


_MAPPED, _IN_USE = 4, 7


def in_use_bytes(device: torch.device) -> int:
    """What is allocated now, or 0 where that is unknown. The resident size would hide a leak."""
    if device.type != "cpu":
        return getattr(devices.module_of(device), "memory_allocated", lambda _: 0)(device)
    if (read := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        return 0
    read.restype = _MallocInfo
    counts = read().counts
    return counts[_MAPPED] + counts[_IN_USE]


def accelerator_peak_bytes(device: torch.device) -> int | None:
    return getattr(devices.module_of(device), "max_memory_allocated", lambda _: None)(device)


def cpu_peak_bytes(profile: Any) -> int:
    """The most tensor memory in the last step of a profile that has just ended.

    It goes back from what is held now, since a profile misses the freeing of older tensors.
    """
    events = profile.profiler.kineto_results.events()
    start = max(e.start_ns() for e in events if e.name().startswith("ProfilerStep"))
    changes = [e for e in events if e.name() == "[memory]" and e.start_ns() >= start]
    changes.sort(key=lambda event: -event.start_ns())
    return max(accumulate((-event.nbytes() for event in changes), initial=_held_bytes()))


def _held_bytes() -> int:
    """The tensors that Python can reach, without data that is mapped from a file or from NumPy."""
    tensors = [each for each in gc.get_objects() if issubclass(type(each), Tensor)]
    weights = [tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter)]
    trained = [*weights, *(weight.grad for weight in weights if weight.grad is not None)]
    sizes: dict[int, int] = {}
    for group, is_any_counted in ((trained, True), (tensors, False)):
        for tensor in group:
            is_plain = type(tensor) in (Tensor, torch.nn.Parameter)  # a DTensor's shard is plain
            if is_plain and tensor.is_cpu and tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                if is_any_counted or storage.resizable():
                    sizes[storage.data_ptr()] = storage.nbytes()
    return sum(sizes.values())
