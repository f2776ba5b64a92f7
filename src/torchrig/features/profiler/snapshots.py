"""Keeps CUDA memory snapshots: of steps that are not timed, and when an allocation fails."""

import pickle
from collections.abc import Callable
from pathlib import Path

import torch

from torchrig.core.files import write_atomic
from torchrig.torch_internals import cuda_memory

STEPS = 4  # enough to see memory grow
_MOST_EVENTS = 200_000  # about 40 MB


def can_record() -> bool:
    """Whether CUDA has torch's own caching allocator. cudaMallocAsync has no history."""
    return torch.cuda.get_allocator_backend() == "native"


def start_history() -> None:
    cuda_memory.record_history(_MOST_EVENTS)


def save_history(file: Path) -> None:
    """Write a snapshot with its history, and stop the recording, which slows every allocation."""
    write_atomic(file, pickle.dumps(cuda_memory.snapshot()))
    cuda_memory.stop_history()


def save_when_out_of_memory(file: Callable[[], Path]) -> None:
    """Write a snapshot to `file()` whenever an allocation fails, before the error frees memory."""

    def save(device: int, asked_bytes: int, _: int, free_bytes: int) -> None:
        snapshot = cuda_memory.snapshot()
        events = snapshot["device_traces"][device]
        if not events:  # no history is being recorded
            events.append(
                {"action": "oom", "size": asked_bytes, "device_free": free_bytes, "frames": []}
            )
        write_atomic(file(), pickle.dumps(snapshot))

    cuda_memory.on_out_of_memory(save)
