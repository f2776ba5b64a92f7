"""Chooses where jobs run, and builds the image.

A *runtime* is the host itself, Apptainer, or an *engine*, which is Docker or Podman. "Our image" is
the one that torchrig builds from docker/Dockerfile.
"""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass

from torchrig.core import locations
from torchrig.core.errors import RigError
from torchrig.core.files import digest, file_digest
from torchrig.core.spec import ENGINES
from torchrig.hardware import amd, machine
from torchrig.hardware.machine import image_id
from torchrig.study.config.jobs import Study
from torchrig.study.config.schema import Container
from torchrig.study.inputs.digests import cached_digest
from torchrig.study.runtimes import cuda

APPTAINERS = ("apptainer", "singularity")


@dataclass(frozen=True)
class Runtime:
    name: str
    image: str | None = None
    image_id: str | None = None  # None until the image is built
    note: str | None = None  # why `auto` chose the host

    @property
    def needs_build(self) -> bool:
        return self.name in ENGINES and self.image_id is None


def is_ours(container: Container) -> bool:
    """Say whether torchrig builds the image, as opposed to using one that the config names."""
    return container.image is None or container.base_image is not None


def image_name(container: Container, build: cuda.CudaBuild | None = None) -> str:
    """Name the image. Our own is tagged with a hash of its recipe, so new pins get a new image."""
    if container.image:
        return container.image
    pins = (build or cuda.choose(container)).pins
    recipe = [file_digest(locations.DOCKER / name) for name in ("Dockerfile", pins)]
    tag = digest([recipe, container.base_image, container.packages])[:12]
    return f"localhost/torchrig:{tag}"


def choose(study: Study) -> Runtime:
    """Return the runtime that the config names, or for `auto` the best one on this host."""
    wanted = study.settings.runtime
    container = study.settings.container
    if container.packages and not is_ours(container):
        raise RigError(
            "Config: container.packages are added to our image only. To add them to "
            f"{container.image}, name it as container.base_image instead."
        )

    if wanted == "auto":
        return _choose_automatically(study)
    if wanted == "host":
        return Runtime("host")
    if wanted in APPTAINERS:
        return _apptainer_runtime(study)
    return _engine_runtime(wanted, container)


def _choose_automatically(study: Study) -> Runtime:
    """Prefer an engine that has the image. Only a run on GPUs is worth building the image for."""
    container = study.settings.container
    if is_ours(container) and study.settings.device == "xla":
        return Runtime("host", note="our image has no torch-xla")
    if is_ours(container) and _amd_gpu(study):
        return Runtime("host", note="our image has no ROCm for the AMD GPU")

    image = image_name(container)
    for engine in ENGINES:
        identifier = image_id(engine, image)
        if identifier:
            return Runtime(engine, image, identifier)

    working = next((engine for engine in ENGINES if _why_unusable(engine) is None), None)
    if not working:
        return Runtime("host", note="no container engine answers")
    if study.settings.device != "cpu" and machine.selected_gpus():
        return _engine_runtime(working, container)
    remedy = "`snakemake --cores 1 image` builds it" if is_ours(container) else "pull it to use it"
    return Runtime("host", note=f"{working} has no image {image}; {remedy}")


def choose_if_any(study: Study) -> Runtime:
    """Like `choose`, but never raises, since judging stored results needs no engine."""
    try:
        return choose(study)
    except RigError:
        return Runtime(study.settings.runtime)


