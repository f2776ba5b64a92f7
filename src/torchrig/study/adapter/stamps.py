"""The empty files that stand for results in Snakemake's graph.

Records decide what is stale, not Snakemake's file times or metadata. A rule's output is a stamp,
which is made or removed here to match the record. Snakemake deletes a job's outputs before it
runs and after it fails, so no result is ever one of them.
"""

import time
from pathlib import Path

from torchrig.core.files import digest, write_atomic
from torchrig.study import report_freshness
from torchrig.study.config.jobs import Job, Study
from torchrig.study.inputs.digests import STATE


class Stamps:
    """Names and updates the stamps of one results folder."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.folder = STATE / digest(str(study.results))[:8]

    def for_step(self, step: str) -> Path:
        return self.folder / step

    def for_job(self, job: Job) -> Path:
        """Return jobs/ENTRY, or jobs/ENTRY.sweep/POINT for a point of a sweep."""
        return self.for_step("jobs/" + job.key.replace("/", ".sweep/"))

    def match(self, stale: set[str]) -> None:
        """Remove the stamps of the jobs in `stale`, and create those of all other jobs."""
        for job in self.study.jobs:
            _set_stamp(self.for_job(job), is_current=job.key not in stale)
        is_report_current = not stale and report_freshness.is_current(self.study)
        _set_stamp(self.for_step("report"), is_current=is_report_current)

        # If summary.csv exists, Snakemake does not rebuild its missing inputs. It does react to a
        # newer input, so the input `changed` is rewritten to force the update. That file gets new
        # contents, since Snakemake compares those too.
        changed = self.for_step("changed")
        if not is_report_current or not changed.exists():
            write_atomic(changed, str(time.time_ns()))


def _set_stamp(stamp: Path, *, is_current: bool) -> None:
    if not is_current:
        stamp.unlink(missing_ok=True)
    elif not stamp.exists():
        stamp.parent.mkdir(parents=True, exist_ok=True)
        stamp.touch()
