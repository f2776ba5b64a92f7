"""Prints a running job's progress, with its elapsed and expected time."""

import contextlib
import time

from torchrig.core import record, spec
from torchrig.core.errors import RigError
from torchrig.core.signature import read_signature
from torchrig.hardware import machine
from torchrig.study.config.jobs import Job, Study

QUIET_S = 30  # after this long with no news, the last line is repeated


class Progress:
    """Prints lines such as `[0:12 of about 1:30] timing`. There, `expected` is "of about 1:30"."""

    def __init__(self, expected: str) -> None:
        self.expected = expected
        self.text = "running"
        self.started_at = time.monotonic()
        self.shown_at = self.started_at

    @staticmethod
    def for_job(study: Study, job: Job) -> "Progress":
        """Return a Progress with an estimate of the job's time.

        The estimate comes from the job's last run, or else from another point of its sweep, or else
        from EXPECTED_S in the experiment's file.
        """
        sweep_records = (study.results / job.name).glob("*/record.json")
        for file in (study.results / job.key / "record.json", *sweep_records):
            with contextlib.suppress(OSError, RigError):
                last = record.read(file)
                if last["status"] == "ok" and "duration_s" in last:
                    return Progress(f"of about {_clock(last['duration_s'])}")

        on_gpu = study.settings.device != "cpu" and machine.gpus_to_use()
        preset = spec.preset_for("cuda" if on_gpu else "cpu", study.settings.preset)
        usual_s = read_signature(study.file(job)).expected_s.get(preset)
        if usual_s is None:
            return Progress("of a first run")
        usual = f"of about {_clock(usual_s * job.repeats)}"
        return Progress(f"{usual} for the defaults" if job.params else usual)

    def show(self, text: str) -> None:
        self.text = text
        self.shown_at = time.monotonic()
        elapsed = _clock(self.shown_at - self.started_at)
        print(f"    [{elapsed} {self.expected}] {text}", flush=True)

    def tick(self) -> None:
        """Repeat the last line if nothing has been printed for QUIET_S."""
        if time.monotonic() - self.shown_at > QUIET_S:
            self.show(self.text)


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}:{rest:02d}"
