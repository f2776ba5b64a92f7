"""Checks that an archive's config, code and data are those that its records were made with."""

from collections.abc import Iterator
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
    folder, findings = results.folder.parent, CheckResult()
    not_held = {entry["name"]: entry for entry in manifest.get("not_held", [])}
    changed = [
        name
        for found in results.records.values()
        for name in _changed_files(found, folder, not_held)
    ]
    findings.problems += [
        f"Is not what the records were measured with: {n}" for n in dict.fromkeys(changed)
    ]
    if not all(isinstance(found.get("code"), dict) for found in results.records.values()):
        findings.unchecked.append("code/src/, of which its records hold no digests by file")
    try:
        study = make_study(settings, folder / "study")
    except RigError as error:
        withheld = [name for name, entry in not_held.items() if entry["reason"] == WITHHELD]
        if needed := [name for name in withheld if name in str(error)]:
            findings.unchecked.append(f"its config, which needs the withheld {needed[0]}")
        elif same_release:
            findings.problems.append(f"The config cannot be that of these records. {error}")
        else:
            findings.unchecked.append(f"its config, which this release refuses ({error})")
        return findings
    findings.problems += [
        f"The config does not agree with the records: {what}"
        for what in _disagreements(study, results)
    ]
    return findings


def _changed_files(found: Record, folder: Path, not_held: dict[str, NotHeld]) -> Iterator[str]:
    """Each file that a job used must be either held or listed, with the record's digest."""
    inputs, uses = found.get("inputs") or {}, found.get("uses") or ""
    users = (
        found.get("reads", {}) | found.get("sources", {}) | inputs.get("model or data files", {})
    )
    digests = {}
    for name, digest in users.items():
        is_by_content = digest and not digest.startswith((BY_SIZE_AND_TIME, SALTED))
        if name in not_held:
            if is_by_content and not_held[name]["digest"] != digest and name != uses:
                yield f"{name}, as the manifest lists it"
        elif is_by_content:
            digests[f"study/{archived_name(name)}"] = digest
        elif digest and not (folder / "study" / archived_name(name)).exists():
            yield f"{name}, which is neither held nor listed"
    file = f"study/{archived_name(uses)}" if uses.endswith(".py") else f"code/experiments/{uses}.py"
    if uses in not_held:
        pass
    elif "experiment code" in inputs:  # its FIGURES and TABLES may have changed since
        digests.pop(file, None)
        yield from _if_changed(folder, file, inputs["experiment code"], measuring_digest)
    elif "experiment file" in inputs:
        digests[file] = inputs["experiment file"]
    for name, digest in digests.items():
        yield from _if_changed(folder, name, digest, content_digest)
    if isinstance(found.get("code"), dict):
        for name, digest in found["code"].items():
            yield from _if_changed(folder, f"code/src/torchrig/{name}", digest, code_digest)


def _if_changed(folder: Path, name: str, digest: str, digest_of: Any) -> Iterator[str]:
    path = (folder / name).resolve()
    try:
        if not path.is_relative_to(folder.resolve()) or digest_of(path) != digest:
            yield name
    except (OSError, ValueError, RigError):
        yield name


def _disagreements(study: Study, results: Results) -> Iterator[str]:
    claims = [claim.model_dump() for claim in study.settings.claims]
    # An earlier release has fewer keys in a claim.
    if [*map(_given, plain(claims))] != [*map(_given, results.claims)]:
        yield "claims"
    for kind, own in study.presentation.items():
        if list(plain(own).items()) != list(results.presentation.get(kind, {}).items()):
            yield kind
    entries = by_entry(results.records)
    for name in dict.fromkeys([*entries, *(job.name for job in study.jobs)]):
        jobs, records = [job for job in study.jobs if job.name == name], entries.get(name, {})
        if len(jobs) != len(records):
            yield f"{name} has {len(jobs)} jobs in it, and {len(records)} records"
            continue
        for job, (key, found) in zip(jobs, records.items(), strict=True):
            then = (found.get("inputs") or {}) | {"uses": found.get("uses")}
            if _comparable(job.arm) != _comparable(found.get("arm", {})):
                yield f"{key}: its arm, baseline, margin or target"
            for what, now in plain(asked_for(study, job) | {"uses": job.uses}).items():
                if what in then and _comparable(now) != _comparable(then[what]):
                    yield f"{key}: {what}"


def _given(claim: dict[str, Any]) -> dict[str, Any]:
    return {key: anonymous(value) for key, value in claim.items() if value is not None}


def _comparable(value: Any) -> Any:
    """The records of earlier releases hold the secrets that a config now loses as it is read."""
    return anonymous(_placed(value))


def _placed(value: Any) -> Any:
    """Map original file names, as records have them, to the archived ones in the config."""
    if isinstance(value, dict):
        return {_placed(key): _placed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_placed(item) for item in value]
    if not isinstance(value, str):
        return value
    return SCRIPT_PATH.sub(lambda found: archived_name(found[0]), archived_name(value))
