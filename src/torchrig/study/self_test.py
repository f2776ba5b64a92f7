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
    """One run of the self-test. It runs as `lines` is iterated, and `passed` is set at its end."""

    def __init__(self, root: Path, names: Sequence[str] = locations.EXPERIMENT_NAMES) -> None:
        self.root = root
        self.names = names  # of the built-in experiments to run
        self.passed = False
        self._records: dict[str, Record] = {}
        self._details: list[str] = []

    def lines(self) -> Iterator[str]:
        """Yield lines for the terminal as the test runs. The file is written even on an error."""
        printed = [f"torchrig {__version__}"]
        with tempfile.TemporaryDirectory(prefix="torchrig-self-test-") as results:
            try:
                for line in self._run(results):
                    printed.append(line)
                    yield line
            except RigError as error:
                printed.append(f"Refused: {error}")
                yield printed[-1]
            finally:
                scrubber = scrubber_for(Results(Path(results), self._records), self.root)
                text = "\n".join([*printed, *self._details, ""])
                write_atomic(self.root / FILE, scrubber.scrub_text(text.encode()))
        yield f"To report a bug, attach {self.root / FILE}"

    def _run(self, results: str) -> Iterator[str]:
        yield from doctor.lines(self.root)
        users_study = doctor.study_in(self.root)
        if engines.choose(users_study).needs_build:
            yield engines.build(users_study)
        devices = attempt.describe_devices(users_study, engines.choose(users_study))

        study = self._make_study(users_study, results, several_devices=devices["count"] > 1)
        failed = []
        for job in study.jobs:
            record = attempt.run_job(study, job, scheduled=False)
            self._records[job.key] = record
            self._details += _detail_lines(job.key, record, study.results / job.key)
            if record["status"] in ("failed", "crashed"):
                failed.append(job.key)
            yield summary.line(job.key, record)

        self.passed = not failed
        if failed:
            yield f"The self-test FAILED in {', '.join(failed)}."
        elif devices["device"] == "cpu":
            yield "The self-test passed on the CPU. No GPU was tested."
        else:
            yield f"The self-test passed on {devices['hardware']['name']}."

    def _make_study(self, users_study: Study, results: str, *, several_devices: bool) -> Study:
        """Build the test's study in the user's runtime.

        With one device it uses one rank, since CPU ranks would test no GPU.
        """
        entry: dict[str, Any] = {"timeout_s": 300}
        if not several_devices:
            entry["ranks"] = 1
        experiments = {"gpu_checks": {"uses": str(_CHECKS)}} | dict.fromkeys(self.names, entry)

        inherited_keys = {"device", "runtime", "threads", "container"}
        config = users_study.settings.model_dump(include=inherited_keys)
        config |= {"preset": "smoke", "results": results, "experiments": experiments}
        return make_study(Settings.model_validate(config), self.root)


def _detail_lines(key: str, record: Record, folder: Path) -> Iterator[str]:
    """Yield what the file says about a job, beyond the terminal's summary."""
    yield f"\n== {key}: {record['status']}"
    if key == "gpu_checks":
        yield from (f"{name}: {value}" for name, value in setup.facts(record).items())
        for row in record["rows"]:
            labels = formatting.label_text(row["labels"])
            yield f"{row['metric']} ({labels}): {formatting.quantity(row)}"
    yield from (f"Failed: {check}" for check in record["checks"] if not check["passed"])
    for finding in record["findings"]:
        if finding["alarm"]:
            yield f"Alarm: {finding['text']}"
    for omission in record["omitted"]:
        yield f"Skipped: {omission['what']}: {omission['reason']}"
    if record["status"] == "crashed":
        for log in folder.glob("attempts/*/log.txt"):
            yield from log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
