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
            found = _PlainUnpickler(file).load()
        except RigError as error:
            raise RigError(f"{path} is not a memory snapshot: {error}. None of it ran.") from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise RigError(f"{path} is empty, truncated or damaged ({error}).") from None
        except Exception as error:  # pickle raises almost anything for bytes that are not its own
            what = "is truncated" if "truncated" in str(error) else "is not a pickled snapshot"
            raise RigError(f"{path} {what} ({type(error).__name__}: {error}).") from None
    if isinstance(found, list):  # what torch.cuda.memory_snapshot() returns
        found = {"segments": found}
    if not (isinstance(found, dict) and isinstance(found.get("segments"), list)):
        raise RigError(f"{path} is a pickle, but not a memory snapshot: it has no `segments`.")
    return found


def copy_with_paths(source: Path, target: Path, rewrite: Callable[[str], str]) -> None:
    """Copies a snapshot, with the file name of each frame rewritten."""
    snapshot = load(source)
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    events = [event for trace in snapshot.get("device_traces", []) for event in trace]
    owners = [*snapshot["segments"], *blocks, *events]
    for frame in {id(f): f for owner in owners for f in owner.get("frames", [])}.values():
        frame["filename"] = rewrite(frame["filename"])
    target.write_bytes(pickle.dumps(snapshot))
