"""Finds a stored record to reuse for a job: the latest, an earlier one, or another machine's."""

from collections.abc import Iterator
from enum import Enum
from pathlib import Path

from torchrig.core import record
from torchrig.core.errors import listed
from torchrig.core.files import read_json_or_empty, write_json
from torchrig.core.record import Record
from torchrig.hardware import machine
from torchrig.report.results.records import all_hardware
from torchrig.study.config.jobs import Job, Study
from torchrig.study.plan.fingerprint import Fingerprints, InputChanges


class ReusePolicy(Enum):
    """Which results to reuse when the work is the same, but the machine differs."""

    UNREPEATABLE = "a scheduler's, or those of a kind of device that is not here"
    ANY = "any machine's"


def update_arms(study: Study) -> None:
    """Put today's baseline, margin and target into the runs' records. No run depends on them."""
    for job in (job for job in study.jobs if job.arm):
        file = study.results / job.key / "record.json"
        if (found := read_json_or_empty(file)).get("arm", job.arm) != job.arm:
            write_json(file, found | {"arm": job.arm})


class RecordReuse:
    def __init__(
        self, fingerprints: Fingerprints, accept: ReusePolicy, *, dry_run: bool = False
    ) -> None:
        self.fingerprints, self.accept, self.dry_run = fingerprints, accept, dry_run
        self.notes: dict[str, str] = {}  # for the terminal, by job

    def why_run(self, job: Job, *, from_history: bool = True) -> str | None:
        """Say why the job must run.

        If a record can be reused, make it the latest and return None.
        """
        if (reason := self.fingerprints.why_stale(job)) is None:
            return None
        folder = self.fingerprints.study.results / job.key
        try:
            latest = record.read(folder / "record.json")
        except (FileNotFoundError, record.RecordError):
            return reason
        if latest["status"] == "crashed":
            if not latest.get("inputs") or latest["inputs"] == self.fingerprints.inputs(job):
                return reason  # it crashed with these same inputs, so it is tried again
        elif self._is_reusable(job, latest):
            return None
        if not from_history:
            return reason
        for file, earlier in _history(folder):
            if self._is_reusable(job, earlier):
                self.notes.setdefault(job.key, f"the matching result of {earlier['started'][:10]}")
                if not self.dry_run:
                    record.restore(folder, file)
                return None
        return reason

    def _is_reusable(self, job: Job, found: Record) -> bool:
        if not found.get("inputs"):
            return False
        changes = self.fingerprints.changes(job, found)
        if changes.work or (changes.machine and not self._accepts(found, changes)):
            return False
        if changes.machine:
            where = "; ".join(all_hardware([found]))
            if found["environment"].get("scheduled"):
                where += ", under a scheduler"
            if absent := [name for name in changes.machine if name in found.get("reads", {})]:
                where += f", with {listed(absent)}, which is not here"
            self.notes[job.key] = f"measured on {where}; --force measures here"
        return True

    def _accepts(self, found: Record, changes: InputChanges) -> bool:
        if self.accept is ReusePolicy.ANY:
            return True
        if self.fingerprints.runtime is None:  # the scheduler can measure it again
            return False
        device = found["environment"].get("device")
        is_here = device == "cpu" or "hardware" not in changes.machine
        if device == "cuda" and not is_here:
            is_here = bool(machine.gpus_to_use())
        return bool(found["environment"].get("scheduled")) or not is_here


def _history(folder: Path) -> Iterator[tuple[Path, Record]]:
    """Yield the earlier records that did not crash and still have their files, newest first."""
    for file in sorted(folder.glob("history/*.json"), reverse=True):
        try:
            found = record.read(file)
        except record.RecordError:
            continue
        if found["status"] != "crashed" and all((folder / a).is_file() for a in found["artifacts"]):
            yield file, found