def build(study: Study) -> str:
    """Build our image with the first engine that works. Return a message for the terminal."""
    container = study.settings.container
    if not is_ours(container):
        raise RigError(
            f"container.image names {container.image}, which torchrig does not build. "
            "Pull it, or remove that key."
        )

    candidates = [study.settings.runtime] if study.settings.runtime in ENGINES else ENGINES
    problems = {engine: _why_unusable(engine) for engine in candidates}
    working = [engine for engine in candidates if problems[engine] is None]
    if not working:
        raise RigError(" ".join(["Cannot build the image.", *map(str, problems.values())]))

    engine = working[0]
    command = study.settings.revealed(build_command(engine, container))
    # Attestations hold the time of the build, and would give a cached rebuild a new image id.
    variables = os.environ | {"BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}
    process = subprocess.run(command, input=_dockerfile_with_secret(), text=True, env=variables)
    if process.returncode:
        raise RigError(f"{engine} could not build the image. Its output is above.")
    image = image_name(container)
    return f"Built {image} with {engine}: {image_id(engine, image)}"


def build_command(engine: str, container: Container) -> list[str]:
    command = [engine, "build", "--tag", image_name(container)]
    build = cuda.choose(container)
    base_image = container.base_image or build.base_image
    if base_image:
        command += ["--build-arg", f"BASE_IMAGE={base_image}"]
    if build != cuda.DEFAULT:
        command += ["--build-arg", f"PINS={build.pins}"]
    if any(word.partition("=")[0] == "--secret" for word in container.build_args):
        command += ["--file", "-"]  # `build` pipes in a Dockerfile that mounts the secret
    if container.packages:
        # The Dockerfile splits this on spaces, which a requirement never needs.
        words = [re.sub(r"\s+", "", package) for package in container.packages]
        command += ["--build-arg", f"PACKAGES={' '.join(words)}"]
    return [*command, *container.build_args, str(locations.DOCKER)]


def _dockerfile_with_secret() -> str:
    """Return the Dockerfile, changed to mount the build secret `ca`, a CA certificate.

    The engine reads this text only if its command has `--file -`.
    """
    step = "if [ -s /run/secrets/ca ]"
    text = (locations.DOCKER / "Dockerfile").read_text()
    return text.replace(f"RUN {step}", f"RUN --mount=type=secret,id=ca {step}")


def require_suitable(study: Study, runtime: Runtime) -> None:
    """Raise if the driver is broken, or our image cannot use the GPUs. This needs no image."""
    settings = study.settings
    fault = machine.driver_fault() if settings.device in ("auto", "cuda") else None
    if fault:
        raise RigError(
            f"The NVIDIA driver does not work. nvidia-smi: {fault}. After an upgrade, reboot. To"
            " measure the CPU, set `device: cpu`."
        )
    if runtime.name in ENGINES and settings.device != "cpu" and is_ours(settings.container):
        gpu = _amd_gpu(study)
        if gpu:
            raise RigError(
                f"This machine has the GPU {gpu}, but our image has CUDA and no ROCm. Set `runtime:"
                " host` with a ROCm build of torch. To measure the CPU instead, set `device: cpu`."
            )
        cuda.require_one(settings.container)


def _amd_gpu(study: Study) -> str | None:
    """Return the name of the GPU that the study would use, if it is an AMD one."""
    if study.settings.device not in ("auto", "cuda") or machine.selected_gpus():
        return None
    return next((gpu.name for gpu in amd.selected_gpus()), None)


def _engine_runtime(engine: str, container: Container) -> Runtime:
    image = image_name(container)
    identifier = image_id(engine, image)
    if identifier:
        return Runtime(engine, image, identifier)

    problem = _why_unusable(engine)
    if problem:
        raise RigError(f"runtime: {engine}. {problem} Start it, or set `runtime: host`.")
    if not is_ours(container):
        raise RigError(f"{engine} has no image {image}. Get it with `{engine} pull {image}`.")
    return Runtime(engine, image)


def _why_unusable(engine: str) -> str | None:
    """Say why the engine cannot be used, quoting its own error. None means that it works."""
    if shutil.which(engine) is None:
        return f"{engine} is not installed."
    try:
        process = subprocess.run(
            [engine, "images", "-q"], capture_output=True, text=True, timeout=20
        )
    except subprocess.TimeoutExpired:
        return f"{engine} did not answer within 20 s."
    if process.returncode == 0:
        return None
    lines = process.stderr.strip().splitlines() or ["no message"]
    return f"{engine} does not answer: {lines[-1].rstrip('.?')}."


def _apptainer_runtime(study: Study) -> Runtime:
    wanted = study.settings.runtime
    # They are one program under two names, and a cluster may have either.
    installed = [program for program in (wanted, *APPTAINERS) if shutil.which(program)]
    if not installed:
        raise RigError(f"runtime: {wanted}, but neither apptainer nor singularity is installed.")

    image = study.settings.container.image
    path = None if image is None else locations.expand(image, study.root)
    if path is None or not path.is_file():
        raise RigError(
            f"runtime: {wanted} needs container.image to name a .sif file, not {image!r}. "
            "docs/runtimes.md says how to make one."
        )
    return Runtime(installed[0], str(path), f"sha256:{cached_digest(path, study.root)}")
