"""Temporary folders. Any that a killed process leaves behind is removed when the next is made."""

import contextlib
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torchrig.core import parent_watchdog
from torchrig.core.files import digest

LOCK = ".torchrig-in-use"


@contextlib.contextmanager
def temporary_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a new folder, which holds a locked file for as long as this process uses it."""
    parent = (parent or Path(tempfile.gettempdir())).resolve()
    # On a shared file system, another host's locks may not be visible.
    prefix = f"torchrig-{digest([socket.gethostname(), os.getuid()])[:4]}-"
    for lock in parent.glob(f"{prefix}*/{LOCK}"):
        if not lock.parent.is_symlink() and parent_watchdog.is_locked(lock) is False:
            remove(lock.parent)  # its process has died

    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    lock_file = parent_watchdog.acquire_lock(folder / "draft")
    (folder / "draft").rename(folder / LOCK)  # so that nobody ever sees it unlocked
    try:
        yield folder
    finally:
        remove(folder)
        if lock_file:
            lock_file.close()


def remove(folder: Path) -> None:
    """Remove a folder, even with read-only folders in it.

    The subfolders go before the lock file. If this is interrupted, the folder is therefore still
    recognised as one that was left behind.
    """
    for parent, subfolder_names, _ in os.walk(folder):
        for name in subfolder_names:
            subfolder = Path(parent, name)
            if not subfolder.is_symlink():
                with contextlib.suppress(OSError):
                    subfolder.chmod(0o700)

    for subfolder in list(folder.glob("*/")):  # rmtree follows no link
        shutil.rmtree(subfolder, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
