"""Writes an archive's zip file reproducibly, and unpacks one as untrusted input."""

import json
import os
import shutil
import stat
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

from torchrig.core import record
from torchrig.core.errors import RigError
from torchrig.core.files import file_digest
from torchrig.core.formatting import amount
from torchrig.report.results.records import Results

FORMAT = 1
SUMS = "SHA256SUMS"
MANIFEST = "manifest.json"
MAX_BYTES = 32 * 2**30  # unpacked
MAX_FILES = 200_000
MAX_PARSED_BYTES = 2**28  # of a record, the manifest or the checksums, which are read whole
_MODE_SHIFT = 16  # a zip keeps a file's Unix mode in the upper bits of `external_attr`


def files_of(folder: Path) -> dict[str, Path]:
    """Returns every file under `folder` by its name in an archive, sorted."""
    paths = [path for path in folder.rglob("*") if path.is_file()]
    files = {path.relative_to(folder).as_posix(): path for path in paths}
    return dict(sorted(files.items()))


def pack(folder: Path, target: Path) -> None:
    """Zips a folder. The same files always give the same bytes."""
    files = files_of(folder)
    _require_limits(len(files), sum(path.stat().st_size for path in files.values()), "The archive")

    with zipfile.ZipFile(target, "w") as zipped:
        for name, path in files.items():
            with path.open("rb") as source:
                is_a_script = name.startswith("study/") and source.read(2) == b"#!"
            mode = stat.S_IFREG | (0o755 if is_a_script else 0o644)
            info = zipfile.ZipInfo(name)  # dated 1980
            info.compress_type = zipfile.ZIP_DEFLATED
            info.file_size = path.stat().st_size
            info.external_attr = mode << _MODE_SHIFT
            with path.open("rb") as source, zipped.open(info, "w") as member:
                shutil.copyfileobj(source, member)

    with target.open("rb") as file:
        os.fsync(file.fileno())


def unpack(archive: Path, folder: Path) -> dict[str, Any]:
    """Unpacks an archive and returns its manifest.

    All names and sizes are checked before any write.
    """
    try:
        with zipfile.ZipFile(archive) as zipped:
            members = [info for info in zipped.infolist() if not info.is_dir()]
            _require_safe(members, archive, folder)
            for info in members:
                target = folder / info.filename
                target.parent.mkdir(parents=True, exist_ok=True)
                with zipped.open(info) as source, target.open("xb") as file:
                    shutil.copyfileobj(source, file)  # zipfile stops at the declared size
                if (info.external_attr >> _MODE_SHIFT) & stat.S_IXUSR:
                    target.chmod(0o755)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise RigError(f"{archive} is truncated, damaged or not a zip: {error}.") from None
    except OSError as error:
        raise RigError(f"Cannot unpack {archive}: {error.strerror} ({error.filename}).") from None
    return _read_manifest(folder, archive)


def tampering(folder: Path) -> list[str]:
    """Lists each file that is changed, missing or extra, going by the checksums."""
    files = files_of(folder)
    if files.pop(SUMS, None) is None:
        return [f"Missing: {SUMS}"]

    digests = {}
    for line in (folder / SUMS).read_text(encoding="utf-8", errors="replace").split("\n"):
        if line:
            digest, _, name = line.partition("  ")
            digests[name] = digest

    listed = [name for name in files if name in digests]
    problems = [f"Changed: {name}" for name in listed if file_digest(files[name]) != digests[name]]
    problems += [f"Missing: {name}" for name in digests if name not in files]
    problems += [f"Extra: {name}" for name in files if name not in digests]
    return problems


def open_intact(archive: Path, folder: Path) -> Results:
    """Unpacks an archive into `folder` and reads its results, if it matches its checksums."""
    manifest = unpack(archive, folder)
    changes = tampering(folder)
    if changes:
        raise RigError(f"{archive} does not match its checksums. {'; '.join(changes[:10])}.")
    return results_in(folder, manifest)


