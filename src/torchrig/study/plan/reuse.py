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
    """Put the config's present baseline, margin and target into the records of the arms.

    An arm is one way of training in a comparison over seeds (docs/convergence.md). These values
    affect only its verdict, so a change to them needs no new run.
    """
    for job in study.jobs:
        if not job.arm:
            continue
        file = study.results / job.key / "record.json"
        stored = read_json_or_empty(file)
        if "arm" in stored and stored["arm"] != job.arm:
            write_json(file, stored | {"arm": job.arm})


class RecordReuse:
    """Decides for each job whether a stored record will do, or the job must run."""

    def __init__(
        self, fingerprints: Fingerprints, accept: ReusePolicy, *, dry_run: bool = False
    ) -> None:
        self.fingerprints = fingerprints
        self.accept = accept
        self.dry_run = dry_run
        self.notes: dict[str, str] = {}  # for the terminal, by job

    def why_run(self, job: Job, *, from_history: bool = True) -> str | None:
        """Say why the job must run, or return None if a stored record will do.

        If that record is an earlier one, from history/, it is restored as the job's latest.
        """
        reason = self.fingerprints.why_stale(job)
        if reason is None:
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

        if from_history and self._restore_earlier(job, folder):
            return None
        return reason

    def _restore_earlier(self, job: Job, folder: Path) -> bool:
        """Make the newest reusable record in history/ the latest. Say whether there was one."""
        for file, earlier in _history(folder):
            if self._is_reusable(job, earlier):
                self.notes.setdefault(job.key, f"the matching result of {earlier['started'][:10]}")
                if not self.dry_run:
                    record.restore(folder, file)
                return True
        return False

    def _is_reusable(self, job: Job, stored: Record) -> bool:
        """Say whether a record will do for the job. One from another machine gets a note."""
        if not stored.get("inputs"):
            return False
        changes = self.fingerprints.changes(job, stored)
        if changes.work:
            return False
        if not changes.machine:
            return True
        if not self._accepts_other_machine(stored, changes):
            return False

        origin = "; ".join(all_hardware([stored]))
        if stored["environment"].get("scheduled"):
            origin += ", under a scheduler"
        absent_files = [name for name in changes.machine if name in stored.get("reads", {})]
        if absent_files:
            origin += f", with {listed(absent_files)}, which is not here"
        self.notes[job.key] = f"measured on {origin}; --force measures here"
        return True

    def _accepts_other_machine(self, stored: Record, changes: InputChanges) -> bool:
        """Say whether the policy keeps a result of the same work from another machine."""
        if self.accept is ReusePolicy.ANY:
            return True
        if self.fingerprints.runtime is None:  # the scheduler can measure it again
            return False

        device = stored["environment"].get("device")
        has_device = device == "cpu" or "hardware" not in changes.machine
        if device == "cuda" and not has_device:
            has_device = bool(machine.gpus_to_use())
        was_scheduled = bool(stored["environment"].get("scheduled"))
        return was_scheduled or not has_device  # in either case, it cannot be repeated here


def _history(folder: Path) -> Iterator[tuple[Path, Record]]:
    """Yield the earlier records that did not crash and still have their files, newest first."""
    for file in sorted(folder.glob("history/*.json"), reverse=True):
        try:
            earlier = record.read(file)
        except record.RecordError:
            continue
        has_its_files = all((folder / name).is_file() for name in earlier["artifacts"])
        if earlier["status"] != "crashed" and has_its_files:
            yield file, earlier
