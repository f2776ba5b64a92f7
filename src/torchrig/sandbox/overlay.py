"""Gives a process a root of its own, in which overlayfs lies over every file system.

The paths are the real ones. The kernel sets each change aside, and copies a file only when it is
opened for writing.
"""

import contextlib
import errno
import os
import stat
from pathlib import Path

from torchrig.core.files import is_within, read_text
from torchrig.sandbox.kernel import mounts
from torchrig.sandbox.kernel.libc import os_error
from torchrig.sandbox.layout import KERNEL_FOLDERS, SHARED_MEMORY, Layout

# Over a network, root is often nobody, and the kernel copies files with root's rights.
_LOCAL_FILE_SYSTEMS = ("btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs")
# A renamed folder or a changed mode copies no data, and nothing is ever synced to the disk.
_OPTIONS_FOR_ROOT = ("redirect_dir=on,metacopy=on,index=off,volatile",)
_OPTIONS_FOR_A_USER = ("userxattr,volatile", "userxattr", "index=off")  # for ever older kernels
_PATH_NOTE = "path"  # the file in a layer's folder that says what it lies over


class Overlays:
    """Root either covers everything, or fails with OSError.

    An ordinary user's overlays fall short in ways that cannot be foreseen, so there a folder that
    cannot be covered is made read-only.
    """

    def __init__(self, layout: Layout, *, as_ordinary_user: bool) -> None:
        self._layout = layout
        self._as_ordinary_user = as_ordinary_user
        self._name = "user" if as_ordinary_user else "root"
        self._root = f"{layout.copies}/{self._name}"
        self._mounts = mounts.visible_mounts()
        self._layers = 0

    def enter(self, unusable: list[str]) -> None:
        """Move this process into the new root, where the programs `unusable` cannot be run."""
        layout = self._layout
        mounts.enter_own_namespace(as_ordinary_user=self._as_ordinary_user)
        os.mkdir(self._root)
        mounts.bind(self._root, self._root)
        self._cover("/")
        # Root's overlay holds the temporary folder too, so that files can be renamed out of it.
        temporary = [layout.temporary] if self._as_ordinary_user else []
        for folder in (layout.channel, *temporary, *layout.caches):
            mounts.bind(folder, self._root + folder)
        # An overlay refuses to show its own upper layers, so any harmless folder hides them.
        for folder in (layout.copies, layout.copies_in_memory):
            mounts.bind_read_only(layout.temporary, self._root + folder)
        for program in unusable:
            mounts.bind(os.devnull, self._root + program)
        for path in _sockets():  # one that is seen through an overlay has nobody listening
            with contextlib.suppress(OSError):
                mounts.bind(path, self._root + path)
        mounts.make_root(self._root)

    def written(self) -> dict[str, str]:
        """Map the path of each file that was written to where it is stored."""
        written = {}
        for copies in {self._layout.copies, self._layout.copies_in_memory}:
            for note in Path(copies).glob(f"{self._name}-*/{_PATH_NOTE}"):
                upper, covered = note.with_name("upper"), Path(os.fsdecode(note.read_bytes()))
                for file in upper.rglob("*"):
                    if file.is_symlink() or file.is_file():
                        written[str(covered / file.relative_to(upper))] = str(file)
        return written

    def _cover(self, path: str) -> None:
        """Show the real `path`, and all that is mounted below it, at its place in the new root."""
        inner_mounts = self._next_mounts_below(path)
        if path in KERNEL_FOLDERS:
            mounts.bind(path, self._root + path)
            if is_within(SHARED_MEMORY, path) and os.path.isdir(SHARED_MEMORY):
                self._cover(os.path.realpath(SHARED_MEMORY))
        elif inner_mounts and self._as_ordinary_user:
            self._cover_each_entry(path)
        else:
            self._cover_one_mount(path)
            for inner in inner_mounts:
                self._cover(inner)

    def _cover_one_mount(self, path: str) -> None:
        if not os.path.isdir(path):
            mounts.bind_read_only(path, self._root + path)
        elif self._as_ordinary_user:
            try:
                self._overlay(path)
            except OSError:
                mounts.bind_read_only(path, self._root + path)
        elif (mount := self._mounts.get(path)) is None or mount.file_system in _LOCAL_FILE_SYSTEMS:
            self._overlay(path)
        elif mount.is_read_only:
            mounts.bind_read_only(path, self._root + path)
        else:
            raise os_error(errno.EREMOTE)

    def _cover_each_entry(self, folder: str) -> None:
        """Linux lets no ordinary user lay an overlay over a folder that has a mount below it."""
        try:
            entries = list(os.scandir(folder))
        except PermissionError:
            return
        for entry in entries:
            target = Path(self._root + entry.path)
            with contextlib.suppress(PermissionError, FileNotFoundError):
                if entry.is_symlink():
                    target.symlink_to(os.readlink(entry.path))
                    continue
                if entry.is_dir():
                    target.mkdir()
                else:
                    target.touch()
                self._cover(entry.path)

    def _overlay(self, path: str) -> None:
        is_memory = path == os.path.realpath(SHARED_MEMORY)
        copies = self._layout.copies_in_memory if is_memory else self._layout.copies
        self._layers += 1
        layer = Path(copies, f"{self._name}-{self._layers}")
        upper, work = layer / "upper", layer / "work"
        work.mkdir(parents=True)
        upper.mkdir()
        upper.chmod(stat.S_IMODE(os.stat(path).st_mode) | stat.S_IRWXU)
        (layer / _PATH_NOTE).write_bytes(os.fsencode(path))
        choices = _OPTIONS_FOR_A_USER if self._as_ordinary_user else _OPTIONS_FOR_ROOT
        for options in choices:
            with contextlib.suppress(OSError):
                mounts.overlay(path, str(upper), str(work), self._root + path, options)
                return
        raise os_error(errno.EINVAL)

    def _next_mounts_below(self, folder: str) -> list[str]:
        """The mounts below `folder` that are not below another one of them."""
        below = [path for path in self._mounts if path != folder and is_within(path, folder)]
        return [
            path
            for path in below
            if not any(other != path and is_within(path, other) for other in below)
        ]


def _sockets() -> set[str]:
    """The paths at which services listen, such as the GPU's daemons and the lookup of users."""
    paths = (line.split(maxsplit=7)[-1] for line in read_text(Path("/proc/net/unix")).splitlines())
    return {os.path.realpath(path) for path in paths if path.startswith("/")}
