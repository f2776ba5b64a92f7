"""The list of jobs that still belong to the study.

An entry that is removed keeps its folder, since no result is ever deleted. This list keeps its
records out of a report that is drawn from the folder alone.

The file has two keys: `jobs` has the jobs' keys, and `configured` has the entries that
config/config.yaml had when the list was written.
"""

from dataclasses import replace
from pathlib import Path

from torchrig.core.files import read_json_or_empty, write_json
from torchrig.report.results.records import Results, entry_name, record_files
from torchrig.study.config.jobs import Study
from torchrig.study.config.reading import entry_names

FILE = ".jobs.json"


def update(study: Study, *, replace_all: bool) -> None:
    """Add the study's jobs to the list, and with `replace_all` drop entries that are gone.

    A run of single entries may use a config of its own, so it must not set `replace_all`.
    """
    previous_keys = read_json_or_empty(study.results / FILE).get("jobs")
    if not previous_keys:
        previous_keys = list(record_files(study.results))

    entries = {job.name for job in study.jobs}
    other_keys = [key for key in previous_keys if entry_name(key) not in entries]
    if replace_all:
        other_keys = [key for key in other_keys if entry_name(key) in study.settings.experiments]

    keys = [job.key for job in study.jobs] + other_keys
    write_json(study.results / FILE, {"jobs": keys, "configured": _configured_entries(study.root)})


def current(results: Results, root: Path | None) -> Results:
    """Drop the records that are no longer listed. `root` is the study's folder, if known."""
    listing = read_json_or_empty(results.folder / FILE)
    if not listing:
        return results

    # An entry may have left the config since the last run wrote the list.
    removed = set(listing["configured"]) - set(_configured_entries(root)) if root else set()
    records = {
        key: results.records[key]
        for key in listing["jobs"]
        if key in results.records and entry_name(key) not in removed
    }
    left_out = [key for key in results.records if key not in records]
    return replace(results, records=records, left_out=left_out)


def _configured_entries(root: Path) -> list[str]:
    config = root / "config/config.yaml"
    return entry_names(config) if config.is_file() else []
