"""Adds the files that a guarded command has used to the job's own, for its fingerprint."""

import sys
from pathlib import Path

from torchrig.core import file_use, sources
from torchrig.core.files import file_digest, is_within
from torchrig.sandbox.run import Sandbox


def include(sandbox: Sandbox) -> list[Path]:
    """Call this once the command has been stopped.

    Return the files that came from a commit's checkout, which the commit's hash covers.
    """
    summary, loaded = sandbox.summary(), sandbox.sources()
    if "use" not in summary:
        return []
    uses = [summary["use"]]
    for report in sandbox.reports():
        used = report["used"]
        is_our_python = used["prefix"] == sys.prefix
        modules = used["modules"] if is_our_python else []
        sources.include(globbed=used["globbed"], modules=modules, code=used["code"])
        if not is_our_python:  # its packages are not ours, so this file stands for its torch
            loaded.append([used["torch"], file_digest(Path(used["torch"])), ""])
        if not summary["use"]["is_complete"]:
            uses.append(used["opened"])
    use = file_use.joined(uses)

    committed = {}
    if sandbox.checkout:
        paths = [*use["read"], *(path for path, *_ in loaded)]
        committed = {path: file for path in paths if (file := sandbox.checkout.file_for(path))}
    for path, digest, root in loaded:
        is_own = path in summary["written"] or is_within(path, sandbox.layout.folder)
        if not is_own and path not in committed and Path(path).is_file():
            sources.add(path, digest, root)
    use["read"] = {path: time for path, time in use["read"].items() if path not in committed}
    sources.include(opened=use)
    return sorted(set(committed.values()))
