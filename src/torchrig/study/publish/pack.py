"""Writes an archive. docs/formats.md describes its layout."""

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
from torchrig.report import paper, views
from torchrig.report.build import write_report
from torchrig.report.file_sets import LISTING
from torchrig.report.results import archive_zip
from torchrig.report.results.records import Results
from torchrig.study.config.jobs import Study
from torchrig.study.load import of_study
from torchrig.study.plan.fingerprint import Fingerprints
from torchrig.study.plan.reuse import RecordReuse, ReusePolicy
from torchrig.study.publish import metadata, not_held, verify_outputs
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
    exact: dict[str, Path]  # code and data
    scrubbed: dict[str, Path]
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
    _require_current(
        Fingerprints(study, None if scheduled else engines.choose_if_any(study), submitted)
    )
    results, about = of_study(study), study.settings.archive
    scrubber = scrubber_for(results, study.root)
    records, own_snakefiles = list(results.records.values()), _own_snakefiles(study, snakefiles)
    chosen = ChosenFiles(study, records, own_snakefiles.values())
    used = StudyFiles(study, records, chosen, scrubber)
    code = chosen.code - set(own_snakefiles.values())
    exact = {used.place(path): path for path in sorted(code | chosen.data)}
    exact |= {name: path for name, path in own_snakefiles.items() if path in chosen.code}
    config = used.config()
    lacking = {
        "not_held": scrubber.data(chosen.not_held),
        "secrets": secret_values.names_in(config.decode()),
    }
    contents = ArchiveContents(
        results=replace(results, records=_for_the_public(results, chosen.salted)),
        citation=metadata.Citation(about.title, about.authors, about.license),
        config=config,
        exact=exact,
        scrubbed={used.place(path): path for path in used.traces},
        traces=[used.place(path) for path in used.listed],
        python_path=used.python_path(),
        traces_against=[used.place(path) for path in used.against],
        lacking=lacking,
    )
    warnings = [
        f"Warning: {path} holds your name or home path, and code is archived exactly."
        for path in sorted(chosen.code)
        if scrubber.text(path.read_bytes()) != path.read_bytes()
    ]
    try:
        licenses.canonicalize_license_expression(about.license)
    except licenses.InvalidLicenseExpression:
        warnings.append(
            f"Warning: archive.license {about.license!r} is no SPDX name, such as CC-BY-4.0 or MIT."
            " Zenodo and citation managers will not know it."
        )
    written = _write_zip(contents, scrubber, save_image=about.save_image)
    return [*warnings, *chosen.notes, *not_held.needs(lacking), *written]


def _for_the_public(results: Results, salted: dict[str, str]) -> dict[str, Record]:
    """Salt the digests of withheld files, and drop those of secrets, and the study's path."""
    records = {}
    for key, record in results.records.items():
        public = map_text(lambda text: salted.get(text, text), record)
        public.pop("secrets", None)
        public.pop("study", None)
        if public.get("inputs") != record.get("inputs"):
            public["fingerprint"] = digest(public["inputs"])
        records[key] = public
    return records


def _own_snakefiles(study: Study, files: Sequence[Path]) -> dict[str, Path]:
    """Find the main Snakefile, and those that it includes from the study's folder."""
    main, *included = files or [locations.BUNDLE / "Snakefile"]
    own = [main, *(path for path in included if not path.is_relative_to(locations.WORKFLOW))]
    placed = {
        path.relative_to(study.root).as_posix(): path
        for path in own
        if path.is_relative_to(study.root)
    }
    if not placed.keys() & {"Snakefile", "workflow/Snakefile"}:  # where a rerun looks
        placed["Snakefile"] = main
    return placed


def _require_current(fingerprints: Fingerprints) -> None:
    reuse = RecordReuse(fingerprints, ReusePolicy.ANY)
    if stale := [
        f"  {job.key}: {why}" for job in fingerprints.study.jobs if (why := reuse.why_run(job))
    ]:
        remedy = "Run `snakemake --cores 1 report` first, with the same options."
        raise RigError(
            "\n".join(["Nothing was archived. These results are not current:", *stale[:30], remedy])
        )


def scrubber_for(results: Results, root: Path) -> Scrubber:
    code = [path.read_bytes() for path in _own_code(results).values()]
    return Scrubber(root, b" ".join([*code, *(key.encode() for key in results.records)]))


def _write_zip(contents: ArchiveContents, scrubber: Scrubber, *, save_image: bool) -> list[str]:
    """Stage the files, zip them and name the zip. Return messages for the terminal."""
    folder, notes = contents.results.folder / "archives", []
    folder.mkdir(exist_ok=True)
    for left_over in folder.glob(".draft-*"):
        shutil.rmtree(left_over, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder) as scratch:
        stage, draft = Path(scratch) / "crate", Path(scratch) / "draft.zip"
        _copy_files(contents, scrubber, stage)
        results = _redraw(contents, scrubber, stage)
        day = metadata.day_of(results)
        _describe(contents, stage, results, day)
        archive_zip.pack(stage, draft)
        checksum = file_digest(stage / archive_zip.SUMS)[:12]
        target = _free_name(folder / f"torchrig-{day}-{checksum}.zip", draft)
        if save_image:
            notes.append(_save_image(contents.results, target, Path(scratch)))
        if not target.exists():
            draft.rename(target)
    return [*notes, f"Archive: {target}"]


