"""Fingerprints of the files that a job has read: a record's `reads` and `read_folders`.

Small files are known by their content. Large ones are known by their size and time, and the many
files of a data set by one digest for each folder, so that planning stays quick.

A file's *ending* is its suffix, such as `.jpg`. used_files.py writes these fields of the record.
"""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypedDict

from torchrig.core import locations
from torchrig.core.files import digest, file_digest
from torchrig.core.record import Record
from torchrig.study.config.jobs import Study
from torchrig.study.inputs import digests

BY_SIZE_AND_TIME = "size-and-time:"
CHANGED_WHILE_RUNNING = "changed while the job ran"  # a fingerprint that no file has
# What a folder's fingerprint covers:
NAMES = "names"  # the names of its files with one ending
FILES = "files"  # their names, sizes and times
STUDY = "study"  # the names, sizes and times of all the study's files
FOLDERS = "/"  # as an ending, this stands for the folders within a folder


class ReadFolder(TypedDict):
    """An item of a record's `read_folders`: the fingerprint of a folder's files with one ending."""

    folder: str
    ending: str
    covers: str  # NAMES, FILES or STUDY
    digest: str


def by_size_and_time(stat: os.stat_result) -> str:
    return f"{BY_SIZE_AND_TIME}{stat.st_size}:{stat.st_mtime_ns}"


def label(read: ReadFolder) -> str:
    """Name a folder's files for a message, as in `data/*.jpg`."""
    if read["covers"] == STUDY:
        return "a file of the study"
    return pattern(read["folder"], read["ending"])


def pattern(folder: str, ending: str) -> str:
    return Path(folder, f"*{ending}").as_posix()


def files_in(folder: Path, ending: str) -> "list[os.DirEntry[str]]":
    with os.scandir(folder) as entries:
        alike = [entry for entry in entries if os.path.splitext(entry.name)[1] == ending]  # noqa: PTH122
    return sorted((entry for entry in alike if entry.is_file()), key=lambda entry: entry.name)


class ReadFiles:
    """Takes the fingerprints that files have today. Each is taken once, since jobs share files."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._known: dict[tuple[str, ...], str | None] = {}

    def changed(self, record: Record) -> Iterator[tuple[str, bool]]:
        """Yield (name, is_here) for each file or folder that has changed since `record`.

        `is_here` is false if the only change is that this machine lacks it.
        """
        for recorded_name, then in record.get("reads", {}).items():
            for name in self.places_of(recorded_name, record):
                now = self.file_fingerprint(name, like=then)
                if now != then:
                    is_here = now is not None or then == CHANGED_WHILE_RUNNING
                    yield recorded_name, is_here

        for name in record.get("absent", []):  # the job looked for these, and did not find them
            if self.path(name).is_file():
                yield name, True

        for read in record.get("read_folders", []):
            for name in self.places_of(read["folder"], record):
                now = self.folder_fingerprint(name, read["ending"], read["covers"])
                if now != read["digest"]:
                    yield label(read), now is not None

    def places_of(self, name: str, record: Record) -> list[str]:
        """List where the job might find a recorded file today.

        A record has the absolute name of a file outside the study. The job may have opened it as
        `../data`, which is another file if the study has been copied elsewhere.
        """
        old_root = self.path(record.get("study", ""))
        is_in_study = not name.startswith(("/", "~"))
        if old_root == self._study.root or is_in_study:
            return [name]
        relative = os.path.relpath(self.path(name), old_root)
        return [place for place in (name, relative) if self.path(place).exists()] or [name]

    def file_fingerprint(self, name: str, like: str) -> str | None:
        """Take a fingerprint of the same kind as `like`. A file that is not here has none."""
        path = self.path(name)
        if like.startswith(BY_SIZE_AND_TIME):
            return self._once(lambda: by_size_and_time(path.stat()), name, BY_SIZE_AND_TIME)
        content = self._once(lambda: file_digest(path), name)
        if content and like.startswith(digests.SALTED):
            return digests.salted(content, digests.salt_of(like))
        return content

    def folder_fingerprint(self, name: str, ending: str, covers: str) -> str | None:
        """Take a folder's fingerprint. A folder that is not here has none."""

        def fingerprint() -> str:
            files: dict[str, Any]
            if covers == STUDY:
                files = digests.files_below(self._study.root, skip=self._is_ours_or_venv)
            elif ending == FOLDERS:
                entries = sorted(self.path(name).iterdir())
                files = {entry.name: entry for entry in entries if entry.is_dir()}
            else:
                files = {entry.name: entry for entry in files_in(self.path(name), ending)}

            if covers == NAMES:
                return digest("\n".join(files))
            lines = [f"{key} {by_size_and_time(file.stat())}" for key, file in files.items()]
            return digest("\n".join(lines))

        return self._once(fingerprint, name, ending, covers)

    def path(self, name: str) -> Path:
        return locations.unresolved(name, self._study.root)

    def _is_ours_or_venv(self, path: Path) -> bool:
        root = self._study.root
        ours = (self._study.results, root / "config/config.yaml", root / "Snakefile")
        return path in ours or (path.is_dir() and (path / "pyvenv.cfg").exists())

    def _once(self, fingerprint: Callable[[], str], *key: str) -> str | None:
        """Return `fingerprint()`, cached under `key`, or None if its files cannot be read."""
        if key not in self._known:
            try:
                self._known[key] = fingerprint()
            except OSError:
                self._known[key] = None
        return self._known[key]
