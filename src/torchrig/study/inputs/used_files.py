"""Turns the worker's account of the files that a job used into the fields of its record."""

import contextlib
import os
import stat
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchrig.core import file_kinds, file_use, locations
from torchrig.core.files import file_digest
from torchrig.core.record import Record
from torchrig.core.secret_values import Secrets
from torchrig.study.config.jobs import Job, Study
from torchrig.study.inputs import digests, read_files, secret_files
from torchrig.study.inputs.read_files import ReadFiles, ReadFolder

_MOST_LISTED_SINGLY = 64  # data files with one ending, in one folder
_MOST_HASHED_BYTES = 2**28  # for a job, since planning reads them all again
_MOST_SEARCHED_BYTES = 2**23  # for secrets; the smallest files come first

OnHost = Callable[[Path], Path | None]


def describe(
    found: Record, study: Study, job: Job, on_host: OnHost, secrets: Secrets, salt: str
) -> None:
    """Name the record's files as the study does, and fingerprint those that it has read.

    `on_host` gives None for a container image's own files, which the image id covers. `secrets`
    learns the secrets in the files, since the job may have printed them.
    """
    opened = found.pop("opened", None) or file_use.joined([])
    loaded = {on_host(Path(path)) for path in found.get("sources", {})}
    _shorten_sources(found, study, on_host)
    known = loaded | {locations.expand(name, study.root) for name in job.named.data}
    files = _files_read(opened["read"], study, job, on_host)
    holding_secrets = _learn_secrets(files, secrets)

    undeclared = {
        path: file for path, file in files.items() if known.isdisjoint((path, *path.parents))
    }
    listed = {on_host(Path(path)) for path in opened["listed"]}
    # Python lists the folders that it imports from, whatever the script does with their files.
    listed -= {study.root, *(path.parent for path in loaded if path)}
    listed |= {on_host(Path(path)) for path in found.pop("globbed", [])}
    folders, single = _by_folder(undeclared, listed, study)
    if not opened["is_complete"]:
        folders.append((study.root, "", read_files.STUDY))

    fingerprints = _fingerprints(single)
    for path in holding_secrets & fingerprints.keys():
        if fingerprints[path] != read_files.CHANGED_WHILE_RUNNING:
            fingerprints[path] = digests.salted(file_digest(path), salt)
    found["reads"] = {
        locations.shorten(path, study.root): fingerprints[path] for path in sorted(fingerprints)
    }
    found["absent"] = _absent(opened["sought"], study)
    found["study"] = str(study.root)
    found["read_folders"] = [_read_folder(study, *folder) for folder in folders]


class _ReadFile:
    def __init__(self, status: os.stat_result, first_read: float | None) -> None:
        self.status = status
        self.has_changed_since = first_read is not None and status.st_ctime > first_read


def _shorten_sources(found: Record, study: Study, on_host: OnHost) -> None:
    def short(path: str) -> str:
        return locations.shorten(on_host(Path(path)) or Path(path), study.root)

    kept = {
        path: digest for path, digest in found.get("sources", {}).items() if on_host(Path(path))
    }
    roots = found.get("roots", {})
    found["sources"] = {short(path): digest for path, digest in kept.items()}
    found["roots"] = {short(path): short(roots[path]) for path in kept if path in roots}
    found["searched"] = [short(root) for root in found.get("searched", [])]


def _files_read(
    first_reads: dict[str, Any], study: Study, job: Job, on_host: OnHost
) -> dict[Path, _ReadFile]:
    """Keep the regular files. The others were folders, devices, or tried and not found."""
    files, own_folder, experiment = {}, study.results / job.key, study.file(job)
    for name, first_read in first_reads.items():
        path = on_host(Path(name))
        if path is None or path == experiment or name.startswith(f"{own_folder}/"):
            continue
        with contextlib.suppress(OSError):
            if stat.S_ISREG((status := path.stat()).st_mode) and os.access(path, os.R_OK):
                files[path] = _ReadFile(status, first_read)
    return files


def _absent(sought: list[str], study: Study) -> list[str]:
    """Name what the job looked for in vain, and what would be code or settings if it were there."""
    paths = [path for path in map(Path, sought) if file_kinds.may_be_code_or_settings(path)]
    paths = [path for path in paths if not path.is_relative_to(study.results) and not path.exists()]
    return [locations.shorten(path, study.root) for path in paths]


def _learn_secrets(files: dict[Path, _ReadFile], secrets: Secrets) -> set[Path]:
    """Return the files that hold a secret."""
    holding_secrets, searched_bytes = set(), 0
    for path in sorted(files, key=lambda each: files[each].status.st_size):
        searched_bytes += max(files[path].status.st_size, 4096)
        if searched_bytes > _MOST_SEARCHED_BYTES:
            break
        for value, name in secret_files.secrets_in(path).items():
            secrets.learn(name, value)
            holding_secrets.add(path)
    return holding_secrets


def _by_folder(
    files: dict[Path, _ReadFile], listed: set[Path | None], study: Study
) -> tuple[list[tuple[Path, str, str]], dict[Path, _ReadFile]]:
    """Return the folders that get a fingerprint, and the files that get one of their own.

    If the job listed a folder of data, then a new file there would change what it reads. So would
    a new folder beside it, if the job listed the folder above too.
    """
    alike = defaultdict(list)
    for path in files:
        alike[path.parent, path.suffix].append(path)
    folders = []
    single: dict[Path, _ReadFile] = {}
    for (folder, ending), paths in sorted(alike.items()):
        name = Path(locations.shorten(paths[0], study.root))
        if len(paths) > _MOST_LISTED_SINGLY and not file_kinds.is_code_or_settings(paths[0], name):
            folders.append((folder, ending, read_files.FILES))
            paths = [path for path in paths if files[path].has_changed_since][:1]
        elif folder in listed:
            folders.append((folder, ending, read_files.NAMES))
        single |= {path: files[path] for path in paths}
    above = {each for folder, _ in alike if folder in listed for each in folder.parents}
    folders += [
        (each, read_files.FOLDERS, read_files.NAMES) for each in sorted(above) if each in listed
    ]
    return folders, single


def _fingerprints(files: dict[Path, _ReadFile]) -> dict[Path, str]:
    fingerprints, hashed_bytes = {}, 0
    for path, file in sorted(files.items(), key=lambda pair: pair[1].status.st_size):
        hashed_bytes += max(file.status.st_size, 2**16)  # opening a file costs as much as that
        if file.has_changed_since:
            fingerprints[path] = read_files.CHANGED_WHILE_RUNNING
        elif file.status.st_size >= digests.LARGE_BYTES or hashed_bytes > _MOST_HASHED_BYTES:
            fingerprints[path] = read_files.by_size_and_time(file.status)
        else:
            fingerprints[path] = file_digest(path)
    return fingerprints


def _read_folder(study: Study, folder: Path, ending: str, covers: str) -> ReadFolder:
    name = locations.shorten(folder, study.root)
    digest = ReadFiles(study).of_folder(name, ending, covers) or read_files.CHANGED_WHILE_RUNNING
    return {"folder": name, "ending": ending, "covers": covers, "digest": digest}
