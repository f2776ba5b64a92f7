"""Shows a command the files of a commit, at the paths of the user's own checkout."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from torchrig.core import locations
from torchrig.core.files import is_within


@dataclass(frozen=True)
class Checkout:
    """The files of one commit, which the host has written out."""

    commit: str
    folder: str  # where the commit's files are
    repository: str  # the top folder of the user's own checkout
    added_since: list[str]  # the files that git tracks today, and that the commit lacks

    def file_for(self, path: str) -> Path | None:
        """Return the commit's version of a file in the repository, or None if it has none."""
        if not is_within(path, self.repository):
            return None
        file = Path(self.folder, os.path.relpath(path, self.repository))
        return file if file.is_file() else None

    def lay_over_repository(self) -> None:
        """Replace the repository's tracked files by the commit's. Untracked files stay as they are.

        Call this only under a guard that sets writes aside, or it would overwrite the user's work.
        """
        for name in self.added_since:
            _remove(Path(self.repository, name))
        for file in Path(self.folder).rglob("*"):
            target = self.repository / file.relative_to(self.folder)
            if target.is_relative_to(locations.PACKAGE):
                continue  # the hooks that watch the command must be today's
            if file.is_symlink() or file.is_file():
                _remove(target)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, target, follow_symlinks=False)


def _remove(path: Path) -> None:
    """Remove a file or a folder, unless it is part of the torchrig that is running."""
    if path.is_relative_to(locations.PACKAGE):
        return
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
