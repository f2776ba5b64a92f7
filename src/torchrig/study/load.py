"""Loads the results in a study, a results folder or an archive."""

import os
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from torchrig.core import locations, record
from torchrig.core.errors import RigError
from torchrig.report.results import archive_zip
from torchrig.report.results.records import Results, busy_note, read_folder
from torchrig.study.config import presentation
from torchrig.study.config.jobs import Study
from torchrig.study.config.reading import load_settings
from torchrig.study.config.schema import Settings
from torchrig.study.plan import listing

if TYPE_CHECKING:
    import pandas as pd


def load(source: str | os.PathLike[str]) -> "pd.DataFrame":
    """Return the rows of a results folder, study or archive, with a column for each label."""
    from torchrig.report.results import frames

    with tempfile.TemporaryDirectory() as scratch:
        results = open_results(Path(source).expanduser(), Path(scratch))
        frame = frames.results_frame(results)  # which may read an archive's logs
    for key, job in results.records.items():
        if job["status"] == "failed":
            warnings.warn(f"{key} failed, and its rows are here: {job['reason']}", stacklevel=2)
        elif job["status"] == "crashed":
            warnings.warn(f"{key} crashed, and has no rows: {job['reason']}", stacklevel=2)
        busy = busy_note(key, job)
        if busy:
            warnings.warn(f"{key}: {busy}", stacklevel=2)
    if results.left_out:
        warnings.warn(left_out_note(results), stacklevel=2)
    return frame


def left_out_note(results: Results) -> str:
    return f"Left out, since the study no longer has them: {', '.join(results.left_out[:10])}."


def read_study(study: Study) -> Results:
    """Read the latest record of each of the study's jobs."""
    records = {job.key: record.read(study.results / job.key / "record.json") for job in study.jobs}
    results = Results(study.results, records, presentation=study.presentation)
    return _add_config(results, study.settings, study.root)


def open_results(source: Path, scratch: Path) -> Results:
    """Open a results folder, a study folder or an archive, which is unpacked into `scratch`."""
    if not source.exists():
        raise RigError(f"There is no file or folder {source}.")
    if not source.is_dir():
        return archive_zip.open_intact(source, scratch)

    config = source / "config/config.yaml"
    if not config.is_file():  # a results folder, which may lie in a study
        root = source.resolve().parent
        is_in_study = (root / "config/config.yaml").is_file()
        return listing.current(read_folder(source), root if is_in_study else None)

    settings = load_settings([config])
    folder = locations.expand(settings.results, source)
    results = listing.current(read_folder(folder), source)
    # The presentation is the figures and tables that the user has specified.
    authored = presentation.as_plain_data(settings, source)
    authored = presentation.within(authored, entries=set(results.entries()))
    return _add_config(replace(results, presentation=authored), settings, source)


def _add_config(results: Results, settings: Settings, root: Path) -> Results:
    """Add the config's claims and traces to the results."""
    entries = results.entries()
    return replace(
        results,
        claims=[claim.model_dump() for claim in settings.claims if claim.experiment in entries],
        traces=[locations.expand(name, root) for name in settings.traces],
        traces_against=[locations.expand(name, root) for name in settings.traces_against],
        communication_kernels=settings.communication_kernels,
    )
