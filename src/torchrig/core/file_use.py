"""Notes which files a job reads, as it opens them, so that its result can depend on them.

The `note_` methods run for every file that is opened, so they only store strings and never touch
the disk. Paths are normalised and filtered once, at the end, in `summary`.
"""

import math
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torchrig.core import installed_files
from torchrig.core.files import is_within


class FileUse:
    """One process's use of files. A file that the job created before it read it is no input."""

    def __init__(self) -> None:
        self._first_read_s: dict[str, float] = {}  # by path
        self._created: set[str] = set()  # written from their start, so all content is the job's
        self._written: set[str] = set()  # written in any way
        self._looked_at: set[str] = set()  # the job asked whether these exist
        self._listed: set[str] = set()  # folders
        # For each link that the job made or file that it renamed, the old path by the new one.
        self._former_names: dict[str, str] = {}
        self.is_complete = True  # false if some program's reads could not be seen

    def note_open(self, path: str, flags: int) -> None:
        """Note that the absolute `path` was opened with these flags of `os.open`."""
        if path.startswith("/proc/") or flags & os.O_PATH:
            return
        self._note_access(path, flags)
        if self._former_names:
            former_name = self._former_name(path)
            if former_name:
                self._note_access(former_name, flags)

    def note_look(self, path: str) -> None:
        """Note that the job asked whether a file is there, as it does for optional settings."""
        self._looked_at.add(path)

    def note_new_name(self, new: str, old: str, *, replaces: bool = False) -> None:
        """Note a link or a rename. It may fail, so a later read counts for both names."""
        self._written.add(new)
        # An atomic write renames a file of the job's own over `new`, which is then its own too.
        is_jobs_own = old in self._written and old not in self._first_read_s
        if replaces and is_jobs_own:
            self._created.add(new)
        self._former_names[os.path.normpath(new)] = self._former_name(old) or old

    def summary(self, study: str, *, writes_are_real: bool = True) -> dict[str, Any]:
        """Describe the use of the user's own files, in the form that `joined` takes.

        `read` has the time of each file's first read, so that a later edit can be noticed. A file
        that the job has changed itself has None, unless its writes went to a sandbox. `listed` has
        the folders that the job listed and then read a file from. `sought` has the paths in the
        study that the job looked for or tried to read.
        """
        # Each collection is copied before it is iterated, since other threads may go on opening.
        written = _normalize_all(self._written) if writes_are_real else set()
        read = {}
        for opened_path, first_read_s in list(self._first_read_s.items()):
            path = _normalize(opened_path)
            if installed_files.is_users(path, study):
                read[path] = None if path in written else first_read_s

        folders_above_reads = set()
        for folder in {os.path.dirname(path) for path in read}:
            folders_above_reads.add(folder)
            folders_above_reads.update(map(str, Path(folder).parents))
        return {
            "read": read,
            "listed": sorted(folders_above_reads & _normalize_all(self._listed)),
            "sought": self._sought_paths(study),
            "is_complete": self.is_complete,
        }

    def emptied(self) -> list[str]:
        """List the files that were written from their start, and not appended to."""
        return sorted(_normalize_all(self._created))

    def _sought_paths(self, study: str) -> list[str]:
        """The paths in the study at which the job looked for something that it did not write."""
        tried = [path for path in (*self._looked_at, *self._first_read_s) if is_within(path, study)]
        paths = _normalize_all(tried) - _normalize_all(self._written)
        return sorted(path for path in paths if installed_files.is_users(path, study))

    def _note_access(self, path: str, flags: int) -> None:
        if flags & os.O_DIRECTORY:
            self._listed.add(path)
            return
        access_mode = flags & os.O_ACCMODE
        if access_mode != os.O_RDONLY:
            self._written.add(path)
        if flags & os.O_EXCL:  # this fails if the file exists, so it reads or empties none
            return
        if flags & os.O_TRUNC:
            self._created.add(path)
        elif access_mode != os.O_WRONLY and path not in self._created:
            self._first_read_s.setdefault(path, time.time())

    def _former_name(self, path: str) -> str | None:
        """What `path` was called before the job linked or renamed it, or a folder above it."""
        path = os.path.normpath(path)
        prefix = path
        while prefix:
            if prefix in self._former_names:
                return self._former_names[prefix] + path.removeprefix(prefix)
            prefix = prefix.rpartition("/")[0]
        return None


def joined(summaries: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Join the summaries of several processes."""
    read: dict[str, float | None] = {}
    listed: set[str] = set()
    sought: set[str] = set()
    is_complete = True
    for summary in summaries:
        for path, first_read in summary["read"].items():
            earlier = read.get(path, math.inf)
            if earlier is None or first_read is None:  # one of the processes has changed the file
                read[path] = None
            else:
                read[path] = min(earlier, first_read)
        listed.update(summary["listed"])
        sought.update(summary["sought"])
        is_complete &= summary["is_complete"]
    return {
        "read": read,
        "listed": sorted(listed),
        "sought": sorted(sought),
        "is_complete": is_complete,
    }


def _normalize(path: str) -> str:
    """Remove `.` and `..` from a path, and keep its links, so that a retargeted one is noticed.

    Only the part up to the last `..` is resolved, because `link/..` is not the link's own folder.
    """
    before, dots, after = path.rpartition("/../")
    if dots:
        path = f"{os.path.realpath(before + dots)}/{after}"
    return os.path.normpath(path)


def _normalize_all(paths: Iterable[str]) -> set[str]:
    return {_normalize(path) for path in list(paths)}
