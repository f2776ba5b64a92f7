"""The command line that starts the worker, in each runtime."""

import csv
import io
import os
import resource
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torchrig.core import locations
from torchrig.hardware import machine
from torchrig.study.runtimes.engines import APPTAINERS, Runtime

# Where torchrig's code is mounted in a container. Its path on the host is not used, since that may
# lie in a site-packages, which would then shadow the image's.
INSIDE = Path("/torchrig")
_PACKAGE_INSIDE = INSIDE / "src/torchrig"
_NO_NETWORK = ("--net", "--network=none")


@dataclass(frozen=True)
class ContainerAccess:
    """The files, devices and network that a container gets. Paths are the same as on the host."""

    name: str = "torchrig"
    read: Sequence[Path] = ()
    write: Sequence[Path] = ()
    variables: dict[str, str] = field(default_factory=dict)
    gpus: Sequence[machine.Gpu] = ()
    host_network: bool = False
    run_args: Sequence[str] = ()
    home: Path | None = None  # an empty folder, for a runtime whose image cannot be written to


def as_seen_inside(runtime: Runtime, path: Path) -> Path:
    """Return the path that a host's file has for the worker. Only torchrig's own files move."""
    if runtime.name != "host":
        for source, target in _code_mounts():
            if path.is_relative_to(source):
                return target / path.relative_to(source)
    return path


def worker_command(runtime: Runtime, access: ContainerAccess, *arguments: str) -> list[str]:
    """Return the command that runs `python -m torchrig.worker ARGUMENTS` in the runtime."""
    worker = ["-u", "-m", "torchrig.worker", *arguments]
    if runtime.name == "host":
        # -P keeps the study's files, which may have any name, from shadowing the worker's imports.
        return [sys.executable, "-P", *worker]

    mounts = [_mount(source, target, read_only=True) for source, target in _code_mounts()]
    mounts += [_mount(folder, folder, read_only=True) for folder in _outermost(access.read)]
    mounts += [_mount(folder, folder, read_only=False) for folder in access.write]

    variables = access.variables | {"PYTHONPATH": str(_PACKAGE_INSIDE.parent)}
    # The GPUs' indexes start again from 0 in the container, so UUIDs pass on the user's order. If
    # the user has chosen no order, CUDA puts the fastest GPU first.
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in access.gpus)

    if runtime.name in APPTAINERS:
        start = _apptainer_exec(runtime, access, variables)
        return [*start, *mounts, *access.run_args, str(runtime.image), "python3", *worker]
    start = _engine_run(runtime.name, access)
    environment = [f"--env={name}={value}" for name, value in variables.items()]
    return [*start, *mounts, *environment, *access.run_args, str(runtime.image_id), *worker]


def _mount(source: Path, target: Path, *, read_only: bool) -> str:
    """Return a `--mount` option. Its value is CSV, so a path with a comma needs quotes."""
    fields = ["type=bind", f"src={source}", f"dst={target}"]
    if read_only:
        fields.append("readonly")
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(fields)
    return f"--mount={line.getvalue()}"


def probe_command(engine: str, access: ContainerAccess, image: str, *, pull: bool) -> list[str]:
    """Return a command that starts `image` as a job's container is started, and does nothing."""
    start = _engine_run(engine, access, program="true", pull="missing" if pull else "never")
    # Our image sets this too, since its wheels run on drivers that the base image refuses.
    return [*start, "--env=NVIDIA_DISABLE_REQUIRE=1", *access.run_args, image]


def _engine_run(
    engine: str, access: ContainerAccess, *, program: str = "python3", pull: str = "never"
) -> list[str]:
    """Return `docker run` or `podman run`, with the options that do not depend on files."""
    command = [engine, "run", "--rm", "--init", f"--pull={pull}", f"--name={access.name}"]
    is_podman = machine.is_podman(engine)
    # An engine refuses these options if they are given twice, so ours yield to the user's.
    users_options = {word.partition("=")[0] for word in access.run_args}
    if not users_options & {"--network", "--net"}:
        command.append(f"--network={'host' if access.host_network else 'none'}")
    if not users_options & {"--shm-size", "--ipc"}:
        # DataLoader and NCCL need shared memory. This is a limit, and allocates nothing.
        command.append(f"--shm-size={machine.memory_bytes() // 2}")
    command += [
        "--security-opt=label=disable",  # or SELinux would refuse the mounts and the GPUs
        f"--entrypoint={program}",
        # The image has no account for this user, and torch asks for a name and a home.
        "--env=USER=torchrig",
        "--env=HOME=/tmp/torchrig-home",
        *_user_options(is_podman),
    ]
    if access.host_network:
        command += _infiniband_options(is_podman)
    return command + _gpu_options(access.gpus, is_podman)


