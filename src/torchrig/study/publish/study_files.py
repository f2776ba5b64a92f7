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
    if not name.startswith(("/", "~")):
        return name
    return Path("external", name.replace("~", "home", name.startswith("~")).lstrip("/")).as_posix()


class StudyFiles:
    def __init__(
        self, study: Study, records: list[Record], chosen: ChosenFiles, scrubber: Scrubber
    ) -> None:
        self.study, self._scrubber = study, scrubber
        self._roots = {root for found in records for root in found.get("roots", {}).values()}
        self.listed = [self._path(name) for name in study.settings.traces]
        self.against = [self._path(name) for name in study.settings.traces_against]
        self.traces = [file for path in self.listed + self.against for file in files_in(path)]
        self._known = {*chosen.code, *chosen.declared, *self.listed, *self.against}

    def place(self, path: Path) -> str:
        """Return a file's path within the archive's study/. External files keep their folders."""
        name = locations.shorten(path, self.study.root)
        if path.is_relative_to(self.study.root):
            return name
        folder = self._scrubber.text(str(Path(name).parent).encode()).decode()
        return archived_name(f"{folder}/{path.name}")

    def python_path(self) -> list[str]:
        """The folders within study/ under which imports were found."""
        folders = (
            self.place(locations.unresolved(root, self.study.root) / "file") for root in self._roots
        )
        return sorted({Path(name).parent.as_posix() for name in folders} - {"."})

    def config(self) -> bytes:
        """Return the config as it ran: overrides merged, defaults filled in, unused entries
        dropped.
        """
        given = self.study.settings.model_dump(exclude=set(_LOCAL))
        names = {job.name for job in self.study.jobs}
        entries = {
            name: self._moved(entry)
            for name, entry in given["experiments"].items()
            if name in names
        }
        used = {name for job in self.study.jobs for name in job.named.models}
        models = {name: model for name, model in given["models"].items() if name in used}
        given |= {
            "models": self._moved(models),
            "experiments": entries,
            "traces": self._moved(given["traces"]),
            "traces_against": self._moved(given["traces_against"]),
        }
        given["claims"] = [
            {key: value for key, value in claim.items() if value is not None}
            for claim in given["claims"]
            if claim["experiment"] in names
        ]
        given |= self.study.presentation
        public = {"archive": given.pop("archive")}  # the authors are meant to be named
        public["archive"]["files"] = self._moved(public["archive"]["files"])
        return _yaml(self._scrubber.data(given)) + _yaml(public)

    def _path(self, name: str) -> Path:
        return locations.expand(name, self.study.root)

    def _moved(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._moved(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._moved(item) for item in value]
        if not isinstance(value, str):
            return value
        for file, function in ((value, ""), value.strip().rpartition(":")[::2]):
            try:
                if file and (path := self._path(file)) in self._known:
                    if self.place(path) == Path(file).as_posix():
                        return value  # `./run.sh` must stay a command
                    return ":".join(filter(None, [self.place(path), function]))
            except (RuntimeError, ValueError, OSError):  # it is not a path
                continue
        return SCRIPT_PATH.sub(lambda found: self._moved_script(found[0]), value)

    def _moved_script(self, file: str) -> str:
        return self.place(path) if (path := self._path(file)) in self._known else file


def _yaml(value: Any) -> bytes:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=10**6).encode()
