"""Finds the git commits of the study and of torchrig."""

import importlib.metadata
import json
from pathlib import Path
from typing import Any

from torchrig.core import locations
from torchrig.hardware import machine


def commits(root: Path, results: Path) -> dict[str, Any]:
    """The study's commit and dirty state, and torchrig's own. Each is null outside git."""
    commit, dirty = _git_state(root, results)
    if locations.BUNDLE.is_relative_to(locations.PACKAGE):  # installed, and not a checkout
        torchrig_commit = _installed_commit()
        torchrig_dirty = None
    else:
        torchrig_commit, torchrig_dirty = _git_state(locations.BUNDLE, results)
    return {
        "commit": commit,
        "dirty": dirty,
        "torchrig_commit": torchrig_commit,
        "torchrig_dirty": torchrig_dirty,
    }


def _git_state(folder: Path, results: Path) -> tuple[str | None, bool | None]:
    """Return a folder's commit, and whether it has uncommitted edits other than our outputs."""
    git = ("git", "--no-optional-locks", "-C", str(folder))
    commit = machine.ask(*git, "rev-parse", "HEAD")
    if commit is None:
        return None, None
    outputs = [path for path in (results, folder / ".snakemake") if folder in path.parents]
    exclusions = [f":(exclude,literal){path.relative_to(folder)}" for path in outputs]
    changes = machine.ask(*git, "status", "--porcelain", "--", ".", *exclusions)
    return commit, None if changes is None else bool(changes)


def _installed_commit() -> str | None:
    try:
        origin = importlib.metadata.distribution("torchrig").read_text("direct_url.json")
    except importlib.metadata.PackageNotFoundError:
        return None
    return json.loads(origin or "{}").get("vcs_info", {}).get("commit_id")
