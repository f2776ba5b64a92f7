"""Writes an archive. docs/formats.md describes its layout.

The files are first copied to a staging folder, with the user's name scrubbed from them. The report
is then drawn again from those copies, so that it matches them. Last come the metadata and the
checksums, and the folder is zipped.
"""

import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging import licenses

from torchrig import __version__
from torchrig.core import locations, secret_values
from torchrig.core.errors import RigError
from torchrig.core.files import digest, file_digest, map_text, write_atomic, write_json
from torchrig.core.record import Record
from torchrig.core.spec import ENGINES
from torchrig.features.profiler.traces.readers import nsight
from torchrig.hardware import machine
from torchrig.report import compute, paper
from torchrig.report.build import write_report
from torchrig.report.file_sets import LISTING
from torchrig.report.results import archive_zip
from torchrig.report.results.records import Results
from torchrig.study.config.jobs import Study
from torchrig.study.load import read_study
from torchrig.study.plan.fingerprint import Fingerprints
from torchrig.study.plan.reuse import RecordReuse, ReusePolicy
from torchrig.study.publish import metadata, not_held, own_code, verify_outputs
from torchrig.study.publish.chosen_files import ChosenFiles
from torchrig.study.publish.scrub import Scrubber
from torchrig.study.publish.study_files import StudyFiles
from torchrig.study.runtimes import engines


@dataclass(frozen=True)
class ArchiveContents:
    """What goes into an archive. Files are named by their paths within its study/ folder."""

    results: Results
    citation: metadata.Citation
    config: bytes
    exact: dict[str, Path]  # code and data, which are copied byte for byte
    scrubbed: dict[str, Path]  # trace files, which are copied without the user's name
    traces: list[str]  # the files and folders that the config lists
    python_path: list[str]  # the folders that a rerun must find imports in
    traces_against: list[str]
    lacking: dict[str, Any]  # the manifest's `not_held` and `secrets`


def write_archive(
    study: Study,
    *,
    scheduled: bool,
    submitted: dict[str, Any] | None = None,
    snakefiles: Sequence[Path] = (),
) -> list[str]:
    """Archive the study's current results. Return messages for the terminal."""
    runtime = None if scheduled else engines.choose_if_any(study)
    _require_current(Fingerprints(study, runtime, submitted))

    results = read_study(study)
    scrubber = scrubber_for(results, study.root)
    users_snakefiles = _users_snakefiles(study, snakefiles)
    chosen = ChosenFiles(study, list(results.records.values()), users_snakefiles.values())
    contents = _gather_contents(study, results, chosen, users_snakefiles, scrubber)

    warnings = _warnings(chosen, scrubber, study.settings.archive.license)
    written = _write_zip(contents, scrubber, save_image=study.settings.archive.save_image)
    return [*warnings, *chosen.notes, *not_held.needs(contents.lacking), *written]


def _gather_contents(
    study: Study,
    results: Results,
    chosen: ChosenFiles,
    snakefiles: dict[str, Path],
    scrubber: Scrubber,
) -> ArchiveContents:
    files = StudyFiles(study, list(results.records.values()), chosen, scrubber)
    code = chosen.code - set(snakefiles.values())  # `snakefiles` already says where those go
    exact = {files.place(path): path for path in sorted(code | chosen.data)}
    exact |= {name: path for name, path in snakefiles.items() if path in chosen.code}

    config = files.config()
    about = study.settings.archive
    return ArchiveContents(
        results=replace(results, records=_public_records(results, chosen.salted)),
        citation=metadata.Citation(about.title, about.authors, about.license),
        config=config,
        exact=exact,
        scrubbed={files.place(path): path for path in files.trace_files},
        traces=[files.place(path) for path in files.traces],
        python_path=files.python_path(),
        traces_against=[files.place(path) for path in files.traces_against],
        lacking={
            "not_held": scrubber.scrub_json(chosen.not_held),
            "secrets": secret_values.names_in(config.decode()),
        },
    )


def _warnings(chosen: ChosenFiles, scrubber: Scrubber, licence: str) -> list[str]:
    warnings = [
        f"Warning: {path} holds your name or home path, and code is archived exactly."
        for path in sorted(chosen.code)
        if scrubber.scrub_text(path.read_bytes()) != path.read_bytes()
    ]
    try:
        licenses.canonicalize_license_expression(licence)
    except licenses.InvalidLicenseExpression:
        warnings.append(
            f"Warning: archive.license {licence!r} is no SPDX name, such as CC-BY-4.0 or MIT."
            " Zenodo and citation managers will not know it."
        )
    return warnings


