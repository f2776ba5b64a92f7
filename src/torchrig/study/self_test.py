"""`torchrig doctor --self-test`: runs the GPU checks and each experiment at `smoke` sizes."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torchrig import __version__
from torchrig.core import formatting, locations
from torchrig.core.errors import RigError
from torchrig.core.files import write_atomic
from torchrig.core.record import Record
from torchrig.report.results.records import Results
from torchrig.report.tables import setup
from torchrig.study import doctor, summary
from torchrig.study.config.jobs import Study, make_study
from torchrig.study.config.schema import Settings
from torchrig.study.publish.pack import scrubber_for
from torchrig.study.run import attempt
from torchrig.study.runtimes import engines

FILE = "torchrig-self-test.txt"
_CHECKS = locations.PACKAGE / "features/self_test.py"
_LOG_LINES = 80


class SelfTest:
    def __init__(self, root: Path, names: Sequence[str] = locations.EXPERIMENT_NAMES) -> None:
        self.root, self.names, self.passed = root, names, False
        self._records: dict[str, Record] = {}
        self._details: list[str] = []

    def lines(self) -> Iterator[str]:
        """Yield lines for the terminal as the test runs. The file is written even on an error."""
        said = [f"torchrig {__version__}"]
        with tempfile.TemporaryDirectory(prefix="torchrig-self-test-") as results:
            try:
                for line in self._run(results):
                    said.append(line)
                    yield line
            except RigError as error:
                said.append(f"Refused: {error}")
                yield said[-1]
            finally:
                scrubber = scrubber_for(Results(Path(results), self._records), self.root)
                text = "\n".join([*said, *self._details, ""])
                write_atomic(self.root / FILE, scrubber.text(text.encode()))
        yield f"To report a bug, attach {self.root / FILE}"

    def _run(self, results: str) -> Iterator[str]:
        yield from doctor.lines(self.root)
        users = doctor.study_in(self.root)
        if engines.choose(users).needs_build:
            yield engines.build(users)
        found = attempt.describe_devices(users, engines.choose(users))
        study = self._study(users, results, several_devices=found["count"] > 1)
        for job in study.jobs:
            self._records[job.key] = own = attempt.run_job(study, job, scheduled=False)
            self._details += _details(job.key, own, study.results / job.key)
            yield summary.line(job.key, own)
        bad = [key for key, own in self._records.items() if own["status"] in ("failed", "crashed")]
        self.passed = not bad
        if bad:
            yield f"The self-test FAILED in {', '.join(bad)}."
        elif found["device"] == "cpu":
            yield "The self-test passed on the CPU. No GPU was tested."
        else:
            yield f"The self-test passed on {found['hardware']['name']}."

    def _study(self, users: Study, results: str, *, several_devices: bool) -> Study:
        """Build the test's study in the user's runtime.

        With one device it uses one rank, since CPU ranks would test no GPU.
        """
        entry: dict[str, Any] = {"timeout_s": 300} | ({} if several_devices else {"ranks": 1})
        experiments = {"gpu_checks": {"uses": str(_CHECKS)}} | dict.fromkeys(self.names, entry)
        kept = users.settings.model_dump(include={"device", "runtime", "threads", "container"})
        own = {"preset": "smoke", "results": results, "experiments": experiments}
        return make_study(Settings.model_validate(kept | own), self.root)


def _details(key: str, found: Record, folder: Path) -> Iterator[str]:
    yield f"\n== {key}: {found['status']}"
    if key == "gpu_checks":
        yield from (f"{name}: {value}" for name, value in setup.facts(found).items())
        for row in found["rows"]:
            labels = formatting.label_text(row["labels"])
            yield f"{row['metric']} ({labels}): {formatting.quantity(row)}"
    yield from (f"Failed: {check}" for check in found["checks"] if not check["passed"])
    yield from (f"Alarm: {each['text']}" for each in found["findings"] if each["alarm"])
    yield from (f"Skipped: {each['what']}: {each['reason']}" for each in found["omitted"])
    if found["status"] == "crashed":
        for log in folder.glob("attempts/*/log.txt"):
            yield from log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
