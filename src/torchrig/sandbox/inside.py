"""The sandbox as each Python process of the command sees it: its start, and its way to report."""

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
from torchrig.sandbox import cached_reads, saves, signals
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
    return Path(os.environ[CHANNEL])


@cache
def settings() -> dict[str, Any]:
    return json.loads((channel() / SETTINGS).read_bytes())


def activate() -> None:
    """Note this process's source files, and start the observer once torch is there."""
    if CHANNEL not in os.environ or not channel().is_dir():
        return
    faulthandler.register(DUMP_STACK, _append_to(STACKS), all_threads=False)
    noted = _append_to(SOURCES)
    sources.watch(lambda *note: os.write(noted, f"{json.dumps(note)}\n".encode()))
    if sys.argv and Path(sys.argv[0]).is_file():
        sources.note_script(sys.argv[0])
    os.write(
        _append_to(SECRETS), f"{json.dumps([*secret_values.environment_secrets()])}\n".encode()
    )
    signals.restart_interrupted_calls()
    saves.install()
    cached_reads.install()
    observer, options = settings()["observer"], settings()["options"]
    after_import("torch", lambda _: importlib.import_module(observer).install(**options))


def artifact(name: str) -> Path:
    """Where an observer writes a file for the process that started the sandbox."""
    return channel() / ARTIFACTS / name


def snapshot(what: str) -> Path:
    """Where this rank writes a memory snapshot."""
    return artifact(snapshot_name(what, 0, rank_of_world()[0]))


def step_counter() -> int:
    """A file descriptor. Write a byte to it for each step, to show that the process advances."""
    return _append_to(STEPS.replace("*", str(os.getpid())))


def rank_of_world() -> tuple[int, int]:
    dist = sys.modules["torch"].distributed
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def report(found: dict[str, Any]) -> None:
    """Replace this process's report, which always says which rank it is and what it has used."""
    rank, world_size = rank_of_world()
    found = found | {"rank": rank, "world_size": world_size}
    found["used"] = sources.used(Path(settings()["folder"]))
    found["used"] |= {"prefix": sys.prefix, "torch": sys.modules["torch.version"].__file__}
    draft = channel() / f"draft-{os.getpid()}"
    draft.write_text(json.dumps(to_strict_json(found)))
    draft.replace(channel() / REPORTS.replace("*", str(os.getpid())))


def finish(found: dict[str, Any]) -> NoReturn:
    """Report, and wait to be killed. An exit would break the connections of slower ranks."""
    report(found | {"is_final": True})
    while True:
        threading.Event().wait()


def _append_to(name: str) -> int:
    return os.open(channel() / name, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
