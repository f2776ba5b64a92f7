"""Chooses the CUDA build of PyTorch for our image, to suit this machine's GPUs and driver."""

from dataclasses import dataclass

from torchrig.core import locations
from torchrig.core.errors import RigError
from torchrig.hardware import machine
from torchrig.study.config.schema import Container


@dataclass(frozen=True)
class CudaBuild:
    """One CUDA version that our image can have, and the drivers and GPUs that it runs on."""

    version: str
    least_driver: int
    least_capability: float
    most_capability: float
    pins: str  # the file in docker/ that has the packages' versions
    base_image: str | None = None  # None is the Dockerfile's own

    def why_unsuitable(self, gpu: machine.Gpu) -> str | None:
        capability = _capabilities().get(gpu.uuid)
        if capability and not self.least_capability <= capability <= self.most_capability:
            return f"CUDA {self.version} has no kernels for compute capability {capability}"
        major = gpu.driver.partition(".")[0]
        if major.isdigit() and int(major) < self.least_driver:
            return f"CUDA {self.version} needs driver {self.least_driver}, not {gpu.driver}"
        return None


BUILDS = {
    "13.0": CudaBuild(
        version="13.0",
        least_driver=580,
        least_capability=7.5,
        most_capability=float("inf"),
        pins="requirements.txt",
    ),
    "12.6": CudaBuild(
        version="12.6",
        least_driver=525,
        least_capability=5.0,
        most_capability=9.0,
        pins="requirements-cu126.txt",
        base_image="docker.io/nvidia/cuda:12.6.3-base-ubuntu24.04"
        "@sha256:c87e78933f4c16e3272123bf2f75537306596d0fbaa395a29696a22786e5ee0e",
    ),
}
DEFAULT = BUILDS["13.0"]


def allowed(container: Container) -> list[CudaBuild]:
    """List the builds that the config allows, the newest first."""
    return list(BUILDS.values()) if container.cuda == "auto" else [BUILDS[container.cuda]]


def choose(container: Container) -> CudaBuild:
    """Choose the newest allowed build that suits every selected GPU.

    If none does, the newest is returned all the same. `require_one` is what refuses such GPUs.
    """
    builds = allowed(container)
    gpus = machine.selected_gpus()
    for build in builds:
        if not any(build.why_unsuitable(gpu) for gpu in gpus):
            return build
    return builds[0]


def base_image(container: Container) -> str:
    """Name the image that ours is built on."""
    dockerfile = (locations.DOCKER / "Dockerfile").read_text()
    default = dockerfile.partition("ARG BASE_IMAGE=")[2].split()[0]
    return container.base_image or choose(container).base_image or default


def require_one(container: Container) -> None:
    """Raise unless one of the allowed builds suits every selected GPU."""
    reasons = []
    for build in allowed(container):
        unsuited = [gpu for gpu in machine.selected_gpus() if build.why_unsuitable(gpu)]
        if not unsuited:
            return
        reasons.append(f"{build.why_unsuitable(unsuited[0])} ({unsuited[0].name})")
    raise RigError(
        f"Our image cannot use these GPUs: {'; '.join(reasons)}. Update the driver, choose GPUs "
        "with CUDA_VISIBLE_DEVICES, name another image as container.image, or set `device: cpu`."
    )


def _capabilities() -> dict[str, float]:
    """Map each GPU's UUID to its compute capability. Drivers before 510 do not report it."""
    rows = [row for row in machine.query_gpus("uuid,compute_cap") if len(row) == 2]
    return {uuid: float(text) for uuid, text in rows if text.replace(".", "").isdigit()}
