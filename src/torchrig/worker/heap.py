"""Keeps page faults, which come and go with the heap's layout, out of a CPU's timings."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torchrig.hardware import machine

_PIECE_BYTES = 2**24  # small enough to come from the heap
# Options of glibc's mallopt.
_M_TRIM_THRESHOLD = -1  # free memory beyond this, at the top of the heap, goes back to the system
_M_MMAP_THRESHOLD = -3  # a block of this size or more is mapped by itself, outside the heap


def keep_freed_memory() -> bool:
    """Make glibc keep freed memory for reuse, as torch does on a GPU. Return whether that worked.

    By default glibc returns the top of the heap to the system. A step then takes none or tens of
    thousands of page faults, depending on which other variants share the heap with it.
    """
    # Left alone, glibc raises its mmap threshold up to 32 MiB. Setting any option stops that, so
    # it is set to 32 MiB here. A trim threshold of -1 means never to trim.
    return _set_thresholds(mmap_bytes=32 * 2**20, trim_bytes=-1)


@contextmanager
def returning_large_blocks() -> Iterator[None]:
    """Give freed blocks back to the system, for a model that nearly fills the memory.

    The gaps in a heap that keeps its memory can double its size.
    """
    _set_thresholds(mmap_bytes=2**20, trim_bytes=2**20)
    try:
        yield
    finally:
        keep_freed_memory()


def _set_thresholds(*, mmap_bytes: int, trim_bytes: int) -> bool:
    """Say whether both were set. They are not without glibc, or if the user has set the trim."""
    if "MALLOC_TRIM_THRESHOLD_" in os.environ or platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    return bool(mallopt(_M_MMAP_THRESHOLD, mmap_bytes) and mallopt(_M_TRIM_THRESHOLD, trim_bytes))


def warm(size_bytes: int) -> None:
    """Touch and free this many bytes, so that the heap can later grow without page faults.

    At most 5% of the machine's memory is touched.
    """
    pieces = min(size_bytes, machine.memory_bytes() // 20) // _PIECE_BYTES
    touched = [torch.ones(_PIECE_BYTES, dtype=torch.uint8, device="cpu") for _ in range(pieces)]
    del touched
