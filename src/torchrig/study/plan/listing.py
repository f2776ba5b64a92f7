"""The list of jobs that still belong to the study.

An entry that is removed keeps its folder, since no result is ever deleted. This list keeps its
records out of a report that is drawn from the folder alone.
"""

from dataclasses import replace
from pathlib import Path

from torchrig.core.files import read_json_or_empty, write_json
from torchrig.report.results.records import Results, record_files
from torchrig.study.config.jobs import Study
from torchrig.study.config.reading import entry_names

FILE = ".jobs.json"


def update(study: Study, *, replace_all: bool) -> None:
    """Add the study's jobs to the list, and with `replace_all` drop entries that are gone.

    A run of single entries may use a config of its own, so it only adds.
    """
    names = {job.name for job in study.jobs}
    before = read_json_or_empty(study.results / FILE).get("jobs") or list(
        record_files(study.results)
    )
    kept = [key for key in before if _entry(key) not in names]
    if replace_all:
        kept = [key for key in kept if _entry(key) in study.settings.experiments]
    jobs = [*(job.key for job in study.jobs), *kept]
    write_json(study.results / FILE, {"jobs": jobs, "configured": _configured(study.root)})


def current(results: Results, root: Path | None) -> Results:
    """Drop the records that are no longer listed. `root` is the study's folder, if known."""
    listed = read_json_or_empty(results.folder / FILE)
    if not listed:
        return results
    removed = set(listed["configured"]) - set(_configured(root)) if root else set()
    keys = [key for key in listed["jobs"] if key in results.records and _entry(key) not in removed]
    left_out = [key for key in results.records if key not in keys]
    return replace(results, records={key: results.records[key] for key in keys}, left_out=left_out)


def _configured(root: Path) -> list[str]:
    config = root / "config/config.yaml"
    return entry_names(config) if config.is_file() else []


def _entry(key: str) -> str:
    return key.partition("/")[0]
