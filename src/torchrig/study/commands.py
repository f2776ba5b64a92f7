"""The command line that starts the worker, in each runtime."""

import csv
import io
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torchrig import locations, machine
from torchrig.study.runtime import Runtime

# Not the host's own path: that may lie in a site-packages, which would then shadow the image's.
INSIDE = Path("/torchrig")
_PACKAGE_INSIDE = INSIDE / "src/torchrig"


@dataclass(frozen=True)
class Access:
    """What a container may reach. Folders appear at the paths that they have on the host."""

    name: str = "torchrig"
    read: Sequence[Path] = ()
    write: Sequence[Path] = ()
    variables: dict[str, str] = field(default_factory=dict)
    gpus: Sequence[machine.Gpu] = ()
    host_network: bool = False
    run_args: Sequence[str] = ()


def as_seen_inside(runtime: Runtime, path: Path) -> Path:
    if runtime.name != "host":
        for source, target in _code_mounts():
            if path.is_relative_to(source):
                return target / path.relative_to(source)
    return path


def worker_command(runtime: Runtime, access: Access, *arguments: str) -> list[str]:
    worker = ["-u", "-m", "torchrig.worker", *arguments]
    if runtime.name == "host":
        # -P keeps the study's files, which may have any name, from shadowing the worker's imports.
        return [sys.executable, "-P", *worker]
    mounts = [(source, target, True) for source, target in _code_mounts()]
    mounts += [(folder, folder, True) for folder in _outermost(access.read)]
    mounts += [(folder, folder, False) for folder in access.write]
    variables = access.variables | {"PYTHONPATH": str(_PACKAGE_INSIDE.parent)}
    if access.gpus:  # indexes start again from 0 inside, but UUIDs keep the user's order
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in access.gpus)
    elif "CUDA_VISIBLE_DEVICES" in os.environ:  # it selects none, but the runtime may show them all
        variables["CUDA_VISIBLE_DEVICES"] = ""
    options = [
        "--mount=" + _csv("type=bind", f"src={s}", f"dst={t}", *["readonly"] * ro)
        for s, t, ro in mounts
    ]
    if runtime.name == "apptainer":
        return [
            *_apptainer(access, variables),
            *options,
            *access.run_args,
            str(runtime.image),
            "python3",
            *worker,
        ]
    options += [f"--env={name}={value}" for name, value in variables.items()]
    return [
        *_engine(runtime.name, access),
        *options,
        *access.run_args,
        str(runtime.image_id),
        *worker,
    ]


def _engine(engine: str, access: Access) -> list[str]:
    command = [engine, "run", "--rm", "--init", "--pull=never", f"--name={access.name}"]
    given = {word.partition("=")[0] for word in access.run_args}  # engines refuse these twice
    if not given & {"--network", "--net"}:
        command.append(f"--network={'host' if access.host_network else 'none'}")
    if not given & {"--shm-size", "--ipc"}:
        # For DataLoader and NCCL. It is only a limit.
        command.append(f"--shm-size={machine.memory_bytes() // 2}")
    command += [
        "--security-opt=label=disable",  # or SELinux would refuse the mounts and the GPUs
        "--entrypoint=python3",
        # The image has no account for this user, and torch asks for a name and a home.
        "--env=USER=torchrig",
        "--env=HOME=/tmp/torchrig-home",
        *_as_caller(engine),
    ]
    if engine == "podman":
        # By UUID: inside a Slurm job, nvidia-smi's indexes are not those of the CDI file.
        return command + [f"--device=nvidia.com/gpu={gpu.uuid}" for gpu in access.gpus]
    if access.gpus:  # docker reads this value as CSV, so a list needs its own quotes
        command += ["--gpus", f'"device={",".join(gpu.uuid for gpu in access.gpus)}"']
    return command


def _as_caller(engine: str) -> list[str]:
    user = f"--user={os.getuid()}:{os.getgid()}"
    if os.getuid() == 0:
        return [user]
    if engine == "podman":
        return ["--userns=keep-id", user]
    security = machine.ask("docker", "info", "--format", "{{.SecurityOptions}}") or ""
    return ["--user=0:0" if "rootless" in security else user]  # there, root is the caller


def _apptainer(access: Access, variables: dict[str, str]) -> list[str]:
    command = [
        "apptainer",
        "exec",
        "--cleanenv",
        "--no-eval",
        "--no-home",
        "--no-mount=cwd",
        "--pwd=/",
        "--pid",
    ]
    command += [] if access.host_network else ["--net", "--network=none"]
    command += ["--nv"] if access.gpus else []
    # --env splits its value at commas, which a list of GPUs has.
    return ["env", *(f"APPTAINERENV_{name}={value}" for name, value in variables.items()), *command]


def _code_mounts() -> list[tuple[Path, Path]]:
    mounts = [(locations.PACKAGE, _PACKAGE_INSIDE)]
    if not locations.EXPERIMENTS.is_relative_to(locations.PACKAGE):
        mounts.append((locations.EXPERIMENTS, INSIDE / "experiments"))
    return mounts


def _outermost(paths: Sequence[Path]) -> list[Path]:
    return sorted({path for path in paths if not any(other in path.parents for other in paths)})


def _csv(*fields: str) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(fields)
    return line.getvalue()
