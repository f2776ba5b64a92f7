"""Slurm resources for a job, and commands that run on each of its hosts."""

import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from torchrig.core.errors import RigError, counted, nearest
from torchrig.hardware import machine
from torchrig.study.config.jobs import Job, Study
from torchrig.study.config.schema import Resources

Profile = Mapping[str, str]  # a Snakemake profile's default resources, as text
_NO_PROFILE: Profile = {}
# What a job gets for each of its GPUs, or in all if it has none.
DEFAULT_CPUS, DEFAULT_MEM_MB = 4, Resources().mem_mb
_USABLE_MEMORY = 0.9  # of a node's, since a site may reserve some for the system


@dataclass(frozen=True)
class SlurmGpus:
    """A number of GPUs on one node. A request with no type takes any."""

    count: int = 0
    type: str | None = None

    def __str__(self) -> str:
        return counted(self.count, f"{self.type} GPU" if self.type else "GPU")


@dataclass(frozen=True)
class SlurmNode:
    name: str
    partition: str
    cpus: int
    mem_mb: int
    is_default: bool = False  # whether its partition is Slurm's default
    gpus: Sequence[SlurmGpus] | None = None  # None if sinfo does not say

    def has(self, wanted: SlurmGpus) -> bool:
        if self.gpus is None:
            return True
        suitable = (own.count for own in self.gpus if wanted.type in (None, own.type))
        return sum(suitable) >= wanted.count


@cache
def slurm_nodes() -> list[SlurmNode]:
    """List the cluster's nodes. The list is empty without Slurm."""
    listed = machine.ask("sinfo", "--noheader", "--Node", "--exact", "--format=%N %P %c %m %G")
    nodes = []
    for name, partition, cores, mem_mb, *gres in map(str.split, (listed or "").splitlines()):
        sizes, gpus = (int(cores), int(mem_mb)), _gpus_in(gres[0]) if gres else None
        nodes.append(SlurmNode(name, partition.removesuffix("*"), *sizes, "*" in partition, gpus))
    return nodes


def _gpus_in(gres: str) -> list[SlurmGpus]:
    """Read the GPUs from generic resources, such as `gpu:a100:4(S:0-1),shard:8` or `(null)`."""
    found = []
    for item in re.sub(r"\(.*?\)", "", gres).strip("'\"").split(","):
        name, *words = (word for word in item.split(":") if word != "no_consume")
        count = int(words.pop()) if words and words[-1].isdecimal() else 1
        if name == "gpu":
            found.append(SlurmGpus(count, words[0] if words else None))
    return found


