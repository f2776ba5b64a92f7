"""Fingerprints: the inputs that a result depends on, and which of them have changed.

A record stores its job's inputs. Some are known before the job runs, such as its parameters and the
hardware. Others are known only afterwards: the code that it imported and the files that it read. A
record is stale if any of them differs today. Each change is either to the work or to the machine,
since a result from another machine may still be reused.
"""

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
_LEFT_OUT_IF_EMPTY = ("commits", "models", "every GPU", "peak_tflops")
_MOST_NAMED = 50  # changes in one message, since a data set may have thousands


@dataclass(frozen=True)
class InputChanges:
    """The inputs that changed since a record: those of the work, and those of the machine."""

    work: list[str]
    machine: list[str]


def threads(study: Study, job: Job) -> int:
    """Return the number of cores that a job may use on this host."""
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
    """Takes today's fingerprints of a study's jobs, and compares them with stored records."""

    def __init__(
        self, study: Study, runtime: Runtime | None, submitted: Mapping[str, Any] | None = None
    ) -> None:
        """Pass no `runtime` if a scheduler picks the machine, which is then unknown here.

        `submitted` then holds the inputs that only the submitting process knows.
        """
        self.study = study
        self.runtime = runtime
        self.submitted = dict(submitted or {})

        # Jobs share most of their inputs, so each is looked up once.
        self._digest = cache(self._read_digest)
        self._measuring_digest = cache(measuring_digest)
        self._version = cache(_installed_version)
        self._build = cache(sources.build_of)
        self._commit = cache(checkouts.resolve)
        self._read_files = ReadFiles(study)

    def inputs(self, job: Job) -> dict[str, Any]:
        """Return the inputs that are known before the job runs."""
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
        for optional in _LEFT_OUT_IF_EMPTY:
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
        """Say why the job's record is stale, or return None if it is current.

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
        """Name everything that differs between the job as it would run today and a record."""
        now = self.inputs(job)
        then = old.get("inputs", {})
        # An edit to an experiment file's FIGURES or TABLES changes the input "experiment file",
        # but not "experiment code", and so leaves its measurements current.
        measures_the_same = now.get("experiment code") == then.get("experiment code")

        changes = InputChanges(work=[], machine=[])
        for name in now | then:
            if now.get(name) == then.get(name) or name == "experiment code":
                continue
            if name == "experiment file" and measures_the_same:
                continue
            if name in _MACHINE_INPUTS or _only_lacks_revisions(name, now, then):
                changes.machine.append(name)
            else:
                changes.work.append(name)

        old_code = old.get("code", {})
        if any(self.worker_code.get(name) != old_code[name] for name in old_code):
            changes.work.append("worker code")

        for name, old_digest in old.get("sources", {}).items():
            is_experiment_file = name == job.uses and old_digest == then.get("experiment file")
            if is_experiment_file and measures_the_same:
                continue
            new_digest = self._source_digest(name, old)
            if new_digest is None and name.startswith(("/", "~")):
                changes.machine.append(name)  # code outside the study, which this machine lacks
            elif new_digest != old_digest:
                changes.work.append(name)

        for name, is_here in dict.fromkeys(self._read_files.changed(old)):
            if is_here:
                changes.work.append(name)
            else:
                changes.machine.append(name)

        changes.work.extend(self._changed_secrets(job, old))
        changes.machine.extend(self._changed_packages(old["environment"]))
        return changes

    @cached_property
    def worker_code(self) -> dict[str, str]:
        """The digest of each of torchrig's files. A record keeps those that its job imported."""
        return {name: code_digest(file) for name, file in locations.code_files().items()}

    def _source_digest(self, name: str, old: Record) -> str | None:
        """Hash the file that the job would import today in place of its source file `name`.

        A record's `roots` has the folder from which each source was imported, and `searched` lists
        the roots that were on Python's search path. The result is None if there is no such file.
        """
        import_root = old.get("roots", {}).get(name)
        was_on_search_path = import_root in old.get("searched", [])
        if was_on_search_path and old["environment"].get("runtime") == "host":
            # Another file may shadow it today, so it is looked up as Python would.
            relative = Path(name).relative_to(import_root)
            for folder in self._search_path:
                file = self.study.root / folder / relative
                if file.is_file():
                    return self._digest(file)
            return None if name.startswith(("/", "~")) else self._named_digest(name)

        old_digest: str = old["sources"][name]
        for place in self._read_files.places_of(name, old):
            if self._named_digest(place) != old_digest:
                return self._named_digest(place)
        return old_digest

    @cached_property
    def _search_path(self) -> list[str]:
        """The `sys.path` that a job gets. Under `python -P` it lacks the script's folder."""
        python_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        inherited = sys.path if sys.flags.safe_path else sys.path[1:]
        return [folder for folder in (*python_path, *inherited) if folder]

    def _changed_secrets(self, job: Job, old: Record) -> list[str]:
        then = old.get("secrets", {})
        if not then:
            return []
        salt = salt_of(min(then.values()))  # a record's secrets share their salt
        now = job_secrets.fingerprints(self.study, job, salt)
        return [f"the secret {name}" for name in then if name in now and now[name] != then[name]]

    def _changed_packages(self, environment: Record) -> list[str]:
        """Name the packages with another version or build. In a container, its image id tells."""
        if environment.get("runtime") != "host":
            return []
        changed = []
        builds = environment.get("builds", {})
        for name, version in environment.get("packages", {}).items():
            if self.runtime is None and self._version(name) is None:
                continue  # a scheduler's submitting host need not have the nodes' packages
            if self._version(name) != version or self._build(name) != builds.get(name):
                changed.append(name)
        return changed

    @cached_property
    def _platform(self) -> dict[str, Any]:
        """The inputs that say where jobs run. They are the same for all of a study's jobs."""
        settings = self.study.settings
        runtime_name = self.runtime.name if self.runtime else settings.runtime
        inputs: dict[str, Any] = {"runtime": runtime_name, "variables": recorded_variables()}
        if runtime_name != "host":
            inputs["run_args"] = digest(settings.container.run_args)
            inputs["image"] = self.runtime.image_id if self.runtime else self._image_on_nodes()
        if self.runtime is None:
            return inputs | self.submitted

        if runtime_name == "host":
            inputs["python"] = platform.python_version()
            preloaded = os.environ.get("LD_PRELOAD", "").replace(":", " ").split()
            if preloaded:
                inputs["LD_PRELOAD"] = [
                    [Path(library).name, self._named_digest(library)] for library in preloaded
                ]
        inputs["hardware"] = _describe_hardware(settings.device)
        return inputs

    def _image_on_nodes(self) -> str:
        """Identify the image of a scheduler's nodes: by its digest if it is a file, or by name."""
        container = self.study.settings.container
        newest_build = cuda.allowed(container)[0]  # so the name is not up to this host's GPUs
        name = image_name(container, newest_build)
        return self._named_digest(name) or name  # a .sif file lies on the shared file system

    def _named_digest(self, name: str) -> str | None:
        """Hash the file or folder that a config or a record names. None if it is not here."""
        return self._digest(locations.unresolved(name, self.study.root))

    def _read_digest(self, path: Path) -> str | None:
        return cached_digest(path, self.study.root) if path.exists() else None


_allowed_cores = cache(machine.allowed_cores)


def _only_lacks_revisions(name: str, now: dict[str, Any], then: dict[str, Any]) -> bool:
    """Say whether an input differs only because this machine lacks a hub model or a commit."""
    if name not in ("hub revisions", "commits"):
        return False
    old_revisions = then.get(name, {})
    return all(
        revision is None or revision == old_revisions.get(key)
        for key, revision in now.get(name, {}).items()
    )


def _describe_hardware(device: str) -> dict[str, Any]:
    gpus = [] if device == "cpu" else machine.gpus_to_use()
    cards = Path("/sys/class/drm").glob("card?/device/device")
    return {
        "cpu": machine.cpu_name(),
        "flags": digest(sorted(machine.cpu_flags()))[:12],
        "memory_gib": round(machine.memory_bytes() / 2**30),
        "gpus": [[gpu.name, gpu.driver, gpu.memory_mib] for gpu in gpus],
        "cards": sorted(card.read_text().strip() for card in cards),
    }


def _installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
