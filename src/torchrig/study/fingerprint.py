"""What a result depends on, and whether the stored one still answers for it."""

import importlib.metadata
import os
import platform
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from torchrig import locations, machine, record
from torchrig.files import digest, file_digest, plain
from torchrig.spec import THREAD_VARIABLES
from torchrig.study import downloads
from torchrig.study.digests import cached_digest
from torchrig.study.jobs import Job, Study
from torchrig.study.runtime import Runtime, image_name

_TUNING = (
    *("ATEN_", "CUBLAS", "CUDA_", "CUDNN_", "DNNL_", "GOMP_", "HIP_", "KMP_", "MALLOC_", "MKL_"),
    *("NCCL_", "NVIDIA_TF32", "OMP_", "ONEDNN_", "OPENBLAS_", "PYTORCH_", "ROCR_", "TORCH_"),
    *("TORCHINDUCTOR_", "GLOO_"),
)


def tuning_variables() -> dict[str, str]:
    """The environment that changes speed or numerics. Paths do not, and may name the user."""
    ignored = (*THREAD_VARIABLES, "CUDA_VISIBLE_DEVICES", "CUDA_VERSION")
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name.startswith(_TUNING) and name not in ignored and "/" not in value
    }


def threads(study: Study, job: Job) -> int:
    limits = (_allowed_cores(), study.settings.threads, job.resources.cpus)
    return min(limit for limit in limits if limit)


class Fingerprints:
    """`runtime` is None where a scheduler picks the machine, of which nothing is known here."""

    def __init__(self, study: Study, runtime: Runtime | None) -> None:
        self.study, self.runtime = study, runtime
        self._digest = cache(self._read_digest)
        self._version = cache(_installed_version)

    def inputs(self, job: Job) -> dict[str, Any]:
        """All that is known before the job runs. Its imports are known only after."""
        settings = self.study.settings
        files = [*job.named.code, *job.named.data]
        inputs: dict[str, Any] = {
            "parameters": job.params,
            "settings": {
                "preset": settings.preset,
                "device": settings.device,
                "seed": settings.seed,
            },
            "ranks": [job.ranks, job.nodes, job.repeats],
            "experiment file": self._digest(self.study.file(job)),
            "model or data files": {name: self._named_digest(name) for name in files},
            "hub revisions": {
                model: downloads.revision(model, weights=model in job.named.pretrained)
                for model in job.named.hub
            },
            "worker code": self._worker_code,
        }
        if job.named.models:
            inputs["models"] = job.named.models
        if self.runtime is None:
            inputs["resources"] = job.resources.model_dump() | {"threads": settings.threads}
        else:
            inputs["threads"] = threads(self.study, job)
        if job.nodes > 1:
            inputs["hosts"] = digest(settings.hosts[: job.nodes])
        return plain(inputs | self._platform)

    def why_stale(self, job: Job) -> str | None:
        """None if the job's record is current. A failed check is a result; a crash is not."""
        path = self.study.results / job.key / "record.json"
        try:
            old = record.read(path)
        except FileNotFoundError:
            return "not run yet"
        except record.RecordError:
            return "its record is damaged"
        if old["status"] == "crashed":
            return "it crashed"
        now, then = self.inputs(job), old.get("inputs", {})
        changed = [name for name in now | then if now.get(name) != then.get(name)]
        if not then:
            return "it was run without a fingerprint"
        changed += [n for n, d in old.get("sources", {}).items() if self._named_digest(n) != d]
        if old["environment"].get("runtime") == "host":
            # A scheduler's submitting host need not have the nodes' packages.
            absent = () if self.runtime else (None,)
            packages = old["environment"].get("packages", {}).items()
            changed += [name for name, was in packages if self._version(name) not in (was, *absent)]
        return f"changed: {', '.join(changed)}" if changed else None

    @cached_property
    def _worker_code(self) -> str:
        files = locations.worker_files()
        return digest({str(f.relative_to(locations.PACKAGE)): file_digest(f) for f in files})

    @cached_property
    def _platform(self) -> dict[str, Any]:
        settings, runtime = self.study.settings, self.runtime
        name = runtime.name if runtime else settings.runtime
        found: dict[str, Any] = {"runtime": name, "variables": tuning_variables()}
        if name != "host":
            found["run_args"] = digest(settings.container.run_args)
            found["image"] = runtime.image_id if runtime else self._image_on_nodes()
        if runtime is None:
            return found | {"variables": {}}
        if name == "host":
            found["python"] = platform.python_version()
        gpus = [] if settings.device == "cpu" else machine.selected_gpus()
        cards = Path("/sys/class/drm").glob("card?/device/device")
        found["hardware"] = {
            "cpu": machine.cpu_name(),
            "flags": digest(sorted(machine.cpu_flags()))[:12],
            "memory_gib": round(machine.memory_bytes() / 2**30),
            "gpus": [[gpu.name, gpu.driver, gpu.memory_mib] for gpu in gpus],
            "cards": sorted(card.read_text().strip() for card in cards),
        }
        return found

    def _image_on_nodes(self) -> str:
        name = image_name(self.study.settings.container)
        return self._named_digest(name) or name  # a .sif file lies on the shared file system

    def _named_digest(self, name: str) -> str | None:
        return self._digest(_expand(name, self.study.root))

    def _read_digest(self, path: Path) -> str | None:
        return cached_digest(path, self.study.root) if path.is_file() else None


_allowed_cores = cache(machine.allowed_cores)
_expand = cache(locations.expand)


def _installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
