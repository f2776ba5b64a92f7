"""Writes a folder of generated files, such as figures, among which the user may keep their own."""

from collections.abc import Mapping
from pathlib import Path

from torchrig.core import own_outputs
from torchrig.core.files import write_atomic
from torchrig.report.results.archive_zip import MANIFEST, SUMS

LISTING = ".generated"  # this file in the folder names the files that torchrig wrote there


def write_set(folder: Path, files: Mapping[str, str | bytes]) -> None:
    """Writes generated files, and removes those of the last call that are not among them.

    Anything else in the folder is the user's, and stays. If one of `files` would replace such a
    file, nothing is written.
    """
    previous = _generated_names(folder)
    for name in sorted(files.keys() - previous):
        if (folder / name).exists() or (folder / name).is_symlink():
            raise own_outputs.refusal(folder / name, own_outputs.OTHER_RESULTS)

    # Both sets are listed meanwhile, so that an interrupted call leaves no file unlisted.
    write_atomic(folder / LISTING, "\n".join(sorted(previous | files.keys())))
    for name, data in files.items():
        write_atomic(folder / name, data)

    obsolete = previous - files.keys()
    for path in list(folder.rglob("*")):
        if path.relative_to(folder).as_posix() in obsolete:
            path.unlink()
    write_atomic(folder / LISTING, "\n".join(sorted(files)))


def _generated_names(folder: Path) -> set[str]:
    """Returns the names of the files in `folder` that torchrig wrote."""
    if (folder / LISTING).is_file():
        return set((folder / LISTING).read_text().splitlines())

    # An unpacked archive has no listings, but its checksums name the same files. There, `folder` is
    # ARCHIVE/results/NAME, and each line of the checksums is "DIGEST  PATH".
    checksums = folder.absolute().parent.parent / SUMS
    if not (checksums.is_file() and checksums.with_name(MANIFEST).is_file()):
        return set()
    names = (line.partition("  ")[2] for line in checksums.read_text().splitlines())
    prefix = f"results/{folder.name}/"
    return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