def _own_gpus(study: Study, job: Job, profile: Profile) -> SlurmGpus:
    """Return the GPUs that we request. There are none if the entry leaves that to the profile."""
    asked = job.resources
    if asked.gpus is not None:
        return SlurmGpus(asked.gpus, asked.gpu_type)
    is_left = bool(profile.keys() & {"gres", "gpu"})
    if asked.gpu_type or (study.settings.device == "cuda" and not is_left):
        return SlurmGpus(job.ranks // job.nodes, asked.gpu_type)
    return SlurmGpus()


def _gpus_per_node(study: Study, job: Job, profile: Profile) -> SlurmGpus:
    """Return the GPUs that we request, or else the profile's, unless those are an expression."""
    if (own := _own_gpus(study, job, profile)).count:
        return own
    if (total := profile.get("gpu", "")).isdecimal():
        model = profile.get("gpu_model", "").strip("'\"")
        is_name = re.fullmatch(r"[\w.]+", model)
        return SlurmGpus(math.ceil(int(total) / job.nodes), model if is_name else None)
    gres = profile.get("gres", "").strip("'\"")
    return next(iter(_gpus_in(gres) if re.fullmatch(r"[\w.:,-]+", gres) else []), SlurmGpus())


def cpus(job: Job, profile: Profile = _NO_PROFILE, *, ask_slurm: bool = True) -> int:
    """Return the CPUs per node that a job requests, not counting any for its GPUs."""
    return _default_size(job, SlurmGpus(), _nodes_for(job, profile) if ask_slurm else [])[0]


def _default_size(job: Job, gpus: SlurmGpus, nodes: list[SlurmNode]) -> tuple[int, int]:
    """Return a job's CPUs and memory. They grow with its GPUs, as far as enough nodes have them."""
    cores, mem_mb = (max(1, gpus.count) * each for each in (DEFAULT_CPUS, DEFAULT_MEM_MB))
    offers = {
        node.name: (min(cores, node.cpus), min(mem_mb, int(_USABLE_MEMORY * node.mem_mb)))
        for node in nodes
        if node.has(gpus)
    }
    if best := sorted(offers.values(), reverse=True)[: job.nodes]:
        cores, mem_mb = map(min, zip(*best, strict=True))
    return job.resources.cpus or max(cores, job.ranks // job.nodes), max(mem_mb, DEFAULT_MEM_MB)


def require_room(study: Study, job: Job, profile: Profile) -> None:
    """Refuse a job that fits no node, since Slurm may queue it for ever."""
    if not slurm_nodes():
        return
    key, nodes = f"experiments.{job.name}.resources", _nodes_for(job, profile)
    if not nodes:
        partitions = {node.partition for node in slurm_nodes()}
        hint = nearest(job.resources.partition, partitions)
        raise RigError(f"Config: {key}.partition: Slurm has no {job.resources.partition!r}. {hint}")
    if (gpus := _gpus_per_node(study, job, profile)).count:
        nodes = _with_gpus(job, gpus, nodes, key)
    asked = {name: int(text) for name, text in profile.items() if text.isdecimal()}
    asked |= resources(study, job, profile)
    cores, mem_mb = asked.get("cpus_per_task", 1), asked.get("mem_mb", 0)
    large_enough = {node.name for node in nodes if node.cpus >= cores and node.mem_mb >= mem_mb}
    if len(large_enough) < job.nodes:
        largest = max(nodes, key=lambda node: (node.cpus, node.mem_mb))
        which = f"{len({node.name for node in nodes})}{f' with {gpus}' if gpus.count else ''}"
        raise RigError(
            f"{job.name} can never start: it needs {counted(job.nodes, 'node')} with {cores} CPUs"
            f" and {mem_mb} MB, and the largest of {which} has"
            f" {largest.cpus} CPUs and {largest.mem_mb} MB. Change {key}."
        )


def _with_gpus(job: Job, gpus: SlurmGpus, nodes: list[SlurmNode], key: str) -> list[SlurmNode]:
    """Return those of `nodes` that have the GPUs, or raise if there are too few."""
    suitable = [node for node in nodes if node.has(gpus)]
    if (count := len({node.name for node in suitable})) >= job.nodes:
        return suitable
    partitions = ", ".join(sorted({node.partition for node in nodes}))
    offers = sorted(
        {f"{own} in {node.partition}" for node in slurm_nodes() for own in node.gpus or ()}
    )
    raise RigError(
        f"{job.name} can never start: it needs {counted(job.nodes, 'node')} with {gpus}, and the"
        f" partition {partitions} has {count or 'none'}. Slurm's nodes have"
        f" {', '.join(offers[:12]) or 'no GPUs'}. Change {key}."
    )


def _nodes_for(job: Job, profile: Profile) -> list[SlurmNode]:
    """List the nodes of the entry's partition, or else the profile's, or else the default one."""
    nodes = slurm_nodes()
    if job.resources.partition:
        return [node for node in nodes if node.partition in job.resources.partition.split(",")]
    if "slurm_partition" in profile:  # if it is an expression, any node may be meant
        wanted = profile["slurm_partition"].split(",")
        return [node for node in nodes if node.partition in wanted] or nodes
    return [node for node in nodes if node.is_default] or nodes


def resources(
    study: Study, job: Job, profile: Profile = _NO_PROFILE, *, ask_slurm: bool = True
) -> dict[str, Any]:
    """Return a job's resources for snakemake-executor-plugin-slurm.

    The entry's values come first, then the profile's, then our defaults. With `ask_slurm`, the
    default CPUs and memory are limited to what a node has.
    """
    asked, nodes = job.resources, _nodes_for(job, profile) if ask_slurm else []
    cores, mem_mb = _default_size(job, _gpus_per_node(study, job, profile), nodes)
    defaults = {"cpus_per_task": cores, "mem_mb": mem_mb}
    defaults["runtime"] = math.ceil(job.timeout_s / 60) + 5
    given = {
        "cpus_per_task": asked.cpus,
        "mem_mb": asked.mem_mb if "mem_mb" in asked.model_fields_set else None,
        "runtime": asked.runtime,
        "slurm_partition": asked.partition,
        "slurm_account": asked.account,
        "nodes": job.nodes,
    }
    found: dict[str, Any] = {name: value for name, value in defaults.items() if name not in profile}
    found |= {name: value for name, value in given.items() if value is not None}
    if (gpus := _own_gpus(study, job, profile)).count:
        kind = f"{gpus.type}:" if gpus.type else ""
        # `gres` counts per node, unlike `gpu`. The plugin's default of one task for each GPU
        # would leave our single task only one GPU.
        found |= {"gres": f"gpu:{kind}{gpus.count}", "tasks_per_gpu": 0}
    if job.nodes > 1:
        found |= {"tasks": job.nodes, "mpi": "srun"}  # with `mpi`, the plugin leaves srun to us
    return found


def hosts(study: Study, job: Job, *, scheduled: bool) -> list[str]:
    if job.nodes == 1:
        return [os.uname().nodename]
    if not scheduled:
        if len(given := study.settings.hosts) < job.nodes:
            raise RigError(
                f"Config: experiments.{job.name}.nodes = {job.nodes}, but `hosts` lists "
                f"{len(given)}. List their addresses, or run under Slurm."
            )
        return given[: job.nodes]
    # The plugin removes SLURM_JOB_NODELIST from a job's environment.
    packed = machine.ask(
        "squeue", "--noheader", f"--jobs={os.environ.get('SLURM_JOB_ID')}", "--format=%N"
    )
    names = ((packed and machine.ask("scontrol", "show", "hostnames", packed)) or "").split()
    if len(names) < job.nodes:
        raise RigError(f"{job.name} needs {job.nodes} nodes, and Slurm gave it {names or 'none'}.")
    return names[: job.nodes]


def on_host(
    study: Study, job: Job, host: str, command: Sequence[str], *, scheduled: bool
) -> list[str]:
    if scheduled:
        granted = os.environ.get("SLURM_CPUS_PER_TASK") or cpus(job)
        step = ["--nodes=1", "--ntasks=1", f"--nodelist={host}", f"--cpus-per-task={granted}"]
        return ["srun", *step, "--overlap", *command]
    launcher = [
        word.replace("{host}", host) for word in study.settings.revealed(study.settings.launcher)
    ]
    return [*launcher, f"exec {shlex.join(command)}"]
