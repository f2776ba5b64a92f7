"""Keeps the report and the paper files up to date with the study.

Beside the report lies a JSON file, its *note*. It has a digest of the report's inputs, the names of
its files, and the lines that the terminal shows at the end of a run.

Planning imports this module, so the slow imports are inside its functions.
"""

import json
from pathlib import Path
from typing import Any

from torchrig.core import locations
from torchrig.core.errors import RigError
from torchrig.core.files import digest, file_digest, read_json_or_empty, write_json
from torchrig.features.profiler.traces.readers.trace_files import files_in
from torchrig.report.results.records import NOTE
from torchrig.study.config.jobs import Study
from torchrig.study.inputs.digests import cached_digest
from torchrig.study.load import read_study


def is_current(study: Study) -> bool:
    """Say whether the report's files all exist and were drawn from the present inputs."""
    note = read_json_or_empty(study.results / NOTE)
    has_all_files = all((study.results / name).is_file() for name in note.get("files", []))
    return has_all_files and note.get("inputs") == _inputs_digest(study)


def closing_lines(study: Study) -> tuple[list[str], list[str]]:
    """Return the lines on claims and on missing figures, and the errors that fail the run."""
    note = read_json_or_empty(study.results / NOTE)
    return note.get("claims", []) + note.get("not_drawn", []), note.get("problems", [])


def refresh(study: Study) -> None:
    """Write the report, and note what it was drawn from."""
    from torchrig.report import build, claims

    inputs = _inputs_digest(study)
    results = read_study(study)
    (study.results / NOTE).unlink(missing_ok=True)
    document = build.write_report(results, study.results)

    files = ["report.html", "report.md", "summary.csv"]
    for section in document.all_sections:
        files += [f"figures/{plot.name}.png" for plot in section.plots]
    judgements = claims.judge_all(results)
    note = {
        "inputs": inputs,
        "files": files,
        "claims": [str(judgement) for judgement in judgements if judgement.verdict != claims.ERROR],
        "not_drawn": document.not_drawn + document.name_warnings,
        "problems": document.problems,
    }
    write_json(study.results / NOTE, note)


def refresh_paper(study: Study) -> list[str]:
    """Rewrite any existing paper files, so that they never hold older numbers than the report."""
    from torchrig.report.file_sets import LISTING, write_set
    from torchrig.report.paper import write_paper

    folder = study.results / "paper"
    if not (folder / LISTING).exists():
        return []
    try:
        return [
            *write_paper(read_study(study), folder),
            f"The paper files follow the report: {folder}",
        ]
    except RigError:  # a mistake in a claim or a figure, which the report shows
        write_set(folder, {})
        return [f"The paper files in {folder} were out of date, and are removed."]


def _inputs_digest(study: Study) -> str:
    return digest(
        [
            [[job.key, file_digest(study.results / job.key / "record.json")] for job in study.jobs],
            [claim.model_dump() for claim in study.settings.claims],
            json.dumps(study.presentation, default=str),  # not sorted: order affects the report
            _trace_digests(study.settings.traces, study.root),
            _trace_digests(study.settings.traces_against, study.root),
            study.settings.communication_kernels,
            [*map(file_digest, locations.code_files().values())],
        ]
    )


def _trace_digests(listed: list[str], root: Path) -> list[Any]:
    files = [file for name in listed for file in files_in(locations.expand(name, root))]
    return [[file.name, cached_digest(file, root)] for file in files]
