"""The job specification that the host passes to the worker, and rules that both sides use.

The host is the process that plans the jobs, and the worker is the one that runs a job. In
`Spec.hosts` and `Spec.threads`, though, a host is a machine.
"""

import os
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PRESETS = ("smoke", "quick", "full")
ENGINES = ("docker", "podman")  # container engines
PROGRESS = "torchrig> "  # begins those lines of the worker's output that the terminal shows
# The guard keeps a measured script from changing the user's files; see docs/guard.md.
GUARD_VARIABLE = "TORCHRIG_GUARD"  # names one of GUARDS, in place of the first that works
GUARDS = ("overlay", "redirect", "user-overlay", "read-only", "off")
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "GOTO_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
# An optimizer or a profiler would otherwise open a GPU, and hold memory on it, even from the CPU.
NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


@dataclass(frozen=True)
class Spec:
    """Everything that the worker needs to run one attempt at one job."""

    name: str
    file: str  # the experiment
    root: str  # the study's folder, against which relative paths are read
    out: str  # this attempt's folder
    params: dict[str, Any] = field(default_factory=dict)
    preset: str = "auto"
    device: str = "auto"
    seed: int = 0
    ranks: int = 1
    repeats: int = 1
    threads: int = 1  # for each host; 0 means all the cores that the first host allows
    # The CPUs that the job may use. A container does not inherit the host's affinity.
    cpus: list[int] = field(default_factory=list)
    timeout_s: float = 3600.0
    hosts: list[str] = field(default_factory=lambda: [socket.gethostname()])
    models: dict[str, dict[str, Any]] = field(default_factory=dict)  # `uses` and `args`, by name
    every_gpu: bool = False  # under `full`, also run on more ranks, up to all accelerators
    is_swept: bool = False  # it is one point of a sweep
    # The name and driver of a GPU that the host sees. `device: auto` must then find that GPU.
    expected_gpu: list[str] = field(default_factory=list)
    peak_tflops: dict[str, float] = field(default_factory=dict)  # the config's, by dtype
    # The checkouts of the git commits that the job's commands name.
    checkouts: dict[str, dict[str, Any]] = field(default_factory=dict)
    secrets_file: str = ""  # holds the values of the config's secrets, and is not among the results

    @property
    def scratch(self) -> Path:
        """The folder in which the host, the worker and the ranks exchange files."""
        return Path(self.out) / ".work"

    @property
    def lock(self) -> Path:
        """The file that the host keeps locked for as long as it waits for the job."""
        return self.scratch / "host.lock"


def placements(kind: str, available: int, ranks: int) -> list[tuple[str, int]]:
    """Return (device type, ranks) for each part of a job, given the `available` devices.

    Two ranks never share an accelerator. If there are too few, one part runs on a single
    accelerator, and another runs all the ranks on the CPU.
    """
    if kind == "cpu" or available >= ranks:
        return [(kind, ranks)]
    return [(kind, 1), ("cpu", ranks)]


def rank_counts(world_size: int) -> list[int]:
    """The points of a scaling curve beyond one rank: the powers of two, and `world_size`."""
    counts = {2**power for power in range(1, world_size.bit_length())}
    if world_size != 1:
        counts.add(world_size)
    return sorted(counts)


def further_counts(device: str, preset: str, available: int, ranks: int) -> list[int]:
    """List the rank counts above `ranks` that an EVERY_GPU job also runs at."""
    if device == "cpu" or preset != "full":
        return []
    return [count for count in rank_counts(available) if count > ranks]


def preset_for(device: str, preset: str, *, stands_in: bool = False) -> str:
    """Resolve the preset for a device.

    `stands_in` marks CPU ranks that replace missing accelerators. They get `quick` at most, since
    `full` would take hours.
    """
    if stands_in and preset == "full":
        return "quick"
    if preset != "auto":
        return preset
    on_cpu = device == "cpu" or (device == "xla" and os.environ.get("PJRT_DEVICE", "CPU") == "CPU")
    return "quick" if on_cpu else "full"
