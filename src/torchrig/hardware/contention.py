"""Detects other programs that compete for the CPU, from Linux's counters.

The counters are read before and after a measurement. The time that our CPUs were busy, less the
time that our own processes ran, is what other programs took. A hypervisor or a cgroup's quota can
also take time, and Linux counts both.
"""

import os
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from torchrig.core.files import read_text
from torchrig.hardware import machine

# How many of our cores other programs may take. Daemons and our own supervisors take far less.
OTHERS = 0.25
_OTHERS_IF_WAITING = 0.1  # the lower limit that applies once our threads wait for a core
_WAITING_CORES = 0.25  # our threads count as waiting once this many are ready to run and cannot
_LOST_SHARE = 0.1  # the share of our time that the hypervisor or a cgroup's quota may take
_AWAKE_CORES = 0.1  # if we ask for less, we are asleep, and a busy CPU does not matter
TICK_ERROR_S = 0.05  # CPU times are counted in ticks of 10 ms
SHORTEST_S = 0.3  # the shortest window in which those ticks can be trusted
_PROC = Path("/proc")


@dataclass(frozen=True)
class Counters:
    """Seconds, each summed over the CPUs that we may use or over our processes."""

    wall_s: float
    worked_s: float  # the CPUs ran any program
    ours_s: float  # they ran our processes
    waited_s: float  # our threads waited for a core
    stolen_s: float  # the hypervisor took the CPUs
    throttled_s: float  # a cgroup's quota held us back

    def __sub__(self, earlier: "Counters") -> "Counters":
        return Counters(**{name: now - getattr(earlier, name) for name, now in vars(self).items()})

    @property
    def others_s(self) -> float:
        return self.worked_s - self.ours_s

    @property
    def we_were_awake(self) -> bool:
        """Whether we ran or wanted to. On a crowded machine we get little time, and mostly wait."""
        waited_s = max(0.0, self.waited_s)  # a thread that ends takes its count with it
        return self.ours_s + waited_s + self.throttled_s >= _AWAKE_CORES * self.wall_s


def read_counters(root_pid: int) -> Counters:
    """Read the counters for `root_pid` and its descendants. Without /proc, no CPU seems busy."""
    tick_s = 1 / os.sysconf("SC_CLK_TCK")
    wall_s = time.monotonic()

    allowed = {f"cpu{cpu}" for cpu in machine.allowed_cpus()}
    worked_s = 0.0
    stolen_s = 0.0
    for line in read_text(_PROC / "stat").splitlines():
        name, *ticks = line.split()
        if name in allowed and any(map(int, ticks)):
            # Work is what remains of the wall time, since Linux counts idle time exactly and user
            # time only by sampling. Interrupts are not work: they belong to no process, and our
            # own loopback traffic makes many. The first three fields are user, nice and system.
            idle, iowait, interrupts, soft_interrupts, stolen = map(int, ticks[3:8])
            worked_s += wall_s - (idle + iowait + interrupts + soft_interrupts + stolen) * tick_s
            stolen_s += stolen * tick_s

    our_ticks = processes_under(root_pid)
    return Counters(
        wall_s=wall_s,
        worked_s=worked_s,
        ours_s=sum(our_ticks.values()) * tick_s,
        waited_s=_run_queue_s(our_ticks.keys()),
        stolen_s=stolen_s,
        throttled_s=machine.throttled_s(),
    )


def _run_queue_s(pids: Iterable[int]) -> float:
    """Add up how long the threads of these processes have waited for a core."""
    waited_ns = 0
    for pid in pids:
        for file in _PROC.glob(f"{pid}/task/*/schedstat"):
            fields = read_text(file).split()
            if fields:  # the thread may have ended meanwhile
                waited_ns += int(fields[1])  # the fields are time run, time waited and time slices
    return waited_ns / 1e9


def processes_under(*root_pids: int) -> dict[int, int]:
    """Map `root_pids` and their descendants to their CPU ticks, with those of reaped children."""
    children = defaultdict(list)
    ticks = {}
    for file in _PROC.glob("[0-9]*/stat"):
        # The fields follow the program's name, which is in parentheses and may hold spaces.
        fields = read_text(file).rpartition(")")[2].split()
        if fields:
            pid = int(file.parent.name)
            parent_pid = int(fields[1])
            children[parent_pid].append(pid)
            ticks[pid] = sum(map(int, fields[11:15]))  # utime, stime, cutime and cstime

    family = list(root_pids)
    for pid in family:  # the list grows during the loop, so this reaches every descendant
        family += children[pid]
    return {pid: ticks[pid] for pid in family if pid in ticks}


def processes_naming(path: Path) -> list[int]:
    """List the processes whose command line holds `path`, including those in containers."""
    files = _PROC.glob("[0-9]*/cmdline")
    return [int(file.parent.name) for file in files if str(path) in read_text(file)]


def disturbances(window: Counters, cores: int) -> list[str]:
    """List the reasons to distrust timings from `window`. `cores` is how many the job needs."""
    wall_s = window.wall_s
    reasons = []

    others_cores = (window.others_s - TICK_ERROR_S) / wall_s
    spare_cores = max(0, machine.physical_cores() - cores)
    # Our own threads queue too when no core is spare, so waiting then proves nothing.
    are_waiting = spare_cores > 0 and window.waited_s / wall_s > _WAITING_CORES
    others_exceed_spare = others_cores > spare_cores + OTHERS
    others_make_us_wait = are_waiting and others_cores > _OTHERS_IF_WAITING
    if others_exceed_spare or others_make_us_wait:
        reasons.append(f"other programs took {window.others_s / wall_s:.1f} of our cores")

    stolen_share = (window.stolen_s - TICK_ERROR_S) / max(window.worked_s, wall_s)
    if stolen_share > _LOST_SHARE:
        reasons.append(f"the hypervisor took {stolen_share:.0%} of our CPU time")

    if window.throttled_s > _LOST_SHARE * wall_s:
        reasons.append(f"a CPU quota held us back for {window.throttled_s:.2g} s of {wall_s:.2g} s")
    return reasons
