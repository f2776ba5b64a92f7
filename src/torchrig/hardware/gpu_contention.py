"""Detects other programs that use our NVIDIA GPUs, from nvidia-smi.

A process that only holds a CUDA context, as a desktop or an idle notebook does, is no disturbance.
So the driver is asked what share of the GPU's time each process used. Where it has no such figures,
the whole GPU's utilization is read instead, at a moment when our own rank is idle.
"""

import re
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from torchrig.hardware import machine

BUSY_PERCENT = 10  # of a GPU's time; a desktop that only redraws takes less
DRAIN_S = 1.5  # utilization covers up to the last second, and so includes our own work at first
_MPS_SERVER = "nvidia-cuda-mps"  # it is charged with the work of all its clients, ours included
# How a warning names a process. An archive leaves the name out.
NAMED_PROCESS = re.compile(r"the process [A-Za-z0-9_.:+-]+ \(pid \d+\)")


@dataclass
class GpuReading:
    """What other programs were doing on one GPU."""

    # The text of each warning, by the id of the process at work, or by "" if that is unknown.
    causes: dict[str, str] = field(default_factory=dict)
    unknown: str | None = None  # why it is not known whether others used the GPU


@dataclass(frozen=True)
class GpuProcess:
    name: str  # empty if the driver cannot look the process up, as from another container
    percent: int | None = None  # of the GPU's time, where the driver has that figure


Processes = dict[str, GpuProcess]  # by process id


def read_gpus(
    uuids: Collection[str], ours: Collection[int], idle: Collection[str], *, graphics: bool = False
) -> dict[str, GpuReading]:
    """Read each GPU. `ours` are our process ids, and `idle` the GPUs on which we run nothing now.

    The figures for each process take up to a second, so they are read only if another process
    holds a compute context, or if `graphics` asks for programs that only draw.
    """
    contexts = _compute_contexts()
    if contexts is None:
        reason = "nvidia-smi does not list its processes"
        return {uuid: GpuReading(unknown=reason) for uuid in uuids}

    our_pids = {str(pid) for pid in ours}
    maybe_shared = [uuid for uuid in uuids if graphics or contexts[uuid].keys() - our_pids]
    use_by_gpu = _use_by_process(maybe_shared) if maybe_shared else {}

    readings = {}
    # The idle GPUs whose processes' figures prove nothing, each with its foreign processes.
    undecided: dict[str, Processes] = {}
    for uuid in uuids:
        processes = contexts[uuid] | use_by_gpu.get(uuid, {})
        foreign = _foreign_processes(processes, our_pids)
        causes = _blame_busiest(foreign)
        readings[uuid] = GpuReading(causes)
        if uuid in idle and not causes and not _is_conclusive(processes, foreign, our_pids):
            undecided[uuid] = foreign

    for uuid, percent in _utilization_while_idle(list(undecided)).items():
        readings[uuid] = _judge_utilization(percent, undecided[uuid])
    return readings


def _foreign_processes(processes: Processes, our_pids: set[str]) -> Processes:
    """Return the processes whose work is certainly not ours."""
    # Unless our own ranks are listed under their ids, a process with no name may be one of them.
    are_ours_listed = any(pid in our_pids for pid in processes)
    foreign = {}
    for pid, process in processes.items():
        is_unidentified = not process.name and not are_ours_listed
        may_be_ours = pid in our_pids or is_unidentified
        if not may_be_ours and not process.name.startswith(_MPS_SERVER):
            foreign[pid] = process
    return foreign


def _is_conclusive(processes: Processes, foreign: Processes, our_pids: set[str]) -> bool:
    """Say whether the list of processes alone shows how much other programs use the GPU."""
    other_pids = processes.keys() - our_pids
    if not other_pids:
        return bool(processes)  # a list that lacks even our own ranks proves nothing
    # pmon prints a dash both for an idle process and where the GPU has no such figures.
    has_figures = any(process.percent is not None for process in processes.values())
    return has_figures and foreign.keys() == other_pids


