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
    parent = (parent or Path(tempfile.gettempdir())).resolve()
    # On a shared file system, another host's locks may not be visible.
    prefix = f"torchrig-{digest([socket.gethostname(), os.getuid()])[:4]}-"
    for lock in parent.glob(f"{prefix}*/{LOCK}"):
        if not lock.parent.is_symlink() and parent_watchdog.is_locked(lock) is False:
            remove(lock.parent)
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
    """Remove a folder, even with read-only ones in it. Its lock goes after those."""
    for top, names, _ in os.walk(folder):
        for inner in (Path(top, name) for name in names):
            if not inner.is_symlink():
                with contextlib.suppress(OSError):
                    inner.chmod(0o700)
    for inner in list(folder.glob("*/")):  # rmtree follows no link
        shutil.rmtree(inner, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