def results_in(folder: Path, manifest: dict[str, Any]) -> Results:
    """Reads an unpacked archive's results, and refuses any path that points outside it."""
    try:
        records = {
            key: record.read(folder / "results" / key / "record.json")
            for key in map(_safe_name, manifest["jobs"])
        }
        for job in records.values():
            job["artifacts"] = [*map(_safe_name, job["artifacts"])]
        traces = [folder / _safe_name(name) for name in manifest["traces"]]
        presentation = dict(manifest.get("presentation", {}))
        for name in [*presentation.get("figures", {}), *presentation.get("tables", {})]:
            _safe_name(name)  # this raises if the name, which becomes a file's, is unsafe
        return Results(
            folder=folder / "results",
            records=records,
            claims=list(manifest["claims"]),
            traces=traces,
            presentation=presentation,
            other_attempts=list(manifest.get("other_attempts", [])),
            traces_against=[
                folder / _safe_name(name) for name in manifest.get("traces_against", [])
            ],
            communication_kernels=[str(text) for text in manifest.get("communication_kernels", [])],
        )
    except (KeyError, TypeError, OSError) as error:
        raise RigError(f"The archive's {MANIFEST} does not fit its files: {error}") from None


def python_path(folder: Path) -> list[Path]:
    """Returns the folders of an unpacked archive that hold code from outside the study."""
    return [
        folder / _safe_name(name) for name in _read_manifest(folder, folder).get("python_path", [])
    ]


def _safe_name(name: str) -> str:
    """Returns a relative path from an archive, and refuses one that could lead outside it."""
    path = PurePosixPath(name)
    leads_outside = path.is_absolute() or ".." in path.parts
    is_windows_path = "\\" in name or name[1:2] == ":"  # as in C:
    if leads_outside or is_windows_path or not name.isprintable():
        raise RigError(
            f"Refused: {name!r} points outside the archive's folder, or is no plain name."
        )
    return name


def _require_safe(members: list[zipfile.ZipInfo], archive: Path, folder: Path) -> None:
    """Refuses links, repeated or unsafe names, and more data than the limits or the disk allow."""
    size = sum(info.file_size for info in members)
    _require_limits(len(members), size, str(archive))

    seen = set()
    for info in members:
        name = PurePosixPath(_safe_name(info.orig_filename))
        if stat.S_ISLNK(info.external_attr >> _MODE_SHIFT):
            raise RigError(
                f"Refused: {name} is a link, which may point outside the archive's folder."
            )
        if name in seen:
            raise RigError(f"Refused: {name} is in the archive twice.")
        if name.name in ("record.json", MANIFEST, SUMS) and info.file_size > MAX_PARSED_BYTES:
            raise RigError(f"Refused: {name} is over the limit of {MAX_PARSED_BYTES >> 20} MiB.")
        seen.add(name)
    if size > shutil.disk_usage(folder).free:
        raise RigError(
            f"{archive} unpacks to {amount(size, 'B')}, and {folder} has no room for that."
        )


def _require_limits(count: int, size: int, what: str) -> None:
    if count > MAX_FILES or size > MAX_BYTES:
        raise RigError(
            f"{what} holds {count:,} files of {amount(size, 'B')} in all. "
            f"The limit is {MAX_FILES:,} files and {MAX_BYTES >> 30} GiB."
        )


def _read_manifest(folder: Path, archive: Path) -> dict[str, Any]:
    """Reads the manifest of an archive that is unpacked in `folder`. Errors name `archive`."""
    try:
        manifest = dict(json.loads((folder / MANIFEST).read_bytes()))
        is_newer = manifest["format"] > FORMAT
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        raise RigError(
            f"{archive} is no torchrig archive: {MANIFEST} is missing or damaged."
        ) from None
    if is_newer:
        raise record.NewerFormat(
            f"{archive} has format {manifest['format']}, and this torchrig reads up to {FORMAT}."
            " Upgrade torchrig."
        )
    return manifest
