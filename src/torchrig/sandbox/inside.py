"""Runs in each Python process of the command: installs our hooks, and reports to the job.

The observer is the module that the job has chosen to watch the training. It uses the functions here
to count steps, and to hand its report and its files to the job.
"""

import faulthandler
import importlib
import json
import os
import sys
import threading
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from torchrig.core import secret_values, sources
from torchrig.core.files import to_strict_json
from torchrig.core.record import snapshot_name
from torchrig.sandbox import cached_reads, saves, seeds, signals
from torchrig.sandbox.import_hooks import after_import
from torchrig.sandbox.layout import (
    ARTIFACTS,
    CHANNEL,
    DUMP_STACK,
    REPORTS,
    SECRETS,
    SETTINGS,
    SOURCES,
    STACKS,
    STEPS,
)


def channel() -> Path:
    """Return the folder through which this process talks to the job."""
    return Path(os.environ[CHANNEL])


@cache
def settings() -> dict[str, Any]:
    """Return what the job has asked for: the working `folder`, the `observer` and its `options`."""
    return json.loads((channel() / SETTINGS).read_bytes())


def activate() -> None:
    """Install our hooks in this process, and start the observer once torch has been imported."""
    if CHANNEL not in os.environ or not channel().is_dir():
        return
    faulthandler.register(DUMP_STACK, _open_for_appending(STACKS), all_threads=False)
    _note_source_files()
    # A launcher may have added secrets, which the job must know to remove them from the output.
    _append_json_line(_open_for_appending(SECRETS), list(secret_values.environment_secrets()))
    signals.restart_interrupted_calls()
    saves.install()
    cached_reads.install()
    if settings()["seed_offset"]:
        seeds.install(settings()["seed_offset"])
    observer = settings()["observer"]
    options = settings()["options"]
    after_import("torch", lambda _: importlib.import_module(observer).install(**options))


def artifact(name: str) -> Path:
    """Return the path at which an observer writes a file for the job."""
    return channel() / ARTIFACTS / name


def snapshot(what: str) -> Path:
    """Return the path at which this rank writes a memory snapshot."""
    rank, _ = rank_of_world()
    return artifact(snapshot_name(what, 0, rank))


def step_counter() -> int:
    """Open this process's step file, and return its descriptor.

    Write one byte to it for each step. The job takes the file's size as the number of steps.
    """
    return _open_for_appending(STEPS.replace("*", str(os.getpid())))


def rank_of_world() -> tuple[int, int]:
    """Return this process's rank and the world size, also before its process group exists."""
    dist = sys.modules["torch"].distributed
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def report(observations: dict[str, Any]) -> None:
    """Replace this process's report, adding which rank it is and which files it has used."""
    rank, world_size = rank_of_world()
    used = sources.used(Path(settings()["folder"]))
    used |= {"prefix": sys.prefix, "torch": sys.modules["torch.version"].__file__}
    whole_report = {"rank": rank, "world_size": world_size, "used": used} | observations
    # The job may read at any moment, so the report appears whole, by a rename.
    draft = channel() / f"draft-{os.getpid()}"
    draft.write_text(json.dumps(to_strict_json(whole_report)))
    draft.replace(channel() / REPORTS.replace("*", str(os.getpid())))


def finish(observations: dict[str, Any]) -> NoReturn:
    """Report, and wait to be killed. An exit would break the connections of slower ranks."""
    report(observations | {"is_final": True})
    while True:
        threading.Event().wait()


def _note_source_files() -> None:
    """Tell the job of the script, and of each source file that this process goes on to load."""
    descriptor = _open_for_appending(SOURCES)
    sources.watch(lambda *note: _append_json_line(descriptor, note))
    if sys.argv and Path(sys.argv[0]).is_file():
        sources.note_script(sys.argv[0])


def _append_json_line(descriptor: int, value: Any) -> None:
    """Append with a single write, so that the lines of several processes do not mix."""
    os.write(descriptor, f"{json.dumps(value)}\n".encode())


def _open_for_appending(name: str) -> int:
    return os.open(channel() / name, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