def _public_records(results: Results, salted: dict[str, str]) -> dict[str, Record]:
    """Salt the digests of withheld files in the records. Drop the secrets' digests and `study`."""
    records = {}
    for key, record in results.records.items():
        public = map_text(lambda text: salted.get(text, text), record)
        public.pop("secrets", None)
        public.pop("study", None)
        if public.get("inputs") != record.get("inputs"):
            public["fingerprint"] = digest(public["inputs"])
        records[key] = public
    return records


def _users_snakefiles(study: Study, files: Sequence[Path]) -> dict[str, Path]:
    """Return the main Snakefile, and those that it includes from the study's folder.

    The keys are their paths within the archive's study/. `files` starts with the main one.
    """
    main, *included = files or [locations.BUNDLE / "Snakefile"]
    users_files = [
        main,
        *(path for path in included if not path.is_relative_to(locations.WORKFLOW)),
    ]
    placed = {
        path.relative_to(study.root).as_posix(): path
        for path in users_files
        if path.is_relative_to(study.root)
    }
    if not placed.keys() & {"Snakefile", "workflow/Snakefile"}:  # where a rerun looks
        placed["Snakefile"] = main
    return placed


def _require_current(fingerprints: Fingerprints) -> None:
    """Raise unless each job has a result for its present inputs, from any machine."""
    reuse = RecordReuse(fingerprints, ReusePolicy.ANY)
    reasons = {job.key: reuse.why_run(job) for job in fingerprints.study.jobs}
    stale = [f"  {key}: {reason}" for key, reason in reasons.items() if reason]
    if stale:
        remedy = "Run `snakemake --cores 1 report` first, with the same options."
        raise RigError(
            "\n".join(["Nothing was archived. These results are not current:", *stale[:30], remedy])
        )


def scrubber_for(results: Results, root: Path) -> Scrubber:
    """Make a scrubber that spares the words of torchrig's code and of the jobs' names."""
    texts = [path.read_bytes() for path in own_code.files_to_archive(results).values()]
    texts += [key.encode() for key in results.records]
    return Scrubber(root, vocabulary=b" ".join(texts))


def _write_zip(contents: ArchiveContents, scrubber: Scrubber, *, save_image: bool) -> list[str]:
    """Stage the files, zip them and name the zip. Return messages for the terminal."""
    folder = contents.results.folder / "archives"
    folder.mkdir(exist_ok=True)
    for left_over in folder.glob(".draft-*"):
        shutil.rmtree(left_over, ignore_errors=True)

    notes = []
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as scratch:
        stage = Path(scratch) / "crate"
        _copy_files(contents, scrubber, stage)
        results = _redraw(contents, scrubber, stage)
        day = metadata.day_of(results)
        _write_metadata(contents, stage, results, day)

        draft = Path(scratch) / "draft.zip"
        archive_zip.pack(stage, draft)
        checksum = file_digest(stage / archive_zip.SUMS)[:12]
        target = _free_name(folder / f"torchrig-{day}-{checksum}.zip", draft)
        if save_image:
            notes.append(_save_image(contents.results, target, Path(scratch)))
        if not target.exists():
            draft.rename(target)
    return [*notes, f"Archive: {target}"]


def _copy_files(contents: ArchiveContents, scrubber: Scrubber, stage: Path) -> None:
    """Stage torchrig's code, the study's files, and the records with their artifacts."""
    results = contents.results
    exact = {f"study/{name}": path for name, path in contents.exact.items()}
    for name, path in (own_code.files_to_archive(results) | exact).items():
        (stage / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, stage / name)
    write_atomic(stage / "study/config/config.yaml", contents.config)
    for name, path in contents.scrubbed.items():
        if nsight.is_export(path):
            nsight.copy_events(path, stage / "study" / name, scrubber.scrub_json)
        else:
            scrubber.copy(path, stage / "study" / name)

    for key, record in results.records.items():
        write_json(stage / "results" / key / "record.json", scrubber.scrub_record(record))
        for name in record["artifacts"]:
            source = results.folder / key / name
            if not source.is_file():
                raise RigError(
                    f"Nothing was archived: {source} is gone. Run {record['name']} with --force."
                )
            scrubber.copy(source, stage / "results" / key / name)


