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
    if found := resolve(commit, root):
        return found
    if resolve("HEAD", root) is None:
        raise RigError(
            f"A command names the commit {commit!r}, but {root} is in no git repository."
        )
    raise RigError(f"A command names the commit {commit!r}, which git does not know in {root}.")


def export(commit: str, root: Path, folder: Path) -> dict[str, Any]:
    """Write a commit's files to `folder`, and describe them as the worker's Spec does."""
    found = require(commit, root)
    repository = Path(_git(root, "rev-parse", "--show-toplevel").removesuffix("\n"))
    folder.mkdir(parents=True)
    own_index = {"GIT_INDEX_FILE": f"{folder}.index"}
    _git(repository, "read-tree", found, **own_index)
    _git(repository, "checkout-index", "--all", f"--prefix={folder}/", **own_index)
    then = _git(repository, "ls-files", "-z", **own_index).split("\0")
    today = _git(repository, "ls-files", "-z").split("\0")
    return {
        "commit": found,
        "folder": str(folder),
        "repository": str(repository),
        "added_since": sorted(set(today) - set(then)),
    }


def _git(folder: Path, *words: str, **variables: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(folder), *words]
    done = subprocess.run(command, capture_output=True, env=os.environ | variables)
    if done.returncode:
        raise RigError(f"git {words[0]} failed: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout)
