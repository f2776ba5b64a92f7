"""Says which of a study's stored results no longer follow from its code and its config."""

from pathlib import Path

from torchrig.core import locations
from torchrig.core.errors import RigError
from torchrig.report.results.records import Results
from torchrig.study.config.jobs import make_study
from torchrig.study.config.reading import load_settings
from torchrig.study.plan.fingerprint import Fingerprints


def warnings(source: Path, results: Results) -> list[str]:
    """Return a warning for each stale job, if `source` is a study or a study's results folder.

    An archive or a copy of the results has no study to differ from. A result from another machine
    is not stale either.
    """
    root = _study_root(source)
    if root is None:
        return []
    try:
        settings = load_settings([root / "config/config.yaml"])
        if locations.expand(settings.results, root) != results.folder.resolve():
            return []
        study = make_study(settings, root, is_stored=True)
    except RigError as error:
        return [f"the results may be stale, since the study can no longer run: {error}"]

    fingerprints = Fingerprints(study, runtime=None)
    jobs = {job.key: job for job in study.jobs}
    messages = []
    for key, record in results.records.items():
        if key not in jobs:
            messages.append(f"{key} is stale, since the config no longer has it.")
        elif record.get("inputs"):
            changes = fingerprints.changes(jobs[key], record)
            packages = record["environment"].get("packages", {})
            # Of the changes to the machine, only those to a package make a result stale here.
            changed = changes.work + [name for name in changes.machine if name in packages]
            if changed:
                messages.append(f"{key} is stale (changed since it ran: {', '.join(changed)}).")
    return messages


def _study_root(source: Path) -> Path | None:
    if not source.is_dir():
        return None
    for folder in (source.resolve(), source.resolve().parent):
        if (folder / "config/config.yaml").is_file():
            return folder
    return None