def _redraw(contents: ArchiveContents, scrubber: Scrubber, stage: Path) -> Results:
    """Write the manifest, and draw the report and the paper files from the staged records.

    Return the results as they are read from `stage`.
    """
    environments = [record["environment"] for record in contents.results.records.values()]
    image_ids = {environment.get("image_id") for environment in environments}
    manifest = {
        "format": archive_zip.FORMAT,
        "torchrig": __version__,
        "table_layout": paper.TABLE_LAYOUT,
        "jobs": list(contents.results.records),
        "claims": scrubber.scrub_json(contents.results.claims),
        "presentation": scrubber.scrub_json(contents.results.presentation),
        "other_attempts": compute.other_attempts(contents.results),
        "drawn_with": verify_outputs.libraries(),
        "traces": [f"study/{name}" for name in contents.traces],
        "traces_against": [f"study/{name}" for name in contents.traces_against],
        "communication_kernels": scrubber.scrub_json(contents.results.communication_kernels),
        "python_path": [f"study/{name}" for name in contents.python_path],
        "image_ids": sorted(image_id for image_id in image_ids if image_id),
        **contents.lacking,
    }
    write_json(stage / archive_zip.MANIFEST, manifest)
    results = archive_zip.results_in(stage, manifest)
    problems = write_report(results, results.folder).problems
    if problems:
        raise RigError(f"Nothing was archived. {' '.join(problems)}")
    paper.write_paper(results, results.folder / "paper")
    return results


def _write_metadata(contents: ArchiveContents, stage: Path, results: Results, day: str) -> None:
    """Write the README, the citation files and the RO-Crate, and last the checksums of all."""
    about = contents.citation
    for listing in list(stage.rglob(LISTING)):
        listing.unlink()
    # In a checkout, torchrig's own config is the study's, and may name the user.
    shutil.copyfile(stage / "study/config/config.yaml", stage / "code/config/config.yaml")
    for name, text in metadata.citation_files(about, results, day, contents.lacking).items():
        write_atomic(stage / name, text)
    sizes = {name: path.stat().st_size for name, path in archive_zip.files_of(stage).items()}
    write_atomic(stage / metadata.CRATE, metadata.crate(about, results, day, sizes))
    sums = [f"{file_digest(path)}  {name}\n" for name, path in archive_zip.files_of(stage).items()]
    write_atomic(stage / archive_zip.SUMS, "".join(sums))


def _free_name(wanted: Path, draft: Path) -> Path:
    """Choose a name for the archive that overwrites no file with other contents."""
    target = wanted
    count = 1
    while target.exists() and file_digest(target) != file_digest(draft):
        count += 1
        target = wanted.with_stem(f"{wanted.stem}-{count}")
    return target


def _save_image(results: Results, archive: Path, scratch: Path) -> str:
    """Save the results' container images beside the archive. Return a message for the terminal."""
    environments = [record["environment"] for record in results.records.values()]
    in_engines = [env for env in environments if env.get("runtime") in ENGINES]
    if not in_engines:
        return "No image was saved, since these results used no Docker or Podman image."

    engine = min(env["runtime"] for env in in_engines)
    name_by_id = {env["image_id"]: env.get("image") for env in in_engines}
    images = []
    tag_commands = []
    for image_id, name in name_by_id.items():
        if _still_names(engine, name, image_id):
            images.append(name)
        else:
            # An image that is saved by its id loads without a name, so no config would find it.
            images.append(image_id)
            if name:
                tag_commands.append(f"`{engine} tag {image_id} {name}`")

    target = archive.with_suffix(".image.tar")
    if not target.exists():
        command = [engine, "save"]
        if len(images) > 1 and machine.is_podman(engine):
            command.append("--multi-image-archive")
        command += ["--output", str(scratch / "image.tar"), *sorted(images)]
        if subprocess.run(command, stdin=subprocess.DEVNULL).returncode:
            raise RigError(
                f"Nothing was archived: {engine} could not save the image. Its output is above."
            )
        (scratch / "image.tar").rename(target)

    if tag_commands:
        return f"Image: {target}. After loading it, run {' and '.join(tag_commands)}."
    return f"Image: {target}"


def _still_names(engine: str, name: str | None, image_id: str) -> bool:
    """Say whether `name` still stands for this image. A rebuild may have moved the tag."""
    return name is not None and machine.image_id(engine, name) == image_id