def _copy_files(contents: ArchiveContents, scrubber: Scrubber, stage: Path) -> None:
    results = contents.results
    exact = {f"study/{name}": path for name, path in contents.exact.items()}
    for name, path in (_own_code(results) | exact).items():
        (stage / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, stage / name)
    write_atomic(stage / "study/config/config.yaml", contents.config)
    for name, path in contents.scrubbed.items():
        if nsight.is_export(path):
            nsight.copy_events(path, stage / "study" / name, scrubber.data)
        else:
            scrubber.copy(path, stage / "study" / name)
    for key, found in results.records.items():
        write_json(stage / "results" / key / "record.json", scrubber.record(found))
        for name in found["artifacts"]:
            if not (source := results.folder / key / name).is_file():
                raise RigError(
                    f"Nothing was archived: {source} is gone. Run {found['name']} with --force."
                )
            scrubber.copy(source, stage / "results" / key / name)


def _redraw(contents: ArchiveContents, scrubber: Scrubber, stage: Path) -> Results:
    """Draw the report and paper again from the scrubbed records, so that they match them."""
    environments = [found["environment"] for found in contents.results.records.values()]
    manifest = {
        "format": archive_zip.FORMAT,
        "torchrig": __version__,
        "table_layout": paper.TABLE_LAYOUT,
        "jobs": list(contents.results.records),
        "claims": scrubber.data(contents.results.claims),
        "presentation": scrubber.data(contents.results.presentation),
        "drawn_with": verify_outputs.libraries(),
        "traces": [f"study/{name}" for name in contents.traces],
        "traces_against": [f"study/{name}" for name in contents.traces_against],
        "communication_kernels": scrubber.data(contents.results.communication_kernels),
        "python_path": [f"study/{name}" for name in contents.python_path],
        "image_ids": sorted({each["image_id"] for each in environments if each.get("image_id")}),
        **contents.lacking,
    }
    write_json(stage / archive_zip.MANIFEST, manifest)
    results = archive_zip.results_in(stage, manifest)
    if problems := write_report(results, results.folder).problems:
        raise RigError(f"Nothing was archived. {' '.join(problems)}")
    paper.write_paper(results, results.folder / "paper")
    return results


def _own_code(results: Results) -> dict[str, Path]:
    """Collect torchrig's own files, laid out as in a checkout even if it is installed."""
    package = {
        f"src/torchrig/{name}": path
        for name, path in archive_zip.files_of(locations.PACKAGE).items()
    }
    found = {name: path for name, path in package.items() if "/bundle/" not in name}
    for part in locations.BUNDLED:
        inside = (
            archive_zip.files_of(source)
            if (source := locations.BUNDLE / part).is_dir()
            else {"": source}
        )
        found |= {f"{part}/{name}".rstrip("/"): path for name, path in inside.items()}
    # In a checkout, the user's own files lie in experiments/ too. Ours are those with a view.
    used = {found.get("uses") for found in results.records.values()}
    builtin = {f"experiments/{name}.py" for name in {*views.VIEWS, *used}}
    return {
        f"code/{name}": path
        for name, path in found.items()
        if "/" not in name
        or path.suffix in (".py", ".j2", ".smk", ".json", ".txt", ".typed")
        or path.name in ("Dockerfile", "config.yaml")
        if name in builtin or not name.startswith("experiments/")
    }


def _describe(contents: ArchiveContents, stage: Path, kept: Results, day: str) -> None:
    about = contents.citation
    for listing in list(stage.rglob(LISTING)):
        listing.unlink()
    # In a checkout, torchrig's own config is the study's, and may name the user.
    shutil.copyfile(stage / "study/config/config.yaml", stage / "code/config/config.yaml")
    for name, text in metadata.citation_files(about, kept, day, contents.lacking).items():
        write_atomic(stage / name, text)
    sizes = {name: path.stat().st_size for name, path in archive_zip.files_of(stage).items()}
    write_atomic(stage / metadata.CRATE, metadata.crate(about, kept, day, sizes))
    sums = [f"{file_digest(path)}  {name}\n" for name, path in archive_zip.files_of(stage).items()]
    write_atomic(stage / archive_zip.SUMS, "".join(sums))


def _free_name(wanted: Path, draft: Path) -> Path:
    """Choose a name for the archive that overwrites no file with other contents."""
    target, count = wanted, 1
    while target.exists() and file_digest(target) != file_digest(draft):
        target = wanted.with_stem(f"{wanted.stem}-{(count := count + 1)}")
    return target


def _save_image(found: Results, archive: Path, scratch: Path) -> str:
    environments = (each["environment"] for each in found.records.values())
    used = [each for each in environments if each.get("runtime") in ENGINES]
    if not used:
        return "No image was saved, since these results used no Docker or Podman image."
    engine, target = min(each["runtime"] for each in used), archive.with_suffix(".image.tar")
    names = {each["image_id"]: each.get("image") for each in used}
    # An image that is saved by its id loads without a name, so no config would find it.
    renamed = {id_: name for id_, name in names.items() if not _still_names(engine, name, id_)}
    if not target.exists():
        several = ["--multi-image-archive"] if len(names) > 1 and machine.is_podman(engine) else []
        images = sorted(id_ if id_ in renamed else name for id_, name in names.items())
        command = [engine, "save", *several, "--output", str(scratch / "image.tar"), *images]
        if subprocess.run(command, stdin=subprocess.DEVNULL).returncode:
            raise RigError(
                f"Nothing was archived: {engine} could not save the image. Its output is above."
            )
        (scratch / "image.tar").rename(target)
    tags = [f"`{engine} tag {id_} {name}`" for id_, name in renamed.items() if name]
    return f"Image: {target}" + (f". After loading it, run {' and '.join(tags)}." if tags else "")


def _still_names(engine: str, name: str | None, image_id: str) -> bool:
    return name is not None and machine.image_id(engine, name) == image_id
