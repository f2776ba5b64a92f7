"""Fingerprints: the inputs that a result depends on, and which of them have changed."""

import importlib.metadata
import os
import platform
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from torchrig.core import locations, record, sources
from torchrig.core.errors import listed
from torchrig.core.files import digest, plain
from torchrig.core.record import Record
from torchrig.core.signature import measuring_digest
from torchrig.hardware import machine
from torchrig.study.config.jobs import Job, Study
from torchrig.study.inputs import job_secrets
from torchrig.study.inputs.digests import cached_digest, salt_of
from torchrig.study.inputs.read_files import ReadFiles
from torchrig.study.runtimes import checkouts, cuda, downloads
from torchrig.study.runtimes.engines import Runtime, image_name
from torchrig.study.runtimes.variables import recorded_variables

# The inputs that say where a job ran. All others say what it measured.
_MACHINE_INPUTS = (
    *("hardware", "threads", "resources", "profile", "hosts"),
    *("runtime", "image", "run_args", "python", "variables", "LD_PRELOAD"),
)
_MOST_NAMED = 50  # changes, of which a data set may have thousands


@dataclass(frozen=True)
class InputChanges:
    """The inputs that changed since a record: those of the work, and those of the machine."""

    work: list[str]
    machine: list[str]


def threads(study: Study, job: Job) -> int:
    limits = (_allowed_cores(), study.settings.threads, job.resources.cpus)
    return min(limit for limit in limits if limit)


def asked_for(study: Study, job: Job) -> dict[str, Any]:
    """Return the inputs that the config alone decides."""
    settings = study.settings
    return {
        "parameters": job.params,
        "settings": {"preset": settings.preset, "device": settings.device, "seed": settings.seed},
        "ranks": [job.ranks, job.nodes, job.repeats],
        "every GPU": job.every_gpu,
        "limits on cores": [settings.threads, job.resources.cpus],
        "models": job.named.models,
        "peak_tflops": settings.peak_tflops,
    }


def code_digest(file: Path) -> str:
    """Hash one of torchrig's files, without the version number, which changes no result."""
    return digest(re.sub(r"(?m)^__version__ = .*$", "", file.read_text(encoding="utf-8")))[:16]