def _blame_busiest(foreign: Processes) -> dict[str, str]:
    """Return a warning of the busiest process, by its id, if together they keep the GPU busy."""
    percents = {pid: process.percent for pid, process in foreign.items() if process.percent}
    if sum(percents.values()) < BUSY_PERCENT:
        return {}
    busiest = max(percents, key=lambda pid: percents[pid])
    name = _name_process(busiest, foreign[busiest])
    return {busiest: f"{name} used {percents[busiest]}% of our GPU"}


def _judge_utilization(percent: int | None, foreign: Processes) -> GpuReading:
    """Make a reading from the whole GPU's utilization, taken while our own rank was idle."""
    names = ", ".join(_name_process(pid, foreign[pid]) for pid in list(foreign)[:3])
    if percent is None:
        reason = "the driver reports no utilization"
        if foreign:
            reason = f"it is shared with {names}, and {reason}"
        return GpuReading(unknown=reason)
    if percent < BUSY_PERCENT:
        return GpuReading()

    cause = f"other programs used {percent}% of our GPU"
    if foreign:
        cause += f", which is shared with {names}"
    return GpuReading(causes={"": cause})


def _name_process(pid: str, process: GpuProcess) -> str:
    return f"the process {process.name or 'unknown'} (pid {pid if pid.isdigit() else 0})"


def _program_name(command: str) -> str:
    """Return a program's name, without the folders and arguments that may name its user."""
    if command.startswith("["):  # [Not Found], [N/A] or [Insufficient Permissions]
        return ""
    before_options = command.partition(" -")[0]
    after_folders = re.split(r"[/\\]", before_options)[-1]
    name = after_folders.partition(" ")[0]
    return re.sub(r"[^A-Za-z0-9_.:+-]", "_", name)[:30].lstrip("-")


def _compute_contexts() -> dict[str, Processes] | None:
    """Map each GPU's UUID to the processes that hold a CUDA context on it."""
    query = "--query-compute-apps=gpu_uuid,pid,process_name"
    output = machine.ask("nvidia-smi", query, "--format=csv,noheader")
    if output is None:
        return None

    contexts: dict[str, Processes] = defaultdict(dict)
    for line in output.splitlines():
        cells = [cell.strip() for cell in line.split(",", maxsplit=2)]
        if len(cells) == 3:
            uuid, pid, command = cells
            contexts[uuid][pid] = GpuProcess(_program_name(command))
    return contexts


def _use_by_process(uuids: list[str]) -> dict[str, Processes]:
    """Map each GPU's UUID to its processes, with the share of its time that each one used.

    This reads `nvidia-smi pmon`, whose columns differ between drivers. Under MIG and WSL that
    command fails, and the result is empty.
    """
    uuid_by_index = {row[0]: row[-1] for row in machine.query_gpus("index,uuid")}
    table = machine.ask("nvidia-smi", "pmon", "-c", "1", "-s", "u", "-i", ",".join(uuids))
    if not table:
        return {}

    header, *lines = table.splitlines()
    columns = header.lstrip("# ").split()
    use_by_gpu: dict[str, Processes] = defaultdict(dict)
    for line in lines:
        # The last column is the command, which may hold spaces.
        cells = dict(zip(columns, line.split(maxsplit=len(columns) - 1), strict=False))
        pid = cells.get("pid", "")
        if pid.isdigit() and cells.get("gpu") in uuid_by_index:
            uuid = uuid_by_index[cells["gpu"]]
            name = _program_name(cells.get("command", "").strip())
            use_by_gpu[uuid][pid] = GpuProcess(name, _parse_percent(cells.get("sm", "")))
    return use_by_gpu


def _utilization_while_idle(uuids: list[str]) -> dict[str, int | None]:
    """Read each GPU's utilization until it is low, or until our own work cannot be part of it."""
    percents: dict[str, int | None] = {}
    deadline = time.monotonic() + DRAIN_S
    pending = uuids
    while pending:
        is_drained = time.monotonic() >= deadline
        texts = {row[0]: row[-1] for row in machine.query_gpus("uuid,utilization.gpu")}
        for uuid in pending:
            percents[uuid] = _parse_percent(texts.get(uuid, ""))

        pending = [uuid for uuid in pending if (percents[uuid] or 0) >= BUSY_PERCENT]
        if is_drained or not pending:
            break
        time.sleep(0.1)
    return percents


def _parse_percent(text: str) -> int | None:
    return int(text) if text.isdigit() else None