def _gpu_options(gpus: Sequence[machine.Gpu], is_podman: bool) -> list[str]:
    """Select GPUs by UUID, since in a Slurm job nvidia-smi's indexes differ from the CDI file's."""
    if not gpus:
        return []
    if machine.is_wsl():  # WSL passes all GPUs or none; CUDA_VISIBLE_DEVICES then selects
        return ["--device=nvidia.com/gpu=all"] if is_podman else ["--gpus", "all"]
    if is_podman:
        return [f"--device=nvidia.com/gpu={gpu.uuid}" for gpu in gpus]
    # docker reads this value as CSV, so a list needs its own quotes.
    return ["--gpus", f'"device={",".join(gpu.uuid for gpu in gpus)}"']


def _infiniband_options(is_podman: bool) -> list[str]:
    """Pass in InfiniBand and allow pinned memory, or NCCL silently falls back to TCP."""
    devices = [f"--device={path}" for path in machine.infiniband_devices()]
    if not devices:
        return []
    limit = -1  # no limit
    if _is_rootless(is_podman):  # a rootless engine cannot exceed its caller's limit
        _soft_limit, limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return [*devices, f"--ulimit=memlock={limit}:{limit}"]


def _user_options(is_podman: bool) -> list[str]:
    """Run the container as the calling user, who then owns the files that it writes."""
    user = f"--user={os.getuid()}:{os.getgid()}"
    if not _is_rootless(is_podman):
        return [user]
    if is_podman:
        return ["--userns=keep-id", user]
    return ["--user=0:0"]  # under rootless Docker, the container's root is the calling user


def _is_rootless(is_podman: bool) -> bool:
    if os.getuid() == 0:
        return False
    if is_podman:
        return True
    return "rootless" in (machine.ask("docker", "info", "--format", "{{.SecurityOptions}}") or "")


def _apptainer_exec(
    runtime: Runtime, access: ContainerAccess, variables: dict[str, str]
) -> list[str]:
    command = [
        runtime.name,
        "exec",
        "--cleanenv",
        "--no-eval",
        "--no-mount=cwd",
        "--pwd=/",
        "--pid",
    ]
    # The image is read-only, and torch, Triton and CUDA keep their caches in the home folder.
    command.append(f"--home={access.home}:/torchrig-home" if access.home else "--no-home")
    user_chose_network = any(word.startswith("--net") for word in access.run_args)
    if not (access.host_network or user_chose_network) and _can_disable_network(runtime):
        command += _NO_NETWORK
    if access.gpus:
        command.append("--nv")
    # Variables are passed by this prefix, since --env would split a list of GPUs at its commas.
    prefix = f"{runtime.name.upper()}ENV_"
    return ["env", *(f"{prefix}{name}={value}" for name, value in variables.items()), *command]


def _can_disable_network(runtime: Runtime) -> bool:
    """Try to run without a network, since many clusters forbid network namespaces."""
    probe = [runtime.name, "exec", *_NO_NETWORK, str(runtime.image), "true"]
    if shutil.which(runtime.name) and machine.ask(*probe) is None:
        print(f"    {runtime.name} cannot cut the network off here, so the job has it.", flush=True)
        return False
    return True


def _code_mounts() -> list[tuple[Path, Path]]:
    """Return (path on the host, path in the container) for each folder of torchrig's code."""
    mounts = [(locations.PACKAGE, _PACKAGE_INSIDE)]
    if not locations.EXPERIMENTS.is_relative_to(locations.PACKAGE):
        mounts.append((locations.EXPERIMENTS, INSIDE / "experiments"))
    return mounts


def _outermost(paths: Sequence[Path]) -> list[Path]:
    """Drop each path that lies within another, since the outer mount covers it."""
    return sorted({path for path in paths if not any(other in path.parents for other in paths)})
