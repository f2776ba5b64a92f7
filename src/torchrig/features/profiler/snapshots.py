"""Keeps CUDA memory snapshots: of steps that are not timed, and when an allocation fails.

A snapshot is an extra, so nothing here may fail or stall a job. An error is printed to the log.
"""

import pickle
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torchrig.core.files import write_atomic
from torchrig.torch_internals import cuda

STEPS = 4  # enough to see memory grow
_MOST_EVENTS = 200_000  # about 40 MB
# cuDNN's benchmark and a search for the batch size let many allocations fail, and carry on. So all
# snapshots of failures together may take only this many seconds, plus this share of the time that
# has passed. Beyond that, a failure gets no snapshot.
_ALLOWED_S = 2.0
_ALLOWED_SHARE = 0.1


def can_record() -> bool:
    """Whether CUDA has started, with an allocator that keeps a history."""
    return cuda.backend().is_initialized() and cuda.has_own_allocator()


def start_history() -> None:
    with _logging_errors():
        if cuda.has_own_allocator():
            cuda.record_history(_MOST_EVENTS)


def save(file: Path) -> None:
    """Write a snapshot, with the history so far."""
    with _logging_errors():
        write_atomic(file, pickle.dumps(cuda.snapshot()))


def stop_history() -> None:
    """The recording slows every allocation, so it must end before anything is timed."""
    with _logging_errors():
        cuda.stop_history()


def save_when_out_of_memory(file: Callable[[], Path]) -> None:
    """Write a snapshot to `file()` whenever an allocation fails, before the error frees memory."""
    began_s = time.monotonic()
    spent_s = 0.0

    def save_failure(device: int, asked_bytes: int, _: int, free_bytes: int) -> None:
        nonlocal spent_s
        now_s = time.monotonic()
        if spent_s < _ALLOWED_S + _ALLOWED_SHARE * (now_s - began_s):
            with _logging_errors():
                _write_failure(file(), device, asked_bytes, free_bytes)
            spent_s += time.monotonic() - now_s

    with _logging_errors():
        if cuda.has_own_allocator():
            cuda.on_out_of_memory(save_failure)


def _write_failure(file: Path, device: int, asked_bytes: int, free_bytes: int) -> None:
    snapshot = cuda.snapshot()
    events = snapshot["device_traces"][device]
    if not events:  # no history is being recorded
        failure = {"action": "oom", "size": asked_bytes, "device_free": free_bytes, "frames": []}
        events.append(failure)
    write_atomic(file, pickle.dumps(snapshot))


@contextmanager
def _logging_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # torch's C++ raises many kinds, and a disk may be full
        print(f"torchrig: no memory snapshot: {type(error).__name__}: {error}", file=sys.stderr)
