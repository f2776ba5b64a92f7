"""Digests of files and folders, without reading the large ones on every run."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from torchrig.core.files import digest, file_digest, write_atomic

STATE = Path(".snakemake/torchrig")  # caches only: deleting it changes no decision
LARGE_BYTES = 2**24
SALTED = "salted:"
_NOT_CONTENT = (".git", ".snakemake", "__pycache__")
_SALTING_ROUNDS = 20_000


def cached_digest(path: Path, root: Path) -> str:
    """The digest of a file's content, or of the names and contents of a folder's files."""
    if path.is_dir():
        return _remembered(files_below(path).values(), root, lambda: content_digest(path))
    if path.stat().st_size < LARGE_BYTES:
        return file_digest(path)
    return _remembered([path], root, lambda: file_digest(path))


def content_digest(path: Path) -> str:
    if path.is_dir():
        return digest({name: file_digest(file) for name, file in files_below(path).items()})
    return file_digest(path)


def salted(plain_digest: str, salt: str) -> str:
    """For a file that holds a secret, whose plain digest would let guesses be tried quickly."""
    key = hashlib.pbkdf2_hmac("sha256", plain_digest.encode(), salt.encode(), _SALTING_ROUNDS)
    return f"{SALTED}{salt}:{key.hex()}"


def salt_of(salted_digest: str) -> str:
    return salted_digest.split(":")[1]


def files_below(folder: Path, skip: Callable[[Path], bool] = lambda _: False) -> dict[str, Path]:
    """List a folder's files by their names within it. Each folder is entered once, links or not."""
    files, entered = {}, set()
    for top, folders, names in os.walk(folder, followlinks=True):
        entered.add(Path(top).resolve())
        inner = (Path(top, name) for name in sorted(folders) if name not in _NOT_CONTENT)
        folders[:] = [each.name for each in inner if not (each.resolve() in entered or skip(each))]
        within = Path(top).relative_to(folder).as_posix()
        for name in names:
            if (file := Path(top, name)).is_file() and not skip(file):
                files[f"{within}/{name}".removeprefix("./")] = file
    return dict(sorted(files.items()))


def _remembered(files: Iterable[Path], root: Path, compute: Callable[[], str]) -> str:
    stats = {str(file): file.stat() for file in files}
    # A file changed within the clock's resolution could change again under the same times.
    if any(time.time() - stat.st_ctime < 2 for stat in stats.values()):
        return compute()
    identity = [
        f"{path} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        for path, stat in stats.items()
    ]
    note = root / STATE / "digests" / digest(identity)
    if note.exists():
        return note.read_text()
    computed = compute()
    with contextlib.suppress(OSError):
        write_atomic(note, computed)
    return computed
