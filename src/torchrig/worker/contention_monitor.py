"""Notices other programs' load on the machine while a rank measures, and measures again."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from torchrig.core.record import BUSY
from torchrig.hardware import contention
from torchrig.hardware.gpu_watch import GpuWatchClient

Result = TypeVar("Result")
Gather = Callable[[Any], list[Any]]  # as `ctx.gather`, so that all ranks decide alike

WAIT_S = {"smoke": 1.0, "quick": 5.0, "full": 15.0}  # how long to wait for quiet, by preset


class ContentionMonitor:
    """Judges whether other programs disturbed one rank's measurements.

    A *cause* is one sign of their load, in words. A warning joins the causes, and is None if there
    are none.
    """

    def __init__(self, root_pid: int, cores: int, gpu: GpuWatchClient | None = None) -> None:
        """`root_pid` started this host's ranks, which together need `cores`.

        `gpu` watches this rank's own GPU.
        """
        self._root_pid = root_pid
        self._cores = cores
        self._gpu = gpu
        self._is_load_steady = False  # a wait did not help, and no measurement was quiet since
        # The last answer is the latest warning, or None for a quiet machine. The next window that
        # `since_last_asked` judges begins at that answer.
        self._counters_when_asked = contention.read_counters(root_pid)
        self._last_answer: str | None = None
        self._has_answered = False

    def undisturbed(
        self, measure: Callable[[], Result], gather: Gather, wait_s: float
    ) -> tuple[Result, str | None]:
        """Measure. If other programs were busy, wait for quiet and measure once more.

        Returns the result, and a warning if they were still busy.
        """
        return self.retried(lambda: self._measure_and_watch(measure, gather), gather, wait_s)

    def retried(
        self, measure: Callable[[], tuple[Result, str | None]], gather: Gather, wait_s: float
    ) -> tuple[Result, str | None]:
        """Like `undisturbed`, but `measure` itself returns the warning with its result.

        That warning must be the same on all ranks.
        """
        result, warning = measure()
        # Under a steady load, every measurement would be taken twice for nothing.
        if warning and not self._is_load_steady:
            self._wait_for_quiet(gather, wait_s)
            result, warning = measure()
        self._is_load_steady = warning is not None
        self._remember(warning)
        return result, warning

    def since_last_asked(self) -> str | None:
        """Return the warning for times that an experiment takes itself, outside `ctx.measure`.

        If too little time has passed to judge, the last answer stands, where there is one.
        """
        elapsed_s = time.monotonic() - self._counters_when_asked.wall_s
        if self._has_answered and elapsed_s < contention.SHORTEST_S:
            return self._last_answer

        start_s = time.time() - elapsed_s
        causes = self._cpu_causes(self._counters_when_asked)
        causes += self._gpu_causes(start_s, is_idle=False)
        self._remember(_word_warning(causes))
        return self._last_answer

    def blind_spot(self) -> str | None:
        """Return a sentence that says why other programs on the GPU may have gone unnoticed."""
        if self._gpu is None or not self._gpu.unknown:
            return None
        return f"It is not known whether other programs used the GPU: {self._gpu.unknown}."

    def _measure_and_watch(
        self, measure: Callable[[], Result], gather: Gather
    ) -> tuple[Result, str | None]:
        """Return the result, and the warning of the first rank that was disturbed."""
        start_s = time.time()
        start_counters = contention.read_counters(self._root_pid)
        result = measure()
        causes = self._cpu_causes(start_counters)
        causes += self._gpu_causes(start_s, is_idle=True)

        warnings = [warning for warning in gather(_word_warning(causes)) if warning]
        return result, warnings[0] if warnings else None

    def _remember(self, answer: str | None) -> None:
        """Keep the answer, and start the next window now."""
        self._counters_when_asked = contention.read_counters(self._root_pid)
        self._last_answer = answer
        self._has_answered = True

    def _cpu_causes(self, start_counters: contention.Counters) -> list[str]:
        """List what has taken CPU time from us since `start_counters` were read."""
        window = contention.read_counters(self._root_pid) - start_counters
        if not window.we_were_awake:  # a busy CPU does not matter to a sleeping process
            return []
        others_were_busy = window.others_s > contention.OTHERS * window.wall_s
        if others_were_busy and window.wall_s < contention.SHORTEST_S:
            # The window is too short to judge. A steady load will show in a longer one too.
            time.sleep(contention.SHORTEST_S - window.wall_s)
            window = contention.read_counters(self._root_pid) - start_counters
        return contention.disturbances(window, self._cores)

    def _wait_for_quiet(self, gather: Gather, wait_s: float) -> None:
        """Wait until no rank sees other programs' load, or for about `wait_s`."""
        deadline = time.monotonic() + wait_s
        while True:
            start_s = time.time()
            start_counters = contention.read_counters(self._root_pid)
            time.sleep(contention.SHORTEST_S)
            window = contention.read_counters(self._root_pid) - start_counters
            causes = contention.disturbances(window, self._cores)
            causes += self._gpu_causes(start_s, is_idle=True)

            answers = gather((bool(causes), time.monotonic() >= deadline))
            is_busy, is_out_of_time = zip(*answers, strict=True)
            if any(is_out_of_time) or not any(is_busy):
                return

    def _gpu_causes(self, start_s: float, *, is_idle: bool) -> list[str]:
        """List others' use of the GPU. `is_idle` promises that this rank has no work on it now."""
        return self._gpu.causes_since(start_s, is_idle=is_idle) if self._gpu else []


def _word_warning(causes: list[str]) -> str | None:
    return f"{BUSY}: {'; '.join(causes)}" if causes else None
