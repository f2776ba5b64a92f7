"""`torchrig doctor`: reports the device, runtime and ranks that a run would use."""

import importlib.util
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchrig.core import formatting, spec
from torchrig.core.locations import BUNDLE
from torchrig.hardware import amd, machine
from torchrig.study.config.jobs import Job, Study, make_study
from torchrig.study.config.reading import load_settings
from torchrig.study.run import attempt
from torchrig.study.runtimes import cuda, engines, gpu_access

# Optional modules, and what each is needed for.
_OPTIONAL = {
    "timm": "timm: models",
    "transformers": "hf: models",
    "safetensors": ".safetensors weights",
    "snakemake_executor_plugin_slurm": "Slurm",
}


def study_in(root: Path) -> Study:
    """Load the study in `root`, or the default one if it has no config."""
    config = root / "config/config.yaml"
    if not config.is_file():
        config = BUNDLE / "config/config.yaml"
    return make_study(load_settings([config]), root)


def lines(root: Path) -> Iterator[str]:
    """Yield the report line by line. Raise RigError at the point where a run would be refused."""
    config = root / "config/config.yaml"
    source = config if config.is_file() else "the default (`torchrig init .` writes it here)"
    yield f"Config:   {source}"

    study = study_in(root)
    cores = min(machine.allowed_cores(), study.settings.threads or machine.allowed_cores())
    yield from _host_lines(cores)

    runtime = engines.choose(study)
    yield from _runtime_lines(study, runtime)
    if runtime.needs_build:  # without the image, there is no torch to ask
        return

    devices = attempt.describe_devices(study, runtime)
    yield from _device_lines(devices)
    attempt.require_gpu_in_use(study, devices)

    yield "Ranks:"
    placements = [
        f"  {job.name}: {_describe_ranks(study, job, devices, cores)}" for job in study.jobs
    ]
    yield from dict.fromkeys(placements)  # the jobs of a sweep often give the same line

    for module, purpose in _OPTIONAL.items():
        if importlib.util.find_spec(module) is None:
            yield f"Optional: `pip install {module.replace('_', '-')}` for {purpose}"


def _host_lines(cores: int) -> Iterator[str]:
    memory = formatting.amount(machine.memory_bytes(), "B")
    yield f"Host:     {machine.cpu_name()}, {cores} cores to use, {memory}"

    gpus = [f"{gpu.index}: {gpu.name} (driver {gpu.driver})" for gpu in machine.gpus_to_use()]
    gpus += [f"{gpu.name} (ROCm may not support it)" for gpu in amd.gpus() if not gpu.is_supported]
    yield f"GPUs:     {', '.join(gpus) or 'no NVIDIA GPU, and no AMD one'}"

    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    if not _can_write(cache):
        yield f"Missing:  Snakemake cannot write to {cache}. Set XDG_CACHE_HOME to another folder."


def _runtime_lines(study: Study, runtime: engines.Runtime) -> Iterator[str]:
    detail = runtime.note or runtime.image
    yield f"Runtime:  {runtime.name} ({detail})" if detail else f"Runtime:  {runtime.name}"
    engines.require_suitable(study, runtime)
    if runtime.name in spec.ENGINES and engines.is_ours(study.settings.container):
        yield f"CUDA:     {cuda.choose(study.settings.container).version}"

    if runtime.needs_build:
        gpu_access.require(study, runtime.name, may_pull=False)
        yield (
            "Missing:  the image. The first run builds it, and so does `snakemake --cores 1 image`."
        )
        uses_gpus = machine.gpus_to_use() and study.settings.device != "cpu"
        if uses_gpus and not shutil.which("nvidia-ctk"):
            yield f"Missing:  nvidia-ctk. {runtime.name} needs the NVIDIA Container Toolkit."


def _device_lines(devices: dict[str, Any]) -> Iterator[str]:
    yield f"Device:   {devices['device']} x {devices['count']}, through torch {devices['torch']}"
    for name, value in devices["hardware"].items():
        if name == "memory_bytes" and value:
            text = formatting.amount(value, "B")
        else:
            text = formatting.plain(value)
        yield f"  {name.removesuffix('_bytes').replace('_', ' ')}: {text or 'none'}"


def _describe_ranks(study: Study, job: Job, devices: dict[str, Any], cores: int) -> str:
    """Say where a job's ranks would run, as in `1 on cuda (full), then 2 on cpu (smoke)`."""
    main_device = devices["device"]
    available = devices["count"] * job.nodes
    if main_device == "xla" and job.ranks > 1:
        return "skipped, since XLA runs one rank"

    parts = []
    for device, count in spec.placements(main_device, available, job.ranks):
        preset = spec.preset_for(device, study.settings.preset, stands_in=device != main_device)
        counts = [count]
        if job.every_gpu:
            counts += spec.further_counts(device, preset, available, count)
        part = f"{', '.join(map(str, counts))} on {device} ({preset})"
        if device == "cpu" and count > cores * job.nodes:
            part += ", too many for the cores to be timed"
        parts.append(part)
    return ", then ".join(parts)


def _can_write(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
