"""Turns the worker's account of the files that a job used into the fields of its record.

A result is current while everything that its job read is unchanged. So the record keeps a
fingerprint of each file and folder, and the next run's plan takes them again and compares.

The account is the record's `opened`, which has these keys:

- `read` has each path that the job opened for reading, with the time at which it first did. The
  time is None if the job itself has changed the file.
- `listed` has the folders whose entries it asked for.
- `sought` has the paths that it looked for, whether or not they were there.
- `is_complete` is false if some of its processes could not be watched.
"""

import contextlib
import os
import stat
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchrig.core import file_kinds, file_use, locations
from torchrig.core.files import file_digest
from torchrig.core.record import Record
from torchrig.core.secret_values import Secrets
from torchrig.study.config.jobs import Job, Study
from torchrig.study.inputs import digests, read_files, secret_files
from torchrig.study.inputs.read_files import ReadFiles, ReadFolder

_MOST_SINGLE_DATA_FILES = 64  # with one ending, in one folder; more share one fingerprint
_MOST_HASHED_BYTES = 2**28  # for a job, since planning reads them all again
_MOST_SEARCHED_BYTES = 2**23  # for secrets; the smallest files come first

# Maps a path that the job saw, perhaps in a container, to the same file's path on the host.
OnHost = Callable[[Path], Path | None]


@dataclass(frozen=True)
class _ReadFile:
    status: os.stat_result
    has_changed_since: bool  # since the job first read it


@dataclass(frozen=True)
class _Folder:
    """A folder that gets one fingerprint, for those of its files that have one ending."""

    path: Path
    ending: str  # such as ".jpg". `read_files.FOLDERS` stands for the folders within it
    covers: str  # `read_files.NAMES`, or FILES for their sizes and times too, or the whole STUDY


def describe(
    record: Record, study: Study, job: Job, on_host: OnHost, secrets: Secrets, salt: str
) -> None:
    """Rewrite `record` in place: shorten its files' names, and fingerprint what the job read.

    `on_host` gives None for a container image's own files, which the image id covers. `secrets`
    learns the secrets in the files, since the job may have printed them.
    """
    opened = record.pop("opened", None) or file_use.joined([])
    imported = {on_host(Path(path)) for path in record.get("sources", {})}
    _shorten_sources(record, study, on_host)
    files = _files_read(opened["read"], study, job, on_host)
    holding_secrets = _learn_secrets(files, secrets)

    # Imported code and declared data have fingerprints already.
    covered = imported | {locations.expand(name, study.root) for name in job.named.data}
    undeclared = {
        path: file for path, file in files.items() if covered.isdisjoint((path, *path.parents))
    }

    listed = {on_host(Path(path)) for path in opened["listed"]}
    # Python lists the folders that it imports from, whatever the script does with their files.
    listed -= {study.root, *(path.parent for path in imported if path)}
    # A folder that `glob` or `os.walk` has listed counts in any case, since no import does that.
    listed |= {on_host(Path(path)) for path in record.pop("globbed", [])}
    folders, single_files = _group_by_folder(undeclared, listed, study)
    if not opened["is_complete"]:  # it may have read any of the study's files
        folders.append(_Folder(study.root, ending="", covers=read_files.STUDY))

    fingerprints = _fingerprints(single_files)
    # With a file's plain digest, a reader of the record could try out guesses at its secret.
    for path in holding_secrets & fingerprints.keys():
        if fingerprints[path] != read_files.CHANGED_WHILE_RUNNING:
            fingerprints[path] = digests.salted(file_digest(path), salt)

    record["reads"] = {
        locations.shorten(path, study.root): fingerprints[path] for path in sorted(fingerprints)
    }
    record["absent"] = _absent(opened["sought"], study)
    record["study"] = str(study.root)
    record["read_folders"] = [_fingerprint_folder(study, folder) for folder in folders]


def _shorten_sources(record: Record, study: Study, on_host: OnHost) -> None:
    """Give the imported files their names in the study, and drop those of a container's image."""

    def shorten(path: str) -> str:
        return locations.shorten(on_host(Path(path)) or Path(path), study.root)

    sources = record.get("sources", {})
    roots = record.get("roots", {})
    paths = [path for path in sources if on_host(Path(path))]
    record["sources"] = {shorten(path): sources[path] for path in paths}
    record["roots"] = {shorten(path): shorten(roots[path]) for path in paths if path in roots}
    record["searched"] = [shorten(root) for root in record.get("searched", [])]


