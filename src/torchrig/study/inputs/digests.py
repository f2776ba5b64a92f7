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
        return _compute_once(files_below(path).values(), root, lambda: content_digest(path))
    if path.stat().st_size < LARGE_BYTES:
        return file_digest(path)
    return _compute_once([path], root, lambda: file_digest(path))


def content_digest(path: Path) -> str:
    """Return the same digest as `cached_digest`, but always by reading the files."""
    if path.is_dir():
        return digest({name: file_digest(file) for name, file in files_below(path).items()})
    return file_digest(path)


def salted(plain_digest: str, salt: str) -> str:
    """Hash a secret's digest slowly, since the plain digest would let guesses be tried quickly."""
    key = hashlib.pbkdf2_hmac("sha256", plain_digest.encode(), salt.encode(), _SALTING_ROUNDS)
    return f"{SALTED}{salt}:{key.hex()}"


def salt_of(salted_digest: str) -> str:
    return salted_digest.split(":")[1]


def files_below(folder: Path, skip: Callable[[Path], bool] = lambda _: False) -> dict[str, Path]:
    """Map each file's path within `folder` to the file, without the paths that `skip` selects.

    Links are followed, but never to a folder that has been entered already.
    """
    files = {}
    entered = set()
    for top, subfolders, names in os.walk(folder, followlinks=True):
        entered.add(Path(top).resolve())
        paths = [Path(top, name) for name in sorted(subfolders) if name not in _NOT_CONTENT]
        # os.walk enters only the folders that remain in its list.
        subfolders[:] = [
            path.name for path in paths if not (path.resolve() in entered or skip(path))
        ]

        prefix = Path(top).relative_to(folder).as_posix()
        for name in names:
            file = Path(top, name)
            if file.is_file() and not skip(file):
                files[f"{prefix}/{name}".removeprefix("./")] = file
    return dict(sorted(files.items()))


def _compute_once(files: Iterable[Path], root: Path, compute: Callable[[], str]) -> str:
    """Return `compute()`, from a cache on disk for as long as none of `files` has changed."""
    stats = {str(file): file.stat() for file in files}
    # A file changed within the clock's resolution could change again under the same times.
    if any(time.time() - stat.st_ctime < 2 for stat in stats.values()):
        return compute()
    identity = [
        f"{path} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        for path, stat in stats.items()
    ]
    cache_file = root / STATE / "digests" / digest(identity)
    if cache_file.exists():
        return cache_file.read_text()
    computed = compute()
    with contextlib.suppress(OSError):
        write_atomic(cache_file, computed)
    return computed
