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
DEFAULT_CPUS = 4
DEFAULT_MEM_MB = Resources().mem_mb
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
        """Say whether the node has these GPUs. If its GPUs are unknown, it is assumed to."""
        if self.gpus is None:
            return True
        suitable = (gpus.count for gpus in self.gpus if wanted.type in (None, gpus.type))
        return sum(suitable) >= wanted.count


@cache
def slurm_nodes() -> list[SlurmNode]:
    """List the cluster's nodes, each once for every partition it is in. Without Slurm, none."""
    output = machine.ask("sinfo", "--noheader", "--Node", "--exact", "--format=%N %P %c %m %G")
    nodes = []
    for line in (output or "").splitlines():
        name, partition, cores, mem_mb, *gres = line.split()
        node = SlurmNode(
            name=name,
            partition=partition.removesuffix("*"),
            cpus=int(cores),
            mem_mb=int(mem_mb),
            is_default="*" in partition,
            gpus=_parse_gres(gres[0]) if gres else None,
        )
        nodes.append(node)
    return nodes


def _parse_gres(gres: str) -> list[SlurmGpus]:
    """Read the GPUs from generic resources, such as `gpu:a100:4(S:0-1),shard:8` or `(null)`."""
    without_sockets = re.sub(r"\(.*?\)", "", gres).strip("'\"")
    gpus = []
    for resource in without_sockets.split(","):  # NAME[:TYPE][:COUNT]
        name, *words = (word for word in resource.split(":") if word != "no_consume")
        count = int(words.pop()) if words and words[-1].isdecimal() else 1
        if name == "gpu":
            gpus.append(SlurmGpus(count, type=words[0] if words else None))
    return gpus


