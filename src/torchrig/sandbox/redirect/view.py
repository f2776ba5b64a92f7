"""The files as a guarded command sees them: the real ones, with its own changes laid over them.

A change is an entry in a table, which says where a name in a folder is now stored. A new or edited
file is stored among the trial's copies. A real file or folder that is only renamed stays where it
is, so nothing is copied for that. A folder is known by where it is stored, which never changes.
"""

import errno
import itertools
import os
import re
import shutil
import stat
import time
from functools import lru_cache
from typing import NamedTuple

from torchrig.core.files import is_within
from torchrig.sandbox.kernel.libc import os_error
from torchrig.sandbox.layout import KERNEL_FOLDERS, SHARED_MEMORY, Layout

_MOST_LINKS = 40  # in one path, as Linux allows
_OWN_PROCESS = ("/proc/self", "/proc/thread-self")
# These links lead to where an open file is stored, whatever has happened to its name.
_LINK_TO_AN_OPEN_FILE = re.compile(r"/proc/\d+/(task/\d+/)?(fd/\d+|cwd|root|exe)")


class Location(NamedTuple):
    """Where a path leads. "Stored" always means a path on the real disk.

    After the command has overwritten /runs/model.pt, `folder` is "/runs", `name` is "model.pt",
    `stored` is the path of the copy, and `is_unchanged` is False.
    """

    folder: str  # where the folder of its last name is stored
    name: str
    stored: str | None  # where it is stored, if it exists at all; None if it has been removed
    is_unchanged: bool  # the kernel, which knows of no change, would be led to the same place

    def require_stored(self) -> str:
        """Return where the entry is stored. If it is not there, raise as the kernel would."""
        if self.stored is None:
            raise os_error(errno.ENOENT)
        os.lstat(self.stored)
        return self.stored

    def exists(self) -> bool:
        return self.stored is not None and os.path.lexists(self.stored)


class _Folder(NamedTuple):
    """A folder that a walk has reached. It is remembered for later paths in the same folder."""

    stored: str
    is_unchanged: bool
    may_gain_links: bool  # if so, an earlier listing of its links cannot be trusted

    def is_surely_no_link(self, name: str) -> bool:
        """Whether a cached listing of the folder shows that `name` is no symbolic link."""
        if self.may_gain_links or name in ("", ".", ".."):
            return False
        links = _links_in(self.stored)
        return links is not None and name not in links


