"""Notices other programs' load on the machine while one rank measures."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from torchrig.core.record import BUSY
from torchrig.hardware import contention
from torchrig.hardware.gpu_watch import GpuWatchClient

Result = TypeVar("Result")
WAIT_S = {"smoke": 1.0, "quick": 5.0, "full": 15.0}  # for quiet
MOST_WAITS = 5  # in one job


class ContentionMonitor:
    def __init__(self, root_pid: int, cores: int, gpu: GpuWatchClient | None = None) -> None:
        """`root_pid` started this host's ranks, which need `cores`. `gpu` is this rank's own."""
        self._root_pid, self._cores, self._gpu = root_pid, cores, gpu
        self._since = contention.read_counters(root_pid)
        self._between: str | None = None
        self._waits_left = MOST_WAITS

    def undisturbed(
        self, measure: Callable[[], Result], gather: Callable[[Any], list[Any]], wait_s: float
    ) -> tuple[Result, str | None]:
        """Measure. If others were busy, wait for quiet and measure once more.

        Gives the result, and a warning if they still were. All ranks decide alike.
        """
        return self.retried(lambda: self._watching(measure, gather), gather, wait_s)

    def retried(
        self,
        watched: Callable[[], tuple[Result, str | None]],
        gather: Callable[[Any], list[Any]],
        wait_s: float,
    ) -> tuple[Result, str | None]:
        """`undisturbed` for a measurement that gives its own warning, the same on all ranks."""
        result, warning = watched()
        if warning and self._waits_left:
            self._waits_left -= 1
            self._wait_for_quiet(gather, wait_s)
            result, warning = watched()
            if warning:  # the load is steady, and every measurement would be taken twice
                self._waits_left = 0
        self._since, self._between = contention.read_counters(self._root_pid), None
        return result, warning

    def since_last_asked(self) -> str | None:
        """The warning for times that an experiment takes by itself, outside `ctx.measure`."""
        if time.monotonic() - self._since.wall_s >= contention.SHORTEST_S:
            now = contention.read_counters(self._root_pid)
            window = now - self._since
            causes = self._on_gpu(time.time() - window.wall_s, is_idle=False)
            if window.we_worked:
                causes += contention.disturbances(window, self._cores)
            # Asking about the GPU may take so long that the next row would ask again.
            self._since, self._between = contention.read_counters(self._root_pid), _warning(causes)
        return self._between

    def blind_spot(self) -> str | None:
        """Return a sentence that says why other programs on the GPU may have gone unnoticed."""
        why = self._gpu and self._gpu.unknown
        return f"It is not known whether other programs used the GPU: {why}." if why else None

    def _watching(
        self, measure: Callable[[], Result], gather: Callable[[Any], list[Any]]
    ) -> tuple[Result, str | None]:
        start_s, start = time.time(), contention.read_counters(self._root_pid)
        result = measure()
        window = contention.read_counters(self._root_pid) - start
        working, suspect = window.we_worked, window.others_s > contention.OTHERS * window.wall_s
        if working and suspect and window.wall_s < contention.SHORTEST_S:
            # The window is too short to judge. A steady load will still be there in a longer one.
            time.sleep(contention.SHORTEST_S - window.wall_s)
            window = contention.read_counters(self._root_pid) - start
        causes = contention.disturbances(window, self._cores) if working else []
        causes += self._on_gpu(start_s, is_idle=True)
        return result, next(filter(None, gather(_warning(causes))), None)

    def _wait_for_quiet(self, gather: Callable[[Any], list[Any]], wait_s: float) -> None:
        deadline = time.monotonic() + wait_s
        while True:
            start_s, start = time.time(), contention.read_counters(self._root_pid)
            time.sleep(contention.SHORTEST_S)
            window = contention.read_counters(self._root_pid) - start
            causes = contention.disturbances(window, self._cores)
            causes += self._on_gpu(start_s, is_idle=True)
            busy, late = zip(*gather((bool(causes), time.monotonic() >= deadline)), strict=True)
            if any(late) or not any(busy):
                return

    def _on_gpu(self, start_s: float, *, is_idle: bool) -> list[str]:
        return self._gpu.causes_since(start_s, is_idle=is_idle) if self._gpu else []


def _warning(causes: list[str]) -> str | None:
    return f"{BUSY}: {'; '.join(causes)}" if causes else None
