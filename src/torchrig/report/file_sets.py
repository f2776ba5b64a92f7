"""Writes a folder of generated files, such as figures, among which the user may keep their own."""

from collections.abc import Mapping
from pathlib import Path

from torchrig.core import own_outputs
from torchrig.core.files import write_atomic
from torchrig.report.results.archive_zip import MANIFEST, SUMS

LISTING = ".generated"


def write_set(folder: Path, files: Mapping[str, str | bytes]) -> None:
    """Write generated files, and remove those of the last call that are no longer among them.

    Anything else in the folder is the user's, and stays. If one of `files` would replace such a
    file, nothing is written.
    """
    before = _generated(folder)
    for name in sorted(files.keys() - before):
        if (folder / name).exists() or (folder / name).is_symlink():
            raise own_outputs.refusal(folder / name, own_outputs.OTHER_RESULTS)
    write_atomic(folder / LISTING, "\n".join(sorted(before | files.keys())))
    for name, data in files.items():
        write_atomic(folder / name, data)
    for path in list(folder.rglob("*")):
        if path.relative_to(folder).as_posix() in before - files.keys():
            path.unlink()
    write_atomic(folder / LISTING, "\n".join(sorted(files)))


def _generated(folder: Path) -> set[str]:
    """An unpacked archive has no listings, but its checksums name the same files."""
    if (folder / LISTING).is_file():
        return set((folder / LISTING).read_text().splitlines())
    checksums = folder.absolute().parent.parent / SUMS
    if not (checksums.is_file() and checksums.with_name(MANIFEST).is_file()):
        return set()
    names = (line.partition("  ")[2] for line in checksums.read_text().splitlines())
    prefix = f"results/{folder.name}/"
    return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
