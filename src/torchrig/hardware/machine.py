"""What the operating system and the GPU's driver say about this machine, with no torch."""

import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torchrig.core.errors import RigError
from torchrig.core.files import read_text
from torchrig.hardware import amd

CGROUPS = Path("/sys/fs/cgroup")
INFINIBAND = Path("/dev/infiniband")
_ASSUMED_CACHE_BYTES = 32 * 2**20  # where the system does not list the CPU's caches


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    name: str
    driver: str
    memory_mib: str


def ask(*command: str, timeout_s: float = 20) -> str | None:
    """Run a program and return its output, or None if it is missing, fails or hangs."""
    if shutil.which(command[0]) is None:
        return None
    try:
        process = subprocess.run(
            command,
            capture_output=True,
            errors="replace",
            timeout=timeout_s,
            stdin=subprocess.DEVNULL,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return process.stdout.strip() if process.returncode == 0 else None


def image_id(engine: str, image: str) -> str | None:
    """Return a container image's id, or None if the engine, such as Docker, cannot inspect it."""
    reported_id = ask(engine, "image", "inspect", "--format", "{{.Id}}", "--", image)
    return f"sha256:{reported_id.removeprefix('sha256:')}" if reported_id else None


def is_podman(engine: str) -> bool:
    """Say whether an engine is Podman, which some systems install under the name `docker`."""
    return engine == "podman" or (ask(engine, "--version") or "").lower().startswith("podman")


def is_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def cpu_name() -> str:
    name = _cpuinfo().get("model name")
    if not name and platform.system() == "Darwin":
        name = ask("sysctl", "-n", "machdep.cpu.brand_string")
    return name or platform.machine()


def cpu_flags() -> set[str]:
    info = _cpuinfo()
    flags = info.get("flags") or info.get("Features") or ""  # x86 and ARM name them differently
    return set(flags.split())


def allowed_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def physical_cores() -> int:
    """Count the allowed physical cores. Two hyperthreads share their vector units."""
    cores = set()
    for cpu in allowed_cpus():
        siblings = read_text(_cpu_folder(cpu) / "topology/thread_siblings_list")
        cores.add(siblings or f"cpu{cpu}")  # with no topology, each CPU counts as a core
    return len(cores)


def throttled_s() -> float:
    """Return how long CPU quotas have throttled this process's cgroup and its ancestors."""
    seconds_per_unit = {"throttled_usec": 1e-6, "throttled_time": 1e-9}  # cgroups v2 and v1
    total_s = 0.0
    for folder in _cgroup_folders("cpu"):
        for line in read_text(folder / "cpu.stat").splitlines():
            name, value = line.split()
            if name in seconds_per_unit:
                total_s += int(value) * seconds_per_unit[name]
    return total_s


def allowed_cores() -> int:
    """The physical cores that affinity and cgroup quotas leave to this process."""
    cores = physical_cores()
    for folder in _cgroup_folders("cpu"):
        quota, _, period = read_text(folder / "cpu.max").partition(" ")
        if not quota:  # cgroups v1
            quota = read_text(folder / "cpu.cfs_quota_us")
            period = read_text(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():  # with no limit, the quota is "max" or -1
            cores = min(cores, max(1, int(quota) // int(period)))
    return cores


def memory_bytes() -> int:
    """The machine's memory, or a cgroup's limit if that is lower."""
    usable_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for folder in _cgroup_folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):  # cgroups v2 and v1
            limit = read_text(folder / name)
            if limit.isdigit():
                usable_bytes = min(usable_bytes, int(limit))
    return usable_bytes


def cpu_cache_bytes() -> int:
    """The distinct last-level caches of the allowed CPUs, added up."""
    kib_by_cache = {}  # a cache is identified by the list of the CPUs that share it
    for cpu in allowed_cpus():
        levels = sorted((_cpu_folder(cpu) / "cache").glob("index*"))
        if not levels:
            continue
        last_level = levels[-1]
        size_kib = read_text(last_level / "size").removesuffix("K")
        if size_kib.isdigit():
            kib_by_cache[read_text(last_level / "shared_cpu_list")] = int(size_kib)
    return 1024 * sum(kib_by_cache.values()) or _ASSUMED_CACHE_BYTES


def query_gpus(fields: str, *options: str) -> list[list[str]]:
    """Ask nvidia-smi for comma-separated `fields`. Return a row for each GPU, if it answers."""
    output = ask("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits", *options)
    rows = []
    for line in (output or "").splitlines():
        rows.append([cell.strip() for cell in line.split(",")])
    return rows


def driver_fault() -> str | None:
    """Return nvidia-smi's error if the driver is installed but broken, as after an upgrade."""
    if shutil.which("nvidia-smi") is None:
        return None
    try:
        process = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=20)
    except subprocess.TimeoutExpired:
        return "it did not answer within 20 s"
    message = " ".join((process.stdout + process.stderr).split())
    return message if process.returncode and "NVML" in message else None


def selected_gpus() -> list[Gpu]:
    """The NVIDIA GPUs that CUDA_VISIBLE_DEVICES leaves, in its order."""
    rows = query_gpus("index,uuid,name,driver_version,memory.total")  # the five fields of a Gpu
    gpus = [Gpu(*row) for row in rows if len(row) == 5]
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    if selection is None or not gpus:
        return gpus

    selected = []
    for word in map(str.strip, selection.split(",")):
        if word in ("", "-1"):  # CUDA's own way to end the list
            break
        selected.append(_find_gpu(word, gpus))
    return selected


def _find_gpu(word: str, gpus: list[Gpu]) -> Gpu:
    """Return the GPU that `word` names: an index, the start of a UUID, or a MIG slice."""
    if word.startswith("MIG-"):
        name = f"MIG slice of {gpus[0].name}"
        return Gpu(index=word, uuid=word, name=name, driver=gpus[0].driver, memory_mib="")

    may_be_uuid = len(word) > len("GPU-")
    matches = [g for g in gpus if word == g.index or (may_be_uuid and g.uuid.startswith(word))]
    if len(matches) != 1:
        raise RigError(
            f"CUDA_VISIBLE_DEVICES names {word!r}, but the GPUs here are "
            f"{', '.join(gpu.index for gpu in gpus)}."
        )
    return matches[0]


def gpus_to_use() -> list[Gpu]:
    """List the GPUs that `device: auto` must use: the selected NVIDIA ones, or else AMD's."""
    return selected_gpus() or [
        Gpu(index=str(index), uuid=gpu.uuid, name=gpu.name, driver=amd.driver(), memory_mib="")
        for index, gpu in enumerate(amd.selected_gpus())
    ]


def gpus_present() -> list[list[str]]:
    """List the name and driver of every NVIDIA GPU, or else of every AMD one."""
    return query_gpus("name,driver_version") or [[gpu.name, amd.driver()] for gpu in amd.gpus()]


def first_gpu() -> list[str]:
    """Return [name, driver] of the first GPU to use, or an empty list if there is none."""
    gpus = gpus_to_use()
    return [gpus[0].name, gpus[0].driver] if gpus else []


def unused_gpu(name: str, driver: str, *, torch: str, is_rocm_build: bool) -> str:
    """Explain why torch cannot use a GPU that the machine has, and how to measure the CPU."""
    if driver.startswith(amd.DRIVER):
        why = amd.why_unusable(is_rocm_build=is_rocm_build)
    else:
        why = (
            f"its build lacks CUDA, driver {driver} is too old for it, or the container was not"
            " given the GPU."
        )
    return (
        f"This machine has the GPU {name}, but torch {torch} cannot use it: {why} To measure the"
        " CPU instead, set `device: cpu`."
    )


def infiniband_devices() -> list[Path]:
    return sorted([*INFINIBAND.glob("uverbs*"), *INFINIBAND.glob("rdma_cm")])


def _cpu_folder(cpu: int) -> Path:
    return Path(f"/sys/devices/system/cpu/cpu{cpu}")


def _cpuinfo() -> dict[str, str]:
    """Return the first processor's entry in /proc/cpuinfo."""
    first_entry = read_text(Path("/proc/cpuinfo")).split("\n\n")[0]
    info = {}
    for line in first_entry.splitlines():
        key, _, value = line.partition(":")
        info[key.strip()] = value.strip()
    return info


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, any of which may hold the limit."""
    for line in read_text(Path("/proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", maxsplit=2)
        if not controllers or controller in controllers.split(","):  # cgroups v2 lists none
            innermost = Path(group.lstrip("/"))
            for relative in (innermost, *innermost.parents):
                yield CGROUPS / controllers / relative
