"""Runs one command under the guard on this host, until its observers have reported.

The guard keeps the command's writes off the user's files. The supervisor is the process that starts
the command under it. The channel is the folder through which both of them report to this job.
"""

import contextlib
import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torchrig.core import installed_files, locations, secret_values
from torchrig.core.errors import RigError, counted
from torchrig.core.files import from_strict_json, is_within, read_json_or_empty, read_text
from torchrig.core.spec import GUARD_VARIABLE
from torchrig.core.temporary_folders import temporary_folder
from torchrig.hardware.contention import processes_under
from torchrig.params import split_command
from torchrig.sandbox import failure, layout, supervisor, variables, watch
from torchrig.sandbox.commit import Checkout
from torchrig.sandbox.layout import SHARED_MEMORY, Layout

STALL_S = 300.0
_OUTPUT_SHOWN_BYTES = 2**16


class Stopped(RigError):
    """The command crashed, ended or hung before its observers were done."""

    out_of_memory: str | None = None  # the evidence, if that is why


@dataclass
class Sandbox:
    """One run of a command under the guard.

    `observer` names a module. In each Python process of the command that imports torch, its
    `install(**options)` is called, and it then reports through `inside`.

        with sandbox.running():
            sandbox.wait()
            reports = sandbox.reports()
    """

    command: str
    folder: Path  # the working folder
    observer: str
    options: dict[str, Any]
    variables: Mapping[str, str] = field(default_factory=dict)
    checkout: Checkout | None = None
    failure_sign: Path | None = None  # a file by which hosts tell each other of a failure
    seed_offset: int = 0  # which is added to the command's own seeds

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Start the command. On leaving, none of its processes and none of its files is left."""
        shared_memory = Path(SHARED_MEMORY) if os.access(SHARED_MEMORY, os.W_OK) else None
        with temporary_folder() as folder, temporary_folder(shared_memory) as in_memory:
            caches = installed_files.known_caches(str(self.folder))
            self.layout = Layout(
                folder=str(folder),
                copies_in_memory=str(in_memory),
                caches=[cache for cache in caches if os.path.isdir(cache)],
            )
            self.layout.create()
            self.channel = Path(self.layout.channel)
            self._summary: dict[str, Any] = {}
            self._start_supervisor()
            try:
                yield
            finally:
                self.stop()
            self._keep_new_caches(set(caches) - set(self.layout.caches))

    def wait(
        self,
        nodes: int = 1,
        stall_s: float = STALL_S,
        deadline: float = math.inf,
        on_steps: Callable[[int], object] = lambda _: None,
    ) -> None:
        """Wait for the final report of each rank on this host, or raise Stopped.

        A report is final if it has `is_final`, which means that its process waits to be killed.
        One that has `has_ended` is final too, once the whole command has exited without an error.
        This also returns, with no error, once another host has made the file `failure_sign`.

        The command is given up after `stall_s` without a step, or at `deadline`, a time.time().
        `on_steps` gets the number of steps so far, whenever that is seen to have grown.
        """
        steps_seen = 0
        last_step_at = time.monotonic()
        while not (self.failure_sign and self.failure_sign.exists()):
            status = self._supervisor.poll()
            reports = self.reports()
            if self.steps > steps_seen:
                steps_seen = self.steps
                last_step_at = time.monotonic()
                on_steps(steps_seen)
            are_final = all("is_final" in report for report in reports)
            have_ended = status == 0 and all("has_ended" in report for report in reports)
            if self.is_complete(reports, nodes) and (are_final or have_ended):
                return
            if status is not None:
                error = self._fail(failure.describe_exit(status))
                if isinstance(error, Stopped) and status:
                    output = self._read_end_of_output()
                    error.out_of_memory = failure.find_out_of_memory(status, output)
                raise error
            if time.time() > deadline:
                raise self._fail("ran into `timeout_s`", where=self._describe_where_ranks_are())
            if time.monotonic() > last_step_at + stall_s:
                what_happened = f"made no step for {stall_s:g} s (`stall_s`)"
                raise self._fail(what_happened, where=self._describe_where_ranks_are())
            time.sleep(0.1)

    def stop(self) -> None:
        """Kill the command's processes. What they wrote and read is known only after this."""
        if self._supervisor.returncode is None:
            self._supervisor.communicate(b"stop")

    @staticmethod
    def is_complete(reports: list[dict[str, Any]], nodes: int) -> bool:
        """Say whether every rank of this host has reported, if the hosts have equally many."""
        return bool(reports) and len(reports) * nodes >= reports[0]["world_size"]

    @property
    def artifacts(self) -> Path:
        return self.channel / layout.ARTIFACTS

    @property
    def output(self) -> Path:
        return self.channel / layout.OUTPUT

    @property
    def steps(self) -> int:
        """The number of steps that the fastest process has made."""
        return max((file.stat().st_size for file in self.channel.glob(layout.STEPS)), default=0)

    def reports(self) -> list[dict[str, Any]]:
        """Read the latest report of each process, in the order of their ranks."""
        files = self.channel.glob(layout.REPORTS)
        reports = [from_strict_json(json.loads(file.read_bytes())) for file in files]
        return sorted(reports, key=lambda report: report["rank"])

    def sources(self) -> list[list[str]]:
        """List the path, digest and import root of each unpackaged file that a process loaded."""
        return [json.loads(line) for line in read_text(self.channel / layout.SOURCES).splitlines()]

    def summary(self) -> dict[str, Any]:
        """Read the supervisor's account, which is empty until the command has stopped.

        `guard` is the guard's name, or None if none works here, and then there is no other key.
        `written` maps each file that was set aside to where it is stored. `emptied` lists the files
        that were written from their start. `use` is a `FileUse.summary` of what was read.
        """
        if not self._summary:  # it is written once, and lists every file that was read
            self._summary = read_json_or_empty(self.channel / layout.SUMMARY)
        return self._summary

    def set_aside(self) -> list[str]:
        """List the files that the command wrote, without those that only the machinery needed."""
        written = self.summary().get("written", {})
        paths = [Path(path) for path in written if self._is_users_output(path)]
        return sorted(locations.shorten(path, self.folder) for path in paths)

    def outputs(self) -> dict[Path, Path]:
        """Map each file that the command wrote, in its TMPDIR too, to where it is stored."""
        summary = self.summary()
        written = summary.get("written", {})
        if summary.get("guard") == "off":  # nothing was set aside, so each file is at its own path
            written = {path: path for path in summary["emptied"]}
        outputs = {file: file for file in Path(self.layout.temporary).rglob("*")}
        for path, stored in written.items():
            if self._is_users_output(path) or is_within(path, self.layout.temporary):
                outputs[Path(path)] = Path(stored)
        return outputs

    def without_secrets(self, output: bytes) -> bytes:
        """Remove from `output` the job's secrets, and those that the command's processes found."""
        secrets = secret_values.job_secrets()
        for line in read_text(self.channel / layout.SECRETS).splitlines():
            for name, value in json.loads(line):
                secrets.learn(name, value)
        return secrets.redacted_log(output)

    def denials(self) -> list[str]:
        """Say what the guard has denied, each in a sentence."""
        denied = read_text(self.channel / layout.DENIALS).splitlines()
        guard = self.summary().get("guard", "")
        denied += failure.find_denied_writes(self._read_end_of_output(), guard)
        return [f"The guard denied {action}." for action in dict.fromkeys(denied)]

    def _is_users_output(self, path: str) -> bool:
        """Say whether a written file is a result of the user's script.

        The trial's own files are not, nor is shared memory, nor a file that a commit has put there.
        """
        if not installed_files.is_users(path, str(self.folder)):
            return False
        if is_within(path, self.layout.folder) or os.path.dirname(path) == SHARED_MEMORY:
            return False
        return not (self.checkout and self.checkout.file_for(path))

    def _start_supervisor(self) -> None:
        """Start the supervisor, and send it the order through a pipe, as that may hold secrets."""
        settings: dict[str, Any] = {
            "folder": str(self.folder),
            "observer": self.observer,
            "options": self.options,
            "seed_offset": self.seed_offset,
        }
        (self.channel / layout.SETTINGS).write_text(json.dumps(settings))
        order = self._make_order()
        with self.output.open("ab") as output:
            self._supervisor = watch.start_unwatched(
                lambda: subprocess.Popen(
                    [sys.executable, "-m", supervisor.__name__],
                    cwd=self.channel,  # where no file of the user's can shadow an import
                    env=os.environ | {"PYTHONPATH": str(locations.PACKAGE.parent)},
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,  # to outlive a kill of the job's group, and clean up
                )
            )
        assert self._supervisor.stdin is not None
        self._supervisor.stdin.write(json.dumps(asdict(order)).encode() + b"\n")
        self._supervisor.stdin.flush()

    def _make_order(self) -> supervisor.Order:
        assignments, words = split_command(self.command)
        user_variables = {**self.variables, **assignments}
        words, user_variables = secret_values.job_secrets().revealed([words, user_variables])
        return supervisor.Order(
            words=words,
            variables=variables.build_environment(self.layout, self.folder, user_variables),
            folder=str(self.folder),
            checkout=self.checkout,
            layout=self.layout,
        )

    def _keep_new_caches(self, caches: set[str]) -> None:
        """A cache that did not exist yet was set aside like anything else. Move it into place."""
        for path, stored in self.summary().get("written", {}).items():
            if any(is_within(path, cache) for cache in caches) and not os.path.lexists(path):
                with contextlib.suppress(OSError):
                    Path(path).parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(stored, path)

    def _describe_where_ranks_are(self) -> str:
        """Ask each process for its stack, and name the user's innermost line in each."""
        for pid in processes_under(self._supervisor.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, layout.DUMP_STACK)
            time.sleep(0.02)  # in turn, or their stacks would be mixed up
        user_file_names = {Path(path).name for path, *_ in self.sources()}
        places = []
        for stack in read_text(self.channel / layout.STACKS).split("Stack ("):
            for file, line in re.findall(r'File "(.*)", line (\d+)', stack):
                if Path(file).name in user_file_names:
                    places.append(f"{Path(file).name}, line {line}")
                    break
        return f" It was at {' and '.join(dict.fromkeys(places))}." if places else ""

    def _fail(self, what_happened: str, *, where: str = "") -> RigError:
        """Tell the other hosts that the command has failed, and return the error to raise."""
        if self.failure_sign:
            self.failure_sign.touch()
        if self.summary() == {"guard": None}:
            return self._no_guard_error()
        if self.steps:
            when = f"after {counted(self.steps, 'optimizer step')}"
        else:
            when = "before its first update of the weights"
        headline = f"`{self.command}` {what_happened} {when}.{where}"
        last_lines = failure.quote_end_of_output(self._read_end_of_output())
        return Stopped(" ".join([headline, *self.denials(), last_lines]))

    def _no_guard_error(self) -> RigError:
        if self.checkout:
            return RigError(
                f"`{self.command}` was not run. A commit needs a guard that sets writes aside, and "
                "none can be had here. Check the commit out in another folder, and run it there."
            )
        wanted = os.environ.get(GUARD_VARIABLE)
        problem = "This kernel offers neither overlayfs, seccomp's listener nor Landlock"
        if wanted:
            problem = f"{GUARD_VARIABLE} asks for `{wanted}`, which cannot be had here"
        return RigError(
            f"`{self.command}` was not run, since no guard could protect your files. {problem}. "
            f"To run it unguarded, with every write and deletion real, set {GUARD_VARIABLE}=off."
        )

    def _read_end_of_output(self) -> str:
        """Read the end of the output, without secrets.

        They are removed before any line is shortened, since a part of one would not be recognised.
        """
        with self.output.open("rb") as file:
            file.seek(max(0, self.output.stat().st_size - _OUTPUT_SHOWN_BYTES))
            return self.without_secrets(file.read()).decode(errors="replace")
