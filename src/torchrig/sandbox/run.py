"""Runs one command under the guard on this host, until its observers have reported."""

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


@dataclass
class Sandbox:
    """One run of a command. `install(**options)` of the module `observer` runs in each process."""

    command: str
    folder: Path  # the working folder
    observer: str
    options: dict[str, Any]
    variables: Mapping[str, str] = field(default_factory=dict)
    checkout: Checkout | None = None
    failure_sign: Path | None = None  # a file by which hosts tell each other of a failure

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Start the command. On leaving, none of its processes and none of its files is left."""
        has_memory = os.access(SHARED_MEMORY, os.W_OK)
        with (
            temporary_folder() as folder,
            temporary_folder(Path(SHARED_MEMORY) if has_memory else None) as in_memory,
        ):
            caches = installed_files.known_caches(str(self.folder))
            self.layout = Layout(str(folder), str(in_memory), [*filter(os.path.isdir, caches)])
            self.layout.create()
            self.channel = Path(self.layout.channel)
            self._summary: dict[str, Any] = {}
            self._start()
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

        It also returns once another host has raised. `deadline` is a time.time(). `on_steps`
        gets the number of steps so far, whenever that is seen to have grown.
        """
        steps, advanced = 0, time.monotonic()
        while not (self.failure_sign and self.failure_sign.exists()):
            status, reports = self._process.poll(), self.reports()
            if self.steps > steps:
                steps, advanced = self.steps, time.monotonic()
                on_steps(steps)
            if self.is_complete(reports, nodes) and all("is_final" in each for each in reports):
                return
            if status is not None:
                raise self._stopped(failure.ending(status))
            if time.time() > deadline:
                raise self._stopped("ran into timeout_s", self._where())
            if time.monotonic() > advanced + stall_s:
                raise self._stopped(f"made no step for {stall_s:g} s (stall_s)", self._where())
            time.sleep(0.1)

    def stop(self) -> None:
        """Kill the command's processes. What they wrote and read is known only after this."""
        if self._process.returncode is None:
            self._process.communicate(b"stop")

    @staticmethod
    def is_complete(reports: list[dict[str, Any]], nodes: int) -> bool:
        return bool(reports) and len(reports) * nodes >= reports[0]["world_size"]

    @property
    def artifacts(self) -> Path:
        return self.channel / layout.ARTIFACTS

    @property
    def output(self) -> Path:
        return self.channel / layout.OUTPUT

    @property
    def steps(self) -> int:
        return max((file.stat().st_size for file in self.channel.glob(layout.STEPS)), default=0)

    def reports(self) -> list[dict[str, Any]]:
        files = self.channel.glob(layout.REPORTS)
        reports = [from_strict_json(json.loads(file.read_bytes())) for file in files]
        return sorted(reports, key=lambda report: report["rank"])

    def sources(self) -> list[list[str]]:
        """The path, digest and import root of each unpackaged file that any process has loaded."""
        return [json.loads(line) for line in read_text(self.channel / layout.SOURCES).splitlines()]

    def summary(self) -> dict[str, Any]:
        """The supervisor's account: its `guard`, the files `written`, and the `use` of files."""
        if not self._summary:  # it is written once, and lists every file that was read
            self._summary = read_json_or_empty(self.channel / layout.SUMMARY)
        return self._summary

    def set_aside(self) -> list[str]:
        """The files that the command wrote, without those that only the machinery needed."""
        return sorted(
            locations.shorten(Path(path), self.folder)
            for path in self.summary().get("written", {})
            if installed_files.is_users(path, str(self.folder))
            and not is_within(path, self.layout.folder)
            and os.path.dirname(path) != SHARED_MEMORY
            and not (self.checkout and self.checkout.file_for(path))
        )

    def without_secrets(self, output: bytes) -> bytes:
        secrets = secret_values.job_secrets()
        for line in read_text(self.channel / layout.SECRETS).splitlines():
            for name, value in json.loads(line):
                secrets.learn(name, value)
        return secrets.redacted_log(output)

    def denials(self) -> list[str]:
        """Say what the guard has denied, each in a sentence."""
        denied = read_text(self.channel / layout.DENIALS).splitlines()
        denied += failure.denied_writes(self._end_of_output(), self.summary().get("guard", ""))
        return [f"The guard denied {what}." for what in dict.fromkeys(denied)]

    def _start(self) -> None:
        settings = {"folder": str(self.folder), "observer": self.observer, "options": self.options}
        (self.channel / layout.SETTINGS).write_text(json.dumps(settings))
        assignments, words = split_command(self.command)
        words, given = secret_values.job_secrets().revealed(
            [words, {**self.variables, **assignments}]
        )
        order = supervisor.Order(
            words=words,
            variables=variables.for_command(self.layout, self.folder, given),
            folder=str(self.folder),
            checkout=self.checkout,
            layout=self.layout,
        )
        with self.output.open("ab") as output:
            self._process = watch.unwatched(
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
        assert self._process.stdin is not None
        self._process.stdin.write(json.dumps(asdict(order)).encode() + b"\n")
        self._process.stdin.flush()

    def _keep_new_caches(self, caches: set[str]) -> None:
        """A cache that did not exist yet was set aside like anything else. Move it into place."""
        for path, stored in self.summary().get("written", {}).items():
            if any(is_within(path, cache) for cache in caches) and not os.path.lexists(path):
                with contextlib.suppress(OSError):
                    Path(path).parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(stored, path)

    def _where(self) -> str:
        """Ask each process for its stack, and name the user's innermost line in each."""
        for pid in processes_under(self._process.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, layout.DUMP_STACK)
            time.sleep(0.02)  # in turn, or their stacks would be mixed up
        own_names, places = {Path(path).name for path, *_ in self.sources()}, []
        for stack in read_text(self.channel / layout.STACKS).split("Stack ("):
            frames = re.findall(r'File "(.*)", line (\d+)', stack)
            frames = [(Path(file).name, line) for file, line in frames]
            places += [f"{name}, line {line}" for name, line in frames if name in own_names][:1]
        return f" It was at {' and '.join(dict.fromkeys(places))}." if places else ""

    def _stopped(self, what: str, where: str = "") -> RigError:
        if self.failure_sign:
            self.failure_sign.touch()
        if self.summary() == {"guard": None}:
            return self._refusal()
        when = f"after {counted(self.steps, 'optimizer step')}"
        if not self.steps:
            when = "before its first step of a torch.optim.Optimizer"
        end = failure.end_of(self._end_of_output())
        return Stopped(" ".join([f"`{self.command}` {what} {when}.{where}", *self.denials(), end]))

    def _refusal(self) -> RigError:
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

    def _end_of_output(self) -> str:
        """Secrets go before any line is shortened, since a part of one would not be recognised."""
        with self.output.open("rb") as file:
            file.seek(max(0, self.output.stat().st_size - _OUTPUT_SHOWN_BYTES))
            return self.without_secrets(file.read()).decode(errors="replace")