class View:
    """The table of the command's changes, and the lookup of paths through that table."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        # When the command last changed each folder. The real folder's time does not show that.
        self.changed_at_ns: dict[str, int] = {}
        self._copy_numbers = itertools.count()
        # The table: `_changes[folder][name]` is where that entry is stored, or None once removed.
        self._changes: dict[str, dict[str, str | None]] = {}
        # Its inverse: `_places[stored]` is the folder and the name that the command sees it under.
        self._places: dict[str, tuple[str, str]] = {}
        self._known_folders: dict[tuple[str, str], _Folder] = {}  # by a walk's start and path

    def locate(
        self, thread: int, start: str, path: str, *, follow: bool, for_writing: bool = False
    ) -> Location:
        """Walk along `path` from the stored folder `start`, as the kernel would for `thread`.

        `follow` says whether a link at the path's end is followed. A walk for reading may rely on
        what earlier walks have seen of the real folders, which keeps it fast on a network.
        """
        if not path:  # the call is on the descriptor itself
            folder, name = self._folder_and_name(start)
            return Location(folder, name, start, is_unchanged=True)
        head, slash, name = path.rpartition("/")
        parent_path = head + slash
        parent = None if for_writing else self._known_folders.get((start, parent_path))
        if parent is None:
            parent = self._locate_folder(thread, start, parent_path)
        # Most calls read a file that is neither changed nor a link, which needs no walk.
        if (
            not for_writing
            and parent.is_surely_no_link(name)
            and name not in self._changes.get(parent.stored, ())
        ):
            stored = f"{parent.stored.rstrip('/')}/{name}"
            return Location(parent.stored, name, stored, parent.is_unchanged)
        location = self._walk(thread, parent.stored, name or ".", follow=follow)
        return location if parent.is_unchanged else location._replace(is_unchanged=False)

    def path_of(self, stored: str) -> str:
        """Return the path under which the command sees what is stored there."""
        if stored in ("/", "") or not self._places:
            return stored
        folder, name = self._folder_and_name(stored)
        return os.path.join(self.path_of(folder), name)

    def path_at(self, location: Location) -> str:
        """Return the path under which the command sees this location."""
        return os.path.join(self.path_of(location.folder), location.name)

    def is_current(self, location: Location) -> bool:
        """Whether the location's name still leads to `location.stored`.

        It may not for an open file, whose name may since have been removed or replaced.
        """
        changes = self._changes.get(location.folder, {})
        return changes.get(location.name, location.stored) == location.stored

    def has_changes(self, folder: str) -> bool:
        return folder in self._changes

    def list_entries(self, folder: str) -> dict[str, int]:
        """List a stored folder, with the type of each entry as `stat.S_IFMT` gives it."""
        with os.scandir(folder) as real_entries:
            types = {entry.name: _type_of(entry) for entry in real_entries}
        for name, stored in self._changes.get(folder, {}).items():
            # A socket's file may have been removed by its stored path, which bypasses the table.
            if stored is None or not os.path.lexists(stored):
                types.pop(name, None)
            else:
                types[name] = stat.S_IFMT(os.lstat(stored).st_mode)
        return types

    def is_copy(self, stored: str) -> bool:
        layout = self.layout
        return is_within(stored, layout.copies) or is_within(stored, layout.copies_in_memory)

    def written(self) -> dict[str, str]:
        """Map the path of each file that the command has written to where it is stored."""
        written = {}
        for stored in self._places:
            if self.is_copy(stored) and (os.path.isfile(stored) or os.path.islink(stored)):
                written[self.path_of(stored)] = stored
        return written

    def new_copy_path(self, location: Location) -> str:
        """Name a place among the copies for a new entry at `location`."""
        is_in_memory = is_within(self.path_of(location.folder), SHARED_MEMORY)
        copies = self.layout.copies_in_memory if is_in_memory else self.layout.copies
        return f"{copies}/{next(self._copy_numbers)}-{location.name[-20:]}"

    def make_writable(self, location: Location, *, keep_content: bool = True) -> str:
        """Return where a file can be changed, after copying it if it is a real one."""
        stored = location.require_stored()
        if self.is_copy(stored) or self.layout.is_written_in_place(stored):
            return stored
        copy = self.new_copy_path(location)
        if keep_content:
            shutil.copyfile(stored, copy, follow_symlinks=False)
        else:
            os.close(os.open(copy, os.O_CREAT))
        shutil.copystat(stored, copy, follow_symlinks=False)
        self.put(location, copy)
        return copy

    def put(self, location: Location, stored: str | None) -> None:
        """Make the name at `location` stand for `stored`, or with None for nothing."""
        folder = location.folder
        name = location.name
        if location.stored is not None and self._places.get(location.stored) == (folder, name):
            del self._places[location.stored]
        changes = self._changes.setdefault(folder, {})
        changes[name] = stored
        self.changed_at_ns[folder] = time.time_ns()
        if stored is not None:
            self._places[stored] = folder, name
        elif not os.path.lexists(os.path.join(folder, name)):
            del changes[name]  # there is nothing to hide, and temporary files are many
        if any(path and _is_folder_or_link(path) for path in (location.stored, stored)):
            self._known_folders.clear()  # a folder or link has changed, so paths may lead elsewhere

    def _locate_folder(self, thread: int, start: str, path: str) -> _Folder:
        """Walk to a folder, and remember it unless it can change without the view's knowledge."""
        location = self._walk(thread, start, f"{path}.", follow=True)
        stored = location.require_stored()
        os.stat(f"{stored}/")  # this raises unless it is a folder
        is_in_place = self.layout.is_written_in_place(stored)
        may_change_unseen = is_in_place or path.startswith(KERNEL_FOLDERS)
        folder = _Folder(
            stored=stored,
            is_unchanged=location.is_unchanged,
            may_gain_links=may_change_unseen or self.is_copy(stored),
        )
        if not may_change_unseen:
            self._known_folders[start, path] = folder
        return folder

    def _folder_and_name(self, stored: str) -> tuple[str, str]:
        """Return the stored folder in which the command sees this entry, and its name there."""
        return self._places.get(stored) or os.path.split(stored)

    def _walk(self, thread: int, start: str, path: str, follow: bool) -> Location:
        """Resolve `path` one name at a time, looking in the table of changes before the disk.

        This is one loop with few calls, because the command waits for it at each write.
        """
        current = "/" if path.startswith("/") else start
        names = path.split("/")[::-1]  # the next one is last
        is_unchanged = True
        links_followed = 0
        while names:
            name = names.pop()
            if name in ("", "."):
                continue
            if name == "..":
                is_unchanged &= current not in self._places
                current = self._folder_and_name(current)[0]
                continue
            changes = self._changes.get(current, {})
            is_unchanged &= name not in changes
            stored = changes.get(name, f"{current.rstrip('/')}/{name}")
            if stored is None:  # the command has removed it
                if any(names):
                    raise os_error(errno.ENOENT)
                return Location(current, name, None, is_unchanged)

            # A link is always followed, except perhaps at the end of the path.
            target = _link_target(thread, stored) if names or follow else None
            if target is None:
                if not names:
                    return Location(current, name, stored, is_unchanged)
                current = stored
            elif _LINK_TO_AN_OPEN_FILE.fullmatch(stored):
                current = target if is_named_file(target) else stored
            else:  # an ordinary link, whose target's names are walked next
                links_followed += 1
                if links_followed > _MOST_LINKS:
                    raise os_error(errno.ELOOP)
                if target.startswith("/"):
                    current = "/"
                names += target.split("/")[::-1]
        folder, name = self._folder_and_name(current)
        return Location(folder, name, current, is_unchanged)


def _link_target(thread: int, stored: str) -> str | None:
    """Return a link's target, or None if it is no link. /proc/self leads to `thread`, not to us."""
    if stored in _OWN_PROCESS:
        return str(thread)
    try:
        return os.readlink(stored)
    except OSError:
        return None


def is_named_file(target: str) -> bool:
    """Whether a descriptor's link names a file, and not a pipe, a socket or a deleted file."""
    return target.startswith("/") and not target.endswith(" (deleted)")


def is_folder(stored: str) -> bool:
    return stat.S_ISDIR(os.lstat(stored).st_mode)


def _is_folder_or_link(stored: str) -> bool:
    return os.path.isdir(stored) or os.path.islink(stored)


@lru_cache(maxsize=2**16)
def _links_in(folder: str) -> frozenset[str] | None:
    """Return the names of the links in a real folder, or None if it is unreadable.

    One listing thus saves a look at each of the folder's files.
    """
    try:
        with os.scandir(folder) as entries:
            return frozenset(entry.name for entry in entries if entry.is_symlink())
    except OSError:
        return None


def _type_of(entry: "os.DirEntry[str]") -> int:
    if entry.is_file(follow_symlinks=False):
        return stat.S_IFREG
    if entry.is_dir(follow_symlinks=False):
        return stat.S_IFDIR
    return stat.S_IFLNK if entry.is_symlink() else 0  # 0 is "unknown", so programs call `stat`
