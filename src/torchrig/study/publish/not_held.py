"""What a rerun needs that its archive does not hold: data, outside files and secrets."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

from torchrig.core.errors import RigError, listed
from torchrig.core.files import digest, file_digest
from torchrig.study.inputs import read_files
from torchrig.study.inputs.read_files import ReadFolder

DATA = "data"
OUTSIDE = "outside"
WITHHELD = "withheld"
REASONS = {
    DATA: "data that is not declared",
    OUTSIDE: "outside the study's folder",
    WITHHELD: "withheld, since it holds a secret",
}
_MOST_NAMED = 20


class NotHeld(TypedDict, total=False):
    """An entry of the manifest's `not_held`."""

    name: str
    reason: str
    digest: str  # a file's SHA-256 or salted digest; for a folder, that of its names and sizes
    ending: str  # only for a folder, of which the files with this ending were read


def digest_of_folder(folder: Path, ending: str) -> str:
    """Hash the names and sizes of a folder's files with one ending.

    Times would tell a reviewer nothing, and the contents of a data set take too long to read.
    """
    files = read_files.files_in(folder, ending)
    return digest([[file.name, file.stat().st_size] for file in files])


def label(entry: NotHeld) -> str:
    if "ending" not in entry:
        return entry["name"]
    return read_files.pattern(entry["name"], entry["ending"])


def folders_read(record: dict[str, Any]) -> list[ReadFolder]:
    """Return the folders of data for which the record has one fingerprint, and none by file."""
    return [read for read in record.get("read_folders", []) if read["covers"] == read_files.FILES]


def needs(manifest: dict[str, Any]) -> Iterator[str]:
    """Say what a rerun needs, in lines for the terminal."""
    entries = manifest.get("not_held", [])
    for reason, text in REASONS.items():
        names = [label(entry) for entry in entries if entry["reason"] == reason]
        if names:
            files = listed(names, _MOST_NAMED)
            yield f"A rerun needs what the archive does not hold ({text}): {files}."
    secrets = manifest.get("secrets")
    if secrets:
        yield f"A rerun needs these secrets, as environment variables: {', '.join(secrets)}."


def supply(manifest: dict[str, Any], source: Path | None, study: Path) -> list[str]:
    """Put the files that the archive lacks into its unpacked study, from the folder `source`.

    Return the names of the data that differ from what was measured. Raise if any is missing.
    """
    missing = []
    different = []
    for entry in manifest.get("not_held", []):
        name = Path(entry["name"])
        is_outside_study = entry["name"].startswith(("/", "~")) or ".." in name.parts
        if is_outside_study:
            original = name.expanduser()  # the study looks for it there itself, if at all
        elif source and (source / name).exists():
            original = source.resolve() / name
            _link(entry, original, study / name)
        else:
            missing.append(label(entry))
            continue
        can_compare = entry["reason"] != WITHHELD and original.exists()
        if can_compare and not _matches(entry, original):
            different.append(label(entry))
    if missing:
        raise RigError(
            f"The rerun needs {listed(missing, _MOST_NAMED)}, which the archive does not hold. "
            "With --files, name a folder that has each such file under its path in the study."
        )
    return different


def _link(entry: NotHeld, original: Path, place: Path) -> None:
    """Link a file, or a folder's files, into the study.

    Withheld code is copied instead, since Python would look for its siblings where a link leads.
    """
    if "ending" in entry:
        for file in read_files.files_in(original, entry["ending"]):
            plain_file: NotHeld = {}  # neither a folder nor withheld
            _link(plain_file, Path(file.path), place / file.name)
    elif not place.exists():
        place.parent.mkdir(parents=True, exist_ok=True)
        if entry.get("reason") == WITHHELD:
            shutil.copy(original, place)
        else:
            place.symlink_to(original)


def _matches(entry: NotHeld, path: Path) -> bool:
    if "ending" in entry:
        return digest_of_folder(path, entry["ending"]) == entry["digest"]
    return file_digest(path) == entry["digest"]
