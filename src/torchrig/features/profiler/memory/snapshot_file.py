"""Reads what `torch.cuda.memory._dump_snapshot` writes, without running any code in it."""

import gzip
import pickle
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from torchrig.core.errors import RigError

Snapshot = dict[str, Any]
_GZIP = b"\x1f\x8b"


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise RigError(f"it needs {module}.{name}, and a snapshot has only plain data")


def load(path: Path) -> Snapshot:
    with path.open("rb") as raw:
        file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == _GZIP else raw
        try:
            snapshot = _PlainUnpickler(file).load()
        except RigError as error:
            raise RigError(f"{path} is not a memory snapshot: {error}. None of it ran.") from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise RigError(f"{path} is empty, truncated or damaged ({error}).") from None
        except Exception as error:  # pickle raises almost anything for bytes that are not its own
            problem = "is truncated" if "truncated" in str(error) else "is not a pickled snapshot"
            raise RigError(f"{path} {problem} ({type(error).__name__}: {error}).") from None
    if isinstance(snapshot, list):  # what torch.cuda.memory_snapshot() returns
        snapshot = {"segments": snapshot}
    if not (isinstance(snapshot, dict) and isinstance(snapshot.get("segments"), list)):
        raise RigError(f"{path} is a pickle, but not a memory snapshot: it has no `segments`.")
    return snapshot


def copy_with_paths(source: Path, target: Path, rewrite: Callable[[str], str]) -> None:
    """Copy a snapshot, with the file name of each frame rewritten."""
    snapshot = load(source)
    entries = list(snapshot["segments"])
    for segment in snapshot["segments"]:
        entries += segment["blocks"]
    for events in snapshot.get("device_traces", []):
        entries += events

    # Entries share their frames, and each frame must be rewritten only once.
    frames = {id(frame): frame for entry in entries for frame in entry.get("frames", [])}
    for frame in frames.values():
        frame["filename"] = rewrite(frame["filename"])
    target.write_bytes(pickle.dumps(snapshot))
