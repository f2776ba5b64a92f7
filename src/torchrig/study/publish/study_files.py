"""The user's files that go into an archive, and a config that points to their copies."""

import re
from pathlib import Path
from typing import Any

import yaml

from torchrig.core import locations
from torchrig.core.record import Record
from torchrig.features.profiler.traces.readers.trace_files import files_in
from torchrig.study.config.jobs import Study
from torchrig.study.publish.chosen_files import ChosenFiles
from torchrig.study.publish.scrub import Scrubber

_LOCAL = ("results", "only", "hosts", "launcher", "secrets")  # keys for this machine alone
SCRIPT_PATH = re.compile(r"(?<=[\s:'\"])~?/[^\s:'\"]+\.(py|sh)\b")  # absolute, within a command


def archived_name(name: str) -> str:
    """Map a file's name in a record to its path within the archive's study/."""
    if name.startswith("~"):
        return Path("external", "home" + name[1:]).as_posix()
    if name.startswith("/"):
        return Path("external", name.lstrip("/")).as_posix()
    return name


class StudyFiles:
    """Says where each of the user's files goes in an archive, and rewrites the config to match."""

    def __init__(
        self, study: Study, records: list[Record], chosen: ChosenFiles, scrubber: Scrubber
    ) -> None:
        self.study = study
        self._scrubber = scrubber
        self._import_roots: set[str] = set()
        for record in records:
            self._import_roots.update(record.get("roots", {}).values())

        # The config may list a trace as a file or as a folder.
        self.traces = [self._path(name) for name in study.settings.traces]
        self.traces_against = [self._path(name) for name in study.settings.traces_against]
        listed = self.traces + self.traces_against
        self.trace_files = [file for path in listed for file in files_in(path)]
        self._archived = {*chosen.code, *chosen.declared, *listed}

    def place(self, path: Path) -> str:
        """Return a file's path within the archive's study/. External files keep their folders."""
        name = locations.shorten(path, self.study.root)
        if path.is_relative_to(self.study.root):
            return name
        folder = self._scrubber.scrub_text(str(Path(name).parent).encode()).decode()
        return archived_name(f"{folder}/{path.name}")

    def python_path(self) -> list[str]:
        """List the folders within study/ under which imports were found."""
        folders = set()
        for root in self._import_roots:
            # `place` takes a file, so it is asked about an imaginary one in that folder.
            file = self.place(locations.unresolved(root, self.study.root) / "file")
            folders.add(Path(file).parent.as_posix())
        return sorted(folders - {"."})

    def config(self) -> bytes:
        """Return the config as it ran, with overrides and defaults, and without unused entries."""
        config = self.study.settings.model_dump(exclude=set(_LOCAL))
        used = {
            "experiments": {job.name for job in self.study.jobs},
            "models": {name for job in self.study.jobs for name in job.named.models},
        }
        for key, names in used.items():
            config[key] = {name: value for name, value in config[key].items() if name in names}
        for key in ("experiments", "models", "traces", "traces_against"):
            config[key] = self._relocate(config[key])

        claims = []
        for claim in config["claims"]:
            if claim["experiment"] in used["experiments"]:
                claims.append({key: value for key, value in claim.items() if value is not None})
        config["claims"] = claims
        config |= self.study.presentation

        archive = config.pop("archive")  # not scrubbed, since the authors are meant to be named
        archive["files"] = self._relocate(archive["files"])
        return _yaml(self._scrubber.scrub_json(config)) + _yaml({"archive": archive})

    def _relocate(self, value: Any) -> Any:
        """Make the names of files in a config's value point to their archived copies."""
        if isinstance(value, dict):
            return {key: self._relocate(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._relocate(item) for item in value]
        if not isinstance(value, str):
            return value

        # The text may be FILE, FILE:FUNCTION, or a command that names a script.
        before_colon, _, after_colon = value.strip().rpartition(":")
        readings = ((value, ""), (before_colon, after_colon))
        for file, function in readings:
            try:
                if file and self._path(file) in self._archived:
                    new_name = self.place(self._path(file))
                    if new_name == Path(file).as_posix():
                        return value  # `./run.sh` must stay a command
                    return f"{new_name}:{function}" if function else new_name
            except (RuntimeError, ValueError, OSError):  # it is not a path
                continue
        return SCRIPT_PATH.sub(self._relocate_script, value)

    def _relocate_script(self, match: re.Match[str]) -> str:
        path = self._path(match[0])
        return self.place(path) if path in self._archived else match[0]

    def _path(self, name: str) -> Path:
        return locations.expand(name, self.study.root)


def _yaml(value: Any) -> bytes:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=10**6).encode()