def _ranks_per_node(job: Job) -> int:
    return max(job.ranks // job.nodes, job.command_ranks)


def _requested_gpus(study: Study, job: Job, profile: Profile) -> SlurmGpus:
    """Return the GPUs that we request. There are none if the entry leaves that to the profile."""
    configured = job.resources
    if configured.gpus is not None:
        return SlurmGpus(configured.gpus, configured.gpu_type)
    profile_requests_gpus = "gres" in profile or "gpu" in profile
    if configured.gpu_type or (study.settings.device == "cuda" and not profile_requests_gpus):
        return SlurmGpus(_ranks_per_node(job), configured.gpu_type)
    return SlurmGpus()


def _gpus_per_node(study: Study, job: Job, profile: Profile) -> SlurmGpus:
    """Return the GPUs that the job gets on each node: those we request, or else the profile's.

    A profile's value may be an expression, which Snakemake evaluates later. It counts as no GPUs.
    """
    requested = _requested_gpus(study, job, profile)
    if requested.count:
        return requested

    total = profile.get("gpu", "")
    if total.isdecimal():
        model = profile.get("gpu_model", "").strip("'\"")
        is_name = re.fullmatch(r"[\w.]+", model)
        return SlurmGpus(math.ceil(int(total) / job.nodes), model if is_name else None)

    gres = profile.get("gres", "").strip("'\"")
    is_literal = re.fullmatch(r"[\w.:,-]+", gres)
    gpus = _parse_gres(gres) if is_literal else []
    return gpus[0] if gpus else SlurmGpus()


def cpus(job: Job, profile: Profile = _NO_PROFILE, *, ask_slurm: bool = True) -> int:
    """Return the CPUs per node that a job requests, not counting any for its GPUs."""
    nodes = _nodes_for(job, profile) if ask_slurm else []
    cores, _ = _default_size(job, SlurmGpus(), nodes)
    return cores


def _default_size(job: Job, gpus: SlurmGpus, nodes: list[SlurmNode]) -> tuple[int, int]:
    """Return the CPUs and the megabytes of memory that a job gets on each node by default.

    Both grow with the number of GPUs, and are then cut to what the best suitable nodes offer. There
    is still a CPU for each rank, and at least DEFAULT_MEM_MB. The entry's own `cpus` comes first.
    """
    cores = max(1, gpus.count) * DEFAULT_CPUS
    mem_mb = max(1, gpus.count) * DEFAULT_MEM_MB

    offers = {
        node.name: (min(cores, node.cpus), min(mem_mb, int(_USABLE_MEMORY * node.mem_mb)))
        for node in nodes
        if node.has(gpus)
    }
    best_offers = sorted(offers.values(), reverse=True)[: job.nodes]
    for offered_cores, offered_mem_mb in best_offers:  # the request must fit each of these nodes
        cores = min(cores, offered_cores)
        mem_mb = min(mem_mb, offered_mem_mb)

    cores = job.resources.cpus or max(cores, _ranks_per_node(job))
    return cores, max(mem_mb, DEFAULT_MEM_MB)


def require_room(study: Study, job: Job, profile: Profile) -> None:
    """Refuse a job that fits no node, since Slurm may queue it for ever."""
    if not slurm_nodes():
        return
    key = f"experiments.{job.name}.resources"
    nodes = _nodes_for(job, profile)
    if not nodes:
        partitions = {node.partition for node in slurm_nodes()}
        hint = nearest(job.resources.partition, partitions)
        raise RigError(f"Config: {key}.partition: Slurm has no {job.resources.partition!r}. {hint}")

    gpus = _gpus_per_node(study, job, profile)
    if gpus.count:
        nodes = _require_gpus(job, gpus, nodes, key)

    requested = {name: int(text) for name, text in profile.items() if text.isdecimal()}
    requested |= resources(study, job, profile)
    cores = requested.get("cpus_per_task", 1)
    mem_mb = requested.get("mem_mb", 0)
    large_enough = [node for node in nodes if node.cpus >= cores and node.mem_mb >= mem_mb]
    if _count_nodes(large_enough) < job.nodes:
        largest = max(nodes, key=lambda node: (node.cpus, node.mem_mb))
        with_gpus = f" with {gpus}" if gpus.count else ""
        raise RigError(
            f"{job.name} can never start: it needs {counted(job.nodes, 'node')} with {cores} CPUs"
            f" and {mem_mb} MB, and the largest of {_count_nodes(nodes)}{with_gpus} has"
            f" {largest.cpus} CPUs and {largest.mem_mb} MB. Change {key}."
        )


def _require_gpus(job: Job, gpus: SlurmGpus, nodes: list[SlurmNode], key: str) -> list[SlurmNode]:
    """Return those of `nodes` that have the GPUs, or raise if there are too few."""
    suitable = [node for node in nodes if node.has(gpus)]
    count = _count_nodes(suitable)
    if count >= job.nodes:
        return suitable

    partitions = ", ".join(sorted({node.partition for node in nodes}))
    offers: set[str] = set()
    for node in slurm_nodes():
        offers |= {f"{node_gpus} in {node.partition}" for node_gpus in node.gpus or ()}
    raise RigError(
        f"{job.name} can never start: it needs {counted(job.nodes, 'node')} with {gpus}, and the"
        f" partition {partitions} has {count or 'none'}. Slurm's nodes have"
        f" {', '.join(sorted(offers)[:12]) or 'no GPUs'}. Change {key}."
    )


def _count_nodes(nodes: list[SlurmNode]) -> int:
    """Count nodes by their names, since one node may be listed in several partitions."""
    return len({node.name for node in nodes})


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
    nodes = _nodes_for(job, profile) if ask_slurm else []
    cores, mem_mb = _default_size(job, _gpus_per_node(study, job, profile), nodes)
    defaults = {
        "cpus_per_task": cores,
        "mem_mb": mem_mb,
        "runtime": math.ceil(job.timeout_s / 60) + 5,
    }
    configured = {
        "cpus_per_task": job.resources.cpus,
        "mem_mb": job.resources.mem_mb if "mem_mb" in job.resources.model_fields_set else None,
        "runtime": job.resources.runtime,
        "slurm_partition": job.resources.partition,
        "slurm_account": job.resources.account,
        "nodes": job.nodes,
    }
    request: dict[str, Any] = {name: defaults[name] for name in defaults if name not in profile}
    request |= {name: value for name, value in configured.items() if value is not None}

    gpus = _requested_gpus(study, job, profile)
    if gpus.count:
        gres = f"gpu:{gpus.type}:{gpus.count}" if gpus.type else f"gpu:{gpus.count}"
        # `gres` counts per node, unlike `gpu`. The plugin's default of one task for each GPU
        # would leave our single task only one GPU.
        request |= {"gres": gres, "tasks_per_gpu": 0}
    if job.nodes > 1:
        request |= {"tasks": job.nodes, "mpi": "srun"}  # with `mpi`, the plugin leaves srun to us
    return request


def hosts(study: Study, job: Job, *, scheduled: bool) -> list[str]:
    """Return the job's hosts: this one, the config's `hosts`, or those that Slurm granted."""
    if job.nodes == 1:
        return [os.uname().nodename]
    if not scheduled:
        configured = study.settings.hosts
        if len(configured) < job.nodes:
            raise RigError(
                f"Config: experiments.{job.name}.nodes = {job.nodes}, but `hosts` lists "
                f"{len(configured)}. List their addresses, or run under Slurm."
            )
        return configured[: job.nodes]

    names = _granted_hosts()
    if len(names) < job.nodes:
        raise RigError(f"{job.name} needs {job.nodes} nodes, and Slurm gave it {names or 'none'}.")
    return names[: job.nodes]


def _granted_hosts() -> list[str]:
    # The plugin removes SLURM_JOB_NODELIST from a job's environment.
    job_id = os.environ.get("SLURM_JOB_ID")
    node_list = machine.ask("squeue", "--noheader", f"--jobs={job_id}", "--format=%N")
    if not node_list:
        return []
    return (machine.ask("scontrol", "show", "hostnames", node_list) or "").split()


def on_host(
    study: Study, job: Job, host: str, command: Sequence[str], *, scheduled: bool
) -> list[str]:
    """Wrap a command so that it runs on `host`, through srun or the config's `launcher`."""
    if scheduled:
        granted = os.environ.get("SLURM_CPUS_PER_TASK") or cpus(job)
        step = ["--nodes=1", "--ntasks=1", f"--nodelist={host}", f"--cpus-per-task={granted}"]
        return ["srun", *step, "--overlap", *command]
    launcher = study.settings.revealed(study.settings.launcher)
    return [*(word.replace("{host}", host) for word in launcher), f"exec {shlex.join(command)}"]
