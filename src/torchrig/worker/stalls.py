"""Tells other ranks when this one is blocked, and so may be waiting for them."""

import linecache
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

import torch

BEAT_S = 0.025
IDLE_SHARE = 0.1  # of one core; a rank that waits in gloo uses far less
# A rank that is idle outside torch may only be sleeping, or reading from a slow disk.
PATIENCE_S = 60.0
_TORCH = Path(torch.__file__).parent


class StallWatch:
    """Calls `publish` with the number of beats for which the calling thread has been blocked."""

    def __init__(self, publish: Callable[[int], None], *, spins: bool) -> None:
        """`spins` is true on an accelerator, which the host waits for in a busy loop."""
        self._publish, self._spins = publish, spins
        self._watched = threading.get_ident()
        self._watching = threading.Event()
        self._watching.set()
        threading.Thread(target=self._watch, name="torchrig-stalls", daemon=True).start()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps this thread out of a timing."""
        self._watching.clear()
        try:
            yield
        finally:
            self._watching.set()

    def _watch(self) -> None:
        beats, quiet_s, instruction = 0, 0.0, None
        while self._watching.wait():
            cpu_s = time.process_time()
            time.sleep(BEAT_S)
            idle = time.process_time() - cpu_s < IDLE_SHARE * BEAT_S
            before = instruction
            instruction, in_torch, in_distributed = _position(sys._current_frames()[self._watched])
            frozen = instruction == before
            spinning = frozen and self._spins
            quiet_s = quiet_s + BEAT_S if idle or spinning else 0.0
            blocked = (frozen and idle and in_torch) or (spinning and in_distributed)
            if blocked or quiet_s > PATIENCE_S:
                beats += 1
                self._publish(beats)
            elif beats:
                beats = 0
                self._publish(beats)


def _position(frame: FrameType) -> tuple[tuple[int, int], bool, bool]:
    """The instruction, and whether it is torch's and torch.distributed's."""
    file = frame.f_code.co_filename
    # A collective's `work.wait()` is C++, so the frame on top is then the caller's own.
    on_work = ".wait(" in linecache.getline(file, frame.f_lineno or 0)
    in_torch = on_work or Path(file).is_relative_to(_TORCH)
    in_distributed = on_work or Path(file).is_relative_to(_TORCH / "distributed")
    return (id(frame.f_code), frame.f_lasti), in_torch, in_distributed
