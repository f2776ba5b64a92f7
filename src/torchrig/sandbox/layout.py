"""A trial's own folders, and the files through which its processes talk to each other."""

import os
import signal
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torchrig.core.files import is_within

CHANNEL = "TORCHRIG_SANDBOX"  # this variable names the channel, a folder with the files below
SETTINGS = "settings.json"
SUMMARY = "summary.json"  # what the supervisor saw
DENIALS = "denials.txt"
SECRETS = "secrets.jsonl"  # those that the launcher has put into the environment
OUTPUT = "output.txt"
SOURCES = "sources.jsonl"
STACKS = "stacks.txt"
REPORTS = "report-*.json"
STEPS = "steps-*"
ARTIFACTS = "artifacts"
DUMP_STACK = signal.SIGURG  # a process that has no handler ignores it

STARTUP = Path(__file__).with_name("startup")
SHARED_MEMORY = "/dev/shm"
KERNEL_FOLDERS = ("/dev", "/proc", "/sys")


@dataclass(frozen=True)
class Layout:
    folder: str
    copies_in_memory: str  # for what is written to /dev/shm, which must stay as fast as memory
    caches: list[str]  # those that exist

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
        if not f"{path}/".startswith(self._written_in_place):
            return False
        return not is_within(path, SHARED_MEMORY) or is_within(path, self.folder)

    @cached_property
    def _written_in_place(self) -> tuple[str, ...]:
        folders = (*KERNEL_FOLDERS, self.channel, self.temporary, *self.caches)
        return tuple(f"{folder}/" for folder in folders)
