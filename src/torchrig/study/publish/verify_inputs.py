"""Checks that an archive's config, code and data are those that its records were made with."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torchrig.core.errors import RigError
from torchrig.core.files import plain
from torchrig.core.record import Record
from torchrig.core.signature import measuring_digest
from torchrig.report.results.records import Results, by_entry
from torchrig.study.config.jobs import Study, make_study
from torchrig.study.config.schema import Settings
from torchrig.study.config.secrets import anonymous
from torchrig.study.inputs.digests import SALTED, content_digest
from torchrig.study.inputs.read_files import BY_SIZE_AND_TIME
from torchrig.study.plan.fingerprint import asked_for, code_digest
from torchrig.study.publish.not_held import WITHHELD, NotHeld
from torchrig.study.publish.study_files import SCRIPT_PATH, archived_name
from torchrig.study.publish.verify_outputs import CheckResult


def check(
    results: Results, settings: Settings, manifest: dict[str, Any], *, same_release: bool
) -> CheckResult:
    """Compare the archive's files, and then its config, with what its records say."""
    folder = results.folder.parent
    not_held = {entry["name"]: entry for entry in manifest.get("not_held", [])}
    findings = CheckResult()

    changed: list[str] = []
    for record in results.records.values():
        changed += _changed_files(record, folder, not_held)
    for name in dict.fromkeys(changed):
        findings.problems.append(f"Is not what the records were measured with: {name}")
    if not all(isinstance(record.get("code"), dict) for record in results.records.values()):
        findings.unchecked.append("code/src/, of which its records hold no digests by file")

    try:
        study = make_study(settings, folder / "study", is_stored=True)
    except RigError as error:
        withheld = [name for name, entry in not_held.items() if entry["reason"] == WITHHELD]
        needed = [name for name in withheld if name in str(error)]
        if needed:
            findings.unchecked.append(f"its config, which needs the withheld {needed[0]}")
        elif same_release:
            findings.problems.append(f"The config cannot be that of these records. {error}")
        else:
            findings.unchecked.append(f"its config, which this release refuses ({error})")
        return findings

    for subject in _disagreements(study, results):
        findings.problems.append(f"The config does not agree with the records: {subject}")
    return findings


def _changed_files(record: Record, folder: Path, not_held: dict[str, NotHeld]) -> Iterator[str]:
    """Yield each file that a job used, unless the archive holds or lists it with the same digest.

    `folder` is the unpacked archive. A fingerprint that is salted, or is a size and a time, cannot
    be compared, so such a file need only be held or listed.
    """
    inputs = record.get("inputs") or {}
    uses = record.get("uses") or ""  # the experiment: a built-in's name, or the user's file
    users_files = record.get("reads", {}) | record.get("sources", {})
    users_files |= inputs.get("model or data files", {})

    expected_digests = {}  # by the files' names in the archive
    for name, digest in users_files.items():
        is_by_content = digest and not digest.startswith((BY_SIZE_AND_TIME, SALTED))
        if name in not_held:
            if is_by_content and not_held[name]["digest"] != digest and name != uses:
                yield f"{name}, as the manifest lists it"
        elif is_by_content:
            expected_digests[f"study/{archived_name(name)}"] = digest
        elif digest and not (folder / "study" / archived_name(name)).exists():
            yield f"{name}, which is neither held nor listed"

    # The experiment's file is compared by the digest among the job's inputs.
    if uses not in not_held:
        is_builtin = not uses.endswith(".py")
        file = f"code/experiments/{uses}.py" if is_builtin else f"study/{archived_name(uses)}"
        if "experiment code" in inputs:  # its FIGURES and TABLES may have changed since
            expected_digests.pop(file, None)
            if not _has_digest(folder, file, inputs["experiment code"], measuring_digest):
                yield file
        elif "experiment file" in inputs:
            expected_digests[file] = inputs["experiment file"]

    for name, digest in expected_digests.items():
        if not _has_digest(folder, name, digest, content_digest):
            yield name

    # Last come torchrig's own files.
    if isinstance(record.get("code"), dict):
        for name, digest in record["code"].items():
            file = f"code/src/torchrig/{name}"
            if not _has_digest(folder, file, digest, code_digest):
                yield file


def _has_digest(folder: Path, name: str, digest: str, digest_of: Callable[[Path], Any]) -> bool:
    """Say whether a file lies within the archive's folder, can be read, and has the digest."""
    path = (folder / name).resolve()
    try:
        return path.is_relative_to(folder.resolve()) and digest_of(path) == digest
    except (OSError, ValueError, RigError):
        return False


def _disagreements(study: Study, results: Results) -> Iterator[str]:
    """Yield each part of the config that differs from the manifest or from a record."""
    claims = plain([claim.model_dump() for claim in study.settings.claims])
    if list(map(_comparable_claim, claims)) != list(map(_comparable_claim, results.claims)):
        yield "claims"
    for kind, specs in study.presentation.items():
        if list(plain(specs).items()) != list(results.presentation.get(kind, {}).items()):
            yield kind

    entries = by_entry(results.records)
    for name in dict.fromkeys([*entries, *(job.name for job in study.jobs)]):
        jobs = [job for job in study.jobs if job.name == name]
        records = entries.get(name, {})
        if len(jobs) != len(records):
            yield f"{name} has {len(jobs)} jobs in it, and {len(records)} records"
            continue

        for job, (key, record) in zip(jobs, records.items(), strict=True):
            if _comparable(job.arm) != _comparable(record.get("arm", {})):
                yield f"{key}: its arm, baseline, margin or target"
            recorded = (record.get("inputs") or {}) | {"uses": record.get("uses")}
            configured = plain(asked_for(study, job) | {"uses": job.uses})
            for subject, value in configured.items():
                if subject in recorded and _comparable(value) != _comparable(recorded[subject]):
                    yield f"{key}: {subject}"


def _comparable_claim(claim: dict[str, Any]) -> dict[str, Any]:
    """Drop a claim's empty keys, since an earlier release has fewer keys."""
    return {key: anonymous(value) for key, value in claim.items() if value is not None}


def _comparable(value: Any) -> Any:
    """Normalize file names and secrets, so that a record and the config can be compared.

    The records of earlier releases hold secrets, which a config loses as it is read.
    """
    return anonymous(_use_archived_names(value))


def _use_archived_names(value: Any) -> Any:
    """Map original file names, as records have them, to the archived ones in the config."""
    if isinstance(value, dict):
        return {_use_archived_names(key): _use_archived_names(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_use_archived_names(item) for item in value]
    if not isinstance(value, str):
        return value
    return SCRIPT_PATH.sub(lambda match: archived_name(match[0]), archived_name(value))
