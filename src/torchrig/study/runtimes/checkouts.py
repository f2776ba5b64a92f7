"""Writes out the git commits that a job's commands name. The user's repository is only read."""

import os
import subprocess
from pathlib import Path
from typing import Any

from torchrig.core.errors import RigError
from torchrig.hardware import machine


def resolve(commit: str, root: Path) -> str | None:
    """The hash that a branch, a tag or a hash stands for today, or None if there is none here."""
    name = f"{commit}^{{commit}}"
    return machine.ask("git", "-C", str(root), "rev-parse", "--verify", "--end-of-options", name)


def require(commit: str, root: Path) -> str:
    """Return a commit's hash, or raise if git does not know it."""
    commit_hash = resolve(commit, root)
    if commit_hash:
        return commit_hash
    if resolve("HEAD", root) is None:
        raise RigError(
            f"A command names the commit {commit!r}, but {root} is in no git repository."
        )
    raise RigError(f"A command names the commit {commit!r}, which git does not know in {root}.")


def export(commit: str, root: Path, folder: Path) -> dict[str, Any]:
    """Write a commit's files to `folder`, and return its entry for `Spec.checkouts`."""
    commit_hash = require(commit, root)
    repository = Path(_git(root, "rev-parse", "--show-toplevel").removesuffix("\n"))

    folder.mkdir(parents=True)
    private_index = {"GIT_INDEX_FILE": f"{folder}.index"}  # so that the user's is not touched
    _git(repository, "read-tree", commit_hash, **private_index)
    _git(repository, "checkout-index", "--all", f"--prefix={folder}/", **private_index)

    files_then = _git(repository, "ls-files", "-z", **private_index).split("\0")
    files_today = _git(repository, "ls-files", "-z").split("\0")
    return {
        "commit": commit_hash,
        "folder": str(folder),
        "repository": str(repository),
        "added_since": sorted(set(files_today) - set(files_then)),
    }


def _git(folder: Path, *words: str, **variables: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(folder), *words]
    process = subprocess.run(command, capture_output=True, env=os.environ | variables)
    if process.returncode:
        raise RigError(f"git {words[0]} failed: {os.fsdecode(process.stderr).strip()}")
    return os.fsdecode(process.stdout)
