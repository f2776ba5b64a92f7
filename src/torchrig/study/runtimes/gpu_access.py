"""Finds out, before our image is built, whether the engine can give a container the GPUs."""

import os
import subprocess

from torchrig.core.errors import RigError
from torchrig.core.spec import ENGINES
from torchrig.hardware import machine
from torchrig.study.config.jobs import Study
from torchrig.study.runtimes import cuda
from torchrig.study.runtimes.commands import ContainerAccess, probe_command

_TOOLKIT = (
    "Docker needs the NVIDIA Container Toolkit. Install it, and run `sudo nvidia-ctk runtime"
    " configure --runtime=docker` and `sudo systemctl restart docker`."
)
_GENERATE = "`sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`"
_STALE_CDI = (
    "The engine has no current CDI file for these GPUs. Install the NVIDIA Container Toolkit, and"
    f" run {_GENERATE}, also after each change of the driver or the GPUs."
)
# What an engine prints when it cannot pass a GPU in, and what to do. The first match counts.
REMEDIES = {
    "failed to discover GPU vendor from CDI": f"{_TOOLKIT} If it is installed, run {_GENERATE}.",
    "could not select device driver": _TOOLKIT,
    "unknown or invalid runtime name: nvidia": _TOOLKIT,
    'nvidia-container-runtime-hook": executable file not found': _TOOLKIT,
    "unresolvable CDI devices": _STALE_CDI,
    "CDI device injection failed": _STALE_CDI,
    "failed to inject CDI devices": _STALE_CDI,
    "unsatisfied condition: cuda": "The NVIDIA driver is too old for this image. Update the "
    "driver, or set container.image to an image built for an older CUDA.",
    "nvidia-container-cli: ": "The NVIDIA Container Toolkit cannot reach the driver. After an "
    "upgrade, reboot. Rootless Docker needs its `no-cgroups` option, and Docker from a snap or "
    "Docker Desktop for Linux may not see the driver.",
}


def remedy(output: str) -> str | None:
    """Return what to do if an engine's output says that it cannot pass a GPU in."""
    return next((text for symptom, text in REMEDIES.items() if symptom in output), None)


def require(study: Study, engine: str, *, may_pull: bool) -> None:
    """Start the base image with the GPUs, and raise if the engine refuses them.

    The build needs the base image anyway, so a pull wastes nothing. Any other failure, such as a
    missing image, is left for the build to report.
    """
    container = study.settings.container
    gpus = [] if study.settings.device == "cpu" else machine.selected_gpus()
    if engine not in ENGINES or not gpus:
        return
    access = ContainerAccess(
        f"torchrig-probe-{os.getpid()}",
        gpus=gpus,
        run_args=study.settings.revealed(container.run_args),
    )
    pull = may_pull and "--pull=never" not in container.build_args
    command = probe_command(engine, access, cuda.base_image(container), pull=pull)
    try:
        probe = subprocess.run(
            command, capture_output=True, errors="replace", timeout=300, stdin=subprocess.DEVNULL
        )
    except (OSError, subprocess.TimeoutExpired):
        return

    advice = remedy(probe.stderr)
    if advice:
        complaint = " ".join(line for line in probe.stderr.splitlines() if remedy(line))
        raise RigError(
            f"{engine} cannot give a container the GPUs. {advice} Or set `runtime: host`. "
            f"It said: {complaint[-400:]}"
        )
