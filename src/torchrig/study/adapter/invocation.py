"""The state of one Snakemake process: its locks, its plan file and its closing messages."""

import atexit
import contextlib
import json
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from torchrig.core import parent_watchdog
from torchrig.core.errors import RigError
from torchrig.study.inputs.digests import STATE
from torchrig.study.steps import RunPlan, write_error_message


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """Print a RigError and exit with 2.

    Snakemake would wrap any exception, even SystemExit, in a traceback.
    """
    try:
        yield
    except RigError as error:
        print(f"torchrig: {error}", file=sys.stderr, flush=True)
        os._exit(2)


class Invocation:
    """One run of `snakemake`. When its process exits, this prints the closing messages.

    The rules' commands are separate processes. They read what to do from `plan_file`, and leave
    their messages and any error in files beside it.
    """

    def __init__(self, root: Path) -> None:
        self.plan_file = root / STATE / f"plan-{os.uname().nodename}-{os.getpid()}.json"
        self.closing_messages: list[str] = []  # printed after all that Snakemake prints
        self._results_lock: IO[bytes] | None = None
        self._plan_lock: IO[bytes] | None = None
        atexit.register(self._end)

    def lock(self, results: Path) -> None:
        """Lock the results folder against other runs, until this process ends."""
        try:
            results.mkdir(parents=True, exist_ok=True)
            # A full or read-only disk is found here, before anything is measured.
            with tempfile.TemporaryFile(dir=results, buffering=0) as probe:
                probe.write(bytes(4096))
            self._results_lock = parent_watchdog.acquire_lock(results / ".lock")
        except OSError as error:
            raise RigError(write_error_message(error, results)) from None
        if self._results_lock is None:
            raise RigError(
                f"Another run is using {results}. Two at once would disturb each other's timings: "
                "wait for it to end."
            )

    def publish(self, plan: RunPlan) -> None:
        """Write the plan that the rules' commands read, and lock it to show that we are alive."""
        self.plan_file.parent.mkdir(parents=True, exist_ok=True)
        self.plan_file.touch(0o600)  # it holds the config's secrets
        self.plan_file.write_text(plan.model_dump_json())
        self._plan_lock = parent_watchdog.acquire_lock(self.plan_file)

    def stop_on_signals(self) -> None:
        """Stop at once on SIGINT or SIGTERM.

        Snakemake's own handlers would wait for the running job.
        """

        def stop(*_: object) -> None:
            if self._plan_lock:
                self._plan_lock.close()  # the job watches this lock, and stops
            raise KeyboardInterrupt

        signal.signal(signal.SIGTERM, stop)
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # a shell's & ignores it
            signal.signal(signal.SIGINT, stop)

    def _end(self) -> None:
        """Print the messages and any error that the rules' commands left, and remove our files."""
        messages_file = self.plan_file.with_suffix(".messages")
        if messages_file.exists():
            self.closing_messages += map(json.loads, messages_file.read_text().splitlines())
            messages_file.unlink()
        self.plan_file.unlink(missing_ok=True)
        if self.closing_messages:
            print("", *dict.fromkeys(self.closing_messages), sep="\n", flush=True)

        error_file = self.plan_file.with_suffix(".error")
        if error_file.exists():
            print(f"\ntorchrig: {error_file.read_text()}", file=sys.stderr)
            error_file.unlink()
