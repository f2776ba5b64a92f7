"""Which files a job has read, noted as it opens them."""

import math
import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torchrig.core import installed_files
from torchrig.core.files import is_within


class FileUse:
    """A file that the job made before it read it is no input, and so is left out."""

    def __init__(self) -> None:
        self._read: dict[str, float] = {}  # the time of the first read
        self._made: set[str] = set()
        self._written: set[str] = set()
        self._looked_at: set[str] = set()
        self._listed: set[str] = set()
        self._old_names: dict[str, str] = {}  # by the links and new names that the job has made
        self.is_complete = True  # false if some program's reads could not be seen

    def note_open(self, path: str, flags: int) -> None:
        """`path` is absolute. This runs for every file that is opened, so it touches no disk."""
        if path.startswith("/proc/") or flags & os.O_PATH:
            return
        self._note(path, flags)
        if self._old_names and (old_name := self._old_name(path)):
            self._note(old_name, flags)

    def note_look(self, path: str) -> None:
        """Note that the job asked whether a file is there, as it does for optional settings."""
        self._looked_at.add(path)

    def note_new_name(self, new: str, old: str, *, replaces: bool = False) -> None:
        """Note a link or a rename. It may fail, so a later read counts for both names."""
        self._written.add(new)
        if replaces and old in self._written and old not in self._read:
            self._made.add(new)
        self._old_names[os.path.normpath(new)] = self._old_name(old) or old

    def summary(self, study: str, *, writes_are_real: bool = True) -> dict[str, Any]:
        """Describe the user's files among them, for `joined`.

        `read` has the time of each file's first read, so that a later edit can be noticed. A file
        that the job has changed itself has None.
        """
        read = {}
        written = {*map(_normal, list(self._written))} if writes_are_real else set()
        for path, first_read in list(self._read.items()):  # other threads may go on opening
            if installed_files.is_users(normal := _normal(path), study):
                read[normal] = None if normal in written else first_read
        parents = {os.path.dirname(path) for path in read}
        folders = {str(each) for parent in parents for each in (parent, *Path(parent).parents)}
        listed = folders.intersection(map(_normal, list(self._listed)))
        return {
            "read": read,
            "listed": sorted(listed),
            "sought": self._sought(study),
            "is_complete": self.is_complete,
        }

    def _sought(self, study: str) -> list[str]:
        """The paths in the study at which the job looked for something that it did not write."""
        tried = [path for path in (*self._looked_at, *self._read) if is_within(path, study)]
        paths = {*map(_normal, tried)} - {*map(_normal, list(self._written))}
        return sorted(path for path in paths if installed_files.is_users(path, study))

    def _note(self, path: str, flags: int) -> None:
        if flags & os.O_DIRECTORY:
            self._listed.add(path)
            return
        if flags & os.O_ACCMODE != os.O_RDONLY:
            self._written.add(path)
        if flags & os.O_EXCL:  # this fails if the file is there, and so says nothing of it
            return
        if flags & os.O_TRUNC:
            self._made.add(path)
        elif flags & os.O_ACCMODE != os.O_WRONLY and path not in self._made:
            self._read.setdefault(path, time.time())

    def _old_name(self, path: str) -> str | None:
        """What `path` was called before the job linked or renamed it, or a folder above it."""
        path = start = os.path.normpath(path)
        while start:
            if start in self._old_names:
                return self._old_names[start] + path.removeprefix(start)
            start = start.rpartition("/")[0]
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
            read[path] = None if earlier is None or first_read is None else min(earlier, first_read)
        listed.update(summary["listed"])
        sought.update(summary["sought"])
        is_complete &= summary["is_complete"]
    return {
        "read": read,
        "listed": sorted(listed),
        "sought": sorted(sought),
        "is_complete": is_complete,
    }


def _normal(path: str) -> str:
    """Keep links, so that a retargeted one is noticed. But `link/..` is not the link's folder."""
    before, up, after = path.rpartition("/../")
    return os.path.normpath(f"{os.path.realpath(before + up)}/{after}" if up else path)
