"""Turns a folder into a study, for `torchrig init`.

The folder usually holds the user's own project, so only missing files are added.
"""

import os
from pathlib import Path

from torchrig.core.errors import RigError
from torchrig.core.locations import BUNDLE

_SETTINGS_FILES = ("config/config.yaml", "workflow/profiles/slurm/config.yaml")
_GITIGNORE = "/.snakemake/\n/.venv/\n/results/\n__pycache__/\n"

# Snakemake runs the first of these that exists.
_SNAKEFILES = ("Snakefile", "snakefile", "workflow/Snakefile", "workflow/snakefile")


def init(folder: Path) -> None:
    """Add the files of a study that `folder` lacks, and leave every existing file as it is."""
    if snakefile := _find_snakefile(folder):
        _require_torchrig_rules(snakefile)
    else:
        _write_if_missing(folder / "Snakefile", (BUNDLE / "Snakefile").read_text())

    for name in _SETTINGS_FILES:
        _write_if_missing(folder / name, (BUNDLE / name).read_text())
    _write_if_missing(folder / ".gitignore", _GITIGNORE)


def _find_snakefile(folder: Path) -> Path | None:
    for name in _SNAKEFILES:
        if (folder / name).is_file():
            return folder / name
    return None


def _require_torchrig_rules(snakefile: Path) -> None:
    """Refuse a workflow of the user's in which `snakemake report` would not reach torchrig."""
    if b"torchrig" not in snakefile.read_bytes():
        raise RigError(
            f"{snakefile} exists already, and does not include torchrig's rules. Nothing was "
            "written. Choose another folder, or add these two lines to it and run this again:\n"
            "from torchrig.core.locations import WORKFLOW\n"
            'include: WORKFLOW / "torchrig.smk"'
        )


def _write_if_missing(path: Path, text: str) -> None:
    if not os.path.lexists(path):  # a broken link is the user's too
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