class Fingerprints:
    def __init__(
        self, study: Study, runtime: Runtime | None, submitted: Mapping[str, Any] | None = None
    ) -> None:
        """`runtime` is None if a scheduler picks the machine, which is then unknown here.

        `submitted` then holds the inputs that only the submitting process knows.
        """
        self.study, self.runtime, self.submitted = study, runtime, dict(submitted or {})
        self._digest, self._measuring_digest = cache(self._read_digest), cache(measuring_digest)
        self._version, self._build = cache(_installed_version), cache(sources.build_of)
        self._commit = cache(checkouts.resolve)
        self._read_files = ReadFiles(study)

    def inputs(self, job: Job) -> dict[str, Any]:
        """Return the inputs that are known before the job runs.

        Its imports are known only after.
        """
        settings = self.study.settings
        files = [*job.named.code, *job.named.data]
        inputs: dict[str, Any] = {
            **asked_for(self.study, job),
            "experiment file": self._digest(self.study.file(job)),
            "experiment code": self._measuring_digest(self.study.file(job)),
            "model or data files": {name: self._named_digest(name) for name in files},
            "hub revisions": {
                model: downloads.revision(model, weights=model in job.named.pretrained)
                for model in job.named.hub
            },
            "commits": {name: self._commit(name, self.study.root) for name in job.named.commits},
        }
        for optional in ("commits", "models", "every GPU", "peak_tflops"):
            if not inputs[optional]:
                del inputs[optional]
        if self.runtime is None:
            inputs["resources"] = job.resources.model_dump() | {"threads": settings.threads}
        else:
            inputs["threads"] = threads(self.study, job)
        if job.nodes > 1:
            inputs["hosts"] = digest(settings.hosts[: job.nodes])
        return plain(inputs | self._platform)

    def why_stale(self, job: Job) -> str | None:
        """Say why the job's record is stale, or None.

        A failed check counts as a result, but a crash does not.
        """
        path = self.study.results / job.key / "record.json"
        try:
            old = record.read(path)
        except FileNotFoundError:
            return "not run yet"
        except record.RecordError:
            return "its record is damaged"
        if old["status"] == "crashed":
            return "it crashed"
        if not old.get("inputs"):
            return "it was run without a fingerprint"
        changes = self.changes(job, old)
        changed = changes.work + changes.machine
        return f"changed: {listed(changed, _MOST_NAMED)}" if changed else None

    def changes(self, job: Job, old: Record) -> InputChanges:
        now, then = self.inputs(job), old.get("inputs", {})
        changed = [name for name in now | then if now.get(name) != then.get(name)]
        only_redrawn = "experiment code" not in changed  # so at most FIGURES or TABLES did
        changed = [name for name in changed if name != "experiment code"]
        if only_redrawn and "experiment file" in changed:
            changed.remove("experiment file")
        of_machine = set(_MACHINE_INPUTS)
        for kind in ("hub revisions", "commits"):
            revisions = now.get(kind, {}).items()
            if all(new in (None, then.get(kind, {}).get(name)) for name, new in revisions):
                of_machine.add(kind)  # no revision changed, but this machine lacks one
        changes = InputChanges(
            work=[name for name in changed if name not in of_machine],
            machine=[name for name in changed if name in of_machine],
        )
        if any(self.worker_code.get(name) != was for name, was in old.get("code", {}).items()):
            changes.work.append("worker code")
        for name, was in old.get("sources", {}).items():
            if only_redrawn and was == then.get("experiment file") and name == job.uses:
                continue
            content = self._source_digest(name, old)
            if content is None and name.startswith(("/", "~")):
                changes.machine.append(name)  # code outside the study, which this machine lacks
            elif content != was:
                changes.work.append(name)
        for name, is_here in dict.fromkeys(self._read_files.changed(old)):
            (changes.work if is_here else changes.machine).append(name)
        changes.work.extend(self._changed_secrets(job, old))
        changes.machine.extend(self._changed_packages(old["environment"]))
        return changes

    @cached_property
    def worker_code(self) -> dict[str, str]:
        """The digest of each of torchrig's files. A record keeps those that its job imported."""
        return {name: code_digest(file) for name, file in locations.code_files().items()}

    def _source_digest(self, name: str, old: Record) -> str | None:
        """Hash a file that a job imported, looking it up on Python's search path again."""
        root = old.get("roots", {}).get(name)
        if root not in old.get("searched", []) or old["environment"].get("runtime") != "host":
            digests = [*map(self._named_digest, self._read_files.places_of(name, old))]
            return next((each for each in digests if each != old["sources"][name]), digests[0])
        relative = Path(name).relative_to(root)
        for folder in self._search_path:
            if (file := self.study.root / folder / relative).is_file():
                return self._digest(file)
        return None if name.startswith(("/", "~")) else self._named_digest(name)

    @cached_property
    def _search_path(self) -> list[str]:
        """The `sys.path` that a job gets.

        It runs with `python -P`, which omits the script's folder.
        """
        given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        return [
            folder for folder in (*given, *sys.path[0 if sys.flags.safe_path else 1 :]) if folder
        ]

    def _changed_secrets(self, job: Job, old: Record) -> list[str]:
        then = old.get("secrets", {})
        if not then:
            return []
        now = job_secrets.fingerprints(self.study, job, salt_of(min(then.values())))  # one for all
        return [f"the secret {name}" for name in then if now.get(name, then[name]) != then[name]]

    def _changed_packages(self, environment: Record) -> list[str]:
        if environment.get("runtime") != "host":
            return []
        changed, builds = [], environment.get("builds", {})
        for name, version in environment.get("packages", {}).items():
            if self.runtime is None and self._version(name) is None:
                continue  # a scheduler's submitting host need not have the nodes' packages
            if self._version(name) != version or self._build(name) != builds.get(name):
                changed.append(name)
        return changed

    @cached_property
    def _platform(self) -> dict[str, Any]:
        settings, runtime = self.study.settings, self.runtime
        name = runtime.name if runtime else settings.runtime
        found: dict[str, Any] = {"runtime": name, "variables": recorded_variables()}
        if name != "host":
            found["run_args"] = digest(settings.container.run_args)
            found["image"] = runtime.image_id if runtime else self._image_on_nodes()
        if runtime is None:
            return found | self.submitted
        if name == "host":
            found["python"] = platform.python_version()
            if preloaded := os.environ.get("LD_PRELOAD", "").replace(":", " ").split():
                found["LD_PRELOAD"] = [[Path(n).name, self._named_digest(n)] for n in preloaded]
        gpus = [] if settings.device == "cpu" else machine.gpus_to_use()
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
        container = self.study.settings.container
        name = image_name(container, cuda.allowed(container)[0])  # whatever GPUs this host has
        return self._named_digest(name) or name  # a .sif file lies on the shared file system

    def _named_digest(self, name: str) -> str | None:
        return self._digest(locations.unresolved(name, self.study.root))

    def _read_digest(self, path: Path) -> str | None:
        return cached_digest(path, self.study.root) if path.exists() else None


_allowed_cores = cache(machine.allowed_cores)


def _installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
