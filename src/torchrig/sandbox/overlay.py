"""Gives a process a root of its own, in which overlayfs lies over every file system.

An overlay shows a real folder, the lower layer, and sends each change to another folder, the upper
layer. The kernel copies a file up only when it is opened for writing. One overlay covers one file
system, so we build a new root with an overlay for each mount. The paths in it are the real ones.

To cover a path is to show it in the new root, in such a way that no write reaches the real files.
To uncover a path is to mount the real one on top again.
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

# Root lays an overlay only over these. The kernel copies files up with root's rights, and a network
# file system often treats root as the user `nobody`.
_LOCAL_FILE_SYSTEMS = ("btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs")
# A renamed folder or a changed mode copies no data, and nothing is ever synced to the disk.
_OPTIONS_FOR_ROOT = ("redirect_dir=on,metacopy=on,index=off,volatile",)
_OPTIONS_FOR_A_USER = ("userxattr,volatile", "userxattr", "index=off")  # for ever older kernels
_PATH_NOTE = "path"  # the file in a layer's folder that says what it lies over


class Overlays:
    """Builds the new root folder, and later finds the files that were written in it.

    For the user root, this either covers every mount or fails with OSError. An ordinary user's
    overlays fall short in ways that cannot be foreseen, so a folder that cannot get one is made
    read-only.
    """

    def __init__(self, layout: Layout, *, as_ordinary_user: bool) -> None:
        self._layout = layout
        self._as_ordinary_user = as_ordinary_user
        # Both kinds of overlay may be tried in one trial, so their folders have different names.
        self._prefix = "user" if as_ordinary_user else "root"
        self._root = f"{layout.copies}/{self._prefix}"
        self._mounts = mounts.visible_mounts()
        self._layer_count = 0

    def enter(self, blocked_programs: list[str]) -> None:
        """Move this process into the new root, where `blocked_programs` cannot be run."""
        mounts.enter_own_namespace(as_ordinary_user=self._as_ordinary_user)
        os.mkdir(self._root)
        mounts.bind(self._root, self._root)  # only a mount can become the root
        self._cover("/")
        self._uncover_folders_written_in_place()
        self._hide_copies()
        for program in blocked_programs:
            mounts.bind(os.devnull, self._root + program)
        self._uncover_sockets()
        mounts.make_root(self._root)

    def written(self) -> dict[str, str]:
        """Map the path of each file that was written to where it is stored."""
        written = {}
        for copies in {self._layout.copies, self._layout.copies_in_memory}:
            for note in Path(copies).glob(f"{self._prefix}-*/{_PATH_NOTE}"):
                upper = note.with_name("upper")
                covered = Path(os.fsdecode(note.read_bytes()))
                for file in upper.rglob("*"):
                    if file.is_symlink() or file.is_file():
                        written[str(covered / file.relative_to(upper))] = str(file)
        return written

    def _uncover_folders_written_in_place(self) -> None:
        folders = [self._layout.channel]
        # Root's overlay holds the temporary folder too, so that files can be renamed out of it.
        if self._as_ordinary_user:
            folders.append(self._layout.temporary)
        folders += self._layout.caches
        for folder in folders:
            mounts.bind(folder, self._root + folder)

    def _hide_copies(self) -> None:
        """Mount a harmless folder over the upper layers, which an overlay refuses to show."""
        for folder in (self._layout.copies, self._layout.copies_in_memory):
            mounts.bind_read_only(self._layout.temporary, self._root + folder)

    def _uncover_sockets(self) -> None:
        """Show the real sockets, since one that is seen through an overlay has nobody listening."""
        for path in _listening_sockets():
            with contextlib.suppress(OSError):
                mounts.bind(path, self._root + path)

    def _cover(self, path: str) -> None:
        """Show the real `path`, and all that is mounted below it, at its place in the new root."""
        inner_mounts = self._mounts_directly_below(path)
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
        """Lay an overlay over `path`, or show it read-only where that is impossible but safe."""
        mount = self._mounts.get(path)
        if not os.path.isdir(path):
            mounts.bind_read_only(path, self._root + path)
        elif self._as_ordinary_user:
            try:
                self._mount_overlay(path)
            except OSError:
                mounts.bind_read_only(path, self._root + path)
        elif mount is None or mount.file_system in _LOCAL_FILE_SYSTEMS:
            self._mount_overlay(path)
        elif mount.is_read_only:
            mounts.bind_read_only(path, self._root + path)
        else:
            raise os_error(errno.EREMOTE)

    def _cover_each_entry(self, folder: str) -> None:
        """Rebuild `folder` in the new root, and cover its entries one by one.

        Linux lets no ordinary user lay an overlay over a folder that has a mount below it.
        """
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

    def _mount_overlay(self, path: str) -> None:
        """Make a new upper layer for `path`, and mount it with the first options that work."""
        is_memory = path == os.path.realpath(SHARED_MEMORY)
        copies = self._layout.copies_in_memory if is_memory else self._layout.copies
        self._layer_count += 1
        layer = Path(copies, f"{self._prefix}-{self._layer_count}")
        upper = layer / "upper"
        work = layer / "work"
        work.mkdir(parents=True)
        upper.mkdir()
        upper.chmod(stat.S_IMODE(os.stat(path).st_mode) | stat.S_IRWXU)
        (layer / _PATH_NOTE).write_bytes(os.fsencode(path))
        choices = _OPTIONS_FOR_A_USER if self._as_ordinary_user else _OPTIONS_FOR_ROOT
        for options in choices:
            with contextlib.suppress(OSError):
                mounts.mount_overlay(
                    lower=path,
                    upper=str(upper),
                    work=str(work),
                    target=self._root + path,
                    options=options,
                )
                return
        raise os_error(errno.EINVAL)

    def _mounts_directly_below(self, folder: str) -> list[str]:
        """List the mounts below `folder` that are not below another one of them."""
        below = [path for path in self._mounts if path != folder and is_within(path, folder)]
        return [
            path
            for path in below
            if not any(other != path and is_within(path, other) for other in below)
        ]


def _listening_sockets() -> set[str]:
    """Return the paths at which services listen, such as the GPU's daemons and user lookup."""
    paths = set()
    for line in read_text(Path("/proc/net/unix")).splitlines():
        last_column = line.split(maxsplit=7)[-1]  # the eighth is the path, if the socket has one
        if last_column.startswith("/"):
            paths.add(os.path.realpath(last_column))
    return paths
