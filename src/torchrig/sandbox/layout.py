"""A trial's own folders, and the files through which its processes talk to each other.

A trial is one run of a user's command under a guard, which keeps its writes off the real files.
"""

import os
import signal
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torchrig.core.files import is_within

CHANNEL = "TORCHRIG_SANDBOX"  # this variable names the channel, a folder with the files below
SETTINGS = "settings.json"  # what the job asks of the command's processes
SUMMARY = "summary.json"  # what the supervisor saw
DENIALS = "denials.txt"  # a line for each call that the guard refused
SECRETS = "secrets.jsonl"  # the secrets that a launcher has put into the environment
OUTPUT = "output.txt"  # what the command printed
SOURCES = "sources.jsonl"  # the source files that the command loaded
STACKS = "stacks.txt"  # where each process was when it got DUMP_STACK
REPORTS = "report-*.json"  # an observer's report; the star is its process id
STEPS = "steps-*"  # a byte for each step of that process
ARTIFACTS = "artifacts"  # a folder for traces, snapshots and the like

DUMP_STACK = signal.SIGURG  # a process that has no handler ignores this signal

STARTUP = Path(__file__).with_name("startup")
SHARED_MEMORY = "/dev/shm"
KERNEL_FOLDERS = ("/dev", "/proc", "/sys")


@dataclass(frozen=True)
class Layout:
    """The folders of one trial.

    A write is real ("in place") in the channel, TMPDIR, the caches and the kernel's own folders.
    Every other write is set aside among the copies.
    """

    folder: str  # the trial's temporary folder, which holds the channel, TMPDIR and the copies
    copies_in_memory: str  # for what is written to /dev/shm, which must stay as fast as memory
    caches: list[str]  # the libraries' cache folders that already exist

    @cached_property
    def channel(self) -> str:
        return f"{self.folder}/channel"

    @cached_property
    def temporary(self) -> str:
        """The command's TMPDIR."""
        return f"{self.folder}/tmp"

    @cached_property
    def copies(self) -> str:
        """Where the command's writes are set aside."""
        return f"{self.folder}/copies"

    def create(self) -> None:
        for folder in (f"{self.channel}/{ARTIFACTS}", self.temporary, self.copies):
            os.makedirs(folder)

    def is_written_in_place(self, path: str) -> bool:
        """Whether `path`, which holds no link, is one of the few that the guard leaves alone."""
        if not f"{path}/".startswith(self._prefixes_written_in_place):
            return False
        # /dev/shm is guarded although it lies in /dev, but the trial's own folder may be inside it.
        return not is_within(path, SHARED_MEMORY) or is_within(path, self.folder)

    @cached_property
    def _prefixes_written_in_place(self) -> tuple[str, ...]:
        folders = (*KERNEL_FOLDERS, self.channel, self.temporary, *self.caches)
        return tuple(f"{folder}/" for folder in folders)