def _files_read(
    first_reads: dict[str, Any], study: Study, job: Job, on_host: OnHost
) -> dict[Path, _ReadFile]:
    """Return the regular files that the job read, by their paths on the host.

    `first_reads` has the time at which the job first opened each path. Folders, devices and missing
    files are dropped, and so are the experiment's file and the job's own outputs.
    """
    job_folder = study.results / job.key
    experiment = study.file(job)
    files = {}
    for name, first_read in first_reads.items():
        path = on_host(Path(name))
        if path is None or path == experiment or name.startswith(f"{job_folder}/"):
            continue
        with contextlib.suppress(OSError):
            status = path.stat()
            if stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK):
                has_changed = first_read is not None and status.st_ctime > first_read
                files[path] = _ReadFile(status, has_changed_since=has_changed)
    return files


def _absent(sought: list[str], study: Study) -> list[str]:
    """Name the files of code or settings that the job looked for and did not find.

    If one appears later, such as an optional `local.yaml`, the job would run differently.
    """
    paths = [path for path in map(Path, sought) if file_kinds.may_be_code_or_settings(path)]
    paths = [path for path in paths if not path.is_relative_to(study.results) and not path.exists()]
    return [locations.shorten(path, study.root) for path in paths]


def _learn_secrets(files: dict[Path, _ReadFile], secrets: Secrets) -> set[Path]:
    """Add the files' secrets to `secrets`, and return the files that hold one."""
    holding_secrets = set()
    searched_bytes = 0
    for path in sorted(files, key=lambda path: files[path].status.st_size):
        searched_bytes += max(files[path].status.st_size, 4096)
        if searched_bytes > _MOST_SEARCHED_BYTES:
            break
        for value, name in secret_files.secrets_in(path).items():
            secrets.learn(name, value)
            holding_secrets.add(path)
    return holding_secrets


def _group_by_folder(
    files: dict[Path, _ReadFile], listed: set[Path | None], study: Study
) -> tuple[list[_Folder], dict[Path, _ReadFile]]:
    """Return the folders that get a fingerprint, and the files that get one of their own.

    There are three rules for folders:

    1. Many data files in one folder share a fingerprint of their names, sizes and times.
    2. If the job listed a folder and read from it, a new file there would change what it reads. So
       the names in it get a fingerprint, and each file keeps its own.
    3. If it also listed a folder above, as with a folder for each class of images, a new folder
       there would do the same. So the names of the folders in that one get a fingerprint.
    """
    groups = defaultdict(list)
    for path in files:
        groups[path.parent, path.suffix].append(path)

    folders = []
    single_files: dict[Path, _ReadFile] = {}
    for (folder, ending), paths in sorted(groups.items()):
        name = Path(locations.shorten(paths[0], study.root))
        is_data = not file_kinds.is_code_or_settings(paths[0], name)
        if is_data and len(paths) > _MOST_SINGLE_DATA_FILES:
            folders.append(_Folder(folder, ending, covers=read_files.FILES))
            # One file that changed during the run is enough to make the result stale.
            paths = [path for path in paths if files[path].has_changed_since][:1]
        elif folder in listed:
            folders.append(_Folder(folder, ending, covers=read_files.NAMES))
        single_files |= {path: files[path] for path in paths}

    listed_parents: set[Path] = set()
    for folder, _ in groups:
        if folder in listed:
            listed_parents |= {parent for parent in folder.parents if parent in listed}
    for parent in sorted(listed_parents):
        folders.append(_Folder(parent, read_files.FOLDERS, covers=read_files.NAMES))
    return folders, single_files


def _fingerprints(files: dict[Path, _ReadFile]) -> dict[Path, str]:
    """Fingerprint small files by content, until the budget is spent, and the rest more cheaply."""
    fingerprints = {}
    hashed_bytes = 0
    for path, file in sorted(files.items(), key=lambda pair: pair[1].status.st_size):
        hashed_bytes += max(file.status.st_size, 2**16)  # opening a file costs as much as that
        if file.has_changed_since:
            fingerprints[path] = read_files.CHANGED_WHILE_RUNNING
        elif file.status.st_size >= digests.LARGE_BYTES or hashed_bytes > _MOST_HASHED_BYTES:
            fingerprints[path] = read_files.by_size_and_time(file.status)
        else:
            fingerprints[path] = file_digest(path)
    return fingerprints


def _fingerprint_folder(study: Study, folder: _Folder) -> ReadFolder:
    name = locations.shorten(folder.path, study.root)
    digest = ReadFiles(study).folder_fingerprint(name, folder.ending, folder.covers)
    return {
        "folder": name,
        "ending": folder.ending,
        "covers": folder.covers,
        "digest": digest or read_files.CHANGED_WHILE_RUNNING,
    }
