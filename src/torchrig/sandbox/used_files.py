"""Adds the files that a guarded command has used to those that the job itself has used.

They all go into the job's fingerprint, so that a change to any of them makes the job run again.
"""

import sys
from pathlib import Path

from torchrig.core import file_use, sources
from torchrig.core.files import file_digest, is_within
from torchrig.sandbox.run import Sandbox


def include(sandbox: Sandbox) -> list[Path]:
    """Count the files that the command used as used by this job. Stop the command first.

    Files that came from a commit's checkout are returned instead, as the commit's hash covers them.
    """
    summary = sandbox.summary()
    loaded_files = sandbox.sources()  # each is a path, a digest and an import root
    if "use" not in summary:  # the command never ran, or the supervisor left no account
        return []

    # The supervisor saw which files were opened, and each Python process knows what it imported.
    uses = [summary["use"]]
    for report in sandbox.reports():
        used = report["used"]  # as `inside.report` has made it
        is_our_python = used["prefix"] == sys.prefix
        modules = used["modules"] if is_our_python else []
        sources.include(globbed=used["globbed"], modules=modules, code=used["code"])
        if not is_our_python:  # its packages are not ours, so torch/version.py stands for its torch
            loaded_files.append([used["torch"], file_digest(Path(used["torch"])), ""])
        if not summary["use"]["is_complete"]:  # with no listener, only Python saw what was opened
            uses.append(used["opened"])
    use = file_use.joined(uses)

    # Neither a commit's files nor source files that the command made itself count as inputs.
    loaded_paths = [path for path, *_ in loaded_files]
    committed = _find_committed_files(sandbox, [*use["read"], *loaded_paths])
    for path, digest, import_root in loaded_files:
        is_made_by_trial = path in summary["written"] or is_within(path, sandbox.layout.folder)
        if not is_made_by_trial and path not in committed and Path(path).is_file():
            sources.add(path, digest, import_root)
    use["read"] = {path: time for path, time in use["read"].items() if path not in committed}
    sources.include(opened=use)
    return sorted(set(committed.values()))


def _find_committed_files(sandbox: Sandbox, paths: list[str]) -> dict[str, Path]:
    """Map each of these paths that the sandbox's commit has to the commit's version of it."""
    committed = {}
    if sandbox.checkout:
        for path in paths:
            file = sandbox.checkout.file_for(path)
            if file:
                committed[path] = file
    return committed
